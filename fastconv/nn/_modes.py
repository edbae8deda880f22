"""Which layers a training step puts into training mode.

A model may be in evaluation mode because it was loaded so, or because `eval` was called on the whole of it. A training
step ends both. It leaves alone the parts on which `eval` was called. To tell these apart, each layer remembers the call
of `train` or `eval` that set its mode.
"""

from typing import TYPE_CHECKING, NamedTuple, TypeVar

if TYPE_CHECKING:
    from fastconv.nn.layer import Layer

_Model = TypeVar("_Model", bound="Layer")


class Request(NamedTuple):
    """One call of `train` or `eval`."""

    training: bool
    call: object


# Replaced when any model's modes or layers change, so that most steps need not walk through theirs.
_latest_change = [object()]


def note_change() -> None:
    _latest_change[0] = object()


def request(model: "Layer", training: bool) -> None:
    """Set the mode. Evaluating a whole model does not make it forget which of its parts are held."""
    old, new = model._request, Request(training, object())
    for _, layer in model.named_layers():
        layer._training = training
        if training or layer._request in (None, old) or layer._request.training:  # type: ignore[union-attr]
            layer._request = new
    note_change()


def held_layers(model: "Layer") -> dict[str, "Layer"]:
    """The layers that a training step of this model leaves in evaluation mode."""
    requests = [(name, layer, layer._request) for name, layer in model.named_layers() if layer._request]
    # `eval` on the whole and then `train` on a part holds the rest.
    ended = None if any(each.training for _, _, each in requests) else model._request
    return {name: layer for name, layer, each in requests if not each.training and each != ended}


def restore(model: "Layer", evaluating: set[str], held: set[str]) -> None:
    """Give the named layers the modes that they were saved with."""
    hold = Request(False, object())
    for name, layer in model.named_layers():
        layer._training = name not in evaluating
        layer._request = hold if name in held else None
        if "" in held and layer._training:
            layer._request = hold._replace(training=True)
    note_change()


def evaluating_until_trained(model: _Model) -> _Model:
    """Put a pretrained model in evaluation mode without holding it, so that it trains inside another model too."""
    restore(model, {name for name, _ in model.named_layers()}, set())
    return model


def start_training(model: "Layer") -> None:
    if model._trained_since is _latest_change[0]:
        return
    held = held_layers(model)
    for name, layer in model.named_layers():
        if not layer._training and name not in held:
            layer._training, layer._request = True, None
            note_change()
    model._trained_since = _latest_change[0]

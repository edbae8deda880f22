"""A model as the JSON entries of its file, and back."""

import inspect
import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from fastconv._core.geometry import hashable
from fastconv.nn import _modes
from fastconv.nn._attributes import is_built_in, joined, put_member
from fastconv.nn._context import context, setting
from fastconv.nn.containers import MOST_DEPTH, Container, Residual
from fastconv.nn.layer import Layer

MOST_LAYERS = 20_000
#: How many weights a user's constructor may make and throw away, as when it replaces the head of a ResNet.
_SPARE_WEIGHTS = 1 << 28
_NOTES = ("class_names", "history", "input_format")  # about a model, and no part of its architecture


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str | np.integer | np.floating | np.bool_)


def _as_json(value: object) -> Any:
    return json.loads(json.dumps(value, default=np.generic.item))


def _settings(layer: Layer) -> dict[str, object]:
    """A layer's attributes that are numbers, strings or tuples of them."""
    own = {name: value for name, value in vars(layer).items() if not hasattr(Layer, name) and name != "_depth"}
    return {name: _as_json(value) for name, value in own.items() if _is_plain(value)}


def _construct(kind: type[Layer], arguments: Mapping[str, object]) -> Layer:
    return kind(**{name: hashable(value) for name, value in arguments.items()})


def _is_same_kind(layer: Layer, fresh: Layer) -> bool:
    if type(layer) is not type(fresh):
        return False
    if isinstance(layer, Container):
        return list(layer.children()) == list(fresh.children())
    if is_built_in(type(layer)):
        return layer.arguments() == fresh.arguments()
    shapes = [{key: each.shape for key, each in one._own_parameters().items()} for one in (layer, fresh)]
    return shapes[0].items() <= shapes[1].items()


def _changes(layer: Layer, fresh: Layer, path: str) -> Iterator[dict[str, object]]:
    """What was done to a user's layer, and to those inside it, since its constructor ran."""
    settings, made = _settings(layer), _settings(fresh)
    changed = {name: value for name, value in settings.items() if name in vars(fresh) and made.get(name, ()) != value}
    children, fresh_children = layer.children(), fresh.children()
    # From the end, so that each item of a list is still in its place when its turn comes.
    for name in reversed(fresh_children):
        if name not in children and name not in changed:
            yield {"path": joined(path, name), "layer": None}
    if changed:
        yield {"path": path, "attributes": changed}
    for name, child in children.items():
        if name in fresh_children and _is_same_kind(child, fresh_children[name]):
            yield from _changes(child, fresh_children[name], joined(path, name))
        else:
            yield {"path": joined(path, name), "layer": _describe(child)}


def _describe_container(layer: Container) -> dict[str, object]:
    description: dict[str, Any] = {"layers": [[name, _describe(child)] for name, child in layer.layers.items()]}
    if isinstance(layer, Residual) and layer.shortcut is not None:
        description["shortcut"] = _describe(layer.shortcut)
    if not layer._is_built_in:
        settings = {name: value for name, value in _settings(layer).items() if name != "shortcut"}
        for name in vars(layer):
            if name not in (*settings, "layers", "shortcut", *_NOTES) and name[0] != "_":
                raise TypeError(
                    f"{type(layer).__name__} cannot be saved with its attribute {name}; derive it from Layer"
                )
        description["attributes"] = settings
    return description


def _describe(layer: Layer) -> dict[str, object]:
    kind = type(layer)
    description: dict[str, Any] = {"type": kind.__name__, **({} if is_built_in(kind) else {"custom": True})}
    if isinstance(layer, Container):
        description.update(_describe_container(layer))
    else:
        try:
            description["arguments"] = _as_json(layer.arguments())
            if not is_built_in(kind):
                with setting(budget=sys.maxsize):
                    fresh = _construct(kind, description["arguments"])
                for name, value in _as_json(fresh.arguments()).items():
                    if isinstance(getattr(layer, name), list) and value != description["arguments"][name]:
                        raise ValueError(f"the constructor changes {name}")
        except (AttributeError, TypeError, ValueError) as error:
            raise TypeError(
                f"{kind.__name__} cannot be saved: it must keep each argument of its constructor in an "
                f"attribute of the same name, as numbers, strings or lists of them ({error})"
            ) from error
        if not is_built_in(kind) and (changes := list(_changes(layer, fresh, ""))):
            description["changes"] = changes
    if not layer._training:
        description["training"] = False
    return description


def describe(model: Layer) -> dict[str, object]:
    parameters, first_names = model.named_parameters(), {}  # type: ignore[var-annotated]
    evaluating = [name for name, layer in model.named_layers() if not layer._training]
    return {
        "architecture": _describe(model),
        "frozen": [name for name, parameter in parameters.items() if not parameter.requires_grad],
        "modes": {"evaluating": evaluating, "held": list(_modes.held_layers(model))},
        "tied": {
            name: first for name, each in parameters.items() if (first := first_names.setdefault(each, name)) != name
        },
    }


def _built_in_kinds(base: type[Layer]) -> list[type[Layer]]:
    """The public layers, which are those that no other built-in one derives from."""
    return [leaf for kind in filter(is_built_in, base.__subclasses__()) for leaf in _built_in_kinds(kind)] or [base]


class _Builder:
    def __init__(self, custom_layers: Iterable[type[Layer]], marks_custom: bool) -> None:
        def by_name(kinds: Iterable[Any]) -> dict[str, object]:
            found: dict[str, Any] = {}
            for kind in kinds:
                is_layer = inspect.isclass(kind) and issubclass(kind, Layer) and kind is not Layer
                if is_layer and found.setdefault(kind.__name__, kind) is not kind:
                    raise ValueError(f"two different classes of layer are named {kind.__name__}")
            return found

        self.built_in = by_name(_built_in_kinds(Layer))
        self.custom = by_name(kind for kind in custom_layers if kind not in self.built_in.values())
        self.marks_custom, self.count, self.has_spare_weights = marks_custom, 0, False

    def kind(self, description: Any) -> Any:
        kinds = self.custom if description.get("custom") else self.built_in
        kinds = kinds if self.marks_custom else self.built_in | self.custom
        if description["type"] not in kinds:
            raise ValueError(f"it has a layer of type {description['type']!r}; pass the class in custom_layers")
        return kinds[description["type"]]

    def layer(self, description: Any, depth: int) -> Layer:
        if depth > MOST_DEPTH or self.count >= MOST_LAYERS:
            raise ValueError(f"a model file holds at most {MOST_LAYERS} layers, nested at most {MOST_DEPTH} deep")
        kind = self.kind(description)
        if issubclass(kind, Container):
            children = {name: self.layer(child, depth + 1) for name, child in description["layers"]}
            # A subclass may have a constructor of its own that makes the layers, which are here already.
            layer = kind.__new__(kind)
            if issubclass(kind, Residual):
                shortcut = description.get("shortcut")
                vars(layer)["shortcut"] = shortcut and self.layer(shortcut, depth + 1)
            Container.__init__(layer, **children)
            self.set_attributes(layer, description.get("attributes", {}))
        else:
            if not is_built_in(kind) and self.marks_custom and not self.has_spare_weights:
                context.budget, self.has_spare_weights = (context.budget or 0) + _SPARE_WEIGHTS, True
            layer = _construct(kind, description["arguments"])
            for change in description.get("changes", ()):
                self.change(layer, change, depth)
            layer.train(description.get("training", True))
        layer._training = bool(description.get("training", True))
        self.count += 1
        return layer

    def change(self, layer: Layer, change: Any, depth: int) -> None:
        path, layers = change["path"], dict(layer.named_layers())
        if "attributes" in change:
            self.set_attributes(layer[path], change["attributes"])
        elif change["layer"] is None:
            del layer[path]
        elif path in layers:
            layer[path] = self.layer(change["layer"], depth + 1)
        else:
            owner = max((name for name in layers if path.startswith(f"{name}.")), key=len, default="")
            put_member(layers[owner], path.removeprefix(f"{owner}."), self.layer(change["layer"], depth + 1))

    def set_attributes(self, layer: Layer, attributes: Mapping[str, object]) -> None:
        for name, value in attributes.items():
            if hasattr(Layer, name) or (name == "layers" and isinstance(layer, Container)):
                raise ValueError(f"it sets {name} of {type(layer).__name__}")
            setattr(layer, name, hashable(value))


def _check_arrays(model: Layer, state: Mapping[str, np.ndarray], optional: set[str]) -> None:
    own = model._state()
    for key in sorted(own.keys() | state.keys()):
        if key not in own:
            raise ValueError(f"the constructors of its layers do not make {key}")
        if key not in state and key not in optional:
            raise ValueError(f"the constructors of its layers make {key}, which the saved model lacks")
        if not isinstance(own[key], np.ndarray):
            raise ValueError(f"{key} must be an array, got {type(own[key]).__name__}")
        if key in state and own[key].shape != state[key].shape:
            raise ValueError(f"{key} has shape {state[key].shape}, but its layer's constructor gives {own[key].shape}")


def build(metadata: Mapping[str, str], state: Mapping[str, np.ndarray], custom_layers: Iterable[type[Layer]]) -> Layer:
    """Make the model that a file describes, with arrays of the shapes in `state` that are yet to be filled."""
    is_recent = "modes" in metadata  # Files from 0.1.0 lack this entry and "tied".
    # The file's real size bounds the memory that its description can claim.
    with setting(budget=sum(array.size for array in state.values())):
        model = _Builder(custom_layers, is_recent).layer(json.loads(metadata["architecture"]), 0)
    layers = dict(model.named_layers())
    places = {joined(name, key): (layer, key) for name, layer in layers.items() for key in layer._own_parameters()}
    # 0.1.0 did not save the parameters in a list or a dict.
    _check_arrays(model, state, {name for name, (_, key) in places.items() if "." in key and not is_recent})
    parameters = model.named_parameters()
    for name, first in json.loads(metadata.get("tied", "{}")).items():
        if parameters[name].shape != parameters[first].shape:
            raise ValueError(f"it ties {name} to {first}, which has another shape")
        put_member(*places[name], parameters[first])
    frozen = {parameters[name] for name in json.loads(metadata["frozen"])}
    for parameter in parameters.values():
        parameter.requires_grad = parameter not in frozen
    if is_recent:
        modes = json.loads(metadata["modes"])
        _modes.restore(model, set(modes["evaluating"]), set(modes["held"]))
    else:
        evaluating = {name for name, layer in layers.items() if not layer._training}
        _modes.restore(model, evaluating, evaluating if model._training else set())
    return model

"""Layers that are made of layers."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from fastconv._routes import Activation
from fastconv.nn._fusion import next_steps, take
from fastconv.nn._passes import IDENTITY, Operation, copy, float_dtype, mapped, new_dense
from fastconv.nn.activations import Rectifier
from fastconv.nn.layer import Applied, Backward, Layer, run

#: How many containers may stand inside one another.
MOST_DEPTH = 64


def _advice(stranger: Any) -> str:
    if isinstance(stranger, type):
        return f"; call it, as in {stranger.__name__}()"
    if type(stranger).__module__.startswith("torch."):
        return "; that is PyTorch's, so take it from fastconv.nn"
    return "; unpack a list with *" if isinstance(stranger, list | tuple) else ""


class Container(Layer):
    """Holds layers. Those given by position are named "0", "1" and so on, and those given by keyword keep that name."""

    def __init__(self, /, *layers: Layer, **named: Layer) -> None:
        if len(layers) == 1 and isinstance(layers[0], dict):  # PyTorch's way to name layers
            named, layers = dict(**layers[0], **named), ()
        self.layers = {str(index): layer for index, layer in enumerate(layers)}
        for name, layer in named.items():
            if not name or "." in name or name in self.layers:
                raise ValueError(f"a layer's name must be new, not empty, and free of dots, got {name!r}")
            self.layers[name] = layer
        for name, layer in self.children().items():
            if not isinstance(layer, Layer):
                raise TypeError(f"{name} in {type(self).__name__} must be a layer, got {layer!r:.80}{_advice(layer)}")
        self._depth: int = 1 + max((getattr(layer, "_depth", 0) for layer in self.children().values()), default=0)
        if self._depth > MOST_DEPTH:
            raise ValueError(f"containers may be nested at most {MOST_DEPTH} deep")
        self._refuse_repeats()

    def _refuse_repeats(self) -> None:
        first: dict[int, str] = {}
        for name, layer in self.named_layers():
            is_repeat = first.setdefault(id(layer), name) != name
            if is_repeat and (layer._state() or layer.children() or not layer._is_built_in):
                raise ValueError(f"layers {first[id(layer)]} and {name} are the same object; make one for each place")

    def children(self) -> dict[str, Layer]:
        return {**self.layers, **super().children()}

    def __getitem__(self, key: int | str) -> Any:
        """A layer by its position, or by a name such as "layer1.0.conv1"."""
        if not isinstance(key, str):
            return list(self.layers.values())[key]
        for name, layer in self.named_layers():
            if name == key:
                return layer
        raise KeyError(f"no layer is named {key!r}; the outermost are {', '.join(self.children())}")

    def __iter__(self) -> Iterator[Layer]:
        return iter(self.layers.values())

    def __len__(self) -> int:
        return len(self.layers)

    def _label(self) -> str:
        return type(self).__name__


def _one_array(output: Any) -> np.ndarray:
    if isinstance(output, tuple):
        raise ValueError("nothing can follow a layer with several outputs, such as Heads")
    return output


def _chain(layers: Iterable[Layer], x: Any, needed: bool) -> Applied:
    waiting, backwards = list(layers)[::-1], []
    while waiting:
        _one_array(x)
        residual = take(waiting, Residual)
        if residual is not None:
            rectifier = take(waiting, Rectifier)
            steps: Any = [(residual, {"activation": rectifier.activation if rectifier else IDENTITY})]
        else:
            steps = next_steps(waiting, x.ndim)
        for layer, options in steps:
            x, step = run(layer, x, needed, **options)
            if step:
                needed = True
                backwards.append(step)

    def backward(gradient: Any) -> Any:
        # Letting go of each step frees its activations for the gradients still to come.
        while backwards:
            gradient = backwards.pop()(gradient)
        return gradient

    return x, backward if needed else None


def _summed(backwards: Sequence[Backward | None], gradients: Iterable[Any], needed: bool) -> Any:
    """Run the backward steps of branches that share an input, and add up what they give for it."""
    results = (step(gradient) for step, gradient in zip(backwards, gradients, strict=True) if step)
    return functools.reduce(lambda total, term: mapped(Operation.ADD, total, term) if needed else None, results)


class Sequential(Container):
    """Run layers one after another. A slice of it is a Sequential of the same layers.

    Examples
    --------
    >>> import numpy as np
    >>> from fastconv import nn
    >>> model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 10))
    >>> model.predict(np.zeros((5, 1, 8, 8))).shape
    (5, 10)
    """

    def __getitem__(self, key: int | str | slice) -> Any:
        if isinstance(key, slice):
            return Sequential(**dict(list(self.layers.items())[key]))
        return super().__getitem__(key)

    def _apply(self, x: np.ndarray, needed: bool) -> Applied:
        return _chain(self, x, needed)


class Residual(Container):
    """Run layers one after another, and add the input to their output.

    Parameters
    ----------
    shortcut : Layer, optional
        Applied to the input before it is added. Its name is "downsample", as in PyTorch's ResNets.
    """

    def __init__(self, /, *layers: Layer, shortcut: Layer | None = None, **named: Layer) -> None:
        if "downsample" in named:
            raise ValueError('the name "downsample" is that of the shortcut; pass it as shortcut=')
        if not isinstance(shortcut, Layer | None):
            raise TypeError(f"shortcut must be a layer, got {shortcut!r:.80}")
        self.shortcut = shortcut
        super().__init__(*layers, **named)

    def children(self) -> dict[str, Layer]:
        return {"downsample" if name == "shortcut" else name: child for name, child in super().children().items()}

    def _apply(self, x: np.ndarray, needed: bool, activation: Activation = IDENTITY) -> Applied:
        body, through_body = _chain(self, x, needed)
        skip, through_skip = _chain([] if self.shortcut is None else [self.shortcut], x, needed)
        if _one_array(body).shape != _one_array(skip).shape:
            raise ValueError(
                f"its layers give shape {body.shape}, which cannot be added to shape {skip.shape}; "
                "pass a shortcut= that gives the same shape"
            )
        output = mapped(Operation.ADD, body, skip, activation)
        activated = None if activation == IDENTITY else output

        def backward(gradient: np.ndarray) -> Any:
            if activated is not None:
                gradient = mapped(Operation.MASK, activated, gradient, activation)
            return _summed([through_body, through_skip], [gradient, gradient], needed)

        return output, backward if through_body or through_skip else None


class Heads(Container):
    """Give the input to each layer, and return a tuple of their outputs. It must come last in a model."""

    def _apply(self, x: np.ndarray, needed: bool) -> Applied:
        return _branches(self, x, needed)


def _branches(branches: Container, x: np.ndarray, needed: bool) -> Applied:
    if not branches.layers:
        raise ValueError("it needs at least one layer")
    outputs, backwards = zip(*[run(layer, x, needed) for layer in branches], strict=True)
    backward = functools.partial(_summed, backwards, needed=needed)
    return tuple(map(_one_array, outputs)), backward if any(backwards) else None


class Concat(Container):
    """Give the input to each layer, and join their outputs along the channels. `Identity` makes a U-Net's skip."""

    def _apply(self, x: np.ndarray, needed: bool) -> Applied:
        parts, through_branches = _branches(self, x, needed)
        if len({(part.shape[0], *part.shape[2:]) for part in parts}) > 1 or min(part.ndim for part in parts) < 2:
            shapes = ", ".join(str(part.shape) for part in parts)
            raise ValueError(f"its layers' outputs may differ only in their channels, got shapes {shapes}")
        bounds = [0, *itertools.accumulate(part.shape[1] for part in parts)]
        cuts = [np.s_[:, start:stop] for start, stop in itertools.pairwise(bounds)]
        output = new_dense((len(parts[0]), bounds[-1], *parts[0].shape[2:]), max(map(float_dtype, parts)))
        for part, cut in zip(parts, cuts, strict=True):
            copy(part, output[cut])
        return output, through_branches and (lambda gradient: through_branches([gradient[cut] for cut in cuts]))

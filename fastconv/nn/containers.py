"""Layers that are made of layers."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from fastconv.graph import operators
from fastconv.nn._attributes import members
from fastconv.nn._running import as_symbols, call, floats
from fastconv.nn.layer import Layer, check_layer, note_replacement, refuse_repeats

#: How many containers may stand inside one another.
MOST_DEPTH = 64
_SHORTCUT = ("shortcut", "downsample")


class Container(Layer):
    """Holds layers. Those given by position are named "0", "1" and so on, and those given by keyword keep that name."""

    layers: dict[str, Layer]
    _deleted: tuple[str, ...] = ()

    def __init__(self, /, *layers: Layer, **named: Layer) -> None:
        if len(layers) == 1 and isinstance(layers[0], dict):  # PyTorch's way to name layers
            named, layers = dict(**layers[0], **named), ()
        vars(self)["layers"] = {str(index): layer for index, layer in enumerate(layers)}
        for name, layer in named.items():
            self._check_new_name(name)
            self.layers[name] = layer
        for name, layer in self.layers.items():
            check_layer(layer, name, self)
        for name, layer in self.children().items() if self._is_built_in else ():
            if name != "downsample" and layer not in self.layers.values():
                raise ValueError(f"{type(self).__name__} would not run {name}; pass it to the container's constructor")
        self._check_structure()

    def _check_new_name(self, name: str) -> None:
        if not name or "." in name or name in self.children():
            raise ValueError(f"a layer's name must be new, not empty, and free of dots, got {name!r}")

    def _check_structure(self) -> None:
        self._depth: int = 1 + max((getattr(layer, "_depth", 0) for layer in self.children().values()), default=0)
        if self._depth > MOST_DEPTH:
            raise ValueError(f"containers may be nested at most {MOST_DEPTH} deep")
        refuse_repeats(self.named_layers())

    def children(self) -> dict[str, Layer]:
        others = {name: value for name, value in vars(self).items() if name != "layers"}
        return {**self.layers, **members(others, Layer)}

    def _put(self, name: str, layer: Layer | None) -> None:
        if name not in self.layers and name in self.children():
            return super()._put(name, layer)
        old = self.layers.get(name)
        if layer is None:
            del self.layers[name]
            self._deleted = tuple({*self._deleted, name})
        else:
            if old is None:
                self._check_new_name(name)
            self._check_newcomer(name, layer)
            self.layers[name] = layer
        return note_replacement(old, layer)

    def _check_newcomer(self, name: str, layer: Layer) -> None:
        """Check the layers as they would be with this one in its place."""
        if any(inner is self for _, inner in layer.named_layers()):
            raise ValueError(f"{name} cannot be a layer that holds this {type(self).__name__} itself")
        trial = Container.__new__(Container)
        vars(trial)["layers"] = {**self.children(), name: layer}
        trial._check_structure()
        self._depth = trial._depth

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["layers"][name]
        except KeyError:
            return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        layers = vars(self).get("layers")
        # A subclass with a `forward` of its own may keep layers beside those that the container runs.
        is_added = isinstance(value, Layer) and (self._is_built_in or name in self._deleted) and name not in vars(self)
        if layers is not None and (name in layers or (is_added and not hasattr(type(self), name))):
            self[name] = value
        elif name == "layers" or (layers is not None and self._is_built_in and members({name: value}, Layer)):
            raise AttributeError(f"{type(self).__name__} would not run {name}; assign one layer at a time, by its name")
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name in self.layers:
            del self[name]
        else:
            super().__delattr__(name)

    def _name(self, key: Any) -> str:
        if isinstance(key, slice):
            raise TypeError(f"the layers of a {type(self).__name__} are taken and replaced one at a time, got {key}")
        return key if isinstance(key, str) else list(self.layers)[key]

    def __getitem__(self, key: object) -> Any:
        """A layer by its position, or by a name such as "layer1.0.conv1"."""
        name = self._name(key)
        return self.layers[name] if name in self.layers else super().__getitem__(name)

    def __setitem__(self, key: object, layer: Layer) -> None:
        """Replace a layer. A new name adds one at the end."""
        super().__setitem__(self._name(key), layer)

    def __delitem__(self, key: object) -> None:
        """Remove a layer, or a slice of them. The others keep their names."""
        for name in list(self.layers)[key] if isinstance(key, slice) else [self._name(key)]:
            super().__delitem__(name)

    def __iter__(self) -> Iterator[Layer]:
        return iter(self.layers.values())

    def __len__(self) -> int:
        return len(self.layers)

    def _label(self) -> str:
        return type(self).__name__

    def _paths(self) -> list[dict[str, Layer]]:
        """The chains of layers that the input goes through side by side."""
        return [{name: layer} for name, layer in self.layers.items()]

    def _apply(self, x: Any) -> Any:
        x._is_forked |= self._wiring != "chained"
        ends = [_chain(path.values(), x) for path in self._paths()]
        if self._wiring == "chained":
            return ends[0]
        if not ends:
            raise ValueError("it needs at least one layer")
        return self._join(*map(_one_array, ends))

    def _join(self, *ends: Any) -> Any:
        """The output, from those of its paths."""
        return ends


def _one_array(output: Any) -> Any:
    if isinstance(output, tuple):
        raise ValueError("nothing can follow a layer with several outputs, such as Heads")
    return output


def _chain(layers: Iterable[Layer], x: Any) -> Any:
    for layer in layers:
        x = _one_array(x)
        # What a user's layer does to its input in place must not reach another branch.
        x = call(layer, x) if layer._is_built_in else as_symbols(call(layer, x.copy() if x._is_forked else x))
    return x


def _of_one_dtype(parts: Iterable[Any]) -> list[Any]:
    parts = list(map(floats, parts))
    widest = max(parts, key=lambda part: part.dtype.itemsize)
    return [floats(part, widest) for part in parts]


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

    _wiring = "chained"

    def __getitem__(self, key: object) -> Any:
        if isinstance(key, slice):
            part = Sequential(**dict(list(self.layers.items())[key]))
            part._training, part._request = self._training, self._request
            return part
        return super().__getitem__(key)

    def _paths(self) -> list[dict[str, Layer]]:
        return [self.layers]


class Residual(Container):
    """Run layers one after another, and add the input to their output.

    Parameters
    ----------
    shortcut : Layer, optional
        Applied to the input before it is added. Its name is "downsample", as in PyTorch's ResNets.
    """

    shortcut: Layer | None
    _wiring = "joined"

    def __init__(self, /, *layers: Layer, shortcut: Layer | None = None, **named: Layer) -> None:
        if not isinstance(shortcut, Layer | None):
            raise TypeError(f"shortcut must be a layer, got {shortcut!r:.80}")
        vars(self)["shortcut"] = shortcut
        super().__init__(*layers, **named)

    def _check_new_name(self, name: str) -> None:
        if name in _SHORTCUT:
            raise ValueError(f'the name "{name}" is that of the shortcut; pass it as shortcut=')
        super()._check_new_name(name)

    @property
    def downsample(self) -> Layer | None:
        return self.shortcut

    def _name(self, key: object) -> str:
        return "downsample" if key == "shortcut" else super()._name(key)

    def _put(self, name: str, layer: Layer | None) -> None:
        if name not in _SHORTCUT:
            return super()._put(name, layer)
        if layer is not None:
            check_layer(layer, name, self)
            self._check_newcomer("downsample", layer)
        note_replacement(self.shortcut, layer)
        vars(self)["shortcut"] = layer
        return None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SHORTCUT and "layers" in vars(self):
            self._put(name, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name in _SHORTCUT:
            self._put(name, None)
        else:
            super().__delattr__(name)

    def children(self) -> dict[str, Layer]:
        return {"downsample" if name == "shortcut" else name: child for name, child in super().children().items()}

    def _paths(self) -> list[dict[str, Layer]]:
        return [self.layers, {} if self.shortcut is None else {"downsample": self.shortcut}]

    def _join(self, body: Any, skip: Any) -> Any:  # type: ignore[override]
        if body.shape != skip.shape:
            raise ValueError(
                f"its layers give shape {body.shape}, which cannot be added to shape {skip.shape}; "
                "pass a shortcut= that gives the same shape"
            )
        return operators.apply(*_of_one_dtype([body, skip]), function=np.add)


class Heads(Container):
    """Give the input to each layer, and return a tuple of their outputs. It must come last in a model."""

    _wiring = "separate"


class Concat(Container):
    """Give the input to each layer, and join their outputs along the channels. `Identity` makes a U-Net's skip."""

    _wiring = "joined"

    def _join(self, *parts: Any) -> Any:
        if len({(part.shape[0], *part.shape[2:]) for part in parts}) > 1 or min(part.ndim for part in parts) < 2:
            shapes = ", ".join(str(part.shape) for part in parts)
            raise ValueError(f"its layers' outputs may differ only in their channels, got shapes {shapes}")
        return operators.concatenate(*_of_one_dtype(parts), axis=1)

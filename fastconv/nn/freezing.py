"""Translate a model into an inference graph."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from fastconv._core.arrays import FLOAT32
from fastconv.graph import Network
from fastconv.graph.structure import Graph, Input, Node
from fastconv.graph.tensors import Function, Value, memory_order
from fastconv.nn._attributes import built_in_base, joined

if TYPE_CHECKING:
    from fastconv.nn.layer import Layer


def freeze(model: Layer, precision: str) -> Network:
    """Return a fused copy of `model` that computes what `model.predict` does. See `Layer.freeze`."""
    dtype = np.result_type(FLOAT32, *(parameter.data.dtype for parameter in model.parameters()))
    translation = _Translation(model.astype(dtype))
    outputs = translation.add(translation.model, "", [translation.input])
    return Network(Graph(translation.nodes, {}, [Input(translation.input, dtype)], outputs, precision=precision))


class _Translation:
    """Each layer's output is a value of the layer's name."""

    def __init__(self, model: Layer) -> None:
        self.model, taken = model, dict(model.named_layers())
        # A layer's own name has no dot at its end.
        self.input, self.output = (f"{name}." if name in taken else name for name in ("input", "output"))
        self.nodes: list[Node] = []

    def add(self, layer: Any, name: str, inputs: list[str]) -> list[str]:
        """Append the nodes of a layer, and return the names of its outputs."""
        _only(inputs)
        if not layer._is_built_in:
            return self.node(layer, name, functools.partial(unfused, layer=layer), inputs)
        if not layer._wiring:
            return self.node(layer, name, layer._to_graph, inputs)
        ends = [self.chain(path, name, inputs) for path in layer._paths()]
        if layer._wiring == "chained":
            return self.node(layer, name, _same, ends[0]) if name and len(ends[0]) == 1 else ends[0]
        if not ends:
            raise ValueError(f"{name or 'the model'} is a {built_in_base(layer).__name__} without layers")
        parts = list(map(_only, ends))
        return self.node(layer, name, layer._to_graph, parts) if layer._wiring == "joined" else parts

    def chain(self, layers: dict[str, Layer], name: str, values: list[str]) -> list[str]:
        for key, layer in layers.items():
            values = self.add(layer, joined(name, key), values)
        return values

    def node(self, layer: Layer, name: str, function: Callable[..., Value], inputs: list[str]) -> list[str]:
        name = name or self.output
        self.nodes.append(Node(name, type(layer).__name__, function, inputs, [name], {}, any_size=layer._any_size))
        return [name]


def _only(names: list[str]) -> str:
    if len(names) > 1:
        raise ValueError(f"nothing can follow a layer with several outputs, such as the Heads of {', '.join(names)}")
    return names[0]


def _same(x: Value) -> Value:
    return x


def _predict(layer: Layer, x: np.ndarray, out: np.ndarray) -> None:
    result = layer.predict(x, len(x))
    if result.shape != out.shape:
        raise ValueError(f"{type(layer).__name__} gave shape {result.shape}, but {out.shape} for zeros of that size")
    out[...] = result


def unfused(x: Value, layer: Layer) -> Value:
    """Run a layer's own code. A trial on zeros finds the shape of its output."""
    trial = layer.predict(np.zeros(x.shape, x.dtype), max(x.shape[0], 1))
    if isinstance(trial, tuple):
        raise ValueError("a layer of your own cannot be frozen if it has several outputs; build it with Heads")
    step = Function(functools.partial(_predict, layer), x, operation=type(layer).__name__)
    return step.emit(trial.shape, x.dtype, memory_order(x) if trial.ndim == x.ndim else None)

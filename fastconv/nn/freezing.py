"""Translate a model into an inference graph."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastconv._core.arrays import FLOAT32
from fastconv.graph import Network, convolutions, elementwise, movement, statistics
from fastconv.graph.structure import Graph, Input, Node
from fastconv.graph.tensors import Function, Value, checked_axis, memory_order
from fastconv.nn._arguments import check_input
from fastconv.nn.activations import Rectifier, Sigmoid, Softmax, Tanh
from fastconv.nn.containers import Concat, Heads, Residual, Sequential
from fastconv.nn.layer import Layer, joined
from fastconv.nn.normalization import BatchNorm, Standardize
from fastconv.nn.pooling import Pool
from fastconv.nn.shaping import Dropout, Flatten, Identity, Upsample, _sparse_rows
from fastconv.nn.weighted import Conv, Linear


def freeze(model: Layer) -> Network:
    """Return a fused copy of `model` that computes what `model.predict` does. See `Layer.freeze`."""
    dtype = np.result_type(FLOAT32, *(parameter.data.dtype for parameter in model.parameters()))
    translation = _Translation(model.astype(dtype))
    outputs = translation.add(translation.model, "", [translation.input])
    return Network(Graph(translation.nodes, {}, [Input(translation.input, dtype)], outputs))


def _built_in_kind(layer: Layer) -> type | None:
    """The class whose code runs the layer, unless a user's `forward` does."""
    return next(kind for kind in type(layer).__mro__ if "_apply" in vars(kind)) if layer._is_built_in else None


class _Translation:
    """Each layer's output is a value of the layer's name."""

    def __init__(self, model: Layer) -> None:
        self.model, taken = model, dict(model.named_layers())
        # A layer's own name has no dot at its end.
        self.input, self.output = (f"{name}." if name in taken else name for name in ("input", "output"))
        self.nodes: list[Node] = []

    def add(self, layer: Any, name: str, inputs: list[str]) -> list[str]:
        """Append the nodes of a layer, and return the names of its outputs."""
        kind = _built_in_kind(layer)
        _only(inputs)
        if kind in (Sequential, Residual):
            body = inputs
            for key, child in layer.layers.items():
                body = self.add(child, joined(name, key), body)
            if kind is Sequential:
                return self.node(layer, name, _same, body) if name and len(body) == 1 else body
            skip = inputs if layer.shortcut is None else self.add(layer.shortcut, joined(name, "downsample"), inputs)
            return self.node(layer, name, _residual, [_only(body), _only(skip)])
        if kind in (Concat, Heads):
            parts = [_only(self.add(child, joined(name, key), inputs)) for key, child in layer.layers.items()]
            if not parts:
                raise ValueError(f"{name or 'the model'} is a {kind.__name__} without layers")
            return parts if kind is Heads else self.node(layer, name, movement.concatenate, parts, axis=1)
        return self.node(layer, name, _LAYERS.get(kind, _unfused), inputs, layer=layer)

    def node(self, layer: Layer, name: str, function: Any, inputs: list[str], /, **attributes: Any) -> list[str]:
        name = name or self.output
        self.nodes.append(Node(name, type(layer).__name__, function, inputs, [name], attributes))
        return [name]


def _only(names: list[str]) -> str:
    if len(names) > 1:
        raise ValueError(f"nothing can follow a layer with several outputs, such as the Heads of {', '.join(names)}")
    return names[0]


def _same(x: Value, layer: Layer | None = None) -> Value:
    return x


def _residual(body: Value, skip: Value) -> Value:
    if body.shape != skip.shape:
        raise ValueError(f"its layers give shape {body.shape}, which cannot be added to shape {skip.shape}")
    return elementwise.add(body, skip)


def _conv(x: Value, layer: Conv) -> Value:
    check_input(x, layer.rank, layer.in_channels)  # type: ignore[arg-type]
    options = {name: getattr(layer, name) for name in ("stride", "padding", "dilation", "groups", "padding_mode")}
    options.update(transposed=layer.transposed, output_padding=(layer._output_padding() or [0])[0])
    return convolutions.convolution(x, layer.weight.data, layer.bias.data if layer.bias else None, **options)


def _linear(x: Value, layer: Linear) -> Value:
    product = convolutions.matrix_product(x, layer.weight.data.T)
    return elementwise.add(product, layer.bias.data) if layer.bias else product


def _batch_norm(x: Value, layer: BatchNorm) -> Value:
    if not layer.track_running_stats:
        return _unfused(x, layer)
    ones = np.ones(layer.num_features)
    weight, bias = layer.weight.data if layer.weight else ones, layer.bias.data if layer.bias else 0 * ones
    return statistics.batch_norm(x, weight, bias, layer.running_mean, layer.running_var, epsilon=layer.eps)


def _standardize(x: Value, layer: Standardize) -> Value:
    channels = x.shape[checked_axis(1, x.ndim)]
    mean, std = (np.array(values * (channels if len(values) == 1 else 1)) for values in (layer.mean, layer.std))
    return statistics.batch_norm(x, np.sign(std), np.zeros_like(std), mean, std**2, epsilon=0)


def _pool(x: Value, layer: Pool) -> Value:
    check_input(x, layer.rank)  # type: ignore[arg-type]
    return statistics.pool(x, kind=layer.kind, window=layer._window())


def _flatten(x: Value, layer: Flatten) -> Value:
    start, end = (checked_axis(axis, x.ndim) for axis in (layer.start_dim, layer.end_dim))
    if not 1 <= start <= end:
        raise ValueError(f"the axes to merge must be in order and after the batch's, in an input of shape {x.shape}")
    return movement.reshape(x, (*x.shape[:start], math.prod(x.shape[start : end + 1]), *x.shape[end + 1 :]))


def _upsample(x: Value, layer: Upsample) -> Value:
    method = "nearest" if layer.mode == "nearest" else "corners" if layer.align_corners else "centres"
    for axis, before, after, step in reversed(layer._axes(x.shape[2:])):
        # The layer's own sparse matrix, with its rows padded to one length by weights of zero.
        starts, cells, weights = _sparse_rows(before, after, step, method, False, x.dtype)
        entries, stops = starts[:-1, None] + np.arange(np.diff(starts).max()), starts[1:, None]
        inside = np.minimum(entries, stops - 1)
        x = movement.resample(x, axis + 2, cells[inside], weights[inside] * (entries < stops))
    return x


def _rectifier(x: Value, layer: Rectifier) -> Value:
    return elementwise.activate(x, activation=layer.activation)


def _sigmoid(x: Value, layer: Sigmoid) -> Value:
    return elementwise.sigmoid(x)


def _tanh(x: Value, layer: Tanh) -> Value:
    return elementwise.tanh(x)


def _softmax(x: Value, layer: Softmax) -> Value:
    return statistics.softmax(x, axis=layer.dim)


def _predict(layer: Layer, x: np.ndarray, out: np.ndarray) -> None:
    result = layer.predict(x, len(x))
    if result.shape != out.shape:
        raise ValueError(f"{type(layer).__name__} gave shape {result.shape}, but {out.shape} for zeros of that size")
    out[...] = result


def _unfused(x: Value, layer: Layer) -> Value:
    """Run a layer's own code. A trial on zeros finds the shape of its output."""
    trial = layer.predict(np.zeros(x.shape, x.dtype), max(x.shape[0], 1))
    if isinstance(trial, tuple):
        raise ValueError("a layer of your own cannot be frozen if it has several outputs; build it with Heads")
    step = Function(functools.partial(_predict, layer), x, operation=type(layer).__name__)
    return step.emit(trial.shape, x.dtype, memory_order(x) if trial.ndim == x.ndim else None)


_LAYERS: dict[type | None, Callable[..., Value]] = {
    Conv: _conv,
    Linear: _linear,
    BatchNorm: _batch_norm,
    Standardize: _standardize,
    Pool: _pool,
    Flatten: _flatten,
    Upsample: _upsample,
    Rectifier: _rectifier,
    Sigmoid: _sigmoid,
    Tanh: _tanh,
    Softmax: _softmax,
    Dropout: _same,
    Identity: _same,
}

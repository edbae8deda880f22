"""Arithmetic and activations, cell by cell, with broadcasting."""

import enum
from collections.abc import Callable
from typing import Any

import numpy as np

from fastconv._conv.routes import Activation
from fastconv._core import runtime
from fastconv._core.arrays import FLOAT32, FLOAT64
from fastconv._ops import graph_kernels
from fastconv.graph.tensors import Call, Function, Step, Value, broadcast_shape, common_order, memory_order

NO_ACTIVATION = Activation()
_MOST_COPIED_AXES = 6


class Curve(enum.IntEnum):
    """What a `Map` ends with, in the order of `Curve` in _native/ops/passes.pxi."""

    CLAMP = 0  # an `Activation`
    SIGMOID = 1
    SWISH = 2
    HARD_SWISH = 3  # x * clip(slope * x + 1/2, 0, 1)
    PRELU = 4  # the factor applies only to negative values
    ERF = 5


_CYCLES_PER_NUMBER = {Curve.SIGMOID: 1.0, Curve.SWISH: 1.0, Curve.ERF: 30.0}


class Map(Step):
    """``curve(value * factor + term)`` in one threaded pass. The inputs are those three; the last two may be None."""

    in_place = True

    def __init__(
        self,
        value: Value,
        factor: Value | None = None,
        term: Value | None = None,
        curve: Curve = Curve.CLAMP,
        activation: Activation = NO_ACTIVATION,
    ) -> None:
        super().__init__(value, factor, term)
        self.curve, self.activation = curve, activation

    @property
    def is_linear(self) -> bool:
        return self.curve == Curve.CLAMP and self.activation == NO_ACTIVATION

    @property
    def operation(self) -> str:  # type: ignore[override]
        _, factor, term = self.inputs
        done = {"multiply": factor is not None, "add": term is not None, self.curve.name.lower(): not self.is_linear}
        return ", ".join(name for name in done if done[name]) or "copy"

    def shape_for(self, *inputs: Any) -> tuple[int, ...]:
        return broadcast_shape(inputs)

    def bind(self, out: np.ndarray, *inputs: Any) -> list[Call]:
        # Adding -0.0 changes nothing, not even the sign of a zero.
        operands = [
            out.dtype.type(neutral) if array is None else array
            for array, neutral in zip(inputs, (0, 1, -0.0), strict=True)
        ]
        order = memory_order(out)
        arrays = [np.broadcast_to(array, out.shape).transpose(order) for array in (out, *operands)]
        arrays = [array if array.ndim else array[None] for array in arrays]
        threads = runtime.threads_for(out.size * _CYCLES_PER_NUMBER.get(self.curve, 0.4))
        return [graph_kernels(out.dtype).map_pass(arrays, self.curve, *self.activation, threads)]

    def result(self) -> Value:
        values = [value for value in self.inputs if value is not None]
        dtype = common_dtype(*values)
        check_float(dtype)
        shape = np.broadcast_shapes(*(value.shape for value in values))
        return self.emit(shape, dtype, common_order(values, len(shape)))


def is_float(dtype: np.dtype) -> bool:
    return dtype in (FLOAT32, FLOAT64)


def check_float(dtype: np.dtype) -> None:
    if not is_float(dtype):
        raise TypeError(f"it needs float32 or float64 data, got {dtype}")


def common_dtype(*values: Value) -> np.dtype:
    if any(value.dtype != values[0].dtype for value in values):
        raise TypeError(f"its inputs must have one dtype, got {', '.join(str(value.dtype) for value in values)}")
    return values[0].dtype


def number(value: Any, like: Value) -> np.ndarray:
    """A constant of another value's dtype."""
    return np.asarray(value, like.dtype)


def bind_copy(out: np.ndarray, source: np.ndarray) -> list[Call]:
    """Copy between arrays of one shape and dtype."""
    if not (is_float(out.dtype) and out.size and 1 <= out.ndim <= _MOST_COPIED_AXES):
        return [lambda: np.copyto(out, source)]
    order, module = memory_order(out), graph_kernels(out.dtype)
    return [module.copy_pass(out.transpose(order), source.transpose(order), runtime.threads_for(out.size / 2))]


def apply(function: Callable[..., Any], *values: Value, dtype: np.dtype | None = None) -> Value:
    """A NumPy function of broadcast values that takes ``out=``."""
    shape = np.broadcast_shapes(*(value.shape for value in values))
    step = Function(function, *values)
    step.is_elementwise = True
    return step.emit(shape, dtype or common_dtype(*values), common_order(values, len(shape)))


def _uses_kernel(first: Value, second: Value) -> bool:
    return is_float(first.dtype) and not (isinstance(first, np.ndarray) and isinstance(second, np.ndarray))


def add(first: Value, second: Value) -> Value:
    if not _uses_kernel(first, second):
        return apply(np.add, first, second)
    return (Map(second, None, first) if isinstance(first, np.ndarray) else Map(first, None, second)).result()


def subtract(first: Value, second: Value) -> Value:
    if not _uses_kernel(first, second):
        return apply(np.subtract, first, second)
    if isinstance(second, np.ndarray):
        return add(first, np.asarray(-second))
    return Map(second, number(-1, second), first).result()


def multiply(first: Value, second: Value) -> Value:
    if not _uses_kernel(first, second):
        return apply(np.multiply, first, second)
    return (Map(second, first) if isinstance(first, np.ndarray) else Map(first, second)).result()


def scale(value: Value, factor: float) -> Value:
    return value if factor == 1 else multiply(value, number(factor, value))


def activate(value: Value, *, activation: Activation) -> Value:
    return Map(value, activation=activation).result()


def sigmoid(value: Value) -> Value:
    return Map(value, curve=Curve.SIGMOID).result()


def tanh(value: Value) -> Value:
    return apply(np.tanh, value)


def cast(value: Value, dtype: np.dtype) -> Value:
    def convert(array: np.ndarray, out: np.ndarray) -> None:
        np.copyto(out, array, "unsafe")

    return value if value.dtype == dtype else apply(convert, value, dtype=dtype)

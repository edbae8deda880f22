"""Arithmetic and activations, element by element, with broadcasting."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastconv._core.activation import ACTIVATIONS, IDENTITY, Activation
from fastconv._core.arrays import FLOAT32, FLOAT64
from fastconv._core.geometry import Shape
from fastconv._ops.elementwise import Instruction, bind_copy, bind_pass
from fastconv.graph.placeholders import tensors_among
from fastconv.graph.tensors import Call, Function, Step, Value, broadcast_shape, common_order

_LARGEST_EXPANDED_POWER = 4
_MOST_SHAPE_NUMBERS = 1024


class Elementwise(Step):
    """A list of instructions in one threaded pass, or a copy if there are none.

    If it `repeats`, an input that is shorter than the output along an axis gives each of its elements several times.
    """

    in_place = True

    def __init__(
        self, inputs: Sequence[Value | None], instructions: Sequence[Instruction] = (), repeats: bool = False
    ) -> None:
        super().__init__(*inputs)
        self._instructions, self.repeats = instructions, repeats

    @property
    def instructions(self) -> Sequence[Instruction]:
        """Their sources count only the inputs that are not None."""
        return self._instructions

    @property
    def operation(self) -> str:  # type: ignore[override]
        names = []
        for opcode, _, activation in self.instructions:
            names += {"activate": [], "multiply_add": ["multiply", "add"]}.get(opcode, [opcode])
            names += [activation.kind] * (activation != IDENTITY)
        return ", ".join(dict.fromkeys(names)).replace("_", " ") or "repeat"

    def shape_for(self, *inputs: Any) -> Shape | None:
        return None if self.repeats else broadcast_shape(inputs)

    def bind(self, out: np.ndarray, *inputs: Any) -> list[Call]:
        arrays = [array for array in inputs if array is not None]
        if self.repeats:
            out, *arrays = _with_axes_for_repeats([out, *arrays])
        instructions = self.instructions
        return [bind_pass(out, arrays, instructions) if instructions else bind_copy(out, *arrays)]

    def result(self) -> Value:
        values = [value for value in self.inputs if value is not None]
        dtype = common_dtype(*values)
        check_float(dtype)
        shape = broadcast_shape(values)
        return self.emit(shape, dtype, common_order(values, len(shape)))


def _with_axes_for_repeats(arrays: list[np.ndarray]) -> list[np.ndarray]:
    """Cut each axis along which inputs repeat in two, so that they only broadcast."""
    shape = arrays[0].shape
    shorter = {
        axis: array.shape[axis]
        for array in arrays[1:]
        for axis in range(-array.ndim, 0)
        if 1 < array.shape[axis] < shape[axis]
    }

    def lengths(length: int, axis: int) -> tuple[int, ...]:
        return (length,) if axis not in shorter else (min(length, shorter[axis]), max(length // shorter[axis], 1))

    return [
        array.reshape([part for axis in range(-array.ndim, 0) for part in lengths(array.shape[axis], axis)])
        for array in arrays
    ]


class Map(Elementwise):
    """``activation(value * factor + term)``: what can be folded into other steps. The last two inputs may be None."""

    def __init__(
        self, value: Value, factor: Value | None = None, term: Value | None = None, activation: Activation = IDENTITY
    ) -> None:
        super().__init__((value, factor, term))
        self.activation = activation

    @property
    def is_linear(self) -> bool:
        return self.activation == IDENTITY

    @property
    def instructions(self) -> Sequence[Instruction]:
        _, factor, term = self.inputs
        if factor is None and term is None:
            return [Instruction("activate", (0,), self.activation)]
        opcode = "add" if factor is None else "multiply" if term is None else "multiply_add"
        sources = (0, 1, 2) if opcode == "multiply_add" else (0, 1)
        if self.activation.is_clamp:
            return [Instruction(opcode, sources, self.activation)]
        return [Instruction(opcode, sources), Instruction("activate", (len(sources),), self.activation)]


def is_float(dtype: np.dtype) -> bool:
    return dtype in (FLOAT32, FLOAT64)


def check_float(dtype: np.dtype) -> None:
    if not is_float(dtype):
        raise TypeError(f"it needs float32 or float64 data, got {dtype}")


def common_dtype(*values: Value) -> np.dtype:
    for other in values[1:]:
        if other.dtype != values[0].dtype:
            raise TypeError(f"its inputs must have one dtype, got {', '.join(str(value.dtype) for value in values)}")
    return values[0].dtype


def number(value: Any, like: Value) -> np.ndarray:
    """A constant of another value's dtype."""
    return np.asarray(value, like.dtype)


def apply(function: Callable[..., Any], *values: Value, dtype: np.dtype | None = None) -> Value:
    """A NumPy function of broadcast values that takes ``out=``. On floats, passes.py replaces the common ones."""
    shape = broadcast_shape(values)
    if math.prod(shape) <= _MOST_SHAPE_NUMBERS and not tensors_among(values):
        # Exporters' arithmetic on shapes is repeated for every size, and a step would take longer than the work.
        out = np.empty(shape, dtype or common_dtype(*values))
        if out.size:
            function(*values, out=out)
        return out
    step = Function(function, *values)
    step.is_elementwise = True
    return step.emit(shape, dtype or common_dtype(*values), common_order(values, len(shape)))


def operate(opcode: str, *values: Value) -> Value:
    """One `Instruction` on floats."""
    return Elementwise(values, [Instruction(opcode, tuple(range(len(values))))]).result()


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


def expanded_power(base: Value, exponent: float) -> Value | None:
    """A small power of floats in whole quarters, as products and square roots. None for other exponents."""
    if not (0 < abs(exponent) <= _LARGEST_EXPANDED_POWER and 4 * exponent % 1 == 0):
        return None
    fraction, whole = math.modf(abs(exponent))
    factors, root = [base] * int(whole), base
    while fraction:
        root, fraction = apply(np.sqrt, root), 2 * fraction
        factors += [root] * int(fraction)
        fraction %= 1
    product = functools.reduce(multiply, factors)
    return product if exponent > 0 else apply(np.reciprocal, product)


def power(base: Value, exponent: float) -> Value:
    expanded = expanded_power(base, exponent)
    return apply(np.power, base, number(exponent, base)) if expanded is None else expanded


def activate(value: Value, *, activation: Activation) -> Value:
    return Map(value, activation=activation).result()


def sigmoid(value: Value) -> Value:
    return activate(value, activation=ACTIVATIONS["sigmoid"])


def tanh(value: Value) -> Value:
    return activate(value, activation=ACTIVATIONS["tanh"])


def choose(condition: np.ndarray, yes: np.ndarray, no: np.ndarray, out: np.ndarray) -> None:
    out[...] = np.where(condition, yes, no)


def convert(array: np.ndarray, out: np.ndarray) -> None:
    np.copyto(out, array, "unsafe")


def cast(value: Value, dtype: np.dtype) -> Value:
    return value if value.dtype == dtype else apply(convert, value, dtype=dtype)

"""Sweeps: passes over dense activations that know each element's channel, and can sum each channel on their way."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastconv._core import runtime
from fastconv._core.activation import IDENTITY, Activation
from fastconv._core.arrays import FLOAT64
from fastconv._core.geometry import Shape, divide_up
from fastconv._ops import layer_kernels
from fastconv._ops.elementwise import Instruction
from fastconv._ops.operations import Coefficient, SweepKind, SweepSum
from fastconv.graph.elementwise import Elementwise, Map, multiply
from fastconv.graph.gates import sole_opcode
from fastconv.graph.movement import reshape
from fastconv.graph.statistics import reduce
from fastconv.graph.tensors import (
    Call,
    Step,
    Tensor,
    Value,
    cut,
    is_dense,
    memory_order,
    same_layout,
    transpose,
    with_leading_ones,
)

_NUMBERS_IN_A_TASK = 1 << 15
_MOST_TASKS = 128
_SHORTEST_ROW = 256


def dense(value: Value, order: Sequence[int] | None = None) -> Value:
    """The value without gaps, and with its axes in this order in memory. It is copied only if it is not so."""
    if not is_dense(value, order):
        value = Map(value).emit(value.shape, value.dtype, order)
    if isinstance(value, Tensor):
        value.root.pinned = True
    return value


def step_of(value: Value | None) -> Any:
    """The step whose very output a value is, or None."""
    return value.step if isinstance(value, Tensor) and value.step and value.step.output is value else None


class Cut(NamedTuple):
    """How a sweep sees an array: see `Sweep` in _native/ops/sweep.pxi. It fixes the order of every sum."""

    sets: int
    numbers: int  #: in a set
    channels: int
    width: int
    parts: int

    @classmethod
    def of(cls, size: int, sets: int, channels: int, width: int = 0, slab: int = 0) -> "Cut":
        numbers = size // sets
        unit = channels if channels >= _SHORTEST_ROW else math.lcm(channels, 16)
        width = width or min(unit * divide_up(_SHORTEST_ROW, unit), numbers)
        parts = divide_up(numbers, max(_NUMBERS_IN_A_TASK, 32 * width, slab))
        return cls(sets, numbers, channels, width, min(parts, divide_up(_MOST_TASKS, sets)))


class Sweep(Step):
    """One `SweepKind`. Its inputs are dense, and go by the names that the kernel has for them.

    Its output is the `coefficients` or the `sums` if it only sums, and otherwise has the values' layout.
    """

    def __init__(self, kind: SweepKind, cut: Cut, activation: Activation = IDENTITY, **inputs: Value | None) -> None:
        given = {name: value for name, value in inputs.items() if value is not None}
        super().__init__(*given.values())
        self.roles = list(given)
        self.kind, self.cut, self.activation = kind, cut, activation
        self.operation = kind.name.lower().replace("_", " ")
        self.groups, self.pixels, self.epsilon, self.shares_statistics = 0, 0, 0.0, False
        #: The size of the pooling windows, if it has `chosen` values.
        self.window: Shape = ()
        only_sums = {SweepKind.MOMENTS: "coefficients", SweepKind.PRODUCT_SUMS: "sums", SweepKind.NORM_SUMS: "sums"}
        self.result_role = only_sums.get(kind, "out")
        self.in_place = self.result_role == "out"

    def __getitem__(self, role: str) -> Any:
        return self.inputs[self.roles.index(role)] if role in self.roles else None

    def add(self, role: str, value: Value) -> None:
        self.roles.append(role)
        self.inputs.append(value)

    def add_output(self, role: str, tensor: Tensor) -> Tensor:
        """A further tensor that it writes."""
        tensor.step, tensor.pinned = self, True
        self.add(role, tensor)
        return tensor

    def _rows(self) -> int:
        sets = 1 if self.shares_statistics else self.cut.sets
        rows = Coefficient.COEFFICIENTS if self.kind == SweepKind.MOMENTS else SweepSum.SWEEP_SUMS
        return sets * rows * self.cut.channels

    def _add_totals(self) -> None:
        self.add_output("totals", Tensor.dense([2 * self.cut.sets * self.cut.parts * self.cut.channels], FLOAT64))

    def sums(self) -> Value:
        """Let a sweep with an `out` sum it too."""
        if self["sums"] is None:
            self._add_totals()
            self.add_output("sums", Tensor.dense([self._rows()], self["values"].dtype))
        return self["sums"]

    def result(self) -> Value:
        values = self["values"]
        if self.in_place:
            result = self.emit(values.shape, values.dtype, memory_order(values))
        else:
            self._add_totals()
            result = self.emit([self._rows()], values.dtype)
        self.output.pinned = True
        return result

    def absorb(self, term: Value | None, activation: Activation) -> bool:
        if self.kind != SweepKind.NORM or self.activation != IDENTITY or not can_sweep(activation):
            return False
        if term is not None:
            if self["other"] is not None or not same_layout(term, self.output):
                return False
            self.add("other", dense(term, memory_order(self.output)))
        self.activation = activation
        return True

    def bind(self, out: np.ndarray, *inputs: Any) -> list[Call]:
        named = dict(zip([*self.roles, self.result_role], [*inputs, out], strict=True))
        windows = _window_offsets(named["values"].shape[1:], self.window) if self.window else None
        arrays = {role: array.ravel("K") for role, array in named.items()}
        threads = runtime.threads_for(arrays["values"].size * (0.5 if self.activation.kind == "clamp" else 1.5))
        settings = self.activation, (self.groups, self.pixels, self.epsilon, self.shares_statistics)
        return [layer_kernels(out.dtype).BoundSweep(self.kind, arrays, self.cut, *settings, windows, threads)]


def _window_offsets(shape: Shape, kernel: Shape) -> tuple[np.ndarray, np.ndarray]:
    steps = np.array([math.prod(shape[axis + 1 :]) * shape[0] for axis in range(1, len(shape))], np.intp)
    counts = (1, *(length // size for length, size in zip(shape[2:], kernel[1:], strict=True)))
    origins, offsets = (np.indices(box, np.intp).reshape(len(box), -1) for box in (counts, kernel))
    return (steps * kernel) @ origins, steps @ offsets


def can_sweep(activation: Activation) -> bool:
    return activation.kind != "prelu" and (activation.scale, activation.shift) == (1, 0)


def row_of(rows: Value, row: int, channels: int, count: int = SweepSum.SWEEP_SUMS) -> Value:
    """One row of each set's sums or coefficients, in shape (sets, channels)."""
    return cut(reshape(rows, (-1, count * channels)), {1: slice(row * channels, (row + 1) * channels)})


def activation_gradient(gradient: Value, values: Value, activation: Activation) -> Value:
    """`values` is the activation's input or, if its `derivative_takes_output`, its output."""
    step = Elementwise([gradient, values], [Instruction("gradient", (0, 1), activation)])
    return step.emit(values.shape, values.dtype, memory_order(values))


def _cut_for_sums(value: Value, shape: Shape) -> Cut | None:
    """How a sweep can sum a dense value to this shape, which has as many axes."""
    order = memory_order(value)
    if value.ndim < 2 or not value.size or not is_dense(value, order):
        return None
    axes = [axis for axis in order if value.shape[axis] > 1]
    summed = [place for place, axis in enumerate(axes) if shape[axis] == 1]
    if not summed or summed[-1] - summed[0] >= len(summed):
        return None
    sets, channels = (math.prod(shape[axis] for axis in part) for part in (axes[: summed[0]], axes[summed[-1] :]))
    return Cut.of(value.size, sets, channels) if sets == 1 or value.size >= sets * _SHORTEST_ROW else None


def _shaped(sums: Value, shape: Shape, order: Sequence[int]) -> Value:
    return transpose(reshape(sums, [shape[axis] for axis in order]), np.argsort(order).tolist())


def summed_to(value: Value, shape: Shape, factor: Value | None = None) -> Value:
    """The value, or its product with `factor`, summed over the axes along which `shape` was broadcast to its own.

    Where it can, the step that makes the value sums it too, and a product is never stored.
    """
    full = with_leading_ones(shape, value.ndim)
    axes = [axis for axis, length in enumerate(value.shape) if full[axis] != length]
    order, step, cut = memory_order(value), step_of(value), _cut_for_sums(value, full)
    if factor is not None:
        if not (cut and same_layout(factor, value)):
            return summed_to(multiply(value, factor), shape)
        sums = Sweep(SweepKind.PRODUCT_SUMS, cut, values=dense(factor, order), other=dense(value, order)).result()
        return reshape(_shaped(row_of(sums, SweepSum.MOMENT, cut.channels), full, order), shape)
    if cut and sole_opcode(step) == "gradient" and all(same_layout(each, value) for each in step.inputs):
        other, values = (dense(each, order) for each in step.inputs)
        masking = Sweep(SweepKind.MASK, cut, step.instructions[0].activation, values=values, other=other)
        masking.output, masking.number, masking.names = step.output, step.number, step.names
        step = masking.output.step = masking
        step.output.pinned = True
    if cut and isinstance(step, Sweep) and step.kind in (SweepKind.MASK, SweepKind.NORM_GRADIENT) and not step.window:
        sets = 1 if step.shares_statistics else step.cut.sets
        if step.cut.channels == cut.channels and cut.sets in (1, sets):
            sums = row_of(step.sums(), SweepSum.TOTAL, cut.channels)
            return reshape(_shaped(sums if cut.sets == sets else reduce("sum", sums, [0]), full, order), shape)
    result = reduce("sum", value, axes) if axes else value
    return result if result.shape == shape else reshape(result, shape)


class Dropout(Step):
    """Zeroes a share of a dense input. Which elements go follows from the second input, a seed."""

    operation = "dropout"
    in_place = True

    def __init__(self, input: Value, seed: Value, share: float) -> None:
        super().__init__(input, seed)
        self.share = share

    def bind(self, out: np.ndarray, *inputs: Any) -> list[Call]:
        (values, seed), share = inputs, self.share
        threshold, scale = min(round(share * 2**32), 2**32 - 1), 1 / (1 - share) if share < 1 else 0
        drop, threads = layer_kernels(out.dtype).drop, runtime.threads_for(out.size)
        source, target = values.ravel("K"), out.ravel("K")
        return [lambda: drop(source, target, int(seed), threshold, scale, threads)]

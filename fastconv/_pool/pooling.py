"""The bodies of pooling and its gradients, for every rank."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastconv._core import geometry, runtime
from fastconv._core.arrays import FLOAT64, as_array, as_native, is_native, tracer_among, working_dtype
from fastconv._core.frame import Frame, check_gradient_shape, delivered
from fastconv._core.geometry import LARGEST_ARGUMENT, Axis, Padding, Shape, Sizes, divide_up, whole_number
from fastconv._core.machine import Setting, current_machine
from fastconv._core.replay import BoundKernel, note, note_data
from fastconv._core.slabs import SLAB_BYTES, Box, all_channels, slabs
from fastconv._pool import planner, pool_kernels

if TYPE_CHECKING:
    from fastconv._pool._pool_kernels import BoundPool, PoolKernel

OutputSize = int | Sequence[int | None] | None
_MOST_FLOAT32_TERMS = 256  # in one element of a gradient
_FEWEST_SCATTERED_ELEMENTS = 16  # in a window of a planar max pool, whose gradient is then mostly zeros
_GRADIENT_COST = 2  # relative to the forward pass
_INDEX = np.dtype(np.int64)


class PoolSpec(NamedTuple):
    """A pool's arguments as the user gave them. `max_pool2d` and `avg_pool2d` describe them."""

    rank: int
    kind: str  # "max" or "average"
    data_format: str = "channels_first"
    kernel_size: Sizes = 1
    stride: Sizes | None = None
    padding: Padding = 0
    dilation: Sizes = 1
    ceil_mode: bool = False
    count_include_pad: bool = True
    divisor_override: int | None = None
    adaptive: bool = False  # the windows follow from `output_size` alone
    output_size: OutputSize = None


class PoolPlan:
    """All that follows from a spec and the input's layout."""

    def __init__(self, spec: PoolSpec, shape: Shape, strides: Shape | None, dtype: np.dtype) -> None:
        self.frame = Frame(spec.rank, shape, strides, spec.data_format)
        batch, self.channels, *size = self.frame.shape
        if 0 in size:
            raise ValueError(f"input must have at least one element along each spatial axis, got size {tuple(size)}")
        self.dtype = working_dtype(input=dtype)
        self.averages, self.adaptive = spec.kind == "average", spec.adaptive
        self.result_dtype = self.dtype if self.averages else dtype.newbyteorder("=")
        axes, stops = _adaptive_axes(size, spec.output_size) if spec.adaptive else _regular_axes(size, spec)
        self.counts_padding, divisor = bool(spec.count_include_pad) and not spec.adaptive, spec.divisor_override
        self.divisor = 0 if divisor is None else whole_number(divisor, "divisor_override", -LARGEST_ARGUMENT)
        if divisor == 0:
            raise ValueError("divisor_override must not be 0")
        self.axes, self.padded_stop = geometry.with_unit_axes(batch, axes), [batch, *[1] * (3 - spec.rank), *stops]
        covers = all(axis.kernel == axis.reach >= axis.stride and axis.overhang >= 0 for axis in axes)
        # With whole vectors, adding to zeros takes less time than asking which elements an earlier window has written.
        overlaps = self.channels >= 16 and any(axis.kernel > axis.stride for axis in axes)
        self.clears_gradient = not self.adaptive and (overlaps or not covers)
        windows_on_an_element = math.prod(
            divide_up(axis.output, axis.input) + 1
            if self.adaptive
            else min(divide_up(axis.kernel, axis.stride), axis.output)
            for axis in axes
        )
        self.widens_gradient = self.dtype != FLOAT64 and windows_on_an_element > _MOST_FLOAT32_TERMS
        self.size = [axis.output for axis in self.axes]
        self.shape = self.frame.outer_shape((batch, self.channels, *self.size[1:]))
        vectors = divide_up(self.channels, 64 // self.dtype.itemsize)
        self.cycles = math.prod(self.size) * vectors * (math.prod(axis.kernel for axis in axes) + 8) * 2
        input_bytes = math.prod(self.frame.shape) * self.dtype.itemsize
        self.cycles += input_bytes // (32 if self.frame.stored_channels_last else 12)
        self._kernels: dict[tuple[object, ...], PoolKernel] = {}

    def kernel(self, gradient: bool, channels_last: bool, rows: int = planner.NO_ROWS) -> "PoolKernel":
        threads = runtime.threads_for(self.cycles * (_GRADIENT_COST if gradient else 1))
        key = (gradient, channels_last, rows, threads)
        if key not in self._kernels:
            module = pool_kernels(self.dtype)
            setting = Setting(current_machine(), self.dtype.itemsize, threads, channels_last)
            if gradient:
                choice = planner.plan_gradient(self.axes, self.channels, self.averages, setting)
            else:
                choice = planner.plan_forward(self.axes, self.channels, self.averages, rows, setting)
            self._kernels[key] = module.PoolKernel(self, choice, threads)
        return self._kernels[key]

    def check_indexable(self) -> None:
        """Kernels keep a maximum's place in its window in a lane as wide as the data's."""
        extent = 0
        for axis in self.axes[1:]:
            extent = extent * axis.input + min(axis.reach, axis.input) - 1
        if extent >= 2 ** (8 * self.dtype.itemsize - 1):
            raise ValueError(f"a window spans {extent + 1} input elements; past 2**31 its indices need float64 data")

    def run(self, input: np.ndarray, output: np.ndarray, indices: np.ndarray | None) -> None:
        if is_native(input, self.dtype):
            return _run(self.bind(input, output, indices), self.cycles)
        for index, values, found in self.converted_parts(input, indices is not None):
            output[index] = values
            if indices is not None:
                indices[index] = found

    def bind(
        self, input: np.ndarray, output: np.ndarray, indices: np.ndarray | None, *offsets: list[int]
    ) -> "BoundPool":
        channels_last = input.strides[1] == input.itemsize or self.channels == 1
        row_step = input.itemsize * (self.channels if channels_last else 1)
        rows = planner.INPUT_ROWS if input.strides[4] == row_step else planner.NO_ROWS
        is_regular = indices is None and not self.adaptive and output.strides[4] == row_step
        if rows and is_regular and (not channels_last or self.channels == 1 or output.strides[1] == input.itemsize):
            rows = planner.REGULAR_ROWS
        elif rows and indices is not None:
            rows = planner.INDEXED_ROWS
        return self.kernel(False, channels_last, rows).bind(input, output, indices, *offsets)

    def converted_parts(self, input: np.ndarray, with_indices: bool) -> Iterator[tuple[Box, np.ndarray, Any]]:
        """Pool another dtype a slab at a time, in floats that hold it exactly: (index, values, indices) for each."""
        for box in slabs(self.size, input.size / math.prod(self.size) * self.dtype.itemsize * 4):
            region = tuple(self._seen(axis, part) for axis, part in zip(self.axes, box, strict=True))
            part, index, values = input[all_channels(region)], all_channels(box), None
            shape = (len(part), self.channels, *(cut.stop - cut.start for cut in box[1:]))
            if self.adaptive and part.size > SLAB_BYTES // 4 and shape[2:] == (1, 1, 1) and not with_indices:
                # One huge window, which NumPy converts a little at a time.
                whole = part.mean((2, 3, 4), FLOAT64) if self.averages else part.max((2, 3, 4))
                yield index, whole.reshape(shape), None
                continue
            if part.dtype.kind in "iu" and part.itemsize == 8 and not self.averages and _exceeds_floats(part):
                values, ranks = np.unique(part, return_inverse=True)
                part = ranks.reshape(part.shape)
            part = part.astype(self.dtype)
            pooled = np.empty_like(part, shape=shape)
            indices = np.empty_like(pooled, _INDEX) if with_indices else None
            self.bind(part, pooled, indices, [cut.start for cut in region], [cut.start for cut in box])()
            yield index, pooled if values is None else values[pooled.astype(np.intp)], indices

    def _seen(self, axis: Axis, outputs: slice) -> slice:
        if self.adaptive:
            return slice(outputs.start * axis.input // axis.output, divide_up(outputs.stop * axis.input, axis.output))
        start = outputs.start * axis.stride - axis.before
        return slice(max(start, 0), start + axis.span(outputs.stop - outputs.start))


plan_pooling = runtime.planned(PoolPlan)


def _run(kernel: BoundKernel, cycles: float) -> None:
    kernel()
    note(kernel, cycles)


def _exceeds_floats(integers: np.ndarray) -> bool:
    return max(int(integers.max()), -int(integers.min())) > 2 ** (np.finfo(FLOAT64).nmant + 1)


def _adaptive_axes(size: list[int], output_size: OutputSize) -> tuple[list[Axis], list[int]]:
    """Their kernel and stride are upper bounds, for the planner."""
    axes = []
    for length, wanted in zip(size, geometry.each_axis(output_size, "output_size", len(size)), strict=True):
        count = length if wanted is None else whole_number(wanted, "output_size", 1)
        stride = divide_up(length, count)
        axes.append(Axis(length, count, stride + (length % count > 0), stride))
    return axes, size


def _regular_axes(size: list[int], spec: PoolSpec) -> tuple[list[Axis], list[int]]:
    kernel = geometry.per_axis(spec.kernel_size, "kernel_size", len(size))
    axes = geometry.windows(tuple(size), kernel, geometry.pool_stride(spec.stride, kernel), spec.dilation)
    pairs = geometry.padding_pairs(spec.padding, axes)
    axes = [geometry.slide(axis, *pair, bool(spec.ceil_mode)) for axis, pair in zip(axes, pairs, strict=True)]
    for axis, pair in zip(axes, pairs, strict=True):
        misses = axis.before >= axis.reach or (axis.output - 1) * axis.stride - axis.before >= axis.input
        if not misses and axis.dilation > axis.input:
            # Taps can step over the whole input. Where they land repeats after `dilation` windows.
            count = min(axis.output, divide_up(axis.before, axis.stride), axis.input + 1)
            misses = bool(((np.arange(count) * axis.stride - axis.before) % axis.dilation >= axis.input).any())
        if misses:
            raise ValueError(
                f"padding {pair} leaves a window of padding alone, with kernel_size={axis.kernel} and "
                f"dilation={axis.dilation} on {axis.input} elements; use less padding"
            )
    return axes, [axis.input + after for axis, (_, after) in zip(axes, pairs, strict=True)]


def pool(spec: PoolSpec, input: object, out: np.ndarray | None = None, return_indices: bool = False) -> Any:
    if out is None and not return_indices and (tracer := tracer_among(input)):
        return tracer("pool", pool, spec, input)
    input = as_array(input, "input")
    plan = plan_pooling(spec, input.shape, input.strides, input.dtype)
    frame, indices = plan.frame, None
    if return_indices:
        plan.check_indexable()
        indices = frame.allocate(plan.shape, _INDEX)
    if out is None:
        result = frame.allocate(plan.shape, plan.result_dtype)
    else:
        result = frame.destination(out, plan.shape, plan.result_dtype, input)
    if result.size:
        plan.run(frame.view(input), frame.view(result), None if indices is None else frame.view(indices))
    return (delivered(result, out), indices) if return_indices else delivered(result, out)


def pool_backward(spec: PoolSpec, grad_output: object, input: object, indices: object = None) -> np.ndarray:
    """The gradient of `pool`'s input."""
    grad_output, input = as_array(grad_output, "grad_output"), as_array(input, "input")
    dtype = working_dtype(grad_output=grad_output.dtype, input=input.dtype)
    plan = plan_pooling(spec, input.shape, input.strides, dtype)
    check_gradient_shape(grad_output, plan.shape)
    frame = plan.frame
    if indices is not None:
        indices = _checked_indices(indices, plan)
    result = frame.allocate(input.shape, dtype)
    if not result.size:
        return result
    if plan.widens_gradient:
        note(None)
        precise = pool_backward(spec, grad_output.astype(FLOAT64), input, indices)
        with np.errstate(all="ignore"):
            return delivered(precise, result)
    source, target = frame.view(grad_output), frame.view(result)
    if spec.kind == "max" and indices is None and not is_native(input, dtype):
        forward = plan_pooling(spec, input.shape, input.strides, input.dtype)
        forward.check_indexable()
        note(None)
        target[...] = 0
        for index, _, found in forward.converted_parts(frame.view(input), True):
            _scatter(plan, as_native(source[index], dtype), found, target[index[0]], clears=False)
        return result
    source, values = as_native(source, dtype), target
    if spec.kind == "max" and indices is None:
        plan.check_indexable()
        values = frame.view(input)
        if (
            not frame.stored_channels_last
            and math.prod(axis.kernel for axis in plan.axes) >= _FEWEST_SCATTERED_ELEMENTS
        ):
            indices = frame.allocate(plan.shape, _INDEX)
            plan.run(values, np.empty_like(source), frame.view(indices))
    if indices is not None:
        _scatter(plan, source, frame.view(indices), target, clears=True)
    else:
        is_adjacent = source.strides[1] == values.strides[1] == target.strides[1] == dtype.itemsize
        kernel = plan.kernel(True, plan.channels == 1 or is_adjacent)
        _run(kernel.bind_gradient(source, values, target), _GRADIENT_COST * plan.cycles)
    note_data(input)
    return result


def _scatter(plan: PoolPlan, source: np.ndarray, indices: np.ndarray, target: np.ndarray, clears: bool) -> None:
    flat, threads = target.reshape(*target.shape[:2], 1, 1, -1), runtime.threads_for(plan.cycles)
    # Small planes go several at a time, which repays a task's start.
    channels = 64 if plan.frame.stored_channels_last else max(4096 // flat.shape[-1], 1)
    module = pool_kernels(target.dtype)
    _run(module.bind_scatter(source, indices, flat, channels, clears, threads), plan.cycles)


def _checked_indices(indices: object, plan: PoolPlan) -> np.ndarray:
    indices = as_array(indices, "indices")
    if indices.dtype.kind not in "iu":
        raise TypeError(f"indices must be integers, got dtype {indices.dtype}")
    if indices.shape != plan.shape:
        raise ValueError(f"indices must have the forward result's shape {plan.shape}, got shape {indices.shape}")
    return as_native(indices, _INDEX)


def channel_sums(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Sum a five-axis view over everything but its channels."""
    if not (array.size and is_native(array, dtype)):
        note(None)
        with np.errstate(all="ignore"):
            return array.sum((0, 2, 3, 4), FLOAT64).astype(dtype)
    size, sums, cycles = (len(array), *array.shape[2:]), np.empty(array.shape[1], dtype), array.size / 4
    box = geometry.fit_box(size, max((1 << 16) / array.shape[1], 1024))
    partitions, threads = min(math.prod(map(divide_up, size, box)), 256), runtime.threads_for(cycles)
    _run(pool_kernels(dtype).BoundSums(array, sums, box, partitions, threads), cycles)
    return sums

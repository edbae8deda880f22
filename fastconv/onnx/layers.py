"""ONNX's convolutions, pools, normalisations and products."""

import functools
import math
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from fastconv._conv.spec import ConvSpec
from fastconv._core.arrays import FLOAT32, FLOAT64
from fastconv._core.geometry import Axis, padding_pairs, per_axis, windows
from fastconv._pool.functions import max_pool1d, max_pool2d, max_pool3d
from fastconv._pool.pooling import PoolSpec
from fastconv.graph import convolutions, elementwise, movement, products, statistics
from fastconv.graph.tensors import Function, Value, checked_axis, cut, transpose
from fastconv.onnx.registry import Flag, Ints, below, integers, operator

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


def _windows(input: Value, kernel: Ints, strides: Ints, dilations: Ints) -> list[Axis]:
    if not 3 <= input.ndim <= 5 or len(kernel) != input.ndim - 2:
        raise ValueError(f"an input of shape {input.shape} does not fit a 1-D to 3-D kernel of size {kernel}")
    return windows(input.shape[2:], per_axis(kernel, "the kernel's size", len(kernel)), strides or 1, dilations or 1)


def _padding(auto_pad: AutoPad, pads: Ints, axes: list[Axis]) -> tuple[tuple[int, int], ...]:
    if auto_pad != "NOTSET":
        if any(pads):
            raise ValueError(f"pads={pads} contradicts auto_pad={auto_pad!r}")
        pairs = padding_pairs("valid" if auto_pad == "VALID" else "same", axes)
        return tuple((after, before) if auto_pad == "SAME_LOWER" else (before, after) for before, after in pairs)
    if len(pads) not in (0, 2 * len(axes)):
        raise ValueError(f"pads must have {2 * len(axes)} values, got {pads}")
    return tuple(zip(pads[: len(axes)], pads[len(axes) :], strict=True)) or ((0, 0),) * len(axes)


def window_refusals(auto_pad: AutoPad = "NOTSET", pads: Ints = (), **others: Any) -> Iterator[str]:
    yield from below(1, "dilations", "group", "kernel_shape", "output_shape", "strides")(**others)
    yield from below(0, "output_padding", "pads")(pads=pads, **others)
    if auto_pad != "NOTSET" and any(pads):
        yield f"pads={pads} together with auto_pad={auto_pad!r}"
    counts = [len(others.get(name, ())) for name in ("dilations", "kernel_shape", "output_padding", "strides")]
    ranks = {*counts, len(pads) / 2} - {0}
    if len(ranks) > 1:
        yield "attributes for different numbers of axes"
    elif max(ranks, default=0) > 3:
        yield "more than 3 spatial axes"
    elif (extras := others.get("output_padding")) and np.any(
        extras >= np.maximum(others.get("strides") or 1, others.get("dilations") or 1)
    ):
        yield f"output_padding={extras}, which is below neither the stride nor the dilation,"


def _pool_refusals(kernel_shape: Ints, pads: Ints = (), dilations: Ints = (), **others: Any) -> Iterator[str]:
    yield from window_refusals(kernel_shape=kernel_shape, pads=pads, dilations=dilations, **others)
    steps = dilations or [1] * len(kernel_shape)
    reaches = [(length - 1) * step + 1 for length, step in zip(kernel_shape, steps, strict=False)]
    if any(pad >= reach for pad, reach in zip(pads, reaches * 2, strict=False)):
        yield f"pads={pads}, as wide as the window,"


def _kernel(weight: np.ndarray, kernel_shape: Ints) -> Ints:
    if kernel_shape not in ((), weight.shape[2:]):
        raise ValueError(f"kernel_shape={kernel_shape} contradicts weights of shape {weight.shape}")
    return weight.shape[2:]


# One parameter a line would bury the operators in their signatures.
# fmt: off


@operator("Conv", refusals=window_refusals)
def conv(
    input: Value, weight: np.ndarray, bias: np.ndarray | None = None, *, auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (), group: int = 1, kernel_shape: Ints = (), pads: Ints = (), strides: Ints = (),
) -> Value:
    spec = conv_spec(input, weight, auto_pad, dilations, group, kernel_shape, pads, strides)
    return convolutions.convolution(input, weight, bias, spec)


def conv_spec(
    input: Value, weight: np.ndarray, auto_pad: AutoPad = "NOTSET", dilations: Ints = (), group: int = 1,
    kernel_shape: Ints = (), pads: Ints = (), strides: Ints = (),
) -> ConvSpec:
    padding = _padding(auto_pad, pads, _windows(input, _kernel(weight, kernel_shape), strides, dilations))
    return ConvSpec(input.ndim - 2, strides or 1, padding, dilations or 1, group)


@operator("ConvTranspose", refusals=window_refusals)
def conv_transpose(
    input: Value, weight: np.ndarray, bias: np.ndarray | None = None, *, auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (), group: int = 1, kernel_shape: Ints = (), output_padding: Ints = (), output_shape: Ints = (),
    pads: Ints = (), strides: Ints = (),
) -> Value:
    axes = _windows(input, _kernel(weight, kernel_shape), strides, dilations)
    extras = per_axis(output_padding or 0, "output_padding", len(axes), 0)
    padding = list(_padding("NOTSET" if output_shape else auto_pad, pads, axes))
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-len(axes) :] or [axis.input * axis.stride for axis in axes]
        for index, (axis, length) in enumerate(zip(axes, per_axis(wanted, "output_shape", len(axes)), strict=True)):
            total = axis.span(axis.input) + extras[index] - length
            # An output that is longer than the taps reach grows at its end.
            extras[index], total = extras[index] + max(-total, 0), max(total, 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            padding[index] = (before, total - before)
    spec = ConvSpec(len(axes), strides or 1, padding, dilations or 1, group, transposed=True, output_padding=extras)
    return convolutions.convolution(input, weight, bias, spec)


@operator("MaxPool", outputs=2, refusals=_pool_refusals)
def max_pool(
    input: Value, *, kernel_shape: Ints, auto_pad: AutoPad = "NOTSET", ceil_mode: Flag = 0, dilations: Ints = (),
    pads: Ints = (), storage_order: Flag = 0, strides: Ints = (), outputs: int,
) -> Value | tuple[Value, Value]:
    spec = _pool_spec("max", input, kernel_shape, auto_pad, ceil_mode, dilations, pads, strides, True)
    result = statistics.pool(input, spec)
    if outputs == 1:
        return result
    step = Function(functools.partial(_maximum_places, spec, storage_order), input, operation="max pool indices")
    return result, step.emit(result.shape, np.dtype(np.int64))


def _maximum_places(spec: PoolSpec, storage_order: int, input: np.ndarray, out: np.ndarray) -> None:
    """ONNX counts through the whole tensor, and with `storage_order` through each map in Fortran order."""
    size, function = input.shape[2:], (max_pool1d, max_pool2d, max_pool3d)[input.ndim - 3]
    window = spec.kernel_size, spec.stride, spec.padding, spec.dilation
    places = function(input, *window, ceil_mode=spec.ceil_mode, return_indices=True)[1]
    if storage_order:
        places = np.ravel_multi_index(np.unravel_index(places, size), size, order="F")
    starts = np.arange(math.prod(input.shape[:2])) * math.prod(size)
    np.add(places, starts.reshape(*input.shape[:2], *[1] * len(size)), out=out)


@operator("AveragePool", refusals=_pool_refusals)
def average_pool(
    input: Value, *, kernel_shape: Ints, auto_pad: AutoPad = "NOTSET", ceil_mode: Flag = 0,
    count_include_pad: Flag = 0, dilations: Ints = (), pads: Ints = (), strides: Ints = (),
) -> Value:
    spec = _pool_spec("average", input, kernel_shape, auto_pad, ceil_mode, dilations, pads, strides, count_include_pad)
    return statistics.pool(input, spec)


def _pool_spec(
    kind: str, input: Value, kernel: Ints, auto_pad: AutoPad, ceil_mode: int, dilations: Ints, pads: Ints,
    strides: Ints, counts_padding: int,
) -> PoolSpec:
    padding = _padding(auto_pad, pads, _windows(input, kernel, strides, dilations))
    return PoolSpec(
        len(kernel), kind, "channels_first", kernel, strides or 1, padding, dilations or 1,
        ceil_mode=bool(ceil_mode) and auto_pad == "NOTSET", count_include_pad=bool(counts_padding),
    )


@operator("BatchNormalization")
def batch_normalization(
    input: Value, scale: np.ndarray, bias: np.ndarray, mean: np.ndarray, variance: np.ndarray, *,
    epsilon: float = 1e-5, momentum: float = 0.9, training_mode: Literal[0] = 0,
) -> Value:
    """`momentum` concerns only training, which is refused."""
    batch = movement.reshape(input, (input.size, 1)) if input.ndim == 1 else input
    result = statistics.batch_norm(batch, scale, bias, mean, variance, epsilon=epsilon)
    return movement.reshape(result, input.shape) if input.ndim == 1 else result


@operator("Gemm")
def gemm(
    left: Value, right: Value, term: Value | None = None, *, alpha: float = 1.0, beta: float = 1.0, transA: Flag = 0,
    transB: Flag = 0,
) -> Value:
    if right.ndim != 2:
        raise ValueError(f"its second input must be a matrix, got shape {right.shape}")
    axes = range(left.ndim)
    left = transpose(left, (*axes[:-2], *axes[:-3:-1])) if transA else left
    right = transpose(right, (1, 0)) if transB else right
    product = products.matrix_product(left, right)
    dtype = product.dtype
    summands = [(product, alpha)] if term is None or beta == 0 else [(product, alpha), (term, beta)]
    # Integers meet a fractional factor in float64, and only their sum is rounded toward zero.
    if elementwise.is_float(dtype):
        parts = [elementwise.scale(value, factor) for value, factor in summands]
    elif all(factor.is_integer() and abs(factor) < 2**63 for _, factor in summands):
        parts = [elementwise.multiply(value, np.array(int(factor)).astype(dtype)) for value, factor in summands]
    else:
        parts = [elementwise.scale(elementwise.cast(value, FLOAT64), factor) for value, factor in summands]
    return elementwise.cast(functools.reduce(elementwise.add, parts), dtype)


@operator("LayerNormalization", since=17, outputs=3)
def layer_normalization(
    input: Value, scale: Value, bias: Value | None = None, *, axis: int = -1, epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> tuple[Value, Value, Value]:
    axes = range(checked_axis(axis, input.ndim), input.ndim)
    result = statistics.normalize(input, axes, scale, bias, epsilon=epsilon)
    mean, factor = statistics.reduce("mean", input, axes), statistics.inverse_deviation(input, axes, epsilon)
    return result, elementwise.cast(mean, FLOAT32), elementwise.cast(factor, FLOAT32)


@operator("GroupNormalization", since=21, refusals=below(1, "num_groups"))
def group_normalization(
    input: Value, scale: np.ndarray, bias: np.ndarray, *, num_groups: int, epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> Value:
    return statistics.group_norm(input, scale, bias, groups=num_groups, epsilon=epsilon)


@operator("GroupNormalization", since=18, refusals=below(1, "num_groups"))
def group_normalization_by_group(
    input: Value, scale: np.ndarray, bias: np.ndarray, *, num_groups: int, epsilon: float = 1e-5
) -> Value:
    """Before opset 21, there is one scale and one bias for each group."""
    scale, bias = (np.repeat(vector, input.shape[1] // num_groups) for vector in (scale, bias))
    return group_normalization(input, scale, bias, num_groups=num_groups, epsilon=epsilon)


# fmt: on


@operator("MatMul")
def matmul(left: Value, right: Value) -> Value:
    return products.matrix_product(left, right)


@operator("GlobalAveragePool")
def global_average_pool(input: Value) -> Value:
    return statistics.reduce("mean", input, range(2, input.ndim))


@operator("GlobalMaxPool")
def global_max_pool(input: Value) -> Value:
    return statistics.reduce("max", input, range(2, input.ndim))


@operator("InstanceNormalization")
def instance_normalization(input: Value, scale: np.ndarray, bias: np.ndarray, *, epsilon: float = 1e-5) -> Value:
    return statistics.instance_norm(input, scale, bias, epsilon=epsilon)


@operator("LRN", refusals=below(1, "size"))
def lrn(input: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Value:
    return statistics.local_response_norm(input, size=size, alpha=alpha, beta=beta, bias=bias)


def _flat_softmax(logarithm: bool, input: Value, *, axis: int = 1) -> Value:
    """Before opset 13, all axes from `axis` on count as one."""
    rows = movement.reshape(input, (*input.shape[: checked_axis(axis, input.ndim)], math.prod(input.shape[axis:])))
    return movement.reshape(statistics.softmax(rows, axis=-1, logarithm=logarithm), input.shape)


def _softmax(logarithm: bool, input: Value, *, axis: int = -1) -> Value:
    return statistics.softmax(input, axis=axis, logarithm=logarithm)


def _reduce(
    name: str, input: Value, axes: np.ndarray | None = None, *, keepdims: Flag = 1, noop_with_empty_axes: Flag = 0
) -> Value:
    listed = integers(axes)
    if not listed and noop_with_empty_axes:
        return input
    return statistics.reduce(name, input, listed or range(input.ndim), bool(keepdims))


@operator("ReduceL2", moved=(18, ("axes",)))
def reduce_l2(
    input: Value, axes: np.ndarray | None = None, *, keepdims: Flag = 1, noop_with_empty_axes: Flag = 0
) -> Value:
    floats = input if elementwise.is_float(input.dtype) else elementwise.cast(input, FLOAT64)
    squares = elementwise.multiply(floats, floats)
    total = _reduce("sum", squares, axes, keepdims=keepdims, noop_with_empty_axes=noop_with_empty_axes)
    return elementwise.cast(elementwise.apply(np.sqrt, total), input.dtype)


def _extreme_place(name: str, input: Value, *, axis: int = 0, keepdims: Flag = 1, select_last_index: Flag = 0) -> Value:
    axis = checked_axis(axis, input.ndim)
    source = cut(input, {axis: slice(None, None, -1)}) if select_last_index else input
    step = Function(functools.partial(getattr(np, name), axis=axis, keepdims=bool(keepdims)), source, operation=name)
    found = step.emit((*input.shape[:axis], *[1] * keepdims, *input.shape[axis + 1 :]), np.dtype(np.int64))
    return elementwise.subtract(elementwise.number(input.shape[axis] - 1, found), found) if select_last_index else found


for _name in ("ArgMax", "ArgMin"):
    operator(_name)(functools.partial(_extreme_place, _name.lower()))
for _name, _logarithm in (("Softmax", False), ("LogSoftmax", True)):
    operator(_name)(functools.partial(_flat_softmax, _logarithm))
    operator(_name, since=13)(functools.partial(_softmax, _logarithm))
for _name in ("Mean", "Max", "Min", "Prod", "Sum"):
    _moved = (13 if _name == "Sum" else 18, ("axes",))
    operator(f"Reduce{_name}", moved=_moved)(functools.partial(_reduce, _name.lower()))

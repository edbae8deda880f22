"""Each operator of `graph.operators` as ONNX nodes.

A form has its operator's name and arguments, after the `Writer`, and returns the name of the result.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastconv._conv.spec import ConvSpec
from fastconv._core.activation import Activation
from fastconv._core.arrays import FLOAT32, FLOAT64
from fastconv._core.borders import PADDING_MODES
from fastconv._core.geometry import Axis, Shape, divide_up
from fastconv._core.shared import border_indices
from fastconv._pool import pooling
from fastconv._pool.pooling import PoolPlan, PoolSpec
from fastconv.graph.operators import Resized
from fastconv.onnx._writer import Named, OfBatch, Writer, element_type

Pairs = Sequence[tuple[int, int]]
Lengths = Sequence[int | OfBatch]
FORMS: dict[str, Callable[..., str]] = {}

_FUNCTIONS: dict[Any, str] = {
    **{np.add: "Add", np.subtract: "Sub", np.multiply: "Mul", np.divide: "Div", np.power: "Pow", np.negative: "Neg"},
    **{np.maximum: "Max", np.minimum: "Min", np.absolute: "Abs", np.sqrt: "Sqrt", np.exp: "Exp", np.log: "Log"},
    **{np.sin: "Sin", np.cos: "Cos", np.floor: "Floor", np.ceil: "Ceil", np.rint: "Round", np.sign: "Sign"},
    **{np.less: "Less", np.less_equal: "LessOrEqual", np.greater: "Greater", np.greater_equal: "GreaterOrEqual"},
    **{np.equal: "Equal", np.isnan: "IsNaN", np.logical_and: "And", np.logical_or: "Or", np.logical_not: "Not"},
}
_ON_TRUTH_VALUES = {"Add": "Or", "Max": "Or", "Mul": "And", "Min": "And"}


def _form(function: Callable[..., str]) -> Callable[..., str]:
    FORMS[function.__name__] = function
    return function


@_form
def apply(write: Writer, *values: Named, function: np.ufunc) -> str:
    if function is np.expm1:
        return write("Sub", write("Exp", *values), 1.0)
    if function is np.log1p:
        return write("Log", write("Add", *values, 1.0))
    kind = _FUNCTIONS[function]
    if kind in ("And", "Or", "Not") and values[0].dtype != bool:
        return write(kind, *(cast(write, value, dtype=np.dtype(bool)) for value in values))
    return write(_ON_TRUTH_VALUES.get(kind, kind) if values[0].dtype == bool else kind, *values)


@_form
def power(write: Writer, base: Named, *, exponent: float) -> str:
    return write("Pow", base, float(exponent))


@_form
def erf(write: Writer, input: Named) -> str:
    return write("Erf", input)


@_form
def where(write: Writer, condition: Named, yes: Named, no: Named) -> str:
    if yes.dtype == bool:  # which ONNX Runtime's Where lacks
        return write("Or", write("And", condition, yes), write("And", write("Not", condition), no))
    return write("Where", condition, yes, no)


def _times(write: Writer, input: str, factor: float) -> str:
    return input if factor == 1 else write("Mul", input, float(factor))


def _activated(write: Writer, x: str, activation: Activation) -> str:
    slope, lower, upper = float(activation.slope), float(activation.lower), float(activation.upper)
    match activation.kind:
        case "clamp":
            x = x if slope == 1 else write("LeakyRelu", x, alpha=slope)
            if (lower, upper) == (0, math.inf):
                return write("Relu", x)
            return x if (lower, upper) == (-math.inf, math.inf) else write("Clip", x, lower, upper)
        case "sigmoid" | "tanh":
            return write(activation.kind.title(), x)
        case "hard_sigmoid":
            return write("HardSigmoid", x, alpha=slope)
        case "hard_swish":
            return write("Mul", x, write("HardSigmoid", x, alpha=slope))
        case "silu":
            return write("Mul", x, write("Sigmoid", _times(write, x, slope)))
        case "mish":
            return write("Mul", x, write("Tanh", write("Softplus", x)))
        case "gelu":
            curve = write("Erf", write("Div", x, math.sqrt(2) / slope))
        case "gelu_tanh":
            cubic = write("Add", x, write("Mul", write("Pow", x, 3.0), 0.044715))
            curve = write("Tanh", write("Mul", cubic, math.sqrt(2 / math.pi)))
        case _:
            raise ValueError(f"the activation {activation.kind} has no ONNX form")
    return write("Mul", write("Mul", x, write("Add", curve, 1.0)), 0.5)


@_form
def activate(write: Writer, input: Named, *, activation: Activation) -> str:
    result = _times(write, _activated(write, input.name, activation), activation.scale)
    return write("Add", result, float(activation.shift)) if activation.shift else result


@_form
def leak(write: Writer, input: Named, slopes: Named) -> str:
    return write("PRelu", input, slopes)


@_form
def cast(write: Writer, input: Named, *, dtype: np.dtype) -> str:
    is_same = element_type(dtype) == element_type(input.dtype)
    return input.name if is_same else write("Cast", input, to=element_type(dtype))


@_form
def detach(write: Writer, input: Named) -> str:
    return input.name


@_form
def reshape(write: Writer, input: Named, *, shape: Lengths) -> str:
    varying = [length for length in shape if isinstance(length, OfBatch) or length == -1]
    if len(varying) == 1 and 0 not in shape:  # Engines fold a constant shape best.
        shape = [-1 if length in varying else length for length in shape]
    return write("Reshape", input, write.integers(shape), allowzero=int(0 in shape))


@_form
def transpose(write: Writer, input: Named, *, order: Shape) -> str:
    return input.name if list(order) == sorted(order) else write("Transpose", input, perm=order)


@_form
def broadcast(write: Writer, input: Named, *, shape: Lengths) -> str:
    return write("Expand", input, write.integers(shape))


@_form
def concatenate(write: Writer, *values: Named, axis: int) -> str:
    return write("Concat", *values, axis=axis)


@_form
def cut(write: Writer, input: Named, *, ranges: Sequence[Any]) -> str:
    """Each range is a start, a stop and a step."""
    parts, far = [], np.iinfo(np.int32).max
    for axis, (start, stop, step) in enumerate(ranges):
        if (start, stop, step) != (0, input.shape[axis], 1):
            # A range counts down to -1, which Slice would take for the last position.
            parts.append((0, 0, axis, 1) if start == -1 else (start, -far if stop == -1 else stop, axis, step))
    return write("Slice", input, *map(write.integers, zip(*parts, strict=True))) if parts else input.name


def _flat(pairs: Pairs) -> list[int]:
    return [pair[side] for side in (0, 1) for pair in pairs]


@_form
def pad(write: Writer, input: Named, *, pairs: Pairs, border: str, fill: float = 0) -> str:
    padded, result = {axis: pair for axis, pair in enumerate(pairs) if any(pair)}, input.name
    if padded and border == "zeros":
        return write("Pad", input, write.integers(_flat(pairs)), np.array(fill, input.dtype))
    is_within = all(max(pair) < input.length(axis) for axis, pair in padded.items())
    if padded and (border == "replicate" or (border == "reflect" and is_within)):
        return write("Pad", input, write.integers(_flat(pairs)), mode="edge" if border == "replicate" else border)
    for axis, (before, after) in padded.items():
        sources = border_indices(-before, input.length(axis) + after, input.length(axis), PADDING_MODES[border])
        result = write("Gather", result, sources.astype(np.int64), axis=axis)
    return result


@_form
def gather(write: Writer, input: Named, *indices: Named, axis: int) -> str:
    if len(indices) == 1:
        return write("Gather", input, *indices, axis=axis)
    # GatherND indexes the first axes, with the indices stacked along a last one.
    count, rank, total = len(indices), max(index.ndim for index in indices), indices[0].name
    for index in indices[1:]:
        total = write("Add", total, index)
    columns = [write("Unsqueeze", write("Expand", index, write("Shape", total)), [-1]) for index in indices]
    moved = transpose(write, input, order=(*range(axis, axis + count), *range(axis), *range(axis + count, input.ndim)))
    result = write("GatherND", moved, write("Concat", *columns, axis=-1))
    order = (*range(rank, rank + axis), *range(rank), *range(rank + axis, input.ndim - count + rank))
    return write("Transpose", result, perm=order) if axis and rank else result


def _mixed(write: Writer, input: str, ndim: int, axis: int, sources: np.ndarray, weights: np.ndarray | None) -> str:
    """For each row of `sources`, the weighted sum of those elements, or without `weights` the largest."""
    taps = write("Gather", input, sources.astype(np.int64), axis=axis)
    if weights is None:
        return write("ReduceMax", taps, axes=[axis + 1], keepdims=0)
    terms = write("Mul", taps, weights.reshape(*weights.shape, *[1] * (ndim - 1 - axis)))
    return write("ReduceSum", terms, [axis + 1], keepdims=0)


def _is_resize(each: Resized, inputs: int) -> bool:
    """Whether every engine's Resize finds the same pixels from the two lengths alone."""
    if each.method == "nearest":
        return each.matrix(inputs, FLOAT32).only_repeats(inputs) and (each.length // inputs).bit_count() == 1
    return each.method == "corners" or math.isclose(each.step, inputs / each.length, rel_tol=1e-7)


@_form
def resample(write: Writer, input: Named, *, axes: Sequence[Resized]) -> str:
    methods, result = {each.method for each in axes}, input.name
    if len(methods) == 1 and all(each.axis > 1 and _is_resize(each, input.length(each.axis)) for each in axes):
        lengths = dict(enumerate(input.lengths(2), 2)) | {each.axis: each.length for each in axes}
        if methods == {"nearest"}:
            scales = [1.0, 1.0, *(length / input.length(axis) for axis, length in lengths.items())]
            return write(
                "Resize", input, None, scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
            )
        sizes = write("Concat", write("Shape", input, end=2), write.integers([*lengths.values()]), axis=0)
        coordinates = "align_corners" if methods == {"corners"} else "half_pixel"
        return write("Resize", input, None, None, sizes, mode="linear", coordinate_transformation_mode=coordinates)
    for each in axes:
        starts, sources, weights = each.matrix(input.length(each.axis), FLOAT64)
        if each.method == "nearest":
            result = write("Gather", result, sources.astype(np.int64), axis=each.axis)
        else:
            places, is_used = _windows(starts[:-1], starts[1:])
            result = _mixed(write, result, input.ndim, each.axis, sources[places], weights[places] * is_used)
    return result


def _windows(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A row of positions for each range, filled up with its last one, and which of them belong to it."""
    places = starts[:, None] + np.arange((stops - starts).max())
    return np.minimum(places, stops[:, None] - 1), places < stops[:, None]


@_form
def reduce(write: Writer, input: Named, *, name: str, axes: Shape) -> str:
    if name == "sum":
        return write("ReduceSum", input, write.integers(axes))
    if input.dtype == bool:
        numbers = write(f"Reduce{name.title()}", cast(write, input, dtype=FLOAT32), axes=axes)
        return write("Cast", numbers, to=element_type(input.dtype))
    return write(f"Reduce{name.title()}", input, axes=axes)


@_form
def softmax(write: Writer, input: Named, *, axis: int, logarithm: bool = False) -> str:
    return write("LogSoftmax" if logarithm else "Softmax", input, axis=axis)


@_form
def matmul(write: Writer, left: Named, right: Named) -> str:
    return write("MatMul", left, right)


@_form
def linear(write: Writer, input: Named, weight: Named, bias: Named | None = None) -> str:
    if input.ndim == 2:
        return write("Gemm", input, weight, bias, transB=1)
    product = write("MatMul", input, write("Transpose", weight))
    return product if bias is None else write("Add", product, bias)


def _window(axes: Sequence[Axis]) -> dict[str, list[int]]:
    return {"kernel_shape": [axis.kernel for axis in axes], "strides": [axis.stride for axis in axes]}


def _padding(axes: Sequence[Axis]) -> list[tuple[int, int]]:
    """The same on both sides where that gives the same windows, because some engines know no other."""
    return [
        (axis.before, axis.before if 0 <= axis.before - axis.overhang < axis.stride else max(axis.overhang, 0))
        for axis in axes
    ]


def _by_channel(write: Writer, vector: Named, ndim: int) -> str:
    return write("Reshape", vector, [-1, *[1] * (ndim - 2)])


@_form
def convolution(write: Writer, input: Named, weight: Named, bias: Named | None = None, *, spec: ConvSpec) -> str:
    layer = spec.layer((1, *input.lengths(1)), weight.lengths(0))
    axes, source = layer.axes[-spec.rank :], input.name
    options: dict[str, Any] = {**_window(axes), "dilations": [axis.dilation for axis in axes], "group": layer.groups}
    if not spec.transposed:
        pairs = _padding(axes)
        if layer.border != "zeros":
            source, pairs = pad(write, input, pairs=[(0, 0), (0, 0), *pairs], border=layer.border), [(0, 0)] * spec.rank
        return write("Conv", source, weight, bias, pads=_flat(pairs), **options)
    options["pads"] = _flat([(axis.before, max(axis.overhang, 0)) for axis in axes])
    extras = [max(-axis.overhang, 0) for axis in axes]
    if all(extra < axis.stride for extra, axis in zip(extras, axes, strict=True)):
        return write("ConvTranspose", input, weight, bias, output_padding=extras, **options)
    result = write("Pad", write("ConvTranspose", input, weight, **options), [0] * (input.ndim + 2) + extras)
    return result if bias is None else write("Add", result, _by_channel(write, bias, input.ndim))


def _adaptive_pool(write: Writer, input: Named, axes: Sequence[Axis], averages: bool) -> str:
    result = input.name
    for place, axis in enumerate(axes, 2):
        bounds = np.arange(axis.output + 1) * axis.input
        sources, is_used = _windows(bounds[:-1] // axis.output, divide_up(bounds[1:], axis.output))  # type: ignore[arg-type]
        weights = is_used / is_used.sum(1, keepdims=True) if averages else None
        result = _mixed(write, result, input.ndim, place, sources, weights)
    return result


@_form
def pool(write: Writer, input: Named, *, spec: PoolSpec) -> str:
    ones = np.ones((1, 1, *input.lengths(2)))
    plan = PoolPlan(spec, ones.shape, None, FLOAT64)
    axes, kind = plan.axes[-spec.rank :], "AveragePool" if plan.averages else "MaxPool"
    if spec.adaptive and all(axis.output == 1 for axis in axes):
        return write(f"Global{kind}", input)
    if spec.adaptive and any(axis.input % axis.output for axis in axes):
        return _adaptive_pool(write, input, axes, plan.averages)
    pairs, source = _padding(axes), input.name
    options: dict[str, Any] = _window(axes)
    is_wide = any(max(pair) >= axis.kernel for pair, axis in zip(pairs, axes, strict=True))
    if is_wide:  # ONNX Runtime takes no padding as wide as the kernel.
        fill = 0 if plan.averages else -math.inf
        source = pad(write, input, pairs=[(0, 0), (0, 0), *pairs], border="zeros", fill=fill)
    options["pads"] = [0] * 2 * spec.rank if is_wide else _flat(pairs)
    if not plan.averages:
        return write(kind, source, dilations=[axis.dilation for axis in axes], **options)
    if not (is_wide or plan.counts_padding or plan.divisor):
        return write(kind, source, **options)
    # Divide by the kernel's size, and then mend the windows that have another divisor.
    result, size = write(kind, source, count_include_pad=1, **options), math.prod(options["kernel_shape"])
    factors = pooling.pool(spec, ones, None) / pooling.pool(spec._replace(divisor_override=size), ones, None)
    return result if np.allclose(factors, 1, 1e-12, 0) else write("Mul", result, factors)


def _affine(write: Writer, result: str, weight: Named | None, bias: Named | None, ndim: int) -> str:
    for kind, vector in (("Mul", weight), ("Add", bias)):
        result = result if vector is None else write(kind, result, _by_channel(write, vector, ndim))
    return result


@_form
def batch_norm(
    write: Writer, input: Named, weight: Any, bias: Any, mean: Named, variance: Named, *, epsilon: float
) -> str:
    weight, bias = weight or np.ones(input.length(1)), bias or np.zeros(input.length(1))
    return write("BatchNormalization", input, weight, bias, mean, variance, epsilon=float(epsilon))


@_form
def batch_norm_training(write: Writer, input: Named, weight: Any, bias: Any, *, epsilon: float) -> str:
    axes = [0, *range(2, input.ndim)]
    centred = write("Sub", input, write("ReduceMean", input, axes=axes))
    variance = write("ReduceMean", write("Mul", centred, centred), axes=axes)
    result = write("Div", centred, write("Sqrt", write("Add", variance, float(epsilon))))
    return _affine(write, result, weight, bias, input.ndim)


@_form
def group_norm(write: Writer, input: Named, weight: Any, bias: Any, *, groups: int, epsilon: float) -> str:
    ones, zeros = np.ones(groups), np.zeros(groups)
    if groups == input.shape[1] and input.ndim > 2:
        return write("InstanceNormalization", input, weight or ones, bias or zeros, epsilon=float(epsilon))
    rows = write("InstanceNormalization", write("Reshape", input, [0, groups, -1]), ones, zeros, epsilon=float(epsilon))
    return _affine(write, write("Reshape", rows, write("Shape", input)), weight, bias, input.ndim)


@_form
def layer_norm(write: Writer, input: Named, weight: Any, bias: Any, *, rank: int, epsilon: float) -> str:
    weight = weight or np.ones(input.lengths(input.ndim - rank))
    return write("LayerNormalization", input, weight, bias, axis=-rank, epsilon=float(epsilon))

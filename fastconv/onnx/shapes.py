"""ONNX's constants, shape arithmetic, and operators that move elements about."""

import itertools
import math
from typing import Any, Literal

import numpy as np

from fastconv._core.arrays import FLOAT32
from fastconv._core.borders import PADDING_MODE_OF
from fastconv._core.geometry import divide_up
from fastconv.graph import movement, resizing
from fastconv.graph.tensors import Value, broadcast, check_constant_size, checked_axes, checked_axis, cut, transpose
from fastconv.onnx.registry import Flag, Floats, Ints, below, integers, operator

Coordinates = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_half_pixel_for_nn"
]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


@operator("Constant")
def constant(
    *,
    value: np.ndarray | None = None,
    value_float: float | None = None,
    value_floats: Floats | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
) -> Value:
    options = ((value, None), (value_float, FLOAT32), (value_floats, FLOAT32), (value_int, "i8"), (value_ints, "i8"))
    given = [np.asarray(option, dtype) for option, dtype in options if option is not None]
    if len(given) != 1:
        raise ValueError(f"it must have one value, got {len(given)}")
    return given[0]


@operator("ConstantOfShape")
def constant_of_shape(shape: np.ndarray, *, value: np.ndarray | None = None) -> Value:
    return broadcast(np.zeros((), FLOAT32) if value is None else value.reshape(()), integers(shape))


@operator("Range")
def arange(start: np.ndarray, limit: np.ndarray, delta: np.ndarray, *, stash_type: Literal[1] = 1) -> Value:
    span, step = limit.item() - start.item(), delta.item()
    count = max(math.ceil(span / step) if start.dtype.kind == "f" else -(-span // step), 0)
    check_constant_size([count], np.dtype(np.int64))
    return (start.item() + np.arange(count) * step).astype(start.dtype)


@operator("Shape")
def shape_of(input: Value, *, start: int = 0, end: int | None = None) -> Value:
    return np.array(input.shape[start:end], np.int64)


@operator("Size")
def size_of(input: Value) -> Value:
    return np.array(input.size, np.int64)


@operator("Identity")
def identity(input: Value) -> Value:
    return input


@operator("Dropout", outputs=2)
def dropout_with_numeric_mask(input: Value, *, ratio: float = 0.5) -> tuple[Value, Value]:
    return input, np.broadcast_to(input.dtype.type(1), input.shape)


@operator("Dropout", since=10, outputs=2, moved=(12, ("ratio",)))
def dropout(
    input: Value, ratio: np.ndarray | None = None, training_mode: np.ndarray | None = None, *, seed: int = 0
) -> tuple[Value, Value]:
    if training_mode and (ratio is None or ratio):
        raise ValueError("training mode is not supported; export the model in evaluation mode")
    return input, np.broadcast_to(True, input.shape)


@operator("Reshape", size_input=1)
def reshape(input: Value, shape: np.ndarray, *, allowzero: Flag = 0) -> Value:
    lengths = integers(shape)
    return movement.reshape(input, lengths if allowzero else [n or input.shape[axis] for axis, n in enumerate(lengths)])


@operator("Flatten")
def flatten(input: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == input.ndim else checked_axis(axis, input.ndim)
    return movement.reshape(input, (math.prod(input.shape[:axis]), math.prod(input.shape[axis:])))


@operator("Squeeze", moved=(13, ("axes",)))
def squeeze(input: Value, axes: np.ndarray | None = None) -> Value:
    units = [axis for axis, length in enumerate(input.shape) if length == 1]
    dropped = units if axes is None else checked_axes(integers(axes), input.ndim)
    return movement.reshape(input, [length for axis, length in enumerate(input.shape) if axis not in dropped])


@operator("Unsqueeze", moved=(13, ("axes",)))
def unsqueeze(input: Value, axes: np.ndarray) -> Value:
    shape = list(input.shape)
    for axis in sorted(checked_axes(integers(axes), input.ndim + axes.size)):
        shape.insert(axis, 1)
    return movement.reshape(input, shape)


def aligned(first: Value, second: Value, *, axis: int) -> Value:
    """Before opset 7, broadcasting lays the second operand along the first one's axes from `axis` on."""
    return movement.reshape(second, (*second.shape, *[1] * (first.ndim - checked_axis(axis, first.ndim) - second.ndim)))


@operator("Transpose")
def permute(input: Value, *, perm: Ints = ()) -> Value:
    return transpose(input, perm or range(input.ndim)[::-1])


@operator("Expand")
def expand(input: Value, shape: np.ndarray) -> Value:
    return broadcast(input, integers(shape))


@operator("Tile")
def tile(input: Value, repeats: np.ndarray) -> Value:
    pairs = list(zip(integers(repeats), input.shape, strict=True))
    spread = movement.reshape(input, [length for _, size in pairs for length in (1, size)])
    return movement.reshape(broadcast(spread, [*itertools.chain(*pairs)]), [count * size for count, size in pairs])


@operator("DepthToSpace", refusals=below(1, "blocksize"))
def depth_to_space(input: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    batch, channels, height, width = input.shape
    depth = channels // blocksize**2
    parts = (blocksize, blocksize, depth) if mode == "DCR" else (depth, blocksize, blocksize)
    blocks = movement.reshape(input, (batch, *parts, height, width))
    blocks = transpose(blocks, (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3))
    return movement.reshape(blocks, (batch, depth, height * blocksize, width * blocksize))


@operator("SpaceToDepth", refusals=below(1, "blocksize"))
def space_to_depth(input: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    batch, channels, height, width = input.shape
    rows, columns = height // blocksize, width // blocksize
    blocks = movement.reshape(input, (batch, channels, rows, blocksize, columns, blocksize))
    blocks = transpose(blocks, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return movement.reshape(blocks, (batch, channels * blocksize**2, rows, columns))


@operator("Concat")
def concat(first: Value, *others: Value, axis: int) -> Value:
    return movement.concatenate(first, *others, axis=axis)


@operator("Split", outputs=None, moved=(13, ("split",)))
def split(
    input: Value, sizes: np.ndarray | None = None, *, outputs: int, axis: int = 0, num_outputs: int | None = None
) -> tuple[Value, ...]:
    axis = checked_axis(axis, input.ndim)
    length = input.shape[axis]
    even = divide_up(length, outputs)
    lengths = integers(sizes) or [*[even] * (outputs - 1), length - even * (outputs - 1)]
    if sum(lengths) != length or min(lengths) < 0 or len(lengths) != outputs or num_outputs not in (None, outputs):
        raise ValueError(f"cannot split {length} elements into {outputs} outputs of lengths {lengths}")
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return tuple(cut(input, {axis: slice(*pair)}) for pair in bounds)


@operator("Slice", moved=(10, ("starts", "ends", "axes")))
def slice_of(
    input: Value, starts: np.ndarray, ends: np.ndarray, axes: np.ndarray | None = None, steps: np.ndarray | None = None
) -> Value:
    named = checked_axes(integers(axes) or range(starts.size), input.ndim)
    parts = zip(named, integers(starts), integers(ends), integers(steps) or [1] * starts.size, strict=True)
    return cut(input, {axis: slice(max(start, -input.shape[axis]), end, step) for axis, start, end, step in parts})


@operator("Gather")
def gather(input: Value, indices: Value, *, axis: int = 0) -> Value:
    return movement.take(input, indices, axis)


@operator("Pad", moved=(11, ("pads", "value")))
def pad(
    input: Value,
    pads: np.ndarray,
    fill: np.ndarray | None = None,
    axes: np.ndarray | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Value:
    named, counts = checked_axes(integers(axes) or range(input.ndim), input.ndim), integers(pads)
    if len(counts) != 2 * len(named):
        raise ValueError(f"pads must have {2 * len(named)} values, got {counts}")
    pairs = {axis: (counts[index], counts[len(named) + index]) for index, axis in enumerate(named)}
    every = [pairs.get(axis, (0, 0)) for axis in range(input.ndim)]
    return movement.pad(input, every, PADDING_MODE_OF[mode], 0 if fill is None else fill.item())


@operator("Upsample", moved=(9, ("scales",)))
@operator("Resize")
def upsample(input: Value, scales: np.ndarray, *, mode: Literal["nearest", "linear"] = "nearest") -> Value:
    rounding: Any = "opset 10"
    return resize(input, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode=rounding)


@operator("Resize", since=11, size_input=3)
def resize(
    input: Value,
    roi: Value | None = None,
    scales: np.ndarray | None = None,
    sizes: np.ndarray | None = None,
    *,
    antialias: Flag = 0,
    axes: Ints = (),
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: Flag = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Value:
    """`roi` and `extrapolation_value` concern only "tf_crop_and_resize", which is refused."""
    named, counts = checked_axes(axes or range(input.ndim), input.ndim), integers(sizes)
    lengths = [input.shape[axis] for axis in named]
    if sorted([0 if scales is None else scales.size, len(counts)]) != [0, len(named)]:
        raise ValueError(f"it needs either scales or sizes, one for each of {len(named)} axes")
    if scales is not None and scales.size:
        # As in ONNX Runtime, the product is rounded to the scales' precision first.
        factors, counts = scales.ravel().tolist(), [int(n) for n in scales.ravel() * np.array(lengths, scales.dtype)]
    else:
        factors = [count / length if length else 1 for count, length in zip(counts, lengths, strict=True)]
        if keep_aspect_ratio_policy != "stretch":
            factors = [min(factors) if keep_aspect_ratio_policy == "not_larger" else max(factors)] * len(named)
            counts = [int(factors[0] * length + 0.5) for length in lengths]
    shape, every = list(input.shape), [1.0] * input.ndim
    for axis, count, factor in zip(named, counts, factors, strict=True):
        shape[axis], every[axis] = count, factor
    how = (mode, coordinate_transformation_mode, nearest_mode, cubic_coeff_a, bool(exclude_outside), bool(antialias))
    return resizing.resize(input, shape, every, resizing.Interpolation(*how))

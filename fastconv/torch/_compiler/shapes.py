"""PyTorch's views, and its operators that move elements about."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fastconv._core.geometry import divide_up, per_axis
from fastconv.graph import operators as op
from fastconv.graph import resizing
from fastconv.graph.tensors import checked_axes, checked_axis
from fastconv.torch._compiler.registry import Axes, Value, are_symbols, axes_of, is_value, listed, operator

_view = functools.partial(operator, views=True, any_size=False)


def _transpose(input: Value, order: Iterable[int]) -> Value:
    return op.transpose(input, order=tuple(order))


def _cut(input: Value, parts: dict[int, slice]) -> Value:
    ranges = tuple(range(length)[parts.get(axis, slice(None))] for axis, length in enumerate(input.shape))
    return op.cut(input, ranges=ranges)


@operator("contiguous", "clone", "to", "type", "type_as", "float", "double", "cpu", views=True)
def same_values(input: Value, *arguments: object, **options: object) -> Value:
    """A call that changes the dtype or the device stays with PyTorch, because its result is not what this gives."""
    return input


@operator("detach", views=True)
def detach(input: Value) -> Value:
    return op.detach(input)


@operator("dropout", "dropout1d", "dropout2d", "dropout3d", views=True)
def dropout(input: Value, p: float = 0.5, training: bool = True, inplace: bool = False) -> Value:
    if training and p:
        raise ValueError("it draws random numbers")
    return input


@_view("reshape", "view")
def reshape(input: Value, *lengths: Any, shape: Sequence[int] = ()) -> Value:
    return op.reshape(input, shape=tuple(listed(*lengths) or shape))


@_view("reshape_as", "view_as")
def reshape_as(input: Value, other: Value) -> Value:
    return reshape(input, other.shape)


@_view("flatten")
def flatten(input: Value, start_dim: int = 0, end_dim: int = -1) -> Value:
    first, last = checked_axis(start_dim, input.ndim), checked_axis(end_dim, input.ndim)
    return reshape(input, (*input.shape[:first], -1, *input.shape[last + 1 :]))


@_view("unflatten")
def unflatten(input: Value, dim: int, sizes: Sequence[int]) -> Value:
    axis = checked_axis(dim, input.ndim)
    return reshape(input, (*input.shape[:axis], *sizes, *input.shape[axis + 1 :]))


@_view("squeeze")
def squeeze(input: Value, dim: Axes = None) -> Value:
    axes = axes_of(input, dim)
    return reshape(input, [n for axis, n in enumerate(input.shape) if n != 1 or axis not in axes])


@_view("unsqueeze")
def unsqueeze(input: Value, dim: int) -> Value:
    axis = checked_axis(dim, input.ndim + 1)
    return reshape(input, (*input.shape[:axis], 1, *input.shape[axis:]))


@operator("permute", views=True)
def permute(input: Value, *axes: Any, dims: Sequence[int] = ()) -> Value:
    return _transpose(input, checked_axes(listed(*axes) or dims, input.ndim))


@operator("transpose", "swapaxes", views=True)
def swap_axes(input: Value, dim0: int, dim1: int) -> Value:
    order = list(range(input.ndim))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return _transpose(input, order)


@operator("getattr", "t", views=True)
def attribute(input: Value, name: str = "T") -> Value:
    if name not in ("T", "mT"):
        raise ValueError(f"fastconv has no attribute {name}")
    return swap_axes(input, -2, -1) if name == "mT" else _transpose(input, range(input.ndim)[::-1])


@_view("expand")
def expand(input: Value, *lengths: Any) -> Value:
    return op.broadcast(input, shape=tuple(1 if length == -1 else length for length in listed(*lengths)))


@_view("expand_as")
def expand_as(input: Value, other: Value) -> Value:
    return expand(input, other.shape)


@_view("getitem")
def index(input: Value | tuple[Value, ...], key: Any) -> Value | tuple[Value, ...]:
    if isinstance(input, tuple):
        return input[key]
    keys = list(key) if isinstance(key, tuple) else [key]
    if not all(part is None or part is ... or type(part) in (int, slice) for part in keys):
        raise ValueError("an index is not a number or a slice")
    place = keys.index(...) if ... in keys else len(keys)
    keys[place : place + 1] = [slice(None)] * (input.ndim - sum(part not in (None, ...) for part in keys))
    axes, parts, shape = iter(enumerate(input.shape)), {}, []
    for part in keys:
        if part is None:
            shape.append(1)
            continue
        axis, length = next(axes)
        kept = range(length)[part]
        if isinstance(kept, int):
            parts[axis] = slice(kept, kept + 1)
            continue
        shape.append(len(kept))
        if len(kept) < length:
            parts[axis] = part
    result = _cut(input, parts) if parts else input
    return result if result.shape == tuple(shape) else reshape(result, shape)


@_view("narrow")
def narrow(input: Value, dim: int, start: int, length: int) -> Value:
    start = range(input.shape[dim])[start]
    return _cut(input, {checked_axis(dim, input.ndim): slice(start, start + length)})


@_view("split")
def split(input: Value, split_size_or_sections: int | Sequence[int], dim: int = 0) -> tuple[Value, ...]:
    axis, lengths = checked_axis(dim, input.ndim), split_size_or_sections
    if isinstance(lengths, int):
        lengths = [lengths] * divide_up(input.shape[axis], lengths)
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return tuple(_cut(input, {axis: slice(*pair)}) for pair in bounds)


@_view("chunk")
def chunk(input: Value, chunks: int, dim: int = 0) -> tuple[Value, ...]:
    return split(input, divide_up(input.shape[dim], chunks), dim)


@_view("unbind")
def unbind(input: Value, dim: int = 0) -> tuple[Value, ...]:
    return tuple(squeeze(part, dim) for part in split(input, 1, dim))


@operator("cat", "concat")
def concatenate(tensors: Sequence[Value], dim: int = 0) -> Value:
    return op.concatenate(*tensors, axis=dim)


@operator("stack", any_size=False)
def stack(tensors: Sequence[Value], dim: int = 0) -> Value:
    return concatenate([unsqueeze(tensor, dim) for tensor in tensors], dim)


@operator("repeat", any_size=False)
def repeat(input: Value, *repeats: Any) -> Value:
    counts = listed(*repeats)
    pairs = list(zip(counts, (1,) * (len(counts) - input.ndim) + input.shape, strict=True))
    spread = reshape(input, [length for _, size in pairs for length in (1, size)])
    return reshape(expand(spread, [*itertools.chain(*pairs)]), [count * size for count, size in pairs])


@operator("roll", any_size=False)
def roll(input: Value, shifts: int | Sequence[int], dims: int | Sequence[int]) -> Value:
    for shift, dim in zip(listed(shifts), listed(dims), strict=True):
        if moved := shift % input.shape[dim]:
            input = concatenate(split(input, [input.shape[dim] - moved, moved], dim)[::-1], dim)
    return input


@operator("pixel_shuffle", any_size=False)
def pixel_shuffle(input: Value, upscale_factor: int) -> Value:
    *batch, channels, height, width = input.shape
    side, depth = upscale_factor, channels // upscale_factor**2
    blocks = _transpose(reshape(input, (-1, depth, side, side, height, width)), (0, 1, 4, 2, 5, 3))
    return reshape(blocks, (*batch, depth, height * side, width * side))


@operator("pixel_unshuffle", any_size=False)
def pixel_unshuffle(input: Value, downscale_factor: int) -> Value:
    *batch, channels, height, width = input.shape
    side, rows, columns = downscale_factor, height // downscale_factor, width // downscale_factor
    blocks = _transpose(reshape(input, (-1, channels, rows, side, columns, side)), (0, 1, 3, 5, 2, 4))
    return reshape(blocks, (*batch, channels * side**2, rows, columns))


@operator("pad", any_size=False)
def pad(input: Value, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Value:
    if is_value(value) or (mode != "constant" and min(pad) < 0):
        raise ValueError("it pads with a tensor, or crops as it repeats")
    pairs = [(0, 0)] * (input.ndim - len(pad) // 2) + list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    return op.pad(input, pairs=tuple(pairs), border="zeros" if mode == "constant" else mode, fill=value or 0)


def _has_unclear_pixels(count: int, step: float) -> bool:
    """Whether it matters in which precision the positions are multiplied."""
    rows = np.arange(count, dtype=np.float32)
    single, double = rows * np.float32(step), (rows * np.float64(step)).astype(np.float32)
    return not np.array_equal(np.floor(single), np.floor(double))


@operator("interpolate", is_heavy=True, any_size=False)
def interpolate(
    input: Value,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Value:
    lengths = input.shape[2:]
    if antialias or mode not in ("nearest", "linear", "bilinear", "trilinear", "bicubic"):
        raise ValueError(f"fastconv has no mode {mode!r}{' with antialias' * antialias}")
    if scale_factor is not None:
        scales = np.broadcast_to(scale_factor, len(lengths)).tolist()
        size = [math.floor(length * scale) for length, scale in zip(lengths, scales, strict=True)]
    counts = per_axis(size, "size", len(lengths))  # type: ignore[arg-type]
    if scale_factor is None or recompute_scale_factor:
        scales = [count / length for count, length in zip(counts, lengths, strict=True)]
    if any(n in (m, 2 * m) and scale != n / m for n, m, scale in zip(counts, lengths, scales, strict=True)):
        raise ValueError("PyTorch's own kernels differ on this scale factor")
    if mode == "bicubic":
        if are_symbols(input):
            raise ValueError("it needs a gradient")
        how = resizing.Interpolation("cubic", "align_corners" if align_corners else "half_pixel")
        return resizing.resize(input, (*input.shape[:2], *counts), (1, 1, *scales), how)  # type: ignore[arg-type]
    method, axes = mode if mode == "nearest" else "corners" if align_corners else "centres", []
    for axis, (length, count, scale) in enumerate(zip(lengths, counts, scales, strict=True), 2):
        if count != length:
            step = (length - 1) / max(count - 1, 1) if align_corners else 1 / scale
            if method == "nearest" and input.dtype == np.float64 and _has_unclear_pixels(count, step):
                raise ValueError("PyTorch's own kernels differ on which pixel is nearest")
            axes.append(op.Resized(axis, count, step, method))
    return op.resample(input, axes=tuple(axes))

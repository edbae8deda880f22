"""Resizing, one axis at a time, by tables of which elements each output mixes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fastconv._core.arrays import FLOAT32, FLOAT64
from fastconv._ops.quantized import Levels
from fastconv._ops.resampling import SparseRows
from fastconv.graph.elementwise import apply, cast, is_float
from fastconv.graph.movement import repeat, resample, take
from fastconv.graph.quantized import convert_by
from fastconv.graph.reductions import extremes
from fastconv.graph.tensors import Value, check_constant_size

_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda positions: np.ceil(positions - 0.5),
    "round_prefer_ceil": lambda positions: np.floor(positions + 0.5),
}


class Interpolation(NamedTuple):
    """How to resize. The names of the choices are those of ONNX's Resize."""

    mode: str = "nearest"
    coordinates: str = "half_pixel"
    rounding: str = "round_prefer_floor"
    cubic_coefficient: float = -0.75
    exclude_outside: bool = False
    antialias: bool = False

    def positions(self, length: int, count: int, scale: float) -> np.ndarray:
        """Where each of `count` outputs lies among `length` inputs."""
        outputs = np.arange(count, dtype=FLOAT64)
        if self.coordinates == "asymmetric":
            return outputs / scale
        if self.coordinates == "align_corners":
            return outputs * (length - 1) / max(count - 1, 1)
        if self.coordinates == "tf_half_pixel_for_nn":
            return (outputs + 0.5) / scale
        if self.coordinates == "pytorch_half_pixel" and count == 1:
            return outputs
        shift = (length - count / scale) / 2 if self.coordinates == "half_pixel_symmetric" else 0
        return shift + (outputs + 0.5) / scale - 0.5

    def nearest(self, positions: np.ndarray, length: int, scale: float) -> np.ndarray:
        """The element that each position rounds to."""
        # A position that is a tie but for the rounding of a float32 scale is a tie.
        ties = np.rint(2 * positions) / 2
        positions = np.where(np.abs(positions - ties) <= (ties + 0.5) * 2.0**-24, ties, positions)
        rounding = ("ceil" if scale < 1 else "floor") if self.rounding == "opset 10" else self.rounding
        return _ROUNDINGS[rounding](positions).clip(0, length - 1).astype(np.intp)

    def table(self, positions: np.ndarray, length: int, scale: float) -> tuple[np.ndarray, np.ndarray]:
        """The elements around each position, and their weights."""
        narrowing = min(scale, 1) if self.antialias else 1
        reach = math.ceil((1 if self.mode == "linear" else 2) / narrowing)
        check_constant_size([len(positions), 2 * reach], FLOAT64)
        sources = np.floor(positions).astype(np.intp)[:, None] + np.arange(1 - reach, 1 + reach)
        distance = np.abs(sources - positions[:, None]) * narrowing
        if self.mode == "linear":
            weights = np.maximum(1 - distance, 0)
        else:
            # Keys's cubic, in factors that make it exactly zero at whole distances.
            near = (distance - 1) * ((self.cubic_coefficient + 2) * distance**2 - distance - 1)
            far = self.cubic_coefficient * (distance - 1) * (distance - 2) ** 2
            weights = np.where(distance <= 1, near, far * (distance < 2))
        if self.exclude_outside:
            weights *= (sources >= 0) & (sources < length)
        return sources.clip(0, length - 1), weights / weights.sum(axis=1, keepdims=True)


@functools.lru_cache(maxsize=1024)
def _only_repeats(how: Interpolation, length: int, count: int, scale: float) -> bool:
    """Such an axis needs no table."""
    if how.mode != "nearest" or count % length:
        return False
    sources = how.nearest(how.positions(length, count, scale), length, scale)
    return np.array_equal(sources, np.arange(count) // (count // length))


def _round_into(floats: np.ndarray, out: np.ndarray) -> None:
    """Round to the nearest integer that `out` can hold. A cubic overshoots."""
    lowest, highest = extremes(out.dtype)
    np.copyto(out, np.rint(np.maximum(floats, lowest)), "unsafe")
    out[floats >= highest] = highest


def resize(value: Value, shape: Sequence[int], scales: Sequence[float], how: Interpolation) -> Value:
    """Resize to `shape`. `scales` map the coordinates, and need not be the ratios of the rounded lengths."""
    check_constant_size([max(set(shape).difference(value.shape), default=0)], FLOAT64)
    changes = [axis for axis in zip(value.shape, shape, scales, strict=True) if axis[0] != axis[1] or axis[2] != 1]
    if value.dtype == np.uint8 and value.size and not all(_only_repeats(how, *axis) for axis in changes):
        levels = Levels(1, 0)
        return convert_by(resize(convert_by(value, levels=levels), shape, scales, how), levels=levels)
    if how.mode != "nearest" and not is_float(value.dtype):
        floats = resize(cast(value, FLOAT32 if value.dtype.itemsize == 1 else FLOAT64), shape, scales, how)
        return apply(_round_into, floats, dtype=value.dtype)
    matrices, repeated = {}, {}
    for axis in range(value.ndim):
        length, count, scale = value.shape[axis], shape[axis], scales[axis]
        if count == length and (scale == 1 or not count):
            continue
        if min(length, count) < 1:
            raise ValueError(f"cannot resize shape {value.shape} to {tuple(shape)}")
        if (is_float(value.dtype) or value.dtype == np.uint8) and _only_repeats(how, length, count, scale):
            repeated[axis] = count
            continue
        positions = how.positions(length, count, scale)
        if how.mode != "nearest":
            matrices[axis] = SparseRows.of_taps(*how.table(positions, length, scale), value.dtype)
        elif is_float(value.dtype):
            matrices[axis] = SparseRows.picking(how.nearest(positions, length, scale), value.dtype)
        else:
            value = take(value, how.nearest(positions, length, scale), axis)
    return repeat(resample(value, matrices) if matrices else value, repeated)

"""ONNX's sampling at arbitrary points, and its non-maximum suppression."""

import functools
import math
from typing import Literal

import numpy as np

from fastconv._core import runtime
from fastconv._core.arrays import FLOAT64
from fastconv._ops import vision_kernels
from fastconv.graph.elementwise import cast, is_float
from fastconv.graph.tensors import Function, Value, channels_last
from fastconv.onnx.registry import Flag, operator

_TAPS = {"nearest": 1, "linear": 2, "bilinear": 2, "cubic": 4, "bicubic": 4}


def _sample(taps: int, padding: str, align_corners: int, input: np.ndarray, grid: np.ndarray, out: np.ndarray) -> None:
    source, points, target = (array[:, :, *[None] * (5 - out.ndim)] for array in (input, np.moveaxis(grid, -1, 1), out))
    threads = runtime.threads_for(out.size / out.shape[1] * taps ** (out.ndim - 2) * (10 + out.shape[1] / 4))
    vision_kernels(out.dtype).sample(source, points, target, taps, padding, bool(align_corners), threads)


@operator("GridSample")
def grid_sample(
    input: Value,
    grid: Value,
    *,
    align_corners: Flag = 0,
    mode: Literal["nearest", "linear", "bilinear", "cubic", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Value:
    fits = 3 <= input.ndim == grid.ndim <= 5 and (grid.shape[0], grid.shape[-1]) == (input.shape[0], input.ndim - 2)
    if not fits or not math.prod(input.shape[2:]):
        raise ValueError(f"a grid of shape {grid.shape} does not fit a 1-D to 3-D input of shape {input.shape}")
    dtype = np.result_type(input.dtype, grid.dtype) if is_float(input.dtype) else FLOAT64
    function = functools.partial(_sample, _TAPS[mode], padding_mode, align_corners)
    step = Function(function, cast(input, dtype), cast(grid, dtype), operation="grid sample")
    return cast(step.emit((*input.shape[:2], *grid.shape[1:-1]), dtype, channels_last(input.ndim)), input.dtype)


@operator("NonMaxSuppression", eager=True)
def non_max_suppression(
    boxes: np.ndarray,
    scores: np.ndarray,
    most_per_class: np.ndarray | None = None,
    iou_threshold: np.ndarray | None = None,
    score_threshold: np.ndarray | None = None,
    *,
    center_point_box: Flag = 0,
) -> np.ndarray:
    if scores.ndim != 3 or boxes.shape != (len(scores), scores.shape[2], 4):
        raise ValueError(f"boxes of shape {boxes.shape} do not fit scores of shape {scores.shape}")
    threshold = 0 if iou_threshold is None else iou_threshold.item()
    if not 0 <= threshold <= 1:
        raise ValueError(f"iou_threshold must be from 0 to 1, got {threshold}")
    most = 0 if most_per_class is None else min(most_per_class.item(), scores.shape[2])
    places = np.flatnonzero(scores >= -np.inf if score_threshold is None else scores > score_threshold.item())
    if most <= 0 or not places.size:
        return np.empty((0, 3), np.int64)
    classes = places // scores.shape[2]
    starts = np.flatnonzero(np.diff(classes, prepend=-1, append=-1))
    found = np.unravel_index(places[np.lexsort((-scores.flat[places], classes))], scores.shape)
    first, second = np.split(boxes[found[0], found[2]], 2, axis=1)
    if center_point_box:
        lower, upper = first - second / 2, first + second / 2
    else:
        lower, upper = np.minimum(first, second), np.maximum(first, second)
    table = np.ascontiguousarray(np.column_stack([lower, upper, (upper - lower).prod(1)]))
    kept, threads = np.zeros(len(table), np.uint8), runtime.threads_for(len(table) * most * (len(starts) > 2))
    vision_kernels(table.dtype).suppress(table, starts, kept, most, threshold, threads)
    return np.column_stack(found)[kept.view(bool)].astype(np.int64, copy=False)

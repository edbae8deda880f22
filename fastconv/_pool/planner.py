"""Plans for pooling: which kernel, and how many positions and channels go into a task."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fastconv._core.geometry import Axis, divide_up, even_split, fit_box
from fastconv._core.machine import FITTED_CACHE_BYTES, Setting
from fastconv._core.shared import CHANNELS, LARGE_WINDOWS, ROWS

# What lies in contiguous rows: nothing, the input, an input whose indices are wanted, or also the output of regular
# windows without indices.
NO_ROWS, INPUT_ROWS, INDEXED_ROWS, REGULAR_ROWS = range(4)
_MOST_SUMMED_ELEMENTS = 128  # in the working precision
_MOST_WHOLE_ROW = 16
_TASK_BYTES = 1 << 16  # small enough for any second-level cache
_MOST_PATCH_BYTES = 2 * FITTED_CACHE_BYTES
_MOST_CHANNELS, _MOST_TRANSPOSED_VECTORS = 512, 4  # in a task
_PATCH_ROWS, _PATCH_WIDTH = 2, 64  # of outputs, for which a task's channels must leave room
# Rows along the vectors: what they can do, and where they beat channels and large windows.
_MOST_ROW_REACH, _MOST_ROW_STRIDE = 4096, 256
_LONG_ROW, _LONG_PLANE, _SHORT_STRIDE = 24, 192, 4
_ROW_INPUTS, _BAND_INPUTS, _ROW_MARGIN = 4096, 8192, 32  # elements in a task
# Cycles of large windows, and those that channel vectors take for each element of a window.
_PER_VECTOR, _PER_WINDOW, _PER_POSITION, _PER_TRANSPOSED_VECTOR = 1.5, 20, 60, 10
_PER_SUMMED_ROW, _PER_COMPARED_ROW = 3, 4
_WINDOWS_IN_BOX, _LONGEST_WHOLE_AVERAGE = 4, 64  # along an axis of a gradient's box
_LARGE_PLANE, _LARGE_WINDOW = 256, 16  # whose averages' gradients are filled in row by row


class PoolChoice(NamedTuple):
    """The fields of `PoolPlan` in _native/pool/plan.pxd that the planner sets."""

    method: int
    box: Sequence[int]
    channels: int
    region: int = 0
    loads_whole_rows: bool = False


def _region(axes: Sequence[Axis], box: Sequence[int]) -> list[int]:
    seen = [min(axis.span(count), axis.input) for axis, count in zip(axes, box, strict=True)]
    return [*seen[:-1], axes[-1].input if axes[-1].input <= _MOST_WHOLE_ROW else seen[-1]]


def _channels(channels: int, positions: int, setting: Setting) -> int:
    if setting.channels_last:
        return even_split(channels, _MOST_CHANNELS, setting.lanes)
    # Planes are transposed in a patch. Where one vector of channels would not fit, they go one at a time, in place.
    if positions * setting.machine.vector_bytes > _MOST_PATCH_BYTES:
        return 1
    most = min(_TASK_BYTES // (positions * setting.itemsize), _MOST_TRANSPOSED_VECTORS * setting.lanes)
    return even_split(channels, most, setting.lanes)


def _suits_large_windows(axes: Sequence[Axis], channels: int, averages: bool, rows: int, setting: Setting) -> bool:
    """Whether walking each window's contiguous rows takes less time than putting channels along the vectors."""
    elements, width = math.prod(axis.kernel for axis in axes), 1
    for axis in reversed(axes):
        width *= axis.kernel
        if axis.kernel < axis.input:
            break
    per_row = _PER_VECTOR * setting.vectors(width) + (_PER_SUMMED_ROW if averages else _PER_COMPARED_ROW)
    passes = 2 if rows == INDEXED_ROWS else 1
    by_rows = passes * (elements / width * per_row + _PER_WINDOW) + _PER_POSITION / channels
    is_planar = (channels == 1 or not setting.channels_last) and all(axis.dilation == 1 for axis in axes)
    per_element = _PER_VECTOR if channels == 1 else _PER_TRANSPOSED_VECTOR * setting.vectors(channels) / channels
    return is_planar and by_rows < elements * per_element


def _forward_method(axes: Sequence[Axis], channels: int, averages: bool, rows: int, setting: Setting) -> int:
    if averages and math.prod(axis.kernel for axis in axes) > _MOST_SUMMED_ELEMENTS:
        return LARGE_WINDOWS
    row = axes[-1]
    few = channels * row.stride <= setting.lanes // 2 or channels == 1
    is_long = (row.input >= _LONG_ROW and row.input * axes[2].output >= _LONG_PLANE) or channels < setting.lanes // 2
    by_rows = rows == REGULAR_ROWS and row.reach <= _MOST_ROW_REACH and row.stride <= _MOST_ROW_STRIDE
    by_rows = by_rows and (few or (is_long and row.stride <= _SHORT_STRIDE and not setting.channels_last))
    if by_rows and row.stride <= 2 * _SHORT_STRIDE:
        return ROWS
    if rows and _suits_large_windows(axes, channels, averages, rows, setting):
        return LARGE_WINDOWS
    return ROWS if by_rows else CHANNELS


def plan_forward(axes: Sequence[Axis], channels: int, averages: bool, rows: int, setting: Setting) -> PoolChoice:
    size, elements = [axis.output for axis in axes], math.prod(axis.kernel for axis in axes)
    inputs_per_output = max(math.prod(axis.input for axis in axes) / math.prod(size), 1)
    row, method = axes[-1], _forward_method(axes, channels, averages, rows, setting)
    if method == LARGE_WINDOWS:
        per_task = even_split(channels, _TASK_BYTES // (elements * setting.itemsize))
        if setting.channels_last:
            most = min(channels // divide_up(setting.threads, math.prod(size)) + setting.lanes - 1, _MOST_CHANNELS)
            per_task = min(even_split(channels, most, setting.lanes), channels)
        return PoolChoice(
            LARGE_WINDOWS, fit_box(size, _TASK_BYTES / (elements * per_task * setting.itemsize)), per_task
        )
    if method == ROWS:
        pixel = channels if setting.channels_last else 1
        box = fit_box(size, _ROW_INPUTS / (row.stride * pixel), setting.lanes)
        box[:3] = fit_box(size[:3], min(math.prod(box[:3]), _BAND_INPUTS / ((row.span(box[3]) + _ROW_MARGIN) * pixel)))
        box[0] = box[0] if channels == pixel else 1
        planes = even_split(channels, int(_TASK_BYTES / (math.prod(box) * inputs_per_output * setting.itemsize)))
        return PoolChoice(ROWS, box, channels if setting.channels_last else planes)
    smallest = _region(axes, [1, 1, min(size[2], _PATCH_ROWS), min(size[3], _PATCH_WIDTH)])
    per_task = _channels(channels, math.prod(smallest), setting)
    wanted = _TASK_BYTES * 2 / (max(per_task, setting.lanes) * setting.itemsize * inputs_per_output)
    box = fit_box(size, wanted)
    while math.prod(_region(axes, box)) * per_task * setting.itemsize > _MOST_PATCH_BYTES and math.prod(box) > 1:
        box = fit_box(size, math.prod(box) / 2)
    return PoolChoice(CHANNELS, box, per_task, math.prod(_region(axes, box)), row.input <= _MOST_WHOLE_ROW)


def plan_gradient(axes: Sequence[Axis], channels: int, averages: bool, setting: Setting) -> PoolChoice:
    size = [axis.input for axis in axes]
    # Windows that straddle two boxes are visited by both, so a box spans several, and whole strides.
    fewest = [axis.stride if axis.reach <= axis.stride else _WINDOWS_IN_BOX * axis.reach for axis in axes]
    fewest = [1 if averages and count > _LONGEST_WHOLE_AVERAGE else count for count in fewest]

    def box_for(per_task: int) -> list[int]:
        box = fit_box(size, _TASK_BYTES * 2 / (max(per_task, setting.lanes) * setting.itemsize))
        return [
            min(divide_up(count, least) * least, length) for count, least, length in zip(box, fewest, size, strict=True)
        ]

    def region_for(box: Sequence[int]) -> int:
        seeing = [
            min(
                divide_up((count + axis.reach) * max(axis.output, 1), axis.input) + (count + axis.reach) // axis.stride,
                axis.output,
            )
            for axis, count in zip(axes, box, strict=True)
        ]
        seen = [min(count + 2 * axis.reach, axis.input) for axis, count in zip(axes, box, strict=True)]
        return max(math.prod(seeing), math.prod(box if averages else seen))

    per_task = _channels(channels, region_for(box_for(_MOST_TRANSPOSED_VECTORS * setting.lanes)), setting)
    elements = math.prod(axis.kernel for axis in axes)
    is_wide = (
        (axes[-1].kernel >= setting.lanes and math.prod(size[1:]) >= _LARGE_PLANE)
        or (elements >= _LARGE_WINDOW and channels * 4 <= setting.lanes)
        or channels == 2
    )
    if averages and is_wide and not setting.channels_last:
        per_task = 1  # filling rows where they lie takes less time than transposing
    box = box_for(per_task)
    return PoolChoice(CHANNELS, box, per_task, region_for(box))

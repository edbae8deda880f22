"""Convolutions of bytes with integer weights: their packing, their padded input and their tasks."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastconv._core import runtime
from fastconv._core.arrays import FLOAT32
from fastconv._core.geometry import Axis, divide_up
from fastconv._core.machine import current_machine
from fastconv._core.pages import Arena
from fastconv._core.program import Work
from fastconv._ops import quantized_kernels

INT8, UINT8, UINT16, INT32 = map(np.dtype, ("i1", "u1", "u2", "i4"))
_WORD_BYTES = 4
_BYTES_IN_A_CYCLE = 8
_ROUNDING_CYCLES = 4  # of a vector
_TASK_CYCLES = 8000
_TASKS_FOR_A_THREAD = 4
_FEWEST_SHARE_ROWS = 72  # to hide the reading of all the weights behind their products


class Levels(NamedTuple):
    """A byte from `lowest` to `highest` stands for ``(byte - zero_point) * scale``."""

    scale: float
    zero_point: int
    lowest: int = 0
    highest: int = 255


class Requantization(NamedTuple):
    """The levels of a convolution's result, if it has bytes, and of the two terms, if it is a sum with a residual.

    Without `first`, the convolution is not rounded before that sum.
    """

    result: Levels | None = None
    first: Levels | None = None
    residual: Levels | None = None


def threads_for_bytes(count: int) -> int:
    return runtime.threads_for(count / _BYTES_IN_A_CYCLE)


def _is_depthwise(weight: np.ndarray, groups: int) -> bool:
    return weight.shape[:2] == (groups, 1) and groups > 1


def operand_dtype(weight: np.ndarray, groups: int) -> np.dtype:
    """Of the input. The micro-kernel takes four bytes to a word if it can, and otherwise two 16-bit integers."""
    return UINT8 if _is_depthwise(weight, groups) or (weight.dtype == INT8 and current_machine().vnni) else UINT16


def whole_words(channels: int, dtype: np.dtype) -> int:
    """Round a count of channels up to fill its last word."""
    return divide_up(channels * dtype.itemsize, _WORD_BYTES) * _WORD_BYTES // dtype.itemsize


class IntegerWeights:
    """Weights of shape (outputs, inputs of a group, *kernel), in `panels` that each have a few vectors of outputs.

    For each tap, a panel reads so many `words` of the input, from its place in `first_words` on. They cover all the
    groups that its outputs belong to, and an output has zeros for the others. A depthwise layer needs no such zeros.
    """

    def __init__(self, weight: np.ndarray, groups: int, arena: Arena) -> None:
        self.source = weight  # its address names these panels for as long as they live
        self.is_depthwise, self.is_for_vnni = _is_depthwise(weight, groups), current_machine().vnni
        (outputs, inputs), itemsize = weight.shape[:2], operand_dtype(weight, groups).itemsize
        per_word, per_group = _WORD_BYTES // itemsize, outputs // groups
        weight = weight.reshape(outputs, inputs, -1)
        width = _panel_width(outputs, 1 if self.is_depthwise else groups)
        starts = np.arange(0, outputs, width)
        firsts = starts // per_group * inputs // per_word
        stops = -(-((np.minimum(starts + width, outputs) - 1) // per_group + 1) * inputs // per_word)
        self.words = 1 if self.is_depthwise else int((stops - firsts).max())
        self.first_words = np.minimum(firsts, divide_up(groups * inputs, per_word) - self.words).astype(np.intp)
        dtype = np.dtype(np.int16 if self.is_depthwise else f"i{itemsize}")
        rows = np.zeros((len(starts) * width, weight.shape[2], self.words * _WORD_BYTES // dtype.itemsize), dtype)
        if groups == 1 or self.is_depthwise:
            rows[:outputs, :, :inputs] = weight.transpose(0, 2, 1)
        else:
            channels = np.arange(outputs)[:, None]
            places = channels // per_group * inputs - self.first_words[channels // width] * per_word
            rows[channels, :, places + np.arange(inputs)] = weight
        self.totals = rows.reshape(len(rows), -1).sum(1, INT32)
        words = rows.view(INT32).reshape(len(starts), width, -1)
        self.panels = arena.empty(words.size, INT32).reshape(len(starts), -1, width)
        self.panels[...] = words.transpose(0, 2, 1)


def _panel_width(outputs: int, groups: int) -> int:
    """As wide as the micro-kernel's tile, unless that would reach into another group or leave one vector over."""
    machine = current_machine()
    lanes, most, size = machine.vector_bytes // _WORD_BYTES, machine.tile_vectors, outputs // groups
    if groups > 1:
        return max(width for width in range(lanes, most * lanes + 1, lanes) if width == lanes or size % width == 0)
    vectors = divide_up(outputs, lanes)
    return lanes * divide_up(vectors, divide_up(vectors, most))


def can_be_read(image: np.ndarray, dtype: np.dtype) -> bool:
    """Whether the micro-kernel can read an image's words where they lie."""
    steps = [stride for stride, length in zip(image.strides[:-1], image.shape, strict=False) if length > 1]
    is_aligned = math.gcd(image.ctypes.data, image.shape[-1] * dtype.itemsize, *steps) % _WORD_BYTES == 0
    return image.dtype == dtype and image.strides[-1] == dtype.itemsize and is_aligned


def bind_padding(out: np.ndarray, input: np.ndarray, axes: Sequence[Axis], fill: np.ndarray) -> Work:
    return quantized_kernels().BoundPadding(out, input, axes, fill, threads_for_bytes(out.nbytes))


def _cut(rows: int, panels: np.ndarray, cycles: float, threads: int) -> tuple[int, int, int]:
    """The numbers of shares of the rows, of groups of panels, and of blocks of rows in a share.

    A thread keeps its rows from layer to layer if they are enough. A group stays in the cache while the blocks go by.
    """
    machine, most_rows = current_machine(), quantized_kernels().most_task_rows
    shares = max(min(threads, rows // _FEWEST_SHARE_ROWS), 1)
    shares = shares if threads % shares == 0 else 1
    groups = min(divide_up(panels.nbytes, machine.cache_bytes // 4), len(panels))
    fewest_blocks = divide_up(rows, shares * most_rows)
    most_blocks = rows // (shares * (_FEWEST_SHARE_ROWS if groups > 1 else 8 * machine.tile_rows))
    blocks = max(min(int(cycles / (_TASK_CYCLES * shares * groups)), most_blocks), fewest_blocks)
    if threads > 1:
        groups = min(max(groups, divide_up(_TASKS_FOR_A_THREAD * threads, shares * blocks)), len(panels))
    return shares, groups, blocks


def bind_convolution(
    out: np.ndarray,
    input: np.ndarray,
    zero_point: np.ndarray,
    residual: np.ndarray | None,
    axes: Sequence[Axis],
    weights: IntegerWeights,
    scale: np.ndarray,
    bias: np.ndarray,
    rounding: Requantization,
) -> Work:
    """``convolution(input - zero_point) * scale + bias`` on images with adjacent channels, or the plain sums in int32.

    The input has its padding, and `can_be_read`.
    """
    offsets = np.arange(weights.words)
    for axis, stride in zip(axes[:0:-1], input.strides[3:0:-1], strict=True):
        offsets = np.add.outer(np.arange(axis.kernel) * (axis.dilation * stride // _WORD_BYTES), offsets).ravel()
    factors, levels = np.zeros((2, len(weights.totals)), FLOAT32), rounding.first or rounding.result
    for row, vector in zip(factors, (scale, bias), strict=True):
        row[: out.shape[-1]] = vector / (levels.scale if levels else 1)
    rows, machine = math.prod(out.shape[:-1]), current_machine()
    vectors = rows * len(weights.totals) * _WORD_BYTES / machine.vector_bytes
    cycles = vectors * (len(offsets) / machine.multiply_adds + _ROUNDING_CYCLES)
    threads = runtime.threads_for(cycles + weights.panels.nbytes / _BYTES_IN_A_CYCLE)
    cut = _cut(rows, weights.panels, cycles, threads)
    return quantized_kernels().BoundIntegerConvolution(
        out, input, zero_point, residual, axes, weights, offsets, factors, rounding, cut, threads
    )

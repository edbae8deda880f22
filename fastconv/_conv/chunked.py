"""Convolution of Dask arrays, a block and its halo at a time. Imported only when one comes in."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.array.overlap import overlap

from fastconv._conv.plan import checked_bias, plan_convolution
from fastconv._conv.spec import ConvSpec
from fastconv._core.arrays import as_array
from fastconv._core.blocks import check_blocks, joined, on_one_thread, thickened
from fastconv._core.geometry import Axis, divide_up, hashable


class Piece(NamedTuple):
    """One block's part in a convolution, along one axis."""

    outputs: int
    pixels: slice = slice(None)  # of the block with its halo
    padding: tuple[int, int] = (0, 0)
    zeros: int = 0  # to append to the pixels


def _forward_pieces(axis: Axis, chunks: tuple[int, ...], wraps: bool) -> tuple[tuple[int, ...], int, list[Piece]]:
    """New chunks, their halo and their pieces. An output goes to the chunk that holds the middle of its window."""
    after = max(axis.overhang, 0)
    # Long enough to hold a whole window, and every pixel that the padding repeats.
    chunks = thickened(chunks, max(axis.before, after) + axis.reach + axis.stride)
    if len(chunks) == 1:
        return chunks, 0, [Piece(axis.output, padding=(axis.before, after))]
    halo = max(axis.reach // 2, axis.before * wraps, after * wraps)
    starts = list(itertools.accumulate(chunks[:-1], initial=0))
    bounds = [0, *(divide_up(start + axis.before - axis.reach // 2, axis.stride) for start in starts[1:]), axis.output]
    pieces = []
    for start, (first, stop) in zip(starts, itertools.pairwise(bounds), strict=True):
        low = first * axis.stride - axis.before
        high = low + axis.span(stop - first)
        padding = (0, 0) if wraps else (max(-low, 0), max(high - axis.input, 0))
        origin = start - halo if start or wraps else 0
        pieces.append(Piece(stop - first, slice(low + padding[0] - origin, high - padding[1] - origin), padding))
    return chunks, halo, pieces


def _transposed_pieces(axis: Axis, chunks: tuple[int, ...], wraps: bool) -> tuple[tuple[int, ...], int, list[Piece]]:
    """The same for the adjoint of `axis`. A chunk gets the outputs from its first pixel's first tap on."""
    removed = max(axis.span(axis.output) - axis.input, axis.before)
    chunks = thickened(chunks, divide_up(removed + axis.reach, axis.stride) + 1)
    halo = (axis.reach - 1) // axis.stride if len(chunks) > 1 else 0
    edges = list(itertools.accumulate(chunks, initial=0))
    bounds = [0, *(edge * axis.stride - axis.before for edge in edges[1:-1]), axis.input]
    pieces = []
    for pixels, (first, stop) in zip(itertools.pairwise(edges), itertools.pairwise(bounds), strict=True):
        start = max(pixels[0] - halo, 0)
        low = start * axis.stride - axis.before
        spare = low + axis.span(pixels[1] - start) - stop
        # Outputs that no tap reaches, such as those of output_padding, come from pixels of zeros.
        zeros = divide_up(max(-spare, 0), axis.stride)
        pieces.append(Piece(stop - first, slice(pixels[1] - start), (first - low, spare + zeros * axis.stride), zeros))
    return chunks, halo, pieces


class _BlockConvolution(NamedTuple):
    convolve: Callable[..., np.ndarray]
    weight: np.ndarray
    bias: np.ndarray | None
    spec: ConvSpec
    pieces: dict[int, list[Piece]]  # by spatial axis

    def run(self, block: np.ndarray, block_id: tuple[int, ...]) -> np.ndarray:
        block = as_array(block, "a block of input")
        pieces = [self.pieces[axis][index] if axis in self.pieces else Piece(0) for axis, index in enumerate(block_id)]
        block = block[tuple(piece.pixels for piece in pieces)]
        if any(piece.zeros for piece in pieces):
            block = np.pad(block, [(0, piece.zeros) for piece in pieces])
        spec = self.spec._replace(padding=tuple(pieces[axis].padding for axis in self.pieces), output_padding=0)
        return on_one_thread(self.convolve, spec, block, self.weight, self.bias)


def convolve_blocks(
    convolve: Callable[..., np.ndarray], spec: ConvSpec, input: Any, weight: object, bias: object, out: object
) -> Any:
    """`convolve` for a Dask array. Its arguments are checked now, and its blocks are computed later."""
    check_blocks(input, out, "out")
    weight = as_array(weight, "weight").copy()
    plan = plan_convolution(spec, input.shape, None, input.dtype, weight.shape, weight.dtype)
    if plan.frame.plain:
        spec = spec._replace(data_format="channels_first")
        return convolve_blocks(convolve, spec, input[None], weight[None, None], bias, out)[0]
    bias = None if bias is None else checked_bias(bias, plan.channels, plan.dtype).copy()
    first_spatial = input.ndim - spec.rank - plan.frame.channels_last
    channels = input.ndim - 1 if plan.frame.channels_last else first_spatial - 1
    input = joined(input, [channels]) if input.size else input.rechunk(-1)
    cut, wraps = _forward_pieces if plan.kind == "forward" else _transposed_pieces, plan.layer.border == "circular"
    chunks, depth, pieces = list(input.chunks), dict.fromkeys(range(input.ndim), 0), {}
    for position, axis in enumerate(plan.layer.axes[4 - spec.rank :], first_spatial):
        chunks[position], depth[position], pieces[position] = cut(axis, chunks[position], wraps)
    boundary = {axis: "periodic" if wraps and depth[axis] else "none" for axis in depth}
    blocks = overlap(input.rechunk(tuple(chunks)), depth, boundary, allow_rechunk=False)
    chunks[channels] = (plan.channels,)
    for position, parts in pieces.items():
        chunks[position] = tuple(piece.outputs for piece in parts)
    run = _BlockConvolution(convolve, weight, bias, hashable(spec), pieces).run
    meta = np.empty((0,) * input.ndim, plan.dtype)
    return da.map_blocks(run, blocks, chunks=tuple(chunks), meta=meta)

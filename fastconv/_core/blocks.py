"""Dask arrays: each block runs with a halo from its neighbours, lazily. Imported only when one comes in."""

import copy
import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.array.overlap import ensure_minimum_chunksize
from dask.utils import parse_bytes

from fastconv._core.runtime import threads


def check_blocks(input: da.Array, out: object, name: str) -> None:
    if out is not None:
        raise TypeError(f"{name} cannot be an array when the input is a Dask array; use dask.array.store on the result")
    if math.isnan(input.size):
        raise ValueError("the Dask array has chunks of unknown size; call .compute_chunk_sizes() on it first")


def thickened(chunks: tuple[int, ...], shortest: int) -> tuple[int, ...]:
    """Chunks of at least this length, or else one chunk."""
    return ensure_minimum_chunksize(max(shortest, 1), chunks) if sum(chunks) > shortest else (sum(chunks),)


def joined(input: da.Array, axes: Collection[int]) -> da.Array:
    """With one chunk along these axes. The others are cut finer if the blocks would outgrow Dask's limit."""
    largest = input.itemsize * math.prod(input.chunksize)
    grown = input.itemsize * math.prod(
        input.shape[axis] if axis in axes else length for axis, length in enumerate(input.chunksize)
    )
    fits = grown <= max(largest, parse_bytes(dask.config.get("array.chunk-size")))
    return input.rechunk({axis: -1 if axis in axes else None if fits else "auto" for axis in range(input.ndim)})


def on_one_thread(function: Callable[..., np.ndarray], *arguments: object) -> np.ndarray:
    # Dask already runs a block on each core.
    with threads(1):
        return function(*arguments)


def filter_blocks(
    function: Callable[[np.ndarray], np.ndarray],
    input: da.Array,
    halos: Sequence[int],
    wrapped: Collection[int],
    uncut: Collection[int],
    output: object = None,
) -> Any:
    """Apply a filter that keeps the shape. It makes its own borders, except where a cut axis wraps around."""
    check_blocks(input, None if isinstance(output, type | np.dtype | str) else output, "output")
    # The caller may change the weights before the result is computed.
    function = partial(on_one_thread, copy.deepcopy(function))
    meta = function(np.zeros((0,) * input.ndim, input.dtype))
    if not input.size:
        return da.empty(input.shape, dtype=meta.dtype)
    input = joined(input, uncut)
    input = input.rechunk(tuple(map(thickened, input.chunks, halos)))
    depth = {axis: halo if input.numblocks[axis] > 1 else 0 for axis, halo in enumerate(halos)}
    boundary = {axis: "periodic" if axis in wrapped and depth[axis] else "none" for axis in depth}
    return da.map_overlap(function, input, depth=depth, boundary=boundary, meta=meta)

"""How users' arrays map to the (batch, channels, depth, height, width) views that kernels take."""

import functools
import operator
from collections.abc import Callable

import numpy as np

from fastconv._core.arrays import empty
from fastconv._core.geometry import Shape, one_of


class Frame:
    """The rank, batching, axis order and memory order of an input, which its outputs share."""

    __slots__ = ("batched", "channels_last", "index", "order", "plain", "rank", "shape", "stored_channels_last")

    def __init__(self, rank: int, shape: Shape, strides: Shape | None, data_format: str) -> None:
        self.rank = rank
        self.channels_last = one_of(data_format, "data_format", ("channels_first", "channels_last")) == "channels_last"
        if not rank <= len(shape) <= rank + 2:
            spatial = ("length", "height, width", "depth, height, width")[rank - 1]
            axes = f"{spatial}, channels" if self.channels_last else f"channels, {spatial}"
            raise ValueError(f"input must have shape (batch, {axes}), ({axes}) or ({spatial}), got shape {shape}")
        #: A plain array has neither a batch nor channels.
        self.batched, self.plain = len(shape) == rank + 2, len(shape) == rank
        self.channels_last &= not self.plain
        self.index = (*(slice(None) if has else None for has in (self.batched, not self.plain)), *[None] * (3 - rank))
        first = int(self.batched)
        self.order = (*range(first), len(shape) - 1, *range(first, len(shape) - 1)) if self.channels_last else None
        self.shape = self.standard(shape, 1)
        #: Of the memory, whereas `channels_last` is of the shape.
        self.stored_channels_last = self.channels_last if strides is None else self._has_adjacent_channels(strides)

    def standard(self, values: Shape, batch: int) -> Shape:
        """Per-axis values in the order (batch, channels, *spatial)."""
        values = tuple(values[axis] for axis in self.order) if self.order else tuple(values)
        return (batch,) * (self.rank + 2 - len(values)) + values

    def _has_adjacent_channels(self, strides: Shape) -> bool:
        strides = self.standard(strides, 0)
        steps = [abs(step) for step, length in zip(strides[2:], self.shape[2:], strict=True) if length > 1 and step]
        if not steps or not strides[1]:
            return self.channels_last
        return abs(strides[1]) <= min(steps)

    def view(self, array: np.ndarray) -> np.ndarray:
        return (array.transpose(self.order) if self.order else array)[self.index]

    def outer_shape(self, shape: Shape) -> Shape:
        """The shape that users see, for that of a five-axis view."""
        batch, spatial = shape[: self.batched], shape[5 - self.rank :]
        if self.plain:
            return tuple(spatial)
        return (*batch, *spatial, shape[1]) if self.channels_last else (*batch, shape[1], *spatial)

    def allocate(self, shape: Shape, dtype: np.dtype) -> np.ndarray:
        """An array of a shape that users see, in the input's memory order."""
        if self.stored_channels_last == self.channels_last:
            return empty(shape, dtype)
        stored, shown = _memory_order(len(shape), self.batched, self.stored_channels_last)
        return empty(stored(shape), dtype).transpose(shown)

    def destination(self, out: object, shape: Shape, dtype: np.dtype, *inputs: np.ndarray | None) -> np.ndarray:
        """Check `out`, and return it if kernels can write to it while they read the inputs, or else a new array."""
        if not isinstance(out, np.ndarray) or hasattr(out, "mask"):
            raise TypeError(f"out must be a NumPy array without a mask, got {type(out).__name__}")
        if out.shape != shape:
            raise ValueError(f"out must have the result's shape {shape}, got shape {out.shape}")
        if out.dtype.newbyteorder("=") != dtype:
            raise TypeError(f"out must have the result's dtype {dtype}, got {out.dtype}")
        if not out.flags.writeable:
            raise ValueError("out is read-only; pass a writeable array")
        for array in inputs:
            if array is not None and np.may_share_memory(out, array):
                return self.allocate(shape, dtype)
        return np.asarray(out) if out.dtype == dtype and out.flags.aligned else self.allocate(shape, dtype)


@functools.cache
def _memory_order(axes: int, batched: bool, channels_last: bool) -> tuple[Callable[[Shape], Shape], Shape]:
    """What turns a shape into that of the other data format, and the axes that turn such an array back."""
    first, last = int(batched), axes - 1
    to_last, to_first = (*range(first), *range(first + 1, axes), first), (*range(first), last, *range(first, last))
    stored, shown = (to_last, to_first) if channels_last else (to_first, to_last)
    return operator.itemgetter(*stored), shown


def delivered(result: np.ndarray, out: np.ndarray | None) -> np.ndarray:
    """The caller's `out`, holding the result, or the result itself without one."""
    if out is None:
        return result
    if result is not out and not np.may_share_memory(result, out):
        out[...] = result
    return out


def check_gradient_shape(grad_output: np.ndarray, shape: Shape) -> None:
    if grad_output.shape != shape:
        raise ValueError(f"grad_output must have the forward result's shape {shape}, got shape {grad_output.shape}")

"""Layers that rearrange or thin out their input."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastconv._core.geometry import Shape, Sizes, each_axis, is_sequence, one_of, whole_number
from fastconv.graph import operators
from fastconv.graph.tensors import checked_axis
from fastconv.nn._arguments import check_input, number
from fastconv.nn._context import generator
from fastconv.nn._running import floats
from fastconv.nn.layer import Layer

_RANKS = {"nearest": 0, "linear": 1, "bilinear": 2, "trilinear": 3}
# Up to this height plus width, PyTorch's nearest mode ignores the factor of an axis that keeps or doubles its length.
_SMALL_IMAGE = 128


class Identity(Layer):
    """Pass the input on: the skip of a `Concat`."""

    def _apply(self, x: Any) -> Any:
        return x


class Flatten(Layer):
    """Merge the axes from `start_dim` to `end_dim` into one, in PyTorch's order: a whole channel after another."""

    _sets_axes = True

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = whole_number(start_dim, "start_dim", -64), whole_number(end_dim, "end_dim", -64)

    def _apply(self, x: Any) -> Any:
        shape = x.shape
        start, end = (axis + x.ndim * (axis < 0) for axis in (self.start_dim, self.end_dim))
        if not 1 <= start <= end < x.ndim:
            raise ValueError(f"the axes to merge must be in order and after the batch's, in an input of shape {shape}")
        return _reshaped(x, (*shape[1:start], math.prod(shape[start : end + 1]), *shape[end + 1 :]))


def _reshaped(x: Any, sample: Shape) -> Any:
    result = operators.reshape(floats(x), shape=(-1 if x.size else x.shape[0], *sample))
    if logits := getattr(x, "_logits", None):
        result._logits = logits
    return result


class Unflatten(Layer):
    """Split the axis `dim` into several, whose lengths are `unflattened_size`. One of those may be -1."""

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        self.dim = whole_number(dim, "dim", -64)
        if not is_sequence(unflattened_size):
            raise TypeError(f"unflattened_size must be a tuple of lengths, got {unflattened_size!r}")
        self.unflattened_size = tuple(whole_number(length, "unflattened_size", -1) for length in unflattened_size)
        if self.unflattened_size.count(-1) > 1 or 0 in self.unflattened_size or not self.unflattened_size:
            raise ValueError(f"unflattened_size must hold lengths above 0, and at most one -1; got {unflattened_size}")

    def _apply(self, x: Any) -> Any:
        axis, known = checked_axis(self.dim, x.ndim), abs(math.prod(self.unflattened_size))
        lengths = tuple(x.shape[axis] // known if length < 0 else length for length in self.unflattened_size)
        if math.prod(lengths) != x.shape[axis]:
            raise ValueError(f"axis {axis} of an input of shape {x.shape} cannot be split into {self.unflattened_size}")
        shape = (*x.shape[:axis], *lengths, *x.shape[axis + 1 :])
        return _reshaped(x, shape[1:]) if axis else operators.reshape(floats(x), shape=shape)


class PixelShuffle(Layer):
    """Make images `upscale_factor` times as high and wide, with each pixel's channels as its new neighbours."""

    def __init__(self, upscale_factor: int) -> None:
        self.upscale_factor = whole_number(upscale_factor, "upscale_factor", 1)

    def _apply(self, x: Any) -> Any:
        check_input(x, 2)
        factor, (channels, height, width) = self.upscale_factor, x.shape[1:]
        if channels % factor**2:
            raise ValueError(f"the number of channels must be a multiple of {factor**2}, got shape {x.shape}")
        cells = _reshaped(x, (channels // factor**2, factor, factor, height, width))
        pixels = operators.transpose(cells, order=(0, 1, 4, 2, 5, 3))
        return _reshaped(pixels, (channels // factor**2, height * factor, width * factor))


class Dropping(Layer):
    """What the kinds of dropout share."""

    rank = 0  # of the channels that it drops whole

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p, self.inplace = number(p, "p", 0, 1), bool(inplace)

    def _apply(self, x: Any) -> Any:
        if self.rank:
            check_input(x, self.rank)
        if not self.training or not self.p:
            return x
        seed = np.array(generator().bit_generator.random_raw(), np.uint64)
        return operators.dropout(floats(x), seed, p=self.p, whole_channels=self.rank > 0)


class Dropout(Dropping):
    """In training, zero each value with probability `p` and scale the others by ``1 / (1 - p)``."""


class Dropout1d(Dropping):
    """A `Dropout` of whole channels of signals."""

    rank = 1


class Dropout2d(Dropping):
    """A `Dropout` of whole channels of images."""

    rank = 2


class Dropout3d(Dropping):
    """A `Dropout` of whole channels of volumes."""

    rank = 3


def _one_or_each(value: Any, check: Any) -> Any:
    return value if value is None else tuple(map(check, value)) if is_sequence(value) else check(value)


class Upsample(Layer):
    """Resize signals, images or volumes.

    Parameters
    ----------
    size, scale_factor : one number, or one for each axis
        Give one of the two.
    mode : {"nearest", "linear", "bilinear", "trilinear"}
        The last three are for 1, 2 and 3 spatial axes.
    align_corners : bool, optional
        In a linear mode, let the centres of the first and last pixels coincide, and not their outer edges.
    """

    _any_size = False

    def __init__(
        self,
        size: Sizes | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
    ) -> None:
        if (size is None) == (scale_factor is None):
            raise ValueError(f"give either size or scale_factor, got size={size} and scale_factor={scale_factor}")
        self.size = _one_or_each(size, lambda item: whole_number(item, "size", 1))
        self.scale_factor = _one_or_each(scale_factor, lambda item: number(item, "scale_factor", 0))
        self.mode = one_of(mode, "mode", tuple(_RANKS))
        self.align_corners = None if align_corners is None else bool(align_corners)
        if align_corners and mode == "nearest":
            raise ValueError('align_corners needs a linear mode, got mode="nearest"')

    def _axes(self, size: Shape) -> list[tuple[int, int, float]]:
        """For each spatial axis that changes: its number, its new length, and the new pixels' distance."""
        if self.size is None:
            factors = each_axis(self.scale_factor, "scale_factor", len(size))
            wanted = [math.floor(length * factor) for length, factor in zip(size, factors, strict=True)]
        else:
            wanted = each_axis(self.size, "size", len(size))
            factors = [after / before for before, after in zip(size, wanted, strict=True)]
        if 0 in wanted:
            raise ValueError(f"nothing is left of an input of size {size}")
        is_nearest, axes = self.mode == "nearest", []
        for axis, (before, after, factor) in enumerate(zip(size, wanted, factors, strict=True)):
            if is_nearest and len(size) == 2 and sum(wanted) <= _SMALL_IMAGE and after in (before, 2 * before):
                factor = after / before
            if before != after or (is_nearest and factor != 1):
                step = (before - 1) / max(after - 1, 1) if self.align_corners else 1 / factor
                axes.append((axis, after, step))
        return axes

    def _apply(self, x: Any) -> Any:
        check_input(x, _RANKS[self.mode] or min(max(x.ndim - 2, 1), 3))
        method = "nearest" if self.mode == "nearest" else "corners" if self.align_corners else "centres"
        axes = tuple(operators.Resized(axis + 2, after, step, method) for axis, after, step in self._axes(x.shape[2:]))
        return operators.resample(floats(x), axes=axes)

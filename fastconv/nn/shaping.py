"""Layers that rearrange or thin out their input."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastconv._core import runtime
from fastconv._core.caches import capped_cache
from fastconv._core.geometry import Shape, Sizes, each_axis, is_sequence, one_of, whole_number
from fastconv._ops import layer_kernels
from fastconv._ops.resampling import SparseRows, bind_resampling
from fastconv.graph import movement
from fastconv.graph.tensors import Value, checked_axis
from fastconv.nn._arguments import check_input, number
from fastconv.nn._context import generator
from fastconv.nn._passes import dense, in_c_order, new_dense
from fastconv.nn._running import Applied
from fastconv.nn.layer import Layer
from fastconv.nn.summary import Reach, scales

_RANKS = {"nearest": 0, "linear": 1, "bilinear": 2, "trilinear": 3}
# Up to this height plus width, PyTorch's nearest mode ignores the factor of an axis that keeps or doubles its length.
_SMALL_IMAGE = 128


class Identity(Layer):
    """Pass the input on: the skip of a `Concat`."""

    def _apply(self, x: np.ndarray, needed: bool) -> Applied:
        return x, (lambda gradient: gradient) if needed else None

    def _to_graph(self, x: Value) -> Value:
        return x


class Flatten(Layer):
    """Merge the axes from `start_dim` to `end_dim` into one, in PyTorch's order: a whole channel after another."""

    _sets_axes = True

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = whole_number(start_dim, "start_dim", -64), whole_number(end_dim, "end_dim", -64)

    def _apply(self, x: np.ndarray, needed: bool) -> Applied:
        shape = x.shape
        start, end = (axis + x.ndim * (axis < 0) for axis in (self.start_dim, self.end_dim))
        if not 1 <= start <= end < x.ndim:
            raise ValueError(f"the axes to merge must be in order and after the batch's, in an input of shape {shape}")
        output = in_c_order(x).reshape(*shape[:start], -1, *shape[end + 1 :])
        return output, (lambda gradient: gradient.reshape(shape)) if needed else None

    def _to_graph(self, x: Value) -> Value:
        start, end = (checked_axis(axis, x.ndim) for axis in (self.start_dim, self.end_dim))
        if not 1 <= start <= end:
            raise ValueError(
                f"the axes to merge must be in order and after the batch's, in an input of shape {x.shape}"
            )
        return movement.reshape(x, (*x.shape[:start], math.prod(x.shape[start : end + 1]), *x.shape[end + 1 :]))

    def _reach(self, before: Shape, after: Shape) -> Reach:
        return None


class Dropout(Layer):
    """In training, zero each value with probability `p` and scale the others by ``1 / (1 - p)``."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p, self.inplace = number(p, "p", 0, 1), bool(inplace)

    def _apply(self, x: np.ndarray, needed: bool) -> Applied:
        if not self.training or not self.p:
            return x, (lambda gradient: gradient) if needed else None
        seed, threshold = generator().bit_generator.random_raw(), min(round(self.p * 2**32), 2**32 - 1)
        scale = 1 / (1 - self.p) if self.p < 1 else 0

        def drop(values: np.ndarray) -> np.ndarray:
            values = dense(values)
            result, threads = new_dense(values.shape, values.dtype), runtime.threads_for(values.size)
            layer_kernels(values.dtype).drop(values.ravel("K"), result.ravel("K"), seed, threshold, scale, threads)
            return result

        return drop(x), drop if needed else None

    def _to_graph(self, x: Value) -> Value:
        return x


@capped_cache(32 << 20)
def _sparse_rows(inputs: int, outputs: int, step: float, method: str, adjoint: bool, dtype: np.dtype) -> SparseRows:
    """The matrix that resamples an axis, or its transpose."""
    rows = np.arange(outputs)
    if method == "nearest":
        # PyTorch finds the pixel in single precision.
        sources = (rows.astype(np.float32) * np.float32(step)).astype(np.intp)
        matrix = SparseRows.picking(np.minimum(sources, inputs - 1), dtype)
    else:
        positions = rows * step if method == "corners" else np.maximum((rows + 0.5) * step - 0.5, 0)
        below = positions.astype(np.intp)
        weights = np.c_[1 - (positions - below), positions - below]
        matrix = SparseRows.of_taps(np.minimum(np.c_[below, below + 1], inputs - 1), weights, dtype)
    return matrix.transposed(inputs) if adjoint else matrix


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

    def _axes(self, size: Shape) -> list[tuple[int, int, int, float]]:
        """For each spatial axis that changes: its number, its old and new lengths, and the new pixels' distance."""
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
                axes.append((axis, before, after, step))
        return axes

    def _apply(self, x: np.ndarray, needed: bool) -> Applied:
        check_input(x, _RANKS[self.mode] or min(max(x.ndim - 2, 1), 3))
        axes = self._axes(x.shape[2:])
        method = "nearest" if self.mode == "nearest" else "corners" if self.align_corners else "centres"

        def resample(values: np.ndarray, adjoint: bool = True) -> np.ndarray:
            values = dense(values)
            # The last axis has the shortest lines, so its turn comes while the array is small.
            for axis, before, after, step in axes if adjoint else reversed(axes):
                shape = (*values.shape[: axis + 2], before if adjoint else after, *values.shape[axis + 3 :])
                values, source = new_dense(shape, values.dtype), values
                bind_resampling(
                    values, source, axis + 2, _sparse_rows(before, after, step, method, adjoint, values.dtype)
                )()
            return values

        return resample(x, False), resample if needed else None

    def _to_graph(self, x: Value) -> Value:
        method = "nearest" if self.mode == "nearest" else "corners" if self.align_corners else "centres"
        axes = self._axes(x.shape[2:])
        return movement.resample(
            x,
            {axis + 2: _sparse_rows(before, after, step, method, False, x.dtype) for axis, before, after, step in axes},
        )

    def _reach(self, before: Shape, after: Shape) -> Reach:
        return [(1 if self.mode == "nearest" else 2, scale) for scale in scales(before, after)]

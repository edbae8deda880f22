"""Multiply one axis of an array by a sparse matrix: resizing, gathering and padding, and their gradients."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastconv._core import runtime
from fastconv._ops import graph_kernels


class SparseRows(NamedTuple):
    """Output ``i`` sums ``weights[k] * input[sources[k]]``, for ``k`` from ``starts[i]`` to ``starts[i + 1]``."""

    starts: np.ndarray
    sources: np.ndarray
    weights: np.ndarray

    @classmethod
    def of_taps(cls, sources: np.ndarray, weights: np.ndarray, dtype: np.dtype) -> "SparseRows":
        """From a row of taps for each output. A tap of weight zero is left out, so that it spreads no NaN."""
        weights = weights.astype(dtype)
        used = weights != 0
        starts = np.zeros(len(used) + 1, np.intp)
        np.cumsum(used.sum(axis=1), out=starts[1:])
        return cls(starts, sources[used].astype(np.intp, copy=False), weights[used])

    @classmethod
    def picking(cls, sources: np.ndarray, dtype: np.dtype) -> "SparseRows":
        """Each output is one input."""
        return cls(np.arange(len(sources) + 1), sources.astype(np.intp), np.ones(len(sources), dtype))

    @property
    def outputs(self) -> int:
        return len(self.starts) - 1

    def transposed(self, inputs: int) -> "SparseRows":
        """The matrix that takes a gradient back."""
        order = np.argsort(self.sources, kind="stable")
        rows = np.repeat(np.arange(self.outputs), np.diff(self.starts))
        return SparseRows(np.searchsorted(self.sources[order], np.arange(inputs + 1)), rows[order], self.weights[order])

    def only_repeats(self, inputs: int) -> bool:
        """Whether it gives each input in turn, and each as often."""
        if len(self.sources) != self.outputs or not inputs or self.outputs % inputs or not self.outputs:
            return False
        is_in_turn = (self.sources.reshape(inputs, -1) == np.arange(inputs)[:, None]).all()
        return bool(is_in_turn and (self.weights == 1).all() and (np.diff(self.starts) == 1).all())


def bind_resampling(out: np.ndarray, source: np.ndarray, axis: int, matrix: SparseRows) -> Callable[[], Any]:
    """A call that resamples an axis. The arrays are not empty, and have the dtype of the weights."""
    threads = runtime.threads_for(out.size * (1 + len(matrix.sources) / matrix.outputs) / 2)
    return graph_kernels(out.dtype).resample_pass(out, source, axis, *matrix, threads)

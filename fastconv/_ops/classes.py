"""From scores to probabilities, and from labels to one-hot targets."""

import math

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import ArrayLike, DTypeLike

from fastconv._core.arrays import as_array, as_native, check_real, empty, tracer_among, working_dtype
from fastconv._core.geometry import whole_number
from fastconv._core.replay import note
from fastconv._core.runtime import replayed, threads_for
from fastconv._ops.labels import Marking
from fastconv._ops.operations import Operation
from fastconv._ops.reduction import bind_reduction, reduction_cycles

_COMPILED_LABELS = (np.dtype(np.int32), np.dtype(np.int64))


@replayed
def softmax(input: ArrayLike, axis: int = -1) -> np.ndarray:
    """Turn scores into probabilities along an axis: ``exp(input) / sum(exp(input))``, without overflow.

    Examples
    --------
    >>> import numpy as np, fastconv as fc
    >>> fc.softmax([0, np.log(3)])
    array([0.25, 0.75])
    """
    if tracer := tracer_among(input):
        return tracer("softmax", softmax, input, axis)
    scores = as_array(input, "input")
    scores, axis = as_native(scores, working_dtype(input=scores.dtype)), normalize_axis_index(axis, scores.ndim)
    result = np.empty_like(scores)
    if result.size:
        order = sorted(range(result.ndim), key=lambda axis: -result.strides[axis])
        work = bind_reduction(Operation.SOFTMAX, result, scores, (axis,), order)
        work()
        note(work.for_replays(), reduction_cycles(Operation.SOFTMAX, result))
    return result


@replayed
def one_hot(
    labels: ArrayLike, num_classes: int | None = None, *, axis: int = -1, dtype: DTypeLike = np.float32
) -> np.ndarray:
    """Give labels a new axis of classes, which holds a one at each label and zeros elsewhere.

    Parameters
    ----------
    labels : array_like
        Whole numbers from 0, of any shape.
    num_classes : int, optional
        By default, one more than the largest label.
    axis : int
        Where the classes go. Pass 1 for the masks of a batch of pictures.

    Examples
    --------
    >>> import fastconv as fc
    >>> fc.one_hot([2, 0], dtype=int)
    array([[0, 0, 1],
           [1, 0, 0]])
    """
    labels = as_array(labels, "labels")
    check_real(labels.dtype, "labels")
    axis = normalize_axis_index(axis, labels.ndim + 1)
    one = np.ones(1, dtype)
    if one.dtype.kind not in "biufc":
        raise TypeError(f"dtype must be one of numbers, got {one.dtype}")
    count = None if num_classes is None else whole_number(num_classes, "num_classes", 1)
    if count is None or labels.dtype not in _COMPILED_LABELS:
        note(None)
        count = _checked_classes(labels, count)
    result = empty((*labels.shape[:axis], count, *labels.shape[axis:]), one.dtype)
    if result.size:
        numbers = np.require(labels, labels.dtype if labels.dtype in _COMPILED_LABELS else np.int64, ["C", "A"])
        outer, cycles = math.prod(labels.shape[:axis]), 3 * labels.size + result.nbytes / 16
        marking = Marking(result, numbers, one.tobytes(), outer, count, threads_for(cycles))
        if marking():
            _checked_classes(labels, count)
        note(marking, cycles)
    return result


def _checked_classes(labels: np.ndarray, count: int | None) -> int:
    """The number of classes, if all labels name one."""
    right = (labels >= 0) & (np.isfinite(labels) & (labels == np.floor(labels)) if labels.dtype.kind == "f" else True)
    if not right.all():
        raise ValueError(f"labels must be whole numbers from 0, got {labels[~right][0]}")
    needed = int(labels.max()) + 1 if labels.size else 0
    if count is not None and needed > count:
        raise ValueError(f"label {needed - 1} is not one of the {count} classes, 0 to {count - 1}")
    return count or needed

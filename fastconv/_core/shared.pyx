"""The constants and the border formula of shared.pxd, for Python."""

import numpy as _np


def border_period(Py_ssize_t size, Border border):
    """After how many positions a padded axis repeats itself, or 0 if it does not."""
    return 0 if border == CONSTANT or border == EDGE else period_of(size, border)


def border_indices(Py_ssize_t start, Py_ssize_t stop, Py_ssize_t size, Border border):
    """The element that each position from `start` to `stop` repeats."""
    if size < 1 and start < stop:
        raise ValueError("an empty axis has nothing to repeat")
    indices = _np.empty(max(stop - start, 0), _np.intp)
    cdef Py_ssize_t[::1] view = indices
    cdef Py_ssize_t index
    for index in range(stop - start):
        view[index] = source_index(start + index, size, border)
    return indices

"""Memory on huge pages, for large arrays that are kept and read again and again."""

import contextlib
import mmap

import numpy as np

from fastconv._core import system
from fastconv._core.arrays import empty
from fastconv._core.geometry import divide_up
from fastconv._core.shared import CACHE_LINE, HUGE_PAGE_BYTES


def whole_lines(size: int) -> int:
    """Round a number of bytes up to fill its last cache line."""
    return divide_up(size, CACHE_LINE) * CACHE_LINE


class Arena:
    """Hands out arrays that share pages. On small pages, weights that stream from memory take a quarter longer.

    Each mapping has room for `spare_bytes` more, and is freed with the last of its arrays.
    """

    def __init__(self, spare_bytes: int = 0) -> None:
        self._spare_bytes, self.asked_bytes = spare_bytes, 0
        # A thread takes the unused end out of this list while it cuts from it.
        self._ends: list[np.ndarray] = []

    def empty(self, count: int, dtype: np.dtype) -> np.ndarray:
        size = whole_lines(count * dtype.itemsize)
        self.asked_bytes += size
        if self.asked_bytes < HUGE_PAGE_BYTES // (4 if self._spare_bytes else 1):
            return empty([count], dtype)
        try:
            end = self._ends.pop()
        except IndexError:
            end = None
        if end is None or len(end) < size:
            end = _huge_pages(size + self._spare_bytes)
        self._ends.append(end[size:])
        return end[:size].view(dtype)[:count]


def small_pages(size: int) -> np.ndarray:
    """Bytes that are read about once. NumPy would ask for huge pages, which a virtual machine is slow to find."""
    if size < HUGE_PAGE_BYTES:
        return empty([size], np.dtype(np.uint8))
    return np.frombuffer(_mapping(size), np.uint8)


def _mapping(size: int) -> mmap.mmap:
    try:
        return system.private_mapping(size)
    except (OSError, OverflowError):
        raise MemoryError(f"cannot allocate {size / 2**20:.0f} MiB") from None


def _huge_pages(size: int) -> np.ndarray:
    """Memory from `malloc` may be on small pages already, and advice would not change that."""
    mapping = _mapping(size + HUGE_PAGE_BYTES)
    memory = np.frombuffer(mapping, np.uint8)
    start = -memory.ctypes.data % HUGE_PAGE_BYTES
    with contextlib.suppress(AttributeError, OSError):  # not every system has them
        mapping.madvise(mmap.MADV_HUGEPAGE, start, size)
    return memory[start : start + size]

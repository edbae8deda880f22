"""Image and signal filters: `filter2d`, and the engine under `fastconv.signal` and `fastconv.ndimage`."""

from fastconv.filters._filter2d import KERNELS, filter2d

__all__ = ["KERNELS", "filter2d"]

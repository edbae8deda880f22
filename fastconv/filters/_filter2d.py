"""`filter2d`, the short way to filter an image."""

import sys
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastconv._core.arrays import FLOAT32, FLOAT64, as_array, check_real, empty, is_dask_array
from fastconv._core.borders import BORDERS
from fastconv._core.runtime import replayed
from fastconv._core.shared import KEEP, SATURATE
from fastconv.filters._linear import Dense, apply, as_input, omits_nan
from fastconv.filters._window import Rules, Window


def _constant(rows: list[list[int]], divisor: int = 1) -> np.ndarray:
    kernel = np.array(rows) / divisor
    kernel.flags.writeable = False
    return kernel


KERNELS = MappingProxyType(
    {
        "edges": _constant([[-1, -1, -1], [-1, 8, -1], [-1, -1, -1]]),
        "sharpen": _constant([[0, -1, 0], [-1, 5, -1], [0, -1, 0]]),
        "blur": _constant([[1, 2, 1], [2, 4, 2], [1, 2, 1]], 16),
        "sobel_x": _constant([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]]),
        "sobel_y": _constant([[-1, -2, -1], [0, 0, 0], [1, 2, 1]]),
    }
)


@replayed
def filter2d(
    image: Any,
    kernel: ArrayLike | str,
    *,
    border: str = "symmetric",
    nan_policy: str = "propagate",
    dtype: DTypeLike | None = None,
) -> np.ndarray:
    """Correlate an image with a kernel, each channel by itself.

    Parameters
    ----------
    image : array_like or PIL.Image.Image
        Of shape (height, width) or (height, width, channels), and any real dtype. A palette image gives its colours,
        and a 1-bit one 0 and 255. A Dask array gives a lazy Dask array.
    kernel : array_like or {"edges", "sharpen", "blur", "sobel_x", "sobel_y"}
        Rows of weights, laid on the image as written, with element ``(rows // 2, columns // 2)`` on the output pixel.
        A zero weight leaves out its pixel, even a NaN.
    border : {"symmetric", "reflect", "edge", "wrap", "constant"}
        What lies beyond the edge, as in `numpy.pad`. The constant is zero.
    nan_policy : {"propagate", "omit"}
        "omit" leaves out NaN and masked pixels, and rescales by the weights that remain.
    dtype : dtype, optional
        Of the result. By default float32 for float32 and for images of up to 16 bits, and otherwise float64.
        An integer type rounds to the nearest value that it can hold.

    Returns
    -------
    ndarray
        Of the image's shape.

    Examples
    --------
    >>> filter2d(np.array([[0, 0, 90, 90]], np.uint8), "sobel_x")
    array([[  0., 360., 360.,   0.]], dtype=float32)
    >>> filter2d(np.array([[0, 0, 90, 90]], np.uint8), "sobel_x", dtype=np.uint8)
    array([[  0, 255, 255,   0]], dtype=uint8)
    """
    omits = omits_nan(nan_policy)
    pillow = sys.modules.get("PIL.Image")
    if pillow and isinstance(image, pillow.Image):
        is_clear = image.mode == "PA" or "transparency" in image.info
        if image.mode in ("1", "P", "PA"):
            image = image.convert("L" if image.mode == "1" else "RGBA" if is_clear else None)
    image, weights = as_input(image, "image", omits), _weights(kernel)
    if image.dtype.kind != "f":
        check_real(image.dtype, "image")
    if image.ndim not in (2, 3):
        raise ValueError(f"image must have shape (height, width) or (height, width, channels), got {image.shape}")
    if border not in BORDERS:
        raise ValueError(f"border must be one of {', '.join(map(repr, BORDERS))}, got {border!r}")
    if dtype is None:
        dtype = FLOAT32 if image.itemsize <= 2 else image.dtype.char if image.dtype.kind == "f" else FLOAT64
    dtype = np.dtype(dtype)
    if dtype.kind not in "iuf":
        raise TypeError(f"dtype must be an integer or a float type, got {dtype}")
    window = Window((0, 1), (len(weights) // 2, weights.shape[1] // 2), BORDERS.index(border), False, True)
    if is_dask_array(image):
        in_memory = partial(filter2d, kernel=weights, border=border, nan_policy=nan_policy, dtype=dtype)
        return Dense(weights, window).map_chunks(in_memory, image)
    out = empty(image.shape, dtype)
    apply(Dense(weights, window), image, out, Rules(0.0, KEEP if dtype.kind == "f" else SATURATE), omits, True)
    return out


def named_kernel(name: str) -> np.ndarray | None:
    return KERNELS.get(name.strip().lower().replace("-", "_"))


def _weights(kernel: Any) -> np.ndarray:
    if isinstance(kernel, str):
        named = named_kernel(kernel)
        if named is None:
            raise ValueError(f"no kernel is named {kernel!r}; the names are {', '.join(KERNELS)}")
        return named
    weights = as_array(kernel, "kernel")
    if weights.dtype.kind != "f":
        check_real(weights.dtype, "kernel")
    if weights.ndim != 2 or not weights.size:
        raise ValueError(f"kernel must have rows and columns, such as [[1, 2, 1]], got shape {weights.shape}")
    return weights

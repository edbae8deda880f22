"""Filter a picture with a named kernel, a kernel from a file, a Gaussian blur or a median."""

import argparse
import functools
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

import fastconv
from fastconv._core.arrays import magnitude

if TYPE_CHECKING:
    from fastconv.cli._pictures import Picture

MOST_REPEATS = 10_000
LARGEST_SIGMA = 10_000
LARGEST_MEDIAN = 1001
_MODES = {"symmetric": "reflect", "reflect": "mirror", "edge": "nearest", "wrap": "wrap", "constant": "constant"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", type=Path, help="a TIFF, PNG, JPEG, WebP, GIF, BMP, PNM or .npy file")
    parser.add_argument("output", type=Path, help="the extension sets the format")
    choice = parser.add_mutually_exclusive_group(required=True)
    choice.add_argument("--kernel", help="edges, sharpen, blur, sobel_x, sobel_y, or a text or .npy file of weights")
    choice.add_argument("--gaussian", type=float, metavar="SIGMA", help="blur with this standard deviation, in pixels")
    choice.add_argument("--median", type=int, metavar="SIZE", help="take the median of squares with this odd side")
    parser.add_argument("--normalize", action="store_true", help="divide the kernel by its sum")
    parser.add_argument("--repeat", type=int, default=1, metavar="N", help="filter N times (default: 1)")
    parser.add_argument("--abs", action="store_true", help="write magnitudes; otherwise negative values become black")
    parser.add_argument(
        "--border", type=str.lower, choices=_MODES, default="symmetric", help="as in numpy.pad (default: symmetric)"
    )
    parser.add_argument("--page", type=int, metavar="N", help="write only this page, counted from 1 (default: all)")
    parser.add_argument(
        "--drop-metadata", action="store_true", help="keep no more than the colour profile and the resolution"
    )


class _Filter(NamedTuple):
    apply: Callable[..., np.ndarray]  # takes values and `nan_policy`
    is_average: bool = True
    sums_to_zero: bool = False
    keeps_black_and_white: bool = False  # as whole weights do


def run(arguments: argparse.Namespace) -> None:
    from fastconv.cli._pictures import open_stack, picture_format, write_stack

    if not 1 <= arguments.repeat <= MOST_REPEATS:
        raise ValueError(f"--repeat must be from 1 to {MOST_REPEATS}, got {arguments.repeat}")
    format = picture_format(arguments.output)
    filter = _chosen_filter(arguments)
    with open_stack(arguments.input, arguments.page) as stack:
        replaces_input = arguments.output.exists() and arguments.output.samefile(arguments.input)
        if replaces_input and arguments.page is not None:
            raise ValueError("--page over the input would lose its other pages; give the output another name")
        stack = stack._replace(pages=(_filtered(page, filter, arguments.repeat, arguments.abs) for page in stack.pages))
        write_stack(arguments.output, stack, replaces_input=replaces_input, drops_metadata=arguments.drop_metadata)
    if stack.shape and len(stack.shape) == 3 and stack.length > 1:
        print(f"note: the array of shape {stack.shape} was taken as {stack.length} pages", file=sys.stderr)
    if format.name == "JPEG":
        print(f"note: {arguments.output} is compressed with loss, at quality 95", file=sys.stderr)


def _filtered(picture: "Picture", filter: _Filter, repeats: int, takes_magnitudes: bool) -> "Picture":
    pixels, alpha, no_data = picture.pixels, picture.alpha, picture.no_data
    missing = None if no_data is None else (pixels == no_data) | np.isnan(pixels)
    if missing is not None and missing.any():
        pixels = np.where(missing, np.nan, pixels.astype(np.result_type(pixels, np.float32)))
    else:
        missing = None
    if picture.pixels.dtype.kind != "f" and pixels.itemsize == 8 and magnitude(pixels) >= 2**53:
        raise ValueError("integers from 2**53 on cannot be filtered exactly; convert the picture to floats")

    def repeated(values: np.ndarray, missing: np.ndarray | None = None) -> np.ndarray:
        for _ in range(repeats):
            # A difference has no weights to rescale, so a window that touches no-data gives no-data.
            omits = missing is not None and not filter.sums_to_zero
            values = filter.apply(values, nan_policy="omit" if omits else "propagate")
            if missing is not None:
                values[missing] = np.nan
        return values

    values = repeated(pixels, missing)
    if alpha is not None and filter.is_average and alpha.min() != alpha.max():
        # Hidden colours must not bleed into visible ones, and the outline blurs too.
        opacity = (alpha if pixels.ndim == 2 else alpha[..., None]).astype(values.dtype)
        coverage = repeated(opacity)
        alpha = _as_pixels(coverage.reshape(alpha.shape), alpha.dtype)
        if not picture.is_premultiplied:
            weighted = repeated(pixels * opacity, missing)
            spread = coverage if missing is None else repeated(np.where(missing, np.nan, opacity), missing)
            # Where weighting changes nothing, as under full transparency, the colours are kept exactly.
            np.divide(weighted, spread, out=values, where=(spread > 0) & (weighted != values * spread))
    limit = float(np.finfo(picture.pixels.dtype if picture.pixels.dtype.kind == "f" else values.dtype).max)
    has_overflowed = magnitude(values) > limit or (missing is None and np.isnan(values.max()))
    if has_overflowed and math.isfinite(magnitude(pixels)) and (missing is not None or not np.isnan(pixels.max())):
        raise ValueError("the values grew past the range of floats; lower --repeat, or pass --normalize")
    values = np.abs(values, out=values) if takes_magnitudes else values
    pixels = _as_pixels(values, picture.pixels.dtype) if no_data is None else _with_no_data(values, picture)
    return picture._replace(pixels=pixels, alpha=alpha, is_bilevel=picture.is_bilevel and filter.keeps_black_and_white)


def _with_no_data(values: np.ndarray, picture: "Picture") -> np.ndarray:
    """Mark what is missing, and move a result that equals the marker by one step, so that it stays data."""
    dtype, missing = picture.pixels.dtype, np.isnan(values)
    marker = dtype.type(picture.no_data)
    pixels = _as_pixels(np.where(missing, 0, values), dtype)
    if dtype.kind == "f":
        pixels[pixels == marker] = np.nextafter(marker, dtype.type(0 if marker else 1))
    else:
        pixels[pixels == marker] = marker - 1 if marker > 0 else marker + 1
    pixels[missing] = marker
    return np.where(np.isnan(picture.pixels), picture.pixels, pixels)


def _chosen_filter(arguments: argparse.Namespace) -> _Filter:
    if arguments.median is not None:
        if not 0 < arguments.median <= LARGEST_MEDIAN or arguments.median % 2 == 0:
            raise ValueError(f"--median must be an odd number from 1 to {LARGEST_MEDIAN}, got {arguments.median}")

        def median(values: np.ndarray, nan_policy: str) -> np.ndarray:
            dtype, mode = np.result_type(values, np.float32), _MODES[arguments.border]
            return fastconv.ndimage.median_filter(
                values, arguments.median, output=dtype, mode=mode, axes=(0, 1), nan_policy=nan_policy
            )

        return _Filter(median, is_average=False, keeps_black_and_white=True)
    if arguments.kernel is None:
        if not 0 < arguments.gaussian <= LARGEST_SIGMA:
            raise ValueError(f"--gaussian must be above 0 and at most {LARGEST_SIGMA}, got {arguments.gaussian:g}")

        def blur(values: np.ndarray, nan_policy: str) -> np.ndarray:
            dtype, mode = np.result_type(values, np.float32), _MODES[arguments.border]
            values = values.astype(dtype) if values.dtype == np.float16 else values
            return fastconv.ndimage.gaussian_filter(
                values, arguments.gaussian, output=dtype, mode=mode, axes=(0, 1), nan_policy=nan_policy
            )

        return _Filter(blur)
    kernel = _kernel(arguments.kernel)
    sums_to_zero = bool(abs(kernel.sum()) <= 1e-7 * np.abs(kernel).sum())
    if arguments.normalize:
        if sums_to_zero:
            raise ValueError(f"cannot normalize {arguments.kernel}: its weights sum to zero")
        kernel = kernel / kernel.sum()
    is_average = bool(kernel.min() >= 0 and abs(kernel.sum() - 1) < 0.01)
    apply = functools.partial(fastconv.filter2d, kernel=kernel, border=arguments.border)
    return _Filter(apply, is_average, sums_to_zero, not (kernel % 1).any())


def _kernel(name: str) -> np.ndarray:
    from fastconv.cli._kernel_files import read_kernel
    from fastconv.filters._filter2d import KERNELS, named_kernel

    kernel = named_kernel(name)
    if kernel is None and (Path(name).is_dir() or not Path(name).exists()):
        raise ValueError(f"--kernel {name} is neither a file nor one of {', '.join(KERNELS)}")
    return read_kernel(Path(name)).astype(np.float64) if kernel is None else kernel


def _as_pixels(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return values.astype(dtype, copy=False) if dtype.kind == "f" else fastconv.filter2d(values, [[1]], dtype=dtype)

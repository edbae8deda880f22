"""Filter a picture with a named kernel, a kernel from a file or a Gaussian blur."""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np

import fastconv

MOST_REPEATS = 10_000
LARGEST_SIGMA = 10_000
_MODES = {"symmetric": "reflect", "reflect": "mirror", "edge": "nearest", "wrap": "wrap", "constant": "constant"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", type=Path, help="any picture that Pillow reads")
    parser.add_argument("output", type=Path, help="the extension sets the format")
    choice = parser.add_mutually_exclusive_group(required=True)
    choice.add_argument("--kernel", help="edges, sharpen, blur, sobel_x, sobel_y, or a text or .npy file of weights")
    choice.add_argument("--gaussian", type=float, metavar="SIGMA", help="blur with this standard deviation, in pixels")
    parser.add_argument("--normalize", action="store_true", help="divide the kernel by its sum")
    parser.add_argument("--repeat", type=int, default=1, metavar="N", help="filter N times (default: 1)")
    parser.add_argument("--abs", action="store_true", help="write magnitudes; otherwise negative values become black")
    parser.add_argument(
        "--border", type=str.lower, choices=_MODES, default="symmetric", help="as in numpy.pad (default: symmetric)"
    )


def run(arguments: argparse.Namespace) -> None:
    from fastconv.cli._pictures import picture_format, read_picture, write_picture

    if not 1 <= arguments.repeat <= MOST_REPEATS:
        raise ValueError(f"--repeat must be from 1 to {MOST_REPEATS}, got {arguments.repeat}")
    picture_format(arguments.output)
    once, is_average = _chosen_filter(arguments)
    picture = read_picture(arguments.input)

    def repeated(values: np.ndarray) -> np.ndarray:
        for _ in range(arguments.repeat):
            values = once(values)
        return values

    if picture.alpha is not None and is_average and picture.alpha.min() < 255:
        # Hidden colours must not bleed into visible ones, and the outline blurs too.
        opacity = picture.alpha.reshape(picture.alpha.shape + (1,) * (picture.pixels.ndim - 2)).astype(np.float32)
        coverage = repeated(opacity)
        values = repeated(picture.pixels * opacity) / np.maximum(coverage, 1e-3)
        picture = picture._replace(alpha=_as_pixels(coverage.reshape(picture.alpha.shape), picture.alpha.dtype))
    else:
        values = repeated(picture.pixels)
    if not np.isfinite(values).all() and np.isfinite(picture.pixels).all():
        raise ValueError("the values grew past the range of floats; lower --repeat, or pass --normalize")
    pixels = _as_pixels(np.abs(values, out=values) if arguments.abs else values, picture.pixels.dtype)
    write_picture(arguments.output, picture._replace(pixels=pixels))


def _chosen_filter(arguments: argparse.Namespace) -> tuple[Callable[[np.ndarray], np.ndarray], bool]:
    """The filter, and whether it is a weighted average."""
    if arguments.kernel is None:
        if not 0 < arguments.gaussian <= LARGEST_SIGMA:
            raise ValueError(f"--gaussian must be above 0 and at most {LARGEST_SIGMA}, got {arguments.gaussian:g}")

        def blur(values: np.ndarray) -> np.ndarray:
            dtype, mode = np.result_type(values, np.float32), _MODES[arguments.border]
            return fastconv.ndimage.gaussian_filter(values, arguments.gaussian, output=dtype, mode=mode, axes=(0, 1))

        return blur, True
    kernel = _kernel(arguments.kernel)
    if arguments.normalize:
        if abs(kernel.sum()) <= 1e-7 * np.abs(kernel).sum():
            raise ValueError(f"cannot normalize {arguments.kernel}: its weights sum to zero")
        kernel = kernel / kernel.sum()
    is_average = bool(kernel.min() >= 0 and abs(kernel.sum() - 1) < 0.01)
    return functools.partial(fastconv.filter2d, kernel=kernel, border=arguments.border), is_average


def _kernel(name: str) -> np.ndarray:
    from fastconv.cli._kernel_files import read_kernel
    from fastconv.filters._filter2d import KERNELS, named_kernel

    kernel = named_kernel(name)
    if kernel is None and (Path(name).is_dir() or not Path(name).exists()):
        raise ValueError(f"--kernel {name} is neither a file nor one of {', '.join(KERNELS)}")
    return read_kernel(Path(name)).astype(np.float64) if kernel is None else kernel


def _as_pixels(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return values if dtype.kind == "f" else fastconv.filter2d(values, [[1]], dtype=dtype)

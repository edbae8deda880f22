"""The adapters of the libraries that filter: OpenCV and SciPy."""

import operator
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from fastconv.bench.cases import Case, Ways

Filter = Callable[[np.ndarray], np.ndarray]
# Borders: from filter2d's and scipy.signal's names to scipy.ndimage's, and from those to OpenCV's.
FILTER2D_BORDERS = {"symmetric": "reflect", "reflect": "mirror", "edge": "nearest"}
SIGNAL_BORDERS = {"symm": "reflect", "fill": "constant"}
OPENCV_BORDERS = {"reflect": "REFLECT", "mirror": "REFLECT_101", "nearest": "REPLICATE", "constant": "CONSTANT"}
OPENCV_DEPTHS = {"uint8": "CV_8U", "uint16": "CV_16U", "int16": "CV_16S", "float32": "CV_32F", "float64": "CV_64F"}
GENERAL_CONVOLUTIONS = ("signal.convolve", "signal.correlate", "signal.fftconvolve", "signal.oaconvolve")


def _border(case: Case) -> str | None:
    """The border by scipy.ndimage's name, or None if the result does not have the input's shape."""
    if case.function == "filter2d":
        border = case.options.get("border", "symmetric")
        return FILTER2D_BORDERS.get(border, border)
    if case.function.startswith("ndimage"):
        return case.options.get("mode", "reflect")
    return SIGNAL_BORDERS.get(case.options.get("boundary", "fill")) if case.options.get("mode") == "same" else None


def _bound(case: Case, filters: dict[str, Filter], image: np.ndarray, kernels: list[np.ndarray]) -> Ways:
    """The calls on the case's input. No peer leaves NaN out, so there it filters the valid pixels and their mask."""
    if not case.omits_nan:
        return {name: partial(apply, image) for name, apply in filters.items()}
    total = float(kernels[0].sum()) if kernels else 1

    @np.errstate(all="ignore")  # a window may have nothing left
    def omitting(apply: Filter) -> np.ndarray:
        valid = ~np.isnan(image)
        return apply(np.where(valid, image, 0)) / apply(valid.astype(image.dtype)) * total

    return {name: partial(omitting, apply) for name, apply in filters.items()}


def _factors(kernel: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """The row and the column of a separable kernel. OpenCV is fastest when a smoothing row sums to 1."""
    y, x = np.unravel_index(np.abs(kernel).argmax(), kernel.shape)
    scale = kernel[y].sum() or kernel[y, x]
    row, column = kernel[y] / scale, kernel[:, x] * scale / kernel[y, x]
    return (row, column) if np.allclose(np.outer(column, row), kernel, 1e-6, 0) else None


def _opencv_filters(case: Case, kernels: list[np.ndarray], result: str, transposed: bool) -> dict[str, Filter]:
    """Every function of OpenCV that fits the case, still without its border."""
    import cv2

    name, options = case.function.rpartition(".")[2], case.options
    depth = getattr(cv2, OPENCV_DEPTHS[result])
    is_vertical = (options.get("axis", -1) % 2 == 0) != transposed
    filters: dict[str, Filter] = {}

    def oriented(taps: np.ndarray) -> np.ndarray:
        return np.outer(taps, taps) if case.rank == 2 else taps[:, None] if is_vertical else taps[None]

    # A sigma of 0 asks for OpenCV's own 3x3 blur, which is the same as ours.
    sigma = 0.0 if options.get("kernel") == "blur" else None
    if kernels:
        kernel = np.flip(kernels[0]) if "convolve" in name else kernels[0]
        kernel = (oriented(kernel) if case.rank == 1 else kernel.T if transposed else kernel).copy()
        filters["filter2D"] = partial(cv2.filter2D, ddepth=depth, kernel=kernel)
        if options.get("weights") == "gaussian" and len(set(case.per_axis("kernel"))) == 1:
            sigma = (max(kernel.shape) - 1) / 6
    elif name.startswith("gaussian_filter"):
        sigma = options["sigma"]
        kernel = oriented(cv2.getGaussianKernel(2 * int(4 * sigma + 0.5) + 1, sigma)[:, 0])
    elif name.startswith("uniform_filter"):
        kernel = oriented(np.full(size := options.get("size", 3), 1 / size))
    elif name in ("sobel", "prewitt"):
        kernel = np.outer([1, 2 if name == "sobel" else 1, 1], [-1.0, 0, 1])
        kernel = kernel.T if is_vertical else kernel
    else:
        return {"Laplacian": partial(cv2.Laplacian, ddepth=depth)} if name == "laplace" else {}
    if factors := _factors(kernel):
        filters["sepFilter2D"] = partial(cv2.sepFilter2D, ddepth=depth, kernelX=factors[0], kernelY=factors[1])
    if options.get("weights") == "box" or name.startswith("uniform_filter"):
        # `blur` is this function with the input's depth.
        filters["boxFilter"] = partial(cv2.boxFilter, ddepth=depth, ksize=kernel.shape[::-1])
    if sigma is not None and result == case.dtype:
        filters["GaussianBlur"] = partial(cv2.GaussianBlur, ksize=kernel.shape[::-1], sigmaX=sigma)
    return filters


def opencv_ways(case: Case, threads: int, folder: Path) -> Ways:
    if case.family != "filter" or (len(case.shape) != 2 and case.function != "filter2d") or "axes" in case.options:
        return {}
    stored = "uint8" if case.dtype == "bool" else case.dtype
    # SciPy's functions truncate or wrap an integer result, where OpenCV rounds and saturates.
    result = case.options.get("dtype", case.options.get("output", case.precision))
    fits = stored in OPENCV_DEPTHS and result in OPENCV_DEPTHS
    fits &= case.function == "filter2d" or case.options.get("output", case.dtype) == case.precision
    is_odd = all(size % 2 for shape in case.weight_shapes for size in shape)
    if not (fits and is_odd and (border := _border(case)) in OPENCV_BORDERS):
        return {}
    import cv2

    cv2.setNumThreads(threads)
    image, *kernels = case.arrays()
    transposed = case.layout == "fortran" and image.ndim == 2
    filters: dict[str, Filter] = {}
    for name, function in _opencv_filters(case, kernels, result, transposed).items():
        apply = partial(function, borderType=getattr(cv2, f"BORDER_{OPENCV_BORDERS[border]}"))  # type: ignore[call-arg]
        if transposed:
            filters[name] = partial(lambda apply, image: apply(image.T).T, apply)
        elif case.layout == "bigendian":
            filters[name] = partial(lambda apply, image: apply(image.astype(stored)), apply)
        else:
            filters[name] = apply
    return _bound(case, filters, image.view(stored) if case.dtype == "bool" else image, kernels)


def with_workers(threads: int, call: Callable[[], np.ndarray]) -> np.ndarray:
    """Make a call with SciPy's FFT on several threads."""
    import scipy.fft

    with scipy.fft.set_workers(threads):
        return call()


def for_convolution(case: Case, kernel: np.ndarray) -> np.ndarray:
    """The kernel with which a convolution gives the case's result."""
    return np.flip(kernel).conj().copy() if "correlate" in case.function else kernel


def _scipy_filter2d(case: Case, kernel: np.ndarray) -> Filter:
    import scipy.ndimage

    dtype = np.dtype(case.options.get("dtype", case.precision))
    weights = kernel[..., None] if len(case.shape) == 3 else kernel
    apply = partial(scipy.ndimage.correlate, weights=weights, mode=_border(case))
    if dtype.kind == "f":
        return partial(apply, output=dtype)
    limits = np.iinfo(dtype)
    return lambda image: np.rint(apply(image, output=case.precision)).clip(limits.min, limits.max).astype(dtype)


def scipy_ways(case: Case, threads: int) -> Ways:
    import scipy.ndimage
    import scipy.signal

    input, *kernels = case.arrays()
    if case.function == "filter2d":
        return _bound(case, {"": _scipy_filter2d(case, kernels[0])}, input, kernels)
    keywords = {key: value for key, value in case.keywords.items() if key != "nan_policy"}
    function = partial(operator.attrgetter(case.function)(scipy), **keywords)
    if "nan_policy" in case.options:
        return _bound(case, {"": lambda image: function(image, *kernels)}, input, kernels)
    calls: Ways = {"": partial(function, input, *kernels)}
    # On integers, `convolve` and `correlate` wrap around, so the FFT's functions cannot stand in for them.
    is_integer = bool(kernels) and np.result_type(input, kernels[0]).kind in "iub"
    if case.function not in GENERAL_CONVOLUTIONS or (
        is_integer and not case.function.endswith(("fftconvolve", "oaconvolve"))
    ):
        return calls
    arguments = input, for_convolution(case, kernels[0]), case.options.get("mode", "full")
    for name in ("fftconvolve", "oaconvolve"):
        call = partial(getattr(scipy.signal, name), *arguments, case.options.get("axes"))
        calls[name] = partial(with_workers, threads, call)
    if case.rank == 1 and input.size * kernels[0].size < 1e9 and not is_integer:
        calls["direct"] = partial(scipy.signal.convolve, *arguments, method="direct")
    return calls

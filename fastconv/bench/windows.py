"""The adapters for rank filters and morphology. A case's kernel is the footprint."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fastconv.bench.cases import Case, Ways
from fastconv.bench.filters import OPENCV_BORDERS, OPENCV_DEPTHS, Filter

# By the last word of a function's name, or the first of a filter's.
OPENCV_OPERATIONS = {
    **dict.fromkeys(("minimum", "erosion"), "ERODE"),
    **dict.fromkeys(("maximum", "dilation"), "DILATE"),
    "opening": "OPEN",
    "closing": "CLOSE",
    "gradient": "GRADIENT",
    "white_tophat": "TOPHAT",
    "black_tophat": "BLACKHAT",
}
# No peer leaves NaN out. An extreme is the same with these in its place.
NEUTRAL_VALUES = {"ndimage.minimum_filter": np.inf, "ndimage.maximum_filter": -np.inf}
NUMPY_BORDERS = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge"}


def _peer_call(case: Case, name: str, apply: Filter, input: np.ndarray) -> Ways:
    if not case.omits_nan:
        return {name: partial(apply, input)}
    neutral = NEUTRAL_VALUES.get(case.function)
    return {} if neutral is None else {name: lambda: apply(np.where(np.isnan(input), neutral, input))}


def ways(case: Case, ndimage: Any, is_peer: bool = False) -> Ways:
    """With fastconv's `ndimage` or SciPy's."""
    input, *kernels = case.arrays()
    function: Callable[..., np.ndarray] = getattr(ndimage, case.function.removeprefix("ndimage."))
    footprint = {"structure" if "binary" in case.function else "footprint": kernels[0] != 0} if kernels else {}
    apply = partial(function, **footprint, **case.keywords)
    if not is_peer:
        return {"": partial(apply, input)}
    apply.keywords.pop("nan_policy", None)
    return _peer_call(case, "", apply, input)


def numpy_ways(case: Case) -> Ways:
    """A median that leaves NaN out, by sorting every window."""
    mode: Any = NUMPY_BORDERS.get(case.options.get("mode", "reflect"))
    if not (case.function == "ndimage.median_filter" and case.omits_nan and mode):
        return {}
    input, *kernels = case.arrays()
    footprint = kernels[0] != 0 if kernels else np.ones(case.per_axis("size"), bool)

    def median() -> np.ndarray:
        padded = np.pad(input, [(side // 2, (side - 1) // 2) for side in footprint.shape], mode)
        windows = np.lib.stride_tricks.sliding_window_view(padded, footprint.shape)
        ordered = np.sort(windows[..., footprint] if kernels else windows.reshape(*input.shape, -1))
        middle = np.count_nonzero(ordered == ordered, axis=-1, keepdims=True) // 2
        return np.take_along_axis(ordered, middle, -1)[..., 0]

    return {"sort": median}


def opencv_ways(case: Case, threads: int) -> Ways:
    stored, keywords = "uint8" if case.dtype == "bool" else case.dtype, case.keywords
    sides = case.per_axis("kernel" if "kernel" in case.options else "size", 0)
    sides = (1, *sides) if case.function.endswith("1d") else sides
    is_plain = len(case.shape) == 2 and case.layout == "first" and keywords.keys() <= {"size", "mode", "nan_policy"}
    if not (is_plain and stored in OPENCV_DEPTHS and all(side % 2 for side in sides)):
        return {}
    import cv2

    cv2.setNumThreads(threads)
    image, *kernels = case.arrays()
    name = case.function.removeprefix("ndimage.").partition("_filter")[0]
    mode = "constant" if "binary" in name else keywords.get("mode", "reflect")
    if name == "median":
        # It has one border, and above 5x5 only 8 bits.
        fits = case.dtype == "uint8" or (sides[0] <= 5 and case.dtype in ("uint16", "int16", "float32"))
        is_square = not kernels and sides[0] == sides[1]
        blur = partial(cv2.medianBlur, ksize=sides[0])
        return _peer_call(case, "medianBlur", blur, image) if fits and is_square and mode == "nearest" else {}
    operation = OPENCV_OPERATIONS.get(name) or OPENCV_OPERATIONS.get(name.rpartition("_")[2])
    if not operation or mode not in OPENCV_BORDERS:
        return {}
    footprint = (kernels[0] != 0 if kernels else np.ones(sides)).astype(np.uint8)
    border = {"borderType": getattr(cv2, f"BORDER_{OPENCV_BORDERS[mode]}"), "borderValue": 0}
    operation = getattr(cv2, f"MORPH_{operation}")
    apply = partial(cv2.morphologyEx, op=operation, kernel=footprint, **border)
    return _peer_call(case, "morphologyEx", apply, image.view(stored))

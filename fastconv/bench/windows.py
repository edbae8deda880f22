"""The adapters for rank filters and morphology. A case's kernel is the footprint."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fastconv.bench.cases import Case, Ways
from fastconv.bench.filters import OPENCV_BORDERS, OPENCV_DEPTHS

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


def ways(case: Case, ndimage: Any) -> Ways:
    """With fastconv's `ndimage` or SciPy's."""
    input, *kernels = case.arrays()
    function: Callable[..., np.ndarray] = getattr(ndimage, case.function.removeprefix("ndimage."))
    footprint = {"structure" if "binary" in case.function else "footprint": kernels[0] != 0} if kernels else {}
    return {"": partial(function, input, **footprint, **case.keywords)}


def opencv_ways(case: Case, threads: int) -> Ways:
    stored, keywords = "uint8" if case.dtype == "bool" else case.dtype, case.keywords
    sides = case.per_axis("kernel" if "kernel" in case.options else "size", 0)
    is_plain = len(case.shape) == 2 and case.layout == "first" and keywords.keys() <= {"size", "mode"}
    if not (is_plain and stored in OPENCV_DEPTHS and all(side % 2 for side in sides)):
        return {}
    import cv2

    cv2.setNumThreads(threads)
    image, *kernels = case.arrays()
    name = case.function.removeprefix("ndimage.").removesuffix("_filter")
    mode = "constant" if "binary" in name else keywords.get("mode", "reflect")
    if name == "median":
        # It has one border, and above 5x5 only 8 bits.
        fits = case.dtype == "uint8" or (sides[0] <= 5 and case.dtype in ("uint16", "int16", "float32"))
        is_square = not kernels and sides[0] == sides[1]
        return (
            {"medianBlur": partial(cv2.medianBlur, image, sides[0])} if fits and is_square and mode == "nearest" else {}
        )
    operation = OPENCV_OPERATIONS.get(name) or OPENCV_OPERATIONS.get(name.rpartition("_")[2])
    if not operation or mode not in OPENCV_BORDERS:
        return {}
    footprint = (kernels[0] != 0 if kernels else np.ones(sides)).astype(np.uint8)
    border = {"borderType": getattr(cv2, f"BORDER_{OPENCV_BORDERS[mode]}"), "borderValue": 0}
    operation = getattr(cv2, f"MORPH_{operation}")
    return {"morphologyEx": partial(cv2.morphologyEx, image.view(stored), operation, footprint, **border)}

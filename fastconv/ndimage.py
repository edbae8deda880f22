"""Linear filters, rank filters and morphology, with the signatures and the answers of `scipy.ndimage`.

A Dask array as the input gives a lazy Dask array. These parameters mean the same in every function:

output : ndarray or dtype, optional
    Where the result goes, or its dtype; by default a new array of the input's dtype. It may overlap the input.
    Integers are truncated towards zero. A result that does not fit raises `OverflowError` and writes nothing.
mode : {"reflect", "constant", "nearest", "mirror", "wrap"}
    What lies beyond the edge of ``a b c``: ``c b a``, `cval`, ``c c c``, ``b a b`` or ``a b c``. Filters that work
    axis by axis also take one mode for each axis.
cval : scalar
    The value beyond the edge if `mode` is "constant".
origin : int or sequence of int
    Shifts the kernel from its centre: to the left for a positive value.
axes : int or sequence of int, optional
    The axes to filter along; by default all.
nan_policy : {"propagate", "omit"}
    "omit" leaves out NaN and masked elements, and rescales by the weights that remain, or ranks the elements that do.
    Otherwise a NaN makes NaN of each window that holds it. SciPy has no such option.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastconv._core.handover import scipy_attribute
from fastconv._core.runtime import replayed
from fastconv.filters import _ndimage_arguments as _arguments
from fastconv.filters._linear import Dense, as_input, omits_nan
from fastconv.filters._morphology_functions import (
    binary_closing,
    binary_dilation,
    binary_erosion,
    binary_opening,
    black_tophat,
    grey_closing,
    grey_dilation,
    grey_erosion,
    grey_opening,
    morphological_gradient,
    white_tophat,
)
from fastconv.filters._ndimage_arguments import Ints, Modes, Output, as_weights, frozen, run
from fastconv.filters._numbers import is_whole_fill
from fastconv.filters._rank_functions import (
    maximum_filter,
    maximum_filter1d,
    median_filter,
    minimum_filter,
    minimum_filter1d,
    percentile_filter,
    rank_filter,
)

__all__ = [
    "binary_closing",
    "binary_dilation",
    "binary_erosion",
    "binary_opening",
    "black_tophat",
    "convolve",
    "convolve1d",
    "correlate",
    "correlate1d",
    "gaussian_filter",
    "gaussian_filter1d",
    "gaussian_gradient_magnitude",
    "gaussian_laplace",
    "grey_closing",
    "grey_dilation",
    "grey_erosion",
    "grey_opening",
    "laplace",
    "maximum_filter",
    "maximum_filter1d",
    "median_filter",
    "minimum_filter",
    "minimum_filter1d",
    "morphological_gradient",
    "percentile_filter",
    "prewitt",
    "rank_filter",
    "sobel",
    "uniform_filter",
    "uniform_filter1d",
    "white_tophat",
]

Floats = float | Sequence[float]


def __getattr__(name: str) -> Any:
    return scipy_attribute("ndimage", name)


@replayed
def correlate(
    input: ArrayLike,
    weights: ArrayLike,
    output: Output = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
    nan_policy: str = "propagate",
) -> np.ndarray:
    """Correlate with a kernel of as many axes as are filtered.

    Parameters
    ----------
    input : array_like
    weights : array_like
        The kernel. It is conjugated if complex. A zero weight leaves out its element, even a NaN.
    output, mode, cval, origin, axes, nan_policy
        See `fastconv.ndimage`.

    Examples
    --------
    >>> correlate([1, 2, 3, 4, 5], [1, 10], mode="constant")
    array([10, 21, 32, 43, 54])
    """
    return _weighted(input, weights, output, frozen(mode), cval, frozen(origin), frozen(axes), nan_policy, False, True)


@replayed
def convolve(
    input: ArrayLike,
    weights: ArrayLike,
    output: Output = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
    nan_policy: str = "propagate",
) -> np.ndarray:
    """Convolve: like `correlate`, with the kernel mirrored and not conjugated.

    Examples
    --------
    >>> convolve([1, 2, 3, 4, 5], [1, 10], mode="constant")
    array([12, 23, 34, 45, 50])
    """
    return _weighted(input, weights, output, frozen(mode), cval, frozen(origin), frozen(axes), nan_policy, True, True)


@replayed
def correlate1d(
    input: ArrayLike,
    weights: ArrayLike,
    axis: int = -1,
    output: Output = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
    *,
    nan_policy: str = "propagate",
) -> np.ndarray:
    """Correlate along one axis.

    Parameters
    ----------
    input : array_like
    weights : array_like
        A kernel of one axis. It is conjugated if complex.
    axis : int
    output, mode, cval, origin, nan_policy
        See `fastconv.ndimage`.
    """
    return _weighted(input, weights, output, mode, cval, origin, axis, nan_policy, False, False)


@replayed
def convolve1d(
    input: ArrayLike,
    weights: ArrayLike,
    axis: int = -1,
    output: Output = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
    *,
    nan_policy: str = "propagate",
) -> np.ndarray:
    """Convolve along one axis: like `correlate1d`, with the kernel mirrored and not conjugated."""
    return _weighted(input, weights, output, mode, cval, origin, axis, nan_policy, True, False)


def _weighted(
    input: Any,
    weights: Any,
    output: Any,
    mode: Any,
    cval: Any,
    origin: Any,
    axes: Any,
    nan_policy: str,
    is_flipped: bool,
    skips_zeros: bool,
) -> np.ndarray:
    omits = nan_policy != "propagate" and omits_nan(nan_policy)
    input, weights = as_input(input, "input", omits), as_weights(weights, is_flipped)
    if type(cval) is not float:
        cval = _arguments.as_fill(cval, input.dtype)
    window = _arguments.window(input.ndim, weights.shape, axes, mode, origin, is_flipped, skips_zeros)
    return run(Dense(weights, window), input, output, cval, omits, weights.dtype.kind == "c")


@replayed
def gaussian_filter(
    input: ArrayLike,
    sigma: Floats,
    order: Ints = 0,
    output: Output = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    truncate: float = 4.0,
    *,
    radius: Ints | None = None,
    axes: Ints | None = None,
    nan_policy: str = "propagate",
) -> np.ndarray:
    """Smooth with a Gaussian, or differentiate with its derivatives.

    Parameters
    ----------
    input : array_like
    sigma : float or sequence of float
        The standard deviation in elements. An axis with 0 is left alone.
    order : int or sequence of int
        How often to differentiate along each axis.
    truncate : float
        The kernel ends at this many standard deviations.
    radius : int or sequence of int, optional
        The kernel ends this many elements from its centre. Replaces `truncate`.
    output, mode, cval, axes, nan_policy
        See `fastconv.ndimage`.
    """
    omits = omits_nan(nan_policy)
    if omits and np.any(order):
        raise ValueError(f"nan_policy='omit' works only for smoothing, so order must be 0, got {order}")
    input = as_input(input, "input", omits)
    return run(_arguments.gaussian(input.ndim, axes, sigma, order, mode, truncate, radius), input, output, cval, omits)


def gaussian_filter1d(
    input: ArrayLike,
    sigma: float,
    axis: int = -1,
    order: int = 0,
    output: Output = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | None = None,
    nan_policy: str = "propagate",
) -> np.ndarray:
    """Like `gaussian_filter`, along one axis."""
    if sigma < 0:
        raise ValueError(f"sigma must not be negative, got {sigma}")
    return gaussian_filter(
        input, sigma, order, output, mode, cval, truncate, radius=radius, axes=axis, nan_policy=nan_policy
    )


@replayed
def uniform_filter(
    input: ArrayLike,
    size: Ints = 3,
    output: Output = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
    nan_policy: str = "propagate",
) -> np.ndarray:
    """Average over a box, in a time that grows only with the logarithm of its size.

    Parameters
    ----------
    input : array_like
    size : int or sequence of int
        The side of the box along each axis.
    output, mode, cval, origin, axes, nan_policy
        See `fastconv.ndimage`.

    Examples
    --------
    >>> uniform_filter([1, 4, np.nan, 6, 2], nan_policy="omit", mode="nearest").round(2)
    array([2.  , 2.5 , 5.  , 4.  , 3.33])
    """
    omits = omits_nan(nan_policy)
    input = as_input(input, "input", omits)
    box = _arguments.uniform(input.ndim, frozen(axes), frozen(size), frozen(mode), frozen(origin), 2)
    return run(box, input, output, cval, omits)


@replayed
def uniform_filter1d(
    input: ArrayLike,
    size: int,
    axis: int = -1,
    output: Output = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
    *,
    nan_policy: str = "propagate",
) -> np.ndarray:
    """Take a moving average of `size` elements: like `uniform_filter`, along one axis."""
    if size < 1:
        raise RuntimeError(f"incorrect filter size: it must be at least 1, got {size}")
    omits = nan_policy != "propagate" and omits_nan(nan_policy)
    input = as_input(input, "input", omits)
    return run(_arguments.uniform(input.ndim, axis, size, mode, origin, 1), input, output, cval, omits)


@replayed
def sobel(
    input: ArrayLike, axis: int = -1, output: Output = None, mode: Modes = "reflect", cval: complex = 0.0
) -> np.ndarray:
    """Correlate with ``[-1, 0, 1]`` along `axis` and with ``[1, 2, 1]`` along the others.

    See `fastconv.ndimage` for `output`, `mode` and `cval`. An unsigned input needs a signed `output`.
    """
    input = as_input(input, "input", False)
    return run(_arguments.edge_detector(input.ndim, axis, frozen(mode), 2), input, output, cval, False)


@replayed
def prewitt(
    input: ArrayLike, axis: int = -1, output: Output = None, mode: Modes = "reflect", cval: complex = 0.0
) -> np.ndarray:
    """Like `sobel`, with ``[1, 1, 1]`` along the other axes."""
    input = as_input(input, "input", False)
    return run(_arguments.edge_detector(input.ndim, axis, frozen(mode), 1), input, output, cval, False)


@replayed
def laplace(
    input: ArrayLike, output: Output = None, mode: Modes = "reflect", cval: complex = 0.0, *, axes: Ints | None = None
) -> np.ndarray:
    """Sum the second differences ``[1, -2, 1]`` along the axes.

    See `fastconv.ndimage` for the parameters. An unsigned input needs a signed `output`.
    """
    input = as_input(input, "input", False)
    is_exact = input.dtype.kind in "biu" and is_whole_fill(cval) and (input.itemsize <= 2 or output is None)
    filter = _arguments.laplacian(input.ndim, frozen(axes), frozen(mode), bool(is_exact))
    return run(filter, input, output, cval, False)


@replayed
def gaussian_laplace(
    input: ArrayLike,
    sigma: Floats,
    output: Output = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    axes: Ints | None = None,
    **kwargs: Any,
) -> np.ndarray:
    """Sum the second Gaussian derivatives along the axes.

    `sigma` and the keywords `truncate` and `radius` are those of `gaussian_filter`. For the rest, see
    `fastconv.ndimage`.
    """
    input = as_input(input, "input", False)
    return run(_arguments.gaussian_derivatives(input.ndim, axes, sigma, mode, 2, **kwargs), input, output, cval, False)


@replayed
def gaussian_gradient_magnitude(
    input: ArrayLike,
    sigma: Floats,
    output: Output = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    axes: Ints | None = None,
    **kwargs: Any,
) -> np.ndarray:
    """Take the length of the vector of first Gaussian derivatives along the axes.

    The parameters are those of `gaussian_laplace`, except that `sigma` smooths every axis of the input.
    """
    input = as_input(input, "input", False)
    return run(_arguments.gaussian_derivatives(input.ndim, axes, sigma, mode, 1, **kwargs), input, output, cval, False)

"""The grey and binary morphology of `fastconv.ndimage`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastconv._core.handover import hand_over
from fastconv.filters import _rank_arguments as _arguments
from fastconv.filters._linear import Filter
from fastconv.filters._morphology import Chain, Difference
from fastconv.filters._ndimage_arguments import Ints, Modes, Output
from fastconv.filters._rank_arguments import as_real_input, replayed, run, run_binary

_FROM_EROSION_AND_DILATION: dict[str, Callable[[Filter, Filter], Filter]] = {
    "grey_erosion": lambda erosion, _: erosion,
    "grey_dilation": lambda _, dilation: dilation,
    "grey_opening": Chain,
    "grey_closing": lambda erosion, dilation: Chain(dilation, erosion),
    "morphological_gradient": lambda erosion, dilation: Difference(dilation, erosion),
    "white_tophat": lambda erosion, dilation: Difference(None, Chain(erosion, dilation)),
    "black_tophat": lambda erosion, dilation: Difference(Chain(dilation, erosion), None),
}


def _grey(
    name: str,
    input: Any,
    size: Any,
    footprint: Any,
    structure: Any,
    output: Output,
    mode: Modes,
    cval: float,
    origin: Ints,
    axes: Ints | None,
    nan_policy: str,
) -> np.ndarray:
    if size is None and footprint is None and structure is None:
        raise ValueError("size, footprint, or structure must be specified")
    input = as_real_input(input, nan_policy)
    if input.dtype == bool and np.any(structure):
        if type(input) is not np.ndarray:
            raise TypeError("heights cannot be added to booleans in a Dask or masked array; pass a shape as footprint")
        # Such sums have no meaning but the one that SciPy's wrapping bytes give them.
        arguments = input, size, footprint, structure, output, mode, cval, origin
        return hand_over(f"ndimage.{name}", "a structure of heights on booleans", *arguments, axes=axes)
    _arguments.warn_of_unused_size(size, footprint)
    build: Callable[..., Filter] = (
        _arguments.extreme if structure is None else partial(_arguments.with_structure, structure)
    )
    window = footprint, input.ndim, size, mode, origin, axes, nan_policy
    erosion, dilation = build(*window, False, False), build(*window, True, True)
    return run(_FROM_EROSION_AND_DILATION[name](erosion, dilation), input, output, cval, nan_policy)


@replayed
def grey_erosion(
    input: ArrayLike,
    size: Ints | None = None,
    footprint: ArrayLike | None = None,
    structure: ArrayLike | None = None,
    output: Output = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
    nan_policy: str = "propagate",
) -> np.ndarray:
    """Take the lowest of each window's elements less the structure.

    Parameters
    ----------
    input : array_like
    size : int or sequence of int, optional
        The side of a box along each axis.
    footprint : array_like of bool, optional
        The elements of the window that count. Replaces `size`.
    structure : array_like, optional
        A height for each element of the footprint; by default zero. Replaces `size`.
    output, mode, cval, origin, axes, nan_policy
        See `fastconv.ndimage`.
    """
    return _grey("grey_erosion", input, size, footprint, structure, output, mode, cval, origin, axes, nan_policy)


@replayed
def grey_dilation(
    input: ArrayLike,
    size: Ints | None = None,
    footprint: ArrayLike | None = None,
    structure: ArrayLike | None = None,
    output: Output = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
    nan_policy: str = "propagate",
) -> np.ndarray:
    """Take the highest of each mirrored window's elements plus the structure. See `grey_erosion`."""
    return _grey("grey_dilation", input, size, footprint, structure, output, mode, cval, origin, axes, nan_policy)


@replayed
def grey_opening(
    input: ArrayLike,
    size: Ints | None = None,
    footprint: ArrayLike | None = None,
    structure: ArrayLike | None = None,
    output: Output = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
    nan_policy: str = "propagate",
) -> np.ndarray:
    """Erode and then dilate, which removes small bright details. The parameters are those of `grey_erosion`."""
    return _grey("grey_opening", input, size, footprint, structure, output, mode, cval, origin, axes, nan_policy)


@replayed
def grey_closing(
    input: ArrayLike,
    size: Ints | None = None,
    footprint: ArrayLike | None = None,
    structure: ArrayLike | None = None,
    output: Output = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
    nan_policy: str = "propagate",
) -> np.ndarray:
    """Dilate and then erode, which fills small dark details. The parameters are those of `grey_erosion`."""
    return _grey("grey_closing", input, size, footprint, structure, output, mode, cval, origin, axes, nan_policy)


@replayed
def morphological_gradient(
    input: ArrayLike,
    size: Ints | None = None,
    footprint: ArrayLike | None = None,
    structure: ArrayLike | None = None,
    output: Output = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
    nan_policy: str = "propagate",
) -> np.ndarray:
    """Subtract the erosion from the dilation. The parameters are those of `grey_erosion`."""
    return _grey(
        "morphological_gradient", input, size, footprint, structure, output, mode, cval, origin, axes, nan_policy
    )


@replayed
def white_tophat(
    input: ArrayLike,
    size: Ints | None = None,
    footprint: ArrayLike | None = None,
    structure: ArrayLike | None = None,
    output: Output = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
    nan_policy: str = "propagate",
) -> np.ndarray:
    """Subtract the opening from the input, which leaves the small bright details.

    The parameters are those of `grey_erosion`.

    Examples
    --------
    >>> white_tophat([5, 5, 9, 5, 6, 6, 6], 3)
    array([0, 0, 4, 0, 0, 0, 0])
    """
    return _grey("white_tophat", input, size, footprint, structure, output, mode, cval, origin, axes, nan_policy)


@replayed
def black_tophat(
    input: ArrayLike,
    size: Ints | None = None,
    footprint: ArrayLike | None = None,
    structure: ArrayLike | None = None,
    output: Output = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
    nan_policy: str = "propagate",
) -> np.ndarray:
    """Subtract the input from its closing, which leaves the small dark details. See `grey_erosion`."""
    return _grey("black_tophat", input, size, footprint, structure, output, mode, cval, origin, axes, nan_policy)


@replayed
def binary_erosion(
    input: ArrayLike,
    structure: ArrayLike | None = None,
    iterations: int = 1,
    mask: ArrayLike | None = None,
    output: Output = None,
    border_value: int = 0,
    origin: Ints = 0,
    brute_force: bool = False,
    *,
    axes: Ints | None = None,
) -> np.ndarray:
    """Keep the elements around which the whole structure lies on true ones.

    Parameters
    ----------
    input : array_like
        Any element but zero is true.
    structure : array_like of bool, optional
        By default the centre and its neighbours along each axis.
    iterations : int
        How many times to erode. Below 1, until nothing changes.
    mask : array_like, optional
        Only the elements at which it is true may change.
    output : ndarray, optional
        Where the result goes; by default a new boolean array.
    border_value : int
        What lies beyond the edge.
    brute_force : bool
        Has no effect. In SciPy it chooses between two ways to the same result.
    origin, axes
        See `fastconv.ndimage`.

    Examples
    --------
    >>> binary_erosion([0, 1, 1, 1, 0, 1]).astype(int)
    array([0, 0, 1, 0, 0, 0])
    """
    input = as_real_input(input)
    steps = [_arguments.binary_step(structure, input.ndim, iterations, origin, axes, False)]
    return run_binary(steps, input, mask, output, border_value)


@replayed
def binary_dilation(
    input: ArrayLike,
    structure: ArrayLike | None = None,
    iterations: int = 1,
    mask: ArrayLike | None = None,
    output: Output = None,
    border_value: int = 0,
    origin: Ints = 0,
    brute_force: bool = False,
    *,
    axes: Ints | None = None,
) -> np.ndarray:
    """Put the structure on each true element. The parameters are those of `binary_erosion`."""
    input = as_real_input(input)
    steps = [_arguments.binary_step(structure, input.ndim, iterations, origin, axes, True)]
    return run_binary(steps, input, mask, output, border_value)


@replayed
def binary_opening(
    input: ArrayLike,
    structure: ArrayLike | None = None,
    iterations: int = 1,
    output: Output = None,
    origin: Ints = 0,
    mask: ArrayLike | None = None,
    border_value: int = 0,
    brute_force: bool = False,
    *,
    axes: Ints | None = None,
) -> np.ndarray:
    """Erode `iterations` times and then dilate as often. See `binary_erosion` for the parameters."""
    input = as_real_input(input)
    steps = [_arguments.binary_step(structure, input.ndim, iterations, origin, axes, each) for each in (False, True)]
    return run_binary(steps, input, mask, output, border_value)


@replayed
def binary_closing(
    input: ArrayLike,
    structure: ArrayLike | None = None,
    iterations: int = 1,
    output: Output = None,
    origin: Ints = 0,
    mask: ArrayLike | None = None,
    border_value: int = 0,
    brute_force: bool = False,
    *,
    axes: Ints | None = None,
) -> np.ndarray:
    """Dilate `iterations` times and then erode as often. See `binary_erosion` for the parameters."""
    input = as_real_input(input)
    steps = [_arguments.binary_step(structure, input.ndim, iterations, origin, axes, each) for each in (True, False)]
    return run_binary(steps, input, mask, output, border_value)

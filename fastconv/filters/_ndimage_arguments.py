"""Turns the arguments of `fastconv.ndimage` into filters and outputs. The errors have the types that SciPy's have."""

import functools
import math
import operator
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fastconv._core.arrays import FLOAT64, as_array, empty, is_dask_array
from fastconv._core.borders import CONSTANT, EDGE, REFLECT, SYMMETRIC, WRAP
from fastconv._core.caches import capped_cache
from fastconv._core.replay import note
from fastconv._core.runtime import planned
from fastconv._core.shared import SCIPY, WIDE
from fastconv.filters._linear import Combined, Dense, Filter, Laplacian, Separable, apply, as_input
from fastconv.filters._numbers import rounding_for
from fastconv.filters._window import AxisFilter, Rules, Window

Output = np.ndarray | DTypeLike | None
Modes = str | Sequence[str]
Ints = int | Sequence[int]

_BORDERS = {
    "reflect": SYMMETRIC,
    "grid-mirror": SYMMETRIC,
    "constant": CONSTANT,
    "grid-constant": CONSTANT,
    "nearest": EDGE,
    "mirror": REFLECT,
    "wrap": WRAP,
    "grid-wrap": WRAP,
}
_LONGEST_KEPT_KERNEL = 256  # among the plans, of which only the number is capped


def run(filter: Filter, input: np.ndarray, output: Any, cval: Any, omits: bool, complex_weights: bool = False) -> Any:
    """Filter into what `output` asks for."""
    if type(input) is not np.ndarray and is_dask_array(input):
        options = {"output": output, "cval": cval, "omits": omits, "complex_weights": complex_weights}
        return filter.map_chunks(functools.partial(_run_block, filter, **options), input, output)
    dtype, rounding = _default_output(input.dtype, complex_weights)
    if type(cval) is not float:
        cval = as_fill(cval, input.dtype)
    if output is None:
        out = empty(input.shape, dtype)
        apply(filter, input, out, Rules(cval, rounding), omits, True)
        return out
    is_fresh = isinstance(output, (type, np.dtype, str))
    out = as_output(output, input.shape, dtype.kind == "c", is_fresh)
    rounding = _default_output(out.dtype, False)[1]
    is_widened = out.dtype.kind == "c" and dtype.kind != "c"
    apply(filter, input, out.real if is_widened else out, Rules(cval, rounding), omits, is_fresh)
    if is_widened:
        note(None)
        out.imag[...] = 0
    return output if isinstance(output, np.ndarray) else out


def _run_block(filter: Filter, block: Any, omits: bool, **options: Any) -> np.ndarray:
    return run(filter, as_input(block, "input", omits), omits=omits, **options)


@functools.lru_cache(maxsize=256)
def _default_output(dtype: np.dtype, complex_weights: bool) -> tuple[np.dtype, int]:
    if dtype.kind not in "biu" and dtype.char not in "fdFD":
        raise RuntimeError(f"data type {dtype} is not supported; use np.float32 or np.float64")
    dtype = np.promote_types(dtype, np.complex64) if complex_weights else np.dtype(dtype.name)
    return dtype, rounding_for(dtype)


def as_fill(cval: Any, dtype: np.dtype) -> Any:
    if isinstance(cval, int | np.integer):
        return int(cval)
    if not np.iscomplexobj(cval):
        return float(cval)
    if dtype.kind != "c":
        raise ValueError(f"cval is {cval}, but a real input cannot have a complex border")
    return complex(cval)


def as_output(output: Any, shape: tuple[int, ...], is_complex: bool, is_dtype: bool) -> np.ndarray:
    if not is_dtype:
        out = np.asarray(output)
        if out.shape != shape:
            raise RuntimeError(f"output shape not correct: it is {out.shape}, and the input's is {shape}")
        if not out.flags.writeable:
            raise ValueError("output is read-only")
    else:
        dtype = np.dtype(output)
        if is_complex and dtype.kind != "c" and not isinstance(output, str):
            note(None)
            warnings.warn("promoting specified output dtype to complex", stacklevel=callers_level())
            dtype = np.promote_types(dtype, np.complex64)
        out = empty(shape, dtype)
    if is_complex and out.dtype.kind != "c":
        raise RuntimeError(f"output must have complex dtype, got {out.dtype}")
    return out


def callers_level() -> int:
    """The `stacklevel` of the code that called into fastconv."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("fastconv."):
        frame, level = frame.f_back, level + 1
    return level


def frozen(value: Any) -> Any:
    """One value, or a tuple for a sequence of them, so that it can be part of a cache's key."""
    if value is None or isinstance(value, (int, float, str, tuple, np.generic)):
        return value
    return tuple(map(frozen, value)) if np.ndim(value) else np.asarray(value)[()]


def per_axis(value: Any, count: int, name: str) -> tuple[Any, ...]:
    if not isinstance(value, tuple):
        return (value,) * count
    if len(value) != count:
        raise RuntimeError(
            f"sequence argument must have length equal to input rank: {name} has {len(value)}, not {count}"
        )
    return value


def border_of(mode: Any) -> int:
    if isinstance(mode, tuple):
        raise RuntimeError("A sequence of modes is not supported by this filter; pass one mode for all axes")
    if mode not in _BORDERS:
        raise RuntimeError(f"boundary mode not supported: {mode!r}; choose from {', '.join(_BORDERS)}")
    return _BORDERS[mode]


def checked_axes(axes: Any, rank: int) -> tuple[int, ...]:
    if axes is None:
        return tuple(range(rank))
    numbers = [operator.index(axis) for axis in (axes if isinstance(axes, tuple) else (axes,))]
    for axis in numbers:
        if not -rank <= axis < rank:
            raise np.exceptions.AxisError(f"specified axis: {axis} is out of range for an input of {rank} axes")
    if len({axis % rank for axis in numbers}) < len(numbers):
        raise ValueError(f"axes must be unique, got {axes}")
    return tuple(axis % rank for axis in numbers)


def elements_before(taps: int, origin: Any, is_flipped: bool = False) -> int:
    before = taps // 2 + operator.index(origin)
    if not 0 <= before < taps:
        raise ValueError(
            f"invalid origin {origin}: for {taps} taps it must be from {-(taps // 2)} to {(taps - 1) // 2}"
        )
    return taps - 1 - before if is_flipped else before


def as_weights(weights: Any, is_flipped: bool) -> np.ndarray:
    if type(weights) is not np.ndarray:
        weights = as_array(weights, "weights")
    elif weights.dtype is FLOAT64:
        return weights
    kind = weights.dtype.kind
    if kind == "c":
        weights = weights.astype(np.complex128)
        return weights if is_flipped else weights.conj()
    return weights if kind in "biuf" and weights.itemsize <= 8 else weights.astype(np.float64)


@planned
def window(
    rank: int, shape: tuple[int, ...], axes: Any, mode: Any, origin: Any, is_flipped: bool, skips_zeros: bool
) -> Window:
    """As in SciPy, the axes of the weights lie along `axes` in ascending order, however those are listed."""
    axes = checked_axes(axes, rank)
    origins = per_axis(origin, len(axes), "origin")
    if 0 in shape:
        raise RuntimeError(f"no filter weights given: their shape is {shape}")
    if len(shape) != len(axes):
        raise RuntimeError(f"weights.ndim ({len(shape)}) must match len(axes) ({len(axes)})")
    if len(axes) < rank:
        origins = tuple(origin for _, origin in sorted(zip(axes, origins, strict=True)))
    before = tuple(elements_before(taps, origin, is_flipped) for taps, origin in zip(shape, origins, strict=True))
    return Window(tuple(sorted(axes)), before, border_of(mode), is_flipped, skips_zeros, False, SCIPY)


def gaussian(rank: int, axes: Any, sigma: Any, order: Any, mode: Any, truncate: float, radius: Any) -> Separable:
    arguments = (rank, frozen(axes), frozen(sigma), frozen(order), frozen(mode), float(truncate), frozen(radius))
    is_small = radius is None and isinstance(sigma, (int, float)) and 2 * sigma * truncate < _LONGEST_KEPT_KERNEL
    return (_kept_gaussian if is_small else _gaussian)(*arguments)


def _gaussian(rank: int, axes: Any, sigma: Any, order: Any, mode: Any, truncate: float, radius: Any) -> Separable:
    axes = checked_axes(axes, rank)
    options = {"sigma": sigma, "order": order, "mode": mode, "radius": radius}
    passes = []
    for axis, width, derivative, border, reach in zip(
        axes, *(per_axis(value, len(axes), name) for name, value in options.items()), strict=True
    ):
        if not math.isfinite(width):
            raise ValueError(f"sigma must be finite, got {width}")
        if width > 1e-15:
            reach = int(truncate * float(width) + 0.5) if reach is None else reach
            if not isinstance(reach, (int, np.integer)) or reach < 0:
                raise ValueError(f"the radius must be an integer of at least 0, got {reach!r}")
            width = width if isinstance(width, np.floating) else float(width)
            weights = _gaussian_weights(width, operator.index(derivative), int(reach))
            passes.append(AxisFilter(axis, weights, int(reach), border_of(border)))
    return Separable(passes)


@capped_cache(4 << 20)
def _gaussian_weights(sigma: float, order: int, radius: int) -> np.ndarray:
    """A sampled Gaussian that sums to 1, or its derivative, mirrored for use in a correlation.

    Each rounding here falls where it does in SciPy, or the filters could not have its bits.
    """
    if order < 0:
        raise ValueError(f"order must be non-negative, got {order}")
    places, variance = np.arange(-radius, radius + 1), sigma * sigma
    bell = np.exp(-0.5 / variance * places**2)
    bell /= bell.sum()
    if order:
        # A derivative is the bell times a polynomial p, and the next one has p' - x p / variance.
        powers = np.arange(order + 1)
        step = np.eye(order + 1, k=1) * powers + np.eye(order + 1, k=-1) / -variance
        polynomial = functools.reduce(lambda coefficients, _: step.dot(coefficients), range(order), (powers == 0) * 1.0)
        bell *= (places[:, None].astype(np.float64 if radius**order >> 63 else np.int64) ** powers).dot(polynomial)
    return bell[::-1].astype(np.float64)


_kept_gaussian = planned(_gaussian)


def gaussian_derivatives(
    rank: int, axes: Any, sigma: Any, mode: Any, order: int, truncate: float = 4.0, radius: Any = None
) -> Filter:
    """The Laplacian for order 2 and the gradient's magnitude for order 1. Each term has one mode on all its axes."""
    axes, sigma = checked_axes(frozen(axes), rank), frozen(sigma)
    # SciPy's gradient magnitude smooths along every axis, and its Laplacian only along those chosen.
    if order == 2 and len(axes) < rank:
        chosen = dict(zip(axes, per_axis(sigma, len(axes), "sigma"), strict=True))
        sigma = tuple(chosen.get(axis, 0) for axis in range(rank))
    terms = [
        gaussian(rank, None, sigma, tuple(order * (other == axis) for other in range(rank)), border, truncate, radius)
        for axis, border in zip(axes, per_axis(frozen(mode), len(axes), "mode"), strict=True)
    ]
    return Combined(terms, is_magnitude=order == 1) if terms else Separable(())


@planned
def uniform(rank: int, axes: Any, size: Any, mode: Any, origin: Any, smallest: int) -> Separable:
    """An axis whose size is below `smallest` is left alone."""
    axes = checked_axes(axes, rank)
    options = {"size": size, "mode": mode, "origin": origin}
    passes = []
    for axis, taps, border, shift in zip(
        axes, *(per_axis(value, len(axes), name) for name, value in options.items()), strict=True
    ):
        if taps > smallest - 1:
            taps = int(taps)
            # A power of two scales exactly, and keeps a sum of huge values finite. This one is never 1 / taps.
            scale = 0.5 ** taps.bit_length()
            weights = np.broadcast_to(scale, (taps,))
            passes.append(
                AxisFilter(axis, weights, elements_before(taps, shift), border_of(border), divisor=taps * scale)
            )
    return Separable(passes, WIDE)


@planned
def edge_detector(rank: int, axis: int, mode: Any, middle: int) -> Separable:
    """A central difference along `axis`, then ``[1, middle, 1]`` along the others."""
    (axis,), modes = checked_axes(axis, rank), per_axis(mode, rank, "mode")
    smoothing = [AxisFilter(other, np.array([1.0, middle, 1.0]), 1, border_of(modes[other])) for other in range(rank)]
    del smoothing[axis]
    return Separable([AxisFilter(axis, np.array([-1.0, 0.0, 1.0]), 1, border_of(modes[axis])), *smoothing])


@planned
def laplacian(rank: int, axes: Any, mode: Any, is_exact: bool) -> Filter:
    """If no term is rounded, one kernel gives the same as their sum."""
    axes = checked_axes(axes, rank)
    borders = [border_of(border) for border in per_axis(mode, len(axes), "mode")]
    if not axes:
        return Separable(())
    line = np.array([1.0, -2.0, 1.0])
    terms = [Separable([AxisFilter(axis, line, 1, border)]) for axis, border in zip(axes, borders, strict=True)]
    if len(axes) > 3 or len(set(borders)) > 1:
        return Combined(terms, is_magnitude=False)
    steps_from_centre = np.abs(np.indices((3,) * len(axes)) - 1).sum(axis=0)
    cross = np.select([steps_from_centre == 0, steps_from_centre == 1], [-2 * len(axes), 1])
    window = Window(axes, (1,) * len(axes), borders[0], skips_zeros=True, method=SCIPY)
    if is_exact:
        return Dense(cross, window._replace(axes=tuple(sorted(axes))))
    return Laplacian(terms, cross, window._replace(is_laplacian=True))

"""Turns the arguments of SciPy's rank filters and morphology into filters, and runs them.

Where SciPy matches sizes and origins to `axes` in one order for a box and in another for a footprint, so does this.
"""

import functools
import operator
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from fastconv._core.arrays import as_array, empty, is_dask_array
from fastconv._core.replay import SETTING, TARGET, note, temporary
from fastconv._core.runtime import planned, replayed_with
from fastconv.filters._linear import Filter, as_input, omits_nan
from fastconv.filters._morphology import Chain, Difference, Repeated, Structured
from fastconv.filters._ndimage_arguments import (
    as_fill,
    as_output,
    border_of,
    callers_level,
    checked_axes,
    elements_before,
    frozen,
    per_axis,
)
from fastconv.filters._numbers import DoesNotFitError
from fastconv.filters._ranks import COPY, Neighbourhood, Rank, Span
from fastconv.filters._window import Rules

_Filter = TypeVar("_Filter", bound=Filter)
_LARGEST_KEPT_FOOTPRINT = 4096  # in bytes; among the plans, of which only the number is capped

replayed = replayed_with(footprint=SETTING, structure=SETTING, size=SETTING, kernel_size=SETTING, output=TARGET)


def _kept(build: Callable[..., _Filter]) -> Callable[..., _Filter]:
    """Cache a function whose first argument is a footprint, by that array's values."""

    @planned
    def from_bytes(shape: tuple[int, ...] | None, dtype: str, elements: bytes, *arguments: Any) -> _Filter:
        return build(None if shape is None else np.frombuffer(elements, dtype).reshape(shape), *arguments)

    def lookup(footprint: Any, *arguments: Any) -> _Filter:
        if footprint is None:
            return from_bytes(None, "", b"", *arguments)
        if (
            type(footprint) is np.ndarray
            and footprint.dtype.kind in "biuf"
            and footprint.nbytes <= _LARGEST_KEPT_FOOTPRINT
        ):
            return from_bytes(footprint.shape, footprint.dtype.str, footprint.tobytes(), *arguments)
        return build(footprint, *arguments)

    return lookup


def as_real_input(input: Any, nan_policy: str = "propagate") -> np.ndarray:
    array = as_input(input, "input", omits_nan(nan_policy))
    if array.dtype.kind == "c":
        raise TypeError("Complex type not supported: complex numbers have no order")
    if array.dtype.kind not in "biuf" or array.itemsize > 8:
        raise RuntimeError(f"data type {array.dtype} is not supported; use np.float32 or np.float64")
    return array


def run(filter: Filter, input: np.ndarray, output: Any, cval: Any, nan_policy: str = "propagate") -> Any:
    """Filter into what `output` asks for. An error leaves it untouched."""
    if type(input) is not np.ndarray and is_dask_array(input):
        in_memory = functools.partial(_run_block, filter, output=output, cval=cval, nan_policy=nan_policy)
        return filter.map_chunks(in_memory, input, output)
    is_fresh = output is None or isinstance(output, type | np.dtype | str)
    out = as_output(input.dtype.newbyteorder("=") if output is None else output, input.shape, False, is_fresh)
    if out.dtype.kind not in "biuf":
        raise RuntimeError(f"output must hold real numbers, got dtype {out.dtype}")
    if not is_fresh and np.may_share_memory(input, out):
        input = input.copy()
    if out.size:
        source, target, rules = np.atleast_1d(input), np.atleast_1d(out), Rules(as_fill(cval, input.dtype))
        may_spoil = not is_fresh and isinstance(filter, Difference) and out.dtype.kind in "iu"
        result = temporary(empty(target.shape, np.dtype(out.dtype.name))) if may_spoil else target
        try:
            filter.write(source, result, rules)
        except DoesNotFitError:
            raise OverflowError(f"the result does not fit {out.dtype}; ask for output=np.float64") from None
        if may_spoil:
            COPY.write(result, target, Rules())
    return output if isinstance(output, np.ndarray) else out


def _run_block(filter: Filter, block: Any, output: Any, cval: Any, nan_policy: str) -> np.ndarray:
    return run(filter, as_real_input(block, nan_policy), output, cval)


def _neighbourhood(
    axes: tuple[int, ...], shape: tuple[Any, ...], origins: tuple[Any, ...], mode: Any, footprint: np.ndarray | None
) -> Neighbourhood:
    """The other arguments follow the order of `axes`, which must ascend if there is a footprint."""
    is_box = footprint is None or footprint.all()
    modes = per_axis(mode, len(axes), "mode") if is_box else (mode,) * len(axes)
    spans = [
        Span(axis, length, elements_before(length, origin), border_of(border))
        for axis, length, origin, border in zip(axes, shape, origins, modes, strict=True)
    ]
    kept = tuple(sorted(span for span in spans if span.length > 1))
    return Neighbourhood(kept, None if is_box or footprint is None else footprint.squeeze())


def _as_footprint(footprint: Any, name: str = "footprint") -> np.ndarray:
    """A copy in C order, whose True is 1."""
    return np.array(as_array(footprint, name).astype(bool).view(np.uint8) != 0, order="C")


def _on_ascending_axes(
    rank: int, axes: tuple[int, ...], shape: tuple[int, ...], origin: Any, mode: Any, footprint: np.ndarray | None
) -> Neighbourhood:
    if len(shape) != len(axes):
        raise RuntimeError(f"footprint.ndim ({len(shape)}) must match len(axes) ({len(axes)})")
    if min(shape, default=1) < 1:
        raise RuntimeError(f"the footprint must not be empty, but its shape is {shape}")
    origins, order = per_axis(origin, len(axes), "origin"), sorted(range(len(axes)), key=axes.__getitem__)
    if len(axes) < rank:
        origins = tuple(origins[index] for index in order)
    if isinstance(mode, tuple):
        mode = tuple(per_axis(mode, len(axes), "mode")[index] for index in order)
    return _neighbourhood(tuple(sorted(axes)), shape, origins, mode, footprint)


def warn_of_unused_size(size: Any, footprint: Any) -> None:
    if size is not None and footprint is not None:
        note(None)
        warnings.warn("ignoring size because footprint is set", stacklevel=callers_level())


def with_structure(
    structure: Any,
    footprint: Any,
    rank: int,
    size: Any,
    mode: Any,
    origin: Any,
    axes: Any,
    nan_policy: str,
    is_highest: bool,
    is_mirrored: bool = False,
) -> Filter:
    """A minimum or maximum filter, an erosion, or, if mirrored too, a dilation."""
    axes, mode, omits = checked_axes(frozen(axes), rank), frozen(mode), omits_nan(nan_policy)
    if structure is not None:
        structure = as_array(structure, "structure").astype(np.float64)
        footprint = np.ones(structure.shape, bool) if footprint is None else footprint
        if structure.shape != np.shape(footprint):
            raise RuntimeError(f"structure has shape {structure.shape}, but the footprint has {np.shape(footprint)}")
    if footprint is not None:
        footprint = _as_footprint(np.flip(footprint) if is_mirrored else footprint)
        if not footprint.any():
            raise ValueError("All-zero footprint is not supported.")
        size = footprint.shape
    elif size is None:
        raise RuntimeError("no footprint provided: pass size or footprint")
    is_box = structure is None and (footprint is None or footprint.all())
    shape = tuple(max(int(length), 1) for length in per_axis(frozen(size), len(axes), "size")) if is_box else size
    origins = per_axis(frozen(origin), len(axes), "origin")
    if is_mirrored:
        origins = _mirrored(origins, shape)
    if is_box:
        origins = tuple(origin if length > 1 else 0 for origin, length in zip(origins, shape, strict=True))
        return Rank(_neighbourhood(axes, shape, origins, mode, None), -is_highest, omits)
    border_of(mode)
    neighbourhood = _on_ascending_axes(rank, axes, shape, origins, mode, footprint)
    if structure is None or not (heights := (np.flip(structure) if is_mirrored else structure)[footprint]).any():
        return Rank(neighbourhood, -is_highest, omits)
    return Structured(neighbourhood, heights if is_highest else -heights, is_highest, omits)


#: The same without its first argument.
extreme = _kept(functools.partial(with_structure, None))


def _mirrored(origins: tuple[int, ...], shape: tuple[int, ...]) -> tuple[int, ...]:
    if len(shape) != len(origins):
        raise RuntimeError(f"footprint.ndim ({len(shape)}) must match len(axes) ({len(origins)})")
    return tuple(-origin - 1 + length % 2 for origin, length in zip(origins, shape, strict=True))


def line(rank: int, size: int, axis: int, mode: Any, origin: int, nan_policy: str, is_highest: bool) -> Rank:
    if size < 1:
        raise RuntimeError(f"incorrect filter size: it must be at least 1, got {size}")
    border_of(frozen(mode))
    box = _neighbourhood(checked_axes(operator.index(axis), rank), (operator.index(size),), (origin,), mode, None)
    return Rank(box, -is_highest, omits_nan(nan_policy))


@_kept
def ranked(
    footprint: Any, rank: int, place: float, size: Any, mode: Any, origin: Any, axes: Any, nan_policy: str
) -> Rank:
    """`place` is an int for a rank and a float for a percentile."""
    axes, mode = checked_axes(frozen(axes), rank), frozen(mode)
    if footprint is not None:
        footprint = _as_footprint(footprint)
    elif size is None:
        raise RuntimeError("no footprint or filter size provided")
    sizes = per_axis(frozen(size), len(axes), "size") if footprint is None else footprint.shape
    neighbourhood = _on_ascending_axes(rank, axes, tuple(map(operator.index, sizes)), frozen(origin), mode, footprint)
    count = neighbourhood.size
    if isinstance(place, float):
        if not -100 <= place <= 100:
            raise RuntimeError(f"invalid percentile: it must be from -100 to 100, got {place}")
        place += 100 * (place < 0)
    if not count or not (isinstance(place, float) or -count <= place < count):
        raise RuntimeError(f"rank not within filter footprint size: it has {count} elements")
    filter = Rank(neighbourhood, place, omits_nan(nan_policy))
    if filter.rank > 0:
        border_of(mode)
    return filter


@_kept
def binary_step(structure: Any, rank: int, iterations: Any, origin: Any, axes: Any, is_dilation: bool) -> Repeated:
    if not hasattr(iterations, "__index__"):
        raise TypeError(f"iterations parameter should be an integer, got {iterations!r}")
    axes = checked_axes(frozen(axes), rank)
    if structure is None:
        structure = np.abs(np.indices((3,) * len(axes)) - 1).sum(axis=0) <= 1
    footprint = _as_footprint(np.flip(structure) if is_dilation else structure, "structure")
    if footprint.ndim != len(axes):
        raise RuntimeError(f"structure.ndim ({footprint.ndim}) must match len(axes) ({len(axes)})")
    origins = per_axis(frozen(origin), len(axes), "origin")
    origins = _mirrored(origins, footprint.shape) if is_dilation else origins
    neighbourhood = _on_ascending_axes(rank, axes, footprint.shape, origins, "constant", footprint)
    return Repeated(neighbourhood, is_dilation, max(operator.index(iterations), 0))


def run_binary(steps: list[Repeated], input: np.ndarray, mask: Any, output: Any, border_value: Any) -> Any:
    """As in SciPy, the result is boolean unless `output` is an array."""
    output, fill = output if isinstance(output, np.ndarray) else bool, int(operator.index(border_value) != 0)
    if output is not bool and output.dtype.kind == "c":
        raise TypeError("Complex output type not supported")
    if mask is not None:
        mask = as_input(mask, "mask", False) if is_dask_array(input) else as_array(mask, "mask")
        if mask.shape != input.shape:
            raise RuntimeError(f"mask and input must have equal sizes, got {mask.shape} and {input.shape}")
    if not is_dask_array(input):
        return _run_masked(steps, input, mask, output, fill)
    if not steps[0].iterations:
        raise ValueError("on a Dask array iterations must be at least 1, since a change could reach any chunk")
    # One array of two bits goes through the chunks.
    both = (input != 0).astype(np.uint8) + (0 if mask is None else (mask != 0).astype(np.uint8) * 2)
    in_memory = functools.partial(_run_on_bits, steps, has_mask=mask is not None, fill=fill)
    return functools.reduce(Chain, steps).map_chunks(in_memory, both, output)  # type: ignore[arg-type]


def _run_on_bits(steps: list[Repeated], both: np.ndarray, has_mask: bool, fill: int) -> np.ndarray:
    return _run_masked(steps, both & 1, both & 2 if has_mask else None, bool, fill)


def _run_masked(steps: list[Repeated], input: np.ndarray, mask: np.ndarray | None, output: Any, fill: int) -> Any:
    if mask is not None:
        note(None)
        is_usable = mask.dtype == bool and (output is bool or not np.may_share_memory(mask, output))
        mask = np.atleast_1d(mask if is_usable else mask != 0)
    for step in steps:
        masked = step if mask is None else Repeated(step.neighbourhood, step.is_highest, step.iterations, mask)
        input = run(masked, input, output, fill) if step is steps[-1] else temporary(run(masked, input, bool, fill))
    return input

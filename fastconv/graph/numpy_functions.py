"""NumPy's functions, and fastconv's, in terms of operators. They take `Symbol`s.

One that returns NotImplemented, or does not take the arguments, leaves the call to NumPy.
"""

import functools
import itertools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from fastconv._conv.spec import ConvSpec
from fastconv._core.activation import ACTIVATIONS, IDENTITY, Activation, parse_activation
from fastconv._core.arrays import working_dtype
from fastconv._core.borders import PADDING_MODE_OF
from fastconv._core.geometry import hashable
from fastconv._pool.pooling import PoolSpec
from fastconv.graph import gradients, operators
from fastconv.graph.elementwise import is_float
from fastconv.graph.tensors import with_leading_ones

_LOGICAL = {np.bitwise_and: np.logical_and, np.bitwise_or: np.logical_or, np.invert: np.logical_not}


def is_symbol(value: object) -> bool:
    return hasattr(value, "_record")


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _kind(value: Any) -> Any:
    """What a value counts as when dtypes are promoted. A scalar never widens an array."""
    if _is_number(value):
        return int if isinstance(value, numbers.Integral) else float
    return value.dtype if hasattr(value, "dtype") else np.asarray(value).dtype


def _converted(values: Sequence[Any], dtypes: Sequence[np.dtype]) -> list[Any]:
    recording = next(filter(is_symbol, values))._recording
    return [
        None if value is None else recording.operand(value, dtype) for value, dtype in zip(values, dtypes, strict=False)
    ]


def _promoted(*values: Any) -> list[Any]:
    kinds = (_kind(value) for value in values if value is not None)
    dtype = np.result_type(*(kind() if isinstance(kind, type) else kind for kind in kinds))
    return _converted(values, [dtype] * len(values))


def _softly_largest(first: Any, second: Any) -> Any:
    return np.maximum(first, second) + np.log1p(np.exp(-abs(first - second)))


#: By name, so that those of scipy.special need no import.
_SPELT_OUT: dict[str, Callable[..., Any]] = {
    "positive": lambda x: x.copy(),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "fabs": abs,
    "log2": lambda x: np.log(x) * (1 / math.log(2)),
    "log10": lambda x: np.log(x) * (1 / math.log(10)),
    "exp2": lambda x: np.exp(x * math.log(2)),
    "logaddexp": _softly_largest,
    "tanh": functools.partial(operators.activate, activation=ACTIVATIONS["tanh"]),
    "expit": functools.partial(operators.activate, activation=ACTIVATIONS["sigmoid"]),
    "erf": operators.erf,
    "matmul": operators.matmul,
}


def ufunc(function: np.ufunc, *values: Any) -> Any:
    if function.nout != 1:
        return NotImplemented
    *dtypes, _ = function.resolve_dtypes((*map(_kind, values), None))
    if len(set(dtypes)) > 1 or not (is_float(dtypes[0]) or dtypes[0].kind in "biu"):
        return NotImplemented
    if function is np.not_equal:
        return np.logical_not(np.equal(*values))
    function = _LOGICAL.get(function, function) if dtypes[0].kind == "b" else function
    if is_float(dtypes[0]) and len(values) == 2 and any(map(_is_number, values)):
        array, constant = values if _is_number(values[1]) else values[::-1]
        array = _converted([array], dtypes)[0]
        if function is np.power and constant is values[1]:
            return operators.power(array, exponent=float(constant))
        if function in (np.maximum, np.minimum) and not math.isnan(constant):
            return clip(array, *(constant, None)[:: 1 if function is np.maximum else -1])
    if function in gradients.UFUNCS or function in operators.TESTS:
        return operators.apply(*_converted(values, dtypes), function=function)
    spelt_out = _SPELT_OUT.get(function.__name__)
    return spelt_out(*_converted(values, dtypes)) if spelt_out and is_float(dtypes[0]) else NotImplemented


def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    lower, upper = (first if first is not None else second for first, second in ((a_min, min), (a_max, max)))
    lower, upper = -math.inf if lower is None else lower, math.inf if upper is None else upper
    if not (_is_number(lower) and _is_number(upper) and lower <= upper):
        return np.minimum(np.maximum(a, lower), upper)
    if not is_float(a.dtype):
        return NotImplemented
    result = operators.activate(a, activation=Activation(lower=float(lower), upper=float(upper)))
    # A parameter that starts at a bound would never leave it.
    return np.where(a == result, a, result) if a._is_parameter and a._is_followed else result


def where(condition: Any, yes: Any, no: Any) -> Any:
    recording = next(filter(is_symbol, (condition, yes, no)))._recording
    if not (is_symbol(yes) or is_symbol(no)):
        yes = recording.operand(yes, np.result_type(yes, no))
    return operators.where(recording.operand(condition, np.dtype(bool)), *_promoted(yes, no))


def _axes(a: Any, axis: Any) -> tuple[int, ...]:
    return tuple(range(a.ndim)) if axis is None else tuple(sorted(normalize_axis_tuple(axis, a.ndim)))


def _reduce(name: str, a: Any, axis: Any = None, *, dtype: Any = None, keepdims: bool = False) -> Any:
    if dtype is None and a.dtype.kind in "biu" and name in ("sum", "mean"):
        dtype = np.float64 if name == "mean" else np.zeros(0, a.dtype).sum().dtype
    axes, a = _axes(a, axis), a if dtype is None else a.astype(dtype, copy=False)
    result = operators.reduce(a, name=name, axes=axes) if axes else a.copy()
    kept = tuple(length for axis, length in enumerate(a.shape) if axis not in axes)
    return result if keepdims else operators.reshape(result, shape=kept)


def var(a: Any, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Any:
    count, squares = math.prod(a.shape[each] for each in _axes(a, axis)), np.square(a - a.mean(axis, keepdims=True))
    mean = squares.mean(axis, keepdims=keepdims)
    return mean * (count / (count - ddof) if count > ddof else math.inf) if ddof else mean


def _root(squares: Any) -> Any:
    """Its gradient at zero is zero, as in PyTorch's norms and deviations."""
    return np.sqrt(np.where(squares == 0, 0, squares))


def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    is_vector = len(_axes(x, axis)) == 1
    if not (is_float(x.dtype) and (ord is None or (is_vector and ord in (1, 2)))):
        return NotImplemented
    if ord == 1:
        return abs(x).sum(axis, keepdims=keepdims)
    return _root(np.square(x).sum(axis, keepdims=keepdims))


def _shape(shape: Any) -> tuple[int, ...]:
    return tuple(map(int, shape)) if np.iterable(shape) else (int(shape),)


def reshape(a: Any, shape: Any, order: str = "C") -> Any:
    if order != "C":
        return NotImplemented
    shape = _shape(shape)
    return a._viewed_as(operators.reshape(a, shape=shape), lambda array: array.reshape(shape))


def transpose(a: Any, axes: Any = None) -> Any:
    order = tuple(reversed(range(a.ndim))) if axes is None else normalize_axis_tuple(axes, a.ndim)
    return a._viewed_as(operators.transpose(a, order=order), lambda array: array.transpose(order))


def _permuted(function: Callable[..., np.ndarray], a: Any, *arguments: Any, **options: Any) -> Any:
    """NumPy works out the order on an empty array, whose lengths number its axes."""
    return transpose(a, function(np.empty(range(a.ndim)), *arguments, **options).shape) if a.ndim else a


def _reshaped(function: Callable[..., np.ndarray], a: Any, *arguments: Any, **options: Any) -> Any:
    return reshape(a, function(np.broadcast_to(0, a.shape), *arguments, **options).shape)


def broadcast_to(array: Any, shape: Any) -> Any:
    return operators.broadcast(array, shape=np.broadcast_to(np.broadcast_to(0, array.shape), shape).shape)


def concatenate(arrays: Sequence[Any], axis: int | None = 0) -> Any:
    if axis is None:
        arrays, axis = [np.ravel(array) for array in arrays], 0
    return operators.concatenate(*_promoted(*arrays), axis=normalize_axis_index(axis, np.ndim(arrays[0])))


def stack(arrays: Sequence[Any], axis: int = 0) -> Any:
    return concatenate([np.expand_dims(array, axis) for array in arrays], axis)


def _along(a: Any, axis: int, index: Any) -> Any:
    return a[(*[slice(None)] * normalize_axis_index(axis, a.ndim), index)]


def _split(function: Callable[..., list[np.ndarray]], ary: Any, indices_or_sections: Any, axis: int = 0) -> Any:
    parts = function(np.arange(ary.shape[axis]), indices_or_sections)
    return [_along(ary, axis, slice(part[0], part[-1] + 1) if part.size else slice(0)) for part in parts]


def flip(m: Any, axis: Any = None) -> Any:
    return m[tuple(slice(None, None, -1 if each in _axes(m, axis) else 1) for each in range(m.ndim))]


def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return roll(a.ravel(), shift, 0).reshape(a.shape)
    for steps, each in np.broadcast(shift, axis):
        start = -int(steps) % max(a.shape[each], 1)
        a = concatenate([_along(a, int(each), part) for part in (slice(start, None), slice(start))], int(each))
    return a


def repeat(a: Any, repeats: Any, axis: int | None = None) -> Any:
    if axis is None:
        return repeat(a.ravel(), repeats, 0)
    axis = normalize_axis_index(axis, a.ndim)
    if not isinstance(repeats, numbers.Integral):
        return _along(a, axis, np.arange(a.shape[axis]).repeat(repeats))
    before, after = a.shape[: axis + 1], a.shape[axis + 1 :]
    repeated = broadcast_to(a.reshape(*before, 1, *after), (*before, repeats, *after))
    return operators.reshape(repeated, shape=(*before[:-1], before[-1] * int(repeats), *after))


def tile(A: Any, reps: Any) -> Any:
    counts = _shape(reps)
    result = A.reshape(with_leading_ones(A.shape, len(counts)))
    for axis, count in enumerate(counts, result.ndim - len(counts)):
        result = concatenate([result] * count, axis) if count else _along(result, axis, slice(0))
    return result


def pad(array: Any, pad_width: Any, mode: Any = "constant", constant_values: Any = 0) -> Any:
    pairs = np.broadcast_to(pad_width, (array.ndim, 2))
    if mode not in PADDING_MODE_OF or not _is_number(constant_values) or pairs.dtype.kind != "i" or (pairs < 0).any():
        return NotImplemented
    return operators.pad(array, pairs=hashable(pairs), border=PADDING_MODE_OF[mode], fill=float(constant_values))


def take_along_axis(arr: Any, indices: Any, axis: int = -1) -> Any:
    if not is_symbol(arr) or axis is None or np.ndim(indices) != arr.ndim:
        return NotImplemented
    index = list(np.indices(arr.shape, sparse=True))
    index[axis] = indices
    return arr[tuple(index)]


def dot(a: Any, b: Any) -> Any:
    return np.matmul(a, b) if np.ndim(a) and 0 < np.ndim(b) <= 2 else NotImplemented


def _filled(function: Callable[..., np.ndarray], a: Any, *arguments: Any, **options: Any) -> Any:
    if any(map(is_symbol, (*arguments, *options.values()))):
        return NotImplemented
    return function(np.empty(a.shape, a.dtype), *arguments, **options)


def index(a: Any, key: Any) -> Any:
    """``a[key]``. Arrays of integers must stand side by side."""
    items = list(key) if isinstance(key, tuple) else [key]
    items = [np.asarray(item) if isinstance(item, list | bool | np.bool_) else item for item in items]
    arrays = [place for place, item in enumerate(items) if isinstance(item, np.ndarray) or is_symbol(item)]
    if not all(_holds_indices(items[place]) for place in arrays):
        return _masked(a, items[0]) if len(items) == 1 and items[0].dtype == bool else NotImplemented
    if arrays:
        return _gathered(a, items)
    shape = np.broadcast_to(0, a.shape)[key].shape  # and NumPy's own errors
    ranges = []
    for item, length in zip(
        [item for item in _without_ellipsis(items, a.ndim) if item is not None], a.shape, strict=True
    ):
        ranges.append(
            range(length)[item] if isinstance(item, slice) else range(int(item) % length, int(item) % length + 1)
        )
    result = operators.cut(a, ranges=tuple(ranges))
    result = result if result.shape == shape else operators.reshape(result, shape=shape)
    return a._viewed_as(result, lambda array: np.asarray(array[key]))


def _holds_indices(array: Any) -> bool:
    return array.dtype.kind in ("iuf" if is_symbol(array) and not array._recording.knows_dtypes else "iu")


def _without_ellipsis(items: list[Any], ndim: int) -> list[Any]:
    place = next((place for place, item in enumerate(items) if item is ...), len(items))
    count = ndim - sum(item is not None and item is not ... for item in items)
    return [*items[:place], *[slice(None)] * count, *items[place + 1 :]]


def _masked(a: Any, mask: Any) -> Any:
    mask = np.asarray(mask)
    return _gathered(a, list(mask.nonzero())) if mask.ndim and mask.shape == a.shape[: mask.ndim] else NotImplemented


def _gathered(a: Any, items: list[Any]) -> Any:
    is_array = [not (item is None or item is ... or isinstance(item, slice)) for item in items]
    if sum(flag for flag, _ in itertools.groupby(is_array)) > 1:
        return NotImplemented
    items = _without_ellipsis(items, a.ndim)
    places = [place for place, item in enumerate(items) if not (item is None or isinstance(item, slice))]
    sliced = a[tuple(slice(None) if place in places else item for place, item in enumerate(items))]
    indices = (a._recording.operand(items[place], np.dtype(np.intp), is_smooth=False) for place in places)
    return operators.gather(sliced, *indices, axis=places[0])


FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    **{getattr(np, name): functools.partial(_reduce, name) for name in ("sum", "mean", "max", "min")},
    np.amax: functools.partial(_reduce, "max"),
    np.amin: functools.partial(_reduce, "min"),
    np.std: lambda a, axis=None, *, ddof=0, keepdims=False: _root(var(a, axis, ddof=ddof, keepdims=keepdims)),
    np.linalg.norm: norm,
    **{each: functools.partial(_permuted, each) for each in (np.moveaxis, np.swapaxes)},
    **{each: functools.partial(_reshaped, each) for each in (np.squeeze, np.expand_dims)},
    **{each: functools.partial(_split, each) for each in (np.split, np.array_split)},
    **{each: functools.partial(_filled, each) for each in (np.zeros_like, np.ones_like, np.empty_like, np.full_like)},
    **{getattr(np, each.__name__): each for each in (var, clip, where, reshape, transpose, broadcast_to, concatenate)},
    **{getattr(np, each.__name__): each for each in (stack, flip, roll, repeat, tile, pad, take_along_axis, dot)},
    np.ravel: lambda a: reshape(a, -1),
    np.take: lambda a, indices, axis=None: a.ravel()[indices] if axis is None else _along(a, axis, indices).copy(),
    np.copy: lambda a, order="K": a.copy(),
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.size: lambda a, axis=None: a.size if axis is None else a.shape[axis],
}


def _in_standard_form(apply: Callable[[Any], Any], input: Any, rank: int, data_format: str) -> Any:
    """Apply an operator of (batch, channels, *spatial) to an input in any form that fastconv's functions take."""
    missing = rank + 2 - input.ndim
    if not 0 <= missing <= 2 or data_format not in ("channels_first", "channels_last"):
        return NotImplemented
    is_last = data_format == "channels_last" and missing < 2
    input = input[(None,) * missing] if missing else input
    result = apply(np.moveaxis(input, -1, 1) if is_last else input)
    result = np.moveaxis(result, 1, -1) if is_last else result
    return result.reshape(result.shape[missing:]) if missing else result


def convolve(spec: ConvSpec, input: Any, weight: Any, bias: Any) -> Any:
    dtype = working_dtype(input=np.dtype(_kind(input)), weight=np.dtype(_kind(weight)))
    input, weight, bias = _converted([input, weight, bias], [dtype] * 3)
    if (input.ndim == spec.rank) != (weight.ndim == spec.rank):
        return NotImplemented
    weight, bias = (
        weight[None, None] if input.ndim == spec.rank else weight,
        bias if np.ndim(bias) or bias is None else bias[None],
    )
    plain = hashable(spec._replace(data_format="channels_first", activation=None))

    def apply(x: Any) -> Any:
        result = operators.convolution(x, weight, bias, spec=plain)
        activation = parse_activation(spec.activation, result.shape[1])
        if (slopes := activation.channel_slopes(dtype)) is not None:
            return operators.leak(result, slopes.reshape(-1, *[1] * spec.rank))
        return result if activation == IDENTITY else operators.activate(result, activation=activation)

    return _in_standard_form(apply, input, spec.rank, spec.data_format)


def pool(spec: PoolSpec, input: Any) -> Any:
    if spec.kind == "average":
        input = input.astype(working_dtype(input=input.dtype), copy=False)
    apply = functools.partial(operators.pool, spec=hashable(spec._replace(data_format="channels_first")))
    return _in_standard_form(apply, input, spec.rank, spec.data_format)


def softmax(input: Any, axis: int) -> Any:
    input = input.astype(working_dtype(input=input.dtype), copy=False)
    return operators.softmax(input, axis=normalize_axis_index(axis, input.ndim))


#: By the names under which fastconv's functions offer their calls to `__fastconv_function__`.
OWN_FUNCTIONS: dict[str, Callable[..., Any]] = {"convolve": convolve, "pool": pool, "softmax": softmax}

"""The stand-ins for arrays on which a `forward` is traced.

What has no operator still runs, on the real values. If that can have reached the output, the recording gets a `fault`,
and gives no gradient rather than a wrong one.
"""

from __future__ import annotations

import functools
import inspect
import math
import operator
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from fastconv._core.geometry import Shape
from fastconv.graph import numpy_functions, operators

if TYPE_CHECKING:
    from fastconv.graph.tracing import Recording

_METHODS = ["sum", "mean", "max", "min", "var", "std", "clip", "squeeze", "swapaxes", "ravel", "repeat", "take", "dot"]
_WRITING_FUNCTIONS = (np.copyto, np.put, np.putmask, np.place, np.put_along_axis, np.fill_diagonal)
_signature = functools.cache(inspect.signature)


class _Current(threading.local):
    recording: Recording | None = None


current = _Current()


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function to the items of nested lists, tuples and dicts."""
    if type(value) in (list, tuple):
        return type(value)(_mapped(function, item) for item in value)
    return {key: _mapped(function, item) for key, item in value.items()} if type(value) is dict else function(value)


def _leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    _mapped(found.append, value)
    return found


def _traceable(value: Any) -> Any:
    """A parameter's symbol, or the values of a symbol that is not of the running recording."""
    value = value.__traced__() if hasattr(value, "__traced__") else value
    if isinstance(value, Symbol) and value._recording is not current.recording:
        return value._lend("an array outside its own call")
    return value


def _is_discrete(result: Any) -> bool:
    """Whether a result has no gradient to lose."""
    leaves = _leaves(result)
    return all(isinstance(leaf, int) or (hasattr(leaf, "dtype") and leaf.dtype.kind in "biu") for leaf in leaves)


def _untraced(name: str, function: Callable[..., Any], arguments: Any, options: dict[str, Any]) -> Any:
    """Call a function on the real values."""
    for target in _leaves(options.get("out")):
        if isinstance(target, Symbol):
            target._lend(f"{name} in place", writes=True)
    symbols = [leaf for leaf in _leaves([arguments, options]) if isinstance(leaf, Symbol)]
    arguments, options = _mapped(
        lambda leaf: leaf._lend(None, name) if isinstance(leaf, Symbol) else leaf, [arguments, options]
    )
    result = function(*arguments, **options)
    for symbol in () if _is_discrete(result) else symbols:
        symbol._lend(name)
    return result


def _call(name: str, traced: Any, function: Callable[..., Any], arguments: Any, options: dict[str, Any]) -> Any:
    arguments, options = _mapped(_traceable, [arguments, options])
    leaves = _leaves([arguments, options])
    symbol = next((leaf for leaf in leaves if isinstance(leaf, Symbol)), None)
    if symbol is None:
        return function(*arguments, **options)
    if (
        traced
        and _takes(traced, arguments, options)
        and (result := traced(*arguments, **options)) is not NotImplemented
    ):
        if any(isinstance(leaf, float | np.floating) for leaf in leaves):
            symbol._recording.note_constant()
        return result
    return _untraced(name, function, arguments, options)


def _takes(function: Callable[..., Any], arguments: Any, options: dict[str, Any]) -> bool:
    if "out" in options:
        return False
    try:
        _signature(function).bind(*arguments, **options)
    except TypeError:
        return False
    return True


@functools.cache
def _traced_ufunc(ufunc: np.ufunc) -> Callable[..., Any]:
    return functools.partial(numpy_functions.ufunc, ufunc)


class Symbol(NDArrayOperatorsMixin):
    """Stands for an array. It is no subclass of one, because `np.asarray` would strip that unnoticed."""

    _values: np.ndarray | None = None  # once it has been computed
    _is_parameter = False
    _base: tuple[Symbol, Callable[[np.ndarray], np.ndarray]] | None = None  # if NumPy would have given a view
    _views: tuple[weakref.ref[Symbol], ...] = ()
    _is_lent = False
    _is_forked = False  # several branches of a container read it
    _is_data = False  # it is an input that needs no gradient
    #: For a loss that takes logits: the function of which this is the result, and its input.
    _logits: tuple[str, Symbol] | None = None

    def __init__(self, recording: Recording, number: int, shape: Shape, dtype: np.dtype, is_followed: bool) -> None:
        self._recording, self._number, self.shape, self.dtype = recording, number, shape, dtype
        #: It depends on something whose gradient is wanted.
        self._is_followed = is_followed

    def _record(self, operator: operators.Operator, values: Any, attributes: dict[str, Any]) -> Any:
        return self._recording.record(operator, values, attributes)

    def _viewed_as(self, view: Symbol, function: Callable[[np.ndarray], np.ndarray]) -> Symbol:
        view._base, self._views = (
            (self, function),
            (*(each for each in self._views if each() is not None), weakref.ref(view)),
        )
        return view

    @property
    def _owner(self) -> Symbol:
        return self._base[0]._owner if self._base else self

    def _computed(self, reason: str = "") -> np.ndarray:
        """The values. Those of a view are a view of its base's."""
        if self._values is None:
            self._recording.flush(reason)
        return self._base[1](self._base[0]._computed(reason)) if self._base else self._values  # type: ignore[return-value]

    def _lend(self, operation: str | None, reason: str = "", writes: bool = False) -> np.ndarray:
        """The values, for code that is not traced. An `operation` is one whose result would need a gradient."""
        self._recording.lend(self, operation, operation or reason, writes)
        return self._computed()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        name, is_plain = f"np.{ufunc.__name__}" + f".{method}" * (method != "__call__"), method == "__call__"
        if is_plain and options.keys() == {"out"} and options["out"][0] is self and self._can_be_replaced():
            result = ufunc(*operands)
            fits = result.shape == self.shape and np.can_cast(result.dtype, self.dtype, "same_kind")
            if isinstance(result, Symbol) and fits:
                return self._recording.replace(self, result.astype(self.dtype, copy=False))
        if method == "at" and isinstance(operands[0], Symbol):
            operands[0]._lend(f"{name} in place", writes=True)
        if any(isinstance(each, np.ndarray) for each in options.get("out", ())):
            name += " in place on a plain array"
        traced = _traced_ufunc(ufunc) if is_plain and not options else None
        result = _call(name, traced, getattr(ufunc, method), operands, options)
        return options["out"][0] if len(options.get("out", ())) == 1 else result

    def _can_be_replaced(self) -> bool:
        """Whether an operation in place can make a new value, because nothing else would have seen the change."""
        is_shared = self._base or any(each() is not None for each in self._views) or self._is_lent or self._is_parameter
        return self._recording is current.recording and not is_shared

    def __array_function__(self, function: Callable[..., Any], types: Any, arguments: Any, options: Any) -> Any:
        name = f"np.{function.__name__}"
        if function in _WRITING_FUNCTIONS and arguments and isinstance(arguments[0], Symbol):
            arguments[0]._lend(name, writes=True)
        return _call(name, numpy_functions.FUNCTIONS.get(function), function, arguments, options)

    def __fastconv_function__(self, name: str, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        return _call(f"this form of {name}", numpy_functions.OWN_FUNCTIONS[name], function, arguments, options)

    def __getitem__(self, key: Any) -> Any:
        return _call("this kind of index", numpy_functions.index, operator.getitem, (self, key), {})

    def __setitem__(self, key: Any, value: Any) -> None:
        self._lend("an assignment to elements", writes=True)[key] = value

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, axes[0] if len(axes) == 1 and not isinstance(axes[0], int) else axes or None)

    def flatten(self, order: Any = "C") -> Any:
        return (self.reshape(-1) if order == "C" else np.ravel(self, order)).copy()

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        dtype = np.dtype(dtype)
        if dtype == self.dtype and not copy:
            return self
        is_traced = self._recording is current.recording and dtype.kind in "biuf" and dtype != np.float16
        return operators.cast(self, dtype=dtype) if is_traced else _untraced(".astype", np.array, (self, dtype), {})

    def copy(self, order: str = "C") -> Any:
        return self.astype(self.dtype)

    T = property(lambda self: self.transpose())
    mT = property(lambda self: np.swapaxes(self, -1, -2))
    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: math.prod(self.shape))
    itemsize = property(lambda self: self.dtype.itemsize)
    nbytes = property(lambda self: self.size * self.itemsize)

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return functools.partial(getattr(np, name), self)
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"an array has no attribute {name!r}")
        if not callable(getattr(np.ndarray, name)):
            return _untraced(f".{name}", getattr, (self, name), {})
        return lambda *arguments, **options: _untraced(
            f".{name}", getattr(np.ndarray, name), (self, *arguments), options
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._lend("a function that takes plain arrays, such as np.asarray"), dtype, copy=copy)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __float__(self) -> float:
        return _untraced("float()", float, (self,), {})

    def __int__(self) -> int:
        return _untraced("int()", int, (self,), {})

    def __index__(self) -> int:
        return _untraced("an index", operator.index, (self,), {})

    def __bool__(self) -> bool:
        return _untraced("a test of values", bool, (self,), {})

    def __contains__(self, value: Any) -> bool:
        return _untraced("a test of values", operator.contains, (self, value), {})

    def __repr__(self) -> str:
        return repr(self._computed("printing"))

    def __format__(self, style: str) -> str:
        return format(self._computed("printing"), style)

    def __reduce__(self) -> tuple[object, ...]:
        return operator.getitem, ((self._lend("a copy"),), 0)

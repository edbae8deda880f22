"""Makes SciPy's own functions run on fastconv.

Each function gets new code and stays the same object. So the patch reaches every reference to it, in a module, a
default argument or a `functools.partial`, whenever that was made, and undoing it leaves none behind.
"""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any, Self

import numpy as np

from fastconv import ndimage, signal
from fastconv._core.caches import ForkSafeLock
from fastconv._core.handover import call_unpatched, scipy_module, this_thread

_PLAIN_TYPES = frozenset({np.ndarray, int, float, bool, str, tuple, list, type, type(None)})


def _diverted(*arguments: Any, _diversion: "_Diversion", **keywords: Any) -> Any:
    """This code runs among SciPy's globals, so it must use none."""
    return _diversion.call(arguments, keywords)


def _is_foreign_array(value: Any) -> bool:
    """SciPy decides what kind of array these give. It computes a Dask array, which fastconv would leave lazy."""
    if type(value) in _PLAIN_TYPES or isinstance(value, (np.ndarray, np.generic, type)):
        return False
    is_lazy = hasattr(value, "__dask_graph__") and value.__dask_graph__() is not None
    return is_lazy or hasattr(value, "__dlpack__") or hasattr(value, "__array_namespace__")


class _Diversion:
    """One of SciPy's functions, with ours in its place until `undo`."""

    def __init__(self, function: FunctionType, ours: Callable[..., Any]) -> None:
        self.function, self.ours = function, ours
        self.original = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
        self.original.__kwdefaults__ = function.__kwdefaults__
        self.original.__annotations__ = function.__annotations__

    def apply(self) -> None:
        """The function can be called between any two of these steps."""
        vars(self.function)["__wrapped__"] = self.original  # keeps its signature and its source
        self.function.__kwdefaults__ = (self.original.__kwdefaults__ or {}) | {"_diversion": self}
        self.function.__code__ = _diverted.__code__

    def undo(self) -> None:
        self.function.__code__ = self.original.__code__
        self.function.__kwdefaults__ = self.original.__kwdefaults__
        vars(self.function).pop("__wrapped__", None)

    def call(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if not this_thread.is_in_scipy and not any(map(_is_foreign_array, (*arguments, *keywords.values()))):
            try:
                return self.ours(*arguments, **keywords)
            except MemoryError:
                raise  # unlike a refusal, it may come after a part of the output was written over the input
            except Exception:
                pass
        return call_unpatched(self.original, *arguments, **keywords)


def _find_diversions() -> list[_Diversion]:
    diversions = []
    for name, ours in (("ndimage", ndimage), ("signal", signal)):
        theirs = scipy_module(name, "the functions that patch_scipy replaces")
        for function_name in ours.__all__:
            function = inspect.unwrap(getattr(theirs, function_name))
            # A mock, or whatever else a program has put there, is left alone.
            if isinstance(function, FunctionType) and function.__module__.startswith(f"scipy.{name}."):
                diversions.append(_Diversion(function, getattr(ours, function_name)))
    return diversions


_lock = ForkSafeLock()
_patches: set["ScipyPatch"] = set()
_diversions: list[_Diversion] = []


class ScipyPatch:
    """What `patch_scipy` returns. SciPy is patched as long as any of these has not been undone."""

    def __init__(self) -> None:
        self.__enter__()

    def __enter__(self) -> Self:
        with _lock:
            if not _diversions:
                _diversions.extend(_find_diversions())
            for diversion in _diversions:
                diversion.apply()
            _patches.add(self)
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def undo(self) -> None:
        """Take this patch back. Doing so again changes nothing."""
        with _lock:
            _patches.discard(self)
            if not _patches:
                for diversion in _diversions:
                    diversion.undo()
                _diversions.clear()


def patch_scipy() -> ScipyPatch:
    """Make calls of `scipy.ndimage` and `scipy.signal` run on fastconv, in every module and thread of this process.

    It also reaches modules that were imported earlier. A call that fastconv would refuse goes to SciPy.

    Returns
    -------
    ScipyPatch
        Its ``undo()`` takes the patch back, and so does the end of a ``with`` block on it. Patches nest.

    Examples
    --------
    >>> with patch_scipy():
    ...     from scipy.ndimage import uniform_filter1d
    ...     uniform_filter1d([np.nan, 3, 6, 9, 9], 3)
    array([nan, nan,  6.,  8.,  9.])
    """
    return ScipyPatch()

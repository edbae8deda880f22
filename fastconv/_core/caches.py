"""Caches that are capped in bytes, and locks that a forked child does not wait on for ever."""

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np

from fastconv._core import system

_Result = TypeVar("_Result")

_ENTRY_BYTES = 256  # what a cache itself spends on an entry


class ForkSafeLock:
    """A re-entrant lock for ``with`` blocks. A forked child finds it free if another thread held it.

    What it guards must therefore be usable at every step. A copy or a pickle of it is a new lock.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()

    def __reduce__(self) -> tuple[object, ...]:
        return ForkSafeLock, ()


_locks: weakref.WeakSet[ForkSafeLock] = weakref.WeakSet()


def _free_locks_of_lost_threads() -> None:
    for lock in _locks:
        if lock._lock.acquire(blocking=False):
            lock._lock.release()
        else:
            lock._lock = threading.RLock()


system.at_fork(after_in_child=_free_locks_of_lost_threads)


class cached_property(Generic[_Result]):
    """Like `functools.cached_property`, whose lock in Python 3.11 is not safe to fork.

    Threads that ask at once may each compute the value. All of them get the first to be stored.
    """

    def __init__(self, compute: Callable[[Any], _Result]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> _Result:
        if instance is None:
            return self  # type: ignore[return-value]
        return vars(instance).setdefault(self._compute.__name__, self._compute(instance))


def held_bytes(value: object) -> int:
    """The memory that arrays, containers of them, and objects with an `nbytes` keep alive."""
    if isinstance(value, np.ndarray):
        return value.base.nbytes if isinstance(value.base, np.ndarray) else value.nbytes
    if isinstance(value, tuple | list | dict):
        return sys.getsizeof(value) + sum(map(held_bytes, value.items() if isinstance(value, dict) else value))
    size = getattr(value, "nbytes", None)
    return size if isinstance(size, int) else sys.getsizeof(value)


class _TooLargeToKeep(Exception):
    """Carries a result past `lru_cache`, which keeps whatever is returned."""


def capped_cache(most_bytes: int = 16 << 20) -> Callable[[Callable[..., _Result]], Callable[..., _Result]]:
    """Cache a function of hashable, positional arguments, keeping up to `most_bytes` of arguments and results.

    Sizes are those of `held_bytes`. A full cache is emptied, and a result that alone would fill it is not kept.
    As with `functools.lru_cache`, 1 and 1.0 are told apart unless nested, and `cache_clear` empties it.
    """

    def decorate(function: Callable[..., _Result]) -> Callable[..., _Result]:
        kept_bytes, lock = 0, ForkSafeLock()

        @functools.lru_cache(maxsize=None, typed=True)
        def cached(*arguments: object) -> _Result:
            nonlocal kept_bytes
            result = function(*arguments)
            size = _ENTRY_BYTES + held_bytes(arguments) + held_bytes(result)
            if size > most_bytes:
                raise _TooLargeToKeep(result)
            with lock:
                if kept_bytes + size > most_bytes:
                    clear()
                kept_bytes += size
            return result

        def clear() -> None:
            nonlocal kept_bytes
            with lock:
                cached.cache_clear()
                kept_bytes = 0

        @functools.wraps(function)
        def lookup(*arguments: object) -> _Result:
            try:
                return cached(*arguments)
            except _TooLargeToKeep as carrier:
                return carrier.args[0]

        lookup.cache_clear = clear  # type: ignore[attr-defined]
        return lookup

    return decorate

"""Lets a filter repeat a call without its checks and choices, which take longer than a small image does."""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from fastconv._core import runtime
from fastconv._core.replay import BoundKernel

_Function = TypeVar("_Function", bound=Callable[..., Any])
_MOST_STEPS = 4
_Entry = tuple[BoundKernel | None, float, np.ndarray | None]


class _Log(threading.local):
    """What the stencil has done in the call that this thread is making."""

    steps: list[_Entry] | None = None


_log = _Log()


def note(step: BoundKernel | None, cycles: float = 0, weights: np.ndarray | None = None) -> None:
    """Say that a step ran. None stands for work that depends on the arrays' values, or that NumPy does."""
    if _log.steps is not None and len(_log.steps) <= _MOST_STEPS:
        _log.steps.append((step, cycles, weights))


def repeatable(function: _Function) -> _Function:
    """For a function whose first argument is the input, and whose second may be the weights."""
    replays = runtime.replays()

    @functools.wraps(function)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        count = 2 if len(arguments) > 1 and type(arguments[1]) is np.ndarray else 1
        arrays, key = arguments[:count], (arguments[count:], *keywords.items())
        result = replays.repeat(arrays, key)
        if result is not None:
            return result
        steps: list[_Entry] = []
        _log.steps = steps
        try:
            result = function(*arguments, **keywords)
        finally:
            _log.steps = None
        if 0 < len(steps) <= _MOST_STEPS and type(result) is np.ndarray and result.dtype.kind != "c":
            compiled, cycles, (weights, *_) = zip(*steps, strict=True)
            # Weights that are no argument follow from the others, as a named kernel does. An array that is not the
            # weights, such as one of sigmas, would be ignored from now on.
            if count == 1 or weights is not None:
                fixed = (weights,) if count == 1 else ()
                is_small = max(cycles) < runtime.FEWEST_SHARED_CYCLES
                replays.record(arrays, key, result, list(compiled), is_small, fixed)
        return result

    return cast(_Function, wrapper)

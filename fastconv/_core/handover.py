"""Hands SciPy the names and the cases that `fastconv.signal` and `fastconv.ndimage` do not speed up."""

import importlib
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any


class _ThisThread(threading.local):
    is_in_scipy = False  # so `patch_scipy` must send nothing back


this_thread = _ThisThread()


def scipy_module(module: str, wanted: str) -> ModuleType:
    """`scipy.signal` or `scipy.ndimage`, or an error that says what was `wanted` of it."""
    try:
        return importlib.import_module(f"scipy.{module}")
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "scipy":
            raise
        message = f"fastconv.{module} leaves {wanted} to SciPy, which is not installed; run `pip install scipy`"
        raise ModuleNotFoundError(message, name="scipy") from None


def scipy_attribute(module: str, name: str) -> Any:
    """For a module's `__getattr__`."""
    if not name.startswith("_") and hasattr(theirs := scipy_module(module, repr(name)), name):
        return getattr(theirs, name)
    raise AttributeError(f"module 'fastconv.{module}' has no attribute {name!r}")


def call_unpatched(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Call one of SciPy's functions so that SciPy does all its work, even under `patch_scipy`."""
    previous = this_thread.is_in_scipy
    try:
        this_thread.is_in_scipy = True
        return function(*arguments, **keywords)
    finally:
        this_thread.is_in_scipy = previous


def hand_over(function: str, case: str, /, *arguments: Any, **keywords: Any) -> Any:
    """Call a function such as "signal.lfilter" in SciPy, for a `case` such as "an IIR filter"."""
    module, name = function.split(".")
    return call_unpatched(getattr(scipy_module(module, f"{name} with {case}"), name), *arguments, **keywords)

"""Cases that fastconv and SciPy run by one and the same call: FIR filters, and scikit-image with the patch or not."""

import importlib
import weakref
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

import fastconv
from fastconv.bench.cases import Case, Ways


def fir_call(case: Case, signal: ModuleType) -> Callable[[], Any]:
    """`signal` is fastconv's or SciPy's."""
    name, (input, *taps) = case.function.removeprefix("signal."), case.arrays()
    denominator = [np.ones(1, case.precision)] if name in ("lfilter", "filtfilt") else []
    return partial(getattr(signal, name), *taps, *denominator, input, **case.keywords)


def skimage_call(case: Case) -> Callable[[], Any]:
    """``kernel=`` gives a footprint. A metric compares the picture with itself, moved by a row."""
    module, _, name = case.function.rpartition(".")
    image, *kernels = case.arrays()
    others = [np.roll(image, 1, 0)] if module == "skimage.metrics" else [kernel > 0 for kernel in kernels]
    return partial(getattr(importlib.import_module(module), name), image, *others, **case.keywords)


def patched(call: Callable[[], Any]) -> Ways:
    """A program patches SciPy once, so that is not timed. The patch lasts as long as the call exists."""
    weakref.finalize(call, fastconv.patch_scipy().undo)
    return {"": call}

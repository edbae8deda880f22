"""Direct sums on the compiled stencil."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastconv._core.replay import BoundKernel, note
from fastconv._core.runtime import threads_for
from fastconv._core.shared import DECLINED, DONE, OVERFLOWED, SCIPY
from fastconv.filters._factors import Division
from fastconv.filters._numbers import DoesNotFitError
from fastconv.filters._window import AxisFilter, Rules, Window

_TAPS_PER_ELEMENT_MOVED = 12  # reading and writing an element costs as much as this many taps
#: A job of some microseconds takes so many times its sums' cycles, with its borders and the start of each row.
SHORT_JOB_FACTOR = 2


def direct_cycles(module: Any, count: int, taps: float) -> float:
    """However few the outputs, a block of them is summed."""
    return (count + 8 * module.lanes) * (taps + _TAPS_PER_ELEMENT_MOVED) * 0.6 / module.lanes


def _is_done(step: BoundKernel | None) -> bool:
    outcome = step() if step else DECLINED
    if outcome == OVERFLOWED:
        raise DoesNotFitError
    return outcome == DONE


def run_dense(
    module: Any,
    input: np.ndarray,
    weights: np.ndarray,
    out: np.ndarray,
    window: Window,
    rules: Rules,
    division: Division | None = None,
    declines_products: bool = False,
) -> bool:
    """Returns False if the stencil cannot take these arrays or weights."""
    cycles = SHORT_JOB_FACTOR * direct_cycles(module, out.size, weights.size)
    step = module.bind(input, weights, out, window, rules, threads_for(cycles), division, declines_products)
    is_done = _is_done(step)
    if is_done:
        note(step, cycles, weights)
    return is_done


def run_passes(
    module: Any,
    input: np.ndarray,
    passes: Sequence[AxisFilter],
    out: np.ndarray,
    rules: Rules,
    method: int = SCIPY,
    rounds_each_pass: bool = False,
    division: Division | None = None,
) -> bool:
    """Run one or two passes through the cache. Returns False if the stencil cannot."""
    taps = sum(len(step.weights) for step in passes)
    cycles = SHORT_JOB_FACTOR * direct_cycles(module, out.size, 1.5 * taps)
    step = module.bind_passes(input, tuple(passes), out, method, rules, rounds_each_pass, threads_for(cycles), division)
    is_done = _is_done(step)
    if is_done:
        note(step, cycles)
    return is_done

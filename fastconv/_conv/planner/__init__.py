"""Chooses an algorithm and its block sizes, from a model of the cycles that one core would spend.

What fixes the order of a sum depends on the shapes and the instruction set alone. The thread count and the memory
order only change how the outputs are cut into tasks.
"""

from fastconv._conv.planner import direct, scatter, winograd
from fastconv._conv.planner.model import Choice, Setting
from fastconv._core.geometry import LayerShape as Layer

__all__ = ["ALGORITHMS", "Choice", "Setting", "choose", "scatter"]

ALGORITHMS = ("auto", "direct", "im2col", "winograd", "fft")
# Below this many cycles, Winograd could not repay the time it takes to plan it.
_FEWEST_CYCLES_FOR_WINOGRAD = 30_000
# With fewer, the guard of _native/winograd/gradient.pxi is so strict that it nearly always gives up.
_FEWEST_GRADIENT_CHANNELS = 16


def choose(layer: Layer, setting: Setting, algorithm: str, gradient: bool) -> Choice:
    """The cheapest way for the compiled kernels to run a layer or its weight gradient.

    Where a forced Winograd has no tile, as for a stride phase of one tap, it gives direct sums.
    """
    plan_direct = direct.plan_gradient if gradient else direct.plan_forward
    best = plan_direct(layer, setting, algorithm == "im2col")
    is_too_narrow = gradient and min(layer.inputs, layer.outputs) < _FEWEST_GRADIENT_CHANNELS
    is_worth_trying = best.cycles > _FEWEST_CYCLES_FOR_WINOGRAD and not is_too_narrow
    if algorithm == "winograd" or (algorithm == "auto" and is_worth_trying):
        tiled = winograd.plan(layer, setting, gradient)
        if tiled and (algorithm == "winograd" or tiled.cycles < 0.93 * best.cycles):
            fallback = best if gradient else direct.plan_redo(layer, setting)
            return tiled._replace(box=fallback.box, fallback=fallback)
    return best

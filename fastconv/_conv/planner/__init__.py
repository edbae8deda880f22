"""Chooses an algorithm and its block sizes, from a model of the cycles that one core would spend.

What fixes the order of a sum depends on the shapes and the instruction set alone. The thread count, the memory
order and the size of the cache only change how the outputs are cut into tasks.
"""

from fastconv._conv.planner import scatter
from fastconv._conv.planner.model import Choice
from fastconv._conv.planner.search import choose

__all__ = ["ALGORITHMS", "Choice", "choose", "scatter"]

ALGORITHMS = ("auto", "direct", "im2col", "winograd", "fft")

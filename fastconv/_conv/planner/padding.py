"""Along how many axes channel vectors should leave out the taps that lie on zero padding."""

import collections
import itertools
import math

from fastconv._conv.planner.model import Setting, product_cycles
from fastconv._core.geometry import Axis, divide_up, fit_box
from fastconv._core.geometry import LayerShape as Layer
from fastconv._core.shared import MOST_BLOCKS, MOST_DEPTH, MOST_UNCARRIED

POSITIONS = 400  # in a box, so that the blocks at its edges still fill register tiles
_MOST_EDGE_OUTPUTS = 256
_CYCLES_PER_BLOCK = 100


def _runs(axis: Axis) -> list[tuple[int, int]]:
    """The length of each run of outputs that keep the same taps, and how many they keep. Empty if some keep none."""
    first = min(max(divide_up(axis.before, axis.stride), 0), axis.output)
    stop = min(max((axis.input + axis.before - axis.reach) // axis.stride + 1, first), axis.output)
    if first + axis.output - stop > _MOST_EDGE_OUTPUTS:
        return []
    starts = (output * axis.stride - axis.before for output in (*range(first), *range(stop, axis.output)))
    lengths = collections.Counter(
        (max(divide_up(-start, axis.dilation), 0), min(divide_up(axis.input - start, axis.dilation), axis.kernel))
        for start in starts
    )
    lengths[0, axis.kernel] += stop - first
    runs = [(length, last - start) for (start, last), length in lengths.items() if length]
    return runs if all(taps > 0 for _, taps in runs) else []


def skipping(layer: Layer, setting: Setting, vectors: int, chunk: int) -> tuple[float, int]:
    """What remains of the products' time, and the `skipped_axes` that leave so little."""
    found = [(1.0, 0)]
    if layer.border != "zeros" or not 1 < layer.taps <= MOST_DEPTH or layer.inputs * layer.taps > MOST_UNCARRIED:
        return found[0]
    box, runs = fit_box(layer.size, POSITIONS), [[(axis.output, axis.kernel)] for axis in layer.axes]
    whole = math.prod(layer.size) * product_cycles(setting.machine, 48, vectors, chunk * layer.taps) / 48
    for number in (1, 2, 3):
        runs[number] = _runs(layer.axes[number])
        if not 0 < math.prod(map(len, runs)) <= MOST_BLOCKS:
            break
        cycles = 0.0
        for block in itertools.product(*runs):
            lengths, taps = zip(*block, strict=True)
            rows = math.prod(map(min, lengths, box))
            cycles += (
                math.prod(lengths)
                / rows
                * (product_cycles(setting.machine, rows, vectors, chunk * math.prod(taps)) + _CYCLES_PER_BLOCK)
            )
        found.append((1.04 * cycles / whole, number))
    return min(found)

"""What a plan depends on, and what it consists of."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fastconv._core.geometry import LayerShape as Layer
from fastconv._core.geometry import divide_up, even_split
from fastconv._core.machine import FITTED_CACHE_BYTES, Machine
from fastconv._core.shared import PANEL_BYTES, WINOGRAD

KEPT_BYTES = 5 * FITTED_CACHE_BYTES // 2  # of weights that each thread prepares for itself
PARTIAL_SUM_BYTES = 8 << 20  # for all partitions of a weight gradient


class Setting(NamedTuple):
    """Everything but the layer that a plan depends on."""

    machine: Machine
    itemsize: int
    threads: int
    interleaved: bool  # the arrays are channels-last in memory
    reused: bool = False  # the weights are prepared once for many calls
    cold: bool = False  # other work pushes them out of the caches between calls
    finite: bool = False  # the weights are known to be

    @property
    def lanes(self) -> int:
        return self.machine.vector_bytes // self.itemsize

    def vectors(self, channels: int) -> int:
        return divide_up(channels, self.lanes)

    def panel(self, columns: int) -> int:
        return even_split(columns, PANEL_BYTES // self.itemsize, self.lanes)


class Choice(NamedTuple):
    """The fields of `Plan` in _native/conv/plan.pxd that the planner sets, and the cycles that it expects."""

    cycles: float
    method: int
    stage: int
    box: Sequence[int]
    panel: int
    chunk: int
    unfold: bool = False
    tile_outputs: Sequence[int] = (1, 1, 1, 1)
    tile_taps: Sequence[int] = (1, 1, 1, 1)
    block: int = 1
    partitions: int = 1
    keeps: bool = False
    joins_rows: bool = False
    skips_zeros: bool = False
    skipped_axes: int = 0
    source_box: Sequence[int] = (1, 1, 1, 1)
    spacing: int = 1
    fallback: "Choice | None" = None

    @property
    def algorithm(self) -> str:
        return "winograd" if self.method == WINOGRAD else "im2col" if self.unfold else "direct"

    @property
    def detail(self) -> str:
        if self.method != WINOGRAD:
            return ("channel vectors", "pixel vectors", "group vectors", "", "scatter")[self.method]
        tiled = [pair for pair in zip(self.tile_outputs, self.tile_taps, strict=True) if pair != (1, 1)]
        outputs, taps = ("x".join(map(str, sizes)) for sizes in zip(*tiled, strict=True))
        return f"F({outputs}, {taps})"


def product_cycles(machine: Machine, rows: int, vectors: int, depth: int) -> float:
    """One product of the micro-kernel, whose latency holds back a tile of few sums."""
    tiles = divide_up(rows, machine.tile_rows) * divide_up(vectors, machine.tile_vectors)
    step = max(rows * vectors / machine.multiply_adds, machine.latency * tiles)
    return step * depth + machine.costs.register_tile * tiles + rows * vectors


def packing_cycles(layer: Layer, setting: Setting) -> float:
    """For a vector of weights. A stride phase picks its taps one by one from among the others'."""
    phases = math.prod(abs(placement.tap_step) for placement in layer.placements)
    return setting.machine.costs.pack + setting.machine.costs.pack_phase * min(phases, 16) * (phases > 1)


def partitions_for(cycles: float, pieces: int, tasks: int, weight_bytes: int) -> int:
    """Into how many parts to cut a weight gradient's sum, which has `pieces` terms and `tasks` without cutting.

    It cannot depend on the threads, so it aims at enough tasks for a large machine, where each is long enough to repay
    storing and adding its copy of the gradient.
    """
    affordable = int(cycles / (100_000 * tasks + 6 * weight_bytes))
    most = min(pieces, divide_up(256, tasks), PARTIAL_SUM_BYTES // weight_bytes, max(affordable, divide_up(4, tasks)))
    if cycles < 50_000 or most < 2:
        return 1
    return most - most % 2


def chunk_for_threads(inputs: int, chunk: int, tasks: int, setting: Setting) -> int:
    """Cut a weight gradient's input channels until every thread has a task. That changes the order of no sum."""
    if tasks >= setting.threads:
        return chunk
    chunks = divide_up(inputs, chunk) * divide_up(setting.threads, tasks)
    return min(chunk, max(divide_up(inputs, chunks), setting.lanes // 2))

"""What a plan consists of, and the machine that plans are made for."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fastconv._core.geometry import LayerShape as Layer
from fastconv._core.geometry import divide_up, even_split
from fastconv._core.shared import PANEL_BYTES, WINOGRAD

CACHE_BYTES = 1 << 20  # a core's second-level cache
KEPT_BYTES = 5 * CACHE_BYTES // 2  # of weights that each thread prepares for itself
PARTIAL_SUM_BYTES = 8 << 20  # for all partitions of a weight gradient


class Cost:
    """Cycles for each unit of work besides the products, fitted to timings of random layers on AVX-512."""

    pack = 9.0  # a vector of weights
    unpack = 4.0  # a vector of a weight gradient
    load = 5.5  # a vector of a direct patch
    store = 1.0  # a vector of direct outputs
    cold = 9.0  # a vector of weights from memory, unless products hide it
    reread = 0.5  # a vector of transformed weights from the shared cache
    spread = 3.8  # a vector at one point, for each transformed axis
    gather = 3.1
    evaluate = 2.0
    scatter = 2.5  # a vector of products
    task = 1500.0
    cell = 4.0  # finding one cell of a tile
    tile = 100.0  # setting up and guarding a tile
    winograd_product = 1.09  # relative to a direct one, whose operands stay in nearer caches
    gradient_product = 1.1


class Setting(NamedTuple):
    """Everything but the layer that a plan depends on."""

    lanes: int
    itemsize: int
    threads: int
    interleaved: bool  # the arrays are channels-last in memory
    reused: bool = False  # the weights are prepared once for many calls
    cold: bool = False  # other work pushes them out of the caches between calls
    finite: bool = False  # the weights are known to be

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


def product_cycles(rows: int, vectors: int, depth: int) -> float:
    """One product of the micro-kernel: two multiply-adds a cycle, unless loads or their latency hold it back."""
    tiles = divide_up(rows, 6) * divide_up(vectors, 4)
    return max(rows * vectors / 2, 4.5 * tiles) * depth + 20 * tiles + rows * vectors


def packing_cycles(layer: Layer) -> float:
    """For a vector of weights. A stride phase picks its taps one by one from among the others'."""
    phases = math.prod(abs(placement.tap_step) for placement in layer.placements)
    return Cost.pack + 3 * min(phases, 16) * (phases > 1)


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

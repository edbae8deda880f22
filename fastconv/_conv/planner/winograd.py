"""Plans for Winograd: a tile for each axis, within the accuracy promise, and how the weights are transformed."""

import itertools
import math
from typing import NamedTuple

from fastconv._conv.planner.model import (
    KEPT_BYTES,
    Choice,
    Setting,
    chunk_for_threads,
    packing_cycles,
    partitions_for,
    product_cycles,
)
from fastconv._core.geometry import Axis, divide_up, even_split
from fastconv._core.geometry import LayerShape as Layer
from fastconv._core.machine import FITTED_CACHE_BYTES
from fastconv._core.shared import (
    MOST_INTERLEAVED,
    MOST_POINTS,
    MOST_REACH,
    MOST_SEGMENTS,
    PACKED,
    RAW,
    TRANSFORMED,
    WINOGRAD,
)

_MOST_INPUT_BYTES = 9 << 19  # of transformed tiles in a block

# How much one axis multiplies the rounding error, by the tile's (outputs, taps). Measured on Gaussian data.
_GROWTH = {
    (1, 1): 1.0,
    (2, 3): 1.5, (3, 2): 1.4,
    (2, 5): 2.1, (3, 4): 2.4, (4, 3): 3.0, (5, 2): 3.4,
    (2, 7): 4.8, (3, 6): 4.7, (4, 5): 5.5, (5, 4): 5.3, (6, 3): 6.5, (7, 2): 7.0,
}  # fmt: skip
# The error is about growth * sqrt(additions + 8) roundings of the largest result. So many make half the promised bound.
_MOST_ROUNDINGS = {4: 205, 8: 1000}


class _Tile(NamedTuple):
    outputs: int
    taps: int
    points: int
    segments: int
    along: int  # tiles along the axis
    spacing: int


def _tiles(axis: Axis) -> list[_Tile]:
    """The few tiles that need the fewest multiplications along an axis, and the plain sum."""
    unit = math.gcd(axis.stride, axis.dilation)
    spacing, tap_spacing = axis.dilation // unit, axis.stride // unit
    tiles = []
    for outputs, taps in _GROWTH:
        points, span = outputs + taps - 1, taps * tap_spacing
        if 1 < taps <= divide_up(axis.kernel, tap_spacing) and axis.kernel + points * tap_spacing <= MOST_REACH:
            segments = axis.kernel // span * tap_spacing + min(axis.kernel % span, tap_spacing)
            count = axis.output // (outputs * spacing) * spacing + min(axis.output % (outputs * spacing), spacing)
            tiles.append(_Tile(outputs, taps, points, segments, count, spacing))
    tiles.sort(key=lambda tile: tile.points * tile.segments * tile.along)
    by_points = {tile.points: tile for tile in reversed(tiles) if axis.kernel > 1}
    return [_Tile(1, 1, 1, axis.kernel, axis.output, 1)] * (axis.kernel < MOST_REACH) + list(by_points.values())


class _Tiling:
    """A tile for each axis, and what its transforms cost for each vector of channels."""

    def __init__(self, tiles: tuple[_Tile, ...]) -> None:
        self.outputs, self.taps, points, segments, counts, spacings = zip(*tiles, strict=True)
        # Tiles whose outputs alternate along the row stay in one block.
        self.multiple = spacings[-1] if spacings[-1] <= MOST_INTERLEAVED else 1
        self.row = divide_up(counts[-1], self.multiple) * self.multiple
        self.points, self.segments = math.prod(points), math.prod(segments)
        self.count = math.prod(counts[:-1]) * self.row
        self.sweeps = self.points * sum(max(count / 6, 1) for count in points if count > 1)

    def most_additions(self, results: int, setting: Setting, gradient: bool) -> float:
        """How many additions in a row a product's sums can take. The largest of few results may be small by chance."""
        pairs = zip(self.taps, self.outputs, strict=True) if gradient else zip(self.outputs, self.taps, strict=True)
        roundings = _MOST_ROUNDINGS[setting.itemsize] * (1 if results >= 4096 else 0.6)
        return (roundings / math.prod(_GROWTH[pair] for pair in pairs)) ** 2 - 8

    def transform_cycles(self, per_point: float, channels: int, setting: Setting) -> float:
        return (
            per_point * self.sweeps * setting.vectors(channels)
            + setting.machine.costs.winograd_point * self.points
            + setting.machine.costs.winograd_tile
        )

    def block(self, wanted: float, row_bytes: int, threads: int = 2) -> int:
        most = min(int(wanted), _MOST_INPUT_BYTES // (self.points * row_bytes) // (1 + (self.points >= 64)))
        # Whole rows of tiles are read in long runs; otherwise whole register tiles matter most.
        multiple = self.row if self.row <= most else math.lcm(6, self.multiple)
        return even_split(
            self.count, most, multiple if multiple <= most < self.count / (4 * max(threads, 2)) else self.multiple
        )


def plan(layer: Layer, setting: Setting, gradient: bool) -> Choice | None:
    """The cheapest accurate tiling, if there is one."""
    choices = []
    for tiles in itertools.product(*map(_tiles, layer.axes)):
        tiling = _Tiling(tiles)
        if (
            1 < tiling.points <= MOST_POINTS
            and not {4, 8} <= {tile.points for tile in tiles}
            and tiling.segments <= MOST_SEGMENTS
            and tiling.points * tiling.segments * layer.inputs * setting.itemsize * 4 <= _MOST_INPUT_BYTES
        ):
            choices.append((_plan_gradient if gradient else _plan_forward)(layer, setting, tiling))
    return min(filter(None, choices), key=lambda choice: choice.cycles, default=None)


def _plan_forward(layer: Layer, setting: Setting, tiling: _Tiling) -> Choice | None:
    panel, depth = setting.panel(layer.columns), layer.inputs * tiling.segments
    panels, vectors = divide_up(layer.columns, panel), setting.vectors(layer.columns)
    additions = tiling.most_additions(math.prod(layer.output_shape), setting, False)
    chunks = (even_split(layer.inputs, most // tiling.segments) for most in (128, 64, 32))
    chunk = next((count for count in chunks if count * tiling.segments + layer.inputs / count <= additions), 0)
    if not chunk:
        return None
    row_bytes = (depth + panel) * setting.itemsize
    cycles = (
        product_cycles(setting.machine, tiling.count, vectors, chunk * tiling.segments)
        * tiling.points
        * divide_up(layer.inputs, chunk)
    )
    cycles *= setting.machine.costs.winograd_product
    hidden = 0.7 * cycles
    cycles += (
        tiling.count * tiling.segments * tiling.transform_cycles(setting.machine.costs.spread, layer.inputs, setting)
    )
    cycles += tiling.count * panels * tiling.transform_cycles(setting.machine.costs.gather, panel, setting)

    weight_vectors = tiling.points * depth * vectors
    weight_bytes = weight_vectors * setting.lanes * setting.itemsize * layer.groups
    transforming = (
        setting.machine.costs.evaluate * depth * vectors * tiling.sweeps * (1 if max(tiling.taps) <= 3 else 2)
    )
    packing = (
        layer.inputs
        * layer.taps
        * vectors
        * (setting.machine.costs.fetch * setting.cold if setting.reused else packing_cycles(layer, setting))
    )
    is_cached = weight_bytes < 0.7 * FITTED_CACHE_BYTES
    wanted = 24 if is_cached else 48 if weight_bytes < FITTED_CACHE_BYTES else 128
    blocks = divide_up(tiling.count, tiling.block(wanted, row_bytes))
    # Small weights are transformed once by each thread, and large ones again for each block, a chunk at a time.
    keeps = weight_bytes <= KEPT_BYTES and blocks > 2
    stage, for_weights = PACKED if setting.reused else RAW, (transforming + packing) * (2 if keeps else blocks)
    for_weights += weight_vectors * blocks * setting.machine.costs.reread * (not is_cached)
    reading = weight_vectors * blocks * setting.machine.costs.reread * (not is_cached)
    if setting.cold:
        reading += max(
            weight_vectors * setting.machine.costs.fetch - hidden, weight_vectors * setting.machine.costs.fetch / 4
        )
    if setting.reused and reading < for_weights:
        stage, for_weights, keeps = TRANSFORMED, reading, False

    if setting.threads > 1:
        # Few tasks must come out even among the threads. Cutting between panels repeats the inputs' transform.
        per_block = layer.groups * panels
        if setting.threads > 2 and (keeps or stage == TRANSFORMED):
            # More blocks cost little where the weights are not transformed again for each.
            blocks = max(blocks, min(divide_up(2 * setting.threads, per_block), tiling.count // 12))
        if setting.cold and stage == TRANSFORMED and tiling.count >= 24 * setting.threads:
            # In a network, a thread that keeps to its tiles finds its input in its own cache.
            blocks = divide_up(blocks, setting.threads) * setting.threads
        while blocks * per_block < 8 * setting.threads and blocks * per_block % setting.threads:
            blocks += 1
        blocks += 1 < blocks < 4 * setting.threads and blocks % setting.threads == setting.threads - 1
        wanted = max(divide_up(tiling.count, blocks * tiling.multiple) * tiling.multiple, 4)
    block = tiling.block(wanted, row_bytes, setting.threads)
    cycles = (cycles + for_weights) * layer.groups
    return Choice(cycles, WINOGRAD, stage, (), panel, chunk, False, tiling.outputs, tiling.taps, block, keeps=keeps)


def _plan_gradient(layer: Layer, setting: Setting, tiling: _Tiling) -> Choice | None:
    panel = setting.panel(layer.outputs)
    per_input = tiling.points * tiling.segments * panel * setting.itemsize
    most = max(1.2 * FITTED_CACHE_BYTES / per_input, 1)
    chunk = min(even_split(layer.inputs, int(most), setting.lanes if most >= setting.lanes else 1), layer.inputs)
    depth = chunk * tiling.segments
    tasks = layer.groups * divide_up(layer.outputs, panel) * divide_up(layer.inputs, chunk)
    weight_bytes = layer.groups * layer.inputs * layer.taps * layer.outputs * setting.itemsize
    additions = tiling.most_additions(weight_bytes // setting.itemsize, setting, True)
    wanted = min(32 if chunk * per_input < 0.6 * FITTED_CACHE_BYTES else 64, max(0.7 * additions, 16))
    block = tiling.block(wanted, (depth + panel) * setting.itemsize)
    blocks = divide_up(tiling.count, block)
    per_block = tiling.points * product_cycles(setting.machine, depth, setting.vectors(panel), tiling.count // blocks)
    per_tile = tiling.segments * tiling.transform_cycles(setting.machine.costs.spread, chunk, setting)
    per_tile += tiling.transform_cycles(setting.machine.costs.spread, panel, setting)
    cycles = tasks * (blocks * per_block * setting.machine.costs.winograd_product + tiling.count * per_tile)
    finishing = tasks * depth * tiling.transform_cycles(setting.machine.costs.gather, panel, setting)
    partitions = partitions_for(cycles, min(blocks, max(int(cycles / finishing / 16), 2)), tasks, weight_bytes)
    if block + blocks / partitions + partitions > additions:
        return None
    cycles += finishing * partitions + setting.machine.costs.unpack * weight_bytes / (setting.lanes * setting.itemsize)
    chunk = chunk_for_threads(layer.inputs, chunk, tasks * partitions, setting)
    return Choice(cycles, WINOGRAD, RAW, (), panel, chunk, False, tiling.outputs, tiling.taps, block, partitions)

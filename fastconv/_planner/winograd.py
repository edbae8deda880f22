"""Plans for Winograd: a tile for each axis, within the accuracy promise, and how the weights are transformed."""

import itertools
import math
from typing import NamedTuple

from fastconv._geometry import Axis, Layer, divide_up, even_split
from fastconv._planner.model import (
    CACHE_BYTES,
    PACKED,
    RAW,
    TRANSFORMED,
    WINOGRAD,
    Choice,
    Setting,
    partitions_for,
    product_cycles,
)

# The tables of _native/transforms.pxi and _native/tiling.pxi.
_MOST_POINTS, _MOST_SEGMENTS, _MOST_REACH, _MOST_INTERLEAVED = 216, 64, 192, 8
_MOST_INPUT_BYTES = 3 << 20  # of transformed tiles in a block

# How much one axis multiplies the rounding error, by the tile's (outputs, taps).
_GROWTH = {
    (1, 1): 1.0,
    (2, 3): 1.5, (3, 2): 1.6,
    (2, 5): 2.8, (3, 4): 2.9, (4, 3): 3.0, (5, 2): 3.3,
    (2, 7): 5.0, (3, 6): 5.5, (4, 5): 6.2, (5, 4): 7.5, (6, 3): 8.7,
}  # fmt: skip
_MOST_GROWTH = {4: 40, 8: 150}


class _Tile(NamedTuple):
    outputs: int
    taps: int
    points: int
    segments: int
    count: int
    spacing: int


def _tiles(axis: Axis) -> list[_Tile]:
    """The few tiles that need the fewest multiplications along an axis, and the plain sum."""
    unit = math.gcd(axis.stride, axis.dilation)
    spacing, tap_spacing = axis.dilation // unit, axis.stride // unit
    tiles = []
    for outputs, taps in _GROWTH:
        points, span = outputs + taps - 1, taps * tap_spacing
        if 1 < taps <= divide_up(axis.kernel, tap_spacing) + 1 and axis.kernel + points * tap_spacing <= _MOST_REACH:
            segments = axis.kernel // span * tap_spacing + min(axis.kernel % span, tap_spacing)
            count = axis.output // (outputs * spacing) * spacing + min(axis.output % (outputs * spacing), spacing)
            tiles.append(_Tile(outputs, taps, points, segments, count, spacing))
    tiles.sort(key=lambda tile: tile.points * tile.segments * tile.count)
    by_points = {tile.points: tile for tile in reversed(tiles) if axis.kernel > 1}
    return [_Tile(1, 1, 1, axis.kernel, axis.output, 1)] * (axis.kernel < _MOST_REACH) + list(by_points.values())


class _Tiling:
    """A tile for each axis, and what its transforms cost for each vector of channels."""

    def __init__(self, tiles: tuple[_Tile, ...]) -> None:
        self.outputs, self.taps, points, segments, counts, spacings = zip(*tiles, strict=True)
        self.points, self.segments, self.count = math.prod(points), math.prod(segments), math.prod(counts)
        # Tiles whose outputs alternate along the row stay in one block.
        self.multiple = spacings[-1] if spacings[-1] <= _MOST_INTERLEAVED else 1
        self.growth = math.prod(_GROWTH[tile.outputs, tile.taps] for tile in tiles)
        self.sweeps = self.points * sum(0.5 + count / 10 for count in points if count > 1)

    def transform_cycles(self, channels: int, setting: Setting) -> float:
        return self.sweeps * (setting.vectors(channels) + 2 * divide_up(channels * setting.itemsize, 256)) + 100

    def block(self, wanted: float, row_bytes: int) -> int:
        most = min(int(wanted), _MOST_INPUT_BYTES // (self.points * row_bytes))
        multiple = math.lcm(6, self.multiple)
        return even_split(self.count, most, multiple if multiple <= most < self.count else self.multiple)


def plan(layer: Layer, setting: Setting, gradient: bool) -> Choice | None:
    """The cheapest accurate tiling, if there is one."""
    choices = []
    for tiles in itertools.product(*map(_tiles, layer.axes)):
        tiling = _Tiling(tiles)
        if (
            1 < tiling.points <= _MOST_POINTS
            and tiling.segments <= _MOST_SEGMENTS
            and tiling.growth <= _MOST_GROWTH[setting.itemsize]
            and tiling.points * tiling.segments * layer.inputs * setting.itemsize * 4 <= _MOST_INPUT_BYTES
        ):
            choices.append((_plan_gradient if gradient else _plan_forward)(layer, setting, tiling))
    return min(choices, key=lambda choice: choice.cycles, default=None)


def _plan_forward(layer: Layer, setting: Setting, tiling: _Tiling) -> Choice:
    panel, depth = setting.panel(layer.columns), layer.inputs * tiling.segments
    panels, vectors = divide_up(layer.columns, panel), setting.vectors(layer.columns)
    weight_vectors = tiling.points * depth * vectors
    weight_bytes = weight_vectors * setting.lanes * setting.itemsize
    row_bytes = depth * setting.itemsize
    transforming = depth * panels * tiling.transform_cycles(panel, setting) * 0.7
    packing = 0 if setting.reused else 4 * layer.inputs * layer.taps * vectors

    # Weights that are transformed beforehand are read once per block. Otherwise each block transforms them again.
    wanted = 24 if weight_bytes < 0.7 * CACHE_BYTES else 48
    blocks = tiling.count / tiling.block(wanted, row_bytes)
    reading = 0 if weight_bytes < 0.7 * CACHE_BYTES else weight_vectors * (1 if weight_bytes < 16 << 20 else 4)
    beforehand = blocks * reading + (
        weight_vectors * 6 * setting.cold if setting.reused else transforming + 3 * reading
    )
    on_the_fly = divide_up(tiling.count, tiling.block(128, row_bytes)) * (transforming + packing) - packing
    most_depth = 64 if tiling.growth > 20 else 128
    if on_the_fly < beforehand:
        stage, wanted = PACKED if setting.reused else RAW, 128
        most_depth = min(most_depth, CACHE_BYTES // 3 // (tiling.points * panel * setting.itemsize))
    else:
        stage = TRANSFORMED
    chunk = even_split(layer.inputs, most_depth // tiling.segments)

    cycles = (
        tiling.points * divide_up(layer.inputs, chunk) * product_cycles(tiling.count, vectors, chunk * tiling.segments)
    )
    cycles += tiling.count * tiling.segments * tiling.transform_cycles(layer.inputs, setting)
    cycles += tiling.count * panels * tiling.transform_cycles(panel, setting)
    cycles += min(on_the_fly, beforehand) + packing

    if setting.threads > 1:
        # Few tasks must come out even among the threads.
        per_block = layer.groups * panels
        blocks = divide_up(tiling.count, tiling.block(wanted, row_bytes))
        while blocks * per_block < 8 * setting.threads and blocks * per_block % setting.threads:
            blocks += 1
        wanted = max(divide_up(tiling.count, blocks), 4)
    block = tiling.block(wanted, row_bytes)
    return Choice(cycles * layer.groups, WINOGRAD, stage, (), panel, chunk, False, tiling.outputs, tiling.taps, block)


def _plan_gradient(layer: Layer, setting: Setting, tiling: _Tiling) -> Choice:
    panel = setting.panel(layer.outputs)
    most = max(0.6 * CACHE_BYTES / (tiling.points * tiling.segments * panel * setting.itemsize), 1)
    chunk = min(even_split(layer.inputs, int(most), setting.lanes if most >= setting.lanes else 1), layer.inputs)
    depth = chunk * tiling.segments
    tasks = layer.groups * divide_up(layer.outputs, panel) * divide_up(layer.inputs, chunk)
    block = tiling.block(32, depth * setting.itemsize)
    blocks = divide_up(tiling.count, block)
    per_block = tiling.points * product_cycles(depth, setting.vectors(panel), tiling.count // blocks) * 1.1
    per_tile = tiling.segments * tiling.transform_cycles(chunk, setting) + tiling.transform_cycles(panel, setting)
    cycles = tasks * (blocks * per_block + tiling.count * per_tile)
    finishing = tasks * depth * tiling.transform_cycles(panel, setting) * 1.5
    weight_bytes = layer.groups * layer.inputs * layer.taps * layer.outputs * setting.itemsize
    partitions = partitions_for(cycles, min(blocks, max(int(cycles / finishing / 16), 2)), tasks, weight_bytes)
    cycles += finishing * partitions + weight_bytes / 8
    return Choice(cycles, WINOGRAD, RAW, (), panel, chunk, False, tiling.outputs, tiling.taps, block, partitions)

"""Plans for direct sums: vectors of output channels, of pixels along a row, or of whole narrow groups."""

import functools
import math
from collections.abc import Sequence

from fastconv._conv.planner import padding
from fastconv._conv.planner.model import (
    KEPT_BYTES,
    Choice,
    Setting,
    chunk_for_threads,
    packing_cycles,
    partitions_for,
    product_cycles,
)
from fastconv._core.geometry import LayerShape as Layer
from fastconv._core.geometry import divide_up, even_split, fit_box
from fastconv._core.machine import FITTED_CACHE_BYTES
from fastconv._core.shared import (
    CHANNEL_VECTORS,
    CLASHING_BYTES,
    GROUP_VECTORS,
    MOST_DEPTH,
    MOST_SPARSE_VECTORS,
    PACKED,
    PIXEL_VECTORS,
    RAW,
)

_TASK_CYCLES = 40_000  # repays what a task spends on setting up
_BAND_BYTES = 4096
_MOST_GROUP_TAPS = 4096


def patch_positions(layer: Layer, box: Sequence[int], unfold: bool = False) -> int:
    """How many input positions a box's patch holds, at most."""
    return math.prod(
        count * axis.kernel if unfold else min(count * axis.kernel, axis.span(count))
        for axis, count in zip(layer.axes, box, strict=True)
    )


def _box_within(layer: Layer, positions: float, most_in_patch: float, unfold: bool, multiple: int = 1) -> list[int]:
    size = layer.size
    while True:
        box = fit_box(size, positions, multiple)
        # Fewer than 24 positions make poor products, which is worse than a patch that outgrows the cache a little.
        most = max(most_in_patch * (8 if positions <= 24 else 1), 4 * layer.taps)
        if positions <= 1 or patch_positions(layer, box, unfold) <= most:
            return box
        positions = 0.7 * min(positions, math.prod(box))


def _share(layer: Layer, setting: Setting, tasks_per_box: int) -> float:
    """The most positions in a box that leaves every thread several tasks."""
    wanted = 4 * setting.threads if setting.threads > 1 else 1
    return math.prod(layer.size) / divide_up(wanted, tasks_per_box)


def _chunk(layer: Layer) -> int:
    return even_split(layer.inputs, MOST_DEPTH // layer.taps)


def _group_vectors(layer: Layer, setting: Setting) -> int:
    """How many vectors hold all the groups' outputs; 0 if they are not narrow enough to share vectors."""
    per_vector = setting.lanes // max(layer.inputs, layer.outputs)
    fits = per_vector > 1 and layer.groups > 1 and layer.columns == layer.outputs and layer.taps <= _MOST_GROUP_TAPS
    return divide_up(layer.groups, per_vector) if fits else 0


@functools.lru_cache(maxsize=16)
def _skipping(layer: Layer, setting: Setting) -> tuple[float, int]:
    return padding.skipping(layer, setting, setting.vectors(setting.panel(layer.columns)), _chunk(layer))


def _by_pixels(layer: Layer, setting: Setting, may_join: bool) -> tuple[float, bool]:
    """The cycles of pixel vectors, and whether they should join short rows."""
    depth, (down, along) = layer.inputs * layer.taps, layer.axes[2:]
    # Without a window or a stride, all of a plane is one row.
    width = math.prod(layer.size[1:]) if layer.is_pointwise else along.output

    def per_output(columns: int, outputs: int) -> float:
        return (1.1 * product_cycles(setting.machine, layer.columns, setting.vectors(columns), depth) + 50) / outputs

    choices = [(per_output(width, width), False)]
    if may_join and down.stride == along.stride == 1 and width <= 4 * setting.lanes and not layer.is_pointwise:
        rows = min(down.output, 256 // width)
        staging = layer.columns * (2 * setting.vectors(width) + 2) / width
        choices.append((per_output((rows - 1) * along.span(width) + width, rows * width) + staging, rows > 1))
    cycles, joins = min(choices)
    cycles = math.prod(layer.size) * (cycles + layer.inputs * along.stride / 4)
    return layer.groups * (cycles + setting.machine.costs.task), joins


def _cycles(layer: Layer, setting: Setting, may_join: bool) -> dict[int, float]:
    positions, depth = math.prod(layer.size), layer.inputs * layer.taps
    cycles = {
        CHANNEL_VECTORS: layer.groups
        * (
            product_cycles(setting.machine, positions, setting.vectors(layer.columns), depth)
            + 3 * positions
            + setting.machine.costs.task
        ),
        PIXEL_VECTORS: _by_pixels(layer, setting, may_join)[0],
    }
    if vectors := _group_vectors(layer, setting):
        padded = positions / layer.size[-1] * divide_up(layer.size[-1], 8) * 8
        # These two add in different orders, so one choice serves both memory orders, of which one needs transposes.
        cycles[PIXEL_VECTORS] += positions * layer.groups * (layer.inputs + layer.columns) / 2
        # Without neighbouring taps to share it, each pixel of a narrow group is loaded and permuted for one product.
        per_tap = 1.2 if layer.axes[-1].kernel == 1 < layer.inputs else 0.65
        cycles[GROUP_VECTORS] = (
            padded * vectors * (per_tap * depth + 3 + 4 * math.prod(axis.stride for axis in layer.axes))
            + setting.machine.costs.task
        )
    return cycles


def _cheapest(layer: Layer, setting: Setting, unfold: bool, gradient: bool) -> tuple[int, float, dict[int, float]]:
    cycles = _cycles(layer, setting, not (unfold or gradient))
    cycles[CHANNEL_VECTORS] *= 1 if gradient else max(_skipping(layer, setting)[0], 0.3)
    if unfold:
        cycles.pop(GROUP_VECTORS, None)
    method = min(cycles, key=cycles.__getitem__)
    return method, cycles[method], cycles


def _moving(layer: Layer, setting: Setting) -> float:
    # The patches of small boxes overlap, above all in three dimensions or with a dilation.
    box = fit_box(layer.size, 160)
    in_patches = math.prod(layer.size) / math.prod(box) * patch_positions(layer, box) * layer.groups * layer.inputs
    loaded = max(math.prod(layer.input_shape), in_patches / 2)
    return (
        setting.machine.costs.load * loaded + setting.machine.costs.store * math.prod(layer.output_shape)
    ) / setting.lanes


def plan_forward(layer: Layer, setting: Setting, unfold: bool) -> Choice:
    method, cycles, all_cycles = _cheapest(layer, setting, unfold, False)
    positions = math.prod(layer.size)
    if method == GROUP_VECTORS:
        choice = _plan_groups(layer, setting, cycles, _share(layer, setting, 1), setting.interleaved)
        if layer.placements[-1].output_step > 1:
            # A stride phase's outputs may have to be stored one by one.
            choice = choice._replace(cycles=cycles + math.prod(layer.output_shape))
        if _is_copied(layer, setting, choice.spacing):
            return choice
        # Going down a narrow band finds the rows above still in the first-level cache.
        strip = 8 if layer.axes[-1].kernel == 3 and layer.axes[-1].stride == 1 else 16
        width = (
            choice.spacing
            * strip
            * divide_up(_BAND_BYTES, strip * choice.panel * setting.itemsize * layer.axes[-1].stride)
        )
        if setting.cold and setting.interleaved and layer.size[2] >= 2 * setting.threads > 2:
            rows = min(divide_up(math.prod(layer.size[:3]), setting.threads), 768 // width)
            return choice._replace(box=[*fit_box(layer.size[:3], rows), min(width, layer.size[3])])
        if setting.interleaved and layer.size[2] >= 8 and choice.box[3] > width:
            return choice._replace(
                box=[
                    *fit_box(
                        layer.size[:3], min(3 * math.prod(choice.box), max(_share(layer, setting, 1), 64)) / width
                    ),
                    width,
                ]
            )
        return choice
    # Channel and pixel vectors add in the same order, so the memory order may pick between them.
    moved = positions * layer.groups * (layer.columns + layer.inputs * setting.interleaved)
    all_cycles[PIXEL_VECTORS if setting.interleaved else CHANNEL_VECTORS] += 8 * moved / setting.lanes
    method = min((CHANNEL_VECTORS, PIXEL_VECTORS), key=all_cycles.__getitem__)
    most_in_patch = setting.machine.cache_bytes / 4 / (layer.inputs * setting.itemsize)
    weight_vectors = layer.groups * layer.inputs * layer.taps * setting.vectors(layer.columns)
    cycles += weight_vectors * (
        setting.machine.costs.fetch / 4 * setting.cold if setting.reused else packing_cycles(layer, setting)
    )
    cycles += _moving(layer, setting)
    if method == PIXEL_VECTORS:
        panel = even_split(layer.columns, 96, 6 if layer.columns > 96 else 1)
        tasks_per_box = layer.groups * divide_up(layer.columns, panel)
        wanted = min(
            max(_TASK_CYCLES * positions * tasks_per_box / cycles, 256), setting.machine.cache_bytes / 16 / panel
        )
        wanted = min(wanted, max(_share(layer, setting, tasks_per_box), 64))
        if patch_positions(layer, [1, 1, 4, min(layer.size[3], 64)]) > most_in_patch:
            most_in_patch *= 3  # or boxes of a few rows would load the same cells again and again
        box = _box_within(layer, wanted, most_in_patch, unfold, setting.machine.tile_vectors * setting.lanes)
        joins = _by_pixels(layer, setting, not unfold)[1] and box[2] > 1
        return Choice(cycles, method, PACKED, box, panel, _chunk(layer), unfold, joins_rows=joins)
    if positions == 1 and setting.finite:
        # Long rows of weights, because the hardware would fetch short ones that are skipped all the same.
        # Powers of two keep the formats of the weights few, whatever the threads.
        share = 1 << (setting.vectors(divide_up(layer.columns, setting.threads)) - 1).bit_length()
        panel = even_split(layer.columns, min(share, MOST_SPARSE_VECTORS) * setting.lanes, setting.lanes)
        return Choice(cycles, method, PACKED, layer.size, panel, _chunk(layer), unfold, skips_zeros=True)
    panel = setting.panel(layer.columns)
    # Boxes stop at about 24 positions, so narrower panels have to make up the tasks that the threads lack.
    panels = divide_up(setting.threads, layer.groups * divide_up(positions, 24))
    panel = min(panel, even_split(layer.columns, divide_up(layer.columns, panels), setting.lanes))
    tasks_per_box = layer.groups * divide_up(layer.columns, panel)
    # Large weights stream through the cache once per box, so they want few boxes.
    weight_bytes = weight_vectors * setting.lanes * setting.itemsize
    streams, multiple = weight_bytes > setting.machine.cache_bytes / 2, 6
    wanted = min(max(_TASK_CYCLES * positions * tasks_per_box / cycles, 400 if streams else 120), 1024)
    skipped_axes = _skipping(layer, setting)[1]
    wanted = max(wanted, padding.POSITIONS * (skipped_axes > 1))
    if setting.cold and weight_bytes <= 0.7 * setting.machine.cache_bytes and positions >= 18 * setting.threads:
        # In a network, a thread that keeps to its positions finds its input in its own cache.
        boxes = divide_up(positions, int(wanted) * setting.threads) * setting.threads
        row = 1 if positions == layer.size[3] else layer.size[3]
        wanted, multiple = divide_up(positions, boxes * row) * row if row < wanted else wanted, 1
    elif layer.columns * layer.taps > positions:
        # The weights outweigh the input, so threads should share them out, and cut the positions only to come out even.
        boxes = divide_up(positions, int(wanted))
        while boxes * tasks_per_box % setting.threads and boxes * tasks_per_box < 4 * setting.threads:
            boxes += 1
        wanted = max(
            divide_up(layer.size[2], boxes) * layer.size[3]
            if 1 < layer.size[2] == positions / layer.size[3]
            else positions / boxes + 5,
            24,
        )
    else:
        wanted = min(wanted, max(_share(layer, setting, tasks_per_box), 24))
    box = _box_within(layer, wanted, most_in_patch * (4 if streams else 2 if skipped_axes > 1 else 1), unfold, multiple)
    keeps = not setting.reused and weight_bytes <= KEPT_BYTES and math.prod(box) < positions
    stage = RAW if keeps or (not setting.reused and math.prod(box) * 4 >= positions) else PACKED
    return Choice(cycles, method, stage, box, panel, _chunk(layer), unfold, keeps=keeps, skipped_axes=skipped_axes)


def plan_redo(layer: Layer, setting: Setting) -> Choice:
    """Small boxes that do not depend on the threads, for the outputs that Winograd's guard refuses."""
    box = [1, 1, min(layer.size[2], 4), min(layer.size[3], 16 if layer.size[2] > 1 else 48)]
    return Choice(0, CHANNEL_VECTORS, PACKED, box, setting.panel(layer.columns), _chunk(layer))


def _is_copied(layer: Layer, setting: Setting, spacing: int) -> bool:
    """Whether group vectors read a patch, as `lay_out_depthwise` decides for dense arrays."""
    pitch = layer.groups * layer.inputs * setting.itemsize * spacing
    return not setting.interleaved or (pitch % CLASHING_BYTES == 0 and layer.axes[-1].input >= 16)


def _plan_groups(layer: Layer, setting: Setting, cycles: float, most_positions: float, whole_pixels: bool) -> Choice:
    vectors = _group_vectors(layer, setting)
    # Small planes go several vectors at a time, which repays finding their borders.
    plane = math.prod(layer.input_shape[2:])
    most = (32 if layer.taps <= 25 else 4) if whole_pixels else 16 if plane <= 64 else 4 if plane <= 256 else 1
    per_task = even_split(vectors, most)
    per_position = cycles / math.prod(layer.size) * per_task / vectors
    wanted = min(max(_TASK_CYCLES / per_position, 256), max(most_positions * divide_up(vectors, per_task), 16), 2048)
    # Outputs that lie a dilation apart share their pixels.
    row = layer.axes[-1]
    spacing = row.dilation if row.stride == 1 < row.kernel and row.dilation <= min(row.output / 4, 32) else 1
    room = 2 if whole_pixels and not _is_copied(layer, setting, spacing) else 0.5 if whole_pixels else 0.25
    most_in_patch = room * FITTED_CACHE_BYTES / (per_task * setting.lanes * setting.itemsize)
    # Whole long strips, so that strips start at the same outputs for any number of threads.
    box = _box_within(layer, wanted, most_in_patch, False, 16 * spacing)
    panel = per_task * (setting.lanes // max(layer.inputs, layer.outputs)) * layer.outputs
    return Choice(cycles, GROUP_VECTORS, PACKED, box, panel, layer.inputs, spacing=spacing)


def plan_gradient(layer: Layer, setting: Setting, unfold: bool) -> Choice:
    method, cycles, all_cycles = _cheapest(layer, setting, unfold, True)
    weight_bytes = layer.groups * layer.inputs * layer.taps * layer.outputs * setting.itemsize
    if method == GROUP_VECTORS:
        # Every vector is summed on its own, so the channels in a task do not change the result.
        shared = _plan_groups(layer, setting, cycles, math.prod(layer.size) / 8, False)
        choice = shared._replace(panel=_plan_groups(layer, setting, cycles, 1, setting.interleaved).panel)
        tasks = 1
    else:
        by_pixels = all_cycles[PIXEL_VECTORS] * 1.5 < all_cycles[CHANNEL_VECTORS]
        panel = even_split(layer.outputs, 16) if by_pixels else setting.panel(layer.outputs)
        chunk = even_split(layer.inputs, min(640 // layer.taps, 256), min(setting.lanes, 640 // layer.taps) or 1)
        chunk = min(chunk, layer.inputs)
        most_in_patch = FITTED_CACHE_BYTES / 4 / (chunk * setting.itemsize)
        wanted = 2048 if by_pixels else 128 if chunk * layer.taps > 64 else MOST_DEPTH
        box = _box_within(layer, wanted, most_in_patch, unfold, setting.lanes if by_pixels else 1)
        choice = Choice(cycles, PIXEL_VECTORS if by_pixels else CHANNEL_VECTORS, RAW, box, panel, chunk, unfold)
        tasks = layer.groups * divide_up(layer.outputs, panel) * divide_up(layer.inputs, chunk)
    pieces = math.prod(map(divide_up, layer.size, choice.box))
    cycles = cycles * setting.machine.costs.gradient_product + _moving(layer, setting)
    partitions = partitions_for(cycles, pieces, tasks, weight_bytes)
    if choice.method != GROUP_VECTORS:
        choice = choice._replace(chunk=chunk_for_threads(layer.inputs, choice.chunk, tasks * partitions, setting))
    return choice._replace(
        cycles=cycles + setting.machine.costs.unpack * weight_bytes / (setting.lanes * setting.itemsize),
        partitions=partitions,
    )

"""Plans for a transposed convolution of small maps as one product and a scatter."""

import math

from fastconv._conv.planner.model import Choice
from fastconv._conv.planner.search import product_cycles
from fastconv._core.geometry import LayerShape, divide_up, even_split, fit_box
from fastconv._core.machine import FITTED_CACHE_BYTES, Setting
from fastconv._core.shared import PACKED, RAW, SCATTER

_MOST_TERMS = 1024  # that are added to one output in a row
_MOST_LANDINGS = 1 << 16
_MOST_WEIGHT_BYTES = 2 * FITTED_CACHE_BYTES  # in a panel
_HALF_CACHE = FITTED_CACHE_BYTES // 2  # for the images, and for their products; the boxes fix the order of the sums
_SOURCE_POSITIONS = 192  # in one product
# The choice cannot depend on the threads, so it assumes that a few would be left idle by a long job of fewer tasks.
_FEWEST_TASKS, _LONG_CYCLES, _IDLE_EXPONENT = 3, 100_000, 0.7


def plan(forward: LayerShape, setting: Setting) -> tuple[LayerShape, Choice] | None:
    """The transpose of a layer as _native/conv/scatter.pxi takes it, if an image fits the cache."""
    axes = tuple(axis._replace(input=axis.output, output=axis.input) for axis in forward.axes)
    layer = LayerShape(axes, forward.groups, forward.outputs, forward.inputs, forward.border, transposed=True)
    batch, sources, targets = layer.size[0], math.prod(forward.size[1:]), math.prod(layer.size[1:])
    panel, vector_bytes = min(layer.outputs, setting.lanes), setting.lanes * setting.itemsize
    image_bytes = targets * vector_bytes
    terms = layer.taps * forward.repeats
    panel_bytes = layer.inputs * layer.taps * panel * setting.itemsize
    if image_bytes > FITTED_CACHE_BYTES or terms > _MOST_TERMS or panel_bytes > _MOST_WEIGHT_BYTES:
        return None
    if sum(axis.input * axis.kernel for axis in axes[1:]) > _MOST_LANDINGS:
        return None

    panels, vectors = layer.groups * divide_up(layer.outputs, panel), setting.vectors(layer.taps * panel)
    machine, costs = setting.machine, setting.machine.costs
    per_panel = costs.scatter_product * product_cycles(machine, batch * sources, vectors, layer.inputs)
    per_image = sources * (costs.scatter * layer.taps + costs.scatter_source) + costs.load * targets
    per_panel += batch * per_image + costs.task
    per_panel += layer.inputs * vectors * (costs.unhidden_fetch * setting.uncached if setting.reused else costs.pack)
    # Inputs that fit the cache beside their products are loaded once for all panels.
    at_once = max(_HALF_CACHE // (vectors * vector_bytes + layer.inputs * setting.itemsize), machine.tile_rows)
    loads = 1 if sources <= at_once else panels / layer.groups
    cycles = panels * per_panel + loads * costs.load * math.prod(layer.input_shape) / setting.lanes
    cycles *= max(1, _FEWEST_TASKS / (panels * batch)) ** _IDLE_EXPONENT if cycles > _LONG_CYCLES else 1

    most = min(at_once, _SOURCE_POSITIONS)
    images = min(most // sources, _HALF_CACHE // image_bytes, batch // divide_up(2 * setting.threads - 1, panels))
    images = even_split(batch, images)
    source_box = fit_box([images, *forward.size[1:]], at_once if sources <= at_once else most, machine.tile_rows)
    stage = RAW if not setting.reused and (images == batch or panels == 1) else PACKED
    return layer, Choice(cycles, SCATTER, stage, [images, *layer.size[1:]], panel, layer.inputs, source_box=source_box)

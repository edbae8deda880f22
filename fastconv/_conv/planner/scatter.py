"""Plans for a transposed convolution of small maps as one product and a scatter."""

import math

from fastconv._conv.planner.model import CACHE_BYTES, Choice, Cost, Setting, product_cycles
from fastconv._core.geometry import LayerShape as Layer
from fastconv._core.geometry import divide_up, even_split, fit_box
from fastconv._core.shared import PACKED, RAW, SCATTER

_MOST_TERMS = 1024  # that are added to one output in a row
_MOST_LANDINGS = 1 << 16
_MOST_WEIGHT_BYTES = 2 * CACHE_BYTES  # in a panel


def plan(forward: Layer, setting: Setting) -> tuple[Layer, Choice] | None:
    """The transpose of a layer as _native/conv/scatter.pxi takes it, if an image fits the cache."""
    axes = tuple(axis._replace(input=axis.output, output=axis.input) for axis in forward.axes)
    layer = Layer(axes, forward.groups, forward.outputs, forward.inputs, forward.border, transposed=True)
    batch, sources, targets = layer.size[0], math.prod(forward.size[1:]), math.prod(layer.size[1:])
    panel, vector_bytes = min(layer.outputs, setting.lanes), setting.lanes * setting.itemsize
    image_bytes = targets * vector_bytes
    terms = layer.taps * forward.repeats
    panel_bytes = layer.inputs * layer.taps * panel * setting.itemsize
    if image_bytes > CACHE_BYTES or terms > _MOST_TERMS or panel_bytes > _MOST_WEIGHT_BYTES:
        return None
    if sum(axis.input * axis.kernel for axis in axes[1:]) > _MOST_LANDINGS:
        return None

    panels, vectors = layer.groups * divide_up(layer.outputs, panel), setting.vectors(layer.taps * panel)
    per_panel = 1.05 * product_cycles(batch * sources, vectors, layer.inputs)
    per_panel += batch * (sources * (Cost.scatter * layer.taps + 10) + Cost.load * targets) + Cost.task
    per_panel += layer.inputs * vectors * (Cost.cold / 4 * setting.cold if setting.reused else Cost.pack)
    # Inputs that fit the cache beside their products are loaded once for all panels.
    at_once = max(CACHE_BYTES // 2 // (vectors * vector_bytes + layer.inputs * setting.itemsize), 6)
    loads = 1 if sources <= at_once else panels / layer.groups
    cycles = panels * per_panel + loads * Cost.load * math.prod(layer.input_shape) / setting.lanes
    # The choice cannot depend on the threads, so it assumes that a few would be left idle.
    cycles *= max(1, 3 / (panels * batch)) ** 0.7 if cycles > 100_000 else 1

    images = min(min(at_once, 192) // sources, CACHE_BYTES // 2 // image_bytes)
    images = even_split(batch, min(images, batch // divide_up(2 * setting.threads - 1, panels)))
    source_box = fit_box([images, *forward.size[1:]], at_once if sources <= at_once else min(at_once, 192), 6)
    stage = RAW if not setting.reused and (images == batch or panels == 1) else PACKED
    return layer, Choice(cycles, SCATTER, stage, [images, *layer.size[1:]], panel, layer.inputs, source_box=source_box)

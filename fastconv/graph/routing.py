"""Routes for a network's convolutions, of which the planner has to make only a few for all sizes of input.

The planner is asked about a *guide*: the layer with its long axes rounded up. The guide's choices fix the order of the
sums, and with it the bits of the result. Only the cutting into tasks depends on the exact size and on the `Effort`.
"""

import enum
import math
from collections.abc import Hashable, Sequence

from fastconv._conv.packed import PackedWeights
from fastconv._conv.plan import route_for
from fastconv._conv.planner import Choice
from fastconv._conv.routes import Options, Route
from fastconv._conv.spec import ConvSpec
from fastconv._core import runtime
from fastconv._core.frame import Frame
from fastconv._core.geometry import Axis, LayerShape, Shape, divide_up, even_split, padding_pairs, windows
from fastconv._core.shared import CHANNEL_VECTORS, GROUP_VECTORS, PIXEL_VECTORS, WINOGRAD

_LONGEST_EXACT = 16  # on shorter axes, a partial tile is a large share of the work
_MOST_GUIDES = 256
_UNIT = Axis()


class Effort(enum.Enum):
    """How a convolution is planned."""

    QUICK = "the guide's tasks, cut to size"
    FULL = "the planner's tasks for this very size, if it sums as the guide does"
    FIXED = "without a guide, because the model takes no other size"


def _rounded(length: int) -> int:
    """The next of 28, 56, 112, 224 and so on, which are the most common lengths."""
    return length if length <= _LONGEST_EXACT else 7 << ((length - 1) // 7).bit_length()


class Router:
    """For one forward convolution, on inputs of any size."""

    def __init__(self, spec: ConvSpec, weight_shape: Shape) -> None:
        self._windows = windows((1,) * spec.rank, weight_shape[2:], spec.stride, spec.dilation)
        self._is_same = spec.padding == "same"
        self._pairs = padding_pairs(spec.padding, self._windows)
        groups = int(spec.groups)
        self._channels = groups, weight_shape[1], weight_shape[0] // groups, spec.padding_mode
        #: What padding and the window add to each length, and its stride.
        self._steps = [
            (sum(pair) - axis.reach, axis.stride) for axis, pair in zip(self._windows, self._pairs, strict=True)
        ]
        self.is_matrix_product = groups == 1 and all(axis.kernel == axis.stride == 1 for axis in self._windows)
        self.is_matrix_product &= not any(map(any, self._pairs))
        self._options: Options | None = None
        self._guides: dict[Hashable, Route] = {}

    def output_shape(self, shape: Shape) -> Shape | None:
        """Both have their channels last. None if the input does not fit."""
        groups, inputs, outputs, _ = self._channels
        first = len(shape) - 1 - len(self._steps)
        size = self._output_size(shape[first:-1])
        return (*shape[:first], *size, groups * outputs) if shape[-1] == groups * inputs and min(size) > 0 else None

    def _output_size(self, size: Sequence[int]) -> list[int]:
        return [(length + added) // stride + 1 for length, (added, stride) in zip(size, self._steps, strict=True)]

    def route(self, packed: PackedWeights, shape: Shape, strides: Shape | None, effort: Effort) -> Route:
        """For an input with its channels last, which is in C order if it has no `strides`."""
        if self._options is None:
            self._options = packed.plan(shape, None, packed.weight.dtype).options
        options, rank = self._options, len(self._steps)
        if strides and strides[-1] != options.dtype.itemsize:
            options = options._replace(channels_last=Frame(rank, shape, strides, "channels_last").stored_channels_last)
        batch, size = shape[0] if len(shape) > rank + 1 else 1, shape[-rank - 1 : -1]
        pairs = self._pairs
        if self._is_same:
            pairs = padding_pairs("same", [axis._replace(input=n) for axis, n in zip(self._windows, size, strict=True)])
        axes = [Axis(batch, batch), *[_UNIT] * (3 - len(size))]
        for length, output, window, pair in zip(size, self._output_size(size), self._windows, pairs, strict=True):
            axes.append(Axis(length, output, window.kernel, window.stride, window.dilation, pair[0]))
        layer = LayerShape(tuple(axes), *self._channels)
        # A matrix product sums in one order at any size.
        if effort is Effort.FIXED or (effort is Effort.FULL and self.is_matrix_product):
            return route_for(layer, "forward", options)
        guide = self._guide(layer, pairs, options)
        if guide.layer == layer:
            return guide
        if effort is Effort.QUICK and guide.kernels:
            return guide.resized(layer, _cut_to_size(guide, layer))
        exact = route_for(layer, "forward", options)
        if not guide.kernels or (exact.kernels and _order_of_sums(exact) == _order_of_sums(guide)):
            return exact
        return guide.resized(layer, _cut_to_size(guide, layer))

    def _guide(self, layer: LayerShape, pairs: Sequence[tuple[int, int]], options: Options) -> Route:
        # The windows at the two ends of a rounded axis must lie apart, as they do in the guide.
        size = [
            _rounded(axis.output) if axis.input > 4 * axis.kernel * axis.dilation else -axis.input
            for axis in layer.axes
        ]
        key = (*size, *pairs, options.channels_last, runtime.get_num_threads(), runtime.instruction_set())
        guide = self._guides.get(key)
        if guide is None:
            axes = [
                axis._replace(input=axis.span(count) - sum(pair), output=count) if count > 0 else axis
                for axis, count, pair in zip(layer.axes, size, [(0, 0)] * (4 - len(pairs)) + [*pairs], strict=True)
            ]
            if len(self._guides) >= _MOST_GUIDES:
                self._guides.clear()
            guide = self._guides[key] = route_for(layer._replace(axes=tuple(axes)), "forward", options)
        return guide


def _order_of_sums(route: Route) -> Hashable:
    choice = route.kernels[0].choice
    method = CHANNEL_VECTORS if choice.method == PIXEL_VECTORS else choice.method
    tiles = (choice.tile_outputs, choice.tile_taps, *map(min, choice.box, route.layer.size)) if choice.fallback else ()
    return method, choice.chunk, choice.skipped_axes, choice.spacing, tiles


def _cut_to_size(guide: Route, layer: LayerShape) -> Choice:
    """The guide's choice, with tasks of about the same size that come out even among the threads."""
    whole, choice, _, threads = guide.kernels[0]
    size, row = layer.size, layer.axes[-1]
    if choice.method == WINOGRAD:
        tiles = math.prod(map(divide_up, size, choice.tile_outputs))
        blocks = divide_up(divide_up(tiles, choice.block), threads) * threads
        multiple = row.dilation // math.gcd(row.stride, row.dilation)
        multiple = math.lcm(multiple, 6) if blocks > 4 * threads else multiple
        return choice._replace(block=divide_up(tiles, blocks * multiple) * multiple)
    box, length = choice.box, size[3]
    if box[3] < min(whole.axes[3].output, length):
        # Group vectors sum in strips, which must start where they do in the guide.
        multiple = math.gcd(box[3], 16 * choice.spacing if choice.method == GROUP_VECTORS else 96)
        parts = divide_up(length, box[3])
        parts += -parts % threads if math.prod(size) == length else 0
        length = min(divide_up(length, parts * multiple) * multiple, length)
    rows = max(box[2] * box[3] // length, 1)
    if rows < size[2]:
        parts = divide_up(size[2], rows)
        rows = divide_up(size[2], parts + -parts % threads if length == size[3] else parts)
    elif box[2] < whole.axes[2].output:
        rows = divide_up(size[2], threads)
    rows = min(rows, size[2])
    box = [even_split(size[0], box[0]), even_split(size[1], box[1]), rows, length]
    return choice._replace(box=box, joins_rows=choice.joins_rows and rows > 1)

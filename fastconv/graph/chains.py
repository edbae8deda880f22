"""Run neighbouring convolutions a band at a time, so that what lies between them stays in one core's cache."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastconv._conv import conv_kernels
from fastconv._conv.plan import route_for
from fastconv._conv.routes import Route
from fastconv._core import runtime
from fastconv._core.geometry import Axis, LayerShape, divide_up, even_split, fit_box
from fastconv._core.machine import current_machine
from fastconv._core.shared import GROUP_VECTORS
from fastconv._core.slabs import cropped_axis
from fastconv.graph.convolutions import Convolve, five_axes
from fastconv.graph.fusion import count_readers
from fastconv.graph.tensors import Call, Step, Tensor, Value, channels_last

_BAND_SHARE = 2 / 3  # of the cache, for two neighbouring layers' results
_WEIGHT_SHARE = 1.25  # of the cache, at most, because every band reads the weights again
_MOST_CUT_BYTES = 1 << 35  # listing the bands of more would delay the error for an input that is too large
_SAVED_CYCLES_PER_BYTE = 0.2  # of a result that stays in one core's cache
_SAVED_CYCLES_PER_LAYER = 25_000  # that the threads would wait for each other


class _Cut(NamedTuple):
    """The bands along one axis that have the same windows in every layer."""

    axes: tuple[Axis, ...]
    input_starts: list[int]
    output_starts: list[int]


def _cuts(axes: Sequence[Axis], length: int) -> list[_Cut]:
    """Cut one axis of a chain's result into bands of this length."""
    found: dict[tuple[Axis, ...], _Cut] = {}
    for start in range(0, axes[-1].output, length):
        part, windows = slice(start, min(start + length, axes[-1].output)), []
        for axis in reversed(axes):
            window, part = cropped_axis(axis, part)
            windows.append(window)
        key = tuple(reversed(windows))
        cut = found.setdefault(key, _Cut(key, [], []))
        cut.input_starts.append(part.start)
        cut.output_starts.append(start)
    return list(found.values())


class Chain(Step):
    """Convolutions of which each reads only the one before. The inputs are the first's and the last one's residual."""

    operation = "convolutions"

    def __init__(self, links: Sequence[Convolve]) -> None:
        super().__init__(links[0].inputs[0], links[-1].inputs[1])
        self.links, self.output, self.number = links, links[-1].output, links[-1].number
        self.names = [name for link in links for name in link.names]
        self._wholes = [link.route for link in links]
        #: For each kind of band, its cut of each axis and its route through each layer.
        self._kinds = self._plan(self._box())

    @property
    def arrays(self) -> list[np.ndarray]:
        return [array for link in self.links for array in link.arrays]

    def _box(self) -> list[int]:
        """A band that fits the cache, and of which the threads get equal shares."""
        size, threads = self._wholes[-1].layer.size, runtime.get_num_threads()
        results = [0, *(link.output.nbytes for link in self.links)]
        band_bytes = int(_BAND_SHARE * current_machine().cache_bytes)
        most = math.prod(size) * min(band_bytes / max(map(sum, itertools.pairwise(results))), 1)
        # A band with few rows would spend its time on those that it shares.
        width = even_split(size[3], int(most / min(size[2], 4)), 16)

        def longest_share(box: list[int]) -> float:
            return divide_up(math.prod(map(divide_up, size, box)), threads) * math.prod(box) * (1 + 1 / box[2])

        rows = {int(most / min(width, size[3]) * 0.85**step) for step in range(4 * threads.bit_length())}
        return min(([*fit_box(size[:3], count), width] for count in sorted(rows, reverse=True)), key=longest_share)

    def _plan(self, box: Sequence[int]) -> list[tuple[tuple[_Cut, ...], list[Route]]]:
        """Nothing if a band would need weights of another format, and so perhaps sum in another order."""
        by_axis = zip(*(whole.layer.axes for whole in self._wholes), strict=True)
        kinds = []
        for cuts in itertools.product(*map(_cuts, by_axis, box)):
            routes = []
            for whole, axes in zip(self._wholes, zip(*(cut.axes for cut in cuts), strict=True), strict=True):
                with runtime.threads(1):
                    options = whole.options._replace(algorithm="direct")
                    routes.append(route_for(whole.layer._replace(axes=axes), "forward", options))
                if routes[-1].weight_formats != whole.weight_formats:
                    return []
            kinds.append((cuts, routes))
        return kinds

    @property
    def pays(self) -> bool:
        """Neighbouring bands both compute the pixels that their windows share, and some threads may get none."""
        threads, bands, cycles = runtime.get_num_threads(), 0, 0.0
        for cuts, routes in self._kinds:
            count = math.prod(len(cut.output_starts) for cut in cuts)
            bands, cycles = bands + count, cycles + count * sum(route.kernels[0].choice.cycles for route in routes)
        saved = sum(_SAVED_CYCLES_PER_BYTE * link.output.nbytes + _SAVED_CYCLES_PER_LAYER for link in self.links[:-1])
        apart = saved + sum(whole.kernels[0].choice.cycles for whole in self._wholes)
        return bands > 0 and cycles / bands * divide_up(bands, threads) * threads < apart

    def bind(self, out: np.ndarray, *inputs: Any) -> list[Call]:
        view = functools.partial(five_axes, rank=self.links[0].spec.rank)
        input, out = view(inputs[0]), view(np.moveaxis(out, 1, -1))
        residual = None if inputs[1] is None else view(np.moveaxis(inputs[1], 1, -1))
        kinds, bands = [], []
        for number, (cuts, routes) in enumerate(self._kinds):
            first, last = routes[0].layer.input_shape, routes[-1].layer.output_shape
            # Only their strides are used, so their pages are never touched.
            between = [_channels_last_array(route.layer, out.dtype) for route in routes[:-1]]
            sources, targets = [_corner(input, first), *between], [*between, _corner(out, last)]
            residuals = [*[None] * len(between), None if residual is None else _corner(residual, last)]
            kinds.append(list(map(Convolve.bind_route, self.links, routes, sources, targets, residuals)))
            input_offsets = _offsets(input, [cut.input_starts for cut in cuts])
            output_offsets = _offsets(out, [cut.output_starts for cut in cuts])
            bands.append(np.stack([np.full_like(input_offsets, number), input_offsets, output_offsets], axis=1))
        table = np.concatenate(bands)
        module = conv_kernels(out.dtype)
        return [module.Chain(kinds, table[np.argsort(table[:, 2])], runtime.get_num_threads())]


def _channels_last_array(layer: LayerShape, dtype: np.dtype) -> np.ndarray:
    return np.moveaxis(np.empty((*layer.size, layer.output_shape[1]), dtype), -1, 1)


def _corner(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    return array[tuple(map(slice, shape))]


def _offsets(array: np.ndarray, starts: Sequence[list[int]]) -> np.ndarray:
    steps = np.delete(array.strides, 1) // array.itemsize
    return np.ravel(sum(along * step for along, step in zip(np.ix_(*starts), steps, strict=True)))  # type: ignore[arg-type]


def _is_link(step: Step | None) -> bool:
    if not isinstance(step, Convolve) or step.channel_axis != 1 or not step.weight.size:
        return False
    if not 0 < step.output.nbytes <= _MOST_CUT_BYTES or any(value is not None for value in step.inputs[2:]):
        return False
    input, route = step.inputs[0], step.route
    is_plain = route.kind == "forward" and route.layer.border == "zeros" and route.algorithm == "direct"
    if not (is_plain and route.kernels and isinstance(input, Tensor) and input.dtype == step.output.dtype):
        return False
    # Which zeros of the padding are multiplied, and the order of dilated taps, would depend on the size of the bands.
    choice, row = route.kernels[0].choice, route.layer.axes[-1]
    return choice.method != GROUP_VECTORS or row.reach == row.kernel < 7


def _follows(links: list[Convolve], step: Convolve) -> bool:
    """Whether a convolution can join those that lead to its input."""
    last, input = links[-1], step.inputs[0]
    order = channels_last(last.output.ndim)
    layout = [tuple(values[axis] for axis in order) for values in (last.output.shape, last.output.strides)]
    assert input is not None
    if [input.shape, input.strides] != layout or last.inputs[1] is not None:
        return False
    layers = [link.route.layer for link in (*links, step)]
    # Each window widens what the layers before it compute twice, and a narrow result is the place to stop.
    return (
        sum(layer.taps > 1 for layer in layers[1:]) <= 1
        and last.output.nbytes >= min(last.tensors[0].nbytes, step.output.nbytes)
        and sum(link.weight.nbytes for link in (*links, step)) <= _WEIGHT_SHARE * current_machine().cache_bytes
    )


def chained(steps: Sequence[Step], results: Sequence[Value]) -> list[Step]:
    """The steps, with a `Chain` in place of the convolutions that gain by it."""
    readers = count_readers(steps, results)
    runs: dict[Step | None, list[Convolve]] = {}
    for step in steps:
        if isinstance(step, Convolve) and _is_link(step):
            source = step.tensors[0].root
            joins = source.step in runs and readers[source] == 1 and _follows(runs[source.step], step)
            runs[step] = [*runs.pop(source.step), step] if joins else [step]
    kept = set(steps)
    for chain in (Chain(links) for links in runs.values() if len(links) > 1):
        if chain.pays:
            kept.difference_update(chain.links)
            kept.add(chain)
            for link in chain.links:
                link.output.step = None
            chain.output.step = chain
    return sorted(kept, key=lambda step: step.number)

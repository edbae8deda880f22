"""The route through `numpy.fft`, for long kernels at stride 1."""

import math
from typing import Any

import numpy as np

from fastconv import _fft
from fastconv._borders import PAD_MODES, Padding
from fastconv._fft_tiles import Problem, best_tile, rival_cycles
from fastconv._geometry import Layer, divide_up, stride_phases
from fastconv._routes import Activation, Options, Route, route_for
from fastconv._slabs import all_channels, crop

_MOST_DILATED_BYTES = 8 << 20  # a dilated kernel is transformed with its holes


class FFTRoute(Route):
    """Has no compiled steps. What the guard refuses goes to direct routes."""

    def __init__(self, layer: Layer, kind: str, options: Options) -> None:
        self.kind, self.options, self.steps, self.algorithm = kind, options, [], "fft"
        self.layer, self.weight_formats, self.is_brief = layer, [], False
        if kind == "transposed":
            (flipped,), _ = stride_phases(layer, merged=True)
            self.layer = flipped._replace(transposed=False, placements=layer.placements)
        self.direct_options = options._replace(algorithm="direct", activation=Activation(), reused=False)
        unused = next(
            (index for index, axis in enumerate(self.layer.axes[1:3]) if axis[:3] != (1, 1, 1) or axis.before), 2
        )
        self.axes = self.layer.axes[1 + unused :]
        self.index: Any = (slice(None), slice(None), *[0] * unused)
        self.padding = Padding([axis.before for axis in self.axes], PAD_MODES[layer.border])
        self.dilated_shape = (layer.groups * self.layer.outputs, self.layer.inputs, *(axis.reach for axis in self.axes))
        self.taps: Any = (..., *(slice(None, None, axis.dilation) for axis in self.axes))
        size = tuple(axis.output for axis in self.axes)
        problem = Problem(self.layer.size[0], self.dilated_shape, layer.groups, size, options.dtype, kind == "gradient")
        self.cycles, self.tile, _ = best_tile(problem)
        self.rival_cycles = rival_cycles(problem)

    def describe(self) -> tuple[int, int, str]:
        tile = self.tile
        steps = [length - axis.reach + 1 for length, axis in zip(tile, self.axes, strict=True)]
        tasks = self.layer.size[0] * math.prod(map(divide_up, self.layer.size[-len(tile) :], steps))
        spectra = 2 * math.prod(tile) * (self.layer.inputs + self.layer.outputs) * self.options.dtype.itemsize
        return tasks, spectra, f"tiles of {'x'.join(map(str, tile))}"

    def run(
        self,
        input: np.ndarray,
        weight: np.ndarray,
        bias: np.ndarray | None,
        output: np.ndarray,
        prepared: list[np.ndarray] | None = None,
        residual: np.ndarray | None = None,
    ) -> None:
        layer = self.layer
        if self.kind == "transposed":
            by_group = weight[..., ::-1, ::-1, ::-1].reshape(layer.groups, layer.inputs, *weight.shape[1:])
            weight = by_group.swapaxes(1, 2).reshape(-1, layer.inputs, *weight.shape[2:])
        dilated = weight[self.index]
        if dilated.shape != self.dilated_shape:
            dilated = np.zeros(self.dilated_shape, weight.dtype)
            dilated[self.taps] = weight[self.index]

        def redo(sample: int, spatial: tuple[slice, ...]) -> None:
            box = (slice(sample, sample + 1), *[slice(0, 1)] * (3 - len(spatial)), *spatial)
            axes, part = crop(layer.axes, layer.border, input, box)
            route = route_for(layer._replace(axes=axes), "forward", self.direct_options)
            route.run(part, weight, None, output[all_channels(box)])

        _fft.correlate(input[self.index], dilated, output[self.index], self.padding, redo, layer.groups)
        self.finish(output, bias, residual)

    def weight_gradient(
        self, input: np.ndarray, grad_output: np.ndarray, gradient: np.ndarray, sums: np.ndarray | None = None
    ) -> None:
        dilated = np.empty(self.dilated_shape, gradient.dtype)
        if _fft.weight_gradient(input[self.index], grad_output[self.index], dilated, self.padding, self.layer.groups):
            gradient[self.index] = dilated[self.taps]
        else:
            route_for(self.layer, "gradient", self.direct_options).weight_gradient(input, grad_output, gradient)


def fft_route(layer: Layer, kind: str, options: Options, threads: int) -> Route:
    """The FFT's route if it is forced or cheaper, and otherwise the compiled kernels'."""
    forced = options.algorithm == "fft"
    compiled = Route(layer, kind, options._replace(algorithm="direct") if forced else options, threads)
    strides = tuple(axis.stride for axis in layer.axes[1:] if axis.stride > 1)
    if strides and forced:
        raise ValueError(f'algorithm="fft" cannot do a stride of {max(strides)}, only of 1; use "auto"')
    if strides or not compiled.steps:
        return compiled
    transformed = FFTRoute(layer, kind, options)
    scratch_bytes = transformed.describe()[1]
    if scratch_bytes > _MOST_DILATED_BYTES and any(axis.reach > axis.kernel for axis in layer.axes):
        if forced:
            raise ValueError(f'algorithm="fft" cannot do this dilation: a tile would take {scratch_bytes} bytes')
        return compiled
    return transformed if forced or transformed.rival_cycles < compiled.cycles else compiled

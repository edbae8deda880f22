"""The route through the FFT, for long kernels at stride 1."""

import math
from typing import Any

import numpy as np

from fastconv import _fft
from fastconv._conv import conv_kernels
from fastconv._conv.routes import Options, Route, cached_routes, compiled_route
from fastconv._core.activation import IDENTITY
from fastconv._core.arrays import FLOAT64, magnitude
from fastconv._core.borders import BORDERS, PADDING_MODES, Margins
from fastconv._core.geometry import LayerShape, stride_phases
from fastconv._core.shared import NO_GUARD, STRICT
from fastconv._core.slabs import all_channels, crop

_MOST_DILATED_BYTES = 8 << 20  # a dilated kernel is transformed with its holes
# A correlation by FFTs of up to 2**32 points errs by under so many roundings of the product of its operands' 2-norms.
_MOST_ROUNDINGS = 256
_CYCLES_PER_STRIDED_ELEMENT = 3
_CYCLES_PER_MIXED_WEIGHT = 20  # to bring several input channels to even units
_FAINT = 1e-4  # of the largest result: anything smaller might be only rounding error
_LEAST_MASKED = 0.1  # the share of zeros from which whole numbers count as a mask
_direct_route = cached_routes(compiled_route)


class FFTRoute(Route):
    """Has no compiled kernels. What the guard refuses goes to direct routes.

    Unless it is forced, it is exact where they are: it rounds sums of whole numbers if its error is provably under a
    half, and leaves the other such data to them.
    """

    def __init__(self, layer: LayerShape, kind: str, options: Options) -> None:
        self.kind, self.options, self.kernels, self.algorithm = kind, options, [], "fft"
        self.layer, self.weight_formats, self.is_small, self.longest_cycles = layer, [], False, math.inf
        if kind == "transposed":
            (flipped,), _ = stride_phases(layer, merged=True)
            self.layer = flipped._replace(transposed=False, placements=layer.placements)
        self.direct_options = options._replace(algorithm="direct", activation=IDENTITY, reused=False)
        unused = next(
            (index for index, axis in enumerate(self.layer.axes[1:3]) if axis[:3] != (1, 1, 1) or axis.before), 2
        )
        self.axes = self.layer.axes[1 + unused :]
        self.index: Any = (slice(None), slice(None), *[0] * unused)
        self.padding = Margins([axis.before for axis in self.axes], BORDERS[PADDING_MODES[layer.border]])
        self.dilated_shape = (layer.groups * self.layer.outputs, self.layer.inputs, *(axis.reach for axis in self.axes))
        self.taps: Any = (..., *(slice(None, None, axis.dilation) for axis in self.axes))
        size, batch = tuple(axis.output for axis in self.axes), self.layer.size[0]
        input_shape = (batch, layer.groups, self.layer.inputs, *(axis.input for axis in self.axes))
        weight_shape = (layer.groups, self.layer.outputs, *self.dilated_shape[1:])
        self.problem = _fft.problem_for(input_shape, weight_shape, size, self.padding, options.dtype)
        self.tile = _fft.best_tile(self.problem)
        # The choice must not depend on memory order, so it allows for the slower one.
        strided = sum(
            math.prod(shape) for shape in (input_shape, (batch, *weight_shape[:2], *size)) if max(shape[1:3]) > 1
        )
        self.cycles = self.tile.cycles + _CYCLES_PER_STRIDED_ELEMENT * strided
        if self.layer.inputs > 1:
            self.cycles += _CYCLES_PER_MIXED_WEIGHT * math.prod(weight_shape)
        if kind == "gradient":
            self.cycles = _fft.gradient_cycles(batch, weight_shape, size, options.dtype)

    def describe(self) -> tuple[int, int, str]:
        scratch = self.tile.size * (self.layer.inputs + self.layer.outputs) * self.options.dtype.itemsize
        extent = "x".join(map(str, self.tile.extent[-len(self.axes) :]))
        return self.problem.batch * self.problem.groups * self.tile.tiles, scratch, f"tiles of {extent}"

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
            route = _direct_route(layer._replace(axes=axes), "forward", self.direct_options)
            route.run(part, weight, None, output[all_channels(box)])

        divisor = self._divisor(weight, input)
        if divisor:
            dtype = self._rounding_dtype(weight, input, layer.inputs * math.sqrt(layer.taps), divisor)
        else:
            dtype = None if self._spreads_mask(weight, input) else weight.dtype
        grouped, guard = _fft.by_group(dilated, 0, layer.groups), NO_GUARD if divisor else STRICT
        spectra = None if dtype is None else _fft.Spectra(self.problem._replace(dtype=dtype), grouped, guard)
        if spectra and spectra.is_finite:
            window = np.zeros(self.dilated_shape[2:], bool)
            window[self.taps] = True
            source, target = (_fft.by_group(array[self.index], 1, layer.groups) for array in (input, output))
            for sample, box in spectra.correlate(source, target, self.padding, dilated.any(axis=(0, 1)), window).undone:
                redo(sample, box)
            _round(output, divisor)
        else:
            _direct_route(layer, "forward", self.direct_options).run(input, weight, None, output)
        self.finish(output, bias, residual)

    def weight_gradient(
        self, input: np.ndarray, grad_output: np.ndarray, gradient: np.ndarray, sums: np.ndarray | None = None
    ) -> None:
        layer, direct = self.layer, _direct_route(self.layer, "gradient", self.direct_options)
        divisor, terms = self._divisor(grad_output, input), len(input) * math.sqrt(math.prod(layer.size[1:]))
        dtype = self._rounding_dtype(grad_output, input, terms, divisor) if divisor else gradient.dtype
        if dtype is not None:
            dilated = np.empty(self.dilated_shape, dtype)
            if _fft.weight_gradient(input[self.index], grad_output[self.index], dilated, self.padding, layer.groups):
                gradient[self.index] = dilated[self.taps]
                _round(gradient, divisor)
                if divisor or not self._blurs_zeros(direct, input, grad_output, gradient):
                    return
        direct.weight_gradient(input, grad_output, gradient)

    def _divisor(self, factors: np.ndarray, input: np.ndarray) -> int:
        """What makes all products of the two arrays' values whole numbers, or 0 for ordinary data."""
        kernels = conv_kernels(input.dtype)
        if self.options.algorithm != "auto" or not kernels.hold_whole_numbers(factors, input, kernels.finest_divisor):
            return 0
        return math.prod(
            1 if kernels.hold_whole_numbers(array, array, 1) else kernels.finest_divisor for array in (factors, input)
        )

    def _rounding_dtype(self, factors: np.ndarray, input: np.ndarray, terms: float, divisor: int) -> np.dtype | None:
        """The cheapest precision whose results round to the exact ones, if there is one.

        `terms` times the largest of the `factors` bounds the sum of their 2-norms over all that one result adds up.
        """
        positions = math.prod(axis.span(axis.output) for axis in self.axes)
        # NaN is passed over, because the guard keeps it out of the transforms.
        error = _MOST_ROUNDINGS * terms * magnitude(factors) * math.sqrt(positions) * magnitude(input) * divisor
        return next((dtype for dtype in (input.dtype, FLOAT64) if error * float(np.finfo(dtype).eps) < 0.5), None)

    def _spreads_mask(self, weight: np.ndarray, input: np.ndarray) -> bool:
        """Whether noise could change where a mask's result is positive. The guard sees only holes in all filters."""
        if self.options.algorithm != "auto" or weight.flat[0] < 0 or not weight.min() >= 0:
            return False
        kernels = conv_kernels(input.dtype)
        return bool(
            kernels.hold_whole_numbers(input, input, kernels.finest_divisor)
            and ((weight <= _FAINT * weight.max()) & weight.any(axis=(0, 1))).any()
            and np.count_nonzero(input) <= (1 - _LEAST_MASKED) * input.size
        )

    def _blurs_zeros(self, direct: Route, input: np.ndarray, grad_output: np.ndarray, gradient: np.ndarray) -> bool:
        """Whether rounding errors stand where `gradient` adds up only zeros. Even its largest value may be one."""
        if self.options.algorithm != "auto":
            return False
        magnitudes = np.abs(gradient).ravel()
        suspects = np.flatnonzero((magnitudes <= _FAINT * magnitudes.max()) & (magnitudes > 0))
        suspects = np.append(suspects, magnitudes.argmax())
        return direct.kernels[0].compiled.any_sums_only_zeros(input, grad_output, suspects)


def _round(array: np.ndarray, divisor: int) -> None:
    """Round in place to multiples of `1 / divisor`, unless that is 0."""
    if divisor:
        array *= divisor
        np.rint(array, out=array)
        array /= divisor
        array += 0  # leaves no negative zero


def fft_route(layer: LayerShape, kind: str, options: Options, threads: int) -> Route:
    """The FFT's route if it is forced or cheaper, and otherwise the compiled kernels'."""
    forced = options.algorithm == "fft"
    compiled = Route(layer, kind, options._replace(algorithm="direct") if forced else options, threads)
    strides = tuple(axis.stride for axis in layer.axes[1:] if axis.stride > 1)
    if strides and forced:
        raise ValueError(f'algorithm="fft" cannot do a stride of {max(strides)}, only of 1; use "auto"')
    if strides or not compiled.kernels:
        return compiled
    transformed = FFTRoute(layer, kind, options)
    scratch_bytes = transformed.describe()[1]
    if scratch_bytes > _MOST_DILATED_BYTES and any(axis.reach > axis.kernel for axis in layer.axes):
        if forced:
            raise ValueError(f'algorithm="fft" cannot do this dilation: a tile would take {scratch_bytes} bytes')
        return compiled
    return transformed if forced or transformed.cycles < compiled.cycles else compiled

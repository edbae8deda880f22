"""A convolution or its transpose as planned for certain shapes, for every rank."""

from collections.abc import Callable

import numpy as np

from fastconv._conv.planner import ALGORITHMS
from fastconv._conv.routes import Options, Route, cached_routes, compiled_route
from fastconv._conv.spec import PRECISIONS, ConvSpec
from fastconv._core import runtime
from fastconv._core.activation import parse_activation
from fastconv._core.arrays import as_array, as_native, check_real, is_native, working_dtype
from fastconv._core.frame import Frame, delivered
from fastconv._core.geometry import LayerShape, Shape, one_of
from fastconv._core.replay import note
from fastconv._core.slabs import converted_slabs

FEWEST_FFT_TAPS = 64


@cached_routes
def route_for(layer: LayerShape, kind: str, options: Options, threads: int) -> Route:
    may_transform = kind != "transposed" or layer.border == "zeros"
    is_long = options.algorithm == "auto" and layer.taps >= FEWEST_FFT_TAPS
    if may_transform and (options.algorithm == "fft" or is_long):
        from fastconv._conv.fft_route import fft_route

        return fft_route(layer, kind, options, threads)
    return compiled_route(layer, kind, options, threads)


class ConvPlan:
    """All that follows from a spec and the arrays' layouts. Without `strides`, the input is in C order."""

    def __init__(
        self, spec: ConvSpec, shape: Shape, strides: Shape | None, dtype: np.dtype, weight_shape: Shape,
        weight_dtype: np.dtype,
    ) -> None:  # fmt: skip
        self.dtype = working_dtype(weight=weight_dtype, input=dtype)
        self.frame = frame = Frame(spec.rank, shape, strides, spec.data_format)
        if frame.plain != (len(weight_shape) == spec.rank):
            hint = "input[None] has one channel" if frame.plain else "weight[None, None] is one filter of one channel"
            raise ValueError(
                f"input of shape {shape} and weight of shape {weight_shape} must both have channels, or neither; {hint}"
            )
        self.layer = spec.layer(frame.shape, (1, 1, *weight_shape) if frame.plain else weight_shape)
        self.kind, self.adjoint_kind = ("transposed", "forward") if spec.transposed else ("forward", "transposed")
        result = self.layer.input_shape if spec.transposed else self.layer.output_shape
        self.channels, self.shape = result[1], frame.outer_shape(result)
        self.weight_index = (*[None if frame.plain else slice(None)] * 2, *[None] * (3 - spec.rank))
        algorithm = one_of(spec.algorithm, "algorithm", ALGORITHMS)
        activation = parse_activation(spec.activation, self.channels)
        may_round = one_of(spec.precision, "precision", PRECISIONS) == "fast"
        weights = spec.reused, spec.uncached, spec.finite, spec.sizes_vary, may_round
        self.options = Options(self.dtype, algorithm, frame.stored_channels_last, activation, *weights)
        self.gradient_options = Options(self.dtype, algorithm, frame.stored_channels_last, may_round=may_round)
        self._small_routes: dict[str, Route] = {}

    def route(self, kind: str = "") -> Route:
        """Its own route, or that of a gradient, by its `kind`."""
        route = self._small_routes.get(kind)
        if route is None:
            route = route_for(self.layer, kind or self.kind, self.gradient_options if kind else self.options)
            if route.is_small:
                self._small_routes[kind] = route
        return route

    def run(
        self,
        input: np.ndarray,
        weight: np.ndarray,
        bias: np.ndarray | None,
        out: np.ndarray | None,
        prepare: Callable[[Route], list[np.ndarray]] | None = None,
        residual: np.ndarray | None = None,
    ) -> np.ndarray:
        frame, dtype = self.frame, self.dtype
        if out is None:
            result = frame.allocate(self.shape, dtype)
        else:
            result = frame.destination(out, self.shape, dtype, input, weight, bias, residual)
        if residual is not None and not is_laid_out_like(residual, result):
            # The kernels step through both alike, so both become dense arrays in one memory order.
            if out is not None:
                result = frame.allocate(self.shape, dtype)
            residual = delivered(residual, frame.allocate(self.shape, dtype))
        route, source, target = self.route(), frame.view(input), frame.view(result)
        weight = as_native(weight, dtype)[self.weight_index]
        residual = None if residual is None else frame.view(residual)
        if is_native(source, dtype):
            bound = route.run(source, weight, bias, target, prepare and prepare(route), residual)
            note(bound, route.longest_cycles, weight, bias)
        else:
            note(None)
            for layer, part, index in converted_slabs(self.layer, self.kind, source, dtype):
                route = route_for(layer, self.kind, self.options)
                extra = None if residual is None else residual[index]
                route.run(part, weight, bias, target[index], prepare and prepare(route), extra)
        return delivered(result, out)


plan_convolution = runtime.planned(ConvPlan)


def checked_bias(bias: object, channels: int, dtype: np.dtype) -> np.ndarray:
    bias = as_array(bias, "bias")
    if bias.shape != (channels,):
        if channels == 1 and not bias.ndim:
            return checked_bias(bias[None], 1, dtype)
        raise ValueError(f"bias must have shape ({channels},), one value for each output channel; got {bias.shape}")
    if is_native(bias, dtype) and bias.flags.c_contiguous:
        return bias
    check_real(bias.dtype, "bias")
    return bias.astype(dtype)


def is_laid_out_like(residual: np.ndarray, result: np.ndarray) -> bool:
    if residual.shape != result.shape:
        raise ValueError(f"residual must have the result's shape {result.shape}, got shape {residual.shape}")
    check_real(residual.dtype, "residual")
    steps = zip(residual.strides, result.strides, result.shape, strict=True)
    return is_native(residual, result.dtype) and all(own == other or length == 1 for own, other, length in steps)

"""Convolutions, which run on packed weights."""

import functools
import weakref
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fastconv._conv import conv_kernels
from fastconv._conv.packed import PackedWeights
from fastconv._conv.plan import checked_bias, plan_convolution
from fastconv._conv.routes import Route
from fastconv._conv.spec import ConvSpec
from fastconv._core.activation import IDENTITY
from fastconv._core.arrays import FLOAT64, as_native
from fastconv._core.caches import cached_property
from fastconv._core.geometry import Shape, hashable, padding_pairs, windows
from fastconv._core.pages import Arena
from fastconv._ops.elementwise import Instruction, bind_pass
from fastconv.graph.elementwise import check_float, common_dtype
from fastconv.graph.routing import Precedent, Router, can_be_bound
from fastconv.graph.tensors import Call, Step, Tensor, Value, broadcast_shape, channels_last, constant_key, transpose

if TYPE_CHECKING:
    from fastconv._kernels import BoundConv

_FEWEST_SKIPPED_BYTES = 8 << 20  # in a matrix product whose weights come from memory
_NEW_AXES = {
    (rank, rank + 1 + batched): (slice(None) if batched else None, *[None] * (3 - rank))
    for rank in (1, 2, 3)
    for batched in (False, True)
}


# Plans for different shapes share packed weights, which live as long as one of them does.
_routers: weakref.WeakValueDictionary[tuple[object, ...], Router] = weakref.WeakValueDictionary()


class Convolve(Step):
    """``activation(convolution(input) * scale + bias + residual) + addend``.

    The inputs are the input, the residual, the addend, and a factor and a term for each channel, with which a pointwise
    layer reads ``input_clamp(input * factor + term)``. All but the first may be None, the last two only together.

    The input has its channels last; the output has them on `channel_axis`, and may lack axes of length one.
    """

    def __init__(self, input: Value, weight: np.ndarray, channel_axis: int, spec: ConvSpec | None = None) -> None:
        super().__init__(input, None, None, None, None)
        self.weight, self.channel_axis, self.spec = weight, channel_axis, spec or ConvSpec(weight.ndim - 2)
        self.scale: np.ndarray | None = None
        self.bias: np.ndarray | None = None
        self.activation = self.input_clamp = IDENTITY
        self.arena: Arena | None = None
        self.operation = "convolution" if channel_axis == 1 else "matrix product"
        #: Similar sizes should share a format of the weights.
        self.sizes_vary = False
        #: The packed formats that it is bound to, by identity.
        self._formats: dict[int, np.ndarray] = {}
        self._precedent: Precedent | None = None

    @property
    def arrays(self) -> list[np.ndarray]:
        kept = (*self.inputs, self.weight, self.scale, self.bias, *self._formats.copy().values())
        return [array for array in kept if isinstance(array, np.ndarray)]

    @property
    def is_matrix_product(self) -> bool:
        return self._router.is_matrix_product

    @property
    def has_whole_weights(self) -> bool:
        kernels = conv_kernels(self.weight.dtype)
        weight = as_native(self.weight, self.weight.dtype)[:, :, *[None] * (5 - self.weight.ndim)]
        return weight.size > 0 and kernels.hold_whole_numbers(weight, weight, kernels.finest_divisor)

    @property
    def packed(self) -> PackedWeights:
        return self._router.packed

    @cached_property
    def _router(self) -> Router:
        weight = self.weight
        vectors = [None if vector is None else vector.tobytes() for vector in (self.scale, self.bias)]
        key = (*constant_key(weight), *vectors, self.activation, self.spec)
        found = _routers.get(key)
        if found is None:
            scale = None if self.scale is None or not weight.size else self.scale.astype(weight.dtype)
            finite = False
            if self.channel_axis != 1 and weight.nbytes >= _FEWEST_SKIPPED_BYTES:
                with np.errstate(all="ignore"):
                    largest = np.maximum(weight.max(), -weight.min())
                    finite = bool(np.isfinite(largest * (1 if scale is None else np.abs(scale).max())))
            spec = self.spec._replace(
                activation=self.activation, data_format="channels_last", uncached=True, finite=finite
            )
            found = _routers[key] = Router(PackedWeights(spec, weight, self.bias, scale=scale))
        return found

    def copy(self, inputs: list[Value | None]) -> Self:
        self._router  # noqa: B018 (made once, and shared by all copies)
        step = super().copy(inputs)
        step._formats, step._precedent = {}, None
        step.__dict__.pop("route", None)
        return step

    def use_precision(self, precision: str) -> None:
        self.spec = self.spec._replace(precision=precision)

    def shape_for(self, *inputs: Any) -> Shape | None:
        input, residual, addend, *maps = inputs
        if maps[0] is not None and broadcast_shape([input, *maps]) != input.shape:
            return None
        shape = self._router.output_shape(input.shape, self.channel_axis)
        fits = (residual is None or residual.shape == shape) and (addend is None or addend.shape == shape)
        return shape if fits else None

    @cached_property
    def route(self) -> Route:
        return self._router.route(self.tensors[0].shape, None, self.sizes_vary)

    def bind_route(self, route: Route, input: np.ndarray, out: np.ndarray, residual: np.ndarray | None) -> "BoundConv":
        """A compiled call on five-axis views."""
        formats = self.packed.pack(route, self.arena)
        for array in formats:
            self._formats[id(array)] = array
        return self.packed.bind(route, input, out, residual, formats)

    def bind(self, out: np.ndarray, *inputs: Any) -> list[Call]:
        input, residual, addend, factor, term = inputs
        may_join = factor is None or len(factor) == len(term) == 1
        arrays = self._router.arranged([input, out, residual, addend], self.channel_axis, may_join)
        calls = self._bind_arrays(arrays, [] if factor is None else [factor, term])
        if calls:
            return calls
        mapped, instruction = np.empty_like(arrays[0]), Instruction("multiply_add", (0, 1, 2), self.input_clamp)
        mapping, arrays[0] = bind_pass(mapped, [arrays[0], factor, term], [instruction]), mapped
        return [mapping, *self._bind_arrays(arrays, [])]

    def _bind_arrays(self, arrays: list[Any], maps: list[np.ndarray]) -> list[Call]:
        """No calls if the kernels cannot apply the factor and the term that `maps` holds."""
        input, out, residual, addend = arrays
        rank = self.spec.rank
        if resized := self._router.resized(input, out, residual, self.sizes_vary):
            bound, threads, precedent = resized
            self._formats[id(precedent.format)], self._precedent = precedent.format, precedent
        else:
            # The output's memory order matters more to the plan than the input's.
            route = self._router.route(input.shape, None if out.flags.c_contiguous else input.strides, self.sizes_vary)
            if not (route.kernels and route.writes_everything and can_be_bound(input, out, residual)):
                adding = [] if addend is None else [bind_pass(out, [out, addend], [Instruction("add", (0, 1))])]
                return [] if maps else [functools.partial(self.packed.run, input, out, residual), *adding]
            residual = None if residual is None else five_axes(residual, rank)
            bound = self.bind_route(route, five_axes(input, rank), five_axes(out, rank), residual)
            self._precedent = self._router.remember(route, bound, self.packed.pack(route)[0])
            threads = max([planned.threads for planned in route.kernels])
        if maps:
            factors, terms = (array.reshape(len(array), -1) for array in maps)
            if not bound.map_input(factors, terms, self.input_clamp):
                return []
        if addend is not None:
            bound.add_last(five_axes(addend, rank))
        parts = [bound]
        while parts[0].earlier is not None:
            parts.insert(0, parts[0].earlier)
        work = conv_kernels(out.dtype).ConvolutionWork
        return [work(part, threads) for part in parts]


def five_axes(array: np.ndarray, rank: int) -> np.ndarray:
    """View an array that has its channels last as kernels take it."""
    return array[_NEW_AXES[rank, array.ndim]].transpose(0, 4, 1, 2, 3)


def convolution(input: Value, weight: np.ndarray, bias: np.ndarray | None, spec: ConvSpec) -> Value:
    """On (batch, channels, *spatial)."""
    dtype = common_dtype(input, weight)
    check_float(dtype)
    if not 3 <= input.ndim <= 5 or weight.ndim != input.ndim:
        raise ValueError(f"an input of shape {input.shape} does not fit 1-D to 3-D weights of shape {weight.shape}")
    if isinstance(input, Tensor) and input.unpadded and not spec.transposed:
        source, added, border = input.unpadded
        own = padding_pairs(spec.padding, windows(input.shape[2:], weight.shape[2:], spec.stride, spec.dilation))
        if not np.any(added[:2]) and (border == spec.padding_mode == "zeros" or not np.any(own)):
            input, spec = source, spec._replace(padding=np.add(added[2:], own).tolist(), padding_mode=border)
    shape = plan_convolution(spec, input.shape, None, dtype, weight.shape, dtype).shape
    order = channels_last(input.ndim)
    step = Convolve(transpose(input, order), weight, 1, hashable(spec))
    if bias is not None:
        step.bias = checked_bias(bias, shape[1], FLOAT64)
    return step.emit(shape, dtype, order)

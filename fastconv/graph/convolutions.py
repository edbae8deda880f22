"""Convolutions, which run on packed weights."""

import functools
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np

from fastconv._conv import conv_kernels
from fastconv._conv.packed import PackedWeights
from fastconv._conv.plan import ConvPlan, checked_bias, plan_convolution
from fastconv._conv.routes import Route
from fastconv._conv.spec import ConvSpec
from fastconv._core.arrays import FLOAT64, as_native
from fastconv._core.caches import cached_property
from fastconv._core.geometry import hashable, padding_pairs, windows
from fastconv._core.pages import Arena
from fastconv.graph.elementwise import NO_ACTIVATION, check_float, common_dtype
from fastconv.graph.tensors import Call, Step, Tensor, Value, channels_last, transpose

if TYPE_CHECKING:
    from fastconv._kernels import Bound

_FEWEST_SKIPPED_BYTES = 8 << 20  # in a matrix product whose weights come from memory


# Plans for different shapes share packed weights, which live as long as one of them does. A graph owns its constants
# and never changes them, so an address stands for their values.
_packed: weakref.WeakValueDictionary[tuple[object, ...], PackedWeights] = weakref.WeakValueDictionary()
# That address must stay taken, even if only a scaled copy is packed.
_sources: weakref.WeakKeyDictionary[PackedWeights, np.ndarray] = weakref.WeakKeyDictionary()


class Convolve(Step):
    """``activation(convolution(input) * scale + bias + residual)``. The inputs are the input and the residual.

    The input has its channels last; the output has them on `channel_axis`, and may lack axes of length one.
    """

    def __init__(self, input: Value, weight: np.ndarray, channel_axis: int, spec: ConvSpec | None = None) -> None:
        super().__init__(input, None)
        self.weight, self.channel_axis, self.spec = weight, channel_axis, spec or ConvSpec(weight.ndim - 2)
        self.scale: np.ndarray | None = None
        self.bias: np.ndarray | None = None
        self.activation = NO_ACTIVATION
        self.arena: Arena | None = None
        self.operation = "convolution" if channel_axis == 1 else "matrix product"
        #: The packed formats that it is bound to, by identity.
        self._formats: dict[int, np.ndarray] = {}

    @property
    def arrays(self) -> list[np.ndarray]:
        kept = [self.weight, self.packed.weight, self.scale, self.bias, *self._formats.copy().values()]
        return [*super().arrays, *(array for array in kept if array is not None)]

    @property
    def has_whole_weights(self) -> bool:
        kernels = conv_kernels(self.weight.dtype)
        weight = as_native(self.weight, self.weight.dtype)[:, :, *[None] * (5 - self.weight.ndim)]
        return weight.size > 0 and kernels.hold_whole_numbers(weight, weight, kernels.finest_divisor)

    def _scaled_weight(self) -> np.ndarray:
        if self.scale is None or not self.weight.size:
            return self.weight
        groups, taps = self.spec.groups, [1] * (self.weight.ndim - 2)
        lengths = (1, -1) if self.spec.transposed else (-1, 1)
        factors = self.scale.astype(self.weight.dtype).reshape(groups, *lengths, *taps)
        return (self.weight.reshape(groups, -1, *self.weight.shape[1:]) * factors).reshape(self.weight.shape)

    @cached_property
    def packed(self) -> PackedWeights:
        weight = self.weight
        vectors = [None if vector is None else vector.tobytes() for vector in (self.scale, self.bias)]
        layout = (weight.ctypes.data, weight.shape, weight.strides, weight.dtype)
        key = (*layout, *vectors, self.activation, self.spec)
        found = _packed.get(key)
        if found is None:
            scaled, finite = self._scaled_weight(), False
            if self.channel_axis != 1 and weight.nbytes >= _FEWEST_SKIPPED_BYTES:
                with np.errstate(all="ignore"):
                    finite = bool(np.isfinite(scaled.sum()))
            spec = self.spec._replace(
                activation=self.activation, data_format="channels_last", uncached=True, finite=finite
            )
            found = _packed[key] = PackedWeights(spec, scaled, self.bias)
            _sources[found] = weight
        return found

    @property
    def plan(self) -> ConvPlan:
        input = self.inputs[0]
        assert input is not None
        return self.packed.plan(input.shape, None, input.dtype)

    @property
    def route(self) -> Route:
        return self.plan.route()

    def bind_route(self, route: Route, input: np.ndarray, out: np.ndarray, residual: np.ndarray | None) -> "Bound":
        """A compiled call on five-axis views."""
        self._formats.update({id(array): array for array in self.packed.pack(route, self.arena)})
        return self.packed.bind(route, input, out, residual, self.arena)

    def bind(self, out: np.ndarray, *inputs: Any) -> list[Call]:
        input, residual = inputs

        def like_input(array: np.ndarray) -> np.ndarray:
            return np.moveaxis(array, self.channel_axis, -1)[:, *[None] * (input.ndim - array.ndim)]

        arrays = [input, like_input(out), *([] if residual is None else [like_input(residual)])]
        layer = self.plan.layer
        if (
            layer.is_pointwise
            and layer.groups == 1
            and all(array.flags.c_contiguous and array.size for array in arrays)
        ):
            # One long row can be cut more evenly among the threads than a few short ones.
            arrays = [array.reshape(*[1] * (input.ndim - 2), -1, array.shape[-1]) for array in arrays]
        input, out, residual = arrays[0], arrays[1], None if residual is None else arrays[2]
        plan = self.packed.direct_plan(input, out, residual)
        if plan is None:
            return [functools.partial(self.packed.run, input, out, residual)]
        route, view = plan.route(), plan.frame.view
        parts = [self.bind_route(route, view(input), view(out), None if residual is None else view(residual))]
        while parts[0].earlier is not None:
            parts.insert(0, parts[0].earlier)
        threads = max(step.threads for step in route.kernels)
        return [conv_kernels(plan.dtype).ConvolutionWork(part, threads) for part in parts]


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

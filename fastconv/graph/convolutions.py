"""Convolutions, which run on `Convolution`."""

import functools
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np

from fastconv._conv import conv_kernels
from fastconv._conv.call import Call as ConvolutionCall
from fastconv._conv.call import checked_bias, plan_call
from fastconv._conv.convolution import Convolution
from fastconv._conv.routes import Route
from fastconv._core.arrays import FLOAT64, as_native
from fastconv._core.caches import cached_property
from fastconv._core.geometry import Padding, Sizes, hashable, padding_pairs, windows
from fastconv._core.pages import Arena
from fastconv.graph.elementwise import NO_ACTIVATION, check_float, common_dtype
from fastconv.graph.tensors import Call, Step, Tensor, Value, channels_last, transpose

if TYPE_CHECKING:
    from fastconv._kernels import Bound

_FEWEST_SKIPPED_BYTES = 8 << 20  # in a matrix product whose weights come from memory


class _Borrowing(Convolution):
    """A graph owns its constants and never changes them, so they need no copy."""

    _copies = False

    def _prepare(self, route: Route, arena: Arena | None = None) -> list[np.ndarray]:
        """The plans keep the packed forms that they use, and count them. Only the latest is kept here."""
        prepared = super()._prepare(route, arena)
        self._prepared = dict(zip(route.weight_formats, prepared, strict=True))
        return prepared


class _Packed:
    """A `Convolution`, and the constant whose address is in its key and must stay taken."""

    def __init__(self, convolution: Convolution, source: np.ndarray) -> None:
        self.convolution, self.source = convolution, source


# Plans for different shapes share packed weights, which live as long as one of them does. A graph owns its constants
# and never changes them, so an address stands for their values.
_packed: weakref.WeakValueDictionary[tuple[Any, ...], _Packed] = weakref.WeakValueDictionary()


class Convolve(Step):
    """``activation(convolution(input) * scale + bias + residual)``. The inputs are the input and the residual.

    The input has its channels last; the output has them on `channel_axis`, and may lack axes of length one.
    """

    def __init__(self, input: Value, weight: np.ndarray, channel_axis: int, **options: Any) -> None:
        super().__init__(input, None)
        self.weight, self.channel_axis, self.options = weight, channel_axis, options
        self.scale: np.ndarray | None = None
        self.bias: np.ndarray | None = None
        self.activation = NO_ACTIVATION
        self.arena: Arena | None = None
        self.operation = "convolution" if channel_axis == 1 else "matrix product"
        self._prepared: dict[int, np.ndarray] = {}

    @property
    def arrays(self) -> list[np.ndarray]:
        kept = [self.weight, self.packed.convolution._weight, self.scale, self.bias, *self._prepared.copy().values()]
        return [*super().arrays, *(array for array in kept if array is not None)]

    @property
    def has_whole_weights(self) -> bool:
        kernels = conv_kernels(self.weight.dtype)
        weight = as_native(self.weight, self.weight.dtype)[:, :, *[None] * (5 - self.weight.ndim)]
        return weight.size > 0 and kernels.hold_whole_numbers(weight, weight, kernels.finest_divisor)

    def _scaled_weight(self) -> np.ndarray:
        if self.scale is None or not self.weight.size:
            return self.weight
        groups, taps = self.options.get("groups", 1), [1] * (self.weight.ndim - 2)
        lengths = (1, -1) if self.options.get("transposed") else (-1, 1)
        factors = self.scale.astype(self.weight.dtype).reshape(groups, *lengths, *taps)
        return (self.weight.reshape(groups, -1, *self.weight.shape[1:]) * factors).reshape(self.weight.shape)

    @cached_property
    def packed(self) -> _Packed:
        weight = self.weight
        vectors = [None if vector is None else vector.tobytes() for vector in (self.scale, self.bias)]
        layout = (weight.ctypes.data, weight.shape, weight.strides, weight.dtype)
        key = (*layout, *vectors, self.activation, *self.options.items())
        found = _packed.get(key)
        if found is None:
            options = {"activation": self.activation, "data_format": "channels_last", "cached": False, **self.options}
            convolution = _Borrowing(self._scaled_weight(), self.bias, **options)
            if self.channel_axis != 1 and weight.nbytes >= _FEWEST_SKIPPED_BYTES:
                with np.errstate(all="ignore"):
                    convolution._finite = bool(np.isfinite(convolution._weight.sum()))
            found = _packed[key] = _Packed(convolution, weight)
        return found

    @property
    def call(self) -> ConvolutionCall:
        input = self.inputs[0]
        assert input is not None
        return self.packed.convolution._plan(input.shape, None, input.dtype)

    @property
    def route(self) -> Route:
        return self.call.route()

    def bind_route(self, route: Route, input: np.ndarray, out: np.ndarray, residual: np.ndarray | None) -> "Bound":
        """A compiled call on five-axis views."""
        convolution = self.packed.convolution
        self._prepared.update({id(array): array for array in convolution._prepare(route, self.arena)})
        return convolution._bind(route, input, out, residual, self.arena)

    def bind(self, out: np.ndarray, *inputs: Any) -> list[Call]:
        input, residual = inputs

        def like_input(array: np.ndarray) -> np.ndarray:
            return np.moveaxis(array, self.channel_axis, -1)[:, *[None] * (input.ndim - array.ndim)]

        arrays = [input, like_input(out), *([] if residual is None else [like_input(residual)])]
        layer = self.call.layer
        if (
            layer.is_pointwise
            and layer.groups == 1
            and all(array.flags.c_contiguous and array.size for array in arrays)
        ):
            # One long row can be cut more evenly among the threads than a few short ones.
            arrays = [array.reshape(*[1] * (input.ndim - 2), -1, array.shape[-1]) for array in arrays]
        input, out, residual = arrays[0], arrays[1], None if residual is None else arrays[2]
        call = self.packed.convolution._direct_call(input, out, residual)
        if call is None:
            return [functools.partial(self.packed.convolution, input, out, residual=residual)]
        route, view = call.route(), call.frame.view
        parts = [self.bind_route(route, view(input), view(out), None if residual is None else view(residual))]
        while parts[0].earlier is not None:
            parts.insert(0, parts[0].earlier)
        threads = max(step.threads for step in route.steps)
        return [conv_kernels(call.dtype).ConvolutionWork(part, threads) for part in parts]


def convolution(
    input: Value,
    weight: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    transposed: bool = False,
    output_padding: Sizes = 0,
) -> Value:
    """The arguments are those of `Convolution`, on (batch, channels, *spatial)."""
    rank, dtype = input.ndim - 2, common_dtype(input, weight)
    check_float(dtype)
    if not 1 <= rank <= 3 or weight.ndim != input.ndim:
        raise ValueError(f"an input of shape {input.shape} does not fit 1-D to 3-D weights of shape {weight.shape}")
    if isinstance(input, Tensor) and input.unpadded and not transposed:
        source, added, border = input.unpadded
        own = padding_pairs(padding, windows(input.shape[2:], weight.shape[2:], stride, dilation))
        if not np.any(added[:2]) and (border == padding_mode == "zeros" or not np.any(own)):
            input, padding, padding_mode = source, np.add(added[2:], own).tolist(), border
    stride, padding, dilation, output_padding = map(hashable, (stride, padding, dilation, output_padding))
    arguments = (stride, padding, (output_padding,) if transposed else None, dilation, groups, padding_mode)
    shape = plan_call(
        rank, input.shape, None, dtype, weight.shape, dtype, *arguments, None, "channels_first", "auto"
    ).shape
    order = channels_last(input.ndim)
    options = {"stride": stride, "padding": padding, "dilation": dilation, "output_padding": output_padding}
    step = Convolve(
        transpose(input, order), weight, 1, groups=groups, padding_mode=padding_mode, transposed=transposed, **options
    )
    if bias is not None:
        step.bias = checked_bias(bias, shape[1], FLOAT64)
    return step.emit(shape, dtype, order)

"""The layers that run on the convolution kernels: Conv, ConvTranspose and Linear."""

import math
from fractions import Fraction

import numpy as np

from fastconv._conv.backward import write_input_gradient, write_weight_gradient
from fastconv._conv.plan import plan_convolution
from fastconv._conv.spec import ConvSpec
from fastconv._core.activation import IDENTITY, Activation
from fastconv._core.borders import PADDING_MODES
from fastconv._core.geometry import Padding, Shape, Sizes, divide_up, one_of, whole_number
from fastconv._pool.pooling import channel_sums
from fastconv.graph import convolutions, elementwise, products
from fastconv.graph.tensors import Value
from fastconv.nn._arguments import check_input, checked_padding, sizes
from fastconv.nn._context import allocate
from fastconv.nn._passes import channels_first, channels_last, dense, in_c_order
from fastconv.nn._running import Applied
from fastconv.nn.layer import Layer
from fastconv.nn.parameter import initial_parameter, learns
from fastconv.nn.summary import Reach


class Weighted(Layer):
    """A layer with a weight and perhaps a bias, which can apply an activation as it stores its output."""

    _arrays = ("weight", "bias")
    _sets_axes = True

    def _create(self, shape: Shape, outputs: int, bias: bool) -> None:
        # PyTorch's default: uniform within one over the root of the fan-in.
        bound = 1 / math.sqrt(math.prod(shape[1:]))
        self.weight = initial_parameter(shape, bound=bound)
        self.bias = initial_parameter([outputs], bound=bound) if bias else None

    def _convolve(self, x: np.ndarray, spec: ConvSpec, needed: bool, sums_bias: bool) -> Applied:
        """Convolve a C-ordered channels-last array.

        The backward step takes the gradient before the activation. Without `sums_bias`, a later layer finds the bias's
        gradient in a pass that it makes anyway.
        """
        weight = self.weight.data if self.weight.data.ndim > 2 else self.weight.data[..., None]
        dtype = x.dtype
        plan = plan_convolution(spec, x.shape, x.strides, dtype, weight.shape, dtype)
        bias = None if self.bias is None else self.bias.data.astype(dtype, copy=False)
        output = plan.run(x, weight, bias, allocate(plan.shape, dtype))
        if not (needed or learns(self.weight) or learns(self.bias)):
            return output, None

        def backward(gradient: np.ndarray) -> np.ndarray | None:
            view = plan.frame.view
            if learns(self.weight):
                result = allocate(weight.shape, dtype)
                write_weight_gradient(plan, view(x), view(gradient), result)
                self.weight.accumulate(result.reshape(self.weight.shape))
            if sums_bias and self.bias and learns(self.bias):
                self.bias.accumulate(channel_sums(view(gradient), plan.dtype))
            if not needed:
                return None
            result = allocate(x.shape, dtype)
            write_input_gradient(plan, view(gradient), weight, view(result))
            return result

        return output, backward


class Conv(Weighted):
    """A convolution. `Conv1d`, `Conv2d` and `Conv3d` take these arguments.

    Parameters
    ----------
    in_channels, out_channels : int
    kernel_size, stride, padding, dilation, groups, padding_mode
        As in `fastconv.conv2d`.
    bias : bool
        Whether to learn a bias for each output channel.
    """

    rank: int
    transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
    ) -> None:
        self.in_channels = whole_number(in_channels, "in_channels", 1)
        self.out_channels = whole_number(out_channels, "out_channels", 1)
        self.kernel_size = sizes(kernel_size, "kernel_size", self.rank)
        self.stride, self.dilation = sizes(stride, "stride", self.rank), sizes(dilation, "dilation", self.rank)
        self.padding = checked_padding(padding, self.rank)
        self.groups = whole_number(groups, "groups", 1)
        self.padding_mode = one_of(padding_mode, "padding_mode", tuple(PADDING_MODES))
        if in_channels % groups or out_channels % groups:
            raise ValueError(f"groups={groups} must divide in_channels={in_channels} and out_channels={out_channels}")
        first, second = (in_channels, out_channels) if self.transposed else (out_channels, in_channels)
        self._create((first, second // groups, *self.kernel_size), out_channels, bias)

    def _spec(self, data_format: str = "channels_first", activation: Activation | None = None) -> ConvSpec:
        return ConvSpec(
            self.rank, self.stride, self.padding, self.dilation, self.groups, data_format, "auto", activation,
            self.transposed, getattr(self, "output_padding", 0), self.padding_mode,
        )  # fmt: skip

    def _apply(self, x: np.ndarray, needed: bool, activation: Activation = IDENTITY, sums_bias: bool = True) -> Applied:
        check_input(x, self.rank, self.in_channels)
        dtype = self.weight.data.dtype
        spec = self._spec("channels_last", activation)
        output, convolved = self._convolve(channels_last(dense(x, dtype)), spec, needed, sums_bias)

        def backward(gradient: np.ndarray) -> np.ndarray | None:
            result = convolved(channels_last(dense(gradient, dtype)))  # type: ignore[misc]
            return channels_first(result) if needed else None

        return channels_first(output), convolved and backward

    def _to_graph(self, x: Value) -> Value:
        check_input(x, self.rank, self.in_channels)  # type: ignore[arg-type]
        return convolutions.convolution(x, self.weight.data, self.bias.data if self.bias else None, self._spec())

    def _reach(self, before: Shape, after: Shape) -> Reach:
        axes = zip(self.kernel_size, self.dilation, self.stride, strict=True)
        spans = [((size - 1) * spacing + 1, stride) for size, spacing, stride in axes]
        if self.transposed:
            return [(divide_up(span, stride), Fraction(1, stride)) for span, stride in spans]
        return [(span, Fraction(stride)) for span, stride in spans]

    def _count_flops(self, before: Shape, after: Shape) -> int:
        return 2 * self.weight.data.size * math.prod((before if self.transposed else after)[2:])


class ConvTranspose(Conv):
    """A transposed convolution, in 1d, 2d or 3d. `fastconv.conv_transpose2d` describes the arguments."""

    transposed = True
    _fixed = ("padding_mode",)

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Padding = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias)
        self.output_padding = sizes(output_padding, "output_padding", self.rank, 0)


class Conv1d(Conv):
    """A `Conv` of signals, (batch, channels, length)."""

    rank = 1


class Conv2d(Conv):
    """A `Conv` of images, (batch, channels, height, width)."""

    rank = 2


class Conv3d(Conv):
    """A `Conv` of volumes, (batch, channels, depth, height, width)."""

    rank = 3


class ConvTranspose1d(ConvTranspose):
    """A `ConvTranspose` of signals."""

    rank = 1


class ConvTranspose2d(ConvTranspose):
    """A `ConvTranspose` of images."""

    rank = 2


class ConvTranspose3d(ConvTranspose):
    """A `ConvTranspose` of volumes."""

    rank = 3


class Linear(Weighted):
    """``x @ weight.T + bias``, along the last axis."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.in_features = whole_number(in_features, "in_features", 1)
        self.out_features = whole_number(out_features, "out_features", 1)
        self._create((out_features, in_features), out_features, bias)

    def _rows(self, array: np.ndarray) -> np.ndarray:
        """The samples as the pixels of one row, for a convolution with one tap."""
        return dense(in_c_order(array).reshape(-1, array.shape[-1]), self.weight.data.dtype).reshape(
            1, -1, array.shape[-1]
        )

    def _apply(self, x: np.ndarray, needed: bool, activation: Activation = IDENTITY, sums_bias: bool = True) -> Applied:
        shape = x.shape
        if x.ndim < 2 or shape[-1] != self.in_features:
            hint = f"; a Flatten before it would give {math.prod(shape[1:])} features" if x.ndim > 2 else ""
            raise ValueError(f"input must have shape (batch, {self.in_features}), got shape {shape}{hint}")
        spec = ConvSpec(1, data_format="channels_last", activation=activation)
        output, convolved = self._convolve(self._rows(x), spec, needed, sums_bias)

        def backward(gradient: np.ndarray) -> np.ndarray | None:
            result = convolved(self._rows(gradient))  # type: ignore[misc]
            return result.reshape(shape) if needed else None

        return output.reshape(*shape[:-1], -1), convolved and backward

    def _to_graph(self, x: Value) -> Value:
        product = products.matrix_product(x, self.weight.data.T)
        return elementwise.add(product, self.bias.data) if self.bias else product

    def _reach(self, before: Shape, after: Shape) -> Reach:
        return None

    def _count_flops(self, before: Shape, after: Shape) -> int:
        return 2 * self.weight.data.size * math.prod(after[1:-1])

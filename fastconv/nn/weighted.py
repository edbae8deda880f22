"""The layers that run on the convolution kernels: Conv, ConvTranspose and Linear."""

import math
from typing import Any

from fastconv._conv.spec import ConvSpec
from fastconv._core.borders import PADDING_MODES
from fastconv._core.geometry import Padding, Shape, Sizes, one_of, whole_number
from fastconv.graph import operators
from fastconv.nn._arguments import check_input, checked_padding, sizes
from fastconv.nn._running import floats
from fastconv.nn.layer import Layer
from fastconv.nn.parameter import data_of, initial_parameter


class Weighted(Layer):
    """A layer with a weight and perhaps a bias."""

    _arrays = ("weight", "bias")
    _sets_axes = True

    def _create(self, shape: Shape, outputs: int, bias: bool) -> None:
        # PyTorch's default: uniform within one over the root of the fan-in.
        bound = 1 / math.sqrt(math.prod(shape[1:]))
        self.weight = initial_parameter(shape, bound=bound)
        self.bias = initial_parameter([outputs], bound=bound) if bias else None

    def _operands(self, x: Any) -> tuple[Any, Any, Any]:
        weight, bias = self.weight.data, data_of(self.bias)
        return floats(x, weight), weight, None if bias is None else floats(bias, weight)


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

    def _spec(self) -> ConvSpec:
        return ConvSpec(
            self.rank, self.stride, self.padding, self.dilation, self.groups, transposed=self.transposed,
            output_padding=getattr(self, "output_padding", 0), padding_mode=self.padding_mode,
        )  # fmt: skip

    def _apply(self, x: Any) -> Any:
        check_input(x, self.rank, self.in_channels)
        return operators.convolution(*self._operands(x), spec=self._spec())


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

    def _apply(self, x: Any) -> Any:
        if x.ndim < 2 or x.shape[-1] != self.in_features:
            hint = f"; a Flatten before it would give {math.prod(x.shape[1:])} features" if x.ndim > 2 else ""
            raise ValueError(f"input must have shape (batch, {self.in_features}), got shape {x.shape}{hint}")
        return operators.linear(*self._operands(x))

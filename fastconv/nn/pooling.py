"""Pooling layers."""

from typing import Any

from fastconv._core.geometry import Padding, Sizes, each_axis, pool_stride, whole_number
from fastconv._pool.pooling import OutputSize, PoolSpec
from fastconv.graph import operators
from fastconv.nn._arguments import check_input, checked_padding, sizes
from fastconv.nn._running import floats
from fastconv.nn.layer import Layer


class Pool(Layer):
    """What the pools share."""

    rank: int

    def _spec(self) -> PoolSpec:
        raise NotImplementedError

    def _apply(self, x: Any) -> Any:
        check_input(x, self.rank)
        return operators.pool(floats(x), spec=self._spec())


class SlidingPool(Pool):
    """A pool whose windows have one size."""

    def __init__(self, kernel_size: Sizes, stride: Sizes | None, padding: Padding, ceil_mode: bool) -> None:
        self.kernel_size = sizes(kernel_size, "kernel_size", self.rank)
        self.stride = sizes(pool_stride(stride, self.kernel_size), "stride", self.rank)
        self.padding, self.ceil_mode = checked_padding(padding, self.rank), bool(ceil_mode)


class MaxPool(SlidingPool):
    """The largest value in each window, in 1d, 2d or 3d. `fastconv.max_pool2d` describes the arguments."""

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Padding = 0,
        dilation: Sizes = 1,
        *,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.dilation = sizes(dilation, "dilation", self.rank)

    def _spec(self) -> PoolSpec:
        windows = self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        return PoolSpec(self.rank, "max", "channels_first", *windows)


class AvgPool(SlidingPool):
    """The mean of each window, in 1d, 2d or 3d. `fastconv.avg_pool2d` describes the arguments."""

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.count_include_pad = bool(count_include_pad)
        self.divisor_override = (
            None if divisor_override is None else whole_number(divisor_override, "divisor_override", 1)
        )

    def _spec(self) -> PoolSpec:
        windows = self.kernel_size, self.stride, self.padding, 1, self.ceil_mode
        return PoolSpec(self.rank, "average", "channels_first", *windows, self.count_include_pad, self.divisor_override)


class AdaptivePool(Pool):
    """A pool of as many windows as `output_size` says. None for an axis keeps its size."""

    _kind: str

    def __init__(self, output_size: OutputSize) -> None:
        self.output_size = tuple(
            None if size is None else whole_number(size, "output_size", 1)
            for size in each_axis(output_size, "output_size", self.rank)
        )

    def _spec(self) -> PoolSpec:
        return PoolSpec(self.rank, self._kind, adaptive=True, output_size=self.output_size)


class AdaptiveAvgPool(AdaptivePool):
    """The means of as many windows as `output_size` says, in 1d, 2d or 3d. None for an axis keeps its size."""

    _kind = "average"


class AdaptiveMaxPool(AdaptivePool):
    """The largest values in the windows of an `AdaptiveAvgPool`."""

    _kind = "max"


class MaxPool1d(MaxPool):
    """A `MaxPool` of signals."""

    rank = 1


class MaxPool2d(MaxPool):
    """A `MaxPool` of images."""

    rank = 2


class MaxPool3d(MaxPool):
    """A `MaxPool` of volumes."""

    rank = 3


class AvgPool1d(AvgPool):
    """An `AvgPool` of signals."""

    rank = 1


class AvgPool2d(AvgPool):
    """An `AvgPool` of images."""

    rank = 2


class AvgPool3d(AvgPool):
    """An `AvgPool` of volumes."""

    rank = 3


class AdaptiveAvgPool1d(AdaptiveAvgPool):
    """An `AdaptiveAvgPool` of signals."""

    rank = 1


class AdaptiveAvgPool2d(AdaptiveAvgPool):
    """An `AdaptiveAvgPool` of images."""

    rank = 2


class AdaptiveAvgPool3d(AdaptiveAvgPool):
    """An `AdaptiveAvgPool` of volumes."""

    rank = 3


class AdaptiveMaxPool1d(AdaptiveMaxPool):
    """An `AdaptiveMaxPool` of signals."""

    rank = 1


class AdaptiveMaxPool2d(AdaptiveMaxPool):
    """An `AdaptiveMaxPool` of images."""

    rank = 2


class AdaptiveMaxPool3d(AdaptiveMaxPool):
    """An `AdaptiveMaxPool` of volumes."""

    rank = 3

"""Pooling layers."""

from fractions import Fraction

import numpy as np

from fastconv._core.geometry import Padding, Shape, Sizes, divide_up, each_axis, pool_stride, whole_number
from fastconv._pool.pooling import OutputSize, PoolSpec, plan_pooling, pool_backward
from fastconv.graph import statistics
from fastconv.graph.tensors import Value
from fastconv.nn._arguments import check_input, checked_padding, sizes
from fastconv.nn._context import allocate
from fastconv.nn._passes import channels_first, channels_last, dense
from fastconv.nn._running import Applied
from fastconv.nn.layer import Layer
from fastconv.nn.summary import Reach, scales


class Pool(Layer):
    """What the pools share."""

    rank: int

    def _spec(self, data_format: str = "channels_first") -> PoolSpec:
        raise NotImplementedError

    def _apply(self, x: np.ndarray, needed: bool) -> Applied:
        check_input(x, self.rank)
        x = channels_last(dense(x))
        shape, dtype, spec = x.shape, x.dtype, self._spec("channels_last")
        plan = plan_pooling(spec, shape, x.strides, dtype)
        output, view = allocate(plan.shape, dtype), plan.frame.view
        plan.run(view(x), view(output), None)
        if not needed:
            return channels_first(output), None
        values = None
        if spec.kind == "max":
            plan.check_indexable()
            values = x

        def backward(gradient: np.ndarray) -> np.ndarray:
            result, gradient = allocate(shape, dtype), channels_last(dense(gradient, dtype))
            if plan.widens_gradient:
                input = result if values is None else values
                result[...] = pool_backward(spec, gradient, input)
            else:
                source, target = view(gradient), view(result)
                plan.kernel(True, True).bind_gradient(source, target if values is None else view(values), target)()
            return channels_first(result)

        return channels_first(output), backward

    def _to_graph(self, x: Value) -> Value:
        check_input(x, self.rank)  # type: ignore[arg-type]
        return statistics.pool(x, self._spec())


class SlidingPool(Pool):
    """A pool whose windows have one size."""

    def __init__(self, kernel_size: Sizes, stride: Sizes | None, padding: Padding, ceil_mode: bool) -> None:
        self.kernel_size = sizes(kernel_size, "kernel_size", self.rank)
        self.stride = sizes(pool_stride(stride, self.kernel_size), "stride", self.rank)
        self.padding, self.ceil_mode = checked_padding(padding, self.rank), bool(ceil_mode)

    def _reach(self, before: Shape, after: Shape) -> Reach:
        axes = zip(self.kernel_size, getattr(self, "dilation", [1] * self.rank), self.stride, strict=True)
        return [((size - 1) * spacing + 1, Fraction(stride)) for size, spacing, stride in axes]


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

    def _spec(self, data_format: str = "channels_first") -> PoolSpec:
        windows = self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        return PoolSpec(self.rank, "max", data_format, *windows)

    def _tiles(self, shape: Shape) -> bool:
        """Whether each element of such an input is in exactly one window."""
        plain = (self.stride, self.padding, self.dilation) == (self.kernel_size, (0,) * self.rank, (1,) * self.rank)
        return plain and len(shape) == self.rank + 2 and not any(map(int.__mod__, shape[2:], self.kernel_size))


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

    def _spec(self, data_format: str = "channels_first") -> PoolSpec:
        windows = self.kernel_size, self.stride, self.padding, 1, self.ceil_mode
        return PoolSpec(self.rank, "average", data_format, *windows, self.count_include_pad, self.divisor_override)


class AdaptiveAvgPool(Pool):
    """The means of as many windows as `output_size` says, in 1d, 2d or 3d. None for an axis keeps its size."""

    def __init__(self, output_size: OutputSize) -> None:
        self.output_size = tuple(
            None if size is None else whole_number(size, "output_size", 1)
            for size in each_axis(output_size, "output_size", self.rank)
        )

    def _spec(self, data_format: str = "channels_first") -> PoolSpec:
        return PoolSpec(self.rank, "average", data_format, adaptive=True, output_size=self.output_size)

    def _reach(self, before: Shape, after: Shape) -> Reach:
        return [
            (max(divide_up((index + 1) * length, count) - index * length // count for index in range(count)), scale)
            for length, count, scale in zip(before[2:], after[2:], scales(before, after), strict=True)
        ]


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

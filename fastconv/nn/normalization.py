"""Normalisations."""

import functools
from typing import Any

import numpy as np

from fastconv._core.geometry import Sizes, is_sequence, whole_number
from fastconv.graph import operators
from fastconv.nn._arguments import check_input, number
from fastconv.nn._context import initial
from fastconv.nn._running import floats
from fastconv.nn.layer import Layer
from fastconv.nn.parameter import data_of, initial_parameter


class BatchNorm(Layer):
    """Give each channel a mean of 0 and a variance of 1 over the batch, then a learned scale and shift.

    Parameters
    ----------
    num_features : int
        The number of channels.
    eps : float
        Added to the variance.
    momentum : float or None
        The weight of each new batch in the running statistics. None weighs all batches equally.
    affine : bool
        Whether to learn the scale and the shift.
    track_running_stats : bool
        Whether to keep running statistics, which evaluation mode then uses in place of the batch's.
    """

    rank: int
    _arrays = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        self.num_features, self.eps = whole_number(num_features, "num_features", 1), number(eps, "eps", 0)
        self.momentum = None if momentum is None else number(momentum, "momentum", 0, 1)
        self.affine, self.track_running_stats = bool(affine), bool(track_running_stats)
        self.weight, self.bias = (initial_parameter([num_features], value) if affine else None for value in (1, 0))
        if track_running_stats:
            self.running_mean, self.running_var = initial([num_features], 0), initial([num_features], 1)
            self.num_batches_tracked = np.zeros((), np.int64)
            self.buffer_names = ("running_mean", "running_var", "num_batches_tracked")
        else:
            self.running_mean = self.running_var = self.num_batches_tracked = None  # type: ignore[assignment]

    def _share(self) -> float:
        """Count a batch, and return its weight in the running statistics."""
        self.num_batches_tracked += 1
        return 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum

    @np.errstate(all="ignore")
    def _track(self, count: int, moments: np.ndarray) -> None:
        self._remember_buffers()
        (mean, variance), share = moments.astype(np.float64), self._share()
        self.running_mean += share * (mean - self.running_mean)
        self.running_var += share * (variance * (count / (count - 1)) - self.running_var)

    def _measured(self, x: Any, weight: Any, bias: Any) -> tuple[Any, Any, int]:
        """The output, the means and the variances, and how many values each of those comes from."""
        return *operators.batch_norm_training(x, weight, bias, epsilon=self.eps), x.size // x.shape[1]

    def _apply(self, x: Any) -> Any:
        check_input(x, 0 if self.rank == 1 and x.ndim == 2 else self.rank, self.num_features)
        weight, bias = data_of(self.weight), data_of(self.bias)
        x = floats(x, self.running_mean if weight is None else weight)
        if self.track_running_stats and not self.training:
            mean, variance = (np.asarray(each, x.dtype) for each in (self.running_mean, self.running_var))
            return operators.batch_norm(x, weight, bias, mean, variance, epsilon=self.eps)
        output, moments, count = self._measured(x, weight, bias)
        if count == 1:
            raise ValueError(f"its statistics need more than one value a channel, got shape {x.shape}")
        if self.track_running_stats:
            moments._recording.when_computed(moments, functools.partial(self._track, count))
        return output


class BatchNorm1d(BatchNorm):
    """A `BatchNorm` of (batch, channels) or (batch, channels, length)."""

    rank = 1


class BatchNorm2d(BatchNorm):
    """A `BatchNorm` of images."""

    rank = 2


class BatchNorm3d(BatchNorm):
    """A `BatchNorm` of volumes."""

    rank = 3


class InstanceNorm(BatchNorm):
    """Give each channel of each sample a mean of 0 and a variance of 1. The arguments are those of `BatchNorm`."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)

    def _share(self) -> float:
        return self.momentum or 0

    def _measured(self, x: Any, weight: Any, bias: Any) -> tuple[Any, Any, int]:
        check_input(x, self.rank, self.num_features)
        output = operators.group_norm(x, weight, bias, groups=self.num_features, epsilon=self.eps)
        axes, count = tuple(range(2, x.ndim)), x.size // (x.shape[0] * x.shape[1])
        if not self.track_running_stats:
            return output, None, count
        x = operators.detach(x)
        return output, np.stack([x.mean(axes).mean(0), x.var(axes).mean(0)]), count


class InstanceNorm1d(InstanceNorm):
    """An `InstanceNorm` of signals."""

    rank = 1


class InstanceNorm2d(InstanceNorm):
    """An `InstanceNorm` of images."""

    rank = 2


class InstanceNorm3d(InstanceNorm):
    """An `InstanceNorm` of volumes."""

    rank = 3


class GroupNorm(Layer):
    """Give each of a sample's `num_groups` groups of channels a mean of 0 and a variance of 1.

    If it is `affine`, it then applies a learned scale and shift to each channel.
    """

    _arrays = ("weight", "bias")

    def __init__(self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True) -> None:
        self.num_groups = whole_number(num_groups, "num_groups", 1)
        self.num_channels = whole_number(num_channels, "num_channels", 1)
        self.eps, self.affine = number(eps, "eps", 0), bool(affine)
        if num_channels % num_groups:
            raise ValueError(f"num_groups={num_groups} must divide num_channels={num_channels}")
        self.weight, self.bias = (initial_parameter([num_channels], value) if affine else None for value in (1, 0))

    def _apply(self, x: Any) -> Any:
        check_input(x, min(max(x.ndim - 2, 0), 3), self.num_channels)
        weight, bias = data_of(self.weight), data_of(self.bias)
        return operators.group_norm(floats(x, weight), weight, bias, groups=self.num_groups, epsilon=self.eps)


class LayerNorm(Layer):
    """Give the last axes, whose lengths are `normalized_shape`, a mean of 0 and a variance of 1.

    With `elementwise_affine` it then applies a learned scale, and with `bias` a shift. To normalise the channels of
    images, pass it ``np.moveaxis(x, 1, -1)``, which costs nothing.
    """

    _arrays = ("weight", "bias")

    def __init__(
        self, normalized_shape: Sizes, eps: float = 1e-5, elementwise_affine: bool = True, bias: bool = True
    ) -> None:
        lengths: Any = normalized_shape if is_sequence(normalized_shape) else [normalized_shape]
        self.normalized_shape = shape = tuple(whole_number(length, "normalized_shape", 1) for length in lengths)
        self.eps, self.elementwise_affine = number(eps, "eps", 0), bool(elementwise_affine)
        if not shape:
            raise ValueError("normalized_shape must have at least one axis")
        self.weight = initial_parameter(shape, 1) if elementwise_affine else None
        self.bias = initial_parameter(shape, 0) if elementwise_affine and bias else None

    def _apply(self, x: Any) -> Any:
        shape, weight = self.normalized_shape, data_of(self.weight)
        if x.shape[-len(shape) :] != shape:
            hint = "; np.moveaxis(x, 1, -1) puts the channels last" if x.shape[1:2] == shape else ""
            raise ValueError(f"the input's shape must end in {shape}, got shape {x.shape}{hint}")
        return operators.layer_norm(floats(x, weight), weight, data_of(self.bias), rank=len(shape), epsilon=self.eps)


class Standardize(Layer):
    """``(x - mean) / std``, with fixed numbers: one of each, or one for each channel.

    As a model's first layer it scales raw data, such as uint8 pixels, a batch at a time, and is saved with the model.
    """

    def __init__(self, mean: float | tuple[float, ...] = 0.0, std: float | tuple[float, ...] = 1.0) -> None:
        self.mean, self.std = (
            tuple(number(item, name) for item in (values if is_sequence(values) else [values]))  # type: ignore
            for values, name in ((mean, "mean"), (std, "std"))
        )
        if not all(self.std):
            raise ValueError(f"std must not be 0, got {std}")

    def _apply(self, x: Any) -> Any:
        if x.ndim < 2 or {len(self.mean), len(self.std)} - {1, x.shape[1]}:
            raise ValueError(f"input must have {max(len(self.mean), len(self.std))} channels, got shape {x.shape}")
        x = floats(x)
        scale, mean, ones = (np.full(x.shape[1], each, x.dtype) for each in (np.reciprocal(self.std), self.mean, 1))
        return operators.batch_norm(x, scale, None, mean, ones, epsilon=0.0)

"""Batch normalisation, which takes an activation and a max pool after it into its own passes."""

import numpy as np

from fastconv._core.activation import IDENTITY, Activation
from fastconv._core.geometry import is_sequence, whole_number
from fastconv._ops.operations import SweepKind
from fastconv.graph import statistics
from fastconv.graph.tensors import Value, checked_axis
from fastconv.nn._arguments import check_input, number
from fastconv.nn._context import initial
from fastconv.nn._passes import Windows, channels_last, dense, new_dense, sweep, tiling_windows
from fastconv.nn._running import Applied, run
from fastconv.nn.freezing import unfused
from fastconv.nn.layer import Layer
from fastconv.nn.parameter import initial_parameter, learns
from fastconv.nn.pooling import MaxPool
from fastconv.nn.weighted import Weighted

# The rows of a sweep's coefficients.
CENTER, SCALE, SHIFT, DRIFT, OFFSET = range(5)
_SAMPLED_PIXELS = 16


def _moments(x: np.ndarray, coefficients: np.ndarray, windows: Windows | None) -> tuple[np.ndarray, np.ndarray]:
    """Each channel's mean and variance, in one pass. Sums are taken about a guess at the mean, so that none cancel."""
    pixels = channels_last(x).reshape(-1, x.shape[1])
    sample = pixels[:: len(pixels) // _SAMPLED_PIXELS | 1]
    mean = np.add.reduce(sample, dtype=np.float64) / len(sample)
    for _ in range(2):
        coefficients[CENTER] = mean
        sums = sweep(SweepKind.MOMENTS, x, coefficients=coefficients, summing=True, windows=windows)
        distance, square = sums / len(pixels)
        mean, excess = coefficients[CENTER] + distance, distance * distance
        variance = np.maximum(square - excess, 0)
        if not (excess > 16 * variance).any():
            break
    return mean, variance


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

    def _track(self, mean: np.ndarray, variance: np.ndarray, count: int) -> None:
        self._remember_buffers()
        self.num_batches_tracked += 1
        share = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        self.running_mean += share * (mean - self.running_mean)
        self.running_var += share * (variance * (count / (count - 1)) - self.running_var)

    @np.errstate(all="ignore")
    def _apply(
        self,
        x: np.ndarray,
        needed: bool,
        activation: Activation = IDENTITY,
        pool: MaxPool | None = None,
        source: Weighted | None = None,
    ) -> Applied:
        """`source` is the layer that made `x` for this one alone. Its bias's gradient is found here."""
        check_input(x, 0 if self.rank == 1 and x.ndim == 2 else self.rank, self.num_features)
        held = self.weight.data if self.weight else self.running_mean
        x = dense(x, None if held is None else held.dtype)
        count, from_batch = x.size // x.shape[1], self.training or not self.track_running_stats
        coefficients, windows = np.zeros((5, x.shape[1]), x.dtype), None
        gain, shift = self.weight.data if self.weight else 1, self.bias.data if self.bias else 0
        if from_batch:
            if count == 1:
                raise ValueError(f"a batch's statistics need more than one value a channel, got shape {x.shape}")
            if pool and pool._tiles(x.shape):
                # The gain's sign decides which pixel of a window wins, so the pass for the statistics can pool too.
                windows, pool = tiling_windows(x, pool.kernel_size), None
                coefficients[SCALE] = np.sign(gain)
            mean, variance = _moments(x, coefficients, windows)
            if self.track_running_stats:
                self._track(mean, variance, count)
        else:
            mean, variance = self.running_mean, self.running_var.astype(np.float64)
        inverse = (variance + self.eps) ** -0.5
        coefficients[CENTER], scale = mean, gain * inverse
        rounding = mean - coefficients[CENTER]
        coefficients[SCALE], coefficients[SHIFT] = scale, shift - rounding * scale
        kept = x if windows is None else windows.chosen
        output = sweep(SweepKind.BATCH_NORM, kept, None, new_dense(kept.shape, x.dtype), activation, coefficients)
        wanted = needed or learns(self.weight) or learns(self.bias)
        output, unpool = run(pool, output, wanted) if pool else (output, None)

        @np.errstate(all="ignore")
        def backward(gradient: np.ndarray) -> np.ndarray | None:
            gradient = dense(unpool(gradient) if unpool else gradient, x.dtype)
            total, moment = sweep(SweepKind.GRADIENT_SUMS, kept, gradient, None, activation, coefficients, True)
            moment = (moment - rounding * total) * inverse
            if self.weight and self.bias:
                self.weight.accumulate(moment)
                self.bias.accumulate(total)
            if source and source.bias:
                source.bias.accumulate(np.zeros_like(total) if from_batch else total * scale)
            if not needed:
                return None
            if from_batch:
                drift = moment * inverse * scale / -count
                coefficients[DRIFT], coefficients[OFFSET] = drift, total * scale / -count - rounding * drift
            result = x if source else new_dense(x.shape, x.dtype)
            return sweep(SweepKind.BATCH_NORM_GRADIENT, x, gradient, result, activation, coefficients, windows=windows)

        return output, backward if wanted else None

    def _to_graph(self, x: Value) -> Value:
        if not self.track_running_stats:
            return unfused(x, self)
        ones = np.ones(self.num_features)
        weight, bias = self.weight.data if self.weight else ones, self.bias.data if self.bias else 0 * ones
        return statistics.batch_norm(x, weight, bias, self.running_mean, self.running_var, epsilon=self.eps)


class BatchNorm1d(BatchNorm):
    """A `BatchNorm` of (batch, channels) or (batch, channels, length)."""

    rank = 1


class BatchNorm2d(BatchNorm):
    """A `BatchNorm` of images."""

    rank = 2


class BatchNorm3d(BatchNorm):
    """A `BatchNorm` of volumes."""

    rank = 3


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

    def _apply(self, x: np.ndarray, needed: bool) -> Applied:
        if x.ndim < 2 or {len(self.mean), len(self.std)} - {1, x.shape[1]}:
            raise ValueError(f"input must have {max(len(self.mean), len(self.std))} channels, got shape {x.shape}")

        def scaled(values: np.ndarray, center: tuple[float, ...] = (0,)) -> np.ndarray:
            values = dense(values)
            coefficients = np.zeros((3, values.shape[1]), values.dtype)
            coefficients[CENTER], coefficients[SCALE] = center, np.reciprocal(self.std)
            result = new_dense(values.shape, values.dtype)
            return sweep(SweepKind.BATCH_NORM, values, None, result, IDENTITY, coefficients)

        return scaled(x, self.mean), scaled if needed else None

    def _to_graph(self, x: Value) -> Value:
        channels = x.shape[checked_axis(1, x.ndim)]
        mean, std = (np.array(values * (channels if len(values) == 1 else 1)) for values in (self.mean, self.std))
        return statistics.batch_norm(x, np.sign(std), np.zeros_like(std), mean, std**2, epsilon=0)

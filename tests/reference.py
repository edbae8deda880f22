"""The first oracle: convolution and pooling as plain float64 NumPy sums, sharing no code with fastconv.

Every array is (batch, channels, *spatial), with any number of spatial axes.
"""

import math

import numpy as np


def per_axis(value, rank):
    return tuple(value) if isinstance(value, tuple | list) else (value,) * rank


def padding_pairs(padding, sizes, kernel, stride, dilation):
    """One (before, after) pair per axis, from any form of padding."""
    if not isinstance(padding, str):
        return [per_axis(width, 2) for width in per_axis(padding, len(sizes))]
    pairs = []
    for size, taps, step, gap in zip(sizes, kernel, stride, dilation, strict=True):
        reach = gap * (taps - 1)
        total = max((math.ceil(size / step) - 1) * step + reach + 1 - size, 0)
        named = {"valid": (0, 0), "full": (reach, reach), "causal": (reach, 0), "same": (total // 2, -(-total // 2))}
        pairs.append(named[padding])
    return pairs


class Windows:
    """Where each tap of a sliding window falls in the padded input."""

    def __init__(self, sizes, kernel, stride, padding, dilation, ceil_mode=False):
        self.sizes = sizes
        self.kernel, self.stride, self.dilation = (per_axis(value, len(sizes)) for value in (kernel, stride, dilation))
        self.pairs = padding_pairs(padding, sizes, self.kernel, self.stride, self.dilation)
        self.counts, self.overhang = [], []
        for size, taps, step, gap, pair in zip(sizes, self.kernel, self.stride, self.dilation, self.pairs, strict=True):
            room = size + sum(pair) - gap * (taps - 1) - 1
            count = (-(-room // step) if ceil_mode else room // step) + 1
            if ceil_mode and (count - 1) * step >= size + pair[0]:
                count -= 1
            self.counts.append(count)
            self.overhang.append((0, max((count - 1) * step - room, 0)))

    def __iter__(self):
        """Each tap, with the index that picks its element of every window."""
        for tap in np.ndindex(*self.kernel):
            axes = zip(tap, self.dilation, self.stride, self.counts, strict=True)
            yield tap, (..., *(slice(at * gap, at * gap + count * step, step) for at, gap, step, count in axes))

    def pad(self, array, value, overhang_value):
        unpadded = [(0, 0)] * (array.ndim - len(self.sizes))
        array = np.pad(array, unpadded + self.pairs, constant_values=value)
        return np.pad(array, unpadded + self.overhang, constant_values=overhang_value)

    def crop(self, padded):
        axes = zip(self.sizes, self.pairs, strict=True)
        return padded[(..., *(slice(before, before + size) for size, (before, _) in axes))]


def _border_sources(size, pair, mode):
    """For each element of a padded axis, the input element that it copies."""
    return np.pad(np.arange(size), pair, {"replicate": "edge", "circular": "wrap"}.get(mode, mode))


def pad(input, pairs, mode):
    if mode == "zeros":
        return np.pad(input, [(0, 0), (0, 0), *pairs])
    for axis, pair in enumerate(pairs, 2):
        input = input.take(_border_sources(input.shape[axis], pair, mode), axis)
    return input


def _fold(padded, windows, mode):
    """The adjoint of `pad`."""
    if mode == "zeros":
        return windows.crop(padded)
    for axis, (size, pair) in enumerate(zip(windows.sizes, windows.pairs, strict=True), 2):
        elements = np.moveaxis(padded, axis, 0)
        folded = np.zeros((size, *elements.shape[1:]))
        np.add.at(folded, _border_sources(size, pair, mode), elements)
        padded = np.moveaxis(folded, 0, axis)
    return padded


def _as_matrices(array, groups):
    """(batch, groups, channels of a group, positions)."""
    batch, channels, *sizes = array.shape
    return np.asarray(array, np.float64).reshape(batch, groups, channels // groups, math.prod(sizes))


def _tap_matrices(weight, tap, groups):
    return np.array(weight[(..., *tap)], np.float64).reshape(groups, len(weight) // groups, weight.shape[1])


def _gather(padded, weight, windows, groups):
    total = sum(
        _tap_matrices(weight, tap, groups) @ _as_matrices(padded[elements], groups) for tap, elements in windows
    )
    return total.reshape(len(padded), len(weight), *windows.counts)


def _scatter(values, weight, windows, groups):
    """The adjoint of `_gather`."""
    sizes = [size + sum(pair) for size, pair in zip(windows.sizes, windows.pairs, strict=True)]
    padded = np.zeros((len(values), weight.shape[1] * groups, *sizes))
    matrices = _as_matrices(values, groups)
    for tap, elements in windows:
        padded[elements] += (_tap_matrices(weight, tap, groups).mT @ matrices).reshape(padded[elements].shape)
    return padded


def _weight_gradient(values, padded, weight_shape, windows, groups):
    gradient = np.zeros(weight_shape)
    matrices = _as_matrices(values, groups)
    for tap, elements in windows:
        gradient[(..., *tap)] = (matrices @ _as_matrices(padded[elements], groups).mT).sum(0).reshape(weight_shape[:2])
    return gradient


def _bias_gradient(grad_output):
    return _as_matrices(grad_output, 1).sum(-1).sum((0, 1))


def activate(values, activation):
    name, slope = activation if isinstance(activation, tuple) else (activation, 0.01)
    if name == "leaky_relu":
        return np.where(values < 0, slope * values, values)
    return np.clip(values, *{None: (-np.inf, np.inf), "relu": (0, np.inf), "relu6": (0, 6)}[name])


def _finish(sums, bias, activation):
    if bias is not None:
        sums = sums + np.reshape(bias, (-1,) + (1,) * (sums.ndim - 2))
    return activate(sums, activation)


def conv(input, weight, bias=None, stride=1, padding=0, dilation=1, groups=1, padding_mode="zeros", activation=None):
    windows = Windows(input.shape[2:], weight.shape[2:], stride, padding, dilation)
    return _finish(_gather(pad(input, windows.pairs, padding_mode), weight, windows, groups), bias, activation)


def conv_backward(grad_output, input, weight, stride=1, padding=0, dilation=1, groups=1, padding_mode="zeros"):
    windows = Windows(input.shape[2:], weight.shape[2:], stride, padding, dilation)
    return (
        _fold(_scatter(grad_output, weight, windows, groups), windows, padding_mode),
        _weight_gradient(grad_output, pad(input, windows.pairs, padding_mode), weight.shape, windows, groups),
        _bias_gradient(grad_output),
    )


def transposed_windows(sizes, kernel, stride, padding, output_padding, dilation):
    """The windows of the convolution whose adjoint takes an input of `sizes`."""
    stride, output_padding, dilation = (per_axis(value, len(sizes)) for value in (stride, output_padding, dilation))
    pairs = padding_pairs(padding, sizes, kernel, stride, dilation)
    axes = zip(sizes, kernel, stride, pairs, output_padding, dilation, strict=True)
    grown = [(size - 1) * step + gap * (taps - 1) + 1 - sum(pair) + more for size, taps, step, pair, more, gap in axes]
    windows = Windows(grown, kernel, stride, pairs, dilation)
    windows.counts = list(sizes)
    return windows


def conv_transpose(
    input, weight, bias=None, stride=1, padding=0, output_padding=0, groups=1, dilation=1, activation=None
):
    windows = transposed_windows(input.shape[2:], weight.shape[2:], stride, padding, output_padding, dilation)
    return _finish(windows.crop(_scatter(input, weight, windows, groups)), bias, activation)


def conv_transpose_backward(grad_output, input, weight, stride=1, padding=0, output_padding=0, groups=1, dilation=1):
    windows = transposed_windows(input.shape[2:], weight.shape[2:], stride, padding, output_padding, dilation)
    padded = pad(grad_output, windows.pairs, "zeros")
    return (
        _gather(padded, weight, windows, groups),
        _weight_gradient(input, padded, weight.shape, windows, groups),
        _bias_gradient(grad_output),
    )


def _positions(sizes):
    return np.arange(math.prod(sizes)).reshape(sizes)


def _largest(input, candidates, shape):
    """Scan arrays of flat positions (-1 is padding) as PyTorch does: the first maximum wins, or else the last NaN."""
    flat = input.reshape(*input.shape[:2], math.prod(input.shape[2:]))
    best, indices = np.zeros(shape, input.dtype), np.full(shape, -1)
    for positions in candidates:
        values = flat[:, :, positions]
        wins = (positions >= 0) & ((indices < 0) | (values > best) | np.isnan(values))
        best, indices = np.where(wins, values, best), np.where(wins, positions, indices)
    return best, indices


def max_pool(input, kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False):
    """Maxima in the input's dtype, and their indices: -1 for a window of padding alone."""
    windows = Windows(input.shape[2:], kernel_size, stride or kernel_size, padding, dilation, ceil_mode)
    positions = windows.pad(_positions(input.shape[2:]), -1, -1)
    return _largest(input, (positions[elements] for _, elements in windows), (*input.shape[:2], *windows.counts))


def max_pool_backward(grad_output, indices, input_shape):
    gradient = np.zeros((*input_shape[:2], math.prod(input_shape[2:])))
    sample, channel, *_ = np.indices(indices.shape, sparse=True)
    np.add.at(gradient, (sample, channel, indices), grad_output.astype(np.float64))
    return gradient.reshape(input_shape)


def _averaging(sizes, kernel_size, stride=None, padding=0, ceil_mode=False, count_include_pad=True, divisor_override=0):
    windows = Windows(sizes, kernel_size, stride or kernel_size, padding, 1, ceil_mode)
    counted = windows.pad(np.ones(sizes), count_include_pad, 0)
    return windows, divisor_override or sum(counted[elements] for _, elements in windows)


def avg_pool(input, *arguments, **options):
    windows, divisor = _averaging(input.shape[2:], *arguments, **options)
    padded = windows.pad(input.astype(np.float64), 0, 0)
    return sum(padded[elements] for _, elements in windows) / divisor


def avg_pool_backward(grad_output, input_shape, *arguments, **options):
    windows, divisor = _averaging(input_shape[2:], *arguments, **options)
    padded, share = windows.pad(np.zeros(input_shape), 0, 0), grad_output.astype(np.float64) / divisor
    for _, elements in windows:
        padded[elements] += share
    return windows.crop(padded)


def _adaptive_shape(shape, output_size):
    counts = per_axis(output_size, len(shape) - 2)
    return (*shape[:2], *(count or size for count, size in zip(counts, shape[2:], strict=True)))


def _adaptive_windows(sizes, counts):
    """Each output element, with the index of its window."""
    for element in np.ndindex(*counts):
        axes = zip(element, sizes, counts, strict=True)
        window = (slice(at * size // count, -(-(at + 1) * size // count)) for at, size, count in axes)
        yield (..., *element), (..., *window)


def adaptive_avg_pool(input, output_size):
    output = np.zeros(_adaptive_shape(input.shape, output_size))
    for element, window in _adaptive_windows(input.shape[2:], output.shape[2:]):
        output[element] = _as_matrices(input[window], 1).mean(-1)[:, 0]
    return output


def adaptive_avg_pool_backward(grad_output, input_shape):
    gradient = np.zeros(input_shape)
    for element, window in _adaptive_windows(input_shape[2:], grad_output.shape[2:]):
        share = grad_output[element].astype(np.float64) / math.prod(gradient[window].shape[2:])
        gradient[window] += share.reshape(share.shape + (1,) * (gradient.ndim - 2))
    return gradient


def adaptive_max_pool(input, output_size):
    shape = _adaptive_shape(input.shape, output_size)
    output, indices, positions = np.zeros(shape, input.dtype), np.zeros(shape, np.int64), _positions(input.shape[2:])
    for element, window in _adaptive_windows(input.shape[2:], shape[2:]):
        output[element], indices[element] = _largest(input, positions[window].flat, shape[:2])
    return output, indices

"""PyTorch's convolutions, pools, normalisations and products."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from fastconv._conv.spec import ConvSpec
from fastconv._core.geometry import Sizes, hashable
from fastconv._pool.pooling import OutputSize, PoolSpec
from fastconv.graph import convolutions, products, statistics
from fastconv.graph.movement import reshape
from fastconv.graph.tensors import Tensor, Value
from fastconv.torch._compiler.registry import listed, operator, operator_in_ranks
from fastconv.torch._compiler.shapes import swap_axes

_layer = functools.partial(operator, is_heavy=True)
_layer_in_ranks = functools.partial(operator_in_ranks, is_heavy=True)


def _per_axis(sizes: Sizes) -> Sizes:
    """PyTorch repeats a sequence of one number."""
    return sizes[0] if isinstance(sizes, tuple | list) and len(sizes) == 1 else sizes


def _check_constant(*weights: Value | None) -> None:
    if any(isinstance(weight, Tensor) for weight in weights):
        raise ValueError("its weights are computed")


# One parameter a line would bury the operators in their signatures.
# fmt: off


@_layer_in_ranks("conv")
def convolution(
    rank: int, input: Value, weight: Value, bias: Value | None = None, stride: Sizes = 1, padding: Sizes | str = 0,
    dilation: Sizes = 1, groups: int = 1,
) -> Value:
    _check_constant(weight, bias)
    spec = ConvSpec(rank, _per_axis(stride), _per_axis(padding), _per_axis(dilation), groups)
    return convolutions.convolution(input, weight, bias, spec)


@_layer_in_ranks("conv_transpose")
def transposed_convolution(
    rank: int, input: Value, weight: Value, bias: Value | None = None, stride: Sizes = 1, padding: Sizes = 0,
    output_padding: Sizes = 0, groups: int = 1, dilation: Sizes = 1,
) -> Value:
    _check_constant(weight, bias)
    stride, padding, output_padding, dilation = map(_per_axis, (stride, padding, output_padding, dilation))
    spec = ConvSpec(rank, stride, padding, dilation, groups, transposed=True, output_padding=output_padding)
    return convolutions.convolution(input, weight, bias, spec)


@_layer_in_ranks("max_pool")
def max_pool(
    rank: int, input: Value, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, dilation: Sizes = 1,
    ceil_mode: bool = False, return_indices: bool = False,
) -> Value:
    window = map(_per_axis, (kernel_size, stride, padding, dilation))
    return _pool(input, PoolSpec(rank, "max", "channels_first", *window, ceil_mode))


@_layer_in_ranks("avg_pool")
def average_pool(
    rank: int, input: Value, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0,
    ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int | None = None,
) -> Value:
    window = map(_per_axis, (kernel_size, stride, padding))
    spec = PoolSpec(rank, "average", "channels_first", *window, 1, ceil_mode, count_include_pad, divisor_override)
    return _pool(input, spec)


@_layer_in_ranks("adaptive_avg_pool")
def adaptive_average_pool(rank: int, input: Value, output_size: OutputSize) -> Value:
    if set(listed(output_size)) == {1}:
        return statistics.reduce("mean", input, range(-rank, 0))
    return _pool(input, PoolSpec(rank, "average", adaptive=True, output_size=output_size))


@_layer_in_ranks("adaptive_max_pool")
def adaptive_max_pool(rank: int, input: Value, output_size: OutputSize, return_indices: bool = False) -> Value:
    return _pool(input, PoolSpec(rank, "max", adaptive=True, output_size=output_size))


def _pool(input: Value, spec: PoolSpec) -> Value:
    if input.ndim != spec.rank + 2:
        raise ValueError("its input has no batch axis")
    return statistics.pool(input, hashable(spec))


def _affine(input: Value, weight: Value | None, bias: Value | None) -> tuple[Value, Value]:
    _check_constant(weight, bias)
    ones, zeros = np.ones(input.shape[1], input.dtype), np.zeros(input.shape[1], input.dtype)
    return ones if weight is None else weight, zeros if bias is None else bias


def _normalize_channels(
    input: Value, axes: Sequence[int], weight: Value | None, bias: Value | None, epsilon: float
) -> Value:
    shape = (-1, *[1] * (input.ndim - 2))
    weight, bias = (None if vector is None else reshape(vector, shape) for vector in (weight, bias))
    return statistics.normalize(input, axes, weight, bias, epsilon=epsilon)


@_layer("batch_norm")
def batch_norm(
    input: Value, running_mean: Value | None, running_var: Value | None, weight: Value | None = None,
    bias: Value | None = None, training: bool = False, momentum: float = 0.1, eps: float = 1e-5,
) -> Value:
    if not training:
        _check_constant(running_mean, running_var)
        return statistics.batch_norm(input, *_affine(input, weight, bias), running_mean, running_var, epsilon=eps)
    if running_mean is not None or running_var is not None:
        raise ValueError("it updates running statistics")
    return _normalize_channels(input, (0, *range(2, input.ndim)), weight, bias, eps)


@_layer("instance_norm")
def instance_norm(
    input: Value, running_mean: Value | None = None, running_var: Value | None = None, weight: Value | None = None,
    bias: Value | None = None, use_input_stats: bool = True, momentum: float = 0.1, eps: float = 1e-5,
) -> Value:
    if not use_input_stats:
        return batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
    if running_mean is not None or running_var is not None:
        raise ValueError("it updates running statistics")
    return _normalize_channels(input, range(2, input.ndim), weight, bias, eps)


@_layer("group_norm")
def group_norm(
    input: Value, num_groups: int, weight: Value | None = None, bias: Value | None = None, eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Value:
    return statistics.group_norm(input, *_affine(input, weight, bias), groups=num_groups, epsilon=eps)


@_layer("layer_norm")
def layer_norm(
    input: Value, normalized_shape: Sequence[int], weight: Value | None = None, bias: Value | None = None,
    eps: float = 1e-5, cudnn_enable: bool = True,
) -> Value:
    return statistics.normalize(input, _last_axes(input, normalized_shape), weight, bias, epsilon=eps)


@_layer("rms_norm")
def rms_norm(
    input: Value, normalized_shape: Sequence[int], weight: Value | None = None, eps: float | None = None
) -> Value:
    epsilon = float(np.finfo(input.dtype).eps) if eps is None else eps
    return statistics.normalize(input, _last_axes(input, normalized_shape), weight, epsilon=epsilon, centers=False)


def _last_axes(input: Value, shape: Sequence[int]) -> range:
    return range(input.ndim - len(listed(shape)), input.ndim)


@_layer("scaled_dot_product_attention", any_size=False)
def attention(
    query: Value, key: Value, value: Value, attn_mask: Value | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, scale: float | None = None, enable_gqa: bool = False,
) -> Value:
    # PyTorch gives zeros for a query that a mask hides all keys from.
    if attn_mask is not None or dropout_p or is_causal or enable_gqa:
        raise ValueError("it has a mask, dropout or grouped queries")
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    return products.attention(query, swap_axes(key, -2, -1), value, None, scale)


# fmt: on


@_layer("linear")
def linear(input: Value, weight: Value, bias: Value | None = None) -> Value:
    return statistics.weighted(products.matrix_product(input, swap_axes(weight, 0, -1)), None, bias)


@_layer("matmul", "mm", "bmm")
def matrix_product(input: Value, other: Value) -> Value:
    return products.matrix_product(input, other)

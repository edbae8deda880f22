"""PyTorch's convolutions, pools, normalisations and products."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastconv._conv.spec import ConvSpec
from fastconv._core.geometry import Sizes, hashable
from fastconv._pool.pooling import OutputSize, PoolSpec
from fastconv.graph import operators as op
from fastconv.graph import products, statistics
from fastconv.torch._compiler.arithmetic import add, apply, power, reduce, scale
from fastconv.torch._compiler.registry import Updated, Value, are_symbols, listed, operator, operator_in_ranks
from fastconv.torch._compiler.shapes import swap_axes, unbind

_MOST_KEPT_KEYS = 512  # PyTorch's attention keeps no scores for its gradient, and ours keeps all

_layer = functools.partial(operator, is_heavy=True)
_layer_in_ranks = functools.partial(operator_in_ranks, is_heavy=True)


def _per_axis(sizes: Sizes | str | None) -> Any:
    """PyTorch repeats a sequence of one number."""
    return sizes[0] if isinstance(sizes, tuple | list) and len(sizes) == 1 else sizes


# One parameter a line would bury the operators in their signatures.
# fmt: off


@_layer_in_ranks("conv")
def convolution(
    rank: int, input: Value, weight: Value, bias: Value | None = None, stride: Sizes = 1, padding: Sizes | str = 0,
    dilation: Sizes = 1, groups: int = 1,
) -> Value:
    spec = ConvSpec(rank, _per_axis(stride), _per_axis(padding), _per_axis(dilation), groups)
    return op.convolution(input, weight, bias, spec=hashable(spec))


@_layer_in_ranks("conv_transpose")
def transposed_convolution(
    rank: int, input: Value, weight: Value, bias: Value | None = None, stride: Sizes = 1, padding: Sizes = 0,
    output_padding: Sizes = 0, groups: int = 1, dilation: Sizes = 1,
) -> Value:
    stride, padding, output_padding, dilation = map(_per_axis, (stride, padding, output_padding, dilation))
    spec = ConvSpec(rank, stride, padding, dilation, groups, transposed=True, output_padding=output_padding)
    return op.convolution(input, weight, bias, spec=hashable(spec))


@_layer_in_ranks("max_pool")
def max_pool(
    rank: int, input: Value, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, dilation: Sizes = 1,
    ceil_mode: bool = False, return_indices: bool = False,
) -> Value:
    kernel_size, stride, padding, dilation = map(_per_axis, (kernel_size, stride, padding, dilation))
    return _pool(input, PoolSpec(rank, "max", "channels_first", kernel_size, stride, padding, dilation, ceil_mode))


@_layer_in_ranks("avg_pool")
def average_pool(
    rank: int, input: Value, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0,
    ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int | None = None,
) -> Value:
    kernel_size, stride, padding = map(_per_axis, (kernel_size, stride, padding))
    spec = PoolSpec(rank, "average", "channels_first", kernel_size, stride, padding, ceil_mode=ceil_mode)
    return _pool(input, spec._replace(count_include_pad=count_include_pad, divisor_override=divisor_override))


@_layer_in_ranks("adaptive_avg_pool")
def adaptive_average_pool(rank: int, input: Value, output_size: OutputSize) -> Value:
    if set(listed(output_size)) == {1}:
        return reduce("mean", input, list(range(-rank, 0)), True)
    return _pool(input, PoolSpec(rank, "average", adaptive=True, output_size=output_size))


@_layer_in_ranks("adaptive_max_pool")
def adaptive_max_pool(rank: int, input: Value, output_size: OutputSize, return_indices: bool = False) -> Value:
    return _pool(input, PoolSpec(rank, "max", adaptive=True, output_size=output_size))


def _pool(input: Value, spec: PoolSpec) -> Value:
    if input.ndim != spec.rank + 2:
        raise ValueError("its input has no batch axis")
    return op.pool(input, spec=hashable(spec))


@_layer("batch_norm")
def batch_norm(
    input: Value, running_mean: Value | None, running_var: Value | None, weight: Value | None = None,
    bias: Value | None = None, training: bool = False, momentum: float = 0.1, eps: float = 1e-5,
) -> Value | Updated:
    if not training:
        return op.batch_norm(input, weight, bias, running_mean, running_var, epsilon=eps)
    if running_mean is None or running_var is None:
        return op.batch_norm_training(input, weight, bias, epsilon=eps)[0]
    result, moments = op.batch_norm_training(input, weight, bias, epsilon=eps)
    count = input.size // input.shape[1]
    olds, shares = (running_mean, running_var), (momentum, momentum * count / (count - 1))
    triples = zip(olds, unbind(moments), shares, strict=True)
    return Updated(result, [(old, add(scale(old, 1 - momentum), new, alpha=share)) for old, new, share in triples])


@_layer("instance_norm")
def instance_norm(
    input: Value, running_mean: Value | None = None, running_var: Value | None = None, weight: Value | None = None,
    bias: Value | None = None, use_input_stats: bool = True, momentum: float = 0.1, eps: float = 1e-5,
) -> Value:
    if not use_input_stats:
        return op.batch_norm(input, weight, bias, running_mean, running_var, epsilon=eps)
    if running_mean is not None or running_var is not None:
        raise ValueError("it updates running statistics")
    return group_norm(input, input.shape[1], weight, bias, eps)


@_layer("group_norm")
def group_norm(
    input: Value, num_groups: int, weight: Value | None = None, bias: Value | None = None, eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Value:
    # With constant weights, it takes the kernel that the other front ends do for inference.
    weight = np.ones(input.shape[1], input.dtype) if weight is None and not are_symbols(input) else weight
    return op.group_norm(input, weight, bias, groups=num_groups, epsilon=eps)


@_layer("layer_norm")
def layer_norm(
    input: Value, normalized_shape: Sequence[int], weight: Value | None = None, bias: Value | None = None,
    eps: float = 1e-5, cudnn_enable: bool = True,
) -> Value:
    return op.layer_norm(input, weight, bias, rank=len(listed(normalized_shape)), epsilon=eps)


@_layer("rms_norm")
def rms_norm(
    input: Value, normalized_shape: Sequence[int], weight: Value | None = None, eps: float | None = None
) -> Value:
    axes = list(range(input.ndim - len(listed(normalized_shape)), input.ndim))
    epsilon = float(np.finfo(input.dtype).eps) if eps is None else eps
    if not are_symbols(input, weight):
        return statistics.normalize(input, axes, weight, epsilon=epsilon, centers=False)  # type: ignore[arg-type]
    result = apply(np.multiply, input, power(add(reduce("mean", power(input, 2), axes, True), epsilon), -0.5))
    return result if weight is None else apply(np.multiply, result, weight)


@_layer("scaled_dot_product_attention", any_size=False)
def attention(
    query: Value, key: Value, value: Value, attn_mask: Value | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, scale: float | None = None, enable_gqa: bool = False,
) -> Value:
    # PyTorch gives zeros for a query that a mask hides all keys from.
    if attn_mask is not None or dropout_p or is_causal or enable_gqa:
        raise ValueError("it has a mask, dropout or grouped queries")
    factor, key = 1 / math.sqrt(query.shape[-1]) if scale is None else scale, swap_axes(key, -2, -1)
    if not are_symbols(query, key, value):
        return products.attention(query, key, value, None, factor)  # type: ignore[arg-type]
    if key.shape[-1] > _MOST_KEPT_KEYS:
        raise ValueError("its gradient would keep too many scores")
    return op.matmul(op.softmax(op.matmul(apply(np.multiply, query, factor), key), axis=-1), value)


# fmt: on


@_layer("linear")
def linear(input: Value, weight: Value, bias: Value | None = None) -> Value:
    return op.linear(input, weight, bias)


@_layer("matmul", "mm", "bmm")
def matrix_product(input: Value, other: Value) -> Value:
    return op.matmul(input, other)

"""The operators of networks besides convolution and pooling."""

from typing import TYPE_CHECKING

import numpy as np

from fastconv._core import runtime

if TYPE_CHECKING:
    from fastconv._ops import (
        _graph_kernels,
        _layer_kernels,
        _product_kernels,
        _quantized_kernels,
        _recurrent_kernels,
        _reduction_kernels,
        _vision_kernels,
    )


@runtime.per_instruction_set
def graph_kernels(dtype: np.dtype) -> "_graph_kernels.Module":
    return runtime.kernels(dtype, "_graph_kernels")


@runtime.per_instruction_set
def layer_kernels(dtype: np.dtype) -> "_layer_kernels.Module":
    return runtime.kernels(dtype, "_layer_kernels")


@runtime.per_instruction_set
def product_kernels(dtype: np.dtype) -> "_product_kernels.Module":
    return runtime.kernels(dtype, "_product_kernels")


@runtime.per_instruction_set
def quantized_kernels() -> "_quantized_kernels.Module":
    return runtime.kernels(np.dtype(np.float32), "_quantized_kernels")


@runtime.per_instruction_set
def reduction_kernels(dtype: np.dtype) -> "_reduction_kernels.Module":
    return runtime.kernels(dtype, "_reduction_kernels")


@runtime.per_instruction_set
def recurrent_kernels(dtype: np.dtype) -> "_recurrent_kernels.Module":
    return runtime.kernels(dtype, "_recurrent_kernels")


@runtime.per_instruction_set
def vision_kernels(dtype: np.dtype) -> "_vision_kernels.Module":
    return runtime.kernels(dtype, "_vision_kernels")

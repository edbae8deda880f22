"""The operators of networks besides convolution and pooling."""

from typing import TYPE_CHECKING

import numpy as np

from fastconv._core import runtime

if TYPE_CHECKING:
    from fastconv._ops import _graph_kernels, _layer_kernels


@runtime.per_instruction_set
def graph_kernels(dtype: np.dtype) -> "_graph_kernels.Module":
    return runtime.kernels(dtype, "_graph_kernels")


@runtime.per_instruction_set
def layer_kernels(dtype: np.dtype) -> "_layer_kernels.Module":
    return runtime.kernels(dtype, "_layer_kernels")

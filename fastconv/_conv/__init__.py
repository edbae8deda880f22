"""Convolution, transposed convolution and their gradients."""

from typing import TYPE_CHECKING

import numpy as np

from fastconv._core import runtime

if TYPE_CHECKING:
    from fastconv._kernels import Module


@runtime.per_instruction_set
def conv_kernels(dtype: np.dtype) -> "Module":
    return runtime.kernels(dtype, "_kernels")

"""Pooling and its gradients."""

from typing import TYPE_CHECKING

import numpy as np

from fastconv._core import runtime

if TYPE_CHECKING:
    from fastconv._pool._pool_kernels import Module


@runtime.per_instruction_set
def pool_kernels(dtype: np.dtype) -> "Module":
    return runtime.kernels(dtype, "_pool_kernels")

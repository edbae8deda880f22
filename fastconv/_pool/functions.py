"""Max, average and adaptive pooling, and their gradients. The 1-D and 3-D forms follow from the 2-D ones."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastconv._core.geometry import Padding, Sizes
from fastconv._core.ranks import RANK, other_ranks
from fastconv._core.runtime import replayed
from fastconv._pool.pooling import OutputSize, PoolSpec, pool, pool_backward

# One argument a line would bury the functions in their signatures.
# fmt: off


@replayed
def max_pool2d(
    input: ArrayLike, kernel_size: Sizes, stride: Sizes | None = None, padding: Padding = 0, dilation: Sizes = 1,
    ceil_mode: bool = False, return_indices: bool = False, *, data_format: str = "channels_first",
    out: np.ndarray | None = None,
) -> Any:
    """The largest value in each window. The first of equal values wins, and a NaN beats everything.

    Parameters
    ----------
    input : array_like
        Shape (batch, channels, height, width), or without the batch, or a plain (height, width). Any real dtype, which
        the result keeps.
    kernel_size, stride, dilation : int, or one for each axis
        The stride defaults to the kernel's size.
    padding : int, one int or (before, after) pair for each axis, or str
        As in `conv2d`. Padding never wins, and a window of padding alone raises ValueError.
    ceil_mode : bool
        Keep a last window that reaches past the padding, if it starts inside the input.
    return_indices : bool
        Also return where each maximum is, as an int64 index into its channel's flattened input.
    data_format, out
        As in `conv2d`.

    Examples
    --------
    >>> import numpy as np, fastconv as fc
    >>> fc.max_pool2d(np.arange(8, dtype=np.uint8).reshape(1, 2, 4), 2)
    array([[[5, 7]]], dtype=uint8)
    """
    spec = PoolSpec(RANK, "max", data_format, kernel_size, stride, padding, dilation, ceil_mode)
    return pool(spec, input, out, return_indices)


max_pool1d, max_pool3d = other_ranks(max_pool2d)


@replayed
def max_pool2d_backward(
    grad_output: ArrayLike, input: ArrayLike, kernel_size: Sizes, stride: Sizes | None = None, padding: Padding = 0,
    dilation: Sizes = 1, ceil_mode: bool = False, *, indices: ArrayLike | None = None,
    data_format: str = "channels_first",
) -> np.ndarray:
    """The gradient of `max_pool2d`'s input. Without `indices`, it finds the maxima again."""
    spec = PoolSpec(RANK, "max", data_format, kernel_size, stride, padding, dilation, ceil_mode)
    return pool_backward(spec, grad_output, input, indices)


max_pool1d_backward, max_pool3d_backward = other_ranks(max_pool2d_backward)


@replayed
def avg_pool2d(
    input: ArrayLike, kernel_size: Sizes, stride: Sizes | None = None, padding: Padding = 0, ceil_mode: bool = False,
    count_include_pad: bool = True, divisor_override: int | None = None, *, data_format: str = "channels_first",
    out: np.ndarray | None = None,
) -> np.ndarray:
    """The mean of each window, of dtype ``np.result_type(input, np.float32)``.

    Parameters
    ----------
    count_include_pad : bool
        Count the padding's zeros in the mean.
    divisor_override : int, optional
        Divide each window's sum by this instead.

    The other parameters are as in `max_pool2d`.

    Examples
    --------
    >>> import numpy as np, fastconv as fc
    >>> fc.avg_pool2d(np.arange(8.0).reshape(1, 2, 4), 2)
    array([[[2.5, 4.5]]])
    """
    spec = PoolSpec(RANK, "average", data_format, kernel_size, stride, padding, 1, ceil_mode, count_include_pad,
                    divisor_override)
    return pool(spec, input, out)


avg_pool1d, avg_pool3d = other_ranks(avg_pool2d)


@replayed
def avg_pool2d_backward(
    grad_output: ArrayLike, input: ArrayLike, kernel_size: Sizes, stride: Sizes | None = None, padding: Padding = 0,
    ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int | None = None, *,
    data_format: str = "channels_first",
) -> np.ndarray:
    """The gradient of `avg_pool2d`'s input."""
    spec = PoolSpec(RANK, "average", data_format, kernel_size, stride, padding, 1, ceil_mode, count_include_pad,
                    divisor_override)
    return pool_backward(spec, grad_output, input)


avg_pool1d_backward, avg_pool3d_backward = other_ranks(avg_pool2d_backward)


@replayed
def adaptive_avg_pool2d(
    input: ArrayLike, output_size: OutputSize, *, data_format: str = "channels_first", out: np.ndarray | None = None,
) -> np.ndarray:
    """The means of as many windows as `output_size` says. None for an axis keeps its size.

    Of ``n`` windows on ``size`` elements, window ``i`` spans ``floor(i * size / n)`` to ``ceil((i + 1) * size / n)``.

    Examples
    --------
    >>> import numpy as np, fastconv as fc
    >>> fc.adaptive_avg_pool2d(np.arange(8.0).reshape(1, 2, 4), 1)
    array([[[3.5]]])
    """
    return pool(PoolSpec(RANK, "average", data_format, adaptive=True, output_size=output_size), input, out)


adaptive_avg_pool1d, adaptive_avg_pool3d = other_ranks(adaptive_avg_pool2d)


@replayed
def adaptive_avg_pool2d_backward(
    grad_output: ArrayLike, input: ArrayLike, output_size: OutputSize, *, data_format: str = "channels_first",
) -> np.ndarray:
    """The gradient of `adaptive_avg_pool2d`'s input."""
    spec = PoolSpec(RANK, "average", data_format, adaptive=True, output_size=output_size)
    return pool_backward(spec, grad_output, input)


adaptive_avg_pool1d_backward, adaptive_avg_pool3d_backward = other_ranks(adaptive_avg_pool2d_backward)


@replayed
def adaptive_max_pool2d(
    input: ArrayLike, output_size: OutputSize, return_indices: bool = False, *, data_format: str = "channels_first",
    out: np.ndarray | None = None,
) -> Any:
    """Like `max_pool2d`, on the windows of `adaptive_avg_pool2d`."""
    return pool(PoolSpec(RANK, "max", data_format, adaptive=True, output_size=output_size), input, out, return_indices)


adaptive_max_pool1d, adaptive_max_pool3d = other_ranks(adaptive_max_pool2d)


@replayed
def adaptive_max_pool2d_backward(
    grad_output: ArrayLike, input: ArrayLike, output_size: OutputSize, *, indices: ArrayLike | None = None,
    data_format: str = "channels_first",
) -> np.ndarray:
    """The gradient of `adaptive_max_pool2d`'s input. Without `indices`, it finds the maxima again."""
    spec = PoolSpec(RANK, "max", data_format, adaptive=True, output_size=output_size)
    return pool_backward(spec, grad_output, input, indices)


adaptive_max_pool1d_backward, adaptive_max_pool3d_backward = other_ranks(adaptive_max_pool2d_backward)

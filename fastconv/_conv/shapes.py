"""The shapes of results, for libraries that build on fastconv."""

from collections.abc import Sequence

from fastconv._conv.call import plan_call
from fastconv._core.arrays import FLOAT32
from fastconv._core.geometry import Padding, Shape, Sizes, checked_shape, is_sequence
from fastconv._pool.pooling import Pooling


def _rank(spatial_axes: int, name: str) -> int:
    if not 1 <= spatial_axes <= 3:
        raise ValueError(f"{name} must have 1 to 3 spatial axes, got {spatial_axes}")
    return spatial_axes


def _result_shape(input_shape: Sequence[int], weight_shape: Sequence[int], data_format: str, *window: object) -> Shape:
    shape, weight = checked_shape(input_shape, "input_shape"), checked_shape(weight_shape, "weight_shape")
    rank = _rank(len(weight) - 2, "weight_shape")
    return plan_call(rank, shape, None, FLOAT32, weight, FLOAT32, *window, "zeros", None, data_format, "auto").shape


def conv_output_shape(
    input_shape: Sequence[int],
    weight_shape: Sequence[int],
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    data_format: str = "channels_first",
) -> Shape:
    """The shape that `conv1d`, `conv2d` or `conv3d` gives. Raises what that call would.

    Examples
    --------
    >>> import fastconv as fc
    >>> fc.conv_output_shape((8, 3, 224, 224), (64, 3, 7, 7), stride=2, padding=3)
    (8, 64, 112, 112)
    """
    return _result_shape(input_shape, weight_shape, data_format, stride, padding, None, dilation, groups)


def conv_transpose_output_shape(
    input_shape: Sequence[int],
    weight_shape: Sequence[int],
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    data_format: str = "channels_first",
) -> Shape:
    """The shape that `conv_transpose1d`, `conv_transpose2d` or `conv_transpose3d` gives."""
    return _result_shape(input_shape, weight_shape, data_format, stride, padding, (output_padding,), dilation, groups)


def pool_output_shape(
    input_shape: Sequence[int],
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    *,
    data_format: str = "channels_first",
) -> Shape:
    """The shape that a max or average pool gives. If `kernel_size` is one int, the input must have a batch axis."""
    shape = checked_shape(input_shape, "input_shape")
    rank = len(kernel_size) if is_sequence(kernel_size) else len(shape) - 2  # type: ignore[arg-type]
    window = (kernel_size, stride, padding, dilation, ceil_mode, True, None)
    return Pooling(_rank(rank, "kernel_size"), shape, None, FLOAT32, data_format, "max", window).shape

"""The shapes of results, for libraries that build on fastconv."""

from collections.abc import Sequence

from fastconv._conv.plan import plan_convolution
from fastconv._conv.spec import ConvSpec
from fastconv._core.arrays import FLOAT32
from fastconv._core.geometry import Padding, Shape, Sizes, checked_shape, is_sequence
from fastconv._pool.pooling import PoolPlan, PoolSpec


def _rank(spatial_axes: int, name: str) -> int:
    if not 1 <= spatial_axes <= 3:
        raise ValueError(f"{name} must have 1 to 3 spatial axes, got {spatial_axes}")
    return spatial_axes


def _spatial_axes(shape: Shape) -> int:
    """A shape that is too short to have two leading axes is that of a plain array."""
    return len(shape) - 2 if len(shape) > 2 else len(shape)


def _result_shape(input_shape: Sequence[int], weight_shape: Sequence[int], spec: ConvSpec) -> Shape:
    shape, weight = checked_shape(input_shape, "input_shape"), checked_shape(weight_shape, "weight_shape")
    spec = spec._replace(rank=_rank(_spatial_axes(weight), "weight_shape"))
    return plan_convolution(spec, shape, None, FLOAT32, weight, FLOAT32).shape


# One argument a line would bury the wrappers in their signatures.
# fmt: off


def conv_output_shape(
    input_shape: Sequence[int], weight_shape: Sequence[int], stride: Sizes = 1, padding: Padding = 0,
    dilation: Sizes = 1, groups: int = 1, *, data_format: str = "channels_first",
) -> Shape:
    """The shape that `conv1d`, `conv2d` or `conv3d` gives. Raises what that call would.

    Examples
    --------
    >>> import fastconv as fc
    >>> fc.conv_output_shape((8, 3, 224, 224), (64, 3, 7, 7), stride=2, padding=3)
    (8, 64, 112, 112)
    """
    return _result_shape(input_shape, weight_shape, ConvSpec(0, stride, padding, dilation, groups, data_format))


def conv_transpose_output_shape(
    input_shape: Sequence[int], weight_shape: Sequence[int], stride: Sizes = 1, padding: Padding = 0,
    output_padding: Sizes = 0, groups: int = 1, dilation: Sizes = 1, *, data_format: str = "channels_first",
) -> Shape:
    """The shape that `conv_transpose1d`, `conv_transpose2d` or `conv_transpose3d` gives."""
    spec = ConvSpec(0, stride, padding, dilation, groups, data_format, transposed=True, output_padding=output_padding)
    return _result_shape(input_shape, weight_shape, spec)


def pool_output_shape(
    input_shape: Sequence[int], kernel_size: Sizes, stride: Sizes | None = None, padding: Padding = 0,
    dilation: Sizes = 1, ceil_mode: bool = False, *, data_format: str = "channels_first",
) -> Shape:
    """The shape that a max or average pool gives. With one int as `kernel_size`, 3 or more axes are a batch."""
    shape = checked_shape(input_shape, "input_shape")
    rank = len(kernel_size) if is_sequence(kernel_size) else _spatial_axes(shape)  # type: ignore[arg-type]
    spec = PoolSpec(_rank(rank, "kernel_size"), "max", data_format, kernel_size, stride, padding, dilation, ceil_mode)
    return PoolPlan(spec, shape, None, FLOAT32).shape

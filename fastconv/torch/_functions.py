"""The functions of `torch.nn.functional` that fastconv has."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor

from fastconv._core.geometry import Sizes, pool_stride
from fastconv._core.ranks import RANK, in_rank
from fastconv._pool.pooling import OutputSize
from fastconv.torch._operators import TorchOperator

_Function = TypeVar("_Function", bound=Callable[..., object])

_WINDOW = "SymInt[] kernel_size, SymInt[] stride, SymInt[] padding"
_MAXIMUM = f"{_WINDOW}, SymInt[] dilation, bool ceil_mode"
_AVERAGE = f"{_WINDOW}, bool ceil_mode, bool count_include_pad"


def _operators(
    name: str, options: str, ranks: Sequence[int] = (1, 2, 3), indices: bool = False
) -> dict[int, TorchOperator]:
    return {rank: TorchOperator(f"{name}{rank}d", options, indices) for rank in ranks}


_CONV = _operators("conv", "SymInt[] stride, SymInt[] padding, SymInt[] dilation, SymInt groups")
_CONV_TRANSPOSE = _operators(
    "conv_transpose", "SymInt[] stride, SymInt[] padding, SymInt[] output_padding, SymInt groups, SymInt[] dilation"
)
_MAX = _operators("max_pool", _MAXIMUM), _operators("max_pool", _MAXIMUM, indices=True)
_AVG = _operators("avg_pool", _AVERAGE, [1]) | _operators("avg_pool", f"{_AVERAGE}, int? divisor_override", [2, 3])
_ADAPTIVE_AVG = _operators("adaptive_avg_pool", "SymInt[] output_size")
_ADAPTIVE_MAX = [_operators("adaptive_max_pool", "SymInt[] output_size", indices=indices) for indices in (False, True)]


def _output_size(rank: int, input: Tensor, size: OutputSize) -> Any:
    """With the input's length in place of each None."""
    if not isinstance(size, (tuple, list)) or len(size) != rank:
        return size
    return tuple([input.shape[axis - rank] if length is None else length for axis, length in enumerate(size)])


# One argument a line would bury the wrappers in their signatures.
# fmt: off


def conv2d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, stride: Sizes = 1, padding: Sizes | str = 0,
    dilation: Sizes = 1, groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv2d`, on fastconv."""
    return _CONV[RANK]((input, weight, bias), stride, padding, dilation, groups)


def conv_transpose2d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, stride: Sizes = 1, padding: Sizes = 0,
    output_padding: Sizes = 0, groups: int = 1, dilation: Sizes = 1,
) -> Tensor:
    """`torch.nn.functional.conv_transpose2d`, on fastconv."""
    return _CONV_TRANSPOSE[RANK]((input, weight, bias), stride, padding, output_padding, groups, dilation)


def max_pool2d(
    input: Tensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, dilation: Sizes = 1,
    ceil_mode: bool = False, return_indices: bool = False,
) -> Any:
    """`torch.nn.functional.max_pool2d`, on fastconv."""
    stride = pool_stride(stride, kernel_size)
    return _MAX[bool(return_indices)][RANK]((input,), kernel_size, stride, padding, dilation, ceil_mode)


def avg_pool2d(
    input: Tensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, ceil_mode: bool = False,
    count_include_pad: bool = True, divisor_override: int | None = None,
) -> Tensor:
    """`torch.nn.functional.avg_pool2d`, on fastconv."""
    stride = pool_stride(stride, kernel_size)
    return _AVG[RANK]((input,), kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)


def adaptive_avg_pool2d(input: Tensor, output_size: OutputSize) -> Tensor:
    """`torch.nn.functional.adaptive_avg_pool2d`, on fastconv."""
    return _ADAPTIVE_AVG[RANK]((input,), _output_size(RANK, input, output_size))


def adaptive_max_pool2d(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    """`torch.nn.functional.adaptive_max_pool2d`, on fastconv."""
    return _ADAPTIVE_MAX[bool(return_indices)][RANK]((input,), _output_size(RANK, input, output_size))


def avg_pool1d(
    input: Tensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """`torch.nn.functional.avg_pool1d`, on fastconv. It has no `divisor_override`."""
    stride = pool_stride(stride, kernel_size)
    return _AVG[1]((input,), kernel_size, stride, padding, ceil_mode, count_include_pad)


# fmt: on


def _in_rank(function: _Function, rank: int) -> _Function:
    return in_rank(function, rank, (function.__doc__ or "").replace("2d", f"{rank}d"))


conv1d, conv3d = _in_rank(conv2d, 1), _in_rank(conv2d, 3)
conv_transpose1d, conv_transpose3d = _in_rank(conv_transpose2d, 1), _in_rank(conv_transpose2d, 3)
max_pool1d, max_pool3d = _in_rank(max_pool2d, 1), _in_rank(max_pool2d, 3)
adaptive_avg_pool1d, adaptive_avg_pool3d = _in_rank(adaptive_avg_pool2d, 1), _in_rank(adaptive_avg_pool2d, 3)
adaptive_max_pool1d, adaptive_max_pool3d = _in_rank(adaptive_max_pool2d, 1), _in_rank(adaptive_max_pool2d, 3)
avg_pool3d = _in_rank(avg_pool2d, 3)

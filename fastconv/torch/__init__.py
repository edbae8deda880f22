"""fastconv inside PyTorch: the functions of `torch.nn.functional`, and `accelerate` for whole models.

The functions take float32 and float64 tensors on the CPU without copying them, on ``torch.get_num_threads()`` threads.
They hand every other call to PyTorch, and those so tiny that it would be done first.
"""

import inspect
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fastconv._core.geometry import Sizes, pool_stride
from fastconv._pool.pooling import OutputSize

if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 7):
    raise ImportError(f"fastconv.torch needs PyTorch 2.7 or later, and {torch.__version__} is installed")

from fastconv.torch._operators import TorchOperator, share_pytorch_threads

share_pytorch_threads()

_Model = TypeVar("_Model", bound=nn.Module)

_WINDOW = "SymInt[] kernel_size, SymInt[] stride, SymInt[] padding"
_MAXIMUM = f"{_WINDOW}, SymInt[] dilation, bool ceil_mode"
_AVERAGE = f"{_WINDOW}, bool ceil_mode, bool count_include_pad"


def _ranks(
    name: str, options: str, ranks: Sequence[int] = (1, 2, 3), indices: bool = False
) -> dict[int, TorchOperator]:
    return {rank: TorchOperator(f"{name}{rank}d", options, indices) for rank in ranks}


_CONV = _ranks("conv", "SymInt[] stride, SymInt[] padding, SymInt[] dilation, SymInt groups")
_CONV_TRANSPOSE = _ranks(
    "conv_transpose", "SymInt[] stride, SymInt[] padding, SymInt[] output_padding, SymInt groups, SymInt[] dilation"
)
_MAX = _ranks("max_pool", _MAXIMUM), _ranks("max_pool", _MAXIMUM, indices=True)
_AVG = _ranks("avg_pool", _AVERAGE, [1]) | _ranks("avg_pool", f"{_AVERAGE}, int? divisor_override", [2, 3])
_ADAPTIVE_AVG = _ranks("adaptive_avg_pool", "SymInt[] output_size")
_ADAPTIVE_MAX = [_ranks("adaptive_max_pool", "SymInt[] output_size", indices=indices) for indices in (False, True)]


def _output_size(rank: int, input: Tensor, size: OutputSize) -> Any:
    """With the input's length in place of each None."""
    if not isinstance(size, (tuple, list)) or len(size) != rank:
        return size
    return tuple([input.shape[axis - rank] if length is None else length for axis, length in enumerate(size)])


# One argument a line would bury the wrappers in their signatures.
# fmt: off


def conv1d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, stride: Sizes = 1, padding: Sizes | str = 0,
    dilation: Sizes = 1, groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv1d`, on fastconv."""
    return _CONV[1]((input, weight, bias), stride, padding, dilation, groups)


def conv2d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, stride: Sizes = 1, padding: Sizes | str = 0,
    dilation: Sizes = 1, groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv2d`, on fastconv."""
    return _CONV[2]((input, weight, bias), stride, padding, dilation, groups)


def conv3d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, stride: Sizes = 1, padding: Sizes | str = 0,
    dilation: Sizes = 1, groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv3d`, on fastconv."""
    return _CONV[3]((input, weight, bias), stride, padding, dilation, groups)


def conv_transpose1d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, stride: Sizes = 1, padding: Sizes = 0,
    output_padding: Sizes = 0, groups: int = 1, dilation: Sizes = 1,
) -> Tensor:
    """`torch.nn.functional.conv_transpose1d`, on fastconv."""
    return _CONV_TRANSPOSE[1]((input, weight, bias), stride, padding, output_padding, groups, dilation)


def conv_transpose2d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, stride: Sizes = 1, padding: Sizes = 0,
    output_padding: Sizes = 0, groups: int = 1, dilation: Sizes = 1,
) -> Tensor:
    """`torch.nn.functional.conv_transpose2d`, on fastconv."""
    return _CONV_TRANSPOSE[2]((input, weight, bias), stride, padding, output_padding, groups, dilation)


def conv_transpose3d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, stride: Sizes = 1, padding: Sizes = 0,
    output_padding: Sizes = 0, groups: int = 1, dilation: Sizes = 1,
) -> Tensor:
    """`torch.nn.functional.conv_transpose3d`, on fastconv."""
    return _CONV_TRANSPOSE[3]((input, weight, bias), stride, padding, output_padding, groups, dilation)


def max_pool1d(
    input: Tensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, dilation: Sizes = 1,
    ceil_mode: bool = False, return_indices: bool = False,
) -> Any:
    """`torch.nn.functional.max_pool1d`, on fastconv."""
    stride = pool_stride(stride, kernel_size)
    return _MAX[bool(return_indices)][1]((input,), kernel_size, stride, padding, dilation, ceil_mode)


def max_pool2d(
    input: Tensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, dilation: Sizes = 1,
    ceil_mode: bool = False, return_indices: bool = False,
) -> Any:
    """`torch.nn.functional.max_pool2d`, on fastconv."""
    stride = pool_stride(stride, kernel_size)
    return _MAX[bool(return_indices)][2]((input,), kernel_size, stride, padding, dilation, ceil_mode)


def max_pool3d(
    input: Tensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, dilation: Sizes = 1,
    ceil_mode: bool = False, return_indices: bool = False,
) -> Any:
    """`torch.nn.functional.max_pool3d`, on fastconv."""
    stride = pool_stride(stride, kernel_size)
    return _MAX[bool(return_indices)][3]((input,), kernel_size, stride, padding, dilation, ceil_mode)


def avg_pool1d(
    input: Tensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """`torch.nn.functional.avg_pool1d`, on fastconv."""
    stride = pool_stride(stride, kernel_size)
    return _AVG[1]((input,), kernel_size, stride, padding, ceil_mode, count_include_pad)


def avg_pool2d(
    input: Tensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, ceil_mode: bool = False,
    count_include_pad: bool = True, divisor_override: int | None = None,
) -> Tensor:
    """`torch.nn.functional.avg_pool2d`, on fastconv."""
    stride = pool_stride(stride, kernel_size)
    return _AVG[2]((input,), kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)


def avg_pool3d(
    input: Tensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, ceil_mode: bool = False,
    count_include_pad: bool = True, divisor_override: int | None = None,
) -> Tensor:
    """`torch.nn.functional.avg_pool3d`, on fastconv."""
    stride = pool_stride(stride, kernel_size)
    return _AVG[3]((input,), kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)


def adaptive_avg_pool1d(input: Tensor, output_size: OutputSize) -> Tensor:
    """`torch.nn.functional.adaptive_avg_pool1d`, on fastconv."""
    return _ADAPTIVE_AVG[1]((input,), _output_size(1, input, output_size))


def adaptive_avg_pool2d(input: Tensor, output_size: OutputSize) -> Tensor:
    """`torch.nn.functional.adaptive_avg_pool2d`, on fastconv."""
    return _ADAPTIVE_AVG[2]((input,), _output_size(2, input, output_size))


def adaptive_avg_pool3d(input: Tensor, output_size: OutputSize) -> Tensor:
    """`torch.nn.functional.adaptive_avg_pool3d`, on fastconv."""
    return _ADAPTIVE_AVG[3]((input,), _output_size(3, input, output_size))


def adaptive_max_pool1d(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    """`torch.nn.functional.adaptive_max_pool1d`, on fastconv."""
    return _ADAPTIVE_MAX[bool(return_indices)][1]((input,), _output_size(1, input, output_size))


def adaptive_max_pool2d(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    """`torch.nn.functional.adaptive_max_pool2d`, on fastconv."""
    return _ADAPTIVE_MAX[bool(return_indices)][2]((input,), _output_size(2, input, output_size))


def adaptive_max_pool3d(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    """`torch.nn.functional.adaptive_max_pool3d`, on fastconv."""
    return _ADAPTIVE_MAX[bool(return_indices)][3]((input,), _output_size(3, input, output_size))


# fmt: on


class _Conv:
    def _conv_forward(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            input, padding = nn.functional.pad(input, self._reversed_padding_repeated_twice, self.padding_mode), 0
        return self._function(input, weight, bias, self.stride, padding, self.dilation, self.groups)


class _ConvTranspose:
    def forward(self: Any, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        stride, padding, dilation = self.stride, self.padding, self.dilation
        extra = self._output_padding(input, output_size, stride, padding, self.kernel_size, len(stride), dilation)
        return self._function(input, self.weight, self.bias, stride, padding, extra, self.groups, dilation)


class _Pool:
    def forward(self: Any, input: Tensor) -> Any:
        return self._function(input, *[getattr(self, name) for name in self._options])


def _layer(original: type, methods: type, function: Any) -> type:
    """A subclass of PyTorch's layer that calls `function`. A pool's attributes are named as its arguments are."""
    options = tuple(inspect.signature(function).parameters)[1:]
    members = {"__module__": __name__, "_function": staticmethod(function), "_options": options}
    # A name in this module lets pickle find the class.
    globals()[original.__name__] = layer = type(original.__name__, (methods, original), members)
    return layer


_LAYERS = {
    original: _layer(original, methods, globals()[f"{function}{rank}d"])
    for name, methods, function in [
        ("Conv", _Conv, "conv"),
        ("ConvTranspose", _ConvTranspose, "conv_transpose"),
        ("MaxPool", _Pool, "max_pool"),
        ("AvgPool", _Pool, "avg_pool"),
        ("AdaptiveAvgPool", _Pool, "adaptive_avg_pool"),
        ("AdaptiveMaxPool", _Pool, "adaptive_max_pool"),
    ]
    for rank in (1, 2, 3)
    for original in [getattr(nn, f"{name}{rank}d")]
}


def accelerate(model: _Model) -> _Model:
    """Switch a model's convolution and pooling layers to fastconv, in place.

    Each layer stays the same object, with its parameters, hooks and ``state_dict`` keys, so an optimiser made before
    goes on working. Subclasses of PyTorch's layers and calls of `torch.nn.functional` are left as they are.

    Parameters
    ----------
    model : torch.nn.Module

    Returns
    -------
    torch.nn.Module
        `model` itself.

    Examples
    --------
    >>> import torch, fastconv.torch
    >>> model = fastconv.torch.accelerate(torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.MaxPool2d(2)))
    >>> model(torch.ones(1, 3, 10, 10)).shape
    torch.Size([1, 8, 4, 4])
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    for module in model.modules():
        if type(module) in _LAYERS:
            module.__class__ = _LAYERS[type(module)]
    return model

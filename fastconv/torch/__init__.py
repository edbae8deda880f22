"""fastconv inside PyTorch: the backend of `torch.compile`, `accelerate`, and the functions of `torch.nn.functional`.

The functions take float32 and float64 tensors on the CPU without copying them, on ``torch.get_num_threads()`` threads.
They hand every other call to PyTorch, and those so tiny that it would be done first.
"""

import inspect
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 7):
    raise ImportError(f"fastconv.torch needs PyTorch 2.7 or later, and {torch.__version__} is installed")

from fastconv.torch._bridge import share_pytorch_threads
from fastconv.torch._compiler import compile_graph, explain
from fastconv.torch._compiler.report import Report
from fastconv.torch._functions import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)

# fmt: off
__all__ = [
    "Report", "accelerate", "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_max_pool1d",
    "adaptive_max_pool2d", "adaptive_max_pool3d", "avg_pool1d", "avg_pool2d", "avg_pool3d", "compile_graph", "conv1d",
    "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "explain", "max_pool1d",
    "max_pool2d", "max_pool3d",
]
# fmt: on

share_pytorch_threads()

_Model = TypeVar("_Model", bound=nn.Module)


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


def _reason_to_skip(module: nn.Module) -> str:
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):
        return "it is lazy, and has not been called yet"
    return "it is parametrized" if nn.utils.parametrize.is_parametrized(module) else "it is of a subclass"


def accelerate(model: _Model, *, verbose: bool = False) -> _Model:
    """Switch a model's convolution and pooling layers to fastconv, in place.

    Each layer stays the same object, with its parameters, hooks and ``state_dict`` keys, so an optimiser made before
    goes on working. Subclasses of PyTorch's layers and calls of `torch.nn.functional` are left as they are.

    Parameters
    ----------
    model : torch.nn.Module
    verbose : bool
        Print how many layers now run on fastconv, and which convolutions and pools were skipped and why.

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
    switched, skipped = 0, []
    for name, module in model.named_modules():
        if type(module) in _LAYERS:
            module.__class__ = _LAYERS[type(module)]
        if isinstance(module, _Conv | _ConvTranspose | _Pool):
            switched += 1
        elif issubclass(type(module), tuple(_LAYERS)):
            skipped.append(f"  {name or 'the model'} ({type(module).__name__}): {_reason_to_skip(module)}")
    if verbose:
        print(f"layers switched to fastconv: {switched}, skipped: {len(skipped)}", *skipped, sep="\n")
    return model

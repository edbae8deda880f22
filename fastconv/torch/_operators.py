"""fastconv's functions as PyTorch operators: an autograd function for eager mode, `torch.library` for the compiler.

Ours and PyTorch's take the same positional arguments, so one class serves every rank and kind.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C import _is_tracing
from torch.compiler import is_compiling

import fastconv
from fastconv._core.arrays import empty
from fastconv._core.runtime import planned
from fastconv.torch._bridge import (
    PLAIN_TYPES,
    as_numpy,
    has_strides,
    in_order,
    is_plain,
    needs_pytorch,
    on_pytorch_threads,
)

Tensors = Sequence[Tensor | None]
Arguments = Sequence[Any]

_UNIT_STRIDES = (1, (1,), (1, 1), (1, 1, 1))
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
# A smaller pool is left to PyTorch, and so is a convolution of as little work.
FEWEST_ELEMENTS, FEWEST_ELEMENTS_WITH_GRADIENT = 4000, 40_000
_PRODUCTS_PER_ELEMENT = 24
_MOST_WITHOUT_ONEDNN = 20480  # elements of a sample
_CHANNELS_PER_ELEMENT = 16  # PyTorch pools channels-last data in vectors


def _handles(tensors: Sequence[Any], compiles: bool) -> bool:
    """Whether these are plain tensors of one dtype, and nothing is at work that needs PyTorch's own operators."""
    if needs_pytorch(compiles):
        return False
    input = tensors[0]
    for tensor in tensors[:2] if tensors[-1] is None else tensors:  # only a bias may be None
        if not (is_plain(tensor) and tensor.dtype == input.dtype):
            return False
    # Batched gradients have no storage.
    return compiles or torch._C._has_storage(input)


def _is_channels_last(tensor: Tensor) -> bool:
    strides = tensor.stride()
    # Most tensors are told by their strides alone, which saves asking for the shape.
    if len(strides) not in _CHANNELS_LAST or not 0 < strides[1] < strides[0] or strides[-1] < strides[1]:
        return False
    shape = tensor.shape
    if strides[-1] < strides[1] * shape[1]:
        return False
    inner = 1
    for axis in (*range(len(shape) - 1, 1, -1), 0):
        if strides[axis] < strides[inner] * shape[inner]:
            return False
        inner = axis
    return True


def _memory_format(rank: int, *tensors: Tensor) -> torch.memory_format:
    if rank > 1 and tensors[0].dim() == rank + 2:
        for tensor in tensors:
            if _is_channels_last(tensor):
                return _CHANNELS_LAST[rank + 2]
    return torch.contiguous_format


def _skips_onednn(input: Tensor, weight: Tensor) -> bool:
    """PyTorch's rule for one small sample, which then takes a kernel that knows no memory formats."""
    is_simple = input.shape[1] in weight.shape[:2] and min(weight.shape[-2:]) <= 3
    return (
        input.dim() == 5
        and input.shape[0] == 1
        and is_simple
        and input.shape[1] * input.shape[2] * input.shape[3] <= _MOST_WITHOUT_ONEDNN
    )


def _starts_quickly(input: Tensor, weight_shape: Sequence[int], groups: object) -> bool:
    """Whether PyTorch convolves in one plain matrix product. Setting oneDNN up takes longer than our whole call."""
    if type(groups) is not int or groups != 1 or input.numel() > _MOST_WITHOUT_ONEDNN:
        return False
    is_one_sample = input.dim() < len(weight_shape) or input.size(0) == 1
    is_narrow = len(weight_shape) == 3 or min(weight_shape[-2:]) <= 3
    return input.dtype == torch.float64 or (is_one_sample and is_narrow)


def _arrays(tensors: Tensors) -> list[Any]:
    return [None if tensor is None else as_numpy(tensor) for tensor in tensors]


def _tensor(array: np.ndarray, memory_format: torch.memory_format) -> Tensor:
    if memory_format == torch.contiguous_format and array.flags.c_contiguous:
        # Older PyTorch exports a lone channel with a stride of 1. A result that kept it would pass for channels-last.
        return torch.from_numpy(array.ravel().reshape(array.shape) if array.shape[1] == 1 else array)
    if memory_format == torch.contiguous_format and array.dtype.kind == "f":
        return torch.from_numpy(in_order(array, range(array.ndim)))
    return torch.from_numpy(array).contiguous(memory_format=memory_format)


class TorchOperator:
    """One function of `torch.nn.functional`, on fastconv. `options` declares the arguments after the tensors."""

    def __init__(self, name: str, options: str, with_indices: bool = False) -> None:
        self.rank, self.convolves, self.averages = int(name[-2]), "conv" in name, "avg" in name
        self.ours, self.ours_backward = getattr(fastconv, name), getattr(fastconv, f"{name}_backward")
        self.output_shape: Any = planned(
            fastconv.conv_transpose_output_shape if "transpose" in name else fastconv.conv_output_shape
        )
        self.is_max_pool, self.with_indices = name.startswith("max"), with_indices
        name += "_with_indices" * with_indices
        self.theirs = getattr(torch.nn.functional, name)
        self.tensor_count = 3 if self.convolves else 1
        self.per_axis = ["[]" in option for option in options.split(", ")]
        self.function = self._eager_function(name)
        self._register(name, f"Tensor input, {'Tensor weight, Tensor? bias, ' * self.convolves}{options}")

    def __call__(self, tensors: tuple[Any, ...], *options: object) -> Any:
        compiles = is_compiling()
        # A tracer would record the arithmetic on sizes.
        if not compiles and not _is_tracing() and self._is_tiny(tensors, options):
            try:
                return self.theirs(*tensors, *options)
            except (RuntimeError, TypeError):
                pass  # We take some arguments that PyTorch refuses, and that must not depend on the size.
        if not _handles(tensors, compiles) or tensors[0].dim() <= self.rank:  # PyTorch takes no plain arrays
            return self.theirs(*tensors, *options)
        if compiles:
            return self._call_registered(tensors, options)
        try:
            for tensor in tensors if torch.is_grad_enabled() else ():
                if tensor is not None and tensor.requires_grad:
                    return self.function.apply(*tensors, *options)
            return self.forward(tensors, options)
        except (ValueError, TypeError):
            pass
        # PyTorch either takes what we refuse, or raises the error that its callers expect.
        return self.theirs(*tensors, *options)

    def _is_tiny(self, tensors: tuple[Any, ...], options: Arguments) -> bool:
        """Whether PyTorch would be done in the time that it takes to get to NumPy and back."""
        convolves = self.convolves
        input, last = tensors[0], tensors[convolves]
        if type(input) is not Tensor or type(last) not in PLAIN_TYPES:
            return False
        size = input.numel()
        if convolves and not (type(options[0]) in (int, tuple) and options[0] in _UNIT_STRIDES):
            return False  # PyTorch 2.13 has been seen to crash on their gradients, and to get them wrong
        if convolves and last.dim() > 2:
            shape = last.shape
            if not _starts_quickly(input, shape, options[3]):
                return False
            outputs, inputs = shape[0], shape[1] or 1
            products = last.numel() // inputs
            # PyTorch starts sooner on a kernel of one tap, which is a plain matrix product.
            size = size * products // (_PRODUCTS_PER_ELEMENT * (min(inputs, 4) if products == outputs else 1))
        elif size >= FEWEST_ELEMENTS and input.dim() == self.rank + 2 and has_strides(input) and input.stride(1) == 1:
            size //= min(input.size(1), _CHANNELS_PER_ELEMENT)
        if size >= FEWEST_ELEMENTS_WITH_GRADIENT:
            return False
        return size < FEWEST_ELEMENTS or (last.requires_grad and torch.is_grad_enabled())

    def _call_registered(self, tensors: tuple[Any, ...], options: Arguments) -> Any:
        listed = [
            [option] * self.rank if per_axis and not isinstance(option, (tuple, list)) else option
            for option, per_axis in zip(options, self.per_axis, strict=True)
        ]
        if self.convolves and isinstance(options[1], str):
            stride, padding, dilation = listed[0], options[1], listed[2]
            spans = [(taps - 1) * dilation[axis % len(dilation)] for axis, taps in enumerate(tensors[1].shape[2:])]
            if padding != "valid" and (padding != "same" or max(stride) > 1 or any(span % 2 for span in spans)):
                return self.theirs(*tensors, *options)
            listed[1] = [span // 2 if padding == "same" else 0 for span in spans]
        return self.registered(*tensors, *listed)

    def _result_format(self, tensors: Sequence[Any]) -> torch.memory_format:
        """PyTorch's choice, which models count on when they call `view`. Few of its 3-D kernels keep channels last."""
        if self.rank == 3 and not (tensors[0].dtype == torch.float32 if self.convolves else self.is_max_pool):
            return torch.contiguous_format
        if self.rank == 3 and self.convolves and _skips_onednn(*tensors[:2]):
            return torch.contiguous_format
        return _memory_format(self.rank, *tensors[:2])

    def _new_result(self, arrays: list[Any], options: Arguments, memory_format: torch.memory_format) -> np.ndarray:
        shape = self.output_shape(arrays[0].shape, arrays[1].shape, *options)
        if memory_format == torch.contiguous_format:
            return empty(shape, arrays[0].dtype)
        return np.moveaxis(empty((shape[0], *shape[2:], shape[1]), arrays[0].dtype), -1, 1)

    def forward(self, tensors: Sequence[Any], options: Arguments, is_registered: bool = False) -> Any:
        arrays, memory_format = _arrays(tensors), self._result_format(tensors)
        keywords: dict[str, Any] = {"return_indices": True} if self.with_indices else {}
        strides = arrays[0].strides
        is_channels_last = len(strides) > self.rank and strides[-self.rank - 1] <= strides[-1]
        if self.convolves and is_channels_last == (memory_format == torch.contiguous_format):
            # The result would otherwise take the input's memory order, and then have to be copied.
            keywords["out"] = self._new_result(arrays, options, memory_format)
        result = on_pytorch_threads(self.ours, *arrays, *options, **keywords)
        if self.with_indices:
            return tuple(_tensor(array, memory_format) for array in result)
        # In one dimension, PyTorch's own pools keep a batch's order, except for `max_pool1d`.
        keeps_order = self.rank == 1 and result.ndim == 3 and not (self.convolves or self.is_max_pool or is_registered)
        return torch.from_numpy(result) if keeps_order else _tensor(result, memory_format)

    def backward(self, gradient: Tensor, tensors: Tensors, options: Arguments, needs: Sequence[bool]) -> list[Tensor]:
        """The gradients that are needed, in the order of `tensors`."""
        arrays = _arrays([gradient, *tensors[:2]])
        if not self.convolves:
            return [torch.from_numpy(on_pytorch_threads(self.ours_backward, *arrays, *options))]
        names = [name for name, needed in zip(fastconv.Gradients._fields, needs, strict=True) if needed]
        gradients = on_pytorch_threads(self.ours_backward, *arrays, *options, needs=names)
        return [torch.from_numpy(array) for array in gradients if array is not None]

    def _their_backward(self, gradient: Tensor, tensors: Tensors, options: Arguments, needs: Sequence[bool]) -> Any:
        """Like `backward`, in operators that PyTorch can differentiate again or batch."""
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            # Aliases, because one argument may have been computed from another.
            aliases: list[Any] = [None if tensor is None else tensor.view_as(tensor) for tensor in tensors]
            wanted = [alias.requires_grad_() for alias, needed in zip(aliases, needs, strict=True) if needed]
            result = self.theirs(*aliases, *options)
        output = result[0] if self.with_indices else result
        return torch.autograd.grad(output, wanted, gradient, create_graph=create_graph)

    def _split(self, arguments: Sequence[Any]) -> tuple[Sequence[Any], Arguments]:
        return arguments[: self.tensor_count], arguments[self.tensor_count :]

    def _save(self, ctx: Any, inputs: Sequence[Any], output: object = None) -> None:
        tensors, ctx.options = self._split(inputs)
        if self.averages:
            # The values are not needed, so the caller may free or overwrite them.
            ctx.shape, ctx.memory_format = tensors[0].shape, _memory_format(self.rank, tensors[0])
        else:
            ctx.save_for_backward(*tensors)

    def _gradients(self, ctx: Any, gradient: Tensor, backward: Callable[..., Sequence[Tensor]]) -> tuple[Any, ...]:
        """One result for each argument of the forward call."""
        tensors = ctx.saved_tensors
        if self.averages:
            tensors = [torch.empty(ctx.shape, dtype=gradient.dtype, device="cpu", memory_format=ctx.memory_format)]
        if torch.is_grad_enabled():
            backward = self._their_backward
        found = iter(backward(gradient, tensors, ctx.options, ctx.needs_input_grad[: self.tensor_count]))
        return tuple([next(found) if needed else None for needed in ctx.needs_input_grad])

    def _eager_function(self, name: str) -> Any:
        """A registered operator's way through the dispatcher would cost more than a small convolution."""

        def forward(ctx: Any, *arguments: object) -> Any:
            self._save(ctx, arguments)
            return self.forward(*self._split(arguments))

        def backward(ctx: Any, gradient: Tensor, *_: Tensor) -> Any:
            is_ours = _handles([gradient], is_compiling())
            return self._gradients(ctx, gradient, self.backward if is_ours else self._their_backward)

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        return type(f"Fastconv{name.title().replace('_', '')[:-1]}d", (torch.autograd.Function,), methods)

    def _register(self, name: str, parameters: str) -> None:
        """Define ``torch.ops.fastconv.<name>`` and its backward, with strides that the compiler can foresee."""

        def forward(*arguments: object) -> Any:
            return self.forward(*self._split(arguments), is_registered=True)

        def fake_forward(*arguments: object) -> Any:
            result, memory_format = self.theirs(*arguments), self._result_format(self._split(arguments)[0])
            if self.with_indices:
                return tuple(torch.empty_like(part, memory_format=memory_format) for part in result)
            return torch.empty_like(result, memory_format=memory_format)

        def gradient_formats(needs: Sequence[bool], arguments: Sequence[Any]) -> list[tuple[Tensor, Any]]:
            formats = [_memory_format(self.rank, arguments[0]), torch.contiguous_format, torch.contiguous_format]
            return [(arguments[index], formats[index]) for index, needed in enumerate(needs) if needed]

        def backward(gradient: Tensor, needs: Sequence[bool], *arguments: object) -> list[Tensor]:
            found = self.backward(gradient, *self._split(arguments), needs)
            pairs = zip(found, gradient_formats(needs, arguments), strict=True)
            return [tensor.contiguous(memory_format=order) for tensor, (_, order) in pairs]

        def fake_backward(gradient: Tensor, needs: Sequence[bool], *arguments: object) -> list[Tensor]:
            return [torch.empty_like(like, memory_format=order) for like, order in gradient_formats(needs, arguments)]

        def define(name: str, schema: str, real: Any, fake: Any) -> Any:
            operator = torch.library.custom_op(
                f"fastconv::{name}", real, mutates_args=(), device_types="cpu", schema=schema
            )
            operator.register_fake(fake)
            return operator

        def call_backward(gradient: Tensor, tensors: Tensors, options: Arguments, needs: Sequence[bool]) -> Any:
            return registered_backward(gradient, list(needs), *tensors, *options)

        results = "(Tensor, Tensor)" if self.with_indices else "Tensor"
        self.registered = define(name, f"({parameters}) -> {results}", forward, fake_forward)
        registered_backward = define(
            f"{name}_backward", f"(Tensor grad_output, bool[] needs, {parameters}) -> Tensor[]", backward, fake_backward
        )
        self.registered.register_autograd(
            lambda ctx, gradient, *_: self._gradients(ctx, gradient, call_backward), setup_context=self._save
        )

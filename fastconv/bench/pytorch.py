"""PyTorch's adapter. With `accelerated`, it makes the same calls through `fastconv.torch`."""

import math
import warnings
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import fastconv
from fastconv import nn
from fastconv.bench import engines, networks
from fastconv.bench.cases import ACTIVATIONS, MOST_UNFOLDED_BYTES, Case, Ways

MEMORY_ORDERS = {"channels first": torch.contiguous_format, "channels last": torch.channels_last}


class Residual(torch.nn.Module):
    def __init__(self, body: torch.nn.Module, shortcut: torch.nn.Module) -> None:
        super().__init__()
        self.body, self.shortcut = body, shortcut

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self.body(input).add_(self.shortcut(input))


class Block(torch.nn.Module):
    """A function of the input, and of some modules or parameters."""

    def __init__(self, function: Callable[..., torch.Tensor], *parts: torch.nn.Module | torch.nn.Parameter) -> None:
        super().__init__()
        self.function, self.parts = function, torch.nn.ParameterList(parts)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self.function(input, *self.parts)


def translated(layer: nn.Layer) -> torch.nn.Module:
    """PyTorch's form of a layer, with its weights. The two libraries name layers and their arguments alike."""
    if isinstance(layer, networks.Excite):
        return Block(lambda x, gate: x * gate(x.mean((2, 3), keepdim=True)), translated(layer.gate))
    if isinstance(layer, networks.LayerScale):
        return Block(torch.mul, torch.nn.Parameter(torch.tensor(layer.weight.data)))
    if isinstance(layer, nn.Concat):
        return Block(lambda x, *branches: torch.cat([branch(x) for branch in branches], 1), *map(translated, layer))
    if isinstance(layer, nn.Sequential | nn.Residual):
        body = torch.nn.Sequential(*map(translated, layer))
        if isinstance(layer, networks.ChannelsLast):
            return Block(lambda x, body: body(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), body)
        if isinstance(layer, nn.Sequential):
            return body
        return Residual(body, torch.nn.Identity() if layer.shortcut is None else translated(layer.shortcut))
    module = getattr(torch.nn, type(layer).__name__)(**layer.arguments())
    module.load_state_dict({key: torch.from_numpy(array) for key, array in layer.state_dict().items()})
    return module


def ways(case: Case, threads: int, folder: Path, accelerated: bool = False) -> Ways:
    torch.set_num_threads(threads)
    if case.family == "network":
        return {} if case.is_quantized else _network(case, threads, folder, accelerated)
    if case.is_filter:
        return {}
    input, *weights = (_tensor(case, array) for array in case.arrays())
    if case.family == "classes":
        return _classes(case, input)
    function = getattr(fastconv.torch if accelerated else functional, case.function)
    if case.family == "conv":
        calls = _convolution(case, function, input, *weights, accelerated=accelerated)
        if not case.activation:
            return calls
        layer = getattr(torch.nn, ACTIVATIONS[case.activation])()
        layer.inplace = True
        activate = {"sigmoid": torch.sigmoid_, "tanh": torch.tanh_}.get(case.activation, layer.forward)
        return {name: partial(lambda call: activate(call()), call) for name, call in calls.items()}
    forward = partial(function, input.requires_grad_(case.backward), **case.keywords)
    if not case.backward:
        return {"": forward}
    gradient = _tensor(case, case.activations(forward().shape))
    return {"": lambda: ((output := forward()).detach(), *torch.autograd.grad(output, input, gradient))}


def _classes(case: Case, input: torch.Tensor) -> Ways:
    axis = case.options.get("axis", -1)
    if case.function == "softmax":
        return {"": partial(torch.softmax, input, axis)}
    # `functional.one_hot` gives int64, and converting that takes longer than this.
    shape = list(input.unsqueeze(axis).shape)
    shape[axis] = case.options["num_classes"]
    return {"scatter": lambda: torch.zeros(shape).scatter_(axis, input.unsqueeze(axis), 1)}


def _tensor(case: Case, array: np.ndarray) -> torch.Tensor:
    """A copy, which has PyTorch's own alignment, unless the case is about a view."""
    if case.fast:
        return torch.from_numpy(array).bfloat16()
    return torch.from_numpy(array) if case.layout == "sliced" else torch.from_numpy(array).clone()


def _convolution(case: Case, function: Callable[..., torch.Tensor], *tensors: torch.Tensor, accelerated: bool) -> Ways:
    input, weight, bias = tensors
    unfolded = input[0].nbytes * math.prod(case.per_axis("kernel")) / math.prod(case.per_axis("stride"))
    if case.dtype == "float64" and not accelerated and unfolded * len(input) > MOST_UNFOLDED_BYTES:
        return {}
    if case.layout == "last" and case.rank > 1:
        weight = weight.to(memory_format=torch.channels_last if case.rank == 2 else torch.channels_last_3d)
    leaves = [tensor.requires_grad_(case.backward) for tensor in (input, weight, bias)]
    keywords = {key: value for key, value in case.keywords.items() if key != "activation"}
    mode = keywords.pop("padding_mode", "zeros")
    forward: Callable[[], torch.Tensor] = partial(function, *leaves, **keywords)
    if mode != "zeros":
        widths, padded = [width for width in case.padding[::-1] for _ in "ab"], keywords | {"padding": 0}
        forward = lambda: function(functional.pad(input, widths, mode), weight, bias, **padded)  # noqa: E731
    if not case.backward:
        return {"": forward} | (_packed(case, *leaves) if case.through == "convolution" and mode == "zeros" else {})
    output = forward()
    gradient = _tensor(case, case.activations(output.shape))
    if mode != "zeros" or accelerated:
        return {"": partial(torch.autograd.grad, output, leaves, gradient, retain_graph=True)}
    # The operator that autograd would call, without autograd's overhead.
    geometry = case.per_axis("stride"), case.padding, case.per_axis("dilation"), case.transposed
    arguments = [len(bias)], *geometry, case.per_axis("output_padding", 0), case.groups, [True] * 3
    operator = torch.ops.aten.convolution_backward.default
    return {"": partial(operator, gradient, input.detach(), weight.detach(), *arguments)}


def _packed(case: Case, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> Ways:
    """oneDNN's convolution on weights that were reordered beforehand."""
    is_offered = (case.function, case.dtype, case.layout) == ("conv2d", "float32", "first") and not case.fast
    if not (is_offered and torch.backends.mkldnn.is_available()):
        return {}
    geometry = case.padding, case.per_axis("stride"), case.per_axis("dilation"), case.groups
    packed = torch.ops.aten.mkldnn_reorder_conv2d_weight(weight.to_mkldnn(), *geometry, case.shape)
    return {"packed": partial(torch.mkldnn_convolution, input, packed, bias, *geometry)}


def _model_and_batch(case: Case, order: torch.memory_format) -> tuple[torch.nn.Module, torch.Tensor]:
    model = translated(networks.build(case.options["network"])).to(memory_format=order)  # type: ignore[call-overload]
    for layer in model.modules():
        if hasattr(layer, "inplace"):
            # SiLU in place copies its input for the backward pass.
            layer.inplace = not isinstance(layer, torch.nn.SiLU)
    return model, torch.from_numpy(case.arrays()[0]).clone(memory_format=order)


def training_step(case: Case, threads: int) -> Callable[[], float]:
    """Eager, with the channels last."""
    torch.set_num_threads(threads)
    return _training_step(case, *_model_and_batch(case, torch.channels_last))


def _network(case: Case, threads: int, folder: Path, accelerated: bool) -> Ways:
    (input,) = case.arrays()
    calls: Ways = {}
    if accelerated and case.through == "compile":
        return {"": _compiled(case)}
    if case.function == "train" and case.options.get("compiled") and not accelerated:
        calls["compiled"] = _training_step(case, *_model_and_batch(case, torch.channels_last), torch.compile)
    for name, order in MEMORY_ORDERS.items():
        model, batch = _model_and_batch(case, order)
        model = fastconv.torch.accelerate(model) if accelerated else model
        if case.function == "train":
            calls[name] = _training_step(case, model, batch)
        elif case.function == "infer":
            calls[name] = partial(torch.inference_mode()(model.eval()), batch)
            if case.fast and not accelerated:
                calls[f"{name}, bfloat16"] = partial(
                    torch.inference_mode()(deepcopy(model).bfloat16()), batch.bfloat16()
                )
        else:
            path = str(folder / "model.pt")
            with warnings.catch_warnings(action="ignore"):
                torch.jit.trace(model.eval(), batch, check_trace=False).save(path)
            return {"": engines.from_process_start(engines.load_torch, path, threads, input)}
    return calls


def _compiled(case: Case) -> Callable[[], Any]:
    """The model under fastconv's backend, with the channels last."""
    # After some models of one class, PyTorch would stop compiling and run the next ones eagerly.
    torch.compiler.reset()
    model, batch = _model_and_batch(case, torch.channels_last)
    wrap = partial(torch.compile, backend="fastconv", options=case.precision_option, fullgraph=True)
    if case.function == "train":
        return _training_step(case.changed(fast=False), model, batch, wrap)  # without autocast
    return partial(torch.inference_mode()(wrap(model.eval())), batch)


def _dice_loss(logits: torch.Tensor, masks: torch.Tensor) -> torch.Tensor:
    found = logits.float().sigmoid()
    return 1 - (2 * (found * masks).sum() + 1) / (found.sum() + masks.sum() + 1)


def _training_step(
    case: Case, model: torch.nn.Module, batch: torch.Tensor, wrap: Callable[..., Any] = lambda function: function
) -> Callable[[], float]:
    optimizer = torch.optim.SGD(model.parameters(), networks.LEARNING_RATE, networks.MOMENTUM, fused=True)
    target = torch.from_numpy(networks.targets(case.options["network"], case.shape))
    criterion = functional.cross_entropy if target.ndim == 1 else _dice_loss
    forward = wrap(lambda batch, target: criterion(model(batch), target))

    def step() -> float:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=case.fast):
            loss = forward(batch, target)
        loss.backward()
        optimizer.step()
        return loss.item()

    step()  # The loss that gets checked then depends on the gradients and the update.
    return step

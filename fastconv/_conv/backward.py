"""The body of the gradients of convolution and transposed convolution, for every rank."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from fastconv._conv import conv_kernels
from fastconv._conv.plan import ConvPlan, plan_convolution, route_for
from fastconv._conv.routes import Options
from fastconv._conv.spec import ConvSpec
from fastconv._core import runtime
from fastconv._core.arrays import FLOAT64, as_array, as_native, empty, is_native, working_dtype
from fastconv._core.borders import PADDING_MODES
from fastconv._core.frame import check_gradient_shape, delivered
from fastconv._core.geometry import LayerShape, one_of
from fastconv._core.replay import note, note_data
from fastconv._core.slabs import converted_slabs, transposed_slabs, within_period
from fastconv._pool.pooling import channel_sums

_MOST_REPEATS = 1024  # of one pixel, whose gradients are then added in float64


class Gradients(NamedTuple):
    """The gradients of a convolution's arguments. One that was not needed is None."""

    input: Any
    weight: Any
    bias: Any


def convolve_backward(
    spec: ConvSpec, grad_output: object, input: object, weight: object, needs: Collection[str]
) -> Gradients:
    """The gradients of `convolve`."""
    grad_output = as_array(grad_output, "grad_output")
    input, weight = as_array(input, "input"), as_array(weight, "weight")
    if not isinstance(needs, Collection):
        raise TypeError(f'needs must be a tuple of names such as ("input", "weight"), got {needs!r}')
    needs = [needs] if isinstance(needs, str) else needs
    for name in needs:
        one_of(name, "each of needs", Gradients._fields)
    dtype = working_dtype(weight=weight.dtype, input=input.dtype, grad_output=grad_output.dtype)
    plan = plan_convolution(spec, input.shape, input.strides, dtype, weight.shape, dtype)
    check_gradient_shape(grad_output, plan.shape)
    frame, gradient = plan.frame, plan.frame.view(grad_output)
    input_gradient = weight_gradient = bias_gradient = None
    if "weight" in needs:
        weight_gradient = empty(weight.shape, dtype)
        bias_gradient = write_weight_gradient(plan, frame.view(input), gradient, weight_gradient, "bias" in needs)
    if "bias" in needs and bias_gradient is None:
        bias_gradient = channel_sums(gradient, dtype)
    if "input" in needs:
        input_gradient = frame.allocate(input.shape, dtype)
        write_input_gradient(plan, gradient, weight, frame.view(input_gradient))
    note_data(input, weight)
    return Gradients(input_gradient, weight_gradient, bias_gradient)


def write_input_gradient(plan: ConvPlan, gradient: np.ndarray, weight: np.ndarray, result: np.ndarray) -> None:
    """`gradient` and `result` are five-axis views."""
    layer, kind, options = plan.layer, plan.adjoint_kind, plan.gradient_options
    taps, is_readable = as_native(weight, plan.dtype)[plan.weight_index], is_native(gradient, plan.dtype)
    if layer.border != "zeros" and gradient.size and not (plan.route(kind).kernels and is_readable):
        _folded_input_gradient(layer, options, gradient, taps, result)
    elif is_readable:
        route = plan.route(kind)
        return note(route.run(gradient, taps, None, result), route.longest_cycles)
    else:
        for part_layer, part, index in converted_slabs(layer, kind, gradient, plan.dtype):
            route_for(part_layer, kind, options).run(part, taps, None, result[index])
    note(None)


def write_weight_gradient(
    plan: ConvPlan, input: np.ndarray, gradient: np.ndarray, result: np.ndarray, with_bias: bool = False
) -> np.ndarray | None:
    """From five-axis views. Returns the bias's gradient, if it is wanted and found on the way."""
    route, result, dtype = plan.route("gradient"), result[plan.weight_index], plan.dtype
    if plan.kind == "transposed":
        input, gradient, with_bias = gradient, input, False
    if is_native(input, dtype) and is_native(gradient, dtype):
        sums = np.empty(plan.channels, dtype) if with_bias and route.sums_gradient else None
        note(route.weight_gradient(input, gradient, result, sums), route.longest_cycles)
        return sums
    total = np.zeros(result.shape)
    with np.errstate(all="ignore"):
        for layer, part, index in converted_slabs(plan.layer, "gradient", input, dtype):
            terms = as_native(gradient[index], dtype)
            route_for(layer, "gradient", plan.gradient_options).weight_gradient(part, terms, result)
            total += result
        result[...] = total
    note(None)
    return None


def _folded_input_gradient(
    layer: LayerShape, options: Options, gradient: np.ndarray, weight: np.ndarray, result: np.ndarray
) -> None:
    """Find the padded input's gradient a slab at a time, and add each border pixel's to the pixel that it repeats."""
    layer = layer._replace(axes=tuple(within_period(axis, layer.border) for axis in layer.axes))
    total = result if layer.repeats <= _MOST_REPEATS else np.empty_like(result, FLOAT64)
    total[...] = 0
    fold, border = conv_kernels(total.dtype).fold_border, PADDING_MODES[layer.border]
    axes = tuple(axis._replace(input=axis.span(axis.output), before=0) for axis in layer.axes)
    for slab, part, box in transposed_slabs(layer._replace(axes=axes, border="zeros"), gradient, options.dtype):
        if not part.size:
            continue
        padded = np.empty_like(result, shape=slab.input_shape)
        route_for(slab, "transposed", options).run(part, weight, None, padded)
        first = [cut.start - axis.before for cut, axis in zip(box, layer.axes, strict=True)]
        if padded.size:
            fold(padded.astype(total.dtype, copy=False), first, border, total, runtime.threads_for(padded.size / 2))
    with np.errstate(all="ignore"):
        delivered(total, result)

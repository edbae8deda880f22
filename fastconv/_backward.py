"""The body of the gradients of convolution and transposed convolution, for every rank."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from fastconv._arrays import as_array, as_native, empty, is_native, working_dtype
from fastconv._convolve import Call, plan_call
from fastconv._frame import check_gradient_shape
from fastconv._geometry import Layer, one_of
from fastconv._pooling import channel_sums
from fastconv._routes import Options, route_for
from fastconv._slabs import converted_slabs, fold_border, transposed_slabs, within_period


class Gradients(NamedTuple):
    """The gradients of a convolution's arguments. One that was not needed is None."""

    input: Any
    weight: Any
    bias: Any


def convolve_backward(
    rank: int, grad_output: Any, input: Any, weight: Any, needs: Collection[str], *arguments: Any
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
    call = plan_call(rank, input.shape, input.strides, dtype, weight.shape, dtype, *arguments)
    check_gradient_shape(grad_output, call.shape)
    frame, layer, options = call.frame, call.layer, call.options
    source, gradient = frame.view(input), frame.view(grad_output)
    input_gradient = weight_gradient = bias_gradient = summed = None
    if "weight" in needs:
        weight_gradient = empty(weight.shape, dtype)
        pair = (source, gradient) if call.kind == "forward" else (gradient, source)
        summed = _weight_gradient(call, *pair, weight_gradient[call.weight_index])
    if "bias" in needs:
        bias_gradient = channel_sums(gradient, dtype) if summed is None or call.kind != "forward" else summed
    if "input" in needs:
        input_gradient = frame.allocate(input.shape, dtype)
        taps, target = as_native(weight, dtype)[call.weight_index], frame.view(input_gradient)
        kind = "transposed" if call.kind == "forward" else "forward"
        if layer.border != "zeros" and gradient.size:
            _folded_input_gradient(layer, options, gradient, taps, target)
        elif is_native(gradient, dtype):
            call.route(kind).run(gradient, taps, None, target)
        else:
            for part_layer, part, index in converted_slabs(layer, kind, gradient, dtype):
                route_for(part_layer, kind, options).run(part, taps, None, target[index])
    return Gradients(input_gradient, weight_gradient, bias_gradient)


def _weight_gradient(call: Call, input: np.ndarray, gradient: np.ndarray, result: np.ndarray) -> Any:
    """Returns the channel sums of `gradient` if the same pass finds them."""
    layer, options = call.layer, call.options
    if is_native(input, options.dtype) and is_native(gradient, options.dtype):
        return call.route("gradient").weight_and_bias_gradients(input, gradient, result)
    total = np.zeros(result.shape)
    with np.errstate(all="ignore"):
        for part_layer, part, index in converted_slabs(layer, "gradient", input, options.dtype):
            terms = as_native(gradient[index], options.dtype)
            route_for(part_layer, "gradient", options).weight_gradient(part, terms, result)
            total += result
        result[...] = total
    return None


def _folded_input_gradient(
    layer: Layer, options: Options, gradient: np.ndarray, weight: np.ndarray, result: np.ndarray
) -> None:
    """Find the padded input's gradient a slab at a time, and add each border cell's to the cell that it repeats."""
    result[...] = 0
    layer = layer._replace(axes=tuple(within_period(axis, layer.border) for axis in layer.axes))
    axes = tuple(axis._replace(input=axis.span(axis.output), before=0) for axis in layer.axes)
    for slab, part, box in transposed_slabs(layer._replace(axes=axes, border="zeros"), gradient, options.dtype):
        if not part.size:
            continue
        padded = np.empty_like(result, shape=slab.input_shape)
        route_for(slab, "transposed", options).run(part, weight, None, padded)
        with np.errstate(all="ignore"):
            fold_border(layer, padded, box, result)

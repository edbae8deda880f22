"""ONNX's operators that quantise, dequantise and multiply integers, for any parameters and types."""

from typing import Any, Literal

import numpy as np

from fastconv._core.activation import Activation
from fastconv._core.arrays import FLOAT32, FLOAT64
from fastconv._ops.quantized import INT32, UINT8
from fastconv.graph import convolutions, elementwise, movement, products, quantized, statistics
from fastconv.graph.elementwise import apply, cast, multiply, subtract
from fastconv.graph.tensors import Function, Value, broadcasts_to, checked_axis
from fastconv.onnx import layers, recurrent
from fastconv.onnx.data import DTYPES, widened
from fastconv.onnx.layers import AutoPad, window_refusals
from fastconv.onnx.recurrent import Direction, Names
from fastconv.onnx.registry import Flag, Floats, Ints, below, operator


def along(parameter: Value, input: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or a zero point in a shape that broadcasts to the input's."""
    if parameter.size == 1:
        return movement.reshape(parameter, ())
    axis, given = checked_axis(axis, input.ndim), parameter.shape
    length = input.shape[axis]
    if block_size and parameter.ndim == input.ndim and given[axis] == -(-length // block_size):
        parameter = movement.take(parameter, np.arange(length) // block_size, axis)
    elif parameter.ndim == 1:
        parameter = movement.reshape(parameter, (parameter.size, *[1] * (input.ndim - axis - 1)))
    if not broadcasts_to(parameter.shape, input.shape):
        raise ValueError(f"a scale or zero point of shape {given} does not fit axis {axis} of shape {input.shape}")
    return parameter


def _check_integers(values: Value, zero_point: Value | None, most_bytes: int) -> None:
    if values.dtype.kind not in "iu" or values.dtype.itemsize > most_bytes:
        raise TypeError(f"it needs integers of at most {8 * most_bytes} bits, got {values.dtype}")
    if zero_point is not None:
        elementwise.common_dtype(values, zero_point)


def _centred(values: Value, zero_point: Value | None, dtype: np.dtype, axis: int, block_size: int = 0) -> Value:
    """Integers less their zero point, as floats."""
    if zero_point is None:
        return cast(values, dtype)
    return subtract(cast(values, dtype), along(cast(zero_point, dtype), values, axis, block_size))


# One parameter a line would bury the operators in their signatures.
# fmt: off


@operator("QuantizeLinear", refusals=below(0, "block_size"))
def quantize_linear(
    input: Value, scale: Value, zero_point: Value | None = None, *, axis: int = 1, block_size: int = 0,
    output_dtype: Literal[0, 2, 3, 4, 5] = 0, precision: Literal[0, 1, 10] = 0, saturate: Flag = 1,
) -> Value:
    """`saturate` concerns only floats of 8 bits, which are refused."""
    dtype = DTYPES.get(output_dtype, UINT8) if zero_point is None else zero_point.dtype
    if dtype.kind not in "iu" or dtype.itemsize > 2 or dtype != DTYPES.get(output_dtype, dtype):
        raise TypeError(f"its zero point must have the output's dtype, an integer of 8 or 16 bits; got {dtype}")
    steps = apply(np.divide, cast(input, FLOAT32), along(cast(scale, FLOAT32), input, axis, block_size))
    steps = apply(np.rint, steps)
    if zero_point is not None:
        steps = elementwise.add(steps, along(cast(zero_point, FLOAT32), input, axis, block_size))
    limits = np.iinfo(dtype)
    return cast(elementwise.activate(steps, activation=Activation(1, limits.min, limits.max)), dtype)


@operator("DequantizeLinear", refusals=below(0, "block_size"))
def dequantize_linear(
    input: Value, scale: Value, zero_point: Value | None = None, *, axis: int = 1, block_size: int = 0,
    output_dtype: Literal[0, 1, 10] = 0,
) -> Value:
    _check_integers(input, zero_point, 4)
    dtype = widened(DTYPES.get(output_dtype, scale.dtype))
    elementwise.check_float(dtype)
    steps = _centred(input, zero_point, dtype, axis, block_size)
    return multiply(steps, along(cast(scale, dtype), input, axis, block_size))


@operator("DynamicQuantizeLinear", outputs=3)
def dynamic_quantize_linear(input: Value) -> tuple[Value, Value, Value]:
    least, most = (statistics.reduce(name, input, range(input.ndim), keep=False) for name in ("min", "max"))
    scale = Function(_dynamic_scale, least, most, operation="scale").emit((), FLOAT32)
    zero_point = Function(_dynamic_zero_point, least, scale, operation="zero point").emit((), UINT8)
    return quantized.convert(cast(input, FLOAT32), scale, zero_point), scale, zero_point


def _dynamic_scale(least: np.ndarray, most: np.ndarray, out: np.ndarray) -> None:
    out[()] = (np.maximum(most, 0) - np.minimum(least, 0)) / 255 or 1


def _dynamic_zero_point(least: np.ndarray, scale: np.ndarray, out: np.ndarray) -> None:
    steps = -least[()] / scale[()]
    out[()] = round(min(steps, 255)) if steps > 0 else 0


def _as_sums(floats: Value) -> Value:
    """Float64 holds these sums exactly. One that passes 32 bits wraps around, as the standard allows."""
    return cast(cast(apply(np.rint, floats), np.dtype(np.int64)), INT32)


@operator("ConvInteger", refusals=window_refusals)
def conv_integer(
    input: Value, weight: np.ndarray, zero_point: Value | None = None, weight_zero_point: np.ndarray | None = None, *,
    auto_pad: AutoPad = "NOTSET", dilations: Ints = (), group: int = 1, kernel_shape: Ints = (), pads: Ints = (),
    strides: Ints = (),
) -> Value:
    _check_integers(input, zero_point, 1)
    _check_integers(weight, weight_zero_point, 1)
    spec = layers.conv_spec(input, weight, auto_pad, dilations, group, kernel_shape, pads, strides)
    centred: Any = _centred(weight, weight_zero_point, FLOAT64, 0)
    return _as_sums(convolutions.convolution(_centred(input, zero_point, FLOAT64, 1), centred, None, spec))


@operator("MatMulInteger")
def matmul_integer(
    left: Value, right: Value, left_zero_point: Value | None = None, right_zero_point: Value | None = None
) -> Value:
    _check_integers(left, left_zero_point, 1)
    _check_integers(right, right_zero_point, 1)
    left, right = _centred(left, left_zero_point, FLOAT64, -2), _centred(right, right_zero_point, FLOAT64, -1)
    return _as_sums(products.matrix_product(left, right))


@operator("com.microsoft.DynamicQuantizeLSTM", outputs=3, refusals=recurrent.refusals)
def dynamic_quantize_lstm(
    input: Value, weights: np.ndarray, recurrent_weights: np.ndarray, biases: np.ndarray | None = None,
    lengths: Value | None = None, first_state: Value | None = None, first_memory: Value | None = None,
    peepholes: np.ndarray | None = None, scale: np.ndarray | None = None, zero_point: np.ndarray | None = None,
    recurrent_scale: np.ndarray | None = None, recurrent_zero_point: np.ndarray | None = None, *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (), activations: Names = (), clip: float = np.inf, direction: Direction = "forward",
    hidden_size: int | None = None, input_forget: Flag = 0,
) -> tuple[Value, ...]:
    """An LSTM on the dequantised weights. Its input and its states are not quantised."""
    parameters: list[Any] = [scale, zero_point, recurrent_scale, recurrent_zero_point]
    if any(parameter is None for parameter in parameters):
        raise ValueError("it needs a scale and a zero point for both W and R")
    matrices: list[Any] = [
        dequantize_linear(matrix.transpose(0, 2, 1), *(array.reshape(len(matrix), -1, 1) for array in pair))
        for matrix, pair in ((weights, parameters[:2]), (recurrent_weights, parameters[2:]))
    ]
    return recurrent.lstm(
        input, matrices[0], np.ascontiguousarray(matrices[1]), biases, lengths, first_state, first_memory, peepholes,
        activation_alpha=activation_alpha, activation_beta=activation_beta, activations=activations, clip=clip,
        direction=direction, hidden_size=hidden_size, input_forget=input_forget,
    )


# fmt: on

"""ONNX's activations and broadcast arithmetic."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from fastconv._core.activation import ACTIVATIONS, Activation
from fastconv._core.arrays import FLOAT64
from fastconv.graph import elementwise
from fastconv.graph.elementwise import Map, activate, add, apply, is_float, multiply, number, scale, sigmoid
from fastconv.graph.movement import reshape
from fastconv.graph.tensors import Tensor, Value
from fastconv.onnx.data import DTYPES, ElementType, widened
from fastconv.onnx.registry import Dtypes, Flag, operator

_BOOL = np.dtype(bool)


@operator("Clip", moved=(11, ("min", "max")))
def clip(input: Value, lower: Value | None = None, upper: Value | None = None, *, dtypes: Dtypes) -> Value:
    """A bound that is left out is the dtype's largest finite number."""
    if is_float(input.dtype):
        largest = np.finfo(dtypes[0]).max
        lower, upper = (
            number(-largest, input) if lower is None else lower,
            number(largest, input) if upper is None else upper,
        )
    return _clamp(input, lower, upper)


def _clamp(input: Value, lower: Value | None, upper: Value | None) -> Value:
    if any(bound is not None and bound.size != 1 for bound in (lower, upper)):
        raise ValueError("each bound must be one number")
    if is_float(input.dtype) and not (isinstance(lower, Tensor) or isinstance(upper, Tensor)):
        largest = math.inf if upper is None else upper.item()
        smallest = -math.inf if lower is None else min(lower.item(), largest)
        return activate(input, activation=Activation(1, smallest, largest))
    for function, bound in ((np.maximum, lower), (np.minimum, upper)):
        input = input if bound is None else apply(function, input, reshape(bound, ()))
    return input


@operator("Relu")
def relu(input: Value) -> Value:
    return _clamp(input, number(0, input), None)


@operator("LeakyRelu")
def leaky_relu(input: Value, *, alpha: float = 0.01) -> Value:
    return activate(input, activation=Activation(alpha))


@operator("PRelu", since=7)
def prelu(input: Value, slope: Value) -> Value:
    if not is_float(input.dtype):
        return where(_predicate(np.less, input, number(0, input)), multiply(input, slope), input)
    if isinstance(slope, np.ndarray) and slope.size == 1:
        return leaky_relu(input, alpha=slope.item())
    return elementwise.operate("leak", input, slope)


@operator("PRelu")
def prelu_by_channel(input: Value, slope: Value) -> Value:
    """Before opset 7, a vector of slopes lies along the channels."""
    return prelu(input, reshape(slope, (slope.size, *[1] * (input.ndim - 2))) if slope.ndim == 1 else slope)


@operator("Elu")
def elu(input: Value, *, alpha: float = 1.0) -> Value:
    return Map(apply(np.expm1, _clamp(input, None, number(0, input))), number(alpha, input), relu(input)).result()


@operator("Selu")
def selu(input: Value, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Value:
    return scale(elu(input, alpha=alpha), gamma)


@operator("HardSigmoid")
def hard_sigmoid(input: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return Map(input, number(alpha, input), number(beta, input), activation=Activation(1, 0, 1)).result()


@operator("HardSwish")
def hard_swish(input: Value) -> Value:
    return activate(input, activation=ACTIVATIONS["hard_swish"])


@operator("Swish")
def swish(input: Value, *, alpha: float = 1.0) -> Value:
    return multiply(input, sigmoid(scale(input, alpha)))


@operator("Softplus")
def softplus(input: Value) -> Value:
    return elementwise.operate("softplus", input)


@operator("Mish")
def mish(input: Value) -> Value:
    return activate(input, activation=ACTIVATIONS["mish"])


@operator("Erf")
def erf(input: Value) -> Value:
    floats = input if is_float(input.dtype) else elementwise.cast(input, FLOAT64)
    return elementwise.cast(elementwise.operate("erf", floats), input.dtype)


@operator("Gelu")
def gelu(input: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    return activate(input, activation=ACTIVATIONS["gelu" if approximate == "none" else "gelu_tanh"])


def _divide_integers(first: np.ndarray, second: np.ndarray, out: np.ndarray) -> None:
    out[...] = (first - np.fmod(first, second)) // second


@operator("Div")
def divide(first: Value, second: Value) -> Value:
    return apply(np.divide if is_float(first.dtype) else _divide_integers, first, second)


def _raise(base: np.ndarray, exponent: np.ndarray, out: np.ndarray) -> None:
    if "f" in (base.dtype.kind, exponent.dtype.kind):
        np.power(base, exponent, out=out, casting="unsafe")
        return
    # Rounded toward zero, a negative power is 0 unless the base is 1 or -1.
    is_negative = exponent < 0
    counts = np.where(is_negative, exponent & 1, exponent).astype(np.uint64)
    out[...] = np.power(base.astype(np.uint64), counts).astype(out.dtype) * (~is_negative | (np.abs(base) == 1))


@operator("Pow")
def power(base: Value, exponent: Value) -> Value:
    if isinstance(exponent, np.ndarray) and exponent.ndim == 0 and exponent == 2:
        return multiply(base, base)
    if isinstance(base, Tensor) and is_float(base.dtype) and isinstance(exponent, np.ndarray) and exponent.size == 1:
        expanded = elementwise.expanded_power(base, float(exponent.item()))
        if expanded is not None and exponent.ndim <= base.ndim:
            return expanded
    return apply(_raise, base, exponent, dtype=base.dtype)


@operator("Mod")
def mod(first: Value, second: Value, *, fmod: Flag = 0) -> Value:
    return apply(np.fmod if fmod else np.mod, first, second)


@operator("Where")
def where(condition: Value, yes: Value, no: Value) -> Value:
    dtype = elementwise.common_dtype(yes, no)
    if isinstance(condition, Tensor) and is_float(dtype) and condition.size < max(yes.size, no.size):
        # A pass takes only floats, and a mask that is broadcast is cheap to convert.
        return elementwise.operate("where", elementwise.cast(condition, dtype), yes, no)
    return apply(elementwise.choose, condition, yes, no, dtype=dtype)


@operator("IsNaN")
def is_nan(input: Value) -> Value:
    return apply(np.isnan, input, dtype=_BOOL)


@operator("Cast")
def cast(input: Value, *, to: ElementType, saturate: Flag = 1, round_mode: str = "up") -> Value:
    """`saturate` and `round_mode` concern only 8-bit floats, which are refused."""
    return _rounded(input, DTYPES[to])


@operator("CastLike")
def cast_like(input: Value, like: Value | None, *, dtypes: Dtypes, saturate: Flag = 1, round_mode: str = "up") -> Value:
    return _rounded(input, dtypes[1])


def _rounded(input: Value, dtype: np.dtype) -> Value:
    return elementwise.cast(elementwise.cast(input, dtype), widened(dtype))


@operator("Mean")
def mean(first: Value, *others: Value) -> Value:
    return divide(_fold(add, first, *others), number(1 + len(others), first))


def _fold(function: Callable[[Value, Value], Value], first: Value, *others: Value) -> Value:
    return functools.reduce(function, others, first)


def _unary(function: np.ufunc, input: Value) -> Value:
    return apply(function, input)


def _predicate(function: np.ufunc, first: Value, second: Value) -> Value:
    return apply(function, first, second, dtype=_BOOL)


_OTHERS: dict[str, Any] = {
    "Add": add,
    "Sub": elementwise.subtract,
    "Mul": multiply,
    "Sigmoid": sigmoid,
    "Tanh": elementwise.tanh,
    "Sum": functools.partial(_fold, add),
    "Max": functools.partial(_fold, functools.partial(apply, np.maximum)),
    "Min": functools.partial(_fold, functools.partial(apply, np.minimum)),
    "Abs": functools.partial(_unary, np.absolute),
    "Neg": functools.partial(_unary, np.negative),
    "Exp": functools.partial(_unary, np.exp),
    "Log": functools.partial(_unary, np.log),
    "Sqrt": functools.partial(_unary, np.sqrt),
    "Reciprocal": functools.partial(_unary, np.reciprocal),
    "Floor": functools.partial(_unary, np.floor),
    "Ceil": functools.partial(_unary, np.ceil),
    "Round": functools.partial(_unary, np.rint),
    "Sign": functools.partial(_unary, np.sign),
    "Sin": functools.partial(_unary, np.sin),
    "Cos": functools.partial(_unary, np.cos),
    "Atan": functools.partial(_unary, np.arctan),
    "Not": functools.partial(_unary, np.logical_not),
    "And": functools.partial(_predicate, np.logical_and),
    "Or": functools.partial(_predicate, np.logical_or),
    "Xor": functools.partial(_predicate, np.logical_xor),
    "Equal": functools.partial(_predicate, np.equal),
    "Less": functools.partial(_predicate, np.less),
    "LessOrEqual": functools.partial(_predicate, np.less_equal),
    "Greater": functools.partial(_predicate, np.greater),
    "GreaterOrEqual": functools.partial(_predicate, np.greater_equal),
}
for _name, _function in _OTHERS.items():
    operator(_name)(_function)

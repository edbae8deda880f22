"""ONNX's activations and broadcast arithmetic."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from fastconv._arrays import FLOAT32
from fastconv._routes import Activation
from fastconv.graph import elementwise
from fastconv.graph.elementwise import Curve, Map, activate, add, apply, is_float, multiply, number, scale, sigmoid
from fastconv.graph.tensors import Value
from fastconv.onnx.data import DTYPES, ElementType
from fastconv.onnx.registry import Flag, operator

_BOOL = np.dtype(bool)


@operator("Clip", moved=(11, ("min", "max")))
def clip(input: Value, lower: np.ndarray | None = None, upper: np.ndarray | None = None) -> Value:
    if is_float(input.dtype):
        largest = math.inf if upper is None else upper.item()
        smallest = -math.inf if lower is None else min(lower.item(), largest)
        return activate(input, activation=Activation(1, smallest, largest))
    for function, bound in ((np.maximum, lower), (np.minimum, upper)):
        input = input if bound is None else apply(function, input, bound)
    return input


@operator("Relu")
def relu(input: Value) -> Value:
    return clip(input, number(0, input))


@operator("LeakyRelu")
def leaky_relu(input: Value, *, alpha: float = 0.01) -> Value:
    return activate(input, activation=Activation(alpha))


@operator("PRelu")
def prelu(input: Value, slope: Value) -> Value:
    if isinstance(slope, np.ndarray) and slope.size == 1:
        return leaky_relu(input, alpha=slope.item())
    return Map(input, slope, curve=Curve.PRELU).result()


@operator("Elu")
def elu(input: Value, *, alpha: float = 1.0) -> Value:
    return Map(apply(np.expm1, clip(input, None, number(0, input))), number(alpha, input), relu(input)).result()


@operator("Selu")
def selu(input: Value, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Value:
    return scale(elu(input, alpha=alpha), gamma)


@operator("HardSigmoid")
def hard_sigmoid(input: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return Map(input, number(alpha, input), number(beta, input), activation=Activation(1, 0, 1)).result()


@operator("HardSwish")
def hard_swish(input: Value) -> Value:
    return Map(input, curve=Curve.HARD_SWISH, activation=Activation(1 / 6)).result()


@operator("Swish")
def swish(input: Value, *, alpha: float = 1.0) -> Value:
    return multiply(input, sigmoid(scale(input, alpha)))


@operator("Softplus")
def softplus(input: Value) -> Value:
    return apply(np.logaddexp, input, number(0, input))


@operator("Mish")
def mish(input: Value) -> Value:
    return multiply(input, elementwise.tanh(softplus(input)))


@operator("Erf")
def erf(input: Value) -> Value:
    return Map(input, curve=Curve.ERF).result()


@operator("Gelu")
def gelu(input: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    if approximate == "none":
        half = number(0.5, input)
        return multiply(input, Map(erf(scale(input, math.sqrt(0.5))), half, half).result())
    # (1 + tanh(z)) / 2 is sigmoid(2 * z).
    slope = math.sqrt(8 / math.pi)
    factor = Map(multiply(input, input), number(slope * 0.044715, input), number(slope, input)).result()
    return multiply(input, sigmoid(multiply(input, factor)))


def _divide_integers(first: np.ndarray, second: np.ndarray, out: np.ndarray) -> None:
    out[...] = (first - np.fmod(first, second)) // second


@operator("Div")
def divide(first: Value, second: Value) -> Value:
    return apply(np.divide if is_float(first.dtype) else _divide_integers, first, second)


def _raise(base: np.ndarray, exponent: np.ndarray, out: np.ndarray) -> None:
    np.power(base, exponent, out=out, casting="unsafe")


@operator("Pow")
def power(base: Value, exponent: Value) -> Value:
    if isinstance(exponent, np.ndarray) and exponent.ndim == 0 and exponent == 2:
        return multiply(base, base)
    return apply(_raise, base, exponent, dtype=base.dtype)


@operator("Mod")
def mod(first: Value, second: Value, *, fmod: Flag = 0) -> Value:
    return apply(np.fmod if fmod else np.mod, first, second)


def _choose(condition: np.ndarray, yes: np.ndarray, no: np.ndarray, out: np.ndarray) -> None:
    out[...] = np.where(condition, yes, no)


@operator("Where")
def where(condition: Value, yes: Value, no: Value) -> Value:
    return apply(_choose, condition, yes, no, dtype=elementwise.common_dtype(yes, no))


@operator("Cast")
def cast(input: Value, *, to: ElementType, saturate: Flag = 1, round_mode: str = "up") -> Value:
    """`saturate` and `round_mode` concern only 8-bit floats, which are refused."""
    result = elementwise.cast(input, DTYPES[to])
    return elementwise.cast(result, FLOAT32) if result.dtype == np.float16 else result


@operator("CastLike")
def cast_like(input: Value, like: Value, *, saturate: Flag = 1, round_mode: str = "up") -> Value:
    return elementwise.cast(input, like.dtype)


@operator("Mean")
def mean(first: Value, *others: Value) -> Value:
    return scale(_fold(add, first, *others), 1 / (1 + len(others)))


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
    "Not": functools.partial(_unary, np.logical_not),
    "And": functools.partial(_predicate, np.logical_and),
    "Or": functools.partial(_predicate, np.logical_or),
    "Equal": functools.partial(_predicate, np.equal),
    "Less": functools.partial(_predicate, np.less),
    "LessOrEqual": functools.partial(_predicate, np.less_equal),
    "Greater": functools.partial(_predicate, np.greater),
    "GreaterOrEqual": functools.partial(_predicate, np.greater_equal),
}
for _name, _function in _OTHERS.items():
    operator(_name)(_function)

"""PyTorch's activations, broadcast arithmetic and reductions."""

import functools
import math
from collections.abc import Callable

import numpy as np

from fastconv._core.activation import ACTIVATIONS, Activation
from fastconv.graph import elementwise, statistics
from fastconv.graph.elementwise import activate, apply, multiply, number, scale
from fastconv.graph.movement import reshape
from fastconv.graph.tensors import Value
from fastconv.torch._compiler.registry import Axes, Operand, axes_of, is_value, operator


def _activation(name: str, input: Value, inplace: bool = False) -> Value:
    return activate(input, activation=ACTIVATIONS[name])


for _name in ("relu", "relu6", "silu", "mish", "sigmoid", "tanh", "hard_swish", "hard_sigmoid"):
    operator(_name.replace("_", ""))(functools.partial(_activation, _name))


@operator("gelu")
def gelu(input: Value, approximate: str = "none") -> Value:
    return _activation("gelu" if approximate == "none" else "gelu_tanh", input)


@operator("leaky_relu")
def leaky_relu(input: Value, negative_slope: float = 0.01, inplace: bool = False) -> Value:
    return activate(input, activation=Activation(negative_slope))


@operator("prelu")
def prelu(input: Value, weight: Value) -> Value:
    if isinstance(weight, np.ndarray) and weight.size == 1:
        return leaky_relu(input, weight.item())
    return elementwise.operate("leak", input, reshape(weight, (weight.size, *[1] * (input.ndim - 2))))


@operator("clamp", "clip", "clamp_min")
def clamp(input: Value, min: float | None = None, max: float | None = None) -> Value:
    if is_value(min) or is_value(max):
        raise ValueError("a bound is a tensor")
    lower, upper = -math.inf if min is None else min, math.inf if max is None else max
    if not lower <= upper:
        raise ValueError("the bounds are not in order")
    return activate(input, activation=Activation(1, lower, upper))


@operator("hardtanh")
def hardtanh(input: Value, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Value:
    return clamp(input, min_val, max_val)


@operator("elu")
def elu(input: Value, alpha: float = 1.0, inplace: bool = False) -> Value:
    negative = clamp(input, None, 0)
    return elementwise.add(scale(apply(np.expm1, negative), alpha), _activation("relu", input))


@operator("softplus")
def softplus(input: Value, beta: float = 1.0, threshold: float = 20.0) -> Value:
    if threshold < 20 or input.dtype != np.float32:
        raise ValueError("its threshold would show")
    return scale(elementwise.operate("softplus", scale(input, beta)), 1 / beta)


def _values(first: Operand, second: Operand) -> list[Value]:
    like = first if is_value(first) else second
    return [operand if is_value(operand) else number(operand, like) for operand in (first, second)]  # type: ignore[arg-type, misc]


@operator("add")
def add(input: Operand, other: Operand, *, alpha: float = 1) -> Value:
    first, second = _values(input, other)
    return elementwise.add(first, scale(second, alpha))


@operator("sub")
def subtract(input: Operand, other: Operand, *, alpha: float = 1) -> Value:
    first, second = _values(input, other)
    return elementwise.subtract(first, scale(second, alpha))


@operator("mul")
def product(input: Operand, other: Operand) -> Value:
    return multiply(*_values(input, other))


@operator("div", "truediv")
def divide(input: Operand, other: Operand) -> Value:
    return apply(np.divide, *_values(input, other))


@operator("addcmul")
def add_product(input: Value, tensor1: Value, tensor2: Value, *, value: float = 1) -> Value:
    return elementwise.add(multiply(scale(tensor1, value), tensor2), input)


@operator("pow")
def power(input: Value, exponent: float) -> Value:
    result = elementwise.expanded_power(input, exponent) if is_value(input) and not is_value(exponent) else None
    if result is None:
        raise ValueError("the exponent is not a small number in whole quarters")
    return result


def _unary(function: np.ufunc, input: Value) -> Value:
    return apply(function, input)


def _binary(function: np.ufunc, input: Value, other: Value) -> Value:
    return apply(function, input, other)


_ELEMENTWISE: dict[str, Callable[..., Value]] = {
    **{name: functools.partial(_unary, getattr(np, name)) for name in ("exp", "log", "sqrt", "sin", "cos", "abs")},
    **{name: functools.partial(_binary, getattr(np, name)) for name in ("maximum", "minimum")},
    "neg": functools.partial(_unary, np.negative),
    "reciprocal": functools.partial(_unary, np.reciprocal),
    "erf": lambda input: elementwise.operate("erf", input),
    "square": lambda input: power(input, 2),
    "rsqrt": lambda input: power(input, -0.5),
}
for _name, _function in _ELEMENTWISE.items():
    operator(_name)(_function)


def _reduce(name: str, input: Value, dim: Axes = None, keepdim: bool = False, *, dtype: object = None) -> Value:
    return statistics.reduce(name, input, axes_of(input, dim), keepdim)


for _name in ("sum", "mean", "amax", "amin"):
    operator(_name)(functools.partial(_reduce, _name.removeprefix("a")))


@operator("var", any_size=False)
def variance(
    input: Value, dim: Axes = None, unbiased: bool = True, keepdim: bool = False, *, correction: float | None = None
) -> Value:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    count = math.prod(input.shape[axis] for axis in axes_of(input, dim))
    freedom = count - (unbiased if correction is None else correction)
    if freedom <= 0:
        raise ValueError("it has no degrees of freedom")
    squares = power(subtract(input, _reduce("mean", input, dim, True)), 2)
    return scale(_reduce("mean", squares, dim, keepdim), count / freedom)


@operator("softmax", is_heavy=True)
def softmax(input: Value, dim: int | None = None, _stacklevel: int = 3, dtype: object = None) -> Value:
    return statistics.softmax(input, axis=_named_axis(dim))


@operator("log_softmax", is_heavy=True)
def log_softmax(input: Value, dim: int | None = None, _stacklevel: int = 3, dtype: object = None) -> Value:
    return statistics.softmax(input, axis=_named_axis(dim), logarithm=True)


def _named_axis(dim: int | None) -> int:
    if dim is None:
        raise ValueError("it names no axis")
    return dim

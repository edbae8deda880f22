"""PyTorch's activations, broadcast arithmetic and reductions."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastconv._core.activation import ACTIVATIONS, Activation
from fastconv.graph import elementwise
from fastconv.graph import operators as op
from fastconv.torch._compiler.registry import Axes, Operand, Value, are_symbols, axes_of, is_value, number, operator
from fastconv.torch._compiler.shapes import reshape, squeeze


def apply(function: np.ufunc, *operands: Operand) -> Value:
    like: Any = next(filter(is_value, operands))
    values = [operand if isinstance(operand, Value) else number(operand, like) for operand in operands]
    return op.apply(*values, function=function)


def scale(operand: Operand, factor: float) -> Any:
    if factor == 1:
        return operand
    return apply(np.multiply, operand, factor) if isinstance(operand, Value) else operand * factor


def _activation(name: str, input: Value, inplace: bool = False) -> Value:
    return op.activate(input, activation=ACTIVATIONS[name])


for _name in ("relu", "relu6", "silu", "mish", "sigmoid", "tanh", "hard_swish", "hard_sigmoid"):
    operator(_name.replace("_", ""))(functools.partial(_activation, _name))


@operator("gelu")
def gelu(input: Value, approximate: str = "none") -> Value:
    return _activation("gelu" if approximate == "none" else "gelu_tanh", input)


@operator("leaky_relu")
def leaky_relu(input: Value, negative_slope: float = 0.01, inplace: bool = False) -> Value:
    return op.activate(input, activation=Activation(negative_slope))


@operator("prelu")
def prelu(input: Value, weight: Value) -> Value:
    if isinstance(weight, np.ndarray) and weight.size == 1:
        return leaky_relu(input, weight.item())
    return op.leak(input, reshape(weight, -1, *[1] * (input.ndim - 2)))


@operator("hardtanh")
def hardtanh(input: Value, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Value:
    if is_value(min_val) or is_value(max_val):
        raise ValueError("a bound is a tensor")
    if not min_val <= max_val:
        raise ValueError("the bounds are not in order")
    return op.activate(input, activation=Activation(1, min_val, max_val))


@operator("clamp", "clip", "clamp_min")
def clamp(input: Value, min: float | None = None, max: float | None = None) -> Value:
    result = hardtanh(input, -math.inf if min is None else min, math.inf if max is None else max)
    # Unlike an activation, it lets the gradient pass at its bounds.
    return op.where(apply(np.equal, input, result), input, result) if are_symbols(input) else result


@operator("elu")
def elu(input: Value, alpha: float = 1.0, inplace: bool = False) -> Value:
    if not isinstance(inplace, bool):
        raise TypeError("`elu_` takes a scale in that place")
    return add(_activation("relu", input), apply(np.expm1, clamp(input, None, 0)), alpha=alpha)


@operator("softplus")
def softplus(input: Value, beta: float = 1.0, threshold: float = 20.0) -> Value:
    if threshold < 20 or input.dtype != np.float32:
        raise ValueError("its threshold would show")
    if are_symbols(input):
        raise ValueError("it needs a gradient")
    return scale(elementwise.operate("softplus", scale(input, beta)), 1 / beta)


@operator("add")
def add(input: Operand, other: Operand, *, alpha: float = 1) -> Value:
    return apply(np.add, input, scale(other, alpha))


@operator("sub")
def subtract(input: Operand, other: Operand, *, alpha: float = 1) -> Value:
    return apply(np.subtract, input, scale(other, alpha))


@operator("addcmul")
def add_product(input: Value, tensor1: Value, tensor2: Value, *, value: float = 1) -> Value:
    return add(apply(np.multiply, scale(tensor1, value), tensor2), input)


@operator("pow")
def power(input: Value, exponent: float) -> Value:
    if is_value(exponent):
        raise ValueError("the exponent is a tensor")
    return op.power(input, exponent=exponent)


def _unary(function: np.ufunc, input: Value) -> Value:
    return apply(function, input)


def _binary(function: np.ufunc, input: Operand, other: Operand) -> Value:
    return apply(function, input, other)


_ELEMENTWISE: dict[str, Callable[..., Value]] = {
    **{name: functools.partial(_unary, getattr(np, name)) for name in ("exp", "log", "sqrt", "sin", "cos", "abs")},
    **{name: functools.partial(_binary, getattr(np, name)) for name in ("maximum", "minimum")},
    **dict.fromkeys(("div", "truediv"), functools.partial(_binary, np.divide)),
    "mul": functools.partial(_binary, np.multiply),
    "neg": functools.partial(_unary, np.negative),
    "erf": lambda input: op.erf(input),
    "reciprocal": lambda input: power(input, -1),
    "square": lambda input: power(input, 2),
    "rsqrt": lambda input: power(input, -0.5),
}
for _name, _function in _ELEMENTWISE.items():
    operator(_name)(_function)


def reduce(name: str, input: Value, dim: Axes = None, keepdim: bool = False, *, dtype: object = None) -> Value:
    result = op.reduce(input, name=name, axes=axes_of(input, dim))
    return result if keepdim else squeeze(result, dim)


for _name in ("sum", "mean", "amax", "amin"):
    operator(_name)(functools.partial(reduce, _name.removeprefix("a")))


@operator("var", any_size=False)
def variance(
    input: Value, dim: Axes = None, unbiased: bool = True, keepdim: bool = False, *, correction: float | None = None
) -> Value:
    if isinstance(dim, bool):
        return variance(input, None, dim)
    count = math.prod(input.shape[axis] for axis in axes_of(input, dim))
    freedom = count - (unbiased if correction is None else correction)
    if freedom <= 0:
        raise ValueError("it has no degrees of freedom")
    squares = power(subtract(input, reduce("mean", input, dim, True)), 2)
    return scale(reduce("mean", squares, dim, keepdim), count / freedom)


@operator("norm")
def norm(input: Value, p: float | str = 2, dim: Axes = None, keepdim: bool = False) -> Value:
    if p not in (2, "fro"):
        raise ValueError("it is not Euclidean")
    total = reduce("sum", power(input, 2), dim, keepdim)
    # The gradient is zero at zero, where a root's is infinite.
    is_zero = apply(np.equal, total, 0)
    return op.where(is_zero, number(0, input), apply(np.sqrt, op.where(is_zero, number(1, input), total)))


@operator("normalize")
def normalize(input: Value, p: float = 2.0, dim: Axes = 1, eps: float = 1e-12) -> Value:
    return apply(np.divide, input, clamp(norm(input, p, dim, True), eps))


@operator("softmax", is_heavy=True)
def softmax(input: Value, dim: int | None = None, _stacklevel: int = 3, dtype: object = None) -> Value:
    return op.softmax(input, axis=_named_axis(dim))


@operator("log_softmax", is_heavy=True)
def log_softmax(input: Value, dim: int | None = None, _stacklevel: int = 3, dtype: object = None) -> Value:
    return op.softmax(input, axis=_named_axis(dim), logarithm=True)


def _named_axis(dim: int | None) -> int:
    if dim is None:
        raise ValueError("it names no axis")
    return dim

"""Activation functions. As nothing is ever overwritten, `inplace` is accepted and has no effect."""

import dataclasses

import numpy as np

from fastconv._core.activation import ACTIVATIONS, Activation
from fastconv._core.geometry import Shape, one_of, whole_number
from fastconv._ops import reduction
from fastconv._ops.operations import Operation, SweepKind
from fastconv.graph import elementwise, statistics
from fastconv.graph.tensors import Value, memory_order
from fastconv.nn._arguments import number
from fastconv.nn._context import context
from fastconv.nn._passes import dense, long_sum, mapped, new_dense, sweep
from fastconv.nn._running import Applied, Backward
from fastconv.nn.layer import Layer
from fastconv.nn.parameter import Parameter, learns
from fastconv.nn.summary import Reach


class Rectifier(Layer):
    """An activation that other layers' kernels can apply as they store their output."""

    activation: Activation

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = bool(inplace)

    def _apply(self, x: np.ndarray, needed: bool, applied: bool = False, bias: Parameter | None = None) -> Applied:
        """With `applied`, only the backward step is left to do. It also sums the gradient of the `bias` before it."""
        x, activation = dense(x), self.activation
        output = x if applied else mapped("activate", x, activation=activation)
        # The next layer keeps the output anyway.
        values = output if activation.derivative_takes_output else x

        def backward(gradient: np.ndarray) -> np.ndarray:
            result, gradient = new_dense(values.shape, values.dtype), dense(gradient, values.dtype)
            sums = sweep(SweepKind.MASK, values, gradient, result, activation, summing=learns(bias))
            if bias and learns(bias):
                bias.accumulate(sums[0])
            return result

        return output, backward if needed else None

    def _to_graph(self, x: Value) -> Value:
        return elementwise.activate(x, activation=self.activation)


class ReLU(Rectifier):
    """``max(x, 0)``."""

    activation = Activation(lower=0)


class ReLU6(Rectifier):
    """``min(max(x, 0), 6)``."""

    activation = Activation(lower=0, upper=6)


class LeakyReLU(Rectifier):
    """`x` where it is positive, and ``negative_slope * x`` elsewhere."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.negative_slope = number(negative_slope, "negative_slope")

    @property
    def activation(self) -> Activation:  # type: ignore[override]
        return Activation(self.negative_slope)


class Pointwise(Layer):
    """An activation that takes a pass of its own."""

    activation: Activation

    def _apply(self, x: np.ndarray, needed: bool) -> Applied:
        activation = self.activation
        output = mapped("activate", x, activation=activation)
        values = output if activation.derivative_takes_output else dense(x)

        def backward(gradient: np.ndarray) -> np.ndarray:
            return mapped("gradient", dense(gradient, values.dtype), values, activation=activation)

        return output, backward if needed else None

    def _to_graph(self, x: Value) -> Value:
        return elementwise.activate(x, activation=self.activation)


class Gated(Pointwise):
    """Those of them that PyTorch offers `inplace`."""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = bool(inplace)


class SiLU(Gated):
    """``x * sigmoid(x)``, also called swish."""

    activation = ACTIVATIONS["silu"]


class Mish(Gated):
    """``x * tanh(log(1 + exp(x)))``."""

    activation = ACTIVATIONS["mish"]


class Hardsigmoid(Gated):
    """``clip(x / 6 + 1 / 2, 0, 1)``."""

    activation = ACTIVATIONS["hard_sigmoid"]


class Hardswish(Gated):
    """``x * clip(x / 6 + 1 / 2, 0, 1)``."""

    activation = ACTIVATIONS["hard_swish"]


class GELU(Pointwise):
    """`x` times the standard normal distribution function of `x`, or with ``approximate="tanh"`` its tanh form."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = one_of(approximate, "approximate", ("none", "tanh"))

    @property
    def activation(self) -> Activation:  # type: ignore[override]
        return ACTIVATIONS["gelu" if self.approximate == "none" else "gelu_tanh"]


@dataclasses.dataclass
class Squashed:
    """A pass through a `Softmax` or a `Sigmoid`. A loss that applies the same function itself can take its input."""

    function: str
    logits: np.ndarray
    output: np.ndarray
    gradient: np.ndarray | None = None  #: of the logits, from such a loss


def _offering_logits(function: str, logits: np.ndarray, output: np.ndarray, backward: Backward | None) -> Applied:
    if context.squashed is None:
        return output, backward
    squashed = Squashed(function, logits, output)
    context.squashed.append(squashed)

    def with_loss(gradient: np.ndarray) -> np.ndarray:
        result = backward(gradient)  # type: ignore[misc]
        return result if squashed.gradient is None else mapped("add", result, squashed.gradient)

    return output, backward and with_loss


class Tanh(Pointwise):
    """The hyperbolic tangent."""

    activation = ACTIVATIONS["tanh"]


class Sigmoid(Pointwise):
    """``1 / (1 + exp(-x))``."""

    activation = ACTIVATIONS["sigmoid"]

    def _apply(self, x: np.ndarray, needed: bool) -> Applied:
        x = dense(x)
        return _offering_logits("sigmoid", x, *super()._apply(x, needed))


class Softmax(Layer):
    """Turn scores into probabilities along an axis. At a model's end, `fit` gives `cross_entropy` its input."""

    def __init__(self, dim: int = 1) -> None:
        self.dim = whole_number(dim, "dim", -64)

    def _apply(self, x: np.ndarray, needed: bool) -> Applied:
        if not -x.ndim <= self.dim < x.ndim:
            raise ValueError(f"input of shape {x.shape} has no axis {self.dim}")
        x = dense(x)
        output = new_dense(x.shape, x.dtype)
        if x.size:
            reduction.bind_reduction(Operation.SOFTMAX, output, x, (self.dim % x.ndim,), memory_order(x))()

        def backward(gradient: np.ndarray) -> np.ndarray:
            result = np.multiply(gradient, output, out=new_dense(output.shape, output.dtype))
            np.subtract(gradient, long_sum(result, self.dim), out=result)
            return np.multiply(result, output, out=result)

        return _offering_logits(f"softmax {self.dim % x.ndim}", x, output, backward if needed else None)

    def _to_graph(self, x: Value) -> Value:
        return statistics.softmax(x, axis=self.dim)

    def _reach(self, before: Shape, after: Shape) -> Reach:
        return None if self.dim % len(before) > 1 else super()._reach(before, after)

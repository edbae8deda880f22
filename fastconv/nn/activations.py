"""Activation functions. As nothing is ever overwritten, `inplace` is accepted and has no effect."""

from typing import Any

from fastconv._core.activation import ACTIVATIONS, Activation
from fastconv._core.geometry import one_of, whole_number
from fastconv.graph import operators
from fastconv.nn._arguments import number
from fastconv.nn._context import context
from fastconv.nn._running import floats
from fastconv.nn.layer import Layer
from fastconv.nn.parameter import initial_parameter


class Pointwise(Layer):
    """An activation of each element by itself."""

    activation: Activation

    def _apply(self, x: Any) -> Any:
        return operators.activate(floats(x), activation=self.activation)


class Gated(Pointwise):
    """Those of them that PyTorch offers `inplace`."""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = bool(inplace)


class ReLU(Gated):
    """``max(x, 0)``."""

    activation = ACTIVATIONS["relu"]


class ReLU6(Gated):
    """``min(max(x, 0), 6)``."""

    activation = ACTIVATIONS["relu6"]


class LeakyReLU(Gated):
    """`x` where it is positive, and ``negative_slope * x`` elsewhere."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.negative_slope = number(negative_slope, "negative_slope")

    @property
    def activation(self) -> Activation:  # type: ignore[override]
        return Activation(self.negative_slope)


class PReLU(Layer):
    """A `LeakyReLU` that learns its slope: one for all channels, or one for each of `num_parameters`."""

    _arrays = ("weight",)

    def __init__(self, num_parameters: int = 1, init: float = 0.25) -> None:
        self.num_parameters, self.init = whole_number(num_parameters, "num_parameters", 1), number(init, "init")
        self.weight = initial_parameter([self.num_parameters], self.init)

    def _apply(self, x: Any) -> Any:
        if self.num_parameters > 1 and x.shape[1:2] != (self.num_parameters,):
            raise ValueError(f"input must have {self.num_parameters} channels, got shape {x.shape}")
        slopes = operators.reshape(self.weight.data, shape=(-1, *[1] * (x.ndim - 2)))
        return operators.leak(floats(x, slopes), slopes)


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


def _offering_logits(function: str, logits: Any, output: Any) -> Any:
    """A loss that applies the same function itself can take its input instead."""
    if context.squashed is not None:
        output._logits = function, logits
    return output


class Tanh(Pointwise):
    """The hyperbolic tangent."""

    activation = ACTIVATIONS["tanh"]


class Sigmoid(Pointwise):
    """``1 / (1 + exp(-x))``."""

    activation = ACTIVATIONS["sigmoid"]

    def _apply(self, x: Any) -> Any:
        x = floats(x)
        return _offering_logits("sigmoid", x, super()._apply(x))


class Softmax(Layer):
    """Turn scores into probabilities along an axis. At a model's end, `fit` gives `cross_entropy` its input."""

    def __init__(self, dim: int = 1) -> None:
        self.dim = whole_number(dim, "dim", -64)

    def _apply(self, x: Any) -> Any:
        if not -x.ndim <= self.dim < x.ndim:
            raise ValueError(f"input of shape {x.shape} has no axis {self.dim}")
        x, axis = floats(x), self.dim % x.ndim
        return _offering_logits(f"softmax {axis}", x, operators.softmax(x, axis=axis))

"""Recognise the activations that exporters spell as ``x * gate(x)``, in whatever order they scale and shift."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from fastconv._core.activation import Activation
from fastconv.graph.elementwise import Elementwise, Map
from fastconv.graph.tensors import Function, Step, Tensor, Value

_MOST_STEPS = 6  # that are followed back from any one value
_GELU_LINEAR = math.sqrt(8 / math.pi)
_GELU_POLYNOMIAL = (0, _GELU_LINEAR, 0, 0.044715 * _GELU_LINEAR)

Polynomial = list[float]  # the constant term comes first


def as_number(value: Value | None, default: float) -> float | None:
    """The value of a finite constant with one element, or `default` for an input that is left out."""
    if value is None:
        return default
    found = value.item() if isinstance(value, np.ndarray) and value.size == 1 else math.nan
    return found if math.isfinite(found) else None


def as_affine(step: Step | None) -> tuple[Tensor, float, float] | None:
    """The source, the scale and the shift of a step that only scales and shifts by numbers."""
    if isinstance(step, Map) and step.is_linear:
        scale, shift = as_number(step.inputs[1], 1), as_number(step.inputs[2], 0)
    elif isinstance(step, Function) and step.function is np.divide:
        divisor = as_number(step.inputs[1], 1)
        scale, shift = 1 / divisor if divisor else None, 0
    else:
        return None
    source = step.inputs[0]
    if scale is None or shift is None or not isinstance(source, Tensor) or source.shape != step.output.shape:
        return None
    return source, scale, shift


def _sources(value: Tensor) -> Iterator[tuple[Tensor, float, float]]:
    """Each way to write a value as ``source * scale + shift``, from the value itself on."""
    scale, shift = 1.0, 0.0
    for _ in range(_MOST_STEPS):
        yield value, scale, shift
        affine = as_affine(value.step)
        if affine is None:
            return
        value, scale, shift = affine[0], scale * affine[1], shift + scale * affine[2]


def _polynomial(value: Value | None, variable: Tensor, depth: int = _MOST_STEPS) -> Polynomial | None:
    if value is variable:
        return [0, 1]
    if not isinstance(value, Tensor):
        constant = as_number(value, 0)
        return None if constant is None else [constant]
    step = value.step
    if depth and isinstance(step, Map) and step.is_linear:
        return _argument(step, variable, depth - 1)
    affine = as_affine(step) if depth else None
    inner = affine and _polynomial(affine[0], variable, depth - 1)
    return [coefficient * affine[1] for coefficient in inner] if affine and inner else None


def _argument(step: Map, variable: Tensor, depth: int = _MOST_STEPS) -> Polynomial | None:
    """What a step activates, as a polynomial of up to the third degree."""
    value, factor, term = step.inputs
    left = _polynomial(value, variable, depth)
    right = left and ([1.0] if factor is None else _polynomial(factor, variable, depth))
    total = right and _polynomial(term, variable, depth)
    if not (left and right and total) or len(left) + len(right) > 5:
        return None
    total += [0] * (len(left) + len(right) - 1 - len(total))
    for (first, one), (second, other) in itertools.product(enumerate(left), enumerate(right)):
        total[first + second] += one * other
    return total


def sole_opcode(step: Step | None) -> str | None:
    """That of a step that `operate` made."""
    return step.instructions[0].opcode if type(step) is Elementwise and len(step.instructions) == 1 else None


def _sole_input(step: Step | None, opcode: str) -> Value | None:
    return step.inputs[0] if step and sole_opcode(step) == opcode else None


def _with_sigmoid(argument: Polynomial, scale: float) -> Activation | None:
    if len(argument) == 2 and not argument[0]:
        return Activation(argument[1], kind="silu", scale=scale)
    pairs = itertools.zip_longest(argument, _GELU_POLYNOMIAL, fillvalue=0)
    return (
        Activation(kind="gelu_tanh", scale=scale) if all(math.isclose(*pair, rel_tol=2e-7) for pair in pairs) else None
    )


def _gated(variable: Tensor, gate: Step | None, scale: float, shift: float) -> Activation | None:
    """The activation that is ``variable * (gate * scale + shift)``."""
    if (source := _sole_input(gate, "erf")) is not None:
        line = _polynomial(source, variable)
        if not line or len(line) != 2 or line[0] or scale != shift:
            return None
        return Activation(line[1] * math.sqrt(2), kind="gelu", scale=2 * scale)
    if not isinstance(gate, Map) or gate.activation.scale != 1 or gate.activation.shift:
        return None
    kind, argument = gate.activation.kind, _argument(gate, variable)
    if argument is None:
        source, factor, term = gate.inputs
        is_softplus = isinstance(source, Tensor) and _sole_input(source.step, "softplus") is variable
        is_mish = kind == "tanh" and is_softplus and factor is None and term is None and not shift
        return Activation(kind="mish", scale=scale) if is_mish else None
    if kind == "tanh" and scale == shift:
        return _with_sigmoid([2 * coefficient for coefficient in argument], 2 * scale)
    if kind == "sigmoid" and not shift:
        return _with_sigmoid(argument, scale)
    slope, lower, upper = gate.activation[:3]
    if (kind, slope, lower, shift, len(argument)) == ("clamp", 1, 0, 0, 2) and 0 < upper == 2 * argument[0]:
        return Activation(argument[1] / upper, kind="hard_swish", scale=scale * upper)
    return None


def is_moderate(*factors: float) -> bool:
    """Whether these can stand for several factors in turn, far from an overflow."""
    return all(2.0**-32 < abs(factor) < 2.0**32 for factor in factors)


def recognise_gate(product: Map) -> None:
    """Make one activation of a product that spells one."""
    first, second, term = product.inputs
    if not (isinstance(first, Tensor) and isinstance(second, Tensor) and term is None and product.is_linear):
        return
    for value, other in ((first, second), (second, first)):
        *_, (gate, scale, shift) = _sources(other)
        for variable, factor, offset in _sources(value):
            if offset or variable.shape != product.output.shape:
                break
            activation = _gated(variable, gate.step, scale * factor, shift * factor)
            if activation and is_moderate(activation.slope, activation.scale):
                assert gate.step is not None
                product.inputs, product.activation = [variable, None, None], activation
                product.names = gate.step.names + product.names
                return

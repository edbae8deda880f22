"""The table of ONNX operators, whose Python signatures say what they support.

An operator's positional parameters are its inputs. One that is annotated `np.ndarray` must be known while tracing; a
`Value` need not be. Its keyword-only parameters are its attributes, and a `Literal` lists the values that work.
Two are no attributes: `dtypes` gets the dtypes that the model gives the inputs, which may be float16, and `outputs` the
number of the node's outputs.
"""

import functools
import inspect
import math
import types
import typing
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

Ints = tuple[int, ...]
Floats = tuple[float, ...]
Dtypes = tuple[np.dtype, ...]
Flag = Literal[0, 1]
_STATIC = (np.ndarray, np.ndarray | None)
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Operator(NamedTuple):
    """One operator, from one opset on."""

    function: Callable[..., Any]
    since: int
    #: How many outputs it computes. With None, as many as the node has.
    outputs: int | None
    #: The opset in which attributes became inputs 1, 2 and so on, and their old names.
    moved: tuple[int, tuple[str, ...]]
    #: The input that gives the result's size outright, if any.
    size_input: int | None
    #: Called with the attributes at load, it yields those that cannot work whatever the input.
    refusals: Callable[..., Iterable[str]] | None
    #: It runs on real arrays at every call, because their values decide the shapes of its results.
    eager: bool


OPERATORS: dict[str, list[Operator]] = {}


def operator(
    name: str,
    since: int = 0,
    outputs: int | None = 1,
    moved: tuple[int, tuple[str, ...]] = (0, ()),
    size_input: int | None = None,
    refusals: Callable[..., Iterable[str]] | None = None,
    eager: bool = False,
) -> Callable[[_Function], _Function]:
    """Register a function."""

    def register(function: _Function) -> _Function:
        OPERATORS.setdefault(name, []).append(Operator(function, since, outputs, moved, size_input, refusals, eager))
        return function

    return register


def find(name: str, opset: int) -> Operator | None:
    allowed = [found for found in OPERATORS.get(name, ()) if found.since <= opset]
    return max(allowed, key=lambda found: found.since, default=None)


@functools.cache
def parameters(function: Callable[..., Any]) -> tuple[list[inspect.Parameter], dict[str, inspect.Parameter]]:
    """The inputs and the attributes."""
    every = inspect.signature(function).parameters.values()
    attributes = {parameter.name: parameter for parameter in every if parameter.kind is parameter.KEYWORD_ONLY}
    return [parameter for parameter in every if parameter.name not in attributes], attributes


def is_static(parameter: inspect.Parameter) -> bool:
    return parameter.annotation in _STATIC


@functools.cache
def _parts(annotation: Any) -> tuple[Any, tuple[Any, ...]]:
    return typing.get_origin(annotation), typing.get_args(annotation)


def allows(annotation: Any, value: Any) -> bool:
    if isinstance(annotation, type) and not isinstance(annotation, types.GenericAlias):
        return isinstance(value, annotation)
    origin, arguments = _parts(annotation)
    if origin is Literal:
        return isinstance(value, int | str) and value in arguments
    if origin is tuple:
        return isinstance(value, tuple) and all(allows(arguments[0], item) for item in value)
    return any(allows(option, value) for option in arguments)


def below(least: int, *names: str) -> Callable[..., Iterable[str]]:
    """The `refusals` of attributes that must hold no number below `least`."""

    def refusals(**attributes: Any) -> Iterable[str]:
        given = (name for name in names if name in attributes)
        return [f"{name}={attributes[name]}" for name in given if _smallest(attributes[name]) < least]

    return refusals


def _smallest(value: float | Ints) -> float:
    return min(value, default=math.inf) if isinstance(value, tuple) else value


def integers(array: np.ndarray | None) -> list[int]:
    """An input that lists axes or lengths."""
    if array is None:
        return []
    if array.dtype.kind not in "iu" or array.ndim > 1 or array.size > 1 << 16:
        raise ValueError(f"expected a short list of integers, got {array.dtype} of shape {array.shape}")
    return array.ravel().tolist()


# The operators that work out no numbers from their inputs' lengths, unless they pad automatically.
# fmt: off
_ANY_SIZE = frozenset([
    "Abs", "Add", "And", "AveragePool", "BatchNormalization", "Cast", "CastLike", "Ceil", "Clip", "Concat",
    "Conv", "ConvTranspose", "Cos", "Div", "Elu", "Equal", "Erf", "Exp", "Floor", "Gelu", "Gemm", "GlobalAveragePool",
    "GlobalMaxPool", "Greater", "GreaterOrEqual", "GroupNormalization", "HardSigmoid", "HardSwish", "Identity",
    "InstanceNormalization", "LayerNormalization", "LeakyRelu", "Less", "LessOrEqual", "Log", "LogSoftmax", "MatMul",
    "Max", "MaxPool", "Mean", "Min", "Mish", "Mul", "Neg", "Not", "Or", "Pow", "PRelu", "Reciprocal", "ReduceL2",
    "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", "Relu", "Round", "Selu", "Sigmoid", "Sin", "Softmax",
    "Softplus", "Sqrt", "Sub", "Sum", "Swish", "Tanh", "Transpose", "Where",
    "ConvInteger", "DequantizeLinear", "DynamicQuantizeLinear", "MatMulInteger", "QuantizeLinear",
])
# fmt: on


def takes_any_size(kind: str, attributes: dict[str, Any]) -> bool:
    """See `Node.any_size`."""
    is_padded_by_size = attributes.get("auto_pad", "").startswith("SAME") and max(attributes.get("strides") or [1]) > 1
    is_sized = attributes.get("output_shape") or attributes.get("block_size")
    return kind in _ANY_SIZE and not is_padded_by_size and not is_sized

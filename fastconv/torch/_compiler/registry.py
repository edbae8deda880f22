"""Declares our form of a PyTorch operator, by a function with PyTorch's signature, and finds it for a call.

Such a function is written in the graph's operators, so it runs on tensors and constants for inference, and on symbols
for training.
"""

import functools
import operator as python_operators
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import fx
from torch.nn import functional

from fastconv.graph import tensors
from fastconv.graph.symbols import Symbol
from fastconv.graph.tensors import checked_axes

_Function = TypeVar("_Function", bound=Callable[..., Any])
Axes = int | tuple[int, ...] | list[int] | None
Value = tensors.Value | Symbol
Operand = Value | float

# In `torch`, these take their arguments in another order than in `torch.nn.functional`.
_ONLY_FUNCTIONAL = ("batch_norm", "instance_norm")


class Entry(NamedTuple):
    """`function` raises `ValueError` or `TypeError` for a call that must stay with PyTorch."""

    function: Callable[..., Any]
    #: PyTorch's result may be a view of the first argument. If another operator's result is, it worked in place.
    views: bool = False
    #: It gains enough to pay for copying a part's inputs and outputs.
    is_heavy: bool = False
    #: See `Node.any_size`.
    any_size: bool = True


class Updated(NamedTuple):
    """The result of an operator that also changes arguments, such as running statistics."""

    result: Value
    #: Each of those arguments, and its new value.
    updates: list[tuple[Value, Value]]


OPERATORS: dict[str, Entry] = {}
_NAMES: dict[object, str] = {getattr: "getattr"}


def operator(*names: str, **traits: bool) -> Callable[[_Function], _Function]:
    """Stand for PyTorch's functions, the tensor's methods and Python's operators of these names, in place or not."""

    def register(function: _Function) -> _Function:
        for name in names:
            OPERATORS[name] = Entry(function, **traits)
            modules = [functional] if name in _ONLY_FUNCTIONAL else [torch, functional, torch._C._nn]
            found = [vars(module).get(spelling) for module in modules for spelling in (name, f"{name}_")]
            found += [vars(python_operators).get(spelling) for spelling in (name, f"i{name}")]
            _NAMES.update((target, name) for target in found if callable(target))
        return function

    return register


def operator_in_ranks(name: str, **traits: bool) -> Callable[[_Function], _Function]:
    """Stand for ``name1d`` to ``name3d``. The function takes the rank first."""

    def register(function: _Function) -> _Function:
        for rank in (1, 2, 3):
            operator(f"{name}{rank}d", **traits)(functools.partial(function, rank))
        return function

    return register


def name_of(call: fx.Node) -> str | None:
    """The name under which a call would be in `OPERATORS`."""
    if call.op == "call_method":
        return str(call.target).removesuffix("_")
    if isinstance(call.target, torch._ops.OpOverload) and call.target.namespace == "fastconv":
        return call.target.overloadpacket.__name__  # from a model that `accelerate` has switched
    return _NAMES.get(call.target)


def is_value(argument: object) -> bool:
    return isinstance(argument, Value)


def are_symbols(*values: object) -> bool:
    """Whether the call is being recorded, so that only the graph's operators may be used."""
    return any(isinstance(value, Symbol) for value in values)


def number(value: float, like: Value) -> np.ndarray:
    return np.asarray(value, like.dtype)


def listed(*arguments: Any) -> list[Any]:
    """PyTorch takes lengths and axes one by one, or as one sequence."""
    return list(arguments[0] if len(arguments) == 1 and isinstance(arguments[0], tuple | list) else arguments)


def axes_of(input: Value, dim: Axes) -> tuple[int, ...]:
    """None and an empty sequence stand for all axes."""
    return tuple(checked_axes(([] if dim is None else listed(dim)) or range(input.ndim), input.ndim))

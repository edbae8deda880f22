"""One call in a graph that Dynamo has captured: what its examples tell, and its translation into a `Node`."""

import operator
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor

from fastconv._core.arrays import FLOAT64
from fastconv.graph.structure import Input, Node
from fastconv.graph.tensors import Tensor, Value
from fastconv.graph.tracing import Recording
from fastconv.torch._bridge import DTYPES, has_strides
from fastconv.torch._compiler.registry import OPERATORS, Updated, name_of
from fastconv.torch._compiler.report import Leftover

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool, torch.Size)
_FRAME = re.compile(r'File "(.*)", line (\d+)')
_TORCH_FOLDER = Path(torch.__file__).parent


def example(call: fx.Node) -> Any:
    """What the call gave when it was traced, with tensors that have no data and lengths that may be symbols."""
    return call.meta.get("example_value")


def example_tensors(call: fx.Node) -> list[torch.Tensor]:
    found = example(call)
    return [part for part in (found if isinstance(found, tuple | list) else [found]) if isinstance(part, torch.Tensor)]


def is_number(call: fx.Node) -> bool:
    """Whether it gives a number or a shape."""
    return isinstance(example(call), _NUMBERS)


def is_input(call: fx.Node) -> bool:
    """Dynamo makes attributes of a module's tensors if the default compiler is set to freeze them."""
    return call.op in ("placeholder", "get_attr")


def is_weight(call: fx.Node) -> bool:
    """Whether it is a parameter, a buffer or another tensor of a module, with one layout for all calls of the graph."""
    found = example(call)
    if not is_input(call) or not isinstance(found, torch.Tensor) or not has_strides(found):
        return False
    is_static = call.op == "get_attr" or "_dynamo_static_input_type" in call.meta.get("tensor_dict", ())
    is_kept = is_static or isinstance(found, torch.nn.Parameter)
    return is_kept and all(type(length) is int for length in (*found.shape, *found.stride()))


def _traced(number: Any) -> Any:
    """The value that a symbol had when it was traced. Asking `int` would tie the graph to that value."""
    if isinstance(number, tuple):
        return tuple(map(_traced, number))
    if isinstance(number, int | float):
        return number
    if number.node.hint is None:
        raise ValueError("a size depends on data")
    return number.node.pytype(number.node.hint)


def memory_order(call: fx.Node) -> list[int]:
    """The axes of PyTorch's own result, from the outermost to the innermost."""
    shape, strides = _traced(example(call).shape), _traced(example(call).stride())
    return sorted(range(len(shape)), key=lambda axis: (-strides[axis], shape[axis] == 1))


def as_input(call: fx.Node) -> Input:
    found = example(call)
    if is_number(call):
        return Input(call.name, FLOAT64 if isinstance(found, float | torch.SymFloat) else np.dtype(np.int64))
    return Input(call.name, DTYPES[found.dtype], tuple(n if type(n) is int else None for n in found.shape))


def is_plain_example(tensor: Any) -> bool:
    return type(tensor) is FakeTensor and has_strides(tensor) and not tensor.is_neg()


def _stand_in(tensor: Any) -> Tensor:
    if not is_plain_example(tensor):
        raise ValueError("it has an argument or a result that is not a plain tensor")
    if tensor.device.type != "cpu" or tensor.dtype not in DTYPES:
        raise ValueError(f"it has a tensor of {tensor.dtype} on {tensor.device}")
    if 0 in (shape := _traced(tensor.shape)):
        raise ValueError("it has an empty tensor")
    return Tensor.dense(shape, DTYPES[tensor.dtype])


def _names(call: fx.Node) -> list[str]:
    """Of the values that it gives."""
    if isinstance(example(call), tuple | list) and not is_number(call):
        return [f"{call.name}.{index}" for index in range(len(example(call)))]
    return [call.name]


def _stand_ins(call: fx.Node, is_constant: bool = False) -> Iterator[Value]:
    found = example(call)
    if is_number(call):
        yield np.asarray(_traced(found))
        return
    for tensor in map(_stand_in, found if isinstance(found, tuple | list) else [found]):
        yield np.broadcast_to(np.ones((), tensor.dtype), tensor.shape) if is_constant else tensor


class Translation(NamedTuple):
    node: Node
    #: The inputs of the graph that it changes, and the names of their new values.
    updated: dict[fx.Node, str]


def translated(call: fx.Node, constants: set[fx.Node], learns: bool) -> Translation:
    """Raises `ValueError` with the reason, unless a trial gives the shapes and dtypes that PyTorch does."""
    name, sources = name_of(call), call.all_input_nodes
    if name not in OPERATORS:
        raise ValueError("fastconv has no such operator")
    entry, arguments = OPERATORS[name], (call.args, call.kwargs)
    layout = [(source, is_number(source), _names(source) != [source.name], len(_names(source))) for source in sources]

    def call_entry(values: Sequence[Any]) -> Any:
        waiting, known = iter(values), {}
        for source, is_static, is_tuple, count in layout:
            parts = tuple([next(waiting) for _ in range(count)])
            known[source] = parts[0].tolist() if is_static else parts if is_tuple else parts[0]
        positional, keywords = fx.map_arg(arguments, known.__getitem__)
        return entry.function(*positional, **keywords)

    def function(*values: Any) -> Any:
        found = call_entry(values)
        return (found.result, *(new for _, new in found.updates)) if isinstance(found, Updated) else found

    expected, recording = list(_stand_ins(call)), Recording(None)
    inputs = [
        (source, recording.placeholder(value.shape, value.dtype) if learns and not is_number(source) else value)
        for source in sources
        for value in _stand_ins(source, source in constants)
    ]
    try:
        with np.errstate(all="ignore"):
            found = call_entry([value for _, value in inputs])
    except (TypeError, IndexError, AttributeError, ArithmeticError) as error:
        raise ValueError("fastconv does not take these arguments") from error
    found, updates = found if isinstance(found, Updated) else (found, [])
    results = found if isinstance(found, tuple) else (found,)
    if [(value.shape, value.dtype) for value in results] != [(value.shape, value.dtype) for value in expected]:
        raise ValueError("fastconv does not take these arguments")
    updated = {source: f"{call.name} {source.name}" for old, _ in updates for source, value in inputs if value is old}
    if len(updated) < len(updates) or not all(map(is_input, updated)):
        raise ValueError("it updates a tensor that is computed")
    outputs = [*_names(call), *updated.values()]
    names = [name for source in sources for name in _names(source)]
    static, any_size = [source.name for source in sources if is_number(source)], entry.any_size and not updated
    return Translation(Node(call.name, name, function, names, outputs, {}, static, any_size=any_size), updated)


def needs_gradient(call: fx.Node) -> bool:
    return any(tensor.requires_grad for tensor in example_tensors(call))


def title(call: fx.Node) -> str:
    return str(getattr(call.target, "__name__", call.target))


def picks_result(call: fx.Node) -> bool:
    """Whether it only takes one of another call's results."""
    return call.target is operator.getitem and isinstance(example(call.all_input_nodes[0]), tuple | list)


def leftover(call: fx.Node, reason: str) -> Leftover:
    """It names the innermost line outside PyTorch."""
    frames = [(Path(path), line) for path, line in _FRAME.findall(call.meta.get("stack_trace") or "")]
    places = [f"{path.name}:{line}" for path, line in frames if not path.is_relative_to(_TORCH_FOLDER)]
    return Leftover(title(call), reason, places[-1] if places else "")

"""Translate a model into an inference graph."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fastconv._core.arrays import FLOAT32
from fastconv._core.geometry import Shape
from fastconv.graph import Network
from fastconv.graph.structure import Graph, Input, Node, trace
from fastconv.graph.tensors import Function, Tensor, Value, memory_order
from fastconv.graph.tracing import Recording, UntraceableError
from fastconv.nn._attributes import built_in_base, joined
from fastconv.nn._running import as_symbols, call, named, parts_of, tracing
from fastconv.nn.summary import namer

if TYPE_CHECKING:
    from fastconv.nn.layer import Layer


def _dtype_of(model: Layer) -> np.dtype:
    return np.result_type(FLOAT32, *(parameter._data.dtype for parameter in model.parameters()))


def _input_names(model: Layer) -> list[str]:
    if not model._takes_several:
        return ["input"]
    _, *arguments = inspect.signature(type(model).forward).parameters.values()
    return [each.name for each in arguments if each.default is each.empty and each.kind is not each.VAR_KEYWORD]


def freeze(model: Layer, precision: str) -> Network:
    """Return a fused copy of `model` that computes what `model.predict` does. See `Layer.freeze`."""
    model = last = model.astype(_dtype_of(model))
    while last._is_built_in and last._wiring == "chained" and last.children():
        *_, last = last.children().values()
    network = (Network if last._is_built_in else _OpenEnded)(_Translation(model, precision).graph)
    if isinstance(network, _OpenEnded):
        network._ends = model, last
    return network


class _OpenEnded(Network):
    """A model that ends in a user's layer. How many outputs that has shows only at the first call."""

    _ends: tuple[Layer, Layer] | None  # the model and that layer

    def _arguments(self, *arguments: Any) -> tuple[Graph, list[np.ndarray]]:
        graph, arrays = super()._arguments(*arguments)
        if ends := self._ends:
            model, last = ends
            values = {
                each.name: Tensor.dense(array.shape, each.dtype)
                for each, array in zip(graph.inputs, arrays, strict=True)
            }
            counting = _Translation(model, graph.precision, last)
            trace(counting.graph.nodes, values)
            if counting.count > 1:
                counted = _Translation(model, graph.precision, last, counting.count).graph
                vars(self).update(vars(Network(counted)), cache_bytes=self.cache_bytes)
            self._ends = None
        return graph if graph.outputs == self.outputs else self._graph, arrays


class _Translation:
    """Each layer's output is a value of the layer's name. The `last` layer, a user's, has `count` of them."""

    def __init__(self, model: Layer, precision: str, last: Any = None, count: int = 0) -> None:
        self.last, self.count, taken = last, count, dict(model.named_layers())
        # A layer's own name has no dot at its end.
        self.output, *inputs = (f"{name}." if name in taken else name for name in ("output", *_input_names(model)))
        self.nodes: list[Node] = []
        outputs = self.add(model, "", inputs)
        self.graph = Graph(
            self.nodes, {}, [Input(name, _dtype_of(model)) for name in inputs], outputs, precision=precision
        )

    def add(self, layer: Any, name: str, inputs: list[str]) -> list[str]:
        """Append the nodes of a layer, and return the names of its outputs."""
        if layer is self.last and self.count:
            return self.node(layer, name, functools.partial(_lower_users, layer, name), inputs, self.count)
        if layer is self.last:
            return self.node(layer, name, self.count_outputs, inputs)
        if not layer._is_built_in:
            return self.node(layer, name, functools.partial(_lower_to_one, layer, name), inputs)
        if not layer._wiring:
            return self.node(layer, name, functools.partial(_lower_built_in, layer), inputs)
        ends = [self.chain(path, name, inputs) for path in layer._paths()]
        if layer._wiring == "chained":
            return self.node(layer, name, _same, ends[0]) if name and len(ends[0]) == 1 else ends[0]
        if not ends:
            raise ValueError(f"{name or 'the model'} is a {built_in_base(layer).__name__} without layers")
        parts = list(map(_only, ends))
        return self.node(layer, name, layer._join, parts) if layer._wiring == "joined" else parts

    def count_outputs(self, *inputs: Value) -> Value:
        outputs = _lower_users(self.last, "", *inputs)
        self.count = len(outputs)
        return outputs[0]

    def chain(self, layers: dict[str, Layer], name: str, values: list[str]) -> list[str]:
        for key, layer in layers.items():
            values = self.add(layer, joined(name, key), [_only(values)])
        return values

    def node(
        self, layer: Layer, name: str, function: Callable[..., Any], inputs: list[str], count: int = 1
    ) -> list[str]:
        name, any_size = name or self.output, layer._any_size and layer._is_built_in
        outputs = [f"{name}[{index}]" for index in range(count)] if count > 1 else [name]
        self.nodes.append(Node(name, type(layer).__name__, function, inputs, outputs, {}, any_size=any_size))
        return outputs


def _only(names: list[str]) -> str:
    if len(names) > 1:
        raise ValueError(f"nothing can follow a layer with several outputs, such as the Heads of {', '.join(names)}")
    return names[0]


def _same(x: Value) -> Value:
    return x


def _evaluating(recording: Recording | None = None, observer: Any = None) -> contextlib.AbstractContextManager[None]:
    return tracing(recording, predicting=True, observer=observer, squashed=None, is_nested=False)


def _lower_built_in(layer: Layer, x: Value) -> Value:
    with _evaluating():
        return layer._apply(x)


def _lower_to_one(layer: Layer, name: str, *inputs: Value) -> Value:
    outputs = _lower_users(layer, name, *inputs)
    if len(outputs) > 1:
        raise ValueError("nothing can follow a layer with several outputs")
    return outputs[0]


def _lower_users(layer: Layer, name: str, *inputs: Value) -> tuple[Value, ...]:
    """The operators of a user's layer, or if it cannot be traced once and for all, a call of its own code."""
    declared = [Input(f"input {index}", value.dtype, value.shape) for index, value in enumerate(inputs)]
    try:
        graph = _traced(layer, declared, name)
    except Exception:  # If the mistake is the caller's, the trial of `_unfused` makes it again.
        return _unfused(layer, inputs)
    values = {**graph.constants, **{each.name: value for each, value in zip(declared, inputs, strict=True)}}
    trace(graph.nodes, values)
    return tuple(values[output] for output in graph.outputs)


def traced_model(model: Layer, shapes: Sequence[Shape]) -> Graph:
    """A model's operators in evaluation mode, for inputs of these shapes. Nodes are named after their layers.

    The constants are the model's own arrays, and not copies.
    """
    names = _input_names(model)
    if len(names) != len(shapes):
        raise ValueError(f"the model has the inputs {names}, so it needs {len(names)} shapes; got {len(shapes)}")
    return _traced(
        model, [Input(name, _dtype_of(model), tuple(shape)) for name, shape in zip(names, shapes, strict=True)]
    )


@contextlib.contextmanager
def _unchanged(model: Layer) -> Iterator[None]:
    """Take back what a `forward` assigns to its layer."""
    before = [(vars(layer), dict(vars(layer))) for _, layer in model.named_layers() if not layer._is_built_in]
    try:
        yield
    finally:
        for attributes, old in before:
            attributes.update(old)
            for name in attributes.keys() - old.keys():
                attributes.pop(name, None)


def _traced(model: Layer, inputs: Sequence[Input], name: str = "") -> Graph:
    with _unchanged(model):
        first, second = _traced_once(model, inputs, name), _traced_once(model, inputs, name)
    if (
        first.nodes != second.nodes
        or first.outputs != second.outputs
        or not all(
            values is second.constants[key] or np.array_equal(values, second.constants[key], equal_nan=True)
            for key, values in first.constants.items()
        )
    ):
        raise UntraceableError("the model does not do the same at each call; it may draw random numbers, or count")
    return first


def _traced_once(model: Layer, inputs: Sequence[Input], name: str) -> Graph:
    recording, name_of = Recording(None, knows_dtypes=False), namer(model, name)
    symbols = [recording.placeholder(input.shape, input.dtype) for input in inputs]  # type: ignore[arg-type]
    unnamed: list[int] = []
    names: dict[int, str] = {}

    def observer(layer: Layer, output: Any) -> Any:
        names.update(dict.fromkeys(unnamed, name_of(layer)))
        unnamed.clear()
        return output

    recording.observer = lambda operator, inputs, outputs, attributes: unnamed.append(outputs[0]._number)
    with _evaluating(recording, observer):
        outputs = parts_of(as_symbols(named(model, functools.partial(call, model), *symbols)))
    return recording.graph(inputs, outputs, names)


def _predict(layer: Layer, *inputs: np.ndarray, out: np.ndarray) -> None:
    copies = tuple(each.copy("K") for each in inputs)  # Its code may change them, and other steps read them too.
    result = layer.predict(copies if len(copies) > 1 else copies[0], len(copies[0]))
    if result.shape != out.shape:
        raise ValueError(f"{type(layer).__name__} gave shape {result.shape}, but {out.shape} for zeros of that size")
    out[...] = result


def _unfused(layer: Layer, inputs: Sequence[Value]) -> tuple[Value, ...]:
    """Run a layer's own code. A trial on zeros finds the shape of its output."""
    x, zeros = inputs[0], tuple(np.zeros(each.shape, each.dtype) for each in inputs)
    with _unchanged(layer), np.errstate(all="ignore"):
        trial = layer.predict(zeros if len(zeros) > 1 else zeros[0], max(x.shape[0], 1))
    if isinstance(trial, tuple):
        raise ValueError("a layer with several outputs can be frozen only if all of its forward can be traced")
    step = Function(functools.partial(_predict, layer), *inputs, operation=type(layer).__name__)
    return (step.emit(trial.shape, x.dtype, memory_order(x) if trial.ndim == x.ndim else None),)

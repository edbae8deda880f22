"""From a model's traces at several batch sizes to one ONNX graph for any batch."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, checker, helper

import fastconv
from fastconv._core.arrays import FLOAT32
from fastconv._core.geometry import Shape, checked_shape, is_sequence
from fastconv.graph.structure import Graph, Node, needed_nodes, trace
from fastconv.graph.tensors import Tensor
from fastconv.nn._ends import gives_logits
from fastconv.nn.files import notes_of
from fastconv.nn.freezing import traced_model
from fastconv.nn.layer import Layer
from fastconv.nn.summary import batch_shape
from fastconv.onnx._forms import FORMS
from fastconv.onnx._writer import IR_VERSION, OPSET, Named, OfBatch, Writer, element_type

#: Two neighbours give the rule by which a number follows the batch, and a third size tests it.
_BATCHES = (2, 3, 67)
_FIX = "to export for one batch size, pass dynamic_batch=False"
_MAY_FOLLOW_THE_BATCH = ("shape", "ranges")


def _rule(values: Sequence[Any]) -> Any:
    """What an attribute is at any batch size, from what it is in each trace. A range becomes three numbers."""
    first = values[0]
    if isinstance(first, range):
        return _rule([(each.start, each.stop, each.step) for each in values])
    if isinstance(first, tuple | list) and len(set(map(len, values))) == 1:
        return tuple(_rule(items) for items in zip(*values, strict=True))
    if all(each == first for each in values):
        return first
    if all(isinstance(each, int | np.integer) for each in values):
        rule = OfBatch(factor := values[1] - first, first - factor * _BATCHES[0])
        if rule.factor * _BATCHES[2] + rule.offset == values[2]:
            return rule
    raise ValueError(f"a number does not simply follow the batch size; {_FIX}")


def _varying_constant(write: Writer, arrays: Sequence[np.ndarray]) -> str:
    """Such as ``len(x)``, ``np.arange(len(x))`` or ``np.zeros_like(x)``."""
    shape, last = _rule([each.shape for each in arrays]), arrays[-1]
    varying = [length for length in shape if isinstance(length, OfBatch)]
    start = last[(*(slice(1 if length in varying else None) for length in shape), ...)]
    if varying and all(np.array_equal(each, np.broadcast_to(start, each.shape), equal_nan=True) for each in arrays):
        return write("Expand", start, write.integers(shape))
    if len(varying) == 1 and all(np.array_equal(each.reshape(-1), range(each.size)) for each in arrays):
        count = write("ReduceProd", write.integers(shape), keepdims=0)
        numbers = write("Range", 0, count, 1)
    elif not varying and all(np.isfinite(each).all() and (each == np.floor(each)).all() for each in arrays):
        numbers = write.integers(_rule([list(map(int, each.flat)) for each in arrays]))
    else:
        raise ValueError(f"an array does not simply follow the batch size; {_FIX}")
    return write("Cast", write("Reshape", numbers, write.integers(shape)), to=element_type(last.dtype))


class _Translation:
    def __init__(self, graphs: Sequence[Graph], keys: dict[int, str]) -> None:
        self.graphs, self.keys, self.nodes = (
            graphs,
            keys,
            [needed_nodes(graph.nodes, graph.outputs) for graph in graphs],
        )
        wirings = [[(node.kind, node.inputs) for node in nodes] for nodes in self.nodes]
        if any(
            wiring != wirings[0] or each.outputs != graphs[0].outputs
            for wiring, each in zip(wirings, graphs, strict=True)
        ):
            raise ValueError(f"the model does other operations for another batch size; {_FIX}")
        self.traces: list[dict[str, Any]] = []
        for graph, nodes in zip(graphs, self.nodes, strict=True):
            inputs = {each.name: Tensor.dense(each.shape, each.dtype) for each in graph.inputs}  # type: ignore[arg-type]
            self.traces.append(values := {**graph.constants, **inputs})
            trace(nodes, values)
        self.inputs, self.outputs = (
            [f"{word}_{index}" for index in range(len(names))] if len(names) > 1 else [word]
            for word, names in (("input", graphs[0].inputs), ("output", graphs[0].outputs))
        )
        self.write = Writer(self.inputs, self.outputs)
        self.written = dict(zip([each.name for each in graphs[0].inputs], self.inputs, strict=True))
        self.shared: dict[int, str] = {}

    def value(self, name: str) -> Named:
        found = [values[name] for values in self.traces]
        first = found[0]
        if any(each.ndim != first.ndim for each in found):
            raise ValueError(f"an array has other axes for another batch size; {_FIX}")
        if name not in self.written:
            if not all(each is first or np.array_equal(each, first, equal_nan=True) for each in found):
                self.written[name] = _varying_constant(self.write, found)
            else:
                if id(first) not in self.shared:
                    self.shared[id(first)] = self.write.constant(first, self.keys.get(id(first), ""))
                self.written[name] = self.shared[id(first)]
        lengths = zip(*(each.shape for each in found), strict=True)
        return Named(
            self.written[name], tuple(each[0] if len(set(each)) == 1 else None for each in lengths), first.dtype
        )

    def add(self, nodes: Sequence[Node]) -> None:
        """Write what is one node in each trace."""
        node, attributes = nodes[0], {}
        if node.kind not in FORMS:
            raise ValueError("it has no ONNX form")
        for name, first in node.attributes.items():
            values = [each.attributes[name] for each in nodes]
            if name not in _MAY_FOLLOW_THE_BATCH and any(each != first for each in values):
                raise ValueError(f"its {name} depends on the batch size; {_FIX}")
            attributes[name] = _rule(values) if name in _MAY_FOLLOW_THE_BATCH else first
        self.write.scope = node.name
        inputs = [self.value(name) if name else None for name in node.inputs]
        self.written[node.outputs[0]] = FORMS[node.kind](self.write, *inputs, **attributes)

    def declared(self, name: str, public: str) -> Any:
        value = self.value(name)
        follows = [tuple(values[name].shape[axis] for values in self.traces) == _BATCHES for axis in range(value.ndim)]
        shape = ["batch" if is_batch else length for length, is_batch in zip(value.shape, follows, strict=True)]
        return helper.make_tensor_value_info(public, element_type(value.dtype), shape)

    def graph(self, name: str) -> Any:
        for nodes in zip(*self.nodes, strict=True):
            try:
                self.add(nodes)
            except ValueError as error:
                raise ValueError(f"cannot export {nodes[0].kind} in {nodes[0].name!r}: {error}") from error
        inputs = [
            self.declared(each.name, public) for each, public in zip(self.graphs[0].inputs, self.inputs, strict=True)
        ]
        outputs = []
        for own, public in zip(self.graphs[0].outputs, self.outputs, strict=True):
            outputs.append(self.declared(own, public))
            self.write("Identity", self.value(own), output=public)
        return helper.make_graph(self.write.nodes, name, inputs, outputs, self.write.initializers)


def _input_shapes(model: Layer, given: Any) -> list[Shape]:
    if given is None:
        if model.input_format is None:
            raise TypeError("input_shape is needed, because the model has no input_format")
        return [(1, *model.input_format.shape)]

    def checked(shape: Any) -> Shape:
        is_open = isinstance(shape, tuple | list) and shape and shape[0] is None
        shape = checked_shape((1, *shape[1:]) if is_open else shape, "input_shape")
        if not shape or 0 in shape:
            raise ValueError(f"input_shape must be that of a batch that is not empty, got {shape}")
        return shape

    if isinstance(given, tuple | list) and given and is_sequence(given[0]):
        return list(map(checked, given))
    return [batch_shape(model, checked(given))]


def model_proto(model: Layer, input_shape: object, dynamic_batch: bool) -> ModelProto:
    if not isinstance(model, Layer):
        raise TypeError(f"model must be a layer of fastconv.nn, and not yet frozen; got {type(model).__name__}")
    shapes, notes = _input_shapes(model, input_shape), notes_of(model) | {"gives_logits": gives_logits(model)}
    model = model.astype(FLOAT32)
    state = model._state()
    if sum(array.nbytes for array in state.values()) >= checker.MAXIMUM_PROTOBUF:
        raise ValueError("the model's weights take more than the 2 GB that an ONNX file holds")
    graphs = [traced_model(model, shapes)]  # whose errors speak of the user's own shapes
    if dynamic_batch:
        try:
            graphs = [traced_model(model, [(batch, *shape[1:]) for shape in shapes]) for batch in _BATCHES]
        except ValueError as error:
            raise ValueError(f"the model fails on another batch size ({error}); {_FIX}") from error
    graph = _Translation(graphs, {id(array): key for key, array in state.items()}).graph(type(model).__name__)
    proto = helper.make_model(
        graph,
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="fastconv",
        producer_version=fastconv.__version__,
    )
    helper.set_model_props(proto, {name: json.dumps(value) for name, value in notes.items()})
    return proto

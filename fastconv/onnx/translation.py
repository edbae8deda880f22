"""Translate ONNX's nodes into the graph's, with functions inlined and subgraphs made networks of their own."""

import collections
import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastconv._core.arrays import FLOAT32
from fastconv.graph.structure import Graph, Input, Node
from fastconv.onnx import (  # noqa: F401 (they register their operators)
    arithmetic,
    control,
    indexing,
    layers,
    noise,
    qlinear,
    quantization,
    recurrent,
    registry,
    shapes,
    standard,
    vision,
)
from fastconv.onnx.data import DTYPES, declared_shape, messages, read_tensor, widened
from fastconv.onnx.nodes import check_order, in_running_order, output_dtypes

MOST_NODES = 100_000
MOST_NESTING = 32
_ATTRIBUTE_FIELDS = {1: "f", 2: "i", 3: "s", 4: "t", 5: "g", 6: "floats", 7: "ints", 8: "strings"}


def opsets_of(owner: Any) -> dict[str, int]:
    """The version of each domain that a model or a function imports."""
    entries = sorted(owner.opset_import, key=lambda entry: entry.version)
    return {_domain(entry): entry.version for entry in entries}


def _domain(proto: Any) -> str:
    return "" if proto.domain == "ai.onnx" else proto.domain


class Scope(NamedTuple):
    """What names and attributes mean in the model's graph, or in one call of a function."""

    opsets: Mapping[str, int]
    prefix: str = ""
    arguments: Mapping[str, str] = {}
    attributes: Mapping[str, Any] = {}
    depth: int = 0

    def named(self, names: Sequence[str]) -> list[str]:
        return [name and self.arguments.get(name, self.prefix + name) for name in names] if self.prefix else [*names]

    def bound(self, attributes: Sequence[Any]) -> dict[str, Any]:
        """AttributeProtos by name, with the caller's in place of references to them."""
        pairs = ((own.name, self.attributes.get(own.ref_attr_name) if own.ref_attr_name else own) for own in attributes)
        return {name: attribute for name, attribute in pairs if attribute is not None}


class NodeUse(NamedTuple):
    """A node, as its scope sees it."""

    name: str
    kind: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


class Translation:
    """The state of one graph's translation. That of a subgraph shares all but its constants."""

    def __init__(self, model: Any, path: str | None) -> None:
        self.path = path
        self.functions = {(found.domain, found.name, found.overload): found for found in model.functions}
        self.unsupported: set[str] = set()
        self.constants: collections.ChainMap[str, np.ndarray] = collections.ChainMap()
        #: Those that the model gives its values, which may be float16.
        self.dtypes: dict[str, np.dtype] = {}
        #: Outputs that we do not compute, and how to name each one if something reads it.
        self.lacking: dict[str, str] = {}
        self.counts: collections.Counter[str] = collections.Counter()

    def dtype(self, element_type: int) -> np.dtype:
        if element_type not in DTYPES:
            names = {number: name.lower() for name, number in messages().TensorProto.DataType.items()}
            self.unsupported.add(f"tensors of type {names.get(element_type, element_type)}")
        return DTYPES.get(element_type, FLOAT32)

    def tensor(self, tensor: Any, raw_data: np.ndarray | None = None) -> np.ndarray:
        dtype = self.dtype(tensor.data_type)
        return read_tensor(tensor, self.path, raw_data) if tensor.data_type in DTYPES else np.empty(0, dtype)

    def add_constant(self, name: str, tensor: Any, raw_data: np.ndarray | None = None) -> None:
        self.constants[name], self.dtypes[name] = self.tensor(tensor, raw_data), self.dtype(tensor.data_type)

    def input(self, value: Any) -> Input:
        if value.name in self.constants and not value.type.tensor_type.elem_type:
            return Input(value.name, self.constants[value.name].dtype)
        if not value.type.HasField("tensor_type"):
            self.unsupported.add(f"inputs that are not tensors, as {value.name!r} is")
            return Input(value.name, FLOAT32)
        dtype = self.dtypes[value.name] = self.dtype(value.type.tensor_type.elem_type)
        return Input(value.name, widened(dtype), declared_shape(value))

    def add_initializers(self, graph: Any, scope: Scope, contents: Mapping[int, np.ndarray]) -> None:
        if graph.sparse_initializer:
            self.unsupported.add("sparse initializers")
        for index, tensor in enumerate(graph.initializer):
            self.add_constant(scope.named([tensor.name])[0], tensor, contents.get(index))

    def graph_nodes(self, graph: Any, scope: Scope) -> list[Node]:
        nodes = self.nodes(graph.node, scope)
        if self.lacking:
            read = {*scope.named([value.name for value in graph.output]), *(n for node in nodes for n in node.inputs)}
            self.unsupported.update(self.lacking[name] for name in read.intersection(self.lacking))
        return nodes

    def nodes(self, protos: Sequence[Any], scope: Scope) -> list[Node]:
        self.counts["nodes"] += len(protos)
        if self.counts["nodes"] > MOST_NODES:
            raise ValueError(f"its {self.counts['nodes']} or more nodes are past the limit of {MOST_NODES}")
        if scope.depth > MOST_NESTING:
            raise ValueError(f"its functions and subgraphs are nested past the limit of {MOST_NESTING}")
        return [node for proto in in_running_order(protos) for node in self.node(proto, scope)]

    def node(self, proto: Any, scope: Scope) -> list[Node]:
        """Translate a node, or note what is not supported."""
        domain, outputs = _domain(proto), scope.named(proto.output)
        kind = f"{domain}.{proto.op_type}" if domain else proto.op_type
        if not outputs:
            raise ValueError(f"{kind} {proto.name!r} has no output")
        attributes = scope.bound(proto.attribute)
        # Exporters write more of these than of all other nodes.
        if kind == "Constant" and list(attributes) == ["value"] and outputs[0] not in self.dtypes:
            self.add_constant(outputs[0], attributes["value"].t)
            return []
        name = scope.prefix + proto.name if proto.name else max(outputs, key=bool)
        call = NodeUse(name, kind, scope.named(proto.input), outputs, attributes)
        if function := self.functions.get((proto.domain, proto.op_type, proto.overload)):
            return self.inlined(function, call, scope)
        if kind == "Scan" and scope.opsets.get("") == 8:
            self.unsupported.add("the batched Scan of opset 8")
            return []
        if kind in control.OPERATORS:
            return [self.control_node(call, scope)]
        if kind in qlinear.KINDS:
            parts, opset = qlinear.expanded(call, self.dtypes_of(call.inputs))
            found = [(part, registry.find(part.kind, opset)) for part in parts]
            return [node for part, operator in found if operator for node in self.own_node(operator, part, opset)]
        if operator := registry.find(kind, scope.opsets.get("", 0)):
            return list(self.own_node(operator, call, scope.opsets.get("", 0)))
        try:
            return self.standard_nodes(standard.find(proto.op_type, domain, scope.opsets), call, scope)
        except ValueError:
            # What is unsupported before it may have left its inputs' dtypes unknown.
            if self.unsupported:
                return []
            raise

    def dtypes_of(self, names: Sequence[str]) -> tuple[np.dtype, ...]:
        return tuple(self.dtypes.get(name, FLOAT32) for name in names)

    def inlined(self, function: Any, call: NodeUse, scope: Scope) -> list[Node]:
        if len(call.inputs) > len(function.input) or len(call.outputs) > len(function.output):
            raise ValueError(f"{call.kind} {call.name!r} has more inputs or outputs than its function")
        arguments = dict.fromkeys(function.input, "") | dict(zip(function.input, call.inputs, strict=False))
        arguments.update(pair for pair in zip(function.output, call.outputs, strict=False) if pair[1])
        attributes = {default.name: default for default in function.attribute_proto} | call.attributes
        prefix, opsets = f"{max(call.outputs, key=bool)}/{function.name}/", {**scope.opsets, **opsets_of(function)}
        return self.nodes(function.node, Scope(opsets, prefix, arguments, attributes, scope.depth + 1))

    def standard_nodes(self, schema: Any, call: NodeUse, scope: Scope) -> list[Node]:
        """An operator that we lack runs as the function that ONNX defines for it, or else on `onnx.reference`."""
        if schema is not None:
            dtypes = self.dtypes_of(call.inputs)
            node = standard.TypedUse(
                schema, call.name, call.inputs, call.outputs, call.attributes, dtypes, scope.opsets
            )
            if function := node.function():
                attempt = copy.copy(self)
                attempt.unsupported, attempt.dtypes = set(), collections.ChainMap({}, self.dtypes)  # type: ignore[assignment]
                nodes = attempt.inlined(function, call, scope)
                if not attempt.unsupported:
                    self.dtypes.update(attempt.dtypes.maps[0])  # type: ignore[attr-defined]
                    return nodes
            if node.is_implemented() and (types := node.output_types()):
                outputs = list(filter(None, call.outputs))
                self.dtypes.update(zip(outputs, map(self.dtype, types), strict=True))
                run = node.reference(self.dtypes_of(outputs))
                inputs = list(filter(None, call.inputs))
                kind = f"{call.kind} (onnx.reference)"
                is_fixed = call.kind != "Multinomial" and all(name in self.constants for name in inputs)
                return [Node(call.name, kind, run, inputs, outputs, {}, inputs * is_fixed, eager=not is_fixed)]
        self.unsupported.add(f"the operator {call.kind}")
        return []

    def control_node(self, call: NodeUse, scope: Scope) -> Node:
        """If, Loop or Scan. After its own inputs come the values that its subgraphs read from outside."""
        operator, bodies = control.OPERATORS[call.kind], {}
        for key in operator.graphs:
            if key not in call.attributes:
                raise ValueError(f"{call.kind} {call.name!r} lacks the attribute {key}")
            dtypes = operator.body_dtypes(self.dtypes_of(call.inputs))
            bodies[key] = self.body(call.attributes[key].g, dtypes, call, scope)
        outputs = bodies[operator.graphs[0]].outputs[operator.first_output :]
        if len(call.outputs) > len(outputs) or len({len(body.outputs) for body in bodies.values()}) > 1:
            raise ValueError(f"{call.kind} {call.name!r} and its subgraphs have different numbers of outputs")
        self.dtypes.update(zip(call.outputs, (output.dtype for output in outputs), strict=False))
        others = {key: value for key, value in call.attributes.items() if key not in bodies}
        attributes, _ = self.attributes(operator.function, call._replace(attributes=others), **bodies)
        captured = list({name: None for body in bodies.values() for name in body.captured})
        function = functools.partial(control.run, operator.function, captured)
        return Node(call.name, call.kind, function, call.inputs + captured, call.outputs, attributes, eager=True)

    def body(self, graph: Any, dtypes: Sequence[np.dtype], call: NodeUse, scope: Scope) -> control.Body:
        if len(graph.input) != len(dtypes):
            raise ValueError(f"the subgraph of {call.kind} {call.name!r} needs {len(dtypes)} inputs")
        inner, scope = copy.copy(self), scope._replace(depth=scope.depth + 1)
        own = scope.named([value.name for value in graph.input])
        inner.constants = self.constants.new_child()
        inner.dtypes = collections.ChainMap(dict(zip(own, dtypes, strict=True)), self.dtypes)  # type: ignore[assignment]
        inner.add_initializers(graph, scope, {})
        nodes, outputs = inner.graph_nodes(graph, scope), scope.named([value.name for value in graph.output])
        made = {"", *own, *(name for node in nodes for name in node.outputs)}
        read = [
            name for name in dict.fromkeys([*(n for node in nodes for n in node.inputs), *outputs]) if name not in made
        ]
        constants = {name: inner.constants[name] for name in read if name in inner.constants}
        captured = [name for name in read if name not in constants]
        inputs = [Input(name, widened(inner.dtypes.get(name, FLOAT32))) for name in (*own, *captured)]
        if not self.unsupported:
            check_order(nodes, [*own, *read], outputs)
        declared = map(Input, outputs, inner.dtypes_of(outputs), map(declared_shape, graph.output))
        return control.Body(functools.partial(Graph, nodes, constants, inputs, outputs), captured, list(declared))

    def attribute(self, proto: Any) -> Any:
        """None stands for a kind of attribute that no supported operator takes."""
        field = _ATTRIBUTE_FIELDS.get(proto.type)
        value: Any = field and getattr(proto, field)
        if field == "t":
            return self.tensor(value)
        if field == "strings":
            return tuple(item.decode(errors="replace") for item in value)
        return (
            value.decode(errors="replace") if field == "s" else tuple(value) if field in ("floats", "ints") else value
        )

    def attributes(self, function: Any, call: NodeUse, **given: Any) -> tuple[dict[str, Any], bool]:
        """The keyword arguments of an operator's function, and whether it takes them all."""
        attributes = {key: self.attribute(value) for key, value in call.attributes.items()}
        keywords = registry.parameters(function)[1]
        unknown = [
            f"{key}={value!r} in {call.kind}" if key in keywords else f"the attribute {key} of {call.kind}"
            for key, value in attributes.items()
            if key not in keywords or value is None or not registry.allows(keywords[key].annotation, value)
        ]
        self.unsupported.update(unknown)
        attributes.update((key, value) for key, value in given.items() if key in keywords)
        for key, found in keywords.items():
            if found.default is found.empty and key not in attributes:
                raise ValueError(f"{call.kind} {call.name!r} lacks the attribute {key}")
        return attributes, not unknown

    def own_node(self, operator: registry.Operator, call: NodeUse, opset: int) -> Iterator[Node]:
        name, kind, inputs, outputs, protos = call
        for index, output in list(enumerate(outputs))[operator.outputs or len(outputs) :]:
            if output:
                self.lacking[output] = f"output {index + 1} of {kind}"
        if kind == "BatchNormalization" and any(outputs[1:]):
            self.unsupported.add(f"{kind} in training mode, which its further outputs ask for")
        if opset < 9:
            yield from _without_old_attributes(call)
        for moved in operator.moved[1] if opset < operator.moved[0] else ():
            value = self.attribute(protos[moved]) if moved in protos else None
            inputs.append(f"{outputs[0]}: {moved}" if isinstance(value, int | float | tuple) else "")
            if inputs[-1]:
                is_real = protos.pop(moved).type in (1, 6)
                self.constants[inputs[-1]] = np.array(value, FLOAT32 if is_real else np.int64)
        dtypes = self.dtypes_of(inputs)
        attributes, are_known = self.attributes(operator.function, call, dtypes=dtypes, outputs=len(outputs))
        positional = registry.parameters(operator.function)[0]
        if positional and positional[-1].kind is positional[-1].VAR_POSITIONAL:
            positional = positional[:-1] + positional[-1:] * (len(inputs) - len(positional) + 1)
        required = sum(parameter.default is parameter.empty for parameter in positional)
        if not required <= len(inputs) <= len(positional) or not all(inputs[:required]):
            raise ValueError(f"{kind} {name!r} needs {required} inputs and takes {len(positional)}, got {inputs}")
        if operator.refusals and are_known:
            self.unsupported.update(f"{refusal} in {kind}" for refusal in operator.refusals(**attributes))
        if kind in ("Conv", "ConvTranspose") and np.ndim(self.constants.get(inputs[1], 0)) > 5:
            self.unsupported.add(f"more than 3 spatial axes in {kind}")
        self.dtypes.update(zip(outputs, output_dtypes(kind, protos, dtypes, opset, len(outputs)), strict=False))
        function, outputs = operator.function, outputs[: operator.outputs]
        if operator.eager:
            yield Node(name, kind, function, inputs, outputs, attributes, eager=True)
            return
        if kind == "CastLike":
            inputs[1] = ""  # only its dtype matters, so a constant's cast is a constant
        static = [input for input, parameter in zip(inputs, positional, strict=False) if registry.is_static(parameter)]
        sized = operator.size_input == len(inputs) - 1
        measures, any_size = kind in ("Shape", "Size"), registry.takes_any_size(kind, attributes)
        yield Node(name, kind, function, inputs, outputs, attributes, static, measures, sized, any_size=any_size)


def _without_old_attributes(call: NodeUse) -> Iterator[Node]:
    """Take the attributes of opsets 6 to 8 off a node, and yield the node that must come before it instead, if any.

    `onnx.version_converter` misplaces a broadcast axis, leaves PRelu's slopes as they are, and copies all weights.
    """
    attributes, inputs = call.attributes, call.inputs
    attributes.pop("spatial", None)
    if "is_test" in attributes and attributes["is_test"].i:
        del attributes["is_test"]
    if attributes.pop("broadcast", None) is not None and "axis" in attributes and len(inputs) == 2:
        aligned = f"{call.outputs[0]}: aligned"
        yield Node(call.name, "alignment", shapes.aligned, inputs[:], [aligned], {"axis": attributes.pop("axis").i})
        inputs[1] = aligned

"""Check an ONNX model, and translate it into a graph."""

import functools
import importlib.machinery
import importlib.util
import numbers
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fastconv._core.arrays import FLOAT32
from fastconv.graph import Network, elementwise
from fastconv.graph.structure import Graph, Input, Node
from fastconv.onnx import arithmetic, layers, registry, shapes  # noqa: F401 (they register their operators)
from fastconv.onnx.data import DTYPES, read_tensor, widened
from fastconv.onnx.nodes import in_running_order, output_dtypes
from fastconv.onnx.patterns import recognize

OPSETS = range(9, 30)
MOST_FILE_BYTES = (1 << 31) - 1
MOST_NODES = 100_000
_DOMAINS = ("", "ai.onnx")
_ATTRIBUTE_FIELDS = {1: "f", 2: "i", 3: "s", 4: "t", 6: "floats", 7: "ints"}
Axes = bool | int | Sequence[int]


class UnsupportedModelError(ValueError):
    """A model uses operators, attributes or types that fastconv does not have. The message names them all."""


def load(path: Any, *, free_axes: Axes | Mapping[str, Axes] = False) -> Network:
    """Load an ONNX model for inference.

    Parameters
    ----------
    path : str, path, bytes or onnx.ModelProto
        The model's file, its content, or the model itself. Only a file can have external data, in its own folder.
    free_axes : bool, int, sequence of int, or a dict of these by the inputs' names
        The axes of the inputs that may have other lengths than the model declares; True frees all. An exporter may
        have built a declared length into pools, paddings and slices, and another length then gives a wrong result.

    Returns
    -------
    Network
        A callable that takes one array for each input, and returns an array or a tuple of them.

    Raises
    ------
    UnsupportedModelError
        With every operator, attribute and type that is not supported.
    ValueError
        If the model is damaged or past a limit.
    """
    file = os.fsdecode(path) if isinstance(path, str | os.PathLike) else None
    try:
        return Network(_Translation(_parsed(file or path), file).graph(free_axes))
    except ValueError as error:
        kind = UnsupportedModelError if isinstance(error, UnsupportedModelError) else ValueError
        raise kind(f"cannot load {file or 'the ONNX model'}: {error}") from error


@functools.cache
def _messages() -> Any:
    """The onnx package's protobuf classes alone. Importing all of it takes longer than loading a ResNet."""
    package = importlib.util.find_spec("onnx")
    spec = package and importlib.machinery.PathFinder.find_spec("onnx_ml_pb2", package.submodule_search_locations or [])
    if not (spec and spec.loader):
        raise ImportError("ONNX models need the onnx package: pip install onnx")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _parsed(source: Any) -> Any:
    model = _messages().ModelProto
    from google.protobuf.message import DecodeError

    if getattr(source, "DESCRIPTOR", None) is model.DESCRIPTOR:
        return source
    if isinstance(source, str):
        if os.path.getsize(source) > MOST_FILE_BYTES:
            raise ValueError("it is past ONNX's limit of 2 GiB for one file; save its weights as external data")
        with open(source, "rb") as stream:
            source = stream.read(MOST_FILE_BYTES)
    if not isinstance(source, bytes):
        raise TypeError(f"path must be a path, bytes or an onnx.ModelProto, got {type(source).__name__}")
    try:
        return model.FromString(source)
    except DecodeError as error:
        raise ValueError("it is not an ONNX model, or it is cut short or damaged") from error


class _Translation:
    def __init__(self, model: Any, path: str | None) -> None:
        self.source, self.path = model.graph, path
        versions = [entry.version for entry in model.opset_import if entry.domain in _DOMAINS]
        if not self.source.output:
            raise ValueError("it is not an ONNX model, or it is cut short: it has no outputs")
        if not versions:
            domains = sorted(entry.domain for entry in model.opset_import)
            kinds = ", ".join(sorted({node.op_type for node in self.source.node}))
            raise UnsupportedModelError(
                f"fastconv does not support {kinds or 'a model'} without an opset of ONNX's default domain; "
                + (f"it has only {', '.join(domains)}" if domains else "it has no opset, or it is cut short")
            )
        if len(self.source.node) > MOST_NODES:
            raise ValueError(f"its {len(self.source.node)} nodes are past the limit of {MOST_NODES}")
        self.opset = max(versions)
        if self.opset not in OPSETS:
            raise UnsupportedModelError(
                f"it has opset {self.opset}, and only {OPSETS[0]} to {OPSETS[-1]} are supported; "
                "onnx.version_converter can convert it"
            )
        self.unsupported: set[str] = {"sparse initializers"} if self.source.sparse_initializer else set()
        self.constants: dict[str, np.ndarray] = {}
        #: Those that the model gives its values, which may be float16.
        self.dtypes: dict[str, np.dtype] = {}
        self.used = {name for node in self.source.node for name in node.input}
        self.used.update(output.name for output in self.source.output)

    def graph(self, free_axes: Axes | Mapping[str, Axes]) -> Graph:
        source = self.source
        self.constants.update((tensor.name, self.tensor(tensor)) for tensor in source.initializer)
        inputs = [self.input(value) for value in source.input if value.name not in self.constants]
        optional = [self.input(value) for value in source.input if value.name in self.constants]
        self.dtypes.update((tensor.name, self.dtype(tensor.data_type)) for tensor in source.initializer)
        nodes = [node for proto in in_running_order(source.node) for node in self.node(proto)]
        if self.unsupported:
            raise UnsupportedModelError(f"fastconv does not support {'; '.join(sorted(self.unsupported))}")
        outputs = [value.name for value in source.output]
        _check_order(nodes, [*self.constants, *(input.name for input in inputs)], outputs)
        for name in dict.fromkeys(outputs):
            if self.dtypes.get(name) == np.float16:
                nodes.append(Node(name, "Cast", elementwise.cast, [name], [name], {"dtype": self.dtypes[name]}))
        graph = Graph(nodes, self.constants, inputs, outputs, optional, _free_axes(free_axes, inputs, optional))
        recognize(graph)
        for node in graph.nodes:
            if node.function is shapes.dropout and all(name in graph.constants for name in node.inputs[1:] if name):
                ratio, training = (graph.constants.get(name) for name in [*node.inputs, "", ""][1:3])
                shapes.dropout(np.empty(0), ratio, training)
        return graph

    def dtype(self, element_type: int) -> np.dtype:
        if element_type not in DTYPES:
            names = {number: name.lower() for name, number in _messages().TensorProto.DataType.items()}
            self.unsupported.add(f"tensors of type {names.get(element_type, element_type)}")
        return DTYPES.get(element_type, FLOAT32)

    def tensor(self, tensor: Any) -> np.ndarray:
        dtype = self.dtype(tensor.data_type)
        return read_tensor(tensor, self.path) if tensor.data_type in DTYPES else np.empty(0, dtype)

    def input(self, value: Any) -> Input:
        if value.name in self.constants and not value.type.tensor_type.elem_type:
            return Input(value.name, self.constants[value.name].dtype)
        if not value.type.HasField("tensor_type"):
            self.unsupported.add(f"inputs that are not tensors, as {value.name!r} is")
            return Input(value.name, FLOAT32)
        declared = value.type.tensor_type
        shape = tuple(axis.dim_value if axis.dim_value > 0 else None for axis in declared.shape.dim)
        dtype = self.dtypes[value.name] = self.dtype(declared.elem_type)
        return Input(value.name, widened(dtype), shape if declared.HasField("shape") else None)

    def attribute(self, proto: Any) -> Any:
        """None stands for a kind of attribute that no supported operator takes."""
        field = _ATTRIBUTE_FIELDS.get(proto.type)
        value: Any = field and getattr(proto, field)
        if field == "t":
            return self.tensor(value)
        return (
            value.decode(errors="replace") if field == "s" else tuple(value) if field in ("floats", "ints") else value
        )

    def node(self, proto: Any) -> Iterator[Node]:
        """Translate a node, or note what is not supported."""
        kind = proto.op_type if proto.domain in _DOMAINS else f"{proto.domain}.{proto.op_type}"
        operator = registry.find(kind, self.opset)
        if operator is None:
            self.unsupported.add(f"the operator {kind}")
            return
        inputs, outputs = list(proto.input), list(proto.output)
        if not outputs:
            raise ValueError(f"{kind} {proto.name!r} has no output")
        name = proto.name or outputs[0]
        attributes = {attribute.name: self.attribute(attribute) for attribute in proto.attribute}
        if operator.outputs is None:
            attributes["outputs"] = len(outputs)
        for index, output in list(enumerate(outputs))[operator.outputs or len(outputs) :]:
            if output and output in self.used:
                self.unsupported.add(f"output {index + 1} of {kind}")
        if kind == "BatchNormalization" and any(outputs[1:]):
            self.unsupported.add(f"{kind} in training mode, which its further outputs ask for")
        for moved in operator.moved[1] if self.opset < operator.moved[0] else ():
            value = attributes.pop(moved) if isinstance(attributes.get(moved), float | tuple) else None
            inputs.append("" if value is None else f"{outputs[0]}: {moved}")
            if value is not None:
                self.constants[inputs[-1]] = np.array(value, np.int64 if isinstance(value, tuple) else FLOAT32)
        positional, keywords = registry.parameters(operator.function)
        unknown = [
            f"{key}={value!r} in {kind}" if key in keywords else f"the attribute {key} of {kind}"
            for key, value in attributes.items()
            if key not in keywords or value is None or not registry.allows(keywords[key].annotation, value)
        ]
        self.unsupported.update(unknown)
        dtypes = tuple(self.dtypes.get(input, FLOAT32) for input in inputs)
        if "dtypes" in keywords:
            attributes["dtypes"] = dtypes
        missing = [key for key, found in keywords.items() if found.default is found.empty and key not in attributes]
        if missing:
            raise ValueError(f"{kind} {name!r} lacks the attribute {missing[0]}")
        if positional and positional[-1].kind is positional[-1].VAR_POSITIONAL:
            positional = positional[:-1] + positional[-1:] * (len(inputs) - len(positional) + 1)
        required = sum(parameter.default is parameter.empty for parameter in positional)
        if not required <= len(inputs) <= len(positional) or not all(inputs[:required]):
            raise ValueError(f"{kind} {name!r} needs {required} inputs and takes {len(positional)}, got {inputs}")
        if operator.refusals and not unknown:
            self.unsupported.update(f"{refusal} in {kind}" for refusal in operator.refusals(**attributes))
        if kind in ("Conv", "ConvTranspose") and np.ndim(self.constants.get(inputs[1], 0)) > 5:
            self.unsupported.add(f"more than 3 spatial axes in {kind}")
        self.dtypes.update(zip(outputs, output_dtypes(proto, dtypes, self.opset), strict=False))
        if kind == "CastLike":
            inputs[1] = ""  # only its dtype matters, so a constant's cast is a constant
        static = [input for input, parameter in zip(inputs, positional, strict=False) if registry.is_static(parameter)]
        sized = operator.size_input == len(inputs) - 1
        measures = kind in ("Shape", "Size")
        yield Node(
            name, kind, operator.function, inputs, outputs[: operator.outputs], attributes, static, measures, sized
        )


def _free_axes(
    wanted: Axes | Mapping[str, Axes], inputs: Sequence[Input], optional: Sequence[Input]
) -> dict[str, set[int]]:
    declared = {input.name: input.shape for input in (*inputs, *optional)}
    by_name = wanted if isinstance(wanted, Mapping) else {input.name: wanted for input in inputs}
    found = {}
    for name, axes in by_name.items():
        if name not in declared:
            raise ValueError(f"free_axes names {name!r}, but the inputs are {[input.name for input in inputs]}")
        rank = len(declared[name] or ())
        listed: Any = range(rank * axes) if isinstance(axes, bool) else axes if np.iterable(axes) else [axes]
        if not all(isinstance(axis, numbers.Integral) for axis in listed):
            raise TypeError(f"free_axes must be True, axes, or a dict of these by the inputs' names; got {wanted!r}")
        if declared[name] is not None and not all(-rank <= axis < rank for axis in listed):
            raise ValueError(f"free_axes={axes} does not fit {name!r}, which has {rank} axes")
        found[name] = {axis % rank for axis in listed if rank}
    return found


def _check_order(nodes: list[Node], given: list[str], outputs: list[str]) -> None:
    known = set(given)
    for node in nodes:
        for name in node.inputs:
            if name and name not in known:
                raise ValueError(f"{node.kind} {node.name!r} reads {name!r}, which nothing before it computes")
        for name in filter(None, node.outputs):
            if name in known:
                raise ValueError(f"{node.kind} {node.name!r} computes {name!r}, which already exists")
            known.add(name)
    for name in outputs:
        if not name or name not in known:
            raise ValueError(f"nothing computes the output {name!r}")

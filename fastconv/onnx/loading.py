"""Check an ONNX model, and translate it into a graph."""

import numbers
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fastconv.graph import Network, elementwise
from fastconv.graph.structure import Graph, Input, Node
from fastconv.onnx import shapes
from fastconv.onnx.channels import fold_channels
from fastconv.onnx.data import declared_shape, messages
from fastconv.onnx.integers import in_eight_bits
from fastconv.onnx.nodes import check_order, without_input_rounding
from fastconv.onnx.patterns import nest_concatenations, recognize
from fastconv.onnx.translation import Scope, Translation, opsets_of
from fastconv.onnx.wire import DAMAGED, split_model

OPSETS = range(6, 30)
MOST_FILE_BYTES = (1 << 31) - 1
Axes = bool | int | Sequence[int]


class UnsupportedModelError(ValueError):
    """A model uses operators, attributes or types that fastconv does not have. The message names them all."""


class Model(Network):
    """The `Network` that `load` returns, with what else its file declares.

    Attributes
    ----------
    output_types : tuple
        The ``name``, ``dtype`` and declared ``shape`` of each output. None stands for anything.
    metadata : dict of str
        The model's ``metadata_props``, where exporters put class names, alphabets and sample rates.
    """

    def __init__(self, graph: Graph, output_types: Sequence[Input], metadata: Mapping[str, str]) -> None:
        super().__init__(graph)
        self.output_types, self.metadata = tuple(output_types), dict(metadata)


def load(path: Any, *, free_axes: Axes | Mapping[str, Axes] = False, precision: str = "full") -> Model:
    """Load an ONNX model for inference.

    Parameters
    ----------
    path : str, path, bytes or onnx.ModelProto
        The model's file, its content, or the model itself. Only a file can have external data, in its own folder.
    free_axes : bool, int, sequence of int, or a dict of these by the inputs' names
        The axes of the inputs that may have other lengths than the model declares; True frees all. An exporter may
        have built a declared length into pools, paddings and slices, and another length then gives a wrong result.
    precision : {"full", "fast"}
        "fast" lets float32 layers multiply 16-bit integers, as in `fastconv.conv2d`.

    Returns
    -------
    Model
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
        message, contents = split_model(file or path, MOST_FILE_BYTES)
        return _translated(_checked(parsed(message)), file, contents, free_axes, precision)
    except ValueError as error:
        kind = UnsupportedModelError if isinstance(error, UnsupportedModelError) else ValueError
        raise kind(f"cannot load {file or 'the ONNX model'}: {error}") from error


def parsed(source: Any) -> Any:
    model = messages().ModelProto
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
        raise ValueError(DAMAGED) from error


def _checked(model: Any) -> Any:
    if not model.graph.output:
        raise ValueError("it is not an ONNX model, or it is cut short: it has no outputs")
    opsets = opsets_of(model)
    opset = max((found.get("", 0) for found in (opsets, *map(opsets_of, model.functions))), default=0)
    if not opset:
        kinds = ", ".join(sorted({node.op_type for node in model.graph.node}))
        raise UnsupportedModelError(
            f"fastconv does not support {kinds or 'a model'} without an opset of ONNX's default domain; "
            + (f"it has only {', '.join(sorted(opsets))}" if opsets else "it has no opset, or it is cut short")
        )
    if opset not in OPSETS:
        raise UnsupportedModelError(f"it has opset {opset}, and only {OPSETS[0]} to {OPSETS[-1]} are supported")
    return model


def _translated(
    model: Any,
    path: str | None,
    contents: Mapping[int, np.ndarray],
    free_axes: Axes | Mapping[str, Axes],
    precision: str,
) -> Model:
    source, translation, scope = model.graph, Translation(model, path), Scope(opsets_of(model))
    translation.add_initializers(source, scope, contents)
    inputs = [translation.input(value) for value in source.input if value.name not in translation.constants]
    optional = [translation.input(value) for value in source.input if value.name in translation.constants]
    nodes = translation.graph_nodes(source, scope)
    if translation.unsupported:
        raise UnsupportedModelError(f"fastconv does not support {'; '.join(sorted(translation.unsupported))}")
    outputs, constants = [value.name for value in source.output], translation.constants.maps[0]
    check_order(nodes, [*constants, *(input.name for input in inputs)], outputs)
    types = list(map(Input, outputs, translation.dtypes_of(outputs), map(declared_shape, source.output)))
    nodes = without_input_rounding(nodes, inputs, outputs)
    nodes = in_eight_bits(nodes, constants, translation.dtypes, outputs, {input.name for input in optional})
    for name, dtype, _ in dict.fromkeys(types):
        if dtype == np.float16:
            nodes.append(Node(name, "Cast", elementwise.cast, [name], [name], {"dtype": dtype}))
    graph = Graph(nodes, dict(constants), inputs, outputs, optional, _free_axes(free_axes, inputs, optional), precision)
    fold_channels(graph)
    recognize(graph)
    nest_concatenations(graph)
    for node in graph.nodes:
        if node.function is shapes.dropout and all(name in graph.constants for name in node.inputs[1:] if name):
            ratio, training = (graph.constants.get(name) for name in [*node.inputs, "", ""][1:3])
            shapes.dropout(np.empty(0), ratio, training)
    return Model(graph, types, {entry.key: entry.value for entry in model.metadata_props})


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

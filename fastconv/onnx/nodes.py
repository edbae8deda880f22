"""What follows from a model's nodes before any shape is known: their order, and the dtypes of their outputs."""

import collections
import heapq
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fastconv._core.arrays import FLOAT32
from fastconv.graph.structure import Input, Node
from fastconv.onnx import shapes
from fastconv.onnx.data import DTYPES

_BOOL, _UINT8, _INT64 = np.dtype(bool), np.dtype(np.uint8), np.dtype(np.int64)
_RESULTS = {
    **dict.fromkeys(["Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "IsNaN"], _BOOL),
    **dict.fromkeys(["ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "Shape", "Size"], _INT64),
    **dict.fromkeys(["ConvInteger", "MatMulInteger"], np.dtype(np.int32)),
}
_ARITHMETIC = ("Add", "Conv", "ConvTranspose", "Div", "Gemm", "MatMul", "Mul", "Sub")


def _reads(proto: Any) -> Iterator[str]:
    """The names that a node reads, with those inside its subgraphs."""
    yield from proto.input
    for attribute in proto.attribute if proto.op_type in ("If", "Loop", "Scan") else ():
        graph = attribute.g
        own = {value.name for value in (*graph.input, *graph.initializer)}
        own.update(name for node in graph.node for name in node.output)
        read = {value.name for value in graph.output}.union(*map(_reads, graph.node))
        yield from read - own


def in_running_order(protos: Sequence[Any]) -> list[Any]:
    """Each node after those that it reads, and otherwise as listed. Some converters append the input's Cast last."""
    protos = list(protos)
    writers = {name: index for index, proto in reversed(list(enumerate(protos))) for name in proto.output if name}
    readers: dict[int, list[int]] = collections.defaultdict(list)
    awaited = []
    for index, proto in enumerate(protos):
        sources = {writers[name] for name in _reads(proto) if name in writers}
        awaited.append(len(sources))
        for source in sources:
            readers[source].append(index)
    ready, ordered = [index for index, count in enumerate(awaited) if not count], []
    while ready:
        index = heapq.heappop(ready)
        ordered.append(protos[index])
        for reader in readers[index]:
            awaited[reader] -= 1
            if not awaited[reader]:
                heapq.heappush(ready, reader)
    if len(ordered) < len(protos):
        stuck = next(proto for proto, count in zip(protos, awaited, strict=True) if count)
        raise ValueError(f"its nodes form a cycle, for which {stuck.op_type} {stuck.name or stuck.output} waits")
    return ordered


def check_order(nodes: list[Node], given: list[str], outputs: list[str]) -> None:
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


def without_input_rounding(nodes: list[Node], inputs: Sequence[Input], outputs: Sequence[str]) -> list[Node]:
    """Converters to float16 cast the inputs. Arithmetic runs in float32 here, so it may as well see them whole."""
    floats = {input.name for input in inputs if input.dtype == FLOAT32}
    casts = {
        node.outputs[0]
        for node in nodes
        if node.kind == "Cast" and node.inputs[0] in floats and DTYPES[node.attributes["to"]] == np.float16
    }
    if not casts:
        return nodes
    casts.difference_update(outputs, *(node.inputs for node in nodes if node.kind not in _ARITHMETIC))
    return [
        node._replace(kind="Identity", function=shapes.identity, attributes={}) if node.outputs[0] in casts else node
        for node in nodes
    ]


def output_dtypes(
    kind: str, attributes: Mapping[str, Any], inputs: Sequence[np.dtype], opset: int, count: int
) -> list[np.dtype]:
    """The dtypes that ONNX gives a node's outputs. Unlike those that the graph computes in, they may be float16."""
    if kind == "Cast":
        return [DTYPES.get(attributes["to"].i, FLOAT32)]
    if kind in ("Constant", "ConstantOfShape"):
        if "value" in attributes:
            return [DTYPES.get(attributes["value"].t.data_type, FLOAT32)]
        return [_INT64 if attributes.keys() & {"value_int", "value_ints"} else FLOAT32]
    if kind.startswith("Random"):
        return [DTYPES.get(attributes["dtype"].i, FLOAT32)] if "dtype" in attributes else [*inputs, FLOAT32]
    if kind in ("QuantizeLinear", "DequantizeLinear"):
        usual = inputs[1] if kind == "DequantizeLinear" else inputs[-1] if inputs[-1].kind in "iu" else _UINT8
        return [DTYPES.get(attributes["output_dtype"].i, usual) if "output_dtype" in attributes else usual]
    if kind == "DynamicQuantizeLinear":
        return [_UINT8, FLOAT32, _UINT8]
    if kind in ("MaxPool", "TopK"):
        return [inputs[0], _INT64]
    if kind in ("CastLike", "Where"):
        return [inputs[1]]
    if kind == "Dropout" and opset >= 10:
        return [inputs[0], _BOOL]
    if kind == "LayerNormalization":
        return [inputs[0], FLOAT32, FLOAT32]
    return [_RESULTS.get(kind, inputs[0])] * count

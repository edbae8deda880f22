"""Fold what follows from the number of a convolution's channels, once for each model.

Exporters spell ``chunk`` as Shape, Gather, arithmetic and Slice, which would otherwise be traced for every size.
"""

from typing import NamedTuple

import numpy as np

from fastconv.graph.structure import Graph, Node, trace

# fmt: off
_KEEP_CHANNELS = frozenset([
    "AveragePool", "BatchNormalization", "Elu", "Gelu", "GlobalAveragePool", "HardSigmoid", "HardSwish", "Identity",
    "InstanceNormalization", "LeakyRelu", "MaxPool", "Mish", "Relu", "Sigmoid", "Softplus", "Tanh",
])
# fmt: on
_FOLDED = ("Add", "Cast", "Div", "Mul", "Reshape", "Squeeze", "Sub", "Unsqueeze")


class _Known(NamedTuple):
    ndim: int
    channels: int


def fold_channels(graph: Graph) -> None:
    """Change a graph that is not in use yet."""
    constants, kept = graph.constants, []
    known: dict[str, _Known] = {}
    measured: dict[str, _Known] = {}  # what each Shape has measured
    folded: set[str] = set()
    for node in graph.nodes:
        first = node.inputs[0] if node.inputs else ""
        if node.kind == "Shape" and first in known and not node.attributes:
            measured[node.outputs[0]] = known[first]
        elif node.kind == "Gather" and first in measured and _picks_channels(node, constants):
            constants[node.outputs[0]] = np.full(constants[node.inputs[1]].shape, measured[first].channels, np.int64)
            folded.add(node.outputs[0])
            continue
        elif not folded.isdisjoint(node.inputs):
            if node.kind in _FOLDED and all(name in constants and constants[name].size <= 1 for name in node.inputs):
                trace([node], constants)
                folded.update(node.outputs)
                continue
            node = node._replace(sized=node.sized and node.inputs[-1] not in folded)
        if first in known and _cuts_channels(node, constants):
            node = node._replace(any_size=True)
        if found := _result(node, known, constants):
            known[node.outputs[0]] = found
        kept.append(node)
    graph.nodes[:] = kept


def _is_one(array: np.ndarray | None) -> bool:
    return array is not None and array.dtype.kind == "i" and array.size == 1 and array.item() == 1


def _picks_channels(gather: Node, constants: dict[str, np.ndarray]) -> bool:
    return gather.attributes.get("axis", 0) == 0 and _is_one(constants.get(gather.inputs[1]))


def _cuts_channels(node: Node, constants: dict[str, np.ndarray]) -> bool:
    if node.kind not in ("Slice", "Split") or not all(name in constants for name in node.inputs[1:] if name):
        return False
    if node.kind == "Split":
        return node.attributes.get("axis") == 1
    return len(node.inputs) > 3 and _is_one(constants.get(node.inputs[3]))


def _result(node: Node, known: dict[str, _Known], constants: dict[str, np.ndarray]) -> _Known | None:
    if node.kind == "Conv":
        weight = constants.get(node.inputs[1])
        return None if weight is None or weight.ndim < 3 else _Known(weight.ndim, len(weight))
    if node.kind in _KEEP_CHANNELS:
        return known.get(node.inputs[0])
    if node.kind in ("Add", "Mul") and known.get(node.inputs[0]) == known.get(node.inputs[1]):
        return known.get(node.inputs[0])
    return None

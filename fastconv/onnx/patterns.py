"""Find the norms and the attention that an exporter has spelt out, once for each model.

The last node of a pattern is replaced by one that reads the pattern's inputs. The others stay, and run only if
something else needs them. What depends on shapes is decided while tracing.
"""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fastconv.graph import elementwise, products, statistics
from fastconv.graph.structure import Graph, Node
from fastconv.graph.tensors import Value, broadcasts_to, checked_axes
from fastconv.onnx import registry
from fastconv.onnx.arithmetic import divide

OperatorFunction = Callable[..., Any]


def recognize(graph: Graph) -> None:
    """Replace nodes of a graph that is not in use yet."""
    search = _Search(graph)
    for index, node in enumerate(graph.nodes):
        if node.kind in ("Add", "Div", "MatMul", "Mul", "Reshape"):
            found = search.norm(node) or search.group_norm(node) or search.affine(node) or search.attention(node)
            graph.nodes[index] = node = found or node
        # A node that gives its input's name to its output ends the graph.
        search.writers.update((name, node) for name in node.outputs[:1] if name not in search.writers)


def nest_concatenations(graph: Graph) -> None:
    """Let a Concat that adds one input to an earlier one, as in a DenseNet, read that one's result.

    Each then lies inside the next, so what they share is not copied again.
    """
    earlier: dict[tuple[object, ...], str] = {}
    for index, node in enumerate(graph.nodes):
        if node.kind == "Concat":
            key = (node.attributes["axis"], *node.inputs)
            if key[:-1] in earlier:
                graph.nodes[index] = node._replace(inputs=[earlier[key[:-1]], node.inputs[-1]])
            earlier[key] = node.outputs[0]


class _Search:
    def __init__(self, graph: Graph) -> None:
        self.constants = graph.constants
        self.writers: dict[str, Node] = {}
        self.readers = collections.Counter([*graph.outputs, *(name for node in graph.nodes for name in node.inputs)])

    def writer(self, name: str, *kinds: str) -> Node | None:
        node = self.writers.get(name)
        return node if node and node.kind in kinds else None

    def private(self, name: str, *kinds: str) -> Node | None:
        """The writer of a value that only one node reads."""
        return self.writer(name, *kinds) if self.readers[name] == 1 else None

    def number(self, name: str) -> float | None:
        array = self.constants.get(name)
        return array.item() if array is not None and array.shape in ((), (1,)) else None

    def mean(self, name: str) -> tuple[str, tuple[int, ...]] | None:
        """What a mean with kept axes is taken of, and along which."""
        node = self.writer(name, "ReduceMean")
        if not node or not node.attributes.get("keepdims", 1) or len(node.inputs) < 2:
            return None
        axes = self.constants.get(node.inputs[1])
        return (node.inputs[0], tuple(registry.integers(axes))) if axes is not None and axes.size else None

    def deviation_from_mean(self, name: str, axes: tuple[int, ...]) -> str | None:
        node = self.writer(name, "Sub")
        return node.inputs[0] if node and self.mean(node.inputs[1]) == (node.inputs[0], axes) else None

    def squared(self, name: str) -> str | None:
        node = self.writer(name, "Mul", "Pow")
        if node and (node.inputs[0] == node.inputs[1] if node.kind == "Mul" else self.number(node.inputs[1]) == 2):
            return node.inputs[0]
        return None

    def under_root(self, name: str, is_inverse: bool) -> str | None:
        """What a value is the square root of, or one over that."""
        node = self.writer(name, "Div", "Pow", "Reciprocal", "Sqrt")
        if not node:
            return None
        if node.kind == "Pow":
            return node.inputs[0] if self.number(node.inputs[1]) == (-0.5 if is_inverse else 0.5) else None
        if node.kind == "Sqrt":
            return None if is_inverse else node.inputs[0]
        inverts = is_inverse and (node.kind == "Reciprocal" or self.number(node.inputs[0]) == 1)
        return self.under_root(node.inputs[-1], False) if inverts else None

    def norm(self, last: Node) -> Node | None:
        """A division by ``sqrt(mean(value ** 2) + epsilon)``, of a value that may be a deviation from its mean."""
        for value, factor in _readings(last) if last.kind in ("Div", "Mul") else ():
            total = self.writer(self.under_root(factor, last.kind == "Mul") or "", "Add")
            for variance, term in _readings(total) if total else ():
                mean, epsilon = self.mean(variance), self.number(term)
                if not mean or epsilon is None or not (squared := self.squared(mean[0])):
                    continue
                input = self.deviation_from_mean(value, mean[1])
                centers = input is not None and input == self.deviation_from_mean(squared, mean[1])
                if centers or squared == value:
                    options = {"axes": mean[1], "epsilon": epsilon, "centers": centers}
                    return _replaced(last, "norm", _norm, [input if centers and input else value, "", ""], options)
        return None

    def group_norm(self, last: Node) -> Node | None:
        norm = self.private(last.inputs[0], "InstanceNormalization") if last.kind == "Reshape" else None
        first = self.writer(norm.inputs[0], "Reshape") if norm else None
        if not (norm and first):
            return None
        known = [*norm.inputs[1:], first.inputs[1], last.inputs[1]]
        options = {"split": _operator(first), "join": _operator(last), "epsilon": norm.attributes.get("epsilon", 1e-5)}
        return _replaced(last, "norm", _group_norm, [first.inputs[0], "", "", *known], options)._replace(static=known)

    def affine(self, last: Node) -> Node | None:
        """The weight or the bias of a norm, which are its inputs 1 and 2."""
        place = 1 if last.kind == "Mul" else 2
        for value, constant in _readings(last) if last.kind in ("Add", "Mul") else ():
            norm = self.private(value, "norm")
            if norm and constant in self.constants and not any(norm.inputs[place:3]):
                inputs = [*norm.inputs[:place], constant, *norm.inputs[place + 1 :]]
                return norm._replace(name=last.name, inputs=inputs, outputs=last.outputs)
        return None

    def scores(self, name: str) -> tuple[Node, str, str] | None:
        """A matrix product, and what it is then multiplied by and divided by."""
        node = self.private(name, "Div", "MatMul", "Mul")
        if node and node.kind == "MatMul":
            return node, "", ""
        for value, other in _readings(node) if node else ():
            if node and (product := self.private(value, "MatMul")):
                return (product, other, "") if node.kind == "Mul" else (product, "", other)
        return None

    def attention(self, last: Node) -> Node | None:
        softmax = self.private(last.inputs[0], "Softmax") if last.kind == "MatMul" else None
        if not softmax or last.inputs[1] in self.constants:
            return None
        masked = self.private(softmax.inputs[0], "Add")
        for name, mask in _readings(masked) if masked else [(softmax.inputs[0], "")]:
            if scores := self.scores(name):
                product, factor, divisor = scores
                # PyTorch's exporter scales both the queries and the keys.
                scaled = [(self.private(operand, "Mul"), operand) for operand in product.inputs]
                operands = [name for node, operand in scaled for name in (node.inputs if node else (operand, ""))]
                axis = softmax.attributes.get("axis", registry.parameters(softmax.function)[1]["axis"].default)
                inputs = [*operands, factor, divisor, mask, last.inputs[1]]
                return _replaced(last, "attention", _attention, inputs, {"softmax": softmax.function, "axis": axis})
        return None


def _readings(node: Node) -> Iterator[Sequence[str]]:
    yield node.inputs
    if node.kind != "Div":
        yield node.inputs[::-1]


def _replaced(last: Node, kind: str, function: OperatorFunction, inputs: list[str], attributes: dict[str, Any]) -> Node:
    return last._replace(kind=kind, function=function, inputs=inputs, attributes=attributes)


def _operator(node: Node) -> OperatorFunction:
    return functools.partial(node.function, **node.attributes)


def _norm(input: Value, weight: Value | None, bias: Value | None, *, axes: Sequence[int], **options: Any) -> Value:
    return statistics.normalize(input, checked_axes(axes, input.ndim), weight, bias, **options)


def _group_norm(
    input: Value,
    weight: Any,
    bias: Any,
    *known: np.ndarray,
    split: OperatorFunction,
    join: OperatorFunction,
    epsilon: float,
) -> Value:
    """Reshape, InstanceNormalization and Reshape, with their other inputs in `known`."""
    group_weight, group_bias, grouped_shape, shape = known
    grouped = split(input, grouped_shape)
    result = join(statistics.instance_norm(grouped, group_weight, group_bias, epsilon=epsilon), shape)
    if result.shape != input.shape or input.ndim < 2 or grouped.shape[0] != input.shape[0] or not input.size:
        return statistics.weighted(result, weight, bias)
    channels, groups = input.shape[1], grouped.shape[1]
    if channels % groups:
        return statistics.weighted(result, weight, bias)
    factors, terms = (np.repeat(vector, channels // groups) for vector in (group_weight, group_bias))
    per_channel = (1, channels, *[1] * (input.ndim - 2))
    if all(array is None or broadcasts_to(array.shape, per_channel) for array in (weight, bias)):
        if weight is not None:
            factors, terms = factors * weight.ravel(), terms * weight.ravel()
        terms, weight, bias = terms if bias is None else terms + bias.ravel(), None, None
    result = statistics.group_norm(input, factors, terms, groups=groups, epsilon=epsilon)
    return statistics.weighted(result, weight, bias)


def _scalar(value: Value | None) -> float | None:
    """A factor that may be applied earlier or later than it is written."""
    is_number = isinstance(value, np.ndarray) and value.shape in ((), (1,))
    return value.item() if is_number and 2**-20 < abs(value.item()) < 2**20 else None  # type: ignore[union-attr]


def _factored(first: Value, second: Value | None) -> tuple[Value, float]:
    """A product as a matrix and a number."""
    if second is None:
        return first, 1
    for value, other in ((first, second), (second, first)):
        if value.ndim and (factor := _scalar(other)):
            return value, factor
    return elementwise.multiply(first, second), 1


def _attention(*inputs: Any, softmax: OperatorFunction, axis: int) -> Value:
    (queries, first), (keys, second) = _factored(*inputs[:2]), _factored(*inputs[2:4])
    factor, divisor, mask, values = inputs[4:]
    numbers: list[Any] = [1 if value is None else _scalar(value) for value in (factor, divisor)]
    rank = max(queries.ndim, keys.ndim, 0 if mask is None else mask.ndim)
    if all(numbers) and min(queries.ndim, keys.ndim) >= 2 and axis in (-1, rank - 1):
        return products.attention(queries, keys, values, mask, first * second * numbers[0] / numbers[1])
    scores = statistics.weighted(
        elementwise.scale(products.matrix_product(queries, keys), first * second), factor, None
    )
    scores = scores if divisor is None else divide(scores, divisor)
    return products.matrix_product(softmax(statistics.weighted(scores, None, mask), axis=axis), values)

"""What a network is made of, whatever the size of its input, and how it is traced."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastconv._conv.spec import PRECISIONS
from fastconv._core.geometry import one_of
from fastconv.graph.tensors import MOST_CONSTANT_BYTES, Tensor, Value

MOST_COMPUTED_BYTES = 2 * MOST_CONSTANT_BYTES
_FEWEST_COUNTED_BYTES = 1024


class Node(NamedTuple):
    """``outputs = function(*inputs, **attributes)``, by the names of the values. An empty name is one left out."""

    name: str
    kind: str
    function: Callable[..., Any]
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: dict[str, Any]
    #: The inputs whose values must be known while tracing, such as weights and sizes. One that is computed from
    #: data splits the graph into stages.
    static: Sequence[str] = ()
    #: It reads only its first input's shape.
    measures: bool = False
    #: It sets its result's size by numbers that an exporter may have worked out for the declared input shapes.
    sized: bool = False
    #: It is not traced, but called on arrays at every run, and may return arrays of any shape. It must not change them.
    eager: bool = False
    #: The steps that it records hold nothing that it works out from its inputs' lengths, as "same" padding would be.
    any_size: bool = False


class Input(NamedTuple):
    """A network's input. In a declared shape, None is a length that may vary."""

    name: str
    dtype: np.dtype
    shape: tuple[int | None, ...] | None = None

    def describe_shape(self) -> str:
        return f"({', '.join('any' if length is None else str(length) for length in self.shape or ())})"


def needed_nodes(nodes: Sequence[Node], names: Iterable[str]) -> list[Node]:
    """The nodes that the values of these names depend on, in order."""
    wanted, kept = set(names), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(filter(None, node.inputs))
            kept.append(node)
    return kept[::-1]


@np.errstate(all="ignore")
def trace(nodes: Iterable[Node], values: dict[str, Any]) -> None:
    """Call `nodes` in order, and add their outputs to `values`. On arrays alone, that computes them."""
    computed_bytes = 0
    for node in nodes:
        inputs = [values[name] if name else None for name in node.inputs]
        try:
            results = node.function(*inputs, **node.attributes)
            results = results if isinstance(results, tuple) else (results,)
            for result in results:
                if isinstance(result, Tensor):
                    _name_steps(result, node.name)
                elif not node.eager and _is_new_array(result, inputs):
                    computed_bytes += result.nbytes
            if computed_bytes > MOST_COMPUTED_BYTES:
                raise ValueError(f"the constants computed so far are past the limit of {MOST_COMPUTED_BYTES >> 30} GiB")
        except (ValueError, TypeError, IndexError, ArithmeticError) as error:
            raise ValueError(f"in {node.kind} {node.name!r}: {error}") from error
        values.update(zip(node.outputs, results, strict=False))


def _name_steps(result: Tensor, name: str) -> None:
    waiting = [result]
    while waiting:
        step = waiting.pop().root.step
        if step is not None and not step.names:
            step.names.append(name)
            waiting += step.tensors


def _is_new_array(result: Value, inputs: Sequence[Any]) -> bool:
    if not isinstance(result, np.ndarray) or result.nbytes < _FEWEST_COUNTED_BYTES:
        return False
    return not any(np.may_share_memory(result, source) for source in inputs if isinstance(source, np.ndarray))


class Graph:
    """Nodes in an order in which they can run. The graph owns `constants`, and nothing may change them.

    A caller may override the constants that `optional` describes. Along `free_axes`, which go by the inputs' names,
    other lengths than the declared ones may be passed.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        constants: dict[str, np.ndarray],
        inputs: Sequence[Input],
        outputs: Sequence[str],
        optional: Sequence[Input] = (),
        free_axes: dict[str, set[int]] | None = None,
        precision: str = "full",
    ) -> None:
        self.inputs, self.outputs, self.optional = tuple(inputs), tuple(outputs), tuple(optional)
        self.free_axes, self.precision = free_axes or {}, one_of(precision, "precision", PRECISIONS)
        self._unfolded = (nodes, constants) if optional else ((), {})
        known, fixed, self.nodes = {"", *constants}, [], []
        for node in nodes:
            if known.issuperset(node.inputs) and not node.eager:
                known.update(node.outputs)
                fixed.append(node)
            else:
                self.nodes.append(node)
        values = dict(constants)
        trace(fixed, values)
        # A step with several outputs, such as a norm of the weights, cannot run before it has a plan.
        unfolded = {name for name, value in values.items() if isinstance(value, Tensor)}
        if unfolded:
            self.nodes[:0] = [node for node in fixed if not unfolded.isdisjoint(node.outputs)]
            values = {name: value for name, value in values.items() if name not in unfolded}
        used = {*outputs, *(name for node in self.nodes for name in node.inputs)}
        self.constants = {name: value for name, value in values.items() if name in used and name}

    def overriding(self, names: Sequence[str]) -> "Graph":
        """The graph that takes these optional inputs too, after the others."""
        nodes, constants = self._unfolded
        inputs = [*self.inputs, *(input for input in self.optional if input.name in names)]
        constants = {name: value for name, value in constants.items() if name not in names}
        return Graph(nodes, constants, inputs, self.outputs, (), self.free_axes, self.precision)

    @property
    def arrays(self) -> list[np.ndarray]:
        """All that the graph keeps alive."""
        return [*self.constants.values(), *self._unfolded[1].values()]

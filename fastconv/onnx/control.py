"""If, Loop and Scan. Each subgraph is a network of its own, which plans for its inputs like any other."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastconv._core.caches import cached_property
from fastconv.graph import Network
from fastconv.graph.structure import Graph, Input
from fastconv.onnx.data import widened
from fastconv.onnx.patterns import recognize
from fastconv.onnx.registry import Dtypes, Ints

Arrays = Sequence[np.ndarray]


class Body:
    """A subgraph. Its network takes the subgraph's own inputs, and then the `captured` values of the graphs around."""

    def __init__(self, graph: Callable[[], Graph], captured: Sequence[str], outputs: Sequence[Input]) -> None:
        self.graph, self.captured, self.outputs = graph, captured, outputs

    @cached_property
    def network(self) -> Network:
        """Made on first use, since the constants of a branch that is never taken need not fit each other."""
        recognize(graph := self.graph())
        return Network(graph)

    def __call__(self, outer: dict[str, np.ndarray], *inputs: np.ndarray) -> Arrays:
        results = self.network(*inputs, *(outer[name] for name in self.captured))
        return results if isinstance(results, tuple) else (results,)


def run(function: Callable[..., Arrays], captured: Sequence[str], *arrays: Any, **attributes: Any) -> tuple[Any, ...]:
    """Call one of the functions below with a node's own inputs and, by name, the `captured` values after them."""
    count = len(arrays) - len(captured)
    return tuple(function(dict(zip(captured, arrays[count:], strict=True)), *arrays[:count], **attributes))


def _if(outer: dict[str, np.ndarray], condition: np.ndarray, *, then_branch: Body, else_branch: Body) -> Arrays:
    return (then_branch if condition.item() else else_branch)(outer)


def _stacked(rows: Sequence[Arrays], declared: Sequence[Input]) -> list[np.ndarray]:
    """Each scan output, with the iterations along a new first axis."""
    if rows:
        return [np.stack(column) for column in zip(*rows, strict=True)]
    return [np.empty([0, *(length or 0 for length in found.shape or ())], widened(found.dtype)) for found in declared]


def _loop(
    outer: dict[str, np.ndarray], count: np.ndarray | None, condition: np.ndarray | None, *carried: Any, body: Body
) -> Arrays:
    limit, rows = math.inf if count is None else count.item(), []
    going = np.array(True) if condition is None else condition
    for iteration in itertools.count():
        if iteration >= limit or not going.item():
            break
        going, *results = body(outer, np.array(iteration, np.int64), going, *carried)
        carried = tuple(results[: len(carried)])
        rows.append(results[len(carried) :])
    return [*carried, *_stacked(rows, body.outputs[1 + len(carried) :])]


def _scan(
    outer: dict[str, np.ndarray],
    *inputs: np.ndarray,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> Arrays:
    if not 0 < num_scan_inputs <= len(inputs):
        raise ValueError(f"num_scan_inputs={num_scan_inputs} does not fit its {len(inputs)} inputs")
    states: Arrays = inputs[:-num_scan_inputs]
    sequences = [
        np.moveaxis(array, axis, 0)[:: -1 if reverse else 1]
        for array, axis, reverse in _with_axes(inputs[len(states) :], scan_input_axes, scan_input_directions)
    ]
    if len(set(map(len, sequences))) > 1:
        raise ValueError(f"its scan inputs have different lengths, {[len(sequence) for sequence in sequences]}")
    rows = []
    for elements in zip(*sequences, strict=True):
        results = body(outer, *states, *elements)
        states = results[: len(states)]
        rows.append(results[len(states) :])
    stacks = _with_axes(_stacked(rows, body.outputs[len(states) :]), scan_output_axes, scan_output_directions)
    return [*states, *(np.moveaxis(array[:: -1 if reverse else 1], 0, axis) for array, axis, reverse in stacks)]


def _with_axes(arrays: Arrays, axes: Ints, directions: Ints) -> list[tuple[np.ndarray, int, int]]:
    return list(zip(arrays, axes or [0] * len(arrays), directions or [0] * len(arrays), strict=True))


class ControlOperator(NamedTuple):
    """An operator that runs subgraphs."""

    function: Callable[..., Arrays]
    #: The attributes that hold them.
    graphs: tuple[str, ...]
    #: The dtypes of a subgraph's inputs, from those of the node's.
    body_dtypes: Callable[[Dtypes], Dtypes]
    #: The subgraph's output that becomes the node's first.
    first_output: int = 0


OPERATORS = {
    "If": ControlOperator(_if, ("then_branch", "else_branch"), lambda dtypes: ()),
    "Loop": ControlOperator(_loop, ("body",), lambda dtypes: (np.dtype(np.int64), np.dtype(bool), *dtypes[2:]), 1),
    "Scan": ControlOperator(_scan, ("body",), lambda dtypes: dtypes),
}

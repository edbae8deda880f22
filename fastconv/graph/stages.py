"""Split a graph wherever a shape depends on values, so that the layers before the split keep their plan."""

import collections
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from fastconv._core.geometry import Shape
from fastconv.graph.structure import Graph, Node, needed_nodes, trace
from fastconv.graph.tensors import Value

_MOST_TAIL_BYTES = 4 << 20  # of the inputs of a stage that runs without a plan
_MOST_TAIL_NODES = 128
_FEWEST_WEIGHTS = 1024


class Stage:
    """The `eager` nodes run one by one. After them, the shapes in `nodes` follow from the `inputs`."""

    def __init__(self, constants: dict[str, np.ndarray]) -> None:
        self.constants = constants
        self.eager: list[Node] = []
        self.nodes: list[Node] = []
        self.inputs: list[str] = []
        self.outputs: list[str] = []
        #: The places of the inputs whose values tracing needs. They are constants of each plan.
        self.static: list[int] = []
        #: The values that no later stage needs.
        self.finished: list[str] = []
        self.is_first = self.has_weights = False
        self.precision = "full"
        #: The model says that lengths other than the batch change from call to call.
        self.sizes_vary = True
        #: Other threads may be reading this list, so it is replaced and never changed.
        self.templates: list[Any] = []
        #: A hash of the layouts and static values that were planned for last.
        self.latest_size: int | None = None

    def connect(self, wanted: set[str], given: Sequence[str] | None) -> None:
        """Find the inputs, unless they are `given`, and the outputs, which are what is `wanted` later."""
        computed = dict.fromkeys(name for node in self.nodes for name in node.outputs if name)
        read = dict.fromkeys(name for node in self.nodes for name in node.inputs if name and name not in computed)
        self.is_first = given is not None
        self.inputs = [name for name in read if name not in self.constants] if given is None else list(given)
        self.outputs = [name for name in computed if name in wanted]
        static: set[str] = set()
        for node in reversed(self.nodes):
            is_needed = not node.measures and not static.isdisjoint(node.outputs)
            static.update(node.inputs if is_needed else node.static)
        self.static = [index for index, name in enumerate(self.inputs) if name in static]
        constants = (self.constants[name] for name in read if name in self.constants)
        self.has_weights = any(array.size >= _FEWEST_WEIGHTS and array.ndim > 1 for array in constants)

    def is_tail(self, arrays: Sequence[np.ndarray]) -> bool:
        """Whether to run the nodes one by one. A plan for each new count of boxes would cost more than it saves."""
        is_light = not (self.is_first or self.has_weights) and len(self.nodes) <= _MOST_TAIL_NODES
        return is_light and sum(array.nbytes for array in arrays) <= _MOST_TAIL_BYTES

    def values(self, inputs: Sequence[Value]) -> dict[str, Value]:
        return {**self.constants, **dict(zip(self.inputs, inputs, strict=True))}

    def traced(self, inputs: Sequence[Value]) -> dict[str, Value]:
        """Every value, by name."""
        values = self.values(inputs)
        trace(self.nodes, values)
        return values


class Pipeline:
    """The stages that compute the values called `names`. The first takes all of the graph's inputs."""

    def __init__(self, graph: Graph, names: Sequence[str]) -> None:
        self.graph = graph
        nodes, self.results = _needed(graph.nodes, names)
        self.stages = _split(nodes, graph.constants)
        wanted = set(self.results)
        for stage in reversed(self.stages):
            stage.precision = graph.precision
            stage.connect(wanted, [input.name for input in graph.inputs] if stage is self.stages[0] else None)
            used = {*stage.inputs, *(name for node in stage.eager for name in (*node.inputs, *node.outputs))}
            stage.finished = list(used.difference(wanted, graph.constants))
            wanted |= used
        self.stages[0].sizes_vary = any(
            None in (input.shape or ())[1:] or any(graph.free_axes.get(input.name, ())) for input in graph.inputs
        )
        if len(self.stages) == 1:
            self.stages[0].outputs = self.results
        #: The shapes of the values in the first stage, for the declared shapes that were traced last.
        self.declared: tuple[Hashable, dict[str, Shape]] = (None, {})
        #: The first node that cannot be traced before values are known.
        self.split_at = next((node for stage in self.stages[1:] for node in (*stage.eager, *stage.nodes)), None)


def _needed(nodes: Sequence[Node], names: Sequence[str]) -> tuple[list[Node], list[str]]:
    """The nodes that `names` depend on, and those names. A node that replaces its input gives it a new name."""
    renamed: dict[str, str] = {}
    unique = []
    for node in nodes:
        if replaced := [name for name in node.outputs if name and name in node.inputs]:
            renamed.update((name, f"{name}\0") for name in replaced)
            node = node._replace(outputs=[renamed.get(name, name) for name in node.outputs])
        unique.append(node)
    results = [renamed.get(name, name) for name in names]
    return needed_nodes(unique, results), results


def _split(nodes: Sequence[Node], constants: dict[str, np.ndarray]) -> list[Stage]:
    """Put each node in the earliest stage that can run it, which makes the fewest stages."""
    stages = [Stage(constants)]
    # The first stage that can read each value, and the first that has it as an array when it is traced.
    readable: dict[str, int] = collections.defaultdict(int)
    known: dict[str, int] = collections.defaultdict(int)
    folded = {"", *constants}  # what tracing computes, from shapes and static values
    stored: dict[str, int] = collections.defaultdict(int)  # the first stage before which it is an array
    for node in nodes:
        if node.eager:
            number = max([1, *(stored[name] for name in node.inputs)])
        else:
            number = max([0, *(readable[name] for name in node.inputs), *(known[name] for name in node.static)])
        if number == len(stages):
            stages.append(Stage(constants))
        (stages[number].eager if node.eager else stages[number].nodes).append(node)
        folds = not node.eager and (node.measures or folded.issuperset(set(node.inputs).difference(node.static)))
        for name in filter(None, node.outputs):
            readable[name], stored[name] = number, number + (not node.eager)
            known[name] = number if folds else stored[name]
            if folds:
                folded.add(name)
    return stages

"""The callable that users hold."""

import itertools
import reprlib
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastconv._core import runtime
from fastconv._core.arrays import as_array, check_real
from fastconv._core.geometry import Shape, whole_number
from fastconv.graph.plans import Plan, Workspace, allocations
from fastconv.graph.structure import Graph, Input

_MOST_PLANS = 64
_clock = itertools.count()


class Timing(NamedTuple):
    """One step of a `Profile`."""

    name: str  #: of the layers that were fused into it, joined by " + "
    operation: str
    shape: Shape  #: of its output
    seconds: float


class Profile(list[Timing]):
    """The steps of a network in order. It prints as a table."""

    def __str__(self) -> str:
        total = sum(timing.seconds for timing in self)
        rows = [
            f"{seconds * 1e3:9.3f} {seconds / (total or 1):6.1%}  {operation:<22} {shape!s:<22} {name}"
            for name, operation, shape, seconds in [*self, ("", "total", "", total)]
        ]
        return "\n".join([f"{'ms':>9} {'share':>6}  {'operation':<22} {'output':<22} layers", *map(str.rstrip, rows)])


class Network:
    """A network that is ready for inference, from `fastconv.onnx.load` or `Layer.freeze`.

    Call it with one array for each input, in order or by name. It returns a new array, or a tuple of them if it has
    several outputs. The first call with a new shape of input plans for that shape. Several threads may call at once.

    Attributes
    ----------
    inputs : tuple
        The ``name``, ``dtype`` and declared ``shape`` of each input. None stands for anything.
    optional_inputs : tuple
        Likewise for the inputs that have a default: the initializers that an ONNX model also lists as inputs.
    outputs : tuple of str
        The names of the outputs.
    names : tuple of str
        The names that `activations` takes, in the order in which they are computed.
    cache_bytes : int
        The most memory that is kept between calls besides the weights and the latest plan. 1 GiB at first.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.inputs, self.optional_inputs, self.outputs = graph.inputs, graph.optional, graph.outputs
        self.names = tuple({name: None for node in graph.nodes for name in node.outputs if name})
        self.cache_bytes = 1 << 30
        self._overriding = graph  # the one for the optional inputs that were passed last
        # Other threads may be reading it, so this dictionary is replaced and never changed.
        self._plans: dict[tuple[Any, ...], Plan] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_plans": {}, "_overriding": self._graph}

    def __repr__(self) -> str:
        return f"<Network from {', '.join(input.name for input in self.inputs)} to {', '.join(self.outputs)}>"

    def __call__(self, /, *inputs: ArrayLike, **named: ArrayLike) -> Any:
        results = self._run(*self._arguments(inputs, named), self.outputs, _results)
        return results[0] if len(results) == 1 else tuple(results)

    def activations(self, /, *inputs: ArrayLike, names: Iterable[str] | None = None) -> dict[str, np.ndarray]:
        """Return intermediate values by name: those in `names`, or all of them.

        A value that is asked for is not fused away, so this can be slower than a plain call.
        """
        names = self.names if names is None else (names,) if isinstance(names, str) else tuple(names)
        unknown = set(names).difference(self.names, self.outputs)
        if unknown:
            raise ValueError(f"the network has no activations named {sorted(unknown)}; its `names` lists them all")
        return dict(zip(names, self._run(*self._arguments(inputs, {}), names, _results), strict=True))

    def profile(self, /, *inputs: ArrayLike, repeats: int = 10) -> Profile:
        """Run the network `repeats` times after a first run, and return the median time of each fused step."""
        runs = whole_number(repeats, "repeats", 1) + 1

        @np.errstate(all="ignore")
        def measure(plan: Plan, workspace: Workspace, arrays: Sequence[np.ndarray]) -> Profile:
            seconds = np.zeros((runs, len(plan.steps)))
            for row in seconds:
                workspace.fill(arrays)
                for index, calls in enumerate(workspace.calls_by_step):
                    start = time.perf_counter()
                    for call in calls:
                        call()
                    row[index] = time.perf_counter() - start
            return Profile(
                Timing(" + ".join(step.names), step.operation, step.output.shape, float(median))
                for step, median in zip(plan.steps, np.median(seconds[1:], axis=0), strict=True)
            )

        return self._run(*self._arguments(inputs, {}), self.outputs, measure)

    def _arguments(self, inputs: Sequence[ArrayLike], named: dict[str, ArrayLike]) -> tuple[Graph, list[np.ndarray]]:
        """The graph that takes these inputs, and an array for each in its order."""
        graph = self._graph
        if named or len(inputs) != len(self.inputs):
            required, optional = ([input.name for input in group] for group in (self.inputs, self.optional_inputs))
            names, rest = required + optional, (required + optional)[len(inputs) :]
            if len(inputs) > len(names) or not set(required[len(inputs) :]) <= set(named) <= set(rest):
                takes = f"{required} and optionally {reprlib.repr(optional)}" if optional else required
                raise TypeError(f"the network takes the inputs {takes}, got {len(inputs)} in order and {list(named)}")
            given = names[: len(inputs)] + [name for name in rest if name in named]
            inputs = [*inputs, *(named[name] for name in given[len(inputs) :])]
            if given != required:
                graph = self._overriding
                if given != [input.name for input in graph.inputs]:
                    graph = self._overriding = self._graph.overriding(given)
        return graph, [as_array(value, input.name) for value, input in zip(inputs, graph.inputs, strict=True)]

    def _run(self, graph: Graph, arrays: list[np.ndarray], names: tuple[str, ...], action: Callable[..., Any]) -> Any:
        key = (
            names,
            graph is self._graph or graph.inputs,
            runtime.get_num_threads(),
            runtime.instruction_set(),
            *[(array.shape, array.strides, array.dtype) for array in arrays],
            *[arrays[index].tobytes() for index in graph.static_indices],
        )
        plan = self._plans.get(key)
        if plan is None:
            for input, array in zip(graph.inputs, arrays, strict=True):
                _check_input(input, array)
            plan = Plan(graph, arrays, names)
        plan.last_use = next(_clock)
        try:
            idle = plan.idle.pop()
        except IndexError:
            idle = None
        workspace = idle or Workspace(plan)
        result = action(plan, workspace, arrays)
        plan.idle.append(workspace)
        if idle is None:
            self._keep({**self._plans, key: plan})
        return result

    def _keep(self, plans: dict[tuple[Any, ...], Plan]) -> None:
        """Keep the latest plans and workspaces that fit. The very latest plan stays, as it holds the packed weights."""
        kept: dict[tuple[Any, ...], Plan] = {}
        room, counted = self.cache_bytes, allocations(self._graph.arrays)
        for key, plan in sorted(plans.items(), key=lambda item: -item[1].last_use)[:_MOST_PLANS]:
            nbytes = plan.nbytes + sum(size for place, size in plan.allocations.items() if place not in counted)
            if nbytes <= room or not kept:
                room -= nbytes if kept else plan.nbytes
                kept[key] = plan
                counted.update(plan.allocations)
                del plan.idle[max(room, 0) // max(plan.layout.nbytes, 1) :]
                room -= len(plan.idle) * plan.layout.nbytes
        self._plans = kept


def _results(plan: Plan, workspace: Workspace, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    return workspace.run(arrays)


def _check_input(input: Input, array: np.ndarray) -> None:
    check_real(array.dtype, input.name)
    if input.dtype.kind != "f" and not np.can_cast(array.dtype, input.dtype):
        raise TypeError(f"{input.name} must have dtype {input.dtype}, and {array.dtype} may not fit in it")
    if input.shape is not None and array.ndim != len(input.shape):
        raise ValueError(
            f"{input.name} must have {len(input.shape)} axes, as in shape {input.describe_shape()}; got {array.shape}"
        )

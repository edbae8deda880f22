"""The callable that users hold."""

import collections
import itertools
import reprlib
import statistics
import time
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastconv._core import runtime
from fastconv._core.arrays import as_array, check_real
from fastconv._core.geometry import Shape, whole_number
from fastconv.graph.cache import PlanCache
from fastconv.graph.plans import Plan, Workspace
from fastconv.graph.stages import Pipeline, Stage
from fastconv.graph.structure import Graph, Input, Node, trace

_MOST_PIPELINES = 16
_MOST_QUICK_USES = 7  # of a size, before it gets a full plan
_MADE_AGAIN = ("_overriding", "_pipelines", "_cache", "_plans")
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
    kinds : dict
        For each of those names, the type of the layer or the operator that computes it.
    cache_bytes : int
        The most memory that is kept between calls besides the weights and the latest plan. 1 GiB at first.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.inputs, self.optional_inputs, self.outputs = graph.inputs, graph.optional, graph.outputs
        self.kinds = {name: node.kind for node in graph.nodes for name in node.outputs if name}
        self.names = tuple(self.kinds)
        self.cache_bytes = 1 << 30
        self._forget()

    def _forget(self) -> None:
        self._overriding = self._graph  # the one for the optional inputs that were passed last
        # Other threads may be reading it, so this dictionary is replaced and never changed.
        self._pipelines: dict[Hashable, Pipeline] = {}
        self._cache = PlanCache(self._graph.arrays)
        self._plans = self._cache.plans

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _MADE_AGAIN}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget()

    def __repr__(self) -> str:
        return f"<Network from {', '.join(input.name for input in self.inputs)} to {', '.join(self.outputs)}>"

    def __call__(self, /, *inputs: ArrayLike, **named: ArrayLike) -> Any:
        results = self._run(*self._arguments(inputs, named), self.outputs)
        return results[0] if len(results) == 1 else tuple(results)

    def activations(self, /, *inputs: ArrayLike, names: Iterable[str] | None = None) -> dict[str, np.ndarray]:
        """Return intermediate values by name: those in `names`, or all of them.

        A value that is asked for is not fused away, so this can be slower than a plain call.
        """
        names = self.names if names is None else (names,) if isinstance(names, str) else tuple(names)
        unknown = set(names).difference(self.names, self.outputs)
        if unknown:
            raise ValueError(f"the network has no activations named {sorted(unknown)}; its `names` lists them all")
        return dict(zip(names, self._run(*self._arguments(inputs, {}), names), strict=True))

    def profile(self, /, *inputs: ArrayLike, repeats: int = 10) -> Profile:
        """Run the network `repeats` times after a first run, and return the median time of each fused step."""
        repeats = whole_number(repeats, "repeats", 1)
        graph, arrays = self._arguments(inputs, {})
        self._run(graph, arrays, self.outputs, [])
        # Shapes that depend on random numbers may differ from run to run, and so may the steps.
        runs: dict[Hashable, list[Timing]] = collections.defaultdict(list)
        for _ in range(repeats):
            timings: list[Timing] = []
            self._run(graph, arrays, self.outputs, timings)
            seen: collections.Counter[Hashable] = collections.Counter()
            for timing in timings:
                seen[timing[:2]] += 1
                runs[timing[:2], seen[timing[:2]]].append(timing)
        return Profile(
            timings[0]._replace(seconds=statistics.median(timing.seconds for timing in timings))
            for timings in runs.values()
        )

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

    def _pipeline(self, graph: Graph, names: tuple[str, ...]) -> Pipeline:
        key = (names, graph is self._graph or graph.inputs)
        pipeline = self._pipelines.get(key)
        if pipeline is None:
            pipeline = Pipeline(graph, names)
            self._pipelines = dict([*self._pipelines.items(), (key, pipeline)][-_MOST_PIPELINES:])
        return pipeline

    def _run(
        self, graph: Graph, arrays: list[np.ndarray], names: tuple[str, ...], timings: list[Timing] | None = None
    ) -> list[np.ndarray]:
        pipeline = self._pipeline(graph, names)
        first = pipeline.stages[0]
        results = self._run_stage(pipeline, first, arrays, timings)
        if pipeline.split_at is None:
            return results
        values: dict[str, Any] = first.values(
            [np.asarray(array, input.dtype) for array, input in zip(arrays, graph.inputs, strict=True)]
        )
        values.update(zip(first.outputs, results, strict=True))
        fresh = set(first.outputs)
        for stage in pipeline.stages[1:]:
            _run_nodes(stage.eager, values, timings)
            inputs = [np.asarray(values[name]) for name in stage.inputs]
            values.update(zip(stage.inputs, inputs, strict=True))
            if not stage.nodes or stage.is_tail(inputs):
                _run_nodes(stage.nodes, values, timings)
            else:
                values.update(zip(stage.outputs, self._run_stage(pipeline, stage, inputs, timings), strict=True))
                fresh.update(stage.outputs)
            for name in stage.finished:
                values.pop(name, None)
        return [values[name] if name in fresh else np.array(values[name], order="C") for name in pipeline.results]

    def _run_stage(
        self, pipeline: Pipeline, stage: Stage, arrays: list[np.ndarray], timings: list[Timing] | None
    ) -> list[np.ndarray]:
        size = (
            *[(array.shape, array.strides, array.dtype) for array in arrays],
            *[arrays[index].tobytes() for index in stage.static],
        )
        key = (stage, runtime.get_num_threads(), runtime.instruction_set(), size)
        cache = self._cache
        plan, uses = cache.plans.get(key), 0
        if plan is None or plan.is_quick:
            uses = cache.count_use(key)
            may_be_quick = uses <= _MOST_QUICK_USES and timings is None
            if plan is None or not may_be_quick:
                for input, array in zip(pipeline.graph.inputs, arrays, strict=True) if stage.is_first else ():
                    _check_input(input, array)
                is_new_size = stage.latest_size not in (None, hash(size))
                plan = Plan(pipeline, stage, arrays, is_quick=may_be_quick and is_new_size)
                stage.latest_size = hash(size)
        plan.last_use = next(_clock)
        block, has_grown = cache.borrow(plan.layout.nbytes, stage.sizes_vary)
        bound = plan.workspaces.get(block)
        workspace = bound or plan.workspaces.setdefault(block, Workspace(plan, block))
        if timings is None:
            results = workspace.run(arrays)
        else:
            results, times = workspace.run_timed(arrays)
            for step, seconds in zip(plan.steps, times, strict=True):
                timings.append(Timing(" + ".join(step.names), step.operation, step.output.shape, seconds))
        cache.give_back(block)
        if bound is None:
            # Where every size is new, old plans would only take memory and the garbage collector's time.
            is_passing = plan.is_quick and uses == 1 and not (has_grown or plan.arena.asked_bytes)
            if cache.keep(key, plan, is_passing):
                cache.trim(self.cache_bytes, pipeline.stages)
        return results


def _run_nodes(nodes: Sequence[Node], values: dict[str, Any], timings: list[Timing] | None) -> None:
    """Call nodes on arrays, without a plan."""
    if timings is None:
        trace(nodes, values)
        return
    for node in nodes:
        start = time.perf_counter()
        trace([node], values)
        seconds, result = time.perf_counter() - start, values.get(node.outputs[0])
        timings.append(Timing(node.name, f"eager {node.kind}", getattr(result, "shape", ()), seconds))


def _check_input(input: Input, array: np.ndarray) -> None:
    check_real(array.dtype, input.name)
    if input.dtype.kind != "f" and not np.can_cast(array.dtype, input.dtype):
        raise TypeError(f"{input.name} must have dtype {input.dtype}, and {array.dtype} may not fit in it")
    if input.shape is not None and array.ndim != len(input.shape):
        raise ValueError(
            f"{input.name} must have {len(input.shape)} axes, as in shape {input.describe_shape()}; got {array.shape}"
        )

"""A graph with its reverse steps appended, which is fused and placed in memory as a whole, and run in two halves."""

import itertools
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastconv._core import runtime
from fastconv._core.arrays import is_native
from fastconv._core.program import joined
from fastconv._ops.elementwise import bind_copy
from fastconv.graph import elementwise, operators
from fastconv.graph.elementwise import Map, is_float
from fastconv.graph.fusion import fuse
from fastconv.graph.memory import Activations, ActivationViews, Layout, allocations
from fastconv.graph.operators import Operator
from fastconv.graph.plans import MEMORY_BYTES
from fastconv.graph.structure import Graph, Node, trace
from fastconv.graph.sweeps import step_of
from fastconv.graph.tensors import (
    Call,
    Step,
    Tensor,
    Value,
    channels_last,
    empty_with_layout,
    memory_order,
    release,
    same_layout,
)

_BYTES_PER_STEP = 8192
_MOST_PLAN_BYTES = 32 << 20
_THREADED_FROM_BYTES = 1 << 16
_clock = itertools.count()


class Problem(NamedTuple):
    """A graph, the names of its inputs that are read where they lie, and of those whose gradients are `wanted`."""

    graph: Graph
    parameters: Collection[str]
    wanted: Sequence[str]


class _Received(Step):
    """The gradient of an output, which the caller writes."""

    operation = "receive"

    def bind(self, out: np.ndarray, *inputs: Any) -> list[Call]:
        return []

    def like(self, output: Value) -> Tensor:
        self.output = Tensor.dense(output.shape, output.dtype, memory_order(output))
        self.output.step = self
        return self.output


class _Copy(Step):
    operation = "copy"

    def bind(self, out: np.ndarray, *inputs: Any) -> list[Call]:
        return [bind_copy(out, *inputs)]


def _input_tensor(name: str, array: np.ndarray, dtype: np.dtype, readers: dict[str, list[Node]]) -> Tensor:
    """An input is copied anyway, so it gets the dtype and the memory order in which it will be read."""
    nodes = readers.get(name, [])
    casts = {node.attributes["dtype"] if node.function is operators.cast else None for node in nodes}
    if len(casts) == 1 and (wanted := casts.pop()) is not None:
        dtype, nodes = wanted, [reader for node in nodes for reader in readers.get(node.outputs[0], [])]
    is_last = array.ndim > 2 and any(getattr(node.function, "prefers_channels_last", False) for node in nodes)
    return Tensor.dense(array.shape, dtype, channels_last(array.ndim) if is_last else memory_order(array))


def _followed(nodes: Sequence[Node], values: dict[str, Value], wanted: Sequence[str]) -> set[str]:
    """The values that depend smoothly on the wanted ones."""
    found = set(wanted)
    for node in nodes:
        if not (found.isdisjoint(node.inputs) or node.measures or node.function is operators.detach):
            outputs = node.outputs[:1] if isinstance(node.function, Operator) else node.outputs
            found.update(name for name in outputs if name and is_float(values[name].dtype))
    return found


def _add_gradient(gradients: dict[str, Value], name: str, term: Value) -> None:
    gradients[name] = elementwise.add(gradients[name], term) if name in gradients else term


def _expanded(gradient: Value, value: Value) -> Value:
    if gradient.shape == value.shape:
        return gradient
    return Map(gradient).emit(value.shape, gradient.dtype, memory_order(value))


@np.errstate(all="ignore")
def _reverse(nodes: Sequence[Node], values: dict[str, Any], followed: set[str], gradients: dict[str, Value]) -> None:
    """Take the outputs' `gradients` back to the inputs."""
    for node in reversed(nodes):
        if gradients.keys().isdisjoint(node.outputs):
            continue
        rule = getattr(node.function, "gradient", None)
        try:
            if rule is None:
                raise ValueError("its gradient is not known")
            output, inputs = values[node.outputs[0]], [values[name] if name else None for name in node.inputs]
            found = rule(_expanded(gradients.pop(node.outputs[0]), output), output, *inputs, **node.attributes)
        except ValueError as error:
            raise ValueError(f"in {node.kind} {node.name!r}: {error}") from error
        for name, gradient in zip(node.inputs, found, strict=False):
            if gradient is not None and name in followed:
                _add_gradient(gradients, name, gradient)


class PassPlan:
    """The steps of both passes for inputs of one layout, and where their tensors lie."""

    def __init__(self, problem: Problem, arrays: Sequence[np.ndarray]) -> None:
        graph, readers = problem.graph, dict[str, list[Node]]()
        for node in graph.nodes:
            for name in node.inputs:
                readers.setdefault(name, []).append(node)
        values: dict[str, Any] = dict(graph.constants)
        #: By their places among the inputs.
        self.parameters: dict[int, Tensor] = {}
        self.inputs: dict[int, Tensor] = {}
        for index, (input, array) in enumerate(zip(graph.inputs, arrays, strict=True)):
            if input.name in problem.parameters and is_native(array, input.dtype):
                values[input.name] = self.parameters[index] = Tensor(array.shape, array.dtype, array.strides)
            else:
                own = {} if input.name in graph.outputs else readers
                values[input.name] = self.inputs[index] = _input_tensor(input.name, array, input.dtype, own)
        trace(graph.nodes, values)
        self.outputs: list[Value] = [values[name] for name in graph.outputs]
        first_reverse_step = _Received().number
        followed, gradients = _followed(graph.nodes, values, problem.wanted), dict[str, Value]()
        received = {
            index: _Received().like(values[name]) for index, name in enumerate(graph.outputs) if name in followed
        }
        for index, tensor in received.items():
            _add_gradient(gradients, graph.outputs[index], tensor)
        _reverse(graph.nodes, values, followed, gradients)
        found = {name: _expanded(gradients[name], values[name]) for name in problem.wanted if name in gradients}
        steps = fuse([*self.outputs, *found.values()], graph.precision)
        own_tensors = self._give_own_tensors(found, problem.parameters, steps)
        self.gradients = [own_tensors.get(name) for name in problem.wanted]
        self.received = {index: tensor for index, tensor in received.items() if tensor.step in steps}
        self.halves = [[step for step in steps if (step.number > first_reverse_step) == half] for half in (False, True)]
        outside = [*self.parameters.values(), *own_tensors.values()]
        self.layout = Layout(list(self.inputs.values()), steps, self.outputs, outside)
        self.inputs = {index: tensor for index, tensor in self.inputs.items() if tensor in self.layout.offsets}
        release(steps)
        if self.layout.nbytes > MEMORY_BYTES:
            raise MemoryError(
                f"the activations need {self.layout.nbytes / 2**30:.1f} GiB, and this computer has "
                f"{MEMORY_BYTES / 2**30:.1f} GiB; use smaller batches"
            )
        kept = allocations(array for step in steps for array in step.arrays)
        self.nbytes, self.last_use = _BYTES_PER_STEP * (len(steps) + 1) + sum(kept.values()), 0
        self.workspaces: weakref.WeakKeyDictionary[Activations, _Workspace] = weakref.WeakKeyDictionary()

    def _give_own_tensors(
        self, gradients: dict[str, Value], parameters: Collection[str], steps: list[Step]
    ) -> dict[str, Tensor]:
        """A tensor for each gradient alone, so that a step can write it straight into the caller's array."""
        found: dict[str, Tensor] = {}
        for name, gradient in gradients.items():
            order = None if name in parameters else memory_order(gradient)
            step, tensor = step_of(gradient), Tensor.dense(gradient.shape, gradient.dtype, order)
            if step and not isinstance(step, _Received) and same_layout(gradient, tensor):
                tensor = tensor if step.output in found.values() else step.output
            if tensor is not gradient:
                steps.append(_Copy(gradient))
                steps[-1].output = tensor
            found[name], tensor.pinned = tensor, True
        return found


class _Block(Activations):
    """One pass's memory. It also keeps the arrays for results, because fresh pages cost more than most steps."""

    def __init__(self, nbytes: int) -> None:
        super().__init__(nbytes, 0)
        self._results: dict[Hashable, tuple[np.ndarray, Callable[[], object]]] = {}

    def lend(self, place: Hashable, like: Value) -> tuple[np.ndarray, np.ndarray]:
        """An array that nobody can see, and another view of it to hand out, whose end shows when it is free again."""
        array, view = self._results.get(place, (None, None))
        if array is None or view() is not None or not same_layout(array, like):  # type: ignore[misc]
            array = empty_with_layout(like)
        lent = np.asarray(array.data)
        self._results[place] = array, weakref.ref(lent)
        return array, lent


def _fill(target: np.ndarray, source: np.ndarray) -> None:
    if target.nbytes < _THREADED_FROM_BYTES:
        target[...] = source
    else:
        bind_copy(target, source)()


class _Workspace:
    """A plan, bound to one block and to the arrays that lie outside it."""

    def __init__(self, plan: PassPlan, block: Activations) -> None:
        self.outside: dict[Tensor, np.ndarray] = {}
        self.views = ActivationViews(plan.layout, block)
        self.bound: dict[Step, list[Call]] = {}
        self.programs: list[list[Call] | None] = [None, None]

    def use(self, arrays: dict[Tensor, np.ndarray], halves: list[list[Step]]) -> None:
        """Steps are bound again where an array is not the one of the last call."""
        old = self.outside
        moved = {tensor: array for tensor, array in arrays.items() if old.get(tensor) is not array}
        moved = {tensor: array for tensor, array in moved.items() if not _is_same(old.get(tensor), array)}
        if moved:
            old.update(moved)
            self.views.replace(moved)
            for half, steps in enumerate(halves):
                for step in steps:
                    if step in self.bound and any(tensor.root in moved for tensor in (step.output, *step.tensors)):
                        del self.bound[step]
                        self.programs[half] = None

    def run(self, half: int, steps: list[Step]) -> None:
        calls = self.programs[half]
        if calls is None:
            self.bound.update({step: self.views.bind(step) for step in steps if step not in self.bound})
            calls = self.programs[half] = joined([call for step in steps for call in self.bound[step]])
        for call in calls:
            call()


def _is_same(old: np.ndarray | None, new: np.ndarray) -> bool:
    return old is not None and old.ctypes.data == new.ctypes.data


class Pass:
    """A forward pass. It holds the memory that `backward` needs until that has run, or until it is dropped."""

    _block: _Block | None = None

    @np.errstate(all="ignore")
    def __init__(self, plan: PassPlan, arrays: Sequence[np.ndarray], cache: "PassCache") -> None:
        self._plan, self._idle = plan, cache.idle
        self._block = block = cache.borrow(plan.layout.nbytes)
        workspace = plan.workspaces.get(block) or plan.workspaces.setdefault(block, _Workspace(plan, block))
        workspace.use({tensor: arrays[index] for index, tensor in plan.parameters.items()}, plan.halves)
        for index, tensor in plan.inputs.items():
            _fill(workspace.views.array(tensor), arrays[index])
        workspace.run(0, plan.halves[0])
        #: New arrays, in the memory order in which they were computed.
        self.outputs: list[np.ndarray] = []
        for index, output in enumerate(plan.outputs):
            source = workspace.views.array(output)
            if source.nbytes < _THREADED_FROM_BYTES:
                self.outputs.append(source.copy("K"))
            else:
                like = Tensor.dense(source.shape, source.dtype, memory_order(source))
                self.outputs.append(block.lend(("output", index), like)[1])
                _fill(self.outputs[-1], source)
        if not plan.halves[1]:
            self._give_back()

    @np.errstate(all="ignore")
    def backward(self, gradients: Sequence[np.ndarray | None]) -> list[np.ndarray | None]:
        """From a gradient for each output, where None is zero, to that of each wanted input. It works once."""
        plan, block = self._plan, self._block
        if not plan.halves[1]:
            return [None] * len(plan.gradients)
        if block is None:
            raise RuntimeError("backward can follow each forward only once")
        try:
            workspace = plan.workspaces[block]
            lent = {tensor: block.lend(index, tensor) for index, tensor in enumerate(plan.gradients) if tensor}
            workspace.use({tensor: array for tensor, (array, _) in lent.items()}, plan.halves)
            for index, tensor in plan.received.items():
                gradient = gradients[index]
                _fill(workspace.views.array(tensor), np.zeros((), tensor.dtype) if gradient is None else gradient)
            workspace.run(1, plan.halves[1])
        finally:
            self._give_back()
        return [lent[tensor][1] if tensor else None for tensor in plan.gradients]

    def _give_back(self) -> None:
        if self._block is not None:
            block, self._block = self._block, None
            self._idle.append(block)

    __del__ = _give_back


class PassCache:
    """One model's plans, within a budget, and the blocks that none of its passes is using."""

    def __init__(self) -> None:
        # Other threads may be reading this dictionary, so it is replaced and never changed.
        self.plans: dict[Hashable, PassPlan] = {}
        self.idle: list[_Block] = []

    def __reduce__(self) -> tuple[object, ...]:
        return PassCache, ()

    def borrow(self, nbytes: int) -> _Block:
        try:
            block = self.idle.pop()
        except IndexError:
            return _Block(nbytes)
        if block.nbytes >= nbytes:
            return block
        del block
        return _Block(nbytes + nbytes // 4)  # Untouched pages cost nothing.

    def forward(self, name: Hashable, problem: Callable[[], Problem], arrays: Sequence[np.ndarray]) -> Pass:
        """Run the problem that `name` stands for. It is asked for only if there is no plan for such arrays yet."""
        layouts = [(array.shape, array.strides, array.dtype, array.flags.aligned) for array in arrays]
        key = (name, runtime.get_num_threads(), runtime.instruction_set(), *layouts)
        plan = self.plans.get(key)
        if plan is None:
            plan = PassPlan(problem(), arrays)
            older = sorted(self.plans.items(), key=lambda item: -item[1].last_use)
            totals = itertools.accumulate(each.nbytes for _, each in older)
            room = _MOST_PLAN_BYTES - min(plan.nbytes, _MOST_PLAN_BYTES // 2)
            self.plans = dict(
                [*(item for item, total in zip(older, totals, strict=True) if total <= room), (key, plan)]
            )
        plan.last_use = next(_clock)
        return Pass(plan, arrays, self)

"""A stage as traced and fused once, from which the steps for other lengths are copied.

A fused step is copied if it has a `shape_for`, and if all the nodes that went into it are `any_size`. The other nodes
are traced and fused again. Fusion may look at which lengths are one and at how tensors lie in memory, so a template
serves only as long as those stay the same. Its steps are then the ones that tracing everything would give.
"""

import collections
import contextlib
import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from fastconv.graph.copying import MisfitError, Retrace, StepCopy, Transposition, form
from fastconv.graph.fusion import fuse
from fastconv.graph.sizes import Declaration
from fastconv.graph.stages import Pipeline, Stage
from fastconv.graph.structure import Node
from fastconv.graph.tensors import Step, Tensor, Value, memory_order, release
from fastconv.graph.upsampling import enlargements

_MOST_TEMPLATES = 6  # of a stage


def fused_stage(
    pipeline: Pipeline, stage: Stage, arrays: Sequence[np.ndarray]
) -> tuple[list[Value], list[Value], list[Step]]:
    """A stage's inputs, outputs and fused steps, for inputs like `arrays`."""
    dtypes = [input.dtype for input in (pipeline.graph.inputs if stage.is_first else arrays)]
    inputs: list[Value] = [
        array.astype(dtype) if index in stage.static else Tensor.dense(array.shape, dtype, memory_order(array))
        for index, (array, dtype) in enumerate(zip(arrays, dtypes, strict=True))
    ]
    declaration = Declaration(pipeline, inputs) if stage.is_first else None
    forms = list(map(form, inputs))
    templates = [template for template in stage.templates if template.forms == forms]
    # A model that only ever sees one size is spared the making of a template.
    is_reused = stage.latest_size is not None and all(template.is_sound for template in templates)
    is_reused &= not (declaration and declaration.batches)
    for template in templates if is_reused else ():
        try:
            values, copies = template.traced(own := _unmarked(inputs))
        except ValueError:
            continue  # if the lengths are wrong, tracing will name the node
        if declaration:
            declaration.check(values)
        return own, [values[name] for name in stage.outputs], template.fused(values, copies)
    values = declaration.traced() if declaration else stage.traced(inputs)
    results = [values[name] for name in stage.outputs]
    steps = fuse(results, stage.precision)
    if is_reused:
        stage.templates = [Template(stage, values, steps), *stage.templates][:_MOST_TEMPLATES]
    return inputs, results, steps


def _unmarked(inputs: Sequence[Value]) -> list[Value]:
    """The same inputs, without what tracing notes on them."""
    return [Tensor(value.shape, value.dtype, value.strides) if isinstance(value, Tensor) else value for value in inputs]


class Template:
    """Made from a stage's `values` and their fused `steps`, before those are chained or given places."""

    def __init__(self, stage: Stage, values: dict[str, Value], steps: Sequence[Step]) -> None:
        self._inputs, self._precision = stage.inputs, stage.precision
        self._constants: dict[Any, Any] = {**stage.constants, None: None}
        self._program: list[Retrace | StepCopy | Transposition] = []
        keys: dict[Tensor, Hashable] = {}
        known: dict[Hashable, Any] = {}
        read, traced = list(stage.outputs), set[str]()
        for node, sources in _Selection(stage, values, steps).program():
            if sources is not None:
                (name,) = filter(None, node.outputs)
                self._add_copy(values[name], name, collections.ChainMap(keys, sources))
                read += sources.values()
                continue
            traced.update(node.outputs)
            if not (self._program and isinstance(run := self._program[-1], Retrace)):
                self._program.append(run := Retrace(known))
            run.add(node, values, stage.constants)
        #: The values that the nodes which are traced again hand on.
        self._read = [name for name in dict.fromkeys(read) if name in traced]
        self._enlargements = {
            name: enlargements(value) for name in traced if isinstance(value := values.get(name), Tensor)
        }
        inputs = [values[name] for name in stage.inputs]
        self.forms = list(map(form, inputs))
        #: It gives these very steps again. It may not, if a node looks at the step that computes its input.
        self.is_sound = False
        with contextlib.suppress(ValueError):
            again = self.fused(*self.traced(_unmarked(inputs)))
            self.is_sound = _summary(again) == _summary(steps)
            release(again)

    def _add_copy(self, value: Any, name: str | None, keys: collections.ChainMap[Tensor, Any]) -> Hashable:
        """Add what makes a value from those that have `keys`, and return its own key."""
        if not isinstance(value, Tensor):
            self._constants[id(value)] = value
            return id(value)
        if name is None and value in keys:
            return keys[value]
        key = name or (len(keys.maps[0]),)
        if name is None:
            keys[value] = key
        if value.transposition is not None:
            self._program.append(Transposition(self._add_copy(value.parent, None, keys), value.transposition, key))
            return key
        assert value.step is not None
        sources = [self._add_copy(source, None, keys) for source in value.step.inputs]
        self._program.append(StepCopy(value, [*sources, key]))
        return key

    def traced(self, inputs: Sequence[Value]) -> tuple[dict[str, Value], list[Step]]:
        """The values that were not fused away, by name, and the steps that were copied."""
        values = {**self._constants, **dict(zip(self._inputs, inputs, strict=True))}
        copies: list[Step] = []
        for entry in self._program:
            entry(values, copies)
        # A Resize may repeat pixels at some sizes only, and a copied convolution would not take that in.
        if not all(enlargements(values[name]) <= known for name, known in self._enlargements.items()):
            raise MisfitError
        return values, copies

    def fused(self, values: dict[str, Value], copies: list[Step]) -> list[Step]:
        """All the steps in order, given what `traced` returned."""
        others = fuse([values[name] for name in self._read if isinstance(values[name], Tensor)], self._precision)
        for step in copies:
            step.output.step = step
        return sorted([*copies, *others], key=operator.attrgetter("number"))


def _summary(steps: Sequence[Step]) -> collections.Counter[Hashable]:
    return collections.Counter(
        (step.operation, *step.names, *[(tensor.shape, tensor.strides) for tensor in (step.output, *step.tensors)])
        for step in steps
    )


class _Selection:
    """Finds the values that can be copied."""

    def __init__(self, stage: Stage, values: dict[str, Value], steps: Sequence[Step]) -> None:
        self.stage, self.values = stage, values
        self.writers = {name: node for node in stage.nodes for name in node.outputs}
        roots = {step.output for step in steps}
        roots.update(value for name in stage.inputs if isinstance(value := values[name], Tensor))
        self.stored = {value for value in values.values() if isinstance(value, Tensor) and value.root in roots}
        # Whether numbers that follow from the lengths can be fused into the step before may depend on their values.
        self.open = {
            values[name].root  # type: ignore[union-attr]
            for node in stage.nodes
            if any(self._is_computed_operand(node, name) for name in node.inputs if name)
            for name in node.inputs
            if isinstance(values.get(name), Tensor)
        }

    def _is_computed_operand(self, node: Node, name: str) -> bool:
        is_array = not isinstance(self.values[name], Tensor)
        return is_array and name not in self.stage.constants and name not in node.static

    def program(self) -> Iterator[tuple[Node, dict[Tensor, str] | None]]:
        """The nodes that are needed, in order. One whose output is copied comes with the values that it reads."""
        wanted, found = set(self.stage.outputs), []
        for node in reversed(self.stage.nodes):
            if not wanted.isdisjoint(node.outputs):
                sources = self._sources(node)
                wanted.update(filter(None, node.inputs if sources is None else sources.values()))
                found.append((node, sources))
        return reversed(found)

    def _sources(self, node: Node) -> dict[Tensor, str] | None:
        result = self.values.get(node.outputs[0])
        if any(node.outputs[1:]) or not isinstance(result, Tensor) or result not in self.stored or result in self.open:
            return None
        if any(self.values.get(name) is result for name in node.inputs) or not (read := self._read_for(result)):
            return None
        sources: dict[Tensor, str] = {}
        waiting, seen = [node], {""}
        while waiting:
            node = waiting.pop()
            if not node.any_size:
                return None
            for name in set(node.inputs).difference(seen):
                seen.add(name)
                value = self.values[name]
                if isinstance(value, Tensor) and value in read:
                    if sources.setdefault(value, name) != name:
                        return None
                elif isinstance(value, Tensor) and name in self.writers:
                    waiting.append(self.writers[name])
                elif name not in self.stage.constants:
                    return None
        return sources if len(sources) == len(read) else None

    def _read_for(self, result: Tensor) -> set[Tensor] | None:
        """The nearest stored values that lead to `result`, if all that lies between can be copied."""
        found, waiting = set(), [result]
        while waiting:
            tensor = waiting.pop()
            if tensor is not result and tensor in self.stored:
                found.add(tensor)
            elif tensor.parent is not None and tensor.transposition is not None:
                waiting.append(tensor.parent)
            elif tensor.step is not None and _can_be_copied(tensor.step):
                waiting += tensor.step.tensors
            else:
                return None
        return found


def _can_be_copied(step: Step) -> bool:
    try:
        return step.shape_for(*step.inputs) == step.output.shape
    except ValueError:
        return False

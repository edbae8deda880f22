"""Hold a call to the lengths that a model declares, since its exporter may have built them into any node."""

from collections.abc import Sequence

from fastconv._core.geometry import Shape
from fastconv.graph.stages import Pipeline
from fastconv.graph.structure import Input, Node
from fastconv.graph.tensors import Tensor, Value


class Declaration:
    """Checks a call's inputs. A declared length may differ only along a freed axis, or a batch that nothing fixes."""

    def __init__(self, pipeline: Pipeline, inputs: Sequence[Value]) -> None:
        self.pipeline, self.inputs, self.declared = pipeline, inputs, list(inputs)
        #: The inputs whose batch is not the declared one.
        self.batches: list[tuple[Input, Value]] = []
        for index, (input, value) in enumerate(zip(pipeline.graph.inputs, inputs, strict=True)):
            if input.shape is None:
                continue
            shape = [length or actual for length, actual in zip(input.shape, value.shape, strict=True)]
            changed = {axis for axis, length in enumerate(shape) if length != value.shape[axis]}
            fixed = changed - pipeline.graph.free_axes.get(input.name, set())
            if fixed == {0} and value.ndim > 1 and isinstance(value, Tensor):
                self.batches.append((input, value))
            elif fixed:
                raise _refusal(input, value, sorted(fixed))
            if changed and isinstance(value, Tensor):
                self.declared[index] = Tensor.dense(shape, value.dtype)
        self.differs = any(first is not second for first, second in zip(inputs, self.declared, strict=True))

    def traced(self) -> dict[str, Value]:
        """The values of the first stage."""
        try:
            values = self.pipeline.stages[0].traced(self.inputs)
        except ValueError as error:
            if not self.differs:
                raise
            raise ValueError(f"{error}; the model declares inputs of shape {_shapes(self.declared)}") from error
        self.check(values)
        return values

    def check(self, values: dict[str, Value]) -> None:
        """Refuse lengths that some node has built in. Only `batches` need the values that fusion removes."""
        nodes, constants = self.pipeline.stages[0].nodes, self.pipeline.graph.constants
        sized = [node for node in nodes if node.sized and node.inputs[-1] in constants] if self.differs else []
        expected = self._expected_shapes() if sized or self.batches else {}
        for node in sized:
            names = node.inputs[0], node.outputs[0]
            now, then = [values[name].shape for name in names], [expected[name] for name in names]
            keeps_batch = now[0][:1] == now[1][:1] and then[0][:1] == then[1][:1]
            if now != then and not (keeps_batch and now[0][1:] == then[0][1:]):
                raise ValueError(
                    f"{node.kind} {node.name!r} has sizes built in for inputs of shape {_shapes(self.declared)}; "
                    f"export the model with dynamic axes to run it on {_shapes(self.inputs)}"
                )
        for input, value in self.batches:
            if last := _loses_batch(nodes, input.name, values, expected):
                raise _refusal(input, value, [0], f", and {last.kind} {last.name!r} does not keep axis 0 as a batch")
            if last := self.pipeline.split_at:
                raise _refusal(input, value, [0], f", and {last.kind} {last.name!r} may not keep axis 0 as a batch")

    def _expected_shapes(self) -> dict[str, Shape]:
        key = tuple([(value.shape, isinstance(value, Tensor) or value.tobytes()) for value in self.declared])
        known, shapes = self.pipeline.declared
        if key != known:
            shapes = {name: value.shape for name, value in self.pipeline.stages[0].traced(self.declared).items()}
            self.pipeline.declared = key, shapes
        return shapes


def _loses_batch(nodes: Sequence[Node], name: str, now: dict[str, Value], then: dict[str, Shape]) -> Node | None:
    """The first node that reads what follows from an input, and whose result does not grow with that input's batch."""
    batched, given, declared = {name}, now[name].shape[0], then[name][0]
    for node in nodes:
        if node.measures or batched.isdisjoint(node.inputs):
            continue
        for output in filter(None, node.outputs):
            if not (now[output].ndim and then[output]):
                return node
            if now[output].shape[0] * declared != then[output][0] * given:
                return node
            batched.add(output)
    return None


def _refusal(input: Input, value: Value, axes: list[int], reason: str = "") -> ValueError:
    return ValueError(
        f"{input.name} is declared with shape {input.describe_shape()}{reason}; got {value.shape}. Export the model "
        f"with dynamic axes or, if none of its nodes depends on those lengths, load it with free_axes={axes}"
    )


def _shapes(values: Sequence[Value]) -> str:
    return ", ".join(str(value.shape) for value in values)

"""Hold a call to the lengths that a model declares, since its exporter may have built them into any node."""

from collections.abc import Sequence

from fastconv.graph.stages import Pipeline
from fastconv.graph.structure import Input, Node
from fastconv.graph.tensors import Tensor, Value


def traced_as_declared(pipeline: Pipeline, inputs: Sequence[Value]) -> dict[str, Value]:
    """Trace the first stage. A declared length may differ only along a freed axis or a batch that nothing fixes."""
    graph, stage = pipeline.graph, pipeline.stages[0]
    declared, batches = list(inputs), []
    for index, (input, value) in enumerate(zip(graph.inputs, inputs, strict=True)):
        if input.shape is None:
            continue
        shape = [length or actual for length, actual in zip(input.shape, value.shape, strict=True)]
        changed = {axis for axis, length in enumerate(shape) if length != value.shape[axis]}
        fixed = changed - graph.free_axes.get(input.name, set())
        if fixed == {0} and value.ndim > 1 and isinstance(value, Tensor):
            batches.append((input, value))
        elif fixed:
            raise _refusal(input, value, sorted(fixed))
        if changed and isinstance(value, Tensor):
            declared[index] = Tensor.dense(shape, value.dtype)
    if all(first is second for first, second in zip(inputs, declared, strict=True)):
        return stage.traced(inputs)
    try:
        values = stage.traced(inputs)
    except ValueError as error:
        raise ValueError(f"{error}; the model declares inputs of shape {_shapes(declared)}") from error
    sized = [node for node in stage.nodes if node.sized and node.inputs[-1] in graph.constants]
    expected = stage.traced(declared) if sized or batches else {}
    for node in sized:
        now, then = ([found[node.inputs[0]].shape, found[node.outputs[0]].shape] for found in (values, expected))
        keeps_batch = now[0][:1] == now[1][:1] and then[0][:1] == then[1][:1]
        if now != then and not (keeps_batch and now[0][1:] == then[0][1:]):
            raise ValueError(
                f"{node.kind} {node.name!r} has sizes built in for inputs of shape {_shapes(declared)}; export the "
                f"model with dynamic axes to run it on {_shapes(inputs)}"
            )
    for input, value in batches:
        if last := _loses_batch(stage.nodes, input.name, values, expected):
            raise _refusal(input, value, [0], f", and {last.kind} {last.name!r} does not keep axis 0 as a batch")
        if last := pipeline.split_at:
            raise _refusal(input, value, [0], f", and {last.kind} {last.name!r} may not keep axis 0 as a batch")
    return values


def _loses_batch(nodes: Sequence[Node], name: str, now: dict[str, Value], then: dict[str, Value]) -> Node | None:
    """The first node that reads what follows from an input, and whose result does not grow with that input's batch."""
    batched, given, declared = {name}, now[name].shape[0], then[name].shape[0]
    for node in nodes:
        if node.measures or batched.isdisjoint(node.inputs):
            continue
        for output in filter(None, node.outputs):
            if not (now[output].ndim and then[output].ndim):
                return node
            if now[output].shape[0] * declared != then[output].shape[0] * given:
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

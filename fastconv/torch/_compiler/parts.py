"""A run of calls that fastconv computes as one graph: frozen, or on the weights where they lie, with gradients."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from fastconv._core.caches import cached_property
from fastconv.graph import Network, operators
from fastconv.graph.differentiation import Pass, PassCache, Problem
from fastconv.graph.structure import Graph, Input, Node, trace
from fastconv.graph.tracing import traced_graph
from fastconv.torch._bridge import as_numpy, in_order, is_plain, needs_pytorch, on_pytorch_threads
from fastconv.torch._compiler.calls import (
    Translation,
    as_input,
    example,
    is_number,
    is_weight,
    memory_order,
)
from fastconv.torch._compiler.freezing import Freezer
from fastconv.torch._compiler.registry import OPERATORS


class Part:
    """Takes the values of `weights` and of `data`, and gives those of `outputs`. Its `operators` are no views."""

    def __init__(
        self, members: dict[fx.Node, Translation], outputs: list[fx.Node], operators: list[fx.Node], precision: str
    ) -> None:
        self._precision = precision
        self._members, self.outputs, self.operators = members, outputs, operators
        sources = {source: None for call in members for source in call.all_input_nodes if source not in members}
        updates = {source: name for member in members.values() for source, name in member.updated.items()}
        self.weights = [source for source in sources if is_weight(source) and source not in updates]
        self.data = [source for source in sources if not is_weight(source) or source in updates]
        self._inputs = [*self.weights, *self.data]
        self._are_numbers = list(map(is_number, self._inputs))
        self._parameters = [source.name for source in sources if isinstance(example(source), torch.nn.Parameter)]
        #: The places among the inputs of those that it updates. Their new values follow the outputs.
        self._updated = list(map(self._inputs.index, updates))
        self.results = [*(call.name for call in outputs), *updates.values()]
        self._orders = list(map(memory_order, outputs))
        self._freezer, self._passes = Freezer(self._network), PassCache()
        #: Why PyTorch ran the latest call, if it did.
        self.refusal = ""
        #: What the latest call read to see whether the weights had changed.
        self.compared_bytes = 0

    def run(self, weights: Sequence[Tensor], data: Sequence[Any]) -> Sequence[Tensor]:
        inputs, self.refusal, self.compared_bytes = (*weights, *data), "", 0
        try:
            if needs_pytorch():
                raise ValueError("autocast, a transform or a tracer is at work")
            if torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in inputs):
                return _Differentiated.apply(self, *inputs)
            return on_pytorch_threads(self._infer, weights, inputs)
        except ValueError as error:
            self.refusal = str(error)
        return self._eager(*inputs)

    def _infer(self, weights: Sequence[Tensor], inputs: Sequence[Any]) -> list[Tensor]:
        frozen = self._freezer.current(weights)
        if frozen is None:
            return self.deliver(inputs, self.forward(inputs, [False] * len(inputs)).outputs)
        (snapshot, network), count = frozen, len(weights)
        self.compared_bytes = snapshot.compared_bytes
        results = network(*map(_as_array, inputs[count:], self._are_numbers[count:]))
        arrays = list(results) if isinstance(results, tuple) else [results]
        for index, order in enumerate(self._orders):
            arrays[index] = arrays[index].transpose(sorted(range(len(order)), key=order.__getitem__))
        return self.deliver(inputs, arrays)

    def _network(self, weights: Sequence[np.ndarray]) -> Network:
        nodes, results = [node for node, _ in self._members.values()], self.results.copy()
        # Networks give arrays in C order, so each output is transposed into PyTorch's memory order and back.
        for index, (call, order) in enumerate(zip(self.outputs, self._orders, strict=True)):
            name = results[index] = f"{call.name} in order"
            attributes = {"order": order}
            nodes.append(Node(name, "transpose", operators.transpose, [call.name], [name], attributes, any_size=True))
        constants = {call.name: array for call, array in zip(self.weights, weights, strict=True)}
        return Network(Graph(nodes, constants, list(map(as_input, self.data)), results, precision=self._precision))

    def deliver(self, inputs: Sequence[Any], results: Sequence[np.ndarray]) -> list[Tensor]:
        """Write the updates, and return the outputs with PyTorch's strides."""
        for place, values in zip(self._updated, results[len(self.outputs) :], strict=True):
            inputs[place].data.copy_(torch.from_numpy(values))  # As in eager mode, its version stays.
        return [torch.from_numpy(in_order(array, order)) for array, order in zip(results, self._orders, strict=False)]

    def forward(self, inputs: Sequence[Any], needs: Sequence[bool]) -> Pass:
        """Its backward pass gives a gradient for each input that `needs` one."""
        pairs = list(zip(inputs, self._are_numbers, strict=True))
        numbers = tuple([value for value, is_number in pairs if is_number])
        arrays = [_as_array(value, False) for value, is_number in pairs if not is_number]
        problem = functools.partial(self._problem, numbers, arrays, needs)
        return self._passes.forward((numbers, *needs), problem, arrays)

    def _problem(self, numbers: Sequence[Any], arrays: Sequence[np.ndarray], needs: Sequence[bool]) -> Problem:
        """Gradients have rules for single operators, so the calls are traced into those, for these very sizes."""
        tensor_names = [call.name for call in self._inputs if not is_number(call)]
        number_names = [call.name for call in self._inputs if is_number(call)]

        def compute(*symbols: object) -> list[Any]:
            values = dict(zip(tensor_names + number_names, [*symbols, *map(np.asarray, numbers)], strict=True))
            trace([node for node, _ in self._members.values()], values)
            return [values[name] for name in self.results]

        inputs = [Input(name, array.dtype, array.shape) for name, array in zip(tensor_names, arrays, strict=True)]
        wanted = [call.name for call, needed in zip(self._inputs, needs, strict=True) if needed]
        graph = traced_graph(compute, inputs)
        graph.precision = self._precision
        return Problem(graph, self._parameters, wanted)

    @cached_property
    def reaches(self) -> list[set[int]]:
        """For each output, the places of the inputs that its gradient goes to."""
        # Dynamo does not always trace again when a parameter is unfrozen, so its examples cannot tell.
        found = {call: {place} for place, call in enumerate(self._inputs)}
        for call, (node, _) in self._members.items():
            # A view takes no values from its other arguments.
            count = 0 if node.kind == "detach" else 1 if OPERATORS[node.kind].views else None
            sources = [source for source in call.all_input_nodes if not is_number(source)]
            found[call] = set().union(*(found[source] for source in sources[:count]))
        return [found[call] for call in self.outputs]

    def their_backward(self, inputs: Sequence[Any], needs: Sequence[bool], gradients: Sequence[Tensor | None]) -> Any:
        """The gradients that are needed, in operators that PyTorch can differentiate again or batch."""
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            # Aliases, because one input may have been computed from another; and copies, which calls may change.
            aliases = [value.view_as(value) if needed else value for value, needed in zip(inputs, needs, strict=True)]
            outputs = self._eager(*(value.clone() if isinstance(value, Tensor) else value for value in aliases))
        pairs = [pair for pair in zip(outputs, gradients, strict=True) if pair[1] is not None]
        (outputs, gradients), wanted = zip(*pairs, strict=True), list(itertools.compress(aliases, needs))
        return torch.autograd.grad(outputs, wanted, gradients, create_graph=create_graph, allow_unused=True)

    @cached_property
    def _eager(self) -> Callable[..., Sequence[Tensor]]:
        graph = fx.Graph()
        copies = {call: graph.placeholder(call.name) for call in self._inputs}
        for call in self._members:
            copies[call] = graph.node_copy(call, copies.__getitem__)
        graph.output([copies[call] for call in self.outputs])
        return fx.GraphModule({}, graph).forward


def _as_array(value: Any, is_number: bool) -> np.ndarray:
    if is_number:
        return np.asarray(value)
    if not is_plain(value):
        raise ValueError("an input is not a plain tensor")
    return as_numpy(value)


def _versions(inputs: Sequence[Any]) -> list[int]:
    return [value._version for value in inputs if type(value) is torch.nn.Parameter and not value.is_inference()]


class _Differentiated(torch.autograd.Function):
    """A part as one node of PyTorch's autograd."""

    @staticmethod
    def forward(ctx: Any, part: Part, *inputs: Any) -> tuple[Tensor, ...]:
        needs = ctx.needs_input_grad[1:]
        ctx.part, ctx.done = part, on_pytorch_threads(part.forward, inputs, needs)
        outputs, ctx.done.outputs = on_pytorch_threads(part.deliver, inputs, ctx.done.outputs), []
        # The pass has copies of all but the parameters. The tensors are saved only in case it must be made again.
        ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in inputs))
        ctx.numbers = [None if isinstance(value, Tensor) else value for value in inputs]
        ctx.parameters = [value for value in inputs if type(value) is torch.nn.Parameter]
        ctx.versions = _versions(ctx.parameters)
        ctx.set_materialize_grads(False)
        are_constant = [not any(map(needs.__getitem__, places)) for places in part.reaches]
        ctx.mark_non_differentiable(*itertools.compress(outputs, are_constant))
        return tuple(outputs)

    @staticmethod
    @torch._disable_dynamo  # A compiled training step would otherwise be traced into this.
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        part, needs, done, ctx.done = ctx.part, ctx.needs_input_grad[1:], ctx.done, None
        given = {index: gradient for index, gradient in enumerate(gradients) if gradient is not None}
        if not given:
            return (None,) * (1 + len(needs))
        is_plain_pass = not (torch.is_grad_enabled() or needs_pytorch())
        is_ours = is_plain_pass and all(is_plain(each) and torch._C._has_storage(each) for each in given.values())
        if done is None or not is_ours or _versions(ctx.parameters) != ctx.versions:
            # PyTorch raises its usual errors here, if the graph was not retained or a tensor has changed.
            pairs = zip(ctx.saved_tensors, ctx.numbers, strict=True)
            inputs, done = [number if tensor is None else tensor for tensor, number in pairs], None
        if is_ours:
            done = done or on_pytorch_threads(part.forward, inputs, needs)
            arrays = [as_numpy(given[index]) if index in given else None for index in range(len(part.results))]
            results = on_pytorch_threads(done.backward, arrays)
            found = iter([None if array is None else torch.from_numpy(array) for array in results])
        else:
            found = iter(part.their_backward(inputs, needs, gradients))
        # A weight that only unused outputs depend on gets no gradient, and so no decay.
        reached = set().union(*(part.reaches[index] for index in given))
        placed = [next(found) if needed else None for needed in needs]
        return None, *(gradient if place in reached else None for place, gradient in enumerate(placed))

"""A run of calls that fastconv computes as one graph."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from fastconv._core.caches import cached_property
from fastconv.graph import Network
from fastconv.graph.structure import Graph, Node
from fastconv.graph.tensors import transpose
from fastconv.torch._bridge import as_numpy, is_plain, needs_pytorch, on_pytorch_threads
from fastconv.torch._compiler.calls import as_input, example, is_number, is_weight, memory_order
from fastconv.torch._compiler.snapshots import Snapshot


class _Frozen:
    """A part's network for one set of weights, which are its constants."""

    def __init__(self, part: "Part", weights: Sequence[Tensor]) -> None:
        self.snapshot = Snapshot(weights)
        constants = {call.name: array for call, array in zip(part.weights, self.snapshot.arrays, strict=True)}
        self.network = Network(Graph(part.nodes, constants, list(map(as_input, part.data)), part.results))


class Part:
    """Takes the values of `weights` and of `data`, and gives those of `outputs`. Its `operators` are no views."""

    def __init__(self, members: dict[fx.Node, Node], outputs: list[fx.Node], operators: list[fx.Node]) -> None:
        self.members, self.outputs, self.operators = list(members), outputs, operators
        sources = {source: None for call in members for source in call.all_input_nodes if source not in members}
        self.weights = [source for source in sources if is_weight(source)]
        self.data = [source for source in sources if not is_weight(source)]
        self._are_numbers = list(map(is_number, self.data))
        # Networks give arrays in C order, so each result is transposed into PyTorch's memory order and back.
        orders = list(map(memory_order, outputs))
        self._inverses = [np.argsort(order).tolist() for order in orders]
        self.results = [f"{call.name} in order" for call in outputs]
        self.nodes = list(members.values())
        for call, name, order in zip(outputs, self.results, orders, strict=True):
            self.nodes.append(Node(name, "transpose", transpose, [call.name], [name], {"order": order}, any_size=True))
        # One graph serves all modules of a class. They are told apart by a parameter's storage.
        parameters = [isinstance(example(call), torch.nn.Parameter) for call in self.weights]
        self._parameter = parameters.index(True) if any(parameters) else None
        self._frozen: weakref.WeakKeyDictionary[object, _Frozen] = weakref.WeakKeyDictionary()
        #: Why PyTorch ran the latest call, if it did.
        self.refusal = ""
        #: What the latest call read to see whether the weights had changed.
        self.compared_bytes = 0

    def run(self, weights: Sequence[Tensor], data: Sequence[Any]) -> Sequence[Tensor]:
        try:
            if needs_pytorch():
                raise ValueError("autocast, a transform or a tracer is at work")
            arrays = list(map(_as_array, data, self._are_numbers))
            results = on_pytorch_threads(self._network(weights), *arrays)
        except ValueError as error:
            self.refusal = str(error)
        else:
            self.refusal = ""
            pairs = zip(results if isinstance(results, tuple) else [results], self._inverses, strict=True)
            return [torch.from_numpy(array.transpose(inverse)) for array, inverse in pairs]
        return self._eager(*weights, *data)

    def _network(self, weights: Sequence[Tensor]) -> Network:
        owner = self if self._parameter is None else weights[self._parameter].untyped_storage()
        frozen = self._frozen.get(owner)
        if frozen is None or not frozen.snapshot.equals(weights):
            if not all(map(is_plain, weights)):
                raise ValueError("a weight is not a plain tensor")
            frozen = self._frozen[owner] = _Frozen(self, weights)
        self.compared_bytes = frozen.snapshot.compared_bytes
        return frozen.network

    @cached_property
    def _eager(self) -> Callable[..., Sequence[Tensor]]:
        graph = fx.Graph()
        copies = {call: graph.placeholder(call.name) for call in (*self.weights, *self.data)}
        for call in self.members:
            copies[call] = graph.node_copy(call, copies.__getitem__)
        graph.output([copies[call] for call in self.outputs])
        return fx.GraphModule({}, graph).forward


def _as_array(value: Any, is_number: bool) -> np.ndarray:
    if is_number:
        return np.asarray(value)
    if not is_plain(value):
        raise ValueError("an input is not a plain tensor")
    return as_numpy(value)

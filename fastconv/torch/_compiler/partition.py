"""Cut a captured graph into parts for fastconv, and the calls between them that stay with PyTorch.

Calls keep their order, except that one which shares no memory with the open part goes ahead of it. A part gives only
new tensors, with PyTorch's strides, and PyTorch makes any view of them that is needed outside. So tensors share
memory exactly as in eager mode, whatever writes to them later.
"""

import collections
import contextlib

import torch
from torch import fx
from torch.nn import functional

from fastconv.torch import _functions
from fastconv.torch._compiler.calls import (
    Translation,
    example,
    example_tensors,
    is_input,
    is_number,
    is_plain_example,
    is_weight,
    leftover,
    needs_gradient,
    picks_result,
    title,
    translated,
)
from fastconv.torch._compiler.parts import Part
from fastconv.torch._compiler.registry import OPERATORS, name_of
from fastconv.torch._compiler.report import Leftover

# After one of these, the example of a tensor no longer tells what it was before.
# fmt: off
_RESHAPE_IN_PLACE = frozenset([
    "as_strided_", "detach_", "requires_grad_", "resize_", "resize_as_", "set_", "squeeze_", "swapaxes_", "swapdims_",
    "t_", "transpose_", "unsqueeze_",
])
# fmt: on
# Dynamo has answered these while tracing, and leaves the calls behind.
_QUESTIONS = ("getattr", "_are_functorch_transforms_active")
_HOOKS = ("register_hook", "retain_grad")
_MAKERS = {f"new_{name}": getattr(torch, name) for name in ("empty", "zeros", "ones", "full")}
_SINGLE_LAYERS = {
    getattr(functional, name): function
    for name, function in vars(_functions).items()
    if name.endswith(("1d", "2d", "3d"))
}


class _Memory:
    """Which calls' results share memory, and which of those are still to be read."""

    def __init__(self, graph: fx.Graph) -> None:
        self._places = {call: place for place, call in enumerate(graph.nodes)}
        self.storages: dict[fx.Node, set[int]] = {}
        self._sharers: dict[int, list[fx.Node]] = collections.defaultdict(list)
        #: The places of the calls that may have any effect, such as turning gradients off.
        self._barriers = [self._places[call] for call in graph.nodes if _is_barrier(call)]
        renamed: dict[int, int] = {}
        for call in graph.nodes:
            found = set()
            for tensor in example_tensors(call):
                with contextlib.suppress(NotImplementedError, RuntimeError):  # a sparse or batched tensor has none
                    found.add(tensor.untyped_storage()._cdata)
            if _is_idle_dropout(call):  # It returns its input, though its example is a copy.
                renamed.update(zip(found, self.storages[call.all_input_nodes[0]], strict=False))
            self.storages[call] = {renamed.get(storage, storage) for storage in found}
            for storage in self.storages[call]:
                self._sharers[storage].append(call)

    def read_by(self, call: fx.Node) -> set[int]:
        return {storage for source in call.all_input_nodes for storage in self.storages[source]}

    def is_new(self, call: fx.Node) -> bool:
        return self.storages[call].isdisjoint(self.read_by(call))

    def is_given(self, call: fx.Node) -> bool:
        """Whether its result lies in an input of the graph."""
        return any(is_input(self._sharers[storage][0]) for storage in self.storages[call])

    def make_functional(self, call: fx.Node) -> None:
        """Let all that follows an in-place call read its result, or raise `ValueError` if a reader would miss it."""
        place, target = self._places[call], call.all_input_nodes[0]
        earlier = [other for key in self.storages[call] for other in self._sharers[key] if self._places[other] < place]
        is_read = any(self._places[user] > place for other in earlier if other is not target for user in other.users)
        is_apart = any(self._places[earlier[0]] < barrier < place for barrier in self._barriers)
        if is_read or is_apart or self.is_given(call) or self.storages[target] != self.storages[call]:
            raise ValueError("it changes a tensor that is shared")
        target.replace_all_uses_with(call, lambda user: self._places[user] > place)


def _is_barrier(call: fx.Node) -> bool:
    return call.op.startswith("call") and not (example_tensors(call) or is_number(call))


def _is_idle_dropout(call: fx.Node) -> bool:
    if not (name_of(call) or "").startswith("dropout"):
        return False
    arguments: dict[str, object] = dict(zip(("input", "p", "training"), call.args, strict=False), **call.kwargs)
    return arguments.get("training") is False or arguments.get("p") == 0


def _shows_gradient(call: fx.Node) -> bool:
    """Whether the caller or a hook may ask for its gradient, which must then pass through PyTorch whole."""
    return needs_gradient(call) and any(user.op == "output" or title(user) in _HOOKS for user in call.users)


def _loosen(graph: fx.Graph) -> None:
    """Rewrite calls that would cut the graph without needing any tensor's values."""
    for call in graph.nodes:
        if call.op == "call_function" and title(call) in _QUESTIONS and not call.users:
            graph.erase_node(call)
        elif call.op == "call_method" and call.target in _MAKERS and is_plain_example(example(call)):
            call.op, call.target, call.args = "call_function", _MAKERS[call.target], call.args[1:]
            call.kwargs = {**call.kwargs, "dtype": example(call).dtype, "device": example(call).device}


class Partition:
    """`program` lists what to run in turn: calls for PyTorch, and parts."""

    def __init__(self, graph: fx.Graph, precision: str) -> None:
        self._precision = precision
        self.program: list[fx.Node | Part] = []
        self.left: list[Leftover] = []
        #: Views that parts make for themselves. PyTorch makes them too, if it needs them.
        self.views: set[fx.Node] = set()
        _loosen(graph)
        self._memory = _Memory(graph)
        self._refusal = next((title(call) for call in graph.nodes if title(call) in _RESHAPE_IN_PLACE), None)
        self._weights = set(filter(is_weight, graph.nodes))
        computed = [tensor for call in graph.nodes if not is_input(call) for tensor in example_tensors(call)]
        self._learns = any(tensor.grad_fn is not None for tensor in computed)
        self._begin()
        for call in graph.nodes:
            if call.op.startswith("call") and not is_number(call) and not _is_barrier(call):
                if self._must_follow_part(call):
                    self._close()
                try:
                    self._add(call, self._translated(call))
                    continue
                except ValueError as error:
                    self._note(call, str(error))
            self._leave(call)

    def _begin(self) -> None:
        self._members: dict[fx.Node, Translation] = {}
        #: What follows from weights alone.
        self._constants = set(self._weights)
        #: The members whose results PyTorch has only after the part has run, and the memory that they read.
        self._late: set[fx.Node] = set()
        self._read: set[int] = set()
        #: The memory that the part updates when it ends.
        self._updated: set[int] = set()

    def _must_follow_part(self, call: fx.Node) -> bool:
        if not self._updated.isdisjoint(self._memory.read_by(call)):
            return True
        return any(source in self._late and _shows_gradient(source) for source in call.all_input_nodes)

    def _translated(self, call: fx.Node) -> Translation:
        if self._refusal:
            raise ValueError(f"the graph calls {self._refusal}")
        translation = translated(call, self._constants, self._learns)
        if not self._memory.is_new(call):
            if OPERATORS[translation.node.kind].views:
                self.views.add(call)
            else:
                self._memory.make_functional(call)
        return translation

    def _add(self, call: fx.Node, translation: Translation) -> None:
        sources = [source for source in call.all_input_nodes if not is_number(source)]
        is_constant = self._constants.issuperset(sources)
        if call in self.views and self._late.isdisjoint(sources):
            self.program.append(call)
            if not is_constant or _shows_gradient(call):
                return
        else:
            self._late.add(call)
            self._read |= self._memory.read_by(call)
        self._members[call] = translation
        self._updated.update(*(self._memory.storages[source] for source in translation.updated))
        if is_constant:
            self._constants.add(call)

    def _note(self, call: fx.Node, reason: str) -> None:
        is_view = name_of(call) in OPERATORS and OPERATORS[name_of(call) or ""].views and not self._memory.is_new(call)
        if not (is_view or picks_result(call)):
            self.left.append(leftover(call, reason))

    def _leave(self, call: fx.Node) -> None:
        memory = self._memory
        # Two inputs that were apart when the graph was traced may share memory at a later call.
        may_change_input = memory.is_given(call) and any(part.is_floating_point() for part in example_tensors(call))
        if (
            call.op == "output"
            or _is_barrier(call)
            or (may_change_input and not is_input(call))
            or not self._late.isdisjoint(call.all_input_nodes)
            or not self._read.isdisjoint(memory.read_by(call))
        ):
            self._close()
        self.program.append(call)
        if call.op == "call_function":
            call.target = _SINGLE_LAYERS.get(call.target, call.target)

    def _close(self) -> None:
        members, late = self._members, [call for call in self._members if call in self._late]
        if any(OPERATORS[node.kind].is_heavy for node, _ in members.values()):
            wanted: set[fx.Node] = set()
            for call in reversed(late):
                if any(user not in members or (user in wanted and user in self.views) for user in call.users):
                    wanted.add(call)
            outputs = [call for call in late if call in wanted and call not in self.views]
            if outputs or self._updated:
                operators = [call for call in late if call not in self.views]
                self.program.append(Part(members, outputs, operators, self._precision))
            self.program += [call for call in late if call in wanted and call in self.views]
        else:
            self.program += late
            for call in late:
                self._note(call, "it has no layer beside it")
        self._begin()

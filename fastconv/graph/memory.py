"""Give every tensor a place in one block of memory, and reuse places as soon as they are free."""

import bisect
import collections
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastconv._core.pages import Arena, whole_lines
from fastconv.graph.chains import Chain
from fastconv.graph.convolutions import Convolve
from fastconv.graph.movement import Concatenation
from fastconv.graph.tensors import Step, Tensor, Value, memory_order, same_layout


def _place_in_concatenations(steps: Sequence[Step]) -> None:
    """Let steps write straight into their part of a concatenation."""
    # A convolution must not read and write one buffer, even in different channels.
    apart: dict[Tensor, list[Tensor]] = collections.defaultdict(list)
    for step in steps:
        if isinstance(step, Convolve | Chain):
            for source in step.tensors:
                apart[step.output].append(source)
                apart[source.root].append(step.output)
    for step in steps:
        if not isinstance(step, Concatenation):
            continue
        whole = step.output
        inner = memory_order(whole)[-1]
        for index, part in enumerate(step.inputs):
            if not isinstance(part, Tensor) or part.step is None or part.parent is not None or part.pinned:
                continue
            fills_rows = part.strides[inner] == part.dtype.itemsize and part.shape[inner] > 1
            if fills_rows and not any(other.root is whole for other in apart[part]):
                part.parent, part.view = whole, operator.itemgetter(step.places[index])
                apart[whole] += apart[part]
                step.placed.add(index)


def _order_results(steps: Sequence[Step], results: Sequence[Value]) -> None:
    """A convolution whose output only the caller reads writes it in C order, which saves transposing it."""
    read = {tensor.root for step in steps for tensor in step.tensors}
    for result in results:
        if (
            isinstance(result, Tensor)
            and isinstance(result.step, Convolve | Chain)
            and not (result.pinned or result in read)
        ):
            result.strides = Tensor.dense(result.shape, result.dtype).strides


class Layout:
    """The offsets of the tensors that own memory, and the size of the block."""

    def __init__(self, inputs: Sequence[Tensor], steps: Sequence[Step], results: Sequence[Value]) -> None:
        _order_results(steps, results)
        _place_in_concatenations(steps)
        self.offsets: dict[Tensor, int] = {}
        self.nbytes = 0
        self._taken: list[tuple[int, int]] = []
        last_use = {tensor.root: step for step in steps for tensor in step.tensors}
        for result in results:
            if isinstance(result, Tensor):
                last_use.pop(result.root, None)
        for tensor in inputs:
            self._reserve(tensor)
        for step in steps:
            dying = [root for root in dict.fromkeys(t.root for t in step.tensors) if last_use.get(root) is step]
            overwritten = next((root for root in dying if _may_overwrite(step, root)), None)
            if overwritten is not None:
                self.offsets[step.output] = self.offsets[overwritten]
            elif step.output.root not in self.offsets:
                self._reserve(step.output.root)
            for root in dying:
                if root is not overwritten:
                    self._taken.remove((self.offsets[root], self.offsets[root] + _padded_size(root)))

    def _reserve(self, tensor: Tensor) -> None:
        """Take the lowest gap that fits, which keeps the working set small and warm."""
        offset, size = 0, _padded_size(tensor)
        for start, stop in self._taken:
            if start - offset >= size:
                break
            offset = stop
        bisect.insort(self._taken, (offset, offset + size))
        self.offsets[tensor], self.nbytes = offset, max(self.nbytes, offset + size)


def _padded_size(tensor: Tensor) -> int:
    return whole_lines(max(tensor.nbytes, 1))


def _may_overwrite(step: Step, root: Tensor) -> bool:
    if not step.in_place or step.output.parent is not None or not same_layout(root, step.output):
        return False
    return all(tensor is root for tensor in step.tensors if tensor.root is root)


class Block:
    """The activations of one caller, whatever their shapes."""

    def __init__(self, nbytes: int) -> None:
        self.memory, self.nbytes = Arena().empty(nbytes, np.dtype(np.uint8)), nbytes


class Placement:
    """The arrays of a layout in one block."""

    def __init__(self, layout: Layout, block: Block) -> None:
        self._arrays = {
            tensor: np.ndarray(tensor.shape, tensor.dtype, block.memory, offset, tensor.strides)
            for tensor, offset in layout.offsets.items()
        }

    def array(self, value: Value | None) -> Any:
        """The array that a tensor stands for. Anything else is returned as it is."""
        if not isinstance(value, Tensor):
            return value
        views: list[Any] = [value]
        while views[-1] not in self._arrays:
            views.append(views[-1].parent)
        for tensor in reversed(views[:-1]):
            self._arrays[tensor] = tensor.view(self._arrays[tensor.parent])
        return self._arrays[value]

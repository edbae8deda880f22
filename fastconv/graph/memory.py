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
    if not any(isinstance(step, Concatenation) for step in steps):
        return
    # A convolution's input and residual must not lie in its output's buffer, even in other channels.
    apart: dict[Tensor, list[Tensor]] = collections.defaultdict(list)
    for step in steps:
        if isinstance(step, Convolve | Chain):
            for source in (value for value in step.inputs[:2] if isinstance(value, Tensor)):
                apart[step.output].append(source)
                apart[source.root].append(step.output)
    for step in steps:
        if not isinstance(step, Concatenation):
            continue
        whole = step.output
        inner, places, placed = memory_order(whole)[-1], step.places, []
        for index, part in enumerate(step.inputs):
            if not isinstance(part, Tensor) or part.step is None or part.parent is not None or part.pinned:
                continue
            fills_rows = part.strides[inner] == part.dtype.itemsize and part.shape[inner] > 1
            if fills_rows and not any(other.root is whole for other in apart[part]):
                part.parent, part.view = whole, operator.itemgetter(places[index])
                apart[whole] += apart[part]
                placed.append(index)
        step.placed = frozenset(placed)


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
        self._gaps: list[tuple[int, int]] = []  # below `_top`, in order
        self._top = 0
        reads = [{tensor.root: None for tensor in step.tensors} for step in steps]
        last_use = {root: step for step, roots in zip(steps, reads, strict=True) for root in roots}
        for result in results:
            if isinstance(result, Tensor):
                last_use.pop(result.root, None)
        for tensor in inputs:
            self._reserve(tensor)
        for step, roots in zip(steps, reads, strict=True):
            dying = [root for root in roots if last_use.get(root) is step]
            for root in dying if step.in_place else ():
                if _may_overwrite(step, root):
                    self.offsets[step.output] = self.offsets[root]
                    dying.remove(root)
                    break
            if (whole := step.output.root) not in self.offsets:
                self._reserve(whole)
            for root in dying:
                self._release(root)

    def _reserve(self, tensor: Tensor) -> None:
        """Take the lowest gap that fits, which keeps the working set small and warm."""
        size = _padded_size(tensor)
        for index, (start, stop) in enumerate(self._gaps):
            if stop - start >= size:
                self._gaps[index : index + 1] = [(start + size, stop)] * (stop - start > size)
                self.offsets[tensor] = start
                return
        self.offsets[tensor] = self._top
        self._top += size
        self.nbytes = max(self.nbytes, self._top)

    def _release(self, tensor: Tensor) -> None:
        gaps, start = self._gaps, self.offsets[tensor]
        stop, index = start + _padded_size(tensor), bisect.bisect(gaps, (start, start))
        if index < len(gaps) and gaps[index][0] == stop:
            stop = gaps.pop(index)[1]
        if index and gaps[index - 1][1] == start:
            index -= 1
            start = gaps.pop(index)[0]
        if stop == self._top:
            self._top = start
        else:
            gaps.insert(index, (start, stop))


def _padded_size(tensor: Tensor) -> int:
    return whole_lines(tensor.nbytes or 1)


def _may_overwrite(step: Step, root: Tensor) -> bool:
    if step.output.parent is not None or not same_layout(root, step.output):
        return False
    return all(tensor is root for tensor in step.tensors if tensor.root is root)


class Activations:
    """The activations of one caller, whatever their shapes."""

    def __init__(self, nbytes: int) -> None:
        self.memory, self.nbytes = Arena().empty(nbytes, np.dtype(np.uint8)), nbytes


class ActivationViews:
    """The arrays of a layout in one block."""

    def __init__(self, layout: Layout, block: Activations) -> None:
        self._arrays = {
            tensor: np.ndarray(tensor.shape, tensor.dtype, block.memory, offset, tensor.strides)
            for tensor, offset in layout.offsets.items()
        }

    def array(self, value: Value | None) -> Any:
        """The array that a tensor stands for. Anything else is returned as it is."""
        if not isinstance(value, Tensor):
            return value
        if (found := self._arrays.get(value)) is not None:
            return found
        if (found := self._arrays.get(value.parent)) is not None:  # type: ignore[arg-type]
            return self._arrays.setdefault(value, value.view(found))
        views: list[Any] = [value]
        while views[-1] not in self._arrays:
            views.append(views[-1].parent)
        for tensor in reversed(views[:-1]):
            self._arrays[tensor] = tensor.view(self._arrays[tensor.parent])
        return self._arrays[value]

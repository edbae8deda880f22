# cython: boundscheck=True, wraparound=True, cdivision=False
"""Give every tensor a place in one block of memory, and reuse places as soon as they are free."""

from fastconv._core.shared cimport CACHE_LINE
from fastconv.graph.placeholders cimport Tensor, dense_tensor, memory_order, same_layout, tensors_among

from bisect import bisect
from operator import itemgetter

import numpy as np

from fastconv._core.pages import Arena
from fastconv.graph.chains import Chain
from fastconv.graph.convolutions import Convolve
from fastconv.graph.movement import Concatenation

cdef object ndarray = np.ndarray
cdef tuple CONVOLUTIONS = (Convolve, Chain)
cdef Py_ssize_t FEWEST_COUNTED_BYTES = 2048  # smaller arrays count as a part of their step


cdef place_in_concatenations(steps):
    """Let steps write straight into their part of a concatenation."""
    cdef Tensor part, whole, source
    cdef list concatenations = [step for step in steps if type(step) is Concatenation], placed
    # A convolution's input and residual must not lie in its output's buffer, even in other channels.
    cdef dict apart = {}
    for step in steps if concatenations else ():
        if isinstance(step, CONVOLUTIONS):
            for source in tensors_among(step.inputs[:2]):
                apart.setdefault(step.output, []).append(source)
                apart.setdefault(source.find_root(), []).append(step.output)
    for step in concatenations:
        whole = step.output
        inner, places, placed = memory_order(whole)[-1], step.places, []
        for index, value in enumerate(step.inputs):
            if not isinstance(value, Tensor):
                continue
            part = value
            if part.step is None or part.parent is not None or part.pinned:
                continue
            fills_rows = part.strides[inner] == part.dtype.itemsize and part.shape[inner] > 1
            if fills_rows and whole not in [source.find_root() for source in apart.get(part, ())]:
                part.parent, part.view = whole, itemgetter(places[index])
                apart.setdefault(whole, []).extend(apart.get(part, ()))
                placed.append(index)
        step.placed = frozenset(placed)


cdef order_results(steps, results):
    """A convolution whose output only the caller reads writes it in C order, which saves transposing it."""
    cdef Tensor result
    cdef list found = [result for result in tensors_among(results) if isinstance(result.step, CONVOLUTIONS)]
    cdef set read = {root for step in (steps if found else ()) for root in roots_read(step)}
    for result in found:
        if not (result.pinned or result in read):
            result.strides = dense_tensor(result.shape, result.dtype, None).strides


cdef list roots_read(step):
    cdef dict roots = {(<Tensor>tensor).find_root(): None for tensor in tensors_among(step.inputs)}
    return list(roots)


cdef class Layout:
    """The offsets of the tensors that own memory, and the size of the block.

    Inputs that nothing reads get no place, and neither do the tensors that lie `outside`.
    """

    cdef readonly dict offsets
    cdef readonly object nbytes
    cdef list gaps  # below `top`, in order
    cdef object top

    def __init__(self, inputs, steps, results, outside=()):
        cdef Tensor tensor, output
        cdef set elsewhere = set(outside)
        cdef list dying, roots
        order_results(steps, results)
        place_in_concatenations(steps)
        self.offsets, self.nbytes, self.gaps, self.top = {}, 0, [], 0
        cdef list reads = [roots_read(step) for step in steps]
        cdef dict last_use = {}
        for step, roots in zip(steps, reads):
            for tensor in roots:
                last_use[tensor] = step
        for tensor in [*tensors_among(results), *outside]:
            last_use[tensor.find_root()] = None
        for tensor in tensors_among(inputs):
            if tensor in last_use:
                self.reserve(tensor)
        for step, roots in zip(steps, reads):
            dying, output = [tensor for tensor in roots if last_use[tensor] is step], step.output
            for tensor in roots:
                if tensor.step is step and tensor not in self.offsets:  # a further output
                    self.reserve(tensor)
            if dying and step.in_place and output not in elsewhere:
                for tensor in dying:
                    if may_overwrite(step, tensor):
                        self.offsets[output] = self.offsets[tensor]
                        dying.remove(tensor)
                        break
            if output.find_root() not in self.offsets and output not in elsewhere:
                self.reserve(output.find_root())
            for tensor in dying:
                self.release(tensor)

    cdef reserve(self, Tensor tensor):
        """Take the lowest gap that fits, which keeps the working set small and warm."""
        cdef Py_ssize_t index
        size = padded_size(tensor)
        for index in range(len(self.gaps)):
            start, stop = self.gaps[index]
            if stop - start >= size:
                self.gaps[index : index + 1] = [(start + size, stop)] if stop - start > size else []
                self.offsets[tensor] = start
                return
        self.offsets[tensor] = self.top
        self.top += size
        self.nbytes = max(self.nbytes, self.top)

    cdef release(self, Tensor tensor):
        cdef list gaps = self.gaps
        start = self.offsets[tensor]
        stop = start + padded_size(tensor)
        cdef Py_ssize_t index = bisect(gaps, (start, start))
        if index < len(gaps) and gaps[index][0] == stop:
            stop = gaps.pop(index)[1]
        if index and gaps[index - 1][1] == start:
            index -= 1
            start = gaps.pop(index)[0]
        if stop == self.top:
            self.top = start
        else:
            gaps.insert(index, (start, stop))


cdef padded_size(Tensor tensor):
    return -(-(tensor.nbytes or 1) // <Py_ssize_t>CACHE_LINE) * <Py_ssize_t>CACHE_LINE


cdef bint may_overwrite(step, Tensor root) except -1:
    cdef Tensor tensor
    if step.output.parent is not None or not same_layout(root, step.output):
        return False
    for tensor in tensors_among(step.inputs):
        if tensor is not root and tensor.find_root() is root:
            return False
    return True


cdef class Activations:
    """The activations of one caller, whatever their shapes. `nbytes` are in use, and the rest costs nothing yet."""

    cdef readonly object memory
    cdef public object nbytes
    cdef object __weakref__

    def __init__(self, nbytes, spare_bytes):
        self.memory, self.nbytes = Arena().empty(nbytes + spare_bytes, np.dtype(np.uint8)), nbytes


cdef class ActivationViews:
    """The arrays of a layout in one block."""

    cdef dict arrays

    def __init__(self, Layout layout, block):
        cdef Tensor tensor
        memory = block.memory
        self.arrays = {
            tensor: ndarray(tensor.shape, tensor.dtype, memory, offset, tensor.strides)
            for tensor, offset in layout.offsets.items()
        }

    def replace(self, dict arrays):
        """Say where some of the tensors are that lie outside the block."""
        self.arrays = {tensor: array for tensor, array in self.arrays.items() if tensor.root not in arrays} | arrays

    cpdef array(self, value):
        """The array that a tensor stands for. Anything else is returned as it is."""
        if not isinstance(value, Tensor):
            return value
        cdef Tensor tensor = value
        cdef list views = []
        while tensor not in self.arrays:
            views.append(tensor)
            if tensor.parent is None:
                raise KeyError("the layout has no place for this tensor")
            tensor = tensor.parent
        found = self.arrays[tensor]
        for tensor in reversed(views):
            found = tensor.view(found) if tensor.transposition is None else found.transpose(tensor.transposition)
            self.arrays[tensor] = found
        return found

    def bind(self, step):
        """The calls that do a step's work on these arrays."""
        cdef Tensor output = step.output
        return step.bind(self.array(output), *[self.array(value) for value in step.inputs]) if output.size else []


def allocations(arrays):
    """The bytes of each piece of memory that these arrays keep alive, by its identity."""
    found = {}
    for array in arrays:
        while isinstance(array.base, ndarray):
            array = array.base
        if <Py_ssize_t>array.nbytes >= FEWEST_COUNTED_BYTES:
            found[<size_t><void*>array] = array.nbytes
    return found

# cython: boundscheck=True, wraparound=True, cdivision=False
"""Placeholders for activations, and their layouts. Compiled, because a network makes them again for every new size.

Lengths are Python's integers, which cannot overflow whatever a model's file asks for.
"""

from operator import itemgetter

cdef Py_ssize_t MOST_AXES = 16


cdef class Tensor:
    """An array that exists only while a network runs. The stub describes its attributes."""

    def __init__(self, shape, dtype, tuple strides):
        describe(self, tuple(shape), dtype, strides)

    @staticmethod
    def dense(shape, dtype, order=None):
        """A tensor without gaps, whose axes lie in memory in `order`, outermost first."""
        return dense_tensor(tuple(shape), dtype, order)

    @property
    def root(self):
        """The tensor whose memory this one uses."""
        return self.find_root()

    cdef Tensor find_root(self):
        cdef Tensor root = self, view = self, following
        while root.parent is not None:
            root = root.parent if root.ancestor is None else root.ancestor
        while view is not root:
            following = view.parent if view.ancestor is None else view.ancestor
            view.ancestor, view = root, following
        return root


cdef Tensor describe(Tensor tensor, tuple shape, dtype, tuple strides):
    tensor.shape, tensor.dtype, tensor.strides, tensor.ndim = shape, dtype, strides, len(shape)
    if tensor.ndim > MOST_AXES:
        raise ValueError(f"a tensor of {tensor.ndim} axes is past the limit of {MOST_AXES}")
    tensor.size = 1
    for length in shape:
        tensor.size *= length
    tensor.nbytes = tensor.size * dtype.itemsize
    return tensor


cdef Tensor dense_tensor(tuple shape, dtype, order):
    cdef list strides = [0] * len(shape)
    cdef Py_ssize_t place, axis
    stride = dtype.itemsize
    for place in reversed(range(len(shape))):
        axis = place if order is None else order[place]
        strides[axis] = stride
        stride *= shape[axis] or 1
        if stride < 0:
            raise ValueError(f"the result would have shape {shape}")
    return describe(Tensor.__new__(Tensor), shape, dtype, tuple(strides))


cpdef Tensor view_of(Tensor value, function, tuple shape, tuple strides):
    """What `function` makes of the array that `value` stands for."""
    cdef Tensor tensor = describe(Tensor.__new__(Tensor), shape, value.dtype, strides)
    tensor.parent, tensor.view = value, function
    return tensor


cpdef Tensor transposed_tensor(Tensor value, order):
    """`order` is not checked."""
    cdef Tensor tensor = view_of(
        value, None, tuple([value.shape[axis] for axis in order]), tuple([value.strides[axis] for axis in order])
    )
    tensor.transposition = order
    return tensor


def cut(value, dict parts):
    """Slice the axes that `parts` names."""
    index = (*[parts.get(axis, slice(None)) for axis in range(value.ndim)], ...)
    if not isinstance(value, Tensor):
        return value[index]
    shape, strides = list(value.shape), list(value.strides)
    for axis, part in parts.items():
        kept = range(shape[axis])[part]
        shape[axis], strides[axis] = len(kept), strides[axis] * kept.step
    cdef Tensor result = view_of(value, itemgetter(index), tuple(shape), tuple(strides))
    if len(parts) == 1:
        result.section = axis, kept
    return result


cpdef list tensors_among(values):
    return [value for value in values if isinstance(value, Tensor)]


cpdef list memory_order(value):
    """The axes from the outermost to the innermost. Where unit axes leave a choice, the channels go inside."""
    keys = [(stride != 0, -abs(stride), axis == 1, axis) for axis, stride in enumerate(value.strides)]
    keys.sort()
    return [key[3] for key in keys]


def common_order(values, Py_ssize_t ndim):
    """The memory order of the largest activation among `values`."""
    cdef Tensor tensor, largest = None
    for tensor in tensors_among(values):
        if tensor.ndim == ndim and (largest is None or tensor.size > largest.size):
            largest = tensor
    return None if largest is None else memory_order(largest)


cpdef bint same_layout(first, second) except -1:
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if first.strides != second.strides:
        for own, other, length in zip(first.strides, second.strides, first.shape):
            if own != other and length != 1:
                return False
    return True


def broadcast_shape(values):
    """The shape that these values broadcast to."""
    cdef tuple result = (), shape
    for value in values:
        shape = () if value is None else value.shape
        if shape and shape != result:
            result = broadcast_pair(result, shape) if result else shape
    return result


cdef tuple broadcast_pair(tuple first, tuple second):
    if len(first) < len(second):
        first, second = second, first
    lengths = list(first)
    for axis, length in enumerate(second, len(first) - len(second)):
        if lengths[axis] == 1:
            lengths[axis] = length
        elif length not in (1, lengths[axis]):
            raise ValueError(f"shapes {first} and {second} cannot be broadcast together")
    return tuple(lengths)


def reshaped_strides(Tensor tensor, shape):
    """The strides of `tensor` in another shape, or None if that takes a copy."""
    if not tensor.size:
        return dense_tensor(tuple(shape), tensor.dtype, None).strides
    runs = []  # evenly spaced elements, as length and stride, outermost first
    for length, stride in zip(tensor.shape, tensor.strides):
        if length > 1 and runs and runs[-1][1] == length * stride:
            runs[-1] = runs[-1][0] * length, stride
        elif length > 1:
            runs.append((length, stride))
    strides = []
    left, stride = 1, tensor.dtype.itemsize
    for length in reversed(shape):
        if left == 1 < length:
            left, stride = runs.pop()
        if left % length:
            return None
        strides.insert(0, stride)
        left, stride = left // length, stride * length
    return tuple(strides)

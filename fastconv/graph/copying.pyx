# cython: boundscheck=True, wraparound=True, cdivision=False
"""The entries of a `Template`. Each is called with the values so far, by key, and the list of copied steps."""

from fastconv.graph.placeholders cimport Tensor, dense_tensor, tensors_among, transposed_tensor

import numpy as np

from fastconv.graph import structure

cdef object ndarray = np.ndarray
cdef Py_ssize_t MOST_COMPARED_BYTES = 256


class MisfitError(ValueError):
    """A template does not serve these lengths."""


cpdef tuple form(value):
    """What stays the same about a value in all uses of one template."""
    if not isinstance(value, Tensor):
        return short_axes(value.shape)
    cdef Tensor tensor = value
    cdef list ranking = [(tensor.strides[axis], axis) for axis in range(tensor.ndim) if tensor.shape[axis] > 1]
    ranking.sort()
    is_dense, order = tensor.size == tensor.find_root().size, tuple([pair[1] for pair in ranking])
    return short_axes(tensor.shape), tensor.dtype, is_dense, tensor.parent is None, order


cdef tuple short_axes(tuple shape):
    return tuple([length if length < 2 else 2 for length in shape])


cdef class StepCopy:
    """Copies the step that computes `value`. `keys` are those of its inputs, and then that of its output."""

    cdef object step, target, dtype
    cdef list sources, order, pinned
    cdef tuple short_axes

    def __init__(self, Tensor value, list keys):
        pairs = zip(keys, [*value.step.inputs, value])
        self.pinned = [key for key, tensor in pairs if isinstance(tensor, Tensor) and tensor.root.pinned]
        ranking = sorted([(-value.strides[axis], value.shape[axis] == 1, axis) for axis in range(value.ndim)])
        self.order = [key[2] for key in ranking]
        self.sources, self.target, self.dtype = keys[:-1], keys[-1], value.dtype
        self.short_axes, self.step = short_axes(value.shape), value.step.copy([])
        del self.step.output

    def __call__(self, dict values, list copies):
        cdef list inputs = [values[source] for source in self.sources]
        step = self.step.copy(inputs)
        shape = step.shape_for(*inputs)
        if shape is None or short_axes(shape) != self.short_axes:
            raise MisfitError
        # Its output does not lead back to it yet, which keeps it from being fused again.
        values[self.target] = step.output = dense_tensor(shape, self.dtype, self.order)
        for key in self.pinned:
            (<Tensor?>values[key]).find_root().pinned = True
        copies.append(step)


cdef class Transposition:
    cdef object source, order, target

    def __init__(self, source, order, target):
        self.source, self.order, self.target = source, order, target

    def __call__(self, dict values, list copies):
        values[self.target] = transposed_tensor(values[self.source], self.order)


cdef class Retrace:
    """Traces nodes again. Arithmetic on shapes is done only once for the same numbers, as exporters repeat it a lot.

    A template's entries share `known`. It numbers the kinds of such nodes, and has their results for the first size.
    Those for a later size are kept among its values.
    """

    cdef list nodes  # each with the number of its kind, or None, and the names of its varying inputs and its outputs
    cdef list forms
    cdef dict known

    def __init__(self, dict known):
        self.nodes, self.forms, self.known = [], [], known

    def add(self, node, dict values, constants):
        """`values` are those of the first size."""
        names = [name for name in node.outputs if name and name in values]
        outputs = [values[name] for name in names]
        self.forms += [(name, form(values[name])) for name in names]
        varying = [name for name in node.inputs if name and name not in constants]
        if tensors_among([*outputs, *[values[name] for name in varying]]):
            self.nodes.append((node, None, None, None))
            return
        inputs = [values[name].dtype if name in varying else name and identity(values[name]) for name in node.inputs]
        attributes = [(key, identity(value)) for key, value in node.attributes.items()]
        signature = node.function, tuple(inputs), tuple(attributes), tuple([not name for name in node.outputs])
        kind = self.known.setdefault(signature, len(self.known))
        self.nodes.append((node, kind, varying, names))
        if all(map(is_small, [*outputs, *[values[name] for name in varying]])):
            self.known[result_key(kind, varying, values)] = outputs

    def __call__(self, dict values, list copies):
        structure.trace(self._unknown(values), values)
        for name, expected in self.forms:
            if form(values[name]) != expected:
                raise MisfitError

    def _unknown(self, dict values):
        for node, kind, varying, names in self.nodes:
            if kind is None:
                yield node
                continue
            key = result_key(kind, varying, values)
            outputs = self.known.get(key) or values.get(key)
            if outputs:
                values.update(zip(names, outputs))
            else:
                yield node
                values[key] = [values[name] for name in names]


cdef bint is_small(value) except -1:
    return isinstance(value, ndarray) and value.nbytes <= MOST_COMPARED_BYTES


cdef identity(value):
    """Equal only for values that are the same to the bit. The caller keeps a large array alive."""
    if is_small(value):
        return value.dtype, value.shape, value.strides, value.tobytes()
    if type(value) is tuple:
        return tuple([identity(item) for item in value])
    return repr(value) if type(value) in (int, float, str) else id(value)


cdef tuple result_key(kind, list varying, dict values):
    return kind, tuple([identity(values[name]) for name in varying])

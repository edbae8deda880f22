# cython: boundscheck=True, wraparound=True, cdivision=False
"""The entries of a `Template`. Each is called with the values so far, by key, and the list of copied steps."""

from fastconv.graph.placeholders cimport Tensor, dense_tensor, transposed_tensor

from fastconv.graph import structure

cdef Py_ssize_t MOST_REMEMBERED_BYTES = 256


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
    """Traces nodes again. Arithmetic on shapes is skipped where it gets the numbers that it got at first."""

    cdef list nodes  # each with its first inputs and outputs, by name, or with None twice
    cdef list forms

    def __init__(self):
        self.nodes, self.forms = [], []

    def add(self, node, dict values, constants):
        inputs = {name: values[name] for name in node.inputs if name and name not in constants}
        outputs = {name: values[name] for name in node.outputs if name and name in values}
        self.forms += [(name, form(value)) for name, value in outputs.items()]
        for value in [*inputs.values(), *outputs.values()]:
            if isinstance(value, Tensor) or value.nbytes > MOST_REMEMBERED_BYTES:
                inputs = outputs = None
        self.nodes.append((node, inputs, outputs))

    def __call__(self, dict values, list copies):
        structure.trace(self._changed(values), values)
        for name, expected in self.forms:
            if form(values[name]) != expected:
                raise MisfitError

    def _changed(self, dict values):
        for node, inputs, outputs in self.nodes:
            if inputs is not None and are_unchanged(inputs, values):
                values.update(outputs)
            else:
                yield node


cdef bint are_unchanged(dict inputs, dict values) except -1:
    for name, first in inputs.items():
        now = values[name]
        if now is first:
            continue
        if isinstance(now, Tensor) or now.shape != first.shape or now.tobytes() != first.tobytes():
            return False
    return True

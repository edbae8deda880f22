cdef class Tensor:
    cdef public tuple shape, strides
    cdef readonly object dtype, size, nbytes
    cdef readonly Py_ssize_t ndim
    cdef public object step, view, transposition, section, unpadded
    cdef public Tensor parent, unreshaped
    cdef public bint pinned
    cdef Tensor ancestor  # a short cut to the root, so `parent` is set at most once

    cdef Tensor find_root(self)

cdef Tensor dense_tensor(tuple shape, dtype, order)
cpdef Tensor transposed_tensor(Tensor value, order)
cpdef list memory_order(value)
cpdef bint same_layout(first, second) except -1
cpdef list tensors_among(values)

cdef enum:
    BOUND_ARRAYS = 4

cdef class BoundKernel:
    cdef void* arrays[BOUND_ARRAYS]  # where its arrays start; NULL for none
    cdef Py_ssize_t held_bytes  # that it has allocated for itself

    cdef int run(self, void** arrays) except -1 nogil

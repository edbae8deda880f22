cdef enum:
    BOUND_ARRAYS = 4

cdef class BoundKernel:
    cdef void* arrays[BOUND_ARRAYS]  # where its arrays start; NULL for none

    cdef int run(self, void** arrays) except -1 nogil

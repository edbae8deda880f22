cdef enum:
    STEP_ARRAYS = 4

cdef class Step:
    cdef void* arrays[STEP_ARRAYS]  # where its arrays start; NULL for none

    cdef int run(self, void** arrays) except -1 nogil

from fastconv._core.parallel cimport Round, Task

cdef enum:
    MOST_ROUNDS = 3

cdef class Work:
    cdef Round rounds[MOST_ROUNDS]
    cdef int round_count
    cdef size_t scratch_bytes
    cdef readonly int threads
    cdef object kept  # what the rounds' jobs point into

    cdef int add_round(self, Task task, const void* job, Py_ssize_t count, size_t scratch_bytes) except -1
    cdef int resume(self, int threads) except -1

cdef void* new_zeros(Py_ssize_t count, Py_ssize_t item_bytes) except NULL

ctypedef struct Worker:
    char* scratch  # private to one thread, aligned to 64 bytes, not cleared
    Py_ssize_t holds  # a task's note to the thread's next task on what `scratch` holds; -1 at first

ctypedef void (*Task)(const void* job, Py_ssize_t index, Worker* worker) noexcept nogil

# Tasks that may run in any order, once those of the round before have ended.
ctypedef struct Round:
    Task task
    const void* job
    Py_ssize_t count
    const unsigned char* halts  # optional: a task sets it to keep the later rounds from starting

cdef int run_rounds(const Round* rounds, Py_ssize_t count, size_t scratch_bytes, int threads) except -1 nogil
cdef int run_tasks(Task task, const void* job, Py_ssize_t count, size_t scratch_bytes, int threads) except -1 nogil
cdef char* borrow_shared(size_t size) except NULL nogil
cdef void return_shared(char* memory) noexcept nogil

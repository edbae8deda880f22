cdef enum:
    OPERATIONS_BETWEEN_POLLS = 1 << 22

ctypedef struct Worker:
    char* scratch  # private to one thread, aligned to 64 bytes, not cleared
    Py_ssize_t holds  # a task's note to the thread's next task on what `scratch` holds; -1 at first
    # The rest is for `is_stopped`.
    Py_ssize_t unpolled
    void* loop
    bint is_caller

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
cdef int check_signals() except -1 nogil
cdef bint poll_loop(Worker* worker) noexcept nogil


cdef inline bint is_stopped(Worker* worker, Py_ssize_t operations) noexcept nogil:
    """A task that may be long asks this before about so many operations on elements, and returns if it is true.

    It then stays true, and the loop raises.
    """
    worker.unpolled += operations
    return worker.unpolled >= OPERATIONS_BETWEEN_POLLS and poll_loop(worker)

"""Compiled steps from any module as one call, without the threads leaving off between them."""

from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_Calloc, PyMem_Free

from fastconv._core.parallel cimport Round, Task, run_rounds


cdef void* new_zeros(Py_ssize_t count, Py_ssize_t item_bytes) except NULL:
    cdef void* memory = PyMem_Calloc(count, item_bytes)
    if memory == NULL:
        raise MemoryError(f"cannot allocate {count * item_bytes} bytes of working memory")
    return memory


cdef class Work:
    """Rounds of tasks on certain arrays. Call it, or give it to a `Program`. It is for one caller at a time."""

    cdef int add_round(self, Task task, const void* job, Py_ssize_t count, size_t scratch_bytes) except -1:
        if self.round_count == MOST_ROUNDS:
            raise ValueError(f"a step has at most {MOST_ROUNDS} rounds")
        self.rounds[self.round_count] = Round(task, job, count, NULL)
        self.round_count += 1
        self.scratch_bytes = max(self.scratch_bytes, scratch_bytes)
        return 0

    cdef int resume(self, int threads) except -1:
        """Do what is left after a task has set the `halts` of the last round, and clear that."""
        raise NotImplementedError

    def __call__(self):
        with nogil:
            run_rounds(self.rounds, self.round_count, self.scratch_bytes, self.threads)
        if has_halted(self):
            self.resume(self.threads)


cdef bint has_halted(Work work) noexcept:
    cdef const unsigned char* halts = work.rounds[work.round_count - 1].halts if work.round_count else NULL
    return halts != NULL and halts[0]


cdef class Program:
    """Pieces of `Work` that run in turn, on as many threads as the largest asks for."""

    cdef readonly list parts
    cdef readonly int threads
    cdef Round* rounds
    cdef Py_ssize_t count
    cdef size_t scratch_bytes

    def __init__(self, parts):
        cdef Work work
        cdef int index
        self.parts = list(parts)
        self.rounds = <Round*>new_zeros(MOST_ROUNDS * len(self.parts), sizeof(Round))
        for work in self.parts:
            for index in range(work.round_count):
                self.rounds[self.count + index] = work.rounds[index]
            self.count += work.round_count
            self.threads = max(self.threads, work.threads)
            self.scratch_bytes = max(self.scratch_bytes, work.scratch_bytes)

    def __dealloc__(self):
        PyMem_Free(self.rounds)

    def __call__(self):
        cdef Py_ssize_t done = 0
        cdef Work work
        with nogil:
            run_rounds(self.rounds, self.count, self.scratch_bytes, self.threads)
        for work in self.parts:
            done += work.round_count
            if has_halted(work):
                work.resume(self.threads)
                PyErr_CheckSignals()
                with nogil:
                    run_rounds(self.rounds + done, self.count - done, self.scratch_bytes, self.threads)


def joined(calls):
    """The same calls, with one `Program` for each run of `Work` among them."""
    found, run = [], []
    for call in [*calls, None]:
        if isinstance(call, Work):
            run.append(call)
            continue
        if run:
            found.append(Program(run))
            run = []
        found.append(call)
    found.pop()
    return found

"""The loop of `one_hot`."""

cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.string cimport memcpy, memset

from fastconv._core.parallel cimport Worker, run_tasks
from fastconv._core.replay cimport BoundKernel

cdef enum:
    TASK_BYTES = 1 << 15
    FEWEST_LABELS = 256  # in a task that takes a part of each class's row

# The labels are (outer, inner), and the result is (outer, classes, inner).
ctypedef struct Job:
    const uint8_t* labels
    uint8_t* out
    const uint8_t* one
    Py_ssize_t label_bytes, out_bytes, outer, classes, inner
    Py_ssize_t height, width, strips  # of a task's labels
    bint* is_right


cdef inline void mark_row(Job job, Py_ssize_t row, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef const uint8_t* labels = job.labels + row * job.inner * job.label_bytes
    cdef uint8_t* out = job.out + row * job.classes * job.inner * job.out_bytes
    cdef Py_ssize_t place
    cdef int64_t label
    for place in range(start, stop):
        label = (<const int32_t*>labels)[place] if job.label_bytes == 4 else (<const int64_t*>labels)[place]
        if not 0 <= label < job.classes:
            job.is_right[0] = False
        elif job.out_bytes == 4:
            memcpy(out + (label * job.inner + place) * 4, job.one, 4)
        else:
            memcpy(out + (label * job.inner + place) * job.out_bytes, job.one, job.out_bytes)


cdef void mark_task(const void* shared, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef Job job = (<const Job*>shared)[0]
    cdef Py_ssize_t top = index // job.strips * job.height, bottom = min(top + job.height, job.outer)
    cdef Py_ssize_t start = index % job.strips * job.width, stop = min(start + job.width, job.inner)
    cdef Py_ssize_t line_bytes = job.inner * job.out_bytes, row
    if job.strips == 1:
        memset(job.out + top * job.classes * line_bytes, 0, (bottom - top) * job.classes * line_bytes)
    else:
        for row in range(top * job.classes, bottom * job.classes):
            memset(job.out + row * line_bytes + start * job.out_bytes, 0, (stop - start) * job.out_bytes)
    for row in range(top, bottom):
        mark_row(job, row, start, stop)


@cython.final
cdef class Marking(BoundKernel):
    """It returns 1 if a label names no class. They are int32 or int64. The arrays are in C order, and not empty."""

    cdef Job job
    cdef bytes one
    cdef int threads

    def __init__(self, out, labels, bytes one, Py_ssize_t outer, Py_ssize_t classes, int threads):
        cdef const uint8_t[::1] label_bytes = labels.reshape(-1).view("u1")
        cdef uint8_t[::1] out_bytes = out.reshape(-1).view("u1")
        cdef Job* job = &self.job
        self.arrays[0], self.arrays[1], self.one, self.threads = <void*>&label_bytes[0], &out_bytes[0], one, threads
        job.one, job.label_bytes, job.out_bytes = one, labels.itemsize, out.itemsize
        job.outer, job.classes, job.inner = outer, classes, labels.size // outer
        cdef Py_ssize_t per_task = max(TASK_BYTES // (classes * job.out_bytes), 1)
        job.height, job.width = max(per_task // job.inner, 1), max(per_task, <Py_ssize_t>FEWEST_LABELS)
        job.strips = (job.inner - 1) // job.width + 1

    cdef int run(self, void** arrays) except -1 nogil:
        cdef Job job = self.job
        cdef bint is_right = True
        job.labels, job.out, job.is_right = <const uint8_t*>arrays[0], <uint8_t*>arrays[1], &is_right
        run_tasks(mark_task, &job, ((job.outer - 1) // job.height + 1) * job.strips, 0, self.threads)
        return not is_right

# Many bound convolutions on prepared weights as one call: a network's layers in turn, or a chain of them by bands.

from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdlib cimport free
from libc.string cimport memset

from fastconv._core.parallel cimport Round, Worker, run_rounds
from fastconv._native.base.simd cimport real
from fastconv._native.base.tensor cimport Size, reserve, volume

# A part of a chain's result. Bands of one `kind` have the same shapes and borders, and differ in their offsets.
ctypedef struct Band:
    Size kind
    Size input
    Size output

ctypedef struct ChainJob:
    Job* links  # for each kind of band, each layer
    Size length
    const Band* bands
    Size buffers[2]  # byte offsets into each thread's scratch memory, for the results between the layers
    Size scratch


cdef void* new_zeros(Size count, Size item_bytes) except NULL:
    cdef void* memory = PyMem_Calloc(count, item_bytes)
    if memory == NULL:
        raise MemoryError(f"cannot allocate {count * item_bytes} bytes of working memory")
    return memory


cdef Job prepared_job(Bound bound) except *:
    cdef Job job = bound.job
    if job.prepared == NULL:
        raise ValueError("the weights must be prepared beforehand")
    job.stage = bound.kernel.stage
    return job


cdef void chain_task(const void* shared, Size index, Worker* worker) noexcept nogil:
    cdef const ChainJob* chain = <const ChainJob*>shared
    cdef Band band = chain.bands[index]
    cdef real* between = NULL
    cdef AnyJob work
    cdef Schedule plan
    cdef Worker inner
    cdef Size link, task
    for link in range(chain.length):
        work.job = chain.links[band.kind * chain.length + link]
        work.job.input.data = between if link else work.job.input.data + band.input
        between = <real*>(worker.scratch + chain.buffers[link % 2])
        work.job.output.data = between if link < chain.length - 1 else work.job.output.data + band.output
        work.job.residual += band.output if work.job.residual else 0
        plan, inner = schedule(&work, False), Worker(worker.scratch + chain.scratch, -1)
        for task in range(plan.tasks):
            plan.task(&work, task, &inner)


cdef class Chain:
    """Direct convolutions that one thread takes a band through, so that what lies between them stays in its cache.

    `kinds` has a list of bound layers for each kind of band, and `bands` a row with the fields of each `Band`. Of the
    dense arrays between the layers only the strides are used.
    """

    cdef ChainJob job
    cdef Size scratch_bytes
    cdef list kinds
    cdef const Size[:, ::1] bands

    def __init__(self, list kinds, const Size[:, ::1] bands):
        cdef AnyJob work
        cdef Size index, link, for_kernels = 0
        cdef Size sizes[2]
        sizes[:] = [0, 0]
        self.kinds, self.bands = kinds, bands
        self.job.bands, self.job.length = <const Band*>&bands[0, 0], len(kinds[0])
        self.job.links = <Job*>new_zeros(len(kinds) * self.job.length, sizeof(Job))
        for index in range(len(kinds) * self.job.length):
            link = index % self.job.length
            work.job = self.job.links[index] = prepared_job(kinds[index // self.job.length][link])
            if work.job.plan.method == WINOGRAD:
                raise ValueError("a chain has no place for Winograd's guard")
            for_kernels = max(for_kernels, schedule(&work, False).scratch_bytes)
            if link < self.job.length - 1:
                sizes[link % 2] = max(sizes[link % 2], volume(work.job.output.size) * work.job.output.channels)
        for link in range(2):
            self.job.buffers[link] = reserve(&self.scratch_bytes, sizes[link], sizeof(real))
        self.job.scratch = reserve(&self.scratch_bytes, for_kernels, 1)

    def __dealloc__(self):
        PyMem_Free(self.job.links)


cdef class Program:
    """`Bound`s and `Chain`s that run in turn, without the threads leaving off. It is for one caller at a time."""

    cdef readonly list parts
    cdef readonly int threads
    cdef AnyJob* jobs
    cdef Round* rounds
    cdef Size count
    cdef Size scratch_bytes

    def __init__(self, parts, int threads):
        cdef Schedule plan
        cdef Chain chain
        cdef Job* job
        cdef Size index
        self.parts, self.threads = list(parts), threads
        self.jobs = <AnyJob*>new_zeros(len(self.parts), sizeof(AnyJob))
        self.rounds = <Round*>new_zeros(len(self.parts), sizeof(Round))
        self.count = len(self.parts)
        for index in range(self.count):
            if isinstance(self.parts[index], Chain):
                chain = self.parts[index]
                self.rounds[index] = Round(chain_task, &chain.job, chain.bands.shape[0], NULL)
                self.scratch_bytes = max(self.scratch_bytes, chain.scratch_bytes)
                continue
            job = &self.jobs[index].job
            job[0] = prepared_job(self.parts[index])
            if job.plan.method == WINOGRAD:
                start_guard(job)
            plan = schedule(&self.jobs[index], False)
            self.rounds[index] = Round(plan.task, job, plan.tasks, NULL)
            if job.redo:
                self.rounds[index].halts = any_mark(job)
            self.scratch_bytes = max(self.scratch_bytes, plan.scratch_bytes)

    def __dealloc__(self):
        for index in range(self.count):
            free(self.jobs[index].job.redo)
        PyMem_Free(self.jobs)
        PyMem_Free(self.rounds)

    cdef Size first_halt(self, Size index) noexcept:
        while index < self.count and not (self.rounds[index].halts and self.rounds[index].halts[0]):
            index += 1
        return index

    def __call__(self):
        cdef Size first = 0
        cdef Kernel kernel
        cdef Job* job
        while first < self.count:
            with nogil:
                run_rounds(self.rounds + first, self.count - first, self.scratch_bytes, self.threads)
            first = self.first_halt(first)
            if first < self.count:
                kernel, job = (<Bound>self.parts[first]).kernel, &self.jobs[first].job
                with nogil:
                    kernel.redo(job, self.threads)
                memset(job.redo, 0, any_mark(job) + 1 - job.redo)
                first += 1
                PyErr_CheckSignals()

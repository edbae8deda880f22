# Bound convolutions on prepared weights as `Work` for a program: one layer, or a chain of them by bands.
# Builds on winograd/guard.pxi and _kernels.pyx.

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from cpython.mem cimport PyMem_Free
from libc.stdlib cimport free
from libc.string cimport memset

from fastconv._core.parallel cimport Worker
from fastconv._core.program cimport Work, new_zeros
from fastconv._core.shared cimport WINOGRAD
from fastconv._native.base.simd cimport real
from fastconv._native.base.tensor cimport AXES, Size, Tensor, reserve, volume
from fastconv._native.conv.plan cimport ConvJob, KernelPlan

# A part of a chain's result. Bands of one `kind` have the same shapes and borders, and differ in their offsets.
ctypedef struct Band:
    Size kind
    Size input
    Size output

ctypedef struct ChainJob:
    ConvJob* links  # for each kind of band, each layer
    Size length
    const Band* bands
    Size buffers[2]  # byte offsets into each thread's scratch memory, for the results between the layers
    Size scratch


cdef BoundConv bound_like(BoundConv other):
    cdef BoundConv bound = BoundConv.__new__(BoundConv)
    bound.kernel, bound.job, bound.threads, bound.prepared = other.kernel, other.job, other.threads, other.prepared
    bound.arrays = other.arrays
    return bound


cdef ConvKernel replanned(ConvKernel other, const ConvJob* job, layer, choice):
    cdef ConvKernel kernel = ConvKernel.__new__(ConvKernel)
    cdef KernelPlan plan = read_plan(layer, choice)
    plan.border, plan.clamp, plan.exact, plan.adapts = job.plan.border, job.plan.clamp, job.plan.exact, job.plan.adapts
    kernel.job, kernel.stage, kernel.slopes = job[0], other.stage, other.slopes
    start_job(&kernel.job, &plan)
    if other.fallback is not None:
        kernel.fallback = replanned(other.fallback, &other.fallback.job, layer, choice.fallback)
    return kernel


cdef Tensor channels_last_tensor(array, int rank) except *:
    """Describe a ([batch,] *spatial, channels) array. A memoryview would take several times as long."""
    cdef Py_buffer buffer
    cdef Tensor tensor
    cdef int axis, own, last
    PyObject_GetBuffer(array, &buffer, PyBUF_STRIDES)
    cdef bint fits = buffer.itemsize == sizeof(real) and rank < buffer.ndim <= rank + 2
    if fits:
        last = buffer.ndim - 1
        tensor.data, tensor.channels = <real*>buffer.buf, buffer.shape[last]
        tensor.channel_step = buffer.strides[last] // buffer.itemsize if tensor.channels > 1 else 1
        for axis in range(AXES):
            own = last - AXES + axis if axis >= AXES - rank else last - rank - 1 if axis == 0 else -1
            tensor.size[axis] = buffer.shape[own] if own >= 0 else 1
            tensor.step[axis] = buffer.strides[own] // buffer.itemsize if own >= 0 else 0
    PyBuffer_Release(&buffer)
    if not fits:
        raise ValueError("the array does not have the dtype and the axes that this kernel was planned for")
    return tensor


cdef BoundConv resized_kernel(BoundConv other, layer, choice, int rank, input, output, residual):
    cdef Tensor source = channels_last_tensor(input, rank), target = channels_last_tensor(output, rank)
    cdef BoundConv bound = bound_like(other)
    bound.kernel = replanned(other.kernel, &other.job, layer, choice)
    bound.kernel.start(&bound.job, &source, &target)
    bound.job.residual = NULL if residual is None else channels_last_tensor(residual, rank).data
    bound.arrays[0], bound.arrays[1] = source.data, target.data
    return bound


cdef ConvJob prepared_job(BoundConv bound) except *:
    cdef ConvJob job = bound.job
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
    cdef Worker inner = worker[0]
    cdef Size link, task
    inner.scratch += chain.scratch
    for link in range(chain.length):
        work.job = chain.links[band.kind * chain.length + link]
        work.job.input.data = between if link else work.job.input.data + band.input
        between = <real*>(worker.scratch + chain.buffers[link % 2])
        work.job.output.data = between if link < chain.length - 1 else work.job.output.data + band.output
        work.job.residual += band.output if work.job.residual else 0
        plan, inner.holds = schedule(&work, False), -1
        for task in range(plan.tasks):
            plan.task(&work, task, &inner)


cdef class Chain(Work):
    """Direct convolutions that one thread takes a band through, so that what lies between them stays in its cache.

    `kinds` has a list of bound layers for each kind of band, and `bands` a row with the fields of each `Band`. Of the
    dense arrays between the layers only the strides are used.
    """

    cdef ChainJob job

    def __init__(self, list kinds, const Size[:, ::1] bands, int threads):
        cdef AnyJob work
        cdef Size index, link, for_kernels = 0, scratch_bytes = 0
        cdef Size sizes[2]
        sizes[:] = [0, 0]
        self.kept, self.threads = (kinds, bands), threads
        self.job.bands, self.job.length = <const Band*>&bands[0, 0], len(kinds[0])
        self.job.links = <ConvJob*>new_zeros(len(kinds) * self.job.length, sizeof(ConvJob))
        for index in range(len(kinds) * self.job.length):
            link = index % self.job.length
            work.job = self.job.links[index] = prepared_job(kinds[index // self.job.length][link])
            if work.job.plan.method == WINOGRAD:
                raise ValueError("a chain has no place for Winograd's guard")
            for_kernels = max(for_kernels, schedule(&work, False).scratch_bytes)
            if link < self.job.length - 1:
                sizes[link % 2] = max(sizes[link % 2], volume(work.job.output.size) * work.job.output.channels)
        for link in range(2):
            self.job.buffers[link] = reserve(&scratch_bytes, sizes[link], sizeof(real))
        self.job.scratch = reserve(&scratch_bytes, for_kernels, 1)
        self.add_round(chain_task, &self.job, bands.shape[0], scratch_bytes)

    def __dealloc__(self):
        PyMem_Free(self.job.links)


cdef class ConvolutionWork(Work):
    """The round of one `BoundConv`, without its `earlier` ones. It halts if Winograd's guard refuses a tile."""

    cdef AnyJob work

    def __init__(self, BoundConv bound, int threads):
        cdef ConvJob* job = &self.work.job
        self.kept, self.threads = bound, threads
        job[0] = prepared_job(bound)
        if job.plan.method == WINOGRAD:
            start_guard(job)
        cdef Schedule plan = schedule(&self.work, False)
        self.add_round(plan.task, job, plan.tasks, plan.scratch_bytes)
        if job.redo:
            self.rounds[0].halts = any_mark(job)

    def __dealloc__(self):
        free(self.work.job.redo)

    cdef int resume(self, int threads) except -1:
        cdef ConvKernel kernel = (<BoundConv>self.kept).kernel
        cdef ConvJob* job = &self.work.job
        with nogil:
            kernel.redo(job, threads)
        memset(job.redo, 0, any_mark(job) + 1 - job.redo)
        return 0

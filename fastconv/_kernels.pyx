"""The compiled entry points of convolution. Arrays are (batch, channels, depth, height, width) views of any strides."""

from cpython.pycapsule cimport PyCapsule_New
from libc.stdlib cimport calloc, free
from libc.string cimport memchr, memset

from fastconv._native.simd cimport LANES, TILE_ROWS, TILE_VECTORS, divide_up, real
from fastconv._native.tensor cimport AXES, Size, Tensor, as_tensor, box_count, volume
from fastconv._parallel cimport Task, borrow_shared, return_shared, run_tasks
from fastconv.api cimport Runner

include "_native/copy.pxi"
include "_native/reader.pxi"
include "_native/prefetch.pxi"
include "_native/tile.pxi"
include "_native/job.pxi"
include "_native/weights.pxi"
include "_native/direct.pxi"
include "_native/direct_gradient.pxi"
include "_native/depthwise.pxi"
include "_native/transforms.pxi"
include "_native/tiling.pxi"
include "_native/winograd.pxi"
include "_native/winograd_gradient.pxi"
include "_native/limits.pxi"

lanes = LANES

# Every kind of job starts with a Job, so one block of memory can hold any of them.
ctypedef union AnyJob:
    Job job
    Direct direct
    DirectGradient direct_gradient
    Depthwise depthwise
    Winograd winograd

ctypedef struct Schedule:
    Task task
    Size tasks
    Size scratch_bytes


cdef Schedule schedule(AnyJob* work, bint for_gradient) noexcept nogil:
    cdef const Job* job = &work.job
    cdef Size boxes = box_count(job.size, job.plan.box), panels = panel_count(job), scratch_bytes
    cdef Size gradient_tasks = job.plan.partitions * panels * job.chunks
    if job.plan.method == WINOGRAD:
        plan_tiling(&work.winograd.tiling, &job.plan)
        scratch_bytes = lay_out_winograd(&work.winograd, for_gradient)
        if for_gradient:
            return Schedule(winograd_gradient_task, gradient_tasks, scratch_bytes)
        return Schedule(winograd_task, divide_up(work.winograd.tiles, job.plan.block) * panels, scratch_bytes)
    if job.plan.method == GROUP_VECTORS:
        scratch_bytes = lay_out_depthwise(&work.depthwise)
        if for_gradient:
            return Schedule(depthwise_gradient_task, job.plan.partitions * work.depthwise.blocks, scratch_bytes)
        return Schedule(depthwise_task, boxes * work.depthwise.blocks, scratch_bytes)
    if for_gradient:
        return Schedule(direct_gradient_task, gradient_tasks, lay_out_direct_gradient(&work.direct_gradient))
    return Schedule(direct_task, boxes * panels, lay_out_direct(&work.direct))


cdef Size prepared_size(const Job* job, Stage stage) noexcept nogil:
    cdef Tiling tiling
    if stage == TRANSFORMED:
        plan_tiling(&tiling, &job.plan)
        return panel_count(job) * job.chunks * volume(tiling.points) * transformed_plane(&job.plan, &tiling)
    return panel_count(job) * packed_panel_size(job) if stage == PACKED else 0


cdef int prepare_weights(const Job* job, Stage stage, real* prepared, int threads) except -1 nogil:
    cdef AnyJob work
    cdef Size parts = panel_count(job) * job.chunks
    work.job = job[0]
    work.job.prepared, work.job.stage = prepared, RAW
    if stage == PACKED:
        return run_tasks(pack_task, &work, parts, 0, threads if prepared_size(job, stage) > 1 << 14 else 1)
    return run_tasks(transform_weights_task, &work, parts, schedule(&work, False).scratch_bytes, threads)


cdef int run_forward(const Job* job, Stage stage, int threads) except -1 nogil:
    """Take the job's weights to `stage` if they are not prepared, and run it."""
    cdef AnyJob work
    cdef Schedule plan
    cdef char* memory = NULL
    work.job = job[0]
    work.job.stage = stage
    try:
        if stage != RAW and job.prepared == NULL:
            memory = borrow_shared(prepared_size(job, stage) * sizeof(real))
            work.job.prepared = <real*>memory
            prepare_weights(job, stage, work.job.prepared, threads)
        plan = schedule(&work, False)
        run_tasks(plan.task, &work, plan.tasks, plan.scratch_bytes, threads)
    finally:
        if memory:
            return_shared(memory)
    return 0


cdef bint run_gradient(const Job* job, int threads) except -1 nogil:
    """False if Winograd's guard gave up."""
    cdef AnyJob work
    cdef unsigned char gave_up = 0
    cdef Size partial_sums = prepared_size(job, PACKED) * job.plan.partitions if job.plan.partitions > 1 else 0
    work.job = job[0]
    work.job.stage, work.job.redo = RAW, &gave_up
    cdef Schedule plan = schedule(&work, True)
    cdef bint is_guarded = job.plan.method == WINOGRAD
    cdef Size verdicts = plan.tasks * job.plan.chunk * work.winograd.tiling.segments if is_guarded else 0
    cdef char* memory = borrow_shared(partial_sums * sizeof(real) + verdicts * sizeof(Verdict))
    work.job.prepared = <real*>memory
    if is_guarded:
        work.winograd.verdicts = work.job.prepared + partial_sums
    try:
        run_tasks(plan.task, &work, plan.tasks, plan.scratch_bytes, threads)
        gave_up = gave_up or (is_guarded and not are_all_trusted(&work.winograd))
        if partial_sums and not gave_up:
            run_tasks(add_partitions_task, &work, panel_count(job) * job.chunks, 0, threads)
    finally:
        return_shared(memory)
    return not gave_up


cdef class Kernel:
    """One planned convolution, for arrays of fixed shapes. The planner's fields are those of `Plan` in job.pxi.

    A Winograd kernel has a direct `fallback` with the same boxes, for what its guard refuses.
    """

    cdef Job job
    cdef Stage stage
    cdef Kernel fallback

    def __init__(self, Plan plan, int stage, Kernel fallback=None):
        cdef Tiling tiling
        if plan.method == WINOGRAD and not (fallback is not None and plan_tiling(&tiling, &plan)):
            raise ValueError("these Winograd tiles do not fit the kernel's tables")
        memset(&self.job, 0, sizeof(Job))
        start_job(&self.job, &plan)
        self.stage, self.fallback = <Stage>stage, fallback

    cdef int start(self, Job* job, const Tensor* input, const Tensor* output) except -1 nogil:
        cdef bint fits = input.channels == self.job.plan.groups * self.job.plan.inputs
        cdef int axis
        fits &= output.channels == self.job.plan.groups * self.job.plan.outputs
        for axis in range(AXES):
            fits &= input.size[axis] == self.job.plan.axes[axis].input
        if not fits:
            with gil:
                raise ValueError("the arrays do not have the shapes that this kernel was planned for")
        job[0] = self.job
        job.input, job.output = input[0], output[0]
        return 0

    cdef int run(self, Job* job, int threads) except -1 nogil:
        cdef Size boxes = box_count(job.size, job.plan.box)
        cdef Job redo
        if job.plan.method != WINOGRAD:
            return run_forward(job, self.stage, threads)
        job.redo = <unsigned char*>calloc(boxes, 1)
        if job.redo == NULL:
            with gil:
                raise MemoryError(f"cannot allocate {boxes} bytes of working memory")
        try:
            run_forward(job, self.stage, threads)
            if memchr(job.redo, 1, boxes):
                self.fallback.start(&redo, &job.input, &job.output)
                redo.weight, redo.bias, redo.residual, redo.redo = job.weight, job.bias, job.residual, job.redo
                run_forward(&redo, self.fallback.stage, threads)
        finally:
            free(job.redo)
        return 0

    def bind(
        self,
        const real[:, :, :, :, :] input,
        const real[:, :, :, :, :] weight,
        const real[::1] bias,
        real[:, :, :, :, :] output,
        int threads,
        const real[::1] prepared,
        const real[:, :, :, :, :] residual,
        Bound earlier,
    ):
        """A call on these arrays, after an `earlier` one. `residual` has the output's strides."""
        cdef Tensor source = as_tensor(input), target = as_tensor(output)
        cdef Bound bound = Bound.__new__(Bound)
        cdef Job* job = &bound.job
        self.start(job, &source, &target)
        job.weight = as_tensor(weight)
        job.bias = NULL if bias is None else &bias[0]
        job.prepared = NULL if prepared is None else <real*>&prepared[0]
        job.residual = NULL if residual is None else &residual[0, 0, 0, 0, 0]
        bound.kernel, bound.threads, bound.earlier = self, threads, earlier
        bound.weight, bound.bias, bound.prepared = weight, bias, prepared
        return bound

    def weight_gradient(
        self,
        const real[:, :, :, :, :] input,
        const real[:, :, :, :, :] output_gradient,
        real[:, :, :, :, :] gradient,
        int threads,
        double[:, ::1] bias_sums=None,
    ):
        """Write the weights' gradient into `gradient`. Group vectors also write each partition's `bias_sums`."""
        cdef Tensor source = as_tensor(input), target = as_tensor(output_gradient)
        cdef bint done
        cdef Job job
        self.start(&job, &source, &target)
        job.weight, job.bias_sums = as_tensor(gradient), NULL if bias_sums is None else &bias_sums[0, 0]
        with nogil:
            done = run_gradient(&job, threads)
        if not done:
            self.fallback.weight_gradient(input, output_gradient, gradient, threads)

    def prepared_size(self):
        """How many numbers `prepare` writes."""
        return prepared_size(&self.job, self.stage)

    def prepare(self, const real[:, :, :, :, :] weight, real[::1] prepared, int threads):
        """Pack or transform the weights once, for many bound calls."""
        cdef Job job = self.job
        job.weight = as_tensor(weight)
        with nogil:
            prepare_weights(&job, self.stage, &prepared[0], threads)

    def measure(self, bint channels_last, bint for_gradient):
        """The number of tasks, and the bytes of scratch memory that each thread needs."""
        cdef AnyJob work
        work.job = self.job
        work.job.stage = RAW if for_gradient else self.stage
        work.job.input.channel_step = work.job.output.channel_step = channels_last
        cdef Schedule plan = schedule(&work, for_gradient)
        return plan.tasks, plan.scratch_bytes


cdef class Bound:
    """Kernels with their arrays, ready to run."""

    cdef Kernel kernel
    cdef Job job
    cdef int threads
    cdef Bound earlier
    cdef Runner runner
    # Kept alive here. The input and the output are the caller's to keep.
    cdef const real[:, :, :, :, :] weight
    cdef const real[::1] bias
    cdef const real[::1] prepared

    def __call__(self, int threads):
        with nogil:
            run_bound(<void*>self, self.job.input.data, self.job.output.data, threads)

    @property
    def capsule(self):
        self.runner.context, self.runner.function = <void*>self, run_bound
        return PyCapsule_New(&self.runner, "fastconv.Runner.1", NULL)


cdef int run_bound(void* bound, const void* input, void* output, int threads) except -1 nogil:
    cdef Job job = (<Bound>bound).job
    if (<Bound>bound).earlier is not None:
        run_bound(<void*>(<Bound>bound).earlier, input, output, threads)
    job.input.data, job.output.data = <real*>input, <real*>output
    return (<Bound>bound).kernel.run(&job, min(threads, (<Bound>bound).threads))


def multiply_add_peak(Size repeats, int threads):
    """Run a loop of nothing but multiply-adds on each thread, and return the number of floating-point operations."""
    with nogil:
        run_tasks(multiply_add_task, &repeats, threads, sizeof(real), threads)
    return 2 * TILE_ROWS * TILE_VECTORS * LANES * repeats * threads


def stream_copy(const real[::1] source, real[::1] target, int threads):
    """Copy an array on all threads."""
    cdef Stream stream = Stream(&source[0], &target[0], min(source.shape[0], target.shape[0]))
    with nogil:
        run_tasks(stream_task, &stream, divide_up(stream.count, STREAMED), 0, threads)

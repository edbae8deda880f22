"""The compiled entry points of convolution. Arrays are (batch, channels, depth, height, width) views of any strides."""

from cpython.pycapsule cimport PyCapsule_New
from libc.limits cimport INT_MAX
from libc.math cimport INFINITY
from libc.stdlib cimport free
from libc.string cimport memset

from fastconv._core.parallel cimport Round, Task, borrow_shared, check_signals, return_shared, run_rounds, run_tasks
from fastconv._core.replay cimport BoundKernel
from fastconv._core.shared cimport GROUP_VECTORS, PACKED, RAW, SCATTER, TRANSFORMED, WINOGRAD, Border, Stage
from fastconv._native.base.activation cimport CLAMP, Activation, activation_from, clamp_of, no_clamp
from fastconv._native.base.simd cimport LANES, TILE_ROWS, TILE_VECTORS, divide_up, real
from fastconv._native.base.tensor cimport (
    AXES, X, Box, Size, Tensor, add_totals, as_tensor, box_at, box_count, reserve, volume,
)
from fastconv._native.conv.plan cimport ConvJob, InputMap, KernelPlan
from fastconv.api cimport Runner

include "_native/base/copy.pxi"
include "_native/base/activate.pxi"
include "_native/conv/reader.pxi"
include "_native/conv/prefetch.pxi"
include "_native/conv/tile.pxi"
include "_native/conv/rounding.pxi"
include "_native/conv/balance.pxi"
include "_native/conv/job.pxi"
include "_native/conv/epilogue.pxi"
include "_native/conv/exact.pxi"
include "_native/conv/weights.pxi"
include "_native/conv/direct.pxi"
include "_native/conv/direct_gradient.pxi"
include "_native/conv/depthwise.pxi"
include "_native/winograd/transforms.pxi"
include "_native/winograd/tiling.pxi"
include "_native/winograd/job.pxi"
include "_native/winograd/weights.pxi"
include "_native/winograd/guard.pxi"
include "_native/winograd/forward.pxi"
include "_native/winograd/sparse.pxi"
include "_native/winograd/gradient.pxi"
include "_native/conv/scatter.pxi"
include "_native/conv/fold.pxi"
include "_native/conv/limits.pxi"

lanes = LANES
finest_divisor = FINEST_DIVISOR

# Every kind of job starts with a ConvJob, so one block of memory can hold any of them.
ctypedef union AnyJob:
    ConvJob job
    Direct direct
    DirectGradient direct_gradient
    Depthwise depthwise
    Winograd winograd
    Scatter scatter

ctypedef struct Schedule:
    Task task
    Size tasks
    Size scratch_bytes


cdef Schedule schedule(AnyJob* work, bint for_gradient) noexcept nogil:
    cdef const ConvJob* job = &work.job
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
    if job.plan.method == SCATTER:
        return Schedule(scatter_task, boxes * panels, lay_out_scatter(&work.scatter))
    if for_gradient:
        return Schedule(direct_gradient_task, gradient_tasks, lay_out_direct_gradient(&work.direct_gradient))
    return Schedule(direct_task, boxes * panels, lay_out_direct(&work.direct))


cdef Size prepared_size(const ConvJob* job, Stage stage) noexcept nogil:
    cdef Size size = balance_size(job)
    cdef Tiling tiling
    if stage == TRANSFORMED:
        plan_tiling(&tiling, &job.plan)
        return size + panel_count(job) * job.chunks * volume(tiling.points) * transformed_plane(&job.plan, &tiling)
    # A scatter's narrow panel ends within a vector, which is read whole.
    return size + (packed_size(job) + LANES if stage == PACKED else 0)


cdef int balance_weights(const ConvJob* job, int threads) except -1 nogil:
    return run_tasks(balance_task, job, job.plan.groups, balance_scratch_bytes(job), threads) if job.plan.rounds else 0


cdef Schedule schedule_weights(AnyJob* work, const ConvJob* job, Stage stage) noexcept nogil:
    cdef Size parts = panel_count(job) * job.chunks
    work.job = job[0]
    work.job.stage = RAW
    if stage == PACKED:
        return Schedule(pack_task, parts, full_part_size(job, False) * sizeof(real) if packs_rounded(job) else 0)
    return Schedule(transform_weights_task, parts, schedule(work, False).scratch_bytes)


cdef int run_in_turn(
    const Schedule* first, const void* first_job, const Schedule* second, const void* second_job, int threads,
) except -1 nogil:
    cdef Round rounds[2]
    rounds[0] = Round(first.task, first_job, first.tasks, NULL)
    rounds[1] = Round(second.task, second_job, second.tasks, NULL)
    return run_rounds(rounds, 2, max(first.scratch_bytes, second.scratch_bytes), threads)


cdef int run_forward(const ConvJob* job, Stage stage, int threads) except -1 nogil:
    """Take the job's weights to `stage` if they are not prepared, and run it."""
    cdef AnyJob work, packing
    work.job = job[0]
    work.job.stage = stage
    cdef Schedule plan = schedule(&work, False), before
    if job.prepared or (stage == RAW and not job.plan.rounds):
        return run_tasks(plan.task, &work, plan.tasks, plan.scratch_bytes, threads)
    cdef char* memory = borrow_shared(prepared_size(job, stage) * sizeof(real))
    use_prepared(&work.job, <real*>memory)
    try:
        balance_weights(&work.job, threads)
        if stage == RAW:
            return run_tasks(plan.task, &work, plan.tasks, plan.scratch_bytes, threads)
        before = schedule_weights(&packing, &work.job, stage)
        return run_in_turn(&before, &packing, &plan, &work, threads)
    finally:
        return_shared(memory)


cdef bint run_gradient(const ConvJob* job, real* bias_gradient, int threads) except -1 nogil:
    """False if Winograd's guard gave up. Only group vectors can find a `bias_gradient`."""
    cdef AnyJob work
    cdef unsigned char gave_up = 0
    cdef bint is_guarded = job.plan.method == WINOGRAD, is_cut = job.plan.partitions > 1
    if is_guarded and job.plan.exact and are_both_whole(&job.output, &job.input, FINEST_DIVISOR):
        return False
    if is_guarded and job.plan.adapts and are_both_sparse(job):
        return False
    work.job = job[0]
    work.job.stage, work.job.redo = RAW, &gave_up
    cdef Schedule plan = schedule(&work, True)
    cdef Schedule adding = Schedule(add_partitions_task, panel_count(job) * job.chunks, 0)
    cdef Size total = 0
    reserve(&total, panel_count(job) * packed_panel_size(job) * job.plan.partitions * is_cut, sizeof(real))
    cdef Size verdicts = reserve(
        &total, plan.tasks * job.plan.chunk * work.winograd.tiling.segments if is_guarded else 0, sizeof(Verdict)
    )
    cdef Size bias_sums = reserve(
        &total, job.plan.partitions * job.output.channels if bias_gradient else 0, sizeof(double)
    )
    cdef char* memory = borrow_shared(total)
    work.job.prepared = <real*>memory
    work.job.bias_sums = <double*>(memory + bias_sums) if bias_gradient else NULL
    if is_guarded:
        work.winograd.verdicts = memory + verdicts
    try:
        if is_cut:
            run_in_turn(&plan, &work, &adding, &work, threads)
        else:
            run_tasks(plan.task, &work, plan.tasks, plan.scratch_bytes, threads)
        if bias_gradient:
            add_totals(work.job.bias_sums, job.plan.partitions, job.output.channels, bias_gradient)
        return not (gave_up or (is_guarded and not are_all_trusted(&work.winograd)))
    finally:
        return_shared(memory)


cdef class ConvKernel:
    """One planned convolution, for arrays of fixed shapes.

    A Winograd kernel has a direct `fallback` with the same boxes, for what its guard refuses.
    """

    cdef ConvJob job
    cdef Stage stage
    cdef ConvKernel fallback
    cdef const real[::1] slopes

    def __init__(
        self, layer, int border, choice, activation, const real[::1] slopes, bint exact, bint adapts,
        ConvKernel fallback,
    ):
        cdef Tiling tiling
        cdef KernelPlan plan = read_plan(layer, choice)
        cdef Activation epilogue = activation_from(activation)
        plan.border, plan.clamp, plan.exact, plan.adapts = <Border>border, no_clamp(), exact, adapts
        if epilogue.kind == CLAMP:
            plan.clamp = clamp_of(&epilogue)
            epilogue.slope, epilogue.lower, epilogue.upper = 1, -INFINITY, INFINITY
        if plan.method == WINOGRAD and not (fallback is not None and plan_tiling(&tiling, &plan)):
            raise ValueError("these Winograd tiles do not fit the kernel's tables")
        memset(&self.job, 0, sizeof(ConvJob))
        start_job(&self.job, &plan)
        self.stage, self.fallback, self.slopes = choice.stage, fallback, slopes
        self.job.epilogue, self.job.has_epilogue = epilogue, not activation.is_clamp
        self.job.slopes = NULL if slopes is None else &slopes[0]

    cdef int start(self, ConvJob* job, const Tensor* input, const Tensor* output) except -1 nogil:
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

    cdef int run(self, ConvJob* job, int threads) except -1 nogil:
        if job.plan.method != WINOGRAD:
            return run_forward(job, self.stage, threads)
        start_guard(job)
        try:
            if not (job.plan.adapts and refuses_most_tiles(job)):
                run_forward(job, self.stage, threads)
            self.redo(job, threads)
        finally:
            free(job.redo)
        return 0

    cdef int redo(self, const ConvJob* job, int threads) except -1 nogil:
        """Replace the outputs that Winograd's guard refused."""
        cdef ConvJob redo
        if not any_mark(job)[0]:
            return 0
        self.fallback.start(&redo, &job.input, &job.output)
        redo.weight, redo.scale, redo.bias = job.weight, job.scale, job.bias
        redo.residual, redo.addend, redo.has_epilogue, redo.redo = job.residual, job.addend, job.has_epilogue, job.redo
        return run_forward(&redo, self.fallback.stage, threads)

    def bind(
        self,
        const real[:, :, :, :, :] input,
        const real[:, :, :, :, :] weight,
        const real[::1] bias,
        real[:, :, :, :, :] output,
        int threads,
        const real[::1] prepared,
        const real[:, :, :, :, :] residual,
        BoundConv earlier,
    ):
        """A call on these arrays, after an `earlier` one. `residual` has the output's strides."""
        cdef Tensor source = as_tensor(input), target = as_tensor(output)
        cdef BoundConv bound = BoundConv.__new__(BoundConv)
        cdef ConvJob* job = &bound.job
        self.start(job, &source, &target)
        job.weight = as_tensor(weight)
        job.bias = NULL if bias is None else &bias[0]
        use_prepared(job, NULL if prepared is None else <real*>&prepared[0])
        job.residual = NULL if residual is None else &residual[0, 0, 0, 0, 0]
        bound.kernel, bound.threads, bound.earlier, bound.prepared = self, threads, earlier, prepared
        bound.arrays[:] = [job.input.data, job.output.data, job.weight.data, <void*>job.bias]
        return bound

    def bind_gradient(
        self,
        const real[:, :, :, :, :] input,
        const real[:, :, :, :, :] output_gradient,
        real[:, :, :, :, :] gradient,
        real[::1] bias_gradient,
        int threads,
    ):
        """A call that writes the weights' `gradient`. Group vectors can find the `bias_gradient` on their way."""
        cdef Tensor source = as_tensor(input), target = as_tensor(output_gradient)
        cdef BoundGradient bound = BoundGradient.__new__(BoundGradient)
        self.start(&bound.job, &source, &target)
        bound.job.weight, bound.kernel, bound.threads = as_tensor(gradient), self, threads
        bound.arrays[:] = [source.data, target.data, bound.job.weight.data, NULL]
        if bias_gradient is not None:
            bound.arrays[3] = &bias_gradient[0]
        return bound

    def any_sums_only_zeros(
        self, const real[:, :, :, :, :] input, const real[:, :, :, :, :] output_gradient, const Size[::1] weights
    ):
        """Whether the gradient of any of these weights, which are numbered in C order, is a sum of zeros."""
        cdef Tensor source = as_tensor(input), target = as_tensor(output_gradient)
        cdef ConvJob job
        self.start(&job, &source, &target)
        cdef Box everything = box_at(job.size, job.size, 0)
        cdef Size index, pair, output, channel
        cdef bint found = False
        with nogil:
            for index in range(weights.shape[0]):
                check_signals()
                pair = weights[index] // job.taps
                output = pair // job.plan.inputs
                channel = output // job.plan.outputs * job.plan.inputs + pair % job.plan.inputs
                found = found or sums_only_zeros(&job, &everything, channel, output, weights[index] % job.taps)
        return found

    def prepared_size(self):
        """How many numbers `prepare` writes."""
        return prepared_size(&self.job, self.stage)

    def prepare(self, const real[:, :, :, :, :] weight, const real[::1] scale, real[::1] prepared, int threads):
        """Pack or transform the weights once, for many bound calls. `scale` has a factor for each output channel."""
        cdef ConvJob job = self.job
        job.weight, job.scale = as_tensor(weight), NULL if scale is None else &scale[0]
        use_prepared(&job, &prepared[0])
        cdef AnyJob work
        cdef Schedule plan = schedule_weights(&work, &job, self.stage)
        with nogil:
            balance_weights(&job, threads)
            run_tasks(plan.task, &work, plan.tasks, plan.scratch_bytes, threads)

    def measure(self, bint channels_last, bint for_gradient):
        """The number of tasks, and the bytes of scratch memory that each thread needs."""
        cdef AnyJob work
        work.job = self.job
        work.job.stage = RAW if for_gradient else self.stage
        work.job.input.channel_step = work.job.output.channel_step = channels_last
        work.job.input.step[X] = self.job.plan.groups * self.job.plan.inputs
        work.job.input.size[X] = self.job.plan.axes[X].input
        cdef Schedule plan = schedule(&work, for_gradient)
        return plan.tasks, plan.scratch_bytes


cdef class BoundConv(BoundKernel):
    """Kernels with their arrays: the input, the output, the weights and the bias."""

    cdef ConvKernel kernel
    cdef ConvJob job
    cdef int threads
    cdef readonly BoundConv earlier
    cdef Runner runner
    cdef object maps
    cdef const real[::1] prepared

    cdef int run(self, void** arrays) except -1 nogil:
        return self.run_on(arrays, INT_MAX)

    cdef int run_on(self, void** arrays, int threads) except -1 nogil:
        cdef ConvJob job = self.job
        if self.earlier is not None:
            self.earlier.run_on(arrays, threads)
        job.input.data, job.output.data = <real*>arrays[0], <real*>arrays[1]
        job.weight.data, job.bias = <real*>arrays[2], <real*>arrays[3]
        return self.kernel.run(&job, min(threads, self.threads))

    def copy(self):
        """It has no `earlier` ones."""
        return bound_like(self)

    def resized(self, layer, choice, int rank, input, output, residual):
        """For other lengths of its layer, and a `choice` with the same format. The arrays have their channels last."""
        return resized_kernel(self, layer, choice, rank, input, output, residual)

    def scale_weights(self, const real[::1] scale):
        """Tell it the `scale` that its weights were prepared with, for Winograd's fallback. The caller keeps it."""
        self.job.scale = &scale[0]
        if self.earlier is not None:
            self.earlier.scale_weights(scale)

    def add_last(self, const real[:, :, :, :, :] addend):
        """Add an array of the output's shape after the activation. The caller keeps it."""
        self.job.addend, self.job.has_epilogue = as_tensor(addend), True
        if self.earlier is not None:
            self.earlier.add_last(addend)

    def map_input(self, const real[:, :] factors, const real[:, :] terms, clamp):
        """Read ``clamp(input * factors + terms)`` if it can. Both have a row for each image, or one for all."""
        cdef Activation activation = activation_from(clamp)
        cdef Size item = sizeof(real)
        if self.earlier or not can_map_input(&self.job) or not factors.strides[1] == terms.strides[1] == item:
            return False
        self.maps, self.job.input_map = (factors, terms), InputMap(
            &factors[0, 0], &terms[0, 0], factors.strides[0] // item if factors.shape[0] > 1 else 0,
            terms.strides[0] // item if terms.shape[0] > 1 else 0, clamp_of(&activation),
        )
        return True

    @property
    def capsule(self):
        self.runner.context, self.runner.function = <void*>self, run_bound
        return PyCapsule_New(&self.runner, "fastconv.Runner.1", NULL)


cdef int run_bound(void* bound, const void* input, void* output, int threads) except -1 nogil:
    cdef void** arrays = (<BoundConv>bound).arrays
    return (<BoundConv>bound).run_on([<void*>input, output, arrays[2], arrays[3]], threads)


cdef class BoundGradient(BoundKernel):
    """A kernel with its arrays: the input, and the gradients of the output, the weights and the bias."""

    cdef ConvKernel kernel
    cdef ConvJob job
    cdef int threads

    cdef int run(self, void** arrays) except -1 nogil:
        cdef ConvJob job = self.job, direct
        job.input.data, job.output.data, job.weight.data = <real*>arrays[0], <real*>arrays[1], <real*>arrays[2]
        if not run_gradient(&job, <real*>arrays[3], self.threads):
            self.kernel.fallback.start(&direct, &job.input, &job.output)
            direct.weight = job.weight
            run_gradient(&direct, NULL, self.threads)
        return 0


include "_native/conv/program.pxi"


def activate(real[:, :, :, :, :] output, activation, const real[::1] slopes):
    """Apply an activation in place, to outputs that no kernel wrote."""
    cdef Tensor tensor = as_tensor(output)
    cdef Activation own = activation_from(activation)
    cdef Stored stored = Stored(tensor.data, NULL, NULL)
    cdef StoredAxis axes[AXES + 1]
    cdef int axis
    if slopes is not None:
        stored.slopes = &slopes[0]
    axes[AXES] = StoredAxis(tensor.channels, tensor.channel_step, 0, slopes is not None)
    for axis in range(AXES):
        axes[axis] = StoredAxis(tensor.size[axis], tensor.step[axis], 0, 0)
    with nogil:
        activate_block(&own, stored, axes)


def fold_border(const real[:, :, :, :, :] padded, first, int border, real[:, :, :, :, :] gradient, int threads):
    """Add the gradient of a box of the padded input, which starts at position `first`, to that of the input."""
    cdef Fold fold
    fold.padded, fold.gradient, fold.border = as_tensor(padded), as_tensor(gradient), <Border>border
    fold.first = first
    fold.channels = FOLDED_BYTES * fold.padded.size[0] // (volume(fold.padded.size) * <Size>sizeof(real))
    fold.channels = max(fold.channels, 4 * LANES if fold.padded.channel_step == 1 else 1)
    fold.blocks = divide_up(fold.padded.channels, fold.channels)
    with nogil:
        run_tasks(fold_task, &fold, fold.padded.size[0] * fold.blocks, 0, threads)


def hold_whole_numbers(const real[:, :, :, :, :] left, const real[:, :, :, :, :] right, real divisor):
    """Whether both arrays hold only multiples of `1 / divisor`, besides values that are not finite."""
    cdef Tensor first = as_tensor(left), second = as_tensor(right)
    cdef bint found
    with nogil:
        found = are_both_whole(&first, &second, divisor)
    return found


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

"""The compiled entry points of pooling. Arrays are (batch, channels, depth, height, width) views of any strides."""

from libc.string cimport memset

from fastconv._core.parallel cimport Task, borrow_shared, return_shared, run_tasks
from fastconv._core.program cimport Work
from fastconv._core.replay cimport BoundKernel
from fastconv._core.shared cimport LARGE_WINDOWS, ROWS, PoolMethod
from fastconv._native.base.simd cimport divide_up, real, whole_vectors
from fastconv._native.base.tensor cimport AXES, X, Axis, Size, Tensor, add_totals, as_tensor, box_count, volume
from fastconv._native.pool.plan cimport PoolJob, PoolPlan

include "../_native/base/copy.pxi"
include "../_native/pool/windows.pxi"
include "../_native/pool/channels.pxi"
include "../_native/pool/rows.pxi"
include "../_native/pool/sums.pxi"
include "../_native/pool/large.pxi"


cdef void bind_indices(PoolJob* pool, const long long[:, :, :, :, :] indices) noexcept:
    cdef int axis
    pool.indices = <long long*>&indices[0, 0, 0, 0, 0]
    pool.index_channel_step = indices.strides[1] // <Size>sizeof(long long)
    for axis in range(AXES):
        pool.index_step[axis] = indices.strides[axis + (axis > 0)] // <Size>sizeof(long long)


cdef inline bint is_in_place(const PoolJob* pool, const Tensor* tensor) noexcept:
    return tensor.channel_step == 1 or pool.plan.channels == 1


cdef class BoundPool(BoundKernel):
    """A pool with its arrays: the input, the output, the input's gradient and the indices."""

    cdef PoolJob pool
    cdef Task task
    cdef Size tasks
    cdef Size scratch_bytes
    cdef int threads

    cdef int run(self, void** arrays) except -1 nogil:
        cdef PoolJob pool = self.pool
        cdef long long stray = 0
        pool.input.data, pool.output.data, pool.gradient.data = <real*>arrays[0], <real*>arrays[1], <real*>arrays[2]
        pool.indices, pool.stray = <long long*>arrays[3], &stray
        run_tasks(self.task, &pool, self.tasks, self.scratch_bytes, self.threads)
        if stray:
            with gil:
                raise ValueError(f"indices must be from 0 to {pool.gradient.size[X] - 1}, got {stray}")
        return 0

    def as_work(self):
        """A forward pool for a program."""
        cdef Work work = Work()
        work.kept, work.threads = self, self.threads
        work.add_round(self.task, &self.pool, self.tasks, self.scratch_bytes)
        return work


cdef BoundPool bound_pool(Task task, const PoolJob* pool, const Tensor* tensor, Size scratch, int threads):
    cdef BoundPool bound = BoundPool.__new__(BoundPool)
    bound.pool, bound.task, bound.scratch_bytes, bound.threads = pool[0], task, scratch * sizeof(real), threads
    bound.tasks = box_count(tensor.size, pool.plan.box) * divide_up(tensor.channels, pool.plan.channels)
    bound.arrays[:] = [pool.input.data, pool.output.data, pool.gradient.data, pool.indices]
    return bound


cdef class PoolKernel:
    """One planned pool."""

    cdef PoolJob pool
    cdef PoolMethod method
    cdef int threads

    def __init__(self, plan, choice, int threads):
        cdef PoolPlan* own = &self.pool.plan
        memset(&self.pool, 0, sizeof(PoolJob))
        for index, axis in enumerate(plan.axes):
            own.axes[index] = Axis(axis.input, axis.output, axis.kernel, axis.stride, axis.dilation, axis.before)
            own.padded_stop[index], own.box[index] = plan.padded_stop[index], choice.box[index]
        own.adaptive, own.averages, own.counts_padding = plan.adaptive, plan.averages, plan.counts_padding
        own.clears_gradient, own.divisor = plan.clears_gradient, plan.divisor
        own.channels, own.loads_whole_rows, own.region = choice.channels, choice.loads_whole_rows, choice.region
        self.method, self.threads = choice.method, threads

    def bind(
        self,
        const real[:, :, :, :, :] input,
        real[:, :, :, :, :] output,
        long long[:, :, :, :, :] indices,
        corner=None,
        origin=None,
    ):
        """A call that pools. The arrays may be parts of the planned ones, which start at `corner` and `origin`."""
        cdef PoolJob pool = self.pool
        cdef Size scratch = 0
        pool.input, pool.output = as_tensor(input), as_tensor(output)
        if origin is not None:
            pool.corner = corner
            pool.origin = origin
        if indices is not None:
            bind_indices(&pool, indices)
        if self.method == LARGE_WINDOWS:
            scratch = pool.plan.channels * sizeof(double) // sizeof(real)
            if pool.plan.averages and is_halved(volume(pool.input.size) // pool.input.size[0]):
                scratch *= MOST_HALVINGS
            return bound_pool(large_windows_task, &pool, &pool.output, scratch, self.threads)
        if self.method == ROWS:
            # The planner has checked the steps along the row, but those of a single element can be anything.
            pool.input.step[X] = pool.input.channels if pool.input.channel_step == 1 else 1
            return bound_pool(pool_rows_task, &pool, &pool.output, rows_scratch(&pool), self.threads)
        if not (is_in_place(&pool, &pool.input) and is_in_place(&pool, &pool.output)):
            scratch = volume(pool.plan.box) * whole_vectors(pool.plan.channels)
            scratch += 0 if is_in_place(&pool, &pool.input) else patch_size(&pool.plan)
        return bound_pool(pool_task, &pool, &pool.output, scratch, self.threads)

    def bind_gradient(
        self,
        const real[:, :, :, :, :] output_gradient,
        const real[:, :, :, :, :] input,
        real[:, :, :, :, :] gradient,
    ):
        """A call that writes the input's gradient. An average does not read `input`."""
        cdef PoolJob pool = self.pool
        pool.input, pool.output, pool.gradient = as_tensor(input), as_tensor(output_gradient), as_tensor(gradient)
        cdef bint in_place = is_in_place(&pool, &pool.input) and is_in_place(&pool, &pool.output)
        in_place &= is_in_place(&pool, &pool.gradient)
        cdef Size scratch = 0 if in_place else 3 * patch_size(&pool.plan)
        return bound_pool(pool_gradient_task, &pool, &pool.gradient, scratch, self.threads)


def bind_scatter(
    const real[:, :, :, :, :] output_gradient,
    const long long[:, :, :, :, :] indices,
    real[:, :, :, :, :] gradient,
    Size channels,
    bint clears,
    int threads,
):
    """A call that adds a max pool's gradient at its indices, `channels` to a task. `gradient` has one row an image."""
    cdef PoolJob pool
    memset(&pool, 0, sizeof(PoolJob))
    pool.output, pool.gradient = as_tensor(output_gradient), as_tensor(gradient)
    pool.plan.box[:] = [1, 1, 1, gradient.shape[4]]
    pool.plan.channels, pool.clears = channels, clears
    bind_indices(&pool, indices)
    return bound_pool(scatter_task, &pool, &pool.gradient, 0, threads)


cdef class BoundSums(BoundKernel):
    """A call that sums each channel of `array` into `result`, a box at a time, in so many `partitions`."""

    cdef ChannelSums job
    cdef int threads

    def __init__(self, const real[:, :, :, :, :] array, real[::1] result, box, Size partitions, int threads):
        self.job.tensor, self.job.partitions, self.threads = as_tensor(array), partitions, threads
        self.job.box = box
        self.arrays[:] = [self.job.tensor.data, &result[0], NULL, NULL]

    cdef int run(self, void** arrays) except -1 nogil:
        cdef ChannelSums job = self.job
        cdef Size tasks = job.partitions * divide_up(job.tensor.channels, SUMMED_CHANNELS)
        job.tensor.data = <real*>arrays[0]
        job.totals = <double*>borrow_shared(job.partitions * job.tensor.channels * sizeof(double))
        try:
            run_tasks(channel_sums_task, &job, tasks, SUMMED_CHANNELS * sizeof(double), self.threads)
            add_totals(job.totals, job.partitions, job.tensor.channels, <real*>arrays[1])
        finally:
            return_shared(<char*>job.totals)
        return 0

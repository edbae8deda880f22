"""The compiled entry points of pooling. Arrays are (batch, channels, depth, height, width) views of any strides."""

from libc.string cimport memset

from fastconv._native.simd cimport LANES, divide_up, real, whole_vectors
from fastconv._native.tensor cimport AXES, X, Size, Tensor, as_tensor, box_count, volume
from fastconv._parallel cimport Task, run_tasks

include "_native/copy.pxi"
include "_native/pool.pxi"
include "_native/pool_channels.pxi"
include "_native/pool_rows.pxi"
include "_native/sums.pxi"

lanes = LANES

cdef enum Method:
    CHANNELS, ROWS, LARGE_WINDOWS


cdef void bind_indices(Pool* pool, const long long[:, :, :, :, :] indices) noexcept:
    cdef int axis
    pool.indices = <long long*>&indices[0, 0, 0, 0, 0]
    pool.index_channel_step = indices.strides[1] // <Size>sizeof(long long)
    for axis in range(AXES):
        pool.index_step[axis] = indices.strides[axis + (axis > 0)] // <Size>sizeof(long long)


cdef inline bint is_in_place(const Pool* pool, const Tensor* tensor) noexcept:
    return tensor.channel_step == 1 or pool.plan.channels == 1


cdef int run(Task task, const Pool* pool, const Tensor* tensor, Size scratch, int threads) except -1:
    cdef Size tasks = box_count(tensor.size, pool.plan.box) * divide_up(tensor.channels, pool.plan.channels)
    with nogil:
        run_tasks(task, pool, tasks, scratch * sizeof(real), threads)
    return 0


cdef class Kernel:
    """One planned pool. The planner's fields are those of `PoolPlan` in pool.pxi."""

    cdef Pool pool
    cdef Method method
    cdef int threads

    def __init__(self, PoolPlan plan, int method, int threads):
        memset(&self.pool, 0, sizeof(Pool))
        self.pool.plan, self.method, self.threads = plan, <Method>method, threads

    def forward(
        self,
        const real[:, :, :, :, :] input,
        real[:, :, :, :, :] output,
        long long[:, :, :, :, :] indices,
        corner=None,
        origin=None,
    ):
        """Pool `input` into `output`. They may be parts of the planned arrays, which start at `corner` and `origin`."""
        cdef Pool pool = self.pool
        cdef Size scratch = 0
        pool.input, pool.output = as_tensor(input), as_tensor(output)
        if origin is not None:
            pool.corner = corner
            pool.origin = origin
        if indices is not None:
            bind_indices(&pool, indices)
        if self.method == LARGE_WINDOWS:
            run(
                large_average_task, &pool, &pool.output, pool.plan.channels * sizeof(double) // sizeof(real),
                self.threads,
            )
        elif self.method == ROWS:
            # The planner has checked the steps along the row, but those of a single cell can be anything.
            pool.input.step[X] = pool.input.channels if pool.input.channel_step == 1 else 1
            run(pool_rows_task, &pool, &pool.output, rows_scratch(&pool), self.threads)
        else:
            if not (is_in_place(&pool, &pool.input) and is_in_place(&pool, &pool.output)):
                scratch = volume(pool.plan.box) * whole_vectors(pool.plan.channels)
                scratch += 0 if is_in_place(&pool, &pool.input) else patch_size(&pool.plan)
            run(pool_task, &pool, &pool.output, scratch, self.threads)

    def backward(
        self,
        const real[:, :, :, :, :] output_gradient,
        const real[:, :, :, :, :] input,
        real[:, :, :, :, :] gradient,
    ):
        """Write the input's gradient. An average does not read `input`."""
        cdef Pool pool = self.pool
        pool.input, pool.output, pool.gradient = as_tensor(input), as_tensor(output_gradient), as_tensor(gradient)
        cdef bint in_place = is_in_place(&pool, &pool.input) and is_in_place(&pool, &pool.output)
        in_place &= is_in_place(&pool, &pool.gradient)
        run(pool_gradient_task, &pool, &pool.gradient, 0 if in_place else 3 * patch_size(&pool.plan), self.threads)


def scatter(
    const real[:, :, :, :, :] output_gradient,
    const long long[:, :, :, :, :] indices,
    real[:, :, :, :, :] gradient,
    Size channels,
    bint clears,
    int threads,
):
    """Add a max pool's gradient at its indices, so many channels to a task. `gradient` has one row an image."""
    cdef Pool pool
    memset(&pool, 0, sizeof(Pool))
    pool.output, pool.gradient = as_tensor(output_gradient), as_tensor(gradient)
    pool.plan.box[:] = [1, 1, 1, gradient.shape[4]]
    pool.plan.channels, pool.clears = channels, clears
    bind_indices(&pool, indices)
    run(scatter_task, &pool, &pool.gradient, 0, threads)


def channel_sums(const real[:, :, :, :, :] array, box, double[:, ::1] totals, int threads):
    """Sum each channel of `array`, a box at a time, into as many partial sums as `totals` has rows."""
    cdef ChannelSums job
    job.tensor, job.partitions, job.totals = as_tensor(array), totals.shape[0], &totals[0, 0]
    job.box = box
    cdef Size tasks = job.partitions * divide_up(job.tensor.channels, SUMMED_CHANNELS)
    with nogil:
        run_tasks(channel_sums_task, &job, tasks, SUMMED_CHANNELS * sizeof(double), threads)

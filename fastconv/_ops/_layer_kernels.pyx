"""The compiled entry points of fastconv.nn. Its Python side checks shapes, and passes no empty array."""

from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memset

from fastconv._core.parallel cimport run_tasks
from fastconv._native.base.simd cimport divide_up, real
from fastconv._native.base.tensor cimport Size

include "../_native/ops/entropy.pxi"
include "../_native/ops/dropout.pxi"
include "../_native/ops/sweep.pxi"
include "../_native/ops/updates.pxi"


cdef int bind_windows(Windows* windows, const Size[::1] origins, const Size[::1] offsets, real[::1] chosen) except -1:
    windows.count, windows.pixels = origins.shape[0], offsets.shape[0]
    windows.origins, windows.offsets, windows.chosen = &origins[0], &offsets[0], &chosen[0]
    return 0


def sweep(
    int operation,
    const real[::1] values,
    const real[::1] other,
    real[::1] out,
    const real[:, ::1] coefficients,
    activation,
    double[:, :, ::1] totals,
    windows,
    Size channels,
    Size width,
    Size tasks,
    int threads,
):
    """Run one operation of sweep.pxi. `windows` is None or (origins, offsets, chosen)."""
    cdef Sweep job
    memset(&job, 0, sizeof(Sweep))
    job.operation, job.values, job.count = <SweepKind>operation, &values[0], values.shape[0]
    job.channels, job.width, job.tasks = channels, width, tasks
    job.slope, job.lower, job.upper = activation.slope, activation.lower, activation.upper
    job.other = NULL if other is None else &other[0]
    job.out = NULL if out is None else &out[0]
    job.totals = NULL if totals is None else &totals[0, 0, 0]
    if coefficients is not None:
        job.coefficients, job.coefficient_count = &coefficients[0, 0], coefficients.shape[0]
    if windows is not None:
        bind_windows(&job.windows, windows[0], windows[1], windows[2])
        job.windows.slab = job.windows.count * job.windows.pixels * channels
    with nogil:
        run_tasks(sweep_task, &job, tasks, sweep_scratch(&job), threads)


def drop(const real[::1] values, real[::1] out, uint64_t seed, uint32_t threshold, real scale, int threads):
    """Zero `threshold` in 2**32 of the values, and scale the others."""
    cdef Drop job = Drop(&values[0], &out[0], values.shape[0], seed, threshold, scale)
    with nogil:
        run_tasks(drop_task, &job, divide_up(job.count, DROPPED_IN_A_TASK), 0, threads)


def cross_entropy(
    const real[:, ::1] logits,
    const long long[::1] labels,
    const real[:, ::1] shares,
    const real[::1] weights,
    double smoothing,
    double scale,
    real[:, ::1] gradient,
    double[::1] losses,
    int threads,
):
    """Write the gradient times `scale`, and the summed loss in parts. Either `labels` or `shares` is None."""
    cdef Entropy job = Entropy(
        &logits[0, 0], NULL, NULL, &weights[0], &gradient[0, 0], &losses[0], logits.shape[0], logits.shape[1],
        losses.shape[0], smoothing, scale,
    )
    if labels is None:
        job.shares = &shares[0, 0]
    else:
        job.labels = &labels[0]
    with nogil:
        run_tasks(entropy_task, &job, job.tasks, 2 * job.classes * sizeof(double), threads)


cdef Size cut_pieces(
    ParameterPiece* pieces, real[::1] values, const real[::1] gradient, real[::1] first, real[::1] second,
) noexcept:
    cdef Size count = divide_up(values.shape[0], UPDATED_IN_A_TASK), index, start
    for index in range(count):
        start = index * UPDATED_IN_A_TASK
        pieces[index].values, pieces[index].gradient = &values[start], &gradient[start]
        pieces[index].first = NULL if first is None else &first[start]
        pieces[index].second = NULL if second is None else &second[start]
        pieces[index].count = min(values.shape[0] - start, <Size>UPDATED_IN_A_TASK)
    return count


def update(list parameters, Rule rule, int threads):
    """Update all parameters, each (values, gradient, first moment, second moment), or none if a gradient is not finite.

    Returns whether it did.
    """
    cdef Size count = 0, index
    for arrays in parameters:
        count += divide_up(len(arrays[0]), UPDATED_IN_A_TASK)
    cdef Update job = Update(rule, <ParameterPiece*>PyMem_Malloc(count * sizeof(ParameterPiece)))
    if job.pieces == NULL:
        raise MemoryError(f"cannot allocate {count * sizeof(ParameterPiece)} bytes of working memory")
    try:
        index = 0
        for values, gradient, first, second in parameters:
            index += cut_pieces(job.pieces + index, values, gradient, first, second)
        with nogil:
            run_tasks(check_task, &job, count, 0, threads)
        for index in range(count):
            if not job.pieces[index].is_finite:
                return False
        with nogil:
            run_tasks(update_task, &job, count, 0, threads)
        return True
    finally:
        PyMem_Free(job.pieces)

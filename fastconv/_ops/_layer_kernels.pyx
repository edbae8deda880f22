"""The compiled entry points of training. The Python side checks shapes, and passes no empty array."""

from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport uint32_t, uint64_t

from fastconv._core.parallel cimport run_tasks
from fastconv._core.program cimport Work
from fastconv._native.base.activation cimport activation_from
from fastconv._native.base.simd cimport divide_up, real
from fastconv._native.base.tensor cimport Size

include "../_native/ops/entropy.pxi"
include "../_native/ops/dropout.pxi"
include "../_native/ops/sweep.pxi"
include "../_native/ops/sweep_sums.pxi"
include "../_native/ops/updates.pxi"


cdef real* address(const real[::1] array) noexcept:
    return NULL if array is None else <real*>&array[0]


cdef class BoundSweep(Work):
    """One operation of sweep.pxi on flat arrays, which `arrays` has under the names of the fields of `Sweep`.

    `windows` is None or their origins and offsets.
    """

    cdef Sweep job

    def __init__(self, int operation, dict arrays, cut, activation, statistics, windows, int threads):
        cdef Sweep* job = &self.job
        cdef double[::1] totals = arrays.get("totals")
        cdef const Size[::1] origins, offsets
        self.kept, self.threads = (arrays, windows), threads
        job.operation, job.activation = <SweepKind>operation, activation_from(activation)
        job.sets, job.count, job.channels, job.width, job.parts = cut
        job.groups, job.pixels, job.epsilon, job.shares_statistics = statistics
        job.values, job.other = address(arrays["values"]), address(arrays.get("other"))
        job.factors, job.terms = address(arrays.get("factors")), address(arrays.get("terms"))
        job.weight, job.bias = address(arrays.get("weight")), address(arrays.get("bias"))
        job.coefficients, job.sums = address(arrays.get("coefficients")), address(arrays.get("sums"))
        job.out, job.corrections = address(arrays.get("out")), address(arrays.get("corrections"))
        if windows is not None:
            origins, offsets = windows
            job.windows = Windows(
                len(origins) * len(offsets) * job.channels, len(origins), len(offsets), &origins[0], &offsets[0],
                address(arrays["chosen"]),
            )
        self.add_round(sweep_task, job, job.sets * job.parts, sweep_scratch(job))
        if totals is not None:
            job.totals = &totals[0]
            self.add_round(finish_task, job, 1 if job.shares_statistics else job.sets, 0)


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

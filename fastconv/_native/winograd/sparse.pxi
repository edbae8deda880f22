# On very sparse data the guard would refuse most of Winograd's work once it is done. A sample tells that beforehand.
# Where it is taken depends only on the shapes, so the result does not depend on the threads.
# Builds on forward.pxi, guard.pxi, job.pxi and tiling.pxi.

from libc.string cimport memset

from fastconv._core.parallel cimport Worker, run_tasks
from fastconv._core.shared cimport TRANSFORMED
from fastconv._native.base.simd cimport real
from fastconv._native.base.tensor cimport X, Size, Tensor, volume
from fastconv._native.conv.plan cimport ConvJob

cdef enum:
    SAMPLED_ELEMENTS = 32
    MOST_NONZERO = 2
    SAMPLED_GRADIENT_ELEMENTS = 256
    # A box has several tiles, so direct sums would redo most boxes well before the guard refuses most tiles.
    SAMPLED_TILES = 16
    FEWEST_REFUSED = 4


cdef inline Size sampled(Size sample, Size count) noexcept nogil:
    """Steps of the golden ratio spread evenly, and fall into no pattern with the rows or the channels."""
    cdef double turns = (sample + 1) * 0.6180339887498949
    return <Size>((turns - <Size>turns) * count)


cdef bint is_sparse(const Tensor* tensor, Size samples, Size most_nonzero) noexcept nogil:
    cdef Size sample, index, offset
    cdef int axis
    for sample in range(samples):
        index, offset = sampled(sample, volume(tensor.size) * tensor.channels), 0
        for axis in range(X, 0, -1):
            offset, index = offset + index % tensor.size[axis] * tensor.step[axis], index // tensor.size[axis]
        offset += index % tensor.channels * tensor.channel_step + index // tensor.channels * tensor.step[0]
        most_nonzero -= tensor.data[offset] != 0
        if most_nonzero < 0:
            return False
    return True


cdef inline bint are_both_sparse(const ConvJob* job) noexcept nogil:
    """Most weights' gradients are then sums of no term or one, beside which the transforms' errors stand out."""
    return is_sparse(&job.output, SAMPLED_GRADIENT_ELEMENTS, 0) and is_sparse(&job.input, SAMPLED_GRADIENT_ELEMENTS, 0)


cdef void try_tiles_task(const void* shared, Size index, Worker* worker) noexcept nogil:
    cdef const Winograd* winograd = <const Winograd*>shared
    cdef const ConvJob* job = &winograd.job
    cdef const real* zeros = start_worker(winograd, worker)
    cdef Size sample, tile, refused = 0
    for sample in range(SAMPLED_TILES):
        tile = sampled(sample, winograd.tiles)
        any_mark(job)[0] = 0
        transform_inputs(winograd, tile, tile + 1, sample % job.plan.groups, zeros, worker.scratch)
        refused += any_mark(job)[0]
        if refused == FEWEST_REFUSED or (sample == SAMPLED_TILES // 2 and not refused):
            break
    memset(job.redo, refused == FEWEST_REFUSED, any_mark(job) + 1 - job.redo)


cdef bint refuses_most_tiles(const ConvJob* job) except -1 nogil:
    """If so, all boxes are marked for direct sums."""
    cdef Winograd trial
    if not is_sparse(&job.input, SAMPLED_ELEMENTS, MOST_NONZERO):
        return False
    trial.job = job[0]
    trial.job.stage, trial.job.plan.rounds = TRANSFORMED, False
    plan_tiling(&trial.tiling, &trial.job.plan)
    run_tasks(try_tiles_task, &trial, 1, lay_out_winograd(&trial, False), 1)
    return any_mark(job)[0]

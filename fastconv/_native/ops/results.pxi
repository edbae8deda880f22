# Where a norm's results go, and the activation and the addend that follow while they are in the first-level cache.
# Builds on base/activate.pxi, operand.pxi and summary.pxi.

from fastconv._native.base.simd cimport LANES, divide_up, real
from fastconv._native.base.tensor cimport Size

# A region's rows, folded as the job says.
ctypedef struct Results:
    Matrix target
    Matrix slopes
    Matrix addend


cdef inline Matrix folded(const Reduction* job, Matrix block) noexcept nogil:
    return Matrix(block.data, block.pitch * job.fold)


cdef Matrix fetch_optional(
    const Reduction* job, const Operand* operand, Region region, Matrix buffer, bint needs_copy,
) noexcept nogil:
    cdef Matrix block = Matrix(NULL, 0)
    if operand.data:
        if repeats_rows(operand):
            region.rows = min(region.rows, job.fold)
        block = (fetch_copy if needs_copy else fetch)(operand, &region, buffer, job.fold > 1)
    return Matrix(block.data, 0 if repeats_rows(operand) else block.pitch * job.fold)


cdef Results open_results(
    const Reduction* job, const Scratch* scratch, const Region* region, Size columns,
) noexcept nogil:
    """An activation takes whole vectors, for which only the buffers have room."""
    cdef bint is_ragged = job.activates and columns % LANES
    return Results(
        folded(job, scratch.output if is_ragged else locate(&job.output, region, scratch.output, job.fold > 1)),
        fetch_optional(job, &job.slopes, region[0], scratch.slopes, is_ragged),
        fetch_optional(job, &job.addend, region[0], scratch.addend, is_ragged),
    )


cdef void activate_results(
    const Reduction* job, const Results* results, Size row, Size rows, Size columns,
) noexcept nogil:
    cdef real* target = place(results.target, row, 0)
    cdef VectorRows block
    if not job.activates:
        return
    block.source = block.target = target
    block.slopes, block.slope_step = place(results.slopes, row, 0), results.slopes.pitch
    block.addend, block.addend_step = place(results.addend, row, 0), results.addend.pitch
    block.count, block.step, block.vectors = rows, results.target.pitch, divide_up(columns, LANES)
    if rows >= IN_FLIGHT:
        activate_rows(&job.activation, &block)
        return
    for row in range(rows):
        activate_vectors(
            &job.activation, target + row * block.step, target + row * block.step,
            block.addend + row * block.addend_step, block.slopes + row * block.slope_step, block.vectors,
        )

# Reductions along rows that fit the cache. A unit is a few rows, which are read from memory once.
# Builds on operand.pxi, terms.pxi, summary.pxi and results.pxi.

from fastconv._core.parallel cimport Worker
from fastconv._native.base.functions cimport interleaved_void
from fastconv._native.base.simd cimport LANES, lane, load, real, splat, store, vec
from fastconv._native.base.tensor cimport Size

cdef enum:
    VECTORS_IN_A_PART = 128


cdef inline Sums sum_row(Operation operation, real* row, Size length, vec center, real* kept) noexcept nogil:
    cdef Sums sums = Sums(neutral(operation), splat(0)), part = sums
    cdef Size index = 0
    while index + 4 * LANES <= length:
        part = combine_sums(
            operation, part, terms(operation, Matrix(row + index, LANES), 4, LANES, center, Matrix(kept + index, LANES))
        )
        index += 4 * LANES
        if index % (VECTORS_IN_A_PART * LANES) == 0:
            sums, part = combine_sums(operation, sums, part), Sums(neutral(operation), splat(0))
    while index + LANES <= length:
        part = combine_sums(
            operation, part, terms(operation, Matrix(row + index, 0), 1, LANES, center, Matrix(kept + index, 0))
        )
        index += LANES
    sums = combine_sums(operation, sums, part)
    if index < length:
        part = terms(operation, Matrix(row + index, 0), 1, length - index, center, Matrix(kept + index, 0))
        part.total = only_first(part.total, length - index, neutral(operation))
        part.extra = only_first(part.extra, length - index, splat(0))
        sums = combine_sums(operation, sums, part)
    return sums


cdef inline void sum_rows_as(
    Operation operation, Matrix source, Size rows, Size length, Matrix summary, Matrix kept,
) noexcept nogil:
    cdef Size row
    cdef Sums sums
    for row in range(rows):
        sums = sum_row(operation, place(source, row, 0), length, splat(summary.data[row]), place(kept, row, 0))
        place(summary, TOTAL, row)[0] = lane(combine_lanes(operation, sums.total), 0)
        if has_extra(operation):
            place(summary, EXTRA, row)[0] = lane(combine_lanes(SUM, sums.extra), 0)


cdef interleaved_void sum_rows(
    Operation operation, Matrix source, Size rows, Size length, Matrix summary, Matrix kept,
) noexcept nogil:
    # Each call names its operation, so that each gets a loop of its own.
    if operation == SUM:
        sum_rows_as(SUM, source, rows, length, summary, kept)
    elif operation == MAXIMUM:
        sum_rows_as(MAXIMUM, source, rows, length, summary, kept)
    elif operation == NORMALIZE:
        sum_rows_as(NORMALIZE, source, rows, length, summary, kept)
    elif operation == SOFTMAX:
        sum_rows_as(SOFTMAX, source, rows, length, summary, kept)
    else:
        sum_rows_as(operation, source, rows, length, summary, kept)


cdef inline vec row_result(
    const real* source, const real* weight, const real* bias, Size index, const vec* coefficients, bint is_weighted,
) noexcept nogil:
    cdef vec value = (load(source + index) - coefficients[CENTER]) * coefficients[SCALE] + coefficients[SHIFT]
    return value * load(weight + index) + load(bias + index) if is_weighted else value


cdef inline void write_row(
    real* target, const real* source, const real* weight, const real* bias, Size length, const vec* coefficients,
    bint is_weighted,
) noexcept nogil:
    # The last vector overlaps the one before, and the target may be the source.
    cdef vec last = row_result(source, weight, bias, length - LANES, coefficients, is_weighted)
    cdef Size index = 0
    while index < length - LANES:
        store(target + index, row_result(source, weight, bias, index, coefficients, is_weighted))
        index += LANES
    store(target + length - LANES, last)


cdef void write_rows(const Reduction* job, const Scratch* scratch, const Region* region, Matrix source) noexcept nogil:
    cdef Results results = open_results(job, scratch, region, region.columns)
    cdef Matrix target = results.target, weight = source, bias = source
    cdef Matrix summary = scratch.summary
    cdef bint is_weighted = job.weight.data != NULL, centers = job.operation != SOFTMAX
    cdef Size row, length = region.columns
    cdef vec coefficients[3]
    if is_weighted:
        weight = fetch(&job.weight, region, scratch.weight, False)
        bias = fetch(&job.bias, region, scratch.bias, False)
    for row in range(region.rows):
        coefficients[CENTER] = splat(place(summary, CENTER, row)[0] if centers else 0)
        coefficients[SCALE] = splat(place(summary, SCALE, row)[0])
        coefficients[SHIFT] = splat(place(summary, SHIFT, row)[0])
        if is_weighted:
            write_row(
                place(target, row, 0), place(source, row, 0), place(weight, row, 0), place(bias, row, 0), length,
                coefficients, True,
            )
        else:
            write_row(place(target, row, 0), place(source, row, 0), NULL, NULL, length, coefficients, False)
    activate_results(job, &results, 0, region.rows, length)
    deliver(&job.output, region, target, scratch.output)


cdef void along_rows_task(const void* shared, Size task, Worker* worker) noexcept nogil:
    cdef const Reduction* job = <const Reduction*>shared
    cdef Scratch scratch = lay_out_scratch(job, <real*>worker.scratch)
    cdef Operation operation = summarized_as(job.operation)
    cdef Size matrices = walk_length(&job.input.stack), blocks = job.units // matrices, unit, block
    # Matrices that interleave in memory take turns.
    cdef bint interleaves = job.input.stack.step[0] < job.input.rows.step[0]
    cdef Region region
    cdef Matrix source
    for unit in range(task * job.units_in_a_task, min((task + 1) * job.units_in_a_task, job.units)):
        block = unit // matrices if interleaves else unit % blocks
        region = Region(unit % matrices if interleaves else unit // blocks, block * job.block_rows, 0, 0, job.columns)
        region.rows = min(job.block_rows, job.rows - region.row)
        source = fetch(&job.input, &region, scratch.input, False)
        if operation >= NORMALIZE:
            if job.centers:
                sum_rows(center_operation(operation), source, region.rows, job.columns, scratch.summary, source)
            set_centers(job, scratch.summary, region.rows, job.columns)
        sum_rows(operation, source, region.rows, job.columns, scratch.summary, scratch.input)
        finish_summaries(job, scratch.summary, region.rows)
        if job.operation >= NORMALIZE:
            write_rows(job, &scratch, &region, scratch.input if operation == SOFTMAX else source)
        else:
            region.columns = 1
            transfer(&job.output, &region, place(scratch.summary, TOTAL, 0), 1, 1, False)

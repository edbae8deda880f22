# What a reduction knows of some of its terms, how two such summaries merge, and what follows from the last one.
# Builds on operand.pxi and terms.pxi.

from fastconv._native.base.activation cimport Activation
from fastconv._native.base.functions cimport exp_nonpositive, log1p, square_root
from fastconv._native.base.simd cimport (
    LANES, divide_up, if_equal, if_greater, keep_first, load, maximum, real, splat, store, store_part, vec,
)
from fastconv._native.base.tensor cimport Size

# Summaries lie in a `Matrix` with these rows. Finishing turns the second and third into SCALE and SHIFT.
cdef enum:
    CENTER = 0
    TOTAL = 1
    EXTRA = 2
    COUNT = 3
    SUMMARY_ROWS = 4
    SCALE = 1
    SHIFT = 2


cdef inline Sums recentered(Operation operation, Matrix summary, vec center) noexcept nogil:
    cdef vec distance = load(place(summary, CENTER, 0)) - center, total = load(place(summary, TOTAL, 0)), extra, moved
    if operation == SOFTMAX:
        return Sums(total * exp_nonpositive(distance), splat(0))
    extra = load(place(summary, EXTRA, 0))
    if operation == NORMALIZE:
        moved = total + distance * load(place(summary, COUNT, 0))
        return Sums(moved, extra + distance * (total + moved))
    moved = (total + extra) * exp_nonpositive(distance)
    return Sums(if_equal(distance, splat(0), total, moved), if_equal(distance, splat(0), extra, splat(0)))


cdef void merge_summaries(Operation operation, Matrix first, Matrix second, Size columns) noexcept nogil:
    """Leave the summaries of the terms of both in `first`."""
    cdef vec center, other, count
    cdef Sums sums
    cdef int lanes
    while columns > 0:
        lanes = min(columns, LANES)
        if operation < NORMALIZE:
            sums.total = combine(operation, load(place(first, TOTAL, 0)), load(place(second, TOTAL, 0)))
        else:
            center, other = load(first.data), load(second.data)
            if operation == NORMALIZE:
                count = load(place(first, COUNT, 0)) + load(place(second, COUNT, 0))
                center += (other - center) * (load(place(second, COUNT, 0)) / count)
            else:
                center, count = maximum(center, other), splat(0)
            sums = combine_sums(operation, recentered(operation, first, center), recentered(operation, second, center))
            store_part(place(first, CENTER, 0), center, lanes)
            store_part(place(first, EXTRA, 0), sums.extra, lanes)
            store_part(place(first, COUNT, 0), count, lanes)
        store_part(place(first, TOTAL, 0), sums.total, lanes)
        first.data += LANES
        second.data += LANES
        columns -= LANES


cdef void merge_copies(Operation operation, Matrix summary, Size copies, Size step, Size columns) noexcept nogil:
    """Merge summaries that lie `step` apart into the first, pairwise."""
    cdef Size half, index
    while copies > 1:
        half = copies // 2
        copies -= half
        if step == columns:
            merge_summaries(operation, summary, from_place(summary, 0, copies * step), half * columns)
            continue
        for index in range(half):
            merge_summaries(
                operation, from_place(summary, 0, index * step), from_place(summary, 0, (copies + index) * step),
                columns,
            )


ctypedef struct Reduction:
    Operation operation
    bint centers  # or else a norm divides by the root mean square
    real epsilon
    Size terms
    Operand input
    Operand output
    # These four are optional: their data may be NULL.
    Operand weight
    Operand bias
    Operand slopes
    Operand addend
    Activation activation
    bint activates  # or adds, after the results are stored
    bint clamps  # in registers, instead
    Size rows  # of each matrix
    Size columns
    Size units  # of work, of which a task does `units_in_a_task`
    Size units_in_a_task
    Size block_rows
    Size pitch  # of the buffers
    Size summary_pitch
    # The rest is for reductions across the rows.
    Size run  # of adjacent columns that are reduced together
    Size fold  # rows that are taken as one, so that few columns fill the vectors
    Size strip  # columns in a unit
    Size strips
    Size parts  # of the rows
    real* partials  # [matrix][strip][part][summary row][group]

ctypedef struct Scratch:
    Matrix summary
    Matrix spare
    Matrix input
    Matrix output
    Matrix weight
    Matrix bias
    Matrix slopes
    Matrix addend


cdef inline Size scratch_numbers(const Reduction* job) noexcept nogil:
    return 2 * SUMMARY_ROWS * job.summary_pitch + 6 * (job.block_rows * job.pitch + LANES)


cdef inline Scratch lay_out_scratch(const Reduction* job, real* memory) noexcept nogil:
    cdef real* buffers = memory + 2 * SUMMARY_ROWS * job.summary_pitch
    cdef Size size = job.block_rows * job.pitch + LANES
    return Scratch(
        Matrix(memory, job.summary_pitch), Matrix(memory + SUMMARY_ROWS * job.summary_pitch, job.summary_pitch),
        Matrix(buffers, job.pitch), Matrix(buffers + size, job.pitch), Matrix(buffers + 2 * size, job.pitch),
        Matrix(buffers + 3 * size, job.pitch), Matrix(buffers + 4 * size, job.pitch),
        Matrix(buffers + 5 * size, job.pitch),
    )


cdef void finish_summaries(const Reduction* job, Matrix summary, Size columns) noexcept nogil:
    """A reduction's result, or what turns distances from the center (or their exponentials) into results."""
    cdef Operation operation = job.operation
    cdef vec count = splat(job.terms), one = splat(1), total, scale, shift
    cdef Size _index
    for _index in range(divide_up(columns, LANES) if operation == MEAN or operation >= INVERSE_DEVIATION else 0):
        total, scale, shift = load(place(summary, TOTAL, 0)), one, splat(-0.0)
        if operation == MEAN:
            scale = total / count
        elif operation == SOFTMAX:
            scale = one / total
        elif operation == LOG_SOFTMAX:
            shift = -log1p(load(place(summary, EXTRA, 0)) - one + total)
        else:
            total = total / count if job.centers else splat(0)
            scale = maximum(splat(0), load(place(summary, EXTRA, 0)) / count - total * total)
            scale = one / square_root(scale + splat(job.epsilon))
            shift = -total * scale
        store(place(summary, SCALE, 0), scale)
        store(place(summary, SHIFT, 0), shift)
        summary.data += LANES


cdef inline vec only_first(vec value, int lanes, vec others) noexcept nogil:
    return if_greater(keep_first(splat(1), lanes), splat(0), value, others)


cdef inline Operation center_operation(Operation operation) noexcept nogil:
    return SUM if operation == NORMALIZE else MAXIMUM


cdef void set_centers(const Reduction* job, Matrix summary, Size columns, Size count) noexcept nogil:
    """From the totals of `center_operation` over so many terms."""
    cdef vec total, share = splat(1.0 / count)
    cdef Size index
    for index in range(divide_up(columns, LANES)):
        total = load(place(summary, TOTAL, index * LANES))
        total = finite_maximum(total) if job.operation > NORMALIZE else total * share if job.centers else splat(0)
        store(place(summary, CENTER, index * LANES), total)

# Reductions across rows, with a column in each lane. A unit is a strip of columns in one part of the rows.
#
# Long rows come here too, as one column that is folded. With several parts there are three rounds: summarize the
# parts, merge them, and write the results.
# Builds on operand.pxi, terms.pxi, summary.pxi and results.pxi.

from libc.string cimport memcpy

from fastconv._core.parallel cimport Worker
from fastconv._native.base.activation cimport Clamp, clamp_of, leak_and_clamp
from fastconv._native.base.functions cimport exp_nonpositive, interleaved_void
from fastconv._native.base.simd cimport (
    LANES, divide_up, load, load_part, real, splat, store, store_part, vec, whole_vectors,
)
from fastconv._native.base.tensor cimport Size

cdef enum:
    SAMPLED_ROWS = 16  # of a block, for the center of its moments
    ACTIVATED_NUMBERS = 2048  # at a time, while they are in the first-level cache

# The next rows of a unit, and their shape once they are folded.
ctypedef struct Columns:
    Region region
    Size rows
    Size columns


cdef inline void add_vectors(
    Operation operation, Matrix source, int rows, Size column, int lanes, Matrix summary, Matrix kept,
) noexcept nogil:
    cdef Sums sums = terms(
        operation, from_place(source, 0, column), rows, lanes, load(place(summary, CENTER, column)),
        from_place(kept, 0, column),
    )
    store(place(summary, TOTAL, column), combine(operation, load(place(summary, TOTAL, column)), sums.total))
    if has_extra(operation):
        store(place(summary, EXTRA, column), load(place(summary, EXTRA, column)) + sums.extra)


cdef inline void add_rows(
    Operation operation, Matrix source, int rows, Size columns, Matrix summary, Matrix kept,
) noexcept nogil:
    cdef Size column = 0
    while column + LANES <= columns:
        add_vectors(operation, source, rows, column, LANES, summary, kept)
        column += LANES
    if column < columns:
        add_vectors(operation, source, rows, column, columns - column, summary, kept)


cdef inline void sum_columns_as(
    Operation operation, Matrix source, Size rows, Size columns, Matrix summary, Matrix kept,
) noexcept nogil:
    cdef Size row = 0, column = 0
    while column < columns:
        store(place(summary, TOTAL, column), neutral(operation))
        if has_extra(operation):
            store(place(summary, EXTRA, column), splat(0))
            store(place(summary, COUNT, column), splat(rows))
        column += LANES
    while row + 4 <= rows:
        add_rows(operation, from_place(source, row, 0), 4, columns, summary, from_place(kept, row, 0))
        row += 4
    while row < rows:
        add_rows(operation, from_place(source, row, 0), 1, columns, summary, from_place(kept, row, 0))
        row += 1


cdef interleaved_void sum_columns(
    Operation operation, Matrix source, Size rows, Size columns, Matrix summary, Matrix kept,
) noexcept nogil:
    # Each call names its operation, so that each gets a loop of its own.
    if operation == SUM:
        sum_columns_as(SUM, source, rows, columns, summary, kept)
    elif operation == MAXIMUM:
        sum_columns_as(MAXIMUM, source, rows, columns, summary, kept)
    elif operation == NORMALIZE:
        sum_columns_as(NORMALIZE, source, rows, columns, summary, kept)
    elif operation == SOFTMAX:
        sum_columns_as(SOFTMAX, source, rows, columns, summary, kept)
    else:
        sum_columns_as(operation, source, rows, columns, summary, kept)


cdef inline Region unit_region(const Reduction* job, Size unit) noexcept nogil:
    """Parts are cut between folded rows, and the last takes what does not fill one."""
    cdef Size part = unit // job.strips % job.parts, folded = job.rows // job.fold
    cdef Size column = unit % job.strips * job.strip, row = folded * part // job.parts * job.fold
    cdef Size stop = job.rows if part == job.parts - 1 else folded * (part + 1) // job.parts * job.fold
    return Region(unit // (job.strips * job.parts), row, stop - row, column, min(job.strip, job.columns - column))


cdef inline Columns take_piece(const Reduction* job, Region* rest) noexcept nogil:
    cdef Columns piece = Columns(rest[0], 1, rest.rows * rest.columns)
    if rest.rows >= job.fold:
        piece.rows, piece.columns = min(rest.rows, job.block_rows) // job.fold, job.fold * rest.columns
        piece.region.rows = piece.rows * job.fold
    rest.row += piece.region.rows
    rest.rows -= piece.region.rows
    return piece


cdef inline Matrix fetch_folded(
    const Reduction* job, const Operand* operand, const Region* region, Matrix buffer,
) noexcept nogil:
    return folded(job, fetch(operand, region, buffer, job.fold > 1))


cdef Matrix summarize(const Reduction* job, const Scratch* scratch, Region rest) noexcept nogil:
    """Leave each group's summary in `scratch.summary`. Returns the last piece or, for SOFTMAX, its exponentials."""
    cdef Operation operation = summarized_as(job.operation)
    cdef Matrix summary = scratch.summary, kept = folded(job, scratch.input), source = kept
    cdef Size groups = rest.columns // job.run, rows, row, group, index
    cdef Columns piece
    while rest.rows:
        piece = take_piece(job, &rest)
        source = fetch_folded(job, &job.input, &piece.region, scratch.input)
        if operation >= NORMALIZE:
            rows = min(piece.rows, <Size>SAMPLED_ROWS) if operation == NORMALIZE else piece.rows
            if job.centers:
                sum_columns(center_operation(operation), source, rows, piece.columns, summary, kept)
            set_centers(job, summary, piece.columns, rows)
        sum_columns(operation, source, piece.rows, piece.columns, summary, kept)
        if summary.data != scratch.summary.data:
            merge_summaries(operation, scratch.summary, summary, piece.columns)
        summary = scratch.spare
    merge_copies(operation, scratch.summary, job.fold, rest.columns, rest.columns)
    if job.run > 1:
        memcpy(summary.data, scratch.summary.data, SUMMARY_ROWS * summary.pitch * sizeof(real))
        for row in range(SUMMARY_ROWS):
            for group in range(groups):
                for index in range(job.run):
                    place(scratch.summary, row, index * groups)[group] = place(summary, row, group * job.run)[index]
        merge_copies(operation, scratch.summary, job.run, groups, groups)
    return kept if operation == SOFTMAX else source


cdef void spread_coefficients(const Reduction* job, Matrix summary, Size columns) noexcept nogil:
    """From each group to each of its folded columns."""
    cdef Size row, group, index
    cdef real* line
    for row in range(SHIFT + 1):
        line = place(summary, row, 0)
        for group in range(columns // job.run - 1 if job.run > 1 else -1, -1, -1):
            for index in range(job.run):
                line[group * job.run + index] = line[group]
        for index in range(columns, job.fold * columns):
            line[index] = line[index - columns]


cdef inline bint weighs_rows(const Reduction* job) noexcept nogil:
    return job.weight.data != NULL and not (repeats_rows(&job.weight) and repeats_rows(&job.bias))


cdef void take_in_weights(const Reduction* job, const Scratch* scratch, Region region) noexcept nogil:
    """A weight and a bias that are the same in every row become part of the scale and the shift."""
    region.rows = job.fold
    cdef const real* weight = fetch_folded(job, &job.weight, &region, scratch.weight).data
    cdef const real* bias = fetch_folded(job, &job.bias, &region, scratch.bias).data
    cdef real* scale = place(scratch.summary, SCALE, 0)
    cdef real* shift = place(scratch.summary, SHIFT, 0)
    cdef Size column
    for column in range(job.fold * region.columns):
        scale[column], shift[column] = scale[column] * weight[column], shift[column] * weight[column] + bias[column]


cdef inline void write_vector(
    real* target, const real* source, Matrix summary, Size column, int lanes, bint exponentiates, const Clamp* limits,
) noexcept nogil:
    cdef vec value = load(source + column) if lanes == LANES else load_part(source + column, lanes)
    value -= load(place(summary, CENTER, column))
    value = exp_nonpositive(value) if exponentiates else value
    value = value * load(place(summary, SCALE, column)) + load(place(summary, SHIFT, column))
    store_part(target + column, leak_and_clamp(value, limits) if limits else value, lanes)


cdef inline void write_block(
    Matrix target, Matrix source, Size rows, Size columns, Matrix summary, bint exponentiates, const Clamp* limits,
) noexcept nogil:
    cdef Size row, column
    for row in range(rows):
        column = 0
        while column + LANES <= columns:
            write_vector(place(target, row, 0), place(source, row, 0), summary, column, LANES, exponentiates, limits)
            column += LANES
        if column < columns:
            write_vector(
                place(target, row, 0), place(source, row, 0), summary, column, columns - column, exponentiates, limits
            )


cdef void weigh_block(Matrix target, Matrix weight, Matrix bias, Size rows, Size columns) noexcept nogil:
    cdef Size row, column
    cdef real* line
    for row in range(rows):
        line = place(target, row, 0)
        for column in range(columns):
            line[column] = line[column] * place(weight, row, 0)[column] + place(bias, row, 0)[column]


cdef void write_columns(const Reduction* job, const Scratch* scratch, Region rest, Matrix held) noexcept nogil:
    """`held` is what `summarize` returned, if this thread has just called it on these rows."""
    cdef bint weighs = weighs_rows(job)
    cdef bint is_held = held.data != NULL and rest.rows <= job.block_rows and rest.rows % job.fold == 0
    cdef bint exponentiates = job.operation == SOFTMAX
    cdef Matrix summary = scratch.summary, source, weight = held, bias = held, part
    cdef Clamp limits = clamp_of(&job.activation)
    cdef Results results
    cdef Size row, rows, column
    cdef Columns piece
    spread_coefficients(job, summary, rest.columns)
    if job.weight.data and not weighs:
        take_in_weights(job, scratch, rest)
    if exponentiates and is_held and job.fold == job.run == 1:
        exponentiates = False
        for column in range(rest.columns):
            summary.data[column] = 0
    while rest.rows:
        piece, source = take_piece(job, &rest), held
        if exponentiates or not is_held:
            source = fetch_folded(job, &job.input, &piece.region, scratch.input)
        if weighs:
            weight = fetch_folded(job, &job.weight, &piece.region, scratch.weight)
            bias = fetch_folded(job, &job.bias, &piece.region, scratch.bias)
        results, row = open_results(job, scratch, &piece.region, piece.columns), 0
        while row < piece.rows:
            part = from_place(results.target, row, 0)
            rows = min(piece.rows - row, IN_FLIGHT * divide_up(ACTIVATED_NUMBERS, IN_FLIGHT * piece.columns))
            if exponentiates:
                write_block(part, from_place(source, row, 0), rows, piece.columns, summary, True, NULL)
            elif job.clamps:
                write_block(part, from_place(source, row, 0), rows, piece.columns, summary, False, &limits)
            else:
                write_block(part, from_place(source, row, 0), rows, piece.columns, summary, False, NULL)
            if weighs:
                weigh_block(part, from_place(weight, row, 0), from_place(bias, row, 0), rows, piece.columns)
            activate_results(job, &results, row, rows, piece.columns)
            row += rows
        deliver(&job.output, &piece.region, results.target, scratch.output)


cdef inline void deliver_groups(const Reduction* job, Region region, Matrix summary) noexcept nogil:
    region = Region(region.matrix, 0, 1, region.column // job.run, region.columns // job.run)
    transfer(&job.output, &region, place(summary, TOTAL, 0), 1, 1, False)


cdef void across_rows_task(const void* shared, Size task, Worker* worker) noexcept nogil:
    """All the work, if the rows are one part."""
    cdef const Reduction* job = <const Reduction*>shared
    cdef Scratch scratch = lay_out_scratch(job, <real*>worker.scratch)
    cdef Region region
    cdef Matrix held
    cdef Size unit
    for unit in range(task * job.units_in_a_task, min((task + 1) * job.units_in_a_task, job.units)):
        region = unit_region(job, unit)
        held = summarize(job, &scratch, region)
        finish_summaries(job, scratch.summary, region.columns // job.run)
        if job.operation >= NORMALIZE:
            write_columns(job, &scratch, region, held)
        else:
            deliver_groups(job, region, scratch.summary)


cdef inline Size partial_pitch(const Reduction* job) noexcept nogil:
    return whole_vectors(job.strip // job.run)


cdef inline Matrix partial(const Reduction* job, Size unit, Size part) noexcept nogil:
    """The summary of a part of the same strip as this unit."""
    cdef Size strip = unit // (job.strips * job.parts) * job.strips + unit % job.strips
    return Matrix(job.partials + (strip * job.parts + part) * SUMMARY_ROWS * partial_pitch(job), partial_pitch(job))


cdef inline void copy_summary(const Reduction* job, Matrix source, Matrix target) noexcept nogil:
    cdef Size row
    for row in range(SUMMARY_ROWS):
        memcpy(place(target, row, 0), place(source, row, 0), partial_pitch(job) * sizeof(real))


cdef void summarize_task(const void* shared, Size unit, Worker* worker) noexcept nogil:
    cdef const Reduction* job = <const Reduction*>shared
    cdef Scratch scratch = lay_out_scratch(job, <real*>worker.scratch)
    summarize(job, &scratch, unit_region(job, unit))
    copy_summary(job, scratch.summary, partial(job, unit, unit // job.strips % job.parts))


cdef void merge_task(const void* shared, Size strip, Worker* worker) noexcept nogil:
    cdef const Reduction* job = <const Reduction*>shared
    cdef Size unit = strip // job.strips * job.strips * job.parts + strip % job.strips
    cdef Matrix summary = partial(job, unit, 0)
    # Whole vectors are stored faster than parts of them.
    merge_copies(summarized_as(job.operation), summary, job.parts, SUMMARY_ROWS * summary.pitch, summary.pitch)
    finish_summaries(job, summary, summary.pitch)
    if job.operation < NORMALIZE:
        deliver_groups(job, unit_region(job, unit), summary)


cdef void write_task(const void* shared, Size unit, Worker* worker) noexcept nogil:
    cdef const Reduction* job = <const Reduction*>shared
    cdef Scratch scratch = lay_out_scratch(job, <real*>worker.scratch)
    copy_summary(job, partial(job, unit, 0), scratch.summary)
    write_columns(job, &scratch, unit_region(job, unit), Matrix(NULL, 0))

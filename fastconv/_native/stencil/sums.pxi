# Weighted sums over rows of `real`. They read whole blocks, past a row's end, but write only what was asked for.

from libc.stdint cimport uint8_t, uint16_t
from libc.string cimport memcpy

from fastconv._native.base.narrow cimport Division, divided, nearest_floats, store_bytes, store_floats, store_words
from fastconv._native.base.simd cimport LANES, TILE_VECTORS, divide_up, load, real, rounded, splat, store, vec
from fastconv._native.base.tensor cimport Size

cdef enum:
    GROUP = 4  # output rows that are made together
    TILE_ELEMENTS = TILE_VECTORS * LANES
    BLOCK_VECTORS = 8
    BLOCK_ELEMENTS = BLOCK_VECTORS * LANES

cdef enum Form:
    ABSENT
    LISTED  # term by term
    EVEN, ODD  # the first term, then pairs whose elements are added or subtracted before they are weighted
    GRID  # every weight in C order, with each load shared by GROUP rows
    SPACED  # every weight of long rows, with each load shared by taps that lie LANES apart

ctypedef struct Term:
    Size row  # in the table of row pointers
    Size offset
    real weight

ctypedef struct Sum:
    Form form
    bint fuses  # products may go unrounded
    real start  # SciPy starts some sums from 0 and others from their first term, which is to start from -0
    const Term* terms
    Size count
    const real* weights  # (planes, height, width), for GRID and SPACED
    Size planes, height, width
    Size step  # elements between neighbouring taps of a row: the number of channels
    Size rows_per_plane  # in the table

cdef enum Store:
    REALS, NEAREST_FLOATS, FLOATS, BYTES, WORDS

cdef enum Scaling:
    UNSCALED, MULTIPLIED, DIVIDED

# What becomes of sums while they are in registers.
ctypedef struct Output:
    Store store
    int size  # of a stored element, in bytes
    bint has_slack  # for a whole block after the last element
    Scaling scaling
    real scale
    Division division  # for integer lanes


cdef inline Output scratch_output() noexcept nogil:
    return Output(REALS, sizeof(real), True, UNSCALED, 1, Division(0, 0, 0, 0, 0))


cdef inline void emit(const Output* output, vec* sums, int vectors, char* out, Size start, Size stop) noexcept nogil:
    cdef vec staged[BLOCK_VECTORS]
    cdef bint is_partial = stop - start < vectors * LANES and not output.has_slack
    cdef char* target = <char*>staged if is_partial else out + start * output.size
    cdef Division division = output.division
    cdef int index
    if output.scaling != UNSCALED:
        if sizeof(real) == 2:
            for index in range(vectors):
                sums[index] = divided(sums[index], &division)
        elif output.scaling == MULTIPLIED:
            for index in range(vectors):
                sums[index] = sums[index] * splat(output.scale)
        else:
            for index in range(vectors):
                sums[index] = sums[index] / splat(output.scale)
    if output.store == REALS:
        for index in range(vectors):
            store(<real*>target + index * LANES, sums[index])
    elif sizeof(real) == 8 and output.store == NEAREST_FLOATS:
        for index in range(vectors):
            store(<real*>target + index * LANES, nearest_floats(sums[index]))
    elif sizeof(real) == 8:
        for index in range(vectors):
            store_floats(<float*>target + index * LANES, sums[index])
    elif sizeof(real) == 2 or output.store == BYTES:
        for index in range(0, vectors, 2):
            store_bytes(<uint8_t*>target + index * LANES, sums[index], sums[index + 1])
    else:
        for index in range(0, vectors, 2):
            store_words(<uint16_t*>target + index * LANES, sums[index], sums[index + 1])
    if is_partial:
        memcpy(out + start * output.size, staged, (stop - start) * output.size)


cdef inline vec product(vec weight, vec value, bint fuses) noexcept nogil:
    return weight * value if fuses else rounded(weight * value)


cdef inline void add_terms(vec* sums, const Sum* sum, const real** rows, Size start, int vectors, Form form,
                           bint fuses) noexcept nogil:
    """The last three arguments are constants."""
    cdef const Term* term = sum.terms
    cdef const Term* end = term + sum.count
    cdef const real* left
    cdef const real* right
    cdef vec weight, value
    cdef int index
    if form != LISTED:
        left, weight = rows[term.row] + term.offset + start, splat(term.weight)
        for index in range(vectors):
            sums[index] = product(weight, load(left + index * LANES), fuses)
        term += 1
    while term < end:
        left, weight = rows[term.row] + term.offset + start, splat(term.weight)
        right = left if form == LISTED else rows[term[1].row] + term[1].offset + start
        for index in range(vectors):
            value = load(left + index * LANES)
            if form != LISTED:
                value = value + load(right + index * LANES) if form == EVEN else value - load(right + index * LANES)
            sums[index] += product(weight, value, fuses)
        term += 1 if form == LISTED else 2


cdef inline void add_spaced_taps(vec* sums, const real* elements, const real* weights, int count) noexcept nogil:
    """Add `count` taps, a constant, that lie LANES apart: neighbouring sums then need the same vectors."""
    cdef vec factors[4]
    cdef vec loaded
    cdef int tap, column
    for tap in range(count):
        factors[tap] = splat(weights[tap * LANES])
    for column in range(BLOCK_VECTORS + count - 1):
        loaded = load(elements + column * LANES)
        for tap in range(count):
            if 0 <= column - tap < BLOCK_VECTORS:
                sums[column - tap] += factors[tap] * loaded


cdef inline void add_long_row(vec* sums, const real* elements, const real* weights, Size width) noexcept nogil:
    cdef Size tap
    while width >= 4 * LANES:
        for tap in range(LANES):
            add_spaced_taps(sums, elements + tap, weights + tap, 4)
        elements += 4 * LANES
        weights += 4 * LANES
        width -= 4 * LANES
    # One loop for each count: a choice inside a loop would move the sums to memory.
    for tap in range(lanes_within(width - 3 * LANES)):
        add_spaced_taps(sums, elements + tap, weights + tap, 4)
    for tap in range(lanes_within(width - 3 * LANES), lanes_within(width - 2 * LANES)):
        add_spaced_taps(sums, elements + tap, weights + tap, 3)
    for tap in range(lanes_within(width - 2 * LANES), lanes_within(width - LANES)):
        add_spaced_taps(sums, elements + tap, weights + tap, 2)
    for tap in range(lanes_within(width - LANES), lanes_within(width)):
        add_spaced_taps(sums, elements + tap, weights + tap, 1)


cdef inline void sum_block(
    const Sum* sum, const real** rows, const Output* output, char* out, Size start, Size stop, int vectors, Form form,
    bint fuses,
) noexcept nogil:
    cdef vec sums[BLOCK_VECTORS]
    cdef Size plane, row
    cdef int index
    for index in range(vectors):
        sums[index] = splat(sum.start)
    if form == SPACED:
        for plane in range(sum.planes):
            for row in range(sum.height):
                add_long_row(
                    sums,
                    rows[plane * sum.rows_per_plane + row] + start,
                    sum.weights + (plane * sum.height + row) * sum.width,
                    sum.width,
                )
    else:
        add_terms(sums, sum, rows, start, vectors, form, fuses)
    emit(output, sums, vectors, out, start, stop)


cdef inline void sum_blocks(
    const Sum* sum, const real** rows, const Output* output, char** outs, int count, Size stop, Form form, bint fuses,
) noexcept nogil:
    """The rows take turns, so that the input which they share is still in the first-level cache."""
    cdef Size start = 0
    cdef int row
    while start + (0 if form == SPACED else BLOCK_ELEMENTS // 2) < stop:
        for row in range(count):
            sum_block(sum, rows + row, output, outs[row], start, stop, BLOCK_VECTORS, form, fuses)
        start += BLOCK_ELEMENTS
    for row in range(count if form != SPACED and start < stop else 0):
        sum_block(sum, rows + row, output, outs[row], start, stop, BLOCK_VECTORS // 2, form, fuses)


cdef inline void add_row(
    vec* sums, const real* elements, const real* weights, Size width, Size step, int first, int last, bint fuses,
) noexcept nogil:
    """Add one input row to the output rows `first` to `last`, both constants. `weights` is the row for `first`."""
    cdef vec loaded[TILE_VECTORS]
    cdef vec weight
    cdef Size tap
    cdef int row, column
    for tap in range(width):
        for column in range(TILE_VECTORS):
            loaded[column] = load(elements + tap * step + column * LANES)
        for row in range(first, last + 1):
            weight = splat(weights[tap - (row - first) * width])
            for column in range(TILE_VECTORS):
                sums[row * TILE_VECTORS + column] += product(weight, loaded[column], fuses)


cdef inline void sum_tiles(
    const Sum* sum, const real** rows, const Output* output, char** outs, int count, Size stop, Size width, bint fuses,
) noexcept nogil:
    cdef vec sums[GROUP * TILE_VECTORS]
    cdef Size height = sum.height, step = sum.step, start = 0, plane, row
    cdef const real** table
    cdef const real* weights
    cdef int index
    while start < stop:
        for index in range(GROUP * TILE_VECTORS):
            sums[index] = splat(0)
        for plane in range(sum.planes):
            table = rows + plane * sum.rows_per_plane
            weights = sum.weights + plane * height * width
            # The first and last rows reach fewer outputs. Padding the kernel with zeros instead would spread NaN.
            add_row(sums, table[0] + start, weights, width, step, 0, 0, fuses)
            add_row(sums, table[1] + start, weights + width, width, step, 0, 1, fuses)
            add_row(sums, table[2] + start, weights + 2 * width, width, step, 0, 2, fuses)
            for row in range(3, height):
                add_row(sums, table[row] + start, weights + row * width, width, step, 0, 3, fuses)
            weights += (height - 1) * width
            add_row(sums, table[height] + start, weights, width, step, 1, 3, fuses)
            add_row(sums, table[height + 1] + start, weights, width, step, 2, 3, fuses)
            add_row(sums, table[height + 2] + start, weights, width, step, 3, 3, fuses)
        for index in range(GROUP):
            if index < count:
                emit(output, sums + index * TILE_VECTORS, TILE_VECTORS, outs[index], start, stop)
        start += TILE_ELEMENTS


cdef inline void sum_rows_as(
    const Sum* sum, const real** rows, const Output* output, char** outs, int count, Size stop, bint fuses,
) noexcept nogil:
    if sum.form == LISTED:
        sum_blocks(sum, rows, output, outs, count, stop, LISTED, fuses)
    elif sum.form == EVEN:
        sum_blocks(sum, rows, output, outs, count, stop, EVEN, fuses)
    elif sum.form == ODD:
        sum_blocks(sum, rows, output, outs, count, stop, ODD, fuses)
    elif sum.form == SPACED and fuses:
        sum_blocks(sum, rows, output, outs, count, stop, SPACED, True)
    # Loops of one or three rounds would cost as much as their sums.
    elif sum.width == 1:
        sum_tiles(sum, rows, output, outs, count, stop, 1, fuses)
    elif sum.width == 3:
        sum_tiles(sum, rows, output, outs, count, stop, 3, fuses)
    else:
        sum_tiles(sum, rows, output, outs, count, stop, sum.width, fuses)


cdef void sum_rows(
    const Sum* sum, const real** rows, const Output* output, char** outs, int count, Size stop,
) noexcept nogil:
    """Write `stop` elements of up to GROUP rows. Each reads the table from one entry further on than the last."""
    # Copies, which no store can seem to change.
    cdef Sum own_sum = sum[0]
    cdef Output own_output = output[0]
    if sum.fuses or sizeof(real) < 8:
        sum_rows_as(&own_sum, rows, &own_output, outs, count, stop, True)
    else:
        sum_rows_as(&own_sum, rows, &own_output, outs, count, stop, False)

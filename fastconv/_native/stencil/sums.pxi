# Weighted sums over rows of `real`. They read whole blocks, past a row's end, but write only what was asked for.
# Builds on base/convert.pxi.

from libc.stdint cimport uint8_t, uint16_t
from libc.string cimport memcpy

from fastconv._native.base.narrow cimport (
    Division, divided, load_bytes, load_words, nearest_floats, store_bytes, store_floats, store_words, wide_sum,
)
from fastconv._native.base.simd cimport (
    LANES, TILE_VECTORS, divide_up, load, opaque, prefetch, real, rounded, splat, store, vec,
)
from fastconv._native.base.tensor cimport Size

cdef enum:
    GROUP = 4  # output rows that are made together
    GRID_ROWS = TILE_VECTORS  # that share each load: as many as the registers allow
    GRID_VECTORS = 4
    TILE_ELEMENTS = GRID_VECTORS * LANES
    BLOCK_VECTORS = 8
    BLOCK_ELEMENTS = BLOCK_VECTORS * LANES

cdef enum TermForm:
    ABSENT
    LISTED  # term by term
    EVEN, ODD  # the first term, then pairs whose elements are added or subtracted before they are weighted
    GRID  # every weight in C order, with each load shared by GRID_ROWS rows
    NARROW_GRID  # the same, three taps wide
    COLUMN  # the same, one tap wide and one plane deep, for GROUP rows
    SPACED  # every weight of long rows, with each load shared by taps that lie LANES apart
    CROSS  # the first term added to each pair in float64, and then those sums; each rounded to float32 unless `fuses`

cdef enum Store:
    REALS, NEAREST_FLOATS, FLOATS, BYTES, WORDS

ctypedef struct Term:
    Size row  # in the table of row pointers
    Size offset
    real weight

ctypedef struct Sum:
    TermForm form
    bint fuses  # products may go unrounded
    real start  # SciPy starts some sums from 0 and others from their first term, which is to start from -0
    const Term* terms
    Size count
    const real* weights  # (planes, height, width), for GRID and SPACED
    Size planes, height, width
    Size step  # elements between neighbouring taps of a row: the number of channels
    Size rows_per_plane  # in the table
    Store source  # what a COLUMN's rows hold. If not REALS, they are read no further than they are written.

cdef enum Scaling:
    UNSCALED, MULTIPLIED, DIVIDED

# What becomes of sums while they are in registers.
ctypedef struct RowStore:
    Store store
    int size  # of a stored element, in bytes
    bint has_slack  # for a whole block after the last element
    Scaling scaling
    real scale
    Division division  # for integer lanes
    # Memory is fetched while the sums run: each element stored asks for one of a later row of the input and the output.
    const char* ahead
    Size ahead_size, ahead_stride, out_ahead

# The constants of a loop over tiles.
ctypedef struct Grid:
    int rows, vectors
    Size width
    bint fuses
    Store source

ctypedef struct RowSum:
    const Sum* sum
    const real** rows
    const RowStore* output
    char** outs
    int count
    Size stop

ctypedef void (*Summer)(const RowSum* call) noexcept nogil


cdef inline RowStore scratch_output() noexcept nogil:
    return RowStore(REALS, sizeof(real), True, UNSCALED, 1, Division(0, 0, 0, 0, 0), NULL, 0, 0, 0)


cdef inline void fetch_ahead(const RowStore* output, const char* out, int row, Size start, int vectors) noexcept nogil:
    cdef const char* source = output.ahead + row * output.ahead_stride + start * output.ahead_size
    cdef int line
    for line in range(divide_up(vectors * sizeof(vec), 64)):
        if 64 * line < vectors * LANES * output.ahead_size:
            prefetch(source + 64 * line)
        if 64 * line < vectors * LANES * output.size:
            prefetch(out + output.out_ahead + start * output.size + 64 * line)


cdef inline void emit(
    const RowStore* output, vec* sums, int vectors, char** outs, int row, Size start, Size stop,
) noexcept nogil:
    cdef char* out = outs[row]
    cdef vec staged[BLOCK_VECTORS]
    cdef bint is_partial = stop - start < vectors * LANES and not output.has_slack
    cdef char* target = <char*>staged if is_partial else out + start * output.size
    cdef Division division = output.division
    cdef int index
    if output.ahead:
        fetch_ahead(output, out, row, start, vectors)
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


cdef inline void add_terms(vec* sums, const Sum* sum, const real** rows, Size start, int vectors, TermForm form,
                           bint fuses) noexcept nogil:
    """The last three arguments are constants."""
    cdef const Term* term = sum.terms
    cdef const Term* end = term + sum.count
    cdef const real* left
    cdef const real* right
    cdef vec weight, value
    cdef int index
    if form != LISTED or (fuses and sum.count):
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


cdef inline void add_cross(vec* sums, const Sum* sum, const real** rows, Size start, int vectors) noexcept nogil:
    cdef const real* centre = rows[sum.terms.row] + sum.terms.offset + start
    cdef const real* left
    cdef const real* right
    cdef const Term* term = sum.terms + 1
    cdef vec weight = splat(sum.terms.weight), value
    cdef int index
    while term < sum.terms + sum.count:
        left, right = rows[term.row] + term.offset + start, rows[term[1].row] + term[1].offset + start
        for index in range(vectors):
            value = wide_sum(
                load(left + index * LANES), load(right + index * LANES), weight, load(centre + index * LANES)
            )
            sums[index] += value if sum.fuses else nearest_floats(value)
        term += 2
        # The last sum is rounded as it is stored.
        for index in range(vectors if not sum.fuses and sum.terms + 3 < term < sum.terms + sum.count else 0):
            sums[index] = nearest_floats(sums[index])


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
    const Sum* sum, const real** rows, const RowStore* output, char** outs, int index_of_row, Size start, Size stop,
    int vectors, TermForm form, bint fuses,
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
    elif form == CROSS:
        add_cross(sums, sum, rows, start, vectors)
    else:
        add_terms(sums, sum, rows, start, vectors, form, fuses)
    emit(output, sums, vectors, outs, index_of_row, start, stop)


cdef inline Size within_row(Size start, Size stop, int vectors) noexcept nogil:
    """A row's last block overlaps the one before it, which is quicker than storing a part of it."""
    return max(min(start, stop - vectors * LANES), 0)


cdef inline void sum_blocks(const RowSum* call, TermForm form, bint fuses) noexcept nogil:
    """The rows take turns, so that the input which they share is still in the first-level cache."""
    cdef Sum sum = call.sum[0]
    cdef RowStore output = call.output[0]
    cdef Size start = 0, stop = call.stop
    cdef const real** rows = call.rows
    cdef char** outs = call.outs
    cdef int row, count = call.count
    while start + (0 if form == SPACED else BLOCK_ELEMENTS // 2) < stop:
        start = within_row(start, stop, BLOCK_VECTORS)
        for row in range(count):
            sum_block(&sum, rows + row, &output, outs, row, start, stop, BLOCK_VECTORS, form, fuses)
        start += BLOCK_ELEMENTS
    if form != SPACED and start < stop:
        start = within_row(start, stop, BLOCK_VECTORS // 2)
        for row in range(count):
            sum_block(&sum, rows + row, &output, outs, row, start, stop, BLOCK_VECTORS // 2, form, fuses)


cdef inline vec load_as(Store source, const real* row, Size index) noexcept nogil:
    if source == REALS:
        return load(row + index)
    return load_bytes(<const uint8_t*>row + index) if source == BYTES else load_words(<const uint16_t*>row + index)


cdef inline void add_row(
    vec* sums, const real* elements, Size start, const real* weights, Size step, int first, int last, Grid grid,
) noexcept nogil:
    """Add one input row to the output rows `first` to `last`, both constants. `weights` is the row for `first`."""
    cdef vec loaded[GRID_VECTORS]
    cdef vec weight
    cdef Size tap
    cdef int row, column
    # Or the compiler would carry weights and offsets from row to row, in more registers than there are.
    weights = <const real*>opaque(weights)
    if grid.source == REALS:
        elements, start = <const real*>opaque(elements + start), 0
    for tap in range(grid.width):
        for column in range(grid.vectors):
            loaded[column] = rounded(load_as(grid.source, elements, start + tap * step + column * LANES))
        for row in range(first, last + 1):
            weight = splat(weights[tap - (row - first) * grid.width])
            for column in range(grid.vectors):
                sums[row * grid.vectors + column] += product(weight, loaded[column], grid.fuses)
                if sizeof(real) == 2 or not grid.fuses:
                    # Or the compiler would put the additions off, until the products spill from the registers.
                    sums[row * grid.vectors + column] = rounded(sums[row * grid.vectors + column])


cdef inline void sum_tile(const Sum* sum, const real** rows, vec* sums, Size start, Grid grid) noexcept nogil:
    cdef Size height = sum.height, step = sum.step, width = grid.width, row, _plane
    cdef const real* weights = sum.weights
    cdef int index, last = grid.rows - 1
    for index in range(grid.rows * grid.vectors):
        sums[index] = splat(0)
    for _plane in range(sum.planes if grid.rows < GROUP or grid.vectors == GRID_VECTORS else 1):
        # The first and last rows reach fewer outputs. Padding the kernel with zeros instead would spread NaN.
        for index in range(last):
            add_row(sums, rows[index], start, weights + index * width, step, 0, index, grid)
        for row in range(last, height):
            add_row(sums, rows[row], start, weights + row * width, step, 0, last, grid)
        weights += height * width
        for index in range(1, grid.rows):
            add_row(sums, rows[height + index - 1], start, weights - width, step, index, last, grid)
        rows += sum.rows_per_plane


cdef inline void sum_tiles(const RowSum* call, Grid grid) noexcept nogil:
    cdef vec sums[GRID_ROWS * GRID_VECTORS]
    cdef Sum sum = call.sum[0]
    cdef RowStore output = call.output[0] if grid.source == REALS else scratch_output()
    cdef Size start = 0, stop = call.stop
    cdef int first, index, count = call.count
    while start < stop:
        first, start = 0, within_row(start, stop, grid.vectors)
        while first < (1 if grid.rows == GROUP else count):
            sum_tile(&sum, call.rows + first, sums, start, grid)
            for index in range(grid.rows):
                if first + index < count:
                    emit(&output, sums + index * grid.vectors, grid.vectors, call.outs, first + index, start, stop)
            first += grid.rows
        start += grid.vectors * LANES


# One function for each form keeps its loops in registers. Only float64 has sums that must not fuse.
cdef void sum_listed(const RowSum* call) noexcept nogil:
    if call.sum.fuses or sizeof(real) < 8:
        sum_blocks(call, LISTED, True)
    else:
        sum_blocks(call, LISTED, False)


cdef void sum_even(const RowSum* call) noexcept nogil:
    sum_blocks(call, EVEN, False)


cdef void sum_odd(const RowSum* call) noexcept nogil:
    sum_blocks(call, ODD, False)


cdef void sum_cross(const RowSum* call) noexcept nogil:
    if sizeof(real) > 2:
        sum_blocks(call, CROSS, False)


cdef void sum_spaced(const RowSum* call) noexcept nogil:
    sum_blocks(call, SPACED, True)


cdef inline void sum_grid_of(const RowSum* call, Size width) noexcept nogil:
    if call.sum.fuses or sizeof(real) < 8:
        sum_tiles(call, Grid(GRID_ROWS, GRID_VECTORS, width, True, REALS))
    else:
        sum_tiles(call, Grid(GRID_ROWS, GRID_VECTORS, width, False, REALS))


cdef void sum_grid(const RowSum* call) noexcept nogil:
    sum_grid_of(call, call.sum.width)


cdef void sum_narrow_grid(const RowSum* call) noexcept nogil:
    """A loop of three rounds would cost as much as its sums."""
    sum_grid_of(call, 3)


cdef void sum_column(const RowSum* call) noexcept nogil:
    if sizeof(real) < 8 and call.sum.source == BYTES:
        sum_tiles(call, Grid(GROUP, TILE_VECTORS, 1, True, BYTES))
    elif sizeof(real) == 4 and call.sum.source == WORDS:
        sum_tiles(call, Grid(GROUP, TILE_VECTORS, 1, True, WORDS))
    else:
        sum_tiles(call, Grid(GROUP, TILE_VECTORS, 1, True, REALS))


cdef Summer SUMMERS[9]  # by `TermForm`
SUMMERS[:] = [NULL, sum_listed, sum_even, sum_odd, sum_grid, sum_narrow_grid, sum_column, sum_spaced, sum_cross]


cdef inline void sum_rows(
    const Sum* sum, const real** rows, const RowStore* output, char** outs, int count, Size stop,
) noexcept nogil:
    """Write `stop` elements of up to GROUP rows. Each reads the table from one entry further on than the last."""
    cdef RowSum call = RowSum(sum, rows, output, outs, count, stop)
    SUMMERS[<int>sum.form](&call)

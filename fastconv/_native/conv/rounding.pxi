# Fast precision: the operands of a product are rounded to int16, with a scale for each row and each column.
#
# Of a sum's `length` terms, word `k` holds those at `k` and `k + pairs(length)`. The scales bound the 2-norms of rows
# and columns, so by Cauchy-Schwarz no sum passes 2**31. A row or column that is not finite gets a scale of NaN.
# Builds on tile.pxi.

from fastconv._core.shared cimport MOST_DEPTH
from fastconv._native.base.dot cimport MAY_HAVE_VNNI, round_pairs
from fastconv._native.base.functions cimport square_root
from fastconv._native.base.simd cimport (
    LANES, absolute, divide_up, even_blocks, if_greater, lanes_at_least, larger_magnitude, load, load_part, maximum,
    odd_blocks, real, splat, store, store_part, vec, whole_vectors,
)
from fastconv._native.base.tensor cimport Size

cdef enum:
    MOST_ROUNDED = 2 * MOST_DEPTH  # terms under one scale
    # What fits int16 after rounding. A row's norm is at most this, and a column's at most twice this.
    LARGEST_ROUNDED = 32700
    MOST_BATCHED_ROWS = 64
    BATCHED_TERMS = 4096

cdef Size IN_ORDER[MOST_ROUNDED]
cdef real ONES[MOST_ROUNDED]
for _term in range(MOST_ROUNDED):
    IN_ORDER[_term], ONES[_term] = _term, 1

# Rows of adjacent terms. The target may be the source.
ctypedef struct RowsToRound:
    const real* source
    const Size* source_offsets
    real* target
    real* scales  # found through `target_offsets` too
    const Size* target_offsets
    Size count
    Size length
    const real* factors  # one for each term

# Adjacent columns, whose term `k` is at `offsets[k] * step`. The target gets a row for each word, and one of scales.
ctypedef struct ColumnsToRound:
    const real* source
    const Size* offsets
    Size step
    real* target
    Size target_step
    Size count
    Size length
    const real* factors  # optional, one for each term
    bint are_rows  # of the product


cdef inline Size pairs(Size length) noexcept nogil:
    return (length + 1) // 2


cdef inline vec range_shift(vec squares) noexcept nogil:
    """A power of two that keeps a sum of squares from overflowing or vanishing, and usually 1."""
    cdef vec upward = if_greater(splat(1e-25), squares, splat(2.0 ** 80), splat(1))
    return if_greater(squares, splat(1e30), splat(2.0 ** -80), upward)


cdef inline unsigned shifted_lanes(vec shifts) noexcept nogil:
    return lanes_at_least(shifts, splat(2)) | lanes_at_least(splat(0.5), shifts)


cdef inline vec multiplier_for(vec size) noexcept nogil:
    return if_greater(size, splat(1e-30), splat(LARGEST_ROUNDED) / size, splat(0))


cdef inline vec scale_for(vec size, vec squares, vec shifts) noexcept nogil:
    return size * splat(1.0 / LARGEST_ROUNDED) / shifts + (squares - squares)


# The two halves of a row, as whole vectors and then the first `lanes` of one more.
ctypedef struct Halves:
    const real* factors
    Size second
    Size whole
    int lanes[2]


cdef inline vec row_terms(const real* row, const Halves* halves, Size vector, int half, real shift) noexcept nogil:
    cdef Size first = half * halves.second + vector * LANES
    cdef int lanes = halves.lanes[half]
    if vector < halves.whole:
        return load(row + first) * load(halves.factors + first) * splat(shift)
    return load_part(row + first, lanes) * load_part(halves.factors + first, lanes) * splat(shift)


cdef inline void add_squares(const real* row, const Halves* halves, Size vector, real shift, vec* sums) noexcept nogil:
    cdef vec terms
    cdef int half
    for half in range(2):
        terms = row_terms(row, halves, vector, half, shift)
        sums[half] += terms * terms


cdef inline vec row_squares(const real* row, const Halves* halves, real shift) noexcept nogil:
    cdef vec sums[2]
    cdef Size vector
    sums[0] = sums[1] = splat(0)
    for vector in range(halves.whole):
        add_squares(row, halves, vector, shift, sums)
    add_squares(row, halves, halves.whole, shift, sums)
    return sums[0] + sums[1]


cdef inline vec sum_each(const vec* vectors) noexcept nogil:
    """Lane `i` is the sum of vector `i`'s lanes, in an order that does not depend on `i`."""
    cdef vec sums[LANES]
    cdef int level, index, size
    for index in range(LANES):
        sums[index] = vectors[index]
    for level in range(4):
        size = 8 >> level
        for index in range(size if size < LANES else 0):
            sums[index] = (
                even_blocks(sums[index], sums[index + size], size) + odd_blocks(sums[index], sums[index + size], size)
            )
    return sums[0]


cdef inline vec row_words(
    const real* row, const Halves* halves, Size vector, real shift, real multiplier,
) noexcept nogil:
    cdef vec low = row_terms(row, halves, vector, 0, shift), high = row_terms(row, halves, vector, 1, shift)
    return round_pairs(low * splat(multiplier), high * splat(multiplier))


cdef inline void round_row(
    const real* row, const Halves* halves, real shift, real multiplier, real* target,
) noexcept nogil:
    cdef Size vector
    for vector in range(halves.whole):
        store(target + vector * LANES, row_words(row, halves, vector, shift, multiplier))
    store_part(target + halves.whole * LANES, row_words(row, halves, halves.whole, shift, multiplier), halves.lanes[0])


# For a batch of rows: the squares of each in a vector, and then its numbers.
ctypedef struct RowSizes:
    vec squares[MOST_BATCHED_ROWS]
    real shifts[MOST_BATCHED_ROWS]
    real multipliers[MOST_BATCHED_ROWS]
    real scales[MOST_BATCHED_ROWS]


cdef void size_rows(const RowsToRound* rows, Halves halves, Size count, RowSizes* sizes) noexcept nogil:
    """A vector's worth of rows at a time, so that one root and one division serve them all."""
    cdef Size index, first, row
    cdef vec squares, shifts, norms
    cdef unsigned shifted
    for row in range(count, whole_vectors(count)):
        sizes.squares[row] = splat(1)
    for index in range(divide_up(count, LANES)):
        first = index * LANES
        squares = sum_each(&sizes.squares[first])
        shifts = range_shift(squares)
        store(&sizes.shifts[first], shifts)
        shifted, row = shifted_lanes(shifts), first
        while shifted:
            if shifted & 1:
                sizes.squares[row] = row_squares(rows.source + rows.source_offsets[row], &halves, sizes.shifts[row])
            shifted, row = shifted >> 1, row + 1
        if row > first:
            squares = sum_each(&sizes.squares[first])
        norms = if_greater(splat(1e-30), squares, splat(0), square_root(squares))
        store(&sizes.multipliers[first], multiplier_for(norms))
        store(&sizes.scales[first], scale_for(norms, squares, shifts))


cdef inline void round_rows_of(RowsToRound rows, Size whole) noexcept nogil:
    """In batches that stay in the first-level cache."""
    cdef Size most = min(whole_vectors(BATCHED_TERMS // rows.length), <Size>MOST_BATCHED_ROWS), count, row
    cdef const real* source
    cdef real* target
    cdef RowSizes sizes
    cdef Halves halves
    halves.factors, halves.second, halves.whole = rows.factors, pairs(rows.length), whole
    halves.lanes[0] = halves.second - whole * LANES
    halves.lanes[1] = halves.lanes[0] - rows.length % 2
    while rows.count > 0:
        count = min(rows.count, most)
        for row in range(count):
            sizes.squares[row] = row_squares(rows.source + rows.source_offsets[row], &halves, 1)
        size_rows(&rows, halves, count, &sizes)
        for row in range(count):
            source, target = rows.source + rows.source_offsets[row], rows.target + rows.target_offsets[row]
            if sizes.shifts[row] == 1:
                round_row(source, &halves, 1, sizes.multipliers[row], target)
            else:
                round_row(source, &halves, sizes.shifts[row], sizes.multipliers[row], target)
            rows.scales[rows.target_offsets[row]] = sizes.scales[row]
        rows.source_offsets += count
        rows.target_offsets += count
        rows.count -= count


cdef void round_rows(RowsToRound rows) noexcept nogil:
    """Short rows get loops of their own, which unroll."""
    cdef Size whole = (pairs(rows.length) - 1) // LANES
    if sizeof(real) != 4:
        return
    if whole == 0:
        round_rows_of(rows, 0)
    elif whole == 1:
        round_rows_of(rows, 1)
    elif whole == 3:
        round_rows_of(rows, 3)
    else:
        round_rows_of(rows, whole)


cdef inline vec column_terms(const ColumnsToRound* columns, Size term, int lanes, vec shifts) noexcept nogil:
    cdef vec terms = load_part(columns.source + columns.offsets[term] * columns.step, lanes)
    return (terms * splat(columns.factors[term]) if columns.factors else terms) * shifts


cdef inline vec column_size(const ColumnsToRound* columns, int lanes, vec shifts, vec* squares) noexcept nogil:
    """What is rounded to LARGEST_ROUNDED."""
    cdef vec sums[4]
    cdef vec terms[4]
    cdef vec largest = splat(0), norms
    cdef Size first = 0
    cdef int index
    for index in range(4):
        sums[index] = splat(0)
    while first + 4 <= columns.length:
        for index in range(4):
            terms[index] = column_terms(columns, first + index, lanes, shifts)
            sums[index] += terms[index] * terms[index]
        terms[0] = larger_magnitude(larger_magnitude(absolute(terms[0]), terms[1]), terms[2])
        largest = larger_magnitude(largest, larger_magnitude(terms[0], terms[3]))
        first += 4
    while first < columns.length:
        terms[0] = column_terms(columns, first, lanes, shifts)
        sums[0] += terms[0] * terms[0]
        largest = larger_magnitude(largest, terms[0])
        first += 1
    squares[0] = (sums[0] + sums[1]) + (sums[2] + sums[3])
    norms = if_greater(splat(1e-30), squares[0], splat(0), square_root(squares[0]))
    return norms if columns.are_rows else maximum(norms * splat(0.5), largest)


cdef inline void round_column_terms(
    const ColumnsToRound* columns, int lanes, vec shifts, vec multipliers,
) noexcept nogil:
    cdef Size half = pairs(columns.length), word
    cdef vec low, high
    for word in range(half):
        low = column_terms(columns, word, lanes, shifts)
        high = column_terms(columns, half + word, lanes, shifts) if half + word < columns.length else splat(0)
        store(columns.target + word * columns.target_step, round_pairs(low * multipliers, high * multipliers))


cdef inline void round_column_vector(const ColumnsToRound* columns, int lanes) noexcept nogil:
    cdef vec squares
    cdef vec sizes = column_size(columns, lanes, splat(1), &squares)
    cdef vec shifts = range_shift(squares)
    if shifted_lanes(shifts) & ((1 << lanes) - 1):
        sizes = column_size(columns, lanes, shifts, &squares)
        round_column_terms(columns, lanes, shifts, multiplier_for(sizes))
    else:
        round_column_terms(columns, lanes, splat(1), multiplier_for(sizes))
    store(columns.target + pairs(columns.length) * columns.target_step, scale_for(sizes, squares, shifts))


cdef void round_columns(ColumnsToRound columns) noexcept nogil:
    """It stores whole vectors."""
    while columns.count > 0 and sizeof(real) == 4:
        round_column_vector(&columns, min(columns.count, LANES))
        columns.source += LANES
        columns.target += LANES
        columns.count -= LANES


cdef void multiply_pairs(Product* product) noexcept nogil:
    if sizeof(real) == 4:
        multiply_strips(product, PAIRS)


cdef void multiply_pairs_by_vnni(Product* product) noexcept nogil:
    if MAY_HAVE_VNNI:
        multiply_strips(product, VNNI_PAIRS)


cdef inline void use_pairs(Product* product, Size length, const real* columns, bint vnni) noexcept nogil:
    """Set a product's depth and its rounded columns, which lie `vector_step` apart."""
    product.integer_kernel = multiply_pairs_by_vnni if vnni else multiply_pairs
    product.depth, product.vectors = pairs(length), columns
    product.column_scales = columns + product.depth * product.vector_step

# Fast precision: the operands of a product are rounded to int16, with a scale for each row and each column.
#
# Of a sum's `length` terms, word `k` holds those at `k` and `k + pairs(length)`. The scales bound the 2-norms of rows
# and columns, so by Cauchy-Schwarz no sum passes 2**31. A row or column that is not finite gets a scale of NaN.
# Builds on tile.pxi.

from fastconv._core.shared cimport MOST_DEPTH
from fastconv._native.base.dot cimport MAY_HAVE_VNNI, round_pairs
from fastconv._native.base.functions cimport square_root
from fastconv._native.base.simd cimport (
    LANES, even_blocks, if_greater, lanes_at_least, larger_magnitude, load, load_part, maximum, odd_blocks, real,
    splat, store, store_part, vec,
)
from fastconv._native.base.tensor cimport Size

cdef enum:
    MOST_ROUNDED = 2 * MOST_DEPTH  # terms under one scale
    # What fits int16 after rounding. A row's norm is at most this, and a column's at most twice this.
    LARGEST_ROUNDED = 32700

cdef Size IN_ORDER[MOST_ROUNDED]
for _term in range(MOST_ROUNDED):
    IN_ORDER[_term] = _term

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


cdef inline vec row_terms(const real* row, const real* factors, Size first, int lanes) noexcept nogil:
    if lanes == LANES:
        return load(row + first) * load(factors + first)
    return load_part(row + first, lanes) * load_part(factors + first, lanes)


cdef inline vec row_squares(const real* row, const real* factors, Size length, real shift) noexcept nogil:
    cdef vec even = splat(0), odd = splat(0), terms
    cdef Size term = 0
    while term + 2 * LANES <= length:
        terms = row_terms(row, factors, term, LANES) * splat(shift)
        even += terms * terms
        terms = row_terms(row, factors, term + LANES, LANES) * splat(shift)
        odd += terms * terms
        term += 2 * LANES
    while term < length:
        terms = row_terms(row, factors, term, min(length - term, LANES)) * splat(shift)
        even += terms * terms
        term += LANES
    return even + odd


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


cdef inline void round_row(
    const real* row, const real* factors, Size length, real shift, real multiplier, real* target,
) noexcept nogil:
    cdef Size half = pairs(length), word = 0
    cdef vec low, high
    cdef int lanes
    while word + LANES <= length - half:
        low, high = row_terms(row, factors, word, LANES), row_terms(row, factors, half + word, LANES)
        low, high = low * splat(shift), high * splat(shift)
        store(target + word, round_pairs(low * splat(multiplier), high * splat(multiplier)))
        word += LANES
    if word < half:
        lanes = half - word
        low, high = row_terms(row, factors, word, lanes), row_terms(row, factors, half + word, lanes - length % 2)
        low, high = low * splat(shift), high * splat(shift)
        store_part(target + word, round_pairs(low * splat(multiplier), high * splat(multiplier)), lanes)


cdef void round_rows(RowsToRound rows) noexcept nogil:
    """A vector's worth of rows at a time, so that one root and one division serve them all."""
    cdef vec parts[LANES]
    cdef real shifts[LANES]
    cdef real multipliers[LANES]
    cdef real scales[LANES]
    cdef const real* source
    cdef real* target
    cdef vec squares, norms
    cdef unsigned shifted
    cdef int count, row
    while rows.count > 0:
        count = min(rows.count, LANES)
        for row in range(count):
            parts[row] = row_squares(rows.source + rows.source_offsets[row], rows.factors, rows.length, 1)
        for row in range(count, LANES):
            parts[row] = splat(1)
        squares = sum_each(parts)
        store(shifts, range_shift(squares))
        shifted = shifted_lanes(load(shifts))
        if shifted:
            for row in range(count):
                if shifted >> row & 1:
                    source = rows.source + rows.source_offsets[row]
                    parts[row] = row_squares(source, rows.factors, rows.length, shifts[row])
            squares = sum_each(parts)
        norms = if_greater(splat(1e-30), squares, splat(0), square_root(squares))
        store(multipliers, multiplier_for(norms))
        store(scales, scale_for(norms, squares, load(shifts)))
        for row in range(count):
            source, target = rows.source + rows.source_offsets[row], rows.target + rows.target_offsets[row]
            if shifted >> row & 1:
                round_row(source, rows.factors, rows.length, shifts[row], multipliers[row], target)
            else:
                round_row(source, rows.factors, rows.length, 1, multipliers[row], target)
            rows.scales[rows.target_offsets[row]] = scales[row]
        rows.source_offsets += count
        rows.target_offsets += count
        rows.count -= count


cdef inline vec column_terms(const ColumnsToRound* columns, Size term, int lanes, vec shifts) noexcept nogil:
    cdef vec terms = load_part(columns.source + columns.offsets[term] * columns.step, lanes)
    return (terms * splat(columns.factors[term]) if columns.factors else terms) * shifts


cdef inline vec column_size(const ColumnsToRound* columns, int lanes, vec shifts, vec* squares) noexcept nogil:
    """What is rounded to LARGEST_ROUNDED."""
    cdef vec sums[4]
    cdef vec largest = splat(0), terms, norms
    cdef Size first = 0
    cdef int index
    for index in range(4):
        sums[index] = splat(0)
    while first < columns.length:
        for index in range(4):
            if first + index < columns.length:
                terms = column_terms(columns, first + index, lanes, shifts)
                sums[index] += terms * terms
                largest = larger_magnitude(largest, terms)
        first += 4
    squares[0] = (sums[0] + sums[1]) + (sums[2] + sums[3])
    norms = if_greater(splat(1e-30), squares[0], splat(0), square_root(squares[0]))
    return norms if columns.are_rows else maximum(norms * splat(0.5), largest)


cdef inline void round_column_vector(const ColumnsToRound* columns, int lanes) noexcept nogil:
    cdef Size half = pairs(columns.length), word
    cdef vec squares, low, high
    cdef vec sizes = column_size(columns, lanes, splat(1), &squares)
    cdef vec shifts = range_shift(squares)
    if shifted_lanes(shifts) & ((1 << lanes) - 1):
        sizes = column_size(columns, lanes, shifts, &squares)
    cdef vec multipliers = multiplier_for(sizes)
    for word in range(half):
        low = column_terms(columns, word, lanes, shifts)
        high = column_terms(columns, half + word, lanes, shifts) if half + word < columns.length else splat(0)
        store(columns.target + word * columns.target_step, round_pairs(low * multipliers, high * multipliers))
    store(columns.target + half * columns.target_step, scale_for(sizes, squares, shifts))


cdef void round_columns(ColumnsToRound columns) noexcept nogil:
    """It stores whole vectors."""
    while columns.count > 0:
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

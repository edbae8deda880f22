# Weighted sums over rows of `real`. They read whole blocks, past a row's last cell, but write only what was asked for.

cdef enum:
    GROUP = 4  # output rows that share each loaded vector
    TILE_CELLS = TILE_VECTORS * LANES
    BLOCK_VECTORS = 8
    BLOCK_CELLS = BLOCK_VECTORS * LANES
    ALL_LANES = (1 << LANES) - 1

ctypedef struct Taps:
    const real* weights  # (planes, height, width)
    Py_ssize_t planes, height, width
    Py_ssize_t step  # cells between neighbouring taps of a row: the number of channels
    Py_ssize_t rows_per_plane  # in the table of row pointers
    real divisor
    bint skips_zeros


cdef inline int lanes_within(Py_ssize_t cells) noexcept nogil:
    return <int>max(0, min(cells, <Py_ssize_t>LANES))


cdef void mend_nans(const Taps* taps, const real** rows, real* out, Py_ssize_t stop) noexcept nogil:
    """Sum again without the zero weights, which make NaN of a cell that is not finite."""
    cdef Py_ssize_t start = 0, plane, row, tap
    cdef const real* weight
    cdef const real* cells
    cdef vec first, total
    while start < stop:
        first = load_part(out + start, lanes_within(stop - start))
        if lanes_at_least(first, first) != ALL_LANES:
            total = splat(0)
            weight = taps.weights
            for plane in range(taps.planes):
                for row in range(taps.height):
                    cells = rows[plane * taps.rows_per_plane + row] + start
                    for tap in range(taps.width):
                        if weight[tap] != 0:
                            total += splat(weight[tap]) * load(cells + tap * taps.step)
                    weight += taps.width
            total = if_equal(first, first, first, total / splat(taps.divisor))
            store_part(out + start, total, lanes_within(stop - start))
        start += LANES


cdef inline void store_sums(
    const Taps* taps, vec* sums, int vectors, real* out, Py_ssize_t start, Py_ssize_t stop, bint* has_nan,
) noexcept nogil:
    cdef int column
    cdef vec total
    if taps.divisor != 1:
        for column in range(vectors):
            sums[column] = sums[column] / splat(taps.divisor)
    if stop - start >= vectors * LANES:
        for column in range(vectors):
            store(out + start + column * LANES, sums[column])
    else:
        for column in range(vectors):
            store_part(out + start + column * LANES, sums[column], lanes_within(stop - start - column * LANES))
    if taps.skips_zeros:
        total = sums[0]
        for column in range(1, vectors):
            total += sums[column]
        has_nan[0] |= lanes_at_least(total, total) != ALL_LANES


cdef inline void add_row(
    vec* sums, const real* cells, const real* weights, Py_ssize_t width, Py_ssize_t step, int first, int last,
    int vectors,
) noexcept nogil:
    """Add one input row to the output rows `first` to `last`, both constants. `weights` is the row for `first`."""
    cdef vec loaded[TILE_VECTORS]
    cdef Py_ssize_t tap
    cdef int row, column
    for tap in range(width):
        for column in range(vectors):
            loaded[column] = load(cells + tap * step + column * LANES)
        for row in range(first, last + 1):
            for column in range(vectors):
                sums[row * TILE_VECTORS + column] += splat(weights[tap - (row - first) * width]) * loaded[column]


cdef inline void sum_tile(
    const Taps* taps, const real** rows, real** outs, int count, Py_ssize_t start, Py_ssize_t stop, bint* has_nan,
    Py_ssize_t width, int vectors,
) noexcept nogil:
    cdef vec sums[GROUP * TILE_VECTORS]
    cdef Py_ssize_t height = taps.height, step = taps.step, plane, row
    cdef const real** table
    cdef const real* weights
    cdef int index
    for index in range(GROUP * TILE_VECTORS):
        sums[index] = splat(0)
    for plane in range(taps.planes):
        table = rows + plane * taps.rows_per_plane
        weights = taps.weights + plane * height * width
        # The first and last rows reach fewer outputs. Padding the kernel with zeros instead would spread NaN.
        add_row(sums, table[0] + start, weights, width, step, 0, 0, vectors)
        add_row(sums, table[1] + start, weights + width, width, step, 0, 1, vectors)
        add_row(sums, table[2] + start, weights + 2 * width, width, step, 0, 2, vectors)
        for row in range(3, height):
            add_row(sums, table[row] + start, weights + row * width, width, step, 0, 3, vectors)
        weights += (height - 1) * width
        add_row(sums, table[height] + start, weights, width, step, 1, 3, vectors)
        add_row(sums, table[height + 1] + start, weights, width, step, 2, 3, vectors)
        add_row(sums, table[height + 2] + start, weights, width, step, 3, 3, vectors)
    for index in range(GROUP):
        if index < count:
            store_sums(taps, sums + index * TILE_VECTORS, vectors, outs[index], start, stop, has_nan)


cdef inline bint sum_tiles(
    const Taps* taps, const real** rows, real** outs, int count, Py_ssize_t cells, Py_ssize_t width,
) noexcept nogil:
    cdef Py_ssize_t start = 0
    cdef bint has_nan = False
    while start + TILE_CELLS // 2 < cells:
        sum_tile(taps, rows, outs, count, start, cells, &has_nan, width, TILE_VECTORS)
        start += TILE_CELLS
    if start < cells:
        sum_tile(taps, rows, outs, count, start, cells, &has_nan, width, TILE_VECTORS // 2)
    return has_nan


cdef void sum_group(const Taps* taps, const real** rows, real** outs, int count, Py_ssize_t cells) noexcept nogil:
    """Write up to GROUP neighbouring output rows, for a kernel of at least GROUP - 1 rows."""
    cdef bint has_nan
    cdef int index
    # Loops of one or three rounds would cost as much as their sums.
    if taps.width == 1:
        has_nan = sum_tiles(taps, rows, outs, count, cells, 1)
    elif taps.width == 3:
        has_nan = sum_tiles(taps, rows, outs, count, cells, 3)
    else:
        has_nan = sum_tiles(taps, rows, outs, count, cells, taps.width)
    if has_nan:
        for index in range(count):
            mend_nans(taps, rows + index, outs[index], cells)


cdef inline void add_spaced_taps(
    vec* sums, const real* cells, const real* weights, int count, int vectors,
) noexcept nogil:
    """Add `count` taps, a constant, that lie LANES apart: neighbouring sums then need the same vectors."""
    cdef vec factors[4]
    cdef vec loaded
    cdef int tap, column
    for tap in range(count):
        factors[tap] = splat(weights[tap * LANES])
    for column in range(vectors + count - 1):
        loaded = load(cells + column * LANES)
        for tap in range(count):
            if 0 <= column - tap < vectors:
                sums[column - tap] += factors[tap] * loaded


cdef inline void add_long_row(vec* sums, const real* cells, const real* weights, Py_ssize_t width) noexcept nogil:
    cdef Py_ssize_t tap
    while width >= 4 * LANES:
        for tap in range(LANES):
            add_spaced_taps(sums, cells + tap, weights + tap, 4, BLOCK_VECTORS)
        cells += 4 * LANES
        weights += 4 * LANES
        width -= 4 * LANES
    # One loop for each count: a choice inside a loop would move the sums to memory.
    for tap in range(lanes_within(width - 3 * LANES)):
        add_spaced_taps(sums, cells + tap, weights + tap, 4, BLOCK_VECTORS)
    for tap in range(lanes_within(width - 3 * LANES), lanes_within(width - 2 * LANES)):
        add_spaced_taps(sums, cells + tap, weights + tap, 3, BLOCK_VECTORS)
    for tap in range(lanes_within(width - 2 * LANES), lanes_within(width - LANES)):
        add_spaced_taps(sums, cells + tap, weights + tap, 2, BLOCK_VECTORS)
    for tap in range(lanes_within(width - LANES), lanes_within(width)):
        add_spaced_taps(sums, cells + tap, weights + tap, 1, BLOCK_VECTORS)


cdef inline void sum_block(
    const Taps* taps, const real** rows, real* out, Py_ssize_t start, Py_ssize_t stop, bint* has_nan, int vectors,
    bint is_long,
) noexcept nogil:
    cdef vec sums[BLOCK_VECTORS]
    cdef Py_ssize_t width = taps.width, step = taps.step, plane, row, tap
    cdef const real* weights = taps.weights
    cdef const real* source
    cdef int index
    for index in range(vectors):
        sums[index] = splat(0)
    for plane in range(taps.planes):
        for row in range(taps.height):
            source = rows[plane * taps.rows_per_plane + row] + start
            if is_long:
                add_long_row(sums, source, weights, width)
            else:
                for tap in range(width):
                    add_spaced_taps(sums, source + tap * step, weights + tap, 1, vectors)
            weights += width
    store_sums(taps, sums, vectors, out, start, stop, has_nan)


cdef inline bint sum_blocks(const Taps* taps, const real** rows, real* out, Py_ssize_t cells) noexcept nogil:
    cdef Py_ssize_t start = 0
    cdef bint has_nan = False
    while start + 3 * BLOCK_CELLS // 4 < cells:
        sum_block(taps, rows, out, start, cells, &has_nan, BLOCK_VECTORS, False)
        start += BLOCK_CELLS
    if start + BLOCK_CELLS // 4 < cells:
        sum_block(taps, rows, out, start, cells, &has_nan, BLOCK_VECTORS // 2, False)
        start += BLOCK_CELLS // 2
    if start < cells:
        sum_block(taps, rows, out, start, cells, &has_nan, BLOCK_VECTORS // 4, False)
    return has_nan


cdef void sum_row(const Taps* taps, const real** rows, real* out, Py_ssize_t cells) noexcept nogil:
    """Write one output row."""
    cdef Py_ssize_t block
    cdef bint has_nan = False
    cdef Taps line = Taps(taps.weights, 1, 1, taps.width, 1, 0, taps.divisor, taps.skips_zeros)
    if taps.step == 1 and taps.width > LANES:
        for block in range(divide_up(cells, BLOCK_CELLS)):
            sum_block(taps, rows, out, block * BLOCK_CELLS, cells, &has_nan, BLOCK_VECTORS, True)
    elif taps.planes == taps.height == taps.step == 1:
        # Its constants spare a short row the loops that run once.
        has_nan = sum_blocks(&line, rows, out, cells)
    else:
        has_nan = sum_blocks(taps, rows, out, cells)
    if has_nan:
        mend_nans(taps, rows, out, cells)


cdef void sum_box_row(const Taps* taps, const real* row, real* combs, real* out, Py_ssize_t cells) noexcept nogil:
    """Like `sum_row` for equal weights, in a time that does not grow with their number.

    A comb sums the taps that lie LANES apart, as the end of one block of teeth plus the start of the next.
    Nothing is subtracted, so no cell leaves a trace outside its windows.
    """
    cdef Py_ssize_t teeth = taps.width // LANES, gap = LANES * taps.step
    cdef Py_ssize_t count = divide_up(cells + gap, gap), block, channel, tooth, place, tap
    cdef vec weight = splat(taps.weights[0]), total
    for block in range(divide_up(count, teeth)):
        for channel in range(taps.step):
            place = block * teeth * gap + channel * LANES
            total = splat(0)
            for tooth in range(teeth - 1, -1, -1):
                total += weight * load(row + place + tooth * gap)
                store(combs + place + tooth * gap, total)
            total = splat(0)
            for tooth in range(1, min(teeth, count - block * teeth)):
                total += weight * load(row + place + (teeth + tooth - 1) * gap)
                store(combs + place + tooth * gap, load(combs + place + tooth * gap) + total)
    place = 0
    while place < cells:
        total = splat(0)
        for tap in range(teeth * LANES, taps.width):
            total += load(row + place + tap * taps.step) * weight
        for tap in range(LANES):
            total += load(combs + place + tap * taps.step)
        store_part(out + place, total / splat(taps.divisor), lanes_within(cells - place))
        place += LANES


cdef void sum_suffixes(const Taps* taps, real* ring, Py_ssize_t row_step, Py_ssize_t cells) noexcept nogil:
    """Replace each of a block's rows by the weighted sum of it and those below it."""
    cdef vec weight = splat(taps.weights[0]), below
    cdef Py_ssize_t row, column
    cdef real* place
    for row in range(taps.height - 1, -1, -1):
        for column in range(divide_up(cells, LANES)):
            place = ring + row * row_step + column * LANES
            below = load(place + row_step) if row < taps.height - 1 else splat(0)
            store(place, weight * load(place) + below)


cdef void join_box_rows(
    const Taps* taps, const real* suffix, real* prefix, const real* newest, real* out, Py_ssize_t cells,
) noexcept nogil:
    """Add `newest` to the next block's prefix, or start that afresh if it is NULL, and write suffix plus prefix."""
    cdef vec weight = splat(taps.weights[0]), total
    cdef Py_ssize_t place = 0
    while place < cells:
        total = load(prefix + place) + weight * load(newest + place) if newest else splat(0)
        store(prefix + place, total)
        store_part(out + place, (load(suffix + place) + total) / splat(taps.divisor), lanes_within(cells - place))
        place += LANES

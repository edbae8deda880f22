# The register-tiled matrix product under the direct, im2col and Winograd algorithms and their gradients.
# Builds on prefetch.pxi.

from fastconv._core.shared cimport MOST_DEPTH, MOST_SPARSE_VECTORS
from fastconv._native.base.activation cimport Clamp, clamp, leak
from fastconv._native.base.dot cimport dot_pairs, dot_pairs_vnni, dot_quads_vnni, from_integers, splat_word
from fastconv._native.base.simd cimport (
    LANES, TILE_ROWS, TILE_VECTORS, divide_up, load, load_part, opaque, prefetch_far, real, rounded, splat, store,
    store_part, vec,
)
from fastconv._native.base.tensor cimport Size

cdef enum:
    CARRIED_TERMS = 1 << 14
    TALL_ROWS = 8  # in a tile of one vector, where fewer sums would wait for the FMA's latency
    SPARSE_ROWS = 8  # of weights that are read side by side, to keep enough loads in flight

# Channels or pixels of real numbers lie along the columns, or channels of words of two int16 or four bytes.
cdef enum Operands:
    CHANNELS, PIXELS, PAIRS, VNNI_PAIRS, VNNI_QUADS

# out[row, column] = activation(addend[row, column] + bias + sum over k of scalar(row, k) * vector(k, column)).
# One operand is found through `depth_offsets`, so it can be a patch of the input that was never unfolded:
#   with channels along the columns, scalars[row_offsets[row] + depth_offsets[k]] and vectors[k * vector_step + column];
#   with `pixel_columns`, scalars[row_offsets[row] + k] and vectors[depth_offsets[k] + column].
# `vectors` is read in whole vectors. A sum of integers is multiplied by the scales of its row and its column.
ctypedef struct Product:
    bint pixel_columns
    bint skips_zeros  # among the scalars of the only row
    Size rows
    Size columns
    Size depth
    const real* scalars
    const Size* row_offsets
    const Size* depth_offsets
    const real* vectors
    Size vector_step
    real* out
    Size out_step
    const real* addend  # optional, laid out like `out`
    const real* bias  # optional, one per channel
    const Clamp* activation  # optional
    const char* ahead  # memory that the caller needs next, fetched a little on every step
    Size ahead_step
    PrefetchQueue* queue  # optional
    real* totals  # optional, rows by columns, for a very long sum of which this product is a stretch
    Size first_term
    Size terms
    void (*integer_kernel)(Product*) noexcept nogil  # optional
    const real* row_scales  # optional, found through `row_offsets`
    const real* column_scales  # read in whole vectors; without them, `out` gets the integers themselves


cdef inline vec multiply_add(vec sums, vec scalar, vec line, Operands kind) noexcept nogil:
    if kind == VNNI_QUADS:
        return dot_quads_vnni(sums, scalar, line)
    if kind == PAIRS:
        return dot_pairs(sums, scalar, line)
    return dot_pairs_vnni(sums, scalar, line) if kind == VNNI_PAIRS else sums + scalar * line


cdef inline void scale_tile(
    const Product* product, vec sums[][TILE_VECTORS], Size first_row, Size first_column, int rows, int vectors,
) noexcept nogil:
    cdef vec scale
    cdef int row, column
    for column in range(vectors):
        scale = load(product.column_scales + first_column + column * LANES)
        for row in range(rows):
            sums[row][column] = from_integers(sums[row][column]) * scale
    if product.row_scales == NULL:
        return
    for row in range(rows):
        scale = splat(product.row_scales[product.row_offsets[first_row + row]])
        for column in range(vectors):
            sums[row][column] = rounded(sums[row][column] * scale)


cdef inline void finish_tile(
    const Product* product, vec sums[][TILE_VECTORS], Size first_row, Size first_column,
    int rows, int vectors, Operands kind,
) noexcept nogil:
    cdef int row, column, last = vectors - 1
    cdef int last_lanes = min(product.columns - first_column - last * LANES, LANES)
    cdef Size step = product.out_step, start = first_column + first_row * step
    cdef const real* addend = product.addend
    cdef const real* bias = product.bias
    cdef const Clamp* activation = product.activation
    cdef real* out = product.out + start
    if addend:
        addend += start
        for row in range(rows):
            for column in range(last):
                sums[row][column] += load(addend + row * step + column * LANES)
            sums[row][last] += load_part(addend + row * step + last * LANES, last_lanes)
    if bias:
        for row in range(rows):
            for column in range(vectors):
                if kind == PIXELS:
                    sums[row][column] += splat(bias[first_row + row])
                else:
                    sums[row][column] += load_part(
                        bias + first_column + column * LANES, last_lanes if column == last else LANES
                    )
    if activation and activation.leaks:
        for row in range(rows):
            for column in range(vectors):
                sums[row][column] = leak(sums[row][column], activation)
    if activation and activation.clamps:
        for row in range(rows):
            for column in range(vectors):
                sums[row][column] = clamp(sums[row][column], activation)
    for row in range(rows):
        for column in range(last):
            store(out + row * step + column * LANES, sums[row][column])
        store_part(out + row * step + last * LANES, sums[row][last], last_lanes)


cdef inline void multiply_tile(
    Product* product, Size first_row, Size first_column, int rows, int vectors, Operands kind,
) noexcept nogil:
    """`rows` and `vectors` are constants at every call, so the loops unroll and `sums` stays in registers."""
    cdef vec sums[TALL_ROWS][TILE_VECTORS]
    cdef vec line[TILE_VECTORS]
    cdef const real* scalars[TALL_ROWS]
    cdef const real* columns = product.vectors + first_column
    cdef const Size* depth_offsets = product.depth_offsets
    cdef const char* ahead = product.ahead
    cdef Size vector_step = product.vector_step, ahead_step = product.ahead_step
    cdef Size depth = product.depth, k, offset, place
    cdef int row, column
    cdef vec scalar
    for row in range(rows):
        scalars[row] = <real*>opaque(product.scalars + product.row_offsets[first_row + row])
        for column in range(vectors):
            sums[row][column] = splat(0)
    # Counting up to zero frees a register, and a tall tile has none to spare.
    depth_offsets = <Size*>opaque(depth_offsets + depth)
    for row in range(rows if kind == PIXELS else 0):
        scalars[row] += depth
    for k in range(-depth, 0):
        offset = depth_offsets[k]
        place = offset if kind == PIXELS else 0
        for column in range(vectors):
            line[column] = load(columns + column * LANES + place)
        for row in range(rows):
            place = k if kind == PIXELS else offset
            scalar = splat_word(scalars[row] + place) if kind > PIXELS else splat(scalars[row][place])
            for column in range(vectors):
                sums[row][column] = multiply_add(sums[row][column], scalar, line[column], kind)
        if kind != PIXELS:
            columns += vector_step
        prefetch_far(ahead)
        if vectors > 2:
            prefetch_far(ahead + 64)
        ahead += ahead_step
    product.ahead = ahead
    if kind > PIXELS and product.column_scales:
        scale_tile(product, sums, first_row, first_column, rows, vectors)
    finish_tile(product, sums, first_row, first_column, rows, vectors, kind)


cdef inline void multiply_strip(Product* product, Size first_column, int vectors, Operands kind) noexcept nogil:
    """The tiles share the rows evenly, so that none is too short to hide the FMA's latency."""
    cdef Size row = 0, tiles = divide_up(product.rows, TALL_ROWS if vectors == 1 else TILE_ROWS), left
    while row < product.rows:
        left = product.rows - row
        if vectors == 1 and left > 6 * tiles:
            left = 8 if left > 7 * tiles else 7
        else:
            left = 6 if left > 5 * tiles else 5 if left > 4 * tiles else 4 if left > 3 * tiles else left
        tiles -= 1
        if product.queue and product.queue.count:
            prefetch_next(product.queue)
        if vectors == 1 and left == 8:
            multiply_tile(product, row, first_column, 8, 1, kind)
        elif vectors == 1 and left == 7:
            multiply_tile(product, row, first_column, 7, 1, kind)
        elif left == 6:
            multiply_tile(product, row, first_column, 6, vectors, kind)
        elif left == 5:
            multiply_tile(product, row, first_column, 5, vectors, kind)
        elif left == 4:
            multiply_tile(product, row, first_column, 4, vectors, kind)
        elif left == 3:
            multiply_tile(product, row, first_column, 3, vectors, kind)
        elif left == 2:
            multiply_tile(product, row, first_column, 2, vectors, kind)
        else:
            multiply_tile(product, row, first_column, 1, vectors, kind)
        row += left


cdef inline void multiply_strips(Product* product, Operands kind) noexcept nogil:
    cdef Size column = 0, vectors
    while column < product.columns:
        vectors = divide_up(product.columns - column, LANES)
        vectors = TILE_VECTORS - 1 if vectors == TILE_VECTORS + 1 and TILE_VECTORS > 2 else min(vectors, TILE_VECTORS)
        if TILE_VECTORS >= 4 and vectors == 4:
            multiply_strip(product, column, 4, kind)
        elif TILE_VECTORS >= 3 and vectors == 3:
            multiply_strip(product, column, 3, kind)
        elif vectors == 2:
            multiply_strip(product, column, 2, kind)
        else:
            multiply_strip(product, column, 1, kind)
        column += vectors * LANES


cdef void multiply_channel_columns(Product* product) noexcept nogil:
    multiply_strips(product, CHANNELS)


cdef void multiply_pixel_columns(Product* product) noexcept nogil:
    multiply_strips(product, PIXELS)


cdef inline void add_rows(const Product* product, const Size* depths, vec* sums, int rows) noexcept nogil:
    cdef vec scalars[SPARSE_ROWS]
    cdef const real* weights[SPARSE_ROWS]
    cdef Size column
    cdef int row
    cdef vec total
    for row in range(rows):
        scalars[row] = splat(product.scalars[product.row_offsets[0] + product.depth_offsets[depths[row]]])
        weights[row] = product.vectors + depths[row] * product.vector_step
    for column in range(divide_up(product.columns, LANES)):
        total = sums[column]
        for row in range(rows):
            total += scalars[row] * load(weights[row] + column * LANES)
        sums[column] = total


cdef void multiply_sparse_row(Product* product) noexcept nogil:
    """One row is bound by reading the weights, and after a ReLU many of them would only be multiplied by zero."""
    cdef vec sums[MOST_SPARSE_VECTORS]
    cdef vec tile[1][TILE_VECTORS]
    cdef Size kept[MOST_DEPTH]
    cdef const real* scalars = product.scalars + product.row_offsets[0]
    cdef Size vectors = divide_up(product.columns, LANES), count = 0, k, column
    for k in range(product.depth):
        kept[count] = k
        count += scalars[product.depth_offsets[k]] != 0
    for column in range(vectors):
        sums[column] = splat(0)
    for k in range(count // SPARSE_ROWS):
        add_rows(product, kept + k * SPARSE_ROWS, sums, SPARSE_ROWS)
    for k in range(count - count % SPARSE_ROWS, count):
        add_rows(product, kept + k, sums, 1)
    for column in range(vectors):
        tile[0][0] = sums[column]
        finish_tile(product, tile, 0, column * LANES, 1, 1, CHANNELS)


cdef inline void add_vectors(real* sums, const real* terms, Size count) noexcept nogil:
    cdef Size index
    for index in range(count):
        sums[index] += terms[index]


cdef void carry(real* totals, real* sums, Size count, bint is_first) noexcept nogil:
    """Move running sums into totals, and leave behind what that rounds off, so no error grows with the length."""
    cdef Size index
    cdef real before, rest
    for index in range(count):
        before = 0 if is_first else totals[index]
        totals[index] = before + sums[index]
        rest = sums[index] - (totals[index] - before)
        sums[index] = rest if rest - rest == 0 else 0


cdef void carry_rows(const Product* part, Size done) noexcept nogil:
    """Call it before each part of a very long sum. Before the last, `out` gets the totals back."""
    cdef Size row
    if done + part.depth == part.terms:
        for row in range(part.rows):
            add_vectors(part.out + row * part.out_step, part.totals + row * part.columns, part.columns)
    elif done % CARRIED_TERMS + part.depth >= CARRIED_TERMS:
        for row in range(part.rows):
            carry(part.totals + row * part.columns, part.out + row * part.out_step, part.columns, done < CARRIED_TERMS)


cdef void multiply(const Product* whole, Size ahead_bytes) noexcept nogil:
    cdef Product part = whole[0]
    cdef Size remaining = whole.depth
    cdef Size steps = divide_up(part.rows, TILE_ROWS) * divide_up(part.columns, TILE_VECTORS * LANES) * remaining
    part.ahead_step = min(divide_up(ahead_bytes, steps), 128) if ahead_bytes else 0
    if not ahead_bytes:
        part.ahead = <const char*>part.row_offsets
    if part.integer_kernel:
        part.integer_kernel(&part)
        return
    while remaining > 0:
        part.depth = min(remaining, <Size>MOST_DEPTH)
        if part.totals:
            carry_rows(&part, part.first_term + whole.depth - remaining)
        remaining -= part.depth
        part.bias = NULL if remaining else whole.bias
        part.activation = NULL if remaining else whole.activation
        if part.pixel_columns:
            multiply_pixel_columns(&part)
            part.scalars += part.depth
        else:
            (multiply_sparse_row if part.skips_zeros else multiply_channel_columns)(&part)
            part.vectors += part.depth * part.vector_step
        part.depth_offsets += part.depth
        part.addend = part.out


cdef inline Product plain_product() noexcept nogil:
    cdef Product product
    product.pixel_columns = product.skips_zeros = False
    product.addend = product.bias = NULL
    product.activation = NULL
    product.ahead = NULL
    product.queue = NULL
    product.totals = NULL
    product.integer_kernel = NULL
    product.row_scales = NULL
    product.vector_step = 0
    return product

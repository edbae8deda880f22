# Stacks of matrix products whose operands are both activations. A task packs the part of the right one that it needs.
# Builds on conv/rounding.pxi, conv/tile.pxi and operand.pxi.

from fastconv._core.parallel cimport Worker, is_stopped
from fastconv._core.shared cimport MOST_DEPTH
from fastconv._native.base.simd cimport LANES, TILE_VECTORS, divide_up, real, splat, store, whole_vectors
from fastconv._native.base.tensor cimport Size, off_power_of_two, reserve

cdef enum:
    STRIP = TILE_VECTORS * LANES  # columns
    MOST_UNPACKED_ROWS = 12  # for which packing the right operand takes longer than it saves

ctypedef struct Products:
    Operand left
    Operand right
    Operand output
    Size depth
    Size block_rows
    Size block_columns
    bint rounds
    bint vnni
    # Byte offsets into the scratch memory.
    Size tables
    Size packed
    Size results
    Size rounded_rows


cdef inline void fill_offsets(Size* offsets, Size count, Size step) noexcept nogil:
    cdef Size index
    for index in range(count):
        offsets[index] = index * step


cdef void pack_strip(const Operand* operand, Region region, real* strip) noexcept nogil:
    """Rows of STRIP numbers. A last vector is filled with zeros, since other leftovers might be slow to multiply."""
    cdef Size row
    for row in range(region.rows if region.columns % LANES else 0):
        store(strip + row * STRIP + region.columns // LANES * LANES, splat(0))
    transfer(operand, &region, strip, STRIP, 1, True)


cdef inline void round_strip(real* strip, Size depth, Size columns) noexcept nogil:
    """In place. The scales may take a row more."""
    round_columns(ColumnsToRound(strip, &IN_ORDER[0], STRIP, strip, STRIP, columns, depth, NULL, False))


cdef inline void round_packed_rows(real* rows, const Size* offsets, Size count, Size depth) noexcept nogil:
    """In place, in rows of at least two numbers."""
    round_rows(RowsToRound(rows, offsets, rows, rows + pairs(depth), offsets, count, depth, &ONES[0]))


cdef inline void multiply_packed(Product product, bint rounded, bint vnni) noexcept nogil:
    """The product's depth is that before any rounding."""
    if not rounded:
        multiply_channel_columns(&product)
        return
    use_pairs(&product, product.depth, product.vectors, vnni)
    product.row_scales = product.scalars + product.depth
    product.integer_kernel(&product)


cdef inline Region output_region(const Operand* output, Size rows, Size columns, Size task) noexcept nogil:
    cdef Size height = output.rows.count[0], width = output.columns.count[0]
    cdef Size down = divide_up(height, rows), along = divide_up(width, columns)
    cdef Size row = task // along % down * rows, column = task % along * columns
    return Region(task // (along * down), row, min(rows, height - row), column, min(columns, width - column))


cdef inline Size region_count(const Operand* output, Size rows, Size columns) noexcept nogil:
    cdef Size down = divide_up(output.rows.count[0], rows)
    return walk_length(&output.stack) * down * divide_up(output.columns.count[0], columns)


cdef Size lay_out_products(Products* job) noexcept nogil:
    cdef Size total = 0
    job.tables = reserve(&total, MOST_DEPTH + job.block_rows, sizeof(Size))
    job.packed = reserve(&total, MOST_DEPTH * STRIP, sizeof(real))
    job.results = reserve(&total, job.block_rows * off_power_of_two(job.block_columns), sizeof(real))
    job.rounded_rows = reserve(&total, job.block_rows * off_power_of_two(MOST_DEPTH) * job.rounds, sizeof(real))
    return total


cdef void products_task(const void* shared, Size task, Worker* worker) noexcept nogil:
    cdef const Products* job = <const Products*>shared
    cdef Region region = output_region(&job.output, job.block_rows, job.block_columns, task), part = region
    cdef Matrix packed = Matrix(<real*>(worker.scratch + job.packed), STRIP), vectors
    cdef Matrix buffer = Matrix(<real*>(worker.scratch + job.results), off_power_of_two(job.block_columns))
    cdef Matrix target = locate(&job.output, &region, buffer, False)
    cdef Size* tables = <Size*>(worker.scratch + job.tables)
    cdef Product product = plain_product()
    cdef real* rows = <real*>(worker.scratch + job.rounded_rows)
    cdef Size pitch = off_power_of_two(MOST_DEPTH)
    cdef Region left
    fill_offsets(tables, min(job.depth, <Size>MOST_DEPTH), 1 if job.rounds else job.left.columns.step[0])
    fill_offsets(tables + MOST_DEPTH, region.rows, pitch if job.rounds else job.left.rows.step[0])
    product.depth_offsets, product.row_offsets = tables, tables + MOST_DEPTH
    product.rows, product.out_step = region.rows, target.pitch
    product.ahead, product.ahead_step = <const char*>tables, 0
    part.row = 0
    while part.row < job.depth and not is_stopped(worker, region.rows * job.block_columns * MOST_DEPTH):
        product.depth = part.rows = min(job.depth - part.row, <Size>MOST_DEPTH)
        product.scalars = address(&job.left, region.matrix, region.row, part.row)
        if job.rounds:
            left, product.scalars = Region(region.matrix, region.row, region.rows, part.row, part.rows), rows
            transfer(&job.left, &left, rows, pitch, 1, True)
            round_packed_rows(rows, product.row_offsets, region.rows, part.rows)
        part.column = region.column
        while part.column < region.column + region.columns:
            product.columns = part.columns = min(region.column + region.columns - part.column, <Size>STRIP)
            vectors = packed
            if region.rows <= MOST_UNPACKED_ROWS and part.columns % LANES == 0 and not job.rounds:
                vectors = locate(&job.right, &part, packed, False)
            if vectors.data == packed.data:
                pack_strip(&job.right, part, packed.data)
            if job.rounds:
                round_strip(packed.data, part.rows, part.columns)
            product.vectors, product.vector_step = vectors.data, vectors.pitch
            product.out = target.data + part.column - region.column
            product.addend = product.out if part.row else NULL
            multiply_packed(product, job.rounds, job.vnni)
            part.column += STRIP
        part.row += MOST_DEPTH
    deliver(&job.output, &region, target, buffer)

# A convolution of bytes with integer weights, without padding. The micro-kernel reads the input where it lies, and
# leaves exact sums in the cache, which are then scaled and rounded.
# Builds on conv/tile.pxi, images.pxi and rounding.pxi.

from libc.stdint cimport uint8_t

from fastconv._core.parallel cimport Worker, is_stopped
from fastconv._native.base.bytes cimport integer_sum, less_multiple, load_byte_lanes, store_clamped_steps, widen_bytes
from fastconv._native.base.dot cimport MAY_HAVE_VNNI, from_integers
from fastconv._native.base.functions cimport interleaved_void
from fastconv._native.base.simd cimport (
    LANES, TILE_ROWS, TILE_VECTORS, divide_up, load, opaque, prefetch, real, splat, store, store_part, vec,
)
from fastconv._native.base.tensor cimport AXES, X, Size, next_row, offset_of, volume

cdef enum:
    MOST_TASK_ROWS = 256
    MOST_SUMS = 48 * 64  # that wait in the first-level cache, and up to a quarter more at the end of a task

cdef enum Result:
    INTEGERS, FLOATS, BYTES, BYTES_WITH_RESIDUAL

ctypedef struct Requantization:
    Levels levels
    # With a residual, the convolution's own result has these levels, and is rounded by adding and subtracting this.
    Levels first_levels
    real rounder
    Addition addition

# A *row* is one output position. A *word* is 32 bits of adjacent input channels, and is typed as a `real`.
ctypedef struct IntegerConvolution:
    Result result
    Operands operands
    bint is_depthwise  # then a word of the weights is one 16-bit integer
    Image input  # whose steps lead from window to window
    Image output
    Image residual
    const uint8_t* zero_point  # of the input
    const real* weights  # panels of `depth` by `width` words
    const Size* first_words  # for each panel
    const Size* depth_offsets
    # For each channel, up to whole panels:
    const real* totals  # of the weights, as integers
    const real* scales
    const real* biases
    Requantization rounding
    Size depth
    Size width
    # The tasks go through the shares of rows, then the groups of panels, and then the blocks of rows in a share.
    Size shares
    Size groups
    Size blocks

ctypedef struct Rows:
    Size inputs[MOST_TASK_ROWS]  # offsets, in words
    uint8_t* outputs[MOST_TASK_ROWS]
    const uint8_t* residuals[MOST_TASK_ROWS]


cdef inline void find_rows(const IntegerConvolution* job, Size first, Size count, Rows* rows) noexcept nogil:
    cdef Size position[AXES]
    cdef Size done = 0, run, index, input, input_step = job.input.step[X] // <Size>sizeof(real)
    cdef Size output_step = job.output.step[X], residual_step = job.residual.step[X]
    cdef uint8_t* output
    cdef const uint8_t* residual
    find_position(first, job.output.size, position)
    while done < count:
        run = min(job.output.size[X] - position[X], count - done)
        input = offset_of(position, job.input.step) // <Size>sizeof(real)
        output = job.output.data + offset_of(position, job.output.step)
        residual = job.residual.data + offset_of(position, job.residual.step)
        for index in range(run):
            rows.inputs[done + index] = input + index * input_step
            rows.outputs[done + index] = output + index * output_step
            rows.residuals[done + index] = residual + index * residual_step
        done, position[X] = done + run, 0
        next_row(position, job.output.size)


cdef inline void finish_vectors(
    const IntegerConvolution* job, Result result, const real* sums, const Rows* rows, Size first, Size stop,
    Size channel, int vectors, int lanes,
) noexcept nogil:
    cdef vec offsets[TILE_VECTORS]
    cdef vec scales[TILE_VECTORS]
    cdef vec biases[TILE_VECTORS]
    cdef vec values[TILE_VECTORS]
    cdef Requantization rounding = job.rounding
    cdef Levels levels = rounding.levels
    cdef Size width = job.width, row, column
    cdef const uint8_t* residual
    cdef uint8_t* output
    cdef int vector
    cdef vec value
    for vector in range(vectors):
        column = channel + vector * LANES
        offsets[vector] = less_multiple(splat(0), load(job.totals + column), job.zero_point[0])
        scales[vector], biases[vector] = load(job.scales + column), load(job.biases + column)
    for row in range(first, stop):
        output, residual = rows.outputs[row], rows.residuals[row]
        for vector in range(vectors):
            column = channel + vector * LANES
            value = integer_sum(load(sums + vector * LANES), offsets[vector])
            if result != INTEGERS:
                value = from_integers(value) * scales[vector] + biases[vector]
            if result == BYTES_WITH_RESIDUAL:
                value = saturate(value, rounding.first_levels) + splat(rounding.rounder) - splat(rounding.rounder)
                value = added(value, load_byte_lanes(residual + column, lanes), rounding.addition)
            if result < BYTES:
                store_part(<real*>output + column, value, lanes)
            elif vectors < TILE_VECTORS:
                store_rounded(output + column, value, levels, lanes)
            values[vector] = value
        if result >= BYTES and vectors == TILE_VECTORS:
            store_clamped_steps(output + channel, values, levels.lowest, levels.highest, levels.zero_point)
        sums += width


cdef inline void finish_as(
    const IntegerConvolution* job, Result result, const real* sums, const Rows* rows, Size first, Size stop,
    Size channel, Size columns,
) noexcept nogil:
    cdef Size column
    if columns == TILE_VECTORS * LANES:
        finish_vectors(job, result, sums, rows, first, stop, channel, TILE_VECTORS, LANES)
        return
    for column in range(columns // LANES):
        finish_vectors(job, result, sums + column * LANES, rows, first, stop, channel + column * LANES, 1, LANES)
    column = columns - columns % LANES
    if column < columns:
        finish_vectors(job, result, sums + column, rows, first, stop, channel + column, 1, columns - column)


cdef interleaved_void finish_rows(
    const IntegerConvolution* job, const real* sums, const Rows* rows, Size first, Size stop, Size channel,
    Size columns,
) noexcept nogil:
    if job.result == INTEGERS:
        finish_as(job, INTEGERS, sums, rows, first, stop, channel, columns)
    elif job.result == FLOATS:
        finish_as(job, FLOATS, sums, rows, first, stop, channel, columns)
    elif job.result == BYTES:
        finish_as(job, BYTES, sums, rows, first, stop, channel, columns)
    else:
        finish_as(job, BYTES_WITH_RESIDUAL, sums, rows, first, stop, channel, columns)


cdef void sum_products(Product* shared, Operands operands) noexcept nogil:
    """On a copy that is known to have no options, the micro-kernel's end is only its stores."""
    cdef Product product = shared[0]
    product.addend = product.bias = product.column_scales = NULL
    product.activation, product.queue = NULL, NULL
    if MAY_HAVE_VNNI and operands == VNNI_QUADS:
        multiply_strips(&product, VNNI_QUADS)
    elif MAY_HAVE_VNNI and operands == VNNI_PAIRS:
        multiply_strips(&product, VNNI_PAIRS)
    else:
        multiply_strips(&product, PAIRS)
    shared.ahead = product.ahead


cdef inline void sum_channel_taps(const Product* product, Size column, int lanes, Operands operands) noexcept nogil:
    """One vector of a depthwise layer's channels. The last rows may be repeated past the end of the sums."""
    cdef vec sums[TALL_ROWS]
    cdef const uint8_t* pixels[TALL_ROWS]
    cdef Size first = 0, tap, offset
    cdef vec weights
    cdef int row
    while first < product.rows:
        for row in range(TALL_ROWS):
            offset = product.row_offsets[min(first + row, product.rows - 1)]
            pixels[row], sums[row] = <uint8_t*>opaque(<uint8_t*>(product.scalars + offset) + column), splat(0)
        for tap in range(product.depth):
            weights = load(product.vectors + tap * product.vector_step + column)
            offset = product.depth_offsets[tap] * <Size>sizeof(real)
            for row in range(TALL_ROWS):
                sums[row] = multiply_add(sums[row], widen_bytes(pixels[row] + offset, lanes), weights, operands)
        for row in range(TALL_ROWS):
            store(product.out + (first + row) * product.out_step + column, sums[row])
        first += TALL_ROWS


cdef void sum_taps(const Product* shared, Operands operands) noexcept nogil:
    cdef Product product = shared[0]
    cdef Size column = 0
    while column < product.columns:
        if product.columns - column < LANES:
            sum_channel_taps(&product, column, product.columns - column, PAIRS)
        elif MAY_HAVE_VNNI and operands == VNNI_PAIRS:
            sum_channel_taps(&product, column, LANES, VNNI_PAIRS)
        else:
            sum_channel_taps(&product, column, LANES, PAIRS)
        column += LANES


cdef inline void prefetch_rows(const Rows* rows, Size first, Size stop, Size offset) noexcept nogil:
    cdef Size row
    for row in range(first, stop):
        prefetch(rows.outputs[row] + offset)
        prefetch(rows.residuals[row] + offset)


cdef inline Size part_start(Size length, Size part, Size parts) noexcept nogil:
    return length * part // parts


cdef void convolution_task(const void* shared, Size task, Worker* worker) noexcept nogil:
    cdef const IntegerConvolution* job = <const IntegerConvolution*>shared
    cdef Size group = task // job.blocks % job.groups
    cdef Size block = task // (job.blocks * job.groups) * job.blocks + task % job.blocks
    cdef Size positions = volume(job.output.size), units = divide_up(positions, TILE_ROWS)
    cdef Size first = TILE_ROWS * part_start(units, block, job.shares * job.blocks)
    cdef Size count = min(TILE_ROWS * part_start(units, block + 1, job.shares * job.blocks), positions) - first
    cdef Size panels = divide_up(job.output.channels, job.width), panel_words = job.depth * job.width
    cdef Size stop_panel = part_start(panels, group + 1, job.groups), panel, channel, row
    cdef Size most_rows = MOST_SUMS // job.width
    cdef Rows* rows = <Rows*>worker.scratch
    cdef Product product = plain_product()
    cdef bint fetches
    find_rows(job, first, count, rows)
    product.depth, product.depth_offsets = job.depth, job.depth_offsets
    product.out, product.out_step, product.vector_step = <real*>(rows + 1), job.width, job.width
    for panel in range(part_start(panels, group, job.groups), stop_panel if count else 0):
        if is_stopped(worker, count * panel_words):
            return
        channel = panel * job.width
        product.columns = min(job.width, job.output.channels - channel)
        product.scalars = <const real*>job.input.data + job.first_words[panel]
        product.vectors = job.weights + panel * panel_words
        # The next panel comes from memory the first time. After the last one lie the next layer's weights.
        fetches = worker.holds != group if panel + 1 < stop_panel else (task + 1) % job.blocks == 0
        product.ahead = <const char*>(product.vectors + panel_words) if fetches else <const char*>rows
        product.ahead_step = min(job.width * <Size>sizeof(real) // divide_up(count, TILE_ROWS), 128) if fetches else 0
        row = 0
        while row < count:
            product.rows = most_rows if count - row > most_rows + most_rows // 4 else count - row
            product.row_offsets = rows.inputs + row
            if job.result >= BYTES and channel % 64 < job.width:
                prefetch_rows(rows, row, row + product.rows, channel)
            if job.is_depthwise:
                sum_taps(&product, job.operands)
            else:
                sum_products(&product, job.operands)
            finish_rows(job, product.out, rows, row, row + product.rows, channel, product.columns)
            row += product.rows
    worker.holds = group

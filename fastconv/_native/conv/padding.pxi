# Leaves out the taps that lie on zeros, which on a small map are a good part of the work. A box is cut into blocks
# whose windows keep the same taps, and each block is a product with lists of its own.
# Builds on reader.pxi and tile.pxi.

from libc.string cimport memcmp

from fastconv._core.shared cimport MOST_BLOCKS, MOST_DEPTH
from fastconv._native.base.simd cimport divide_up
from fastconv._native.base.tensor cimport AXES, X, Axis, Box, Size, offset_of, volume
from fastconv._native.conv.plan cimport ConvJob, Plan

# The taps that meet the input.
ctypedef struct Taps:
    Size first[AXES]
    Size stop[AXES]

# Where those taps' pixels and weights are, for each channel of a chunk in turn.
ctypedef struct TapList:
    Taps taps
    Size per_channel
    Size pixels[MOST_DEPTH]
    Size weights[MOST_DEPTH]

ctypedef struct Blocks:
    Size count  # in the box
    Size rows[MOST_BLOCKS]
    const TapList* chosen[MOST_BLOCKS]
    Size listed  # by this thread, for all its boxes
    TapList lists[MOST_BLOCKS]

# A box on its way into blocks. Each block adds its rows to the two lists of offsets.
ctypedef struct Cutting:
    const ConvJob* job
    const Box* box
    const Size* pixels  # of all taps
    const Size* window_step
    const Size* out_step
    Size* row_offsets
    Size* out_offsets
    Blocks* blocks


cdef inline void find_taps(const Axis* axes, int axis, Size output, bint skips, Taps* taps) noexcept nogil:
    cdef const Axis* window = &axes[axis]
    cdef Size first = output * window.stride - window.before
    taps.first[axis], taps.stop[axis] = 0, window.kernel
    if skips and first < 0:
        taps.first[axis] = divide_up(-first, window.dilation)
    if skips and first + (window.kernel - 1) * window.dilation >= window.input:
        taps.stop[axis] = divide_up(window.input - first, window.dilation)


cdef const TapList* list_of(const Cutting* cutting, const Taps* taps) noexcept nogil:
    cdef const ConvJob* job = cutting.job
    cdef Blocks* blocks = cutting.blocks
    cdef Size height = job.plan.axes[2].kernel, width = job.plan.axes[X].kernel, count = 0, index, channel, z, y, k
    for index in range(blocks.listed):
        if memcmp(&blocks.lists[index].taps, taps, sizeof(Taps)) == 0:
            return &blocks.lists[index]
    cdef TapList* found = &blocks.lists[blocks.listed]
    blocks.listed += 1
    for channel in range(job.plan.chunk):
        for z in range(taps.first[1], taps.stop[1]):
            for y in range(taps.first[2], taps.stop[2]):
                index = channel * job.taps + (z * height + y) * width
                for k in range(index + taps.first[X], index + taps.stop[X]):
                    found.pixels[count], found.weights[count] = cutting.pixels[k], k * job.plan.panel
                    count += 1
    found.taps, found.per_channel = taps[0], count // job.plan.chunk
    return found


cdef void add_block(Cutting* cutting, const Box* block, const Taps* taps) noexcept nogil:
    cdef Size rows = volume(block.count), row
    cdef Size first_pixel = offset_of(block.start, cutting.window_step)
    cdef Size first_output = offset_of(block.start, cutting.out_step)
    list_pixels(block.count, cutting.window_step, cutting.row_offsets)
    list_pixels(block.count, cutting.out_step, cutting.out_offsets)
    for row in range(rows):
        cutting.row_offsets[row] += first_pixel
        cutting.out_offsets[row] += first_output
    cutting.row_offsets += rows
    cutting.out_offsets += rows
    cutting.blocks.rows[cutting.blocks.count] = rows
    cutting.blocks.chosen[cutting.blocks.count] = list_of(cutting, taps)
    cutting.blocks.count += 1


cdef void cut_axis(Cutting* cutting, int axis, Box* block, Taps* taps) noexcept nogil:
    """Cut one axis into runs of outputs that keep the same taps, and go on to the next for each."""
    if axis == AXES:
        add_block(cutting, block, taps)
        return
    cdef const Plan* plan = &cutting.job.plan
    cdef Size first = cutting.box.start[axis], length = cutting.box.count[axis], start = 0, stop
    cdef bint skips = 0 < axis <= plan.skipped_axes
    cdef Taps others
    while start < length:
        find_taps(plan.axes, axis, first + start, skips, taps)
        stop = start + 1 if skips else length
        while stop < length:
            find_taps(plan.axes, axis, first + stop, True, &others)
            if others.first[axis] != taps.first[axis] or others.stop[axis] != taps.stop[axis]:
                break
            stop += 1
        block.start[axis], block.count[axis] = start, stop - start
        cut_axis(cutting, axis + 1, block, taps)
        start = stop


cdef inline void cut_into_blocks(Cutting cutting) noexcept nogil:
    """The planner has seen to it that every window keeps a tap."""
    cdef Box block
    cdef Taps taps
    cutting.blocks.count = 0
    cut_axis(&cutting, 0, &block, &taps)


cdef void multiply_blocks(
    const ConvJob* job, const Blocks* blocks, const Product* whole, Size ahead_bytes,
) noexcept nogil:
    """Like `multiply`, for rows that are listed block by block."""
    cdef Product product = whole[0]
    cdef Size channels = whole.depth // job.taps, ahead_per_row = ahead_bytes // whole.rows, index
    cdef const TapList* listed
    for index in range(blocks.count):
        listed, product.rows = blocks.chosen[index], blocks.rows[index]
        product.depth = channels * listed.per_channel
        product.depth_offsets, product.vector_offsets = &listed.pixels[0], &listed.weights[0]
        multiply(&product, ahead_per_row * product.rows)
        product.row_offsets += product.rows
        product.out_offsets += product.rows
        product.ahead += ahead_per_row * product.rows if ahead_bytes else 0

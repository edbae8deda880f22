# How Winograd cuts a convolution into tiles, and finds each tile's pixels.
#
# Along an axis with stride s and dilation d, outputs d / g apart and taps s / g apart (g is their greatest common
# divisor) read equally spaced inputs, as in a plain convolution. Taps that do not fit one tile, because of the stride
# or of the kernel's length, form further segments, which count as further input channels.
# Builds on conv/reader.pxi and transforms.pxi.

from fastconv._core.shared cimport MOST_INTERLEAVED, MOST_POINTS, MOST_REACH, MOST_SEGMENTS, source_index
from fastconv._native.base.simd cimport divide_up, real
from fastconv._native.base.tensor cimport AXES, X, ZEROS, Axis, Box, Size, Tensor, reserve, volume
from fastconv._native.conv.plan cimport ConvJob, KernelPlan

cdef enum:
    MOST_RUN = 32

cdef Size NOWHERE = -(<Size>1 << 60)

ctypedef struct Tiling:
    Size points[AXES]
    Size outputs[AXES]
    Size taps[AXES]
    Size output_spacing[AXES]
    Size tap_spacing[AXES]
    Size counts[AXES]
    TileShape with_outputs
    TileShape with_taps
    TileShape with_points
    Size segments
    Size first_taps[MOST_SEGMENTS][AXES]
    Size run  # the most tiles in a run
    Size run_outputs  # the most outputs along the row that a run spans

# Tiles that follow one another along a row. `box` holds their first outputs.
ctypedef struct TileRun:
    Box box
    Size first
    Size count

# An array that is read a tile at a time: in place if it is channels-last, and otherwise through a patch per run.
ctypedef struct TileSource:
    Reader reader
    bint in_place
    Size pixels[AXES]
    Size tap_spacing[AXES]
    Size patch

# Where a tile's pixels are: at `data` plus one offset per axis, which is NOWHERE for zeros.
ctypedef struct Pixels:
    real* data
    Size offsets[AXES][MOST_REACH]


cdef bint plan_tiling(Tiling* tiling, const KernelPlan* plan) noexcept nogil:
    """False if the tiles would not fit the fixed tables."""
    cdef const Axis* window
    cdef Size along[AXES]
    cdef Size unit, spacing, span, segment, rest, index
    cdef int axis
    for axis in range(AXES):
        window = &plan.axes[axis]
        tiling.outputs[axis], tiling.taps[axis] = plan.tile_outputs[axis], plan.tile_taps[axis]
        tiling.points[axis] = tiling.outputs[axis] + tiling.taps[axis] - 1
        unit = greatest_common_divisor(window.stride, window.dilation)
        spacing = tiling.output_spacing[axis] = window.dilation // unit if tiling.points[axis] > 1 else 1
        tiling.tap_spacing[axis] = window.stride // unit if tiling.points[axis] > 1 else 1
        span = tiling.outputs[axis] * spacing
        rest = window.output % span
        if axis == X and spacing <= MOST_INTERLEAVED and rest:
            rest = spacing
        tiling.counts[axis] = window.output // span * spacing + min(rest, spacing)
        span = tiling.taps[axis] * tiling.tap_spacing[axis]
        along[axis] = window.kernel // span * tiling.tap_spacing[axis] + min(
            window.kernel % span, tiling.tap_spacing[axis]
        )
        if window.kernel + tiling.points[axis] * tiling.tap_spacing[axis] > MOST_REACH:
            return False
    tiling.segments = volume(along)
    if tiling.segments > MOST_SEGMENTS or not 1 < volume(tiling.points) <= MOST_POINTS:
        return False
    tiling.with_outputs = tile_shape(tiling.points, tiling.outputs)
    tiling.with_taps = tile_shape(tiling.points, tiling.taps)
    tiling.with_points = tile_shape(tiling.points, tiling.points)
    if tiling.with_points.points[1] * tiling.with_points.points[2] == 4 * 8:
        return False
    for segment in range(tiling.segments):
        rest = segment
        for axis in range(X, -1, -1):
            index, rest = rest % along[axis], rest // along[axis]
            tiling.first_taps[segment][axis] = nth_start(index, tiling.taps[axis], tiling.tap_spacing[axis])
    spacing = tiling.output_spacing[X]
    tiling.run = min(tiling.counts[X], plan.block, <Size>MOST_RUN)
    if spacing > MOST_INTERLEAVED:
        tiling.run_outputs = tiling.run * tiling.outputs[X]
        return True
    tiling.run -= tiling.run % spacing
    tiling.run_outputs = tiling.run * tiling.outputs[X]
    return plan.block % spacing == 0


cdef inline Size nth_start(Size index, Size length, Size spacing) noexcept nogil:
    """The first pixel of a piece, where pieces of `length` pixels `spacing` apart interleave to cover an axis."""
    return index * length if spacing == 1 else index // spacing * length * spacing + index % spacing


cdef TileRun run_at(const Tiling* tiling, Size tile, Size stop) noexcept nogil:
    cdef TileRun run
    cdef Size rest = tile, index, spacing = tiling.output_spacing[X]
    cdef int axis
    run.first = tile % tiling.counts[X]
    for axis in range(X, -1, -1):
        index, rest = rest % tiling.counts[axis], rest // tiling.counts[axis]
        run.box.start[axis] = nth_start(index, tiling.outputs[axis], tiling.output_spacing[axis])
        run.box.count[axis] = 1
    run.count = min(stop - tile, tiling.counts[X] - run.first, tiling.run)
    if spacing > MOST_INTERLEAVED:
        run.count = min(run.count, spacing - run.first % spacing)
    run.box.count[X] = tile_start(tiling, &run, run.count - 1) - run.box.start[X] + 1
    return run


cdef inline Size tile_start(const Tiling* tiling, const TileRun* run, Size index) noexcept nogil:
    return nth_start(run.first + index, tiling.outputs[X], tiling.output_spacing[X])


cdef inline Size outputs_inside(const Tiling* tiling, const Size* size, int axis, Size start) noexcept nogil:
    """How many of a tile's outputs along an axis exist."""
    cdef Size left = size[axis] - start, spacing = tiling.output_spacing[axis]
    return max(min(tiling.outputs[axis], left if spacing == 1 else divide_up(left, spacing)), 0)


cdef Box outputs_around(const Tiling* tiling, const Size* size, Size first, Size stop) noexcept nogil:
    """A box that holds the outputs of a block of tiles."""
    cdef Box box = run_at(tiling, first, first + 1).box, last = run_at(tiling, stop - 1, stop).box
    cdef bint wraps = False
    cdef int axis
    for axis in range(AXES):
        if wraps:
            box.start[axis], last.start[axis] = 0, size[axis]
        wraps |= box.start[axis] != last.start[axis]
        last.start[axis] += (tiling.outputs[axis] - 1) * tiling.output_spacing[axis] + 1
        box.count[axis] = min(last.start[axis], size[axis]) - box.start[axis]
    return box


cdef void plan_source(
    TileSource* source, const ConvJob* job, const Tiling* tiling, bint of_output, Size channels, Size* total,
) noexcept nogil:
    """Read the input, or else the output's gradient, whose tiles are the outputs themselves."""
    cdef const Tensor* tensor = &job.output if of_output else &job.input
    cdef Axis axes[AXES]
    cdef Size box[AXES]
    cdef int axis
    for axis in range(AXES):
        box[axis] = 1
        if of_output:
            source.pixels[axis], source.tap_spacing[axis] = tiling.outputs[axis], 1
            axes[axis] = Axis(job.size[axis], job.size[axis], tiling.outputs[axis], 1, tiling.output_spacing[axis], 0)
        else:
            source.pixels[axis], source.tap_spacing[axis] = tiling.points[axis], tiling.tap_spacing[axis]
            axes[axis] = job.plan.axes[axis]
            axes[axis].kernel = (
                tiling.first_taps[tiling.segments - 1][axis] + (tiling.points[axis] - 1) * tiling.tap_spacing[axis] + 1
            )
    box[X] = tiling.run if tiling.output_spacing[X] > MOST_INTERLEAVED else tiling.run_outputs
    plan_reader(&source.reader, tensor, axes, ZEROS if of_output else job.plan.border, box, channels, CHANNELS_LAST)
    source.in_place = tensor.channel_step == 1
    source.patch = reserve(total, 0 if source.in_place else source.reader.size, sizeof(real))


cdef inline void locate_axis(
    const TileSource* source, const TileRun* run, int axis, Size start, Pixels* pixels
) noexcept nogil:
    cdef const Reader* reader = &source.reader
    cdef const Axis* window = &reader.axes[axis]
    cdef const Span* span = &reader.spans[axis]
    cdef Size tap, pixel
    for tap in range(window.kernel):
        if source.in_place:
            pixel = source_index(
                start * window.stride - window.before + tap * window.dilation, window.input, reader.border
            )
            pixels.offsets[axis][tap] = pixel * reader.tensor.step[axis] if pixel >= 0 else NOWHERE
        else:
            pixel = (start - run.box.start[axis]) * span.output_slots + tap_slot(span, tap)
            pixels.offsets[axis][tap] = pixel * reader.step[axis]


cdef void open_run(
    const TileSource* source, const TileRun* run, Size first_channel, Size channels, char* scratch, Pixels* pixels,
) noexcept nogil:
    """Make a run's pixels readable, and locate them along all axes but the last."""
    cdef int axis
    if source.in_place:
        pixels.data = source.reader.tensor.data + first_channel
        pixels.data += (run.box.start[0] - source.reader.axes[0].before) * source.reader.tensor.step[0]
    else:
        pixels.data = <real*>(scratch + source.patch)
        read_box(&source.reader, &run.box, first_channel, channels, pixels.data)
    for axis in range(1, X):
        locate_axis(source, run, axis, run.box.start[axis], pixels)


cdef inline void point_at_pixels(
    const TileSource* source, const Pixels* pixels, const Size* first_taps, const real* zeros, real** pointers,
) noexcept nogil:
    cdef Size z, y, x, row, offset, width = source.pixels[X], spacing = source.tap_spacing[X]
    cdef const Size* columns = &pixels.offsets[X][first_taps[X]]
    cdef real* data = pixels.data
    for z in range(source.pixels[1]):
        for y in range(source.pixels[2]):
            row = (
                pixels.offsets[1][first_taps[1] + z * source.tap_spacing[1]]
                + pixels.offsets[2][first_taps[2] + y * source.tap_spacing[2]]
            )
            for x in range(width):
                offset = row + columns[x * spacing]
                pointers[x] = data + offset if offset > NOWHERE // 2 else <real*>zeros
            pointers += width


cdef real spread_tile(
    const TileSource* source, const Tiling* tiling, const Pixels* pixels, Size channels, real* row, Size plane,
    const real* zeros,
) noexcept nogil:
    """Transform a tile's segments into one row of each plane, and return the largest magnitude in them."""
    cdef real* pointers[MOST_POINTS]
    cdef real largest = 0
    cdef Size segment
    for segment in range(tiling.segments):
        point_at_pixels(source, pixels, tiling.first_taps[segment], zeros, pointers)
        # Whole vectors are stored, so each segment overwrites the spare lanes of the one before.
        largest = larger_or_nan(
            largest, transform_tile(spread_planes, &tiling.with_points, pointers, row, plane, channels, NULL)
        )
        row += channels
    return largest


cdef void point_at_taps(
    const KernelPlan* plan, const Tiling* tiling, Size segment, real* taps, real* missing, real** pointers,
) noexcept nogil:
    """Find a segment's taps among one input channel's packed weights."""
    cdef const Size* first = tiling.first_taps[segment]
    cdef Size z, y, x, depth, row, column
    for z in range(tiling.taps[1]):
        depth = first[1] + z * tiling.tap_spacing[1]
        for y in range(tiling.taps[2]):
            row = first[2] + y * tiling.tap_spacing[2]
            for x in range(tiling.taps[X]):
                column = first[X] + x * tiling.tap_spacing[X]
                pointers[x] = missing
                if depth < plan.axes[1].kernel and row < plan.axes[2].kernel and column < plan.axes[X].kernel:
                    pointers[x] = taps + (
                        (depth * plan.axes[2].kernel + row) * plan.axes[X].kernel + column
                    ) * plan.panel
            pointers += tiling.taps[X]


cdef void list_depths(Size channels, Size segments, Size segment_step, Size* offsets) noexcept nogil:
    """Where a transformed tile's row has each channel's segments, in the order of the transformed weights."""
    cdef Size channel, segment
    for channel in range(channels):
        for segment in range(segments):
            offsets[channel * segments + segment] = segment * segment_step + channel

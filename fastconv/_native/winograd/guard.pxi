# The transforms mix all of a tile's inputs, so a huge one would blur outputs whose windows do not hold it. The guard
# marks such tiles in `job.redo`, and direct sums replace them afterwards. So it does where direct sums are exact.
# Builds on conv/exact.pxi, job.pxi, tiling.pxi and transforms.pxi.

from libc.math cimport isfinite
from libc.stdlib cimport calloc

from fastconv._core.shared cimport MOST_POINTS
from fastconv._native.base.simd cimport (
    LANES, absolute, divide_up, lanes_at_least, larger_magnitude, largest_lane, load_part, real, splat, vec,
)
from fastconv._native.base.tensor cimport AXES, X, Axis, Size, box_count, next_row, volume
from fastconv._native.conv.plan cimport ConvJob, KernelPlan

# Every output's window must hold a value within this factor of its tile's largest.
cdef real MOST_CONTRAST = 32


cdef inline bint holds_enough(const Pixels* pixels, Size z, Size y, Size x, Size channels, real enough) noexcept nogil:
    cdef Size offset = pixels.offsets[1][z] + pixels.offsets[2][y] + pixels.offsets[X][x], channel = 0
    while channel < channels and offset > NOWHERE // 2:
        if lanes_at_least(
            absolute(load_part(pixels.data + offset + channel, min(channels - channel, LANES))), splat(enough)
        ):
            return True
        channel += LANES
    return False


cdef bint window_holds_enough(
    const KernelPlan* plan, const Pixels* pixels, Size z, Size y, Size x, real enough,
) noexcept nogil:
    cdef Size depth, row, column
    for depth in range(plan.axes[1].kernel):
        for row in range(plan.axes[2].kernel):
            for column in range(plan.axes[X].kernel):
                if holds_enough(pixels, z + depth, y + row, x + column, plan.inputs, enough):
                    return True
    return False


cdef bint is_even(const Winograd* winograd, const Pixels* pixels, const Size* outputs, real largest) noexcept nogil:
    """Whether each of a tile's windows holds a value of about the tile's largest magnitude."""
    cdef const KernelPlan* plan = &winograd.job.plan
    cdef const Size* spacing = winograd.tiling.tap_spacing
    cdef real enough = largest / MOST_CONTRAST
    cdef Size shared[AXES][MOST_AXIS_POINTS]
    cdef Size count[AXES]
    cdef Size z, y, x, overlap, output
    cdef bint found = True
    cdef int axis
    if not isfinite(largest):
        return False
    if enough == 0:
        return True
    # The first pixel of a window lies in a few earlier windows too, so a handful of pixels usually settles it.
    for axis in range(1, AXES):
        overlap, count[axis], output = divide_up(plan.axes[axis].kernel, spacing[axis]), 0, 0
        while output < outputs[axis]:
            output = min(output + overlap, outputs[axis])
            shared[axis][count[axis]] = (output - 1) * spacing[axis]
            count[axis] += 1
    for z in range(count[1]):
        for y in range(count[2]):
            for x in range(count[X]):
                found = found and holds_enough(pixels, shared[1][z], shared[2][y], shared[X][x], plan.inputs, enough)
    if found:
        return True
    for z in range(outputs[1]):
        for y in range(outputs[2]):
            for x in range(outputs[X]):
                if not window_holds_enough(plan, pixels, z * spacing[1], y * spacing[2], x * spacing[X], enough):
                    return False
    return True


cdef bint is_whole_tile(const Winograd* winograd, const Pixels* pixels) noexcept nogil:
    cdef const Axis* axes = winograd.source.reader.axes
    cdef Size z, y, x, offset, channels = winograd.job.plan.inputs
    for z in range(axes[1].kernel):
        for y in range(axes[2].kernel):
            for x in range(axes[X].kernel):
                offset = pixels.offsets[1][z] + pixels.offsets[2][y] + pixels.offsets[X][x]
                if offset > NOWHERE // 2 and not are_whole(pixels.data + offset, channels, 1, FINEST_DIVISOR):
                    return False
    return True


cdef inline unsigned char* any_mark(const ConvJob* job) noexcept nogil:
    """The mark after those of the boxes, which is set with any of them."""
    return job.redo + box_count(job.size, job.plan.box)


cdef int start_guard(ConvJob* job) except -1 nogil:
    """The caller frees `job.redo`."""
    cdef Size count = box_count(job.size, job.plan.box) + 1
    job.refuses_whole = job.plan.exact and may_be_exact(&job.weight)
    job.redo = <unsigned char*>calloc(count, 1)
    if job.redo == NULL:
        with gil:
            raise MemoryError(f"cannot allocate {count} bytes of working memory")
    return 0


cdef void mark_for_redo(const Winograd* winograd, const Size* start, const Size* outputs) noexcept nogil:
    cdef const ConvJob* job = &winograd.job
    cdef const Size* spacing = winograd.tiling.output_spacing
    cdef Size position[AXES]
    cdef Size row, x
    cdef int axis
    position[:] = [0, 0, 0, 0]
    if not any_mark(job)[0]:
        any_mark(job)[0] = 1
    while True:
        row = 0
        for axis in range(X):
            row += (start[axis] + position[axis] * spacing[axis]) // job.plan.box[axis]
            row *= divide_up(job.size[axis + 1], job.plan.box[axis + 1])
        for x in range(outputs[X]):
            job.redo[row + (start[X] + x * spacing[X]) // job.plan.box[X]] = 1
        if not next_row(position, outputs):
            return


cdef bint gather_tile(
    const Winograd* winograd, real** outputs, real* sums, Size channels, Finish finish,
) noexcept nogil:
    """Write a tile's outputs, and say whether they are finite and of like size.

    That catches what the inputs do not show: infinite weights, overflows, and an outlier in a channel of small values
    and large weights.
    """
    cdef vec peaks[MOST_POINTS]
    cdef vec largest = splat(0)
    cdef Size pixels = volume(winograd.tiling.outputs), pixel
    for pixel in range(pixels):
        peaks[pixel] = splat(0)
    finish.peaks = peaks
    if transform_tile(
        gather_planes, &winograd.tiling.with_outputs, outputs, sums, winograd.output_plane, channels, &finish
    ):
        return False
    for pixel in range(pixels):
        largest = larger_magnitude(largest, peaks[pixel])
    # Among very few channels, all of an output's values can be small by chance.
    largest = splat(largest_lane(largest) / (MOST_CONTRAST if channels >= 4 else MOST_CONTRAST * MOST_CONTRAST))
    for pixel in range(pixels):
        if outputs[pixel] and not lanes_at_least(peaks[pixel], largest):
            return False
    return True

# The load stage: copies the input that a box of outputs sees into a padded patch, so that no kernel meets a border.
# Builds on base/copy.pxi.

from fastconv._core.shared cimport Border, source_index
from fastconv._native.base.simd cimport LANES, divide_up, real, whole_vectors
from fastconv._native.base.tensor cimport (
    AXES, X, ZEROS, Axis, Box, Copy, Size, Tensor, dense_steps, off_power_of_two, volume,
)

cdef enum Arrangement:
    CHANNELS_LAST  # a pixel's channels are adjacent
    PLANAR  # a channel's pixels are adjacent
    ROWS  # planar, and so are the pixels that neighbouring outputs read through one tap

# The patch along one axis: `pieces` runs of `count` slots. Slot `i` of piece `p` holds the input position
# `p * piece_spacing + i * spacing` from the box's first.
ctypedef struct Span:
    Size count
    Size spacing
    Size pieces
    Size piece_spacing
    Size output_slots
    Size tap_slots

ctypedef struct Reader:
    Tensor tensor
    Border border
    Axis axes[AXES]
    Span spans[AXES]
    Size box[AXES]
    Size slots[AXES]
    Size step[AXES]
    Size channel_step
    Size size


cdef Size greatest_common_divisor(Size left, Size right) noexcept nogil:
    while right:
        left, right = right, left % right
    return left


cdef Span cover(const Axis* axis, Size outputs, bint unfold, bint unit_output_step) noexcept nogil:
    """The smallest layout for these outputs' windows. Unfolded, each tap has a copy of its own: that is im2col."""
    cdef Size stride = axis.stride if outputs > 1 else 0, dilation = axis.dilation if axis.kernel > 1 else 0
    cdef Size unit = max(greatest_common_divisor(stride, dilation), 1)
    cdef Size output_slots = max(stride // unit, 1), tap_slots = dilation // unit
    cdef Size reach = (axis.kernel - 1) * tap_slots
    if unfold or (outputs - 1) * output_slots + reach >= outputs * axis.kernel:
        return Span(outputs, axis.stride, axis.kernel, axis.dilation, 1, 1)
    if unit_output_step and output_slots > 1:
        return Span(outputs + reach // output_slots, axis.stride, output_slots, unit, 1, tap_slots)
    return Span((outputs - 1) * output_slots + reach + 1, unit, 1, 0, output_slots, tap_slots)


cdef inline Size tap_slot(const Span* span, Size tap) noexcept nogil:
    cdef Size slot = tap * span.tap_slots
    return slot if span.pieces == 1 else slot % span.pieces * span.count + slot // span.pieces


cdef inline Arrangement natural_arrangement(const Tensor* tensor) noexcept nogil:
    return CHANNELS_LAST if tensor.channel_step == 1 else PLANAR


cdef void plan_reader(
    Reader* reader, const Tensor* tensor, const Axis* axes, Border border, const Size* box, Size channels,
    Arrangement arrangement, bint unfold=False,
) noexcept nogil:
    """Lay out a patch for up to `box` outputs and `channels` channels. `axes` may be NULL for windows of one pixel."""
    cdef Size pitch
    cdef int axis
    reader.tensor, reader.border = tensor[0], border
    for axis in range(AXES):
        reader.axes[axis] = axes[axis] if axes else Axis(tensor.size[axis], tensor.size[axis], 1, 1, 1, 0)
        reader.box[axis] = box[axis]
        reader.spans[axis] = cover(&reader.axes[axis], box[axis], unfold, arrangement == ROWS and axis == X)
        reader.slots[axis] = reader.spans[axis].count * reader.spans[axis].pieces
    if arrangement == CHANNELS_LAST:
        pitch = channels if channels < LANES else whole_vectors(channels)
        if pitch % (8 * LANES) == 0:  # a tile's columns would use few of the cache's sets
            pitch = off_power_of_two(pitch)
        dense_steps(reader.slots, pitch, reader.step)
        reader.channel_step, reader.size = 1, volume(reader.slots) * pitch
    else:
        dense_steps(reader.slots, 1, reader.step)
        reader.channel_step = off_power_of_two(volume(reader.slots))
        reader.size = reader.channel_step * channels


cdef inline Size stretch(Size position, Size spacing, Size size, Border border, Size most, Size* step) noexcept nogil:
    """How many of `most` positions map to pixels an equal `step` apart, or all to zeros."""
    cdef Size count = 1, first
    if 0 <= position < size:
        step[0] = spacing
        return min(most, divide_up(size - position, spacing))
    if position < 0:
        most = min(most, divide_up(-position, spacing))
    if border == ZEROS:
        step[0] = 0
        return most
    first = source_index(position, size, border)
    step[0] = source_index(position + spacing, size, border) - first
    while count < most and source_index(position + count * spacing, size, border) == first + count * step[0]:
        count += 1
    return count


cdef void read_axis(
    const Reader* reader, const Box* box, int axis, const real* source, real* target, Copy copy, Size channels,
) noexcept nogil:
    """Cut one axis into stretches, and go on to the next for each. A NULL `source` stands for zeros."""
    if axis == AXES:
        add_axis(&copy, channels, reader.tensor.channel_step, reader.channel_step)
        if source:
            copy_array(source, target, copy)
        else:
            fill_zeros(target, copy)
        return
    cdef const Span* span = &reader.spans[axis]
    cdef const Axis* window = &reader.axes[axis]
    cdef Size wanted = span.count - (reader.box[axis] - box.count[axis]) * span.output_slots
    cdef Size piece, slot, position, count, first, step = 0
    cdef int rank = copy.rank
    for piece in range(span.pieces):
        slot = 0
        while slot < wanted:
            position = box.start[axis] * window.stride - window.before + piece * span.piece_spacing
            position += slot * span.spacing
            first, count = -1, wanted
            if source:
                first = source_index(position, window.input, reader.border)
                count = stretch(position, span.spacing, window.input, reader.border, wanted - slot, &step)
            copy.rank = rank
            add_axis(&copy, count, step * reader.tensor.step[axis], reader.step[axis])
            read_axis(
                reader, box, axis + 1, source + first * reader.tensor.step[axis] if first >= 0 else NULL,
                target + (piece * span.count + slot) * reader.step[axis], copy, channels,
            )
            slot += count


cdef void read_box(const Reader* reader, const Box* box, Size first_channel, Size channels, real* patch) noexcept nogil:
    cdef Copy copy
    copy.rank = 0
    read_axis(reader, box, 0, reader.tensor.data + first_channel * reader.tensor.channel_step, patch, copy, channels)


cdef Size list_taps(const Reader* reader, const Size* step, Size channels, Size* offsets) noexcept nogil:
    """Where one window's pixels are in a patch with these steps, in the weights' order: channel, then tap."""
    cdef Size count = 0, z, y, x, row, index
    for z in range(reader.axes[1].kernel):
        for y in range(reader.axes[2].kernel):
            row = tap_slot(&reader.spans[1], z) * step[1] + tap_slot(&reader.spans[2], y) * step[2]
            for x in range(reader.axes[X].kernel):
                offsets[count] = row + tap_slot(&reader.spans[X], x) * step[X]
                count += 1
    for index in range(count, count * channels):
        offsets[index] = offsets[index - count] + reader.channel_step
    return count * channels


cdef inline void output_steps(const Reader* reader, const Size* step, Size* found) noexcept nogil:
    """How far apart neighbouring outputs' windows are in a patch with these steps."""
    cdef int axis
    for axis in range(AXES):
        found[axis] = reader.spans[axis].output_slots * step[axis]


cdef void list_pixels(const Size* count, const Size* step, Size* offsets) noexcept nogil:
    cdef Size image, z, y, x, row, width = count[X], along = step[X]
    for image in range(count[0]):
        for z in range(count[1]):
            for y in range(count[2]):
                row = image * step[0] + z * step[1] + y * step[2]
                for x in range(width):
                    offsets[x] = row + x * along
                offsets += width


cdef inline void list_multiples(Size count, Size step, Size* offsets) noexcept nogil:
    cdef Size index
    for index in range(count):
        offsets[index] = index * step

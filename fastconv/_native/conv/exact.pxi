# Finds the data on which direct sums are exact and a transform would not be: whole numbers, and sums of zeros.

from cpython.pyport cimport PY_SSIZE_T_MAX
from libc.float cimport DBL_EPSILON, FLT_EPSILON

from fastconv._core.shared cimport source_index
from fastconv._native.base.simd cimport LANES, absolute, if_equal, lanes_at_least, load_part, minimum, real, splat, vec
from fastconv._native.base.tensor cimport (
    AXES, X, Axis, Box, Size, Tensor, box_at, box_count, next_row, offset_of, volume,
)
from fastconv._native.conv.plan cimport ConvJob

cdef enum:
    # Halves, quarters and so on, down to one part in so many, add up as exactly as whole numbers, and count as such.
    FINEST_DIVISOR = 256
    SAMPLED_WEIGHTS = 256
    # Of one array, before the other has its turn: in the first few turns, and then.
    GLANCES = 8
    GLANCED_POSITIONS = 64
    SCANNED_POSITIONS = 4096


cdef inline real epsilon() noexcept nogil:
    return FLT_EPSILON if sizeof(real) == sizeof(float) else DBL_EPSILON


cdef inline bint are_whole(const real* values, Size count, Size step, real divisor) noexcept nogil:
    """Whether all are multiples of `1 / divisor`, or not finite."""
    cdef vec scaled, limit = splat(1 / epsilon())  # from here on, numbers have no bits left for a fraction
    cdef Size index = 0
    cdef int lanes
    while index < count:
        lanes = min(count - index, LANES) if step == 1 else 1
        scaled = minimum(absolute(load_part(values + index * step, lanes)) * splat(divisor), limit)
        if lanes_at_least(if_equal(scaled + limit - limit, scaled, splat(0), splat(1)), splat(1)):
            return False
        index += lanes
    return True


cdef bint is_whole_piece(const Tensor* tensor, const Size* piece, Size index, real divisor) noexcept nogil:
    cdef Box box = box_at(tensor.size, piece, index)
    cdef const real* first = tensor.data + offset_of(box.start, tensor.step)
    cdef const real* row
    cdef bint by_pixels = tensor.channel_step == 1 and tensor.step[X] != 1
    cdef Size channel, y, x
    for channel in range(1 if by_pixels else tensor.channels):
        for y in range(box.count[2]):
            row = first + channel * tensor.channel_step + y * tensor.step[2]
            if not (by_pixels or are_whole(row, box.count[X], tensor.step[X], divisor)):
                return False
            for x in range(box.count[X] if by_pixels else 0):
                if not are_whole(row + x * tensor.step[X], tensor.channels, 1, divisor):
                    return False
    return True


cdef bint are_pieces_whole(
    const Tensor* left, const Tensor* right, const Size* piece, Size most, real divisor,
) noexcept nogil:
    cdef Size left_pieces = box_count(left.size, piece), right_pieces = box_count(right.size, piece), index
    for index in range(min(max(left_pieces, right_pieces), most)):
        if index < left_pieces and not is_whole_piece(left, piece, index, divisor):
            return False
        if index < right_pieces and not is_whole_piece(right, piece, index, divisor):
            return False
    return True


cdef bint are_both_whole(const Tensor* left, const Tensor* right, real divisor) noexcept nogil:
    """They are read in turns, so that a fraction near the start of either ends the search."""
    cdef Size piece[AXES]
    piece[:] = [1, 1, 1, GLANCED_POSITIONS]
    if not are_pieces_whole(left, right, piece, GLANCES, divisor):
        return False
    # Longer runs of memory are read several times as fast.
    piece[:] = [1, 1, max(SCANNED_POSITIONS // max(left.size[X], right.size[X], 1), 1), SCANNED_POSITIONS]
    return are_pieces_whole(left, right, piece, PY_SSIZE_T_MAX, divisor)


cdef bint may_be_exact(const Tensor* weight) noexcept nogil:
    """False if the first weights show a fraction and a negative number, as trained ones do at once.

    On whole numbers, whole weights give whole results, and weights of one sign tell exactly where a mask reaches.
    """
    cdef Size single[AXES]
    single[:] = [1, 1, 1, 1]
    cdef bint has_fraction = False, has_negative = False
    cdef const real* value
    cdef Size index, channel
    cdef Box tap
    for index in range(min(weight.channels * volume(weight.size), <Size>SAMPLED_WEIGHTS)):
        tap, channel = box_at(weight.size, single, index // weight.channels), index % weight.channels
        value = weight.data + offset_of(tap.start, weight.step) + channel * weight.channel_step
        has_fraction = has_fraction or not are_whole(value, 1, 1, FINEST_DIVISOR)
        has_negative |= value[0] < 0
        if has_fraction and has_negative:
            return False
    return True


cdef bint sums_only_zeros(const ConvJob* job, const Box* box, Size input, Size output, Size tap) noexcept nogil:
    """Whether a box of outputs adds nothing to one weight's gradient. On dense data the first few products tell."""
    cdef const Axis* axes = job.plan.axes
    cdef Size position[AXES]
    cdef Size shift[AXES]
    cdef const real* inputs
    cdef const real* gradients
    cdef Size x, source
    cdef int axis
    for axis in range(X, -1, -1):
        shift[axis] = box.start[axis] * axes[axis].stride + tap % axes[axis].kernel * axes[axis].dilation
        shift[axis] -= axes[axis].before
        position[axis], tap = 0, tap // axes[axis].kernel
    while True:
        inputs = job.input.data + input * job.input.channel_step
        for axis in range(X):
            source = source_index(position[axis] * axes[axis].stride + shift[axis], axes[axis].input, job.plan.border)
            inputs = inputs + source * job.input.step[axis] if inputs and source >= 0 else NULL
        gradients = job.output.data + output * job.output.channel_step + offset_of(box.start, job.output.step)
        gradients += offset_of(position, job.output.step)
        for x in range(box.count[X] if inputs else 0):
            if gradients[x * job.output.step[X]] != 0:
                source = source_index(x * axes[X].stride + shift[X], axes[X].input, job.plan.border)
                if source >= 0 and inputs[source * job.input.step[X]] != 0:
                    return False
        if not next_row(position, box.count):
            return True

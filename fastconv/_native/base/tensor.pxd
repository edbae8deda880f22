# Arrays and window geometry as the kernels see them. Every array has a batch axis and three spatial ones, and the
# batch is simply the first of these four AXES, with a window of one.

from fastconv._core.shared cimport CONSTANT
from fastconv._native.base.simd cimport divide_up, real

ctypedef Py_ssize_t Size

cdef enum:
    AXES = 4
    X = 3
    ZEROS = CONSTANT  # the border of a convolution

ctypedef struct Tensor:
    real* data
    Size channels
    Size channel_step
    Size size[AXES]
    Size step[AXES]

# Output `o` and tap `t` meet at input position `o * stride + t * dilation - before`.
ctypedef struct Axis:
    Size input
    Size output
    Size kernel
    Size stride
    Size dilation
    Size before

ctypedef struct Box:
    Size start[AXES]
    Size count[AXES]

# One axis of a strided copy.
ctypedef struct Extent:
    Size count
    Size source_step
    Size target_step

ctypedef struct Copy:
    int rank
    Extent axes[6]


cdef inline Tensor as_tensor(const real[:, :, :, :, :] view) noexcept nogil:
    """Describe a (batch, channels, depth, height, width) view."""
    cdef Tensor tensor
    cdef int axis
    tensor.data = <real*>&view[0, 0, 0, 0, 0]
    tensor.channels = view.shape[1]
    tensor.channel_step = view.strides[1] // <Size>sizeof(real) if view.shape[1] > 1 else 1
    for axis in range(AXES):
        tensor.size[axis] = view.shape[axis + (axis > 0)]
        tensor.step[axis] = view.strides[axis + (axis > 0)] // <Size>sizeof(real)
    return tensor


cdef inline Size offset_of(const Size* position, const Size* step) noexcept nogil:
    return position[0] * step[0] + position[1] * step[1] + position[2] * step[2] + position[3] * step[3]


cdef inline Size volume(const Size* count) noexcept nogil:
    return count[0] * count[1] * count[2] * count[3]


cdef inline Size byte_count(const Tensor* tensor) noexcept nogil:
    return volume(tensor.size) * tensor.channels * sizeof(real)


cdef inline void dense_steps(const Size* count, Size innermost, Size* step) noexcept nogil:
    cdef int axis
    step[X] = innermost
    for axis in range(X - 1, -1, -1):
        step[axis] = step[axis + 1] * count[axis + 1]


cdef inline Size box_count(const Size* size, const Size* box) noexcept nogil:
    cdef Size count = 1
    cdef int axis
    for axis in range(AXES):
        count *= divide_up(size[axis], box[axis])
    return count


cdef inline Box box_at(const Size* size, const Size* box, Size index) noexcept nogil:
    """One of the boxes that cover `size`, in C order."""
    cdef Box found
    cdef Size along
    cdef int axis
    for axis in range(X, -1, -1):
        along = divide_up(size[axis], box[axis])
        found.start[axis] = index % along * box[axis]
        found.count[axis] = min(box[axis], size[axis] - found.start[axis])
        index //= along
    return found


cdef inline bint next_row(Size* position, const Size* count) noexcept nogil:
    """Step through all axes but the last in C order. False after the last row."""
    cdef int axis
    for axis in range(X - 1, -1, -1):
        position[axis] += 1
        if position[axis] < count[axis]:
            return True
        position[axis] = 0
    return False


cdef inline Size floor_divide(Size value, Size divisor) noexcept nogil:
    return value // divisor if value >= 0 else -divide_up(-value, divisor)


cdef inline void add_totals(double* totals, Size partitions, Size channels, real* result) noexcept nogil:
    """Add each partition's sums of the channels, in a fixed order."""
    cdef Size partition, channel
    for partition in range(1, partitions):
        for channel in range(channels):
            totals[channel] += totals[partition * channels + channel]
    for channel in range(channels):
        result[channel] = totals[channel]


cdef inline Size reserve(Size* total, Size count, Size item_bytes) noexcept nogil:
    """Set whole cache lines of scratch memory aside, and return their offset. One spare line allows vector overruns."""
    cdef Size offset = total[0]
    total[0] += (divide_up(count * item_bytes, 64) + 1) * 64
    return offset


cdef inline Size off_power_of_two(Size count) noexcept nogil:
    """A row pitch of at least `count` numbers that spreads rows over the cache's sets."""
    cdef Size line = 64 // sizeof(real)
    return (divide_up(count, line) | 1) * line

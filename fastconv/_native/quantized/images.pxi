# Windows on images of bytes: padding them for a convolution, and max pooling. A task takes a few rows.

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport uint8_t, uint16_t, uint32_t
from libc.string cimport memcpy, memset

from fastconv._core.parallel cimport Worker
from fastconv._native.base.bytes cimport (
    VECTOR_BYTES, bytes_vec, larger_bytes, load_byte_vector, store_byte_vector, zero_bytes,
)
from fastconv._native.base.simd cimport divide_up
from fastconv._native.base.tensor cimport AXES, X, Axis, Size, next_row, offset_of

cdef enum:
    TASK_BYTES = 1 << 15

# An array of shape (batch, depth, height, width, channels). Its steps are in bytes.
ctypedef struct Image:
    uint8_t* data
    Size item_bytes
    Size channels
    Size channel_step
    Size size[AXES]
    Size step[AXES]

ctypedef struct Windows:
    Image input
    Image output  # with adjacent channels
    Axis axes[AXES]
    const uint8_t* fill
    Size task_rows


cdef uint8_t* address_of(array) except NULL:
    cdef Py_buffer buffer
    PyObject_GetBuffer(array, &buffer, PyBUF_STRIDES)
    cdef uint8_t* address = <uint8_t*>buffer.buf
    PyBuffer_Release(&buffer)
    return address


cdef Image image_of(array) except *:
    cdef tuple shape = array.shape, strides = array.strides
    cdef Image image
    cdef int axis
    image.data, image.item_bytes = address_of(array), array.itemsize
    image.channels = shape[AXES]
    image.channel_step = strides[AXES] if image.channels > 1 else image.item_bytes
    for axis in range(AXES):
        image.size[axis], image.step[axis] = shape[axis], strides[axis]
    return image


cdef Size describe_windows(Windows* job, out, input, axes) except -1:
    """Return the number of tasks."""
    cdef int index
    job.input, job.output = image_of(input), image_of(out)
    for index, axis in enumerate(axes):
        job.axes[index] = Axis(axis.input, axis.output, axis.kernel, axis.stride, axis.dilation, axis.before)
    job.task_rows = divide_up(TASK_BYTES, max(job.output.size[X], job.input.size[X]) * job.output.channels)
    return divide_up(job.output.size[0] * job.output.size[1] * job.output.size[2], job.task_rows)


cdef inline void find_position(Size index, const Size* size, Size* position) noexcept nogil:
    cdef int axis
    for axis in range(X, -1, -1):
        position[axis] = index % size[axis]
        index //= size[axis]


cdef inline void fill_pixels(const Windows* job, uint8_t* target, Size count) noexcept nogil:
    cdef uint16_t fill = job.fill[0]
    cdef Size index
    if job.output.item_bytes == 1:
        memset(target, fill, count * job.output.channels)
    else:
        for index in range(count * job.output.channels):
            (<uint16_t*>target)[index] = fill


cdef inline void copy_run(
    const uint8_t* source, uint8_t* target, Size count, Size source_step, Size target_step, bint widens,
) noexcept nogil:
    cdef Size index
    if widens:
        for index in range(count):
            (<uint16_t*>target)[index * target_step] = source[index * source_step]
    else:
        for index in range(count):
            target[index * target_step] = source[index * source_step]


cdef inline void interleave_planes(
    const uint8_t* source, uint32_t* words, Size count, Size planes, Size plane_step,
) noexcept nogil:
    """Up to four, as a picture has. The last one is repeated."""
    cdef const uint8_t* second = source + min(planes - 1, 1) * plane_step
    cdef const uint8_t* third = source + min(planes - 1, 2) * plane_step
    cdef const uint8_t* fourth = source + (planes - 1) * plane_step
    cdef Size index
    for index in range(count):
        words[index] = source[index] | second[index] << 8 | third[index] << 16 | <uint32_t>fourth[index] << 24


cdef inline void copy_pixels(const Windows* job, const uint8_t* source, uint8_t* target, Size count) noexcept nogil:
    """Channels that only fill the last word are left as they are, since their weights are zero."""
    cdef Size channels = job.input.channels, pitch = job.output.channels, step = job.input.step[X], index
    cdef Size channel_step = job.input.channel_step, item_bytes = job.output.item_bytes
    cdef bint widens = item_bytes > 1
    if channel_step == 1 and step == channels == pitch:
        if widens:
            copy_run(source, target, count * channels, 1, 1, True)
        else:
            memcpy(target, source, count * channels)
    elif channel_step == 1 and channels >= 8:
        for index in range(count):
            copy_run(source + index * step, target + index * pitch * item_bytes, channels, 1, 1, widens)
    elif step == 1 and pitch == 4 and not widens:
        interleave_planes(source, <uint32_t*>target, count, channels, channel_step)
    else:
        for index in range(channels):
            copy_run(source + index * channel_step, target + index * item_bytes, count, step, pitch, widens)


cdef void padding_task(const void* shared, Size task, Worker* worker) noexcept nogil:
    """The output is dense, and has bytes or 16-bit integers."""
    cdef const Windows* job = <const Windows*>shared
    cdef Size width = job.output.size[X], pitch = job.output.channels * job.output.item_bytes
    cdef Size before = min(job.axes[X].before, width), count, _row
    cdef Size position[AXES]
    cdef Size source[AXES]
    cdef uint8_t* target
    cdef int axis
    find_position(task * job.task_rows * width, job.output.size, position)
    source[X] = 0
    for _row in range(job.task_rows):
        target, count = job.output.data + offset_of(position, job.output.step), min(job.input.size[X], width - before)
        for axis in range(X):
            source[axis] = position[axis] - job.axes[axis].before
            count *= 0 <= source[axis] < job.input.size[axis]
        fill_pixels(job, target, before)
        if count:
            copy_pixels(job, job.input.data + offset_of(source, job.input.step), target + before * pitch, count)
        fill_pixels(job, target + (before + count) * pitch, width - before - count)
        if not next_row(position, job.output.size):
            return


cdef inline Size clip_window(const Axis* axis, Size output, Size* start) noexcept nogil:
    """The number of taps that lie on the input, and the position of the first."""
    cdef Size first = output * axis.stride - axis.before, taps = axis.kernel, skipped
    if first < 0:
        skipped = divide_up(-first, axis.dilation)
        first, taps = first + skipped * axis.dilation, taps - skipped
    if first + (taps - 1) * axis.dilation >= axis.input:
        taps = divide_up(axis.input - first, axis.dilation)
    start[0] = first if taps > 0 else 0
    return taps


cdef inline bytes_vec window_maximum(
    const uint8_t* source, const Size* taps, const Size* steps, int count,
) noexcept nogil:
    cdef bytes_vec largest = zero_bytes()
    cdef Size plane, row, column
    for plane in range(taps[1]):
        for row in range(taps[2]):
            for column in range(taps[X]):
                largest = larger_bytes(
                    largest, load_byte_vector(source + plane * steps[1] + row * steps[2] + column * steps[X], count)
                )
    return largest


cdef void max_pool_task(const void* shared, Size task, Worker* worker) noexcept nogil:
    """The input has adjacent channels."""
    cdef Windows job = (<const Windows*>shared)[0]
    cdef Size position[AXES]
    cdef Size start[AXES]
    cdef Size taps[AXES]
    cdef Size steps[AXES]
    cdef const uint8_t* source
    cdef uint8_t* target
    cdef Size _row, column, channel
    cdef int axis, count
    for axis in range(AXES):
        steps[axis] = job.axes[axis].dilation * job.input.step[axis]
    find_position(task * job.task_rows * job.output.size[X], job.output.size, position)
    for _row in range(job.task_rows):
        for axis in range(X):
            taps[axis] = clip_window(&job.axes[axis], position[axis], &start[axis])
        for column in range(job.output.size[X]):
            taps[X] = clip_window(&job.axes[X], column, &start[X])
            source = job.input.data + offset_of(start, job.input.step)
            target = job.output.data + offset_of(position, job.output.step) + column * job.output.step[X]
            channel = 0
            while channel < job.input.channels:
                count = min(job.input.channels - channel, VECTOR_BYTES)
                store_byte_vector(target + channel, window_maximum(source + channel, taps, steps, count), count)
                channel += count
        if not next_row(position, job.output.size):
            return

# Pooling of large windows, one at a time: averages in double precision, and maxima along contiguous rows.
# Builds on channels.pxi, sums.pxi and windows.pxi.

from libc.math cimport INFINITY

from fastconv._core.parallel cimport Worker
from fastconv._native.base.simd cimport (
    LANES, if_equal, keep_first, lane, lanes_at_least, load, load_part, odd_blocks, real, splat, vec,
)
from fastconv._native.base.tensor cimport AXES, X, Box, Size, Tensor, next_row, offset_of
from fastconv._native.pool.plan cimport PoolJob, ClippedWindow


cdef inline vec load_tail(const real* elements, int lanes) noexcept nogil:
    return if_equal(keep_first(splat(1), lanes), splat(1), load_part(elements, lanes), splat(-INFINITY))


cdef real largest_element(const real* first, const Size* count, const Size* step) noexcept nogil:
    cdef vec even = splat(-INFINITY), odd = even
    cdef Size z, y, x, pairs = count[X] // (2 * LANES), vectors = count[X] // LANES
    cdef const real* row
    cdef int level
    for z in range(count[1]):
        for y in range(count[2]):
            row = first + z * step[1] + y * step[2]
            for x in range(pairs):
                even, odd = larger(even, load(row + 2 * x * LANES)), larger(odd, load(row + (2 * x + 1) * LANES))
            if vectors % 2:
                even = larger(even, load(row + 2 * pairs * LANES))
            even, odd = larger(odd, load_tail(row + vectors * LANES, count[X] % LANES)), even
    even = larger(even, odd)
    for level in range(4):
        if (8 >> level) < LANES:
            even = larger(even, odd_blocks(even, even, 8 >> level))
    return lane(even, 0)


cdef Size place_of(
    real* largest, const real* first, const Size* count, const Size* step, const Size* index_step,
) noexcept nogil:
    """The index of the first element that equals `largest`, which takes its sign of zero; or of the last NaN."""
    cdef Size z, y, x, column, found = 0
    cdef const real* row
    cdef bint is_nan = largest[0] != largest[0]
    cdef int lanes
    for z in range(count[1]):
        for y in range(count[2]):
            row, x = first + z * step[1] + y * step[2], 0
            while x < count[X]:
                lanes = min(count[X] - x, LANES)
                if is_nan or lanes_at_least(load_part(row + x, lanes), splat(largest[0])) & ((1u << lanes) - 1):
                    for column in range(x, x + lanes):
                        if row[column] == largest[0] or row[column] != row[column]:
                            largest[0], found = row[column], z * index_step[1] + y * index_step[2] + column
                            if not is_nan:
                                return found
                x += LANES
    return found


cdef void pool_maxima(const PoolJob* pool, const Box* window, Size channels, const Pixel* pixel) noexcept nogil:
    """The windows are not dilated."""
    cdef const Tensor* input = &pool.input
    cdef Size flat_step[AXES]
    cdef Box elements = window[0]
    cdef const real* first
    cdef Size channel, place
    cdef real largest
    cdef int axis
    flat_steps(&pool.plan, flat_step)
    for axis in range(X - 1, 0, -1):
        if input.step[axis] == flat_step[axis] == elements.count[X]:
            elements.count[X], elements.count[axis] = elements.count[X] * elements.count[axis], 1
    for channel in range(channels):
        first = pixel.input + channel * input.channel_step
        largest = largest_element(first, elements.count, input.step)
        if pixel.indices or largest == 0:
            place = offset_of(elements.start, flat_step)
            place += place_of(&largest, first, elements.count, input.step, flat_step)
            if pixel.indices:
                pixel.indices[channel * pool.index_channel_step] = place
        pixel.output[channel * pool.output.channel_step] = largest


cdef inline void pool_window(
    const PoolJob* pool, const Box* elements, double counted, Size channels, const Pixel* pixel, double* totals,
) noexcept nogil:
    cdef Size channel
    if not pool.plan.averages:
        pool_maxima(pool, elements, channels, pixel)
        return
    sum_box(&pool.input, pixel.input, elements[0], channels, totals)
    counted = pool.plan.divisor if pool.plan.divisor else counted
    for channel in range(channels):
        pixel.output[channel * pool.output.channel_step] = totals[channel] / counted


cdef void large_windows_task(const void* shared, Size index, Worker* worker) noexcept nogil:
    cdef const PoolJob* pool = <const PoolJob*>shared
    cdef const Tensor* input = &pool.input
    cdef const Tensor* output = &pool.output
    cdef Size first, channels, x
    cdef Box box = task_box(pool, output, index, &first, &channels), elements
    cdef const real* source = input.data + first * input.channel_step - offset_of(pool.corner, input.step)
    cdef Size position[AXES]
    cdef Size place[AXES]
    cdef double counted
    cdef ClippedWindow window
    cdef Pixel pixel
    cdef int axis
    position[:] = [0, 0, 0, 0]
    pixel.indices = NULL
    while True:
        counted = 1
        for axis in range(X):
            window = window_at(&pool.plan, axis, box.start[axis] + position[axis])
            elements.start[axis], elements.count[axis], counted = window.first, window.count, counted * window.counted
            place[axis] = box.start[axis] + position[axis] - pool.origin[axis]
        for x in range(box.start[X], box.start[X] + box.count[X]):
            window = window_at(&pool.plan, X, x)
            elements.start[X], elements.count[X], place[X] = window.first, window.count, x - pool.origin[X]
            pixel.input = source + offset_of(elements.start, input.step)
            pixel.output = output.data + first * output.channel_step + offset_of(place, output.step)
            if pool.indices:
                pixel.indices = pool.indices + first * pool.index_channel_step + offset_of(place, pool.index_step)
            pool_window(pool, &elements, counted * window.counted, channels, &pixel, <double*>worker.scratch)
        if not next_row(position, box.count):
            return

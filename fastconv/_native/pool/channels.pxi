# Pooling with channels along the vectors, and its gradients.
# Builds on base/copy.pxi and windows.pxi.

from libc.math cimport INFINITY

from fastconv._core.parallel cimport Worker, is_stopped
from fastconv._native.base.simd cimport (
    LANES, divide_up, if_equal, if_greater, if_same_bits, lane_integer, load_part, maximum, real, splat, splat_bits,
    store, store_part, vec, whole_vectors,
)
from fastconv._native.base.tensor cimport (
    AXES, X, Box, Copy, Size, Tensor, box_at, box_count, floor_divide, next_row, offset_of, volume,
)
from fastconv._native.pool.plan cimport PoolJob, PoolPlan, View, ClippedWindow

cdef enum:
    TOGETHER = 4  # vectors of channels that share one walk through a window

cdef enum PoolKind:
    AVERAGE, LARGEST, LARGEST_WITH_INDEX

# One output's window in a view, and in the flat indices of a channel.
ctypedef struct Elements:
    Size count[AXES]
    Size step[AXES]
    Size index_step[AXES]
    Size written[AXES]  # in a gradient: elements after so many on every axis lie in no earlier window


cdef inline vec larger(vec best, vec value) noexcept nogil:
    return if_equal(value, value, maximum(value, best), value)


cdef inline void reduce_window(
    const real* data, const Elements* elements, int lanes, vec* results, vec* places, PoolKind reduction, int vectors,
) noexcept nogil:
    """`places` gets the flat index of the maximum, counted from the window's first, as the bits of an integer."""
    cdef Size z, y, x
    cdef const real* row
    cdef vec value, place
    cdef int index
    for index in range(vectors):
        results[index], places[index] = splat(0 if reduction == AVERAGE else -INFINITY), splat(0)
    for z in range(elements.count[1]):
        for y in range(elements.count[2]):
            row = data + z * elements.step[1] + y * elements.step[2]
            for x in range(elements.count[X]):
                place = splat_bits(z * elements.index_step[1] + y * elements.index_step[2] + x * elements.index_step[X])
                for index in range(vectors):
                    value = load_part(row + x * elements.step[X] + index * LANES, lanes)
                    if reduction == LARGEST_WITH_INDEX:
                        places[index] = if_equal(
                            value, value, if_greater(value, results[index], place, places[index]), place
                        )
                    results[index] = results[index] + value if reduction == AVERAGE else larger(results[index], value)


cdef inline void spread_window(
    real* data, const Elements* elements, Size first_index, int lanes, const vec* gradients, const vec* places,
    PoolKind reduction, int vectors,
) noexcept nogil:
    """Add an output's gradient to the `elements` that it came from. `first_index` is the place of the first."""
    cdef Size z, y, x
    cdef real* element
    cdef bint overwrites
    cdef vec value, place
    cdef int index
    for z in range(elements.count[1]):
        for y in range(elements.count[2]):
            for x in range(elements.count[X]):
                element = data + z * elements.step[1] + y * elements.step[2] + x * elements.step[X]
                overwrites = z >= elements.written[1] and y >= elements.written[2] and x >= elements.written[X]
                place = splat_bits(
                    first_index + z * elements.index_step[1] + y * elements.index_step[2] + x * elements.index_step[X]
                )
                for index in range(vectors):
                    value = splat(0) if overwrites else load_part(element + index * LANES, lanes)
                    if reduction == AVERAGE:
                        value += gradients[index]
                    else:
                        value = if_same_bits(place, places[index], value + gradients[index], value)
                    store_part(element + index * LANES, value, lanes)


cdef inline void spread_average(real* data, const Elements* elements, real gradient) noexcept nogil:
    """`spread_window` for a single channel, where a vector's masked load would wait for the store before it."""
    cdef Size z, y, x, width = elements.count[X], step = elements.step[X], written
    cdef real* row
    for z in range(elements.count[1]):
        for y in range(elements.count[2]):
            row = data + z * elements.step[1] + y * elements.step[2]
            written = width if z < elements.written[1] or y < elements.written[2] else min(elements.written[X], width)
            for x in range(written):
                row[x * step] += gradient
            while step == 1 and written < width:
                store_part(row + written, splat(0 + gradient), min(width - written, LANES))
                written += LANES
            for x in range(written, width):
                row[x * step] = 0 + gradient


# All that a task knows of one output.
ctypedef struct Pixel:
    const real* input
    real* output
    real divisor
    Elements elements
    long long* indices
    Size first_index
    real* gradient  # at the first element that belongs to the task
    Elements owned
    Size first_owned_index


cdef inline void pool_vectors(
    const PoolJob* pool, const Pixel* pixel, Size channel, int lanes, PoolKind reduction, int vectors, bint backward,
) noexcept nogil:
    cdef vec results[TOGETHER]
    cdef vec places[TOGETHER]
    cdef lane_integer found[LANES]
    cdef long long* indices
    cdef int index, lane
    if not (backward and reduction == AVERAGE):
        reduce_window(pixel.input + channel, &pixel.elements, lanes, results, places, reduction, vectors)
    for index in range(vectors):
        if backward:
            results[index] = load_part(pixel.output + channel + index * LANES, lanes)
        if reduction == AVERAGE:
            results[index] /= splat(pixel.divisor)
        if not backward:
            store_part(pixel.output + channel + index * LANES, results[index], lanes)
        if not backward and reduction == LARGEST_WITH_INDEX:
            store(<real*>found, places[index])
            indices = pixel.indices + (channel + index * LANES) * pool.index_channel_step
            for lane in range(lanes):
                indices[lane * pool.index_channel_step] = pixel.first_index + found[lane]
    if backward:
        spread_window(
            pixel.gradient + channel, &pixel.owned, pixel.first_owned_index, lanes, results, places, reduction, vectors
        )


cdef inline ClippedWindow part_inside(ClippedWindow window, Size dilation, Size start, Size count) noexcept nogil:
    cdef Size skipped
    if window.first < start:
        skipped = divide_up(start - window.first, dilation)
        window.first, window.count = window.first + skipped * dilation, window.count - skipped
    if window.first + (window.count - 1) * dilation >= start + count:
        window.count = floor_divide(start + count - 1 - window.first, dilation) + 1
    return window


cdef inline Size written_elements(
    const PoolPlan* plan, int axis, Size output, const ClippedWindow* part
) noexcept nogil:
    """How many elements of a window's part the window before it holds too. With a dilation, any of them may count."""
    cdef ClippedWindow before
    if plan.axes[axis].dilation > 1 < plan.axes[axis].kernel:
        return part.count
    if output == 0:
        return 0
    before = window_at(plan, axis, output - 1)
    return max(before.first + before.count - part.first, 0)


# From one output to the next along a row, where their windows have one shape.
ctypedef struct Advance:
    Size count
    Size input
    Size output
    Size gradient
    Size index


cdef inline void pool_pixels(
    const PoolJob* pool, Pixel pixel, const Advance* advance, Size channels, PoolKind reduction, bint backward,
) noexcept nogil:
    cdef Size channel, _output
    for _output in range(advance.count):
        channel = 0
        if backward and reduction == AVERAGE and channels == 1:
            spread_average(pixel.gradient, &pixel.owned, pixel.output[0] / pixel.divisor)
            channel = 1
        elif reduction == LARGEST_WITH_INDEX and channels == 1:
            pool_vectors(pool, &pixel, 0, 1, reduction, 1, backward)  # the constant makes scalar loads and stores
            channel = 1
        while channel + TOGETHER * LANES <= channels:
            pool_vectors(pool, &pixel, channel, LANES, reduction, TOGETHER, backward)
            channel += TOGETHER * LANES
        if channel + 2 * LANES <= channels:
            pool_vectors(pool, &pixel, channel, LANES, reduction, 2, backward)
            channel += 2 * LANES
        while channel < channels:
            pool_vectors(pool, &pixel, channel, min(channels - channel, LANES), reduction, 1, backward)
            channel += LANES
        pixel.input += advance.input
        pixel.output += advance.output
        pixel.gradient += advance.gradient
        pixel.first_index += advance.index
        if reduction == LARGEST_WITH_INDEX and not backward:
            pixel.indices += pool.index_step[X]


cdef inline bint is_square(const Elements* elements, Size side) noexcept nogil:
    return elements.count[1] == 1 and elements.count[2] == elements.count[X] == side


cdef inline void pool_squares(
    const PoolJob* pool, Pixel pixel, const Advance* advance, Size channels, PoolKind reduction, bint backward,
    Size side,
) noexcept nogil:
    """The commonest windows get loops that unroll."""
    pixel.elements.count[1] = pixel.owned.count[1] = 1
    pixel.elements.count[2] = pixel.elements.count[X] = pixel.owned.count[2] = pixel.owned.count[X] = side
    # Constants remove a test from every element of a gradient.
    if backward and side == 3 and pool.plan.clears_gradient:
        pixel.owned.written[1] = side
        pool_pixels(pool, pixel, advance, channels, reduction, backward)
    elif backward and side == 2 and pixel.owned.written[1] == pixel.owned.written[2] == pixel.owned.written[X] == 0:
        pixel.owned.written[1] = pixel.owned.written[2] = pixel.owned.written[X] = 0
        pool_pixels(pool, pixel, advance, channels, reduction, backward)
    else:
        pool_pixels(pool, pixel, advance, channels, reduction, backward)


cdef inline void pool_box(
    const PoolJob* pool, const Box* box, const Box* owned, const View* input, const View* output, const View* gradient,
    Size first_channel, Size channels, PoolKind reduction, bint backward, Worker* worker,
) noexcept nogil:
    """Visit a box of outputs. A gradient goes only to the `owned` inputs, so no two tasks write the same element."""
    cdef PoolPlan plan = pool.plan
    cdef Size position[AXES]
    cdef Size flat_step[AXES]
    cdef Size stride = plan.axes[X].stride
    cdef Size last_first = owned.start[X] + owned.count[X] - 1 - (plan.axes[X].kernel - 1) * plan.axes[X].dilation
    cdef Advance advance = Advance(1, stride * input.step[X], output.step[X], stride * gradient.step[X], stride)
    cdef Size x, at, input_offset, gradient_offset, index, owned_index, index_offset
    cdef double counted
    cdef ClippedWindow window, inside
    cdef Pixel pixel
    cdef int axis
    position[:] = [0, 0, 0, 0]
    flat_steps(&plan, flat_step)
    cdef Size row_operations = box.count[X] * max(channels, <Size>LANES)
    for axis in range(AXES):
        row_operations *= min(plan.axes[axis].kernel, plan.axes[axis].input)
        pixel.elements.step[axis] = plan.axes[axis].dilation * input.step[axis]
        pixel.owned.step[axis] = plan.axes[axis].dilation * gradient.step[axis]
        pixel.elements.index_step[axis] = pixel.owned.index_step[axis] = plan.axes[axis].dilation * flat_step[axis]
    while not is_stopped(worker, row_operations):
        counted, input_offset, gradient_offset, index, owned_index = 1, 0, 0, 0, 0
        index_offset = first_channel * pool.index_channel_step + (box.start[X] - pool.origin[X]) * pool.index_step[X]
        for axis in range(X):
            at = box.start[axis] + position[axis]
            window = window_at(&plan, axis, at)
            inside = part_inside(
                window, plan.axes[axis].dilation, owned.start[axis], owned.count[axis]
            ) if backward else window
            pixel.elements.count[axis], pixel.owned.count[axis] = window.count, inside.count
            pixel.owned.written[axis] = written_elements(&plan, axis, at, &inside) if backward else 0
            counted *= window.counted
            input_offset += (window.first - input.start[axis]) * input.step[axis]
            gradient_offset += (inside.first - gradient.start[axis]) * gradient.step[axis]
            index += window.first * flat_step[axis]
            owned_index += (inside.first - window.first) * flat_step[axis]
            index_offset += (at - pool.origin[axis]) * pool.index_step[axis]
        x = 0
        while x < box.count[X]:
            window = window_at(&plan, X, box.start[X] + x)
            inside = part_inside(window, plan.axes[X].dilation, owned.start[X], owned.count[X]) if backward else window
            pixel.elements.count[X], pixel.owned.count[X] = window.count, inside.count
            pixel.divisor = plan.divisor if plan.divisor else counted * window.counted
            pixel.input = input.data + input_offset + (window.first - input.start[X]) * input.step[X]
            pixel.output = output.data + offset_of(position, output.step) + x * output.step[X]
            pixel.gradient = gradient.data + gradient_offset + (inside.first - gradient.start[X]) * gradient.step[X]
            pixel.first_index, pixel.first_owned_index = index + window.first, owned_index + inside.first - window.first
            pixel.indices = pool.indices + index_offset + x * pool.index_step[X] if pool.indices else NULL
            advance.count = 1
            pixel.owned.written[X] = written_elements(&plan, X, box.start[X] + x, &inside) if backward else 0
            if not plan.adaptive and inside.count == plan.axes[X].kernel and (box.start[X] + x or not backward):
                advance.count = min((last_first - window.first) // stride + 1, box.count[X] - x)
            if is_square(&pixel.elements, 2) and is_square(&pixel.owned, 2):
                pool_squares(pool, pixel, &advance, channels, reduction, backward, 2)
            elif is_square(&pixel.elements, 3) and is_square(&pixel.owned, 3):
                pool_squares(pool, pixel, &advance, channels, reduction, backward, 3)
            else:
                pool_pixels(pool, pixel, &advance, channels, reduction, backward)
            x += advance.count
        if not next_row(position, box.count):
            return


cdef inline Box task_box(
    const PoolJob* pool, const Tensor* tensor, Size index, Size* first_channel, Size* channels,
) noexcept nogil:
    cdef Size boxes = box_count(tensor.size, pool.plan.box)
    cdef Box box = box_at(tensor.size, pool.plan.box, index % boxes)
    cdef int axis
    for axis in range(AXES):
        box.start[axis] += pool.origin[axis]
    first_channel[0] = index // boxes * pool.plan.channels
    channels[0] = min(pool.plan.channels, tensor.channels - first_channel[0])
    return box


cdef inline Size patch_size(const PoolPlan* plan) noexcept nogil:
    return plan.region * whole_vectors(plan.channels)


cdef void pool_task(const void* shared, Size index, Worker* worker) noexcept nogil:
    cdef const PoolJob* pool = <const PoolJob*>shared
    cdef Size first, channels
    cdef Box box = task_box(pool, &pool.output, index, &first, &channels), region = region_of(&pool.plan, &box)
    cdef real* patch = <real*>worker.scratch
    cdef View output = open_view(&pool.output, pool.origin, &box, first, channels, patch, False)
    patch += volume(pool.plan.box) * whole_vectors(pool.plan.channels)
    cdef Box loaded = region
    if pool.plan.loads_whole_rows:
        loaded.start[X], loaded.count[X] = pool.corner[X], pool.input.size[X]
    cdef View input = open_view(&pool.input, pool.corner, &loaded, first, channels, patch, True)
    if pool.plan.averages:
        pool_box(pool, &box, &region, &input, &output, &input, first, channels, AVERAGE, False, worker)
    elif pool.indices:
        pool_box(pool, &box, &region, &input, &output, &input, first, channels, LARGEST_WITH_INDEX, False, worker)
    else:
        pool_box(pool, &box, &region, &input, &output, &input, first, channels, LARGEST, False, worker)
    close_view(&pool.output, pool.origin, &box, first, channels, &output)


cdef void clear(const View* view, const Box* box, Size channels) noexcept nogil:
    cdef Copy copy
    cdef int axis
    copy.rank = 0
    for axis in range(AXES):
        add_axis(&copy, box.count[axis], 0, view.step[axis])
    add_axis(&copy, channels, 0, 1)
    fill_zeros(view.data, copy)


cdef void pool_gradient_task(const void* shared, Size index, Worker* worker) noexcept nogil:
    cdef const PoolJob* pool = <const PoolJob*>shared
    cdef Size first, channels
    cdef Box owned = task_box(pool, &pool.gradient, index, &first, &channels), box = outputs_seeing(&pool.plan, &owned)
    cdef Box region = region_of(&pool.plan, &box)
    cdef real* patch = <real*>worker.scratch
    cdef View gradient = open_view(&pool.gradient, pool.corner, &owned, first, channels, patch, False), input, output
    if pool.plan.clears_gradient:
        clear(&gradient, &owned, channels)
    if volume(box.count):
        output = open_view(&pool.output, pool.origin, &box, first, channels, patch + patch_size(&pool.plan), True)
        if pool.plan.averages:
            pool_box(pool, &box, &owned, &gradient, &output, &gradient, first, channels, AVERAGE, True, worker)
        else:
            input = open_view(
                &pool.input, pool.corner, &region, first, channels, patch + 2 * patch_size(&pool.plan), True
            )
            pool_box(pool, &box, &owned, &input, &output, &gradient, first, channels, LARGEST_WITH_INDEX, True, worker)
    close_view(&pool.gradient, pool.corner, &owned, first, channels, &gradient)


cdef void scatter_task(const void* shared, Size index, Worker* worker) noexcept nogil:
    """A max pool's gradient from given indices, for whole images. The gradient's positions are evenly spaced."""
    cdef const PoolJob* pool = <const PoolJob*>shared
    cdef const Tensor* gradient = &pool.gradient
    cdef Size first, channels, channel, x, elements = volume(gradient.size) // gradient.size[0]
    cdef Box image = task_box(pool, gradient, index, &first, &channels)
    cdef real* target = gradient.data + image.start[0] * gradient.step[0] + first * gradient.channel_step
    cdef const real* source
    cdef const long long* indices
    cdef long long element
    cdef Size position[AXES]
    cdef Copy copy
    copy.rank = 0
    add_axis(&copy, elements, 0, gradient.step[X])
    add_axis(&copy, channels, 0, gradient.channel_step)
    if pool.clears:
        fill_zeros(target, copy)
    position[:] = [image.start[0], 0, 0, 0]
    while position[0] == image.start[0]:
        source = pool.output.data + offset_of(position, pool.output.step) + first * pool.output.channel_step
        indices = pool.indices + offset_of(position, pool.index_step) + first * pool.index_channel_step
        for x in range(pool.output.size[X]):
            for channel in range(channels):
                element = indices[x * pool.index_step[X] + channel * pool.index_channel_step]
                if not 0 <= element < elements:
                    pool.stray[0] = element
                else:
                    target[element * gradient.step[X] + channel * gradient.channel_step] += source[
                        x * pool.output.step[X] + channel * pool.output.channel_step
                    ]
        if not next_row(position, pool.output.size):
            return

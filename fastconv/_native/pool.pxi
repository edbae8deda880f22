# Pooling with channels along the vectors, and its gradients. Windows are clipped to the input, never padded.

from libc.math cimport INFINITY

from fastconv._native.simd cimport (
    LANES, divide_up, if_equal, if_greater, if_same_bits, lane_integer, load_part, maximum, real, splat, splat_bits,
    store, store_part, vec, whole_vectors,
)
from fastconv._native.tensor cimport (
    AXES, X, Axis, Box, Size, Tensor, box_at, box_count, dense_steps, floor_divide, next_row, offset_of, volume,
)
from fastconv._parallel cimport Worker

cdef enum:
    TOGETHER = 4  # vectors of channels that share one walk through a window

cdef enum Reduction:
    AVERAGE, LARGEST, LARGEST_WITH_INDEX

ctypedef struct PoolPlan:
    Axis axes[AXES]
    Size padded_stop[AXES]  # the input's length with the padding after it
    bint adaptive
    bint averages
    bint counts_padding
    double divisor  # or 0 for the window's size
    Size box[AXES]  # outputs in a task; for a gradient, inputs
    Size channels  # in a task
    Size region  # the most input positions that a task sees

ctypedef struct Pool:
    PoolPlan plan
    Tensor input
    Tensor output  # or its gradient
    Tensor gradient  # of the input
    long long* indices
    Size index_step[AXES]
    Size index_channel_step
    bint clears  # the gradient, before indices add to it
    Size origin[AXES]  # where the output array lies in the whole result
    Size corner[AXES]  # and the input array in the whole input

# The cells of one window along one axis. `counted` of them go into an average's divisor.
ctypedef struct Window:
    Size first
    Size count
    Size counted

# A part of an array with adjacent channels. `data` is where position `start` is.
ctypedef struct View:
    real* data
    Size start[AXES]
    Size step[AXES]

# One output's window in a view, and in the flat indices of a channel.
ctypedef struct Cells:
    Size count[AXES]
    Size step[AXES]
    Size index_step[AXES]


cdef inline Window window_at(const PoolPlan* plan, int axis, Size output) noexcept nogil:
    cdef const Axis* along = &plan.axes[axis]
    cdef Size first = output * along.stride - along.before, count = along.kernel, skipped
    if plan.adaptive:
        first = output * along.input // along.output
        count = divide_up((output + 1) * along.input, along.output) - first
        return Window(first, count, count)
    cdef Size padded = min(count, plan.padded_stop[axis] - first)
    if first < 0:
        skipped = divide_up(-first, along.dilation)
        first, count = first + skipped * along.dilation, count - skipped
    if first + (count - 1) * along.dilation >= along.input:
        count = divide_up(along.input - first, along.dilation)
    return Window(first, count, padded if plan.counts_padding else count)


cdef Box region_of(const PoolPlan* plan, const Box* outputs) noexcept nogil:
    """The inputs that a box of outputs sees."""
    cdef Box region
    cdef const Axis* along
    cdef Size first, stop
    cdef int axis
    for axis in range(AXES):
        along, first, stop = &plan.axes[axis], outputs.start[axis], outputs.start[axis] + outputs.count[axis]
        if plan.adaptive:
            first, stop = first * along.input // along.output, divide_up(stop * along.input, along.output)
        else:
            first = max(first * along.stride - along.before, 0)
            stop = min((stop - 1) * along.stride - along.before + (along.kernel - 1) * along.dilation + 1, along.input)
        region.start[axis], region.count[axis] = first, stop - first
    return region


cdef Box outputs_seeing(const PoolPlan* plan, const Box* region) noexcept nogil:
    cdef Box outputs
    cdef const Axis* along
    cdef Size first, stop
    cdef int axis
    for axis in range(AXES):
        along, first, stop = &plan.axes[axis], region.start[axis], region.start[axis] + region.count[axis]
        if plan.adaptive:
            first, stop = first * along.output // along.input, divide_up(stop * along.output, along.input)
        else:
            first = max(
                floor_divide(first + along.before - (along.kernel - 1) * along.dilation - 1, along.stride) + 1, 0
            )
            stop = min((stop - 1 + along.before) // along.stride + 1, along.output)
        outputs.start[axis], outputs.count[axis] = first, max(stop - first, 0)
    return outputs


cdef View open_view(
    const Tensor* tensor, const Size* corner, const Box* box, Size first_channel, Size channels, real* patch,
    bint loading,
) noexcept nogil:
    """The box in place if its channels are adjacent, and otherwise in `patch`."""
    cdef View view
    view.data = tensor.data + offset_of(box.start, tensor.step) - offset_of(corner, tensor.step)
    view.data += first_channel * tensor.channel_step
    view.start = box.start
    view.step = tensor.step
    if tensor.channel_step != 1 and channels > 1:
        dense_steps(box.count, whole_vectors(channels), view.step)
        if loading:
            move_view(tensor, view.data, box, channels, patch, view.step, True)
        view.data = patch
    return view


cdef void move_view(
    const Tensor* tensor, real* array, const Box* box, Size channels, real* patch, const Size* step, bint loading,
) noexcept nogil:
    cdef Copy copy
    cdef int axis
    copy.rank = 0
    for axis in range(AXES):
        add_axis(&copy, box.count[axis], tensor.step[axis], step[axis])
    add_axis(&copy, channels, tensor.channel_step, 1)
    copy_between(array, patch, copy, loading)


cdef void close_view(
    const Tensor* tensor, const Size* corner, const Box* box, Size first_channel, Size channels, const View* view,
) noexcept nogil:
    cdef real* array = tensor.data + offset_of(box.start, tensor.step) - offset_of(corner, tensor.step)
    array += first_channel * tensor.channel_step
    if view.data != array:
        move_view(tensor, array, box, channels, view.data, view.step, False)


cdef inline vec larger(vec best, vec value) noexcept nogil:
    return if_equal(value, value, maximum(value, best), value)


cdef inline void reduce_window(
    const real* data, const Cells* cells, int lanes, vec* results, vec* places, Reduction reduction, int vectors,
) noexcept nogil:
    """`places` gets the flat index of the largest cell, counted from the window's first, as the bits of an integer."""
    cdef Size z, y, x
    cdef const real* row
    cdef vec value, place
    cdef int index
    for index in range(vectors):
        results[index], places[index] = splat(0 if reduction == AVERAGE else -INFINITY), splat(0)
    for z in range(cells.count[1]):
        for y in range(cells.count[2]):
            row = data + z * cells.step[1] + y * cells.step[2]
            for x in range(cells.count[X]):
                place = splat_bits(z * cells.index_step[1] + y * cells.index_step[2] + x * cells.index_step[X])
                for index in range(vectors):
                    value = load_part(row + x * cells.step[X] + index * LANES, lanes)
                    if reduction == LARGEST_WITH_INDEX:
                        places[index] = if_equal(
                            value, value, if_greater(value, results[index], place, places[index]), place
                        )
                    results[index] = results[index] + value if reduction == AVERAGE else larger(results[index], value)


cdef inline void spread_window(
    real* data, const Cells* cells, Size first_index, int lanes, const vec* gradients, const vec* places,
    Reduction reduction, int vectors,
) noexcept nogil:
    """Add an output's gradient to the cells that it came from. `first_index` is the place of the first of `cells`."""
    cdef Size z, y, x
    cdef real* cell
    cdef vec value, place
    cdef int index
    for z in range(cells.count[1]):
        for y in range(cells.count[2]):
            for x in range(cells.count[X]):
                cell = data + z * cells.step[1] + y * cells.step[2] + x * cells.step[X]
                place = splat_bits(
                    first_index + z * cells.index_step[1] + y * cells.index_step[2] + x * cells.index_step[X]
                )
                for index in range(vectors):
                    value = load_part(cell + index * LANES, lanes)
                    if reduction == AVERAGE:
                        value += gradients[index]
                    else:
                        value = if_same_bits(place, places[index], value + gradients[index], value)
                    store_part(cell + index * LANES, value, lanes)


# All that a task knows of one output.
ctypedef struct Pixel:
    const real* input
    real* output
    real divisor
    Cells cells
    long long* indices
    Size first_index
    real* gradient  # at the first cell that belongs to the task
    Cells owned
    Size first_owned_index


cdef inline void pool_vectors(
    const Pool* pool, const Pixel* pixel, Size channel, int lanes, Reduction reduction, int vectors, bint backward,
) noexcept nogil:
    cdef vec results[TOGETHER]
    cdef vec places[TOGETHER]
    cdef lane_integer found[LANES]
    cdef long long* indices
    cdef int index, lane
    if not (backward and reduction == AVERAGE):
        reduce_window(pixel.input + channel, &pixel.cells, lanes, results, places, reduction, vectors)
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


cdef inline Window part_inside(Window window, Size dilation, Size start, Size count) noexcept nogil:
    cdef Size skipped
    if window.first < start:
        skipped = divide_up(start - window.first, dilation)
        window.first, window.count = window.first + skipped * dilation, window.count - skipped
    if window.first + (window.count - 1) * dilation >= start + count:
        window.count = floor_divide(start + count - 1 - window.first, dilation) + 1
    return window


cdef inline void pool_box(
    const Pool* pool, const Box* box, const Box* owned, const View* input, const View* output, const View* gradient,
    Size first_channel, Size channels, Reduction reduction, bint backward,
) noexcept nogil:
    """Visit a box of outputs. A gradient goes only to the `owned` inputs, so no two tasks write the same cell."""
    cdef PoolPlan plan = pool.plan
    cdef Size position[AXES]
    cdef Size flat_step[AXES]
    cdef Size x, channel, at, counted, input_offset, gradient_offset, index, owned_index, index_offset
    cdef Window window, inside
    cdef Pixel pixel
    cdef int axis
    position[:] = [0, 0, 0, 0]
    flat_step[:] = [0, plan.axes[2].input * plan.axes[X].input, plan.axes[X].input, 1]
    for axis in range(AXES):
        pixel.cells.step[axis] = plan.axes[axis].dilation * input.step[axis]
        pixel.owned.step[axis] = plan.axes[axis].dilation * gradient.step[axis]
        pixel.cells.index_step[axis] = pixel.owned.index_step[axis] = plan.axes[axis].dilation * flat_step[axis]
    while True:
        counted, input_offset, gradient_offset, index, owned_index = 1, 0, 0, 0, 0
        index_offset = first_channel * pool.index_channel_step + (box.start[X] - pool.origin[X]) * pool.index_step[X]
        for axis in range(X):
            at = box.start[axis] + position[axis]
            window = window_at(&plan, axis, at)
            inside = part_inside(
                window, plan.axes[axis].dilation, owned.start[axis], owned.count[axis]
            ) if backward else window
            pixel.cells.count[axis], pixel.owned.count[axis] = window.count, inside.count
            counted *= window.counted
            input_offset += (window.first - input.start[axis]) * input.step[axis]
            gradient_offset += (inside.first - gradient.start[axis]) * gradient.step[axis]
            index += window.first * flat_step[axis]
            owned_index += (inside.first - window.first) * flat_step[axis]
            index_offset += (at - pool.origin[axis]) * pool.index_step[axis]
        for x in range(box.count[X]):
            window = window_at(&plan, X, box.start[X] + x)
            inside = part_inside(window, plan.axes[X].dilation, owned.start[X], owned.count[X]) if backward else window
            pixel.cells.count[X], pixel.owned.count[X] = window.count, inside.count
            pixel.divisor = plan.divisor if plan.divisor else counted * window.counted
            pixel.input = input.data + input_offset + (window.first - input.start[X]) * input.step[X]
            pixel.output = output.data + offset_of(position, output.step) + x * output.step[X]
            pixel.gradient = gradient.data + gradient_offset + (inside.first - gradient.start[X]) * gradient.step[X]
            pixel.first_index, pixel.first_owned_index = index + window.first, owned_index + inside.first - window.first
            if reduction == LARGEST_WITH_INDEX and not backward:
                pixel.indices = pool.indices + index_offset + x * pool.index_step[X]
            channel = 0
            while channel + TOGETHER * LANES <= channels:
                pool_vectors(pool, &pixel, channel, LANES, reduction, TOGETHER, backward)
                channel += TOGETHER * LANES
            if channel + 2 * LANES <= channels:
                pool_vectors(pool, &pixel, channel, LANES, reduction, 2, backward)
                channel += 2 * LANES
            while channel < channels:
                pool_vectors(pool, &pixel, channel, min(channels - channel, LANES), reduction, 1, backward)
                channel += LANES
        if not next_row(position, box.count):
            return


cdef inline Box task_box(
    const Pool* pool, const Tensor* tensor, Size index, Size* first_channel, Size* channels,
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
    cdef const Pool* pool = <const Pool*>shared
    cdef Size first, channels
    cdef Box box = task_box(pool, &pool.output, index, &first, &channels), region = region_of(&pool.plan, &box)
    cdef real* patch = <real*>worker.scratch
    cdef View output = open_view(&pool.output, pool.origin, &box, first, channels, patch, False)
    patch += volume(pool.plan.box) * whole_vectors(pool.plan.channels)
    cdef View input = open_view(&pool.input, pool.corner, &region, first, channels, patch, True)
    if pool.plan.averages:
        pool_box(pool, &box, &region, &input, &output, &input, first, channels, AVERAGE, False)
    elif pool.indices:
        pool_box(pool, &box, &region, &input, &output, &input, first, channels, LARGEST_WITH_INDEX, False)
    else:
        pool_box(pool, &box, &region, &input, &output, &input, first, channels, LARGEST, False)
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
    cdef const Pool* pool = <const Pool*>shared
    cdef Size first, channels
    cdef Box owned = task_box(pool, &pool.gradient, index, &first, &channels), box = outputs_seeing(&pool.plan, &owned)
    cdef Box region = region_of(&pool.plan, &box)
    cdef real* patch = <real*>worker.scratch
    cdef View gradient = open_view(&pool.gradient, pool.corner, &owned, first, channels, patch, False), input, output
    clear(&gradient, &owned, channels)
    if volume(box.count):
        output = open_view(&pool.output, pool.origin, &box, first, channels, patch + patch_size(&pool.plan), True)
        if pool.plan.averages:
            pool_box(pool, &box, &owned, &gradient, &output, &gradient, first, channels, AVERAGE, True)
        else:
            input = open_view(
                &pool.input, pool.corner, &region, first, channels, patch + 2 * patch_size(&pool.plan), True
            )
            pool_box(pool, &box, &owned, &input, &output, &gradient, first, channels, LARGEST_WITH_INDEX, True)
    close_view(&pool.gradient, pool.corner, &owned, first, channels, &gradient)


cdef void scatter_task(const void* shared, Size index, Worker* worker) noexcept nogil:
    """A max pool's gradient from given indices, for whole images. The gradient's positions are evenly spaced."""
    cdef const Pool* pool = <const Pool*>shared
    cdef const Tensor* gradient = &pool.gradient
    cdef Size first, channels, channel, x, cells = volume(gradient.size) // gradient.size[0]
    cdef Box image = task_box(pool, gradient, index, &first, &channels)
    cdef real* target = gradient.data + image.start[0] * gradient.step[0] + first * gradient.channel_step
    cdef const real* source
    cdef const long long* indices
    cdef long long cell
    cdef Size position[AXES]
    cdef Copy copy
    copy.rank = 0
    add_axis(&copy, cells, 0, gradient.step[X])
    add_axis(&copy, channels, 0, gradient.channel_step)
    if pool.clears:
        fill_zeros(target, copy)
    position[:] = [image.start[0], 0, 0, 0]
    while position[0] == image.start[0]:
        source = pool.output.data + offset_of(position, pool.output.step) + first * pool.output.channel_step
        indices = pool.indices + offset_of(position, pool.index_step) + first * pool.index_channel_step
        for x in range(pool.output.size[X]):
            for channel in range(channels):
                cell = indices[x * pool.index_step[X] + channel * pool.index_channel_step]
                # Python has checked them, but another thread could have changed them since.
                if 0 <= cell < cells:
                    target[cell * gradient.step[X] + channel * gradient.channel_step] += source[
                        x * pool.output.step[X] + channel * pool.output.channel_step
                    ]
        if not next_row(position, pool.output.size):
            return

# Pooling with a row along the vectors, for planar arrays and for few channels: first down the windows' rows, and then
# along them.
# Builds on channels.pxi and windows.pxi.

from libc.math cimport INFINITY

from fastconv._core.parallel cimport Worker
from fastconv._native.base.simd cimport (
    LANES, divide_up, lane_integer, load, load_part, permute, prefetch, real, splat, store_part, vec, whole_vectors,
)
from fastconv._native.base.tensor cimport AXES, X, Axis, Box, Size, next_row, offset_of, volume
from fastconv._native.pool.plan cimport PoolJob, PoolPlan, ClippedWindow


cdef inline Size span_of(const Axis* along, Size outputs) noexcept nogil:
    return (outputs - 1) * along.stride + (along.kernel - 1) * along.dilation + 1


cdef inline Size row_pitch(const PoolJob* pool, Size outputs) noexcept nogil:
    """Room for the padded elements that so many outputs see, and for the last vector to run over."""
    return whole_vectors(span_of(&pool.plan.axes[X], outputs) * pool.input.step[X] + 2 * LANES)


# One row of outputs, which is the same in every plane of a task.
ctypedef struct PoolRow:
    Size source
    Size target
    Size depth
    Size height
    real counted

# What the rows of a task share. Counts and steps are in numbers.
ctypedef struct PoolBand:
    const PoolRow* rows
    Size count
    bint in_place
    real* patch
    Size pitch
    Size margin  # of padding before a row of the patch
    Size inputs  # in a row
    Size outputs
    Size depth_step
    Size height_step
    Size ahead
    Size tap_step
    Size per_vector  # outputs that one vector of the patch gives
    Size stride
    const real* counted
    real divisor
    lane_integer order[LANES]


cdef inline vec combine(vec result, vec value, bint averages) noexcept nogil:
    return result + value if averages else larger(result, value)


cdef inline void reduce_down(
    const PoolBand* band, const real* source, Size depth, Size height, real* target, bint averages,
) noexcept nogil:
    # The hardware does not see a stream in loads that alternate between rows.
    cdef const real* ahead = source + (depth - 1) * band.depth_step + height * band.height_step + band.ahead
    cdef Size z, y, x = 0
    cdef vec result
    cdef int lanes = min(band.inputs, LANES)
    while x < band.inputs:
        x = min(x, band.inputs - lanes)  # the last vector overlaps the one before, since masked stores can be slow
        result = load_part(source + x, lanes)
        for z in range(depth):
            for y in range(z == 0, height):
                result = combine(
                    result, load_part(source + z * band.depth_step + y * band.height_step + x, lanes), averages
                )
        prefetch(ahead + x)
        prefetch(ahead + x - band.height_step)
        store_part(target + x, result, lanes)
        x += LANES


cdef inline void reduce_along(
    const PoolBand* shared, const real* source, real* plane, Size taps, bint averages, bint in_place,
) noexcept nogil:
    """Read the patch, or else the `source` of windows that have one row and no padding."""
    cdef PoolBand band = shared[0]  # or each store would have its fields read again
    cdef const real* elements
    cdef Size row, tap, x, left
    cdef vec result
    for row in range(band.count):
        elements, x = source + band.rows[row].source if in_place else band.patch + row * band.pitch, 0
        left = band.inputs
        while x < band.outputs:
            if not in_place or left >= LANES + taps * band.tap_step:
                result = load(elements)
                for tap in range(1, taps):
                    result = combine(result, load(elements + tap * band.tap_step), averages)
            else:
                result = load_part(elements, min(left, LANES))
                for tap in range(1, taps):
                    result = combine(
                        result, load_part(elements + tap * band.tap_step, min(left - tap * band.tap_step, LANES)),
                        averages,
                    )
            if band.stride > 1:
                result = permute(result, band.order)
            if averages and band.divisor:
                result /= splat(band.divisor)
            elif averages:
                result /= load(band.counted + x) * splat(band.rows[row].counted)
            # The next store overwrites the spare lanes.
            store_part(plane + band.rows[row].target + x, result, min(band.outputs - x, LANES))
            x += band.per_vector
            elements += band.per_vector * band.stride
            left -= band.per_vector * band.stride


cdef inline void reduce_rows(
    const PoolBand* band, const real* source, real* plane, Size taps, bint averages, bint in_place,
) noexcept nogil:
    if taps == 2:
        reduce_along(band, source, plane, 2, averages, in_place)
    elif taps == 3:
        reduce_along(band, source, plane, 3, averages, in_place)
    elif taps == 4:
        reduce_along(band, source, plane, 4, averages, in_place)
    else:
        reduce_along(band, source, plane, taps, averages, in_place)


cdef inline void pool_plane(
    const PoolBand* band, const real* source, real* target, Size taps, bint averages,
) noexcept nogil:
    """The commonest windows get loops that unroll."""
    cdef const PoolRow* row
    cdef real* reduced
    cdef Size index
    if band.in_place:
        reduce_rows(band, source, target, taps, averages, True)
        return
    for index in range(band.count):
        row, reduced = &band.rows[index], band.patch + index * band.pitch + band.margin
        if row.depth == 1 and row.height == 2:
            reduce_down(band, source + row.source, 1, 2, reduced, averages)
        elif row.depth == 1 and row.height == 3:
            reduce_down(band, source + row.source, 1, 3, reduced, averages)
        else:
            reduce_down(band, source + row.source, row.depth, row.height, reduced, averages)
    reduce_rows(band, NULL, target, taps, averages, False)


cdef void list_rows(const PoolJob* pool, const Box* box, Size first_element, PoolRow* rows) noexcept nogil:
    cdef Size position[AXES]
    cdef ClippedWindow depth, height
    position[:] = [0, 0, 0, 0]
    while True:
        depth = window_at(&pool.plan, 1, box.start[1] + position[1])
        height = window_at(&pool.plan, 2, box.start[2] + position[2])
        rows.source = (box.start[0] + position[0]) * pool.input.step[0] + depth.first * pool.input.step[1]
        rows.source += height.first * pool.input.step[2] + first_element * pool.input.step[X]
        rows.target = offset_of(position, pool.output.step) + offset_of(box.start, pool.output.step)
        rows.depth, rows.height, rows.counted = depth.count, height.count, <double>depth.counted * height.counted
        rows += 1
        if not next_row(position, box.count):
            return


cdef inline void fill_row(real* row, Size start, Size stop, real value) noexcept nogil:
    cdef Size x
    for x in range(start, stop):
        row[x] = value


cdef void count_elements(const PoolPlan* plan, const Box* box, Size pixel_size, real* counted) noexcept nogil:
    """How many elements along the row go into each output's average. Only those at the ends have fewer than all."""
    cdef Size outputs = box.count[X], index, x, count
    cdef int end
    fill_row(counted, 0, outputs * pixel_size + LANES, plan.axes[X].kernel)
    for end in range(2):
        for index in range(outputs):
            x = outputs - 1 - index if end else index
            count = window_at(plan, X, box.start[X] + x).counted
            if count == plan.axes[X].kernel:
                break
            fill_row(counted, x * pixel_size, (x + 1) * pixel_size, count)


cdef inline void pool_rows(const PoolJob* pool, Size index, Worker* worker, bint averages) noexcept nogil:
    cdef const PoolPlan* plan = &pool.plan
    cdef const Axis* along = &plan.axes[X]
    cdef Size first, channels, channel, x, most_rows = volume(plan.box) // plan.box[X]
    cdef Box box = task_box(pool, &pool.output, index, &first, &channels), region = region_of(plan, &box)
    # Channels-last data has one row for all channels; planar data has a row for each.
    cdef Size pixel_size = pool.input.step[X]
    cdef PoolBand band
    band.count, band.pitch = volume(box.count) // box.count[X], row_pitch(pool, plan.box[X])
    band.patch = <real*>worker.scratch
    cdef real* counted = band.patch + most_rows * band.pitch
    band.counted, band.rows, band.divisor = counted, <PoolRow*>(counted + band.pitch), plan.divisor
    band.margin = (region.start[X] - box.start[X] * along.stride + along.before) * pixel_size
    band.inputs, band.outputs = region.count[X] * pixel_size, box.count[X] * pixel_size
    band.depth_step = plan.axes[1].dilation * pool.input.step[1]
    band.height_step = plan.axes[2].dilation * pool.input.step[2]
    band.ahead = divide_up(1024, band.inputs) * band.height_step
    band.in_place = plan.axes[1].kernel == plan.axes[2].kernel == 1 and region.count[X] == span_of(along, box.count[X])
    band.tap_step, band.stride = along.dilation * pixel_size, along.stride
    band.per_vector = ((LANES - pixel_size) // (along.stride * pixel_size) + 1) * pixel_size
    for x in range(LANES):
        band.order[x] = (x // pixel_size * along.stride * pixel_size + x % pixel_size) % LANES
    list_rows(pool, &box, region.start[X], <PoolRow*>band.rows)
    # Boxes whose rows are clipped alike share their padding and their divisors.
    cdef Size form = (band.margin << 40) + (band.inputs << 20) + band.outputs
    if worker.holds != form:
        worker.holds = form
        for x in range(most_rows):
            fill_row(band.patch + x * band.pitch, 0, band.margin, 0 if averages else -INFINITY)
            fill_row(band.patch + x * band.pitch, band.margin + band.inputs, band.pitch, 0 if averages else -INFINITY)
        if averages:
            count_elements(plan, &box, pixel_size, counted)
    for channel in range(first, first + channels // pixel_size):
        pool_plane(
            &band, pool.input.data + channel * pool.input.channel_step - offset_of(pool.corner, pool.input.step),
            pool.output.data + channel * pool.output.channel_step - offset_of(pool.origin, pool.output.step),
            along.kernel, averages,
        )


cdef void pool_rows_task(const void* shared, Size index, Worker* worker) noexcept nogil:
    if (<const PoolJob*>shared).plan.averages:
        pool_rows(<const PoolJob*>shared, index, worker, True)
    else:
        pool_rows(<const PoolJob*>shared, index, worker, False)


cdef Size rows_scratch(const PoolJob* pool) noexcept nogil:
    cdef Size rows = volume(pool.plan.box) // pool.plan.box[X]
    return (rows + 1) * row_pitch(pool, pool.plan.box[X]) + rows * sizeof(PoolRow) // sizeof(real)

# Pooling with a row along the vectors, for planar arrays and for few channels: first down the windows' rows, and then
# along them.

from libc.math cimport INFINITY

from fastconv._native.simd cimport (
    LANES, divide_up, lane_integer, load, load_part, permute, prefetch, real, splat, store_part, vec, whole_vectors,
)
from fastconv._native.tensor cimport AXES, X, Axis, Box, Size, next_row, offset_of, volume
from fastconv._parallel cimport Worker


cdef inline Size row_pitch(const Pool* pool, Size outputs) noexcept nogil:
    """Room for the padded cells that so many outputs see, and for the last vector to run over."""
    cdef const Axis* along = &pool.plan.axes[X]
    cdef Size span = (outputs - 1) * along.stride + (along.kernel - 1) * along.dilation + 1
    return whole_vectors(span * pool.input.step[X] + 2 * LANES)


cdef inline void reduce_down(
    const real* source, Window depth, Size depth_step, Window height, Size height_step, Size count, real* target,
    bint averages,
) noexcept nogil:
    # The hardware does not see a stream in loads that alternate between rows.
    cdef Size z, y, x = 0, ahead = (depth.count - 1) * depth_step + (
        height.count + divide_up(1024, count)
    ) * height_step
    cdef vec result, value
    cdef int lanes
    while x < count:
        lanes = min(count - x, LANES)
        result = splat(0 if averages else -INFINITY)
        for z in range(depth.count):
            for y in range(height.count):
                value = load_part(source + z * depth_step + y * height_step + x, lanes)
                result = result + value if averages else larger(result, value)
        prefetch(source + ahead + x)
        prefetch(source + ahead + x - height_step)
        store_part(target + x, result, lanes)
        x += LANES


cdef inline void pool_rows(const Pool* pool, Size index, Worker* worker, bint averages) noexcept nogil:
    cdef PoolPlan plan = pool.plan
    cdef const Axis* along = &plan.axes[X]
    cdef Size first, channels, channel, x, tap, lane, rows
    cdef Box box = task_box(pool, &pool.output, index, &first, &channels), region = region_of(&plan, &box)
    # Interleaved channels share a row; planar ones have a row each.
    cdef Size cell = pool.input.step[X], planes = channels // cell, pitch = row_pitch(pool, plan.box[X])
    cdef Size per_vector = (LANES - cell) // (along.stride * cell) + 1, tap_step = along.dilation * cell
    cdef Size margin = (
        region.start[X] - box.start[X] * along.stride + along.before
    ) * cell, width = box.count[X] * cell
    cdef real* counted = <real*>worker.scratch
    cdef real* row_counts = counted + whole_vectors(plan.box[X] * cell) + LANES
    cdef real* patch = row_counts + whole_vectors(volume(plan.box) // plan.box[X])
    cdef const real* source
    cdef real* target
    cdef real* row
    cdef lane_integer order[LANES]
    cdef Size position[AXES]
    cdef Window depth, height
    cdef vec result
    for lane in range(LANES):
        order[lane] = (lane // cell * along.stride * cell + lane % cell) % LANES
    if worker.holds != box.start[X]:
        worker.holds = box.start[X]
        for x in range(volume(plan.box) // plan.box[X] * pitch):
            patch[x] = 0 if averages else -INFINITY
        for x in range(width + LANES):
            counted[x] = window_at(&plan, X, box.start[X] + x // cell).counted if x < width else 1
    for channel in range(first, first + planes):
        position[:] = [0, 0, 0, 0]
        rows = 0
        while True:
            depth = window_at(&plan, 1, box.start[1] + position[1])
            height = window_at(&plan, 2, box.start[2] + position[2])
            source = (
                pool.input.data + channel * pool.input.channel_step - offset_of(pool.corner, pool.input.step)
                + (box.start[0] + position[0]) * pool.input.step[0] + depth.first * pool.input.step[1]
                + height.first * pool.input.step[2] + region.start[X] * cell
            )
            reduce_down(
                source, depth, plan.axes[1].dilation * pool.input.step[1], height,
                plan.axes[2].dilation * pool.input.step[2], region.count[X] * cell, patch + rows * pitch + margin,
                averages,
            )
            row_counts[rows] = <double>depth.counted * height.counted
            rows += 1
            if not next_row(position, box.count):
                break
        for rows in range(rows):
            row = patch + rows * pitch
            target = (
                pool.output.data + channel * pool.output.channel_step + offset_of(position, pool.output.step)
                + offset_of(box.start, pool.output.step) - offset_of(pool.origin, pool.output.step)
            )
            x = 0
            while x < width:
                result = load(row)
                for tap in range(1, along.kernel):
                    result = result + load(row + tap * tap_step) if averages else larger(
                        result, load(row + tap * tap_step)
                    )
                result = permute(result, order)
                if averages:
                    result /= splat(plan.divisor) if plan.divisor else load(counted + x) * splat(row_counts[rows])
                store_part(target + x, result, min(width - x, per_vector * cell))
                x += per_vector * cell
                row += per_vector * along.stride * cell
            next_row(position, box.count)


cdef void pool_rows_task(const void* shared, Size index, Worker* worker) noexcept nogil:
    if (<const Pool*>shared).plan.averages:
        pool_rows(<const Pool*>shared, index, worker, True)
    else:
        pool_rows(<const Pool*>shared, index, worker, False)


cdef Size rows_scratch(const Pool* pool) noexcept nogil:
    cdef Size rows = volume(pool.plan.box) // pool.plan.box[X]
    return (rows + 1) * row_pitch(pool, pool.plan.box[X]) + whole_vectors(rows)

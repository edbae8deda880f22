# Long sums of each channel, in double precision: the bias's gradient, and averages of large windows.

from libc.string cimport memcpy, memset

from fastconv._native.simd cimport LANES, divide_up, lane_sum, load_part, real, splat, store, vec
from fastconv._native.tensor cimport AXES, X, Box, Size, Tensor, box_at, box_count, next_row, offset_of, volume
from fastconv._parallel cimport Worker

cdef enum:
    SUMMED_CHANNELS = 2048  # in a task

ctypedef struct ChannelSums:
    Tensor tensor
    Size box[AXES]
    Size partitions
    double* totals  # for each partition and channel


cdef inline vec add_lines(const real* data, Size count, Size step, int lanes) noexcept nogil:
    cdef vec even = splat(0), odd = splat(0)
    cdef Size index
    for index in range(count // 2):
        even += load_part(data + 2 * index * step, lanes)
        odd += load_part(data + (2 * index + 1) * step, lanes)
    if count % 2:
        even += load_part(data + (count - 1) * step, lanes)
    return even + odd


cdef inline Size stretch_length(const Tensor* tensor, Size channels) noexcept nogil:
    """How much of a row is short enough to sum in the working precision, and to stay in the cache."""
    return 128 * LANES if tensor.step[X] == 1 else max(16, min(128, 4096 // channels))


cdef void add_stretch(const Tensor* tensor, const real* row, Size width, Size channels, double* totals) noexcept nogil:
    cdef real sums[LANES]
    cdef Size channel = 0, index, whole = width // LANES
    cdef int lanes
    while channel < channels:
        lanes = 1
        if tensor.step[X] == 1:
            sums[0] = lane_sum(add_lines(row, whole, LANES, LANES) + load_part(row + whole * LANES, width % LANES))
        else:
            lanes = min(channels - channel, LANES) if tensor.channel_step == 1 else 1
            store(sums, add_lines(row, width, tensor.step[X], lanes))
        for index in range(lanes):
            totals[channel + index] += sums[index]
        channel += lanes
        row += lanes * tensor.channel_step


cdef void add_box(const Tensor* tensor, const real* first, Box box, Size channels, double* totals) noexcept nogil:
    cdef Size position[AXES]
    cdef Size length = stretch_length(tensor, channels), x
    cdef int axis
    position[:] = [0, 0, 0, 0]
    for axis in range(X - 1, -1, -1):
        if tensor.step[axis] == box.count[X] * tensor.step[X]:
            box.count[X], box.count[axis] = box.count[X] * box.count[axis], 1
    while True:
        for x in range(divide_up(box.count[X], length)):
            position[X] = x * length
            add_stretch(
                tensor, first + offset_of(position, tensor.step), min(length, box.count[X] - x * length), channels,
                totals,
            )
        if not next_row(position, box.count):
            return


cdef void channel_sums_task(const void* shared, Size index, Worker* worker) noexcept nogil:
    cdef const ChannelSums* job = <const ChannelSums*>shared
    cdef const Tensor* tensor = &job.tensor
    cdef Size boxes = box_count(tensor.size, job.box), partition = index % job.partitions, box_index
    cdef Size first = index // job.partitions * SUMMED_CHANNELS
    cdef Size channels = min(tensor.channels - first, <Size>SUMMED_CHANNELS)
    cdef double* totals = <double*>worker.scratch
    cdef Box box
    memset(totals, 0, channels * sizeof(double))
    for box_index in range(boxes * partition // job.partitions, boxes * (partition + 1) // job.partitions):
        box = box_at(tensor.size, job.box, box_index)
        add_box(
            tensor, tensor.data + offset_of(box.start, tensor.step) + first * tensor.channel_step, box, channels,
            totals,
        )
    memcpy(job.totals + partition * tensor.channels + first, totals, channels * sizeof(double))


cdef void large_average_task(const void* shared, Size index, Worker* worker) noexcept nogil:
    cdef const Pool* pool = <const Pool*>shared
    cdef const Tensor* input = &pool.input
    cdef const Tensor* output = &pool.output
    cdef double* totals = <double*>worker.scratch
    cdef Size first, channels, channel, position
    cdef double counted
    cdef Box box = task_box(pool, output, index, &first, &channels), cells, one
    cdef const real* source = input.data + first * input.channel_step - offset_of(pool.corner, input.step)
    cdef real* target = output.data + first * output.channel_step - offset_of(pool.origin, output.step)
    cdef Window window
    cdef int axis
    for position in range(volume(box.count)):
        one, counted = box_at(box.count, [1, 1, 1, 1], position), 1
        for axis in range(AXES):
            one.start[axis] += box.start[axis]
            window = window_at(&pool.plan, axis, one.start[axis])
            cells.start[axis], cells.count[axis], counted = window.first, window.count, counted * window.counted
        memset(totals, 0, channels * sizeof(double))
        add_box(input, source + offset_of(cells.start, input.step), cells, channels, totals)
        for channel in range(channels):
            target[offset_of(one.start, output.step) + channel * output.channel_step] = totals[channel] / (
                pool.plan.divisor if pool.plan.divisor else counted
            )

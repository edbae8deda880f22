# Long sums of each channel, in double precision: the bias's gradient, and averages of large windows.

from libc.string cimport memcpy, memset

from fastconv._core.parallel cimport Worker
from fastconv._native.base.simd cimport LANES, divide_up, lane_sum, load_part, real, splat, store, vec
from fastconv._native.base.tensor cimport AXES, X, Box, Size, Tensor, box_at, box_count, next_row, offset_of, volume

cdef enum:
    SUMMED_CHANNELS = 2048  # in a task
    MOST_UNHALVED = 1 << 13  # positions
    MOST_HALVINGS = 64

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


cdef inline Size stretch_length(const Tensor* tensor) noexcept nogil:
    """How much of a row is short enough to sum in the working precision, and to stay in the cache."""
    return 128 * LANES if tensor.step[X] == 1 else max(16, min(128, 4096 // tensor.channels))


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


cdef double sum_short_rows(const real* first, const Size* count, const Size* step) noexcept nogil:
    """One channel of one image. Several contiguous rows share the cost of summing a vector's lanes."""
    cdef Size z, y, whole = count[X] // LANES, terms = 0
    cdef const real* row
    cdef vec sums = splat(0)
    cdef double total = 0
    for z in range(count[1]):
        for y in range(count[2]):
            row = first + z * step[1] + y * step[2]
            sums += add_lines(row, whole, LANES, LANES) + load_part(row + whole * LANES, count[X] % LANES)
            terms += 1
            if terms == 32:
                total += lane_sum(sums)  # in a tuple, Cython would hold this sum in a `real`
                sums, terms = splat(0), 0
    return total + lane_sum(sums)


cdef void add_box(const Tensor* tensor, const real* first, Box box, Size channels, double* totals) noexcept nogil:
    cdef Size position[AXES]
    cdef Size length = stretch_length(tensor), x, image, channel
    cdef int axis
    position[:] = [0, 0, 0, 0]
    for axis in range(X - 1, -1, -1):
        if tensor.step[axis] == box.count[X] * tensor.step[X]:
            box.count[X], box.count[axis] = box.count[X] * box.count[axis], 1
    if tensor.step[X] == 1 and box.count[X] <= length:
        for image in range(box.count[0]):
            for channel in range(channels):
                totals[channel] += sum_short_rows(
                    first + image * tensor.step[0] + channel * tensor.channel_step, box.count, tensor.step
                )
        return
    while True:
        for x in range(divide_up(box.count[X], length)):
            position[X] = x * length
            add_stretch(
                tensor, first + offset_of(position, tensor.step), min(length, box.count[X] - x * length), channels,
                totals,
            )
        if not next_row(position, box.count):
            return


cdef inline bint is_halved(Size positions) noexcept nogil:
    """Totals in double precision are no wider than float64 data, so its long sums are made pairwise."""
    return sizeof(real) == sizeof(double) and positions > MOST_UNHALVED


cdef void sum_box(const Tensor* tensor, const real* first, Box box, Size channels, double* totals) noexcept nogil:
    """`totals` has room for the channels once more for each halving."""
    cdef Size channel, length
    cdef int axis = 0
    if not is_halved(volume(box.count)):
        for channel in range(channels):
            totals[channel] = 0
        add_box(tensor, first, box, channels, totals)
        return
    while box.count[axis] == 1:
        axis += 1
    length = box.count[axis]
    box.count[axis] = length - length // 2
    sum_box(tensor, first, box, channels, totals)
    first += box.count[axis] * tensor.step[axis]
    box.count[axis] = length // 2
    sum_box(tensor, first, box, channels, totals + channels)
    for channel in range(channels):
        totals[channel] += totals[channels + channel]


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

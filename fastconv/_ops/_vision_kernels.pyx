"""Sampling a map at arbitrary points, and suppressing boxes that overlap better ones."""

from libc.math cimport fabs, floor, fmod, rint

from fastconv._core.parallel cimport Round, Worker, is_stopped, run_rounds, run_tasks
from fastconv._core.shared cimport CONSTANT, EDGE, REFLECT, SYMMETRIC, Border, source_index
from fastconv._native.base.simd cimport (
    LANES, divide_up, if_greater, lanes_at_least, load, load_part, maximum, minimum, real, splat, store_part, vec,
    whole_vectors,
)
from fastconv._native.base.tensor cimport AXES, Size, Tensor, as_tensor, offset_of, volume

cdef enum:
    MOST_AXIS_TAPS = 4
    MOST_TAPS = 64
    TASK_POINTS = 256
    BOX_FIELDS = 5  # two corners and the area

cdef double FARTHEST = 1e15  # a coordinate that still fits an integer
cdef double CUBIC = -0.75

ctypedef struct Sampling:
    Tensor input
    Tensor grid  # its channels are the coordinates, the last axis first
    Tensor output
    int taps  # along each axis: 1 for the nearest element, 2 for linear and 4 for cubic interpolation
    Border border
    bint align_corners


cdef inline double cubic_weight(double distance) noexcept nogil:
    if distance <= 1:
        return (distance - 1) * ((CUBIC + 2) * distance * distance - distance - 1)
    return CUBIC * (distance - 1) * (distance - 2) * (distance - 2)


cdef inline int axis_taps(const Sampling* job, real place, int axis, Size* offsets, real* weights) noexcept nogil:
    """List the elements around a coordinate of -1 to 1, but for the zeros outside, and return their number."""
    cdef Size length = job.input.size[axis], first, index
    cdef real shifted = place + 1
    cdef real scaled = shifted * (length - job.align_corners)
    cdef double position = (scaled if job.align_corners else <real>(scaled - 1)) / 2, distance
    cdef double span = length - job.align_corners, edge = 0 if job.align_corners else 0.5
    cdef int tap, count = 0
    position = FARTHEST if position > FARTHEST else position if position > -FARTHEST else -FARTHEST
    if job.taps == 1 and (job.border == REFLECT or job.border == SYMMETRIC) and span:
        # A tie goes to the even element of the map, not of its mirror image.
        position = span - fabs(fmod(fabs(position + edge), 2 * span) - span) - edge
    first = <Size>rint(position) if job.taps == 1 else <Size>floor(position) + 1 - job.taps // 2
    for tap in range(job.taps):
        index, distance = source_index(first + tap, length, job.border), fabs(position - (first + tap))
        if index >= 0:
            offsets[count] = index * job.input.step[axis]
            weights[count] = 1 if job.taps == 1 else 1 - distance if job.taps == 2 else cubic_weight(distance)
            count += 1
    return count


cdef inline void sample_point(const Sampling* job, const Size* position) noexcept nogil:
    cdef Size offsets[MOST_TAPS]
    cdef real weights[MOST_TAPS]
    cdef Size own_offsets[MOST_AXIS_TAPS]
    cdef real own_weights[MOST_AXIS_TAPS]
    cdef const real* point = job.grid.data + offset_of(position, job.grid.step)
    cdef const real* source = job.input.data + position[0] * job.input.step[0]
    cdef real* out = job.output.data + offset_of(position, job.output.step)
    cdef Size channel = 0, channels = job.input.channels
    cdef int count = 1, own, axis, tap, other, lanes
    cdef real total
    cdef vec totals
    offsets[0], weights[0] = 0, 1
    for axis in range(job.grid.channels):
        own = axis_taps(job, point[axis * job.grid.channel_step], AXES - 1 - axis, own_offsets, own_weights)
        for tap in range(own - 1, -1, -1):
            for other in range(count):
                offsets[tap * count + other] = offsets[other] + own_offsets[tap]
                weights[tap * count + other] = weights[other] * own_weights[tap]
        count *= own
    if job.input.channel_step == 1 and job.output.channel_step == 1:
        while channel < channels:
            lanes, totals = min(channels - channel, LANES), splat(0)
            for tap in range(count):
                totals += splat(weights[tap]) * load_part(source + offsets[tap] + channel, lanes)
            store_part(out + channel, totals, lanes)
            channel += LANES
        return
    for channel in range(channels):
        total = 0
        for tap in range(count):
            total += weights[tap] * source[offsets[tap] + channel * job.input.channel_step]
        out[channel * job.output.channel_step] = total


cdef void sample_task(const void* shared, Size task, Worker* worker) noexcept nogil:
    cdef const Sampling* job = <const Sampling*>shared
    cdef Size position[AXES]
    cdef Size rest = task * TASK_POINTS, _
    cdef int axis
    for axis in range(AXES - 1, -1, -1):
        position[axis], rest = rest % job.output.size[axis], rest // job.output.size[axis]
    for _ in range(min(volume(job.output.size) - task * TASK_POINTS, TASK_POINTS)):
        sample_point(job, position)
        for axis in range(AXES - 1, -1, -1):
            position[axis] += 1
            if position[axis] < job.output.size[axis]:
                break
            position[axis] = 0


def sample(
    const real[:, :, :, :, :] input, const real[:, :, :, :, :] grid, real[:, :, :, :, :] output, int taps, str padding,
    bint align_corners, int threads,
):
    """As ONNX's GridSample, on views of (batch, channels, depth, height, width). None of them may be empty."""
    cdef Border mirror = REFLECT if align_corners else SYMMETRIC
    cdef Border border = CONSTANT if padding == "zeros" else EDGE if padding == "border" else mirror
    cdef Sampling job = Sampling(as_tensor(input), as_tensor(grid), as_tensor(output), taps, border, align_corners)
    with nogil:
        run_tasks(sample_task, &job, divide_up(volume(job.output.size), TASK_POINTS), 0, threads)


ctypedef struct Suppression:
    const real* boxes  # BOX_FIELDS numbers each, the best of each class first
    const Size* starts  # of each class, and the end
    unsigned char* kept
    Size most_kept
    real threshold


cdef inline bint overlaps(const real* box, const real* others, real threshold) noexcept nogil:
    """Whether a box overlaps too much with any of a vector of others, whose fields lie apart."""
    cdef vec zero = splat(0)
    cdef vec height = minimum(splat(box[2]), load(others + 2 * LANES)) - maximum(splat(box[0]), load(others))
    cdef vec width = minimum(splat(box[3]), load(others + 3 * LANES)) - maximum(splat(box[1]), load(others + LANES))
    cdef vec common = maximum(zero, height) * maximum(zero, width)
    cdef vec share = if_greater(common, zero, common / (splat(box[4]) + load(others + 4 * LANES) - common), zero)
    return lanes_at_least(if_greater(share, splat(threshold), splat(1), zero), splat(1)) != 0


cdef void suppress_task(const void* shared, Size task, Worker* worker) noexcept nogil:
    cdef const Suppression* job = <const Suppression*>shared
    cdef real* chosen = <real*>worker.scratch
    cdef const real* box
    cdef Size count = 0, index, block, field
    for index in range(job.starts[task], job.starts[task + 1]):
        if count == job.most_kept or is_stopped(worker, count):
            return
        box = job.boxes + index * BOX_FIELDS
        for block in range(divide_up(count, LANES)):
            if overlaps(box, chosen + block * BOX_FIELDS * LANES, job.threshold):
                break
        else:
            for field in range(BOX_FIELDS):
                # The lanes past the last box repeat it.
                block = (count // LANES * BOX_FIELDS + field) * LANES + count % LANES
                store_part(chosen + block, splat(box[field]), LANES - count % LANES)
            job.kept[index], count = True, count + 1


def suppress(
    const real[:, ::1] boxes, const Size[::1] starts, unsigned char[::1] kept, Size most_kept, real threshold,
    int threads,
):
    """In each run of boxes between two `starts`, mark those that overlap no earlier marked one by over `threshold`.

    A box is its lower corner, its upper corner and its area. There must be one, and `most_kept` at most as many.
    """
    cdef Suppression job = Suppression(&boxes[0, 0], &starts[0], &kept[0], most_kept, threshold)
    cdef size_t scratch_bytes = whole_vectors(most_kept) * BOX_FIELDS * sizeof(real)
    cdef Round rounds[2]
    # One class may take far longer than the caller's. An empty round makes it wait where it sees signals.
    rounds[:] = [Round(suppress_task, &job, starts.shape[0] - 1, NULL), Round(NULL, NULL, 0, NULL)]
    with nogil:
        run_rounds(rounds, 2, scratch_bytes, threads)

# Brings the arrays' next parts into the second-level cache while products run, so that copies and transforms, which
# have little arithmetic to hide behind, do not wait for memory.
# Builds on base/copy.pxi.

from fastconv._native.base.simd cimport LANES, TILE_ROWS, TILE_VECTORS, divide_up, prefetch_far, real
from fastconv._native.base.tensor cimport AXES, Axis, Box, Copy, Extent, Size, Tensor, byte_count

from fastconv._core import machine as _machine

cdef Size FEWEST_UNCACHED_BYTES = _machine.current_machine().cache_bytes
cdef Size SHARED_CACHE_BYTES = _machine.current_machine().shared_cache_bytes
cdef Size MOST_RESIDENT_BYTES = FEWEST_UNCACHED_BYTES // 4  # of weights that stay in the cache from task to task
cdef Size MOST_QUEUED_BYTES = SHARED_CACHE_BYTES // 16  # what the second-level cache cannot hold waits in the third

# `rows` times `planes` runs of `lines` cache lines.
ctypedef struct Prefetch:
    const char* start
    Size lines
    Extent rows
    Extent planes

ctypedef struct PrefetchQueue:
    Prefetch entries[2]
    int count
    Size lines  # in all
    Size pace  # lines to fetch beside each register tile
    Size line
    Size row
    Size plane


cdef inline void clear_queue(PrefetchQueue* queue) noexcept nogil:
    queue.count = queue.lines = queue.line = queue.row = queue.plane = 0


cdef void queue_box(
    PrefetchQueue* queue, const Tensor* tensor, const Axis* axes, const Box* box, Size first_channel, Size channels,
) noexcept nogil:
    """Add the pixels that a box of outputs sees, or without `axes` the box itself. The last entry is fetched first."""
    cdef const real* start = tensor.data + first_channel * tensor.channel_step
    cdef Prefetch* entry = &queue.entries[queue.count]
    cdef Size first, stop, lines
    cdef int axis, along = -1
    cdef Copy copy
    if byte_count(tensor) < FEWEST_UNCACHED_BYTES:
        return
    copy.rank = 0
    add_axis(&copy, channels, tensor.channel_step, tensor.channel_step)
    for axis in range(AXES):
        first, stop = box.start[axis], box.start[axis] + box.count[axis]
        if axes:
            first = first * axes[axis].stride - axes[axis].before
            stop = first + (box.count[axis] - 1) * axes[axis].stride + (axes[axis].kernel - 1) * axes[axis].dilation + 1
        first, stop = max(first, 0), min(stop, tensor.size[axis])
        if stop <= first:
            return
        start += first * tensor.step[axis]
        add_axis(&copy, stop - first, tensor.step[axis], tensor.step[axis])
    merge_axes(&copy)
    for axis in range(copy.rank):
        if copy.axes[axis].source_step == 1:
            along = axis
    if along < 0 or copy.rank > 3:
        return
    entry.start, entry.lines = <const char*>start, divide_up(take_axis(&copy, along).count * sizeof(real) + 32, 64)
    entry.rows = take_axis(&copy, copy.rank - 1)
    entry.planes = take_axis(&copy, copy.rank - 1)
    lines = entry.lines * entry.rows.count * entry.planes.count
    if (queue.lines + lines) * 64 <= MOST_QUEUED_BYTES:
        queue.lines += lines
        queue.count += 1


cdef inline void pace_queue(PrefetchQueue* queue, Size rows, Size columns, Size depth, Size products) noexcept nogil:
    """Pace the queue over so many products of this size, or drop it if those are too short to hide them."""
    queue.pace = divide_up(
        queue.lines, divide_up(rows, TILE_ROWS) * divide_up(columns, TILE_VECTORS * LANES) * products
    )
    if queue.pace > depth:
        queue.count = 0


cdef inline const char* take_run(PrefetchQueue* queue, Size* size) noexcept nogil:
    """If the only entry is one run of lines, leave it to the caller."""
    cdef Prefetch* entry = &queue.entries[0]
    if queue.count != 1 or entry.rows.count * entry.planes.count != 1:
        return NULL
    queue.count, size[0] = 0, 64 * entry.lines
    return entry.start


cdef void prefetch_next(PrefetchQueue* queue) noexcept nogil:
    cdef Size wanted = queue.pace, line, stop
    cdef const Prefetch* entry
    cdef const char* run
    while wanted and queue.count:
        entry = &queue.entries[queue.count - 1]
        run = entry.start + (
            queue.plane * entry.planes.source_step + queue.row * entry.rows.source_step
        ) * <Size>sizeof(real)
        stop = min(queue.line + wanted, entry.lines)
        for line in range(queue.line, stop):
            prefetch_far(run + 64 * line)
        wanted -= stop - queue.line
        queue.line = stop if stop < entry.lines else 0
        if not queue.line:
            queue.row = queue.row + 1 if queue.row + 1 < entry.rows.count else 0
            if not queue.row:
                queue.plane = queue.plane + 1 if queue.plane + 1 < entry.planes.count else 0
                queue.count -= not queue.plane

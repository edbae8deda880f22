# Brings the arrays' next parts into the second-level cache while products run, so that copies and transforms, which
# have little arithmetic to hide behind, do not wait for memory.
# Builds on base/copy.pxi.

from fastconv._native.base.simd cimport LANES, TILE_ROWS, TILE_VECTORS, divide_up, prefetch_far, real
from fastconv._native.base.tensor cimport AXES, Axis, Box, Copy, Extent, Size, Tensor, byte_count

cdef enum:
    MOST_WISHED_BYTES = 2 << 20  # what the second-level cache cannot hold waits in the third
    MOST_RESIDENT_BYTES = 256 << 10  # of weights that stay there from task to task
    FEWEST_UNCACHED_BYTES = 1 << 20

# `rows` times `planes` runs of `lines` cache lines.
ctypedef struct Wish:
    const char* start
    Size lines
    Extent rows
    Extent planes

ctypedef struct Wishes:
    Wish wishes[2]
    int count
    Size lines  # in all
    Size pace  # lines to fetch beside each register tile
    Size line
    Size row
    Size plane


cdef inline void clear_wishes(Wishes* wishes) noexcept nogil:
    wishes.count = wishes.lines = wishes.line = wishes.row = wishes.plane = 0


cdef void wish_for(
    Wishes* wishes, const Tensor* tensor, const Axis* axes, const Box* box, Size first_channel, Size channels,
) noexcept nogil:
    """Add the cells that a box of outputs sees, or without `axes` the box itself. The last wish is fetched first."""
    cdef const real* start = tensor.data + first_channel * tensor.channel_step
    cdef Wish* wish = &wishes.wishes[wishes.count]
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
    wish.start, wish.lines = <const char*>start, divide_up(take_axis(&copy, along).count * sizeof(real) + 32, 64)
    wish.rows = take_axis(&copy, copy.rank - 1)
    wish.planes = take_axis(&copy, copy.rank - 1)
    lines = wish.lines * wish.rows.count * wish.planes.count
    if (wishes.lines + lines) * 64 <= MOST_WISHED_BYTES:
        wishes.lines += lines
        wishes.count += 1


cdef inline void spread_wishes(Wishes* wishes, Size rows, Size columns, Size depth, Size products) noexcept nogil:
    """Pace the wishes over so many products of this size, or drop them if those are too short to hide them."""
    wishes.pace = divide_up(
        wishes.lines, divide_up(rows, TILE_ROWS) * divide_up(columns, TILE_VECTORS * LANES) * products
    )
    if wishes.pace > depth:
        wishes.count = 0


cdef inline const char* take_run(Wishes* wishes, Size* size) noexcept nogil:
    """If the only wish is one run of lines, leave it to the caller."""
    cdef Wish* wish = &wishes.wishes[0]
    if wishes.count != 1 or wish.rows.count * wish.planes.count != 1:
        return NULL
    wishes.count, size[0] = 0, 64 * wish.lines
    return wish.start


cdef void fetch_wishes(Wishes* wishes) noexcept nogil:
    cdef Size wanted = wishes.pace, line, stop
    cdef const Wish* wish
    cdef const char* run
    while wanted and wishes.count:
        wish = &wishes.wishes[wishes.count - 1]
        run = wish.start + (
            wishes.plane * wish.planes.source_step + wishes.row * wish.rows.source_step
        ) * <Size>sizeof(real)
        stop = min(wishes.line + wanted, wish.lines)
        for line in range(wishes.line, stop):
            prefetch_far(run + 64 * line)
        wanted -= stop - wishes.line
        wishes.line = stop if stop < wish.lines else 0
        if not wishes.line:
            wishes.row = wishes.row + 1 if wishes.row + 1 < wish.rows.count else 0
            if not wishes.row:
                wishes.plane = wishes.plane + 1 if wishes.plane + 1 < wish.planes.count else 0
                wishes.count -= not wishes.plane

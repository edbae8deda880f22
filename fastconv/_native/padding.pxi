# Leaves out the planes and rows of a kernel that lie on zeros, which on a small map are a good part of the work.

from libc.string cimport memcmp

from fastconv._native.simd cimport divide_up
from fastconv._native.tensor cimport AXES, X, Axis, Box, Size, next_row, volume

cdef enum:
    MOST_LISTS = 32

# The taps that meet the input, along the depth and the height.
ctypedef struct Taps:
    Size first[X]
    Size stop[X]

# Where those taps' cells and weights are, for each channel of a chunk in turn.
ctypedef struct TapList:
    Taps taps
    Size per_channel
    Size cells[MOST_DEPTH]
    Size weights[MOST_DEPTH]

ctypedef struct TapLists:
    Size made
    TapList lists[MOST_LISTS]


cdef inline void find_taps(const Axis* axes, int axis, Size output, bint skips, Taps* taps) noexcept nogil:
    cdef const Axis* window = &axes[axis]
    cdef Size first = output * window.stride - window.before
    taps.first[axis], taps.stop[axis] = 0, window.kernel
    if skips and first < 0:
        taps.first[axis] = divide_up(-first, window.dilation)
    if skips and first + (window.kernel - 1) * window.dilation >= window.input:
        taps.stop[axis] = divide_up(window.input - first, window.dilation)


cdef inline bint are_same_taps(const Taps* left, const Taps* right) noexcept nogil:
    return memcmp(left, right, sizeof(Taps)) == 0


cdef Taps taps_of_row(const Plan* plan, const Box* box, const Size* position) noexcept nogil:
    """A window of padding alone keeps its taps, because a product has to write its outputs."""
    cdef Taps taps
    cdef int axis
    taps.first[0] = taps.stop[0] = 0
    for axis in range(1, X):
        find_taps(plan.axes, axis, box.start[axis] + position[axis], axis <= plan.skipped_axes, &taps)
        if taps.first[axis] >= taps.stop[axis]:
            find_taps(plan.axes, axis, 0, False, &taps)
    return taps


cdef const TapList* list_of(const Job* job, const Taps* taps, const Size* cells, TapLists* kept) noexcept nogil:
    """`cells` lists all taps."""
    cdef Size height = job.plan.axes[2].kernel, width = job.plan.axes[X].kernel, count = 0, index, channel, z, k
    for index in range(min(kept.made, <Size>MOST_LISTS)):
        if are_same_taps(&kept.lists[index].taps, taps):
            return &kept.lists[index]
    cdef TapList* found = &kept.lists[kept.made % MOST_LISTS]
    kept.made += 1
    for channel in range(job.plan.chunk):
        for z in range(taps.first[1], taps.stop[1]):
            index = channel * job.taps + z * height * width
            for k in range(index + taps.first[2] * width, index + taps.stop[2] * width):
                found.cells[count], found.weights[count] = cells[k], k * job.plan.panel
                count += 1
    found.taps, found.per_channel = taps[0], count // job.plan.chunk
    return found


cdef void multiply_inside(
    const Job* job, const Box* box, const Product* whole, Size ahead_bytes, TapLists* kept,
) noexcept nogil:
    """Like `multiply`, with a product for each run of the box's rows whose windows keep the same taps."""
    cdef Product product = whole[0]
    cdef Size position[AXES]
    cdef bint has_more = True
    cdef const TapList* listed
    position[:] = [0, 0, 0, 0]
    cdef Taps taps, following = taps_of_row(&job.plan, box, position)
    ahead_bytes //= volume(box.count)
    while has_more:
        taps, product.rows = following, 0
        while has_more and are_same_taps(&taps, &following):
            product.rows += box.count[X]
            has_more = next_row(position, box.count)
            following = taps_of_row(&job.plan, box, position)
        listed = list_of(job, &taps, whole.depth_offsets, kept)
        product.depth = whole.depth // job.taps * listed.per_channel
        product.depth_offsets = listed.cells
        product.vector_offsets = &listed.weights[0] if listed.per_channel < job.taps else NULL
        multiply(&product, ahead_bytes * product.rows)
        product.row_offsets += product.rows
        product.out += product.rows * product.out_step
        product.addend += product.rows * product.out_step if product.addend else 0
        product.ahead += ahead_bytes * product.rows if ahead_bytes else 0

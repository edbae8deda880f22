# Medians of 3x3 and 5x5 in registers. Neighbouring rows of the output share their sorted runs and most of the merging
# (Adams, "Fast median filters using separable sorting networks", 2021).
# All loops over wires have constant bounds, so the compiler unrolls them and drops the comparisons that nothing reads.

from fastconv._native.base.keys cimport higher, key, keys, load_keys, lower, store_keys
from fastconv._native.base.simd cimport LANES, divide_up, prefetch_far
from fastconv._native.base.tensor cimport Size

cdef enum:
    MEDIAN_ROWS = 4  # of the output, at a time
    WIDEST_MEDIAN = 5

# The first of the next rows of the input and of the output, which are fetched while these are sorted.
ctypedef struct Ahead:
    size_t input, out
    Size stride, out_stride


cdef inline void merge_level(keys* wires, int first, int second, int half, int distance) noexcept nogil:
    """Batcher's network for two runs of `half`, without the wires before the first run and after the second."""
    cdef keys low
    cdef int wire, place
    for wire in range(first + second - distance if distance <= half else 0):
        place = wire + half - first
        if (place < half) if distance == half else (place & distance != 0):
            low = lower(wires[wire], wires[wire + distance])
            wires[wire + distance] = higher(wires[wire], wires[wire + distance])
            wires[wire] = low


cdef inline void merge_runs(keys* wires, int first, int second) noexcept nogil:
    """Sort two sorted runs of up to 16 that follow each other. The first is not the shorter."""
    cdef int half = 16 if first > 8 else 8 if first > 4 else 4 if first > 2 else first
    merge_level(wires, first, second, half, 16)
    merge_level(wires, first, second, half, 8)
    merge_level(wires, first, second, half, 4)
    merge_level(wires, first, second, half, 2)
    merge_level(wires, first, second, half, 1)


cdef inline void copy_wires(keys* target, const keys* source, int count) noexcept nogil:
    cdef int wire
    for wire in range(count):
        target[wire] = source[wire]


cdef inline void load_sorted(keys* wires, const key* row, Size channels, int side) noexcept nogil:
    cdef int wire
    for wire in range(side):
        wires[wire] = load_keys(row + wire * channels)
    merge_runs(wires, 1, 1)
    if side == 5:
        merge_runs(wires + 2, 1, 1)
        merge_runs(wires, 2, 2)
    merge_runs(wires, side - 1, 1)


cdef inline void load_pair(keys* pair, keys* runs, key** rows, Size place, Size channels, int side) noexcept nogil:
    """Sort two rows' runs each by itself, and both together."""
    load_sorted(runs, rows[0] + place, channels, side)
    load_sorted(runs + side, rows[1] + place, channels, side)
    copy_wires(pair, runs, 2 * side)
    merge_runs(pair, side, side)


cdef inline keys median_of(const keys* core, const keys* run, int side) noexcept nogil:
    """Of all but one of the window's rows, sorted together, and the remaining one."""
    cdef int rank = side * side // 2, wire
    cdef keys found = core[rank]
    for wire in range(side):
        found = lower(found, higher(core[rank - 1 - wire], run[wire]))
    return found


cdef inline void median_rows(
    key** table, key** outs, Size elements, Size channels, int side, Ahead ahead
) noexcept nogil:
    """`elements` is at least a vector."""
    cdef keys runs[(MEDIAN_ROWS + WIDEST_MEDIAN - 1) * WIDEST_MEDIAN]
    cdef keys upper[4 * WIDEST_MEDIAN]
    cdef keys nether[4 * WIDEST_MEDIAN]
    cdef key* rows[MEDIAN_ROWS + WIDEST_MEDIAN - 1]
    cdef Size index, place, row
    for index in range(MEDIAN_ROWS + side - 1):
        rows[index] = table[index]
    for index in range(divide_up(elements, LANES)):
        place = min(index * LANES, elements - LANES)
        for row in range(MEDIAN_ROWS):
            prefetch_far(<const void*>(ahead.input + row * ahead.stride + place * sizeof(key)))
            prefetch_far(<const void*>(ahead.out + row * ahead.out_stride + place * sizeof(key)))
        load_pair(upper, runs + side, rows + 1, place, channels, side)
        load_pair(nether, runs + 3 * side, rows + 3, place, channels, side)
        if side == 5:
            copy_wires(upper + 10, nether, 10)
            merge_runs(upper, 10, 10)
        load_sorted(runs, rows[0] + place, channels, side)
        store_keys(outs[0] + place, median_of(upper, runs, side))
        if side == 5:
            load_pair(nether + 10, runs + 25, rows + 5, place, channels, side)
        store_keys(outs[1] + place, median_of(upper, runs + side * side, side))
        if side == 5:
            merge_runs(nether, 10, 10)
        store_keys(outs[2] + place, median_of(nether, runs + 2 * side, side))
        load_sorted(runs, rows[side + 2] + place, channels, side)
        store_keys(outs[3] + place, median_of(nether, runs, side))


cdef void small_medians(key** table, key** outs, Size elements, Size channels, int side, Ahead ahead) noexcept nogil:
    if side == 3:
        median_rows(table, outs, elements, channels, 3, ahead)
    else:
        median_rows(table, outs, elements, channels, 5, ahead)

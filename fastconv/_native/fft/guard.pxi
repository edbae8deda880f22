# Finds the tiles whose large elements would drown other windows in rounding errors, and the ceilings that part them.
# Builds on base/convert.pxi and tiles.pxi.

from libc.math cimport INFINITY, fabs, ldexp
from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcpy, memset

from fastconv._native.base.simd cimport LANES, absolute, lanes_at_least, load, real, splat
from fastconv._native.base.tensor cimport ZEROS, Size

cdef enum:
    OUTLIER_RATIO = 250
    OUTLIER_OCTAVES = 8
    MOST_CEILINGS = 4
    OCTAVES = 2048

# Stretches of an axis, of which every window holds at least one whole.
ctypedef struct Blocks:
    Size first, last, side, first_stop, last_start

# The faintest blocks of a tile.
ctypedef struct Floor:
    double size  # the least of the blocks' largest elements, above zero
    bint has_empty

ctypedef struct Ceilings:
    int count
    real values[MOST_CEILINGS + 1]  # falling; the last may be 0
    bint is_enough


cdef Blocks blocks_along(const FftTile* tile, int axis) noexcept nogil:
    cdef Size taps = tile.tiling.taps[axis], needed = tile.needed[axis]
    cdef Size first = max(-tile.start[axis], 0), last = min(tile.source.shape[3 + axis] - tile.start[axis], needed)
    # Zero padding counts only if it can fill a window.
    if not (tile.border == ZEROS and tile.fill == 0 and max(first, needed - last) < taps and first < last):
        first, last = 0, needed
    return Blocks(first, last, (taps + 1) // 2, min(taps, last), max(needed - taps, first))


cdef inline void bounds_of(const Blocks* blocks, Size index, Size* bounds) noexcept nogil:
    """Blocks -2 and -1 are what the first and the last window hold."""
    bounds[0] = blocks.last_start if index == -1 else blocks.first + max(index, 0) * blocks.side
    bounds[1] = blocks.first_stop if index == -2 else blocks.last if index == -1 else bounds[0] + blocks.side


cdef real largest_within(const FftTile* tile, const Size* bounds, real enough) noexcept nogil:
    """It stops at the first element that is large enough."""
    cdef const Size* extent = tile.tiling.extent
    cdef Size channel, plane, row, column
    cdef const real* line
    cdef real largest = 0
    for plane in range(bounds[0], bounds[1]):
        for row in range(bounds[2], bounds[3]):
            for channel in range(tile.channels):
                line = tile.inputs + channel * tile.tiling.step + (plane * extent[1] + row) * extent[2]
                column = bounds[4]
                while column < bounds[5]:
                    if lanes_at_least(splat(largest), absolute(load(line + column))) == all_lanes():
                        column += LANES
                        continue
                    largest, column = max(largest, <real>fabs(line[column])), column + 1
                    if largest >= enough:
                        return largest
    return largest


cdef Floor find_floor(const FftTile* tile, real enough) noexcept nogil:
    cdef Floor floor = Floor(enough, False)
    cdef Blocks blocks[3]
    cdef Size bounds[6]
    cdef Size starts[3]
    cdef Size stops[3]
    cdef Size plane, row, column
    cdef real size
    cdef int axis
    for axis in range(3):
        blocks[axis] = blocks_along(tile, axis)
        starts[axis] = -2 if tile.tiling.taps[axis] > 1 else 0
        stops[axis] = (blocks[axis].last - blocks[axis].first) // blocks[axis].side
    for plane in range(starts[0], stops[0]):
        bounds_of(&blocks[0], plane, &bounds[0])
        for row in range(starts[1], stops[1]):
            bounds_of(&blocks[1], row, &bounds[2])
            for column in range(starts[2], stops[2]):
                bounds_of(&blocks[2], column, &bounds[4])
                size = largest_within(tile, bounds, floor.size)
                floor.has_empty |= size == 0
                floor.size = min(floor.size, size) if size else floor.size
    return floor


cdef inline int octave_of(real value) noexcept nogil:
    """The exponent's bits."""
    cdef uint64_t wide = 0
    cdef uint32_t narrow = 0
    memcpy(<void*>&wide if sizeof(real) == 8 else <void*>&narrow, &value, sizeof(real))
    return wide >> 52 & 0x7FF if sizeof(real) == 8 else narrow >> 23 & 0xFF


cdef void count_octaves(const FftTile* tile, Size* counts) noexcept nogil:
    """Zeros may go uncounted."""
    cdef uint32_t parts[4][OCTAVES + 16]  # or each count would wait for the one before
    cdef Size channel, start, octaves = OCTAVES if sizeof(real) == 8 else 256
    cdef const real* elements
    cdef int index
    memset(counts, 0, octaves * sizeof(Size))
    for channel in range(tile.channels):
        for index in range(4):
            memset(parts[index], 0, octaves * sizeof(uint32_t))
        for start in range(2 * tile.tiling.transform.n // LANES):
            elements = tile.inputs + channel * tile.tiling.step + start * LANES
            if lanes_at_least(splat(0), absolute(load(elements))) != all_lanes():
                for index in range(LANES):
                    parts[index % 4][octave_of(elements[index])] += 1
        for index in range(octaves):
            counts[index] += <Size>parts[0][index] + parts[1][index] + parts[2][index] + parts[3][index]


cdef Ceilings choose_ceilings(const FftTile* tile, real largest, Floor floor, bint is_strict) noexcept nogil:
    """Each ceiling is another transform, without the elements above it, for the windows that hold none of those.

    If strict, every window is to hold an element near the largest of its transform. Otherwise only outliers are left
    out, which stand above a valley in the count of elements by size: a smooth decay has none.
    """
    cdef Size counts[OCTAVES]
    cdef Ceilings found
    cdef int top = octave_of(largest), octave, margin = 0 if is_strict else 3, gap = 0
    cdef Size valley = 1 << 56
    cdef real ceiling
    count_octaves(tile, counts)
    found.count, found.is_enough = 0, True
    for octave in range(top - 1, 0, -1):
        if counts[octave] and octave <= top - OUTLIER_OCTAVES:
            ceiling = ldexp(2, octave + margin - (1023 if sizeof(real) == 8 else 127))
            if gap >= OUTLIER_OCTAVES or floor.size < ceiling and (is_strict or counts[octave] > 4 * valley + 8):
                found.is_enough = found.count < MOST_CEILINGS or not is_strict
                found.count = min(found.count + 1, MOST_CEILINGS)
                found.values[found.count - 1], top, valley = ceiling, octave, 1 << 56
        valley = min(valley, counts[octave]) if octave < top - 3 else valley
        gap = 0 if counts[octave] else gap + 1
    if floor.has_empty and (is_strict or found.count or gap >= OUTLIER_OCTAVES):
        found.values[found.count] = 0
        found.count += 1
    return found

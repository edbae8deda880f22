"""What overlap-save needs between NumPy's transforms: products of spectra, and the guard's quick test."""

from fastconv._native.simd cimport (
    LANES, TILE_VECTORS, even_blocks, lane_sum, larger_magnitude, largest_lane, load, load_part, odd_blocks,
    real, splat, store, vec,
)
from fastconv._native.tensor cimport Size

cdef enum:
    MOST_ROWS = 2 * TILE_VECTORS

# Rows of complex numbers, and the rows of the kernel that one output row sums.
ctypedef struct Terms:
    Size channels
    Size planes
    Size rows
    Size step[3]
    Size kernel_step[3]

# Stretches of an axis, of which every window holds at least one.
ctypedef struct Blocks:
    Size length
    Size side
    Size first_stop
    Size last_start


cdef inline void multiply_rows(
    const Terms* terms, const real* spectra, const real* kernel, real* out, Size out_step, int rows,
) noexcept nogil:
    """One vector of bins in neighbouring output rows. The cross terms are put in their place once, at the end."""
    cdef vec straight[MOST_ROWS]
    cdef vec crossed[MOST_ROWS]
    cdef vec factor, cells, signs = even_blocks(splat(-1), splat(1), 1)
    cdef Size channel, plane, tap
    cdef const real* source
    cdef const real* weights
    cdef int row
    for row in range(rows):
        straight[row] = crossed[row] = splat(0)
    for channel in range(terms.channels):
        for plane in range(terms.planes):
            source = spectra + channel * terms.step[0] + plane * terms.step[1]
            weights = kernel + channel * terms.kernel_step[0] + plane * terms.kernel_step[1]
            for tap in range(terms.rows):
                factor = load(weights + tap * terms.kernel_step[2])
                for row in range(rows):
                    cells = load(source + (tap + row) * terms.step[2])
                    straight[row] += cells * even_blocks(factor, factor, 1)
                    crossed[row] += cells * odd_blocks(factor, factor, 1)
    for row in range(rows):
        cells = even_blocks(odd_blocks(crossed[row], crossed[row], 1), crossed[row], 1)
        store(out + row * out_step, straight[row] + signs * cells)


def multiply(
    const real[:, :, :, :, :, :] spectra, const real[:, :, :, :, :, :] kernel, real[:, :, :, :, :, :] out,
):
    """Multiply bin by bin, and sum over channels and over the kernel's planes and rows.

    `spectra` and `out` are (groups, channels, tiles, planes, rows, bins), and `kernel` is (groups, outputs, channels,
    planes, rows, bins). The bins are complex, adjacent, and fill whole vectors.
    """
    cdef Terms terms
    cdef Size size = sizeof(real), rows = out.shape[4], out_step = out.strides[4] // size
    cdef Size group, tile, plane, vector, output, row, left
    cdef const real* source
    cdef const real* weights
    cdef real* target
    terms.channels, terms.planes, terms.rows = kernel.shape[2], kernel.shape[3], kernel.shape[4]
    terms.step[:] = [spectra.strides[1] // size, spectra.strides[3] // size, spectra.strides[4] // size]
    terms.kernel_step[:] = [kernel.strides[2] // size, kernel.strides[3] // size, kernel.strides[4] // size]
    with nogil:
        for group in range(out.shape[0]):
            for tile in range(out.shape[2]):
                for plane in range(out.shape[3]):
                    for vector in range(out.shape[5] // LANES):
                        for output in range(out.shape[1]):
                            row, weights = 0, &kernel[group, output, 0, 0, 0, vector * LANES]
                            while row < rows:
                                source = &spectra[group, 0, tile, plane, row, vector * LANES]
                                target, left = &out[group, output, tile, plane, row, vector * LANES], rows - row
                                if left >= MOST_ROWS:
                                    multiply_rows(&terms, source, weights, target, out_step, MOST_ROWS)
                                elif left >= 4:
                                    multiply_rows(&terms, source, weights, target, out_step, 4)
                                else:
                                    multiply_rows(&terms, source, weights, target, out_step, 1)
                                row += MOST_ROWS if left >= MOST_ROWS else 4 if left >= 4 else 1


cdef real largest_of(const real[:, :, :, :] cells) noexcept nogil:
    """NaN if any cell is not finite."""
    cdef vec largest = splat(0), check = splat(0), value
    cdef Size channel, z, y, x, width = cells.shape[3]
    for channel in range(cells.shape[0]):
        for z in range(cells.shape[1]):
            for y in range(cells.shape[2]):
                x = 0
                while x < width:
                    value = load_part(&cells[channel, z, y, x], min(width - x, LANES))
                    largest, check = larger_magnitude(largest, value), check + (value - value)
                    x += LANES
    return largest_lane(largest) + lane_sum(check)


cdef inline void bounds_of(const Blocks* blocks, Size index, Size* bounds) noexcept nogil:
    """Blocks -2 and -1 are what the first and the last window hold."""
    bounds[0] = 0 if index == -2 else blocks.last_start if index == -1 else index * blocks.side
    bounds[1] = blocks.first_stop if index == -2 else blocks.length if index == -1 else bounds[0] + blocks.side


cdef inline bint holds(const real[:, :, :, :] cells, const Size* bounds, real enough) noexcept nogil:
    cdef Size channel, z, y, x
    for z in range(bounds[0], bounds[1]):
        for y in range(bounds[2], bounds[3]):
            for x in range(bounds[4], bounds[5]):
                for channel in range(cells.shape[0]):
                    if cells[channel, z, y, x] >= enough or cells[channel, z, y, x] <= -enough:
                        return True
    return False


def is_even(const real[:, :, :, :] cells, blocks_by_axis, double ratio, double ceiling):
    """Whether each block of (channels, planes, rows, columns) has a cell within `ratio` of the largest.

    Rows are contiguous.
    """
    cdef Blocks blocks[3]
    cdef Size bounds[6]
    cdef Size z, y, x
    cdef real largest
    cdef bint found
    for z, (side, first_stop, last_start) in enumerate(blocks_by_axis):
        blocks[z] = Blocks(
            cells.shape[z + 1], min(side, cells.shape[z + 1]), min(first_stop, cells.shape[z + 1]), last_start
        )
    with nogil:
        largest = largest_of(cells)
        found = largest <= ceiling
        for z in range(-2 if blocks[0].length > 1 else 0, blocks[0].length // blocks[0].side):
            bounds_of(&blocks[0], z, &bounds[0])
            for y in range(-2 if blocks[1].length > 1 else 0, blocks[1].length // blocks[1].side):
                bounds_of(&blocks[1], y, &bounds[2])
                for x in range(-2, blocks[2].length // blocks[2].side):
                    bounds_of(&blocks[2], x, &bounds[4])
                    found = found and holds(cells, bounds, largest / ratio)
    return found

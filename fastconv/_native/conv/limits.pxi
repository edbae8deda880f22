# Loops that show what the hardware can do at best, for the benchmarks to compare with.
# Builds on base/copy.pxi.

from fastconv._core.parallel cimport Worker
from fastconv._native.base.simd cimport TILE_ROWS, TILE_VECTORS, lane_sum, real, splat, vec
from fastconv._native.base.tensor cimport Extent, Size

cdef enum:
    STREAMED = 1 << 16  # numbers in a task

ctypedef struct Stream:
    const real* source
    real* target
    Size count


cdef void multiply_add_task(const void* repeats, Size index, Worker* worker) noexcept nogil:
    cdef vec sums[TILE_ROWS][TILE_VECTORS]
    cdef vec factor = splat(1.0 / (index + 3)), total = splat(0)
    cdef Size _repeat
    cdef int row, column
    for row in range(TILE_ROWS):
        for column in range(TILE_VECTORS):
            sums[row][column] = splat(row * TILE_VECTORS + column)
    for _repeat in range((<const Size*>repeats)[0]):
        for row in range(TILE_ROWS):
            for column in range(TILE_VECTORS):
                sums[row][column] = sums[row][column] * factor + factor
    for row in range(TILE_ROWS):
        for column in range(TILE_VECTORS):
            total += sums[row][column]
    (<real*>worker.scratch)[0] = lane_sum(total)


cdef void stream_task(const void* shared, Size index, Worker* worker) noexcept nogil:
    cdef const Stream* stream = <const Stream*>shared
    cdef Size first = index * STREAMED
    copy_lines(
        stream.source + first, stream.target + first, min(stream.count - first, <Size>STREAMED), Extent(1, 0, 0), False
    )

# Multiplies one axis of an array by a sparse matrix: resizing, gathering and padding, and their gradients.
# Builds on walk.pxi.

from fastconv._core.parallel cimport Worker
from fastconv._native.base.simd cimport LANES, lane, load, load_part, real, splat, store, store_part, vec
from fastconv._native.base.tensor cimport Size

cdef enum:
    TERMS_IN_A_PART = 32

# Along `axis`, output `i` sums `weights[k]` times input `sources[k]`, for `k` from `starts[i]` to `starts[i + 1]`.
ctypedef struct Resample:
    Walk walk
    int axis
    Size source_step
    const Size* starts
    const Size* sources
    const real* weights


cdef inline vec sum_terms(const Resample* job, const real* values, Size start, Size stop, int lanes) noexcept nogil:
    cdef vec total = splat(-0.0 if start < stop else 0), value
    cdef const real* source
    cdef Size term
    for term in range(start, stop):
        source = values + job.sources[term] * job.source_step
        value = load(source) if lanes == LANES else splat(source[0]) if lanes == 1 else load_part(source, lanes)
        total += splat(job.weights[term]) * value
    return total


cdef vec sum_pairwise(const Resample* job, const real* values, Size start, Size stop, int lanes) noexcept nogil:
    """The gradient of a large magnification has many terms."""
    if stop - start <= TERMS_IN_A_PART:
        return sum_terms(job, values, start, stop, lanes)
    cdef Size middle = (start + stop) // 2
    return sum_pairwise(job, values, start, middle, lanes) + sum_pairwise(job, values, middle, stop, lanes)


cdef inline vec resampled(const Resample* job, const real* values, Size start, Size stop, int lanes) noexcept nogil:
    if stop - start <= TERMS_IN_A_PART:
        return sum_terms(job, values, start, stop, lanes)
    return sum_pairwise(job, values, start, stop, lanes)


cdef inline void resample_row(
    const Resample* job, const real* values, real* out, const Size* step, Size length, Size position,
) noexcept nogil:
    cdef Size start = job.starts[position], stop = job.starts[position + 1], index
    cdef int rest = length % LANES
    if step[0] != 1 or step[1] != 1:
        for index in range(length):
            out[index * step[0]] = lane(resampled(job, values + index * step[1], start, stop, 1), 0)
        return
    for index in range(length // LANES):
        store(out + index * LANES, resampled(job, values + index * LANES, start, stop, LANES))
    if rest:
        store_part(out + length - rest, resampled(job, values + length - rest, start, stop, rest), rest)


cdef void resample_task(const void* shared, Size task, Worker* worker) noexcept nogil:
    """A block is some rows of the innermost axis, which is not the resampled one."""
    cdef const Resample* job = <const Resample*>shared
    cdef int inner = job.walk.rank - 1
    cdef const Size* down = job.walk.axes[inner - 1].step
    cdef Size row
    cdef Block block
    first_block(&job.walk, task, &block)
    while True:
        for row in range(block.count[inner - 1]):
            resample_row(
                job, block.data[1] + row * down[1], block.data[0] + row * down[0], job.walk.axes[inner].step,
                block.count[inner], block.start[job.axis] + (row if job.axis == inner - 1 else 0),
            )
        if not next_block(&job.walk, &block):
            return

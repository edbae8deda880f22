# Layers that move numbers about: copies between layouts, dropout and resampling.
# Builds on base/copy.pxi.

from libc.stdint cimport uint32_t, uint64_t

from fastconv._core.parallel cimport Worker
from fastconv._native.base.simd cimport LANES, load_part, real, splat, store_part, vec
from fastconv._native.base.tensor cimport AXES, Box, Copy, Size, Tensor, box_at, offset_of

cdef enum:
    MOVED_IN_A_TASK = 16384
    TERMS_IN_A_PART = 32

ctypedef struct Move:
    Tensor source
    Tensor target
    Size box[AXES]

ctypedef struct Drop:
    const real* values
    real* out
    Size count
    uint64_t seed
    uint32_t threshold
    real scale

# Line `j` of the output sums `weights[k]` times line `sources[k]`, for `k` from `starts[j]` to `starts[j + 1]`.
ctypedef struct Resample:
    const real* values
    real* out
    const Size* starts
    const Size* sources
    const real* weights
    Size inputs
    Size outputs
    Size length  # of a line
    Size lines
    Size tasks


cdef void move_task(const void* shared, Size index, Worker* worker) noexcept nogil:
    cdef const Move* job = <const Move*>shared
    cdef Box box = box_at(job.source.size, job.box, index)
    cdef Copy copy
    cdef int axis
    copy.rank = 0
    for axis in range(AXES):
        add_axis(&copy, box.count[axis], job.source.step[axis], job.target.step[axis])
    add_axis(&copy, job.source.channels, job.source.channel_step, job.target.channel_step)
    copy_array(
        job.source.data + offset_of(box.start, job.source.step),
        job.target.data + offset_of(box.start, job.target.step), copy,
    )


cdef inline uint32_t scrambled(uint32_t bits) noexcept nogil:
    """The finishing step of MurmurHash3, in which every bit of the input flips half the bits of the result."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6BU
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35U
    return bits ^ (bits >> 16)


cdef void drop_task(const void* shared, Size task, Worker* worker) noexcept nogil:
    """A number's fate is a hash of the seed and its position, so the backward pass needs no stored mask."""
    cdef Drop job = (<const Drop*>shared)[0]
    cdef Size start = task * MOVED_IN_A_TASK
    cdef uint32_t key = scrambled(<uint32_t>task + <uint32_t>job.seed), salt = job.seed >> 32
    cdef int index
    for index in range(<int>min(job.count - start, <Size>MOVED_IN_A_TASK)):
        job.out[start + index] = job.values[start + index] * (
            job.scale if scrambled(scrambled(<uint32_t>index + salt) ^ key) >= job.threshold else 0
        )


cdef inline vec sum_terms(const Resample* job, const real* values, Size start, Size stop, int lanes) noexcept nogil:
    cdef vec total = splat(0)
    cdef Size term
    for term in range(start, stop):
        total += splat(job.weights[term]) * load_part(values + job.sources[term] * job.length, lanes)
    return total


cdef void sum_pairwise(
    const Resample* job, const real* values, Size start, Size stop, int lanes, real* out,
) noexcept nogil:
    """The gradient of a large magnification has many terms."""
    cdef real second[LANES]
    if stop - start <= TERMS_IN_A_PART:
        store_part(out, sum_terms(job, values, start, stop, lanes), lanes)
    else:
        sum_pairwise(job, values, start, (start + stop) // 2, lanes, out)
        sum_pairwise(job, values, (start + stop) // 2, stop, lanes, second)
        store_part(out, load_part(out, lanes) + load_part(second, lanes), lanes)


cdef void resample_task(const void* shared, Size task, Worker* worker) noexcept nogil:
    cdef Resample job = (<const Resample*>shared)[0]
    cdef Size first = job.lines * task // job.tasks, position = first % job.outputs, line, column, start, stop
    cdef const real* values = job.values + first // job.outputs * job.inputs * job.length
    cdef real* out
    cdef int lanes
    for line in range(first, job.lines * (task + 1) // job.tasks):
        column, start, stop = 0, job.starts[position], job.starts[position + 1]
        while column < job.length:
            lanes, out = min(job.length - column, LANES), job.out + line * job.length + column
            if stop - start <= TERMS_IN_A_PART:
                store_part(out, sum_terms(&job, values + column, start, stop, lanes), lanes)
            else:
                sum_pairwise(<const Resample*>shared, values + column, start, stop, lanes, out)
            column += LANES
        position += 1
        if position == job.outputs:
            position, values = 0, values + job.inputs * job.length

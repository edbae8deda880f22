# Dropout.

from libc.stdint cimport uint32_t, uint64_t

from fastconv._core.parallel cimport Worker
from fastconv._native.base.simd cimport real
from fastconv._native.base.tensor cimport Size

cdef enum:
    DROPPED_IN_A_TASK = 16384

ctypedef struct Drop:
    const real* values
    real* out
    Size count
    uint64_t seed
    uint32_t threshold
    real scale


cdef inline uint32_t scrambled(uint32_t bits) noexcept nogil:
    """The finishing step of MurmurHash3, in which every bit of the input flips half the bits of the result."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6BU
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35U
    return bits ^ (bits >> 16)


cdef void drop_task(const void* shared, Size task, Worker* worker) noexcept nogil:
    """A number's fate is a hash of the seed and its position, so the backward pass needs no stored mask."""
    cdef Drop job = (<const Drop*>shared)[0]
    cdef Size start = task * DROPPED_IN_A_TASK
    cdef uint32_t key = scrambled(<uint32_t>task + <uint32_t>job.seed), salt = job.seed >> 32
    cdef int index
    for index in range(<int>min(job.count - start, <Size>DROPPED_IN_A_TASK)):
        job.out[start + index] = job.values[start + index] * (
            job.scale if scrambled(scrambled(<uint32_t>index + salt) ^ key) >= job.threshold else 0
        )

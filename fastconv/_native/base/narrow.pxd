from libc.stdint cimport int16_t, uint8_t, uint16_t

from fastconv._native.base.simd cimport vec


cdef extern from "narrow.h" nogil:
    ctypedef struct Division:
        int16_t lowest
        uint16_t parity, half, multiplier, shift

    vec load_bytes(const uint8_t* source)
    vec load_words(const uint16_t* source)
    vec load_floats(const float* source)
    vec nearest_floats(vec value)
    vec wide_sum(vec left, vec right, vec weight, vec centre)
    vec divided(vec sums, const Division* by)
    void store_floats(float* target, vec value)
    void store_bytes(uint8_t* target, vec first, vec second)
    void store_words(uint16_t* target, vec first, vec second)

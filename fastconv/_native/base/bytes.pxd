from libc.stdint cimport uint8_t

from fastconv._native.base.simd cimport real, vec


cdef extern from "bytes.h" nogil:
    ctypedef double bytes_vec
    const real ROUNDER
    enum:
        VECTOR_BYTES

    bytes_vec load_byte_vector(const uint8_t* source, int count)
    void store_byte_vector(uint8_t* target, bytes_vec value, int count)
    bytes_vec zero_bytes()
    bytes_vec larger_bytes(bytes_vec left, bytes_vec right)
    void look_up(const uint8_t* table, const uint8_t* source, uint8_t* target, int count)
    vec widen_bytes(const uint8_t* source, int count)
    vec load_byte_lanes(const uint8_t* source, int count)
    void store_steps(uint8_t* target, vec steps, unsigned zero_point, int count)
    void store_clamped_steps(uint8_t* target, const vec* steps, real lowest, real highest, unsigned zero_point)
    vec less_multiple(vec sums, vec terms, unsigned factor)
    vec integer_sum(vec left, vec right)

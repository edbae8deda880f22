# From floats to the bytes of a quantised tensor. A *step* is its scale, and steps are counted from its zero point.

from libc.stdint cimport uint8_t

from fastconv._native.base.bytes cimport store_steps
from fastconv._native.base.simd cimport maximum, minimum, real, rounded, splat, vec

ctypedef struct Levels:
    real lowest  # in steps
    real highest
    unsigned zero_point

# The steps of a sum, from those of its first term and the bytes of its second.
ctypedef struct Addition:
    real first
    real second
    real shift


cdef Levels levels_from(levels) except *:
    cdef int zero_point = levels.zero_point
    return Levels(levels.lowest - zero_point, levels.highest - zero_point, zero_point)


cdef Addition addition_from(double first, double second, int second_zero_point) noexcept:
    return Addition(first, second, -<real>second * second_zero_point)


cdef inline vec saturate(vec steps, Levels levels) noexcept nogil:
    """A NaN becomes the lowest level."""
    return minimum(maximum(steps, splat(levels.lowest)), splat(levels.highest))


cdef inline void store_rounded(uint8_t* target, vec steps, Levels levels, int count) noexcept nogil:
    store_steps(target, saturate(steps, levels), levels.zero_point, count)


cdef inline vec added(vec steps, vec second, Addition addition) noexcept nogil:
    return steps * splat(addition.first) + rounded(second * splat(addition.second) + splat(addition.shift))

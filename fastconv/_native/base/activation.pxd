# The activation that a kernel applies as it stores.

from libc.math cimport INFINITY

from fastconv._native.base.simd cimport if_greater, maximum, minimum, real, splat, vec

# Negative values are multiplied by `slope`; then all are clamped. NaN passes through.
ctypedef struct Activation:
    bint leaks
    bint clamps
    real slope
    real lower
    real upper


cdef inline Activation no_activation() noexcept nogil:
    return Activation(False, False, 1, -INFINITY, INFINITY)


cdef inline vec leak(vec value, const Activation* activation) noexcept nogil:
    return if_greater(splat(0), value, value * splat(activation.slope), value)


cdef inline vec clamp(vec value, const Activation* activation) noexcept nogil:
    return minimum(splat(activation.upper), maximum(splat(activation.lower), value))


cdef inline vec activate(vec value, const Activation* activation) noexcept nogil:
    return clamp(leak(value, activation) if activation.leaks else value, activation)

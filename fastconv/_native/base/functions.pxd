# Elementary functions of vectors. Each is within a few units in the last place, and passes NaN on.
#
# The coefficients are minimax fits of the relative error. `maximum` and `minimum` keep a NaN that comes second.

from libc.math cimport INFINITY, M_1_PI, M_LN2, M_LOG2E, M_SQRT2, NAN

from fastconv._native.base.simd cimport (
    absolute, if_equal, if_greater, lane_integer, maximum, minimum, real, splat, splat_bits, vec,
)

cdef extern from "floats.h" nogil:
    enum:
        FRACTION_BITS
        EXPONENT_BIAS

    # The result of a function whose independent chains of arithmetic the compiler should interleave.
    ctypedef void interleaved_void

    vec bits_up(vec value, int count)
    vec bits_down(vec value, int count)
    vec bits_and(vec left, vec right)
    vec bits_or(vec left, vec right)
    vec bits_xor(vec left, vec right)
    vec square_root(vec value)
    vec polynomial(vec value, ...)  # the constant term comes first


cdef inline vec by_precision(double single, double other) noexcept nogil:
    return splat(single if sizeof(real) == 4 else other)


cdef inline vec sign_bit(vec value) noexcept nogil:
    return bits_and(value, splat(-0.0))


cdef inline vec clip(vec value, vec lower, vec upper) noexcept nogil:
    return minimum(upper, maximum(lower, value))


cdef inline vec first_without_fraction() noexcept nogil:
    """From this power of two on, a number's lowest bit stands for one."""
    return splat(<lane_integer>1 << FRACTION_BITS)


cdef inline vec split_exponential(vec value, vec* rest) noexcept nogil:
    """Write exp(value) as 2**n * exp(rest), and return 2**n: zero or infinity where n is just out of range."""
    cdef vec rounder = splat(1.5) * first_without_fraction() + splat(EXPONENT_BIAS)
    cdef vec biased = value * splat(M_LOG2E) + rounder, whole = biased - rounder
    # The first part of log(2) is so short that its product is exact.
    value -= whole * by_precision(0.693359375, 0.6931471803691238)
    rest[0] = value - whole * by_precision(-2.1219444005469058e-4, 1.9082149292705877e-10)
    return bits_up(biased, FRACTION_BITS)


cdef inline vec exp_in_range(vec value) noexcept nogil:
    cdef vec rest, power = split_exponential(value, &rest)
    if sizeof(real) == 4:
        return power * polynomial(rest, 1.0, 0.9999997, 0.49999148, 0.16667637, 0.041898105, 0.0082902685)
    return power * polynomial(
        rest, 1.0, 1.0, 0.5000000000000012, 0.16666666666666216, 0.04166666666651738, 0.008333333333550363,
        0.001388888894648135, 0.00019841269435842668, 2.480149049287962e-05, 2.7557627199503467e-06,
        2.7631088639557656e-07, 2.499137307043662e-08,
    )


cdef inline vec exp_nonpositive(vec value) noexcept nogil:
    """For a softmax. Most results below the smallest normal number are zero."""
    return exp_in_range(maximum(by_precision(-88, -709), value))


cdef inline vec exp(vec value) noexcept nogil:
    """The square of exp(value / 2), because 2**n does not exist near either end of the range."""
    cdef vec rest, limit = by_precision(120, 800)
    value = clip(value, -limit, limit)
    cdef vec outer = split_exponential(value * splat(0.5), &rest)
    cdef vec excess = expm1_near_zero(rest)
    return (excess * (excess + splat(2)) + splat(1)) * outer * outer


cdef inline vec expm1_near_zero(vec value) noexcept nogil:
    """exp(value) - 1, up to log(2) / 2 in magnitude."""
    if sizeof(real) == 4:
        return value + value * value * polynomial(value, 0.49999997, 0.16666543, 0.0416672, 0.008366539, 0.0013882499)
    return value + value * value * polynomial(
        value, 0.5, 0.16666666666666677, 0.04166666666666651, 0.008333333333321665, 0.0013888888888962548,
        0.00019841269886039742, 2.4801587172292425e-05, 2.755724429232656e-06, 2.755740276450081e-07,
        2.5109009841736827e-08, 2.0875319311053104e-09,
    )


cdef inline vec expm1_nonpositive(vec value) noexcept nogil:
    cdef vec rest, power = split_exponential(maximum(splat(-40), value), &rest)
    return power * expm1_near_zero(rest) + (power - splat(1))


cdef inline vec sigmoid_denominator(vec value) noexcept nogil:
    """1 + exp(-value). It is infinite where the sigmoid is below the normal numbers."""
    return exp_in_range(clip(-value, splat(-40), by_precision(89, 710))) + splat(1)


cdef inline vec sigmoid(vec value) noexcept nogil:
    return splat(1) / sigmoid_denominator(value)


cdef inline vec tanh(vec value) noexcept nogil:
    cdef vec below = expm1_nonpositive(absolute(value) * splat(-2))
    return bits_or(absolute(below / (below + splat(2))), sign_bit(value))


cdef inline vec erf(vec value) noexcept nogil:
    """1 - erf(x) is exp(-x * a smooth function of x), which keeps the last bits near 1 that GELU's tail is made of."""
    cdef vec size = minimum(by_precision(4, 6), absolute(value)), rate
    if sizeof(real) == 4:
        rate = polynomial(
            size, 1.1283792, 0.63661593, 0.10282083, -0.01934717, 0.00025144505, 0.0012114159, -0.0003640622,
            3.8014732e-05,
        )
    else:
        rate = size + polynomial(
            size / (size + splat(3)) - splat(0.25), 0.849605509933248, -1.1234026437251163, 0.030883644653365034,
            0.23113535139032834, -0.16325005783614993, -0.23681916774852654, 0.08655538651830776, 0.14505585154859782,
            -0.16320927274234515, -0.2246127272314109, 0.08864394246885186, 0.15696403705253426, -0.18283655519721798,
            -0.2908689772102249, 0.02024311323052235, 0.14371336834697748,
        )
    return bits_or(absolute(expm1_nonpositive(-size * rate)), sign_bit(value))


cdef inline vec log(vec value) noexcept nogil:
    """Write the value as 2**n * (1 + s) / (1 - s), whose second factor has the logarithm 2 * atanh(s)."""
    cdef vec large = first_without_fraction(), smallest = splat_bits(<lane_integer>1 << FRACTION_BITS), series
    cdef vec normal = value * if_greater(smallest, value, large, splat(1))
    cdef vec exponent = bits_or(bits_down(normal, FRACTION_BITS), large) - large
    cdef vec fraction = bits_or(bits_and(normal, splat_bits((<lane_integer>1 << FRACTION_BITS) - 1)), splat(1))
    exponent -= if_greater(smallest, value, splat(EXPONENT_BIAS + FRACTION_BITS), splat(EXPONENT_BIAS))
    exponent += if_greater(fraction, splat(M_SQRT2), splat(1), splat(0))
    fraction = if_greater(fraction, splat(M_SQRT2), fraction * splat(0.5), fraction)
    cdef vec ratio = (fraction - splat(1)) / (fraction + splat(1)), square = ratio * ratio
    if sizeof(real) == 4:
        series = polynomial(square, 2.0, 0.66666776, 0.39977536, 0.2987188)
    else:
        series = polynomial(
            square, 2.0, 0.6666666666666734, 0.3999999999941428, 0.2857142874248048, 0.22222198563109188,
            0.18183564878246902, 0.1531403570556216, 0.14796105329740933,
        )
    series = if_greater(splat(INFINITY), value, exponent * splat(M_LN2) + ratio * series, value)
    return if_greater(value, splat(0), series, if_equal(value, splat(0), splat(-INFINITY), splat(NAN)))


cdef inline vec expm1(vec value) noexcept nogil:
    return if_greater(value, splat(0), -expm1_nonpositive(-value) * exp(value), expm1_nonpositive(value))


cdef inline vec log1p(vec value) noexcept nogil:
    """The quotient takes back the rounding of the sum."""
    cdef vec total = value + splat(1), found = log(total) * (value / (total - splat(1)))
    return if_equal(total, value, log(total), if_equal(total, splat(1), value, found))


cdef inline vec nearest_whole(vec value) noexcept nogil:
    """Ties go to the even number."""
    cdef vec size = absolute(value), large = first_without_fraction()
    return if_greater(large, size, bits_or(size + large - large, sign_bit(value)), value)


cdef inline vec floor(vec value) noexcept nogil:
    cdef vec whole = nearest_whole(value)
    return if_greater(whole, value, whole - splat(1), whole)


cdef inline vec largest_angle() noexcept nogil:
    return by_precision(12000, 1e7)


cdef inline vec sine(vec angle, double shift) noexcept nogil:
    """sin(angle + shift * pi) for a shift of 0 or 1/2, and angles up to `largest_angle`."""
    cdef vec rounder = splat(1.5) * first_without_fraction(), series
    cdef vec biased = (angle * splat(M_1_PI) + splat(shift)) + rounder, turns = biased - rounder - splat(shift)
    # Pi is subtracted in parts, of which all but the last have exact products.
    angle -= turns * by_precision(3.140625, 3.1415926553308964)
    angle -= turns * by_precision(0.0009675025939941406, -1.7411031384001463e-09)
    angle -= turns * by_precision(1.5099067240953445e-07, -7.006868793909636e-19)
    angle -= turns * by_precision(5.126688303189038e-12, -2.2702237215044403e-28)
    if sizeof(real) == 4:
        series = polynomial(angle * angle, 1.0, -0.1666666, 0.008333062, -0.00019809275, 2.6050145e-06)
    else:
        series = polynomial(
            angle * angle, 1.0, -0.16666666666666666, 0.00833333333333319, -0.00019841269841207304,
            2.7557319210800897e-06, -2.5052106841288104e-08, 1.6058938087776443e-10, -7.64294854094344e-13,
            2.720714358606003e-15,
        )
    return bits_xor(angle * series, bits_up(biased, 8 * sizeof(real) - 1))

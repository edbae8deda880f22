# Each activation's value and derivative. `Activation` in _core/activation.py describes the kinds and their fields.

from libc.math cimport INFINITY, M_2_SQRTPI, M_SQRT1_2

from fastconv._native.base.functions cimport (
    by_precision, clip, erf, exp_in_range, exp_nonpositive, sigmoid, sigmoid_denominator, tanh,
)
from fastconv._native.base.simd cimport if_greater, real, splat, vec

cdef enum ActivationKind:
    CLAMP, PRELU, SIGMOID, TANH, SILU, GELU, GELU_TANH, HARD_SIGMOID, HARD_SWISH, MISH

ctypedef struct Activation:
    ActivationKind kind
    real slope
    real lower
    real upper
    real scale
    real shift

# The activation that kernels apply in registers: negative values are multiplied by `slope`; then all are clamped.
ctypedef struct Clamp:
    bint leaks
    bint clamps
    real slope
    real lower
    real upper


cdef inline Activation activation_from(activation) except *:
    cdef int kind = (
        "clamp", "prelu", "sigmoid", "tanh", "silu", "gelu", "gelu_tanh", "hard_sigmoid", "hard_swish", "mish"
    ).index(activation.kind)
    # Adding -0.0 changes nothing, not even the sign of a zero.
    cdef real shift = activation.shift or -0.0
    return Activation(
        <ActivationKind>kind, activation.slope, activation.lower, activation.upper, activation.scale, shift
    )


cdef inline Clamp clamp_of(const Activation* activation) noexcept nogil:
    cdef bint clamps = activation.lower != -INFINITY or activation.upper != INFINITY
    return Clamp(activation.slope != 1, clamps, activation.slope, activation.lower, activation.upper)


cdef inline Clamp no_clamp() noexcept nogil:
    return Clamp(False, False, 1, -INFINITY, INFINITY)


cdef inline vec leaked(vec value, vec slope) noexcept nogil:
    return if_greater(splat(0), value, value * slope, value)


cdef inline vec leak(vec value, const Clamp* limits) noexcept nogil:
    return leaked(value, splat(limits.slope))


cdef inline vec clamp(vec value, const Clamp* limits) noexcept nogil:
    return clip(value, splat(limits.lower), splat(limits.upper))


cdef inline vec leak_and_clamp(vec value, const Clamp* limits) noexcept nogil:
    return clamp(leak(value, limits) if limits.leaks else value, limits)


cdef inline vec hard_sigmoid(vec value, vec slope) noexcept nogil:
    return clip(value * slope + splat(0.5), splat(0), splat(1))


cdef inline vec normal_distribution(vec value, vec slope) noexcept nogil:
    return erf(value * (slope * splat(M_SQRT1_2))) * splat(0.5) + splat(0.5)


cdef inline vec gelu_factor(vec value, double cubic_times) noexcept nogil:
    """As (1 + tanh(z)) / 2 is sigmoid(2 * z), GELU's tanh form is x * sigmoid(x * gelu_factor(x, 1))."""
    cdef double linear = 2 * M_2_SQRTPI * M_SQRT1_2
    return value * value * splat(cubic_times * 0.044715 * linear) + splat(linear)


cdef inline vec softplus_odds(vec value) noexcept nogil:
    """The n for which tanh(softplus(value)) is n / (n + 2)."""
    cdef vec power = exp_in_range(clip(value, by_precision(-88, -709), splat(20)))
    return power * (power + splat(2))


cdef inline vec activated(ActivationKind kind, vec value, vec slope, vec lower, vec upper) noexcept nogil:
    """Before the scale and the shift."""
    cdef vec odds
    if kind == CLAMP:
        return clip(leaked(value, slope), lower, upper)
    if kind == PRELU:
        return leaked(value, slope)
    if kind == SIGMOID:
        return sigmoid(value)
    if kind == TANH:
        return tanh(value)
    if kind == SILU:
        return value / sigmoid_denominator(-(value * -slope))
    if kind == GELU:
        return value * normal_distribution(value, slope)
    if kind == GELU_TANH:
        return value / sigmoid_denominator(value * gelu_factor(value, 1))
    if kind == HARD_SIGMOID:
        return hard_sigmoid(value, slope)
    if kind == HARD_SWISH:
        return value * hard_sigmoid(value, slope)
    odds = softplus_odds(value)
    return value * (odds / (odds + splat(2)))


cdef inline vec clamp_gradient(vec gradient, vec value, vec slope, vec lower, vec upper) noexcept nogil:
    """Unless the slope is negative, `value` may be the clamp's input or its output."""
    gradient = if_greater(value, splat(0), gradient, gradient * slope)
    return if_greater(value, lower, if_greater(upper, value, gradient, splat(0)), splat(0))


cdef inline vec input_gradient(
    ActivationKind kind, vec gradient, vec value, vec slope, vec lower, vec upper,
) noexcept nogil:
    """The gradient of the input of `activated`. `value` is that input or, for a sigmoid or a tanh, the output."""
    cdef vec gate, rise, odds
    if kind == CLAMP or kind == PRELU:
        return clamp_gradient(gradient, value, slope, lower, upper)
    if kind == SIGMOID:
        return gradient * value * (splat(1) - value)
    if kind == TANH:
        return gradient * (splat(1) + value) * (splat(1) - value)
    # The others but one are the value times a gate. `rise` is the gate's derivative.
    if kind == SILU:
        gate = sigmoid(value * slope)
        rise = gate * (splat(1) - gate) * slope
    elif kind == GELU:
        gate = normal_distribution(value, slope)
        rise = exp_nonpositive(value * value * (slope * slope * splat(-0.5)))
        rise *= slope * splat(M_2_SQRTPI * M_SQRT1_2 / 2)
    elif kind == GELU_TANH:
        gate = sigmoid(value * gelu_factor(value, 1))
        rise = gate * (splat(1) - gate) * gelu_factor(clip(value, splat(-100), splat(100)), 3)
    elif kind == MISH:
        odds = softplus_odds(value)
        gate = odds / (odds + splat(2))
        rise = (splat(1) - gate) * (splat(1) + gate) * sigmoid(value)
    else:
        gate = hard_sigmoid(value, slope)
        rise = clamp_gradient(slope, value * slope, splat(1), splat(-0.5), splat(0.5))
    return gradient * (rise if kind == HARD_SIGMOID else gate + value * rise)

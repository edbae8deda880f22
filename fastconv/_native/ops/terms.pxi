# The terms of a reduction and how they combine, one reduction in each lane.
# Builds on operand.pxi.

from libc.math cimport INFINITY

from fastconv._native.base.functions cimport exp_nonpositive
from fastconv._native.base.simd cimport (
    LANES, even_blocks, if_equal, load, load_part, maximum, minimum, odd_blocks, real, splat, store, vec,
)
from fastconv._ops.operations cimport (
    INVERSE_DEVIATION, LOG_SOFTMAX, MAXIMUM, MEAN, MINIMUM, NORMALIZE, PRODUCT, SOFTMAX, SUM, Operation,
)

# NORMALIZE sums the terms' distances from the center, which lies near their mean so that nothing cancels, and their
# squares. The center of SOFTMAX is the largest term, and it sums the distances' exponentials. LOG_SOFTMAX counts the
# terms that equal the center apart, because their exponentials of 1 would swallow the small ones.
ctypedef struct Sums:
    vec total
    vec extra


cdef inline Operation summarized_as(Operation operation) noexcept nogil:
    return SUM if operation == MEAN else NORMALIZE if operation == INVERSE_DEVIATION else operation


cdef inline bint has_extra(Operation operation) noexcept nogil:
    return operation == NORMALIZE or operation == LOG_SOFTMAX


cdef inline vec neutral(Operation operation) noexcept nogil:
    if operation == MAXIMUM or operation == MINIMUM:
        return splat(INFINITY if operation == MINIMUM else -INFINITY)
    return splat(operation == PRODUCT)


cdef inline vec combine(Operation operation, vec left, vec right) noexcept nogil:
    if operation == MAXIMUM or operation == MINIMUM:
        # The primitives pass on a NaN only from their right.
        return if_equal(left, left, maximum(left, right) if operation == MAXIMUM else minimum(left, right), left)
    return left * right if operation == PRODUCT else left + right


cdef inline vec combine_lanes(Operation operation, vec value) noexcept nogil:
    cdef int level
    for level in range(4):
        if (8 >> level) < LANES:
            value = combine(operation, even_blocks(value, value, 8 >> level), odd_blocks(value, value, 8 >> level))
    return value


cdef inline Sums combine_sums(Operation operation, Sums left, Sums right) noexcept nogil:
    return Sums(combine(operation, left.total, right.total), left.extra + right.extra)


cdef inline vec finite_maximum(vec largest) noexcept nogil:
    """A center for exponentials. Terms that are all -inf must sum to zero, as others may follow them."""
    return maximum(splat(-3.4028234663852886e38 if sizeof(real) == 4 else -1.7976931348623157e308), largest)


cdef inline Sums term(Operation operation, vec value, vec center) noexcept nogil:
    cdef vec distance = value - center, zero = splat(0)
    if operation == NORMALIZE:
        return Sums(distance, distance * distance)
    if operation == SOFTMAX:
        return Sums(exp_nonpositive(distance), zero)
    if operation == LOG_SOFTMAX:
        return Sums(if_equal(distance, zero, zero, exp_nonpositive(distance)), if_equal(distance, zero, splat(1), zero))
    return Sums(value, zero)


cdef inline Sums terms(
    Operation operation, Matrix source, int count, int lanes, vec center, Matrix kept,
) noexcept nogil:
    """Combine one vector or four. SOFTMAX leaves their exponentials in `kept`."""
    cdef Sums found[4]
    cdef const real* start
    cdef int index
    for index in range(count):
        start = source.data + index * source.pitch
        found[index] = term(operation, load(start) if lanes == LANES else load_part(start, lanes), center)
        if operation == SOFTMAX:
            store(kept.data + index * kept.pitch, found[index].total)
    if count == 1:
        return found[0]
    return combine_sums(
        operation, combine_sums(operation, found[0], found[1]), combine_sums(operation, found[2], found[3])
    )

# The optimisers: one pass over a piece of a parameter, its gradient and its moments. The compiler vectorises them.

from libc.math cimport fabs, sqrt

from fastconv._core.parallel cimport Worker
from fastconv._native.base.simd cimport LANES, lane_sum, load_part, real, splat, vec
from fastconv._native.base.tensor cimport Size

cdef enum:
    UPDATED_IN_A_TASK = 16384

# `Rule` in nn/optimizers.py describes the fields.
ctypedef struct Rule:
    bint adaptive
    bint nesterov
    real rate
    real penalty
    real shrink
    real first_decay
    real first_gain
    real second_decay
    real second_gain
    real epsilon
    real negligible

ctypedef struct ParameterPiece:
    real* values
    const real* gradient
    real* first
    real* second
    Size count
    bint is_finite

ctypedef struct Update:
    Rule rule
    ParameterPiece* pieces


cdef void check_task(const void* shared, Size index, Worker* worker) noexcept nogil:
    cdef ParameterPiece* piece = (<const Update*>shared).pieces + index
    cdef vec zeros = splat(0)
    cdef Size start = 0
    while start < piece.count:
        # Zero times an infinity or a NaN is NaN.
        zeros += load_part(piece.gradient + start, min(piece.count - start, LANES)) * splat(0)
        start += LANES
    piece.is_finite = lane_sum(zeros) == 0


cdef inline real decayed(real moment, real decay, real term, real negligible) noexcept nogil:
    """The moments of a dead unit would sink into the subnormal numbers, which are slow, and stay there."""
    moment = moment * decay + term
    return 0 if <real>fabs(moment) < negligible else moment


cdef void update_task(const void* shared, Size task, Worker* worker) noexcept nogil:
    cdef Rule rule = (<const Update*>shared).rule
    cdef ParameterPiece piece = (<const Update*>shared).pieces[task]
    cdef real gradient, first, second
    cdef real direct = rule.nesterov, carried = rule.first_decay if rule.nesterov else 1
    cdef Size index
    if rule.adaptive:
        for index in range(piece.count):
            gradient = piece.gradient[index] + rule.penalty * piece.values[index]
            first = decayed(piece.first[index], rule.first_decay, rule.first_gain * gradient, rule.negligible)
            second = decayed(
                piece.second[index], rule.second_decay, rule.second_gain * gradient * gradient, rule.negligible
            )
            piece.first[index], piece.second[index] = first, second
            piece.values[index] = (
                piece.values[index] * rule.shrink - rule.rate * first / (<real>sqrt(second) + rule.epsilon)
            )
    elif piece.first:
        for index in range(piece.count):
            gradient = piece.gradient[index] + rule.penalty * piece.values[index]
            first = decayed(piece.first[index], rule.first_decay, gradient, rule.negligible)
            piece.first[index] = first
            piece.values[index] -= rule.rate * (direct * gradient + carried * first)
    else:
        for index in range(piece.count):
            piece.values[index] -= rule.rate * (piece.gradient[index] + rule.penalty * piece.values[index])

# Elementwise operations on runs of whole vectors. `Instruction` in _ops/elementwise.py describes them.
# Builds on base/activate.pxi.

from libc.math cimport cos, sin

from fastconv._native.base.activation cimport (
    Activation, Clamp, clamp_of, input_gradient, leak_and_clamp, leaked,
)
from fastconv._native.base.functions cimport (
    erf, exp, exp_nonpositive, expm1, floor, largest_angle, log, log1p, nearest_whole, sine, square_root,
)
from fastconv._native.base.simd cimport (
    LANES, absolute, if_equal, if_greater, lane, lanes_at_least, load, maximum, minimum, real, splat, store, vec,
)
from fastconv._native.base.tensor cimport Size

cdef enum Opcode:
    ACTIVATE, ADD, MULTIPLY, MULTIPLY_ADD, SUBTRACT, DIVIDE, MAXIMUM, MINIMUM, LESS, LESS_OR_EQUAL, EQUAL, WHERE, LEAK
    ABSOLUTE, SQUARE_ROOT, EXP, EXPM1, LOG, LOG1P, SOFTPLUS, ERF, SINE, COSINE, FLOOR, ROUND, GRADIENT

cdef tuple OPCODE_NAMES = (
    "activate", "add", "multiply", "multiply_add", "subtract", "divide", "maximum", "minimum", "less", "less_equal",
    "equal", "where", "leak", "absolute", "sqrt", "exp", "expm1", "log", "log1p", "softplus", "erf", "sin", "cos",
    "floor", "rint", "gradient",
)

# The numbers are those of places: first the arrays of the pass, then temporary blocks.
ctypedef struct Instruction:
    Opcode opcode
    int target
    int sources[3]
    Activation activation

# Vectors that lie `step` numbers apart: a whole vector, or none where all are the same.
ctypedef struct Place:
    real* data
    Size step


cdef vec far_sine(vec angle, bint is_cosine) noexcept nogil:
    cdef real found[LANES]
    cdef int index
    for index in range(LANES):
        found[index] = cos(lane(angle, index)) if is_cosine else sin(lane(angle, index))
    return if_greater(absolute(angle), largest_angle(), load(found), sine(angle, 0.5 if is_cosine else 0))


cdef inline vec computed(Opcode opcode, const Activation* activation, vec first, vec second, vec third) noexcept nogil:
    if opcode == ADD:
        return first + second
    if opcode == MULTIPLY:
        return first * second
    if opcode == MULTIPLY_ADD:
        return first * second + third
    if opcode == SUBTRACT:
        return first - second
    if opcode == DIVIDE:
        return first / second
    if opcode == MAXIMUM:
        return if_equal(first, first, maximum(first, second), first)
    if opcode == MINIMUM:
        return if_equal(first, first, minimum(first, second), first)
    if opcode == LESS:
        return if_greater(second, first, splat(1), splat(0))
    if opcode == LESS_OR_EQUAL:
        return if_greater(second, first, splat(1), if_equal(first, second, splat(1), splat(0)))
    if opcode == EQUAL:
        return if_equal(first, second, splat(1), splat(0))
    if opcode == WHERE:
        return if_equal(first, splat(0), third, second)
    if opcode == LEAK:
        return leaked(first, second)
    if opcode == ABSOLUTE:
        return absolute(first)
    if opcode == SQUARE_ROOT:
        return square_root(first)
    if opcode == EXP:
        return exp(first)
    if opcode == EXPM1:
        return expm1(first)
    if opcode == LOG:
        return log(first)
    if opcode == LOG1P:
        return log1p(first)
    if opcode == SOFTPLUS:
        return maximum(splat(0), first) + log1p(exp_nonpositive(-absolute(first)))
    if opcode == ERF:
        return erf(first)
    if opcode == SINE or opcode == COSINE:
        if lanes_at_least(absolute(first), largest_angle()):
            return far_sine(first, opcode == COSINE)
        return sine(first, 0.5 if opcode == COSINE else 0)
    if opcode == FLOOR:
        return floor(first)
    if opcode == ROUND:
        return nearest_whole(first)
    return splat(activation.scale) * input_gradient(
        activation.kind, first, second, splat(activation.slope), splat(activation.lower), splat(activation.upper)
    )


cdef inline void run_as(
    Opcode opcode, bint clamps, const Instruction* instruction, const Place* places, Size vectors,
) noexcept nogil:
    # Local copies stay in registers, although a vector store may alias anything.
    cdef Place first = places[instruction.sources[0]], second = places[instruction.sources[1]]
    cdef Place third = places[instruction.sources[2]]
    cdef Activation activation = instruction.activation
    cdef Clamp limits = clamp_of(&activation)
    cdef real* target = places[instruction.target].data
    cdef Size index
    cdef vec value
    for index in range(vectors):
        value = computed(
            opcode, &activation, load(first.data + index * first.step), load(second.data + index * second.step),
            load(third.data + index * third.step),
        )
        store(target + index * LANES, leak_and_clamp(value, &limits) if clamps else value)


cdef inline void run_clamped(Opcode opcode, const Instruction* own, const Place* places, Size vectors) noexcept nogil:
    cdef Clamp limits = clamp_of(&own.activation)
    if limits.leaks or limits.clamps:
        run_as(opcode, True, own, places, vectors)
    else:
        run_as(opcode, False, own, places, vectors)


cdef void run_instruction(const Instruction* instruction, const Place* places, Size vectors) noexcept nogil:
    cdef Place source = places[instruction.sources[0]]
    cdef real* target = places[instruction.target].data
    cdef Size index
    cdef Opcode opcode = instruction.opcode
    # Each call names its opcode, so that it gets a loop of its own. The rare and the slow share one.
    if opcode == ACTIVATE:
        activate_vectors(&instruction.activation, source.data, target, NULL, NULL, vectors if source.step else 1)
        for index in range(1, 0 if source.step else vectors):
            store(target + index * LANES, load(target))
    elif opcode == ADD:
        run_clamped(ADD, instruction, places, vectors)
    elif opcode == MULTIPLY:
        run_clamped(MULTIPLY, instruction, places, vectors)
    elif opcode == MULTIPLY_ADD:
        run_clamped(MULTIPLY_ADD, instruction, places, vectors)
    elif opcode == SUBTRACT:
        run_as(SUBTRACT, False, instruction, places, vectors)
    elif opcode == DIVIDE:
        run_as(DIVIDE, False, instruction, places, vectors)
    elif opcode == MAXIMUM:
        run_as(MAXIMUM, False, instruction, places, vectors)
    elif opcode == MINIMUM:
        run_as(MINIMUM, False, instruction, places, vectors)
    elif opcode == LESS:
        run_as(LESS, False, instruction, places, vectors)
    elif opcode == WHERE:
        run_as(WHERE, False, instruction, places, vectors)
    elif opcode == LEAK:
        run_as(LEAK, False, instruction, places, vectors)
    elif opcode == ABSOLUTE:
        run_as(ABSOLUTE, False, instruction, places, vectors)
    elif opcode == SQUARE_ROOT:
        run_as(SQUARE_ROOT, False, instruction, places, vectors)
    elif opcode == EXP:
        run_as(EXP, False, instruction, places, vectors)
    elif opcode == GRADIENT:
        run_as(GRADIENT, False, instruction, places, vectors)
    else:
        run_as(opcode, False, instruction, places, vectors)

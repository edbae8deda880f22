# The loops that apply an `Activation` to numbers in the cache. They are not inlined, so a module has them once.

from fastconv._native.base.activation cimport (
    CLAMP, GELU, GELU_TANH, HARD_SIGMOID, HARD_SWISH, MISH, PRELU, SIGMOID, SILU, TANH, Activation, ActivationKind,
    activated,
)
from fastconv._native.base.functions cimport interleaved_void
from fastconv._native.base.simd cimport LANES, load, real, splat, store, vec
from fastconv._native.base.tensor cimport Size

cdef enum:
    IN_FLIGHT = 4  # vectors, whose long chains of arithmetic overlap

# Rows of whole vectors. `source`, which may be `target`, is laid out like it.
ctypedef struct VectorRows:
    const real* source
    real* target
    const real* addend  # optional, added last
    const real* slopes  # for PRELU
    Size count
    Size step
    Size addend_step
    Size slope_step
    Size vectors  # in a row


cdef inline void activate_as(ActivationKind kind, const Activation* activation, VectorRows rows) noexcept nogil:
    cdef vec slope = splat(activation.slope), lower = splat(activation.lower), upper = splat(activation.upper)
    cdef vec scale = splat(activation.scale), shift = splat(activation.shift)
    cdef vec values[IN_FLIGHT]
    cdef Size offsets[IN_FLIGHT]
    cdef Size first = 0, last = rows.count - 1, column
    cdef int row
    while first <= last:
        # A last group that is not full repeats a row. It stores nothing until it has loaded everything.
        for row in range(IN_FLIGHT):
            offsets[row] = min(first + row, last) * rows.step
        for column in range(rows.vectors):
            for row in range(IN_FLIGHT):
                if kind == PRELU:
                    slope = load(rows.slopes + min(first + row, last) * rows.slope_step + column * LANES)
                values[row] = load(rows.source + offsets[row] + column * LANES)
                values[row] = activated(kind, values[row], slope, lower, upper) * scale + shift
            if rows.addend:
                for row in range(IN_FLIGHT):
                    values[row] += load(rows.addend + min(first + row, last) * rows.addend_step + column * LANES)
            for row in range(IN_FLIGHT):
                store(rows.target + offsets[row] + column * LANES, values[row])
        first += IN_FLIGHT


cdef interleaved_void activate_rows(const Activation* activation, const VectorRows* rows) noexcept nogil:
    # Each call names its kind, so that each gets a loop of its own.
    if activation.kind == CLAMP:
        activate_as(CLAMP, activation, rows[0])
    elif activation.kind == PRELU:
        activate_as(PRELU, activation, rows[0])
    elif activation.kind == SIGMOID:
        activate_as(SIGMOID, activation, rows[0])
    elif activation.kind == TANH:
        activate_as(TANH, activation, rows[0])
    elif activation.kind == SILU:
        activate_as(SILU, activation, rows[0])
    elif activation.kind == GELU:
        activate_as(GELU, activation, rows[0])
    elif activation.kind == GELU_TANH:
        activate_as(GELU_TANH, activation, rows[0])
    elif activation.kind == HARD_SIGMOID:
        activate_as(HARD_SIGMOID, activation, rows[0])
    elif activation.kind == HARD_SWISH:
        activate_as(HARD_SWISH, activation, rows[0])
    else:
        activate_as(MISH, activation, rows[0])


cdef inline void activate_vectors(
    const Activation* activation, const real* source, real* target, const real* addend, const real* slopes,
    Size vectors,
) noexcept nogil:
    cdef VectorRows rows = VectorRows(source, target, addend, slopes, vectors, LANES, LANES, LANES, 1)
    activate_rows(activation, &rows)

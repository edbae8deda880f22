# Turns weights into a `Sum` of sums.pxi: which terms, in which order, and the quickest form that keeps that order.
# Builds on sums.pxi.

from libc.float cimport DBL_EPSILON
from libc.math cimport fabs
from libc.stdint cimport int64_t

from fastconv._native.base.simd cimport LANES, real
from fastconv._native.base.tensor cimport Size

cdef enum:
    MOST_LEVELS = 40
    MOST_BOX_TERMS = 6  # from the top level
    MOST_LEVEL_TERMS = 2 * MOST_LEVELS + MOST_BOX_TERMS

# The weights in C order, with the size of each of their axes and what a step along it is among the rows.
ctypedef struct StencilTaps:
    const double* weights
    Size count
    Size shape[3]
    Size row_step[3]
    Size offset_step[3]

# A moving sum. Each level adds up three or four sums of the level below, and `Sum` takes a few of each.
ctypedef struct Levels:
    int count
    real weight
    Size radix[MOST_LEVELS + 1]
    Size first_row[MOST_LEVELS + 2]  # of each level's ring, if the sum runs down the rows


cdef inline real as_real(double weight) noexcept nogil:
    return <real><int64_t>weight if sizeof(real) == 2 else <real>weight


cdef double negligible(const StencilTaps* taps) noexcept nogil:
    """SciPy ignores weights and differences up to this. For a kernel that is tiny throughout it would be wrong."""
    cdef Size index
    for index in range(taps.count):
        if fabs(taps.weights[index]) >= 1e-6:
            return DBL_EPSILON
    return 0


cdef inline Term term_at(const StencilTaps* taps, Size index) noexcept nogil:
    cdef Term term = Term(0, 0, as_real(taps.weights[index]))
    cdef int axis
    for axis in range(2, -1, -1):
        term.row += index % taps.shape[axis] * taps.row_step[axis]
        term.offset += index % taps.shape[axis] * taps.offset_step[axis]
        index //= taps.shape[axis]
    return term


cdef void list_terms(Sum* sum, const StencilTaps* taps, Term* terms, double smallest) noexcept nogil:
    """In C order, without weights up to `smallest` in size."""
    cdef Size plane, row, tap
    cdef const double* weight = taps.weights
    sum.form, sum.terms, sum.count, sum.start = LISTED, terms, 0, 0
    for plane in range(taps.shape[0]):
        for row in range(taps.shape[1]):
            for tap in range(taps.shape[2]):
                if not fabs(weight[0]) <= smallest:
                    terms[sum.count] = Term(
                        plane * taps.row_step[0] + row * taps.row_step[1] + tap * taps.row_step[2],
                        plane * taps.offset_step[0] + row * taps.offset_step[1] + tap * taps.offset_step[2],
                        as_real(weight[0]),
                    )
                    sum.count += 1
                weight += 1


cdef TermForm symmetry(const StencilTaps* taps, double tolerance) noexcept nogil:
    cdef bint is_even = taps.count % 2, is_odd = is_even
    cdef Size index
    cdef double left, right
    for index in range(taps.count // 2):
        left, right = taps.weights[index], taps.weights[taps.count - 1 - index]
        is_even &= left == right or fabs(left - right) <= tolerance
        is_odd &= left == -right or fabs(left + right) <= tolerance
    return EVEN if is_even else ODD if is_odd else LISTED


cdef void order_as_line(Sum* sum, const StencilTaps* taps, Term* terms, TermForm form) noexcept nogil:
    """As `scipy.ndimage.correlate1d`: the centre and then pairs from the ends inward, or else the last tap first."""
    cdef Size index, last = taps.count - 1
    sum.form, sum.terms, sum.count, sum.start = form, terms, taps.count, -0.0
    terms[0] = term_at(taps, last if form == LISTED else last // 2)
    for index in range(last):
        terms[1 + index] = term_at(taps, index if form == LISTED else last - index // 2 if index % 2 else index // 2)


cdef void order_as_cross(Sum* sum, const StencilTaps* taps, Term* terms, int rank) noexcept nogil:
    """As `scipy.ndimage.laplace`, for three taps on each axis: a second difference along one axis after another."""
    cdef Size centre = taps.count // 2, step = taps.count
    cdef int axis
    sum.form, sum.terms, sum.count, sum.start = CROSS, terms, 1 + 2 * rank, -0.0
    terms[0] = term_at(taps, centre)
    terms[0].weight = as_real(-2)
    for axis in range(rank):
        step //= 3
        terms[1 + 2 * axis], terms[2 + 2 * axis] = term_at(taps, centre - step), term_at(taps, centre + step)


cdef void share_loads(Sum* sum, const StencilTaps* taps, real* weights, bint has_group) noexcept nogil:
    """Give a sum of every weight a quicker form, if its axes lie in the order of the memory's."""
    cdef Size sizes[3]
    cdef Size index
    cdef int axis, place, previous = -1
    sizes[0] = sizes[1] = sizes[2] = sum.step = 1
    for axis in range(3):
        if taps.shape[axis] > 1:
            place = 2 if taps.offset_step[axis] else 1 if taps.row_step[axis] == 1 else 0
            if place <= previous:
                return
            sizes[place], previous = taps.shape[axis], place
            if place == 2:
                sum.step = taps.offset_step[axis]
            elif place == 0:
                sum.rows_per_plane = taps.row_step[axis]
    if has_group and sum.fuses and sizes[1] >= GROUP - 1 and sizes[0] == sizes[2] == 1:
        sum.form = COLUMN
    elif has_group and sizes[1] >= max(GRID_ROWS - 1, 2) and sizes[2] > 1:
        sum.form = NARROW_GRID if sizes[2] == 3 else GRID
    elif sum.fuses and sum.step == 1 and sizes[2] > LANES and sizeof(real) > 2:
        sum.form = SPACED
    else:
        return
    sum.weights, sum.planes, sum.height, sum.width = weights, sizes[0], sizes[1], sizes[2]
    for index in range(taps.count):
        weights[index] = as_real(taps.weights[index])


cdef void order_as_levels(
    Sum* sum, Levels* levels, Term* terms, Size width, Size step, real weight, Size level_rows,
) noexcept nogil:
    """A term's row is its level's first. Nothing is subtracted, so no element leaves a trace outside its windows."""
    cdef Size offset = 0, radix, _index
    sum.form, sum.terms, sum.count, sum.start, levels.count = LISTED, terms, 0, -0.0, 0
    levels.weight, levels.first_row[0] = weight, 0
    while width:
        radix = width + 1 if width <= MOST_BOX_TERMS else 3 if width % 3 < width % 4 else 4
        for _index in range(width % radix):
            terms[sum.count] = Term(levels.count * level_rows, offset, 1 if levels.count else weight)
            sum.count, offset = sum.count + 1, offset + step
        width, step = width // radix, step * radix
        levels.radix[levels.count] = radix
        levels.first_row[levels.count + 1] = levels.first_row[levels.count] + (step if width else offset)
        levels.count += width > 0

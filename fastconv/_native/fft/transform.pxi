# The FFT, in place on `2 * n` reals: their first half counts as the real parts and their second as the imaginary ones.
#
# That takes a real polynomial modulo x^2n + 1 to a complex one modulo x^n - i, so real data needs no further step.
# A stage splits each block, the remainder modulo x^m - c, into the remainders modulo x^(m / radix) - r for the roots
# r of c. The bins come out in an order that only the inverse needs to know. _fft/tables.py makes the roots.

from fastconv._native.base.simd cimport LANES, even_blocks, load, odd_blocks, prefetch, real, splat, store, vec
from fastconv._native.base.tensor cimport Size

cdef enum:
    MOST_STAGES = 24
    MOST_RADIX = 5
    FAR_BYTES = 32 << 10
    AHEAD_BYTES = 256
    LANE_LEVELS = (LANES > 1) + (LANES > 2) + (LANES > 4) + (LANES > 8)

ctypedef struct Complex:
    vec re, im

ctypedef struct Butterflies:
    int radix
    Size length  # of the blocks that it splits
    const real* roots  # for each block, the powers 1 to radix - 1 of a root of its c

ctypedef struct Transform:
    Size n
    int count
    Butterflies stages[MOST_STAGES]  # down to blocks of one vector
    const real* pair_roots  # for each pair of vectors, and each level within them
    const real* lane_roots  # for each level, what its lanes add to that


cdef inline Complex get(const real* place, Size n) noexcept nogil:
    return Complex(load(place), load(place + n))


cdef inline void put(real* place, Size n, Complex value) noexcept nogil:
    store(place, value.re)
    store(place + n, value.im)


cdef inline Complex root_at(const real* roots, Size index) noexcept nogil:
    return Complex(splat(roots[2 * index]), splat(roots[2 * index + 1]))


cdef inline Complex plus(Complex left, Complex right) noexcept nogil:
    return Complex(left.re + right.re, left.im + right.im)


cdef inline Complex minus(Complex left, Complex right) noexcept nogil:
    return Complex(left.re - right.re, left.im - right.im)


cdef inline Complex scaled(Complex value, real factor) noexcept nogil:
    return Complex(value.re * splat(factor), value.im * splat(factor))


cdef inline Complex times(Complex value, Complex factor, bint conjugates) noexcept nogil:
    if conjugates:
        return Complex(value.re * factor.re + value.im * factor.im, value.im * factor.re - value.re * factor.im)
    return Complex(value.re * factor.re - value.im * factor.im, value.im * factor.re + value.re * factor.im)


cdef inline void cross(Complex* x, int up, int down, Complex even, Complex odd, bint is_inverse) noexcept nogil:
    """Two bins of a small transform are `even` plus and minus i times `odd`."""
    x[down if is_inverse else up] = Complex(even.re - odd.im, even.im + odd.re)
    x[up if is_inverse else down] = Complex(even.re + odd.im, even.im - odd.re)


cdef inline void butterfly(Complex* x, int radix, bint is_inverse) noexcept nogil:
    cdef Complex first = x[0], outer, inner, outer_odd, inner_odd
    cdef double cosine = 0.30901699437494745, sine = 0.9510565162951535  # of a fifth of a turn
    cdef double cosine_2 = -0.8090169943749475, sine_2 = 0.5877852522924731  # and of two
    if radix == 2:
        x[0], x[1] = plus(first, x[1]), minus(first, x[1])
        return
    outer, outer_odd = plus(x[1], x[radix - 1]), minus(x[1], x[radix - 1])
    if radix == 3:
        x[0] = plus(first, outer)
        cross(x, 1, 2, plus(first, scaled(outer, -0.5)), scaled(outer_odd, 0.8660254037844386), is_inverse)
    elif radix == 4:
        inner = plus(first, x[2])
        cross(x, 1, 3, minus(first, x[2]), outer_odd, is_inverse)
        x[0], x[2] = plus(inner, outer), minus(inner, outer)
    else:
        inner, inner_odd = plus(x[2], x[3]), minus(x[2], x[3])
        x[0] = plus(first, plus(outer, inner))
        cross(
            x, 1, 4, plus(plus(first, scaled(outer, cosine)), scaled(inner, cosine_2)),
            plus(scaled(outer_odd, sine), scaled(inner_odd, sine_2)), is_inverse,
        )
        cross(
            x, 2, 3, plus(plus(first, scaled(outer, cosine_2)), scaled(inner, cosine)),
            plus(scaled(outer_odd, sine_2), scaled(inner_odd, -sine)), is_inverse,
        )


cdef inline void split_as(
    real* place, Size n, const real* roots, Size blocks, Size part, Size width, int radix, bint is_inverse,
) noexcept nogil:
    """The first `width` columns of some blocks, each `radix` parts long. The last two arguments are constants."""
    cdef Complex x[MOST_RADIX]
    cdef Complex factors[MOST_RADIX]
    cdef Size column, _block
    cdef bint is_far = part * sizeof(real) >= FAR_BYTES
    cdef int index
    for _block in range(blocks):
        for index in range(1, radix):
            factors[index] = root_at(roots, index - 1)
        column = 0
        while column < width:
            if is_far:
                for index in range(radix):
                    prefetch(place + index * part + column + AHEAD_BYTES // sizeof(real))
                    prefetch(place + index * part + column + AHEAD_BYTES // sizeof(real) + n)
            for index in range(radix):
                x[index] = get(place + index * part + column, n)
                if index and not is_inverse:
                    x[index] = times(x[index], factors[index], False)
            butterfly(x, radix, is_inverse)
            for index in range(radix):
                if index and is_inverse:
                    x[index] = times(x[index], factors[index], True)
                put(place + index * part + column, n, x[index])
            column += LANES
        place, roots = place + radix * part, roots + 2 * (radix - 1)


cdef inline void split_either_way(
    real* place, Size n, const real* roots, Size blocks, Size part, Size width, int radix, bint is_inverse,
) noexcept nogil:
    if is_inverse:
        split_as(place, n, roots, blocks, part, width, radix, True)
    else:
        split_as(place, n, roots, blocks, part, width, radix, False)


cdef void run_stage(
    const Transform* transform, int number, real* data, Size block, Size blocks, Size column, Size width,
    bint is_inverse,
) noexcept nogil:
    """Some columns of some blocks. A width of 0 stands for all."""
    cdef const Butterflies* stage = &transform.stages[number]
    cdef Size n = transform.n, part = stage.length // stage.radix
    cdef real* place = data + block * stage.length + column
    cdef const real* roots = stage.roots + 2 * (stage.radix - 1) * block
    width = width if width else part
    if stage.radix == 4 and part == LANES:
        split_either_way(place, n, roots, blocks, LANES, LANES, 4, is_inverse)
    elif stage.radix == 4:
        split_either_way(place, n, roots, blocks, part, width, 4, is_inverse)
    elif stage.radix == 2:
        split_either_way(place, n, roots, blocks, part, width, 2, is_inverse)
    elif stage.radix == 3:
        split_either_way(place, n, roots, blocks, part, width, 3, is_inverse)
    else:
        split_either_way(place, n, roots, blocks, part, width, 5, is_inverse)


cdef inline void exchange(Complex* x, int size) noexcept nogil:
    x[0], x[1] = (
        Complex(even_blocks(x[0].re, x[1].re, size), even_blocks(x[0].im, x[1].im, size)),
        Complex(odd_blocks(x[0].re, x[1].re, size), odd_blocks(x[0].im, x[1].im, size)),
    )


cdef inline void split_lanes(
    const Transform* transform, real* data, Size start, Size stop, bint is_inverse,
) noexcept nogil:
    """The stages within vectors. Two vectors trade halves of their blocks, so that each sum fills a vector."""
    cdef const real* roots = transform.pair_roots + start // (2 * LANES) * 2 * LANE_LEVELS
    cdef const real* lane_roots = transform.lane_roots
    cdef Size n = transform.n
    cdef Complex x[2]
    cdef Complex factor
    cdef int turn, level
    while start < stop:
        x[0], x[1] = get(data + start, n), get(data + start + LANES, n)
        for turn in range(LANE_LEVELS):
            level = LANE_LEVELS - 1 - turn if is_inverse else turn
            factor = times(get(lane_roots + 2 * LANES * level, LANES), root_at(roots, level), False)
            if not is_inverse:
                exchange(x, LANES >> (level + 1))
                x[1] = times(x[1], factor, False)
            butterfly(x, 2, is_inverse)
            if is_inverse:
                x[1] = times(x[1], factor, True)
                exchange(x, LANES >> (level + 1))
        put(data + start, n, x[0])
        put(data + start + LANES, n, x[1])
        start, roots = start + 2 * LANES, roots + 2 * LANE_LEVELS


cdef void finish_block(const Transform* transform, int first, real* data, Size block, bint is_inverse) noexcept nogil:
    """All stages from `first` on, for one of its blocks, which should fit the first-level cache."""
    cdef Size length = transform.stages[first].length, blocks
    cdef int turn, number
    if is_inverse:
        split_lanes(transform, data, block * length, (block + 1) * length, True)
    for turn in range(transform.count - first):
        number = transform.count - 1 - turn if is_inverse else first + turn
        blocks = length // transform.stages[number].length
        run_stage(transform, number, data, block * blocks, blocks, 0, 0, is_inverse)
    if not is_inverse:
        split_lanes(transform, data, block * length, (block + 1) * length, False)

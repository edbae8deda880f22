# Runs a list of minima and maxima of whole rows, which filters/_programs.py makes for a footprint and a rank.

from libc.stdint cimport int64_t

from fastconv._native.base.keys cimport higher, key, keys, load_keys, lower, store_keys
from fastconv._native.base.simd cimport LANES, divide_up
from fastconv._native.base.tensor cimport Size
from fastconv.filters.operations cimport EXCHANGE, HIGHEST, LOWEST, MOST_OPERANDS, SLIDING_HIGHEST

# It names rows by their place in a table. A target may be an operand too, except in a slide.
ctypedef struct RowInstruction:
    int64_t operation
    int64_t count
    int64_t reach  # how many more pixels than the output has the later instructions read
    int64_t targets[2]
    int64_t operands[MOST_OPERANDS]
    int64_t shifts[MOST_OPERANDS]  # in pixels


cdef inline keys extreme(keys left, keys right, bint is_highest) noexcept nogil:
    return higher(left, right) if is_highest else lower(left, right)


cdef inline keys extreme_at(const key** rows, int count, Size place, bint is_highest) noexcept nogil:
    cdef keys found = load_keys(rows[0] + place)
    cdef int index
    for index in range(1, count):
        found = extreme(found, load_keys(rows[index] + place), is_highest)
    return found


cdef inline void pick_along(const key** operands, int count, key* target, Size size, bint is_highest) noexcept nogil:
    cdef const key* rows[MOST_OPERANDS]
    cdef Size place = 0
    cdef int index
    for index in range(count):
        rows[index] = operands[index]
    while place < size - LANES:
        store_keys(target + place, extreme_at(rows, count, place, is_highest))
        place += LANES
    store_keys(target + size - LANES, extreme_at(rows, count, size - LANES, is_highest))


cdef inline void pick_of(const key** operands, Size count, key* target, Size size, bint is_highest) noexcept nogil:
    if count <= 2:
        pick_along(operands, 2, target, size, is_highest)
    elif count == 3:
        pick_along(operands, 3, target, size, is_highest)
    else:
        pick_along(operands, 4, target, size, is_highest)


cdef inline void pick_rows(const key** operands, Size count, key* target, Size size, bint is_highest) noexcept nogil:
    """`size` is at least a vector. The last vector overlaps the one before it."""
    if is_highest:
        pick_of(operands, count, target, size, True)
    else:
        pick_of(operands, count, target, size, False)


cdef inline void exchange_rows(const key* left, const key* right, key* low, key* high, Size vectors) noexcept nogil:
    cdef keys first, second
    cdef Size index
    for index in range(vectors):
        first, second = load_keys(left + index * LANES), load_keys(right + index * LANES)
        store_keys(low + index * LANES, lower(first, second))
        store_keys(high + index * LANES, higher(first, second))


cdef void slide_along(const key* row, key* target, Size step, Size size, Size count, bint is_highest) noexcept nogil:
    """The extremes of `size` windows of `count` vectors that lie `step` elements apart (van Herk, Gil and Werman).

    Each window is the end of one block of `count` vectors and the start of the next.
    """
    cdef Size block, index, kept
    cdef keys found
    for block in range(divide_up(size, count)):
        kept = min(count, size - block * count)
        found = load_keys(row + (count - 1) * step)
        for index in range(count - 1, -1, -1):
            found = extreme(found, load_keys(row + index * step), is_highest)
            if index < kept:
                store_keys(target + index * step, found)
        row += count * step
        for index in range(1, kept):
            found = extreme(load_keys(row) if index == 1 else found, load_keys(row + (index - 1) * step), is_highest)
            store_keys(target + index * step, extreme(found, load_keys(target + index * step), is_highest))
        target += count * step


cdef void run_program(const RowInstruction* step, Size count, key** rows, Size elements, Size channels) noexcept nogil:
    """Only the last instruction keeps within `elements`, or one vector. The others read and write whole vectors."""
    cdef const RowInstruction* last = step + count - 1
    cdef const key* operands[MOST_OPERANDS]
    cdef Size vectors, index
    while step <= last:
        vectors = <size_t>(elements + step.reach * channels + LANES - 1) // LANES
        for index in range(2):
            operands[index] = rows[step.operands[index]] + step.shifts[index] * channels
        if step.operation == EXCHANGE:
            exchange_rows(operands[0], operands[1], rows[step.targets[0]], rows[step.targets[1]], vectors)
        elif step.operation == LOWEST or step.operation == HIGHEST:
            for index in range(2, MOST_OPERANDS):
                operands[index] = rows[step.operands[index]] + step.shifts[index] * channels
            pick_rows(
                operands, step.count, rows[step.targets[0]],
                max(elements, <Size>LANES) if step == last else vectors * LANES, step.operation == HIGHEST,
            )
        else:
            for index in range(min(channels, vectors)):
                slide_along(
                    operands[0] + index * LANES, rows[step.targets[0]] + index * LANES, channels * LANES,
                    divide_up(vectors - index, channels), step.count, step.operation == SLIDING_HIGHEST,
                )
        step += 1

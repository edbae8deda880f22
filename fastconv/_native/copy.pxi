# One strided copy for every change of layout: loading, storing, and packing weights.

from libc.string cimport memset

from fastconv._native.simd cimport (
    LANES, even_blocks, load, load_part, odd_blocks, prefetch, real, splat, store, store_part, vec,
)
from fastconv._native.tensor cimport Size

ctypedef struct Extent:
    Size count
    Size source_step
    Size target_step

ctypedef struct Copy:
    int rank
    Extent axes[6]

cdef enum:
    AHEAD_BYTES = 256  # along each line of a transposed square, which are too many for the hardware to follow

cdef real ZERO = 0


cdef inline void add_axis(Copy* copy, Size count, Size source_step, Size target_step) noexcept nogil:
    if count != 1:
        copy.axes[copy.rank] = Extent(count, source_step, target_step)
        copy.rank += 1


cdef inline Extent take_axis(Copy* copy, int axis) noexcept nogil:
    """Remove an axis and return it; axis -1 is one of length one."""
    cdef Extent taken = Extent(1, 0, 0)
    cdef int later
    if axis >= 0:
        taken = copy.axes[axis]
        copy.rank -= 1
        for later in range(axis, copy.rank):
            copy.axes[later] = copy.axes[later + 1]
    return taken


cdef inline void exchange_blocks(vec* rows, int size) noexcept nogil:
    cdef vec upper
    cdef int row
    if size < LANES:
        for row in range(LANES):
            if not row & size:
                upper = rows[row]
                rows[row] = even_blocks(upper, rows[row + size], size)
                rows[row + size] = odd_blocks(upper, rows[row + size], size)


cdef inline void transpose_square(
    const real* source, Size source_step, real* target, Size target_step, int rows, int columns, int spacing,
) noexcept nogil:
    """Transpose up to LANES rows of up to LANES numbers, of which every `spacing`-th is wanted."""
    cdef vec square[LANES]
    cdef int index
    for index in range(LANES):
        square[index] = load_part(source, columns) if index < rows else splat(0)
        prefetch(<const char*>source + AHEAD_BYTES)
        source += source_step
    exchange_blocks(square, 8)
    exchange_blocks(square, 4)
    exchange_blocks(square, 2)
    exchange_blocks(square, 1)
    for index in range(LANES):
        if index % spacing == 0 and index < columns:
            store_part(target, square[index], rows)
            prefetch(<const char*>target + AHEAD_BYTES)
            target += target_step


cdef void transpose_rectangle(const real* source, real* target, Extent rows, Extent columns) noexcept nogil:
    """`rows` is contiguous in the target, and `columns` has a step of one or two in the source."""
    cdef Size span = (columns.count - 1) * columns.source_step + 1
    cdef Size row = 0, column
    cdef const real* start
    cdef real* end
    while row < rows.count:
        column = 0
        start, end = source + row * rows.source_step, target + row
        while column < span:
            if columns.source_step == 2:
                transpose_square(
                    start + column, rows.source_step, end + column // 2 * columns.target_step, columns.target_step,
                    min(rows.count - row, LANES), min(span - column, LANES), 2,
                )
            elif row + LANES <= rows.count and column + LANES <= span:
                transpose_square(
                    start + column, rows.source_step, end + column * columns.target_step, columns.target_step,
                    LANES, LANES, 1,
                )
            else:
                transpose_square(
                    start + column, rows.source_step, end + column * columns.target_step, columns.target_step,
                    min(rows.count - row, LANES), min(span - column, LANES), 1,
                )
            column += LANES
        row += LANES


cdef void transpose_block(const real* source, real* target, Extent rows, Extent columns, Extent middle) noexcept nogil:
    """Finish LANES far-apart lines before starting others, so that the prefetcher has few streams to follow."""
    cdef bint rows_are_far = rows.source_step > max(columns.target_step, -columns.target_step)
    cdef Extent* far = &rows if rows_are_far else &columns
    cdef Size remaining = far.count, index
    while remaining > 0:
        far.count = min(remaining, LANES)
        for index in range(middle.count):
            transpose_rectangle(source + index * middle.source_step, target + index * middle.target_step, rows, columns)
        source += LANES * far.source_step
        target += LANES * far.target_step
        remaining -= LANES


cdef inline void copy_lines(const real* source, real* target, Size count, Extent lines, bint filling) noexcept nogil:
    cdef Size whole = count - count % LANES, index, _line
    cdef int rest = count % LANES
    for _line in range(lines.count):
        for index in range(whole // LANES):
            store(target + index * LANES, splat(source[0]) if filling else load(source + index * LANES))
        if rest:
            store_part(target + whole, splat(source[0]) if filling else load_part(source + whole, rest), rest)
        source += lines.source_step
        target += lines.target_step


cdef inline void copy_numbers(const real* source, real* target, Extent inner, Extent lines) noexcept nogil:
    cdef Size index, _line
    for _line in range(lines.count):
        for index in range(inner.count):
            target[index * inner.target_step] = source[index * inner.source_step]
        source += lines.source_step
        target += lines.target_step


cdef void copy_block(const real* source, real* target, Extent inner, Extent lines, Extent middle) noexcept nogil:
    cdef Size _index
    for _index in range(middle.count):
        if inner.target_step != 1:
            copy_numbers(source, target, inner, lines)
        elif inner.source_step == 1:
            copy_lines(source, target, inner.count, lines, False)
        elif source == &ZERO and inner.count >= 1024 and lines.count == 1:
            # It can claim whole cache lines without reading them first.
            memset(target, 0, inner.count * sizeof(real))
        elif inner.source_step == 0:
            copy_lines(source, target, inner.count, lines, True)
        elif inner.source_step == 2:
            # A literal step lets the compiler vectorise the commonest stride.
            copy_numbers(source, target, Extent(inner.count, 2, 1), lines)
        else:
            copy_numbers(source, target, inner, lines)
        source += middle.source_step
        target += middle.target_step


cdef inline void merge_axes(Copy* copy) noexcept nogil:
    cdef int outer = copy.rank - 1, inner
    cdef Extent* kept
    while outer >= 0:
        for inner in range(copy.rank):
            kept = &copy.axes[inner]
            if (
                inner != outer
                and copy.axes[outer].target_step == kept.target_step * kept.count
                and copy.axes[outer].source_step == kept.source_step * kept.count
            ):
                kept.count *= copy.axes[outer].count
                take_axis(copy, outer)
                break
        outer -= 1


cdef inline int nearest_axis(const Copy* copy, Size fewest) noexcept nogil:
    """The axis along which single numbers stay closest together, among those long enough to be worth a loop."""
    cdef int axis, found = -1
    cdef Size distance, least = 0
    for axis in range(copy.rank):
        distance = max(copy.axes[axis].source_step, copy.axes[axis].target_step, -copy.axes[axis].target_step)
        distance += <Size>(copy.axes[axis].count < fewest) << 56
        if found < 0 or distance < least:
            found, least = axis, distance
    return found


cdef void copy_array(const real* source, real* target, Copy copy) noexcept nogil:
    """Copy a block of any strides, with whole vectors or in-register transposes wherever the strides allow."""
    cdef int axis, along_target = -1, along_source = -1
    cdef Extent inner, lines, middle
    cdef Extent* extent
    cdef Size position[6]
    cdef bint transposing = False
    for axis in range(copy.rank):
        extent = &copy.axes[axis]
        position[axis] = 0
        if extent.count <= 0:
            return
        if extent.source_step < 0:
            source += (extent.count - 1) * extent.source_step
            target += (extent.count - 1) * extent.target_step
            extent[0] = Extent(extent.count, -extent.source_step, -extent.target_step)
    merge_axes(&copy)
    for axis in range(copy.rank):
        extent = &copy.axes[axis]
        if extent.target_step == 1:
            along_target = axis
        elif extent.source_step == 1 or (extent.source_step == 2 and along_source < 0):
            along_source = axis
    if along_target >= 0 and along_source >= 0 and copy.axes[along_target].source_step > 1:
        transposing = min(copy.axes[along_target].count, LANES) * min(copy.axes[along_source].count, LANES) > 2 * LANES
    if transposing:
        inner = take_axis(&copy, along_target)
        lines = take_axis(&copy, along_source - (along_source > along_target))
    elif along_target >= 0 and copy.axes[along_target].source_step <= 1:
        inner = take_axis(&copy, along_target)
        lines = take_axis(&copy, copy.rank - 1)
    else:
        inner = take_axis(&copy, nearest_axis(&copy, 4))
        lines = take_axis(&copy, nearest_axis(&copy, 2))
    middle = take_axis(&copy, copy.rank - 1)
    while True:
        if transposing:
            transpose_block(source, target, inner, lines, middle)
        else:
            copy_block(source, target, inner, lines, middle)
        for axis in range(copy.rank - 1, -1, -1):
            extent = &copy.axes[axis]
            position[axis] += 1
            if position[axis] < extent.count:
                source += extent.source_step
                target += extent.target_step
                break
            position[axis] = 0
            source -= (extent.count - 1) * extent.source_step
            target -= (extent.count - 1) * extent.target_step
        else:
            return


cdef void copy_between(real* array, real* scratch, Copy copy, bint into_scratch) noexcept nogil:
    """Run a copy that is described from the array to the scratch memory, in either direction."""
    cdef int axis
    cdef Extent* extent
    if into_scratch:
        copy_array(array, scratch, copy)
        return
    for axis in range(copy.rank):
        extent = &copy.axes[axis]
        extent.source_step, extent.target_step = extent.target_step, extent.source_step
    copy_array(scratch, array, copy)


cdef void fill_zeros(real* target, Copy copy) noexcept nogil:
    cdef int axis
    for axis in range(copy.rank):
        copy.axes[axis].source_step = 0
    copy_array(&ZERO, target, copy)

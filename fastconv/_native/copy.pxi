# One strided copy for every change of layout: loading, storing, and packing weights.

from libc.string cimport memset

from fastconv._native.simd cimport (
    LANES, even_blocks, load, load_part, odd_blocks, opaque, prefetch, real, splat, store, store_part, vec,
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
    MOST_WOVEN = 4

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


# Where transposed columns go: `step` apart, and `jump` further after every `run` of them.
ctypedef struct Landing:
    real* target
    Size step
    Size left  # of the run
    Size run
    Size jump
    Size ahead  # from a target to one that is written soon
    Size source_ahead


cdef inline void transpose_square(
    const real* source, Size source_step, Landing* landing, int rows, int columns, int most_rows, int most_columns,
    int spacing, bint jumps,
) noexcept nogil:
    """Transpose up to LANES rows of up to LANES numbers, of which every `spacing`-th is wanted.

    The last four arguments are constants, so the compiler drops the shuffles that a narrow block does not need.
    """
    cdef vec square[LANES]
    cdef int index, level
    for index in range(LANES):
        square[index] = load_part(source, columns) if index < most_rows and index < rows else splat(0)
        if index < most_rows and most_columns == LANES:
            prefetch(source + landing.source_ahead)
        source = <real*>opaque(source + source_step)
    for level in range(4):
        exchange_blocks(square, 1 << level if most_rows < LANES else 8 >> level)
    for index in range(most_columns):
        if index % spacing == 0 and index < columns:
            store_part(landing.target, square[index], rows)
            if most_rows == LANES:
                prefetch(landing.target + landing.ahead)
            landing.target = <real*>opaque(landing.target + landing.step)
            if jumps:
                landing.left -= 1
                landing.target += 0 if landing.left else landing.jump
                landing.left = landing.left if landing.left else landing.run


cdef void transpose_rectangle(
    const real* source, real* target, Extent rows, Extent columns, Landing landing,
) noexcept nogil:
    """`rows` is contiguous in the target, and `columns` has a step of one or two in the source."""
    cdef Size span = (columns.count - 1) * columns.source_step + 1, step = rows.source_step, row = 0, column
    cdef const real* start
    cdef int height, width
    while row < rows.count:
        column, height = 0, min(rows.count - row, LANES)
        landing.target, landing.left = target + row, landing.run
        while column < span:
            start, width = source + row * step + column, min(span - column, LANES)
            if columns.source_step == 2:
                transpose_square(start, step, &landing, height, width, LANES, LANES, 2, False)
            elif landing.jump:
                transpose_square(start, step, &landing, height, width, LANES, LANES, 1, True)
            elif height == width == LANES:
                transpose_square(start, step, &landing, LANES, LANES, LANES, LANES, 1, False)
            elif width <= LANES // 4:
                transpose_square(start, step, &landing, height, width, LANES, LANES // 4, 1, False)
            elif width <= LANES // 2:
                transpose_square(start, step, &landing, height, width, LANES, LANES // 2, 1, False)
            elif height <= LANES // 2:
                transpose_square(start, step, &landing, height, width, LANES // 2, LANES, 1, False)
            else:
                transpose_square(start, step, &landing, height, width, LANES, LANES, 1, False)
            column += LANES
        row += LANES


cdef inline Size ahead_of(Size length, Size line_step, Size middle_step) noexcept nogil:
    """From a number to one that is needed soon: along its line, or else in the lines that come next."""
    cdef Size along = AHEAD_BYTES // sizeof(real)
    return along if length > along or 0 < middle_step < along else middle_step if middle_step else LANES * line_step


cdef void transpose_block(const real* source, real* target, Extent rows, Extent columns, Extent middle) noexcept nogil:
    """Finish LANES far-apart lines before starting others, so that the prefetcher has few streams to follow."""
    cdef bint rows_are_far = rows.source_step > max(columns.target_step, -columns.target_step)
    cdef Size run = columns.count, index
    cdef Landing landing = Landing(target, columns.target_step, run, run, 0, 0, 0)
    if columns.source_step == 1 and middle.source_step == run and 0 < run % LANES < 4 * LANES - run:
        # Short lines that follow one another in the source fill whole squares together.
        landing.jump = middle.target_step - run * columns.target_step
        columns.count, middle, rows_are_far = run * middle.count, Extent(1, 0, 0), True
    landing.source_ahead = ahead_of(columns.count, rows.source_step, middle.source_step)
    landing.ahead = ahead_of(rows.count, columns.target_step, middle.target_step)
    cdef Extent* far = &rows if rows_are_far else &columns
    cdef Size remaining = far.count
    while remaining > 0:
        far.count = min(remaining, LANES)
        for index in range(middle.count):
            transpose_rectangle(
                source + index * middle.source_step, target + index * middle.target_step, rows, columns, landing
            )
        source += LANES * far.source_step
        target += LANES * far.target_step
        remaining -= LANES


cdef inline void weave(
    const real* source, real* target, Size count, Size plane_step, int channels, bint splitting,
) noexcept nogil:
    """Between planes and a few interleaved channels. With a constant number of them, the compiler uses shuffles."""
    cdef Size index
    cdef int channel
    for index in range(count):
        for channel in range(channels):
            if splitting:
                target[channel * plane_step + index] = source[index * channels + channel]
            else:
                target[index * channels + channel] = source[channel * plane_step + index]


cdef inline bint is_woven(Extent along_target, Extent along_source) noexcept nogil:
    return along_source.source_step == 1 and (
        (along_source.count <= MOST_WOVEN and along_target.source_step == along_source.count)
        or (along_target.count <= MOST_WOVEN and along_source.target_step == along_target.count)
    ) and max(along_source.count, along_target.count) >= LANES


cdef inline void weave_either_way(
    const real* source, real* target, Extent rows, Extent columns, int channels,
) noexcept nogil:
    if columns.count == channels == rows.source_step:
        weave(source, target, rows.count, columns.target_step, channels, True)
    elif rows.count == channels == columns.target_step:
        weave(source, target, columns.count, rows.source_step, channels, False)


cdef void weave_block(const real* source, real* target, Extent rows, Extent columns, Extent middle) noexcept nogil:
    cdef Size _index
    for _index in range(middle.count):
        weave_either_way(source, target, rows, columns, 2)
        weave_either_way(source, target, rows, columns, 3)
        weave_either_way(source, target, rows, columns, MOST_WOVEN)
        source += middle.source_step
        target += middle.target_step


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
            # A literal step lets the compiler vectorise the commonest strides.
            copy_numbers(source, target, Extent(inner.count, 2, 1), lines)
        elif inner.source_step == 3:
            copy_numbers(source, target, Extent(inner.count, 3, 1), lines)
        elif inner.source_step == 4:
            copy_numbers(source, target, Extent(inner.count, 4, 1), lines)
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
    cdef bint transposing = False, weaving = False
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
        weaving = is_woven(copy.axes[along_target], copy.axes[along_source])
    if transposing or weaving:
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
        if weaving:
            weave_block(source, target, inner, lines, middle)
        elif transposing:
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

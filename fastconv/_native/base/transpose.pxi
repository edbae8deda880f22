# The copies that exchange two axes, in registers.

from fastconv._native.base.simd cimport (
    LANES, exchange_blocks, load_part, opaque, prefetch, real, splat, store_part, vec,
)
from fastconv._native.base.tensor cimport Extent, Size

cdef enum:
    AHEAD_BYTES = 256  # along each line of a transposed square, which are too many for the hardware to follow
    MOST_WOVEN = 4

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

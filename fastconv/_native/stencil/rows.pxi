# What feeds a stencil: rows of `real` with their borders, from an array of any dtype and strides.
# Builds on base/convert.pxi.

from fastconv._core.shared cimport PLAIN, PRESENCE, Border, Reading, source_index
from fastconv._native.base.simd cimport (
    LANES, divide_up, exchange_blocks, if_equal, load, opaque, prefetch_far, real, splat, store, vec,
)
from fastconv._native.base.tensor cimport ZEROS, Size

cdef enum:
    TRANSPOSED_ROWS = 32
    PAGE_BYTES = 4096  # at least
    READ_PAST_BYTES = 512  # by a sum, at most

ctypedef struct StencilAxis:
    Size size, out_size, stride, out_stride
    Size length, before  # of the kernel
    Border border
    real fill
    bint is_filtered
    int number  # among the filtered axes

ctypedef struct RowSource:
    Format format
    Reading reading
    StencilAxis planes, rows, columns, channels
    bint has_real_rows
    bint is_transposed  # neighbouring rows lie closer in memory than neighbouring columns
    Size row_step  # of the rows in scratch

# The columns that a task reads. Pixels count along the column axis, and elements count their channels too.
ctypedef struct Feed:
    const RowSource* source
    char* data
    Size plane  # of the output
    Size start, span  # in pixels, borders included
    Size inside_start, inside_stop  # the part of the span that is not border
    bint is_in_place
    bint is_raw  # rows are the source's own, of its dtype, from `inside_start` on
    bint has_no_border  # and could be read in place but for its end
    bint holds_its_border  # each border pixel is the constant or a copy of one inside
    Size* origins  # the pixel that each border pixel copies
    real* transposed  # TRANSPOSED_ROWS rows for each of the kernel's planes
    Size* transposed_first  # the first of those rows


cdef inline Size border_index(const StencilAxis* axis, Size position) noexcept nogil:
    return source_index(position, axis.size, axis.border)


cdef inline void fill_elements(real* row, Size count, real value) noexcept nogil:
    cdef Size index
    for index in range(count):
        row[index] = value


cdef inline void convert_pixels(
    Format format, char* elements, Size stride, Size channel_stride, Size channels, real* row, Size pixels,
    bint is_read,
) noexcept nogil:
    cdef bint is_one_run = channels == 1 or stride == channels * channel_stride
    cdef Run run = Run(elements, stride, row, channels, pixels)
    cdef Size _channel
    if is_one_run and channels > 1:
        run = Run(elements, channel_stride, row, 1, pixels * channels)
    for _channel in range(1 if is_one_run else channels):
        if is_read:
            read_run(format, &run)
        else:
            write_run(format, &run)
        run.elements, run.row = run.elements + channel_stride, run.row + 1


cdef void read_pixels(const RowSource* source, char* elements, real* row, Size pixels) noexcept nogil:
    convert_pixels(
        source.format, elements, source.columns.stride, source.channels.stride, source.channels.size, row, pixels, True
    )


cdef void open_columns(Feed* feed, Size first, Size stop, bint may_stay_in_place) noexcept nogil:
    """Prepare to read what the output's columns from `first` to `stop` see."""
    cdef const RowSource* source = feed.source
    cdef Size pixel, index, inside
    feed.start, feed.span = first - source.columns.before, stop - first + source.columns.length - 1
    feed.inside_start = min(max(-feed.start, 0), feed.span)
    feed.inside_stop = min(max(source.columns.size - feed.start, 0), feed.span)
    feed.has_no_border = may_stay_in_place and source.rows.stride < PAGE_BYTES and (
        feed.inside_stop - feed.inside_start == feed.span
    )
    feed.holds_its_border, inside = True, feed.inside_stop - feed.inside_start
    for index in range(feed.span - inside if source.columns.border != ZEROS else 0):
        pixel = index if index < feed.inside_start else index + inside
        feed.origins[pixel] = border_index(&source.columns, feed.start + pixel)
        feed.holds_its_border &= feed.inside_start <= feed.origins[pixel] - feed.start < feed.inside_stop
    for pixel in range(source.planes.length if source.is_transposed else 0):
        feed.transposed_first[pixel] = -1


cdef inline void repeat_pixels(
    real* row, const real* source, const Size* origins, Size first, Size start, Size stop, Size channels,
) noexcept nogil:
    """`source` begins with pixel number `first`."""
    cdef Size pixel
    for pixel in range(start, stop):
        memcpy(row + pixel * channels, source + (origins[pixel] - first) * channels, channels * sizeof(real))


cdef inline void read_border(const Feed* feed, char* elements, real* row, Size start, Size stop) noexcept nogil:
    cdef const RowSource* source = feed.source
    cdef Size channels = source.channels.size, pixel
    if source.columns.border == ZEROS:
        fill_elements(row + start * channels, (stop - start) * channels, source.columns.fill)
    elif source.has_real_rows and channels == 1:
        repeat_pixels(row, <const real*>elements, feed.origins, 0, start, stop, 1)
    elif not feed.holds_its_border:
        for pixel in range(start, stop):
            read_pixels(source, elements + feed.origins[pixel] * source.columns.stride, row + pixel * channels, 1)
    elif channels == 1:
        repeat_pixels(row, row, feed.origins, feed.start, start, stop, 1)
    elif channels == 3:
        repeat_pixels(row, row, feed.origins, feed.start, start, stop, 3)
    elif channels == 4:
        repeat_pixels(row, row, feed.origins, feed.start, start, stop, 4)
    else:
        repeat_pixels(row, row, feed.origins, feed.start, start, stop, channels)


cdef void transpose_rows(const Feed* feed, char* corner, Size rows, real* target) noexcept nogil:
    """Read the inside of up to TRANSPOSED_ROWS rows, along the columns in which they lie together."""
    cdef const RowSource* source = feed.source
    cdef real converted[LANES * TRANSPOSED_ROWS]
    cdef vec square[LANES]
    cdef Size channels = source.channels.size, count = (feed.inside_stop - feed.inside_start) * channels
    cdef Size element, first, line, channel = 0, ahead = 2 * LANES * source.columns.stride, step, row_step
    cdef Size lines = rows * source.format.size // 64 + 1
    cdef bint is_plain = is_real(source.format) and source.rows.stride == sizeof(real) and channels == 1
    cdef Run run = Run(NULL, source.rows.stride, NULL, 1, rows)
    cdef const char* columns
    cdef const char* column
    cdef real* row
    cdef int index
    for element in range(divide_up(count, LANES)):
        if is_plain and rows == TRANSPOSED_ROWS and count - element * LANES >= LANES:
            columns, step = corner, source.columns.stride
            for index in range(LANES):
                for line in range(TRANSPOSED_ROWS * sizeof(real) // 64 + 1):
                    prefetch_far(corner + ahead + 64 * line)
                corner += step
        else:
            columns, step = <char*>converted, TRANSPOSED_ROWS * sizeof(real)
            for index in range(lanes_within(count - element * LANES)):
                run.elements, run.row = corner + channel * source.channels.stride, converted + index * TRANSPOSED_ROWS
                for line in range(lines):
                    prefetch_far(run.elements + ahead + 64 * line)
                read_run(source.format, &run)
                channel += 1
                if channel == channels:
                    corner, channel = corner + source.columns.stride, 0
        row, row_step = target + element * LANES, source.row_step
        for first in range(divide_up(rows, LANES)):
            column = columns + first * sizeof(vec)
            for index in range(LANES):
                square[index], column = load(<const real*>column), <char*>opaque(column + step)
            for index in range(4):
                exchange_blocks(square, 8 >> index)
            for index in range(LANES):
                store(row, square[index])
                row = <real*>opaque(row + row_step)


cdef void read_transposed(const Feed* feed, Size depth, Size index, char* inside, real* row) noexcept nogil:
    cdef const RowSource* source = feed.source
    cdef Size first = feed.transposed_first[depth]
    cdef real* rows = feed.transposed + depth * TRANSPOSED_ROWS * source.row_step
    if first < 0 or not first <= index < first + TRANSPOSED_ROWS:
        # A reflected border runs backward.
        first = index + 1 - TRANSPOSED_ROWS if index < max(first, TRANSPOSED_ROWS // 4) else index
        first = feed.transposed_first[depth] = max(min(first, source.rows.size - TRANSPOSED_ROWS), 0)
        transpose_rows(
            feed, inside - (index - first) * source.rows.stride, min(source.rows.size, TRANSPOSED_ROWS), rows
        )
    memcpy(
        row,
        rows + (index - first) * source.row_step,
        (feed.inside_stop - feed.inside_start) * source.channels.size * sizeof(real),
    )


cdef void replace_nan(real* row, Size count, Reading reading) noexcept nogil:
    cdef Size column
    cdef vec value
    for column in range(divide_up(count, LANES)):
        value = load(row + column * LANES)
        store(row + column * LANES, if_equal(value, value, splat(1) if reading == PRESENCE else value, splat(0)))


cdef inline const char* row_address(const Feed* feed, Size position) noexcept nogil:
    """In the kernel's last plane, as if the array had no ends."""
    cdef const RowSource* source = feed.source
    cdef size_t address = <size_t>feed.data + (position - source.rows.before) * source.rows.stride
    address += (feed.plane - source.planes.before + source.planes.length - 1) * source.planes.stride
    return <const char*>(address + feed.start * source.columns.stride)


cdef inline const real* read_row(const Feed* feed, Size depth, Size index, real* row) noexcept nogil:
    """Give row `index`, or the constant for -1, in the kernel's plane number `depth`: in place, or else in `row`."""
    cdef const RowSource* source = feed.source
    cdef Size plane = border_index(&source.planes, feed.plane - source.planes.before + depth)
    cdef Size channels = source.channels.size, pixels = feed.inside_stop - feed.inside_start
    cdef char* elements
    cdef char* inside
    if plane < 0 or index < 0:
        fill_elements(row, feed.span * channels, source.rows.fill if index < 0 else source.planes.fill)
    else:
        elements = feed.data + plane * source.planes.stride + index * source.rows.stride
        inside = elements + (feed.start + feed.inside_start) * source.columns.stride
        # Sums read past a row's end, which does no harm while more rows lie close behind it.
        if feed.is_in_place or feed.is_raw or (
            feed.has_no_border and (source.rows.size - 1 - index) * source.rows.stride >= READ_PAST_BYTES
        ):
            return <const real*>inside
        if pixels > 0 and source.has_real_rows:
            memcpy(row + feed.inside_start * channels, inside, pixels * channels * sizeof(real))
        elif pixels > 0 and source.is_transposed and sizeof(real) > 2:
            read_transposed(feed, depth, index, inside, row + feed.inside_start * channels)
        elif pixels > 0:
            read_pixels(source, inside, row + feed.inside_start * channels, pixels)
        read_border(feed, elements, row, 0, feed.inside_start)
        read_border(feed, elements, row, feed.inside_stop, feed.span)
    if source.reading != PLAIN:
        replace_nan(row, feed.span * channels, source.reading)
    return row

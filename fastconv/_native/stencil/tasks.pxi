# One task filters a band of rows by a strip of columns, from a sliding table of pointers to input rows.
# Builds on base/convert.pxi, rows.pxi, axes.pxi, sums.pxi and terms.pxi.

from fastconv._core.parallel cimport Worker, is_stopped
from fastconv._core.shared cimport ADD, PLAIN, PRESENCE, REPLACE, Rounding, Writing
from fastconv._native.base.simd cimport LANES, divide_up, if_equal, load, real, splat, store, vec
from fastconv._native.base.tensor cimport ZEROS, Size

ctypedef struct StencilJob:
    RowSource source
    char* input
    char* out
    Format out_format
    Batch batch
    Sum down  # over the table: a whole dense kernel, or the pass along the rows' axis
    Sum across  # the pass along the columns' axis
    bint is_across_first
    Levels down_levels, across_levels  # if these passes are long moving sums
    RowStore middle, output  # of the first of two passes, and of the last
    Rounding rounding
    bint rounds_each_pass
    Writing writing
    Store raw_source  # what `down` could read where it lies, and its border be added afterwards; else REALS
    bint reads_in_place, writes_in_place
    int group  # output rows made at a time
    Size strip, band, strips, bands, ring_rows
    bint* fits

# Some columns of a task, and its scratch.
ctypedef struct Segment:
    const StencilJob* job
    Worker* worker
    Feed feed
    char* out
    RowStore output
    Size elements  # in a row of the output
    Size widest  # elements in a row that `down` reads
    real* ring
    real* middles  # between the two passes
    real* results
    real* spare
    real* levels
    const real** table


cdef inline real* take_rows(size_t* address, Size rows, Size row_step) noexcept nogil:
    address[0] += rows * row_step * sizeof(real)
    return <real*>(address[0] - rows * row_step * sizeof(real))


cdef size_t lay_out(const StencilJob* job, Segment* segment, size_t address) noexcept nogil:
    """Divide the scratch memory at an address, and return where it ends."""
    cdef Size step = job.source.row_step, planes = job.source.planes.length
    segment.ring = take_rows(&address, job.ring_rows * planes, step)
    segment.middles = take_rows(&address, job.group * (job.across.form != ABSENT), step)
    segment.results = take_rows(&address, job.group * (not job.writes_in_place), step)
    segment.spare = take_rows(&address, job.is_across_first or job.writing != REPLACE, step)
    segment.levels = take_rows(&address, job.group * job.across_levels.count, step)
    segment.feed.transposed = take_rows(&address, TRANSPOSED_ROWS * planes * job.source.is_transposed, step)
    segment.table = <const real**>address
    segment.feed.transposed_first = <Size*>(segment.table + job.ring_rows * planes)
    segment.feed.origins = segment.feed.transposed_first + planes
    return <size_t>(segment.feed.origins + job.strip + job.source.columns.length)


cdef inline Sum listed_sum(const Term* terms, Size count) noexcept nogil:
    return Sum(LISTED, True, -0.0, terms, count, NULL, 0, 0, 0, 0, 0, REALS)


cdef inline void add_up(
    const Term* terms, Size count, const real** rows, const RowStore* output, char* out, Size elements,
) noexcept nogil:
    cdef Sum sum = listed_sum(terms, count)
    sum_rows(&sum, rows, output, &out, 1, elements)


cdef void sum_across(
    const Segment* segment, const real** sources, const RowStore* output, char** outs, int count,
) noexcept nogil:
    """The table has GROUP rows for each level."""
    cdef const StencilJob* job = segment.job
    cdef const real* rows[(MOST_LEVELS + 1) * GROUP]
    cdef Term terms[4]
    cdef Sum sum = listed_sum(terms, 0)
    cdef RowStore scratch = scratch_output()
    cdef Size step = job.source.channels.size, elements = segment.feed.span * step, tap
    cdef int level, row
    for row in range(count):
        rows[row] = sources[row]
    for level in range(job.across_levels.count):
        sum.count = job.across_levels.radix[level]
        for tap in range(sum.count):
            terms[tap] = Term(level * GROUP, tap * step, 1 if level else job.across_levels.weight)
        elements, step = elements - (sum.count - 1) * step, step * sum.count
        for row in range(count):
            rows[(level + 1) * GROUP + row] = segment.levels + (level * job.group + row) * job.source.row_step
        sum_rows(&sum, rows, &scratch, <char**>&rows[(level + 1) * GROUP], count, elements)
    sum_rows(&job.across, rows, output, outs, count, segment.elements)


cdef const real* fetch_row(const Segment* segment, Size depth, Size position, real* row) noexcept nogil:
    """A row of the table, at a position of the padded row axis."""
    cdef const StencilJob* job = segment.job
    cdef Size index = border_index(&job.source.rows, position - job.source.rows.before)
    if not job.is_across_first or index < 0:
        return read_row(&segment.feed, depth, index, row)
    if is_stopped(segment.worker, segment.elements * job.across.count):
        return row
    cdef const real* source = read_row(&segment.feed, depth, index, segment.spare)
    sum_across(segment, &source, &job.middle, <char**>&row, 1)
    if job.rounds_each_pass:
        round_row(row, segment.elements, job.rounding)
    return row


cdef void slide_table(const Segment* segment, Size top, Size done, int count) noexcept nogil:
    """Point the table at the input of `count` output rows, which follow `done` others in the band from `top`."""
    cdef const StencilJob* job = segment.job
    cdef Size kept = job.source.rows.length - 1 if done else 0, needed = job.source.rows.length - 1 + count
    cdef Size depth, row, slot, first_slot = (done + kept) % job.ring_rows
    cdef const real** table
    for depth in range(job.source.planes.length):
        table = segment.table + depth * job.ring_rows
        for row in range(kept):
            table[row] = table[row + job.group]
        slot = first_slot
        for row in range(kept, needed):
            table[row] = fetch_row(
                segment, depth, top + done + row, segment.ring + (depth * job.ring_rows + slot) * job.source.row_step
            )
            slot = slot + 1 if slot + 1 < job.ring_rows else 0
        for row in range(needed, job.ring_rows):
            table[row] = table[0]


cdef inline real* level_row(const Segment* segment, int level, Size position) noexcept nogil:
    """Each level has a ring of its own, for the sums that end at the latest positions."""
    cdef const Levels* levels = &segment.job.down_levels
    cdef Size first = levels.first_row[level]
    return segment.ring + (first + position % (levels.first_row[level + 1] - first)) * segment.job.source.row_step


cdef void sum_levels_down(
    const Segment* segment, Size top, Size done, const RowStore* output, char* out
) noexcept nogil:
    """Write the next row of a moving sum."""
    cdef const StencilJob* job = segment.job
    cdef const Levels* levels = &job.down_levels
    cdef RowStore scratch = scratch_output()
    cdef const real* rows[MOST_LEVEL_TERMS]
    cdef Term terms[MOST_LEVEL_TERMS]
    cdef Size newest = done + job.source.rows.length - 1, position, step, tap
    cdef int level
    for position in range(newest if done else 0, newest + 1):
        fetch_row(segment, 0, top + position, level_row(segment, 0, position))
        step = 1
        for level in range(levels.count):
            if position < step * levels.radix[level] - 1:
                break
            for tap in range(levels.radix[level]):
                rows[tap] = level_row(segment, level, position - tap * step)
                terms[tap] = Term(tap, 0, 1 if level else levels.weight)
            step *= levels.radix[level]
            add_up(
                terms, levels.radix[level], rows, &scratch, <char*>level_row(segment, level + 1, position),
                segment.widest,
            )
    for tap in range(job.down.count):
        rows[tap] = level_row(segment, job.down.terms[tap].row, newest - job.down.terms[tap].offset)
        terms[tap] = Term(tap, 0, job.down.terms[tap].weight)
    add_up(terms, job.down.count, rows, output, out, segment.widest)


cdef inline void sum_raw_rows(const Segment* segment, real** middles, int count) noexcept nogil:
    cdef const Feed* feed = &segment.feed
    cdef Size channels = feed.source.channels.size
    cdef Sum down = segment.job.down
    cdef char* insides[GROUP]
    cdef int row
    down.source = segment.job.raw_source
    for row in range(count):
        insides[row] = <char*>(middles[row] + feed.inside_start * channels)
    sum_rows(
        &down, segment.table, &segment.job.middle, insides, count, (feed.inside_stop - feed.inside_start) * channels
    )
    for row in range(count):
        read_border(feed, NULL, middles[row], 0, feed.inside_start)
        read_border(feed, NULL, middles[row], feed.inside_stop, feed.span)


cdef void filter_group(Segment* segment, Size top, Size done, int count, char** outs) noexcept nogil:
    cdef const StencilJob* job = segment.job
    cdef bint ends_across = job.across.form != ABSENT and not job.is_across_first
    cdef const RowStore* output = &job.middle if ends_across else &segment.output
    cdef real* middles[GROUP]
    cdef int row
    for row in range(count):
        middles[row] = segment.middles + row * job.source.row_step if ends_across else <real*>outs[row]
    if job.down_levels.count:
        for row in range(count):
            sum_levels_down(segment, top, done + row, output, <char*>middles[row])
    else:
        slide_table(segment, top, done, count)
        if segment.feed.is_raw:
            sum_raw_rows(segment, middles, count)
        elif job.down.form != ABSENT:
            sum_rows(&job.down, segment.table, output, <char**>middles, count, segment.widest)
    if not ends_across:
        return
    for row in range(count):
        if job.down.form == ABSENT:
            middles[row] = <real*>segment.table[row]
            continue
        if job.rounds_each_pass:
            round_row(middles[row], segment.widest, job.rounding)
        if job.source.columns.border == ZEROS:
            fill_border(&segment.feed, middles[row])
    sum_across(segment, <const real**>middles, &segment.output, outs, count)


cdef inline void fill_border(const Feed* feed, real* row) noexcept nogil:
    """The second pass sees the constant, and not what the first made of it."""
    cdef Size channels = feed.source.channels.size
    cdef real fill = feed.source.columns.fill
    if fill != fill and feed.source.reading != PLAIN:
        fill = 0
    elif feed.source.reading == PRESENCE:
        fill = 1
    fill_elements(row, feed.inside_start * channels, fill)
    fill_elements(row + feed.inside_stop * channels, (feed.span - feed.inside_stop) * channels, fill)


cdef void write_row(const Segment* segment, real* row, char* elements) noexcept nogil:
    cdef const StencilJob* job = segment.job
    cdef Size channels = job.source.channels.size, pixels = segment.elements // channels, column
    cdef Size stride = job.source.columns.out_stride, channel_stride = job.source.channels.out_stride
    cdef vec old, new
    if job.writing != REPLACE:
        convert_pixels(job.out_format, elements, stride, channel_stride, channels, segment.spare, pixels, True)
        for column in range(divide_up(segment.elements, LANES)):
            old, new = load(segment.spare + column * LANES), load(row + column * LANES)
            store(row + column * LANES, old + new if job.writing == ADD else if_equal(new, splat(0), new, old) / new)
    if not fit_row(row, segment.elements, job.out_format.kind, job.rounding):
        job.fits[0] = False
    # A broadcast output is a trial run, which only asks whether the result fits.
    if stride or job.source.columns.out_size == 1:
        convert_pixels(job.out_format, elements, stride, channel_stride, channels, row, pixels, False)


cdef void filter_segment(Segment* segment, Size top, Size first, Size stop, bint is_in_place) noexcept nogil:
    cdef const StencilJob* job = segment.job
    cdef const RowSource* source = &job.source
    cdef Size height = min(job.band, source.rows.out_size - top), done = 0
    cdef char* outs[GROUP]
    cdef char* corner
    cdef int count, row
    if first == stop:
        return
    open_columns(&segment.feed, first, stop, job.reads_in_place)
    segment.feed.is_in_place = is_in_place
    segment.feed.is_raw = job.raw_source != REALS and job.down.form == COLUMN and segment.feed.holds_its_border and (
        (segment.feed.inside_stop - segment.feed.inside_start) * source.channels.size >= TILE_ELEMENTS
    )
    segment.widest = segment.elements = (stop - first) * source.channels.size
    if job.across.form != ABSENT and not job.is_across_first:
        segment.widest = segment.feed.span * source.channels.size
    segment.output = job.output
    cdef Size operations = job.group * (segment.widest * job.down.count + segment.elements * job.across.count)
    while done < height and not is_stopped(segment.worker, operations):
        count = min(job.group, height - done)
        if job.output.ahead_size:
            segment.output.ahead = row_address(&segment.feed, top + done + source.rows.length - 1 + GROUP)
        corner = segment.out + (top + done) * source.rows.out_stride + first * source.columns.out_stride
        for row in range(count):
            outs[row] = corner + row * source.rows.out_stride
            if not job.writes_in_place:
                outs[row] = <char*>(segment.results + row * source.row_step)
        filter_group(segment, top, done, count, outs)
        for row in range(0 if job.writes_in_place or sizeof(real) == 2 else count):
            write_row(segment, <real*>outs[row], corner + row * source.rows.out_stride)
        done += count


cdef void filter_task(const void* shared, Size index, Worker* worker) noexcept nogil:
    cdef const StencilJob* job = <const StencilJob*>shared
    cdef const StencilAxis* columns = &job.source.columns
    cdef Segment segment
    lay_out(job, &segment, <size_t>worker.scratch)
    segment.worker = worker
    # Planes run fastest, so that a task finds most of its input in the cache.
    segment.job, segment.feed.source, segment.feed.plane = job, &job.source, index % job.source.planes.out_size
    index //= job.source.planes.out_size
    cdef Size first = index % job.strips * job.strip, stop = min(first + job.strip, columns.out_size)
    cdef Size top = index // job.strips % job.bands * job.band
    index //= job.strips * job.bands
    segment.feed.data, segment.out = job.input, job.out + segment.feed.plane * job.source.planes.out_stride
    move_to_sample(&job.batch, index, &segment.feed.data, &segment.out)

    # The middle, away from the borders by a block that may be read ahead, needs no copy.
    cdef Size left = max(first, divide_up(columns.before, TILE_ELEMENTS) * TILE_ELEMENTS)
    cdef Size right = min(stop, columns.size + columns.before - columns.length - BLOCK_ELEMENTS)
    if right < stop:
        right -= (right - left) % BLOCK_ELEMENTS
    if job.reads_in_place and right - left >= 4 * BLOCK_ELEMENTS:
        filter_segment(&segment, top, left, right, True)
        filter_segment(&segment, top, first, left, False)
        first = right
    filter_segment(&segment, top, first, stop, False)

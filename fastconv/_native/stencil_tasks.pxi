# One task filters a band of rows by a strip of columns, from a sliding table of pointers to bordered input rows.

cdef enum Border:  # as in filters/_window.py
    CONSTANT, EDGE, WRAP, REFLECT, SYMMETRIC

cdef enum:
    MOST_AXES = 64
    BLOCK_BYTES = 512  # at most
    PAGE_BYTES = 4096  # at least

ctypedef struct Axis:
    Py_ssize_t size, out_size, stride, out_stride
    Py_ssize_t length, before  # of the kernel
    Border border
    real fill
    bint is_filtered
    bint is_box  # is summed in constant time
    Taps taps  # this axis's pass of a separable filter

ctypedef struct Job:
    char* source
    char* target
    Cell source_type, target_type
    Axis planes, rows, columns, channels
    const Axis* batch
    int batch_rank
    bint is_dense
    Taps dense
    Rounding rounding
    bint rounds_each_pass
    bint has_real_rows  # in the source
    bint reads_in_place, writes_in_place
    int group  # output rows made at a time
    Py_ssize_t strip, band, strips, bands
    Py_ssize_t ring_rows, row_step
    bint* fits

ctypedef struct Segment:
    # Some columns of a task. Pixels count along the column axis, cells count their channels too.
    const Job* job
    char* source
    char* target
    Py_ssize_t plane
    Py_ssize_t pixels  # of the output
    Py_ssize_t start, span  # of the input, borders included
    Py_ssize_t inside_start, inside_stop  # the part of the span that is not border
    bint is_in_place
    bint has_no_border  # and could be read in place but for its end
    real* ring
    real* plane_rows
    real* middles  # between the vertical and the horizontal pass
    real* results
    real* prefix
    real* combs
    const real** table
    const real** plane_table
    Py_ssize_t* origins  # the pixel that each border pixel copies


cdef inline Py_ssize_t border_index(const Axis* axis, Py_ssize_t position) noexcept nogil:
    """The index that stands at a position of the endlessly padded axis, or -1 for the constant."""
    cdef Py_ssize_t size = axis.size, period
    if 0 <= position < size:
        return position
    if axis.border == CONSTANT:
        return -1
    if axis.border == EDGE or size == 1:
        return 0 if position < 0 else size - 1
    period = size if axis.border == WRAP else 2 * size if axis.border == SYMMETRIC else 2 * size - 2
    position %= period
    if position < 0:
        position += period
    return position if position < size else period - position - (axis.border == SYMMETRIC)


cdef size_t lay_out(const Job* job, Segment* segment, size_t address) noexcept nogil:
    """Divide the scratch memory at an address, and return where it ends."""
    cdef size_t row_bytes = job.row_step * sizeof(real)
    cdef Py_ssize_t plane_rows = 0 if job.is_dense else job.planes.length
    segment.ring = <real*>address
    address += job.ring_rows * (job.planes.length if job.is_dense else 1) * row_bytes
    segment.results = <real*>address
    address += job.group * row_bytes
    if not job.is_dense:
        segment.middles = <real*>address
        segment.prefix = segment.middles + job.group * job.row_step
        segment.combs = segment.prefix + job.row_step
        segment.plane_rows = segment.combs + job.row_step
        address += (job.group + 2 + plane_rows) * row_bytes
    segment.table = <const real**>address
    address += job.ring_rows * job.planes.length * sizeof(real*)
    segment.plane_table = <const real**>address
    address += plane_rows * sizeof(real*)
    segment.origins = <Py_ssize_t*>address
    return address + (job.strip + job.columns.length) * sizeof(Py_ssize_t)


cdef inline void fill_cells(real* row, Py_ssize_t count, real value) noexcept nogil:
    while count > LANES:
        store(row, splat(value))
        row, count = row + LANES, count - LANES
    store_part(row, splat(value), count)


cdef inline void copy_cells(const real* source, real* row, Py_ssize_t count) noexcept nogil:
    while count > LANES:
        store(row, load(source))
        source, row, count = source + LANES, row + LANES, count - LANES
    store_part(row, load_part(source, count), count)


cdef void copy_pixels(const Job* job, char* cells, real* row, Py_ssize_t pixels, bint is_read) noexcept nogil:
    cdef Cell kind = job.source_type if is_read else job.target_type
    cdef Py_ssize_t stride = job.columns.stride if is_read else job.columns.out_stride
    cdef Py_ssize_t channel_stride = job.channels.stride if is_read else job.channels.out_stride
    cdef Py_ssize_t channels = job.channels.size, channel
    cdef Run run
    if stride == channels * channel_stride:
        run = Run(cells, channel_stride, row, 1, pixels * channels)
        copy_run(kind, &run, is_read)
    else:
        for channel in range(channels):
            run = Run(cells + channel * channel_stride, stride, row + channel, channels, pixels)
            copy_run(kind, &run, is_read)


cdef inline void read_border(
    const Segment* segment, char* cells, real* row, Py_ssize_t start, Py_ssize_t stop,
) noexcept nogil:
    cdef const Job* job = segment.job
    cdef Py_ssize_t channels = job.channels.size, pixel, origin, place, channel
    if job.columns.border == CONSTANT:
        fill_cells(row + start * channels, (stop - start) * channels, job.columns.fill)
        return
    for pixel in range(start, stop):
        origin = segment.origins[pixel]
        place = origin - segment.start
        if job.has_real_rows and channels == 1:
            row[pixel] = (<const real*>cells)[origin]
        elif not segment.inside_start <= place < segment.inside_stop:
            copy_pixels(job, cells + origin * job.columns.stride, row + pixel * channels, 1, True)
        elif channels == 1:
            row[pixel] = row[place]
        else:
            for channel in range(channels):
                row[pixel * channels + channel] = row[place * channels + channel]


cdef inline const real* read_row(const Segment* segment, Py_ssize_t depth, Py_ssize_t index, real* row) noexcept nogil:
    """Give a row of the kernel's plane number `depth`: in place where possible, or else converted into `row`."""
    cdef const Job* job = segment.job
    cdef Py_ssize_t plane = border_index(&job.planes, segment.plane - job.planes.before + depth)
    if plane < 0 or index < 0:
        fill_cells(row, segment.span * job.channels.size, job.rows.fill if index < 0 else job.planes.fill)
        return row
    cdef char* cells = segment.source + plane * job.planes.stride + index * job.rows.stride
    # Sums read past a row's end, which does no harm while more rows lie close behind it.
    if segment.is_in_place or (segment.has_no_border and (job.rows.size - 1 - index) * job.rows.stride >= BLOCK_BYTES):
        return <const real*>(cells + segment.start * job.columns.stride)
    if job.has_real_rows and segment.inside_start < segment.inside_stop:
        copy_cells(
            <const real*>cells + (segment.start + segment.inside_start) * job.channels.size,
            row + segment.inside_start * job.channels.size,
            (segment.inside_stop - segment.inside_start) * job.channels.size,
        )
    elif segment.inside_start < segment.inside_stop:
        copy_pixels(
            job,
            cells + (segment.start + segment.inside_start) * job.columns.stride,
            row + segment.inside_start * job.channels.size,
            segment.inside_stop - segment.inside_start,
            True,
        )
    read_border(segment, cells, row, 0, segment.inside_start)
    read_border(segment, cells, row, segment.inside_stop, segment.span)
    return row


cdef const real* fetch_row(const Segment* segment, Py_ssize_t depth, Py_ssize_t position, real* row) noexcept nogil:
    """Like `read_row`, at a position of the padded row axis, and after a separable filter's pass across planes."""
    cdef const Job* job = segment.job
    cdef Py_ssize_t index = border_index(&job.rows, position - job.rows.before)
    if job.is_dense or not job.planes.is_filtered or index < 0:
        return read_row(segment, depth, index, row)
    for depth in range(job.planes.length):
        segment.plane_table[depth] = read_row(segment, depth, index, segment.plane_rows + depth * job.row_step)
    sum_row(&job.planes.taps, segment.plane_table, row, segment.span * job.channels.size)
    if job.rounds_each_pass:
        round_row(row, segment.span * job.channels.size, job.rounding)
    return row


cdef void slide_table(const Segment* segment, Py_ssize_t top, Py_ssize_t done, int count) noexcept nogil:
    """Point the table at the input of `count` output rows, which follow `done` others in the band from `top`."""
    cdef const Job* job = segment.job
    cdef Py_ssize_t kept = job.rows.length - 1 if done else 0, needed = job.rows.length - 1 + count
    cdef Py_ssize_t depth, row, slot, first_slot = (done + kept) % job.ring_rows
    cdef const real** table
    for depth in range(job.planes.length if job.is_dense else 1):
        table = segment.table + depth * job.ring_rows
        for row in range(kept):
            table[row] = table[row + job.group]
        slot = first_slot
        for row in range(kept, needed):
            table[row] = fetch_row(
                segment, depth, top + done + row, segment.ring + (depth * job.ring_rows + slot) * job.row_step
            )
            slot = slot + 1 if slot + 1 < job.ring_rows else 0
        for row in range(needed, job.ring_rows):
            table[row] = table[0]


cdef void sum_box_column(const Segment* segment, Py_ssize_t top, Py_ssize_t done, real* out) noexcept nogil:
    """Write the next row of vertical box sums: the end of one block of rows plus the start of the next."""
    cdef const Job* job = segment.job
    cdef Py_ssize_t height = job.rows.length, phase = done % height, cells = segment.span * job.channels.size, row
    cdef const real* newest = NULL
    if phase:
        newest = fetch_row(segment, 0, top + done + height - 1, segment.ring + (phase - 1) * job.row_step)
    else:
        for row in range(height - 1 if done else 0, height):
            fetch_row(segment, 0, top + done + row, segment.ring + row * job.row_step)
        sum_suffixes(&job.rows.taps, segment.ring, job.row_step, cells)
    join_box_rows(&job.rows.taps, segment.ring + phase * job.row_step, segment.prefix, newest, out, cells)


cdef void sum_across(const Segment* segment, real* middle, int index, real* out) noexcept nogil:
    """Run the horizontal pass on a result of the vertical one, or on a row of the table if `middle` is NULL."""
    cdef const Job* job = segment.job
    cdef Py_ssize_t channels = job.channels.size
    cdef const real* row = middle if middle else segment.table[index]
    if middle and job.rounds_each_pass:
        round_row(middle, segment.span * channels, job.rounding)
    if middle and job.columns.border == CONSTANT:
        fill_cells(middle, segment.inside_start * channels, job.columns.fill)
        fill_cells(
            middle + segment.inside_stop * channels, (segment.span - segment.inside_stop) * channels, job.columns.fill
        )
    if job.columns.is_box:
        sum_box_row(&job.columns.taps, row, segment.combs, out, segment.pixels * channels)
    else:
        sum_row(&job.columns.taps, &row, out, segment.pixels * channels)


cdef void filter_group(const Segment* segment, Py_ssize_t top, Py_ssize_t done, int count, real** outs) noexcept nogil:
    cdef const Job* job = segment.job
    cdef const Taps* taps = &job.dense if job.is_dense else &job.rows.taps
    cdef bint has_second_pass = not job.is_dense and job.columns.is_filtered
    cdef Py_ssize_t cells = (segment.span if has_second_pass else segment.pixels) * job.channels.size
    cdef real* firsts[GROUP]
    cdef int row
    for row in range(count):
        firsts[row] = segment.middles + row * job.row_step if has_second_pass else outs[row]
    if job.rows.is_box:
        sum_box_column(segment, top, done, firsts[0])
    else:
        slide_table(segment, top, done, count)
        if has_second_pass and not job.rows.is_filtered:
            memset(firsts, 0, sizeof(firsts))
        elif job.group == GROUP and job.rows.length >= GROUP - 1:
            sum_group(taps, segment.table, firsts, count, cells)
        else:
            for row in range(count):
                sum_row(taps, segment.table + row, firsts[row], cells)
    if has_second_pass:
        for row in range(count):
            sum_across(segment, firsts[row], row, outs[row])


cdef void write_row(const Job* job, real* row, char* cells, Py_ssize_t pixels) noexcept nogil:
    cdef Py_ssize_t count = pixels * job.channels.size
    if job.rounding != KEEP:
        round_row(row, count, job.rounding)
    if job.target_type < FLOAT32 and not clamp_row(row, count, job.target_type, job.rounding):
        job.fits[0] = False
    # A broadcast output is a trial run, which only asks whether the result fits.
    if job.columns.out_stride or job.columns.out_size == 1:
        copy_pixels(job, cells, row, pixels, False)


cdef void filter_segment(
    Segment* segment, Py_ssize_t top, Py_ssize_t first, Py_ssize_t stop, bint is_in_place,
) noexcept nogil:
    cdef const Job* job = segment.job
    cdef Py_ssize_t height = min(job.band, job.rows.out_size - top), done = 0, pixel
    cdef real* outs[GROUP]
    cdef char* cells
    cdef int count, row
    if first == stop:
        return
    segment.pixels, segment.is_in_place = stop - first, is_in_place
    segment.start, segment.span = first - job.columns.before, stop - first + job.columns.length - 1
    segment.inside_start = min(max(-segment.start, 0), segment.span)
    segment.inside_stop = min(max(job.columns.size - segment.start, 0), segment.span)
    segment.has_no_border = job.reads_in_place and job.rows.stride < PAGE_BYTES and (
        segment.inside_stop - segment.inside_start == segment.span
    )
    if job.columns.border != CONSTANT:
        for pixel in range(segment.inside_start):
            segment.origins[pixel] = border_index(&job.columns, segment.start + pixel)
        for pixel in range(segment.inside_stop, segment.span):
            segment.origins[pixel] = border_index(&job.columns, segment.start + pixel)
    while done < height:
        count = min(job.group, height - done)
        cells = segment.target + (top + done) * job.rows.out_stride + first * job.columns.out_stride
        for row in range(count):
            if job.writes_in_place:
                outs[row] = <real*>(cells + row * job.rows.out_stride)
            else:
                outs[row] = segment.results + row * job.row_step
        filter_group(segment, top, done, count, outs)
        if not job.writes_in_place:
            for row in range(count):
                write_row(job, outs[row], cells + row * job.rows.out_stride, segment.pixels)
        done += count


cdef void filter_task(const void* shared, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const Job* job = <const Job*>shared
    cdef Segment segment
    cdef int axis
    lay_out(job, &segment, <size_t>worker.scratch)
    # Planes run fastest, so that a task finds most of its input in the cache.
    segment.job, segment.plane = job, index % job.planes.out_size
    index //= job.planes.out_size
    cdef Py_ssize_t first = index % job.strips * job.strip, stop = min(first + job.strip, job.columns.out_size)
    cdef Py_ssize_t top = index // job.strips % job.bands * job.band
    index //= job.strips * job.bands
    segment.source, segment.target = job.source, job.target + segment.plane * job.planes.out_stride
    for axis in range(job.batch_rank - 1, -1, -1):
        segment.source += index % job.batch[axis].size * job.batch[axis].stride
        segment.target += index % job.batch[axis].size * job.batch[axis].out_stride
        index //= job.batch[axis].size

    # The middle, away from the borders by a block that may be read ahead, needs no copy.
    cdef Py_ssize_t left = max(first, divide_up(job.columns.before, TILE_CELLS) * TILE_CELLS)
    cdef Py_ssize_t right = min(stop, job.columns.size + job.columns.before - job.columns.length - BLOCK_CELLS)
    if right < stop:
        right -= (right - left) % BLOCK_CELLS
    if job.reads_in_place and right - left >= 4 * BLOCK_CELLS:
        filter_segment(&segment, top, left, right, True)
        filter_segment(&segment, top, first, left, False)
        first = right
    filter_segment(&segment, top, first, stop, False)

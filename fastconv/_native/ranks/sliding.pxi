# Slides a table of rows down a band, through a program or a small median.
# Builds on stencil/rows.pxi, stencil/axes.pxi, programs.pxi, medians.pxi and job.pxi.

from libc.string cimport memmove

from fastconv._core.parallel cimport Worker, is_stopped
from fastconv._native.base.keys cimport key
from fastconv._native.base.simd cimport LANES, divide_up, prefetch_far, whole_vectors
from fastconv._native.base.tensor cimport Size, off_power_of_two
from fastconv.filters.operations cimport BOOLEAN, UNSIGNED

cdef enum:
    BUSY_BYTES = 36 << 10  # of the rows that a program works on, which stay in the first-level cache
    RING_BYTES = 256 << 10  # stays in the second
    SHORTEST_STRIP_BYTES = 512
    PREFETCHED_STRIP_BYTES = 3072  # a longer run is left to the CPU's own prefetcher
    MOST_ROWS_IN_PLACE = 10  # more would crowd the cache's sets
    FEWEST_VECTORS_IN_PLACE = 48  # that repay the extra passes down the borders
    MOST_JOINED_VECTORS = 16  # in a row
    FEWEST_JOINED_ROWS = 4
    SPARE_ROWS = 2  # after joined ones, for the vectors that are read and written past their end

ctypedef struct Rows:
    key* ring  # for each plane
    key* results
    key** table  # the input's rows for each plane, then the program's slots, and last the output


cdef inline Size table_height(const RankJob* job) noexcept nogil:
    return 2 if job.folds_rows else job.source.rows.length if job.joins_rows else job.ring_rows


cdef Size lay_out_rows(const RankJob* job, Feed* feed, Rows* rows, Size address) noexcept nogil:
    cdef Size step = job.source.row_step
    rows.ring = <key*>take(&address, job.depth_count * job.ring_rows * step, sizeof(key))
    rows.results = <key*>take(&address, (MEDIAN_ROWS + (1 + job.slots) * job.slot_rows) * step, sizeof(key))
    rows.table = <key**>take(&address, job.depth_count * table_height(job) + job.slots + 1, sizeof(key*))
    return lay_out_feed(job, feed, address)


cdef Size cut_bands(RankJob* job, int threads) noexcept:
    """Choose the strips and bands, and return the number of tasks."""
    cdef RowSource* source = &job.source
    cdef Size channels = source.channels.size, height = source.rows.length, width = source.columns.length
    cdef Size count = source.planes.out_size * batch_size(&job.batch)
    cdef Size rows = source.rows.out_size, columns = source.columns.out_size
    job.group = MEDIAN_ROWS if job.median_side else 1
    job.ring_rows = height + job.group - 1 + job.folds_rows
    job.reads_in_place = source.has_real_rows and job.encoding == UNSIGNED and not job.folds_rows and (
        job.ring_rows <= MOST_ROWS_IN_PLACE
    )
    cdef Size busy = job.slots + min(job.depth_count * table_height(job), <Size>MOST_ROWS_IN_PLACE)
    cdef Size held = (job.ring_rows + TRANSPOSED_ROWS * source.is_transposed) * job.depth_count
    cdef Size strip_bytes = max(min(BUSY_BYTES // busy, RING_BYTES // held), <Size>SHORTEST_STRIP_BYTES)
    cdef Size strip = max(strip_bytes // (channels * <Size>sizeof(key)), 4 * width - 3)
    cdef Size unit = LANES if channels <= MOST_CHANNELS else 1
    cdef Size band = max(max(128, 16 * height), RING_BYTES // (columns * channels * <Size>sizeof(key)))
    job.strip = even_share(columns, strip, unit)
    if threads > 1:
        band = min(band, share(rows * count * divide_up(columns, job.strip), 4 * height, threads))
    job.band = even_share(rows, band, job.group)
    job.bands = divide_up(rows, job.band)
    if threads > 1:
        job.strip = even_share(columns, min(job.strip, share(columns * count * job.bands, width, threads)), unit)
    job.strips = divide_up(columns, job.strip)
    source.row_step = off_power_of_two(whole_vectors((job.strip + width) * channels) + 2 * LANES)
    join_rows(job)
    return count * job.bands * job.strips


cdef void join_rows(RankJob* job) noexcept:
    """On a short row, an instruction takes longer to start than to run."""
    cdef RowSource* source = &job.source
    cdef Size step = whole_vectors((job.strip + source.columns.length - 1) * source.channels.size)
    cdef Size group = min(BUSY_BYTES // (2 * (job.depth_count + job.slots + 1) * step * <Size>sizeof(key)), job.band)
    job.slot_rows = 1
    job.joins_rows = step <= MOST_JOINED_VECTORS * LANES and group >= FEWEST_JOINED_ROWS and not (
        job.folds_rows or job.median_side
    )
    if job.joins_rows:
        source.row_step, job.group, job.slot_rows, job.reads_in_place = step, group, group + SPARE_ROWS, False
        job.ring_rows = source.rows.length - 1 + job.slot_rows


cdef inline void prefetch_row(const RankTask* task, Size position) noexcept nogil:
    cdef Size size = task.feed.span * task.job.source.columns.stride, line
    cdef size_t address = <size_t>row_address(&task.feed, task.top + position)
    for line in range(size // 64 + 1 if 0 < size <= PREFETCHED_STRIP_BYTES else 0):
        prefetch_far(<const void*>(address + 64 * line))


cdef inline void slide_rows(const RankTask* task, const Rows* rows, Size done, Size count) noexcept nogil:
    """Point the table at the input of `count` rows of the output, which follow `done` others."""
    cdef const RankJob* job = task.job
    cdef Size kept = job.source.rows.length - 1 if done else 0, needed = job.source.rows.length - 1 + count
    cdef Size depth, row, slot, first_slot = (done + kept) % job.ring_rows, group = job.group
    cdef key** table
    for depth in range(job.depth_count):
        table, slot = rows.table + depth * job.ring_rows, first_slot
        for row in range(kept):
            table[row] = table[row + group]
        for row in range(kept, needed):
            table[row] = fetch_keys(
                task, depth, done + row, rows.ring + (depth * job.ring_rows + slot) * job.source.row_step
            )
            slot = slot + 1 if slot + 1 < job.ring_rows else 0
        for row in range(needed, job.ring_rows):
            table[row] = table[0]


cdef void pick_pair(const key* left, const key* right, key* target, Size size, bint is_highest) noexcept nogil:
    cdef const key* operands[2]
    operands[0], operands[1] = left, right
    pick_rows(operands, 2, target, size, is_highest)


cdef void fold_rows(const RankTask* task, const Rows* rows, Size depth, Size position) noexcept nogil:
    """Take in a row, and point the table at two whose extreme is that of the box's rows that end with it.

    As in `slide_along`, these are the end of one block and the start of the next. The ring holds the next block's rows
    so far, then the extremes from each later row to the end of the last block, and then the extreme of the former.
    """
    cdef const RankJob* job = task.job
    cdef Size height = job.source.rows.length, step = job.source.row_step, slot = position % height, row
    cdef Size size = whole_vectors(task.feed.span * job.source.channels.size)
    cdef key* ring = rows.ring + depth * job.ring_rows * step
    cdef key** table = rows.table + 2 * depth
    cdef key* newest = fetch_keys(task, depth, position, ring + slot * step)
    if slot == height - 1:
        for row in range(height - 2, -1, -1):
            pick_pair(ring + row * step, ring + (row + 1) * step, ring + row * step, size, job.is_highest)
        table[0] = table[1] = ring
    elif position >= height:
        if slot:
            pick_pair(table[1], newest, ring + height * step, size, job.is_highest)
        table[0], table[1] = newest + step, ring + height * step if slot else newest


cdef void slide_down(
    RankTask* task, const Rows* rows, Size first, Size stop, bint is_in_place, Worker* worker,
) noexcept nogil:
    cdef const RankJob* job = task.job
    cdef const RowSource* source = &job.source
    cdef Size channels = source.channels.size, elements = (stop - first) * channels, height = source.rows.length
    cdef Size done = 0, count, row, depth, inputs = job.depth_count * table_height(job)
    cdef bint writes_in_place = job.has_packed_out and job.encoding <= BOOLEAN and elements >= LANES
    cdef char* out
    cdef key* outs[MEDIAN_ROWS]
    cdef Ahead ahead = Ahead(0, 0, source.rows.stride, source.rows.out_stride)
    if first == stop:
        return
    open_columns(&task.feed, first, stop, job.reads_in_place)
    task.feed.is_in_place = is_in_place
    while done < task.height and not is_stopped(worker, (1 + job.instructions) * elements):
        count = min(job.group, task.height - done)
        out = task.out + done * source.rows.out_stride + first * source.columns.out_stride
        if not job.folds_rows:
            slide_rows(task, rows, done, count)
        for depth in range(job.depth_count if job.folds_rows else 0):
            for row in range(done + height - 1 if done else 0, done + height):
                fold_rows(task, rows, depth, row)
        for row in range(job.group):
            outs[row] = rows.results + row * source.row_step
            if writes_in_place and row < count:
                outs[row] = <key*>(out + row * source.rows.out_stride)
        if job.median_side:
            ahead.input = <size_t>row_address(&task.feed, task.top + done + height - 1 + MEDIAN_ROWS)
            ahead.out = <size_t>out + MEDIAN_ROWS * ahead.out_stride
            small_medians(rows.table, outs, max(elements, <Size>LANES), channels, job.median_side, ahead)
        else:
            prefetch_row(task, done + height + 1)
            rows.table[inputs + job.slots] = outs[0]
            run_program(job.program, job.instructions, rows.table, elements, channels)
        for row in range(0 if writes_in_place else count):
            write_keys(job, outs[row], out + row * source.rows.out_stride, stop - first)
        done += count


cdef void slide_joined(RankTask* task, const Rows* rows, Worker* worker) noexcept nogil:
    cdef const RankJob* job = task.job
    cdef const RowSource* source = &job.source
    cdef Size step = source.row_step, height = source.rows.length, pixels = task.stop - task.first
    cdef Size done = 0, kept = 0, count, depth, row, elements
    cdef char* out = task.out + task.first * source.columns.out_stride
    cdef key* ring
    open_columns(&task.feed, task.first, task.stop, False)
    rows.table[job.depth_count * height + job.slots] = rows.results
    while done < task.height and not is_stopped(worker, (1 + job.instructions) * job.group * step):
        count = min(job.group, task.height - done)
        for depth in range(job.depth_count):
            ring = rows.ring + depth * job.ring_rows * step
            memmove(ring, ring + job.group * step, kept * step * sizeof(key))
            for row in range(kept, height - 1 + count):
                fetch_keys(task, depth, done + row, ring + row * step)
            for row in range(height):
                rows.table[depth * height + row] = ring + row * step
        elements = (count - 1) * step + pixels * source.channels.size
        run_program(job.program, job.instructions, rows.table, elements, source.channels.size)
        for row in range(count):
            write_keys(job, rows.results + row * step, out + (done + row) * source.rows.out_stride, pixels)
        done, kept = done + count, height - 1


cdef void sliding_task(const void* shared, Size index, Worker* worker) noexcept nogil:
    cdef const RankJob* job = <const RankJob*>shared
    cdef const StencilAxis* columns = &job.source.columns
    cdef RankTask task
    cdef Rows rows
    cdef Size slot
    locate_task(job, index, &task)
    lay_out_rows(job, &task.feed, &rows, <Size>worker.scratch)
    for slot in range(job.slots):
        rows.table[job.depth_count * table_height(job) + slot] = rows.results + job.source.row_step * (
            MEDIAN_ROWS + (1 + slot) * job.slot_rows
        )
    if job.joins_rows:
        slide_joined(&task, &rows, worker)
        return

    # The middle, away from the borders by a vector that may be read ahead, needs no copy.
    cdef Size first = task.first, left = max(first, whole_vectors(columns.before))
    cdef Size right = min(task.stop, columns.size + columns.before - columns.length - LANES)
    if right < task.stop:
        right -= (right - left) % LANES
    cdef bint is_long = (right - left) * job.source.channels.size >= FEWEST_VECTORS_IN_PLACE * LANES
    if job.reads_in_place and (is_long or right - left == task.stop - first):
        slide_down(&task, &rows, left, right, True, worker)
        slide_down(&task, &rows, first, left, False, worker)
        first = right
    slide_down(&task, &rows, first, task.stop, False, worker)

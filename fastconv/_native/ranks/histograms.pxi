# Ranks of large boxes of bytes, at a cost that does not grow with the box (after Perreault and Hebert, 2007).
# Each column keeps, for each of the 256 keys, how many of its elements lie above it. A window's counts are the sum
# of its columns'. They fall as the key rises, so the wanted key is the number of counts that are high enough.
# Builds on stencil/rows.pxi, stencil/axes.pxi and job.pxi.

from libc.string cimport memset

from fastconv._core.parallel cimport Worker, is_stopped
from fastconv._native.base.keys cimport (
    SIGN_BIT, byte_pairs, key, keys, load_keys, splat_key, store_keys, sum_of_pairs, where_above,
)
from fastconv._native.base.simd cimport LANES, divide_up, whole_vectors
from fastconv._native.base.tensor cimport Size, off_power_of_two

cdef enum:
    BINS = 256
    MOST_BIN_VECTORS = 16
    COUNTED_ELEMENTS = 1024  # in a strip, whose counts stay in the second-level cache

ctypedef struct Counts:
    key* ring  # for each plane
    key* results
    key* columns  # BINS for each element of a row
    key* bins  # each one's key, as a signed number that `where_above` can compare


cdef Size cut_strips(RankJob* job, int threads) noexcept:
    """Return the number of tasks."""
    cdef RowSource* source = &job.source
    cdef Size height = source.rows.length, width = source.columns.length, rows = source.rows.out_size
    cdef Size count = source.planes.out_size * batch_size(&job.batch)
    job.strip = even_share(source.columns.out_size, max(COUNTED_ELEMENTS // source.channels.size, 4 * width), 1)
    job.strips = divide_up(source.columns.out_size, job.strip)
    job.band = even_share(rows, min(max(128, 8 * height), share(rows * count * job.strips, height, threads)), 1)
    job.bands = divide_up(rows, job.band)
    source.row_step = off_power_of_two(whole_vectors((job.strip + width) * source.channels.size) + LANES)
    return count * job.bands * job.strips


cdef Size lay_out_counts(const RankJob* job, Feed* feed, Counts* counts, Size address) noexcept nogil:
    cdef Size step = job.source.row_step
    counts.ring = <key*>take(&address, job.depth_count * (job.source.rows.length + 1) * step, sizeof(key))
    counts.results = <key*>take(&address, step, sizeof(key))
    counts.columns = <key*>take(&address, step * BINS, sizeof(key))
    counts.bins = <key*>take(&address, BINS, sizeof(key))
    return lay_out_feed(job, feed, address)


cdef void replace_row(const Counts* counts, const key* old, const key* new, Size elements) noexcept nogil:
    cdef keys bins[MOST_BIN_VECTORS]
    cdef keys leaving, entering, above
    cdef key* column = counts.columns
    cdef Size element
    cdef int part
    for part in range(BINS // LANES):
        bins[part] = load_keys(counts.bins + part * LANES)
    for element in range(elements):
        leaving, entering = splat_key(old[element]) ^ splat_key(SIGN_BIT), splat_key(new[element]) ^ splat_key(SIGN_BIT)
        for part in range(BINS // LANES):
            above = load_keys(column + part * LANES)
            above += where_above(leaving, bins[part]) - where_above(entering, bins[part])
            store_keys(column + part * LANES, above)
        column += BINS


cdef inline void add_column(byte_pairs* window, const key* column, bint subtracts) noexcept nogil:
    """The window's counts need 16 bits. Their order does not matter, so the even and the odd bins go apart."""
    cdef byte_pairs pairs
    cdef int part
    for part in range(BINS // LANES):
        pairs = <byte_pairs>load_keys(column + part * LANES)
        if subtracts:
            window[2 * part] -= pairs & 255
            window[2 * part + 1] -= pairs >> 8
        else:
            window[2 * part] += pairs & 255
            window[2 * part + 1] += pairs >> 8


cdef void rank_along(const RankJob* job, const key* column, key* result, Size pixels) noexcept nogil:
    """Of one channel. The window's counts start below zero, so that those that are too low have their top bit set."""
    cdef byte_pairs window[2 * MOST_BIN_VECTORS]
    cdef byte_pairs zero = <byte_pairs>splat_key(0), too_low
    cdef Size channels = job.source.channels.size, reach = job.source.columns.length - 1, pixel
    cdef int part
    for part in range(2 * BINS // LANES):
        window[part] = zero - <unsigned short>(job.count - job.ranks[0])
    for pixel in range(reach):
        add_column(window, column + pixel * channels * BINS, False)
    for pixel in range(pixels):
        add_column(window, column + (pixel + reach) * channels * BINS, False)
        too_low = zero
        for part in range(2 * BINS // LANES):
            too_low += window[part] >> 15
        result[pixel * channels] = <key>(BINS - sum_of_pairs(too_low))
        add_column(window, column + pixel * channels * BINS, True)


cdef void histogram_task(const void* shared, Size index, Worker* worker) noexcept nogil:
    cdef const RankJob* job = <const RankJob*>shared
    cdef const RowSource* source = &job.source
    cdef Size height = source.rows.length, step = source.row_step, row, depth, channel
    cdef RankTask task
    cdef Counts counts
    cdef key* ring
    if sizeof(key) > 1:
        return
    locate_task(job, index, &task)
    lay_out_counts(job, &task.feed, &counts, <Size>worker.scratch)
    open_columns(&task.feed, task.first, task.stop, False)
    cdef Size elements = task.feed.span * source.channels.size, pixels = task.stop - task.first
    cdef char* out = task.out + task.first * source.columns.out_stride
    # Rows of the lowest key count for nothing.
    memset(counts.ring, 0, job.depth_count * (height + 1) * step)
    memset(counts.columns, 0, elements * BINS)
    for index in range(BINS):
        counts.bins[index] = <key>index ^ SIGN_BIT
    for row in range(task.height + height - 1):
        if is_stopped(worker, job.depth_count * elements * BINS):
            return
        for depth in range(job.depth_count):
            ring = counts.ring + depth * (height + 1) * step
            fetch_keys(&task, depth, row, ring + row % (height + 1) * step)
            replace_row(&counts, ring + (row + 1) % (height + 1) * step, ring + row % (height + 1) * step, elements)
        if row >= height - 1:
            for channel in range(source.channels.size):
                rank_along(job, counts.columns + channel * BINS, counts.results + channel, pixels)
            write_keys(job, counts.results, out + (row - height + 1) * source.rows.out_stride, pixels)

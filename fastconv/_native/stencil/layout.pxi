# Chooses how a `StencilJob` of tasks.pxi reads and writes, and cuts it into tasks.
# Builds on base/convert.pxi, rows.pxi, axes.pxi, sums.pxi and tasks.pxi.

from libc.math cimport signbit

from fastconv._core.shared cimport ADD, KEEP, PLAIN, REPLACE, SATURATE
from fastconv._native.base.simd cimport divide_up, real, whole_vectors
from fastconv._native.base.tensor cimport Size

cdef enum:
    RING_BYTES = 128 << 10  # stays in the second-level cache
    CACHED_BYTES = 1 << 20  # of the input and the output, up to which fetching ahead only costs
    SHORTEST_STRIP_BYTES = 512
    STRIP_BYTES = 16 << 10
    MOST_ROWS_IN_PLACE = 20  # more would defeat the prefetcher and crowd the cache's sets
    MOST_SHORT_ELEMENTS = 512
    MOST_ROW_PRODUCTS = 1 << 26  # Ctrl-C waits for a row of a strip


cdef void choose_stores(StencilJob* job) noexcept:
    """Where the output's dtype and layout allow it, sums go there straight from the registers."""
    cdef const RowSource* source = &job.source
    cdef Kind kind = job.out_format.kind
    cdef bint has_no_nan = source.format.kind < FLOAT32 and abs(<double>source.rows.fill + source.columns.fill) < 1e6
    job.writes_in_place = job.writing == REPLACE and is_packed(
        source.columns.out_stride, source.channels.out_stride, source.channels.size, job.out_format.size
    )
    if not job.writes_in_place:
        if sizeof(real) == 8 and kind == FLOAT32 and job.writing == ADD:
            job.output.store = NEAREST_FLOATS
    elif job.rounding == SATURATE and has_no_nan and sizeof(real) < 8 and (kind == UINT8 or kind == UINT16):
        job.output.store = BYTES if kind == UINT8 else WORDS
    elif job.rounding == KEEP and sizeof(real) == 8 and kind == FLOAT32:
        job.output.store = FLOATS
    else:
        job.writes_in_place = job.rounding == KEEP and is_real(job.out_format)
    if job.writes_in_place:
        job.output.size, job.output.has_slack = job.out_format.size, False


cdef Store raw_source(const StencilJob* job) noexcept:
    """For the first of two passes. A constant row is given as `real`, which only for +0 is the same."""
    cdef const RowSource* source = &job.source
    if sizeof(real) == 8 or source.format.is_foreign or source.rows.length > MOST_ROWS_IN_PLACE:
        return REALS
    if source.rows.fill or signbit(<double>source.rows.fill):
        return REALS
    if job.middle.scaling != UNSCALED or job.is_across_first or source.reading != PLAIN or not is_packed(
        source.columns.stride, source.channels.stride, source.channels.size, source.format.size
    ):
        return REALS
    return BYTES if source.format.kind == UINT8 else WORDS if source.format.kind == UINT16 else REALS


cdef Size cut_tasks(StencilJob* job, int threads) noexcept:
    """Choose the strips and bands, and return the number of tasks. No sum depends on them."""
    cdef RowSource* source = &job.source
    cdef Size channels = source.channels.size, height = source.rows.length, width = source.columns.length
    cdef Size count = source.planes.out_size * batch_size(&job.batch)
    cdef Size rows = source.rows.out_size, columns = source.columns.out_size
    # Even where rows share no input, a load would wait for the stores that have only just filled its row.
    cdef bint is_short = columns * channels <= MOST_SHORT_ELEMENTS
    job.group = GROUP if (is_short or (height > 1 and not job.down_levels.count)) and rows > 1 else 1
    job.ring_rows = height + job.group - 1
    if job.down_levels.count:
        job.ring_rows = job.down_levels.first_row[job.down_levels.count + 1]
    job.reads_in_place = source.has_real_rows and source.reading == PLAIN and not job.down_levels.count and (
        job.ring_rows <= MOST_ROWS_IN_PLACE or job.is_across_first
    )

    cdef Size held = (job.ring_rows + TRANSPOSED_ROWS * source.is_transposed) * source.planes.length
    cdef Size strip_bytes = max(min(RING_BYTES // (held + GROUP), <Size>STRIP_BYTES), <Size>SHORTEST_STRIP_BYTES)
    cdef Size strip = strip_bytes // (channels * <Size>sizeof(real))
    cdef Size unit = BLOCK_ELEMENTS if channels <= MOST_CHANNELS else 1
    cdef Size band = max(256, 8 * height), overlap
    cdef Size taps = source.planes.length * height * width if job.across.form == ABSENT else width
    strip = max(strip, 0 if job.across.form == ABSENT else 2 * width)
    if not (job.across_levels.count or job.down_levels.count):
        strip = min(strip, max(MOST_ROW_PRODUCTS // (taps * channels), unit))
    job.strip = even_share(columns, strip, unit)
    if threads > 1:
        overlap = height + TRANSPOSED_ROWS * source.is_transposed
        band = min(band, share(rows * count * divide_up(columns, job.strip), overlap, threads))
    job.band = even_share(rows, band, job.group)
    job.bands = divide_up(rows, job.band)
    if threads > 1:
        job.strip = even_share(columns, min(job.strip, share(columns * count * job.bands, width, threads)), unit)
    job.strips = divide_up(columns, job.strip)
    cdef bint is_cached = count * rows * columns * channels * (source.format.size + job.out_format.size) <= CACHED_BYTES
    if is_packed(source.columns.stride, source.channels.stride, channels, source.format.size) and rows > 1 and (
        not is_cached
    ):
        job.output.ahead_size, job.output.ahead_stride = source.format.size, source.rows.stride
        job.output.out_ahead = GROUP * source.rows.out_stride * job.writes_in_place
    # An odd number of cache lines keeps the rows in different sets of the cache.
    source.row_step = whole_vectors((job.strip + width) * channels + BLOCK_ELEMENTS)
    source.row_step = (divide_up(source.row_step * sizeof(real), 64) | 1) * (64 // sizeof(real))
    return count * job.bands * job.strips

# What every way to an extreme or a rank shares: a task's place, rows of keys in, and rows of elements out.
# Builds on base/convert.pxi, stencil/rows.pxi, stencil/axes.pxi, encoding.pxi and programs.pxi.

from libc.stdint cimport int64_t

from fastconv._native.base.keys cimport key
from fastconv._native.base.simd cimport LANES, real, whole_vectors
from fastconv._native.base.tensor cimport Size, reserve
from fastconv.filters.operations cimport Encoding

# The offsets in a tile of the footprint's first and last elements along an axis.
ctypedef struct Edges:
    const int64_t* firsts
    const int64_t* lasts
    Size count

ctypedef struct RankJob:
    RowSource source  # moves the elements' bits as `real`, whatever their dtype
    Batch batch
    char* input
    char* out
    Encoding encoding
    key infinity  # the bits of a float's
    bint has_packed_out
    bint* has_nan
    const int64_t* depths  # the planes that hold any of the footprint
    Size depth_count
    Size strip, band, strips, bands

    # Of sliding.pxi:
    int median_side  # or 0 to run the program
    const RowInstruction* program
    Size instructions, slots
    bint folds_rows, is_highest  # the program sees a tall box as two rows
    bint reads_in_place
    bint joins_rows  # the program runs on a group of short rows as on one, borders included
    Size group, ring_rows, slot_rows

    # Of ordinals.pxi. histograms.pxi reads `count` and the first rank.
    const int64_t* ranks  # for each number of NaN in a window
    const int64_t* offsets  # of the footprint's elements in a tile
    Size count, tile_height, tile_width
    Edges down, across

ctypedef struct RankTask:
    const RankJob* job
    Feed feed
    char* out  # at row `top` and column 0
    Size top, height, first, stop


cdef inline void* take(Size* address, Size count, Size item_bytes) noexcept nogil:
    return <void*>reserve(address, count, item_bytes)


cdef Size lay_out_feed(const RankJob* job, Feed* feed, Size address) noexcept nogil:
    """Take scratch memory from an address on, and return where it ends."""
    cdef Size planes = job.source.planes.length * job.source.is_transposed
    feed.transposed = <real*>take(&address, TRANSPOSED_ROWS * planes * job.source.row_step, sizeof(real))
    feed.transposed_first = <Size*>take(&address, planes, sizeof(Size))
    feed.origins = <Size*>take(&address, job.strip + job.source.columns.length, sizeof(Size))
    return address


cdef void locate_task(const RankJob* job, Size index, RankTask* task) noexcept nogil:
    """Planes run fastest, so that a task finds most of its input in the cache."""
    cdef const RowSource* source = &job.source
    task.job, task.feed.source, task.feed.plane = job, source, index % source.planes.out_size
    index //= source.planes.out_size
    task.first, task.top = index % job.strips * job.strip, index // job.strips % job.bands * job.band
    task.stop = min(task.first + job.strip, source.columns.out_size)
    task.height = min(job.band, source.rows.out_size - task.top)
    task.feed.data, task.feed.is_in_place, task.feed.is_raw = job.input, False, False
    task.out = job.out + task.feed.plane * source.planes.out_stride + task.top * source.rows.out_stride
    move_to_sample(&job.batch, index // (job.strips * job.bands), &task.feed.data, &task.out)


cdef key* fetch_keys(const RankTask* task, Size depth, Size position, key* row) noexcept nogil:
    """The padded row so far below the first that the task sees. It is put in `row`, unless it can be read in place."""
    cdef const RankJob* job = task.job
    cdef Size index = border_index(&job.source.rows, task.top + position - job.source.rows.before)
    row = <key*>read_row(&task.feed, job.depths[depth], index, <real*>row)
    if encode_row(row, task.feed.span * job.source.channels.size, job.encoding, job.infinity):
        job.has_nan[0] = True
    return row


cdef void write_keys(const RankJob* job, key* row, char* out, Size pixels) noexcept nogil:
    cdef const RowSource* source = &job.source
    cdef Size elements = pixels * source.channels.size
    if job.has_packed_out and elements >= LANES:
        decode_row(row, <key*>out, elements, job.encoding)
        return
    decode_row(row, row, whole_vectors(elements), job.encoding)
    convert_pixels(
        Format(real_kind(), sizeof(real), False, False), out, source.columns.out_stride, source.channels.out_stride,
        source.channels.size, <real*>row, pixels, False,
    )

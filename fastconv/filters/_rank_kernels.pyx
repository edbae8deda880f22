"""Extremes and ranks of sliding windows. A build takes every real dtype whose elements have the size of its `real`."""

cimport cython
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy

from fastconv._core.parallel cimport Task, check_signals, run_tasks
from fastconv._core.replay cimport BoundKernel
from fastconv._native.base.simd cimport LANES, divide_up, real
from fastconv._native.base.tensor cimport Size
from fastconv.filters.operations cimport Encoding

include "../_native/base/convert.pxi"
include "../_native/stencil/rows.pxi"
include "../_native/stencil/axes.pxi"
include "../_native/ranks/encoding.pxi"
include "../_native/ranks/programs.pxi"
include "../_native/ranks/medians.pxi"
include "../_native/ranks/job.pxi"
include "../_native/ranks/sliding.pxi"
include "../_native/ranks/ordinals.pxi"
include "../_native/ranks/histograms.pxi"
include "../_native/ranks/differences.pxi"

cdef enum:
    SPREAD_BETWEEN_SIGNAL_CHECKS = 1024  # elements

lanes = LANES


@cython.final
cdef class RankKernel(RowKernel):
    """A job on an input and an output of the same dtype. It is ready once it has been told one way to use.

    It returns 1 if it was to report NaN and met one.
    """

    cdef RankJob job
    cdef Task task
    cdef Size scratch_bytes
    cdef bint reports_nan
    cdef list held  # what the job points into

    def __init__(self, input, out, windows, Encoding encoding, infinity, bytes fill):
        """`windows` has the axis, the length, the elements before and the border of up to three filtered axes."""
        cdef RankJob* job = &self.job
        cdef RowSource* source = &job.source
        cdef Format out_format
        cdef real bits
        self.describe(input, out, &source.format, &out_format)
        if not source.format.size == out_format.size == len(fill) == sizeof(real) or out_format.is_foreign:
            raise ValueError(f"the elements must have {sizeof(real)} bytes, and the output's must be native")
        memcpy(&bits, <const char*>fill, sizeof(real))
        for number, (axis, length, before, border) in enumerate(windows):
            self.mark_filtered(number, axis, length, before, border, bits)
        source.format.kind, job.encoding, job.infinity, self.held = real_kind(), encoding, infinity, []
        self.assign_axes(source, &job.batch)
        source.is_transposed &= sizeof(real) > 2
        job.has_packed_out = is_packed(
            source.columns.out_stride, source.channels.out_stride, source.channels.size, sizeof(real)
        )

    @property
    def roles(self):
        """Which of the windows lie along the planes, the rows and the columns; -1 for none."""
        cdef const RowSource* source = &self.job.source
        return window_number(&source.planes), window_number(&source.rows), window_number(&source.columns)

    @property
    def tile(self):
        """The rows and columns of the input that `use_ordinals` sorts at a time."""
        cut_tiles(&self.job)
        return self.job.tile_height, self.job.tile_width

    cdef const int64_t* hold(self, array) except NULL:
        cdef const int64_t[::1] numbers = array
        self.held.append(array)
        self.held_bytes += numbers.shape[0] * sizeof(int64_t)
        return &numbers[0]

    cdef void slide(self, int threads) noexcept:
        cdef Feed feed
        cdef Rows rows
        self.task, self.threads, self.tasks = sliding_task, threads, cut_bands(&self.job, threads)
        self.scratch_bytes = lay_out_rows(&self.job, &feed, &rows, 0)

    def use_median(self, depths, int threads):
        """For a square of 3 or 5 on the rows and columns."""
        self.job.depths, self.job.depth_count = self.hold(depths), len(depths)
        self.job.median_side, self.reports_nan = self.job.source.rows.length, True
        self.slide(threads)

    def use_program(self, depths, program, int threads):
        """`program` is a `Program` of _programs.py."""
        cdef RankJob* job = &self.job
        instructions, job.slots, job.folds_rows, job.is_highest, self.reports_nan = program
        job.depths, job.depth_count = self.hold(depths), len(depths)
        job.program, job.instructions = <const RowInstruction*>self.hold(instructions.ravel()), len(instructions)
        self.slide(threads)

    def use_ordinals(self, depths, offsets, down, across, ranks, int threads):
        """The offsets count in a `tile` for each of the depths. `down` and `across` hold the firsts, then the lasts."""
        cdef RankJob* job = &self.job
        cdef Feed feed
        cdef Tile tile
        job.depths, job.depth_count, job.ranks = self.hold(depths), len(depths), self.hold(ranks)
        job.offsets, job.count = self.hold(offsets), len(offsets)
        job.down, job.across = edges_at(self.hold(down), len(down)), edges_at(self.hold(across), len(across))
        self.task, self.threads, self.tasks = ordinal_task, threads, cut_tiles(job)
        if job.depth_count * job.tile_height * job.tile_width >= 1LL << 31:
            raise MemoryError(f"a window of {job.count} elements is too large for a rank filter")
        self.scratch_bytes = lay_out_tile(job, &feed, &tile, 0)

    def use_histograms(self, depths, ranks, int threads):
        """For a box of bytes with up to 255 in a column, and fewer than 2**15 on either side of the rank."""
        cdef RankJob* job = &self.job
        cdef Feed feed
        cdef Counts counts
        job.depths, job.depth_count, job.ranks = self.hold(depths), len(depths), self.hold(ranks)
        job.count = job.depth_count * job.source.rows.length * job.source.columns.length
        self.task, self.threads, self.tasks = histogram_task, threads, cut_strips(job, threads)
        self.scratch_bytes = lay_out_counts(job, &feed, &counts, 0)

    cdef int run(self, void** arrays) except -1 nogil:
        cdef RankJob job = self.job
        cdef bint has_nan = False
        job.input, job.out, job.has_nan = <char*>arrays[0], <char*>arrays[1], &has_nan
        run_tasks(self.task, &job, self.tasks, self.scratch_bytes, self.threads)
        return has_nan and self.reports_nan


cdef inline int window_number(const StencilAxis* axis) noexcept:
    return axis.number if axis.is_filtered else -1


cdef inline Edges edges_at(const int64_t* offsets, Size count) noexcept:
    return Edges(offsets, offsets + count // 2, count // 2)


@cython.final
cdef class Subtraction(BoundKernel):
    """`left` less `right`, which are the bytes of arrays like `out`. It returns 1 if an integer does not fit."""

    cdef DifferenceJob job
    cdef int threads

    def __init__(
        self, const uint8_t[::1] left, const uint8_t[::1] right, uint8_t[::1] out, Encoding encoding, int threads
    ):
        if not left.shape[0] == right.shape[0] == out.shape[0] > 0:
            raise ValueError("the arrays must have the same size, and hold elements")
        self.arrays[0], self.arrays[1], self.arrays[2] = <void*>&left[0], <void*>&right[0], &out[0]
        self.job.count, self.job.encoding, self.threads = out.shape[0] // sizeof(real), encoding, threads

    cdef int run(self, void** arrays) except -1 nogil:
        cdef DifferenceJob job = self.job
        cdef bint overflows = False
        job.left, job.right, job.out, job.overflows = <key*>arrays[0], <key*>arrays[1], <key*>arrays[2], &overflows
        run_tasks(difference_task, &job, divide_up(job.count * sizeof(real), SUBTRACTED_BYTES), 0, self.threads)
        return overflows


def spread(uint8_t[::1] is_open, const int64_t[::1] offsets, int64_t[::1] queue, Size count, Size steps):
    """Close the open elements within `steps` offsets of the first `count` in the queue, or any number if negative.

    The queue has room for all open elements too. No offset from those in it may leave the array.
    """
    cdef Size head = 0, stop, index, place
    with nogil:
        while head < count and steps:
            stop, steps = count, steps - 1
            while head < stop:
                for index in range(offsets.shape[0]):
                    place = queue[head] + offsets[index]
                    if is_open[place]:
                        is_open[place], queue[count] = False, place
                        count += 1
                head += 1
                if head % SPREAD_BETWEEN_SIGNAL_CHECKS == 0:
                    check_signals()

"""Sums, norms and softmax along any axes. Arrays have any strides, broadcast to the input, and are not empty."""

from cpython.mem cimport PyMem_Free

from fastconv._core.parallel cimport Round, Task, run_tasks
from fastconv._core.program cimport Work, new_zeros
from fastconv._core.replay cimport BoundKernel
from fastconv._native.base.activation cimport activation_from
from fastconv._native.base.simd cimport LANES, divide_up, real, whole_vectors
from fastconv._native.base.tensor cimport Size

from fastconv._core.activation import IDENTITY as _IDENTITY

include "../_native/base/activate.pxi"
include "../_native/base/copy.pxi"
include "../_native/ops/operand.pxi"
include "../_native/ops/terms.pxi"
include "../_native/ops/summary.pxi"
include "../_native/ops/results.pxi"
include "../_native/ops/along_rows.pxi"
include "../_native/ops/across_rows.pxi"

lanes = LANES

# These fix the order of the sums, which therefore follows from the shape alone.
cdef enum:
    CACHED_NUMBERS = 2048  # in a block that is read several times
    TASK_NUMBERS = 8192
    PART_NUMBERS = 32768
    BLOCK_ROWS = 128
    FEWEST_PART_ROWS = 256  # so that the parts' summaries take little memory
    FEWEST_FOLDED_COLUMNS = 64
    MOST_COLUMNS = 256  # in a strip of long columns


cdef Size fold_for(Size rows, Size columns) noexcept:
    """So many rows, taken as one, are some whole vectors."""
    cdef Size fold = divide_up(FEWEST_FOLDED_COLUMNS, columns)
    while fold * columns % LANES:
        fold += 1
    return fold if fold * columns <= MOST_COLUMNS and rows >= 16 * fold else 1


cdef class ReplayedReduction(BoundKernel):
    cdef Reduction job
    cdef Round round
    cdef size_t scratch_bytes
    cdef int threads

    cdef int run(self, void** arrays) except -1 nogil:
        cdef Reduction job = self.job
        job.input.data, job.output.data = <real*>arrays[0], <real*>arrays[1]
        return run_tasks(self.round.task, &job, self.round.count, self.scratch_bytes, self.threads)


cdef class BoundReduction(Work):
    """One `Operation`. `axes` has the input's axes in three groups: a stack of matrices, their rows and their columns.

    If `run` is None each row is reduced. Otherwise the columns are, with those along the last `run` axes together.
    `extras` are a norm's weight, bias, slopes and addend. Each may be None, but the first two only together.
    """

    cdef Reduction job

    def __init__(
        self, int operation, out, input, tuple extras, tuple axes, run, real epsilon, bint centers, activation,
        int threads,
    ):
        cdef Reduction* job = &self.job
        cdef Operand* optional[4]
        stack, rows, columns = axes
        shape = input.shape
        job.operation, job.epsilon, job.centers = <Operation>operation, epsilon, centers
        job.activation, job.fold = activation_from(activation), 1
        describe(&job.input, input, shape, stack, rows, columns)
        optional[:] = [&job.weight, &job.bias, &job.slopes, &job.addend]
        for index in range(4):
            if extras[index] is not None:
                describe(optional[index], extras[index], shape, stack, rows, columns)
        if job.addend.data != NULL or activation != _IDENTITY:
            job.clamps = run is not None and activation.is_clamp and job.addend.data == NULL and not weighs_rows(job)
            job.activates = not job.clamps
        job.rows, job.columns, job.run = walk_length(&job.input.rows), walk_length(&job.input.columns), 1
        if operation >= NORMALIZE:
            describe(&job.output, out, shape, stack, rows, columns)
        elif run is None:
            describe(&job.output, out, shape, stack, rows, ())
        else:
            describe(&job.output, out, shape, stack, (), columns[:len(columns) - run])
        self.kept, self.threads = (out, input, extras), threads
        if run is None:
            self.plan_along_rows()
            return
        for axis in columns[len(columns) - run:]:
            job.run *= shape[axis]
        self.plan_across_rows()

    def __dealloc__(self):
        PyMem_Free(self.job.partials)

    def for_replays(self):
        """The same work for any arrays of these layouts, or None if it keeps partial results."""
        cdef ReplayedReduction kernel = ReplayedReduction()
        kernel.job, kernel.round = self.job, self.rounds[0]
        kernel.scratch_bytes, kernel.threads = self.scratch_bytes, self.threads
        kernel.arrays[0], kernel.arrays[1] = self.job.input.data, self.job.output.data
        return kernel if self.round_count == 1 else None

    cdef int plan_along_rows(self) except -1:
        cdef Reduction* job = &self.job
        if job.columns < LANES:
            raise ValueError(f"a row of {job.columns} numbers is shorter than a vector")
        job.terms, job.pitch = job.columns, whole_vectors(job.columns)
        job.block_rows = min(divide_up(CACHED_NUMBERS, job.columns), job.rows)
        job.summary_pitch = whole_vectors(job.block_rows)
        job.units = walk_length(&job.input.stack) * divide_up(job.rows, job.block_rows)
        return self.add_units(along_rows_task, job.block_rows * job.columns)

    cdef int plan_across_rows(self) except -1:
        cdef Reduction* job = &self.job
        cdef Size unit = job.run if job.run > 1 else 16, matrices = walk_length(&job.input.stack)
        cdef Size strips = divide_up(job.columns, max(<Size>MOST_COLUMNS, 2 * CACHED_NUMBERS // job.rows))
        job.terms, job.fold = job.rows * job.run, fold_for(job.rows, job.columns)
        job.strip = min(unit * divide_up(job.columns, unit * strips), job.columns)
        job.strips = divide_up(job.columns, job.strip)
        job.parts = max(job.rows // max(job.fold * FEWEST_PART_ROWS, PART_NUMBERS // job.strip), 1)
        job.block_rows = min(job.rows, job.fold * BLOCK_ROWS)
        job.pitch = job.strip if job.fold > 1 else whole_vectors(job.strip)
        job.summary_pitch = whole_vectors(job.fold * job.strip) + LANES
        job.units = matrices * job.strips * job.parts
        if job.parts == 1:
            return self.add_units(across_rows_task, job.rows * job.strip)
        job.partials = <real*>new_zeros(job.units * SUMMARY_ROWS * partial_pitch(job), sizeof(real))
        self.add_round(summarize_task, job, job.units, scratch_numbers(job) * sizeof(real))
        self.add_round(merge_task, job, matrices * job.strips, 0)
        return self.add_round(write_task, job, job.units, 0) if job.operation >= NORMALIZE else 0

    cdef int add_units(self, Task task, Size numbers) except -1:
        cdef Reduction* job = &self.job
        job.units_in_a_task = max(TASK_NUMBERS // numbers, 1)
        return self.add_round(task, job, divide_up(job.units, job.units_in_a_task), scratch_numbers(job) * sizeof(real))

"""Stacks of matrix products, and attention. Arrays have any strides, broadcast along the stack, and are not empty."""

from fastconv._core.program cimport Work
from fastconv._native.base.simd cimport LANES, TILE_ROWS, divide_up, real
from fastconv._native.base.tensor cimport Size

include "../_native/base/copy.pxi"
include "../_native/conv/prefetch.pxi"
include "../_native/conv/tile.pxi"
include "../_native/conv/rounding.pxi"
include "../_native/ops/operand.pxi"
include "../_native/ops/terms.pxi"
include "../_native/ops/products.pxi"
include "../_native/ops/attention.pxi"

cdef enum:
    MOST_BLOCK_ROWS = 192
    MOST_BLOCK_COLUMNS = 256
    MOST_BLOCK_QUERIES = 384
    TASKS_FOR_A_THREAD = 4
    FEWEST_ROUNDED = 32  # rows, columns and terms of a product that gains by rounding


cdef int describe_matrices(Operand* operand, array, tuple stack, Size rows, Size columns, bint transposes) except -1:
    cdef int rank = len(stack)
    return describe(operand, array, (*stack, rows, columns), range(rank), [rank + transposes], [rank + 1 - transposes])


cdef inline Size even_block(Size length, Size most, Size unit) noexcept:
    return unit * divide_up(divide_up(length, divide_up(length, most)), unit)


cdef class MatrixProducts(Work):
    """``out = left @ right``."""

    cdef Products job

    def __init__(self, out, left, right, int threads, bint may_round=False, bint vnni=False):
        cdef Products* job = &self.job
        cdef tuple stack = out.shape[:len(out.shape) - 2]
        cdef Size rows = out.shape[len(stack)], columns = out.shape[len(stack) + 1]
        # The transposed product sums in the same order, and may fill the vectors better.
        cdef bint transposes = columns < min(rows, LANES) or (
            rows >= LANES and out.strides[len(stack)] == sizeof(real)
        )
        job.depth = left.shape[left.ndim - 1]
        describe_matrices(&job.right if transposes else &job.left, left, stack, rows, job.depth, transposes)
        describe_matrices(&job.left if transposes else &job.right, right, stack, job.depth, columns, transposes)
        describe_matrices(&job.output, out, stack, rows, columns, transposes)
        rows, columns = job.output.rows.count[0], job.output.columns.count[0]
        job.rounds, job.vnni = may_round and min(rows, columns, job.depth) >= 2 * FEWEST_ROUNDED, vnni
        job.block_rows = even_block(rows, MOST_BLOCK_ROWS, TILE_ROWS)
        job.block_columns = even_block(columns, MOST_BLOCK_COLUMNS, STRIP)
        # Narrower blocks repeat no packing, and shorter ones do.
        while threads > 1 and self.tasks() < TASKS_FOR_A_THREAD * threads and job.block_columns > STRIP:
            job.block_columns = even_block(columns, job.block_columns // (2 * STRIP) * STRIP, STRIP)
        while self.tasks() < threads and job.block_rows > 2 * TILE_ROWS:
            job.block_rows = even_block(rows, job.block_rows // 2, TILE_ROWS)
        self.kept, self.threads = (out, left, right), threads
        self.add_round(products_task, job, self.tasks(), lay_out_products(job))

    cdef Size tasks(self) noexcept:
        return region_count(&self.job.output, self.job.block_rows, self.job.block_columns)


cdef class BoundAttention(Work):
    """``out = softmax(scale * queries @ keys + mask) @ values``, along the last axis. `mask` may be None."""

    cdef Attention job

    def __init__(
        self, out, queries, keys, values, mask, real scale, int threads, bint may_round=False, bint vnni=False,
    ):
        cdef Attention* job = &self.job
        cdef tuple stack = out.shape[:len(out.shape) - 2]
        cdef Size rows = out.shape[len(stack)], outputs = out.shape[len(stack) + 1]
        cdef Size features = keys.shape[keys.ndim - 2], length = keys.shape[keys.ndim - 1]
        describe_matrices(&job.queries, queries, stack, rows, features, True)
        describe_matrices(&job.keys, keys, stack, features, length, True)
        describe_matrices(&job.values, values, stack, length, outputs, True)
        describe_matrices(&job.output, out, stack, rows, outputs, True)
        if mask is not None:
            describe_matrices(&job.mask, mask, stack, rows, length, True)
        job.rounds = may_round and min(rows, length, features) >= FEWEST_ROUNDED and features <= MOST_DEPTH
        # A huge value that the mask hides would coarsen the others.
        job.rounds_values, job.vnni = job.rounds and outputs >= FEWEST_ROUNDED and mask is None, vnni
        job.scale, job.block = scale, even_block(rows, MOST_BLOCK_QUERIES, STRIP)
        while (
            threads > 1
            and region_count(&job.output, outputs, job.block) < TASKS_FOR_A_THREAD * threads
            and job.block >= 4 * STRIP
        ):
            job.block = even_block(rows, job.block // 2, STRIP)
        self.kept, self.threads = (out, queries, keys, values, mask), threads
        self.add_round(attention_task, job, region_count(&job.output, outputs, job.block), lay_out_attention(job))

"""Steps on the bytes of quantised tensors. No output is empty. An image is (batch, depth, height, width, channels)."""

from libc.math cimport INFINITY

from fastconv._core.program cimport Work
from fastconv._native.base.bytes cimport ROUNDER
from fastconv._native.base.simd cimport LANES, TILE_ROWS, TILE_VECTORS, real
from fastconv._native.base.tensor cimport AXES, Size

include "../_native/base/copy.pxi"
include "../_native/conv/prefetch.pxi"
include "../_native/conv/tile.pxi"
include "../_native/ops/walk.pxi"
include "../_native/quantized/rounding.pxi"
include "../_native/quantized/images.pxi"
include "../_native/quantized/passes.pxi"
include "../_native/quantized/convolution.pxi"

most_task_rows = MOST_TASK_ROWS // TILE_ROWS * TILE_ROWS


cdef class BoundBytePass(Work):
    cdef BytePass job

    cdef bind(self, ByteOperation operation, list arrays, tuple others, int threads):
        describe_pass(&self.job, arrays)
        self.job.operation, self.kept, self.threads = operation, (arrays, others), threads
        self.add_round(byte_pass_task, &self.job, self.job.walk.tasks, MOST_ARRAYS * BLOCK_ELEMENTS * sizeof(real))
        return self


def lookup_pass(out, input, table, int threads):
    """``out = table[input]``, or a copy without a table. Here and below, the arrays have one shape."""
    cdef BoundBytePass work = BoundBytePass()
    work.job.table = NULL if table is None else address_of(table)
    return work.bind(COPY if table is None else LOOK_UP, [out, input], (table,), threads)


def conversion_pass(out, input, scale, zero_point, int threads):
    """Quantise float32, or dequantise to it."""
    cdef BoundBytePass work = BoundBytePass()
    work.job.scale, work.job.zero_point = <real*>address_of(scale), address_of(zero_point)
    return work.bind(QUANTIZE if out.itemsize == 1 else DEQUANTIZE, [out, input], (scale, zero_point), threads)


def arithmetic_pass(out, first, second, bint multiplies, levels, int threads):
    """A sum or a product. `levels` are those of the three arrays."""
    cdef BoundBytePass work = BoundBytePass()
    result, left, right = levels
    work.job.levels = levels_from(result)
    work.job.zero_points[0], work.job.zero_points[1] = left.zero_point, right.zero_point
    factor = left.scale * (right.scale if multiplies else 1)
    work.job.addition = addition_from(factor / result.scale, right.scale / result.scale, right.zero_point)
    return work.bind(MULTIPLY if multiplies else ADD, [out, first, second], (), threads)


cdef class BoundPadding(Work):
    """Copy an image of bytes into a dense one, `axis.before` from its start, with the byte `fill` around it."""

    cdef Windows job

    def __init__(self, out, input, axes, fill, int threads):
        self.job.fill, self.kept, self.threads = address_of(fill), (out, input, fill), threads
        self.add_round(padding_task, &self.job, describe_windows(&self.job, out, input, axes), 0)


cdef class BoundByteMaxPool(Work):
    """Both images have adjacent channels."""

    cdef Windows job

    def __init__(self, out, input, axes, int threads):
        self.kept, self.threads = (out, input), threads
        self.add_round(max_pool_task, &self.job, describe_windows(&self.job, out, input, axes), 0)


cdef class BoundIntegerConvolution(Work):
    """See `bind_convolution` in quantized.py."""

    cdef IntegerConvolution job

    def __init__(self, out, input, zero_point, residual, axes, weights, offsets, factors, rounding, cut, int threads):
        cdef IntegerConvolution* job = &self.job
        cdef int index
        job.input, job.output = image_of(input), image_of(out)
        job.residual = job.output if residual is None else image_of(residual)
        for index in range(AXES):
            job.input.step[index] *= axes[index].stride if axes[index].output > 1 else 0
        job.zero_point, job.weights = address_of(zero_point), <real*>address_of(weights.panels)
        job.depth, job.width = weights.panels.shape[1:]
        job.first_words, job.depth_offsets = <Size*>address_of(weights.first_words), <Size*>address_of(offsets)
        job.totals = <real*>address_of(weights.totals)
        job.scales, job.biases = <real*>address_of(factors[0]), <real*>address_of(factors[1])
        job.result = INTEGERS if out.dtype.kind == "i" else FLOATS if out.dtype.kind == "f" else BYTES
        result, first, second = rounding
        if result is not None:
            job.rounding.levels = levels_from(result)
        if residual is not None:
            job.result = BYTES_WITH_RESIDUAL
            job.rounding.first_levels = Levels(-INFINITY, INFINITY, 0) if first is None else levels_from(first)
            job.rounding.rounder = 0 if first is None else ROUNDER
            job.rounding.addition = addition_from(
                (first or result).scale / result.scale, second.scale / result.scale, second.zero_point
            )
        job.shares, job.groups, job.blocks = cut
        job.is_depthwise = weights.is_depthwise
        has_quads = input.itemsize == 1 and not job.is_depthwise
        job.operands = VNNI_QUADS if has_quads else VNNI_PAIRS if weights.is_for_vnni else PAIRS
        self.kept, self.threads = (out, input, zero_point, residual, weights, offsets, factors), threads
        self.add_round(
            convolution_task, job, job.shares * job.groups * job.blocks,
            sizeof(Rows) + (MOST_SUMS + MOST_SUMS // 4 + TALL_ROWS * TILE_VECTORS * LANES) * sizeof(real),
        )

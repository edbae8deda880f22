"""Threaded passes over the activations of an inference graph, bound once to arrays of any strides."""

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from libc.math cimport erf
from libc.string cimport memset

from fastconv._core.parallel cimport Task
from fastconv._core.program cimport Work
from fastconv._native.base.simd cimport real
from fastconv._native.base.tensor cimport Size

include "../_native/base/copy.pxi"
include "../_native/ops/passes.pxi"


cdef class Pass(Work):
    """Call it to write the first of `arrays` from the others. All have one shape, with the innermost axis last."""

    cdef Job job

    cdef int describe(self, list arrays, int table_axis, int threads) except -1:
        cdef Job* job = &self.job
        cdef Py_buffer buffer
        cdef int operand, axis
        memset(job, 0, sizeof(Job))
        job.rank, job.table_axis, job.size = arrays[0].ndim, table_axis, arrays[0].size
        if not 0 < job.rank <= MOST_AXES or job.size == 0:
            raise ValueError(f"a pass needs 1 to {MOST_AXES} axes, none of them empty; got shape {arrays[0].shape}")
        for operand in range(len(arrays)):
            PyObject_GetBuffer(arrays[operand], &buffer, PyBUF_STRIDES)
            job.data[operand] = <real*>buffer.buf
            for axis in range(job.rank):
                job.step[axis][operand] = buffer.strides[axis] // <Size>sizeof(real)
            PyBuffer_Release(&buffer)
        for axis in range(job.rank):
            job.count[axis] = arrays[0].shape[axis]
        self.kept, self.threads = arrays, threads
        return 0

    cdef Pass with_task(self, Task task):
        self.add_round(task, &self.job, self.job.tasks, 0)
        return self


def map_pass(list arrays, int curve, real slope, real lower, real upper, int threads):
    """``out = curve(value * factor + term)``, for `arrays` in that order. `out` may be one of the others."""
    cdef Pass bound = Pass()
    bound.describe(arrays, -1, threads)
    bound.job.curve = <Curve>curve
    bound.job.slope, bound.job.lower, bound.job.upper = slope, lower, upper
    merge_and_split(&bound.job)
    return bound.with_task(map_task)


def copy_pass(out, source, int threads):
    """Copy between arrays of up to six axes, with transposes in registers where their orders differ."""
    cdef Pass bound = Pass()
    bound.describe([out, source], -1, threads)
    merge_and_split(&bound.job)
    if bound.job.rank > COPY_AXES:
        raise ValueError(f"a copy takes up to {COPY_AXES} axes, got shape {out.shape}")
    split_longest_axis(&bound.job)
    return bound.with_task(copy_task)


def resample_pass(out, source, int axis, const Size[:, ::1] cells, const real[:, ::1] weights, int threads):
    """Along `axis`, ``out[i]`` is the sum of ``weights[i, tap] * source[cells[i, tap]]``."""
    cdef Pass bound = Pass()
    bound.describe([out, source], axis, threads)
    bound.kept = (out, source, cells, weights)
    bound.job.cells, bound.job.weights, bound.job.taps = &cells[0, 0], &weights[0, 0], cells.shape[1]
    bound.job.cell_step, bound.job.step[axis][1] = bound.job.step[axis][1], 0
    merge_and_split(&bound.job)
    return bound.with_task(resample_task)

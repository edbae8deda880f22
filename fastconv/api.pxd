# Run a prepared convolution from Cython, on raw buffers and without the GIL. See docs/backend.md.

from cpython.pycapsule cimport PyCapsule_GetPointer

ctypedef struct Runner:
    void* context
    int (*function)(void* context, const void* input, void* output, int threads) except -1 nogil


cdef inline const Runner* runner_of(object prepared) except NULL:
    """The runner of what `Convolution.prepare` returned. It is valid for as long as that object lives."""
    return <const Runner*>PyCapsule_GetPointer(prepared.capsule, "fastconv.Runner.1")


cdef inline int run(const Runner* runner, const void* input, void* output, int threads) except -1 nogil:
    """Convolve C-contiguous buffers of the prepared shapes and dtype, which must not overlap, on up to `threads`."""
    return runner.function(runner.context, input, output, threads)

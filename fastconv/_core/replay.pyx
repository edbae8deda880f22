"""Repeats a call on new arrays without Python, whose checks and planning would take longer than a small job."""

cimport cython
from cpython.buffer cimport PyBUF_RECORDS_RO, PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.long cimport PyLong_AsLongLongAndOverflow
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcmp, memcpy

from fastconv._core.shared cimport CACHE_LINE

from sys import maxsize as _maxsize

import numpy as _np


cdef extern from "Python.h":
    bint PyUnicode_IS_ASCII(object text)
    const char* PyUnicode_1BYTE_DATA(object text)

cdef enum:
    ALIGNED_FROM_BYTES = 1 << 14
    MOST_ARRAYS = 12  # that a call reads and returns
    MOST_WORDS = 160
    MOST_CALLS = 1024

cdef enum Tag:
    NONE, FLAG, INTEGER, REAL, TEXT, TUPLE, LIST, ARRAY

# All that a call's plan depends on: its arrays' layouts and its other arguments.
ctypedef struct Signature:
    int length
    int64_t words[MOST_WORDS]
    void* arrays[MOST_ARRAYS]

cdef object MOST_BYTES = _maxsize - CACHE_LINE, ndarray = _np.ndarray, BYTE = _np.dtype(_np.uint8)


cdef class BoundKernel:
    """Compiled work on certain arrays, which can be run on others of the same layout. The caller keeps them alive.

    It returns 0, or a code of its own if these arrays' values need other work.
    """

    cdef int run(self, void** arrays) except -1 nogil:
        with gil:
            raise NotImplementedError

    def __call__(self):
        cdef int code
        with nogil:
            code = self.run(self.arrays)
        return code


cdef void* address_of(array) except? NULL:
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, PyBUF_STRIDES)
    cdef void* address = view.buf
    PyBuffer_Release(&view)
    return address


cdef object new_array(shape, dtype, strides, Py_ssize_t size):
    if size < ALIGNED_FROM_BYTES:
        return ndarray(shape, dtype, None, 0, strides)
    try:
        memory = ndarray(size + CACHE_LINE, BYTE)
    except MemoryError:
        raise MemoryError(f"cannot allocate {size / 2.0**30:.1f} GiB for a result of shape {tuple(shape)}") from None
    return ndarray(shape, dtype, memory, -<size_t>address_of(memory) % CACHE_LINE, strides)


def empty(shape, dtype):
    """Like `np.empty`, but a large array starts on a cache line, so that no vector straddles two."""
    size = dtype.itemsize
    for length in shape:
        size *= length
    if size >= MOST_BYTES:
        raise ValueError(f"a result of shape {tuple(shape)} is too large for any array")
    return new_array(shape, dtype, None, size)


cdef inline void add_word(Signature* signature, int64_t word) noexcept:
    signature.words[signature.length] = word
    signature.length += 1


cdef bint add_value(Signature* signature, value) except -1:
    """False for a value of any but the plainest types, or if the signature is full."""
    cdef int overflows = 0
    cdef int64_t bits = 0
    cdef double number
    cdef Py_ssize_t count
    if signature.length + 8 > MOST_WORDS:
        return False
    if value is None or value is True or value is False:
        add_word(signature, NONE if value is None else FLAG + 8 * (value is True))
    elif type(value) is int:
        bits = PyLong_AsLongLongAndOverflow(value, &overflows)
        if overflows or not -(1LL << 59) < bits < 1LL << 59:
            return False
        add_word(signature, INTEGER + 8 * bits)
    elif type(value) is tuple or type(value) is list:
        add_word(signature, (TUPLE if type(value) is tuple else LIST) + 8 * len(value))
        for item in value:
            if not add_value(signature, item):
                return False
    elif type(value) is str and PyUnicode_IS_ASCII(value) and len(<str>value) < 48:
        count = len(<str>value)
        add_word(signature, TEXT + 8 * count)
        signature.words[signature.length + count // 8] = 0
        memcpy(&signature.words[signature.length], PyUnicode_1BYTE_DATA(value), count)
        signature.length += count // 8 + 1
    elif type(value) is float:
        number = value
        memcpy(&bits, &number, sizeof(bits))
        add_word(signature, REAL)
        add_word(signature, bits)
    else:
        return False
    return True


cdef bint add_array(Signature* signature, array, int place) except -1:
    """False for anything but a plain, aligned array of numbers in native byte order."""
    cdef Py_buffer view
    cdef bint is_plain, has_unit_axis = False
    cdef int axis
    signature.arrays[place] = NULL
    if type(array) is not ndarray:
        return array is None and add_value(signature, None)
    try:
        PyObject_GetBuffer(array, &view, PyBUF_RECORDS_RO)
    except ValueError:
        return False
    is_plain = not view.format[1] and view.len and signature.length + 3 * view.ndim + 8 <= MOST_WORDS
    if is_plain:
        signature.arrays[place] = view.buf
        add_word(signature, ARRAY + 8 * (view.format[0] + 256 * view.ndim))
        for axis in range(view.ndim):
            add_word(signature, view.shape[axis])
            add_word(signature, view.strides[axis])
            has_unit_axis |= view.shape[axis] == 1
    PyBuffer_Release(&view)
    # A buffer makes up the strides of such axes, but the memory order is read from the real ones.
    return is_plain and (not has_unit_axis or place > 1 or add_value(signature, array.strides))


cdef object sign(Signature* signature, tuple arrays, tuple arguments):
    """Fill in a signature and return its hash, or None for a call that cannot be repeated."""
    cdef uint64_t mixed = 0
    cdef int index
    signature.length = 0
    for index in range(min(len(arrays), MOST_ARRAYS // 2)):
        if not add_array(signature, arrays[index], index):
            return None
    if not add_value(signature, arguments):
        return None
    for index in range(signature.length):
        mixed = (mixed ^ <uint64_t>signature.words[index]) * 0x9E3779B97F4A7C15ULL
        mixed ^= mixed >> 32
    return mixed >> 4


@cython.final
cdef class Recording:
    """The steps of one call, and the arrays that it returns."""

    cdef bytes signature
    cdef int threads  # that it was planned for, or 0 if it is too brief for any to be woken
    cdef object kind  # of the result
    cdef list outputs
    cdef list steps
    cdef bytes places  # of each step's arrays among the call's, or MOST_ARRAYS for the same array as before
    cdef object kept

    cdef object run(self, void** arrays, int inputs):
        cdef void* chosen[BOUND_ARRAYS]
        cdef const char* place = self.places
        cdef list results = []
        cdef int index, code
        cdef BoundKernel step
        for output in self.outputs:
            if output is not None:
                shape, dtype, strides, size = <tuple>output
                output = new_array(shape, dtype, strides, size)
                arrays[inputs + len(results)] = address_of(output)
            results.append(output)
        for step in self.steps:
            for index in range(BOUND_ARRAYS):
                chosen[index] = arrays[place[index]] if place[index] < MOST_ARRAYS else step.arrays[index]
            place += BOUND_ARRAYS
            with nogil:
                code = step.run(chosen)
            if code:
                return None
        return results[0] if self.kind is ndarray else tuple.__new__(self.kind, results)


@cython.final
cdef class Replays:
    """The calls of one function that are known. `count_threads` says how many a call may use."""

    cdef dict recordings
    cdef object count_threads

    def __init__(self, count_threads):
        self.recordings, self.count_threads = {}, count_threads

    def clear(self):
        self.recordings.clear()

    def repeat(self, tuple arrays, tuple arguments):
        """The result, if a call like this one is known, and otherwise None."""
        cdef Signature signature
        cdef Recording recording = self.recordings.get(sign(&signature, arrays, arguments))
        if recording is None or len(recording.signature) != signature.length * sizeof(int64_t):
            return None
        if memcmp(<const char*>recording.signature, signature.words, len(recording.signature)):
            return None
        if recording.threads and recording.threads != self.count_threads():
            return None
        return recording.run(signature.arrays, len(arrays))

    def record(self, tuple arrays, tuple arguments, result, list steps, bint is_brief, tuple fixed=()):
        """Learn that `steps` make `result`, a new array or a tuple of such. None among them stands for other work.

        Nothing is learnt if a step uses any memory but that of `arrays`, `result` and the `fixed` arrays.
        """
        cdef Recording recording = Recording.__new__(Recording)
        cdef Signature signature
        cdef BoundKernel step
        cdef int index
        key = sign(&signature, arrays, arguments)
        outputs = list(result) if isinstance(result, tuple) else [result]
        if key is None or None in steps or any(output is not None and not output.size for output in outputs):
            return
        given = [array for array in (*arrays, *outputs, *fixed) if array is not None]
        # A step may have been bound to a view of one array that starts where another does.
        for index in range(len(given)):
            for other in given[:index]:
                if _np.may_share_memory(given[index], other):
                    return
        places = {0: MOST_ARRAYS}
        for index, array in enumerate([*arrays, *outputs, *fixed]):
            if array is not None:
                places[<size_t>address_of(array)] = index if index < len(arrays) + len(outputs) else MOST_ARRAYS
        found = [places.get(<size_t>step.arrays[index]) for step in steps for index in range(BOUND_ARRAYS)]
        if None in found:
            return
        recording.signature = PyBytes_FromStringAndSize(<char*>signature.words, signature.length * sizeof(int64_t))
        recording.threads = 0 if is_brief else self.count_threads()
        recording.kind, recording.steps, recording.places, recording.kept = type(result), steps, bytes(found), fixed
        recording.outputs = [
            None if output is None else (output.shape, output.dtype, output.strides, output.nbytes)
            for output in outputs
        ]
        if len(self.recordings) >= MOST_CALLS:
            self.recordings.clear()
        self.recordings[key] = recording

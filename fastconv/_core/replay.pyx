"""Repeats a call on new arrays without Python, whose checks and planning would take longer than a small job."""

cimport cython
from cpython.buffer cimport PyBUF_RECORDS_RO, PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.method cimport PyMethod_Check
from cpython.long cimport PyLong_AsLongLongAndOverflow
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcmp, memcpy

from fastconv._core.shared cimport CACHE_LINE

from sys import getsizeof as _getsizeof, maxsize as _maxsize
from threading import local as _local

import numpy as _np


cdef extern from "Python.h":
    bint PyUnicode_IS_ASCII(object text)
    const char* PyUnicode_1BYTE_DATA(object text)

cdef enum:
    ALIGNED_FROM_BYTES = 1 << 14
    MOST_ARRAYS = 12  # that a call reads and returns
    MOST_WORDS = 160
    MOST_KERNELS = 4  # in a call
    MOST_KEPT_BYTES = 8 << 20
    RECORDING_BYTES = 2048  # of its Python objects, and of the planned kernels that it keeps alive

cdef enum Tag:
    NONE, FLAG, INTEGER, REAL, TEXT, TUPLE, LIST, ARRAY

# All that a call's plan depends on: its arrays' layouts and its other arguments.
ctypedef struct Signature:
    int length
    int array_count
    int64_t words[MOST_WORDS]
    void* arrays[MOST_ARRAYS]

cdef object MOST_BYTES = _maxsize - CACHE_LINE, ndarray = _np.ndarray, BYTE = _np.dtype(_np.uint8)
cdef object this_thread = _local()  # has the `notes` of the call that it is recording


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


cdef bint add_argument(Signature* signature, array) except -1:
    """An array must be a plain, aligned one of numbers in native byte order."""
    cdef Py_buffer view
    cdef bint is_plain, has_unit_axis = False
    cdef int axis
    if type(array) is not ndarray or signature.array_count == MOST_ARRAYS // 2:
        return add_value(signature, array)
    try:
        PyObject_GetBuffer(array, &view, PyBUF_RECORDS_RO)
    except ValueError:
        return False
    is_plain = not view.format[1] and view.len and signature.length + 3 * view.ndim + 8 <= MOST_WORDS
    if is_plain:
        signature.arrays[signature.array_count] = view.buf
        signature.array_count += 1
        add_word(signature, ARRAY + 8 * (view.format[0] + 256 * view.ndim))
        for axis in range(view.ndim):
            add_word(signature, view.shape[axis])
            add_word(signature, view.strides[axis])
            has_unit_axis |= view.shape[axis] == 1
    PyBuffer_Release(&view)
    # A buffer makes up the strides of such axes, but the memory order is read from the real ones.
    return is_plain and (not has_unit_axis or add_value(signature, array.strides))


cdef object sign(Signature* signature, function, tuple arguments, dict keywords):
    """Fill in a signature and return its hash, or None for a call that cannot be repeated."""
    cdef uint64_t mixed = 0
    cdef int index
    signature.length = signature.array_count = 0
    add_word(signature, 0 if PyMethod_Check(function) else <size_t><void*>function)
    add_word(signature, len(arguments))
    for name, value in keywords.items():
        if type(value) is ndarray and name in ("out", "output"):
            return None
        if not (add_value(signature, name) and add_argument(signature, value)):
            return None
    for value in arguments:
        if not add_argument(signature, value):
            return None
    for index in range(signature.length):
        mixed = (mixed ^ <uint64_t>signature.words[index]) * 0x9E3779B97F4A7C15ULL
        mixed ^= mixed >> 32
    return mixed >> 4


@cython.final
cdef class Recording:
    """The kernels of one call, and the arrays that it returns."""

    cdef bytes signature
    cdef int threads  # that it was planned for, or 0 if it is too small for any to be woken
    cdef object kind  # of the result
    cdef list outputs
    cdef list kernels
    cdef bytes places  # of each kernel's arrays among the call's, or MOST_ARRAYS for the same array as before
    cdef list constants

    cdef object run(self, void** arrays, int inputs):
        cdef void* chosen[BOUND_ARRAYS]
        cdef const char* place = self.places
        cdef list results = []
        cdef int index, code
        cdef BoundKernel kernel
        for output in self.outputs:
            if output is not None:
                shape, dtype, strides, size = <tuple>output
                output = new_array(shape, dtype, strides, size)
                arrays[inputs + len(results)] = address_of(output)
            results.append(output)
        for kernel in self.kernels:
            for index in range(BOUND_ARRAYS):
                chosen[index] = arrays[place[index]] if place[index] < MOST_ARRAYS else kernel.arrays[index]
            place += BOUND_ARRAYS
            with nogil:
                code = kernel.run(chosen)
            if code:
                return None
        return results[0] if self.kind is ndarray else tuple.__new__(self.kind, results)


def note(BoundKernel kernel, double cycles=0, *arrays):
    """Say that a kernel ran. None stands for work that depends on the arrays' values, or that NumPy does.

    `arrays` are what it reads that may be no argument, but follow from those that are not arrays.
    """
    cdef list notes = getattr(this_thread, "notes", None)
    if notes is not None and len(notes) <= MOST_KERNELS:
        notes.append((kernel, cycles, arrays))


def note_data(*arrays):
    """Say that these arguments' values matter to nothing but kernels, although perhaps none reads them."""
    cdef list notes = getattr(this_thread, "notes", None)
    if notes:
        kernel, cycles, named = notes[0]
        notes[0] = (kernel, cycles, named + arrays)


cdef bint overlaps(array, list others) except -1:
    for other in others:
        if other is not None and _np.may_share_memory(array, other):
            return True
    return False


cdef Recording record(list notes, list inputs, result):
    """None unless the noted kernels made all of `result` from nothing but the `inputs` and constants."""
    cdef Recording recording = Recording.__new__(Recording)
    cdef BoundKernel kernel
    cdef int index
    recording.kernels, recording.constants = [kernel for kernel, _, _ in notes], []
    if None in recording.kernels or any([array is result for array in inputs]):
        return None
    outputs = list(result) if isinstance(result, tuple) else [result]
    for output in outputs:
        if output is not None and not (type(output) is ndarray and output.size and output.dtype.kind != "c"):
            return None
    named = [array for _, _, arrays in notes for array in arrays if array is not None]
    addresses = [<size_t>kernel.arrays[index] for kernel in recording.kernels for index in range(BOUND_ARRAYS)]
    places, given = {0: MOST_ARRAYS}, inputs + outputs
    for index, array in enumerate(given):
        if array is None:
            continue
        address = <size_t>address_of(array)
        places[address] = index
        # An array that no kernel reads, such as one of sigmas, would be ignored from now on.
        if index < len(inputs) and address not in addresses and not any([array is other for other in named]):
            return None
        # A kernel may have been bound to a view of one array that starts where another does.
        if overlaps(array, given[:index]):
            return None
    # With several inputs, what looks like a constant may be a converted copy of one.
    for array in named if len(inputs) == 1 else ():
        if not overlaps(array, given):
            places[<size_t>address_of(array)] = MOST_ARRAYS
            recording.constants.append(array)
    found = [places.get(address) for address in addresses]
    if None in found:
        return None
    recording.kind, recording.places = type(result), bytes(found)
    recording.outputs = [
        None if output is None else (output.shape, output.dtype, output.strides, output.nbytes) for output in outputs
    ]
    return recording


@cython.final
cdef class Replays:
    """Known calls, of any functions or of one method. When they would take too many bytes, all are forgotten."""

    cdef dict recordings
    cdef Py_ssize_t kept_bytes
    cdef object count_threads
    cdef double fewest_shared_cycles

    def __init__(self, count_threads, fewest_shared_cycles):
        self.recordings, self.count_threads, self.fewest_shared_cycles = {}, count_threads, fewest_shared_cycles

    def clear(self):
        self.recordings, self.kept_bytes = {}, 0

    def call(self, function, tuple arguments, dict keywords):
        """Repeat a known call, or else make it, and learn from what it passes to `note`."""
        cdef Signature signature
        cdef BoundKernel kernel
        cdef list outer = getattr(this_thread, "notes", None), notes
        if outer is not None:
            outer.append((None, 0, ()))  # a call within another hides its work from that one
        key = sign(&signature, function, arguments, keywords)
        if key is None:
            return function(*arguments, **keywords)
        cdef Py_ssize_t length = signature.length * sizeof(int64_t)
        cdef Recording recording = self.recordings.get(key)
        if (
            recording is not None
            and len(recording.signature) == length
            and not memcmp(<const char*>recording.signature, signature.words, length)
            and (not recording.threads or recording.threads == self.count_threads())
        ):
            result = recording.run(signature.arrays, signature.array_count)
            if result is not None:
                return result
        this_thread.notes = notes = []
        try:
            result = function(*arguments, **keywords)
        finally:
            this_thread.notes = outer
        inputs = [value for value in (*keywords.values(), *arguments) if type(value) is ndarray]
        recording = record(notes, inputs, result) if 0 < len(notes) <= MOST_KERNELS else None
        if recording is None:
            return result
        recording.signature = PyBytes_FromStringAndSize(<char*>signature.words, length)
        if max([cycles for _, cycles, _ in notes]) >= self.fewest_shared_cycles:
            recording.threads = self.count_threads()
        size = RECORDING_BYTES + sum([_getsizeof(kernel) + kernel.held_bytes for kernel in recording.kernels])
        if not PyMethod_Check(function):  # whose object owns its constants
            size += sum([array.nbytes for array in recording.constants])
        if size <= MOST_KEPT_BYTES // 8:
            if self.kept_bytes + size > MOST_KEPT_BYTES:
                self.clear()
            self.recordings[key] = recording
            self.kept_bytes += size
        return result

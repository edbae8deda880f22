"""Repeats a call on new arrays without Python, whose checks and planning would take longer than a small job."""

cimport cython
from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.method cimport PyMethod_Check
from libc.stdint cimport int64_t
from libc.string cimport memcmp

from fastconv._core.shared cimport CACHE_LINE

from sys import getsizeof as _getsizeof, maxsize as _maxsize
from threading import local as _local

import numpy as _np

include "signature.pxi"

cdef enum:
    ALIGNED_FROM_BYTES = 1 << 14
    MOST_KERNELS = 64  # in a call
    MOST_TEMPORARY_BYTES = 32 << 20  # a replay holds all at once, where Python may free one before the next
    MOST_KEPT_BYTES = 8 << 20
    RECORDING_BYTES = 2048  # of its Python objects, and of the planned kernels that it keeps alive

# Where one of a kernel's arrays starts: so many bytes from the start of one of the call's, or where it did before.
ctypedef struct Place:
    int64_t array  # or MOST_ARRAYS
    int64_t offset

cdef object MOST_BYTES = _maxsize - CACHE_LINE, BYTE = _np.dtype(_np.uint8)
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


@cython.final
cdef class Recording:
    """The kernels of one call, and the arrays that it returns."""

    cdef bytes signature
    cdef int threads  # that it was planned for, or 0 if it is too small for any to be woken
    cdef object kind  # of the result
    cdef list outputs
    cdef Py_ssize_t temporary_bytes
    cdef Py_ssize_t size  # that it keeps, in bytes
    cdef list kernels
    cdef bytes places  # a `Place` for each array of each kernel
    cdef list constants
    cdef list settings  # the numbers of the arrays whose values the plan followed from, each with its memory

    cdef bint matches(self, const Signature* signature) except -1:
        cdef bytes memory
        cdef int index
        if len(self.signature) != signature.length * sizeof(int64_t):
            return False
        if memcmp(<const char*>self.signature, signature.words, len(self.signature)):
            return False
        for index, memory in self.settings:
            if memcmp(<const char*>memory, <const char*>signature.starts[index], len(memory)):
                return False
        return True

    cdef object run(self, Signature* signature):
        cdef void** arrays = signature.arrays
        cdef void* chosen[BOUND_ARRAYS]
        cdef const Place* place = <const Place*><const char*>self.places
        cdef list results = []
        cdef int index, code
        cdef BoundKernel kernel
        for output in self.outputs:
            if output is not None:
                shape, dtype, strides, size = <tuple>output
                output = new_array(shape, dtype, strides, size)
                arrays[signature.array_count + len(results)] = address_of(output)
            results.append(output)
        if self.temporary_bytes:
            block = new_array((self.temporary_bytes,), BYTE, None, self.temporary_bytes)
            arrays[MOST_ARRAYS - 1] = address_of(block)
        for kernel in self.kernels:
            for index in range(BOUND_ARRAYS):
                chosen[index] = kernel.arrays[index]
                if place.array < MOST_ARRAYS:
                    chosen[index] = <char*>arrays[place.array] + place.offset
                place += 1
            with nogil:
                code = kernel.run(chosen)
            if code:
                return None
        if signature.target != NULL:
            return <object>signature.target
        return results[0] if self.kind is ndarray else tuple.__new__(self.kind, results)


@cython.final
cdef class Notes:
    """What a call says of its work. It keeps the arrays alive, so that no other can take the address of one."""

    cdef list kernels, named, views, temporaries, sole_data
    cdef double cycles  # of the longest kernel
    cdef Py_ssize_t temporary_bytes
    cdef bint is_void

    cdef void reset(self, bint is_void):
        self.kernels, self.named, self.views, self.temporaries, self.sole_data = [], [], [], [], []
        self.is_void = is_void


cdef Notes open_notes():
    """Those of the call that this thread is making, while it may still be recorded."""
    cdef Notes notes = getattr(this_thread, "notes", None)
    return None if notes is None or notes.is_void else notes


def note(BoundKernel kernel, double cycles=0, *arrays):
    """Say that a kernel ran. None stands for work that depends on the data's values, or that NumPy does.

    `arrays` are what it reads that may be no argument, but follow from those that are not data.
    """
    cdef Notes notes = open_notes()
    if notes is None:
        return
    if kernel is None or len(notes.kernels) == MOST_KERNELS:
        notes.reset(True)
    else:
        notes.kernels.append(kernel)
        notes.named += arrays
        notes.cycles = max(notes.cycles, cycles)


def note_data(*arrays):
    """Say that these arguments' values matter to nothing but kernels, although perhaps none reads them."""
    cdef Notes notes = open_notes()
    if notes is not None:
        notes.named += arrays


def note_sole_data(array):
    """Say that the work may follow from the values of every argument but this one. A replay then needs the same."""
    cdef Notes notes = open_notes()
    if notes is not None:
        notes.sole_data.append(array)


def note_views(*arrays):
    """Say that kernels take these parts of the arguments, the results or the temporaries."""
    cdef Notes notes = open_notes()
    if notes is not None:
        notes.views += arrays


def temporary(array):
    """Say that this new, dense array only carries values from one kernel to another, and return it."""
    cdef Notes notes = open_notes()
    if notes is not None:
        notes.temporaries.append((array, notes.temporary_bytes))
        notes.temporary_bytes += array.nbytes + -array.nbytes % CACHE_LINE
        if notes.temporary_bytes > MOST_TEMPORARY_BYTES:
            notes.reset(True)
    return array


cdef object call_with_notes(Notes notes, function, tuple arguments, dict keywords):
    outer, this_thread.notes = getattr(this_thread, "notes", None), notes
    try:
        return function(*arguments, **keywords)
    finally:
        this_thread.notes = outer


def constant(function, *arguments):
    """Call a function whose result does not depend on the data, so that a replay need not."""
    return call_with_notes(None, function, arguments, {})


cdef object overlapped(array, list others):
    """The first of the others whose memory may hold some of the array."""
    for other in others:
        if other is not None and _np.may_share_memory(array, other):
            return other
    return None


cdef Recording record(Notes notes, const Signature* signature, list inputs, result):
    """None unless the noted kernels made all of `result` from nothing but the `inputs` and constants."""
    cdef Recording recording = Recording.__new__(Recording)
    cdef BoundKernel kernel
    cdef int index
    if signature.target != NULL and result is not <object>signature.target:
        return None
    outputs = [] if signature.target != NULL else list(result) if isinstance(result, tuple) else [result]
    for output in outputs:
        if output is not None and not (type(output) is ndarray and output.size):
            return None
    named = [array for array in notes.named if array is not None]
    addresses = [<size_t>kernel.arrays[index] for kernel in notes.kernels for index in range(BOUND_ARRAYS)]
    places, given = {0: (MOST_ARRAYS, 0)}, inputs + outputs
    for index, array in enumerate(given):
        if array is not None:
            places[<size_t>address_of(array)] = index, 0
            # A kernel may have been bound to a view of one array that starts where another does.
            if overlapped(array, given[:index]) is not None:
                return None
    for array, offset in notes.temporaries:
        places[<size_t>address_of(array)] = MOST_ARRAYS - 1, offset
        given.append(array)
    used, views, data, recording.settings = set(addresses), notes.views, [], []
    for index, array in enumerate(inputs):
        if signature.roles[index] != DATA:
            continue
        if all([_np.may_share_memory(array, other) for other in notes.sole_data]):
            data.append(array)
            continue
        size = signature.stops[index] - signature.starts[index]
        if size > MOST_SETTING_BYTES:
            return None
        recording.settings.append((index, PyBytes_FromStringAndSize(<char*>signature.starts[index], size)))
        views += [other for other in named if _np.may_share_memory(array, other)]
    for array in views:
        whole = overlapped(array, given)
        if whole is None:
            return None
        start, address = <size_t>address_of(whole), <size_t>address_of(array)
        places[address] = places[start][0], places[start][1] + address - start
        used.add(start)
    for array in data:
        # An array that no kernel reads, such as one of sigmas, would be ignored from now on.
        if <size_t>address_of(array) not in used and not any([array is other for other in named]):
            return None
    recording.constants = []
    # With several arrays of data, what looks like a constant may be a converted copy of one.
    for array in named if len(data) == 1 else ():
        if overlapped(array, given) is None:
            places[<size_t>address_of(array)] = MOST_ARRAYS, 0
            recording.constants.append(array)
    found = [places.get(address) for address in addresses]
    if None in found:
        return None
    recording.kind, recording.places = type(result), _np.array(found, _np.int64).tobytes()
    recording.kernels, recording.temporary_bytes = notes.kernels, notes.temporary_bytes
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

    def call(self, function, tuple arguments, dict keywords, dict roles=None):
        """Repeat a known call, or else make it, and learn from what it passes to `note`.

        `roles` has the parameters whose arrays are not DATA, by name and by position.
        """
        cdef Signature signature
        cdef BoundKernel kernel
        cdef Notes notes = open_notes()
        if notes is not None:
            notes.reset(True)  # a call within another hides its work from that one
        key = sign(&signature, function, arguments, keywords, roles)
        if key is None:
            return function(*arguments, **keywords)
        cdef Recording recording, earlier = self.recordings.get(key)
        if (
            earlier is not None
            and earlier.matches(&signature)
            and (not earlier.threads or earlier.threads == self.count_threads())
        ):
            result = earlier.run(&signature)
            if result is not None:
                return result
        notes = Notes.__new__(Notes)
        notes.reset(False)
        result = call_with_notes(notes, function, arguments, keywords)
        inputs = [value for value in (*keywords.values(), *arguments) if type(value) is ndarray]
        recording = record(notes, &signature, inputs, result) if notes.kernels else None
        if recording is None:
            return result
        recording.signature = PyBytes_FromStringAndSize(<char*>signature.words, signature.length * sizeof(int64_t))
        if notes.cycles >= self.fewest_shared_cycles:
            recording.threads = self.count_threads()
        size = RECORDING_BYTES + sum([_getsizeof(kernel) + kernel.held_bytes for kernel in recording.kernels])
        size += sum(map(len, key[1])) if type(key) is tuple else 0
        size += sum([len(memory) for _, memory in recording.settings])
        if not PyMethod_Check(function):  # whose object owns its constants
            size += sum([array.nbytes for array in recording.constants])
        if size <= MOST_KEPT_BYTES // 8:
            # Weights that change at every call must not push out the other recordings.
            self.kept_bytes -= earlier.size if earlier is not None and self.recordings.get(key) is earlier else 0
            if self.kept_bytes + size > MOST_KEPT_BYTES:
                self.clear()
            self.recordings[key], recording.size = recording, size
            self.kept_bytes += size
        return result

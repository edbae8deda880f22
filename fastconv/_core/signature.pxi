# Turns a call's arguments into the key under which replay.pyx keeps its recording.

from cpython.buffer cimport PyBUF_RECORDS_RO, PyBuffer_Release, PyObject_GetBuffer
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.method cimport PyMethod_Check
from cpython.object cimport Py_TYPE, PyObject
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

import numpy as _np


cdef extern from "Python.h":
    bint PyUnicode_IS_ASCII(object text)
    const char* PyUnicode_1BYTE_DATA(object text)

cdef enum:
    MOST_INPUTS = 6
    MOST_ARRAYS = 12  # that a call reads and returns, and one block for its temporaries
    MOST_WORDS = 160
    MOST_SETTING_BYTES = 64 << 10

cdef enum Tag:
    NONE, FLAG, INTEGER, REAL, TEXT, TUPLE, LIST, ARRAY

# What an array argument is to a call.
cpdef enum:
    DATA, SETTING, TARGET

# All that a call's plan depends on: its arrays' layouts and its other arguments.
ctypedef struct Signature:
    int length
    int array_count
    int64_t words[MOST_WORDS]
    void* arrays[MOST_ARRAYS]
    size_t starts[MOST_INPUTS]  # of their memory
    size_t stops[MOST_INPUTS]
    int roles[MOST_INPUTS]
    PyObject* target

cdef object ndarray = _np.ndarray
cdef frozenset SCALARS = frozenset([_np.bool_, _np.int32, _np.int64, _np.float32, _np.float64])
cdef frozenset TYPES = frozenset([bool, int, float, complex, *_np.sctypeDict.values()])
cdef object dtype_class = _np.dtype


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
    elif type(value) in SCALARS:
        add_word(signature, ARRAY)
        add_word(signature, <size_t>Py_TYPE(value))
        return add_value(signature, value.item())
    elif type(value) is type and value in TYPES:
        add_word(signature, ARRAY + 8)
        add_word(signature, <size_t><void*>value)
    elif isinstance(value, dtype_class) and value.isbuiltin == 1:
        add_word(signature, ARRAY + 16)
        add_word(signature, value.num)
    else:
        return False
    return True


cdef bint add_array(Signature* signature, array, int role, list settings) except -1:
    """It must be a plain, aligned one of numbers in native byte order."""
    cdef Py_buffer view
    cdef bint is_plain, has_unit_axis = False
    cdef int axis, index = signature.array_count
    try:
        PyObject_GetBuffer(array, &view, PyBUF_RECORDS_RO)
    except ValueError:
        return False
    cdef bint is_complex = view.format[0] == b"Z"
    is_plain = not view.format[1 + is_complex] and view.len and signature.length + 3 * view.ndim + 8 <= MOST_WORDS
    if index == MOST_INPUTS or (view.len > MOST_SETTING_BYTES if role == SETTING else role == TARGET and view.readonly):
        is_plain = False
    if is_plain:
        signature.arrays[index], signature.roles[index] = view.buf, role
        signature.starts[index], signature.stops[index] = <size_t>view.buf, <size_t>view.buf + view.itemsize
        signature.array_count += 1
        add_word(signature, ARRAY + 8 * (view.format[is_complex] + 128 * is_complex + 256 * view.ndim))
        for axis in range(view.ndim):
            add_word(signature, view.shape[axis])
            add_word(signature, view.strides[axis])
            has_unit_axis |= view.shape[axis] == 1
            signature.starts[index] += (view.shape[axis] - 1) * min(view.strides[axis], 0)
            signature.stops[index] += (view.shape[axis] - 1) * max(view.strides[axis], 0)
    PyBuffer_Release(&view)
    if is_plain and role == SETTING:
        settings.append(array.tobytes())
    elif role == TARGET:
        signature.target = <PyObject*>array
    # A buffer makes up the strides of such axes, but the memory order is read from the real ones.
    return is_plain and (not has_unit_axis or add_value(signature, array.strides))


cdef inline bint add_argument(Signature* signature, value, parameter, dict roles, list settings) except -1:
    """`parameter` is its name or its position."""
    if type(value) is not ndarray:
        return add_value(signature, value)
    if not roles and type(parameter) is str and parameter in ("out", "output"):
        return False
    return add_array(signature, value, roles.get(parameter, DATA) if roles else DATA, settings)


cdef bint overwrites_input(const Signature* signature) noexcept:
    cdef int target, index
    for target in range(signature.array_count):
        for index in range(signature.array_count if signature.roles[target] == TARGET else 0):
            if index != target and (
                signature.starts[index] < signature.stops[target] and signature.starts[target] < signature.stops[index]
            ):
                return True
    return False


cdef object sign(Signature* signature, function, tuple arguments, dict keywords, dict roles):
    """Fill in a signature. Return its hash with the settings' bytes, or None for a call that cannot be repeated."""
    cdef uint64_t mixed = 0
    cdef int index
    cdef list settings = [] if roles else None
    signature.length, signature.array_count, signature.target = 0, 0, NULL
    add_word(signature, 0 if PyMethod_Check(function) else <size_t><void*>function)
    add_word(signature, len(arguments))
    for name, value in keywords.items():
        if not (add_value(signature, name) and add_argument(signature, value, name, roles, settings)):
            return None
    for index in range(len(arguments)):
        if not add_argument(signature, arguments[index], index, roles, settings):
            return None
    if signature.target != NULL and overwrites_input(signature):
        return None
    for index in range(signature.length):
        mixed = (mixed ^ <uint64_t>signature.words[index]) * 0x9E3779B97F4A7C15ULL
        mixed ^= mixed >> 32
    return (mixed >> 4, tuple(settings)) if settings else mixed >> 4

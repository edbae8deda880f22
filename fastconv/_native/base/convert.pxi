# Conversions between rows of `real` and arrays of any common dtype, byte order and strides.

from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy

from fastconv._core.shared cimport KEEP, SATURATE, TRUNCATE, Rounding
from fastconv._native.base.narrow cimport load_bytes, load_floats, load_words, store_floats
from fastconv._native.base.simd cimport (
    LANES, absolute, divide_up, if_equal, if_greater, keep_first, lanes_at_least, load, maximum, minimum, real, splat,
    store, vec,
)
from fastconv._native.base.tensor cimport Size


cdef extern from * nogil:
    uint16_t __builtin_bswap16(uint16_t value)
    uint32_t __builtin_bswap32(uint32_t value)
    uint64_t __builtin_bswap64(uint64_t value)

cdef enum Kind:
    UNKNOWN, BOOL, UINT8, UINT16, UINT32, UINT64, INT8, INT16, INT32, INT64, FLOAT32, FLOAT64

cdef enum:
    STAGED_ELEMENTS = 256

ctypedef struct Format:
    Kind kind
    int size  # in bytes
    bint is_foreign  # unaligned or in the other byte order: such an array can only be read
    bint is_swapped

ctypedef fused number:
    uint8_t
    uint16_t
    uint32_t
    uint64_t
    int8_t
    int16_t
    int32_t
    int64_t
    float
    double

ctypedef fused word:
    uint16_t
    uint32_t
    uint64_t

ctypedef struct Run:
    char* elements
    Size stride  # of `elements`, in bytes
    real* row
    Size step  # of `row`, in numbers
    Size count


cdef Format format_of(const Py_buffer* view) noexcept nogil:
    """NumPy puts a prefix on the format of an array that is unaligned or in the other byte order."""
    cdef bint is_foreign = view.format[0] in b"<>=^"
    cdef char letter = view.format[is_foreign]
    cdef int doublings = (view.itemsize > 1) + (view.itemsize > 2) + (view.itemsize > 4)
    cdef Kind kind = FLOAT32 if letter == b"f" else FLOAT64 if letter == b"d" else BOOL if letter == b"?" else UNKNOWN
    if letter in b"BHILQ":
        kind = <Kind>(UINT8 + doublings)
    elif letter in b"bhilq":
        kind = <Kind>(INT8 + doublings)
    return Format(kind, view.itemsize, is_foreign and doublings > 0, view.format[0] == b">")


cdef inline Kind real_kind() noexcept nogil:
    return UINT8 if sizeof(real) == 1 else UINT16 if sizeof(real) == 2 else FLOAT32 if sizeof(real) == 4 else FLOAT64


cdef inline bint is_real(Format format) noexcept nogil:
    return format.kind == real_kind() and not format.is_foreign


cdef inline int lanes_within(Size count) noexcept nogil:
    return <int>max(0, min(count, <Size>LANES))


cdef inline unsigned all_lanes() noexcept nogil:
    return <unsigned>((<uint64_t>1 << LANES) - 1)


cdef inline void convert_as(number* elements, const Run* run, bint is_read) noexcept nogil:
    cdef real* row = run.row
    cdef Size index = 0, count = run.count, stride = run.stride, step = run.step
    if stride != sizeof(number) or step != 1:
        for index in range(count):
            if is_read:
                row[index * step] = <real>(<number*>(<char*>elements + index * stride))[0]
            else:
                (<number*>(<char*>elements + index * stride))[0] = <number>row[index * step]
        return
    if number is uint8_t or number is uint16_t or number is float:
        if count >= LANES and (is_read and sizeof(real) < 8 or number is float):
            # The last vector overlaps the one before it.
            while index < count - LANES:
                convert_vector(elements + index, row + index, is_read)
                index += LANES
            convert_vector(elements + count - LANES, row + count - LANES, is_read)
            return
    for index in range(count):
        if is_read:
            row[index] = <real>elements[index]
        else:
            elements[index] = <number>row[index]


cdef inline void convert_vector(number* elements, real* row, bint is_read) noexcept nogil:
    if number is uint8_t:
        store(row, load_bytes(elements))
    elif number is uint16_t:
        store(row, load_words(elements))
    elif number is float:
        if is_read:
            store(row, load_floats(elements))
        else:
            store_floats(elements, load(row))


cdef inline void convert_run(Kind kind, const Run* run, bint is_read) noexcept nogil:
    if kind == UINT8 or kind == BOOL or sizeof(real) == 1:
        convert_as(<uint8_t*>run.elements, run, is_read)
    elif kind == UINT16 or sizeof(real) == 2:
        convert_as(<uint16_t*>run.elements, run, is_read)
    elif kind == FLOAT32:
        convert_as(<float*>run.elements, run, is_read)
    elif kind == FLOAT64:
        convert_as(<double*>run.elements, run, is_read)
    elif kind == UINT32:
        convert_as(<uint32_t*>run.elements, run, is_read)
    elif kind == UINT64:
        convert_as(<uint64_t*>run.elements, run, is_read)
    elif kind == INT8:
        convert_as(<int8_t*>run.elements, run, is_read)
    elif kind == INT16:
        convert_as(<int16_t*>run.elements, run, is_read)
    elif kind == INT32:
        convert_as(<int32_t*>run.elements, run, is_read)
    else:
        convert_as(<int64_t*>run.elements, run, is_read)


cdef inline void stage_words(word* staged, const char* elements, Size stride, Size count, bint swaps) noexcept nogil:
    cdef Size index
    if stride == sizeof(word):
        memcpy(staged, elements, count * sizeof(word))
    else:
        for index in range(count):
            memcpy(staged + index, elements + index * stride, sizeof(word))
    for index in range(count if swaps else 0):
        if word is uint16_t:
            staged[index] = __builtin_bswap16(staged[index])
        elif word is uint32_t:
            staged[index] = __builtin_bswap32(staged[index])
        else:
            staged[index] = __builtin_bswap64(staged[index])


cdef void read_foreign(Format format, const Run* run) noexcept nogil:
    cdef char staged[STAGED_ELEMENTS * 8 + 8]
    cdef Run part = Run(&staged[-<size_t>&staged[0] % 8], format.size, run.row, run.step, 0)
    cdef const char* elements
    cdef Size done = 0
    format.is_foreign = False
    while done < run.count:
        elements, part.row = run.elements + done * run.stride, run.row + done * run.step
        part.count = min(run.count - done, STAGED_ELEMENTS)
        if format.size == 2:
            stage_words(<uint16_t*>part.elements, elements, run.stride, part.count, format.is_swapped)
        elif format.size == 4:
            stage_words(<uint32_t*>part.elements, elements, run.stride, part.count, format.is_swapped)
        else:
            stage_words(<uint64_t*>part.elements, elements, run.stride, part.count, format.is_swapped)
        read_run(format, &part)
        done += part.count


cdef void read_run(Format format, const Run* run) noexcept nogil:
    """Integer lanes read only unsigned integers that they can hold."""
    cdef Size index, step = run.step
    cdef real* row = run.row
    if format.is_foreign:
        read_foreign(format, run)
        return
    convert_run(format.kind, run, True)
    if format.kind == BOOL:
        # Pillow stores True as 255.
        for index in range(run.count):
            row[index * step] = row[index * step] != 0


cdef void write_run(Format format, const Run* run) noexcept nogil:
    """For an integer dtype the row must hold whole numbers that fit."""
    convert_run(format.kind, run, False)


cdef inline vec nearest_whole(vec magnitude) noexcept nogil:
    cdef vec no_fractions = splat(<real>(2.0 ** 23 if sizeof(real) == 4 else 2.0 ** 52))
    return if_greater(no_fractions, magnitude, (magnitude + no_fractions) - no_fractions, magnitude)


cdef void round_row(real* row, Size count, Rounding rounding) noexcept nogil:
    """Round a row of scratch to whole numbers. Truncation forgives a sum that fell short by a rounding error."""
    cdef Size column
    cdef vec value, magnitude, whole, forgiven
    for column in range(divide_up(count, LANES)):
        value = load(row + column * LANES)
        magnitude = absolute(value)
        whole = nearest_whole(magnitude)
        if rounding == TRUNCATE:
            forgiven = splat(2.0 ** -32) + magnitude * splat(2.0 ** -48)
            whole = if_greater(whole - magnitude, forgiven, whole - splat(1), whole)
        # An integer has no negative zero.
        store(row + column * LANES, if_greater(splat(0), value, splat(0) - whole, whole))


cdef bint clamp_row(real* row, Size count, Kind kind, Rounding rounding) noexcept nogil:
    """Bring whole numbers into an integer type's range. Returns whether the rounding allows what that changed."""
    cdef bint is_signed = kind >= INT8
    cdef int bits = 8 if kind == BOOL else (8 << (kind - (INT8 if is_signed else UINT8))) - is_signed
    cdef real limit = <real>(2.0 * (<uint64_t>1 << (bits - 1)))
    cdef vec lowest = splat(-limit if is_signed else 0)
    cdef vec highest = splat(limit) * splat(1 - (2.0 ** -24 if sizeof(real) == 4 else 2.0 ** -53))
    cdef vec value, clamped
    cdef unsigned allowed = all_lanes()
    cdef Size column
    for column in range(divide_up(count, LANES)):
        value = keep_first(load(row + column * LANES), lanes_within(count - column * LANES))
        if kind == BOOL:
            value = if_equal(value, splat(0), splat(0), splat(1))
        clamped = minimum(maximum(value, lowest), highest)
        store(row + column * LANES, clamped)
        if rounding == SATURATE:
            clamped = value
        allowed &= lanes_at_least(value, clamped) & lanes_at_least(clamped, value)
    return allowed == all_lanes()


cdef inline bint fit_row(real* row, Size count, Kind kind, Rounding rounding) noexcept nogil:
    """Make a row of scratch ready for `write_run`. Returns whether it fits the dtype."""
    if rounding != KEEP:
        round_row(row, count, rounding)
    return kind >= FLOAT32 or clamp_row(row, count, kind, rounding)

# Conversions between rows of `real` and arrays of any common dtype and any strides.

cdef enum Cell:
    UNKNOWN, BOOL, UINT8, UINT16, UINT32, UINT64, INT8, INT16, INT32, INT64, FLOAT32, FLOAT64

cdef enum Rounding:  # as in filters/_window.py
    KEEP, TRUNCATE, SATURATE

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

ctypedef struct Run:
    char* cells
    Py_ssize_t stride  # of `cells`, in bytes
    real* row
    Py_ssize_t step  # of `row`, in numbers
    Py_ssize_t count


cdef Cell cell_type(const Py_buffer* view) noexcept nogil:
    """NumPy puts a prefix on the format of an array that is unaligned or in another byte order."""
    cdef char letter = view.format[0]
    cdef int doublings = (view.itemsize > 1) + (view.itemsize > 2) + (view.itemsize > 4)
    if letter in b"BHILQ":
        return <Cell>(UINT8 + doublings)
    if letter in b"bhilq":
        return <Cell>(INT8 + doublings)
    return FLOAT32 if letter == b"f" else FLOAT64 if letter == b"d" else BOOL if letter == b"?" else UNKNOWN


cdef inline Cell real_type() noexcept nogil:
    return FLOAT32 if sizeof(real) == 4 else FLOAT64


cdef inline void copy_as(number* cells, const Run* run, bint is_read) noexcept nogil:
    cdef real* row = run.row
    cdef Py_ssize_t index, count = run.count, stride = run.stride, step = run.step
    if stride == sizeof(number) and step == 1:
        for index in range(count):
            if is_read:
                row[index] = <real>cells[index]
            else:
                cells[index] = <number>row[index]
    else:
        for index in range(count):
            if is_read:
                row[index * step] = <real>(<number*>(<char*>cells + index * stride))[0]
            else:
                (<number*>(<char*>cells + index * stride))[0] = <number>row[index * step]


cdef void copy_run(Cell kind, const Run* run, bint is_read) noexcept nogil:
    cdef Py_ssize_t index
    if kind == FLOAT32:
        copy_as(<float*>run.cells, run, is_read)
    elif kind == FLOAT64:
        copy_as(<double*>run.cells, run, is_read)
    elif kind == UINT8 or kind == BOOL:
        copy_as(<uint8_t*>run.cells, run, is_read)
        if kind == BOOL and is_read:
            # Pillow stores True as 255.
            for index in range(run.count):
                run.row[index * run.step] = run.row[index * run.step] != 0
    elif kind == UINT16:
        copy_as(<uint16_t*>run.cells, run, is_read)
    elif kind == UINT32:
        copy_as(<uint32_t*>run.cells, run, is_read)
    elif kind == UINT64:
        copy_as(<uint64_t*>run.cells, run, is_read)
    elif kind == INT8:
        copy_as(<int8_t*>run.cells, run, is_read)
    elif kind == INT16:
        copy_as(<int16_t*>run.cells, run, is_read)
    elif kind == INT32:
        copy_as(<int32_t*>run.cells, run, is_read)
    else:
        copy_as(<int64_t*>run.cells, run, is_read)


cdef real* flatten(
    Cell kind, int rank, const Py_ssize_t* shape, const Py_ssize_t* strides, char* cells, real* row,
) noexcept nogil:
    """Read an array in C order, and return where `row` ends."""
    cdef Run run
    cdef Py_ssize_t index
    if rank > 1:
        for index in range(shape[0]):
            row = flatten(kind, rank - 1, shape + 1, strides + 1, cells + index * strides[0], row)
        return row
    run = Run(cells, strides[0] if rank else 0, row, 1, shape[0] if rank else 1)
    copy_run(kind, &run, True)
    return row + run.count


cdef inline vec nearest_whole(vec magnitude) noexcept nogil:
    cdef vec no_fractions = splat(2.0 ** 23 if sizeof(real) == 4 else 2.0 ** 52)
    return if_greater(no_fractions, magnitude, (magnitude + no_fractions) - no_fractions, magnitude)


cdef void round_row(real* row, Py_ssize_t count, Rounding rounding) noexcept nogil:
    """Round a row of scratch to whole numbers. Truncation forgives a sum that fell short by a rounding error."""
    cdef Py_ssize_t column
    cdef vec value, magnitude, whole, forgiven
    for column in range(divide_up(count, LANES)):
        value = load(row + column * LANES)
        magnitude = absolute(value)
        whole = nearest_whole(magnitude)
        if rounding == TRUNCATE:
            forgiven = splat(2.0 ** -32) + magnitude * splat(2.0 ** -48)
            whole = if_greater(whole - magnitude, forgiven, whole - splat(1), whole)
        store(row + column * LANES, if_greater(splat(0), value, splat(0) - whole, whole))


cdef bint clamp_row(real* row, Py_ssize_t count, Cell kind, Rounding rounding) noexcept nogil:
    """Bring whole numbers into an integer type's range. Returns whether the rounding allows what that changed."""
    cdef bint is_signed = kind >= INT8
    cdef int bits = 8 if kind == BOOL else (8 << (kind - (INT8 if is_signed else UINT8))) - is_signed
    cdef real limit = <real>(2.0 * (<uint64_t>1 << (bits - 1)))
    cdef vec lowest = splat(-limit if is_signed else 0)
    cdef vec highest = splat(limit) * splat(1 - (2.0 ** -24 if sizeof(real) == 4 else 2.0 ** -53))
    cdef vec value, clamped
    cdef unsigned allowed = ALL_LANES
    cdef Py_ssize_t column
    for column in range(divide_up(count, LANES)):
        value = keep_first(load(row + column * LANES), lanes_within(count - column * LANES))
        if kind == BOOL:
            value = if_equal(value, splat(0), splat(0), splat(1))
        clamped = minimum(maximum(value, lowest), highest)
        store(row + column * LANES, clamped)
        if rounding == SATURATE:
            clamped = value
        allowed &= lanes_at_least(value, clamped) & lanes_at_least(clamped, value)
    return allowed == ALL_LANES

# An array of any strides as a stack of matrices. Blocks of it are used where they lie, or else through a buffer.
# Builds on base/copy.pxi.

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer

from fastconv._native.base.simd cimport real
from fastconv._native.base.tensor cimport Copy, Size

cdef enum:
    MOST_AXES = 18

# Several axes that are counted through as one, the innermost first.
ctypedef struct MatrixWalk:
    int rank
    Size count[MOST_AXES]
    Size step[MOST_AXES]

ctypedef struct Operand:
    real* data
    MatrixWalk stack
    MatrixWalk rows
    MatrixWalk columns

# A part of one matrix of the stack.
ctypedef struct Region:
    Size matrix
    Size row
    Size rows
    Size column
    Size columns

# Rows of adjacent numbers.
ctypedef struct Matrix:
    real* data
    Size pitch


cdef int describe_walk(MatrixWalk* walk, const Py_buffer* buffer, shape, axes) except -1:
    cdef Size count, step
    cdef int axis, last = 0, missing = len(shape) - buffer.ndim
    walk.count[0], walk.step[0] = 1, 1
    for axis in reversed(axes):
        count, step = shape[axis], 0
        if axis >= missing and buffer.shape[axis - missing] > 1:
            if buffer.shape[axis - missing] != count:
                raise ValueError(f"an array does not broadcast to shape {tuple(shape)}")
            step = buffer.strides[axis - missing] // <Size>sizeof(real)
        if count == 1:
            continue
        if walk.count[last] > 1 and step == walk.step[last] * walk.count[last]:
            walk.count[last] *= count
        else:
            last += walk.count[last] > 1
            walk.count[last], walk.step[last] = count, step
    walk.rank = last + 1
    return 0


cdef int describe(Operand* operand, array, shape, stack, rows, columns) except -1:
    """Broadcast `array` to `shape`, and group its axes. Each group lists them from the outermost."""
    cdef Py_buffer buffer
    PyObject_GetBuffer(array, &buffer, PyBUF_STRIDES)
    try:
        if buffer.itemsize != sizeof(real) or not buffer.ndim <= len(shape) <= MOST_AXES:
            raise ValueError(f"an array of {array.dtype} and shape {array.shape} does not fit shape {tuple(shape)}")
        operand.data = <real*>buffer.buf
        describe_walk(&operand.stack, &buffer, shape, stack)
        describe_walk(&operand.rows, &buffer, shape, rows)
        describe_walk(&operand.columns, &buffer, shape, columns)
    finally:
        PyBuffer_Release(&buffer)
    return 0


cdef inline Size walk_length(const MatrixWalk* walk) noexcept nogil:
    cdef Size length = 1
    cdef int axis
    for axis in range(walk.rank):
        length *= walk.count[axis]
    return length


cdef inline Size walk_offset(const MatrixWalk* walk, Size index) noexcept nogil:
    cdef Size offset = 0
    cdef int axis
    for axis in range(walk.rank - 1):
        offset += index % walk.count[axis] * walk.step[axis]
        index //= walk.count[axis]
    return offset + index * walk.step[walk.rank - 1]


cdef inline Size evenly_spaced(const MatrixWalk* walk, Size index, Size most) noexcept nogil:
    """How many places from `index` on lie along the innermost axis."""
    return most if walk.rank == 1 else min(most, walk.count[0] - index % walk.count[0])


cdef inline bint repeats_rows(const Operand* operand) noexcept nogil:
    return operand.rows.rank == 1 and (operand.rows.step[0] == 0 or operand.rows.count[0] == 1)


cdef real* address(const Operand* operand, Size matrix, Size row, Size column) noexcept nogil:
    cdef real* start = operand.data + walk_offset(&operand.stack, matrix)
    return start + walk_offset(&operand.rows, row) + walk_offset(&operand.columns, column)


cdef Matrix locate(const Operand* operand, const Region* region, Matrix buffer, bint needs_pitch) noexcept nogil:
    """The region where it lies, if it is a block (with the buffer's pitch, if that is needed). Else the buffer."""
    if (
        evenly_spaced(&operand.rows, region.row, region.rows) < region.rows
        or evenly_spaced(&operand.columns, region.column, region.columns) < region.columns
        or (operand.columns.step[0] != 1 and region.columns > 1)
        or (needs_pitch and operand.rows.step[0] != buffer.pitch)
    ):
        return buffer
    return Matrix(address(operand, region.matrix, region.row, region.column), operand.rows.step[0])


cdef void transfer(
    const Operand* operand, const Region* region, real* buffer, Size row_step, Size column_step, bint into_buffer,
) noexcept nogil:
    cdef Size row = 0, column, rows, columns
    cdef Copy copy
    while row < region.rows:
        column, rows = 0, evenly_spaced(&operand.rows, region.row + row, region.rows - row)
        while column < region.columns:
            columns = evenly_spaced(&operand.columns, region.column + column, region.columns - column)
            copy.rank = 0
            add_axis(&copy, rows, operand.rows.step[0], row_step)
            add_axis(&copy, columns, operand.columns.step[0], column_step)
            copy_between(
                address(operand, region.matrix, region.row + row, region.column + column),
                buffer + row * row_step + column * column_step, copy, into_buffer,
            )
            column += columns
        row += rows


cdef Matrix fetch_copy(const Operand* operand, const Region* region, Matrix buffer, bint needs_pitch) noexcept nogil:
    cdef Region copied = region[0]
    if repeats_rows(operand) and not needs_pitch:
        copied.rows, buffer.pitch = 1, 0
    transfer(operand, &copied, buffer.data, buffer.pitch, 1, True)
    return buffer


cdef Matrix fetch(const Operand* operand, const Region* region, Matrix buffer, bint needs_pitch) noexcept nogil:
    cdef Matrix block = locate(operand, region, buffer, needs_pitch)
    return fetch_copy(operand, region, buffer, needs_pitch) if block.data == buffer.data else block


cdef inline void deliver(const Operand* operand, const Region* region, Matrix block, Matrix buffer) noexcept nogil:
    """Finish writing to what `locate` returned."""
    if block.data == buffer.data:
        transfer(operand, region, buffer.data, buffer.pitch, 1, False)


cdef inline real* place(Matrix block, Size row, Size column) noexcept nogil:
    return block.data + row * block.pitch + column


cdef inline Matrix from_place(Matrix block, Size row, Size column) noexcept nogil:
    return Matrix(place(block, row, column), block.pitch)

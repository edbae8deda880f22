# Walks several arrays of one shape together, a block at a time. The first is the output, and sets the order.

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer

from fastconv._native.base.simd cimport LANES, divide_up, real
from fastconv._native.base.tensor cimport Size

cdef enum:
    MOST_AXES = 32
    MOST_OPERANDS = 16
    TASK_NUMBERS = 8192

ctypedef struct WalkAxis:
    Size count
    Size box  # a block's length
    bint is_kept  # it is merged with no other
    Size step[MOST_OPERANDS]

ctypedef struct Walk:
    int rank
    int operands
    int first_boxed  # blocks have a length of one along the axes before it
    Size blocks
    Size blocks_per_task
    Size tasks
    real* data[MOST_OPERANDS]
    WalkAxis axes[MOST_AXES + 1]  # outermost first

ctypedef struct Block:
    Size start[MOST_AXES + 1]
    Size count[MOST_AXES + 1]
    real* data[MOST_OPERANDS]
    Size size
    Size left  # blocks in the task after this one


cdef int describe_arrays(Walk* walk, list arrays, int kept_axis) except -1:
    """Broadcast the other arrays to the first one's shape, but for their lengths along `kept_axis`."""
    cdef Py_buffer buffer
    cdef int operand, axis, own
    cdef bint fits = True
    walk.operands = len(arrays)
    if not 0 < walk.operands <= MOST_OPERANDS:
        raise ValueError(f"a pass takes 1 to {MOST_OPERANDS} arrays, got {walk.operands}")
    for operand in range(walk.operands):
        PyObject_GetBuffer(arrays[operand], &buffer, PyBUF_STRIDES)
        walk.data[operand] = <real*>buffer.buf
        walk.rank = walk.rank if operand else buffer.ndim
        fits = buffer.itemsize == sizeof(real) and buffer.ndim <= walk.rank <= MOST_AXES and buffer.len > 0
        for axis in range(walk.rank if fits else 0):
            own = axis - walk.rank + buffer.ndim
            if operand == 0:
                walk.axes[axis].count, walk.axes[axis].is_kept = buffer.shape[axis], axis == kept_axis
            walk.axes[axis].step[operand] = 0
            if own >= 0 and buffer.shape[own] > 1:
                walk.axes[axis].step[operand] = buffer.strides[own] // <Size>sizeof(real)
                fits &= buffer.shape[own] == walk.axes[axis].count or axis == kept_axis
        PyBuffer_Release(&buffer)
        if not fits:
            raise ValueError(f"a pass cannot walk arrays of shapes {[array.shape for array in arrays]} together")
    order_axes(walk)
    return 0


cdef inline Size distance(Size step) noexcept nogil:
    return step if step >= 0 else -step


cdef inline bint lies_outside(const WalkAxis* axis, const WalkAxis* other) noexcept nogil:
    return axis.count == 1 or (other.count > 1 and distance(axis.step[0]) > distance(other.step[0]))


cdef void order_axes(Walk* walk) noexcept nogil:
    """Sort the axes as the output has them in memory, and make them as few as the strides allow. One is left."""
    cdef WalkAxis moved
    cdef WalkAxis* outer
    cdef int kept = 0, axis, place, operand
    cdef bint joins
    for axis in range(walk.rank):
        if walk.axes[axis].count == 1 and not walk.axes[axis].is_kept:
            continue
        moved, place = walk.axes[axis], kept
        while place and lies_outside(&moved, &walk.axes[place - 1]):
            walk.axes[place] = walk.axes[place - 1]
            place -= 1
        walk.axes[place], kept = moved, kept + 1
    walk.rank = min(kept, 1)
    for axis in range(1, kept):
        outer = &walk.axes[walk.rank - 1]
        joins = not (outer.is_kept or walk.axes[axis].is_kept)
        for operand in range(walk.operands):
            joins &= outer.step[operand] == walk.axes[axis].step[operand] * walk.axes[axis].count
        walk.axes[axis].count *= outer.count if joins else 1
        walk.rank += not joins
        walk.axes[walk.rank - 1] = walk.axes[axis]
    if walk.rank == 0 or walk.axes[walk.rank - 1].is_kept:
        outer, walk.rank = &walk.axes[walk.rank], walk.rank + 1
        outer.count, outer.is_kept = 1, False
        for operand in range(walk.operands):
            outer.step[operand] = 0


cdef int transposed_axis(const Walk* walk) noexcept nogil:
    """An axis along which some array is dense although the output is not, or -1."""
    cdef int axis, operand
    for operand in range(1, walk.operands):
        for axis in range(walk.rank - 1):
            if walk.axes[axis].step[operand] == 1 and distance(walk.axes[walk.rank - 1].step[operand]) > 1:
                return axis
    return -1


cdef void cut_into_blocks(Walk* walk, Size numbers, int most_axes, Size transposed_length) noexcept nogil:
    """Blocks hold up to `numbers`. They fill the inner axes first, but reach along a `transposed_axis` too."""
    cdef int across = transposed_axis(walk) if transposed_length > 1 else -1, axis
    cdef Size size = 1
    cdef WalkAxis* along
    for axis in range(walk.rank):
        walk.axes[axis].box = min(walk.axes[axis].count, transposed_length) if axis == across else 1
        size *= walk.axes[axis].box
    for axis in range(walk.rank - 1, max(walk.rank - most_axes, 0) - 1, -1):
        along, walk.first_boxed = &walk.axes[axis], axis
        size //= along.box
        along.box = min(along.count, numbers // size)
        if LANES <= along.box < along.count:
            along.box -= along.box % LANES
        size *= along.box
        if along.box < along.count:
            break
    walk.first_boxed, walk.blocks = walk.first_boxed if across < 0 else min(walk.first_boxed, across), 1
    for axis in range(walk.rank):
        walk.blocks *= divide_up(walk.axes[axis].count, walk.axes[axis].box)
    walk.blocks_per_task = max(TASK_NUMBERS // size, 1)
    walk.tasks = divide_up(walk.blocks, walk.blocks_per_task)


cdef inline void measure_block(const Walk* walk, Block* block) noexcept nogil:
    cdef int axis
    block.size = 1
    for axis in range(walk.first_boxed, walk.rank):
        block.count[axis] = min(walk.axes[axis].box, walk.axes[axis].count - block.start[axis])
        block.size *= block.count[axis]


cdef inline void move_block(const Walk* walk, Block* block, int axis, Size start) noexcept nogil:
    cdef int operand
    for operand in range(walk.operands):
        block.data[operand] += (start - block.start[axis]) * walk.axes[axis].step[operand]
    block.start[axis] = start


cdef void first_block(const Walk* walk, Size task, Block* block) noexcept nogil:
    cdef Size index = task * walk.blocks_per_task, along
    cdef int axis, operand
    block.left = min(walk.blocks_per_task, walk.blocks - index) - 1
    for operand in range(walk.operands):
        block.data[operand] = walk.data[operand]
    for axis in range(walk.rank - 1, -1, -1):
        along = divide_up(walk.axes[axis].count, walk.axes[axis].box)
        block.start[axis], block.count[axis] = 0, 1
        move_block(walk, block, axis, index % along * walk.axes[axis].box)
        index //= along
    measure_block(walk, block)


cdef bint next_block(const Walk* walk, Block* block) noexcept nogil:
    """False after the task's last block."""
    cdef int axis = walk.rank - 1
    if block.left == 0:
        return False
    block.left -= 1
    while block.start[axis] + walk.axes[axis].box >= walk.axes[axis].count:
        if block.start[axis]:
            move_block(walk, block, axis, 0)
        axis -= 1
    move_block(walk, block, axis, block.start[axis] + walk.axes[axis].box)
    measure_block(walk, block)
    return True

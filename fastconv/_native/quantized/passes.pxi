# Passes that read or write bytes, element by element, on arrays of any strides.
# Builds on ops/walk.pxi and rounding.pxi.

from libc.stdint cimport uint8_t
from libc.string cimport memcpy

from fastconv._core.parallel cimport Worker
from fastconv._native.base.bytes cimport (
    VECTOR_BYTES, load_byte_lanes, load_byte_vector, look_up, store_byte_vector,
)
from fastconv._native.base.simd cimport LANES, load_part, real, splat, store_part, vec
from fastconv._native.base.tensor cimport Size

cdef enum:
    BLOCK_ELEMENTS = 1 << 14
    BLOCK_AXES = 3
    MOST_ARRAYS = 3

cdef enum ByteOperation:
    COPY, LOOK_UP, QUANTIZE, DEQUANTIZE, ADD, MULTIPLY

ctypedef struct BytePass:
    ByteOperation operation
    Walk walk  # its steps are in bytes
    int arrays
    uint8_t* data[MOST_ARRAYS]  # the output, and then the inputs
    Size item_bytes[MOST_ARRAYS]
    const uint8_t* table
    # Of the quantised side of a conversion. They may change between runs.
    const real* scale
    const uint8_t* zero_point
    # Of arithmetic:
    Levels levels
    Addition addition  # a product takes only its `first` factor
    real zero_points[2]


cdef inline void convert_vector(
    const BytePass* job, ByteOperation operation, uint8_t** rows, Size at, int count, vec scale,
) noexcept nogil:
    cdef vec first, second
    if operation == COPY:
        store_byte_vector(rows[0] + at, load_byte_vector(rows[1] + at, count), count)
    elif operation == LOOK_UP:
        look_up(job.table, rows[1] + at, rows[0] + at, count)
    elif operation == QUANTIZE:
        store_rounded(rows[0] + at, load_part(<real*>rows[1] + at, count) / scale, job.levels, count)
    else:
        first = load_byte_lanes(rows[1] + at, count) - splat(job.zero_points[0])
        if operation == DEQUANTIZE:
            store_part(<real*>rows[0] + at, first * scale, count)
            return
        second = load_byte_lanes(rows[2] + at, count)
        if operation == ADD:
            first = added(first, second, job.addition)
        else:
            first = first * (second - splat(job.zero_points[1])) * splat(job.addition.first)
        store_rounded(rows[0] + at, first, job.levels, count)


cdef inline void convert_row(
    const BytePass* job, ByteOperation operation, uint8_t** rows, Size count, vec scale,
) noexcept nogil:
    cdef int width = VECTOR_BYTES if operation <= LOOK_UP else LANES
    cdef Size at = 0
    while at + width <= count:
        convert_vector(job, operation, rows, at, width, scale)
        at += width
    if at < count:
        convert_vector(job, operation, rows, at, count - at, scale)


cdef void move_items(
    const uint8_t* source, uint8_t* target, Size count, Size source_step, Size target_step, Size item_bytes,
) noexcept nogil:
    cdef Size index
    if item_bytes == 1:
        for index in range(count):
            target[index * target_step] = source[index * source_step]
    else:
        for index in range(count):
            memcpy(target + index * target_step, source + index * source_step, sizeof(real))


cdef inline void convert_block(
    const BytePass* job, ByteOperation operation, const Block* block, uint8_t* scratch, vec scale,
) noexcept nogil:
    """A row whose elements are not adjacent goes through the scratch memory."""
    cdef int last = job.walk.rank - 1, arrays = 3 if operation >= ADD else 2, array, axis
    cdef const WalkAxis* axes = job.walk.axes + last - 2
    cdef Size count = block.count[last], plane, row
    cdef uint8_t* starts[MOST_ARRAYS]
    cdef uint8_t* places[MOST_ARRAYS]
    cdef uint8_t* rows[MOST_ARRAYS]
    for array in range(arrays):
        starts[array] = job.data[array]
        for axis in range(last + 1):
            starts[array] += block.start[axis] * job.walk.axes[axis].step[array]
    for plane in range(block.count[last - 2]):
        for row in range(block.count[last - 1]):
            for array in range(arrays):
                rows[array] = places[array] = starts[array] + plane * axes[0].step[array] + row * axes[1].step[array]
                if axes[2].step[array] != job.item_bytes[array]:
                    rows[array] = scratch + array * BLOCK_ELEMENTS * sizeof(real)
                    if array:
                        move_items(
                            places[array], rows[array], count, axes[2].step[array], job.item_bytes[array],
                            job.item_bytes[array],
                        )
            convert_row(job, operation, rows, count, scale)
            if rows[0] != places[0]:
                move_items(rows[0], places[0], count, job.item_bytes[0], axes[2].step[0], job.item_bytes[0])


cdef void byte_pass_task(const void* shared, Size task, Worker* worker) noexcept nogil:
    # Stores of bytes may alias anything but a copy of the task's own.
    cdef BytePass job = (<const BytePass*>shared)[0]
    cdef uint8_t* scratch = <uint8_t*>worker.scratch
    cdef vec scale = splat(job.scale[0] if job.scale else 1)
    cdef Block block
    if job.zero_point:
        job.zero_points[0] = job.zero_point[0]
        job.levels = Levels(-job.zero_points[0], 255 - job.zero_points[0], job.zero_point[0])
    first_block(&(<const BytePass*>shared).walk, task, &block)
    while True:
        # Each call names its operation, so that each gets a loop of its own.
        if job.operation == COPY:
            convert_block(&job, COPY, &block, scratch, scale)
        elif job.operation == LOOK_UP:
            convert_block(&job, LOOK_UP, &block, scratch, scale)
        elif job.operation == QUANTIZE:
            convert_block(&job, QUANTIZE, &block, scratch, scale)
        elif job.operation == DEQUANTIZE:
            convert_block(&job, DEQUANTIZE, &block, scratch, scale)
        elif job.operation == ADD:
            convert_block(&job, ADD, &block, scratch, scale)
        else:
            convert_block(&job, MULTIPLY, &block, scratch, scale)
        if not next_block(&(<const BytePass*>shared).walk, &block):
            return


cdef int describe_pass(BytePass* job, list arrays) except -1:
    """The arrays have one shape."""
    cdef Walk* walk = &job.walk
    cdef tuple shape = arrays[0].shape
    cdef int index, axis, missing
    walk.rank, walk.operands = len(shape), len(arrays)
    for index, array in enumerate(arrays):
        job.data[index], job.item_bytes[index] = address_of(array), array.itemsize
        for axis, stride in enumerate(array.strides):
            walk.axes[axis].count, walk.axes[axis].step[index] = shape[axis], stride
    order_axes(walk)
    missing = max(BLOCK_AXES - walk.rank, 0)
    for axis in range(walk.rank - 1, -1, -1):
        walk.axes[axis + missing] = walk.axes[axis]
    for axis in range(missing):
        walk.axes[axis].count = 1
    # The walk finds the blocks' positions. It cannot follow the arrays, whose items differ in size.
    walk.rank, walk.operands = walk.rank + missing, 0
    cut_into_blocks(walk, BLOCK_ELEMENTS, BLOCK_AXES, 1)
    return 0

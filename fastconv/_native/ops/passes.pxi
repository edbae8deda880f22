# The tasks of threaded passes: a list of instructions over blocks that stay in the first-level cache, and copies.
# Builds on base/copy.pxi, walk.pxi and instructions.pxi.

from fastconv._core.parallel cimport Worker
from fastconv._native.base.simd cimport LANES, load, load_part, real, splat, store, store_part
from fastconv._native.base.tensor cimport Copy, Size

cdef enum:
    MOST_INSTRUCTIONS = 48
    MOST_PLACES = MOST_OPERANDS + MOST_INSTRUCTIONS
    BLOCK_BYTES = 4096
    BUFFER_BYTES = BLOCK_BYTES + 192  # leaves room for a vector's overrun, and spreads buffers over the cache's sets
    BOXED_AXES = 5  # with a transposed one, as many as a `Copy` has

ctypedef struct Elementwise:
    Walk walk
    int length
    int places
    Instruction instructions[MOST_INSTRUCTIONS]


cdef void copy_task(const void* shared, Size task, Worker* worker) noexcept nogil:
    cdef const Walk* walk = <const Walk*>shared
    cdef Block block
    cdef Copy copy
    cdef int axis
    first_block(walk, task, &block)
    while True:
        copy.rank = 0
        for axis in range(walk.first_boxed, walk.rank):
            add_axis(&copy, block.count[axis], walk.axes[axis].step[1], walk.axes[axis].step[0])
        copy_array(block.data[1], block.data[0], copy)
        if not next_block(walk, &block):
            return


cdef inline Size step_in_block(const Walk* walk, const Block* block, int operand) noexcept nogil:
    """1 if an array is dense within a block, 0 if it is one number there, and otherwise -1."""
    cdef bint is_dense = True, is_uniform = True
    cdef Size size = 1
    cdef int axis
    for axis in range(walk.rank - 1, walk.first_boxed - 1, -1):
        if block.count[axis] > 1:
            is_dense &= walk.axes[axis].step[operand] == size
            is_uniform &= walk.axes[axis].step[operand] == 0
            size *= block.count[axis]
    return 1 if is_dense else 0 if is_uniform else -1


cdef void exchange(const Walk* walk, const Block* block, int operand, real* buffer) noexcept nogil:
    """Load an input's block into a dense buffer, or store the output's from one."""
    cdef const real* source = block.data[operand]
    cdef Size size = 1, width, row
    cdef Copy copy
    cdef int axis
    copy.rank = 0
    for axis in range(walk.rank - 1, walk.first_boxed - 1, -1):
        add_axis(&copy, block.count[axis], walk.axes[axis].step[operand], size)
        size *= block.count[axis]
    if operand and copy.rank == 2 and copy.axes[0].count < LANES and 0 <= copy.axes[0].source_step <= 1:
        # Few channels. Whole vectors that overlap are quicker to store than parts of one.
        width = copy.axes[0].count
        for row in range(copy.axes[1].count):
            store(buffer + row * width, load_part(source, width) if copy.axes[0].source_step else splat(source[0]))
            source += copy.axes[1].source_step
        return
    # The copy's loops take the last axes first.
    for axis in range(copy.rank // 2):
        copy.axes[axis], copy.axes[copy.rank - 1 - axis] = copy.axes[copy.rank - 1 - axis], copy.axes[axis]
    copy_between(block.data[operand], buffer, copy, operand > 0)


cdef inline real* buffer_of(const Worker* worker, int place) noexcept nogil:
    """The first buffer's room says which part of its array each of the others holds."""
    return <real*>(worker.scratch + (place + 1) * BUFFER_BYTES)


cdef inline Size elementwise_scratch(const Elementwise* job) noexcept nogil:
    return (job.places + 1) * BUFFER_BYTES


cdef void run_tail(const Elementwise* job, Place* places, Size first, int lanes) noexcept nogil:
    """Take the numbers after a block's whole vectors through the instructions."""
    cdef real vectors[MOST_OPERANDS][LANES]
    cdef real* output = places[0].data + first
    cdef int index
    for index in range(job.walk.operands):
        if index and places[index].step:
            store(vectors[index], load_part(places[index].data + first, lanes))
        if places[index].step:
            places[index].data = vectors[index]
    for index in range(job.length):
        run_instruction(&job.instructions[index], places, 1)
    store_part(output, load(vectors[0]), lanes)


cdef void elementwise_task(const void* shared, Size task, Worker* worker) noexcept nogil:
    cdef const Elementwise* job = <const Elementwise*>shared
    cdef const Walk* walk = &job.walk
    cdef const real** held = <const real**>worker.scratch
    cdef Place places[MOST_PLACES]
    cdef Block block
    cdef Size step, full_size = 1
    cdef bint is_staged
    cdef int index
    for index in range(walk.first_boxed, walk.rank):
        full_size *= walk.axes[index].box
    for index in range(walk.operands if worker.holds < 0 else 0):
        held[index] = NULL
    worker.holds = 0
    for index in range(walk.operands, job.places):
        places[index] = Place(buffer_of(worker, index), LANES)
    first_block(walk, task, &block)
    while True:
        for index in range(walk.operands):
            step = step_in_block(walk, &block, index)
            places[index].data = block.data[index] if step == 1 else buffer_of(worker, index)
            places[index].step = LANES if step else 0
            if step == 0:
                store(places[index].data, splat(block.data[index][0]))
                held[index] = NULL
            elif step < 0 and index and not (held[index] == block.data[index] and block.size == full_size):
                # What is broadcast over the blocks, as a vector over the channels is, is thus loaded only once.
                exchange(walk, &block, index, places[index].data)
                held[index] = block.data[index] if block.size == full_size else NULL
        is_staged = places[0].data != block.data[0]
        for index in range(job.length if block.size >= LANES else 0):
            run_instruction(&job.instructions[index], places, block.size // LANES)
        if block.size % LANES:
            run_tail(job, places, block.size - block.size % LANES, block.size % LANES)
        if is_staged:
            exchange(walk, &block, 0, buffer_of(worker, 0))
        if not next_block(walk, &block):
            return

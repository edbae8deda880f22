# Passes that walk several arrays of one shape together, a row at a time.
# Builds on base/copy.pxi.

from fastconv._core.parallel cimport Worker
from fastconv._native.base.simd cimport (
    LANES, divide_up, if_greater, ivec, lane, load, load_part, maximum, minimum, real, splat, store, store_part, vec,
)
from fastconv._native.base.tensor cimport Copy, Size

cdef enum:
    MOST_AXES = 16
    COPY_AXES = 6
    OPERANDS = 4
    TASK_NUMBERS = 8192

# In the order of `Curve` in graph/elementwise.py.
cdef enum Curve:
    CLAMP, SIGMOID, SWISH, HARD_SWISH, PRELU, ERF

ctypedef struct Job:
    int rank
    Size size
    Size tasks
    Size task_size  # in numbers or, for a copy, in cells of `split_axis`
    int split_axis
    Size count[MOST_AXES]
    Size step[MOST_AXES][OPERANDS]
    real* data[OPERANDS]  # the output comes first
    Curve curve
    real slope
    real lower
    real upper
    int table_axis  # along which the source is read through `cells`, or -1
    Size taps
    Size cell_step
    const Size* cells
    const real* weights

ctypedef struct Row:
    Size position[MOST_AXES]
    real* data[OPERANDS]
    Size count
    Size remaining  # in this task, after this row


cdef void merge_and_split(Job* job) noexcept nogil:
    """Make rows as long as the strides allow, and give each task whole rows if they are short."""
    cdef int kept = 0, axis, operand, table_axis = job.table_axis
    cdef bint joins
    for axis in range(1, job.rank):
        if job.count[axis] == 1 and axis != table_axis:
            continue
        joins = axis != table_axis and not (table_axis < axis and kept == job.table_axis)
        if job.count[kept] > 1:
            for operand in range(OPERANDS):
                joins &= job.step[kept][operand] == job.step[axis][operand] * job.count[axis]
        if joins:
            job.count[kept] *= job.count[axis]
        else:
            kept += 1
            job.count[kept] = job.count[axis]
        for operand in range(OPERANDS):
            job.step[kept][operand] = job.step[axis][operand]
        if axis == table_axis:
            job.table_axis = kept
    job.rank = kept + 1
    job.task_size = TASK_NUMBERS - (TASK_NUMBERS % job.count[kept] if job.count[kept] < TASK_NUMBERS else 0)
    job.tasks = divide_up(job.size, job.task_size)


cdef void split_longest_axis(Job* job) noexcept nogil:
    cdef int axis
    for axis in range(job.rank):
        if job.count[axis] > job.count[job.split_axis]:
            job.split_axis = axis
    cdef Size length = job.count[job.split_axis]
    job.task_size = LANES * divide_up(length, LANES * job.tasks)
    job.tasks = divide_up(length, job.task_size)


cdef void copy_task(const void* shared, Size task, Worker* worker) noexcept nogil:
    cdef const Job* job = <const Job*>shared
    cdef const Size* step = job.step[job.split_axis]
    cdef Size start = task * job.task_size, count
    cdef Copy copy
    cdef int axis
    copy.rank = 0
    for axis in range(job.rank):
        count = min(job.task_size, job.count[axis] - start) if axis == job.split_axis else job.count[axis]
        add_axis(&copy, count, job.step[axis][1], job.step[axis][0])
    copy_array(job.data[1] + start * step[1], job.data[0] + start * step[0], copy)


cdef inline void start_rows(const Job* job, Size task, Row* row) noexcept nogil:
    cdef Size index = task * job.task_size
    cdef int axis, operand
    row.remaining = min(job.task_size, job.size - index)
    for operand in range(OPERANDS):
        row.data[operand] = job.data[operand]
    for axis in range(job.rank - 1, -1, -1):
        row.position[axis] = index % job.count[axis]
        index //= job.count[axis]
        move(job, row, axis, row.position[axis])
    row.count = min(job.count[job.rank - 1] - row.position[job.rank - 1], row.remaining)
    row.remaining -= row.count


cdef inline void move(const Job* job, Row* row, int axis, Size distance) noexcept nogil:
    cdef int operand
    for operand in range(OPERANDS):
        row.data[operand] += distance * job.step[axis][operand]


cdef inline bint advance(const Job* job, Row* row) noexcept nogil:
    """Go to the start of the task's next row, if it has one."""
    cdef int axis = job.rank - 1
    if row.remaining == 0:
        return False
    row.count = min(job.count[axis], row.remaining)
    row.remaining -= row.count
    while True:
        if row.position[axis]:
            move(job, row, axis, -row.position[axis])
            row.position[axis] = 0
        axis -= 1
        if row.position[axis] + 1 < job.count[axis]:
            row.position[axis] += 1
            move(job, row, axis, 1)
            return True


cdef vec gather(const real* source, Size step, int count) noexcept nogil:
    cdef real numbers[LANES]
    cdef int index
    for index in range(count):
        numbers[index] = source[index * step]
    return load_part(numbers, count)


cdef inline vec fetch(const real* source, Size step, Size first, int count) noexcept nogil:
    if step == 1:
        return load(source + first) if count == LANES else load_part(source + first, count)
    return splat(source[0]) if step == 0 else gather(source + first * step, step, count)


cdef inline void deposit(real* target, Size step, Size first, int count, vec value) noexcept nogil:
    cdef int index
    if step != 1:
        for index in range(count):
            target[(first + index) * step] = lane(value, index)
    elif count == LANES:
        store(target + first, value)
    else:
        store_part(target + first, value, count)


cdef inline vec one_plus_exponential(vec value) noexcept nogil:
    """Write exp(value) as 2**n * exp(rest), and sum the Taylor series of the second factor."""
    cdef bint single = sizeof(real) == 4
    # Adding this leaves a whole number in the lowest bits.
    cdef vec rounder = splat(1.5 * (2.0**23 if single else 2.0**52))
    cdef int power
    # Below these bounds the sum is 1. At the upper one, 2**n has the bits of infinity.
    value = minimum(splat(89 if single else 710), maximum(splat(-40), value))
    cdef vec rounded = value * splat(1.4426950408889634) + rounder
    cdef vec whole = rounded - rounder
    cdef vec rest = value - whole * splat(0.693359375) + whole * splat(2.1219444005469058e-4)
    cdef vec series = splat(1)
    for power in range(7 if single else 13, 0, -1):
        series = series * (rest * splat(1.0 / power)) + splat(1)
    cdef ivec exponent = (<ivec>rounded << 23) if single else (<ivec>rounded << 52)
    return series * <vec>(exponent + <ivec>splat(1)) + splat(1)


cdef vec error_function(vec value) noexcept nogil:
    cdef real numbers[LANES]
    cdef int index
    for index in range(LANES):
        numbers[index] = erf(lane(value, index))
    return load(numbers)


cdef inline void map_vector(
    const Row* row, const Size* step, Size first, int count, Curve curve, vec slope, vec lower, vec upper,
) noexcept nogil:
    cdef vec given = fetch(row.data[1], step[1], first, count)
    cdef vec value = given * fetch(row.data[2], step[2], first, count) + fetch(row.data[3], step[3], first, count)
    if curve == CLAMP:
        value = minimum(upper, maximum(lower, if_greater(splat(0), value, value * slope, value)))
    elif curve == SIGMOID:
        value = splat(1) / one_plus_exponential(-value)
    elif curve == SWISH:
        value = value / one_plus_exponential(-value)
    elif curve == HARD_SWISH:
        value = value * minimum(splat(1), maximum(splat(0), value * slope + splat(0.5)))
    elif curve == PRELU:
        value = if_greater(splat(0), given, value, given)
    else:
        value = error_function(value)
    deposit(row.data[0], step[0], first, count, value)


cdef inline void map_rows(const Job* job, Size task, Curve curve) noexcept nogil:
    # Local copies stay in registers, although a vector store may alias anything.
    cdef vec slope = splat(job.slope), lower = splat(job.lower), upper = splat(job.upper)
    cdef Size step[OPERANDS]
    cdef Size index
    cdef Row row
    for index in range(OPERANDS):
        step[index] = job.step[job.rank - 1][index]
    start_rows(job, task, &row)
    while True:
        for index in range(row.count // LANES):
            map_vector(&row, step, index * LANES, LANES, curve, slope, lower, upper)
        if row.count % LANES:
            map_vector(&row, step, row.count - row.count % LANES, row.count % LANES, curve, slope, lower, upper)
        if not advance(job, &row):
            return


cdef void map_task(const void* shared, Size task, Worker* worker) noexcept nogil:
    cdef const Job* job = <const Job*>shared
    # The cheap curves get loops of their own.
    if job.curve == CLAMP:
        map_rows(job, task, CLAMP)
    elif job.curve == HARD_SWISH:
        map_rows(job, task, HARD_SWISH)
    else:
        map_rows(job, task, job.curve)


cdef inline void resample_vector(const Job* job, const Row* row, Size place, Size first, int count) noexcept nogil:
    cdef const Size* step = job.step[job.rank - 1]
    cdef vec total = splat(-0.0)
    cdef const real* source
    cdef Size tap
    for tap in range(place * job.taps, (place + 1) * job.taps):
        # A cell of weight zero is not part of the sum, even if it is NaN.
        if job.weights[tap] != 0:
            source = row.data[1] + job.cells[tap] * job.cell_step
            total += splat(job.weights[tap]) * fetch(source, step[1], first, count)
    deposit(row.data[0], step[0], first, count, total)


cdef void resample_task(const void* shared, Size task, Worker* worker) noexcept nogil:
    cdef const Job* job = <const Job*>shared
    cdef Size index, place
    cdef Row row
    start_rows(job, task, &row)
    while True:
        place = row.position[job.table_axis]
        if job.table_axis == job.rank - 1:
            for index in range(row.count):
                resample_vector(job, &row, place + index, index, 1)
        else:
            for index in range(row.count // LANES):
                resample_vector(job, &row, place, index * LANES, LANES)
            if row.count % LANES:
                resample_vector(job, &row, place, row.count - row.count % LANES, row.count % LANES)
        if not advance(job, &row):
            return

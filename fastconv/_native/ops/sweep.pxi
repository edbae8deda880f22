# One pass over dense channels-last arrays: batch norm and the gradients of it and of clamps, with each channel's sums.
#
# An array is cut into rows of `width` numbers, a whole number of pixels, so that few channels still fill the vectors.

from libc.string cimport memcpy, memset

from fastconv._core.parallel cimport Worker
from fastconv._native.base.activation cimport CLAMP, activated, clamp_gradient
from fastconv._native.base.simd cimport (
    LANES, if_equal, if_greater, load, load_part, real, splat, store, store_part, vec, whole_vectors,
)
from fastconv._native.base.tensor cimport Size
from fastconv._ops.operations cimport BATCH_NORM, BATCH_NORM_GRADIENT, GRADIENT_SUMS, MASK, MOMENTS, SweepKind

cdef enum:
    CENTER, SCALE, SHIFT, DRIFT, OFFSET, COEFFICIENTS
    SUMS = 2
    ROWS_BETWEEN_FLUSHES = 32  # short runs keep single-precision sums accurate

# Pooling windows that tile the array. A slab is one layer of them, and is contiguous. Offsets count numbers.
ctypedef struct Windows:
    Size slab
    Size count  # in a slab
    Size pixels  # in a window
    const Size* origins
    const Size* offsets
    real* chosen  # each window's winner

ctypedef struct Sweep:
    SweepKind operation
    const real* values
    const real* other
    real* out
    Size count
    Size channels
    Size width
    Size tasks
    real slope
    real lower
    real upper
    const real* coefficients  # [coefficient][channel]
    Size coefficient_count
    double* totals  # [task][sum][channel]
    Windows windows

# A thread's scratch memory: lines of `pitch` numbers, one number for each column of a row.
ctypedef struct Lines:
    Size pitch
    real* coefficients
    real* sums
    double* totals


cdef inline vec clamped(const Sweep* job, vec value) noexcept nogil:
    return activated(CLAMP, value, splat(job.slope), splat(job.lower), splat(job.upper))


cdef inline vec masked(const Sweep* job, vec gradient, vec value) noexcept nogil:
    return clamp_gradient(gradient, value, splat(job.slope), splat(job.lower), splat(job.upper))


cdef inline vec coefficient(const Lines* lines, int which, Size column) noexcept nogil:
    return load(lines.coefficients + which * lines.pitch + column)


cdef inline vec normalized(const Lines* lines, vec value, Size column) noexcept nogil:
    value -= coefficient(lines, CENTER, column)
    return value * coefficient(lines, SCALE, column) + coefficient(lines, SHIFT, column)


cdef inline vec through_statistics(const Lines* lines, vec value, Size column) noexcept nogil:
    """The part of batch norm's input gradient that comes through the mean and the variance."""
    value -= coefficient(lines, CENTER, column)
    return value * coefficient(lines, DRIFT, column) + coefficient(lines, OFFSET, column)


cdef inline vec get(const real* source, int lanes) noexcept nogil:
    return load(source) if lanes == LANES else load_part(source, lanes)


cdef inline void put(real* target, vec value, int lanes) noexcept nogil:
    if lanes == LANES:
        store(target, value)
    else:
        store_part(target, value, lanes)


cdef inline void add_to_sum(const Lines* lines, int which, Size column, vec term, int lanes) noexcept nogil:
    cdef real* sums = lines.sums + which * lines.pitch + column
    put(sums, load(sums) + term, lanes)


cdef inline void sweep_vector(
    const Sweep* job, const Lines* lines, SweepKind operation, Size index, Size column, int lanes,
) noexcept nogil:
    cdef vec value = get(job.values + index, lanes), other = value
    if operation != MOMENTS and operation != BATCH_NORM:
        other = get(job.other + index, lanes)
    if operation == MASK:
        other = masked(job, other, value)
        put(job.out + index, other, lanes)
        if job.totals:
            add_to_sum(lines, 0, column, other, lanes)
    elif operation == MOMENTS:
        value -= coefficient(lines, CENTER, column)
        add_to_sum(lines, 0, column, value, lanes)
        add_to_sum(lines, 1, column, value * value, lanes)
    elif operation == BATCH_NORM:
        put(job.out + index, clamped(job, normalized(lines, value, column)), lanes)
    else:
        other = masked(job, other, normalized(lines, value, column))
        if operation == GRADIENT_SUMS:
            add_to_sum(lines, 0, column, other, lanes)
            add_to_sum(lines, 1, column, other * (value - coefficient(lines, CENTER, column)), lanes)
        else:
            other *= coefficient(lines, SCALE, column)
            put(job.out + index, other + through_statistics(lines, value, column), lanes)


cdef void flush_sums(Lines lines) noexcept nogil:
    cdef Size column
    for column in range(SUMS * lines.pitch):
        lines.totals[column] += lines.sums[column]
        lines.sums[column] = 0


cdef inline void sweep_rows(
    const Sweep* job, const Lines* lines, SweepKind operation, Size start, Size stop,
) noexcept nogil:
    cdef Size length, vector, rows = 0
    while start < stop:
        length = min(job.width, stop - start)
        for vector in range(length // LANES):
            sweep_vector(job, lines, operation, start + vector * LANES, vector * LANES, LANES)
        if length % LANES:
            vector = length // LANES
            sweep_vector(job, lines, operation, start + vector * LANES, vector * LANES, length % LANES)
        start, rows = start + length, rows + 1
        if job.totals and (rows % ROWS_BETWEEN_FLUSHES == 0 or start == stop):
            flush_sums(lines[0])


cdef inline void visit_window(
    const Sweep* job, const Lines* lines, SweepKind operation, Size origin, Size pooled, Size channel, int lanes,
) noexcept nogil:
    """Find the pixel that will be largest once it is normalised, or hand that pixel the window's gradient."""
    cdef vec scale = coefficient(lines, SCALE, channel), value, best, pending, own
    cdef Size pixel, index
    if operation == MOMENTS:
        best = get(job.values + origin, lanes)
        for pixel in range(1, job.windows.pixels):
            value = get(job.values + origin + job.windows.offsets[pixel], lanes)
            best = if_greater(value * scale, best * scale, value, best)
        put(job.windows.chosen + pooled, best, lanes)
        return
    best = get(job.windows.chosen + pooled, lanes)
    pending = masked(job, get(job.other + pooled, lanes), normalized(lines, best, channel)) * scale
    for pixel in range(job.windows.pixels):
        index = origin + job.windows.offsets[pixel]
        value = get(job.values + index, lanes)
        own = if_equal(value, best, pending, splat(0))
        put(job.out + index, own + through_statistics(lines, value, channel), lanes)
        pending = if_equal(value, best, splat(0), pending)


cdef inline void sweep_windows(
    const Sweep* job, const Lines* lines, SweepKind operation, Size start, Size stop,
) noexcept nogil:
    cdef Size pooled = start // job.windows.pixels, window, origin, channel
    while start < stop:
        for window in range(job.windows.count):
            origin, channel = start + job.windows.origins[window], 0
            while channel + LANES <= job.channels:
                visit_window(job, lines, operation, origin + channel, pooled + channel, channel, LANES)
                channel += LANES
            if channel < job.channels:
                visit_window(job, lines, operation, origin + channel, pooled + channel, channel, job.channels - channel)
            pooled += job.channels
        start += job.windows.slab


cdef inline Size sweep_scratch(const Sweep* job) noexcept nogil:
    return whole_vectors(job.width) * (SUMS * sizeof(double) + (SUMS + COEFFICIENTS) * sizeof(real))


cdef Lines prepare_lines(const Sweep* job, Worker* worker) noexcept nogil:
    cdef Lines lines
    cdef Size which, pixel
    lines.pitch, lines.totals = whole_vectors(job.width), <double*>worker.scratch
    lines.sums = <real*>(lines.totals + SUMS * lines.pitch)
    lines.coefficients = lines.sums + SUMS * lines.pitch
    if worker.holds < 0:
        worker.holds = 0
        memset(worker.scratch, 0, sweep_scratch(job))
        for which in range(job.coefficient_count):
            for pixel in range(job.width // job.channels):
                memcpy(
                    lines.coefficients + which * lines.pitch + pixel * job.channels,
                    job.coefficients + which * job.channels, job.channels * sizeof(real),
                )
    return lines


cdef void deliver_totals(const Sweep* job, Lines lines, Size task) noexcept nogil:
    cdef Size which, pixel, channel
    cdef double* totals
    for which in range(SUMS):
        totals = lines.totals + which * lines.pitch
        for pixel in range(1, job.width // job.channels):
            for channel in range(job.channels):
                totals[channel] += totals[pixel * job.channels + channel]
        memcpy(job.totals + (task * SUMS + which) * job.channels, totals, job.channels * sizeof(double))
    memset(lines.totals, 0, SUMS * lines.pitch * sizeof(double))


cdef void sweep_task(const void* shared, Size index, Worker* worker) noexcept nogil:
    # A private copy stays in registers, though vector stores may alias anything.
    cdef Sweep job = (<const Sweep*>shared)[0]
    cdef Lines lines = prepare_lines(<const Sweep*>shared, worker)
    cdef Size unit = job.windows.slab if job.windows.chosen else job.width, units = (job.count + unit - 1) // unit
    cdef Size start = units * index // job.tasks * unit, stop = min(units * (index + 1) // job.tasks * unit, job.count)
    # Each call names its operation, so that each gets a loop of its own.
    if job.operation == MASK:
        sweep_rows(&job, &lines, MASK, start, stop)
    elif job.operation == MOMENTS:
        sweep_rows(&job, &lines, MOMENTS, start, stop)
        if job.windows.chosen:
            sweep_windows(&job, &lines, MOMENTS, start, stop)
    elif job.operation == BATCH_NORM:
        sweep_rows(&job, &lines, BATCH_NORM, start, stop)
    elif job.operation == GRADIENT_SUMS:
        sweep_rows(&job, &lines, GRADIENT_SUMS, start, stop)
    elif job.windows.chosen:
        sweep_windows(&job, &lines, BATCH_NORM_GRADIENT, start, stop)
    else:
        sweep_rows(&job, &lines, BATCH_NORM_GRADIENT, start, stop)
    if job.totals:
        deliver_totals(<const Sweep*>shared, lines, index)

# One pass over dense channels-last arrays: norms, their gradients and those of activations, with each channel's sums.
#
# An array is a few *sets* of pixels, such as its samples, each with coefficients and sums of its own. A set is cut
# into rows of `width` numbers, a whole number of pixels, so that few channels still fill the vectors.

from libc.math cimport sqrt
from libc.string cimport memcpy, memset

from fastconv._core.parallel cimport Worker
from fastconv._native.base.activation cimport (
    CLAMP, GELU, SIGMOID, SILU, TANH, Activation, ActivationKind, activated, input_gradient,
)
from fastconv._native.base.simd cimport (
    LANES, if_equal, if_greater, keep_first, lane_sum, load, load_part, maximum, minimum, real, splat, store,
    store_part, vec, whole_vectors,
)
from fastconv._native.base.tensor cimport Size
from fastconv._ops.operations cimport (
    CENTER, COEFFICIENTS, DRIFT, MASK, MOMENT, MOMENTS, NORM, NORM_GRADIENT, NORM_SUMS, OFFSET, PRODUCT_SUMS,
    ROW_NORM_GRADIENT, SCALE, SHIFT, SWEEP_SUMS, TOTAL, SweepKind,
)

cdef enum:
    CENTERS, SCALES, SHIFTS, DRIFTS, OFFSETS, FACTORS, TERMS, LINES

cdef enum:
    SUMS = 2
    ROWS_BETWEEN_FLUSHES = 32  # short runs keep single-precision sums accurate
    NUMBERS_IN_A_RUN = 32 * LANES  # likewise, along a row

# Pooling windows that tile the array. A slab is one layer of them, and is contiguous. Offsets count numbers.
ctypedef struct Windows:
    Size slab
    Size count  # in a slab
    Size pixels  # in a window
    const Size* origins
    const Size* offsets
    real* chosen  # each window's winner

# Any array but the values may be missing.
ctypedef struct Sweep:
    SweepKind operation
    Activation activation
    const real* values
    const real* other
    const real* factors  # [set][channel]; a norm's gradient reads other * factors + terms
    const real* terms
    const real* weight
    const real* bias
    real* out
    real* coefficients  # [set][Coefficient][channel]
    real* sums  # [set][SweepSum][channel]
    const real* corrections  # the sums that have the drift and the offset
    double* totals  # [task][sum][channel]
    Size sets
    Size count  # of the numbers in a set
    Size channels
    Size width
    Size parts  # the tasks of a set
    Size pixels  # of which statistics are taken
    Size groups  # of channels with the same statistics; 0 if those were given
    bint shares_statistics  # all sets have the coefficients and the sums of the first
    double epsilon
    Windows windows

# A thread's scratch memory: lines of `pitch` numbers, one number for each column of a row.
ctypedef struct Lines:
    Size pitch
    real* coefficients
    real* sums
    double* totals


cdef inline vec line(const Lines* lines, int which, Size column) noexcept nogil:
    return load(lines.coefficients + which * lines.pitch + column)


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


cdef inline vec applied(const Sweep* job, ActivationKind kind, vec value) noexcept nogil:
    return activated(kind, value, splat(job.activation.slope), splat(job.activation.lower), splat(job.activation.upper))


cdef inline vec masked(const Sweep* job, ActivationKind kind, vec gradient, vec value) noexcept nogil:
    return input_gradient(
        kind, gradient, value, splat(job.activation.slope), splat(job.activation.lower), splat(job.activation.upper)
    )


cdef inline vec normalized(const Lines* lines, vec value, Size column) noexcept nogil:
    return (value - line(lines, CENTERS, column)) * line(lines, SCALES, column) + line(lines, SHIFTS, column)


cdef inline vec after_norm(
    const Sweep* job, const Lines* lines, ActivationKind kind, vec gradient, vec value, Size column,
) noexcept nogil:
    """The gradient between a norm and its activation."""
    value = normalized(lines, value, column)
    if kind == SIGMOID or kind == TANH:
        value = applied(job, kind, value)
    return masked(job, kind, gradient * line(lines, FACTORS, column) + line(lines, TERMS, column), value)


cdef inline vec through_statistics(const Lines* lines, vec value, Size column) noexcept nogil:
    """The part of a norm's input gradient that comes through the mean and the variance."""
    return (value - line(lines, CENTERS, column)) * line(lines, DRIFTS, column) + line(lines, OFFSETS, column)


cdef inline void sweep_vector(
    const Sweep* job, const Lines* lines, SweepKind operation, ActivationKind kind, Size index, Size column, int lanes,
) noexcept nogil:
    cdef vec value = get(job.values + index, lanes), other
    if operation == MOMENTS:
        value -= line(lines, CENTERS, column)
        add_to_sum(lines, TOTAL, column, value, lanes)
        add_to_sum(lines, MOMENT, column, value * value, lanes)
        return
    if operation == NORM:
        value = normalized(lines, value, column)
        if job.other:
            value += get(job.other + index, lanes)
        put(job.out + index, applied(job, kind, value), lanes)
        return
    other = get(job.other + index, lanes)
    if operation == MASK:
        other = masked(job, kind, other, value)
    elif operation != PRODUCT_SUMS:
        other = after_norm(job, lines, kind, other, value, column)
    if operation == PRODUCT_SUMS or operation == NORM_SUMS:
        add_to_sum(lines, TOTAL, column, other, lanes)
        add_to_sum(lines, MOMENT, column, other * (value - line(lines, CENTERS, column)), lanes)
        return
    if operation == NORM_GRADIENT:
        other = other * line(lines, SCALES, column) + through_statistics(lines, value, column)
    put(job.out + index, other, lanes)
    if job.totals:
        add_to_sum(lines, TOTAL, column, other, lanes)


cdef void flush_sums(Lines lines) noexcept nogil:
    cdef Size column
    for column in range(SUMS * lines.pitch):
        lines.totals[column] += lines.sums[column]
        lines.sums[column] = 0


cdef void choose_centers(Lines lines, const real* values, Size rows, Size length) noexcept nogil:
    """Moments are summed about the median of three rows, so that neither an offset nor an outlier costs accuracy."""
    cdef Size column = 0, step = length if rows > 2 else 0
    cdef vec first, second, third
    cdef int lanes
    while column < length:
        lanes = min(length - column, <Size>LANES)
        first, second = load_part(values + column, lanes), load_part(values + column + step, lanes)
        third = load_part(values + column + 2 * step, lanes)
        store(lines.coefficients + column, maximum(minimum(first, second), minimum(maximum(first, second), third)))
        column += LANES


cdef void flush_moments(Lines lines, Size rows, Size length) noexcept nogil:
    """The totals are about the set's first pixel, which the line of the shifts holds."""
    cdef Size column
    cdef double distance, total
    for column in range(length):
        distance = <double>lines.coefficients[column] - lines.coefficients[SHIFTS * lines.pitch + column]
        total = lines.sums[column] + rows * distance
        lines.totals[column] += total
        lines.totals[lines.pitch + column] += lines.sums[lines.pitch + column] + distance * (total + lines.sums[column])
    memset(lines.sums, 0, SUMS * lines.pitch * sizeof(real))


cdef inline void sweep_rows(
    const Sweep* job, const Lines* lines, SweepKind operation, ActivationKind kind, Size start, Size stop,
) noexcept nogil:
    cdef Size length, rows, vector
    while start < stop:
        length = min(job.width, stop - start)
        rows = min((stop - start) // length, <Size>ROWS_BETWEEN_FLUSHES)
        if operation == MOMENTS:
            choose_centers(lines[0], job.values + start, rows, length)
        for _ in range(rows):
            for vector in range(length // LANES):
                sweep_vector(job, lines, operation, kind, start + vector * LANES, vector * LANES, LANES)
            if length % LANES:
                vector = length // LANES
                sweep_vector(job, lines, operation, kind, start + vector * LANES, vector * LANES, length % LANES)
            start += length
        if operation == MOMENTS:
            flush_moments(lines[0], rows, length)
        elif job.totals:
            flush_sums(lines[0])


cdef inline void sweep_activated(
    const Sweep* job, const Lines* lines, SweepKind operation, Size start, Size stop,
) noexcept nogil:
    # The common activations get loops of their own.
    if job.activation.kind == CLAMP:
        sweep_rows(job, lines, operation, CLAMP, start, stop)
    elif job.activation.kind == SILU and operation != MASK:
        sweep_rows(job, lines, operation, SILU, start, stop)
    elif job.activation.kind == GELU and operation == MASK:
        sweep_rows(job, lines, operation, GELU, start, stop)
    else:
        sweep_rows(job, lines, operation, job.activation.kind, start, stop)


cdef inline void visit_window(
    const Sweep* job, const Lines* lines, SweepKind operation, Size origin, Size pooled, Size channel, int lanes,
) noexcept nogil:
    """Find the pixel that will be largest once it is normalised, or hand that pixel the window's gradient."""
    cdef vec scale = line(lines, SCALES, channel), value, best, pending, own
    cdef Size pixel, index
    if operation == MOMENTS:
        best = get(job.values + origin, lanes)
        for pixel in range(1, job.windows.pixels):
            value = get(job.values + origin + job.windows.offsets[pixel], lanes)
            best = if_greater(value * scale, best * scale, value, best)
        put(job.windows.chosen + pooled, best, lanes)
        return
    best = get(job.windows.chosen + pooled, lanes)
    pending = after_norm(job, lines, CLAMP, get(job.other + pooled, lanes), best, channel) * scale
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


cdef inline void add_row_terms(
    const Sweep* job, const Lines* lines, Size index, Size column, int lanes, vec center, vec* sums,
) noexcept nogil:
    cdef vec value = get(job.values + index, lanes) - center
    cdef vec gradient = get(job.other + index, lanes) * line(lines, SCALES, column)
    if lanes < LANES:
        value = keep_first(value, lanes)
    sums[0] += value
    sums[1] += value * value
    sums[2] += gradient
    sums[3] += gradient * value


cdef inline void sum_row(const Sweep* job, const Lines* lines, Size start, real center, double* means) noexcept nogil:
    """The means of the values less `center`, of their squares, of the weighted gradient, and of it times the first."""
    cdef vec sums[4]
    cdef Size column = 0, stop
    cdef int which
    means[:] = [0, 0, 0, 0]
    while column < job.width:
        stop = min(column + NUMBERS_IN_A_RUN, job.width)
        for which in range(4):
            sums[which] = splat(0)
        while column + LANES <= stop:
            add_row_terms(job, lines, start + column, column, LANES, splat(center), sums)
            column += LANES
        if column < stop:
            add_row_terms(job, lines, start + column, column, stop - column, splat(center), sums)
            column = stop
        for which in range(4):
            means[which] += lane_sum(sums[which]) * (1.0 / job.width)


cdef inline void write_row_gradient(
    const Sweep* job, const Lines* lines, Size index, Size column, int lanes, const vec* numbers,
) noexcept nogil:
    cdef vec gradient = get(job.other + index, lanes)
    cdef vec value = (get(job.values + index, lanes) - numbers[0]) * numbers[1] + numbers[2]
    add_to_sum(lines, TOTAL, column, gradient, lanes)
    add_to_sum(lines, MOMENT, column, gradient * value, lanes)
    put(job.out + index, (gradient * line(lines, SCALES, column) + numbers[3] + value * numbers[4]) * numbers[1], lanes)


cdef void row_norm_gradient(Sweep job, Lines lines, Size start, Size stop) noexcept nogil:
    """A row is one pixel here. Its statistics are found again while it is in the cache."""
    cdef double means[4]
    cdef vec numbers[5]
    cdef double variance, inverse
    cdef real center
    cdef Size column, rows = 0
    cdef int attempt
    while start < stop:
        center = 0
        for attempt in range(3):
            sum_row(&job, &lines, start, center, means)
            variance = means[1] - means[0] * means[0]
            if attempt == 2 or means[0] * means[0] <= 4 * variance:
                break
            center += means[0]
        inverse = 1 / sqrt(max(variance, 0.0) + job.epsilon)
        numbers[0], numbers[1], numbers[2] = splat(center), splat(inverse), splat(-means[0] * inverse)
        numbers[3], numbers[4] = splat(-means[2]), splat((means[2] * means[0] - means[3]) * inverse)
        column = 0
        while column + LANES <= job.width:
            write_row_gradient(&job, &lines, start + column, column, LANES, numbers)
            column += LANES
        if column < job.width:
            write_row_gradient(&job, &lines, start + column, column, job.width - column, numbers)
        start, rows = start + job.width, rows + 1
        if rows % ROWS_BETWEEN_FLUSHES == 0 or start == stop:
            flush_sums(lines)


cdef inline Size sweep_scratch(const Sweep* job) noexcept nogil:
    return whole_vectors(job.width) * (SUMS * sizeof(double) + (SUMS + LINES) * sizeof(real))


cdef void fill_line(const Sweep* job, Lines lines, int which, const real* source, real default) noexcept nogil:
    cdef real* target = lines.coefficients + which * lines.pitch
    cdef Size index
    if source:
        for index in range(job.width // job.channels):
            memcpy(target + index * job.channels, source, job.channels * sizeof(real))
    else:
        for index in range(job.width):
            target[index] = default


cdef void fill_norm_lines(const Sweep* job, Lines lines, Size own) noexcept nogil:
    cdef Size channels = job.channels, first = 0 if job.shares_statistics else own * channels
    fill_line(job, lines, CENTERS, job.coefficients + first * COEFFICIENTS + CENTER * channels, 0)
    fill_line(job, lines, SCALES, job.coefficients + first * COEFFICIENTS + SCALE * channels, 0)
    fill_line(job, lines, SHIFTS, job.coefficients + first * COEFFICIENTS + SHIFT * channels, 0)
    if job.operation != NORM:
        fill_line(job, lines, FACTORS, job.factors + own * channels if job.factors else NULL, 1)
        fill_line(job, lines, TERMS, job.terms + own * channels if job.terms else NULL, 0)
    if job.corrections:
        fill_line(job, lines, DRIFTS, job.corrections + first * SWEEP_SUMS + DRIFT * channels, 0)
        fill_line(job, lines, OFFSETS, job.corrections + first * SWEEP_SUMS + OFFSET * channels, 0)


cdef Lines prepare_lines(const Sweep* job, Worker* worker, Size own) noexcept nogil:
    """For the set number `own`."""
    cdef Lines lines
    cdef real* scales
    cdef Size channel
    lines.pitch, lines.totals = whole_vectors(job.width), <double*>worker.scratch
    lines.sums = <real*>(lines.totals + SUMS * lines.pitch)
    lines.coefficients = lines.sums + SUMS * lines.pitch
    if worker.holds == own:
        return lines
    if worker.holds < 0:
        memset(worker.scratch, 0, sweep_scratch(job))
    worker.holds = own
    if job.operation == MOMENTS or job.operation == ROW_NORM_GRADIENT:
        fill_line(job, lines, SCALES, job.weight, 1)
    elif job.coefficients:
        fill_norm_lines(job, lines, own)
    if job.operation == MOMENTS:
        fill_line(job, lines, SHIFTS, job.values + own * job.count, 0)
        # The weight's sign decides which pixel of a window wins.
        scales = lines.coefficients + SCALES * lines.pitch
        for channel in range(job.channels):
            scales[channel] = (scales[channel] > 0) - (scales[channel] < 0)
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


cdef void sweep_task(const void* shared, Size task, Worker* worker) noexcept nogil:
    # A private copy stays in registers, though vector stores may alias anything.
    cdef Sweep job = (<const Sweep*>shared)[0]
    cdef Size own = task // job.parts, part = task % job.parts
    cdef Lines lines = prepare_lines(<const Sweep*>shared, worker, own)
    cdef Size unit = job.windows.slab if job.windows.chosen else job.width, units = (job.count + unit - 1) // unit
    cdef Size start = own * job.count + units * part // job.parts * unit
    cdef Size stop = own * job.count + min(units * (part + 1) // job.parts * unit, job.count)
    # Each call names its operation, so that each gets a loop of its own.
    if job.operation == MASK:
        sweep_activated(&job, &lines, MASK, start, stop)
    elif job.operation == PRODUCT_SUMS:
        sweep_rows(&job, &lines, PRODUCT_SUMS, CLAMP, start, stop)
    elif job.operation == MOMENTS:
        sweep_rows(&job, &lines, MOMENTS, CLAMP, start, stop)
        if job.windows.chosen:
            sweep_windows(&job, &lines, MOMENTS, start, stop)
    elif job.operation == NORM:
        sweep_activated(&job, &lines, NORM, start, stop)
    elif job.operation == NORM_SUMS:
        sweep_activated(&job, &lines, NORM_SUMS, start, stop)
    elif job.operation == ROW_NORM_GRADIENT:
        row_norm_gradient(job, lines, start, stop)
    elif job.windows.chosen:
        sweep_windows(&job, &lines, NORM_GRADIENT, start, stop)
    else:
        sweep_activated(&job, &lines, NORM_GRADIENT, start, stop)
    if job.totals:
        deliver_totals(<const Sweep*>shared, lines, task)

# Winograd's transforms. With the points 0, +a, -a, +b, -b, ... and infinity, correlating data d with taps g is
#   gather(evaluate(g) * spread(d))
# where `evaluate` takes the polynomial g at each point p and divides by the product of p - q over the other points q,
# `spread` takes the dot product of d with the coefficients of the product of x - q, and `gather` sums p**k times
# each point's value for output k. Exchanging taps and outputs gives the weight gradient from the same three.

from fastconv._native.simd cimport (
    LANES, keep_first, larger_magnitude, largest_lane, load, load_part, real, splat, store, store_part, vec,
)
from fastconv._native.tensor cimport X, Size, volume

cdef enum:
    MOST_AXIS_POINTS = 8
    MOST_POINTS = 216
    SWEEP_BYTES = 256  # of channels that go through all axes together, in the first-level cache

cdef enum Transform:
    SPREAD, EVALUATE, GATHER

# A run of channels at each cell of a tile: at `pointers[cell] + shift`, or without pointers at `data + cell * step`.
ctypedef struct Grid:
    real** pointers
    Size shift
    real* data
    Size step

# What the last sweep of a gather adds. It skips cells whose pointer is NULL.
ctypedef struct Finish:
    const real* bias
    bint has_residual
    Size residual_shift  # from an output to its residual
    Activation activation

# One axis of a tile's transform: `outer` times `inner` lines, whose cells are `inner` apart.
ctypedef struct Sweep:
    Grid source
    Grid target
    Size outer
    Size inner
    int cells
    Size channels
    const real* zeros
    const Finish* finish
    vec magnitudes


cdef inline double point(int points, int pair) noexcept nogil:
    """The positive points, chosen for a small rounding error."""
    if points == 4:
        return 1
    if points == 6:
        return 0.625 if pair == 0 else 1.5
    return 0.5 if pair == 0 else 1 if pair == 1 else 2


cdef inline void deflate(vec* values, int points, int kept_pair) noexcept nogil:
    """Apply x*x - a*a for every pair but one. Each leaves two values fewer."""
    cdef int pair, index, count = points
    for pair in range(points // 2 - 1):
        if pair != kept_pair:
            count -= 2
            for index in range(count):
                values[index] = values[index + 2] - splat(point(points, pair) * point(points, pair)) * values[index]


cdef inline void spread(const vec* data, vec* result, int points) noexcept nogil:
    cdef vec values[MOST_AXIS_POINTS]
    cdef int pair, index
    for pair in range(-1, points // 2 - 1):
        for index in range(points):
            values[index] = data[index]
        deflate(values, points, pair)
        if pair < 0:
            result[0], result[points - 1] = values[0], values[1]
        else:
            result[2 * pair + 1] = values[2] + splat(point(points, pair)) * values[1]
            result[2 * pair + 2] = values[2] - splat(point(points, pair)) * values[1]


cdef inline double product_of_differences(int points, double square, int skipped_pair) noexcept nogil:
    cdef double product = 1
    cdef int pair
    for pair in range(points // 2 - 1):
        if pair != skipped_pair:
            product *= square - point(points, pair) * point(points, pair)
    return product


cdef inline void evaluate(const vec* taps, vec* result, int points) noexcept nogil:
    """`taps` is padded with zeros to `points - 1` values, and ends with a copy of the last real one."""
    cdef int pair, index
    cdef double a, scale
    cdef vec even, odd
    result[0] = taps[0] * splat(1 / product_of_differences(points, 0, -1))
    result[points - 1] = taps[points - 1]
    for pair in range(points // 2 - 1):
        a = point(points, pair)
        scale = 1 / (2 * a * a * product_of_differences(points, a * a, pair))
        even, odd = taps[points - 2], taps[points - 3]
        for index in range(points // 2 - 2, -1, -1):
            even = taps[2 * index] + splat(a * a) * even
            if index:
                odd = taps[2 * index - 1] + splat(a * a) * odd
        even *= splat(scale)
        result[2 * pair + 1] = even + splat(a * scale) * odd
        result[2 * pair + 2] = even - splat(a * scale) * odd


cdef inline vec gather(const vec* values, int points, int output, bint is_last) noexcept nogil:
    cdef vec total = values[0], both
    cdef int pair, _power
    cdef double factor
    for pair in range(points // 2 - 1):
        both = values[2 * pair + 1] - values[2 * pair + 2] if output % 2 else values[2 * pair + 1] + values[2 * pair + 2]
        factor = 1
        for _power in range(output):
            factor *= point(points, pair)
        total = splat(factor) * both if output and not pair else total + splat(factor) * both
    return total + values[points - 1] if is_last else total


cdef inline real* cell_of(const Grid* grid, Size cell) noexcept nogil:
    return grid.pointers[cell] + grid.shift if grid.pointers else grid.data + cell * grid.step


cdef inline void transform_vector(
    Sweep* sweep, const real** sources, real** targets, Size channel, int lanes, Transform kind, int points, bint outermost,
) noexcept nogil:
    """Sweeps that touch the caller's arrays are `outermost`: they keep to `lanes`, and note the largest magnitude."""
    cdef vec values[MOST_AXIS_POINTS]
    cdef vec results[MOST_AXIS_POINTS]
    cdef vec result, bias = splat(0)
    cdef const Finish* finish = sweep.finish
    cdef int index
    for index in range(points):
        if outermost and kind != GATHER:
            values[index] = load_part(sources[index] + channel, lanes)
        else:
            values[index] = load(sources[index] + channel)
    if kind != GATHER:
        if kind == EVALUATE:
            evaluate(values, results, points)
        else:
            spread(values, results, points)
        for index in range(points):
            store(targets[index] + channel, results[index])
        if outermost and kind == SPREAD:
            result = splat(0)
            for index in range(points):
                result = larger_magnitude(result, values[index])
            sweep.magnitudes = larger_magnitude(sweep.magnitudes, result)
        return
    if outermost and finish.bias:
        bias = load_part(finish.bias + sweep.target.shift + channel, lanes)
    for index in range(points - 1):
        if index >= sweep.cells:
            break
        result = gather(values, points, index, index == sweep.cells - 1)
        if not outermost:
            store(targets[index] + channel, result)
        elif targets[index]:
            sweep.magnitudes = larger_magnitude(sweep.magnitudes, keep_first(result, lanes))
            result += bias
            if finish.has_residual:
                result += load_part(targets[index] + channel + finish.residual_shift, lanes)
            if finish.activation.leaks or finish.activation.clamps:
                result = activate(result, &finish.activation)
            store_part(targets[index] + channel, result, lanes)


cdef inline void transform_lines(Sweep* shared, Transform kind, int points, bint outermost) noexcept nogil:
    # Local copies, which the compiler knows that no store changes.
    cdef Sweep sweep = shared[0]
    cdef Finish finish
    cdef const real* sources[MOST_AXIS_POINTS]
    cdef real* targets[MOST_AXIS_POINTS]
    cdef int source_cells = sweep.cells if kind == EVALUATE else points
    cdef int target_cells = sweep.cells if kind == GATHER else points
    cdef Size outer, inner, cell, channel
    cdef int index
    if outermost and kind == GATHER:
        finish = sweep.finish[0]
        sweep.finish = &finish
    for outer in range(sweep.outer):
        for inner in range(sweep.inner):
            for index in range(points):
                cell = outer * source_cells + (source_cells - 1 if index == points - 1 else index)
                if index < source_cells or index == points - 1:
                    sources[index] = cell_of(&sweep.source, cell * sweep.inner + inner)
                else:
                    sources[index] = sweep.zeros
                cell = (outer * target_cells + index) * sweep.inner + inner
                if index >= target_cells or (outermost and kind == GATHER and not sweep.target.pointers[cell]):
                    targets[index] = NULL
                else:
                    targets[index] = cell_of(&sweep.target, cell)
            channel = 0
            while channel + LANES <= sweep.channels:
                transform_vector(&sweep, sources, targets, channel, LANES, kind, points, outermost)
                channel += LANES
            if channel < sweep.channels:
                transform_vector(&sweep, sources, targets, channel, sweep.channels - channel, kind, points, outermost)
    shared.magnitudes = sweep.magnitudes


cdef inline void sweep_by_points(Sweep* sweep, Transform kind, int points, bint outermost) noexcept nogil:
    if points == 6:
        transform_lines(sweep, kind, 6, outermost)
    elif points == 4:
        transform_lines(sweep, kind, 4, outermost)
    else:
        transform_lines(sweep, kind, 8, outermost)


cdef void run_sweep(Sweep* sweep, Transform kind, int points, bint outermost) noexcept nogil:
    if kind == EVALUATE:
        sweep_by_points(sweep, EVALUATE, points, True)
    elif kind == SPREAD and outermost:
        sweep_by_points(sweep, SPREAD, points, True)
    elif kind == SPREAD:
        sweep_by_points(sweep, SPREAD, points, False)
    elif outermost:
        sweep_by_points(sweep, GATHER, points, True)
    else:
        sweep_by_points(sweep, GATHER, points, False)


# Memory that transforms need in each thread.
ctypedef struct Workshop:
    real* between  # two tiles of SWEEP_BYTES a cell
    const real* zeros


cdef real transform_tile(
    Transform kind, const Size* points, const Size* cells, const Grid* source, const Grid* target, Size channels,
    const Workshop* workshop, const Finish* finish,
) noexcept nogil:
    """Transform along every axis with more than one point, between grids of `points` and of `cells`.

    Returns the largest magnitude among a spread's inputs or a gather's outputs.
    """
    cdef Size width = SWEEP_BYTES // sizeof(real), tile_size = volume(points) * width, channel = 0
    cdef const Size* source_shape = cells if kind == EVALUATE else points
    cdef const Size* target_shape = cells if kind == GATHER else points
    cdef int first_axis = X if points[X] > 1 else 2 if points[2] > 1 else 1
    cdef int last_axis = 1 if points[1] > 1 else 2 if points[2] > 1 else X
    cdef int axis
    cdef Sweep sweep
    sweep.zeros, sweep.finish, sweep.magnitudes = workshop.zeros, finish, splat(0)
    while channel < channels:
        sweep.channels, sweep.inner = min(channels - channel, width), 1
        sweep.source = Grid(source.pointers, source.shift + channel, source.data + channel, source.step)
        for axis in range(first_axis, last_axis - 1, -1):
            if points[axis] == 1:
                continue
            sweep.cells = cells[axis]
            sweep.outer = source_shape[1] * source_shape[2] if axis == X else source_shape[1] if axis == 2 else 1
            if axis == last_axis:
                sweep.target = Grid(target.pointers, target.shift + channel, target.data + channel, target.step)
            else:
                sweep.target = Grid(NULL, 0, workshop.between + axis % 2 * tile_size, width)
            run_sweep(&sweep, kind, points[axis], axis == (last_axis if kind == GATHER else first_axis))
            sweep.source = sweep.target
            sweep.inner *= target_shape[axis]
        channel += width
    return largest_lane(sweep.magnitudes)

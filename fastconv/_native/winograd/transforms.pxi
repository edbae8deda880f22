# Winograd's transforms. With the points 0, +a, -a, +b, -b, ... and infinity, correlating data d with taps g is
#   gather(evaluate(g) * spread(d))
# where `evaluate` takes the polynomial g at each point p and divides by the product of p - q over the other points q,
# `spread` takes the dot product of d with the coefficients of the product of x - q, and `gather` sums p**k times
# each point's value for output k. Exchanging taps and outputs gives the weight gradient from the same three.

from fastconv._core.shared cimport MOST_POINTS
from fastconv._native.base.activation cimport Clamp, leak_and_clamp, no_clamp
from fastconv._native.base.simd cimport (
    LANES, keep_first, lane_sum, larger_magnitude, largest_lane, load, load_part, real, splat, store, store_part, vec,
)
from fastconv._native.base.tensor cimport AXES, Size

cdef enum:
    MOST_AXIS_POINTS = 8
    BETWEEN_BYTES = 128  # of channels that go through three axes together, in the first-level cache

cdef enum TransformKind:
    SPREAD, EVALUATE, GATHER

# A tile's axes with more than one point, as the last of three.
ctypedef struct TileShape:
    int points[3]
    int pixels[3]

# What a gather adds to its results.
ctypedef struct Finish:
    const real* bias
    bint has_residual
    Size residual_shift  # from an output to its residual
    Clamp clamp
    vec* peaks  # optional: for each pixel, gathers the largest magnitudes before the bias

# Two axes of a transform, between runs of channels at `pixels[plane][row][column] + shift` and at
# `points + plane * plane_step + (row * columns + column) * point_step`. A gather skips pixels that are NULL.
ctypedef struct Planes:
    real** pixels
    Size shift
    real* points
    Size point_step
    Size plane_step
    Size count
    Size channels
    const Finish* finish


cdef inline double point(int points, int pair) noexcept nogil:
    """The positive points, chosen for a small rounding error."""
    if points == 4:
        return 1
    if points == 6:
        return 0.625 if pair == 0 else 1.5
    return 0.5 if pair == 0 else 1 if pair == 1 else 2


cdef inline double power(double base, int exponent) noexcept nogil:
    cdef double square = base * base
    return (base if exponent & 1 else 1) * (square if exponent & 2 else 1) * (square * square if exponent & 4 else 1)


cdef inline vec deflate(const vec* values, double first, double second) noexcept nogil:
    """Apply x*x - a*a for two points a; a point of 0 is left out."""
    if second:
        return values[4] - splat(
            first * first + second * second
        ) * values[2] + splat(power(first * second, 2)) * values[0]
    return values[2] - splat(first * first) * values[0] if first else values[0]


cdef inline void spread_pair(
    const vec* data, double a, double first_other, double second_other, vec* result,
) noexcept nogil:
    cdef vec even = deflate(data + 2, first_other, second_other), odd = deflate(data + 1, first_other, second_other)
    result[0], result[1] = even + splat(a) * odd, even - splat(a) * odd


cdef inline void spread(const vec* data, vec* result, int points) noexcept nogil:
    cdef double a = point(points, 0), b = point(points, 1) if points > 4 else 0
    cdef double c = point(points, 2) if points > 6 else 0
    result[0] = deflate(data + 2, b, c) - splat(a * a) * deflate(data, b, c)
    result[points - 1] = deflate(data + 3, b, c) - splat(a * a) * deflate(data + 1, b, c)
    spread_pair(data, a, b, c, result + 1)
    if points > 4:
        spread_pair(data, b, a, c, result + 3)
    if points > 6:
        spread_pair(data, c, a, b, result + 5)


cdef inline double product_of_differences(int points, double square, int skipped_pair) noexcept nogil:
    cdef double product = 1
    cdef int pair
    for pair in range(points // 2 - 1):
        if pair != skipped_pair:
            product *= square - point(points, pair) * point(points, pair)
    return product


cdef inline void evaluate(const vec* taps, int count, vec* result, int points) noexcept nogil:
    cdef int pair, index
    cdef double a, scale
    cdef vec even, odd
    result[0] = taps[0] * splat(1 / product_of_differences(points, 0, -1))
    for index in range(1, points - 1):
        if index < count:
            result[points - 1] = taps[index]
    for pair in range(points // 2 - 1):
        a = point(points, pair)
        scale = 1 / (2 * a * a * product_of_differences(points, a * a, pair))
        even, odd = taps[0] * splat(scale), taps[1]
        for index in range(2, points - 1):
            if index < count and index % 2:
                odd += taps[index] * splat(power(a, index - 1))
            elif index < count:
                even += taps[index] * splat(scale * power(a, index))
        result[2 * pair + 1] = even + splat(a * scale) * odd
        result[2 * pair + 2] = even - splat(a * scale) * odd


cdef inline vec gather(const vec* values, int points, int output, bint is_last) noexcept nogil:
    cdef vec total = values[0], both, factor
    cdef int pair
    for pair in range(points // 2 - 1):
        both = values[2 * pair + 1] + (-values[2 * pair + 2] if output % 2 else values[2 * pair + 2])
        factor = splat(power(point(points, pair), output))
        total = factor * both if output and not pair else total + factor * both
    return total + values[points - 1] if is_last else total


cdef inline void to_points(TransformKind kind, const vec* pixels, int count, vec* result, int points) noexcept nogil:
    if points == 1:
        result[0] = pixels[0]
    elif kind == SPREAD:
        spread(pixels, result, points)
    else:
        evaluate(pixels, count, result, points)


cdef inline void plane_to_points(
    TransformKind kind, real** pixels, Size channel, int lanes, real* target, Size step, vec* largest, vec* check,
    int rows, int columns, int pixel_rows, int pixel_columns,
) noexcept nogil:
    cdef vec tile[MOST_AXIS_POINTS][MOST_AXIS_POINTS]
    cdef vec line[MOST_AXIS_POINTS]
    cdef vec result[MOST_AXIS_POINTS]
    cdef vec magnitudes
    cdef int row, column
    for column in range(columns):
        for row in range(rows):
            tile[row][column] = line[row] = splat(0)
    for column in range(columns):
        if column < pixel_columns:
            magnitudes = splat(0)
            for row in range(rows):
                if row < pixel_rows:
                    line[row] = load_part(pixels[row * pixel_columns + column] + channel, lanes)
                    magnitudes = larger_magnitude(magnitudes, line[row])
            if kind == SPREAD:
                largest[0] = larger_magnitude(largest[0], magnitudes)
            to_points(kind, line, pixel_rows, result, rows)
            for row in range(rows):
                tile[row][column] = result[row]
    for row in range(rows):
        to_points(kind, tile[row], pixel_columns, result, columns)
        if kind == SPREAD and row == rows // 2:
            check[0] += result[1]
        for column in range(columns):
            store(target, result[column])
            target += step


cdef inline void plane_to_pixels(
    real** pixels, Size channel, int lanes, const real* source, Size step, const Finish* finish, vec* check,
    int rows, int columns, int pixel_rows, int pixel_columns,
) noexcept nogil:
    cdef vec tile[MOST_AXIS_POINTS][MOST_AXIS_POINTS]
    cdef vec line[MOST_AXIS_POINTS]
    cdef vec result, sums, bias = load_part(finish.bias + channel, lanes) if finish.bias else splat(0)
    cdef real* target
    cdef int row, column, pixel
    for row in range(rows):
        for column in range(columns):
            line[column] = load(source)
            source += step
        for column in range(columns - 1):
            tile[column][row] = gather(line, columns, column, column == pixel_columns - 1)
    for column in range(columns - 1):
        if column >= pixel_columns:
            break
        sums = splat(0)
        for row in range(max(rows - 1, 1)):
            if row >= pixel_rows:
                break
            pixel = row * pixel_columns + column
            target = pixels[pixel]
            if target:
                result = gather(tile[column], rows, row, row == pixel_rows - 1) if rows > 1 else tile[column][0]
                sums += result
                if finish.peaks:
                    finish.peaks[pixel] = larger_magnitude(finish.peaks[pixel], keep_first(result, lanes))
                result += bias
                if finish.has_residual:
                    result += load_part(target + channel + finish.residual_shift, lanes)
                store_part(target + channel, leak_and_clamp(result, &finish.clamp), lanes)
        check[0] += keep_first(sums, lanes)


cdef inline real transform_planes(
    TransformKind kind, const Planes* shared, int rows, int columns, int pixel_rows, int pixel_columns,
) noexcept nogil:
    # Local copies, which the compiler knows that no store changes.
    cdef Planes planes = shared[0]
    cdef Finish finish
    cdef vec largest = splat(0), check = splat(0)
    cdef Size channel, _plane
    if kind == GATHER:
        finish = planes.finish[0]
    for _plane in range(planes.count):
        channel = 0
        while channel < planes.channels:
            if kind == GATHER:
                plane_to_pixels(
                    planes.pixels, planes.shift + channel, min(planes.channels - channel, LANES),
                    planes.points + channel, planes.point_step, &finish, &check,
                    rows, columns, pixel_rows, pixel_columns,
                )
            else:
                plane_to_points(
                    kind, planes.pixels, planes.shift + channel, min(planes.channels - channel, LANES),
                    planes.points + channel, planes.point_step, &largest, &check,
                    rows, columns, pixel_rows, pixel_columns,
                )
            channel += LANES
        planes.pixels += pixel_rows * pixel_columns
        planes.points += planes.plane_step
        if kind == GATHER and finish.peaks:
            finish.peaks += pixel_rows * pixel_columns
    if kind == EVALUATE:
        return 0
    return lane_sum(check - check) + (largest_lane(largest) if kind == SPREAD else 0)


cdef inline real by_pixels(
    TransformKind kind, const Planes* planes, int rows, int columns, const int* pixels,
) noexcept nogil:
    """The tiles of the commonest kernels get loops of their own."""
    cdef int pixel_rows = rows - 2 if rows > 1 else 1
    if kind == SPREAD:
        return transform_planes(kind, planes, rows, columns, rows, columns)
    if pixels[0] == pixel_rows and pixels[1] == columns - 2:
        return transform_planes(kind, planes, rows, columns, pixel_rows, columns - 2)
    if rows > 1 and pixels[0] == pixels[1] == 3 and (kind == EVALUATE or rows == columns == 6):
        return transform_planes(kind, planes, rows, columns, 3, 3)
    if rows == columns == 8 and pixels[0] == pixels[1] == 4:
        return transform_planes(kind, planes, 8, 8, 4, 4)
    if rows == columns == 6 and pixels[0] == pixels[1] == 5:
        return transform_planes(kind, planes, 6, 6, 5, 5)
    return transform_planes(kind, planes, rows, columns, pixels[0] if rows > 1 else 1, pixels[1])


cdef inline real by_points(
    TransformKind kind, const Planes* planes, const int* points, const int* pixels
) noexcept nogil:
    """The planner pairs no 4 with an 8."""
    cdef int rows = points[0], columns = points[1]
    if rows == 1:
        if columns == 4:
            return by_pixels(kind, planes, 1, 4, pixels)
        return by_pixels(kind, planes, 1, 6, pixels) if columns == 6 else by_pixels(kind, planes, 1, 8, pixels)
    if rows == 4:
        return by_pixels(kind, planes, 4, 4, pixels) if columns == 4 else by_pixels(kind, planes, 4, 6, pixels)
    if rows == 8:
        return by_pixels(kind, planes, 8, 8, pixels) if columns == 8 else by_pixels(kind, planes, 8, 6, pixels)
    if columns == 4:
        return by_pixels(kind, planes, 6, 4, pixels)
    return by_pixels(kind, planes, 6, 6, pixels) if columns == 6 else by_pixels(kind, planes, 6, 8, pixels)


cdef real spread_planes(const Planes* planes, const int* points, const int* pixels) noexcept nogil:
    return by_points(SPREAD, planes, points, pixels)


cdef real evaluate_planes(const Planes* planes, const int* points, const int* pixels) noexcept nogil:
    return by_points(EVALUATE, planes, points, pixels)


cdef real gather_planes(const Planes* planes, const int* points, const int* pixels) noexcept nogil:
    return by_points(GATHER, planes, points, pixels)


ctypedef real (*PlaneTransform)(const Planes* planes, const int* points, const int* pixels) noexcept nogil


cdef TileShape tile_shape(const Size* points, const Size* pixels) noexcept nogil:
    cdef TileShape shape
    cdef int axis, slot = 3
    shape.points[:] = [1, 1, 1]
    shape.pixels[:] = [1, 1, 1]
    for axis in range(AXES - 1, 0, -1):
        if points[axis] > 1:
            slot -= 1
            shape.points[slot], shape.pixels[slot] = points[axis], pixels[axis]
    return shape


cdef real transform_volume(PlaneTransform transform, const TileShape* shape, const Planes* whole) noexcept nogil:
    """Three axes: the planes on the side of the pixels, and the depth on the side of the points."""
    cdef char memory[MOST_POINTS * BETWEEN_BYTES + 64]
    cdef char* between = memory + -<size_t>&memory[0] % 64
    cdef real* lines[MOST_POINTS]
    cdef Size width = BETWEEN_BYTES // sizeof(real), plane = shape.points[1] * shape.points[2], line, z
    cdef Finish nothing = Finish(NULL, False, 0, no_clamp(), NULL)
    cdef Planes planes = Planes(whole.pixels, 0, <real*>between, width, plane * width, shape.pixels[0], 0, whole.finish)
    cdef Planes depth = Planes(&lines[0], 0, NULL, plane * whole.point_step, whole.point_step, plane, 0, &nothing)
    cdef real largest = 0
    cdef int depth_points[2]
    cdef int depth_pixels[2]
    depth_points[:] = [1, shape.points[0]]
    depth_pixels[:] = [1, shape.pixels[0]]
    for line in range(plane):
        for z in range(shape.pixels[0]):
            lines[line * shape.pixels[0] + z] = <real*>between + (z * plane + line) * width
    while planes.shift < whole.channels:
        planes.channels = depth.channels = min(whole.channels - planes.shift, width)
        depth.points = whole.points + planes.shift
        if transform == gather_planes:
            transform(&depth, depth_points, depth_pixels)
        largest = larger_or_nan(largest, transform(&planes, &shape.points[1], &shape.pixels[1]))
        if transform != gather_planes:
            transform(&depth, depth_points, depth_pixels)
        planes.shift += width
    return largest


cdef inline real larger_or_nan(real largest, real value) noexcept nogil:
    return value if value > largest or value != value else largest


cdef inline real transform_tile(
    PlaneTransform transform, const TileShape* shape, real** pixels, real* points, Size point_step, Size channels,
    const Finish* finish,
) noexcept nogil:
    """Transform a run of channels between a tile's pixels and its points.

    A spread returns the pixels' largest magnitude, or NaN if it met one among the middle pixels. A gather returns NaN
    if any result is not finite.
    """
    cdef Planes planes = Planes(pixels, 0, points, point_step, 0, 1, channels, finish)
    if shape.points[0] > 1:
        return transform_volume(transform, shape, &planes)
    return transform(&planes, &shape.points[1], &shape.pixels[1])

# Moves tiles between arrays and transforms. A tile of any rank lies flat in C order, and so does the kernel: a window
# that would run into the next row belongs to no output.
# Builds on base/convert.pxi and transform.pxi.

from libc.math cimport INFINITY, NAN
from libc.string cimport memset

from fastconv._core.parallel cimport Worker
from fastconv._core.shared cimport KEEP, SATURATE, Border, Rounding, source_index
from fastconv._native.base.simd cimport (
    LANES, absolute, divide_up, if_equal, if_greater, lane_sum, lanes_at_least, larger_magnitude, largest_lane, load,
    prefetch, real, splat, store, vec,
)
from fastconv._native.base.tensor cimport ZEROS, Size

cdef enum:
    CHUNK = 4096  # elements of a tile in one task
    STORED_RUN = 512
    SHORT_ROW_BYTES = 8192
    ROWS_AHEAD = 2

cdef enum Loading:
    VALUES  # those up to the ceiling, with zeros for the others
    INFINITE_SIGNS

cdef enum Storing:
    EVERYWHERE, UNMARKED, NOT_FINITE

# (samples, groups, channels, planes, rows, columns)
ctypedef struct Array:
    char* data
    Format format
    Size shape[6]
    Size strides[6]

ctypedef struct FftTiling:
    Transform transform
    Size step  # between the tiles of neighbouring channels
    Size extent[3]  # of a tile
    Size taps[3]
    Size outputs[3]  # of a tile

# What loading found in a chunk, or in a whole tile.
ctypedef struct Survey:
    double largest  # of what was kept
    double nonzero, large  # counts
    bint has_dropped, has_infinite

ctypedef struct FftTile:
    const FftTiling* tiling
    const Array* source
    char* elements  # of the source's first channel
    Size channels
    Size start[3]  # in the source, borders included
    Size needed[3]
    Border border
    real fill
    const real* units  # optional: a factor for each channel
    real* inputs
    real* marks  # optional: counts what the ceiling drops
    Survey* surveys
    Loading loading
    real ceiling
    real factors[2]  # which bring the largest element near 1
    real smallest, large  # below the first an element is dropped, and from the second on counted

ctypedef struct TileResult:
    const FftTiling* tiling
    const Array* target
    char* elements  # of the tile's first output
    Size count[3]
    const real* outputs
    const real* marks
    Storing storing
    real factors[2]
    bint is_whole, adds
    double scale
    Rounding rounding
    bint* fits


cdef inline void fetch_ahead(const char* elements, const Array* array, Size count) noexcept nogil:
    """A tile's rows are too short for the hardware to follow."""
    cdef Size line, size = count * array.strides[5]
    for line in range(size // 64 + 1 if array.strides[4] and size < SHORT_ROW_BYTES else 0):
        prefetch(elements + ROWS_AHEAD * array.strides[4] + 64 * line)


cdef void load_columns(const FftTile* tile, char* line, real* row, Size column, Size stop) noexcept nogil:
    """`row` is where the tile's column 0 goes, and `line` is NULL in a constant border."""
    cdef Size size = tile.source.shape[5], stride = tile.source.strides[5], place
    cdef Run run = Run(NULL, stride, NULL, 1, 1)
    while column < stop:
        place = tile.start[2] + column
        run.row, run.count = row + column, 1
        if line and 0 <= place < size:
            run.count = min(stop - column, size - place)
        elif line and tile.border != ZEROS:
            place = source_index(place, size, tile.border)
        else:
            run.count = min(stop - column, -place) if line and place < 0 else stop - column
            for place in range(run.count):
                row[column + place] = tile.fill
            column += run.count
            continue
        run.elements = line + place * stride
        read_run(tile.source.format, &run)
        column += run.count


cdef void load_chunk(const FftTile* tile, Size channel, Size start, Size stop) noexcept nogil:
    cdef const Size* extent = tile.tiling.extent
    cdef const Array* source = tile.source
    cdef Size number, plane, row, first, last, needed
    cdef real* target
    cdef char* line
    for number in range(start // extent[2], divide_up(stop, extent[2])):
        first, last = max(start - number * extent[2], 0), min(stop - number * extent[2], extent[2])
        plane, row, needed = number // extent[1], number % extent[1], first
        target = tile.inputs + channel * tile.tiling.step + number * extent[2]
        if plane < min(tile.needed[0], extent[0]) and row < tile.needed[1]:
            plane = source_index(tile.start[0] + plane, source.shape[3], tile.border)
            row = source_index(tile.start[1] + row, source.shape[4], tile.border)
            line = tile.elements + channel * source.strides[2] + plane * source.strides[3] + row * source.strides[4]
            needed = max(min(last, tile.needed[2]), first)
            fetch_ahead(line + (tile.start[2] + first) * source.strides[5], source, needed - first)
            load_columns(tile, line if plane >= 0 and row >= 0 else NULL, target, first, needed)
        memset(target + needed, 0, (last - needed) * sizeof(real))


cdef void drop_elements(const FftTile* tile, real* elements, real* marks, Size count, Survey* survey) noexcept nogil:
    cdef vec value, size, is_kept, infinite = splat(0), ceiling = splat(tile.ceiling), one = splat(1), zero = splat(0)
    cdef Size index
    for index in range(count // LANES):
        value = load(elements + index * LANES)
        size = absolute(value)
        is_kept = if_greater(size, ceiling, zero, if_equal(size, size, one, zero))
        infinite += if_equal(size, splat(INFINITY), one, zero)
        if tile.loading == INFINITE_SIGNS:
            value = if_equal(size, splat(INFINITY), if_greater(value, zero, one, splat(-1)), zero)
        else:
            value = if_equal(is_kept, one, value, zero)
        store(elements + index * LANES, value)
        if marks:
            store(marks + index * LANES, load(marks + index * LANES) + (one - is_kept))
    survey.has_infinite |= lane_sum(infinite) > 0


cdef bint survey_elements(const real* elements, Size count, real ceiling, Survey* survey) noexcept nogil:
    """Returns False, and notes nothing, if any is above the ceiling or NaN."""
    cdef vec largest[4]
    cdef vec check[4]
    cdef vec value
    cdef Size index
    cdef int part
    for part in range(4):
        largest[part] = check[part] = splat(0)
    for index in range(count // (4 * LANES)):
        for part in range(4):
            value = load(elements + (4 * index + part) * LANES)
            largest[part], check[part] = larger_magnitude(largest[part], value), check[part] + value * splat(0)
    for part in range(1, 4):
        largest[0], check[0] = larger_magnitude(largest[0], largest[part]), check[0] + check[part]
    if not largest_lane(largest[0]) + lane_sum(check[0]) <= ceiling:
        return False
    survey.largest = max(survey.largest, largest_lane(largest[0]))
    return True


cdef inline Size chunk_count(const FftTiling* tiling) noexcept nogil:
    return divide_up(2 * tiling.transform.n, CHUNK)


cdef void load_task(const void* shared, Size index, Worker* worker) noexcept nogil:
    cdef const FftTile* tile = <const FftTile*>shared
    cdef Size start = index * CHUNK, count = min(2 * tile.tiling.transform.n - start, CHUNK), channel, place
    cdef Survey survey = Survey(0, 0, 0, False, False)
    cdef real* marks = tile.marks + start if tile.marks else NULL
    cdef real* elements
    cdef real unit
    if marks:
        memset(marks, 0, count * sizeof(real))
    for channel in range(tile.channels):
        load_chunk(tile, channel, start, start + count)
        elements, unit = tile.inputs + channel * tile.tiling.step + start, tile.units[channel] if tile.units else 1
        for place in range(count if unit != 1 else 0):
            elements[place] *= unit
        if tile.loading != VALUES or not survey_elements(elements, count, tile.ceiling, &survey):
            drop_elements(tile, elements, marks, count, &survey)
            survey_elements(elements, count, INFINITY, &survey)
            survey.has_dropped = True
    tile.surveys[index] = survey


cdef void rescale_task(const void* shared, Size index, Worker* worker) noexcept nogil:
    """Multiply, and drop what is too small to count and could turn subnormal, which is slow."""
    cdef const FftTile* tile = <const FftTile*>shared
    cdef Size start = index * CHUNK, count = min(2 * tile.tiling.transform.n - start, CHUNK), channel, place
    cdef vec first = splat(tile.factors[0]), second = splat(tile.factors[1]), smallest = splat(tile.smallest), value
    cdef real* elements
    for channel in range(tile.channels if tile.surveys[index].largest else 0):
        elements = tile.inputs + channel * tile.tiling.step + start
        for place in range(count // LANES):
            value = load(elements + place * LANES)
            store(elements + place * LANES, if_greater(absolute(value), smallest, value, splat(0)) * first * second)


cdef void count_task(const void* shared, Size index, Worker* worker) noexcept nogil:
    cdef const FftTile* tile = <const FftTile*>shared
    cdef Size start = index * CHUNK, count = min(2 * tile.tiling.transform.n - start, CHUNK), channel, place
    cdef vec nonzero = splat(0), large = splat(0), enough = splat(tile.large), size
    for channel in range(tile.channels if tile.surveys[index].largest else 0):
        for place in range(count // LANES):
            size = absolute(load(tile.inputs + channel * tile.tiling.step + start + place * LANES))
            nonzero += if_greater(size, splat(0), splat(1), splat(0))
            large += if_greater(size, enough, splat(1), splat(0))
    tile.surveys[index].nonzero, tile.surveys[index].large = lane_sum(nonzero), lane_sum(large)


cdef inline void merge(Survey* total, const Survey* part) noexcept nogil:
    total.largest = max(total.largest, part.largest)
    total.nonzero, total.large = total.nonzero + part.nonzero, total.large + part.large
    total.has_dropped |= part.has_dropped
    total.has_infinite |= part.has_infinite


cdef Survey whole_survey(const FftTile* tile) noexcept nogil:
    cdef Survey total = tile.surveys[0]
    cdef Size index
    for index in range(1, chunk_count(tile.tiling)):
        merge(&total, tile.surveys + index)
    return total


cdef void store_run(const TileResult* result, char* elements, const real* sums, Size place, Size count) noexcept nogil:
    """Up to STORED_RUN outputs, which start at `place` in the tile."""
    cdef real new[STORED_RUN]
    cdef real old[STORED_RUN]
    cdef Format format = result.target.format
    cdef Run run = Run(elements, result.target.strides[5], &old[0], 1, count)
    cdef vec value, marks, half = splat(0.5), first = splat(result.factors[0]), second = splat(result.factors[1])
    cdef Size index, vectors = divide_up(count, LANES)
    if result.adds or result.storing != EVERYWHERE:
        store(old + (vectors - 1) * LANES, half)
        read_run(format, &run)
    for index in range(vectors):
        store(new + index * LANES, load(sums + place + index * LANES) * first * second)
    if result.is_whole:
        round_row(new, count, SATURATE)
    for index in range(vectors):
        value = load(new + index * LANES)
        if result.storing == NOT_FINITE:
            # The sum of the signs equals the count only if every term is an infinity of the same sign.
            marks = load(result.marks + place + index * LANES)
            value = if_greater(absolute(value), marks - half, value * splat(INFINITY), splat(NAN))
            value = if_greater(marks, half, value * splat(1 if result.scale > 0 else -1), load(old + index * LANES))
        elif result.storing == UNMARKED:
            marks = load(result.marks + place + index * LANES)
            value = if_greater(marks, half, load(old + index * LANES), value * splat(result.scale))
        else:
            value = value * splat(result.scale) + (load(old + index * LANES) if result.adds else splat(0))
        store(new + index * LANES, value)
    if not fit_row(new, count, format.kind, result.rounding):
        result.fits[0] = False
    run.row = new
    write_run(format, &run)


cdef void store_task(const void* shared, Size index, Worker* worker) noexcept nogil:
    cdef const TileResult* result = <const TileResult*>shared
    cdef const Size* extent = result.tiling.extent
    cdef const Size* strides = result.target.strides
    cdef Size start = index * CHUNK, stop = start + CHUNK, number, channel, column, last
    cdef bint is_plain = result.storing == EVERYWHERE and result.rounding == KEEP and not (
        result.is_whole or result.adds or result.factors[0] != 1 or result.factors[1] != 1 or result.scale != 1
    )
    cdef const real* sums
    cdef Run run = Run(NULL, strides[5], NULL, 1, 0)
    for number in range(start // extent[2], min(divide_up(stop, extent[2]), result.count[0] * extent[1])):
        last = min(stop - number * extent[2], result.count[2]) if number % extent[1] < result.count[1] else 0
        for channel in range(result.target.shape[2]):
            column, sums = max(start - number * extent[2], 0), result.outputs + channel * result.tiling.step
            while column < last:
                run.elements = result.elements + channel * strides[2] + column * strides[5]
                run.elements += number // extent[1] * strides[3] + number % extent[1] * strides[4]
                run.row = <real*>sums + number * extent[2] + column
                run.count = last - column if is_plain else min(last - column, STORED_RUN)
                fetch_ahead(run.elements, result.target, run.count)
                if is_plain:
                    write_run(result.target.format, &run)
                else:
                    store_run(result, run.elements, sums, number * extent[2] + column, run.count)
                column += run.count


cdef void scatter_tile(
    const FftTile* tile, const Array* kernels, Size group, real* outputs, Size* places, real* row,
) noexcept nogil:
    """Correlate by adding a mirrored kernel for each nonzero element. `places` has room for all of those."""
    cdef const FftTiling* tiling = tile.tiling
    cdef const Size* taps = tiling.taps
    cdef Size width = taps[2], channel, out_channel, number, count, index, start, tap
    cdef Run run = Run(NULL, -kernels.strides[5], row, 1, width)
    cdef const real* elements
    cdef real* sums
    cdef real value
    memset(outputs, 0, kernels.shape[1] * tiling.step * sizeof(real))
    for channel in range(tile.channels):
        elements, count = tile.inputs + channel * tiling.step, 0
        for start in range(2 * tiling.transform.n // LANES):
            if lanes_at_least(splat(0), absolute(load(elements + start * LANES))) != all_lanes():
                for index in range(start * LANES, (start + 1) * LANES):
                    places[count] = index
                    count += elements[index] != 0
        for out_channel in range(kernels.shape[1]):
            for number in range(taps[0] * taps[1]):
                run.elements = kernels.data + group * kernels.strides[0] + out_channel * kernels.strides[1]
                run.elements += channel * kernels.strides[2] + (width - 1) * kernels.strides[5]
                run.elements += number // taps[1] * kernels.strides[3] + number % taps[1] * kernels.strides[4]
                read_run(kernels.format, &run)
                for index in range(count):
                    start = (number // taps[1] * tiling.extent[1] + number % taps[1]) * tiling.extent[2] + width - 1
                    start, value = places[index] - start, elements[places[index]]
                    sums = outputs + out_channel * tiling.step + start
                    for tap in range(max(-start, 0), width):
                        sums[tap] += value * row[tap]

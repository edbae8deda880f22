# Ranks of large windows, at a cost that grows with the footprint's edge and not with its area.
# A tile's keys are sorted once, and each is replaced by its *ordinal*, its place in that order. A window is then a flag
# for each ordinal. As it moves it keeps a count of its flags below a pivot, and counts on from there to its rank.
# Builds on stencil/rows.pxi, stencil/axes.pxi and job.pxi.

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memset

from fastconv._core.parallel cimport Worker, is_stopped
from fastconv._native.base.keys cimport count_bits, flag_bits, key, place_of_bit
from fastconv._native.base.simd cimport LANES, divide_up, whole_vectors
from fastconv._native.base.tensor cimport Size, off_power_of_two
from fastconv.filters.operations cimport NAN_HIGHEST

cdef enum:
    FLAG_BLOCK = 64
    FEWEST_TILE_OUTPUTS = 1024  # or the sort's counters would cost more than its keys
    SHORTEST_TILE = 32
    LONGEST_ROOMY_TILE = 256

ctypedef struct Tile:
    Worker* worker
    key* rows  # of the input
    key* results
    key* sorted[2]
    uint32_t* places[2]
    uint32_t* ordinals
    uint8_t* flags

ctypedef struct Tally:
    uint8_t* flags
    uint32_t pivot, first_nan
    Size below, nans


cdef inline Size tile_side(const StencilAxis* axis, const StencilAxis* other) noexcept:
    """A long tile has less margin to sort, and a short one fewer clear flags to pass."""
    cdef Size roomy = max(min(3 * axis.length, <Size>LONGEST_ROOMY_TILE), axis.length)
    if not other.is_filtered:
        return max(4 * axis.length, <Size>FEWEST_TILE_OUTPUTS)
    return max(roomy, <Size>SHORTEST_TILE)


cdef Size cut_tiles(RankJob* job) noexcept:
    """Return the number of tasks. Each has a tile for every channel, and for every unfiltered row or column."""
    cdef RowSource* source = &job.source
    cdef const StencilAxis* rows = &source.rows
    cdef const StencilAxis* columns = &source.columns
    cdef Size count = source.planes.out_size * batch_size(&job.batch)
    job.strip = even_share(columns.out_size, tile_side(columns, rows) if columns.is_filtered else 64 // sizeof(key), 1)
    job.band = tile_side(rows, columns) if rows.is_filtered else divide_up(FEWEST_TILE_OUTPUTS, job.strip)
    job.band = even_share(rows.out_size, job.band, 1)
    job.strips, job.bands = divide_up(columns.out_size, job.strip), divide_up(rows.out_size, job.band)
    job.tile_height = job.band + rows.length - 1 if rows.is_filtered else 1
    job.tile_width = job.strip + columns.length - 1 if columns.is_filtered else 1
    source.row_step = off_power_of_two(whole_vectors((job.strip + columns.length) * source.channels.size) + LANES)
    return count * job.bands * job.strips


cdef Size lay_out_tile(const RankJob* job, Feed* feed, Tile* tile, Size address) noexcept nogil:
    cdef Size size = job.depth_count * job.tile_height * job.tile_width, step = job.source.row_step
    cdef int index
    tile.rows = <key*>take(&address, job.depth_count * (job.band + job.source.rows.length - 1) * step, sizeof(key))
    tile.results = <key*>take(&address, job.band * step, sizeof(key))
    for index in range(2):
        tile.sorted[index] = <key*>take(&address, size, sizeof(key))
        tile.places[index] = <uint32_t*>take(&address, size, sizeof(uint32_t))
    tile.ordinals = <uint32_t*>take(&address, size, sizeof(uint32_t))
    tile.flags = <uint8_t*>take(&address, size + FLAG_BLOCK, 1)
    return lay_out_feed(job, feed, address)


cdef bint sort_tile(Tile* tile, Size count) noexcept nogil:
    """Sort the first keys with their places, a byte at a time, and set the ordinals. False if the loop was stopped."""
    cdef uint32_t starts[8][256]
    cdef uint32_t* start
    cdef uint32_t total, target
    cdef key* source = tile.sorted[0]
    cdef key* sorted = tile.sorted[1]
    cdef uint32_t* places = tile.places[0]
    cdef uint32_t* sorted_places = tile.places[1]
    cdef uint32_t* ordinals = tile.ordinals
    cdef key value
    cdef Size index
    cdef int digit
    memset(starts, 0, sizeof(key) * sizeof(starts[0]))
    for index in range(count):
        value = source[index]
        for digit in range(<int>sizeof(key)):
            starts[digit][<uint8_t>(value >> 8 * digit)] += 1
    for digit in range(<int>sizeof(key)):
        if is_stopped(tile.worker, count):
            return False
        start, total = starts[digit], 0
        if start[<uint8_t>(source[0] >> 8 * digit)] == count:
            continue
        for index in range(256):
            start[index], total = total, total + start[index]
        for index in range(count):
            value = source[index]
            target = start[<uint8_t>(value >> 8 * digit)]
            start[<uint8_t>(value >> 8 * digit)] = target + 1
            sorted[target], sorted_places[target] = value, places[index]
        source, sorted, places, sorted_places = sorted, source, sorted_places, places
    for index in range(count):
        ordinals[places[index]] = <uint32_t>index
    tile.sorted[0], tile.sorted[1] = source, sorted
    return True


cdef inline void flag(Tally* tally, uint32_t ordinal, int change, bint has_nan) noexcept nogil:
    tally.flags[ordinal] = 255 if change > 0 else 0
    tally.below += change * <Size>(ordinal < tally.pivot)
    if has_nan:
        tally.nans += change * <Size>(ordinal >= tally.first_nan)


cdef inline void move_window(
    Tally* tally, const uint32_t* corner, const Edges* edges, Size step, bint has_nan
) noexcept nogil:
    """From `corner` to `corner + step`."""
    cdef const int64_t* leaving = edges.firsts if step > 0 else edges.lasts
    cdef const int64_t* entering = edges.lasts if step > 0 else edges.firsts
    cdef const uint32_t* next_corner = corner + step
    cdef Size index
    for index in range(edges.count):
        flag(tally, corner[leaving[index]], -1, has_nan)
        flag(tally, next_corner[entering[index]], 1, has_nan)


cdef inline Size ordinal_of(Tally* tally, Size rank) noexcept nogil:
    cdef uint64_t bits
    while tally.below > rank:
        tally.pivot -= FLAG_BLOCK
        tally.below -= count_bits(flag_bits(tally.flags + tally.pivot))
    while True:
        bits = flag_bits(tally.flags + tally.pivot)
        if tally.below + count_bits(bits) > rank:
            return tally.pivot + place_of_bit(bits, <int>(rank - tally.below))
        tally.below += count_bits(bits)
        tally.pivot += FLAG_BLOCK


cdef inline void walk_tile(
    const RankJob* job, const Tile* tile, key* result, Size height, Size width, Size first_nan, bint has_nan
) noexcept nogil:
    """Go to and fro along the axis on which fewer elements change, so that the window only ever moves by one."""
    cdef Tally tally = Tally(tile.flags, 0, <uint32_t>first_nan, 0, 0)
    cdef const uint32_t* corner = tile.ordinals
    cdef const key* sorted = tile.sorted[0]
    cdef Edges along = job.across, aside = job.down
    cdef Size length = width, lines = height, step = 1, side_step = job.tile_width, index, line
    cdef Size out_step = job.source.channels.size, out_side_step = job.source.row_step
    if width == 1 or (height > 1 and aside.count < along.count):
        along, aside, length, lines = aside, along, lines, length
        step, side_step, out_step, out_side_step = side_step, step, out_side_step, out_step
    for index in range(job.count):
        flag(&tally, corner[job.offsets[index]], 1, has_nan)
    for line in range(lines):
        if is_stopped(tile.worker, length * along.count):
            return
        if line:
            move_window(&tally, corner, &aside, side_step, has_nan)
            corner, result, step, out_step = corner + side_step, result + out_side_step, -step, -out_step
        for index in range(length):
            if index:
                move_window(&tally, corner, &along, step, has_nan)
                corner, result = corner + step, result + out_step
            result[0] = sorted[ordinal_of(&tally, job.ranks[tally.nans])]


cdef inline Size scattering_step(Size count) noexcept nogil:
    """A step round a circle of `count` that visits every place, and spreads each run of them evenly."""
    cdef Size step = <Size>(0.618034 * count), divisor = 0, rest
    while divisor != 1:
        step += 1
        divisor, rest = count, step
        while rest:
            divisor, rest = rest, divisor % rest
    return step


cdef void rank_tile(const RankJob* job, Tile* tile, Size offset, Size height, Size width) noexcept nogil:
    """Fill `height` by `width` results, from `offset` on in the rows of the input and of the results."""
    cdef const RowSource* source = &job.source
    cdef Size count = job.depth_count * (height + source.rows.length - 1) * (width + source.columns.length - 1)
    cdef Size depth, row, column, channels = source.channels.size, place
    # Equal keys are scattered. Left in their order, they would put long runs of clear flags between two values.
    cdef Size slot = 0, step = scattering_step(count)
    cdef const key* elements
    cdef key* keys = tile.sorted[0]
    cdef uint32_t* places = tile.places[0]
    for depth in range(job.depth_count):
        for row in range(height + source.rows.length - 1):
            elements = tile.rows + offset + (depth * (job.band + source.rows.length - 1) + row) * source.row_step
            place = (depth * job.tile_height + row) * job.tile_width
            for column in range(width + source.columns.length - 1):
                keys[slot], places[slot] = elements[column * channels], <uint32_t>(place + column)
                slot += step - (count if slot + step >= count else 0)
    if not sort_tile(tile, count):
        return
    memset(tile.flags, 0, count + FLAG_BLOCK)
    cdef Size first_nan = count
    while job.encoding == NAN_HIGHEST and first_nan and tile.sorted[0][first_nan - 1] == <key>-1:
        first_nan -= 1
    if first_nan < count:
        walk_tile(job, tile, tile.results + offset, height, width, first_nan, True)
    else:
        walk_tile(job, tile, tile.results + offset, height, width, first_nan, False)


cdef void ordinal_task(const void* shared, Size index, Worker* worker) noexcept nogil:
    cdef const RankJob* job = <const RankJob*>shared
    cdef const RowSource* source = &job.source
    cdef RankTask task
    cdef Tile tile
    cdef Size depth, row, element, step = source.row_step
    locate_task(job, index, &task)
    lay_out_tile(job, &task.feed, &tile, <Size>worker.scratch)
    tile.worker = worker
    open_columns(&task.feed, task.first, task.stop, False)
    for depth in range(job.depth_count):
        for row in range(task.height + source.rows.length - 1):
            fetch_keys(&task, depth, row, tile.rows + (depth * (job.band + source.rows.length - 1) + row) * step)
    cdef Size pixels = task.stop - task.first, height = task.height if source.rows.is_filtered else 1
    cdef Size width = pixels if source.columns.is_filtered else 1
    for row in range(task.height // height):
        for element in range(pixels // width * source.channels.size):
            rank_tile(job, &tile, row * step + element, height, width)
            if is_stopped(worker, 0):
                return
    task.out += task.first * source.columns.out_stride
    for row in range(task.height):
        write_keys(job, tile.results + row * step, task.out + row * source.rows.out_stride, pixels)

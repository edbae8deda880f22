# Plans for Winograd: a tile for each axis, within the accuracy promise, and how the weights are transformed.

cdef Size MOST_INPUT_BYTES = 9 << 19  # of transformed tiles in a block
cdef Size FEWEST_BLOCK_TILES = 4, MANY_POINTS = 64  # tiles of so many points get half of those bytes
# Tiles in a block, if the transformed weights stay in the cache, just fit it, or stream through it.
cdef Size RESIDENT_TILES = 24, CROWDED_TILES = 48, STREAMING_TILES = 128
cdef Size FEWEST_SHARED_TILES = 12  # in a block that is cut only to give threads a task
cdef Size LONGEST_CHUNK = 128, SHORTEST_CHUNK = 32
cdef double HIDING_SHARE = 0.7  # of the products' time, in which weights arrive from memory
cdef double SHARED_BYTES = 16 * FITTED_CACHE_BYTES  # of weights that stay in the shared cache from call to call
cdef double PLAIN_POINTS = 6  # an axis of more costs more for each point
# A weight gradient's sums in a task, as shares of the cache, and its blocks if they take under or over the first.
cdef double SMALL_SUMS_SHARE = 0.6, MOST_SUMS_SHARE = 1.2
cdef Size SMALL_GRADIENT_TILES = 32, LARGE_GRADIENT_TILES = 64, FEWEST_GRADIENT_TILES = 16
cdef double BLOCK_SHARE = 0.7  # of the additions that accuracy allows
cdef double PRODUCTS_PER_FINISH = 16  # that repay a partition's output transform

# The error is about growth * sqrt(additions + TRANSFORM_ADDITIONS) roundings of the largest result. So many make half
# the promised bound. The largest of few results may be small by chance, so they get a share of it.
cdef double FLOAT32_ROUNDINGS = 205, FLOAT64_ROUNDINGS = 1000, TRANSFORM_ADDITIONS = 8
cdef double FEW_RESULTS = 4096, FEW_RESULTS_SHARE = 0.6

# On int16 the error is about growth * sqrt(channels under one scale) * 1e-5 of the largest result.
cdef double ROUNDED_ERRORS = 105
cdef double TILED_ROUNDING_MARGIN = 0.16  # a layer of few channels then waits for memory, which the cycles leave out

cdef enum:
    FORMS = 12, MOST_AXIS_TILES = 4

# A tile's outputs and taps along one axis, and how much it multiplies the rounding error, measured on Gaussian data.
cdef Size[FORMS] FORM_OUTPUTS = [2, 3, 2, 3, 4, 5, 2, 3, 4, 5, 6, 7]
cdef Size[FORMS] FORM_TAPS = [3, 2, 5, 4, 3, 2, 7, 6, 5, 4, 3, 2]
cdef double[FORMS] GROWTH = [1.5, 1.4, 2.1, 2.4, 3.0, 3.4, 4.8, 4.7, 5.5, 5.3, 6.5, 7.0]

ctypedef struct Tile:
    Size outputs, taps, points, segments, count, spacing
    double growth

# A tile for each axis.
ctypedef struct Tiling:
    Size outputs[AXES]
    Size taps[AXES]
    Size points, segments, count
    Size row, multiple  # tiles along a row, and how many of them must stay in one block
    double growth, sweeps  # over a tile's points, in a transform
    bint has_8  # points along an axis


cdef Size greatest_divisor(Size left, Size right):
    return greatest_divisor(right, left % right) if right else left


cdef double growth_of(Size outputs, Size taps):
    cdef int form
    for form in range(FORMS):
        if FORM_OUTPUTS[form] == outputs and FORM_TAPS[form] == taps:
            return GROWTH[form]
    return 1


cdef double multiplications(const Tile* tile):
    return <double>tile.points * tile.segments * tile.count


cdef int list_tiles(const Axis* axis, bint gradient, Size only_outputs, Size only_taps, Tile* tiles):
    """The plain sum, and for each number of points the tile that needs the fewest multiplications along an axis."""
    cdef Size unit = greatest_divisor(axis.stride, axis.dilation)
    cdef Size spacing = axis.dilation // unit, tap_spacing = axis.stride // unit, width
    cdef Tile ranked[FORMS]
    cdef Tile tile
    cdef int form, place, fitting = 0, count = axis.kernel < MOST_REACH
    tiles[0] = Tile(1, 1, 1, axis.kernel, axis.output, 1, 1)
    if only_outputs:
        count = only_outputs == 1
    for form in range(FORMS):
        if only_outputs and not (FORM_OUTPUTS[form] == only_outputs and FORM_TAPS[form] == only_taps):
            continue
        tile = Tile(FORM_OUTPUTS[form], FORM_TAPS[form], FORM_OUTPUTS[form] + FORM_TAPS[form] - 1, 0, 0, spacing, 0)
        if tile.taps > divide_up(axis.kernel, tap_spacing) or axis.kernel + tile.points * tap_spacing > MOST_REACH:
            continue
        # A weight gradient exchanges the roles of taps and outputs.
        tile.growth = growth_of(tile.taps, tile.outputs) if gradient else GROWTH[form]
        width = tile.taps * tap_spacing
        tile.segments = axis.kernel // width * tap_spacing + min(axis.kernel % width, tap_spacing)
        width = tile.outputs * spacing
        tile.count = axis.output // width * spacing + min(axis.output % width, spacing)
        place, fitting = fitting, fitting + 1
        while place and multiplications(&ranked[place - 1]) > multiplications(&tile):
            ranked[place], place = ranked[place - 1], place - 1
        ranked[place] = tile
    for form in range(fitting - 1, -1, -1):
        place = 0
        while place < count and tiles[place].points != ranked[form].points:
            place += 1
        tiles[place], count = ranked[form], max(count, place + 1)
    return count


cdef bint combine(const Problem* problem, const Tile** tiles, Tiling* tiling):
    """False if the kernels cannot run this tiling, or if its smallest block would be too large."""
    cdef bint has_4 = False, has_8 = False
    cdef int axis
    # Tiles whose outputs alternate along the row stay in one block.
    tiling.multiple = tiles[X].spacing if tiles[X].spacing <= MOST_INTERLEAVED else 1
    tiling.row = divide_up(tiles[X].count, tiling.multiple) * tiling.multiple
    tiling.points, tiling.segments, tiling.count, tiling.growth, tiling.sweeps = 1, 1, 1, 1, 0
    for axis in range(AXES):
        tiling.outputs[axis], tiling.taps[axis] = tiles[axis].outputs, tiles[axis].taps
        tiling.points *= tiles[axis].points
        tiling.segments *= tiles[axis].segments
        tiling.count *= tiling.row if axis == X else tiles[axis].count
        tiling.growth *= tiles[axis].growth
        tiling.sweeps += max(tiles[axis].points / PLAIN_POINTS, 1) if tiles[axis].points > 1 else 0
        has_4, has_8 = has_4 or tiles[axis].points == 4, has_8 or tiles[axis].points == 8
    tiling.sweeps, tiling.has_8 = tiling.sweeps * tiling.points, has_8
    return (
        1 < tiling.points <= MOST_POINTS and tiling.segments <= MOST_SEGMENTS and not (has_4 and has_8)
        and tiling.points * tiling.segments * problem.inputs * problem.itemsize * FEWEST_BLOCK_TILES <= MOST_INPUT_BYTES
    )


cdef double most_additions(const Problem* problem, const Tiling* tiling, double results):
    """How many additions in a row a product's sums can take."""
    cdef double roundings = FLOAT32_ROUNDINGS if problem.itemsize == 4 else FLOAT64_ROUNDINGS
    roundings = roundings * (1 if results >= FEW_RESULTS else FEW_RESULTS_SHARE) / tiling.growth
    return roundings * roundings - TRANSFORM_ADDITIONS


cdef double transforming(const Problem* problem, const Tiling* tiling, double per_point, Size channels):
    """The cycles for one tile."""
    cdef const Costs* costs = &problem.machine.costs
    cdef double cycles = per_point * tiling.sweeps * vectors_of(problem, channels)
    return cycles + costs.winograd_point * tiling.points + costs.winograd_tile


cdef Size block_of(const Problem* problem, const Tiling* tiling, double wanted, Size channels, Size threads=2):
    """About so many tiles, whose inputs and outputs have so many channels in all."""
    cdef Size fitting = MOST_INPUT_BYTES // (tiling.points * channels * problem.itemsize)
    cdef Size most = min(<Size>wanted, fitting // 2 if tiling.points >= MANY_POINTS else fitting)
    # Whole rows of tiles are read in long runs; otherwise whole register tiles matter most.
    cdef Size rows = problem.machine.tile_rows, multiple = tiling.row
    if multiple > most:
        multiple = rows * tiling.multiple // greatest_divisor(rows, tiling.multiple)
    if not multiple <= most < tiling.count / (TASKS_PER_THREAD * max(threads, 2)):
        multiple = tiling.multiple
    return even_split(tiling.count, most, multiple)


cdef Size tiles_for_cache(double weight_bytes, Size cache_bytes):
    if weight_bytes < RESIDENT_SHARE * cache_bytes:
        return RESIDENT_TILES
    return CROWDED_TILES if weight_bytes < cache_bytes else STREAMING_TILES


cdef Size chunk_of(const Problem* problem, const Tiling* tiling, bint rounds):
    """The most input channels in one product that keep the accuracy, or 0."""
    cdef double additions = most_additions(problem, tiling, output_elements(problem))
    cdef Size longest = LONGEST_CHUNK, chunk
    while longest >= SHORTEST_CHUNK:
        if rounds:
            chunk = rounded_chunk(problem, max(longest // tiling.segments, SHORTEST_CHUNK))
            if tiling.growth * tiling.growth * chunk <= ROUNDED_ERRORS * ROUNDED_ERRORS:
                return chunk
        else:
            chunk = even_split(problem.inputs, longest // tiling.segments)
            if chunk * tiling.segments + problem.inputs / chunk <= additions:
                return chunk
        longest //= 2
    return 0


cdef Candidate plan_tiling(const Problem* problem, const Tiling* tiling, const Candidate* like, bint rounds):
    cdef const Costs* costs = &problem.machine.costs
    cdef Size panel = panel_of(problem, problem.columns), depth = problem.inputs * tiling.segments
    cdef Size panels = divide_up(problem.columns, panel), vectors = vectors_of(problem, problem.columns)
    cdef Candidate found = candidate(INFINITY, WINOGRAD, PACKED if problem.reused else RAW, panel, 0)
    found.rounds, found.chunk = rounds, chunk_of(problem, tiling, rounds)
    if not found.chunk:
        return found
    cdef double cycles = multiplying(&problem.machine, tiling.count, vectors, found.chunk * tiling.segments)
    if rounds:
        cycles = tiling.segments * multiplying_pairs(&problem.machine, tiling.count, vectors, found.chunk)
    cycles = cycles * tiling.points * divide_up(problem.inputs, found.chunk) * costs.winograd_product
    cdef double hidden = HIDING_SHARE * cycles
    cycles += <double>tiling.count * tiling.segments * transforming(problem, tiling, costs.spread, problem.inputs)
    cycles += <double>tiling.count * panels * transforming(problem, tiling, costs.gather, panel)

    cdef double weight_vectors = tiling.points * depth * vectors, rounding = 0
    if rounds:
        cycles += costs.round_row * tiling.count * tiling.points * tiling.segments * (
            vectors_of(problem, problem.inputs) + 2 * divide_up(problem.inputs, found.chunk)
        )
        cycles += balancing(problem) / problem.groups
        rounding, weight_vectors = costs.round_column * weight_vectors, weight_vectors / 2
    cdef double weight_bytes = weight_vectors * problem.lanes * problem.itemsize * problem.groups
    cdef double preparing = costs.evaluate * depth * vectors * tiling.sweeps
    preparing *= 1 if max(tiling.taps[1], tiling.taps[2], tiling.taps[X]) <= 3 else 2  # for longer polynomials
    preparing += rounding + problem.inputs * problem.taps * vectors * (
        costs.fetch * problem.uncached if problem.reused else packing(problem)
    )
    # The cycles choose the tile, so they assume the same cache on every CPU.
    cdef Size wanted = tiles_for_cache(weight_bytes, FITTED_CACHE_BYTES)
    cdef Size blocks = divide_up(tiling.count, block_of(problem, tiling, wanted, depth + panel))
    cdef double reading = 0 if wanted == RESIDENT_TILES else weight_vectors * blocks * costs.reread
    # Small weights are transformed once by each thread, and large ones again for each block, a chunk at a time.
    found.keeps = weight_bytes <= KEPT_BYTES and blocks > 2
    cdef double shared = preparing + reading + costs.share * weight_vectors
    preparing = preparing * (2 if found.keeps else blocks) + reading
    if problem.uncached:
        reading += max(weight_vectors * costs.fetch - hidden, weight_vectors * costs.unhidden_fetch)
    elif weight_bytes > KEPT_BYTES:
        # The products of few tiles are too short to hide their weights' way from the shared cache, or from memory.
        reading += max(weight_vectors * (costs.fetch if weight_bytes > SHARED_BYTES else costs.stream) - hidden, 0)
    if like.stage == TRANSFORMED if like else problem.reused and reading < preparing:
        found.stage, preparing, found.keeps = TRANSFORMED, reading, False
    elif rounds and not problem.reused and shared < preparing:
        # Rounded weights take longer to make and less to read, so the threads may share the work.
        found.stage, preparing, found.keeps = TRANSFORMED, shared, False
    found.cycles = (cycles + preparing) * problem.groups
    found.block = tiles_for_cache(weight_bytes, problem.machine.cache_bytes)
    return found


cdef Candidate plan_precision(const Problem* problem, const Tiling* tiling, const Candidate* like):
    cdef Candidate rounded, found = plan_tiling(problem, tiling, like, like and like.rounds)
    # Even along one axis, tiles of 8 points would err several times as much as direct sums.
    if like or tiling.has_8 or not problem.may_round:
        return found
    rounded = plan_tiling(problem, tiling, NULL, True)
    return rounded if rounded.cycles < (1 - TILED_ROUNDING_MARGIN) * found.cycles else found


cdef void cut_into_blocks(const Problem* problem, const Tiling* tiling, Candidate* found):
    """Few tasks must come out even among the threads. Cutting between panels repeats the inputs' transform."""
    cdef Size channels = problem.inputs * tiling.segments + found.panel, threads = problem.threads
    cdef Size per_block = problem.groups * divide_up(problem.columns, found.panel), wanted = found.block
    cdef Size blocks = divide_up(tiling.count, block_of(problem, tiling, wanted, channels))
    if threads > 2 and (found.keeps or found.stage == TRANSFORMED):
        # More blocks cost little where the weights are not transformed again for each.
        blocks = max(blocks, min(divide_up(2 * threads, per_block), tiling.count // FEWEST_SHARED_TILES))
    if problem.uncached and found.stage == TRANSFORMED and tiling.count >= RESIDENT_TILES * threads:
        # In a network, a thread that keeps to its tiles finds its input in its own cache.
        blocks = divide_up(blocks, threads) * threads
    if threads > 1:
        while blocks * per_block < 2 * TASKS_PER_THREAD * threads and blocks * per_block % threads:
            blocks += 1
        blocks += 1 < blocks < TASKS_PER_THREAD * threads and blocks % threads == threads - 1
        wanted = max(divide_up(tiling.count, blocks * tiling.multiple) * tiling.multiple, FEWEST_BLOCK_TILES)
    found.block = block_of(problem, tiling, wanted, channels, threads)


cdef Candidate plan_tiled_gradient(const Problem* problem, const Tiling* tiling):
    """Its blocks fix the order of the sum, so they are made for the same cache on every CPU."""
    cdef const Costs* costs = &problem.machine.costs
    cdef Size panel = panel_of(problem, problem.outputs)
    cdef Size per_input = tiling.points * tiling.segments * panel * problem.itemsize
    cdef Size most = <Size>max(MOST_SUMS_SHARE * FITTED_CACHE_BYTES / per_input, 1)
    cdef Size multiple = problem.lanes if most >= problem.lanes else 1
    cdef Size chunk = min(even_split(problem.inputs, most, multiple), problem.inputs)
    cdef Size depth = chunk * tiling.segments
    cdef Size tasks = problem.groups * divide_up(problem.outputs, panel) * divide_up(problem.inputs, chunk)
    cdef Candidate found = candidate(INFINITY, WINOGRAD, RAW, panel, chunk)
    cdef double additions = most_additions(problem, tiling, gradient_bytes(problem) // problem.itemsize)
    cdef bint is_small = chunk * per_input < SMALL_SUMS_SHARE * FITTED_CACHE_BYTES
    cdef double wanted = SMALL_GRADIENT_TILES if is_small else LARGE_GRADIENT_TILES
    wanted = min(wanted, max(BLOCK_SHARE * additions, FEWEST_GRADIENT_TILES))
    found.block = block_of(problem, tiling, wanted, depth + panel)
    cdef Size blocks = divide_up(tiling.count, found.block), vectors = vectors_of(problem, panel)
    cdef double per_block = tiling.points * multiplying(&problem.machine, depth, vectors, tiling.count // blocks)
    cdef double per_tile = tiling.segments * transforming(problem, tiling, costs.spread, chunk)
    per_tile += transforming(problem, tiling, costs.spread, panel)
    cdef double cycles = tasks * (blocks * per_block * costs.winograd_product + tiling.count * per_tile)
    cdef double finishing = tasks * depth * transforming(problem, tiling, costs.gather, panel)
    cdef Size pieces = <Size>min(blocks, max(cycles / finishing / PRODUCTS_PER_FINISH, 2))
    found.partitions = partitions_for(problem, cycles, pieces, tasks)
    if found.block + blocks / found.partitions + found.partitions <= additions:
        found.cycles = cycles + (finishing * found.partitions + unpacking(problem))
        found.chunk = chunk_for_threads(problem, chunk, tasks * found.partitions)
    return found


cdef Candidate plan_winograd(const Problem* problem, bint gradient, const Candidate* like):
    """The cheapest accurate tiling, or that of a plan that it should be `like`. Its cycles may be infinite."""
    cdef Tile tiles[AXES][MOST_AXIS_TILES]
    cdef const Tile* chosen[AXES]
    cdef int counts[AXES]
    cdef int axis, combination, rest
    cdef Tiling tiling, best_tiling
    cdef Candidate found, best = candidate(INFINITY, WINOGRAD, RAW, 0, 0)
    for axis in range(AXES):
        counts[axis] = list_tiles(
            &problem.axes[axis], gradient, like.tile_outputs[axis] if like else 0, like.tile_taps[axis] if like else 0,
            tiles[axis],
        )
    for combination in range(counts[0] * counts[1] * counts[2] * counts[X]):
        rest = combination
        for axis in range(X, -1, -1):
            chosen[axis], rest = &tiles[axis][rest % counts[axis]], rest // counts[axis]
        if combine(problem, chosen, &tiling):
            found = plan_tiled_gradient(problem, &tiling) if gradient else plan_precision(problem, &tiling, like)
            if found.cycles < best.cycles:
                best, best_tiling = found, tiling
                best.tile_outputs, best.tile_taps = tiling.outputs, tiling.taps
    if best.cycles < INFINITY and not gradient:
        cut_into_blocks(problem, &best_tiling, &best)
    return best

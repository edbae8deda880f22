# Plans for direct sums: vectors of output channels, of pixels along a row, or of whole narrow groups.

cdef double TASK_CYCLES = 40_000  # repays what a task spends on setting up
cdef double PATCH_SHARE = 0.25  # of the cache
cdef double SHRINKING = 0.7  # of a box whose patch is too large
# Fewer positions make poor products, which is worse than a patch that outgrows its share by this factor.
cdef Size FEWEST_POSITIONS = 24, MOST_OVERGROWTH = 8
cdef Size FEWEST_PATCH_WINDOWS = 4
cdef Size TYPICAL_POSITIONS = 160  # in a box, for the estimate of how much patches overlap
# Channel vectors. Weights that take more than a share of the cache stream through it once per box.
cdef double STREAMING_SHARE = 0.5
cdef Size CHANNEL_POSITIONS = 120, STREAMING_POSITIONS = 400, MOST_CHANNEL_POSITIONS = 1024  # in a box
cdef Size FEWEST_OWN_POSITIONS = 18  # for a thread that keeps to the same ones in every layer
cdef Size MOST_REPACKING_BOXES = 4
cdef Size REDO_ROWS = 4, REDO_WIDTH = 16, REDO_LENGTH = 48
# Pixel vectors.
cdef Size PIXEL_POSITIONS = 256, FEWEST_PIXEL_POSITIONS = 64, MOST_PIXEL_PANEL = 96
cdef Size MOST_JOINED_VECTORS = 4  # in a row that joins others
cdef Size STAGED_PER_CACHE = 16  # bytes of cache for each output in a box
cdef double PIXELS_LOADED_PER_CYCLE = 4, ELEMENTS_TRANSPOSED_PER_CYCLE = 2
# Group vectors.
cdef Size GROUP_POSITIONS = 256, FEWEST_GROUP_POSITIONS = 16, MOST_GROUP_POSITIONS = 2048, MOST_GROUP_TAPS = 4096
cdef Size BAND_BYTES = 4096, FEWEST_BAND_ROWS = 8, FEWEST_BAND_POSITIONS = 64, MOST_OWN_BAND_POSITIONS = 768
cdef Size MOST_SPACING = 32
cdef Size FEW_VECTORS = 4, MANY_VECTORS = 16, MOST_PIXEL_VECTORS = 32  # in a task
cdef Size TINY_PLANE = 64, SMALL_PLANE = 256, SMALL_WINDOW = 25
# Rounding to int16.
cdef double ROUNDING_MARGIN = 0.07  # real numbers are more accurate, so they win where it is close
cdef Size MOST_ROUNDED_BYTES = 640 << 10  # of weights that are rounded together
# Weight gradients.
cdef double PIXEL_GRADIENT_HANDICAP = 1.5
cdef Size PIXEL_GRADIENT_PANEL = 16, PIXEL_GRADIENT_POSITIONS = 2048, FEWEST_GROUP_GRADIENT_BOXES = 8
cdef Size MOST_GRADIENT_ROWS = 640, MOST_GRADIENT_CHUNK = 256, FEW_GRADIENT_ROWS = 64, GRADIENT_POSITIONS = 128
cdef Size SQUARE_GRADIENT_BYTES = 768  # of input channels, and of output channels

# The cycles of each kind of vectors.
ctypedef struct Estimates:
    double channels, pixels, groups
    bint joins_rows


cdef double patch_positions(const Problem* problem, const Size* box, bint unfold=False):
    """How many input positions a box's patch holds, at most."""
    cdef double positions = 1
    cdef Size unfolded
    cdef int axis
    for axis in range(AXES):
        unfolded = box[axis] * problem.axes[axis].kernel
        positions *= unfolded if unfold else min(unfolded, span(&problem.axes[axis], box[axis]))
    return positions


cdef void box_within(const Problem* problem, double positions, double most_in_patch, Size multiple, Candidate* found):
    cdef double most
    while True:
        fit_box(problem.size, positions, found.box, multiple)
        most = most_in_patch * (MOST_OVERGROWTH if positions <= FEWEST_POSITIONS else 1)
        most = max(most, FEWEST_PATCH_WINDOWS * problem.taps)
        if positions <= 1 or patch_positions(problem, found.box, found.unfold) <= most:
            return
        positions = SHRINKING * min(positions, volume(found.box))


cdef double shared_positions(const Problem* problem, Size tasks_per_box):
    """The most positions in a box that leaves every thread several tasks."""
    cdef Size wanted = TASKS_PER_THREAD * problem.threads if problem.threads > 1 else 1
    return problem.positions / divide_up(wanted, tasks_per_box)


cdef Size direct_chunk(const Problem* problem):
    return even_split(problem.inputs, MOST_DEPTH // problem.taps)


cdef Size groups_per_vector(const Problem* problem):
    return problem.lanes // max(problem.inputs, problem.outputs)


cdef double row_cycles(const Problem* problem, Size columns):
    cdef const Machine* machine = &problem.machine
    cdef double cycles = multiplying(
        machine, problem.columns, vectors_of(problem, columns), problem.inputs * problem.taps
    )
    return machine.costs.pixel_product * cycles + machine.costs.row


cdef double pixel_cycles(const Problem* problem, bint may_join, bint* joins_rows):
    cdef const Axis* along = &problem.axes[X]
    # Without a window or a stride, all of a plane is one row.
    cdef Size width = problem.positions // problem.size[0] if problem.is_pointwise else along.output, rows
    cdef double cycles = row_cycles(problem, width) / width, joined
    joins_rows[0] = False
    may_join &= problem.axes[2].stride == along.stride == 1 and not problem.is_pointwise
    if may_join and width <= MOST_JOINED_VECTORS * problem.lanes:
        rows = min(problem.size[2], PIXEL_POSITIONS // width)
        joined = row_cycles(problem, (rows - 1) * span(along, width) + width) / (rows * width)
        joined += problem.columns * 2 * (vectors_of(problem, width) + 1) / width  # a load and a store, to drop the gaps
        cycles, joins_rows[0] = min(cycles, joined), joined < cycles and rows > 1
    cycles = problem.positions * (cycles + problem.inputs * along.stride / PIXELS_LOADED_PER_CYCLE)
    return problem.groups * (cycles + problem.machine.costs.task)


cdef Estimates estimate(const Problem* problem, bint unfold, bint gradient):
    cdef const Costs* costs = &problem.machine.costs
    cdef const Axis* axes = problem.axes
    cdef Size depth = problem.inputs * problem.taps, vectors
    cdef double positions = problem.positions, padded, per_vector
    cdef Estimates found = Estimates(0, 0, INFINITY, False)
    found.channels = multiplying(&problem.machine, problem.positions, vectors_of(problem, problem.columns), depth)
    found.channels = problem.groups * (found.channels + costs.position * positions + costs.task)
    found.pixels = pixel_cycles(problem, not (unfold or gradient), &found.joins_rows)
    if min(groups_per_vector(problem), problem.groups) < 2:
        return found
    if problem.columns == problem.outputs and problem.taps <= MOST_GROUP_TAPS:
        # These two add in different orders, so one choice serves both memory orders, of which one needs transposes.
        found.pixels += positions * problem.groups * (problem.inputs + problem.columns) / ELEMENTS_TRANSPOSED_PER_CYCLE
        padded = positions / problem.size[X] * divide_up(problem.size[X], STRIP) * STRIP
        # Without neighbouring taps to share it, each pixel of a narrow group is loaded and permuted for one product.
        per_vector = (costs.permuted_tap if axes[X].kernel == 1 < problem.inputs else costs.group_tap) * depth
        per_vector += costs.group_store
        per_vector += costs.group_load * axes[1].stride * axes[2].stride * axes[X].stride
        vectors = divide_up(problem.groups, groups_per_vector(problem))
        found.groups = INFINITY if unfold else padded * vectors * per_vector + costs.task
    return found


cdef double moving(const Problem* problem):
    """The cycles of loads and stores. The patches of small boxes overlap, above all in 3-D or with a dilation."""
    cdef const Costs* costs = &problem.machine.costs
    cdef Size box[AXES]
    fit_box(problem.size, TYPICAL_POSITIONS, box)
    cdef double channels = problem.groups * problem.inputs
    cdef double in_patches = problem.positions / volume(box) * patch_positions(problem, box) * channels
    cdef double loaded = max(problem.input_positions * channels, in_patches / 2)
    return (costs.load * loaded + costs.store * output_elements(problem)) / problem.lanes


cdef Size rounded_direct_chunk(const Problem* problem):
    cdef Size most = MOST_ROUNDED_BYTES // (PANEL_BYTES * problem.taps)
    return rounded_chunk(problem, max(min(most, 2 * MOST_DEPTH), 2 * problem.lanes))


cdef double rounding_gain(const Problem* problem):
    """The cycles that channel vectors save at each position by rounding, and that the transposes may cost."""
    cdef const Machine* machine = &problem.machine
    cdef Size chunk = rounded_direct_chunk(problem), vectors = vectors_of(problem, problem.columns)
    cdef Size rows = machine.tile_rows
    cdef double products = problem.taps * problem.inputs / chunk, pixels = 1
    cdef double gain = multiplying(machine, rows, vectors, problem.inputs * problem.taps)
    cdef int axis
    gain = (gain - products * multiplying_pairs(machine, rows, vectors, chunk)) / rows
    for axis in range(AXES):
        pixels *= min(problem.axes[axis].stride + 0.25, problem.axes[axis].kernel)
    cdef double per_vector = machine.costs.round_row + machine.costs.transpose * (not problem.channels_last)
    return problem.groups * (gain - pixels * per_vector * (vectors_of(problem, problem.inputs) + 2))


cdef Candidate plan_direct(const Problem* problem, bint unfold):
    cdef const Costs* costs = &problem.machine.costs
    cdef Estimates estimates = estimate(problem, unfold, False)
    cdef double cycles = min(estimates.channels, estimates.pixels)
    if estimates.groups < cycles:
        return plan_group_bands(problem, estimates.groups)
    cdef double vectors = problem.groups * problem.inputs * problem.taps * vectors_of(problem, problem.columns)
    cdef double preparing = vectors * (costs.unhidden_fetch * problem.uncached if problem.reused else packing(problem))
    cycles += preparing
    cdef Candidate found = candidate(cycles + moving(problem), CHANNEL_VECTORS, PACKED, 0, direct_chunk(problem))
    found.unfold = unfold
    # Channel and pixel vectors add in the same order, so the memory order may pick between them.
    cdef double moved = problem.groups * (problem.columns + problem.inputs * problem.channels_last)
    cdef double transposing = costs.transpose * moved * problem.positions / problem.lanes
    cdef double pixels = estimates.pixels + (transposing if problem.channels_last else -transposing), gain = 0
    cdef bint skips_zeros = problem.positions == 1 and problem.finite
    if problem.may_round and not (unfold or skips_zeros):
        gain = rounding_gain(problem) * problem.positions
        gain -= -preparing / 2 if problem.reused else vectors * costs.round_column + balancing(problem)
    if gain > ROUNDING_MARGIN * estimates.channels and estimates.channels - gain < pixels:
        found.cycles += estimates.channels - min(estimates.channels, estimates.pixels) - gain
        found.rounds, found.chunk = True, rounded_direct_chunk(problem)
        cut_for_channels(problem, vectors * problem.lanes * problem.itemsize / 2, &found)
    elif pixels < estimates.channels:
        cut_for_pixels(problem, &found)
        found.joins_rows = estimates.joins_rows and found.box[2] > 1
    elif skips_zeros:
        cut_for_sparse_row(problem, &found)
    else:
        cut_for_channels(problem, vectors * problem.lanes * problem.itemsize, &found)
    return found


cdef double patch_room(const Problem* problem, Size channels, Size cache_bytes):
    return PATCH_SHARE * cache_bytes / (channels * problem.itemsize)


cdef void cut_for_pixels(const Problem* problem, Candidate* found):
    cdef const Machine* machine = &problem.machine
    cdef Size multiple = machine.tile_rows if problem.columns > MOST_PIXEL_PANEL else 1
    found.method, found.panel = PIXEL_VECTORS, even_split(problem.columns, MOST_PIXEL_PANEL, multiple)
    cdef Size tasks_per_box = problem.groups * divide_up(problem.columns, found.panel)
    cdef double wanted = max(TASK_CYCLES * problem.positions * tasks_per_box / found.cycles, PIXEL_POSITIONS)
    wanted = min(wanted, machine.cache_bytes / STAGED_PER_CACHE / found.panel)
    wanted = min(wanted, max(shared_positions(problem, tasks_per_box), FEWEST_PIXEL_POSITIONS))
    cdef double room = patch_room(problem, problem.inputs, machine.cache_bytes)
    if patch_positions(problem, [1, 1, 4, min(problem.size[X], FEWEST_PIXEL_POSITIONS)]) > room:
        room *= 3  # or boxes of a few rows would load the same pixels again and again
    box_within(problem, wanted, room, machine.tile_vectors * problem.lanes, found)


cdef void cut_for_sparse_row(const Problem* problem, Candidate* found):
    # Long rows of weights, because the hardware would fetch short ones that are skipped all the same.
    # Powers of two keep the formats of the weights few, whatever the threads.
    cdef Size vectors = 1
    while vectors < min(vectors_of(problem, divide_up(problem.columns, problem.threads)), <Size>MOST_SPARSE_VECTORS):
        vectors *= 2
    found.panel = even_split(problem.columns, vectors * problem.lanes, problem.lanes)
    found.box, found.skips_zeros = problem.size, True


cdef void cut_for_channels(const Problem* problem, double weight_bytes, Candidate* found):
    cdef Size positions = problem.positions, threads = problem.threads, cache_bytes = problem.machine.cache_bytes
    cdef Size height = problem.size[2], width = problem.size[X], multiple = problem.machine.tile_rows, boxes, row
    # Boxes have a least size, so narrower panels have to make up the tasks that the threads lack.
    cdef Size panels = divide_up(threads, problem.groups * divide_up(positions, FEWEST_POSITIONS))
    found.panel = divide_up(vectors_of(problem, problem.columns), panels) * problem.lanes
    found.panel = min(found.panel, panel_of(problem, problem.columns))
    cdef Size tasks_per_box = problem.groups * divide_up(problem.columns, found.panel)
    cdef bint streams = weight_bytes > STREAMING_SHARE * cache_bytes
    cdef double wanted = TASK_CYCLES * positions * tasks_per_box / found.cycles
    wanted = min(max(wanted, STREAMING_POSITIONS if streams else CHANNEL_POSITIONS), MOST_CHANNEL_POSITIONS)
    cdef bint is_resident = weight_bytes <= RESIDENT_SHARE * cache_bytes
    if problem.uncached and is_resident and positions >= FEWEST_OWN_POSITIONS * threads:
        # In a network, a thread that keeps to its positions finds its input in its own cache.
        boxes = divide_up(positions, <Size>wanted * threads) * threads
        row, multiple = 1 if positions == width else width, 1
        if row < wanted:
            wanted = divide_up(positions, boxes * row) * row
    elif problem.columns * problem.taps > positions:
        # The weights outweigh the input, so threads should share them out, and cut the positions only to come out even.
        boxes = divide_up(positions, <Size>wanted)
        while boxes * tasks_per_box % threads and boxes * tasks_per_box < TASKS_PER_THREAD * threads:
            boxes += 1
        if height > 1 and positions == height * width:
            wanted = max(divide_up(height, boxes) * width, FEWEST_POSITIONS)
        else:
            wanted = max(positions / boxes + (multiple - 1), FEWEST_POSITIONS)
    else:
        wanted = min(wanted, max(shared_positions(problem, tasks_per_box), FEWEST_POSITIONS))
    # Where few boxes matter more, the patch may take half of the cache, or all of it if a panel reads it only once.
    cdef bint is_read_once = found.panel <= problem.machine.tile_vectors * problem.lanes
    cdef double room = patch_room(problem, problem.inputs, cache_bytes)
    room *= 4 if streams and is_read_once else 2 if streams else 1
    box_within(problem, wanted, room, multiple, found)
    found.keeps = not problem.reused and weight_bytes <= KEPT_BYTES and volume(found.box) < positions
    if found.keeps or (not problem.reused and volume(found.box) * MOST_REPACKING_BOXES >= positions):
        found.stage = RAW


cdef Candidate plan_redo(const Problem* problem):
    """Small boxes that do not depend on the threads, for the outputs that Winograd's guard refuses."""
    cdef Size height = problem.size[2], panel = panel_of(problem, problem.columns)
    cdef Candidate found = candidate(0, CHANNEL_VECTORS, PACKED, panel, direct_chunk(problem))
    found.box[:] = [1, 1, min(height, REDO_ROWS), min(problem.size[X], REDO_WIDTH if height > 1 else REDO_LENGTH)]
    return found


cdef bint is_copied(const Problem* problem, Size spacing):
    """Whether group vectors read a patch, as `lay_out_depthwise` decides for dense arrays."""
    cdef Size pitch = problem.groups * problem.inputs * problem.itemsize * spacing
    return not problem.channels_last or (pitch % CLASHING_BYTES == 0 and problem.axes[X].input >= LONG_STRIP)


cdef Size longest_strip(const Problem* problem):
    return problem.machine.registers // 2


cdef Size group_vectors_in_task(const Problem* problem, bint whole_pixels):
    """Small planes go several vectors at a time, which repays finding their borders."""
    cdef double plane = problem.input_positions / problem.size[0]
    cdef Size most = MANY_VECTORS if plane <= TINY_PLANE else FEW_VECTORS if plane <= SMALL_PLANE else 1
    if whole_pixels:
        most = MOST_PIXEL_VECTORS if problem.taps <= SMALL_WINDOW else FEW_VECTORS
    return even_split(divide_up(problem.groups, groups_per_vector(problem)), most)


cdef Candidate plan_groups(
    const Problem* problem, double cycles, double most_positions, bint whole_pixels, Size cache_bytes,
):
    cdef const Axis* row = &problem.axes[X]
    cdef Size vectors = divide_up(problem.groups, groups_per_vector(problem))
    cdef Size per_task = group_vectors_in_task(problem, whole_pixels)
    cdef Size panel = per_task * groups_per_vector(problem) * problem.outputs
    cdef Candidate found = candidate(cycles, GROUP_VECTORS, PACKED, panel, problem.inputs)
    cdef double wanted = max(TASK_CYCLES / (cycles / problem.positions * per_task / vectors), GROUP_POSITIONS)
    wanted = min(wanted, max(most_positions * divide_up(vectors, per_task), FEWEST_GROUP_POSITIONS))
    # Outputs that lie a dilation apart share their pixels.
    if row.stride == 1 < row.kernel and row.dilation <= min(row.output / (STRIP // 2), MOST_SPACING):
        found.spacing = row.dilation
    # Pixels that are read where they lie need to stay in the cache only for a few rows.
    cdef double room = patch_room(problem, per_task * problem.lanes, cache_bytes)
    room *= 1 if not whole_pixels else 2 if is_copied(problem, found.spacing) else 8
    # Whole strips, so that strips start at the same outputs for any number of threads.
    box_within(problem, min(wanted, MOST_GROUP_POSITIONS), room, longest_strip(problem) * found.spacing, &found)
    return found


cdef Candidate plan_group_bands(const Problem* problem, double cycles):
    """Going down a narrow band finds the rows above still in the first-level cache."""
    cdef const Axis* row = &problem.axes[X]
    cdef double shared = shared_positions(problem, 1), rows
    cdef Candidate found = plan_groups(problem, cycles, shared, problem.channels_last, problem.machine.cache_bytes)
    if problem.has_gaps:  # the outputs may have to be stored one by one
        found.cycles += output_elements(problem)
    if is_copied(problem, found.spacing):
        return found
    cdef Size strip = STRIP if row.kernel == 3 and row.stride == 1 else longest_strip(problem)
    cdef Size width = found.spacing * strip * divide_up(BAND_BYTES, strip * found.panel * problem.itemsize * row.stride)
    if problem.uncached and problem.size[2] >= 2 * problem.threads > 2:
        rows = min(divide_up(problem.positions // row.output, problem.threads), MOST_OWN_BAND_POSITIONS // width)
    elif problem.size[2] >= FEWEST_BAND_ROWS and found.box[X] > width:
        rows = min(3 * volume(found.box), max(shared, FEWEST_BAND_POSITIONS)) / width
    else:
        return found
    fit_box(problem.size, rows, found.box, 1, X - 1)
    found.box[X] = min(width, row.output)
    return found


cdef double rounded_gradient_share(const Problem* problem, Size chunk, Size panel):
    """The cycles of a box with rounding, over those without."""
    cdef const Machine* machine = &problem.machine
    cdef Size depth = min(problem.positions, GRADIENT_POSITIONS), vectors = vectors_of(problem, panel)
    cdef double rounded = depth * (problem.taps * vectors_of(problem, chunk) + vectors) * machine.costs.round_row
    rounded += problem.taps * multiplying_pairs(machine, chunk, vectors, depth)
    return rounded / multiplying(machine, chunk * problem.taps, vectors, depth)


cdef Candidate plan_direct_gradient(const Problem* problem, bint unfold):
    """Its boxes fix the order of the sum, so they are made for the same cache on every CPU."""
    cdef Estimates estimates = estimate(problem, unfold, True)
    cdef double cycles = min(estimates.channels, estimates.pixels), wanted, share
    cdef bint by_pixels = estimates.pixels * PIXEL_GRADIENT_HANDICAP < estimates.channels
    cdef Size tasks = 1, pieces = 1, most = MOST_GRADIENT_ROWS // problem.taps, panel, chunk
    cdef Candidate found
    cdef int axis
    if estimates.groups < cycles:
        wanted = problem.positions / FEWEST_GROUP_GRADIENT_BOXES
        found = plan_groups(problem, estimates.groups, wanted, False, FITTED_CACHE_BYTES)
        # Every vector is summed on its own, so the channels in a task do not change the result.
        found.panel = group_vectors_in_task(problem, problem.channels_last) * groups_per_vector(problem)
        found.panel *= problem.outputs
    else:
        panel = even_split(problem.outputs, PIXEL_GRADIENT_PANEL) if by_pixels else panel_of(problem, problem.outputs)
        if problem.taps == 1 and not (by_pixels or problem.may_round):
            # No other tap uses a copied pixel, so a square of channels copies least for its products.
            most = SQUARE_GRADIENT_BYTES // problem.itemsize
            panel = even_split(problem.outputs, most, problem.lanes)
        chunk = even_split(problem.inputs, min(most, MOST_GRADIENT_CHUNK), max(min(problem.lanes, most), 1))
        chunk = min(chunk, problem.inputs)
        found = candidate(cycles, PIXEL_VECTORS if by_pixels else CHANNEL_VECTORS, RAW, panel, chunk)
        found.unfold = unfold
        wanted = GRADIENT_POSITIONS if chunk * problem.taps > FEW_GRADIENT_ROWS else <Size>MOST_DEPTH
        if problem.may_round and not (by_pixels or unfold):
            share = rounded_gradient_share(problem, chunk, panel)
            if share < 1 - ROUNDING_MARGIN:
                found.rounds, found.cycles, wanted = True, cycles * share, MOST_DEPTH
        box_within(
            problem, PIXEL_GRADIENT_POSITIONS if by_pixels else wanted, patch_room(problem, chunk, FITTED_CACHE_BYTES),
            problem.lanes if by_pixels else 1, &found,
        )
        tasks = problem.groups * divide_up(problem.outputs, panel) * divide_up(problem.inputs, chunk)
    for axis in range(AXES):
        pieces *= divide_up(problem.size[axis], found.box[axis])
    cycles = found.cycles * problem.machine.costs.gradient_product + moving(problem)
    found.cycles, found.partitions = cycles + unpacking(problem), partitions_for(problem, cycles, pieces, tasks)
    if found.method != GROUP_VECTORS:
        found.chunk = chunk_for_threads(problem, found.chunk, tasks * found.partitions)
    return found

# What every estimate starts from and ends in, and the estimates that all algorithms share.

cdef Size FITTED_CACHE_BYTES = _machine.FITTED_CACHE_BYTES
cdef double KEPT_BYTES = 2.5 * FITTED_CACHE_BYTES  # of weights that each thread prepares for itself
cdef double RESIDENT_SHARE = 0.7  # of the cache, in which weights stay from task to task
cdef Size TASKS_PER_THREAD = 4  # with so many, a thread that has one more hardly delays the others
cdef Size MOST_PACKED_PHASES = 16  # more stride phases do not make packing slower
# The partitions of a weight gradient's sum:
cdef Size PARTIAL_SUM_BYTES = 8 << 20  # for all of them
cdef Size FEWEST_GRADIENT_TASKS = 4, MOST_GRADIENT_TASKS = 256
cdef double FEWEST_PARTITIONED_CYCLES = 50_000
cdef double PARTITION_CYCLES = 100_000, PARTITION_CYCLES_PER_BYTE = 6  # of products that repay one

# These two are filled by name from the records in _core/machine.py.
ctypedef struct Costs:
    double task, register_tile, position, row, group_tap, permuted_tap, winograd_tile, winograd_point
    double pack, pack_phase, unpack, fetch, unhidden_fetch, reread, stream, load, store, transpose, group_load
    double group_store, spread, gather, evaluate, pixel_product, winograd_product, gradient_product
    double round_row, round_column, balance, rescale, share

ctypedef struct Machine:
    Size registers, tile_vectors, tile_rows, cache_bytes
    double multiply_adds, latency, pair_cost
    bint vnni
    Costs costs

ctypedef struct Axis:
    Size input, output, kernel, stride, dilation, before

# A `LayerShape` and a `Setting`.
ctypedef struct Problem:
    Axis axes[AXES]
    Size size[AXES]
    Size positions, taps, groups, inputs, outputs, columns
    Size tap_phases  # the stride phases whose taps lie among this one's
    double input_positions
    bint is_pointwise, has_gaps  # between a row's outputs
    Size lanes, itemsize, threads
    bint channels_last, reused, uncached, finite, sizes_vary, may_round
    Machine machine

# A `Choice`.
ctypedef struct Candidate:
    double cycles
    int method, stage
    Size box[AXES]
    Size tile_outputs[AXES]
    Size tile_taps[AXES]
    Size panel, chunk, block, partitions, spacing
    bint unfold, keeps, joins_rows, skips_zeros, rounds


cdef Candidate candidate(double cycles, int method, int stage, Size panel, Size chunk) noexcept:
    cdef Candidate found
    cdef int axis
    memset(&found, 0, sizeof(found))
    found.cycles, found.method, found.stage, found.panel, found.chunk = cycles, method, stage, panel, chunk
    found.block = found.partitions = found.spacing = 1
    for axis in range(AXES):
        found.tile_outputs[axis] = found.tile_taps[axis] = 1
    return found


cdef Size divide_up(Size count, Size size):
    return -(-count // size)


cdef Size even_split(Size count, Size most, Size multiple=1):
    """The length of equal parts, a multiple of `multiple`, that cover `count` in as few parts as `most` allows."""
    cdef Size parts = divide_up(count, max(most // multiple, 1) * multiple)
    return divide_up(divide_up(count, parts), multiple) * multiple


cdef void fit_box(const Size* size, double positions, Size* box, Size multiple=1, int last=X):
    """A box of at most about so many positions, filled from the `last` axis, that cuts `size` evenly."""
    cdef int axis
    box[last] = min(even_split(size[last], <Size>positions, multiple), size[last])
    for axis in range(last - 1, -1, -1):
        positions /= box[axis + 1]
        box[axis] = even_split(size[axis], <Size>positions)


cdef Size volume(const Size* box):
    return box[0] * box[1] * box[2] * box[X]


cdef Size span(const Axis* axis, Size outputs):
    return (outputs - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1


cdef Size vectors_of(const Problem* problem, Size channels):
    return divide_up(channels, problem.lanes)


cdef Size panel_of(const Problem* problem, Size columns):
    """Several panels are whole cache lines wide, so that a tile's weights take no more lines than they must."""
    cdef Size most = PANEL_BYTES // problem.itemsize
    return even_split(columns, most, problem.lanes if columns <= most else CACHE_LINE // problem.itemsize)


cdef double multiplying(const Machine* machine, Size rows, Size vectors, Size depth):
    """The cycles of one product of the micro-kernel, whose latency holds back a tile of few sums."""
    cdef double tiles = <double>divide_up(rows, machine.tile_rows) * divide_up(vectors, machine.tile_vectors)
    cdef double sums = <double>rows * vectors, step = max(sums / machine.multiply_adds, machine.latency * tiles)
    return step * depth + machine.costs.register_tile * tiles + sums


cdef double multiplying_pairs(const Machine* machine, Size rows, Size vectors, Size depth):
    """The same on operands that are rounded to int16."""
    cdef Size steps = <Size>(divide_up(depth, 2) * (1 if machine.vnni else machine.pair_cost))
    return multiplying(machine, rows, vectors, steps) + machine.costs.rescale * rows * vectors


cdef Size rounded_chunk(const Problem* problem, Size most):
    """The input channels under one scale. Their words and that scale take their place, so none may be alone."""
    cdef Size chunk = min(even_split(problem.inputs, most, 2 * problem.lanes), problem.inputs)
    while problem.inputs % chunk == 1:
        chunk -= 2
    return chunk


cdef double balancing(const Problem* problem):
    cdef double vectors = <double>problem.groups * problem.inputs * problem.outputs / problem.lanes
    vectors *= problem.taps * problem.tap_phases
    return 0 if problem.reused else problem.machine.costs.balance * vectors + problem.machine.costs.task


cdef double packing(const Problem* problem):
    """The cycles for a vector of weights. A stride phase picks its taps one by one from among the others'."""
    cdef Size phases = min(problem.tap_phases, MOST_PACKED_PHASES) if problem.tap_phases > 1 else 0
    return problem.machine.costs.pack + problem.machine.costs.pack_phase * phases


cdef double output_elements(const Problem* problem):
    return <double>problem.positions * problem.groups * problem.outputs


cdef Size gradient_bytes(const Problem* problem):
    return problem.groups * problem.inputs * problem.taps * problem.outputs * problem.itemsize


cdef double unpacking(const Problem* problem):
    return problem.machine.costs.unpack * gradient_bytes(problem) / (problem.lanes * problem.itemsize)


cdef Size partitions_for(const Problem* problem, double cycles, Size pieces, Size tasks):
    """Into how many parts to cut a weight gradient's sum, which has `pieces` terms and `tasks` without cutting.

    It cannot depend on the threads, so it aims at enough tasks for a large machine, where each is long enough to repay
    storing and adding its copy of the gradient.
    """
    cdef double affordable = cycles / (PARTITION_CYCLES * tasks + PARTITION_CYCLES_PER_BYTE * gradient_bytes(problem))
    cdef Size most = min(pieces, divide_up(MOST_GRADIENT_TASKS, tasks), PARTIAL_SUM_BYTES // gradient_bytes(problem))
    most = <Size>min(most, max(affordable, divide_up(FEWEST_GRADIENT_TASKS, tasks)))
    return 1 if cycles < FEWEST_PARTITIONED_CYCLES or most < 2 else most - most % 2


cdef Size chunk_for_threads(const Problem* problem, Size chunk, Size tasks):
    """Cut a weight gradient's input channels until every thread has a task. That changes the order of no sum."""
    if tasks >= problem.threads:
        return chunk
    cdef Size chunks = divide_up(problem.inputs, chunk) * divide_up(problem.threads, tasks)
    return min(chunk, max(divide_up(problem.inputs, chunks), problem.lanes // 2))

# Along how many axes channel vectors should leave out the taps that lie on zero padding.

cdef Size SKIPPING_POSITIONS = 400  # in a box, so that the blocks at its edges still fill register tiles
cdef Size MOST_EDGE_OUTPUTS = 256
cdef Size PLAIN_ROWS = 48  # in the products that skipping is compared with

# Along an axis, the runs of outputs that keep the same taps.
ctypedef struct Runs:
    Size count
    Size lengths[MOST_BLOCKS]
    Size taps[MOST_BLOCKS]


cdef bint find_runs(const Axis* axis, Runs* runs):
    """False if there are too many, or if some outputs keep no tap."""
    cdef Size inner = min(max(divide_up(axis.before, axis.stride), 0), axis.output)
    cdef Size inner_stop = min(max((axis.input + axis.before - span(axis, 1)) // axis.stride + 1, inner), axis.output)
    cdef Size output = 0, start, length, first, stop, previous_first = -1, previous_stop = -1
    if inner + axis.output - inner_stop > MOST_EDGE_OUTPUTS:
        return False
    runs.count = 0
    while output < axis.output:
        start, length = output * axis.stride - axis.before, inner_stop - inner if inner <= output < inner_stop else 1
        first = max(divide_up(-start, axis.dilation), 0)
        stop = min(divide_up(axis.input - start, axis.dilation), axis.kernel)
        if first != previous_first or stop != previous_stop:
            if stop <= first or runs.count == MOST_BLOCKS:
                return False
            runs.lengths[runs.count], runs.taps[runs.count] = 0, stop - first
            runs.count += 1
        runs.lengths[runs.count - 1] += length
        output, previous_first, previous_stop = output + length, first, stop
    return True


cdef double skipping(const Problem* problem, Size vectors, Size chunk, Size* skipped_axes):
    """What share of the products' time remains, with the best `skipped_axes`."""
    cdef const Machine* machine = &problem.machine
    cdef Runs runs[AXES]
    cdef Size box[AXES]
    cdef Size blocks = 1, block, rest, run, rows, depth, positions
    cdef double least = 1, cycles, share
    cdef int axis, skipped
    skipped_axes[0] = 0
    if not (problem.pads_zeros and 1 < problem.taps <= MOST_DEPTH and problem.inputs * problem.taps <= MOST_UNCARRIED):
        return least
    fit_box(problem.size, SKIPPING_POSITIONS, box)
    for axis in range(AXES):
        runs[axis].count, runs[axis].lengths[0], runs[axis].taps[0] = 1, problem.size[axis], problem.axes[axis].kernel
    cdef double whole = problem.positions * multiplying(machine, PLAIN_ROWS, vectors, chunk * problem.taps) / PLAIN_ROWS
    for skipped in range(1, AXES):
        if not find_runs(&problem.axes[skipped], &runs[skipped]) or blocks * runs[skipped].count > MOST_BLOCKS:
            break
        blocks, cycles = blocks * runs[skipped].count, 0
        for block in range(blocks):
            rest, rows, depth, positions = block, 1, chunk, 1
            for axis in range(AXES):
                run, rest = rest % runs[axis].count, rest // runs[axis].count
                rows *= min(runs[axis].lengths[run], box[axis])
                depth *= runs[axis].taps[run]
                positions *= runs[axis].lengths[run]
            cycles += positions / rows * (multiplying(machine, rows, vectors, depth) + machine.costs.padding_block)
        share = machine.costs.skipping_product * cycles / whole
        if share < least:
            least, skipped_axes[0] = share, skipped
    return least

# cython: cdivision=False, overflowcheck=True
"""The search among direct and Winograd plans. It is compiled because a network plans each layer for every new size."""

from libc.math cimport INFINITY
from libc.string cimport memset

from fastconv._core.shared cimport (
    CACHE_LINE, CHANNEL_VECTORS, CLASHING_BYTES, GROUP_VECTORS, LONG_STRIP, MOST_DEPTH, MOST_INTERLEAVED,
    MOST_POINTS, MOST_REACH, MOST_SEGMENTS, MOST_SPARSE_VECTORS, PACKED, PANEL_BYTES, PIXEL_VECTORS, RAW, STRIP,
    TRANSFORMED, WINOGRAD,
)

from fastconv._conv.planner import model as _model
from fastconv._core import machine as _machine

ctypedef Py_ssize_t Size

cdef enum:
    AXES = 4, X = 3  # the batch and three spatial axes; the last of them

include "problem.pxi"
include "direct.pxi"
include "winograd.pxi"

cdef double FEWEST_WINOGRAD_CYCLES = 30_000  # below this, what the model leaves out outweighs the saving
cdef double WINOGRAD_MARGIN = 0.93  # direct sums are more accurate, so they win where it is close
# With fewer, the guard of Winograd's weight gradient is so strict that it nearly always gives up.
cdef Size FEWEST_GRADIENT_CHANNELS = 16
cdef Size FEWEST_ROUNDED_CHANNELS = 8
# Where sizes vary, an axis counts as the nearest of 14, 56, 224 and so on, in ratio.
cdef Size SHORTEST_TYPICAL_AXIS = 14, TYPICAL_RATIO = 4
# But where the weights are large, a map up to this length counts as 8 a side: its few tiles do not repay reading more.
cdef Size LONGEST_SMALL_AXIS = 10, SMALL_TYPICAL_AXIS = 8

cdef object latest_record = None
cdef Machine latest_machine


cdef Machine as_machine(record):
    """Reading a record takes longer than planning a layer, and it hardly ever changes."""
    global latest_record, latest_machine
    if record is not latest_record:
        latest_machine, latest_record = {**record._asdict(), "costs": record.costs._asdict()}, record
    return latest_machine


cdef void describe(layer, setting, Problem* problem):
    cdef Axis* window
    cdef int axis
    axes, placements = layer.axes, layer.placements
    problem.groups, problem.inputs, problem.outputs = layer.groups, layer.inputs, layer.outputs
    problem.positions, problem.input_positions, problem.taps, problem.tap_phases = 1, 1, 1, 1
    problem.columns, problem.is_pointwise = problem.outputs, True
    for axis in range(AXES):
        window = &problem.axes[axis]
        window.input, window.output, window.kernel, window.stride, window.dilation, window.before = <tuple>axes[axis]
        problem.size[axis] = window.output
        problem.positions *= window.output
        problem.input_positions *= window.input
        problem.taps *= window.kernel
        problem.columns *= <Size>placements[axis].phases
        problem.tap_phases *= abs(<Size>placements[axis].tap_step)
        problem.is_pointwise &= window.input == window.output and window.kernel == window.stride == 1
        problem.is_pointwise &= window.before == 0
    problem.has_gaps = placements[X].output_step > 1
    machine, problem.itemsize, problem.threads, problem.channels_last = setting[:4]
    problem.reused, problem.uncached, problem.finite, problem.sizes_vary, problem.may_round = setting[4:]
    problem.may_round &= problem.itemsize == 4 and problem.inputs >= FEWEST_ROUNDED_CHANNELS
    # A small layer of one position, as in squeeze-excite, gains no time by it, and its error spreads to all others.
    problem.may_round &= problem.positions > 1 or gradient_bytes(problem) > FITTED_CACHE_BYTES
    problem.machine, problem.lanes = as_machine(machine), <Size>machine.vector_bytes // problem.itemsize


cdef tuple as_tuple(const Size* values):
    return values[0], values[1], values[2], values[X]


cdef as_choice(const Problem* problem, Candidate found, fallback=None):
    # The named tuple's own constructor would take longer than most searches.
    return tuple.__new__(_model.Choice, (
        found.cycles, found.method, found.stage, as_tuple(found.box), found.panel, found.chunk, found.unfold,
        as_tuple(found.tile_outputs), as_tuple(found.tile_taps), found.block, found.partitions, found.keeps,
        found.joins_rows, found.skips_zeros, (1, 1, 1, 1), found.spacing, fallback, found.rounds, problem.machine.vnni,
    ))


cdef Problem of_typical_size(Problem problem):
    cdef Size length
    cdef int axis
    cdef bint is_small = max(problem.size[1], problem.size[2], problem.size[X]) <= LONGEST_SMALL_AXIS
    is_small &= gradient_bytes(&problem) > FITTED_CACHE_BYTES
    for axis in range(1, AXES):
        length = SHORTEST_TYPICAL_AXIS
        while length * TYPICAL_RATIO < 2 * problem.size[axis]:
            length *= TYPICAL_RATIO
        if length * 2 <= problem.size[axis] * TYPICAL_RATIO:
            length = SMALL_TYPICAL_AXIS if is_small else length
            problem.input_positions *= length / problem.size[axis]
            problem.positions = problem.positions // problem.size[axis] * length
            problem.axes[axis].input += (length - problem.size[axis]) * problem.axes[axis].stride
            problem.size[axis] = problem.axes[axis].output = length
    return problem


cdef Candidate cheapest(const Problem* problem, bint gradient, bint is_forced):
    cdef Candidate tiled, direct = plan_direct_gradient(problem, False) if gradient else plan_direct(problem, False)
    cdef bint is_narrow = gradient and min(problem.inputs, problem.outputs) < FEWEST_GRADIENT_CHANNELS
    if not is_forced and (is_narrow or direct.cycles <= FEWEST_WINOGRAD_CYCLES):
        return direct
    tiled = plan_winograd(problem, gradient, NULL)
    return tiled if tiled.cycles < (INFINITY if is_forced else WINOGRAD_MARGIN * direct.cycles) else direct


cdef Candidate like_typical(const Problem* problem):
    """The algorithm and tile of a typical size. They do not depend on earlier calls, so neither do the results."""
    cdef Problem typical = of_typical_size(problem[0])
    cdef Candidate like = cheapest(&typical, False, False), found
    if like.method != WINOGRAD:
        return plan_direct(problem, False)
    found = plan_winograd(problem, False, &like)
    return found if found.cycles < INFINITY else cheapest(problem, False, False)


def choose(layer, setting, algorithm, bint gradient):
    """The cheapest way for the compiled kernels to run a layer or its weight gradient.

    Where a forced Winograd has no tile, as for a stride phase of one tap, it gives direct sums.
    """
    cdef Problem problem
    cdef Candidate found, fallback
    cdef bint unfold = algorithm == "im2col", is_forced = algorithm == "winograd"
    try:
        describe(layer, setting, &problem)
        if problem.taps == 1 or not (is_forced or algorithm == "auto"):
            found = plan_direct_gradient(&problem, unfold) if gradient else plan_direct(&problem, unfold)
        elif problem.sizes_vary and not (gradient or is_forced):
            found = like_typical(&problem)
        else:
            found = cheapest(&problem, gradient, is_forced)
        if found.method != WINOGRAD:
            return as_choice(&problem, found)
        fallback = plan_direct_gradient(&problem, False) if gradient else plan_redo(&problem)
    except OverflowError:
        raise MemoryError(f"a convolution from {layer.input_shape} to {layer.output_shape} is too large") from None
    found.box = fallback.box
    return as_choice(&problem, found, as_choice(&problem, fallback))


def product_cycles(machine, Size rows, Size vectors, Size depth):
    """The cycles of one product of the micro-kernel."""
    cdef Machine record = as_machine(machine)
    return multiplying(&record, rows, vectors, depth)

# What the planner decides, what one call adds to it, and the store stage.

from fastconv._native.base.simd cimport divide_up, real
from fastconv._native.base.tensor cimport AXES, X, Axis, Border, Box, Size, Tensor, floor_divide

cdef enum Method:
    CHANNEL_VECTORS, PIXEL_VECTORS, GROUP_VECTORS, WINOGRAD, SCATTER

# How far the weights were prepared before the tasks start. The tasks do the rest, a cache-sized part at a time.
cdef enum Stage:
    RAW, PACKED, TRANSFORMED

# A transposed convolution runs as forward ones, each on every few taps of the weights. The `phases` that share an
# input window count as extra output channels. Tap `t` of phase `p` is weight `first_tap + p + t * tap_step`, and
# its output `o` lands at `origin + p * phase_step + o * output_step`, or nowhere if that is outside the array.
ctypedef struct Placement:
    Size phases
    Size first_tap
    Size tap_step
    Size origin
    Size phase_step
    Size output_step

ctypedef struct Plan:
    Axis axes[AXES]
    Placement placements[AXES]
    Size groups
    Size inputs  # channels in a group
    Size outputs
    Border border
    bint transposed  # the weights are (in, out / groups, ...)
    Activation activation
    Method method
    bint exact  # Winograd leaves whole numbers to direct sums
    bint unfold
    bint joins_rows  # pixel vectors run on through the padding between rows, and its results are dropped
    bint skips_zeros  # there is one output position, and the weights are finite
    bint keeps  # each thread keeps all the weights that it prepares, and not only the latest part
    Size box[AXES]  # outputs in a task; for Winograd, in a box that the guard can have redone
    Size panel  # output channels in a task
    Size chunk  # input channels in one product; for a weight gradient, in a task
    Size tile_outputs[AXES]
    Size tile_taps[AXES]
    int skipped_axes  # of depth, height and width, so many leave out the taps that meet only zeros
    Size source_box[AXES]  # inputs that are scattered after one product
    Size spacing  # of the outputs that group vectors compute together, and of a row's taps
    Size block  # Winograd tiles in a task
    Size partitions  # parts of the weight gradient's sum over positions

ctypedef struct Job:
    Plan plan
    Tensor input
    Tensor weight  # its batch axis is the first axis of the weights
    Tensor output  # for a weight gradient, the output's gradient
    const real* bias
    const real* residual  # laid out like the output
    real* prepared  # the weights at `stage`, or each partition's weight gradient
    Stage stage
    double* bias_sums  # optional, for each partition: group vectors find the bias's gradient on their way
    unsigned char* redo  # a mark per box, or one for a whole weight gradient, where Winograd's guard gave up
    bint refuses_whole  # Winograd's guard does so with tiles of whole numbers, given these weights
    Size size[AXES]
    Size taps
    Size phases
    Size columns  # output channels in a group, times the phases
    Size panels
    Size chunks


cdef void start_job(Job* job, const Plan* plan) noexcept nogil:
    cdef int axis
    job.plan = plan[0]
    job.taps = job.phases = 1
    for axis in range(AXES):
        job.size[axis] = plan.axes[axis].output
        job.taps *= plan.axes[axis].kernel
        job.phases *= plan.placements[axis].phases
    job.columns = job.phases * plan.outputs
    job.panels = divide_up(job.columns, plan.panel)
    job.chunks = divide_up(plan.inputs, plan.chunk)


# Columns of one group: the output channels that a task computes.
ctypedef struct Panel:
    Size group
    Size first
    Size count


cdef inline Panel panel_at(const Job* job, Size index) noexcept nogil:
    cdef Size first = index % job.panels * job.plan.panel
    return Panel(index // job.panels % job.plan.groups, first, min(job.plan.panel, job.columns - first))


cdef inline const real* bias_of(const Job* job, const Panel* panel, real* repeated) noexcept nogil:
    """One bias for each of a panel's columns. With several phases they are written to `repeated`."""
    cdef Size column, channel
    if job.bias == NULL or job.phases == 1:
        return job.bias + panel.group * job.plan.outputs + panel.first if job.bias else NULL
    channel = panel.first % job.plan.outputs
    for column in range(panel.count):
        repeated[column] = job.bias[panel.group * job.plan.outputs + channel]
        channel = channel + 1 if channel + 1 < job.plan.outputs else 0
    return repeated


cdef inline void split_phase(const Job* job, Size phase, Size* along) noexcept nogil:
    cdef int axis
    for axis in range(X, -1, -1):
        along[axis] = phase % job.plan.placements[axis].phases
        phase //= job.plan.placements[axis].phases


cdef inline Size place_outputs(const Job* job, const Size* start, const Panel* panel, Size* step) noexcept nogil:
    """With one phase: the offset of an output in the array, and the steps to its neighbours."""
    cdef Size offset = (panel.group * job.plan.outputs + panel.first) * job.output.channel_step
    cdef const Placement* placement
    cdef int axis
    for axis in range(AXES):
        placement = &job.plan.placements[axis]
        step[axis] = placement.output_step * job.output.step[axis]
        offset += placement.origin * job.output.step[axis] + start[axis] * step[axis]
    return offset


# Results in scratch memory, on their way to an output whose layout the kernel cannot write.
ctypedef struct Staging:
    real* data
    Size step[AXES]
    Size channel_step
    Size spacing[AXES]  # outputs from one staged position to the next


cdef void transfer(
    const Job* job, const Box* box, const Panel* panel, const Staging* staging, bint loading,
) noexcept nogil:
    """Store staged results, or load the residual in their place."""
    cdef Size column = panel.first, stop = panel.first + panel.count
    cdef Size channel, channels, position, step, first, last
    cdef Size phase[AXES]
    cdef const Placement* placement
    cdef real* array
    cdef real* staged
    cdef Copy copy
    cdef int axis
    while column < stop:
        split_phase(job, column // job.plan.outputs, phase)
        channel = column % job.plan.outputs
        channels = min(job.plan.outputs - channel, stop - column) if job.phases > 1 else panel.count
        array = <real*>job.residual if loading else job.output.data
        array += (panel.group * job.plan.outputs + channel) * job.output.channel_step
        staged = staging.data + (column - panel.first) * staging.channel_step
        copy.rank = 0
        for axis in range(AXES):
            placement = &job.plan.placements[axis]
            position = placement.origin + phase[axis] * placement.phase_step + box.start[axis] * placement.output_step
            step = placement.output_step * staging.spacing[axis]
            first = divide_up(-position, step) if position < 0 else 0
            last = min(box.count[axis] - 1, floor_divide(job.output.size[axis] - 1 - position, step))
            add_axis(&copy, last - first + 1, step * job.output.step[axis], staging.step[axis])
            array += (position + first * step) * job.output.step[axis]
            staged += first * staging.step[axis]
        add_axis(&copy, channels, job.output.channel_step, staging.channel_step)
        copy_between(array, staged, copy, loading)
        column += channels

# A job's panels, where their outputs land, and the store stage.
# Builds on base/copy.pxi.

from fastconv._native.base.simd cimport divide_up, real
from fastconv._native.base.tensor cimport AXES, X, Axis, Box, Copy, Size, floor_divide
from fastconv._native.conv.plan cimport ConvJob, Panel, Placement, KernelPlan, Staging


cdef KernelPlan read_plan(layer, choice) except *:
    """From a `LayerShape` and the planner's `Choice`."""
    cdef KernelPlan plan
    cdef int index
    for index in range(AXES):
        axis, place = layer.axes[index], layer.placements[index]
        plan.axes[index] = Axis(axis.input, axis.output, axis.kernel, axis.stride, axis.dilation, axis.before)
        plan.placements[index] = Placement(
            place.phases, place.first_tap, place.tap_step, place.origin, place.phase_step, place.output_step
        )
        plan.box[index], plan.source_box[index] = choice.box[index], choice.source_box[index]
        plan.tile_outputs[index], plan.tile_taps[index] = choice.tile_outputs[index], choice.tile_taps[index]
    plan.groups, plan.inputs, plan.outputs = layer.groups, layer.inputs, layer.outputs
    plan.transposed, plan.method, plan.unfold = layer.transposed, choice.method, choice.unfold
    plan.joins_rows, plan.skips_zeros = choice.joins_rows, choice.skips_zeros
    plan.rounds, plan.vnni = choice.rounds, choice.vnni
    plan.keeps, plan.panel, plan.chunk = choice.keeps, choice.panel, choice.chunk
    plan.spacing, plan.block, plan.partitions = choice.spacing, choice.block, choice.partitions
    return plan


cdef void start_job(ConvJob* job, const KernelPlan* plan) noexcept nogil:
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


cdef inline Panel panel_at(const ConvJob* job, Size index) noexcept nogil:
    cdef Size first = index % job.panels * job.plan.panel
    return Panel(index // job.panels % job.plan.groups, first, min(job.plan.panel, job.columns - first))


cdef inline const real* bias_of(const ConvJob* job, const Panel* panel, real* repeated) noexcept nogil:
    """One bias for each of a panel's columns. With several phases they are written to `repeated`."""
    cdef Size column, channel
    if job.bias == NULL or job.phases == 1:
        return job.bias + panel.group * job.plan.outputs + panel.first if job.bias else NULL
    channel = panel.first % job.plan.outputs
    for column in range(panel.count):
        repeated[column] = job.bias[panel.group * job.plan.outputs + channel]
        channel = channel + 1 if channel + 1 < job.plan.outputs else 0
    return repeated


cdef inline void split_phase(const ConvJob* job, Size phase, Size* along) noexcept nogil:
    cdef int axis
    for axis in range(X, -1, -1):
        along[axis] = phase % job.plan.placements[axis].phases
        phase //= job.plan.placements[axis].phases


cdef inline Size place_outputs(const ConvJob* job, const Size* start, const Panel* panel, Size* step) noexcept nogil:
    """With one phase: the offset of an output in the array, and the steps to its neighbours."""
    cdef Size offset = (panel.group * job.plan.outputs + panel.first) * job.output.channel_step
    cdef const Placement* placement
    cdef int axis
    for axis in range(AXES):
        placement = &job.plan.placements[axis]
        step[axis] = placement.output_step * job.output.step[axis]
        offset += placement.origin * job.output.step[axis] + start[axis] * step[axis]
    return offset


# Along one axis, the part of a box that lands inside the output array.
ctypedef struct Arrival:
    Size first  # in the box
    Size count
    Size position  # of the first, in the array
    Size step


cdef inline Arrival arrival_of(const ConvJob* job, const Box* box, int axis, Size phase, Size spacing) noexcept nogil:
    cdef const Placement* placement = &job.plan.placements[axis]
    cdef Size position = placement.origin + phase * placement.phase_step + box.start[axis] * placement.output_step
    cdef Size step = placement.output_step * spacing, first = divide_up(-position, step) if position < 0 else 0
    cdef Size last = min(box.count[axis] - 1, floor_divide(job.output.size[axis] - 1 - position, step))
    return Arrival(first, last - first + 1, position + first * step, step)


cdef void transfer(
    const ConvJob* job, const Box* box, const Panel* panel, const Staging* staging, bint loading,
) noexcept nogil:
    """Store staged results, or load the residual in their place."""
    cdef Size column = panel.first, stop = panel.first + panel.count
    cdef Size channel, channels
    cdef Size phase[AXES]
    cdef Arrival arrival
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
            arrival = arrival_of(job, box, axis, phase[axis], staging.spacing[axis])
            add_axis(&copy, arrival.count, arrival.step * job.output.step[axis], staging.step[axis])
            array += arrival.position * job.output.step[axis]
            staged += arrival.first * staging.step[axis]
        add_axis(&copy, channels, job.output.channel_step, staging.channel_step)
        copy_between(array, staged, copy, loading)
        column += channels

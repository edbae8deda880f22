# What is not done in registers is done to a task's outputs as it stores them, while they are in the cache:
# activations other than clamps, and an addend after the activation.
# Builds on base/activate.pxi and job.pxi.

from fastconv._native.base.activation cimport CLAMP, Activation
from fastconv._native.base.simd cimport LANES, divide_up, real
from fastconv._native.base.tensor cimport AXES, X, Box, Size
from fastconv._native.conv.plan cimport ConvJob, Panel, Staging

cdef enum:
    PACKED_NUMBERS = 256

# Where a block of outputs starts.
ctypedef struct Stored:
    real* outputs
    const real* addend  # optional
    const real* slopes  # optional

ctypedef struct StoredAxis:
    Size count
    Size step
    Size addend_step
    Size slope_step


cdef inline Stored stored_at(Stored stored, StoredAxis axis, Size index) noexcept nogil:
    stored.outputs += index * axis.step
    stored.addend += index * axis.addend_step if stored.addend else 0
    stored.slopes += index * axis.slope_step if stored.slopes else 0
    return stored


cdef void activate_scattered(const Activation* activation, Stored stored, StoredAxis line) noexcept nogil:
    """Pack numbers that are not neighbours into vectors."""
    cdef real values[PACKED_NUMBERS]
    cdef real slopes[PACKED_NUMBERS]
    cdef Size count, index
    while line.count > 0:
        count = min(line.count, <Size>PACKED_NUMBERS)
        for index in range(count, divide_up(count, LANES) * LANES):
            values[index] = slopes[index] = 0
        for index in range(count):
            values[index] = stored.outputs[index * line.step]
            if stored.slopes:
                slopes[index] = stored.slopes[index * line.slope_step]
        activate_vectors(activation, values, values, NULL, slopes, divide_up(count, LANES))
        for index in range(count):
            if stored.addend:
                values[index] += stored.addend[index * line.addend_step]
            stored.outputs[index * line.step] = values[index]
        stored = stored_at(stored, line, count)
        line.count -= count


cdef void activate_plane(
    const Activation* activation, Stored stored, StoredAxis inner, StoredAxis lines,
) noexcept nogil:
    cdef bint is_dense = inner.step == 1 and (inner.addend_step == 1 or not stored.addend)
    cdef Size vectors = inner.count // LANES if is_dense else 0, index
    cdef Activation leaky
    cdef Stored part
    cdef VectorRows rows
    if stored.slopes and not inner.slope_step:
        # Where channels lie apart, each is a leaky ReLU of its own.
        leaky = activation[0]
        for index in range(lines.count):
            part = stored_at(stored, lines, index)
            leaky.kind, leaky.slope, part.slopes = CLAMP, part.slopes[0], NULL
            activate_plane(&leaky, part, inner, StoredAxis(1, 0, 0, 0))
        return
    if vectors > 2 * lines.count and lines.count % IN_FLIGHT:
        for index in range(lines.count):
            part = stored_at(stored, lines, index)
            activate_vectors(activation, part.outputs, part.outputs, part.addend, part.slopes, vectors)
    elif vectors:
        rows = VectorRows(
            stored.outputs, stored.outputs, stored.addend, stored.slopes, lines.count, lines.step, lines.addend_step,
            lines.slope_step, vectors,
        )
        activate_rows(activation, &rows)
    stored = stored_at(stored, inner, vectors * LANES)
    inner.count -= vectors * LANES
    if inner.count > lines.count:
        inner, lines = lines, inner
    for index in range(inner.count):
        activate_scattered(activation, stored_at(stored, inner, index), lines)


cdef void activate_planes(const Activation* activation, Stored stored, const StoredAxis* axes, int rank) noexcept nogil:
    cdef Size index
    if rank <= 2:
        activate_plane(activation, stored, axes[0], axes[1] if rank == 2 else StoredAxis(1, 0, 0, 0))
        return
    for index in range(axes[rank - 1].count):
        activate_planes(activation, stored_at(stored, axes[rank - 1], index), axes, rank - 1)


cdef void activate_block(const Activation* activation, Stored stored, StoredAxis* axes) noexcept nogil:
    """Apply an activation in place, to a block of AXES + 1 axes of any strides. They are sorted and merged here."""
    cdef int kept = 0, rank = 1, axis, place
    cdef StoredAxis moved
    cdef StoredAxis* inner
    for axis in range(AXES + 1):
        moved, place = axes[axis], kept
        if moved.count <= 0:
            return
        if moved.count > 1:
            while place and axes[place - 1].step > moved.step:
                axes[place] = axes[place - 1]
                place -= 1
            axes[place], kept = moved, kept + 1
    for axis in range(1, kept):
        moved, inner = axes[axis], &axes[rank - 1]
        if (
            moved.step == inner.step * inner.count
            and moved.addend_step == inner.addend_step * inner.count
            and moved.slope_step == inner.slope_step * inner.count
        ):
            inner.count *= moved.count
        else:
            axes[rank], rank = moved, rank + 1
    activate_planes(activation, stored, axes, rank)


cdef void finish_outputs(const ConvJob* job, const Box* box, const Panel* panel, const Size* spacing) noexcept nogil:
    """Run a job's epilogue on a box of its outputs. `spacing` is that of a `Staging`, or NULL for neighbours."""
    cdef Size column = panel.first, stop = panel.first + panel.count, channel, channels
    cdef Size phase[AXES]
    cdef StoredAxis axes[AXES + 1]
    cdef Arrival arrival
    cdef Stored stored
    cdef int axis
    while column < stop:
        split_phase(job, column // job.plan.outputs, phase)
        channel = column % job.plan.outputs
        channels = min(job.plan.outputs - channel, stop - column) if job.phases > 1 else panel.count
        axes[0] = StoredAxis(channels, job.output.channel_step, job.addend.channel_step, job.slopes != NULL)
        stored = Stored(job.output.data, job.addend.data, job.slopes)
        stored = stored_at(stored, axes[0], panel.group * job.plan.outputs + channel)
        for axis in range(AXES):
            arrival = arrival_of(job, box, axis, phase[axis], spacing[axis] if spacing else 1)
            stored = stored_at(stored, StoredAxis(1, job.output.step[axis], job.addend.step[axis], 0), arrival.position)
            axes[AXES - axis] = StoredAxis(
                arrival.count, arrival.step * job.output.step[axis], arrival.step * job.addend.step[axis], 0
            )
        activate_block(&job.epilogue, stored, axes)
        column += channels


cdef void store_outputs(const ConvJob* job, const Box* box, const Panel* panel, const Staging* staging) noexcept nogil:
    """Store staged results, and run the epilogue: beforehand, if they will land with gaps between them."""
    cdef bint is_early = job.has_epilogue and job.plan.placements[X].output_step > 1
    is_early &= job.slopes == NULL and job.addend.data == NULL
    cdef StoredAxis axes[AXES + 1]
    cdef int axis
    if is_early:
        axes[0] = StoredAxis(panel.count, staging.channel_step, 0, 0)
        for axis in range(AXES):
            axes[AXES - axis] = StoredAxis(box.count[axis], staging.step[axis], 0, 0)
        activate_block(&job.epilogue, Stored(staging.data, NULL, NULL), axes)
    transfer(job, box, panel, staging, False)
    if job.has_epilogue and not is_early:
        finish_outputs(job, box, panel, staging.spacing)

# Weights in the layouts that kernels read, and weight gradients on their way back.
# Builds on base/copy.pxi, balance.pxi, job.pxi, rounding.pxi and tile.pxi.

from libc.string cimport memcpy, memset

from fastconv._core.parallel cimport Worker
from fastconv._core.shared cimport GROUP_VECTORS, PIXEL_VECTORS, WINOGRAD
from fastconv._native.base.simd cimport LANES, divide_up, real
from fastconv._native.base.tensor cimport AXES, Copy, Size, Tensor, reserve
from fastconv._native.conv.plan cimport ConvJob, Panel, KernelPlan

cdef enum:
    CARRIED_BOXES = 64  # whose parts of a weight gradient are added plainly


cdef inline Size groups_per_vector(const KernelPlan* plan) noexcept nogil:
    return LANES // max(plan.inputs, plan.outputs)


cdef void scale_columns(
    real* packed, const real* factors, Size columns, Size column_step, Size rows, Size row_step,
) noexcept nogil:
    """One of the two steps is 1."""
    cdef Size row, column
    if column_step == 1:
        for row in range(rows):
            for column in range(columns):
                packed[row * row_step + column] *= factors[column]
        return
    for column in range(columns):
        for row in range(rows):
            packed[column * column_step + row] *= factors[column]


cdef void move_weights(
    const ConvJob* job, const Panel* panel, Size first_input, Size inputs, real* packed, bint packing,
) noexcept nogil:
    """Copy between the weight array and a packed part of it.

    With pixel vectors the layout is [column][input][tap]. Otherwise it is [input][tap][column], where group vectors
    have the columns of several groups side by side.
    """
    cdef const KernelPlan* plan = &job.plan
    cdef const Tensor* weight = &job.weight
    cdef Size output_step = weight.channel_step if plan.transposed else weight.step[0]
    cdef Size input_step = weight.step[0] if plan.transposed else weight.channel_step
    cdef Size group_step = weight.step[0] * (plan.inputs if plan.transposed else plan.outputs)
    cdef Size groups = 1, column_step = 1, tap_step = plan.panel, step
    cdef Size column = panel.first, stop = panel.first + panel.count, channel, channels
    cdef Size phase[AXES]
    cdef real* array
    cdef real* place
    cdef const real* factors
    cdef Copy copy
    cdef int axis
    if plan.method == PIXEL_VECTORS:
        column_step, tap_step = inputs * job.taps, 1
    elif plan.method == GROUP_VECTORS:
        groups, tap_step = min(groups_per_vector(plan), plan.groups - panel.group), LANES
    if packing and plan.method != PIXEL_VECTORS and groups * panel.count < tap_step:
        memset(packed, 0, inputs * job.taps * tap_step * sizeof(real))
    while column < stop:
        split_phase(job, column // plan.outputs, phase)
        channel = column % plan.outputs
        channels = min(plan.outputs - channel, stop - column)
        array = weight.data + panel.group * group_step + channel * output_step + first_input * input_step
        copy.rank = 0
        add_axis(&copy, groups, group_step, plan.outputs)
        add_axis(&copy, channels, output_step, column_step)
        add_axis(&copy, inputs, input_step, job.taps * tap_step)
        step = job.taps * tap_step
        for axis in range(1, AXES):
            step //= plan.axes[axis].kernel
            add_axis(&copy, plan.axes[axis].kernel, plan.placements[axis].tap_step * weight.step[axis], step)
            array += (plan.placements[axis].first_tap + phase[axis]) * weight.step[axis]
        place = packed + (column - panel.first) * column_step
        copy_between(array, place, copy, packing)
        if packing and job.scale:
            factors = job.scale + panel.group * plan.outputs + channel
            scale_columns(place, factors, groups * channels, column_step, inputs * job.taps, tap_step)
        column += channels


cdef inline Size panel_count(const ConvJob* job) noexcept nogil:
    if job.plan.method == GROUP_VECTORS:
        return divide_up(job.plan.groups, groups_per_vector(&job.plan))
    return job.plan.groups * job.panels


cdef inline Size packed_panel_size(const ConvJob* job) noexcept nogil:
    return job.plan.inputs * job.taps * (LANES if job.plan.method == GROUP_VECTORS else job.plan.panel)


# What one task packs or unpacks: a chunk of a panel's input channels, which starts at `offset` in the packed weights.
ctypedef struct Part:
    Panel panel
    Size first_input
    Size inputs
    Size offset
    Size size


cdef Part part_at(const ConvJob* job, Size index) noexcept nogil:
    cdef Part part
    cdef Size panel = index // job.chunks % panel_count(job), per_input = packed_panel_size(job) // job.plan.inputs
    if job.plan.method == GROUP_VECTORS:
        part.panel = Panel(panel * groups_per_vector(&job.plan), 0, job.plan.outputs)
    else:
        part.panel = panel_at(job, panel)
    part.first_input = index % job.chunks * job.plan.chunk
    part.inputs = min(job.plan.chunk, job.plan.inputs - part.first_input)
    part.offset = (panel * job.plan.inputs + part.first_input) * per_input
    part.size = part.inputs * per_input
    return part


cdef inline bint packs_rounded(const ConvJob* job) noexcept nogil:
    """Winograd rounds its weights only after their transform."""
    return job.plan.rounds and job.plan.method != WINOGRAD


cdef inline Size rounded_tap_size(const KernelPlan* plan) noexcept nogil:
    return (pairs(plan.chunk) + 1) * plan.panel


cdef inline Size full_part_size(const ConvJob* job, bint is_rounded) noexcept nogil:
    return job.taps * (rounded_tap_size(&job.plan) if is_rounded else job.plan.chunk * job.plan.panel)


cdef inline Size packed_size(const ConvJob* job) noexcept nogil:
    return panel_count(job) * (job.chunks * full_part_size(job, True) if packs_rounded(job) else packed_panel_size(job))


cdef inline real* packed_part(const ConvJob* job, const Part* part, Size index) noexcept nogil:
    return job.prepared + (index * full_part_size(job, True) if packs_rounded(job) else part.offset)


cdef void round_taps(
    const ConvJob* job, const Part* part, const real* source, Size taps, Size pitch, Size columns, real* target,
) noexcept nogil:
    """From [input][tap][column], with `pitch` columns to a tap, to [tap][word][column]."""
    cdef const real* inverses = factors_of(job, part.panel.group, part.first_input, True)
    cdef Size tap
    for tap in range(taps):
        round_columns(ColumnsToRound(
            source + tap * pitch, &IN_ORDER[0], taps * pitch, target + tap * rounded_tap_size(&job.plan),
            job.plan.panel, columns, part.inputs, inverses, False,
        ))


cdef void pack_part(const ConvJob* job, const Part* part, real* packed, real* buffer) noexcept nogil:
    """Weights that are rounded go through the `buffer`."""
    move_weights(job, &part.panel, part.first_input, part.inputs, buffer if packs_rounded(job) else packed, True)
    if packs_rounded(job):
        round_taps(job, part, buffer, job.taps, job.plan.panel, part.panel.count, packed)


cdef void pack_task(const void* shared, Size index, Worker* worker) noexcept nogil:
    cdef const ConvJob* job = <const ConvJob*>shared
    cdef Part part = part_at(job, index)
    pack_part(job, &part, packed_part(job, &part, index), <real*>worker.scratch)


# Where a thread prepares weights for itself. Taking them from another core's cache would cost more than that.
ctypedef struct WeightCache:
    Size parts
    Size part_size
    Size data  # byte offsets into the thread's scratch memory
    Size held


cdef WeightCache reserve_cache(const ConvJob* job, Size part_size, Size* total) noexcept nogil:
    cdef Size parts = panel_count(job) * job.chunks if job.plan.keeps else 1
    cdef Size data = reserve(total, parts * part_size, sizeof(real))
    return WeightCache(parts, part_size, data, reserve(total, parts, sizeof(Size)))


cdef inline void clear_cache(const WeightCache* cache, char* scratch) noexcept nogil:
    memset(scratch + cache.held, 0xFF, cache.parts * sizeof(Size))


cdef inline bint is_in_cache(const WeightCache* cache, Size index, char* scratch, real** place) noexcept nogil:
    """Find a part's place. If the part is not there yet, the caller must put it there."""
    cdef Size slot = index % cache.parts
    cdef Size* held = <Size*>(scratch + cache.held) + slot
    cdef bint found = held[0] == index
    held[0], place[0] = index, <real*>(scratch + cache.data) + slot * cache.part_size
    return found


cdef inline void keep_sums_short(real* totals, real* sums, Size count, Size done, Size boxes) noexcept nogil:
    """Call it after each of a partition's `boxes`. After the last, `sums` has the whole."""
    if done == boxes and boxes > CARRIED_BOXES:
        add_vectors(sums, totals, count)
    elif done < boxes and done % CARRIED_BOXES == 0:
        carry(totals, sums, count, done == CARRIED_BOXES)


cdef inline Size partition_start(const ConvJob* job, Size partition, Size count) noexcept nogil:
    return count * partition // job.plan.partitions


cdef void deliver_gradient(const ConvJob* job, const Part* part, Size partition, real* sums) noexcept nogil:
    """Hand over one partition's sums, which are laid out as packed weights."""
    if job.plan.partitions == 1:
        move_weights(job, &part.panel, part.first_input, part.inputs, sums, False)
    else:
        memcpy(
            job.prepared + partition * panel_count(job) * packed_panel_size(job) + part.offset, sums,
            part.size * sizeof(real),
        )


cdef void add_partitions_task(const void* shared, Size index, Worker* worker) noexcept nogil:
    """Add the partitions' sums in a fixed order, whichever threads made them."""
    cdef const ConvJob* job = <const ConvJob*>shared
    cdef Part part = part_at(job, index)
    cdef real* sums = job.prepared + part.offset
    cdef Size partition
    for partition in range(1, job.plan.partitions):
        add_vectors(sums, sums + partition * panel_count(job) * packed_panel_size(job), part.size)
    move_weights(job, &part.panel, part.first_input, part.inputs, sums, False)

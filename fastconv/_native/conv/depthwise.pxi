# Depthwise and narrow-group convolution, and its weight gradient. A vector holds the channels of several whole
# groups. Pixels are reached through a grid of pointers, so a channels-last input is read where it lies.
# Builds on depthwise_strips.pxi, epilogue.pxi, job.pxi, prefetch.pxi, reader.pxi, tile.pxi and weights.pxi.

from libc.string cimport memset

from fastconv._core.parallel cimport Worker, is_stopped
from fastconv._core.shared cimport CLASHING_BYTES, LONG_STRIP, STRIP, source_index
from fastconv._native.base.simd cimport LANES, TILE_VECTORS, divide_up, lane_integer, real
from fastconv._native.base.tensor cimport (
    AXES, X, ZEROS, Axis, Box, Size, box_at, box_count, byte_count, dense_steps, next_row, offset_of, reserve, volume,
)
from fastconv._native.conv.plan cimport ConvJob, Panel, KernelPlan, Staging

cdef enum:
    MOST_COPIED_BYTES = 2 << 20  # to part such pixels
    MOST_SHARED_TAPS = 7  # neighbouring taps that use each loaded pixel

ctypedef struct Depthwise:
    ConvJob job
    Reader reader
    Reader grid_reader  # the same, but along a row the slots that lie a spacing apart follow one another
    Reader gradient_reader
    bint clashes
    bint in_place
    Size grid_step[AXES]
    Size window_step[AXES]
    Size next_row  # from an input pixel to one that is needed soon
    Size groups  # in a task
    Size blocks  # of so many groups
    Size vectors  # in a task
    Size groups_per_vector
    bint fetches_input  # ahead: that gains more than it costs only where the array outgrows the caches
    bint fetches_output
    bint fetches_gaps  # the three in four pixels that a stride of 2 steps over
    Size slide  # by how many taps a strip's neighbouring windows differ, or 0 if they share no pixels
    lane_integer orders[LANES][LANES]  # for each input of a group, the lane that each output lane takes it from
    # Byte offsets into each thread's scratch memory.
    Size patch
    Size staging
    Size zeros
    Size grid
    Size tap_offsets
    Size box_sums
    Size sums
    Size totals

include "depthwise_strips.pxi"


cdef inline void find_taps(const Axis* axes, int axis, Size output, bint skips, Taps* taps) noexcept nogil:
    cdef const Axis* window = &axes[axis]
    cdef Size first = output * window.stride - window.before
    taps.first[axis], taps.stop[axis] = 0, window.kernel
    if skips and first < 0:
        taps.first[axis] = divide_up(-first, window.dilation)
    if skips and first + (window.kernel - 1) * window.dilation >= window.input:
        taps.stop[axis] = divide_up(window.input - first, window.dilation)


cdef Size lay_out_depthwise(Depthwise* depthwise) noexcept nogil:
    cdef const ConvJob* job = &depthwise.job
    cdef const KernelPlan* plan = &job.plan
    cdef Reader* reader = &depthwise.reader
    cdef const Span* span = &reader.spans[X]
    cdef Size total = 0, member, lane, sums
    cdef Size box[AXES]
    box[:] = [plan.box[0], plan.box[1], plan.box[2], 0]
    box[X] = divide_up(plan.box[X], STRIP * plan.spacing) * STRIP * plan.spacing
    depthwise.groups_per_vector = groups_per_vector(plan)
    depthwise.vectors = divide_up(plan.panel, groups_per_vector(plan) * plan.outputs)
    depthwise.groups = min(depthwise.vectors * groups_per_vector(plan), plan.groups)
    depthwise.blocks = divide_up(plan.groups, depthwise.groups)
    plan_reader(reader, &job.input, plan.axes, plan.border, box, depthwise.groups * plan.inputs, CHANNELS_LAST)
    plan_reader(
        &depthwise.gradient_reader, &job.output, NULL, ZEROS, box, depthwise.groups * plan.outputs, CHANNELS_LAST
    )
    dense_steps(reader.slots, 1, depthwise.grid_step)
    output_steps(reader, depthwise.grid_step, depthwise.window_step)
    depthwise.slide = span.output_slots if span.pieces == 1 and span.tap_slots == plan.spacing else 0
    depthwise.grid_reader = reader[0]
    if plan.spacing > 1:
        depthwise.grid_reader.spans[X] = Span(
            span.count // plan.spacing, plan.spacing, plan.spacing, 1, 1, plan.spacing
        )
    depthwise.clashes = job.input.step[X] * plan.spacing * sizeof(real) % CLASHING_BYTES == 0
    depthwise.clashes &= job.input.size[X] >= LONG_STRIP
    depthwise.in_place = job.input.channel_step == 1 and not (
        depthwise.clashes and reader.size * sizeof(real) <= MOST_COPIED_BYTES
    )
    depthwise.fetches_input = depthwise.in_place and byte_count(&job.input) >= FEWEST_UNCACHED_BYTES
    cdef Size streamed_bytes = byte_count(&job.input) * depthwise.in_place + byte_count(&job.output)
    depthwise.fetches_output = streamed_bytes > SHARED_CACHE_BYTES // 2
    depthwise.fetches_gaps = depthwise.fetches_input and depthwise.fetches_output and plan.box[2] > 1
    depthwise.fetches_gaps &= depthwise.slide == 2 == plan.axes[2].stride
    depthwise.next_row = job.input.step[2] * plan.axes[2].stride if plan.box[2] > 1 else 4 * STRIP * job.input.step[X]
    for member in range(plan.inputs):
        for lane in range(LANES):
            depthwise.orders[member][lane] = (lane // plan.outputs * plan.inputs + member) % LANES
    sums = depthwise.vectors * (packed_panel_size(job) + LANES)
    depthwise.patch = reserve(&total, 0 if depthwise.in_place else reader.size, sizeof(real))
    depthwise.staging = reserve(
        &total, 0 if job.output.channel_step == 1 else depthwise.gradient_reader.size, sizeof(real)
    )
    depthwise.zeros = reserve(&total, depthwise.groups * plan.inputs, sizeof(real))
    depthwise.grid = reserve(&total, volume(reader.slots), sizeof(real*))
    depthwise.tap_offsets = reserve(&total, job.taps, sizeof(Size))
    depthwise.box_sums = reserve(&total, sums, sizeof(real))
    depthwise.sums = reserve(&total, sums, sizeof(real))
    depthwise.totals = reserve(&total, sums, sizeof(real))
    return total


cdef void point_at_input(
    const Reader* reader, const Box* box, int axis, const real* source, const real* zeros, const real** grid,
    const Size* grid_step,
) noexcept nogil:
    """Fill the grid along one axis and those after it. A NULL `source` stands for zeros."""
    cdef const Span* span = &reader.spans[axis]
    cdef const Axis* window = &reader.axes[axis]
    cdef Size piece, slot, position, mapped, count, index, step = reader.tensor.step[axis]
    cdef const real* pixel
    for piece in range(span.pieces):
        position = box.start[axis] * window.stride - window.before + piece * span.piece_spacing
        slot = 0
        while slot < span.count:
            mapped = source_index(position + slot * span.spacing, window.input, reader.border)
            pixel = source + mapped * step if source and mapped >= 0 else NULL
            count = 1
            if axis < X:
                point_at_input(reader, box, axis + 1, pixel, zeros, grid + slot * grid_step[axis], grid_step)
            elif pixel and mapped == position + slot * span.spacing:
                count = window.input - mapped if span.spacing == 1 else divide_up(window.input - mapped, span.spacing)
                count = min(span.count - slot, count)
                for index in range(count):
                    grid[slot + index] = pixel + index * span.spacing * step
            elif not source:
                count = span.count
                for index in range(count):
                    grid[index] = zeros
            else:
                grid[slot] = pixel if pixel else zeros
            slot += count
        grid += span.count * grid_step[axis]


cdef inline Size grid_slot(const Depthwise* depthwise, Size slot) noexcept nogil:
    """Where a row of the grid has the pointer to a slot of the reader's."""
    cdef Size spacing = depthwise.job.plan.spacing
    return slot if spacing == 1 else slot % spacing * depthwise.grid_reader.spans[X].count + slot // spacing


cdef void fill_grid(
    const Depthwise* depthwise, const Box* box, Size first_group, Size groups, Worker* worker,
) noexcept nogil:
    cdef const Reader* reader = &depthwise.reader
    cdef const real** grid = <const real**>(worker.scratch + depthwise.grid)
    cdef real* patch = <real*>(worker.scratch + depthwise.patch)
    cdef real* zeros = <real*>(worker.scratch + depthwise.zeros)
    cdef Size inputs = depthwise.job.plan.inputs, width = reader.slots[X], row, slot
    if worker.holds < 0:
        worker.holds = 0
        memset(zeros, 0, depthwise.groups * inputs * sizeof(real))
        list_taps(&depthwise.grid_reader, depthwise.grid_step, 1, <Size*>(worker.scratch + depthwise.tap_offsets))
        if not depthwise.in_place:
            for row in range(volume(reader.slots) // width):
                for slot in range(width):
                    grid[row * width + grid_slot(depthwise, slot)] = patch + (row * width + slot) * reader.step[X]
    if depthwise.in_place:
        point_at_input(
            &depthwise.grid_reader, box, 0, reader.tensor.data + first_group * inputs, zeros, grid, depthwise.grid_step
        )
    else:
        read_box(reader, box, first_group * inputs, groups * inputs, patch)


cdef inline void run_box(
    const Depthwise* depthwise, const Box* box, Size groups, const Strip* first, const Size* out_step, char* scratch,
    bint permuted, bint gradient,
) noexcept nogil:
    """Visit a box's strips. `first` has the pointers for its first output and first channel."""
    cdef const KernelPlan* plan = &depthwise.job.plan
    cdef const Span* down = &depthwise.reader.spans[2]
    cdef Size position[AXES]
    cdef Size offset, left, spacing = plan.spacing
    cdef Strip strip = first[0]
    cdef bint in_pairs = False, is_3x3 = plan.axes[2].kernel == plan.axes[X].kernel == 3
    cdef bint pairs = is_3x3 and depthwise.slide == spacing == down.pieces == down.output_slots == down.tap_slots == 1
    position[:] = [0, 0, 0, 0]
    strip.padding = NULL
    # Whether clashing pixels are copied depends on the threads, and a copy's zeros are all multiplied.
    if not depthwise.clashes and plan.axes[X].input >= (
        (LONG_STRIP + MOST_SHARED_TAPS) * spacing * depthwise.reader.spans[X].spacing
    ):
        strip.padding = <real*>(scratch + depthwise.zeros)
    strip.tap_offsets = <Size*>(scratch + depthwise.tap_offsets)
    strip.out_step = out_step[X] * spacing
    strip.next_out = out_step[2] if box.count[2] > 1 else 4 * STRIP * out_step[X]
    while True:
        offset, left = offset_of(position, out_step), box.count[X] - position[X]
        left = left if spacing == 1 else divide_up(left, spacing)
        strip.pixels = <const real**>(scratch + depthwise.grid) + offset_of(position, depthwise.window_step)
        strip.pixels += grid_slot(depthwise, position[X]) - position[X]
        strip.out, strip.residual = first.out + offset, first.residual + offset if first.residual else NULL
        find_taps(plan.axes, 1, box.start[1] + position[1], plan.border == ZEROS, &strip.taps)
        # Which rows go in pairs depends on the threads, so that no row of theirs may be left out.
        find_taps(plan.axes, 2, box.start[2] + position[2], plan.border == ZEROS and not is_3x3, &strip.taps)
        if position[X] == 0:
            in_pairs = TILE_VECTORS > 2 and not (gradient or permuted) and pairs and position[2] + 1 < box.count[2]
        if in_pairs:
            strip.outputs = min(left, STRIP)
            run_pairs(depthwise, &strip, groups)
            position[2] += strip.outputs == left
        elif TILE_VECTORS > 2 and not gradient and left > STRIP:
            strip.outputs = min(left, LONG_STRIP)
            run_vectors(depthwise, strip, groups, Form(LONG_STRIP, 1, permuted, gradient))
        elif not (gradient or permuted) and left <= STRIP // 2:
            strip.outputs = left
            run_vectors(depthwise, strip, groups, Form(STRIP // 2, 1, False, False))
        elif gradient and left >= STRIP:
            # The constant removes a test from every multiplication.
            strip.outputs = STRIP
            run_vectors(depthwise, strip, groups, Form(STRIP, 1, permuted, gradient))
        else:
            strip.outputs = min(left, STRIP)
            run_vectors(depthwise, strip, groups, Form(STRIP, 1, permuted, gradient))
        # Going down a band finds the rows above in the first-level cache. A forward box is such a band already.
        if gradient and next_row(position, box.count):
            continue
        if strip.outputs < left:
            position[X] += strip.outputs * spacing
        elif position[X] % spacing + 1 < min(spacing, box.count[X]):
            position[X] = position[X] % spacing + 1
        elif not gradient and next_row(position, box.count):
            position[X] = 0
        else:
            return


cdef void depthwise_task(const void* shared, Size index, Worker* worker) noexcept nogil:
    cdef const Depthwise* depthwise = <const Depthwise*>shared
    cdef const ConvJob* job = &depthwise.job
    cdef Size boxes = box_count(job.size, job.plan.box)
    # Neighbouring tasks take neighbouring memory, which the layers before and after give to the same thread.
    cdef Size block = index % depthwise.blocks if job.input.channel_step == 1 else index // boxes
    cdef Box box = box_at(
        job.size, job.plan.box, index // depthwise.blocks if job.input.channel_step == 1 else index % boxes
    )
    cdef Size first_group = block * depthwise.groups, groups = min(depthwise.groups, job.plan.groups - first_group)
    cdef Panel panel = Panel(first_group, 0, groups * job.plan.outputs)
    cdef bint staged = job.output.channel_step != 1
    cdef Staging staging
    cdef Size offset = place_outputs(job, box.start, &panel, staging.step)
    cdef Strip first
    fill_grid(depthwise, &box, first_group, groups, worker)
    first.weights = job.prepared + block * depthwise.vectors * packed_panel_size(job)
    first.bias, first.bias_sums = bias_of(job, &panel, NULL), NULL
    first.out, first.residual = job.output.data + offset, job.residual + offset if job.residual else NULL
    if staged:
        staging.data, staging.channel_step = <real*>(worker.scratch + depthwise.staging), 1
        staging.spacing[:] = [1, 1, 1, 1]
        dense_steps(box.count, depthwise.gradient_reader.step[X], staging.step)
        first.out, first.residual = staging.data, staging.data if job.residual else NULL
        if job.residual:
            transfer(job, &box, &panel, &staging, True)
    if job.plan.inputs == job.plan.outputs == 1:
        run_box(depthwise, &box, groups, &first, staging.step, worker.scratch, False, False)
    else:
        run_box(depthwise, &box, groups, &first, staging.step, worker.scratch, True, False)
    if staged:
        store_outputs(job, &box, &panel, &staging)
    elif job.has_epilogue:
        finish_outputs(job, &box, &panel, NULL)


cdef void depthwise_gradient_task(const void* shared, Size index, Worker* worker) noexcept nogil:
    cdef const Depthwise* depthwise = <const Depthwise*>shared
    cdef const ConvJob* job = &depthwise.job
    cdef const Reader* gradient_reader = &depthwise.gradient_reader
    cdef Size partition = index // depthwise.blocks, block = index % depthwise.blocks
    cdef Size first_group = block * depthwise.groups, groups = min(depthwise.groups, job.plan.groups - first_group)
    cdef Size vectors = divide_up(groups, groups_per_vector(&job.plan)), size = vectors * packed_panel_size(job)
    cdef Size boxes = box_count(job.size, job.plan.box), first_channel = first_group * job.plan.outputs
    cdef Size first_box = partition_start(job, partition, boxes), stop_box = partition_start(job, partition + 1, boxes)
    cdef Size box_index, vector, lanes, channel
    cdef real* totals = <real*>(worker.scratch + depthwise.totals)
    cdef real* sums = <real*>(worker.scratch + depthwise.sums)
    cdef bint in_place = job.output.channel_step == 1
    cdef const Size* step = &job.output.step[0] if in_place else &gradient_reader.step[0]
    cdef Strip first
    cdef Box box
    cdef Part part
    first.weights, first.bias, first.residual = <real*>(worker.scratch + depthwise.box_sums), NULL, NULL
    first.bias_sums = first.weights + size
    size += vectors * LANES
    memset(sums, 0, size * sizeof(real))
    for box_index in range(first_box, stop_box):
        if is_stopped(worker, volume(job.plan.box) * size):
            return
        box = box_at(job.size, job.plan.box, box_index)
        fill_grid(depthwise, &box, first_group, groups, worker)
        if in_place:
            first.out = job.output.data + offset_of(box.start, step) + first_channel
        else:
            first.out = <real*>(worker.scratch + depthwise.staging)
            read_box(gradient_reader, &box, first_channel, groups * job.plan.outputs, first.out)
        memset(first.weights, 0, size * sizeof(real))
        if job.plan.inputs == job.plan.outputs == 1:
            run_box(depthwise, &box, groups, &first, step, worker.scratch, False, True)
        else:
            run_box(depthwise, &box, groups, &first, step, worker.scratch, True, True)
        add_vectors(sums, first.weights, size)
        keep_sums_short(totals, sums, size, box_index + 1 - first_box, stop_box - first_box)
    for vector in range(vectors):
        part = part_at(job, block * depthwise.vectors + vector)
        deliver_gradient(job, &part, partition, sums + vector * packed_panel_size(job))
    if job.bias_sums:
        lanes = depthwise.groups_per_vector * job.plan.outputs
        for channel in range(groups * job.plan.outputs):
            job.bias_sums[partition * job.output.channels + first_channel + channel] = sums[
                size - (vectors - channel // lanes) * LANES + channel % lanes
            ]

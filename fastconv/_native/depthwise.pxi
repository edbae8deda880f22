# Depthwise and narrow-group convolution, and its weight gradient. A vector holds the channels of several whole
# groups. Pixels are reached through a grid of pointers, so a channels-last input is read where it lies.

from libc.string cimport memset

from fastconv._native.simd cimport (
    LANES, TILE_VECTORS, divide_up, lane_integer, load, load_part, permute, prefetch_far, real, splat, store,
    store_part, vec,
)
from fastconv._native.tensor cimport (
    AXES, X, ZEROS, Box, Size, box_at, box_count, dense_steps, next_row, offset_of, reserve, source_index, volume,
)
from fastconv._parallel cimport Worker

cdef enum:
    STRIP = 8  # neighbouring outputs in registers
    SHARED_CACHE_BYTES = 32 << 20
    LONG_STRIP = 16  # where there are 32 registers
    MOST_SHARED_TAPS = 7  # neighbouring taps that use each loaded pixel

ctypedef struct Depthwise:
    Job job
    Reader reader
    Reader gradient_reader
    Size grid_step[AXES]
    Size window_step[AXES]
    Size next_row  # from an input pixel to one that is needed soon
    Size groups  # in a task
    Size blocks  # of so many groups
    Size vectors  # in a task
    Size groups_per_vector
    bint outgrows_caches  # only then does fetching the output ahead gain more than it costs
    bint slides  # whether neighbouring taps of neighbouring outputs meet in the same pixels
    lane_integer orders[LANES][LANES]  # for each input of a group, the lane that each output lane takes it from
    # Byte offsets into each thread's scratch memory.
    Size patch
    Size staging
    Size zeros
    Size grid
    Size tap_offsets
    Size box_sums
    Size sums

# One vector of channels at neighbouring outputs.
ctypedef struct Strip:
    const real** pixels
    const real* padding  # the zeros, if a strip whose ends lie there cannot span the input
    const Size* tap_offsets
    const lane_integer* order
    Size input_channel
    int input_lanes
    int output_lanes
    int outputs
    real* weights  # or their gradient
    real* out  # or its gradient
    Size out_step
    Size next_out  # from an output to one that is written soon
    const real* residual
    const real* bias
    real* bias_sums  # beside a weight gradient


cdef inline bint is_sliding(const Span* span) noexcept nogil:
    return span.pieces == span.output_slots == span.tap_slots == 1


cdef Size lay_out_depthwise(Depthwise* depthwise) noexcept nogil:
    cdef const Job* job = &depthwise.job
    cdef const Plan* plan = &job.plan
    cdef Reader* reader = &depthwise.reader
    cdef Size total = 0, member, lane, sums
    cdef Size box[AXES]
    box[:] = [plan.box[0], plan.box[1], plan.box[2], divide_up(plan.box[X], STRIP) * STRIP]
    depthwise.groups_per_vector = groups_per_vector(plan)
    depthwise.vectors = divide_up(plan.panel, groups_per_vector(plan) * plan.outputs)
    depthwise.groups = min(depthwise.vectors * groups_per_vector(plan), plan.groups)
    depthwise.blocks = divide_up(plan.groups, depthwise.groups)
    plan_reader(reader, &job.input, plan.axes, plan.border, box, depthwise.groups * plan.inputs, INTERLEAVED)
    plan_reader(&depthwise.gradient_reader, &job.output, NULL, ZEROS, box, depthwise.groups * plan.outputs, INTERLEAVED)
    dense_steps(reader.slots, 1, depthwise.grid_step)
    output_steps(reader, depthwise.grid_step, depthwise.window_step)
    depthwise.slides = is_sliding(&reader.spans[X])
    depthwise.outgrows_caches = volume(job.size) * job.output.channels * sizeof(real) > SHARED_CACHE_BYTES // 2
    depthwise.next_row = job.input.step[2] * plan.axes[2].stride if plan.box[2] > 1 else 4 * STRIP * job.input.step[X]
    depthwise.next_row *= job.input.channel_step == 1
    for member in range(plan.inputs):
        for lane in range(LANES):
            depthwise.orders[member][lane] = (lane // plan.outputs * plan.inputs + member) % LANES
    sums = depthwise.vectors * (packed_panel_size(job) + LANES)
    depthwise.patch = reserve(&total, 0 if job.input.channel_step == 1 else reader.size, sizeof(real))
    depthwise.staging = reserve(
        &total, 0 if job.output.channel_step == 1 else depthwise.gradient_reader.size, sizeof(real)
    )
    depthwise.zeros = reserve(&total, depthwise.groups * plan.inputs, sizeof(real))
    depthwise.grid = reserve(&total, volume(reader.slots), sizeof(real*))
    depthwise.tap_offsets = reserve(&total, job.taps, sizeof(Size))
    depthwise.box_sums = reserve(&total, sums, sizeof(real))
    depthwise.sums = reserve(&total, sums, sizeof(real))
    return total


cdef void point_at_input(
    const Reader* reader, const Box* box, int axis, const real* source, const real* zeros, const real** grid,
    const Size* grid_step,
) noexcept nogil:
    """Fill the grid along one axis and those after it. A NULL `source` stands for zeros."""
    cdef const Span* span = &reader.spans[axis]
    cdef const Axis* window = &reader.axes[axis]
    cdef Size piece, slot, position, cell, count, index, step = reader.tensor.step[axis]
    cdef const real* pixel
    for piece in range(span.pieces):
        position = box.start[axis] * window.stride - window.before + piece * span.piece_spacing
        slot = 0
        while slot < span.count:
            cell = source_index(position + slot * span.spacing, window.input, reader.border)
            pixel = source + cell * step if source and cell >= 0 else NULL
            count = 1
            if axis < X:
                point_at_input(reader, box, axis + 1, pixel, zeros, grid + slot * grid_step[axis], grid_step)
            elif pixel and span.spacing == 1 and cell == position + slot:
                count = min(span.count - slot, window.input - cell)
                for index in range(count):
                    grid[slot + index] = pixel + index * step
            else:
                grid[slot] = pixel if pixel else zeros
            slot += count
        grid += span.count * grid_step[axis]


cdef void fill_grid(
    const Depthwise* depthwise, const Box* box, Size first_group, Size groups, Worker* worker,
) noexcept nogil:
    cdef const Reader* reader = &depthwise.reader
    cdef const real** grid = <const real**>(worker.scratch + depthwise.grid)
    cdef real* patch = <real*>(worker.scratch + depthwise.patch)
    cdef real* zeros = <real*>(worker.scratch + depthwise.zeros)
    cdef Size inputs = depthwise.job.plan.inputs, slot
    cdef bint in_place = reader.tensor.channel_step == 1
    if worker.holds < 0:
        worker.holds = 0
        memset(zeros, 0, depthwise.groups * inputs * sizeof(real))
        list_taps(reader, depthwise.grid_step, 1, <Size*>(worker.scratch + depthwise.tap_offsets))
        if not in_place:
            for slot in range(volume(reader.slots)):
                grid[slot] = patch + slot * reader.step[X]
    if in_place:
        point_at_input(reader, box, 0, reader.tensor.data + first_group * inputs, zeros, grid, depthwise.grid_step)
    else:
        read_box(reader, box, first_group * inputs, groups * inputs, patch)


# What is constant in one copy of the loops, so that they unroll into registers.
ctypedef struct Form:
    int length  # of a strip
    int rows  # of strips
    bint permuted
    bint gradient


cdef inline void slide(
    const Strip* strip, const real** pixels, Size pixel_step, real* weights, vec* outputs, int taps, Form form,
) noexcept nogil:
    """Add `taps` neighbouring taps to a strip's `outputs`; or, given their gradients, add to those of the taps."""
    cdef vec factors[MOST_SHARED_TAPS]
    cdef vec odd_sums[MOST_SHARED_TAPS]
    cdef vec pixel
    cdef int position, tap
    for tap in range(taps):
        factors[tap] = load(weights + tap * LANES)
        odd_sums[tap] = splat(0)
    for position in range(form.length + taps - 1):
        pixel = load_part(pixels[position * pixel_step] + strip.input_channel, strip.input_lanes)
        if form.permuted:
            pixel = permute(pixel, strip.order)
        for tap in range(taps):
            if not 0 <= position - tap < form.length:
                continue
            if not form.gradient:
                outputs[position - tap] += pixel * factors[tap]
            elif position - tap < strip.outputs and (position - tap) % 2:
                odd_sums[tap] += pixel * outputs[position - tap]
            elif position - tap < strip.outputs:
                factors[tap] += pixel * outputs[position - tap]
    if form.gradient:
        for tap in range(taps):
            store(weights + tap * LANES, factors[tap] + odd_sums[tap])


cdef inline int slide_rows(
    const Depthwise* depthwise, const Strip* strip, Size first_tap, Size pixel_step, vec* outputs, int taps, Form form,
) noexcept nogil:
    """Take `taps` columns of the kernel from `first_tap` on, or several runs of the most. Returns how many."""
    cdef Size width = depthwise.job.plan.axes[X].kernel, tap = first_tap, run
    cdef Size runs = (width - first_tap) // taps if taps == MOST_SHARED_TAPS else 1
    cdef const real** pixels
    while tap < depthwise.job.taps:
        for run in range(runs):
            pixels = strip.pixels + strip.tap_offsets[tap] + run * taps
            # Large kernels often lie on nothing but padding.
            if taps < MOST_SHARED_TAPS or pixels[0] != strip.padding or pixels[form.length + taps - 2] != strip.padding:
                slide(strip, pixels, pixel_step, strip.weights + (tap + run * taps) * LANES, outputs, taps, form)
        tap += width
    return runs * taps


cdef inline void slide_twice(const Depthwise* depthwise, const Strip* strip, vec* outputs) noexcept nogil:
    """A 3x3 kernel is bound by its loads, so strips of two rows share them. Each sum keeps its order."""
    cdef const real** pixels
    cdef int row
    for row in range(4):
        pixels = strip.pixels + row * depthwise.window_step[2]
        if row < 3:
            slide(strip, pixels, 1, strip.weights + 3 * row * LANES, outputs, 3, Form(STRIP, 1, False, False))
        if row > 0:
            slide(
                strip, pixels, 1, strip.weights + 3 * (row - 1) * LANES, outputs + STRIP, 3,
                Form(STRIP, 1, False, False),
            )


cdef inline void store_strip(
    const Depthwise* depthwise, const Strip* strip, Size offset, vec* outputs, int length,
) noexcept nogil:
    cdef Activation activation = depthwise.job.plan.activation
    cdef real* out = strip.out + offset
    cdef int output
    if strip.residual or activation.leaks or activation.clamps:
        for output in range(length):
            if strip.residual and output < strip.outputs:
                outputs[output] += load_part(strip.residual + offset + output * strip.out_step, strip.output_lanes)
            outputs[output] = activate(outputs[output], &activation)
    for output in range(length):
        if output < strip.outputs:
            store_part(out, outputs[output], strip.output_lanes)
            out += strip.out_step


cdef inline void run_strip(const Depthwise* depthwise, Strip strip, Form form) noexcept nogil:
    cdef const Job* job = &depthwise.job
    cdef vec outputs[LONG_STRIP]
    cdef vec bias = load_part(strip.bias, strip.output_lanes) if strip.bias and not form.gradient else splat(0)
    # The rows that the windows reach next.
    cdef const real* ahead = strip.pixels[strip.tap_offsets[job.taps - 1]] + strip.input_channel
    cdef Size ahead_step = job.plan.axes[X].stride * job.input.step[X] * (depthwise.next_row != 0)
    cdef Size width = job.plan.axes[X].kernel, pixel_step = depthwise.window_step[X], member, tap
    cdef int row, output
    for row in range(form.rows):
        for output in range(form.length):
            prefetch_far(ahead + (form.rows + row) * depthwise.next_row + output * ahead_step)
            outputs[row * STRIP + output] = bias
        if form.gradient or depthwise.outgrows_caches:
            for output in range(form.length):
                prefetch_far(strip.out + (form.rows + row) * strip.next_out + output * strip.out_step)
    if form.gradient:
        for output in range(form.length):
            if output < strip.outputs:
                outputs[output] = load_part(strip.out + output * strip.out_step, strip.output_lanes)
                bias += outputs[output]
        store(strip.bias_sums, load(strip.bias_sums) + bias)
    if form.rows == 2:
        slide_twice(depthwise, &strip, outputs)
        store_strip(depthwise, &strip, 0, outputs, STRIP)
        store_strip(depthwise, &strip, strip.next_out, outputs + STRIP, STRIP)
        return
    for member in range(job.plan.inputs if form.permuted else 1):
        strip.order, tap = depthwise.orders[member], 0
        while tap < width:
            if not depthwise.slides or width - tap == 1:
                tap += slide_rows(depthwise, &strip, tap, pixel_step, outputs, 1, form)
            elif width - tap == 2:
                tap += slide_rows(depthwise, &strip, tap, 1, outputs, 2, form)
            elif TILE_VECTORS > 2 and not form.permuted and width - tap >= 7:
                tap += slide_rows(depthwise, &strip, tap, 1, outputs, 7, form)
            elif TILE_VECTORS > 2 and not form.permuted and width - tap == 5:
                tap += slide_rows(depthwise, &strip, tap, 1, outputs, 5, form)
            else:
                tap += slide_rows(depthwise, &strip, tap, 1, outputs, 3, form)
        strip.weights += job.taps * LANES
    if not form.gradient:
        store_strip(depthwise, &strip, 0, outputs, form.length)


cdef inline void run_vectors(const Depthwise* depthwise, Strip strip, Size groups, Form form) noexcept nogil:
    """Take a strip through all of a task's channels."""
    cdef const Plan* plan = &depthwise.job.plan
    cdef Size per_vector = depthwise.groups_per_vector
    strip.input_channel = 0
    while groups > 0:
        strip.input_lanes = min(groups, per_vector) * plan.inputs
        strip.output_lanes = min(groups, per_vector) * plan.outputs
        run_strip(depthwise, strip, form)
        strip.input_channel += strip.input_lanes
        strip.out += strip.output_lanes
        strip.residual += strip.output_lanes if strip.residual else 0
        strip.bias += strip.output_lanes if strip.bias else 0
        strip.weights += plan.inputs * depthwise.job.taps * LANES
        strip.bias_sums += LANES if form.gradient else 0
        groups -= per_vector


cdef inline void run_box(
    const Depthwise* depthwise, const Box* box, Size groups, const Strip* first, const Size* out_step, char* scratch,
    bint permuted, bint gradient,
) noexcept nogil:
    """Visit a box's strips. `first` has the pointers for its first output and first channel."""
    cdef Size position[AXES]
    cdef Size offset, left
    cdef Strip strip = first[0]
    cdef const Span* down = &depthwise.reader.spans[2]
    cdef bint in_pairs = False, is_3x3 = depthwise.job.taps == 9 and depthwise.job.plan.axes[2].kernel == 3
    is_3x3 &= depthwise.job.plan.axes[X].kernel == 3 and depthwise.slides and is_sliding(down)
    position[:] = [0, 0, 0, 0]
    strip.padding = NULL
    if depthwise.job.plan.axes[X].input >= (LONG_STRIP + MOST_SHARED_TAPS) * depthwise.reader.spans[X].spacing:
        strip.padding = <real*>(scratch + depthwise.zeros)
    strip.tap_offsets = <Size*>(scratch + depthwise.tap_offsets)
    strip.out_step, strip.next_out = out_step[X], out_step[2] if box.count[2] > 1 else 4 * STRIP * out_step[X]
    while True:
        offset, left = offset_of(position, out_step), box.count[X] - position[X]
        strip.pixels = <const real**>(scratch + depthwise.grid) + offset_of(position, depthwise.window_step)
        strip.out, strip.residual = first.out + offset, first.residual + offset if first.residual else NULL
        if position[X] == 0:
            in_pairs = TILE_VECTORS > 2 and not (gradient or permuted) and is_3x3 and position[2] + 1 < box.count[2]
        if in_pairs:
            strip.outputs = min(left, STRIP)
            run_vectors(depthwise, strip, groups, Form(STRIP, 2, False, False))
            position[2] += strip.outputs == left
        elif TILE_VECTORS > 2 and not gradient and left > STRIP:
            strip.outputs = min(left, LONG_STRIP)
            run_vectors(depthwise, strip, groups, Form(LONG_STRIP, 1, permuted, gradient))
        elif gradient and left >= STRIP:
            # The constant removes a test from every multiplication.
            strip.outputs = STRIP
            run_vectors(depthwise, strip, groups, Form(STRIP, 1, permuted, gradient))
        else:
            strip.outputs = min(left, STRIP)
            run_vectors(depthwise, strip, groups, Form(STRIP, 1, permuted, gradient))
        if gradient:
            # Going down a band finds the rows above in the first-level cache. A forward box is such a band already.
            position[X] += 0 if next_row(position, box.count) else strip.outputs
            if position[X] >= box.count[X]:
                return
        elif strip.outputs < left:
            position[X] += strip.outputs
        elif next_row(position, box.count):
            position[X] = 0
        else:
            return


cdef void depthwise_task(const void* shared, Size index, Worker* worker) noexcept nogil:
    cdef const Depthwise* depthwise = <const Depthwise*>shared
    cdef const Job* job = &depthwise.job
    cdef Size boxes = box_count(job.size, job.plan.box), block = index // boxes
    cdef Box box = box_at(job.size, job.plan.box, index % boxes)
    cdef Size first_group = block * depthwise.groups, groups = min(depthwise.groups, job.plan.groups - first_group)
    cdef Panel panel = Panel(first_group, 0, groups * job.plan.outputs)
    cdef bint staged = job.output.channel_step != 1
    cdef Staging staging
    cdef Size offset = place_outputs(job, box.start, &panel, staging.step)
    cdef Strip first
    fill_grid(depthwise, &box, first_group, groups, worker)
    first.weights = job.prepared + block * depthwise.vectors * packed_panel_size(job)
    first.bias, first.bias_sums = bias_of(job, &panel), NULL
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
        transfer(job, &box, &panel, &staging, False)


cdef void depthwise_gradient_task(const void* shared, Size index, Worker* worker) noexcept nogil:
    cdef const Depthwise* depthwise = <const Depthwise*>shared
    cdef const Job* job = &depthwise.job
    cdef const Reader* gradient_reader = &depthwise.gradient_reader
    cdef Size partition = index // depthwise.blocks, block = index % depthwise.blocks
    cdef Size first_group = block * depthwise.groups, groups = min(depthwise.groups, job.plan.groups - first_group)
    cdef Size vectors = divide_up(groups, groups_per_vector(&job.plan)), size = vectors * packed_panel_size(job)
    cdef Size boxes = box_count(job.size, job.plan.box), first_channel = first_group * job.plan.outputs
    cdef Size box_index, vector, lanes, channel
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
    for box_index in range(partition_start(job, partition, boxes), partition_start(job, partition + 1, boxes)):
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
    for vector in range(vectors):
        part = part_at(job, block * depthwise.vectors + vector)
        deliver_gradient(job, &part, partition, sums + vector * packed_panel_size(job))
    if job.bias_sums:
        lanes = depthwise.groups_per_vector * job.plan.outputs
        for channel in range(groups * job.plan.outputs):
            job.bias_sums[partition * job.output.channels + first_channel + channel] = sums[
                size - (vectors - channel // lanes) * LANES + channel % lanes
            ]

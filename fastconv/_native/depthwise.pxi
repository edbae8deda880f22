# Depthwise and narrow-group convolution, and its weight gradient. A vector holds the channels of several whole
# groups. Pixels are reached through a grid of pointers, so a channels-last input is read where it lies.

from libc.string cimport memset

from fastconv._native.simd cimport (
    LANES, TILE_VECTORS, divide_up, lane_integer, load, load_part, permute, real, splat, store, store_part, vec,
)
from fastconv._native.tensor cimport (
    AXES, X, ZEROS, Box, Size, box_at, box_count, dense_steps, next_row, offset_of, reserve, source_index, volume,
)
from fastconv._parallel cimport Worker

cdef enum:
    STRIP = 8  # neighbouring outputs in registers
    MOST_SHARED_TAPS = 7  # neighbouring taps that use each loaded pixel

ctypedef struct Depthwise:
    Job job
    Reader reader
    Reader gradient_reader
    Size grid_step[AXES]
    Size window_step[AXES]
    Size groups  # in a task
    Size blocks  # of so many groups
    Size vectors  # in a task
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

# One vector of channels at STRIP neighbouring outputs.
ctypedef struct Strip:
    const real** pixels
    Size input_channel
    int input_lanes
    int output_lanes
    int outputs
    real* weights  # or their gradient
    real* out  # or its gradient
    Size out_step
    const real* residual
    const real* bias


cdef Size lay_out_depthwise(Depthwise* depthwise) noexcept nogil:
    cdef const Job* job = &depthwise.job
    cdef const Plan* plan = &job.plan
    cdef Reader* reader = &depthwise.reader
    cdef Size total = 0, member, lane, sums
    cdef Size box[AXES]
    box[:] = [plan.box[0], plan.box[1], plan.box[2], divide_up(plan.box[X], STRIP) * STRIP]
    depthwise.vectors = divide_up(plan.panel, groups_per_vector(plan) * plan.outputs)
    depthwise.groups = min(depthwise.vectors * groups_per_vector(plan), plan.groups)
    depthwise.blocks = divide_up(plan.groups, depthwise.groups)
    plan_reader(reader, &job.input, plan.axes, plan.border, box, depthwise.groups * plan.inputs, INTERLEAVED)
    plan_reader(&depthwise.gradient_reader, &job.output, NULL, ZEROS, box, depthwise.groups * plan.outputs, INTERLEAVED)
    dense_steps(reader.slots, 1, depthwise.grid_step)
    output_steps(reader, depthwise.grid_step, depthwise.window_step)
    depthwise.slides = reader.spans[X].pieces == 1 and reader.spans[X].output_slots == reader.spans[X].tap_slots == 1
    for member in range(plan.inputs):
        for lane in range(LANES):
            depthwise.orders[member][lane] = (lane // plan.outputs * plan.inputs + member) % LANES
    sums = depthwise.vectors * packed_panel_size(job)
    depthwise.patch = reserve(&total, 0 if job.input.channel_step == 1 else reader.size, sizeof(real))
    depthwise.staging = reserve(&total, 0 if job.output.channel_step == 1 else depthwise.gradient_reader.size, sizeof(real))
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
    cdef Size piece, slot, position, cell, step = reader.tensor.step[axis]
    cdef const real* pixel
    for piece in range(span.pieces):
        position = box.start[axis] * window.stride - window.before + piece * span.piece_spacing
        for slot in range(span.count):
            cell = source_index(position + slot * span.spacing, window.input, reader.border)
            pixel = source + cell * step if source and cell >= 0 else NULL
            if axis == X:
                grid[slot] = pixel if pixel else zeros
            else:
                point_at_input(reader, box, axis + 1, pixel, zeros, grid + slot * grid_step[axis], grid_step)
        grid += span.count * grid_step[axis]


cdef void fill_grid(const Depthwise* depthwise, const Box* box, Size first_group, Size groups, Worker* worker) noexcept nogil:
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


cdef inline void slide(
    const Strip* strip, const real** pixels, Size pixel_step, const lane_integer* order, real* weights,
    vec* outputs, int taps, bint gradient,
) noexcept nogil:
    """Add `taps` neighbouring taps to a strip's `outputs`; or, given their gradients, add to those of the taps."""
    cdef vec factors[MOST_SHARED_TAPS]
    cdef vec odd_sums[MOST_SHARED_TAPS]
    cdef vec pixel
    cdef int position, tap, output
    for tap in range(taps):
        factors[tap] = load(weights + tap * LANES)
        odd_sums[tap] = splat(0)
    for position in range(STRIP + taps - 1):
        pixel = load_part(pixels[position * pixel_step] + strip.input_channel, strip.input_lanes)
        if order:
            pixel = permute(pixel, order)
        for tap in range(taps):
            output = position - tap
            if not 0 <= output < STRIP:
                continue
            if not gradient:
                outputs[output] += pixel * factors[tap]
            elif output < strip.outputs and output % 2:
                odd_sums[tap] += pixel * outputs[output]
            elif output < strip.outputs:
                factors[tap] += pixel * outputs[output]
    if gradient:
        for tap in range(taps):
            store(weights + tap * LANES, factors[tap] + odd_sums[tap])


cdef inline void slide_rows(
    const Strip* strip, const Size* tap_offsets, Size width, Size rows, Size pixel_step, const lane_integer* order,
    real* weights, vec* outputs, int taps, bint gradient,
) noexcept nogil:
    cdef Size row
    for row in range(rows):
        slide(strip, strip.pixels + tap_offsets[row * width], pixel_step, order, weights + row * width * LANES, outputs, taps, gradient)


cdef inline void run_strip(
    const Depthwise* depthwise, Strip strip, const Size* tap_offsets, bint permuted, bint gradient,
) noexcept nogil:
    cdef const Job* job = &depthwise.job
    cdef vec outputs[STRIP]
    cdef vec bias = load_part(strip.bias, strip.output_lanes) if strip.bias and not gradient else splat(0)
    cdef Size width = job.plan.axes[X].kernel, rows = job.plan.axes[1].kernel * job.plan.axes[2].kernel, member, tap, left
    cdef real* weights
    cdef const lane_integer* order = NULL
    cdef int output, taken
    for output in range(STRIP):
        outputs[output] = bias
        if gradient and output < strip.outputs:
            outputs[output] = load_part(strip.out + output * strip.out_step, strip.output_lanes)
    for member in range(job.plan.inputs if permuted else 1):
        if permuted:
            order = depthwise.orders[member]
        tap = 0
        while tap < width:
            left, weights = width - tap, strip.weights + (member * job.taps + tap) * LANES
            if not depthwise.slides or left == 1:
                taken = 1
                slide_rows(&strip, tap_offsets + tap, width, rows, depthwise.window_step[X], order, weights, outputs, 1, gradient)
            elif left == 2:
                taken = 2
                slide_rows(&strip, tap_offsets + tap, width, rows, 1, order, weights, outputs, 2, gradient)
            elif TILE_VECTORS > 2 and left >= 7:
                taken = 7
                slide_rows(&strip, tap_offsets + tap, width, rows, 1, order, weights, outputs, 7, gradient)
            elif TILE_VECTORS > 2 and left == 5:
                taken = 5
                slide_rows(&strip, tap_offsets + tap, width, rows, 1, order, weights, outputs, 5, gradient)
            else:
                taken = 3
                slide_rows(&strip, tap_offsets + tap, width, rows, 1, order, weights, outputs, 3, gradient)
            tap += taken
    if gradient:
        return
    cdef Activation activation = job.plan.activation
    for output in range(STRIP):
        if output < strip.outputs:
            if strip.residual:
                outputs[output] += load_part(strip.residual + output * strip.out_step, strip.output_lanes)
            if activation.leaks or activation.clamps:
                outputs[output] = activate(outputs[output], &activation)
            store_part(strip.out + output * strip.out_step, outputs[output], strip.output_lanes)


cdef inline void run_box(
    const Depthwise* depthwise, const Box* box, Size groups, const Strip* first, const Size* out_step, char* scratch,
    bint permuted, bint gradient,
) noexcept nogil:
    """Visit a box's strips in memory order. `first` has the pointers for its first output and first channel."""
    cdef const Plan* plan = &depthwise.job.plan
    cdef const Size* tap_offsets = <Size*>(scratch + depthwise.tap_offsets)
    cdef Size per_vector = groups_per_vector(plan), panel_size = packed_panel_size(&depthwise.job), group, offset
    cdef Size position[AXES]
    cdef Strip strip
    position[:] = [0, 0, 0, 0]
    strip.out_step = out_step[X]
    while True:
        strip.pixels = <const real**>(scratch + depthwise.grid) + offset_of(position, depthwise.window_step)
        strip.outputs = min(box.count[X] - position[X], STRIP)
        strip.weights, offset, group = first.weights, offset_of(position, out_step), 0
        while group < groups:
            strip.input_channel = group * plan.inputs
            strip.input_lanes = min(groups - group, per_vector) * plan.inputs
            strip.output_lanes = min(groups - group, per_vector) * plan.outputs
            strip.out = first.out + offset + group * plan.outputs
            strip.residual = first.residual + offset + group * plan.outputs if first.residual else NULL
            strip.bias = first.bias + group * plan.outputs if first.bias else NULL
            if gradient and strip.outputs == STRIP:
                # The constant removes a test from every multiplication.
                strip.outputs = STRIP
                run_strip(depthwise, strip, tap_offsets, permuted, gradient)
            else:
                run_strip(depthwise, strip, tap_offsets, permuted, gradient)
            strip.weights += panel_size
            group += per_vector
        position[X] += STRIP
        if position[X] >= box.count[X]:
            position[X] = 0
            if not next_row(position, box.count):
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
    first.bias = bias_of(job, &panel)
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
    cdef Size boxes = box_count(job.size, job.plan.box), first_channel = first_group * job.plan.outputs, box_index, vector
    cdef real* sums = <real*>(worker.scratch + depthwise.sums)
    cdef bint in_place = job.output.channel_step == 1
    cdef const Size* step = &job.output.step[0] if in_place else &gradient_reader.step[0]
    cdef Strip first
    cdef Box box
    cdef Part part
    first.weights, first.bias, first.residual = <real*>(worker.scratch + depthwise.box_sums), NULL, NULL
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

# Direct and im2col convolution: a box of outputs times a panel of weights. They differ only in the patch's layout.
# Builds on epilogue.pxi, job.pxi, prefetch.pxi, reader.pxi, rounding.pxi, tile.pxi and weights.pxi.

from fastconv._core.parallel cimport Worker, is_stopped
from fastconv._core.shared cimport CHANNEL_VECTORS, MOST_UNCARRIED, PACKED, PIXEL_VECTORS, RAW
from fastconv._native.base.activation cimport leak_and_clamp
from fastconv._native.base.simd cimport LANES, load, load_part, real, store, vec
from fastconv._native.base.tensor cimport (
    AXES, X, Axis, Box, Size, box_at, box_count, dense_steps, next_row, off_power_of_two, offset_of, reserve, volume,
)
from fastconv._native.conv.plan cimport ConvJob, InputMap, Panel, KernelPlan, Staging

ctypedef struct Direct:
    ConvJob job
    Reader reader
    bint reads_in_place
    Size window_step[AXES]
    WeightCache cache
    # Byte offsets into each thread's scratch memory.
    Size patch
    Size staging
    Size totals
    Size bias
    Size row_offsets
    Size depth_offsets
    Size unrounded  # weights
    Size pixel_offsets


cdef bint is_pointwise(const KernelPlan* plan) noexcept nogil:
    """Whether each output reads one input position, inside the array."""
    cdef const Axis* window
    cdef int axis
    for axis in range(AXES):
        window = &plan.axes[axis]
        if window.kernel > 1 or not (window.output - 1) * window.stride - window.input < window.before <= 0:
            return False
    return True


cdef inline bint carries(const ConvJob* job) noexcept nogil:
    return job.plan.inputs * job.taps > MOST_UNCARRIED and not job.plan.rounds


cdef Size lay_out_direct(Direct* direct) noexcept nogil:
    cdef const ConvJob* job = &direct.job
    cdef const KernelPlan* plan = &job.plan
    cdef bint by_pixels = plan.method == PIXEL_VECTORS
    cdef Size total = 0, pixels = volume(plan.box)
    cdef int axis
    plan_reader(
        &direct.reader, &job.input, plan.axes, plan.border, plan.box, plan.inputs,
        ROWS if by_pixels else CHANNELS_LAST if plan.rounds else natural_arrangement(&job.input), plan.unfold,
    )
    direct.reads_in_place = not by_pixels and not plan.unfold and job.input.channel_step == 1 and is_pointwise(plan)
    direct.reads_in_place &= job.input_map.factors == NULL
    output_steps(&direct.reader, direct.reader.step, direct.window_step)
    cdef bint has_patch = plan.rounds or not direct.reads_in_place
    for axis in range(0 if has_patch else AXES):
        direct.window_step[axis] = plan.axes[axis].stride * job.input.step[axis]
    direct.patch = reserve(&total, direct.reader.size * has_patch, sizeof(real))
    cdef Size staged = pixels // plan.box[X] * direct.window_step[2] if plan.joins_rows else pixels
    direct.staging = reserve(&total, (off_power_of_two(staged) if by_pixels else staged) * plan.panel, sizeof(real))
    direct.totals = reserve(&total, staged * plan.panel if carries(job) else 0, sizeof(real))
    direct.bias = reserve(&total, plan.panel, sizeof(real))
    direct.cache = reserve_cache(job, full_part_size(job, plan.rounds) if job.stage == RAW else 0, &total)
    direct.unrounded = reserve(&total, full_part_size(job, False) * (plan.rounds and job.stage == RAW), sizeof(real))
    direct.pixel_offsets = reserve(&total, volume(direct.reader.slots) * plan.rounds, sizeof(Size))
    direct.row_offsets = reserve(&total, max(pixels, plan.panel), sizeof(Size))
    direct.depth_offsets = reserve(&total, plan.chunk * job.taps, sizeof(Size))
    return total


cdef inline Size single_step(const Size* count, const Size* step) noexcept nogil:
    """The step between a box's positions in C order if it never changes, and otherwise 0."""
    cdef Size found = 0, positions = 1
    cdef int axis
    for axis in range(X, -1, -1):
        if count[axis] > 1:
            if positions == 1:
                found = step[axis]
            elif step[axis] != found * positions:
                return 0
            positions *= count[axis]
    return found if positions > 1 else 1


cdef void multiply_taps(const Direct* direct, const Part* part, const Product* whole, Size ahead_bytes) noexcept nogil:
    """Each rounded pixel has a scale of its own, so each tap is a product of its own."""
    cdef const ConvJob* job = &direct.job
    cdef Product product = whole[0]
    cdef Size tap
    product.depth_offsets = IN_ORDER
    for tap in range(job.taps):
        use_pairs(&product, part.inputs, whole.vectors + tap * rounded_tap_size(&job.plan), job.plan.vnni)
        product.scalars = whole.scalars + whole.depth_offsets[tap]
        product.row_scales = product.scalars + product.depth
        product.bias = whole.bias if tap == job.taps - 1 else NULL
        product.activation = whole.activation if tap == job.taps - 1 else NULL
        multiply(&product, ahead_bytes // job.taps)
        product.addend = product.out
        product.ahead += ahead_bytes // job.taps


cdef void multiply_panel(
    const Direct* direct, Size panel_index, const real* patch, Product* product, Worker* worker,
) noexcept nogil:
    """Sum over all input channels, a chunk at a time, into a product whose rows and output are set."""
    cdef const ConvJob* job = &direct.job
    cdef const real* bias = product.bias
    cdef char* scratch = worker.scratch
    cdef real* weights
    cdef Size chunk, ahead_bytes = 0
    cdef bint streams = (job.stage == PACKED or job.plan.keeps) and job.chunks * job.panels > 1
    cdef const char* queued = NULL
    cdef Part part
    if not (streams and packed_size(job) * sizeof(real) > MOST_RESIDENT_BYTES):
        # The micro-kernel fetches a single run at no cost, and evenly.
        queued = take_run(product.queue, &ahead_bytes)
        ahead_bytes //= job.chunks
    for chunk in range(job.chunks):
        part = part_at(job, panel_index * job.chunks + chunk)
        if is_stopped(worker, product.rows * part.size):
            return
        if job.stage == PACKED:
            weights = packed_part(job, &part, panel_index * job.chunks + chunk)
        elif not is_in_cache(&direct.cache, panel_index * job.chunks + chunk, scratch, &weights):
            pack_part(job, &part, weights, <real*>(scratch + direct.unrounded))
        product.first_term, product.depth = part.first_input * job.taps, part.inputs * job.taps
        product.bias = bias if chunk == job.chunks - 1 else NULL
        product.activation = &job.plan.clamp if chunk == job.chunks - 1 else NULL
        product.scalars, product.vectors = patch + part.first_input * direct.reader.channel_step, weights
        if queued:
            product.ahead = queued + chunk * ahead_bytes
        elif streams:
            ahead_bytes = (full_part_size(job, True) if job.plan.rounds else part.size) * sizeof(real)
            product.ahead = <const char*>weights + ahead_bytes
        if job.plan.rounds:
            multiply_taps(direct, &part, product, ahead_bytes)
        else:
            multiply(product, ahead_bytes)
        product.addend = product.out


cdef void multiply_rows(
    const Direct* direct, Size panel_index, Box box, const real* patch, Product* product, const Size* out_step,
    Worker* worker,
) noexcept nogil:
    """With pixels along the vectors, each row of the box is a product of its own."""
    cdef const ConvJob* job = &direct.job
    cdef const real* weights = job.prepared + panel_index * packed_panel_size(job)
    cdef const real* bias = product.bias
    cdef const real* addend = product.addend
    cdef real* out = product.out
    cdef Size position[AXES]
    cdef Size chunk, first, offset, listed_depth = 0
    cdef int axis
    position[:] = [0, 0, 0, 0]
    if job.plan.joins_rows:
        box.count[X], box.count[2] = (box.count[2] - 1) * direct.window_step[2] + box.count[X], 1
    # Rows that follow one another in both the patch and the output make one long row.
    for axis in range(X - 1, -1, -1):
        if direct.window_step[axis] == out_step[axis] == box.count[X]:
            box.count[X], box.count[axis] = box.count[X] * box.count[axis], 1
    product.columns = box.count[X]
    while True:
        offset = offset_of(position, out_step)
        product.out, product.addend = out + offset, addend + offset if addend else NULL
        for chunk in range(job.chunks):
            first = chunk * job.plan.chunk
            product.first_term = first * job.taps
            product.depth = min(job.plan.chunk, job.plan.inputs - first) * job.taps
            if is_stopped(worker, product.rows * product.columns * product.depth):
                return
            product.bias = bias if chunk == job.chunks - 1 else NULL
            product.activation = &job.plan.clamp if chunk == job.chunks - 1 else NULL
            if product.depth != listed_depth:
                listed_depth = product.depth
                list_multiples(product.rows, listed_depth, <Size*>product.row_offsets)
            product.scalars = weights + first * job.taps * job.plan.panel
            product.vectors = patch + offset_of(position, direct.window_step) + first * direct.reader.channel_step
            multiply(product, 0)
            product.addend = product.out
        if not next_row(position, box.count):
            return


cdef inline bint can_map_input(const ConvJob* job) noexcept nogil:
    cdef bint is_plain = job.plan.method == CHANNEL_VECTORS and job.plan.groups == 1 and not job.plan.unfold
    return is_plain and job.input.channel_step == 1 and is_pointwise(&job.plan)


cdef inline void map_pixel(InputMap map, const real* source, real* target, Size channels, bint clamps) noexcept nogil:
    """The last vector may reach into the next pixel of the patch, which is written later."""
    cdef Size channel = 0
    cdef int lanes = channels % LANES
    cdef vec value
    while channel + LANES <= channels:
        value = load(source + channel) * load(map.factors + channel) + load(map.terms + channel)
        store(target + channel, leak_and_clamp(value, &map.clamp) if clamps else value)
        channel += LANES
    if lanes:
        value = load_part(source + channel, lanes) * load_part(map.factors + channel, lanes)
        store(target + channel, leak_and_clamp(value + load_part(map.terms + channel, lanes), &map.clamp))


cdef inline real* locate_pixels(const ConvJob* job, const Box* box, Size group, Size* step) noexcept nogil:
    """The first input that a box of a pointwise layer reads, and the steps to the others."""
    cdef real* first = job.input.data + group * job.plan.inputs
    cdef int axis
    for axis in range(AXES):
        step[axis] = job.plan.axes[axis].stride * job.input.step[axis]
        first += box.start[axis] * step[axis] - job.plan.axes[axis].before * job.input.step[axis]
    return first


cdef void round_patch(const Direct* direct, const Box* box, Size group, char* scratch) noexcept nogil:
    """Each chunk of a pixel's channels gives way to its words, and then its scale."""
    cdef const ConvJob* job = &direct.job
    cdef const Reader* reader = &direct.reader
    cdef real* patch = <real*>(scratch + direct.patch)
    cdef Size* offsets = <Size*>(scratch + direct.pixel_offsets)
    cdef const Size* targets = offsets
    cdef const real* source = patch
    cdef Size count[AXES]
    cdef Size step[AXES]
    cdef Size chunk, first, length
    cdef int axis
    if direct.reads_in_place:
        count, step, targets = box.count, reader.step, <Size*>(scratch + direct.row_offsets)
        source = locate_pixels(job, box, group, step)
    else:
        count, step = reader.slots, reader.step
        for axis in range(AXES):
            count[axis] -= (reader.box[axis] - box.count[axis]) * reader.spans[axis].output_slots
    list_pixels(count, step, offsets)
    for chunk in range(job.chunks):
        first = chunk * job.plan.chunk
        length = min(job.plan.chunk, job.plan.inputs - first)
        round_rows(RowsToRound(
            source + first, offsets, patch + first, patch + first + pairs(length), targets, volume(count), length,
            factors_of(job, group, first, False),
        ))


cdef void read_mapped_box(const Direct* direct, const Box* box, real* patch) noexcept nogil:
    cdef const ConvJob* job = &direct.job
    cdef InputMap map = job.input_map
    cdef const real* source
    cdef real* target
    cdef Size position[AXES]
    cdef Size step[AXES]
    cdef const real* first = locate_pixels(job, box, 0, step)
    cdef Size x, channels = job.plan.inputs
    position[:] = [0, 0, 0, 0]
    while True:
        map.factors = job.input_map.factors + (box.start[0] + position[0]) * map.factor_step
        map.terms = job.input_map.terms + (box.start[0] + position[0]) * map.term_step
        source, target = first + offset_of(position, step), patch + offset_of(position, direct.window_step)
        for x in range(box.count[X]):
            if map.clamp.leaks or map.clamp.clamps:
                map_pixel(map, source + x * step[X], target + x * direct.window_step[X], channels, True)
            else:
                map_pixel(map, source + x * step[X], target + x * direct.window_step[X], channels, False)
        if not next_row(position, box.count):
            return


cdef void direct_task(const void* shared, Size index, Worker* worker) noexcept nogil:
    cdef const Direct* direct = <const Direct*>shared
    cdef const ConvJob* job = &direct.job
    cdef const KernelPlan* plan = &job.plan
    cdef Size panel_index = index % (plan.groups * job.panels), box_index = index // (plan.groups * job.panels)
    if job.redo and not job.redo[box_index]:
        return
    cdef bint by_pixels = plan.method == PIXEL_VECTORS, staged
    cdef Box box = box_at(job.size, plan.box, box_index)
    cdef Panel panel = panel_at(job, panel_index)
    cdef real* patch = <real*>(worker.scratch + direct.patch)
    cdef Size* row_offsets = <Size*>(worker.scratch + direct.row_offsets)
    cdef Size* depth_offsets = <Size*>(worker.scratch + direct.depth_offsets)
    cdef Size step[AXES]
    cdef Size offset = place_outputs(job, box.start, &panel, step)
    cdef Product product = plain_product()
    cdef Staging staging
    cdef PrefetchQueue queue
    cdef Box following, room
    cdef Size input_step[AXES]

    if worker.holds < 0:
        clear_cache(&direct.cache, worker.scratch)
        list_taps(&direct.reader, direct.reader.step, 1 if plan.rounds else plan.chunk, depth_offsets)
    if worker.holds != index // job.panels:
        worker.holds = index // job.panels
        if job.input_map.factors:
            read_mapped_box(direct, &box, patch)
        elif not direct.reads_in_place:
            read_box(&direct.reader, &box, panel.group * plan.inputs, plan.inputs, patch)
        if not by_pixels:
            list_pixels(box.count, direct.window_step, row_offsets)
        if plan.rounds:
            round_patch(direct, &box, panel.group, worker.scratch)
    if direct.reads_in_place and not plan.rounds:
        patch = locate_pixels(job, &box, panel.group, input_step)

    product.out_step = job.output.channel_step if by_pixels else single_step(box.count, step)
    staged = job.phases > 1 or (step[X] != 1 if by_pixels else job.output.channel_step != 1 or not product.out_step)
    staged |= plan.joins_rows
    if staged:
        room = box
        room.count[X] = direct.window_step[2] if plan.joins_rows else box.count[X]
        staging.data = <real*>(worker.scratch + direct.staging)
        staging.channel_step = off_power_of_two(volume(room.count)) if by_pixels else 1
        staging.spacing[:] = [1, 1, 1, 1]
        dense_steps(room.count, 1 if by_pixels else plan.panel, staging.step)
        product.out, product.out_step = staging.data, staging.channel_step if by_pixels else plan.panel
        if job.residual:
            transfer(job, &box, &panel, &staging, True)
            product.addend = staging.data
    else:
        product.out = job.output.data + offset
        product.addend = job.residual + offset if job.residual else NULL
    clear_queue(&queue)
    if panel_index == plan.groups * job.panels - 1 and box_index + 1 < box_count(job.size, plan.box) and not job.redo:
        following = box_at(job.size, plan.box, box_index + 1)
        queue_box(&queue, &job.input, plan.axes, &following, 0, plan.inputs)
    if staged and plan.placements[X].output_step == 1:
        queue_box(&queue, &job.output, NULL, &box, panel.group * plan.outputs + panel.first, panel.count)
    cdef Size products = job.taps if plan.rounds else 1  # for each chunk
    pace_queue(&queue, volume(box.count), panel.count, plan.chunk * job.taps // products, job.chunks * products)
    product.queue = &queue
    if carries(job):
        product.totals, product.terms = <real*>(worker.scratch + direct.totals), plan.inputs * job.taps
    product.row_offsets, product.depth_offsets = row_offsets, depth_offsets
    product.bias = bias_of(job, &panel, <real*>(worker.scratch + direct.bias))
    if by_pixels:
        product.pixel_columns, product.rows = True, panel.count
        multiply_rows(direct, panel_index, box, patch, &product, &staging.step[0] if staged else &step[0], worker)
    else:
        product.rows, product.columns, product.vector_step = volume(box.count), panel.count, plan.panel
        product.skips_zeros = plan.skips_zeros
        multiply_panel(direct, panel_index, patch, &product, worker)
    if staged:
        store_outputs(job, &box, &panel, &staging)
    elif job.has_epilogue:
        finish_outputs(job, &box, &panel, NULL)

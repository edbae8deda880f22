# The direct and im2col weight gradients: the forward product with the roles of taps and positions exchanged.
# Builds on prefetch.pxi, reader.pxi, rounding.pxi, tile.pxi and weights.pxi.

from libc.string cimport memset

from fastconv._core.parallel cimport Worker, is_stopped
from fastconv._core.shared cimport PIXEL_VECTORS
from fastconv._native.base.simd cimport LANES, TILE_ROWS, TILE_VECTORS, lane_sum, load_part, real, splat, vec
from fastconv._native.base.tensor cimport (
    AXES, X, ZEROS, Box, Size, box_at, box_count, dense_steps, next_row, off_power_of_two, offset_of, reserve, volume,
)
from fastconv._native.conv.plan cimport ConvJob, KernelPlan

ctypedef struct DirectGradient:
    ConvJob job
    Reader reader
    Reader gradient_reader
    Size window_step[AXES]
    # Byte offsets into each thread's scratch memory.
    Size patch
    Size gradients
    Size sums
    Size totals
    Size pixel_offsets
    Size tap_offsets
    Size channel_offsets
    Size rounded_inputs
    Size rounded_gradients
    Size word_offsets


cdef Size lay_out_direct_gradient(DirectGradient* direct) noexcept nogil:
    cdef const ConvJob* job = &direct.job
    cdef const KernelPlan* plan = &job.plan
    cdef bint by_pixels = plan.method == PIXEL_VECTORS
    cdef Size total = 0
    plan_reader(
        &direct.reader, &job.input, plan.axes, plan.border, plan.box, plan.chunk,
        ROWS if by_pixels else CHANNELS_LAST if plan.rounds else natural_arrangement(&job.input), plan.unfold,
    )
    plan_reader(
        &direct.gradient_reader, &job.output, NULL, ZEROS, plan.box, plan.panel, ROWS if by_pixels else CHANNELS_LAST
    )
    output_steps(&direct.reader, direct.reader.step, direct.window_step)
    direct.patch = reserve(&total, direct.reader.size, sizeof(real))
    direct.gradients = reserve(&total, direct.gradient_reader.size, sizeof(real))
    direct.sums = reserve(&total, plan.chunk * job.taps * plan.panel, sizeof(real))
    direct.totals = reserve(&total, plan.chunk * job.taps * plan.panel, sizeof(real))
    direct.pixel_offsets = reserve(&total, volume(plan.box), sizeof(Size))
    direct.tap_offsets = reserve(&total, plan.chunk * job.taps + TILE_ROWS, sizeof(Size))
    direct.channel_offsets = reserve(&total, plan.chunk, sizeof(Size))
    cdef Size words = pairs(volume(plan.box)) + 1 if plan.rounds else 0
    direct.rounded_inputs = reserve(&total, words * off_power_of_two(plan.chunk), sizeof(real))
    direct.rounded_gradients = reserve(&total, words * plan.panel, sizeof(real))
    direct.word_offsets = reserve(&total, words, sizeof(Size))
    return total


cdef inline void correlate_rows(
    const DirectGradient* direct, const Box* box, const real* patch, const Size* tap_offsets, int taps,
    const real* gradients, real* sums, Size sum_step, int channels,
) noexcept nogil:
    """Dot products along the box's rows, of TILE_ROWS taps (of which `taps` count) with a few gradient channels."""
    cdef vec partial[TILE_ROWS][TILE_VECTORS]
    cdef vec line[TILE_VECTORS]
    cdef Size position[AXES]
    cdef Size x, width = box.count[X]
    cdef const real* row
    cdef const real* gradient_row
    cdef int tap, channel, lanes
    cdef vec pixels
    position[:] = [0, 0, 0, 0]
    for tap in range(TILE_ROWS):
        for channel in range(channels):
            partial[tap][channel] = splat(0)
    while True:
        row = patch + offset_of(position, direct.window_step)
        gradient_row = gradients + offset_of(position, direct.gradient_reader.step)
        x = 0
        while x < width:
            lanes = min(width - x, LANES)
            for channel in range(channels):
                line[channel] = load_part(gradient_row + channel * direct.gradient_reader.channel_step + x, lanes)
            for tap in range(TILE_ROWS):
                pixels = load_part(row + tap_offsets[tap] + x, lanes)
                for channel in range(channels):
                    partial[tap][channel] += pixels * line[channel]
            x += LANES
        if not next_row(position, box.count):
            break
    for tap in range(TILE_ROWS):
        if tap < taps:
            for channel in range(channels):
                sums[channel * sum_step + tap] += lane_sum(partial[tap][channel])


cdef void add_by_pixels(const DirectGradient* direct, const Part* part, const Box* box, char* scratch) noexcept nogil:
    cdef Size depth = part.inputs * direct.job.taps, channel = 0, tap, count
    cdef const real* patch = <real*>(scratch + direct.patch)
    cdef const Size* tap_offsets = <Size*>(scratch + direct.tap_offsets)
    cdef const real* gradients
    cdef real* sums
    cdef int taps
    while channel < part.panel.count:
        count = min(part.panel.count - channel, TILE_VECTORS)
        gradients = <real*>(scratch + direct.gradients) + channel * direct.gradient_reader.channel_step
        tap = 0
        while tap < depth:
            sums, taps = <real*>(scratch + direct.sums) + channel * depth + tap, min(depth - tap, TILE_ROWS)
            if TILE_VECTORS >= 4 and count == 4:
                correlate_rows(direct, box, patch, tap_offsets + tap, taps, gradients, sums, depth, 4)
            elif TILE_VECTORS >= 3 and count == 3:
                correlate_rows(direct, box, patch, tap_offsets + tap, taps, gradients, sums, depth, 3)
            elif count == 2:
                correlate_rows(direct, box, patch, tap_offsets + tap, taps, gradients, sums, depth, 2)
            else:
                correlate_rows(direct, box, patch, tap_offsets + tap, taps, gradients, sums, depth, 1)
            tap += TILE_ROWS
        channel += count


cdef void add_by_channels(
    const DirectGradient* direct, const Part* part, const Box* box, bint is_first, PrefetchQueue* queue, char* scratch,
) noexcept nogil:
    cdef const ConvJob* job = &direct.job
    cdef const Size* tap_offsets = <Size*>(scratch + direct.tap_offsets)
    cdef Size* pixel_offsets = <Size*>(scratch + direct.pixel_offsets)
    cdef Product product = plain_product()
    # Taken a tap at a time, a tile's interleaved channels share a cache line.
    cdef bint by_taps = job.plan.rounds or (direct.reader.channel_step == 1 and part.inputs >= 4 * TILE_ROWS)
    cdef Size passes = job.taps if by_taps else 1, tap
    list_pixels(box.count, direct.window_step, pixel_offsets)
    product.rows, product.columns, product.depth = part.inputs * job.taps // passes, part.panel.count, volume(box.count)
    product.row_offsets = <Size*>(scratch + direct.channel_offsets) if by_taps else tap_offsets
    product.depth_offsets, product.out_step = pixel_offsets, passes * job.plan.panel
    product.vectors, product.vector_step = <real*>(scratch + direct.gradients), direct.gradient_reader.step[X]
    product.queue = queue
    cdef ColumnsToRound inputs = ColumnsToRound(
        NULL, pixel_offsets, 1, <real*>(scratch + direct.rounded_inputs), off_power_of_two(job.plan.chunk), part.inputs,
        product.depth, NULL, True,
    )
    if job.plan.rounds:
        round_columns(ColumnsToRound(
            product.vectors, &IN_ORDER[0], product.vector_step, <real*>(scratch + direct.rounded_gradients),
            job.plan.panel, product.columns, product.depth, NULL, False,
        ))
        product.vector_step, product.depth_offsets = job.plan.panel, <Size*>(scratch + direct.word_offsets)
        use_pairs(&product, product.depth, <real*>(scratch + direct.rounded_gradients), job.plan.vnni)
        list_multiples(product.depth, inputs.target_step, <Size*>product.depth_offsets)
        product.row_scales = inputs.target + product.depth * inputs.target_step
    pace_queue(queue, product.rows, product.columns, product.depth // 2, passes)
    for tap in range(passes):
        product.scalars = <real*>(scratch + direct.patch) + (tap_offsets[tap] if by_taps else 0)
        if job.plan.rounds:
            inputs.source, product.scalars = product.scalars, inputs.target
            round_columns(inputs)
        product.out = <real*>(scratch + direct.sums) + tap * job.plan.panel
        product.addend = NULL if is_first else product.out
        multiply(&product, 0)


cdef void queue_part(PrefetchQueue* queue, const ConvJob* job, const Part* part, Box box) noexcept nogil:
    cdef const KernelPlan* plan = &job.plan
    clear_queue(queue)
    queue_box(queue, &job.output, NULL, &box, part.panel.group * plan.outputs + part.panel.first, part.panel.count)
    queue_box(queue, &job.input, plan.axes, &box, part.panel.group * plan.inputs + part.first_input, part.inputs)


cdef void direct_gradient_task(const void* shared, Size index, Worker* worker) noexcept nogil:
    cdef const DirectGradient* direct = <const DirectGradient*>shared
    cdef const ConvJob* job = &direct.job
    cdef const KernelPlan* plan = &job.plan
    cdef Size partition = index // (panel_count(job) * job.chunks), boxes = box_count(job.size, plan.box), box_index
    cdef Size first_box = partition_start(job, partition, boxes), stop_box = partition_start(job, partition + 1, boxes)
    cdef Part part = part_at(job, index)
    cdef real* sums = <real*>(worker.scratch + direct.sums)
    cdef real* totals = <real*>(worker.scratch + direct.totals)
    cdef real* gradients = <real*>(worker.scratch + direct.gradients)
    cdef Size* tap_offsets = <Size*>(worker.scratch + direct.tap_offsets)
    cdef Reader gradient_reader = direct.gradient_reader
    cdef PrefetchQueue queue
    cdef Box box
    memset(
        tap_offsets + list_taps(&direct.reader, direct.reader.step, part.inputs, tap_offsets), 0,
        TILE_ROWS * sizeof(Size),
    )
    list_multiples(part.inputs, 1, <Size*>(worker.scratch + direct.channel_offsets))
    if plan.method == PIXEL_VECTORS or part.panel.count < plan.panel:
        memset(sums, 0, part.size * sizeof(real))
        memset(gradients, 0, gradient_reader.size * sizeof(real))
    for box_index in range(first_box, stop_box):
        if is_stopped(worker, volume(plan.box) * part.size):
            return
        box = box_at(job.size, plan.box, box_index)
        read_box(
            &direct.reader, &box, part.panel.group * plan.inputs + part.first_input, part.inputs,
            <real*>(worker.scratch + direct.patch),
        )
        if plan.method != PIXEL_VECTORS:
            # A box at the edge is packed tight, so that one step leads through all its positions.
            dense_steps(box.count, gradient_reader.step[X], gradient_reader.step)
        read_box(
            &gradient_reader, &box, part.panel.group * plan.outputs + part.panel.first, part.panel.count, gradients
        )
        if plan.method == PIXEL_VECTORS:
            add_by_pixels(direct, &part, &box, worker.scratch)
        else:
            queue_part(&queue, job, &part, box_at(job.size, plan.box, min(box_index + 1, boxes - 1)))
            add_by_channels(direct, &part, &box, box_index == first_box, &queue, worker.scratch)
        keep_sums_short(totals, sums, part.size, box_index + 1 - first_box, stop_box - first_box)
    deliver_gradient(job, &part, partition, sums)

# Winograd convolution, fused: one thread takes a block of tiles through the input transform, one product per point
# and the output transform, in its own cache.
# Builds on conv/epilogue.pxi, conv/job.pxi, conv/prefetch.pxi, conv/rounding.pxi, conv/tile.pxi, guard.pxi, job.pxi,
# tiling.pxi and weights.pxi.

from fastconv._core.parallel cimport Worker
from fastconv._core.shared cimport MOST_INTERLEAVED, MOST_POINTS, PACKED, TRANSFORMED
from fastconv._native.base.simd cimport real
from fastconv._native.base.tensor cimport AXES, X, Box, Size, dense_steps
from fastconv._native.conv.plan cimport ConvJob, Panel, Staging


cdef inline Box outputs_of(const Winograd* winograd, const TileRun* run) noexcept nogil:
    """The outputs of a run's first tile."""
    cdef Box tile = run.box
    cdef int axis
    for axis in range(AXES):
        tile.count[axis] = outputs_inside(&winograd.tiling, winograd.job.size, axis, tile.start[axis])
    return tile


cdef inline void move_to_tile(const Winograd* winograd, const TileRun* run, Size index, Box* tile) noexcept nogil:
    tile.start[X] = tile_start(&winograd.tiling, run, index)
    tile.count[X] = outputs_inside(&winograd.tiling, winograd.job.size, X, tile.start[X])


cdef void round_tile(const Winograd* winograd, Size group, real* row, char* scratch) noexcept nogil:
    cdef const ConvJob* job = &winograd.job
    cdef const Size* offsets = <Size*>(scratch + winograd.point_offsets)
    cdef Size segment, chunk, first, index
    for segment in range(winograd.tiling.segments):
        for chunk in range(job.chunks):
            first, index = chunk * job.plan.chunk, segment * job.chunks + chunk
            round_rows(RowsToRound(
                <real*>(scratch + winograd.unrounded) + segment * job.plan.inputs + first, offsets,
                row + index * pairs(job.plan.chunk), row + winograd.words + index, offsets + winograd.points,
                winograd.points, min(job.plan.chunk, job.plan.inputs - first), factors_of(job, group, first, False),
            ))


cdef void transform_inputs(
    const Winograd* winograd, Size first, Size stop, Size group, const real* zeros, char* scratch,
) noexcept nogil:
    """Tile `i` of the block gets row `slots[i]`, unless `slots[i + 1]` is the same: then the guard dropped it."""
    cdef Size channels = winograd.job.plan.inputs, index
    cdef Size* slots = <Size*>(scratch + winograd.slots)
    cdef real* row
    cdef real largest
    cdef bint is_exact, rounds = winograd.job.plan.rounds
    cdef Pixels pixels
    cdef TileRun run
    cdef Box tile
    slots[0] = 0
    while first < stop:
        run = run_at(&winograd.tiling, first, stop)
        tile = outputs_of(winograd, &run)
        open_run(&winograd.source, &run, group * channels, channels, scratch, &pixels)
        for index in range(run.count):
            move_to_tile(winograd, &run, index, &tile)
            slots[1] = slots[0]
            if tile.count[X]:
                locate_axis(&winograd.source, &run, X, tile.start[X], &pixels)
                row = <real*>(scratch + winograd.inputs) + slots[0] * winograd.row_pitch
                largest = spread_tile(
                    &winograd.source, &winograd.tiling, &pixels, channels,
                    <real*>(scratch + winograd.unrounded) if rounds else row,
                    winograd.unrounded_plane if rounds else winograd.input_plane, zeros,
                )
                if rounds:
                    round_tile(winograd, group, row, scratch)
                is_exact = winograd.job.refuses_whole and largest != 0 and is_whole_tile(winograd, &pixels)
                if not is_exact and is_even(winograd, &pixels, tile.count, largest):
                    slots[1] += 1
                else:
                    mark_for_redo(winograd, tile.start, tile.count)
            slots += 1
        first += run.count


cdef void multiply_segments(
    const Winograd* winograd, const Part* part, Product product, const real* rows, Size ahead_bytes,
) noexcept nogil:
    """Each rounded segment has a scale of its own, so each is a product of its own."""
    cdef const ConvJob* job = &winograd.job
    cdef const real* weights = product.vectors
    cdef Size segments = winograd.tiling.segments, index = part.first_input // job.plan.chunk, segment
    product.depth_offsets = IN_ORDER
    for segment in range(segments):
        use_pairs(&product, part.inputs, weights + segment * rounded_tap_size(&job.plan), job.plan.vnni)
        product.scalars, product.row_scales = rows + index * pairs(job.plan.chunk), rows + winograd.words + index
        multiply(&product, ahead_bytes // segments)
        product.addend = product.out
        product.ahead += ahead_bytes // segments
        index += job.chunks


cdef void multiply_points(
    const Winograd* winograd, Size panel_index, Size rows, PrefetchQueue* queue, const real* zeros, char* scratch,
) noexcept nogil:
    cdef const ConvJob* job = &winograd.job
    cdef Size chunk, point, index, ahead_bytes
    cdef Product product = plain_product()
    cdef real* weights
    cdef Part part
    product.row_offsets = <Size*>(scratch + winograd.row_offsets)
    product.depth_offsets = <Size*>(scratch + winograd.depth_offsets)
    product.vector_step = product.out_step = job.plan.panel
    product.queue = queue
    for chunk in range(job.chunks):
        index = panel_index * job.chunks + chunk
        part = part_at(job, index)
        if job.stage == TRANSFORMED:
            weights = job.prepared + index * winograd.points * winograd.weight_plane
        elif not is_in_cache(&winograd.cache, index, scratch, &weights):
            transform_weights(winograd, &part, weights, zeros, scratch)
        product.rows, product.columns, product.depth = rows, part.panel.count, part.inputs * winograd.tiling.segments
        for point in range(winograd.points):
            product.scalars = <real*>(scratch + winograd.inputs) + point * winograd.input_plane + part.first_input
            product.vectors = weights + point * winograd.weight_plane
            product.out = <real*>(scratch + winograd.outputs) + point * winograd.output_plane
            product.addend = product.out if chunk else NULL
            if job.stage == PACKED and not job.plan.keeps:
                ahead_bytes = part.size * sizeof(real) // winograd.points
                product.ahead = <const char*>(job.prepared + part.offset + part.size) + point * ahead_bytes
            else:
                ahead_bytes = winograd.weight_plane * sizeof(real)
                product.ahead = <const char*>(product.vectors + winograd.weight_plane)
            if job.plan.rounds:
                multiply_segments(winograd, &part, product, product.scalars - part.first_input, ahead_bytes)
            else:
                multiply(&product, ahead_bytes)


cdef void transfer_run(
    const Winograd* winograd, const TileRun* run, const Panel* panel, Staging staging, bint loading,
) noexcept nogil:
    """Load a run's residual; or store its results, if they are staged, and finish them."""
    cdef const Tiling* tiling = &winograd.tiling
    cdef Size spacing = tiling.output_spacing[X], width = winograd.job.size[X], _stretch
    cdef bint interleaved = spacing <= MOST_INTERLEAVED
    cdef Size length = run.count * tiling.outputs[X] if interleaved else run.count
    cdef Box box = outputs_of(winograd, run)
    for _stretch in range(1 if interleaved else tiling.outputs[X]):
        box.count[X] = min(length, width - box.start[X])
        if loading:
            transfer(&winograd.job, &box, panel, &staging, True)
        elif is_staged(&winograd.job):
            store_outputs(&winograd.job, &box, panel, &staging)
        else:
            finish_outputs(&winograd.job, &box, panel, staging.spacing)
        box.start[X] += spacing
        staging.data += tiling.run * staging.step[X]


cdef inline void point_at_outputs(
    const Size* shape, const Size* inside, real* first, const Size* step, real** pointers,
) noexcept nogil:
    cdef Size z, y, x, width
    for z in range(shape[1]):
        for y in range(shape[2]):
            width = inside[X] if z < inside[1] and y < inside[2] else 0
            for x in range(shape[X]):
                pointers[x] = first + z * step[1] + y * step[2] + x * step[X] if x < width else NULL
            pointers += shape[X]


cdef void transform_outputs(
    const Winograd* winograd, Size first, Size stop, const Panel* panel, char* scratch,
) noexcept nogil:
    cdef const ConvJob* job = &winograd.job
    cdef const Tiling* tiling = &winograd.tiling
    cdef const Size* slots = <Size*>(scratch + winograd.slots)
    cdef bint staged = is_staged(job)
    cdef const real* bias = bias_of(job, panel, <real*>(scratch + winograd.bias))
    cdef Finish finish = Finish(bias, job.residual != NULL, 0, job.plan.clamp, NULL)
    cdef real* pointers[MOST_POINTS]
    cdef real* sums
    cdef Size shape[AXES]
    cdef Size step[AXES]
    cdef Size index, along_row
    cdef real* row_start
    cdef Staging staging
    cdef TileRun run
    cdef Box tile
    cdef int axis
    shape[:] = [1, tiling.outputs[1], tiling.outputs[2], tiling.run_outputs]
    dense_steps(shape, job.plan.panel, staging.step)
    staging.data, staging.channel_step = <real*>(scratch + winograd.staging), 1
    staging.spacing[:] = [1, tiling.output_spacing[1], tiling.output_spacing[2], 1]
    if job.residual and not staged:
        finish.residual_shift = job.residual - job.output.data
    while first < stop:
        run = run_at(tiling, first, stop)
        tile = outputs_of(winograd, &run)
        if staged:
            row_start, along_row = staging.data, staging.step[X]
            step = staging.step
            step[X] *= tiling.output_spacing[X] if tiling.output_spacing[X] <= MOST_INTERLEAVED else tiling.run
            if job.residual:
                transfer_run(winograd, &run, panel, staging, True)
        else:
            row_start = job.output.data + place_outputs(job, tile.start, panel, step)
            along_row = step[X]
            for axis in range(AXES):
                step[axis] *= tiling.output_spacing[axis]
        for index in range(run.count):
            if slots[index + 1] == slots[index]:
                continue
            move_to_tile(winograd, &run, index, &tile)
            point_at_outputs(
                tiling.outputs, tile.count, row_start + (tile.start[X] - run.box.start[X]) * along_row, step, pointers
            )
            sums = <real*>(scratch + winograd.outputs) + slots[index] * job.plan.panel
            if not gather_tile(winograd, pointers, sums, panel.count, finish):
                mark_for_redo(winograd, tile.start, tile.count)
        if staged or job.has_epilogue:
            transfer_run(winograd, &run, panel, staging, False)
        first += run.count
        slots += run.count


cdef void winograd_task(const void* shared, Size index, Worker* worker) noexcept nogil:
    cdef const Winograd* winograd = <const Winograd*>shared
    cdef const ConvJob* job = &winograd.job
    cdef Size panel_index = index % panel_count(job), first = index // panel_count(job) * job.plan.block
    cdef Size stop = min(first + job.plan.block, winograd.tiles)
    cdef Panel panel = panel_at(job, panel_index)
    cdef PrefetchQueue queue
    cdef Box box
    cdef const real* zeros = start_worker(winograd, worker)
    if worker.holds < 0:
        list_depths(
            job.plan.chunk, winograd.tiling.segments, job.plan.inputs, <Size*>(worker.scratch + winograd.depth_offsets)
        )
    if worker.holds != index // job.panels:
        worker.holds = index // job.panels
        transform_inputs(winograd, first, stop, panel.group, zeros, worker.scratch)
    cdef Size rows = (<Size*>(worker.scratch + winograd.slots))[stop - first]
    if rows:
        clear_queue(&queue)
        if panel_index == panel_count(job) - 1 and stop < winograd.tiles:
            box = outputs_around(&winograd.tiling, job.size, stop, min(stop + job.plan.block, winograd.tiles))
            queue_box(&queue, &job.input, job.plan.axes, &box, 0, job.plan.inputs)
        if job.plan.placements[X].output_step == 1:
            box = outputs_around(&winograd.tiling, job.size, first, stop)
            queue_box(&queue, &job.output, NULL, &box, panel.group * job.plan.outputs + panel.first, panel.count)
        pace_queue(
            &queue, rows, panel.count, job.plan.chunk * winograd.tiling.segments, winograd.points * job.chunks
        )
        multiply_points(winograd, panel_index, rows, &queue, zeros, worker.scratch)
        transform_outputs(winograd, first, stop, &panel, worker.scratch)

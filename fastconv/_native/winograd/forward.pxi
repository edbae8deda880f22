# Winograd convolution, fused: one thread takes a block of tiles through the input transform, one product per point
# and the output transform, in its own cache.
#
# The transforms mix all of a tile's inputs, so a huge one would blur outputs whose windows do not hold it. The guard
# marks such tiles in `job.redo`, and direct sums replace them afterwards. So it does where direct sums are exact.
# Builds on conv/exact.pxi, conv/job.pxi, conv/prefetch.pxi, conv/reader.pxi, conv/rounding.pxi, conv/tile.pxi,
# conv/weights.pxi, tiling.pxi and transforms.pxi.

from libc.math cimport isfinite
from libc.stdlib cimport calloc
from libc.string cimport memset

from fastconv._core.parallel cimport Worker
from fastconv._core.shared cimport MOST_INTERLEAVED, MOST_POINTS, PACKED, RAW, TRANSFORMED
from fastconv._native.base.simd cimport (
    LANES, absolute, divide_up, lanes_at_least, larger_magnitude, largest_lane, load_part, real, splat, vec,
    whole_vectors,
)
from fastconv._native.base.tensor cimport (
    AXES, X, Axis, Box, Size, box_count, dense_steps, next_row, off_power_of_two, reserve, volume,
)
from fastconv._native.conv.plan cimport ConvJob, Panel, KernelPlan, Staging

# Every output's window must hold a value within this factor of its tile's largest.
cdef real MOST_CONTRAST = 32

ctypedef struct Winograd:
    ConvJob job
    Tiling tiling
    TileSource source
    TileSource gradient_source
    Size points
    Size tiles
    Size row_pitch  # between transformed input tiles
    Size input_plane  # between points
    Size output_plane
    Size weight_plane
    Size zero_count
    Size words  # of a rounded row: those of each chunk in each segment, which their scales follow
    Size unrounded_plane
    void* verdicts  # of a weight gradient's guard
    WeightCache cache  # for a weight gradient, the place of its sums
    # Byte offsets into each thread's scratch memory.
    Size zeros
    Size packed
    Size inputs
    Size outputs
    Size staging
    Size bias
    Size slots
    Size row_offsets
    Size depth_offsets
    Size unrounded  # a tile, or a vector of weights
    Size point_offsets


cdef inline Size transformed_plane(const KernelPlan* plan, const Tiling* tiling) noexcept nogil:
    return off_power_of_two(tiling.segments * (rounded_tap_size(plan) if plan.rounds else plan.chunk * plan.panel))


cdef Size lay_out_winograd(Winograd* winograd, bint for_gradient) noexcept nogil:
    cdef const ConvJob* job = &winograd.job
    cdef const KernelPlan* plan = &job.plan
    cdef const Tiling* tiling = &winograd.tiling
    cdef Size total = 0, unrounded = 0, channels = plan.chunk if for_gradient else plan.inputs
    winograd.points, winograd.tiles = volume(tiling.points), volume(tiling.counts)
    winograd.row_pitch = (tiling.segments - 1) * channels + whole_vectors(channels)
    if plan.rounds:
        winograd.unrounded_plane = off_power_of_two(winograd.row_pitch)
        winograd.words = tiling.segments * job.chunks * pairs(plan.chunk)
        winograd.row_pitch = whole_vectors(winograd.words + tiling.segments * job.chunks)
        unrounded = max(winograd.unrounded_plane, off_power_of_two(plan.chunk * tiling.segments * LANES))
    if winograd.row_pitch * sizeof(real) % 512 == 0 or winograd.row_pitch % LANES:
        winograd.row_pitch = off_power_of_two(winograd.row_pitch)
    winograd.input_plane = off_power_of_two(plan.block * winograd.row_pitch)
    winograd.output_plane = off_power_of_two(plan.block * plan.panel)
    winograd.weight_plane = transformed_plane(plan, tiling)
    winograd.zero_count = max(channels, plan.panel)
    plan_source(&winograd.source, job, tiling, False, channels, &total)
    if for_gradient:
        plan_source(&winograd.gradient_source, job, tiling, True, plan.panel, &total)
    winograd.zeros = reserve(&total, winograd.zero_count, sizeof(real))
    winograd.packed = reserve(&total, plan.chunk * job.taps * plan.panel if job.stage == RAW else 0, sizeof(real))
    winograd.cache = reserve_cache(job, winograd.weight_plane * winograd.points * (job.stage != TRANSFORMED), &total)
    winograd.inputs = reserve(&total, winograd.input_plane * winograd.points, sizeof(real))
    winograd.outputs = reserve(&total, winograd.output_plane * winograd.points, sizeof(real))
    winograd.staging = reserve(
        &total, tiling.outputs[1] * tiling.outputs[2] * tiling.run_outputs * plan.panel * is_staged(job), sizeof(real)
    )
    winograd.bias = reserve(&total, plan.panel, sizeof(real))
    winograd.unrounded = reserve(&total, unrounded * winograd.points, sizeof(real))
    winograd.point_offsets = reserve(&total, 2 * winograd.points * plan.rounds, sizeof(Size))
    winograd.slots = reserve(&total, plan.block + 1, sizeof(Size))
    winograd.row_offsets = reserve(&total, plan.block, sizeof(Size))
    winograd.depth_offsets = reserve(&total, plan.chunk * tiling.segments, sizeof(Size))
    return total


cdef inline bint is_staged(const ConvJob* job) noexcept nogil:
    return job.phases > 1 or job.output.channel_step != 1


cdef const real* start_worker(const Winograd* winograd, Worker* worker) noexcept nogil:
    """Return a run of zeros, for pixels and taps that do not exist."""
    cdef Size* point_offsets = <Size*>(worker.scratch + winograd.point_offsets)
    if worker.holds < 0 and winograd.job.plan.rounds:
        list_multiples(winograd.points, winograd.unrounded_plane, point_offsets)
        list_multiples(winograd.points, winograd.input_plane, point_offsets + winograd.points)
    if worker.holds < 0:
        clear_cache(&winograd.cache, worker.scratch)
        memset(worker.scratch + winograd.zeros, 0, winograd.zero_count * sizeof(real))
        list_multiples(winograd.job.plan.block, winograd.row_pitch, <Size*>(worker.scratch + winograd.row_offsets))
    return <real*>(worker.scratch + winograd.zeros)


cdef void transform_columns(
    const Winograd* winograd, Size inputs, real* packed, Size columns, real* target, Size pitch, Size plane,
    const real* zeros,
) noexcept nogil:
    cdef const ConvJob* job = &winograd.job
    cdef const Tiling* tiling = &winograd.tiling
    cdef real* pointers[MOST_POINTS]
    cdef Size channel, segment
    for channel in range(inputs):
        for segment in range(tiling.segments):
            point_at_taps(
                &job.plan, tiling, segment, packed + channel * job.taps * job.plan.panel, <real*>zeros, pointers
            )
            transform_tile(evaluate_planes, &tiling.with_taps, pointers, target, plane, columns, NULL)
            target += pitch


cdef void transform_weights(
    const Winograd* winograd, const Part* part, real* transformed, const real* zeros, char* scratch,
) noexcept nogil:
    cdef const ConvJob* job = &winograd.job
    cdef real* packed = job.prepared + part.offset if job.stage == PACKED else <real*>(scratch + winograd.packed)
    cdef real* unrounded = <real*>(scratch + winograd.unrounded)
    cdef Size segments = winograd.tiling.segments, plane = off_power_of_two(job.plan.chunk * segments * LANES)
    cdef Size column = 0, columns, point
    if job.stage == RAW:
        move_weights(job, &part.panel, part.first_input, part.inputs, packed, True)
    if not job.plan.rounds:
        transform_columns(
            winograd, part.inputs, packed, part.panel.count, transformed, job.plan.panel, winograd.weight_plane, zeros
        )
        return
    while column < part.panel.count:
        columns = min(part.panel.count - column, LANES)
        transform_columns(winograd, part.inputs, packed + column, columns, unrounded, LANES, plane, zeros)
        for point in range(winograd.points):
            round_taps(
                job, part, unrounded + point * plane, segments, LANES, columns,
                transformed + point * winograd.weight_plane + column,
            )
        column += LANES


cdef void transform_weights_task(const void* shared, Size index, Worker* worker) noexcept nogil:
    cdef const Winograd* winograd = <const Winograd*>shared
    cdef Part part = part_at(&winograd.job, index)
    cdef const real* zeros = start_worker(winograd, worker)
    cdef real* transformed = winograd.job.prepared + index * winograd.points * winograd.weight_plane
    worker.holds = index
    transform_weights(winograd, &part, transformed, zeros, worker.scratch)


cdef inline bint holds_enough(const Pixels* pixels, Size z, Size y, Size x, Size channels, real enough) noexcept nogil:
    cdef Size offset = pixels.offsets[1][z] + pixels.offsets[2][y] + pixels.offsets[X][x], channel = 0
    while channel < channels and offset > NOWHERE // 2:
        if lanes_at_least(
            absolute(load_part(pixels.data + offset + channel, min(channels - channel, LANES))), splat(enough)
        ):
            return True
        channel += LANES
    return False


cdef bint window_holds_enough(
    const KernelPlan* plan, const Pixels* pixels, Size z, Size y, Size x, real enough,
) noexcept nogil:
    cdef Size depth, row, column
    for depth in range(plan.axes[1].kernel):
        for row in range(plan.axes[2].kernel):
            for column in range(plan.axes[X].kernel):
                if holds_enough(pixels, z + depth, y + row, x + column, plan.inputs, enough):
                    return True
    return False


cdef bint is_even(const Winograd* winograd, const Pixels* pixels, const Size* outputs, real largest) noexcept nogil:
    """Whether each of a tile's windows holds a value of about the tile's largest magnitude."""
    cdef const KernelPlan* plan = &winograd.job.plan
    cdef const Size* spacing = winograd.tiling.tap_spacing
    cdef real enough = largest / MOST_CONTRAST
    cdef Size shared[AXES][MOST_AXIS_POINTS]
    cdef Size count[AXES]
    cdef Size z, y, x, overlap, output
    cdef bint found = True
    cdef int axis
    if not isfinite(largest):
        return False
    if enough == 0:
        return True
    # The first pixel of a window lies in a few earlier windows too, so a handful of pixels usually settles it.
    for axis in range(1, AXES):
        overlap, count[axis], output = divide_up(plan.axes[axis].kernel, spacing[axis]), 0, 0
        while output < outputs[axis]:
            output = min(output + overlap, outputs[axis])
            shared[axis][count[axis]] = (output - 1) * spacing[axis]
            count[axis] += 1
    for z in range(count[1]):
        for y in range(count[2]):
            for x in range(count[X]):
                found = found and holds_enough(pixels, shared[1][z], shared[2][y], shared[X][x], plan.inputs, enough)
    if found:
        return True
    for z in range(outputs[1]):
        for y in range(outputs[2]):
            for x in range(outputs[X]):
                if not window_holds_enough(plan, pixels, z * spacing[1], y * spacing[2], x * spacing[X], enough):
                    return False
    return True


cdef bint is_whole_tile(const Winograd* winograd, const Pixels* pixels) noexcept nogil:
    cdef const Axis* axes = winograd.source.reader.axes
    cdef Size z, y, x, offset, channels = winograd.job.plan.inputs
    for z in range(axes[1].kernel):
        for y in range(axes[2].kernel):
            for x in range(axes[X].kernel):
                offset = pixels.offsets[1][z] + pixels.offsets[2][y] + pixels.offsets[X][x]
                if offset > NOWHERE // 2 and not are_whole(pixels.data + offset, channels, 1, FINEST_DIVISOR):
                    return False
    return True


cdef inline unsigned char* any_mark(const ConvJob* job) noexcept nogil:
    """The mark after those of the boxes, which is set with any of them."""
    return job.redo + box_count(job.size, job.plan.box)


cdef int start_guard(ConvJob* job) except -1 nogil:
    """The caller frees `job.redo`."""
    cdef Size count = box_count(job.size, job.plan.box) + 1
    job.refuses_whole = job.plan.exact and may_be_exact(&job.weight)
    job.redo = <unsigned char*>calloc(count, 1)
    if job.redo == NULL:
        with gil:
            raise MemoryError(f"cannot allocate {count} bytes of working memory")
    return 0


cdef void mark_for_redo(const Winograd* winograd, const Size* start, const Size* outputs) noexcept nogil:
    cdef const ConvJob* job = &winograd.job
    cdef const Size* spacing = winograd.tiling.output_spacing
    cdef Size position[AXES]
    cdef Size row, x
    cdef int axis
    position[:] = [0, 0, 0, 0]
    if not any_mark(job)[0]:
        any_mark(job)[0] = 1
    while True:
        row = 0
        for axis in range(X):
            row += (start[axis] + position[axis] * spacing[axis]) // job.plan.box[axis]
            row *= divide_up(job.size[axis + 1], job.plan.box[axis + 1])
        for x in range(outputs[X]):
            job.redo[row + (start[X] + x * spacing[X]) // job.plan.box[X]] = 1
        if not next_row(position, outputs):
            return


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
        if is_staged(&winograd.job):
            transfer(&winograd.job, &box, panel, &staging, loading)
        if winograd.job.has_epilogue and not loading:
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


cdef bint gather_tile(
    const Winograd* winograd, real** outputs, real* sums, Size channels, Finish finish,
) noexcept nogil:
    """Write a tile's outputs, and say whether they are finite and of like size.

    That catches what the inputs do not show: infinite weights, overflows, and an outlier in a channel of small values
    and large weights.
    """
    cdef vec peaks[MOST_POINTS]
    cdef vec largest = splat(0)
    cdef Size pixels = volume(winograd.tiling.outputs), pixel
    for pixel in range(pixels):
        peaks[pixel] = splat(0)
    finish.peaks = peaks
    if transform_tile(
        gather_planes, &winograd.tiling.with_outputs, outputs, sums, winograd.output_plane, channels, &finish
    ):
        return False
    for pixel in range(pixels):
        largest = larger_magnitude(largest, peaks[pixel])
    # Among very few channels, all of an output's values can be small by chance.
    largest = splat(largest_lane(largest) / (MOST_CONTRAST if channels >= 4 else MOST_CONTRAST * MOST_CONTRAST))
    for pixel in range(pixels):
        if outputs[pixel] and not lanes_at_least(peaks[pixel], largest):
            return False
    return True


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

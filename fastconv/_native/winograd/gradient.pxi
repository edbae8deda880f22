# The Winograd weight gradient: the output's gradient plays the kernel, products are summed over tiles, and one last
# transform gives the taps.
# Builds on conv/direct_gradient.pxi, conv/exact.pxi, conv/prefetch.pxi, conv/tile.pxi, conv/weights.pxi, job.pxi,
# tiling.pxi and transforms.pxi.

from libc.math cimport INFINITY
from libc.string cimport memset

from fastconv._core.parallel cimport Worker, is_stopped
from fastconv._core.shared cimport MOST_POINTS, PANEL_BYTES
from fastconv._native.base.activation cimport no_clamp
from fastconv._native.base.simd cimport (
    LANES, absolute, divide_up, if_greater, lanes_at_least, larger_magnitude, largest_lane, load_part, minimum, real,
    splat, store, store_part, vec,
)
from fastconv._native.base.tensor cimport X, Box, Size, volume
from fastconv._native.conv.plan cimport ConvJob, KernelPlan

cdef enum:
    MOST_PANEL_VECTORS = PANEL_BYTES // 16  # in the narrowest vectors

# How far the sums that a tap is taken from may stand above the tap.
cdef real MOST_CANCELLATION = 100
# A single pair of channels can pass that by chance, so it is suspect only further on, and if far above other pairs.
cdef real MOST_PAIR_CANCELLATION = 5000, MOST_PAIR_CONTRAST = 1000
cdef Size FEWEST_WITNESSES = 16
# A tap within so many roundings of its sums is noise. Up to the second figure it may be, and its products tell.
cdef real NOISE_ROUNDINGS = 8, DOUBTFUL_ROUNDINGS = 256
cdef Size MOST_SEARCHES = 32  # of a whole partition, for one input channel; beyond that direct sums are faster


cdef void transform_block(
    const Winograd* winograd, const Part* part, Size first, Size stop, const real* zeros, char* scratch,
) noexcept nogil:
    cdef const KernelPlan* plan = &winograd.job.plan
    cdef const Tiling* tiling = &winograd.tiling
    cdef const TileSource* source = &winograd.gradient_source
    cdef real* row = <real*>(scratch + winograd.inputs)
    cdef real* pointers[MOST_POINTS]
    cdef real* target = <real*>(scratch + winograd.outputs)
    cdef Pixels pixels
    cdef Size index
    cdef TileRun run
    while first < stop:
        run = run_at(tiling, first, stop)
        open_run(
            &winograd.source, &run, part.panel.group * plan.inputs + part.first_input, part.inputs, scratch, &pixels
        )
        for index in range(run.count):
            locate_axis(&winograd.source, &run, X, tile_start(tiling, &run, index), &pixels)
            spread_tile(&winograd.source, tiling, &pixels, part.inputs, row, winograd.input_plane, zeros)
            row += winograd.row_pitch
        open_run(source, &run, part.panel.group * plan.outputs + part.panel.first, part.panel.count, scratch, &pixels)
        for index in range(run.count):
            locate_axis(source, &run, X, tile_start(tiling, &run, index), &pixels)
            point_at_pixels(source, &pixels, tiling.first_taps[0], zeros, pointers)
            transform_tile(
                evaluate_planes, &tiling.with_outputs, pointers, target, winograd.output_plane, part.panel.count, NULL
            )
            target += plan.panel
        first += run.count


# How the sums of one input channel and segment compare with their taps.
ctypedef struct Verdict:
    real largest_sum
    real weakest_tap  # of the strongest output channel at each tap
    real sample  # the largest sum of one output channel
    real drowned  # the largest sum of an output channel that has a tap far smaller than that sum


cdef inline bint is_narrow(const KernelPlan* plan) noexcept nogil:
    """Among few channels outliers can be the majority, so each pair of channels must vouch for itself."""
    return min(plan.inputs, plan.outputs) < FEWEST_WITNESSES


# For each column of a panel, the largest magnitude among its sums and the smallest among its taps.
ctypedef struct Extremes:
    vec sums[MOST_PANEL_VECTORS]
    vec taps[MOST_PANEL_VECTORS]


cdef Verdict judge(
    const Winograd* winograd, const real* sums, real** taps, Size columns, Size sample, Extremes* extremes,
) noexcept nogil:
    cdef Size column = 0, tap_count = volume(winograd.tiling.taps), index
    cdef vec largest = splat(0), drowned = splat(0), own, smallest
    cdef vec faint = splat(1 / (MOST_CANCELLATION if is_narrow(&winograd.job.plan) else MOST_PAIR_CANCELLATION))
    cdef real lanes[LANES]
    cdef Verdict verdict
    cdef int count
    while column < columns:
        count, own, smallest = min(columns - column, LANES), splat(0), splat(INFINITY)
        for index in range(winograd.points):
            own = larger_magnitude(own, load_part(sums + index * winograd.weight_plane + column, count))
        for index in range(tap_count):
            if taps[index]:
                smallest = minimum(smallest, absolute(load_part(taps[index] + column, count)))
        extremes.sums[column // LANES], extremes.taps[column // LANES] = own, smallest
        largest = larger_magnitude(largest, own)
        drowned = larger_magnitude(drowned, if_greater(own * faint, smallest, own, splat(0)))
        if column <= sample < column + count:
            store(lanes, own)
            verdict.sample = lanes[sample - column]
        column += LANES
    verdict.largest_sum = verdict.weakest_tap = largest_lane(largest)
    verdict.drowned = largest_lane(drowned)
    for index in range(tap_count):
        if taps[index]:
            own, column = splat(0), 0
            while column < columns:
                own = larger_magnitude(own, load_part(taps[index] + column, min(columns - column, LANES)))
                column += LANES
            verdict.weakest_tap = min(verdict.weakest_tap, largest_lane(own))
    return verdict


cdef bint is_trusted(const Verdict* verdicts, Size channels, bint is_strict) noexcept nogil:
    """False if an outlier may have blurred taps that it does not belong to.

    That shows as sums that stand far above one of their own taps, and also above what most other channels have.
    """
    cdef Size channel, alive = 0, sampled = 0, strong = 0, comparable = 0
    cdef real worst = 0, drowned = 0
    for channel in range(channels):
        drowned = max(drowned, verdicts[channel].drowned)
        if verdicts[channel].largest_sum > MOST_CANCELLATION * verdicts[channel].weakest_tap:
            worst = max(worst, verdicts[channel].largest_sum)
    for channel in range(channels):
        alive += verdicts[channel].largest_sum > 0
        strong += MOST_CANCELLATION * verdicts[channel].weakest_tap >= worst
        sampled += verdicts[channel].sample > 0
        comparable += verdicts[channel].sample > drowned / MOST_PAIR_CONTRAST
    if is_strict and drowned:
        return False
    return 4 * strong >= alive and 4 * comparable >= 3 * sampled


cdef bint are_all_trusted(const Winograd* winograd) noexcept nogil:
    """Weigh the verdicts by partition, panel and segment, whichever way the threads cut the input channels."""
    cdef const ConvJob* job = &winograd.job
    cdef Size segments = winograd.tiling.segments, index
    for index in range(job.plan.partitions * panel_count(job) * segments):
        if not is_trusted(<Verdict*>winograd.verdicts + index * job.plan.inputs, job.plan.inputs, is_narrow(&job.plan)):
            return False
    return True


cdef bint restore_zeros(
    const Winograd* winograd, const Part* part, const Box* box, Size input, real** taps, const real* packed,
    const Extremes* extremes, real largest_sum,
) noexcept nogil:
    """Clear the rounding errors that stand for sums of zeros, which Adam would magnify. False if it takes too long."""
    cdef const ConvJob* job = &winograd.job
    cdef Size first_output = part.panel.group * job.plan.outputs + part.panel.first, searches = 0
    cdef Size vector, column, index
    cdef vec noise, doubtful, values
    cdef unsigned suspects
    cdef int count
    input += part.panel.group * job.plan.inputs
    for vector in range(divide_up(part.panel.count, LANES)):
        noise = extremes.sums[vector] * splat(NOISE_ROUNDINGS * epsilon())
        # One column's sums may have cancelled by chance, so the others' size counts too.
        doubtful = noise * splat(DOUBTFUL_ROUNDINGS / NOISE_ROUNDINGS) + splat(largest_sum * epsilon())
        if not lanes_at_least(doubtful, extremes.taps[vector]) & ~lanes_at_least(splat(0), extremes.sums[vector]):
            continue
        count = min(part.panel.count - vector * LANES, LANES)
        for index in range(volume(winograd.tiling.taps)):
            if not taps[index]:
                continue
            column = vector * LANES
            values = load_part(taps[index] + column, count)
            store_part(taps[index] + column, if_greater(absolute(values), noise, values, splat(0)), count)
            suspects = lanes_at_least(doubtful, absolute(values)) & ~lanes_at_least(noise, absolute(values))
            while suspects:
                if suspects & 1 and sums_only_zeros(
                    job, box, input, first_output + column, (taps[index] - packed) // job.plan.panel
                ):
                    taps[index][column] = 0
                    searches += 1
                    if searches > MOST_SEARCHES:
                        return False
                suspects, column = suspects >> 1, column + 1
    return True


cdef bint gather_taps(
    const Winograd* winograd, const Part* part, const Box* box, Verdict* verdicts, Worker* worker,
) noexcept nogil:
    """Turn the products that were summed within a box of outputs into taps. False if direct sums must do it."""
    cdef const ConvJob* job = &winograd.job
    cdef const Tiling* tiling = &winograd.tiling
    cdef Size panel = job.plan.panel, columns = part.panel.count, channel, segment
    cdef Finish finish = Finish(NULL, False, 0, no_clamp(), NULL)
    cdef real* pointers[MOST_POINTS]
    cdef char* scratch = worker.scratch
    cdef real* sums = <real*>(scratch + winograd.cache.data)
    cdef real* packed
    cdef Extremes extremes
    cdef Verdict verdict
    cdef Size input
    for channel in range(part.inputs):
        if is_stopped(worker, MOST_SEARCHES * volume(box.count)):
            return False
        input, packed = part.first_input + channel, <real*>(scratch + winograd.packed) + channel * job.taps * panel
        for segment in range(tiling.segments):
            point_at_taps(&job.plan, tiling, segment, packed, NULL, pointers)
            if transform_tile(
                gather_planes, &tiling.with_taps, pointers, sums, winograd.weight_plane, columns, &finish
            ):
                return False
            verdict = judge(winograd, sums, pointers, columns, input * 5 % columns, &extremes)
            verdicts[segment * job.plan.inputs + input] = verdict
            if not restore_zeros(winograd, part, box, input, pointers, packed, &extremes, verdict.largest_sum):
                return False
            sums += panel
    return True


cdef void winograd_gradient_task(const void* shared, Size index, Worker* worker) noexcept nogil:
    cdef const Winograd* winograd = <const Winograd*>shared
    cdef const ConvJob* job = &winograd.job
    cdef Size partition = index // (panel_count(job) * job.chunks), blocks = divide_up(winograd.tiles, job.plan.block)
    cdef Size first_block = partition_start(job, partition, blocks), block, point, first
    cdef Size stop_block = partition_start(job, partition + 1, blocks)
    cdef Box box = outputs_around(
        &winograd.tiling, job.size, first_block * job.plan.block, min(stop_block * job.plan.block, winograd.tiles)
    )
    cdef Part part = part_at(job, index)
    cdef const real* zeros = start_worker(winograd, worker)
    cdef Product product = plain_product()
    cdef real* sums = <real*>(worker.scratch + winograd.packed)
    cdef PrefetchQueue queue
    if job.redo[0]:
        return
    product.queue = &queue
    worker.holds = index
    list_depths(part.inputs, winograd.tiling.segments, part.inputs, <Size*>(worker.scratch + winograd.depth_offsets))
    product.row_offsets = <Size*>(worker.scratch + winograd.depth_offsets)
    product.depth_offsets = <Size*>(worker.scratch + winograd.row_offsets)
    product.rows, product.columns = part.inputs * winograd.tiling.segments, part.panel.count
    product.vector_step = product.out_step = job.plan.panel
    for block in range(first_block, stop_block):
        if is_stopped(worker, job.plan.block * part.size):
            return
        first = block * job.plan.block
        product.depth = min(job.plan.block, winograd.tiles - first)
        transform_block(winograd, &part, first, first + product.depth, zeros, worker.scratch)
        first = min(first + job.plan.block, winograd.tiles - 1)
        queue_part(
            &queue, job, &part,
            outputs_around(&winograd.tiling, job.size, first, min(first + job.plan.block, winograd.tiles)),
        )
        pace_queue(&queue, product.rows, product.columns, product.depth, winograd.points)
        for point in range(winograd.points):
            product.scalars = <real*>(worker.scratch + winograd.inputs) + point * winograd.input_plane
            product.vectors = <real*>(worker.scratch + winograd.outputs) + point * winograd.output_plane
            product.out = <real*>(worker.scratch + winograd.cache.data) + point * winograd.weight_plane
            product.addend = product.out if block > first_block else NULL
            product.ahead = <const char*>(product.out + winograd.weight_plane)
            multiply(&product, winograd.weight_plane * sizeof(real))
    if part.panel.count < job.plan.panel:
        memset(sums, 0, part.size * sizeof(real))
    index = index // job.chunks * job.plan.inputs * winograd.tiling.segments
    if gather_taps(winograd, &part, &box, <Verdict*>winograd.verdicts + index, worker):
        deliver_gradient(job, &part, partition, sums)
    else:
        job.redo[0] = 1

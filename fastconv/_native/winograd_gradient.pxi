# The Winograd weight gradient: the output's gradient plays the kernel, products are summed over tiles, and one last
# transform gives the taps.

from libc.string cimport memset

from fastconv._native.simd cimport LANES, divide_up, larger_magnitude, largest_lane, load_part, real, splat, vec
from fastconv._native.tensor cimport X, Size
from fastconv._parallel cimport Worker

# How far the sums that a tap is taken from may stand above the tap.
cdef real MOST_CANCELLATION = 100


cdef void transform_block(
    const Winograd* winograd, const Part* part, Size first, Size stop, const real* zeros, char* scratch,
) noexcept nogil:
    cdef const Plan* plan = &winograd.job.plan
    cdef const Tiling* tiling = &winograd.tiling
    cdef const Source* source = &winograd.gradient_source
    cdef real* row = <real*>(scratch + winograd.inputs)
    cdef real* pointers[MOST_POINTS]
    cdef real* target = <real*>(scratch + winograd.outputs)
    cdef Cells cells
    cdef Size index
    cdef Run run
    while first < stop:
        run = run_at(tiling, first, stop)
        open_run(&winograd.source, &run, part.panel.group * plan.inputs + part.first_input, part.inputs, scratch, &cells)
        for index in range(run.count):
            locate_axis(&winograd.source, &run, X, tile_start(tiling, &run, index), &cells)
            spread_tile(&winograd.source, tiling, &cells, part.inputs, row, winograd.input_plane, zeros)
            row += winograd.row_pitch
        open_run(source, &run, part.panel.group * plan.outputs + part.panel.first, part.panel.count, scratch, &cells)
        for index in range(run.count):
            locate_axis(source, &run, X, tile_start(tiling, &run, index), &cells)
            point_at_cells(source, &cells, tiling.first_taps[0], zeros, pointers)
            transform_tile(evaluate_planes, &tiling.with_outputs, pointers, target, winograd.output_plane, part.panel.count, NULL)
            target += plan.panel
        first += run.count


cdef inline real largest_of(const real* data, Size lines, Size step, Size channels) noexcept nogil:
    cdef vec magnitudes = splat(0)
    cdef Size line, channel = 0
    while channel < channels:
        for line in range(lines):
            magnitudes = larger_magnitude(magnitudes, load_part(data + line * step + channel, min(channels - channel, LANES)))
        channel += LANES
    return largest_lane(magnitudes)


cdef bint gather_taps(const Winograd* winograd, const Part* part, char* scratch) noexcept nogil:
    """Turn the summed products into taps. False if an outlier may have blurred taps that it does not belong to.

    That shows as a channel whose sums stand far above one of its own taps, and above the taps of most other channels.
    """
    cdef const Job* job = &winograd.job
    cdef const Tiling* tiling = &winograd.tiling
    cdef Size panel = job.plan.panel, columns = part.panel.count, channel, segment, tap, alive = 0, comparable = 0
    cdef real* smallest = <real*>(scratch + winograd.inputs)
    cdef real* pointers[MOST_POINTS]
    cdef real* sums = <real*>(scratch + winograd.shelf.data)
    cdef Finish finish = Finish(NULL, False, 0, no_activation())
    cdef real largest, worst = 0
    cdef real* taps
    for channel in range(part.inputs):
        taps, largest = <real*>(scratch + winograd.packed) + channel * job.taps * panel, 0
        for segment in range(tiling.segments):
            largest = max(largest, largest_of(sums, winograd.points, winograd.weight_plane, columns))
            point_at_taps(&job.plan, tiling, segment, taps, NULL, pointers)
            if transform_tile(gather_planes, &tiling.with_taps, pointers, sums, winograd.weight_plane, columns, &finish) != 0:
                return False
            sums += panel
        smallest[channel] = largest
        for tap in range(job.taps):
            smallest[channel] = min(smallest[channel], largest_of(taps + tap * panel, 1, 0, columns))
        alive += largest > 0
        if largest > MOST_CANCELLATION * smallest[channel]:
            worst = max(worst, largest)
    for channel in range(part.inputs):
        comparable += MOST_CANCELLATION * smallest[channel] >= worst
    return 4 * comparable >= alive


cdef void winograd_gradient_task(const void* shared, Size index, Worker* worker) noexcept nogil:
    cdef const Winograd* winograd = <const Winograd*>shared
    cdef const Job* job = &winograd.job
    cdef Size partition = index // (panel_count(job) * job.chunks), blocks = divide_up(winograd.tiles, job.plan.block)
    cdef Size first_block = partition_start(job, partition, blocks), block, point, first
    cdef Part part = part_at(job, index)
    cdef const real* zeros = start_worker(winograd, worker)
    cdef Product product = plain_product()
    cdef real* sums = <real*>(worker.scratch + winograd.packed)
    cdef Wishes wishes
    if job.redo[0]:
        return
    product.wishes = &wishes
    worker.holds = index
    list_depths(part.inputs, winograd.tiling.segments, part.inputs, <Size*>(worker.scratch + winograd.depth_offsets))
    product.row_offsets = <Size*>(worker.scratch + winograd.depth_offsets)
    product.depth_offsets = <Size*>(worker.scratch + winograd.row_offsets)
    product.rows, product.columns = part.inputs * winograd.tiling.segments, part.panel.count
    product.vector_step = product.out_step = job.plan.panel
    for block in range(first_block, partition_start(job, partition + 1, blocks)):
        first = block * job.plan.block
        product.depth = min(job.plan.block, winograd.tiles - first)
        transform_block(winograd, &part, first, first + product.depth, zeros, worker.scratch)
        first = min(first + job.plan.block, winograd.tiles - 1)
        wish_for_part(&wishes, job, &part, outputs_around(&winograd.tiling, job.size, first, min(first + job.plan.block, winograd.tiles)))
        spread_wishes(&wishes, product.rows, product.columns, winograd.points)
        for point in range(winograd.points):
            product.scalars = <real*>(worker.scratch + winograd.inputs) + point * winograd.input_plane
            product.vectors = <real*>(worker.scratch + winograd.outputs) + point * winograd.output_plane
            product.out = <real*>(worker.scratch + winograd.shelf.data) + point * winograd.weight_plane
            product.addend = product.out if block > first_block else NULL
            product.ahead = <const char*>(product.out + winograd.weight_plane)
            multiply(&product, winograd.weight_plane * sizeof(real))
    if part.panel.count < job.plan.panel:
        memset(sums, 0, part.size * sizeof(real))
    if gather_taps(winograd, &part, worker.scratch):
        deliver_gradient(job, &part, partition, sums)
    else:
        job.redo[0] = 1

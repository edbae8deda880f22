# A transposed convolution of small maps as one product, whose columns are all the taps, and sums that put each result
# where it lands. Unlike stride phases, that multiplies no padding and reads the weights once.
#
# Here an `Axis` says that input `i` and tap `t` land on output `i * stride + t * dilation - before`.

from libc.string cimport memset

from fastconv._native.simd cimport LANES, load, load_part, real, splat, store, vec
from fastconv._native.tensor cimport (
    AXES, X, ZEROS, Box, Size, box_at, dense_steps, next_row, reserve, source_index, volume,
)
from fastconv._parallel cimport Worker

ctypedef struct Scatter:
    Job job
    Reader reader
    Size sum_step[AXES]
    Size product_pitch
    Shelf shelf
    # Byte offsets into each thread's scratch memory.
    Size patch
    Size products
    Size sums
    Size row_offsets
    Size depth_offsets
    Size landings[AXES]  # for each input and tap along an axis, the offset in the sums, or NOWHERE


cdef Size lay_out_scatter(Scatter* scatter) noexcept nogil:
    cdef const Job* job = &scatter.job
    cdef const Plan* plan = &job.plan
    cdef Size total = 0
    cdef Size box[AXES]
    cdef int axis
    for axis in range(AXES):
        box[axis] = plan.axes[axis].input if axis else plan.box[0]
        scatter.landings[axis] = reserve(&total, box[axis] * plan.axes[axis].kernel, sizeof(Size))
    plan_reader(&scatter.reader, &job.input, NULL, ZEROS, box, plan.inputs, natural_arrangement(&job.input))
    dense_steps(plan.box, LANES, scatter.sum_step)
    scatter.product_pitch = job.taps * plan.panel
    scatter.patch = reserve(&total, scatter.reader.size, sizeof(real))
    scatter.products = reserve(&total, plan.block * scatter.product_pitch, sizeof(real))
    scatter.sums = reserve(&total, volume(plan.box) * LANES, sizeof(real))
    scatter.shelf = reserve_shelf(job, plan.inputs * scatter.product_pitch if job.stage == RAW else 0, &total)
    scatter.row_offsets = reserve(&total, volume(box), sizeof(Size))
    scatter.depth_offsets = reserve(&total, plan.inputs, sizeof(Size))
    return total


cdef void list_landings(const Scatter* scatter, char* scratch) noexcept nogil:
    cdef const Axis* window
    cdef Size* landings
    cdef Size position, tap, cell
    cdef int axis
    for axis in range(1, AXES):
        window, landings = &scatter.job.plan.axes[axis], <Size*>(scratch + scatter.landings[axis])
        for position in range(window.input):
            for tap in range(window.kernel):
                cell = position * window.stride + tap * window.dilation - window.before
                cell = source_index(cell, window.output, scatter.job.plan.border)
                landings[position * window.kernel + tap] = cell * scatter.sum_step[axis] if cell >= 0 else NOWHERE


cdef inline void add_taps(
    const Scatter* scatter, const Size* position, const real* products, char* scratch,
) noexcept nogil:
    """Add one position's products to the sums. Lanes beyond the panel gather numbers that no one reads."""
    cdef const Axis* axes = scatter.job.plan.axes
    cdef const Size* depths = <Size*>(scratch + scatter.landings[1]) + position[1] * axes[1].kernel
    cdef const Size* rows = <Size*>(scratch + scatter.landings[2]) + position[2] * axes[2].kernel
    cdef const Size* columns = <Size*>(scratch + scatter.landings[X]) + position[X] * axes[X].kernel
    cdef real* sums = <real*>(scratch + scatter.sums) + position[0] * scatter.sum_step[0]
    cdef Size z, y, x, row, cell, width = axes[X].kernel, panel = scatter.job.plan.panel
    for z in range(axes[1].kernel):
        for y in range(axes[2].kernel):
            row = depths[z] + rows[y]
            for x in range(width):
                cell = row + columns[x]
                if cell >= 0:
                    store(sums + cell, load(sums + cell) + load(products + x * panel))
            products += width * panel


cdef void finish_sums(const Job* job, const Panel* panel, real* sums, Size positions) noexcept nogil:
    cdef vec bias = load_part(bias_of(job, panel, NULL), panel.count) if job.bias else splat(0)
    cdef Activation activation = job.plan.activation
    cdef Size position
    if job.bias or activation.leaks or activation.clamps:
        for position in range(positions):
            store(sums + position * LANES, activate(load(sums + position * LANES) + bias, &activation))


cdef void scatter_task(const void* shared, Size index, Worker* worker) noexcept nogil:
    """A box is some whole images, a panel at most one vector, and a chunk all the input channels."""
    cdef const Scatter* scatter = <const Scatter*>shared
    cdef const Job* job = &scatter.job
    cdef Part part = part_at(job, index)
    cdef Box box = box_at(job.size, job.plan.box, index // panel_count(job)), source = box
    cdef Size* row_offsets = <Size*>(worker.scratch + scatter.row_offsets)
    cdef Size position[AXES]
    cdef Size first = 0, row
    cdef Product product = plain_product()
    cdef real* weights = job.prepared + part.offset if job.stage == PACKED else NULL
    cdef Staging staging
    cdef int axis
    for axis in range(1, AXES):
        source.count[axis] = job.plan.axes[axis].input
    product.scalars, product.out = <real*>(worker.scratch + scatter.patch), <real*>(worker.scratch + scatter.products)
    product.depth_offsets = <Size*>(worker.scratch + scatter.depth_offsets)
    if worker.holds < 0:
        clear_shelf(&scatter.shelf, worker.scratch)
        list_landings(scatter, worker.scratch)
        list_multiples(job.plan.inputs, scatter.reader.channel_step, <Size*>product.depth_offsets)
        memset(product.out, 0, (job.plan.block * scatter.product_pitch + LANES) * sizeof(real))
    if worker.holds != index // job.panels:
        worker.holds = index // job.panels
        read_box(&scatter.reader, &source, part.panel.group * job.plan.inputs, job.plan.inputs, <real*>product.scalars)
        list_pixels(source.count, scatter.reader.step, row_offsets)
    if job.stage == RAW and not is_on_shelf(&scatter.shelf, index % panel_count(job), worker.scratch, &weights):
        move_weights(job, &part.panel, 0, part.inputs, weights, True)

    staging.data, staging.channel_step = <real*>(worker.scratch + scatter.sums), 1
    staging.step = scatter.sum_step
    staging.spacing[:] = [1, 1, 1, 1]
    memset(staging.data, 0, volume(box.count) * LANES * sizeof(real))
    if job.residual:
        transfer(job, &box, &part.panel, &staging, True)
    product.vectors, product.depth = weights, job.plan.inputs
    product.columns = product.vector_step = product.out_step = scatter.product_pitch
    position[:] = [0, 0, 0, 0]
    while first < volume(source.count):
        product.row_offsets, product.rows = row_offsets + first, min(volume(source.count) - first, job.plan.block)
        multiply(&product, 0)
        for row in range(product.rows):
            add_taps(scatter, position, product.out + row * scatter.product_pitch, worker.scratch)
            position[X] = position[X] + 1 if position[X] + 1 < source.count[X] else 0
            if not position[X]:
                next_row(position, source.count)
        first += product.rows
    finish_sums(job, &part.panel, staging.data, volume(box.count))
    transfer(job, &box, &part.panel, &staging, False)

# A transposed convolution of small maps as one product, whose columns are all the taps, and sums that put each result
# where it lands. Unlike stride phases, that multiplies no padding and reads the weights once.
#
# Here an `Axis` says that input `i` and tap `t` land on output `i * stride + t * dilation - before`.
# Builds on epilogue.pxi, job.pxi, reader.pxi, tile.pxi and weights.pxi.

from libc.string cimport memset

from fastconv._core.parallel cimport Worker, is_stopped
from fastconv._core.shared cimport PACKED, RAW, source_index
from fastconv._native.base.activation cimport Clamp, leak_and_clamp
from fastconv._native.base.simd cimport LANES, load, load_part, real, splat, store, vec
from fastconv._native.base.tensor cimport (
    AXES, X, ZEROS, Axis, Box, Size, box_at, box_count, dense_steps, next_row, reserve, volume,
)
from fastconv._native.conv.plan cimport ConvJob, Panel, KernelPlan, Staging

ctypedef struct Scatter:
    ConvJob job
    Reader reader
    Size sum_step[AXES]
    Size product_pitch
    WeightCache cache
    # Byte offsets into each thread's scratch memory.
    Size patch
    Size products
    Size sums
    Size row_offsets
    Size depth_offsets
    Size landings[AXES]  # for each input and tap along an axis, the offset in the sums, or NOWHERE


cdef Size lay_out_scatter(Scatter* scatter) noexcept nogil:
    cdef const ConvJob* job = &scatter.job
    cdef const KernelPlan* plan = &job.plan
    cdef Size total = 0
    cdef int axis
    for axis in range(1, AXES):
        scatter.landings[axis] = reserve(&total, plan.axes[axis].input * plan.axes[axis].kernel, sizeof(Size))
    plan_reader(&scatter.reader, &job.input, NULL, ZEROS, plan.source_box, plan.inputs, natural_arrangement(&job.input))
    dense_steps(plan.box, LANES, scatter.sum_step)
    scatter.product_pitch = job.taps * plan.panel
    scatter.patch = reserve(&total, scatter.reader.size, sizeof(real))
    scatter.products = reserve(&total, volume(plan.source_box) * scatter.product_pitch, sizeof(real))
    scatter.sums = reserve(&total, volume(plan.box) * LANES, sizeof(real))
    scatter.cache = reserve_cache(job, plan.inputs * scatter.product_pitch if job.stage == RAW else 0, &total)
    scatter.row_offsets = reserve(&total, volume(plan.source_box), sizeof(Size))
    scatter.depth_offsets = reserve(&total, plan.inputs, sizeof(Size))
    return total


cdef void list_landings(const Scatter* scatter, char* scratch) noexcept nogil:
    cdef const Axis* window
    cdef Size* landings
    cdef Size position, tap, pixel
    cdef int axis
    for axis in range(1, AXES):
        window, landings = &scatter.job.plan.axes[axis], <Size*>(scratch + scatter.landings[axis])
        for position in range(window.input):
            for tap in range(window.kernel):
                pixel = position * window.stride + tap * window.dilation - window.before
                pixel = source_index(pixel, window.output, scatter.job.plan.border)
                landings[position * window.kernel + tap] = pixel * scatter.sum_step[axis] if pixel >= 0 else NOWHERE


cdef inline void add_taps(
    const Scatter* scatter, const Size* position, const real* products, char* scratch,
) noexcept nogil:
    """Add one position's products to the sums. Lanes beyond the panel gather numbers that no one reads."""
    cdef const Axis* axes = scatter.job.plan.axes
    cdef const Size* depths = <Size*>(scratch + scatter.landings[1]) + position[1] * axes[1].kernel
    cdef const Size* rows = <Size*>(scratch + scatter.landings[2]) + position[2] * axes[2].kernel
    cdef const Size* columns = <Size*>(scratch + scatter.landings[X]) + position[X] * axes[X].kernel
    cdef real* sums = <real*>(scratch + scatter.sums) + position[0] * scatter.sum_step[0]
    cdef Size z, y, x, row, pixel, width = axes[X].kernel, panel = scatter.job.plan.panel
    for z in range(axes[1].kernel):
        for y in range(axes[2].kernel):
            row = depths[z] + rows[y]
            for x in range(width):
                pixel = row + columns[x]
                if pixel >= 0:
                    store(sums + pixel, load(sums + pixel) + load(products + x * panel))
            products += width * panel


cdef void finish_sums(const ConvJob* job, const Panel* panel, real* sums, Size positions) noexcept nogil:
    cdef vec bias = load_part(bias_of(job, panel, NULL), panel.count) if job.bias else splat(0)
    cdef Clamp limits = job.plan.clamp
    cdef Size position
    if job.bias or limits.leaks or limits.clamps:
        for position in range(positions):
            store(sums + position * LANES, leak_and_clamp(load(sums + position * LANES) + bias, &limits))


cdef void scatter_box(const Scatter* scatter, const Box* source, Product* product, char* scratch) noexcept nogil:
    """`source` counts its images from the task's first."""
    cdef Size position[AXES]
    cdef Size place[AXES]
    cdef const real* products = product.out
    cdef Size x
    cdef int axis
    product.rows = volume(source.count)
    multiply(product, 0)
    position[:] = [0, 0, 0, 0]
    while True:
        for axis in range(X):
            place[axis] = source.start[axis] + position[axis]
        for x in range(source.count[X]):
            place[X] = source.start[X] + x
            add_taps(scatter, place, products, scratch)
            products += scatter.product_pitch
        if not next_row(position, source.count):
            return


cdef void scatter_task(const void* shared, Size index, Worker* worker) noexcept nogil:
    """A box is some whole images, a panel at most one vector, and a chunk all the input channels."""
    cdef const Scatter* scatter = <const Scatter*>shared
    cdef const ConvJob* job = &scatter.job
    cdef const KernelPlan* plan = &job.plan
    cdef Part part = part_at(job, index)
    cdef Box box = box_at(job.size, plan.box, index // panel_count(job)), source
    cdef Size sources[AXES]
    cdef Product product = plain_product()
    cdef real* weights = job.prepared + part.offset if job.stage == PACKED else NULL
    cdef Staging staging
    cdef Size number
    sources[:] = [box.count[0], plan.axes[1].input, plan.axes[2].input, plan.axes[X].input]
    product.scalars, product.out = <real*>(worker.scratch + scatter.patch), <real*>(worker.scratch + scatter.products)
    product.row_offsets = <Size*>(worker.scratch + scatter.row_offsets)
    product.depth_offsets = <Size*>(worker.scratch + scatter.depth_offsets)
    if worker.holds < 0:
        clear_cache(&scatter.cache, worker.scratch)
        list_landings(scatter, worker.scratch)
        list_multiples(plan.inputs, scatter.reader.channel_step, <Size*>product.depth_offsets)
    if job.stage == RAW and not is_in_cache(&scatter.cache, index % panel_count(job), worker.scratch, &weights):
        move_weights(job, &part.panel, 0, part.inputs, weights, True)
    product.vectors, product.depth = weights, plan.inputs
    product.columns = product.vector_step = product.out_step = scatter.product_pitch

    staging.data, staging.channel_step = <real*>(worker.scratch + scatter.sums), 1
    staging.step = scatter.sum_step
    staging.spacing[:] = [1, 1, 1, 1]
    memset(staging.data, 0, volume(box.count) * LANES * sizeof(real))
    if job.residual:
        transfer(job, &box, &part.panel, &staging, True)
    cdef Size count = box_count(sources, plan.source_box)
    for number in range(count):
        if is_stopped(worker, volume(plan.source_box) * part.size):
            return
        source = box_at(sources, plan.source_box, number)
        if count > 1 or worker.holds != index // job.panels:
            source.start[0] += box.start[0]
            read_box(&scatter.reader, &source, part.panel.group * plan.inputs, plan.inputs, <real*>product.scalars)
            list_pixels(source.count, scatter.reader.step, <Size*>product.row_offsets)
            source.start[0] -= box.start[0]
        scatter_box(scatter, &source, &product, worker.scratch)
    worker.holds = index // job.panels
    finish_sums(job, &part.panel, staging.data, volume(box.count))
    store_outputs(job, &box, &part.panel, &staging)

# Correlates channels with kernels: transforms, products of spectra and inverse transforms, a cached block at a time.
# Builds on transform.pxi.

from fastconv._core.parallel cimport Task, Worker, check_signals, run_tasks
from fastconv._native.base.simd cimport LANES, divide_up, real
from fastconv._native.base.tensor cimport Size

cdef enum:
    LEAF_BYTES = 16 << 10
    MOST_BLOCK_BYTES = 32 << 20  # of all channels; Ctrl-C waits for a block
    SHARED_COLUMNS = 4096
    PRODUCT_VECTORS = 4

ctypedef struct SpectrumProduct:
    const Transform* transform
    real* inputs
    real* outputs  # may be `inputs`, if there is one of each
    Size channels, out_channels  # with no outputs, the inputs are only transformed
    Size step  # between channels, and between spectra
    const real* spectra  # (out_channels, channels), divided by n
    int stage  # which the threads are at
    bint is_inverse


cdef int run_each(Task task, const void* job, Size count, int threads) except -1 nogil:
    """Within a task of an outer loop, `threads` is 0."""
    cdef Size index
    if threads:
        check_signals()
        return run_tasks(task, job, count, 0, threads)
    for index in range(count):
        task(job, index, NULL)
    return 0


cdef void multiply(const SpectrumProduct* product, Size out_channel, Size start, Size stop) noexcept nogil:
    cdef Size n = product.transform.n, step = product.step, channels = product.channels, channel
    cdef const real* inputs = product.inputs
    cdef const real* spectra = product.spectra + out_channel * channels * step
    cdef real* out = product.outputs + out_channel * step
    cdef Complex sums[PRODUCT_VECTORS]
    cdef Size place
    cdef int index
    while start < stop:
        for index in range(PRODUCT_VECTORS):
            sums[index] = times(get(inputs + start + index * LANES, n), get(spectra + start + index * LANES, n), True)
        for channel in range(1, channels):
            for index in range(PRODUCT_VECTORS):
                place = channel * step + start + index * LANES
                sums[index] = plus(sums[index], times(get(inputs + place, n), get(spectra + place, n), True))
        for index in range(PRODUCT_VECTORS):
            put(out + start + index * LANES, n, sums[index])
        start += PRODUCT_VECTORS * LANES


cdef void correlate_block(const SpectrumProduct* product, int number, Size block) noexcept nogil:
    cdef const Transform* transform = product.transform
    cdef const Butterflies* stage = &transform.stages[number]
    cdef Size channel, child
    if 2 * stage.length * sizeof(real) <= LEAF_BYTES:
        for channel in range(product.channels):
            finish_block(transform, number, product.inputs + channel * product.step, block, False)
        for channel in range(product.out_channels):
            multiply(product, channel, block * stage.length, (block + 1) * stage.length)
            finish_block(transform, number, product.outputs + channel * product.step, block, True)
        return
    for channel in range(product.channels):
        run_stage(transform, number, product.inputs + channel * product.step, block, 1, 0, 0, False)
    for child in range(stage.radix):
        correlate_block(product, number + 1, block * stage.radix + child)
    for channel in range(product.out_channels):
        run_stage(transform, number, product.outputs + channel * product.step, block, 1, 0, 0, True)


cdef void block_task(const void* shared, Size index, Worker* worker) noexcept nogil:
    correlate_block(<const SpectrumProduct*>shared, (<const SpectrumProduct*>shared).stage, index)


cdef inline Size column_runs(const Butterflies* stage) noexcept nogil:
    return divide_up(stage.length // stage.radix, SHARED_COLUMNS)


cdef void stage_task(const void* shared, Size index, Worker* worker) noexcept nogil:
    cdef const SpectrumProduct* product = <const SpectrumProduct*>shared
    cdef const Butterflies* stage = &product.transform.stages[product.stage]
    cdef Size column = index % column_runs(stage) * SHARED_COLUMNS, channel
    cdef real* data = product.outputs if product.is_inverse else product.inputs
    for channel in range(product.out_channels if product.is_inverse else product.channels):
        run_stage(
            product.transform, product.stage, data + channel * product.step, index // column_runs(stage), 1, column,
            min(stage.length // stage.radix - column, SHARED_COLUMNS), product.is_inverse,
        )


cdef inline bint shares_stage(const SpectrumProduct* product, int threads) noexcept nogil:
    """Threads share the first stages by columns, until the blocks are short and there are enough for all."""
    cdef Size length = product.transform.stages[product.stage].length, blocks = product.transform.n // length
    cdef Size block_bytes = 2 * length * sizeof(real)
    if not threads or block_bytes <= LEAF_BYTES:
        return False
    if block_bytes * max(product.channels, product.out_channels) > MOST_BLOCK_BYTES:
        return True
    return blocks < 4 * threads and blocks % threads != 0


cdef int correlate_channels(SpectrumProduct product, int threads) except -1 nogil:
    cdef const Butterflies* stages = product.transform.stages
    cdef Size n = product.transform.n
    product.stage, product.is_inverse = 0, False
    while shares_stage(&product, threads):
        run_each(stage_task, &product, n // stages[product.stage].length * column_runs(stages + product.stage), threads)
        product.stage += 1
    run_each(block_task, &product, n // stages[product.stage].length, threads)
    product.is_inverse = True
    while product.stage and product.out_channels:
        product.stage -= 1
        run_each(stage_task, &product, n // stages[product.stage].length * column_runs(stages + product.stage), threads)
    return 0

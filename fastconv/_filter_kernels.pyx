"""The stencil under every image and signal filter: dense or separable, on up to three axes of any array."""

cimport cython
from cpython.buffer cimport PyBUF_RECORDS, PyBUF_RECORDS_RO, PyBuffer_Release, PyObject_GetBuffer
from libc.math cimport INFINITY, fabs, floor, isfinite
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy, memset

from fastconv._native.simd cimport (
    LANES, TILE_VECTORS, absolute, divide_up, if_equal, if_greater, keep_first, lanes_at_least, load, load_part,
    maximum, minimum, real, splat, store, store_part, vec, whole_vectors,
)
from fastconv._parallel cimport Worker, run_tasks
from fastconv._replay cimport Step

include "_native/stencil_sums.pxi"
include "_native/stencil_cells.pxi"
include "_native/stencil_tasks.pxi"

cdef enum Outcome:  # as in filters/_window.py
    DONE, OVERFLOWED, DECLINED

cdef enum:
    RING_BYTES = 384 << 10  # stays in the second-level cache
    STRIP_BYTES = 16 << 10
    MOST_ROWS_IN_PLACE = 20  # more would defeat the prefetcher and crowd the cache's sets
    MOST_SHORT_CELLS = 512
    FEWEST_BOX_ROWS = 24
    FEWEST_BOX_COLUMNS = 3 * LANES + 16
    MOST_CHANNELS = 32  # a longer last axis fills vectors by itself

lanes = LANES


# An array of weights, as it lies in memory.
ctypedef struct Weights:
    Cell kind
    int rank
    Py_ssize_t count
    Py_ssize_t shape[3]
    Py_ssize_t strides[3]
    bint is_flipped


@cython.final
cdef class Call(Step):
    """A job on an input, an output and perhaps dense weights. It returns an `Outcome`."""

    cdef Job job
    cdef int rank
    cdef int threads
    cdef Py_ssize_t tasks
    cdef Weights dense
    cdef bint declines_products
    cdef Axis* axes
    cdef real* passes[3]

    def __dealloc__(self):
        free(self.axes)
        for index in range(3):
            free(self.passes[index])

    cdef int open(self, input, out) except -1:
        """Describe the axes as unfiltered. Returns whether both dtypes can be handled."""
        cdef Py_buffer source, target
        cdef int axis
        memset(&source, 0, sizeof(source))
        memset(&target, 0, sizeof(target))
        try:
            PyObject_GetBuffer(input, &source, PyBUF_RECORDS_RO)
            PyObject_GetBuffer(out, &target, PyBUF_RECORDS)
            if not 0 < source.ndim == target.ndim <= MOST_AXES or not source.len or not target.len:
                raise ValueError("the input and the output must have the same number of axes, and hold cells")
            self.arrays[0], self.job.source_type = source.buf, cell_type(&source)
            self.arrays[1], self.job.target_type = target.buf, cell_type(&target)
            self.rank, self.axes = source.ndim, <Axis*>allocate(source.ndim, sizeof(Axis))
            for axis in range(self.rank):
                self.axes[axis] = unit_axis()
                self.axes[axis].size, self.axes[axis].stride = source.shape[axis], source.strides[axis]
                self.axes[axis].out_size, self.axes[axis].out_stride = target.shape[axis], target.strides[axis]
        finally:
            PyBuffer_Release(&source)
            PyBuffer_Release(&target)
        return self.job.source_type != UNKNOWN and self.job.target_type != UNKNOWN

    cdef Axis* filtered(self, int axis, Py_ssize_t before, Border border, double fill) except NULL:
        if not 0 <= axis < self.rank or self.axes[axis].is_filtered:
            raise ValueError(f"cannot filter along axis {axis}")
        cdef Axis* found = &self.axes[axis]
        found.is_filtered, found.before, found.border, found.fill = True, before, border, fill
        return found

    cdef Call planned(self, int threads):
        assign_roles(&self.job, self.axes, self.rank)
        self.threads, self.tasks = threads, cut_tasks(&self.job, threads)
        shape_taps(&self.job)
        return self

    cdef int run(self, void** arrays) except -1 nogil:
        cdef Job job = self.job
        cdef Segment segment
        cdef bint fits = True
        cdef real* weights = <real*>allocate(self.dense.count, sizeof(real)) if job.is_dense else NULL
        job.source, job.target, job.fits = <char*>arrays[0], <char*>arrays[1], &fits
        try:
            if job.is_dense and not read_weights(&self.dense, <char*>arrays[2], weights, &job.dense):
                return DECLINED
            if self.declines_products and may_be_product(&self.dense, weights):
                return DECLINED
            run_tasks(filter_task, &job, self.tasks, lay_out(&job, &segment, 0), self.threads)
        finally:
            free(weights)
        return DONE if fits else OVERFLOWED


cdef void* allocate(size_t count, size_t item_bytes) except NULL nogil:
    cdef void* memory = malloc(count * item_bytes + 1) if count < <size_t>1 << 56 else NULL
    if memory == NULL:
        with gil:
            raise MemoryError(f"cannot allocate {count} weights")
    return memory


cdef char* describe_weights(array, int rank, Weights* weights) except? NULL:
    """Returns where they start."""
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, PyBUF_RECORDS_RO)
    try:
        if view.ndim != rank or not view.len:
            raise ValueError(f"the weights must have {rank} axes, and hold cells")
        weights.kind, weights.rank, weights.count = cell_type(&view), rank, view.len // view.itemsize
        if rank:
            memcpy(weights.shape, view.shape, rank * sizeof(Py_ssize_t))
            memcpy(weights.strides, view.strides, rank * sizeof(Py_ssize_t))
        return <char*>view.buf
    finally:
        PyBuffer_Release(&view)


cdef bint read_weights(const Weights* array, char* cells, real* weights, Taps* taps) noexcept nogil:
    """Returns whether the weights are finite and of a size that `real` holds well."""
    cdef Py_ssize_t count = array.count, index
    cdef real largest = 0
    cdef bint has_zero = False, is_finite = True
    flatten(array.kind, array.rank, array.shape, array.strides, cells, weights)
    for index in range(count // 2 if array.is_flipped else 0):
        weights[index], weights[count - 1 - index] = weights[count - 1 - index], weights[index]
    for index in range(count):
        largest = max(largest, fabs(weights[index]))
        has_zero |= weights[index] == 0
        is_finite &= isfinite(weights[index]) != 0
    taps.weights = weights
    taps.skips_zeros &= has_zero
    return is_finite and (sizeof(real) == 8 or largest > 1e-30)


cdef bint may_be_product(const Weights* array, const real* weights) noexcept nogil:
    """A glance at whether a kernel could be split into passes: it is constant, or its rows are multiples of one."""
    cdef Py_ssize_t width = array.shape[array.rank - 1], column
    cdef const real* middle = weights + array.count // width // 2 * width
    cdef double left, right
    for column in range(width):
        left, right = <double>weights[column] * middle[width // 2], <double>weights[width // 2] * middle[column]
        if (fabs(left - right) > 1e-5 * fabs(left) if array.rank > 1 else weights[column] != weights[0]):
            return False
    return True


cdef inline Axis unit_axis() noexcept:
    cdef Axis axis
    memset(&axis, 0, sizeof(axis))
    axis.size = axis.out_size = axis.length = 1
    return axis


cdef int assign_roles(Job* job, Axis* axes, int rank) except -1:
    """Make the last axes channels and columns, the filtered ones before them rows and planes, and the rest a batch."""
    cdef int axis, filtered = 0, batch_rank = 0
    for axis in range(rank):
        filtered += axes[axis].is_filtered
        if not axes[axis].is_filtered and axes[axis].size != axes[axis].out_size:
            raise ValueError(f"axis {axis} is not filtered, so it must keep its size")
    job.planes = job.rows = job.channels = unit_axis()
    if filtered and not axes[rank - 1].is_filtered and (axes[rank - 1].size <= MOST_CHANNELS or filtered == 3):
        rank -= 1
        job.channels = axes[rank]
    axis = rank - 1
    while filtered == 3 and not axes[axis].is_filtered:
        axis -= 1
    job.columns = axes[axis]
    filtered -= job.columns.is_filtered
    cdef int columns_axis = axis
    for axis in range(rank):
        if axis == columns_axis:
            continue
        if axes[axis].is_filtered:
            job.planes, job.rows = job.rows, axes[axis]
        elif not filtered and axis == rank - 2:
            job.rows = axes[axis]
        else:
            axes[batch_rank] = axes[axis]
            batch_rank += 1
    job.batch, job.batch_rank = axes, batch_rank
    return 0


cdef bint is_box(const Axis* axis, Py_ssize_t fewest) noexcept:
    cdef Py_ssize_t tap
    if axis.taps.weights == NULL or axis.length < fewest or axis.taps.skips_zeros:
        return False
    for tap in range(axis.length):
        if axis.taps.weights[tap] != axis.taps.weights[0]:
            return False
    return True


cdef inline bint is_row_of_reals(Cell kind, Py_ssize_t stride, Py_ssize_t channel_stride, Py_ssize_t channels) noexcept:
    cdef Py_ssize_t size = sizeof(real)
    return kind == real_type() and stride == channels * size and (channels == 1 or channel_stride == size)


cdef inline Py_ssize_t even_share(Py_ssize_t size, Py_ssize_t most, Py_ssize_t unit) noexcept:
    """Cut `size` into equal parts of about `most`, in whole units."""
    return min(size, divide_up(divide_up(size, divide_up(size, max(most, 1))), unit) * unit)


cdef inline Py_ssize_t share(Py_ssize_t cells, Py_ssize_t taps, int threads) noexcept:
    """A length that gives each thread several tasks, or one if those would mostly read what others read too."""
    return cells // (4 * threads) if cells >= 4 * threads * taps else divide_up(cells, threads)


cdef Py_ssize_t cut_tasks(Job* job, int threads) noexcept:
    """Choose the strips and bands, and return the number of tasks."""
    cdef Py_ssize_t channels = job.channels.size, height = job.rows.length, width = job.columns.length
    cdef Py_ssize_t count = job.planes.out_size
    cdef int axis
    for axis in range(job.batch_rank):
        count *= job.batch[axis].size
    job.rows.is_box = is_box(&job.rows, FEWEST_BOX_ROWS)
    job.columns.is_box = is_box(&job.columns, FEWEST_BOX_COLUMNS)
    cdef bint has_box = job.rows.is_box or job.columns.is_box
    # Even where rows share no input, a load would wait for the stores that have only just filled its row.
    cdef bint is_short = job.columns.out_size * channels <= MOST_SHORT_CELLS
    job.group = GROUP if (height >= GROUP - 1 or is_short) and job.rows.out_size > 1 and not job.rows.is_box else 1
    job.ring_rows = height + job.group - 1
    job.has_real_rows = is_row_of_reals(job.source_type, job.columns.stride, job.channels.stride, channels)
    job.reads_in_place = job.has_real_rows and not has_box and job.ring_rows <= MOST_ROWS_IN_PLACE
    job.writes_in_place = job.rounding == KEEP and is_row_of_reals(
        job.target_type, job.columns.out_stride, job.channels.out_stride, channels
    )

    cdef Py_ssize_t held = job.ring_rows * job.planes.length if job.is_dense else job.ring_rows + job.planes.length
    cdef Py_ssize_t strip = min(RING_BYTES // held, <Py_ssize_t>STRIP_BYTES) // (channels * <Py_ssize_t>sizeof(real))
    cdef Py_ssize_t unit = BLOCK_CELLS if channels <= MOST_CHANNELS else 1
    cdef Py_ssize_t band = max(32, 4 * height) if threads > 1 or has_box else max(256, 4 * height)
    job.strip = even_share(job.columns.out_size, max(strip, 0 if job.is_dense else 2 * width), unit)
    # Box sums depend on where a task starts, so only the others may be cut to suit the threads.
    if threads > 1 and not has_box:
        band = min(band, share(job.rows.out_size * count * divide_up(job.columns.out_size, job.strip), height, threads))
    job.band = even_share(job.rows.out_size, band, job.group)
    job.bands = divide_up(job.rows.out_size, job.band)
    if threads > 1 and not has_box:
        strip = min(job.strip, share(job.columns.out_size * count * job.bands, width, threads))
        job.strip = even_share(job.columns.out_size, strip, unit)
    job.strips = divide_up(job.columns.out_size, job.strip)
    # An odd number of vectors keeps the rows in different sets of the cache.
    job.row_step = whole_vectors((job.strip + width + 2 * LANES * has_box) * channels + BLOCK_CELLS) | LANES
    return count * job.bands * job.strips


cdef void shape_taps(Job* job) noexcept:
    job.dense.planes, job.dense.height, job.dense.width = job.planes.length, job.rows.length, job.columns.length
    job.dense.step = job.columns.taps.step = job.channels.size
    job.dense.rows_per_plane = job.ring_rows
    job.planes.taps.height, job.rows.taps.height = job.planes.length, job.rows.length
    job.columns.taps.width = job.columns.length


cdef inline bint holds_fill(double fill) noexcept:
    return fabs(<real>fill) != INFINITY or fabs(fill) == INFINITY


def bind(input, weights, out, window, double fill, Rounding rounding, int threads, bint declines_products=False):
    """A call that correlates along up to three ascending axes, or None. `window` is as in filters/_window.py."""
    cdef tuple filtered, before
    cdef Border border
    cdef Call call = Call.__new__(Call)
    cdef int index
    filtered, before, border, call.dense.is_flipped, call.job.dense.skips_zeros = (<tuple>window)[:5]
    call.job.is_dense, call.job.rounding, call.job.dense.divisor = True, rounding, 1
    call.declines_products = declines_products and len(filtered) > 0
    if len(filtered) > 3 or not holds_fill(fill) or not call.open(input, out):
        return None
    call.arrays[2] = describe_weights(weights, len(filtered), &call.dense)
    for index in range(len(filtered)):
        call.filtered(filtered[index], before[index], border, fill).length = call.dense.shape[index]
    return None if call.dense.kind == UNKNOWN else call.planned(threads)


def bind_passes(input, tuple passes, out, double fill, Rounding rounding, bint rounds_each_pass, int threads):
    """A call that runs one to three `Pass`es of filters/_window.py in the order of their axes, or None."""
    cdef Axis* axis
    cdef double fill_gain
    cdef Weights array
    cdef char* cells
    cdef int index
    cdef Call call = Call.__new__(Call)
    call.job.rounding, call.job.rounds_each_pass = rounding, rounds_each_pass and rounding != KEEP
    if not 0 < len(passes) <= 3 or not call.open(input, out):
        return None
    for index in range(len(passes)):
        number_of_axis, weights, before, border, divisor, fill_gain, skips_zeros, float32_weights = passes[index]
        if sizeof(real) == 4 and float32_weights is not None:
            weights = float32_weights
        cells, array.is_flipped = describe_weights(weights, 1, &array), False
        axis = call.filtered(number_of_axis, before, border, fill * fill_gain)
        axis.taps, axis.length = Taps(NULL, 1, 1, 1, 1, 0, divisor, skips_zeros), array.count
        if array.kind == UNKNOWN or not holds_fill(fill * fill_gain):
            return None
        call.passes[index] = <real*>allocate(array.count, sizeof(real))
        if not read_weights(&array, cells, call.passes[index], &axis.taps):
            return None
    return call.planned(threads)


def measure(array):
    """The largest magnitude, the sum of magnitudes and whether all are whole, or None for a dtype not handled."""
    cdef Py_buffer view
    cdef real* cells = NULL
    cdef double largest = 0, total = 0
    cdef bint is_whole = True
    cdef Py_ssize_t index
    PyObject_GetBuffer(array, &view, PyBUF_RECORDS_RO)
    try:
        if cell_type(&view) == UNKNOWN:
            return None
        cells = <real*>allocate(view.len // view.itemsize, sizeof(real))
        flatten(cell_type(&view), view.ndim, view.shape, view.strides, <char*>view.buf, cells)
        for index in range(view.len // view.itemsize):
            largest = max(largest, fabs(cells[index]))
            total += fabs(cells[index])
            is_whole &= cells[index] - floor(cells[index]) == 0
        return largest, total, is_whole
    finally:
        free(cells)
        PyBuffer_Release(&view)

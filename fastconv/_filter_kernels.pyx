"""The stencil under every image and signal filter: dense or separable, on up to three axes of any array."""

cimport cython
from cpython.buffer cimport PyBUF_RECORDS, PyBUF_RECORDS_RO, PyBuffer_Release, PyObject_GetBuffer
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.math cimport INFINITY, fabs, floor, isfinite
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memset

from fastconv._native.simd cimport (
    LANES, TILE_VECTORS, absolute, divide_up, if_equal, if_greater, keep_first, lanes_at_least, load, load_part,
    maximum, minimum, real, splat, store, store_part, vec, whole_vectors,
)
from fastconv._parallel cimport Worker, run_tasks

include "_native/stencil_sums.pxi"
include "_native/stencil_cells.pxi"
include "_native/stencil_tasks.pxi"

cdef enum Outcome:  # as in filters/_window.py
    DONE, OVERFLOWED, DECLINED

cdef enum:
    RING_BYTES = 384 << 10  # stays in the second-level cache
    STRIP_BYTES = 16 << 10
    MOST_ROWS_IN_PLACE = 20  # more would defeat the prefetcher and crowd the cache's sets
    FEWEST_BOX_ROWS = 24
    FEWEST_BOX_COLUMNS = 3 * LANES + 16
    MOST_CHANNELS = 32  # a longer last axis fills vectors by itself

lanes = LANES


@cython.final
cdef class Call:
    """The buffers, the weights and the job of one call."""

    cdef Py_buffer source, target
    cdef real* weights[3]
    cdef int weight_count
    cdef Job job

    def __dealloc__(self):
        PyBuffer_Release(&self.source)
        PyBuffer_Release(&self.target)
        for index in range(self.weight_count):
            PyMem_Free(self.weights[index])

    cdef int open(self, input, out, Axis* axes) except -1:
        """Describe the axes as unfiltered. Returns whether both dtypes can be handled."""
        cdef int axis
        PyObject_GetBuffer(input, &self.source, PyBUF_RECORDS_RO)
        PyObject_GetBuffer(out, &self.target, PyBUF_RECORDS)
        if not 0 < self.source.ndim == self.target.ndim <= MOST_AXES or not self.source.len or not self.target.len:
            raise ValueError("the input and the output must have the same number of axes, and hold cells")
        self.job.source, self.job.source_type = <char*>self.source.buf, cell_type(&self.source)
        self.job.target, self.job.target_type = <char*>self.target.buf, cell_type(&self.target)
        for axis in range(self.source.ndim):
            axes[axis] = unit_axis()
            axes[axis].size, axes[axis].stride = self.source.shape[axis], self.source.strides[axis]
            axes[axis].out_size, axes[axis].out_stride = self.target.shape[axis], self.target.strides[axis]
        return self.job.source_type != UNKNOWN and self.job.target_type != UNKNOWN

    cdef Axis* filtered(self, Axis* axes, int axis, Py_ssize_t before, Border border, double fill) except NULL:
        if not 0 <= axis < self.source.ndim or axes[axis].is_filtered:
            raise ValueError(f"cannot filter along axis {axis}")
        axes[axis].is_filtered, axes[axis].before, axes[axis].border, axes[axis].fill = True, before, border, fill
        return &axes[axis]

    cdef int read_weights(self, array, bint is_flipped, Py_ssize_t* shape, int rank, Taps* taps) except -1:
        """Returns whether the weights are finite and of a size that `real` holds well."""
        cdef Py_buffer view
        cdef Py_ssize_t count, index
        cdef real* weights
        cdef real largest = 0
        cdef bint has_zero = False, is_finite = True
        PyObject_GetBuffer(array, &view, PyBUF_RECORDS_RO)
        try:
            if view.ndim != rank or not view.len:
                raise ValueError(f"the weights must have {rank} axes, and hold cells")
            if cell_type(&view) == UNKNOWN:
                return False
            count = view.len // view.itemsize
            weights = read_whole(&view)
            self.weights[self.weight_count] = weights
            self.weight_count += 1
            for index in range(rank):
                shape[index] = view.shape[index]
        finally:
            PyBuffer_Release(&view)
        for index in range(count // 2 if is_flipped else 0):
            weights[index], weights[count - 1 - index] = weights[count - 1 - index], weights[index]
        for index in range(count):
            largest = max(largest, fabs(weights[index]))
            has_zero |= weights[index] == 0
            is_finite &= isfinite(weights[index]) != 0
        taps.weights = weights
        taps.skips_zeros &= has_zero
        return is_finite and (sizeof(real) == 8 or largest > 1e-30)

    cdef int run(self, Axis* axes, int threads) except -1:
        cdef Job* job = &self.job
        cdef Segment segment
        cdef bint fits = True
        job.fits = &fits
        assign_roles(job, axes, self.source.ndim)
        cdef Py_ssize_t count = cut_tasks(job, threads)
        shape_taps(job)
        with nogil:
            run_tasks(filter_task, job, count, lay_out(job, &segment, 0), threads)
        return DONE if fits else OVERFLOWED


cdef real* read_whole(const Py_buffer* view) except NULL:
    """Copy an array into new memory, which the caller frees."""
    cdef size_t count = view.len // view.itemsize
    cdef real* cells = <real*>PyMem_Malloc(count * sizeof(real)) if count < <size_t>1 << 56 else NULL
    if cells == NULL:
        raise MemoryError(f"cannot allocate {count} weights")
    flatten(view, 0, <char*>view.buf, cells)
    return cells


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
    job.group = GROUP if height >= GROUP - 1 and job.rows.out_size > 1 and not job.rows.is_box else 1
    job.ring_rows = height + job.group - 1
    job.reads_in_place = not has_box and job.ring_rows <= MOST_ROWS_IN_PLACE and is_row_of_reals(
        job.source_type, job.columns.stride, job.channels.stride, channels
    )
    job.writes_in_place = job.rounding == KEEP and is_row_of_reals(
        job.target_type, job.columns.out_stride, job.channels.out_stride, channels
    )

    cdef Py_ssize_t held = job.ring_rows * job.planes.length if job.is_dense else job.ring_rows + job.planes.length
    cdef Py_ssize_t strip = min(RING_BYTES // held, <Py_ssize_t>STRIP_BYTES) // (channels * <Py_ssize_t>sizeof(real))
    cdef Py_ssize_t unit = BLOCK_CELLS if channels <= MOST_CHANNELS else 1
    cdef Py_ssize_t band = max(32, 4 * height)
    job.strip = even_share(job.columns.out_size, max(strip, 0 if job.is_dense else 2 * width), unit)
    # Box sums depend on where a task starts, so only the others may be cut to suit the threads.
    if threads > 1 and not has_box:
        band = min(band, job.rows.out_size * count * divide_up(job.columns.out_size, job.strip) // (4 * threads))
    job.band = even_share(job.rows.out_size, band, job.group)
    job.bands = divide_up(job.rows.out_size, job.band)
    if threads > 1 and not has_box:
        strip = min(job.strip, job.columns.out_size * count * job.bands // (4 * threads))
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


def correlate(input, weights, out, window, double fill, Rounding rounding, int threads):
    """Correlate along up to three ascending axes. `window` is a `Window` of filters/_window.py."""
    cdef tuple filtered, before
    cdef Border border
    cdef bint is_flipped, skips_zeros
    cdef Axis axes[MOST_AXES]
    cdef Py_ssize_t shape[3]
    cdef Call call = Call.__new__(Call)
    cdef int index
    filtered, before, border, is_flipped, skips_zeros = (<tuple>window)[:5]
    call.job.is_dense, call.job.rounding = True, rounding
    call.job.dense.divisor, call.job.dense.skips_zeros = 1, skips_zeros
    if len(filtered) > 3 or not holds_fill(fill) or not call.open(input, out, axes):
        return DECLINED
    if not call.read_weights(weights, is_flipped, shape, len(filtered), &call.job.dense):
        return DECLINED
    for index in range(len(filtered)):
        call.filtered(axes, filtered[index], before[index], border, fill).length = shape[index]
    return call.run(axes, threads)


def correlate_passes(input, tuple passes, out, double fill, Rounding rounding, bint rounds_each_pass, int threads):
    """Run one to three `Pass`es of filters/_window.py, in the order of their axes."""
    cdef Axis axes[MOST_AXES]
    cdef Axis* axis
    cdef double fill_gain
    cdef Call call = Call.__new__(Call)
    call.job.rounding, call.job.rounds_each_pass = rounding, rounds_each_pass and rounding != KEEP
    if not 0 < len(passes) <= 3 or not call.open(input, out, axes):
        return DECLINED
    for number_of_axis, weights, before, border, divisor, fill_gain, skips_zeros, float32_weights in passes:
        if sizeof(real) == 4 and float32_weights is not None:
            weights = float32_weights
        axis = call.filtered(axes, number_of_axis, before, border, fill * fill_gain)
        axis.taps = Taps(NULL, 1, 1, 1, 1, 0, divisor, skips_zeros)
        if not holds_fill(fill * fill_gain) or not call.read_weights(weights, False, &axis.length, 1, &axis.taps):
            return DECLINED
    return call.run(axes, threads)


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
        cells = read_whole(&view)
        for index in range(view.len // view.itemsize):
            largest = max(largest, fabs(cells[index]))
            total += fabs(cells[index])
            is_whole &= cells[index] - floor(cells[index]) == 0
        return largest, total, is_whole
    finally:
        PyMem_Free(cells)
        PyBuffer_Release(&view)

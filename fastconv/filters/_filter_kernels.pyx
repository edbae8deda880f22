"""The stencil under every image and signal filter: a dense kernel on up to three axes of any array, or two passes."""

cimport cython
from cpython.buffer cimport PyBUF_RECORDS_RO, PyBuffer_Release, PyObject_GetBuffer
from libc.math cimport INFINITY, fabs, isfinite
from libc.stdlib cimport free

from fastconv._core.parallel cimport check_signals, run_tasks
from fastconv._core.shared cimport DECLINED, DONE, KEEP, OVERFLOWED, SCIPY, Border
from fastconv._native.base.narrow cimport Division
from fastconv._native.base.simd cimport (
    LANES, absolute, divide_up, if_equal, lane, lane_sum, larger_magnitude, largest_lane, load, minimum, real, splat,
    store, vec,
)
from fastconv._native.base.tensor cimport ZEROS, Size

include "../_native/base/convert.pxi"
include "../_native/stencil/rows.pxi"
include "../_native/stencil/axes.pxi"
include "../_native/stencil/sums.pxi"
include "../_native/stencil/terms.pxi"
include "../_native/stencil/tasks.pxi"
include "../_native/stencil/layout.pxi"

cdef enum:
    MOST_PLAIN_BOX_ROWS = 9  # above which a moving sum is quicker
    MEASURED_ELEMENTS = 2048
    RUNS_BETWEEN_SIGNAL_CHECKS = 1024

lanes = LANES

# An array of weights, as it lies in memory.
ctypedef struct StencilWeights:
    Format format
    int rank
    Size count
    Size shape[3]
    Size strides[3]
    bint is_flipped
    bint skips_zeros, skips_border

ctypedef struct Measure:
    double largest, total, squares, smallest
    bint is_whole
    Size runs


@cython.final
cdef class Stencil(RowKernel):
    """A job on an input, an output and perhaps dense weights. It returns DONE, OVERFLOWED or DECLINED."""

    cdef StencilJob job
    cdef int method
    cdef StencilWeights dense
    cdef bint is_dense, declines_products, is_laplacian
    cdef char* passes[2]

    def __dealloc__(self):
        free(self.passes[0])
        free(self.passes[1])

    cdef int open(self, input, out, rules, int method) except -1:
        """Describe the axes as unfiltered. Returns whether both dtypes can be handled."""
        cdef StencilJob* job = &self.job
        self.method, job.middle, job.output = method, scratch_output(), scratch_output()
        job.rounding, job.source.reading, job.writing = rules[1], rules[2], rules[3]
        self.describe(input, out, &job.source.format, &job.out_format)
        return job.source.format.kind != UNKNOWN and job.out_format.kind != UNKNOWN and not job.out_format.is_foreign

    cdef int filter(self, int number, int axis, Size length, Size before, Border border, double fill) except -1:
        """Returns whether `real` holds the fill value."""
        self.mark_filtered(number, axis, length, before, border, as_real(fill))
        return fabs(<double>self.axes[axis].fill) != INFINITY or fabs(fill) == INFINITY

    cdef int assign(self, double divisor, division) except -1:
        """Returns whether this build's lanes can write the output."""
        self.assign_axes(&self.job.source, &self.job.batch)
        choose_stores(&self.job)
        divide_by(&self.job, &self.job.output, divisor)
        if division:
            self.job.output.division = Division(division[0], division[1], division[2], division[3], division[4])
        return sizeof(real) > 2 or self.job.output.store == BYTES

    cdef StencilTaps taps(self, const StencilWeights* array, const double* weights, int first_number) noexcept nogil:
        """Say where the axes of the weights, which are numbered from `first_number`, lie among the rows."""
        cdef const RowSource* source = &self.job.source
        cdef StencilTaps taps
        cdef int axis, number
        taps.weights, taps.count = weights, array.count
        for axis in range(3):
            number = first_number + axis
            taps.shape[axis] = array.shape[axis] if axis < array.rank else 1
            taps.row_step[axis] = taps.offset_step[axis] = 0
            if source.columns.is_filtered and source.columns.number == number:
                taps.offset_step[axis] = source.channels.size
            else:
                taps.row_step[axis] = 1 if source.rows.number == number else self.job.ring_rows
        return taps

    cdef void order(
        self, Sum* sum, const StencilWeights* array, char* memory, int number, bint has_group
    ) noexcept nogil:
        """`memory` holds what `read_weights` put there, and takes the terms."""
        cdef StencilTaps taps = self.taps(array, <double*>memory, number)
        cdef Term* terms = <Term*>(memory + array.count * sizeof(double))
        cdef bint is_scipys = self.method == SCIPY
        cdef bint may_skip = self.job.source.format.kind < FLOAT32 and self.job.source.columns.border != ZEROS
        sum.fuses = not is_scipys
        if self.is_laplacian:
            order_as_cross(sum, &taps, terms, array.rank)
            sum.fuses = self.job.out_format.kind == FLOAT64
            return
        if is_scipys and not array.skips_zeros:
            order_as_line(sum, &taps, terms, symmetry(&taps, negligible(&taps)))
            # In float32, of the lines that `fits_float32_lanes` in _linear.py allows, only these need wider sums.
            if sizeof(real) == 4 and self.job.source.format.kind == FLOAT32 and sum.form == EVEN and sum.count == 3:
                sum.form = CROSS if terms[1].weight == 1 else EVEN
            return
        list_terms(sum, &taps, terms, negligible(&taps) if is_scipys else 0 if array.skips_zeros or may_skip else -1)
        if sum.count == array.count:
            share_loads(sum, &taps, <real*>(terms + array.count), has_group)
        if sum.form == GRID or sum.form == NARROW_GRID:
            sum.fuses |= has_exact_products(&self.job.source, &taps)

    cdef int run(self, void** arrays) except -1 nogil:
        cdef StencilJob job = self.job
        cdef Segment segment
        cdef bint fits = True
        cdef char* memory = allocate_terms(self.dense.count) if self.is_dense else NULL
        job.input, job.out, job.fits = <char*>arrays[0], <char*>arrays[1], &fits
        try:
            if self.is_dense:
                if not read_weights(&self.dense, <char*>arrays[2], <double*>memory):
                    return DECLINED
                if self.declines_products and may_be_product(&self.dense, <double*>memory):
                    return DECLINED
                self.order(&job.down, &self.dense, memory, 0, job.group == GROUP)
            run_tasks(filter_task, &job, self.tasks, lay_out(&job, &segment, 0), self.threads)
        finally:
            free(memory)
        return DONE if fits else OVERFLOWED


cdef bint has_exact_products(const RowSource* source, const StencilTaps* taps) noexcept nogil:
    """Two numbers that float32 holds have a product that float64 holds, so fusing it changes no bit."""
    cdef bint is_exact = source.format.size <= 2 or source.format.kind == FLOAT32
    cdef Size index
    for index in range(taps.count):
        is_exact &= <float>taps.weights[index] == taps.weights[index]
    return is_exact and <float>source.rows.fill == source.rows.fill


cdef inline char* allocate_terms(Size count) except NULL nogil:
    return <char*>allocate(count, sizeof(double) + sizeof(Term) + sizeof(real))


cdef void divide_by(const StencilJob* job, RowStore* output, double divisor) noexcept:
    """Multiplying is quicker, and as good unless the output has all the digits of the sums."""
    if divisor != 1:
        output.scaling = DIVIDED if job.out_format.kind == FLOAT64 else MULTIPLIED
        output.scale = as_real(divisor if output.scaling == DIVIDED else 1 / divisor)


cdef char* describe_weights(array, int rank, StencilWeights* weights) except? NULL:
    """Returns where they start."""
    cdef Py_buffer view
    cdef int axis
    PyObject_GetBuffer(array, &view, PyBUF_RECORDS_RO)
    try:
        if view.ndim != rank or not view.len:
            raise ValueError(f"the weights must have {rank} axes, and hold elements")
        weights.format, weights.rank, weights.count = format_of(&view), rank, view.len // view.itemsize
        for axis in range(3):
            weights.shape[axis] = view.shape[axis] if axis < rank else 1
            weights.strides[axis] = view.strides[axis] if axis < rank else 0
        return <char*>view.buf
    finally:
        PyBuffer_Release(&view)


cdef inline bint is_readable(const StencilWeights* weights) noexcept nogil:
    return weights.format.kind != UNKNOWN and not weights.format.is_foreign


cdef bint read_weights(const StencilWeights* array, char* elements, double* weights) noexcept nogil:
    """Returns whether the sums can take these weights."""
    cdef Size plane, row, tap, index = array.count - 1 if array.is_flipped else 0
    cdef double largest = 0
    cdef bint is_finite = True
    cdef char* line
    cdef real converted
    cdef Run run = Run(NULL, 0, &converted, 0, 1)
    for plane in range(array.shape[0]):
        for row in range(array.shape[1]):
            line = elements + plane * array.strides[0] + row * array.strides[1]
            for tap in range(array.shape[2]):
                run.elements = line + tap * array.strides[2]
                if array.format.kind == FLOAT64:
                    weights[index] = (<double*>run.elements)[0]
                elif array.format.kind == FLOAT32:
                    weights[index] = (<float*>run.elements)[0]
                else:
                    read_run(array.format, &run)
                    weights[index] = converted
                largest = max(largest, fabs(weights[index]))
                is_finite &= isfinite(weights[index]) != 0
                index += -1 if array.is_flipped else 1
    if sizeof(real) < 8:
        return is_finite and (largest == 0 or 1e-30 < largest < 1e26)
    return is_finite or not array.skips_border


cdef bint may_be_product(const StencilWeights* array, const double* weights) noexcept nogil:
    """A glance at whether a kernel could be split into passes: it is constant, or its rows are multiples of one."""
    cdef Size width = array.shape[array.rank - 1], column
    cdef const double* middle = weights + array.count // width // 2 * width
    cdef double left, right
    for column in range(width):
        left, right = weights[column] * middle[width // 2], weights[width // 2] * middle[column]
        if (fabs(left - right) > 1e-5 * fabs(left) if array.rank > 1 else weights[column] != weights[0]):
            return False
    return True


cdef bint is_box(const double* weights, Size count) noexcept nogil:
    cdef Size tap
    for tap in range(count):
        if weights[tap] != weights[0]:
            return False
    return weights[0] != 0


def bind(input, weights, out, window, rules, int threads, division=None, bint declines_products=False):
    """A call that correlates along up to three ascending axes, or None. The tuples are of filters/_window.py."""
    cdef tuple axes, before
    cdef Border border
    cdef Stencil call = Stencil.__new__(Stencil)
    cdef int index, method
    axes, before, border, call.dense.is_flipped, call.dense.skips_zeros, call.dense.skips_border = (<tuple>window)[:6]
    method, call.is_laplacian = (<tuple>window)[6:]
    call.is_dense, call.declines_products = True, declines_products and len(axes) > 0
    if len(axes) > 3 or not call.open(input, out, rules, method):
        return None
    call.arrays[2] = describe_weights(weights, len(axes), &call.dense)
    for index in range(len(axes)):
        if not call.filter(index, axes[index], call.dense.shape[index], before[index], border, rules[0]):
            return None
    if not is_readable(&call.dense) or not call.assign(rules[4], division):
        return None
    call.threads, call.tasks = threads, cut_tasks(&call.job, threads)
    return call


def bind_passes(input, tuple passes, out, int method, rules, bint rounds_each_pass, int threads, division=None):
    """A call that runs one `Pass` of filters/_window.py, or two of which one is along the output's rows, or None."""
    cdef StencilWeights arrays[2]
    cdef Sum* sums[2]
    cdef Levels* levels
    cdef char* elements
    cdef bint is_across
    cdef int index, count = len(passes)
    cdef Stencil call = Stencil.__new__(Stencil)
    cdef StencilJob* job = &call.job
    if not 0 < count <= 2 or not call.open(input, out, rules, method):
        return None
    for index in range(count):
        axis, weights, before, border, _, fill_gain, arrays[index].skips_zeros = <tuple>passes[index]
        arrays[index].is_flipped = arrays[index].skips_border = False
        elements = describe_weights(weights, 1, &arrays[index])
        call.passes[index] = allocate_terms(arrays[index].count)
        call.held_bytes += arrays[index].count * (sizeof(double) + sizeof(Term) + sizeof(real))
        if not (
            is_readable(&arrays[index])
            and read_weights(&arrays[index], elements, <double*>call.passes[index])
            and call.filter(index, axis, arrays[index].count, before, border, rules[0] * fill_gain)
        ):
            return None
    if not call.assign(passes[count - 1][4] * rules[4], division) or job.source.planes.is_filtered:
        return None
    job.rounds_each_pass = rounds_each_pass and job.rounding != KEEP
    job.is_across_first = count == 2 and job.source.columns.number == 0
    divide_by(job, &job.middle, passes[0][4])
    if method == SCIPY and sizeof(real) == 8 and job.out_format.kind == FLOAT32:
        job.middle.store = NEAREST_FLOATS
    job.raw_source = raw_source(job) if count == 2 else REALS
    for index in range(count):
        is_across = job.source.columns.is_filtered and job.source.columns.number == index
        sums[index], levels = (&job.across, &job.across_levels) if is_across else (&job.down, &job.down_levels)
        sums[index].form, sums[index].fuses = LISTED, True
        if method != SCIPY and arrays[index].count > (MOST_BOX_TERMS if is_across else MOST_PLAIN_BOX_ROWS) and (
            is_box(<double*>call.passes[index], arrays[index].count)
        ):
            order_as_levels(
                sums[index],
                levels,
                <Term*>(call.passes[index] + arrays[index].count * sizeof(double)),
                arrays[index].count,
                job.source.channels.size if is_across else 1,
                as_real((<double*>call.passes[index])[0]),
                GROUP if is_across else 1,
            )
    call.threads, call.tasks = threads, cut_tasks(job, threads)
    for index in range(count):
        if sums[index].terms == NULL:
            call.order(
                sums[index], &arrays[index], call.passes[index], index, job.group == GROUP and sums[index] == &job.down
            )
    return call


@cython.final
cdef class FiniteCheck(RowKernel):
    """It returns 1 if an array of `real` holds a NaN or an infinity."""

    def __init__(self, array):
        cdef Format format
        self.describe(array, array, &format, &format)
        if not is_real(format):
            raise ValueError(f"the elements must be native, and have {sizeof(real)} bytes")
        self.rank = arrange(self.axes, self.rank)

    cdef int run(self, void** arrays) except -1 nogil:
        return not are_finite(self.axes, self.rank, <const char*>arrays[0])


cdef bint are_finite(const StencilAxis* axes, int rank, const char* elements) noexcept nogil:
    cdef Size index, whole = axes.size // LANES * LANES if axes.stride == sizeof(real) else 0
    cdef vec zeros = splat(0)
    cdef bint is_finite = True
    if rank > 1:
        for index in range(axes.size):
            is_finite &= are_finite(axes + 1, rank - 1, elements + index * axes.stride)
        return is_finite
    for index in range(whole // LANES):
        zeros += load(<const real*>elements + index * LANES) * splat(0)
    for index in range(whole, axes.size):
        is_finite &= isfinite(<double>(<const real*>(elements + index * axes.stride))[0]) != 0
    return is_finite and (not whole or lane_sum(zeros) == 0)


cdef int measure_axes(
    Format format, int rank, const Size* shape, const Size* strides, char* elements, Measure* found,
) except -1 nogil:
    cdef real row[MEASURED_ELEMENTS + LANES]
    cdef Run run = Run(NULL, strides[0] if rank else 0, &row[0], 1, 0)
    cdef Size index, done = 0, count = shape[0] if rank else 1
    cdef vec value, largest, total, squares, smallest, fractions
    for index in range(count if rank > 1 else 0):
        measure_axes(format, rank - 1, shape + 1, strides + 1, elements + index * strides[0], found)
    while rank <= 1 and done < count and found.is_whole:
        run.elements, run.count = elements + done * run.stride, min(count - done, MEASURED_ELEMENTS)
        read_run(format, &run)
        store(row + run.count, splat(0))
        largest = total = squares = fractions = splat(0)
        smallest = splat(<real>found.smallest)
        for index in range(divide_up(run.count, LANES)):
            value = absolute(load(row + index * LANES))
            largest, total, squares = larger_magnitude(largest, value), total + value, squares + value * value
            smallest = minimum(smallest, if_equal(value, splat(0), splat(INFINITY), value))
            if format.kind >= FLOAT32:
                fractions += absolute(value - nearest_whole(value))
        found.largest = max(found.largest, largest_lane(largest))
        for index in range(LANES):
            found.smallest = min(found.smallest, lane(smallest, index))
        found.total += lane_sum(total)
        found.squares += lane_sum(squares)
        found.is_whole = lane_sum(fractions) == 0
        done, found.runs = done + run.count, found.runs + 1
        if found.runs % RUNS_BETWEEN_SIGNAL_CHECKS == 0:
            check_signals()
    return 0


def measure(array):
    """The fields of `Whole` in _numbers.py, if all elements are whole numbers, or else None."""
    cdef Py_buffer view
    cdef Measure found = Measure(0, 0, 0, INFINITY, True, 0)
    cdef Format format
    PyObject_GetBuffer(array, &view, PyBUF_RECORDS_RO)
    format = format_of(&view)
    found.is_whole = format.kind != UNKNOWN
    try:
        with nogil:
            measure_axes(format, view.ndim, view.shape, view.strides, <char*>view.buf, &found)
    finally:
        PyBuffer_Release(&view)
    return (found.largest, found.total, found.squares, found.smallest) if found.is_whole else None

# Gives the axes of a filter's input and output their roles: batch, planes, rows, columns and channels.
# Builds on base/convert.pxi and rows.pxi.

from cpython.buffer cimport PyBUF_RECORDS, PyBUF_RECORDS_RO, PyBuffer_Release, PyObject_GetBuffer
from libc.stdlib cimport free, malloc
from libc.string cimport memset

from fastconv._core.replay cimport BoundKernel
from fastconv._core.shared cimport Border
from fastconv._native.base.simd cimport LANES, divide_up, real
from fastconv._native.base.tensor cimport ZEROS, Size

cdef enum:
    MOST_AXES = 64
    MOST_CHANNELS = 32  # a longer last axis fills vectors by itself

ctypedef struct Batch:
    const StencilAxis* axes
    int rank


cdef class RowKernel(BoundKernel):
    """A job whose first two arrays are an input and an output, with up to three filtered axes."""

    cdef StencilAxis* axes
    cdef int rank
    cdef int threads
    cdef Size tasks

    def __dealloc__(self):
        free(self.axes)

    cdef int describe(self, input, out, Format* format, Format* out_format) except -1:
        """Take all axes as unfiltered."""
        cdef Py_buffer source, target
        cdef int axis
        memset(&source, 0, sizeof(source))
        memset(&target, 0, sizeof(target))
        try:
            PyObject_GetBuffer(input, &source, PyBUF_RECORDS_RO)
            PyObject_GetBuffer(out, &target, PyBUF_RECORDS)
            if not 0 < source.ndim == target.ndim <= MOST_AXES or not source.len or not target.len:
                raise ValueError("the input and the output must have the same number of axes, and hold elements")
            self.arrays[0], format[0] = source.buf, format_of(&source)
            self.arrays[1], out_format[0] = target.buf, format_of(&target)
            self.rank, self.axes = source.ndim, <StencilAxis*>allocate(source.ndim, sizeof(StencilAxis))
            for axis in range(self.rank):
                self.axes[axis] = unit_axis()
                self.axes[axis].size, self.axes[axis].stride = source.shape[axis], source.strides[axis]
                self.axes[axis].out_size, self.axes[axis].out_stride = target.shape[axis], target.strides[axis]
        finally:
            PyBuffer_Release(&source)
            PyBuffer_Release(&target)
        return 0

    cdef int mark_filtered(self, int number, int axis, Size length, Size before, Border border, real fill) except -1:
        if not 0 <= axis < self.rank or self.axes[axis].is_filtered:
            raise ValueError(f"cannot filter along axis {axis}")
        cdef StencilAxis* found = &self.axes[axis]
        found.is_filtered, found.number, found.length, found.before = True, number, length, before
        found.border, found.fill = border, fill
        return 0

    cdef int assign_axes(self, RowSource* source, Batch* batch) except -1:
        cdef int axis
        for axis in range(self.rank):
            if not self.axes[axis].is_filtered and self.axes[axis].size != self.axes[axis].out_size:
                raise ValueError(f"axis {axis} is not filtered, so it must keep its size")
        batch[0] = assign_roles(source, self.axes, self.rank)
        return 0


cdef void* allocate(size_t count, size_t item_bytes) except NULL nogil:
    cdef void* memory = malloc(count * item_bytes + 1) if count < <size_t>1 << 56 else NULL
    if memory == NULL:
        with gil:
            raise MemoryError(f"cannot allocate {count} weights")
    return memory


cdef inline StencilAxis unit_axis() noexcept:
    return StencilAxis(1, 1, 0, 0, 1, 0, ZEROS, 0, False, 0)


cdef int arrange(StencilAxis* axes, int rank) noexcept:
    """Sort the axes by the output's memory order, join unfiltered ones where possible, and return how many remain."""
    cdef int axis, place, count = 0
    cdef StencilAxis* outer
    for axis in range(1, rank):
        place = axis
        while place and abs(axes[place - 1].out_stride) < abs(axes[place].out_stride):
            axes[place - 1], axes[place] = axes[place], axes[place - 1]
            place -= 1
    for axis in range(rank):
        outer = axes + count - 1 if count else NULL
        if axes[axis].is_filtered:
            pass
        elif axes[axis].size == 1 and (count or axis < rank - 1):
            continue
        elif outer and not outer.is_filtered and outer.stride == axes[axis].size * axes[axis].stride and (
            outer.out_stride == axes[axis].size * axes[axis].out_stride
        ):
            axes[axis].size = axes[axis].out_size = axes[axis].size * outer.size
            count -= 1
        axes[count] = axes[axis]
        count += 1
    return count


cdef Batch assign_roles(RowSource* source, StencilAxis* axes, int rank) noexcept:
    """The last axes become channels and columns, the filtered ones before them rows and planes, the rest a batch."""
    cdef Batch batch = Batch(axes, 0)
    cdef int axis, columns, rows = -1, filtered = 0
    rank = arrange(axes, rank)
    for axis in range(rank):
        filtered += axes[axis].is_filtered
    source.planes = source.rows = source.channels = unit_axis()
    if filtered and not axes[rank - 1].is_filtered and (axes[rank - 1].size <= MOST_CHANNELS or filtered == 3):
        rank -= 1
        source.channels = axes[rank]
    columns = rank - 1
    while filtered == 3 and not axes[columns].is_filtered:
        columns -= 1
    source.columns = axes[columns]
    filtered -= source.columns.is_filtered
    for axis in range(rank):
        if axis != columns and axes[axis].is_filtered == (filtered > 0):
            rows = axis if rows < 0 or abs(axes[axis].stride) <= abs(axes[rows].stride) else rows
    for axis in range(rank):
        if axis == rows:
            source.rows = axes[axis]
        elif axis != columns and axes[axis].is_filtered:
            source.planes = axes[axis]
        elif axis != columns:
            axes[batch.rank] = axes[axis]
            batch.rank += 1
    source.has_real_rows = is_real(source.format) and is_packed(
        source.columns.stride, source.channels.stride, source.channels.size, sizeof(real)
    )
    source.is_transposed = (
        0 < abs(source.rows.stride) < abs(source.columns.stride)
        and min(source.rows.size, source.columns.size) >= LANES
        and source.planes.length <= 8
    )
    return batch


cdef inline bint is_packed(Size stride, Size channel_stride, Size channels, Size size) noexcept:
    return stride == channels * size and (channels == 1 or channel_stride == size)


cdef inline Size batch_size(const Batch* batch) noexcept:
    cdef Size count = 1
    cdef int axis
    for axis in range(batch.rank):
        count *= batch.axes[axis].size
    return count


cdef inline void move_to_sample(const Batch* batch, Size index, char** input, char** out) noexcept nogil:
    cdef int axis
    for axis in range(batch.rank - 1, -1, -1):
        input[0] += index % batch.axes[axis].size * batch.axes[axis].stride
        out[0] += index % batch.axes[axis].size * batch.axes[axis].out_stride
        index //= batch.axes[axis].size


cdef inline Size even_share(Size size, Size most, Size unit) noexcept:
    """Cut `size` into equal parts of about `most`, in whole units."""
    return min(size, divide_up(divide_up(size, divide_up(size, max(most, 1))), unit) * unit)


cdef inline Size share(Size count, Size taps, int threads) noexcept:
    """A length that gives each thread several tasks, or one if those would mostly read what others read too."""
    return count // (4 * threads) if count >= 16 * threads * taps else divide_up(count, threads)

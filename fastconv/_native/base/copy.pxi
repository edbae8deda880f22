# One strided copy for every change of layout: loading, storing, and packing weights.
# Builds on transpose.pxi.

from libc.string cimport memset

from fastconv._native.base.simd cimport LANES, load, load_part, real, splat, store, store_part
from fastconv._native.base.tensor cimport Copy, Extent, Size

include "transpose.pxi"

cdef real ZERO = 0


cdef inline void add_axis(Copy* copy, Size count, Size source_step, Size target_step) noexcept nogil:
    if count != 1:
        copy.axes[copy.rank] = Extent(count, source_step, target_step)
        copy.rank += 1


cdef inline Extent take_axis(Copy* copy, int axis) noexcept nogil:
    """Remove an axis and return it; axis -1 is one of length one."""
    cdef Extent taken = Extent(1, 0, 0)
    cdef int later
    if axis >= 0:
        taken = copy.axes[axis]
        copy.rank -= 1
        for later in range(axis, copy.rank):
            copy.axes[later] = copy.axes[later + 1]
    return taken


cdef inline void copy_lines(const real* source, real* target, Size count, Extent lines, bint filling) noexcept nogil:
    cdef Size whole = count - count % LANES, index, _line
    cdef int rest = count % LANES
    for _line in range(lines.count):
        for index in range(whole // LANES):
            store(target + index * LANES, splat(source[0]) if filling else load(source + index * LANES))
        if rest:
            store_part(target + whole, splat(source[0]) if filling else load_part(source + whole, rest), rest)
        source += lines.source_step
        target += lines.target_step


cdef inline void copy_numbers(const real* source, real* target, Extent inner, Extent lines) noexcept nogil:
    cdef Size index, _line
    for _line in range(lines.count):
        for index in range(inner.count):
            target[index * inner.target_step] = source[index * inner.source_step]
        source += lines.source_step
        target += lines.target_step


cdef void copy_block(const real* source, real* target, Extent inner, Extent lines, Extent middle) noexcept nogil:
    cdef Size _index
    for _index in range(middle.count):
        if inner.target_step != 1:
            copy_numbers(source, target, inner, lines)
        elif inner.source_step == 1:
            copy_lines(source, target, inner.count, lines, False)
        elif source == &ZERO and inner.count >= 1024 and lines.count == 1:
            # It can claim whole cache lines without reading them first.
            memset(target, 0, inner.count * sizeof(real))
        elif inner.source_step == 0:
            copy_lines(source, target, inner.count, lines, True)
        elif inner.source_step == 2:
            # A literal step lets the compiler vectorise the commonest strides.
            copy_numbers(source, target, Extent(inner.count, 2, 1), lines)
        elif inner.source_step == 3:
            copy_numbers(source, target, Extent(inner.count, 3, 1), lines)
        elif inner.source_step == 4:
            copy_numbers(source, target, Extent(inner.count, 4, 1), lines)
        else:
            copy_numbers(source, target, inner, lines)
        source += middle.source_step
        target += middle.target_step


cdef inline void merge_axes(Copy* copy) noexcept nogil:
    cdef int outer = copy.rank - 1, inner
    cdef Extent* kept
    while outer >= 0:
        for inner in range(copy.rank):
            kept = &copy.axes[inner]
            if (
                inner != outer
                and copy.axes[outer].target_step == kept.target_step * kept.count
                and copy.axes[outer].source_step == kept.source_step * kept.count
            ):
                kept.count *= copy.axes[outer].count
                take_axis(copy, outer)
                break
        outer -= 1


cdef inline int nearest_axis(const Copy* copy, Size fewest) noexcept nogil:
    """The axis along which single numbers stay closest together, among those long enough to be worth a loop."""
    cdef int axis, found = -1
    cdef Size distance, least = 0
    for axis in range(copy.rank):
        distance = max(copy.axes[axis].source_step, copy.axes[axis].target_step, -copy.axes[axis].target_step)
        distance += <Size>(copy.axes[axis].count < fewest) << 56
        if found < 0 or distance < least:
            found, least = axis, distance
    return found


cdef void copy_array(const real* source, real* target, Copy copy) noexcept nogil:
    """Copy a block of any strides, with whole vectors or in-register transposes wherever the strides allow."""
    cdef int axis, along_target = -1, along_source = -1
    cdef Extent inner, lines, middle
    cdef Extent* extent
    cdef Size position[6]
    cdef bint transposing = False, weaving = False
    for axis in range(copy.rank):
        extent = &copy.axes[axis]
        position[axis] = 0
        if extent.count <= 0:
            return
        if extent.source_step < 0:
            source += (extent.count - 1) * extent.source_step
            target += (extent.count - 1) * extent.target_step
            extent[0] = Extent(extent.count, -extent.source_step, -extent.target_step)
    merge_axes(&copy)
    for axis in range(copy.rank):
        extent = &copy.axes[axis]
        if extent.target_step == 1:
            along_target = axis
        elif extent.source_step == 1 or (extent.source_step == 2 and along_source < 0):
            along_source = axis
    if along_target >= 0 and along_source >= 0 and copy.axes[along_target].source_step > 1:
        transposing = min(copy.axes[along_target].count, LANES) * min(copy.axes[along_source].count, LANES) > 2 * LANES
        weaving = is_woven(copy.axes[along_target], copy.axes[along_source])
    if transposing or weaving:
        inner = take_axis(&copy, along_target)
        lines = take_axis(&copy, along_source - (along_source > along_target))
    elif along_target >= 0 and copy.axes[along_target].source_step <= 1:
        inner = take_axis(&copy, along_target)
        lines = take_axis(&copy, copy.rank - 1)
    else:
        inner = take_axis(&copy, nearest_axis(&copy, 4))
        lines = take_axis(&copy, nearest_axis(&copy, 2))
    middle = take_axis(&copy, copy.rank - 1)
    while True:
        if weaving:
            weave_block(source, target, inner, lines, middle)
        elif transposing:
            transpose_block(source, target, inner, lines, middle)
        else:
            copy_block(source, target, inner, lines, middle)
        for axis in range(copy.rank - 1, -1, -1):
            extent = &copy.axes[axis]
            position[axis] += 1
            if position[axis] < extent.count:
                source += extent.source_step
                target += extent.target_step
                break
            position[axis] = 0
            source -= (extent.count - 1) * extent.source_step
            target -= (extent.count - 1) * extent.target_step
        else:
            return


cdef void copy_between(real* array, real* scratch, Copy copy, bint into_scratch) noexcept nogil:
    """Run a copy that is described from the array to the scratch memory, in either direction."""
    cdef int axis
    cdef Extent* extent
    if into_scratch:
        copy_array(array, scratch, copy)
        return
    for axis in range(copy.rank):
        extent = &copy.axes[axis]
        extent.source_step, extent.target_step = extent.target_step, extent.source_step
    copy_array(scratch, array, copy)


cdef void fill_zeros(real* target, Copy copy) noexcept nogil:
    cdef int axis
    for axis in range(copy.rank):
        copy.axes[axis].source_step = 0
    copy_array(&ZERO, target, copy)

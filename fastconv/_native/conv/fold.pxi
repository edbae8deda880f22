# Adds the gradient of a part of a padded input to the pixels that the padding repeats.
# Builds on tile.pxi.

from fastconv._core.parallel cimport Worker
from fastconv._core.shared cimport Border, source_index
from fastconv._native.base.simd cimport real
from fastconv._native.base.tensor cimport AXES, X, Size, Tensor, next_row

cdef enum:
    FOLDED_BYTES = 1 << 16  # in a task, unless one channel has more

ctypedef struct Fold:
    Tensor padded
    Tensor gradient
    Size first[AXES]  # the position of the padded part's first pixel in the input
    Border border
    Size channels  # in a task
    Size blocks


cdef inline void add_pixels(real* sums, Size sum_step, const real* terms, Size term_step, Size count) noexcept nogil:
    cdef Size index
    if sum_step == term_step == 1:
        add_vectors(sums, terms, count)
    else:
        for index in range(count):
            sums[index * sum_step] += terms[index * term_step]


cdef void fold_row(const Fold* fold, real* sums, const real* terms, Size channels) noexcept nogil:
    cdef const Tensor* padded = &fold.padded
    cdef const Tensor* gradient = &fold.gradient
    cdef Size x = 0, pixel, count, channel
    while x < padded.size[X]:
        pixel, count = source_index(fold.first[X] + x, gradient.size[X], fold.border), 1
        if pixel == fold.first[X] + x and (padded.step[X] == 1 or channels < 4):
            count = min(padded.size[X] - x, gradient.size[X] - pixel)
            for channel in range(channels):
                add_pixels(
                    sums + pixel * gradient.step[X] + channel * gradient.channel_step, gradient.step[X],
                    terms + x * padded.step[X] + channel * padded.channel_step, padded.step[X], count,
                )
        else:
            add_pixels(
                sums + pixel * gradient.step[X], gradient.channel_step, terms + x * padded.step[X], padded.channel_step,
                channels,
            )
        x += count


cdef void fold_task(const void* shared, Size index, Worker* worker) noexcept nogil:
    """Some channels of one image, so that no two tasks add to the same pixel."""
    cdef const Fold* fold = <const Fold*>shared
    cdef Size image = index // fold.blocks, first = index % fold.blocks * fold.channels
    cdef Size position[AXES]
    cdef const real* terms
    cdef real* sums
    cdef int axis
    position[:] = [image, 0, 0, 0]
    while position[0] == image:
        terms = fold.padded.data + first * fold.padded.channel_step
        sums = fold.gradient.data + first * fold.gradient.channel_step
        for axis in range(X):
            terms += position[axis] * fold.padded.step[axis]
            sums += fold.gradient.step[axis] * source_index(
                fold.first[axis] + position[axis], fold.gradient.size[axis], fold.border
            )
        fold_row(fold, sums, terms, min(fold.channels, fold.padded.channels - first))
        if not next_row(position, fold.padded.size):
            return

# What pooling kernels share: the windows, and views of a task's part. Windows are clipped, never padded.
# Builds on base/copy.pxi.

from fastconv._native.base.simd cimport divide_up, real, whole_vectors
from fastconv._native.base.tensor cimport AXES, X, Axis, Box, Copy, Size, Tensor, dense_steps, floor_divide, offset_of
from fastconv._native.pool.plan cimport PoolPlan, View, ClippedWindow


cdef inline ClippedWindow window_at(const PoolPlan* plan, int axis, Size output) noexcept nogil:
    cdef const Axis* along = &plan.axes[axis]
    cdef Size first = output * along.stride - along.before, count = along.kernel, skipped
    if plan.adaptive:
        first = output * along.input // along.output
        count = divide_up((output + 1) * along.input, along.output) - first
        return ClippedWindow(first, count, count)
    cdef Size padded = min(count, plan.padded_stop[axis] - first)
    if first < 0:
        skipped = divide_up(-first, along.dilation)
        first, count = first + skipped * along.dilation, count - skipped
    if first + (count - 1) * along.dilation >= along.input:
        count = divide_up(along.input - first, along.dilation)
    return ClippedWindow(first, count, padded if plan.counts_padding else count)


cdef inline void flat_steps(const PoolPlan* plan, Size* step) noexcept nogil:
    """The steps of an index into one channel's flattened input."""
    step[0], step[1], step[2], step[X] = 0, plan.axes[2].input * plan.axes[X].input, plan.axes[X].input, 1


cdef Box region_of(const PoolPlan* plan, const Box* outputs) noexcept nogil:
    """The inputs that a box of outputs sees."""
    cdef Box region
    cdef const Axis* along
    cdef Size first, stop
    cdef int axis
    for axis in range(AXES):
        along, first, stop = &plan.axes[axis], outputs.start[axis], outputs.start[axis] + outputs.count[axis]
        if plan.adaptive:
            first, stop = first * along.input // along.output, divide_up(stop * along.input, along.output)
        else:
            first = max(first * along.stride - along.before, 0)
            stop = min((stop - 1) * along.stride - along.before + (along.kernel - 1) * along.dilation + 1, along.input)
        region.start[axis], region.count[axis] = first, stop - first
    return region


cdef Box outputs_seeing(const PoolPlan* plan, const Box* region) noexcept nogil:
    cdef Box outputs
    cdef const Axis* along
    cdef Size first, stop
    cdef int axis
    for axis in range(AXES):
        along, first, stop = &plan.axes[axis], region.start[axis], region.start[axis] + region.count[axis]
        if plan.adaptive:
            first, stop = first * along.output // along.input, divide_up(stop * along.output, along.input)
        else:
            first = max(
                floor_divide(first + along.before - (along.kernel - 1) * along.dilation - 1, along.stride) + 1, 0
            )
            stop = min((stop - 1 + along.before) // along.stride + 1, along.output)
        outputs.start[axis], outputs.count[axis] = first, max(stop - first, 0)
    return outputs


cdef View open_view(
    const Tensor* tensor, const Size* corner, const Box* box, Size first_channel, Size channels, real* patch,
    bint loading,
) noexcept nogil:
    """The box in place if its channels are adjacent, and otherwise in `patch`."""
    cdef View view
    view.data = tensor.data + offset_of(box.start, tensor.step) - offset_of(corner, tensor.step)
    view.data += first_channel * tensor.channel_step
    view.start = box.start
    view.step = tensor.step
    if tensor.channel_step != 1 and channels > 1:
        dense_steps(box.count, whole_vectors(channels), view.step)
        if loading:
            move_view(tensor, view.data, box, channels, patch, view.step, True)
        view.data = patch
    return view


cdef void move_view(
    const Tensor* tensor, real* array, const Box* box, Size channels, real* patch, const Size* step, bint loading,
) noexcept nogil:
    cdef Copy copy
    cdef int axis
    copy.rank = 0
    for axis in range(AXES):
        add_axis(&copy, box.count[axis], tensor.step[axis], step[axis])
    add_axis(&copy, channels, tensor.channel_step, 1)
    copy_between(array, patch, copy, loading)


cdef void close_view(
    const Tensor* tensor, const Size* corner, const Box* box, Size first_channel, Size channels, const View* view,
) noexcept nogil:
    cdef real* array = tensor.data + offset_of(box.start, tensor.step) - offset_of(corner, tensor.step)
    array += first_channel * tensor.channel_step
    if view.data != array:
        move_view(tensor, array, box, channels, view.data, view.step, False)

# The arithmetic of depthwise.pxi: a strip of neighbouring outputs, which stay in registers.
# Builds on depthwise.pxi.

from fastconv._native.base.activation cimport Clamp, clamp, leak
from fastconv._native.base.simd cimport (
    LANES, TILE_VECTORS, lane_integer, load, load_part, opaque, permute, prefetch_far, real, splat, store, store_part,
    vec,
)
from fastconv._native.base.tensor cimport AXES, X, Size
from fastconv._native.conv.plan cimport ConvJob, KernelPlan

# The taps that meet the input.
ctypedef struct Taps:
    Size first[AXES]
    Size stop[AXES]

# One vector of channels at neighbouring outputs.
ctypedef struct Strip:
    const real** pixels
    const real* padding  # the zeros, if a strip whose ends lie there cannot span the input
    Taps taps
    const Size* tap_offsets
    const lane_integer* order
    Size input_channel
    int input_lanes
    int output_lanes
    int outputs
    real* weights  # or their gradient
    real* out  # or its gradient
    Size out_step
    Size next_out  # from an output to one that is written soon
    const real* residual
    const real* bias
    real* bias_sums  # beside a weight gradient

# What is constant in one copy of the loops, so that they unroll into registers.
ctypedef struct Form:
    int length  # of a strip
    int rows  # of strips
    bint permuted
    bint gradient


cdef inline void slide(
    const Strip* strip, const real** pixels, Size pixel_step, real* weights, vec* outputs, int taps, int stride,
    Form form,
) noexcept nogil:
    """Add `taps` neighbouring taps to a strip's `outputs`; or, given their gradients, add to those of the taps.

    With two rows of outputs, the second takes the kernel's row before.
    """
    cdef vec factors[MOST_SHARED_TAPS]
    cdef vec others[MOST_SHARED_TAPS]  # for the second row, or the gradient's sums over the odd outputs
    cdef vec pixel
    cdef int position, tap, output
    pixels = <const real**>opaque(pixels)
    for tap in range(taps):
        factors[tap] = load(weights + tap * LANES)
        others[tap] = load(weights + (tap - taps) * LANES) if form.rows == 2 else splat(0)
    for position in range((form.length - 1) * stride + taps):
        pixel = load_part(pixels[position if taps > 1 else 0] + strip.input_channel, strip.input_lanes)
        pixels = pixels if taps > 1 else <const real**>opaque(pixels + pixel_step)
        if form.permuted:
            pixel = permute(pixel, strip.order)
        for tap in range(taps):
            output = (position - tap) // stride
            if position < tap or (position - tap) % stride or output >= form.length:
                continue
            if not form.gradient:
                outputs[output] += pixel * factors[tap]
            elif output < strip.outputs and output % 2:
                others[tap] += pixel * outputs[output]
            elif output < strip.outputs:
                factors[tap] += pixel * outputs[output]
            if form.rows == 2:
                outputs[STRIP + output] += pixel * others[tap]
    if form.gradient:
        for tap in range(taps):
            store(weights + tap * LANES, factors[tap] + others[tap])


cdef inline int slide_rows(
    const Depthwise* depthwise, const Strip* strip, Size first_tap, Size pixel_step, vec* outputs, int taps,
    int stride, Form form,
) noexcept nogil:
    """Take `taps` columns of the kernel from `first_tap` on, or several runs of the most. Returns how many."""
    cdef Size width = depthwise.job.plan.axes[X].kernel, height = depthwise.job.plan.axes[2].kernel, z, y, tap, run
    cdef Size runs = (width - first_tap) // taps if taps == MOST_SHARED_TAPS else 1
    cdef const real** pixels
    for z in range(strip.taps.first[1], strip.taps.stop[1]):
        for y in range(strip.taps.first[2], strip.taps.stop[2]):
            for run in range(runs):
                tap = (z * height + y) * width + first_tap + run * taps
                pixels = strip.pixels + strip.tap_offsets[tap]
                # Long kernels often lie on nothing but padding.
                if taps < MOST_SHARED_TAPS or not pixels[0] == pixels[form.length + taps - 2] == strip.padding:
                    slide(strip, pixels, pixel_step, strip.weights + tap * LANES, outputs, taps, stride, form)
    return runs * taps


cdef inline void slide_twice(const Depthwise* depthwise, const Strip* strip, Size z, vec* outputs) noexcept nogil:
    """A plane of 3x3 taps is bound by its loads, so strips of two rows share them. Each sum keeps its order."""
    cdef Form one = Form(STRIP, 1, False, False), both = Form(STRIP, 2, False, False)
    cdef Size down = depthwise.window_step[2]
    cdef const real** pixels = strip.pixels + strip.tap_offsets[9 * z]
    cdef real* weights = strip.weights + 9 * z * LANES
    slide(strip, pixels, 1, weights, outputs, 3, 1, one)
    slide(strip, pixels + down, 1, weights + 3 * LANES, outputs, 3, 1, both)
    slide(strip, pixels + 2 * down, 1, weights + 6 * LANES, outputs, 3, 1, both)
    slide(strip, pixels + 3 * down, 1, weights + 6 * LANES, outputs + STRIP, 3, 1, one)


cdef inline void store_strip(
    const Depthwise* depthwise, const Strip* strip, Size offset, vec* outputs, int length,
) noexcept nogil:
    cdef const Clamp* activation = &depthwise.job.plan.clamp
    cdef real* out = strip.out + offset
    cdef vec bias
    cdef int output
    if strip.residual:
        for output in range(length):
            if output < strip.outputs:
                outputs[output] += load_part(strip.residual + offset + output * strip.out_step, strip.output_lanes)
    if strip.bias:  # last, as in the micro-kernel, whose bits small windows then share
        bias = load_part(strip.bias, strip.output_lanes)
        for output in range(length):
            outputs[output] += bias
    if activation.leaks:
        for output in range(length):
            outputs[output] = leak(outputs[output], activation)
    if activation.clamps:
        for output in range(length):
            outputs[output] = clamp(outputs[output], activation)
    for output in range(length):
        if output >= strip.outputs:
            break
        store_part(out, outputs[output], strip.output_lanes)
        out = <real*>opaque(out + strip.out_step)


cdef inline void fetch_strips(const real* first, Size row_step, Size step, Form form) noexcept nogil:
    """Fetch the rows that follow a strip's."""
    cdef const real* pixel
    cdef int row, _output
    for row in range(form.rows, 2 * form.rows):
        pixel = first + row * row_step
        for _output in range(form.length):
            prefetch_far(pixel)
            pixel = <real*>opaque(pixel + step)


cdef void fetch_gaps(const Depthwise* depthwise, const real* last_tap, int outputs) noexcept nogil:
    cdef Size down = depthwise.job.input.step[2], along = depthwise.job.input.step[X]
    cdef int _output
    for _output in range(outputs):
        prefetch_far(last_tap + down - along)
        prefetch_far(last_tap + down)
        prefetch_far(last_tap + 2 * down - along)
        last_tap += 2 * along


cdef inline void run_strip(const Depthwise* depthwise, Strip strip, Form form) noexcept nogil:
    cdef const ConvJob* job = &depthwise.job
    cdef vec outputs[LONG_STRIP]
    cdef vec total = splat(0)
    cdef Size width = job.plan.axes[X].kernel, spacing = job.plan.spacing, member, tap, left
    cdef bint is_wide = TILE_VECTORS > 2 and not form.permuted
    cdef bint holds_five = is_wide or (sizeof(vec) == 32 and not (form.permuted or form.gradient))  # taps in registers
    cdef int output
    if depthwise.fetches_input:
        fetch_strips(
            strip.pixels[strip.tap_offsets[job.taps - 1]] + strip.input_channel, depthwise.next_row,
            job.plan.axes[X].stride * spacing * job.input.step[X], form,
        )
        if form.rows == 1 and depthwise.fetches_gaps:
            fetch_gaps(depthwise, strip.pixels[strip.tap_offsets[job.taps - 1]] + strip.input_channel, strip.outputs)
    if depthwise.fetches_output or (form.gradient and depthwise.fetches_input):
        fetch_strips(strip.out, strip.next_out, strip.out_step, form)
    for output in range(form.rows * form.length):
        outputs[output] = splat(0)
    if form.gradient:
        for output in range(form.length):
            if output < strip.outputs:
                outputs[output] = load_part(strip.out + output * strip.out_step, strip.output_lanes)
                total += outputs[output]
        store(strip.bias_sums, load(strip.bias_sums) + total)
    if form.rows == 2:
        if job.taps == 9:
            slide_twice(depthwise, &strip, 0, outputs)
        else:
            for tap in range(strip.taps.first[1], strip.taps.stop[1]):
                slide_twice(depthwise, &strip, tap, outputs)
        store_strip(depthwise, &strip, 0, outputs, STRIP)
        store_strip(depthwise, &strip, strip.next_out, outputs + STRIP, STRIP)
        return
    for member in range(job.plan.inputs if form.permuted else 1):
        strip.order, tap = depthwise.orders[member], 0
        while tap < width:
            left = width - tap
            if depthwise.slide == 2 and left >= 5 and holds_five:
                tap += slide_rows(depthwise, &strip, tap, 1, outputs, 5, 2, form)
            elif depthwise.slide == 2 and left >= 3 and not form.permuted:
                tap += slide_rows(depthwise, &strip, tap, 1, outputs, 3, 2, form)
            elif depthwise.slide != 1 or left == 1:
                tap += slide_rows(depthwise, &strip, tap, depthwise.window_step[X], outputs, 1, 1, form)
            elif left == 2:
                tap += slide_rows(depthwise, &strip, tap, 1, outputs, 2, 1, form)
            elif is_wide and left >= 7:
                tap += slide_rows(depthwise, &strip, tap, 1, outputs, 7, 1, form)
            elif holds_five and (left == 5 or left == 7):
                tap += slide_rows(depthwise, &strip, tap, 1, outputs, 5, 1, form)
            else:
                tap += slide_rows(depthwise, &strip, tap, 1, outputs, 3, 1, form)
        strip.weights += job.taps * LANES
    if not form.gradient:
        store_strip(depthwise, &strip, 0, outputs, form.length)


cdef inline void run_vectors(const Depthwise* depthwise, Strip strip, Size groups, Form form) noexcept nogil:
    """Take a strip through all of a task's channels."""
    cdef const KernelPlan* plan = &depthwise.job.plan
    cdef Size per_vector = depthwise.groups_per_vector if form.permuted else LANES
    cdef Size inputs = plan.inputs if form.permuted else 1, outputs = plan.outputs if form.permuted else 1
    strip.input_channel = 0
    while groups > 0:
        strip.input_lanes = min(groups, per_vector) * inputs
        strip.output_lanes = min(groups, per_vector) * outputs
        if sizeof(vec) < 64 and form.length >= STRIP and not form.permuted and groups >= LANES:
            # Only AVX-512 masks its loads for nothing.
            strip.input_lanes = strip.output_lanes = LANES
            run_strip(depthwise, strip, form)
        else:
            run_strip(depthwise, strip, form)
        strip.input_channel += strip.input_lanes
        strip.out += strip.output_lanes
        strip.residual += strip.output_lanes if strip.residual else 0
        strip.bias += strip.output_lanes if strip.bias else 0
        strip.weights += inputs * depthwise.job.taps * LANES
        strip.bias_sums += LANES if form.gradient else 0
        groups -= per_vector


cdef void run_pairs(const Depthwise* depthwise, const Strip* strip, Size groups) noexcept nogil:
    run_vectors(depthwise, strip[0], groups, Form(STRIP, 2, False, False))

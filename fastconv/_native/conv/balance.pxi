# Fast precision: a factor for each input channel, by which its values are multiplied and its weights divided.
#
# Rounding errs by a share of a row's norm times a column's. A channel of large values and small weights would inflate
# the first, and its opposite the second. The factors make the weights of all input channels equally large, so a
# row's terms are as large as what they add to the outputs.
# Builds on base/copy.pxi.

from libc.math cimport isfinite
from libc.string cimport memset

from fastconv._core.parallel cimport Worker
from fastconv._native.base.simd cimport LANES, absolute, lane_sum, load, load_part, real, splat, store, vec
from fastconv._native.base.tensor cimport X, Copy, Size, Tensor, off_power_of_two
from fastconv._native.conv.plan cimport ConvJob


cdef inline Size balance_size(const ConvJob* job) noexcept nogil:
    """The factors of all input channels, and then their inverses."""
    return off_power_of_two(2 * job.plan.groups * job.plan.inputs) if job.plan.rounds else 0


cdef inline void use_prepared(ConvJob* job, real* memory) noexcept nogil:
    job.balance, job.prepared = memory, memory + balance_size(job) if memory else NULL


cdef inline const real* factors_of(const ConvJob* job, Size group, Size input, bint inverse) noexcept nogil:
    return job.balance + (inverse * job.plan.groups + group) * job.plan.inputs + input


cdef inline Size weight_row_length(const Tensor* weight) noexcept nogil:
    return weight.channels * weight.size[1] * weight.size[2] * weight.size[X]


cdef inline Size balance_scratch_bytes(const ConvJob* job) noexcept nogil:
    return 3 * off_power_of_two(weight_row_length(&job.weight)) * sizeof(real)


cdef const real* weight_row(const Tensor* weight, Size index, real* buffer) noexcept nogil:
    """The weights at one index of the first axis, in C order."""
    cdef const real* row = weight.data + index * weight.step[0]
    cdef bint is_dense = True
    cdef Size step = 1
    cdef Copy copy
    cdef int axis
    copy.rank = 0
    for axis in range(X, 0, -1):
        add_axis(&copy, weight.size[axis], weight.step[axis], step)
        is_dense &= weight.size[axis] == 1 or weight.step[axis] == step
        step *= weight.size[axis]
    if is_dense and weight.channel_step == step:
        return row
    add_axis(&copy, weight.channels, weight.channel_step, step)
    copy_array(row, buffer, copy)
    return buffer


cdef real row_size(const real* row, const real* shares, Size length) noexcept nogil:
    """The sum of the magnitudes, each times its share if there are `shares`."""
    cdef vec sums[4]
    cdef vec terms
    cdef Size first = 0, place
    cdef int index, lanes
    for index in range(4):
        sums[index] = splat(0)
    while first < length:
        for index in range(4):
            place = first + index * LANES
            if place < length:
                lanes = min(length - place, LANES)
                terms = absolute(load_part(row + place, lanes))
                sums[index] += terms * load_part(shares + place, lanes) if shares else terms
        first += 4 * LANES
    return lane_sum((sums[0] + sums[1]) + (sums[2] + sums[3]))


cdef void balance_task(const void* shared, Size group, Worker* worker) noexcept nogil:
    """Each output channel's weights count alike, whatever their size."""
    cdef const ConvJob* job = <const ConvJob*>shared
    cdef const Tensor* weight = &job.weight
    cdef Size length = weight_row_length(weight), taps = length // weight.channels, inputs = job.plan.inputs
    cdef Size rows = inputs if job.plan.transposed else job.plan.outputs, index, place, tap
    cdef real* sums = <real*>worker.scratch
    cdef real* shares = sums + off_power_of_two(length)
    cdef real* buffer = shares + off_power_of_two(length)
    cdef real* factors = <real*>factors_of(job, group, 0, False)
    cdef real* inverses = <real*>factors_of(job, group, 0, True)
    cdef const real* row
    cdef real size, largest = 0
    cdef vec terms
    memset(sums, 0, off_power_of_two(length) * sizeof(real))
    for index in range(rows):
        row = weight_row(weight, group * rows + index, buffer)
        size, place = row_size(row, NULL, length), 0
        while place < length and 1e-36 < size < 1e38:
            terms = absolute(load_part(row + place, min(length - place, LANES)))
            store(sums + place, load(sums + place) + terms * splat(1 / size))
            place += LANES
    for index in range(weight.channels):
        size = 0
        for tap in range(taps):
            size += sums[index * taps + tap]
        for tap in range(taps if job.plan.transposed else 0):
            shares[index * taps + tap] = 1 / size if size > 1e-18 else 0
        if not job.plan.transposed:
            factors[index] = size
    for index in range(inputs):
        if job.plan.transposed:
            factors[index] = row_size(weight_row(weight, group * rows + index, buffer), shares, length)
        largest = max(largest, factors[index]) if isfinite(factors[index]) else largest
    for index in range(inputs):
        size = factors[index] / largest
        factors[index] = max(size, 1e-18) if size <= 1 else 1
        inverses[index] = 1 / factors[index]

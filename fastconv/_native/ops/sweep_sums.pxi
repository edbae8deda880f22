# A sweep's second round: add up the tasks' totals in a fixed order, and find a norm's coefficients from them.
# Builds on sweep.pxi.

from libc.math cimport sqrt

from fastconv._core.parallel cimport Worker
from fastconv._native.base.simd cimport real
from fastconv._native.base.tensor cimport Size
from fastconv._ops.operations cimport (
    CENTER, COEFFICIENTS, DRIFT, INVERSE, MOMENT, MOMENTS, NORM_SUMS, OFFSET, ROUNDING, SCALE, SHIFT, SWEEP_SUMS, TOTAL,
    VARIANCE,
)


cdef void write_coefficients(const Sweep* job, Size own, double* totals, double pixels) noexcept nogil:
    cdef Size channels = job.channels, size = channels // job.groups, group, channel
    cdef const real* origin = job.values + own * job.count
    cdef real* rows = job.coefficients + own * COEFFICIENTS * channels
    cdef double mean, variance, distance, inverse, scale, rounding
    for group in range(job.groups):
        mean = variance = 0
        for channel in range(group * size, (group + 1) * size):
            distance = totals[channel] / pixels
            variance += totals[channels + channel] / pixels - distance * distance
            totals[channel] = origin[channel] + distance
            mean += totals[channel]
        mean /= size
        for channel in range(group * size, (group + 1) * size):
            variance += (totals[channel] - mean) * (totals[channel] - mean)
        variance = 0 if variance < 0 else variance / size
        inverse, rounding = 1 / sqrt(variance + job.epsilon), mean - <real>mean
        for channel in range(group * size, (group + 1) * size):
            scale = inverse * job.weight[channel] if job.weight else inverse
            rows[CENTER * channels + channel], rows[VARIANCE * channels + channel] = mean, variance
            rows[INVERSE * channels + channel], rows[ROUNDING * channels + channel] = inverse, rounding
            rows[SCALE * channels + channel] = scale
            rows[SHIFT * channels + channel] = (job.bias[channel] if job.bias else 0) - rounding * scale


cdef void write_corrections(const Sweep* job, Size own, double* totals, double pixels) noexcept nogil:
    """Turn the moments into the weight's gradient, and find what the statistics add to the input's."""
    cdef Size channels = job.channels, size = channels // max(job.groups, 1), group, channel
    cdef const real* rows = job.coefficients + own * COEFFICIENTS * channels
    cdef real* sums = job.sums + own * SWEEP_SUMS * channels
    cdef double* moments = totals + channels
    cdef double total, moment, drift
    for channel in range(channels):
        moments[channel] -= rows[ROUNDING * channels + channel] * totals[channel]
        moments[channel] *= rows[INVERSE * channels + channel]
        sums[DRIFT * channels + channel] = sums[OFFSET * channels + channel] = 0
    for group in range(job.groups):
        total = moment = 0
        for channel in range(group * size, (group + 1) * size):
            total -= totals[channel] * rows[SCALE * channels + channel] / (pixels * size)
            moment -= moments[channel] * rows[SCALE * channels + channel] / (pixels * size)
        for channel in range(group * size, (group + 1) * size):
            sums[DRIFT * channels + channel] = drift = moment * rows[INVERSE * channels + channel]
            sums[OFFSET * channels + channel] = total - rows[ROUNDING * channels + channel] * drift


cdef void finish_task(const void* shared, Size own, Worker* worker) noexcept nogil:
    cdef const Sweep* job = <const Sweep*>shared
    cdef Size sets = job.sets if job.shares_statistics else 1, length = SUMS * job.channels, part, index
    cdef double* totals = job.totals + own * job.parts * length
    for part in range(1, sets * job.parts):
        for index in range(length):
            totals[index] += totals[part * length + index]
    if job.operation == MOMENTS:
        write_coefficients(job, own, totals, job.pixels)
        return
    if job.operation == NORM_SUMS:
        write_corrections(job, own, totals, job.pixels)
    for index in range(job.channels):
        job.sums[(own * SWEEP_SUMS + TOTAL) * job.channels + index] = totals[index]
        job.sums[(own * SWEEP_SUMS + MOMENT) * job.channels + index] = totals[job.channels + index]

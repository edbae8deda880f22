# Winograd's transform of the weights.
# Builds on conv/weights.pxi, job.pxi, tiling.pxi and transforms.pxi.

from fastconv._core.parallel cimport Worker
from fastconv._core.shared cimport MOST_POINTS, PACKED, RAW
from fastconv._native.base.simd cimport LANES, real
from fastconv._native.base.tensor cimport Size, off_power_of_two
from fastconv._native.conv.plan cimport ConvJob


cdef void transform_columns(
    const Winograd* winograd, Size inputs, real* packed, Size columns, real* target, Size pitch, Size plane,
    const real* zeros,
) noexcept nogil:
    cdef const ConvJob* job = &winograd.job
    cdef const Tiling* tiling = &winograd.tiling
    cdef real* pointers[MOST_POINTS]
    cdef Size channel, segment
    for channel in range(inputs):
        for segment in range(tiling.segments):
            point_at_taps(
                &job.plan, tiling, segment, packed + channel * job.taps * job.plan.panel, <real*>zeros, pointers
            )
            transform_tile(evaluate_planes, &tiling.with_taps, pointers, target, plane, columns, NULL)
            target += pitch


cdef void transform_weights(
    const Winograd* winograd, const Part* part, real* transformed, const real* zeros, char* scratch,
) noexcept nogil:
    cdef const ConvJob* job = &winograd.job
    cdef real* packed = job.prepared + part.offset if job.stage == PACKED else <real*>(scratch + winograd.packed)
    cdef real* unrounded = <real*>(scratch + winograd.unrounded)
    cdef Size segments = winograd.tiling.segments, plane = off_power_of_two(job.plan.chunk * segments * LANES)
    cdef Size column = 0, columns, point
    if job.stage == RAW:
        move_weights(job, &part.panel, part.first_input, part.inputs, packed, True)
    if not job.plan.rounds:
        transform_columns(
            winograd, part.inputs, packed, part.panel.count, transformed, job.plan.panel, winograd.weight_plane, zeros
        )
        return
    while column < part.panel.count:
        columns = min(part.panel.count - column, LANES)
        transform_columns(winograd, part.inputs, packed + column, columns, unrounded, LANES, plane, zeros)
        for point in range(winograd.points):
            round_taps(
                job, part, unrounded + point * plane, segments, LANES, columns,
                transformed + point * winograd.weight_plane + column,
            )
        column += LANES


cdef void transform_weights_task(const void* shared, Size index, Worker* worker) noexcept nogil:
    cdef const Winograd* winograd = <const Winograd*>shared
    cdef Part part = part_at(&winograd.job, index)
    cdef const real* zeros = start_worker(winograd, worker)
    cdef real* transformed = winograd.job.prepared + index * winograd.points * winograd.weight_plane
    worker.holds = index
    transform_weights(winograd, &part, transformed, zeros, worker.scratch)

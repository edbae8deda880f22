# A Winograd job, and the layout of each thread's scratch memory.
# Builds on conv/reader.pxi, conv/rounding.pxi, conv/weights.pxi and tiling.pxi.

from libc.string cimport memset

from fastconv._core.parallel cimport Worker
from fastconv._core.shared cimport RAW, TRANSFORMED
from fastconv._native.base.simd cimport LANES, real, whole_vectors
from fastconv._native.base.tensor cimport Size, off_power_of_two, reserve, volume
from fastconv._native.conv.plan cimport ConvJob, KernelPlan

ctypedef struct Winograd:
    ConvJob job
    Tiling tiling
    TileSource source
    TileSource gradient_source
    Size points
    Size tiles
    Size row_pitch  # between transformed input tiles
    Size input_plane  # between points
    Size output_plane
    Size weight_plane
    Size zero_count
    Size words  # of a rounded row: those of each chunk in each segment, which their scales follow
    Size unrounded_plane
    void* verdicts  # of a weight gradient's guard
    WeightCache cache  # for a weight gradient, the place of its sums
    # Byte offsets into each thread's scratch memory.
    Size zeros
    Size packed
    Size inputs
    Size outputs
    Size staging
    Size bias
    Size slots
    Size row_offsets
    Size depth_offsets
    Size unrounded  # a tile, or a vector of weights
    Size point_offsets


cdef inline Size transformed_plane(const KernelPlan* plan, const Tiling* tiling) noexcept nogil:
    return off_power_of_two(tiling.segments * (rounded_tap_size(plan) if plan.rounds else plan.chunk * plan.panel))


cdef Size lay_out_winograd(Winograd* winograd, bint for_gradient) noexcept nogil:
    cdef const ConvJob* job = &winograd.job
    cdef const KernelPlan* plan = &job.plan
    cdef const Tiling* tiling = &winograd.tiling
    cdef Size total = 0, unrounded = 0, channels = plan.chunk if for_gradient else plan.inputs
    winograd.points, winograd.tiles = volume(tiling.points), volume(tiling.counts)
    winograd.row_pitch = (tiling.segments - 1) * channels + whole_vectors(channels)
    if plan.rounds:
        winograd.unrounded_plane = off_power_of_two(winograd.row_pitch)
        winograd.words = tiling.segments * job.chunks * pairs(plan.chunk)
        winograd.row_pitch = whole_vectors(winograd.words + tiling.segments * job.chunks)
        unrounded = max(winograd.unrounded_plane, off_power_of_two(plan.chunk * tiling.segments * LANES))
    if winograd.row_pitch * sizeof(real) % 512 == 0 or winograd.row_pitch % LANES:
        winograd.row_pitch = off_power_of_two(winograd.row_pitch)
    winograd.input_plane = off_power_of_two(plan.block * winograd.row_pitch)
    winograd.output_plane = off_power_of_two(plan.block * plan.panel)
    winograd.weight_plane = transformed_plane(plan, tiling)
    winograd.zero_count = max(channels, plan.panel)
    plan_source(&winograd.source, job, tiling, False, channels, &total)
    if for_gradient:
        plan_source(&winograd.gradient_source, job, tiling, True, plan.panel, &total)
    winograd.zeros = reserve(&total, winograd.zero_count, sizeof(real))
    winograd.packed = reserve(&total, plan.chunk * job.taps * plan.panel if job.stage == RAW else 0, sizeof(real))
    winograd.cache = reserve_cache(job, winograd.weight_plane * winograd.points * (job.stage != TRANSFORMED), &total)
    winograd.inputs = reserve(&total, winograd.input_plane * winograd.points, sizeof(real))
    winograd.outputs = reserve(&total, winograd.output_plane * winograd.points, sizeof(real))
    winograd.staging = reserve(
        &total, tiling.outputs[1] * tiling.outputs[2] * tiling.run_outputs * plan.panel * is_staged(job), sizeof(real)
    )
    winograd.bias = reserve(&total, plan.panel, sizeof(real))
    winograd.unrounded = reserve(&total, unrounded * winograd.points, sizeof(real))
    winograd.point_offsets = reserve(&total, 2 * winograd.points * plan.rounds, sizeof(Size))
    winograd.slots = reserve(&total, plan.block + 1, sizeof(Size))
    winograd.row_offsets = reserve(&total, plan.block, sizeof(Size))
    winograd.depth_offsets = reserve(&total, plan.chunk * tiling.segments, sizeof(Size))
    return total


cdef inline bint is_staged(const ConvJob* job) noexcept nogil:
    return job.phases > 1 or job.output.channel_step != 1


cdef const real* start_worker(const Winograd* winograd, Worker* worker) noexcept nogil:
    """Return a run of zeros, for pixels and taps that do not exist."""
    cdef Size* point_offsets = <Size*>(worker.scratch + winograd.point_offsets)
    if worker.holds < 0 and winograd.job.plan.rounds:
        list_multiples(winograd.points, winograd.unrounded_plane, point_offsets)
        list_multiples(winograd.points, winograd.input_plane, point_offsets + winograd.points)
    if worker.holds < 0:
        clear_cache(&winograd.cache, worker.scratch)
        memset(worker.scratch + winograd.zeros, 0, winograd.zero_count * sizeof(real))
        list_multiples(winograd.job.plan.block, winograd.row_pitch, <Size*>(worker.scratch + winograd.row_offsets))
    return <real*>(worker.scratch + winograd.zeros)

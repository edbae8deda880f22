"""Correlation by overlap-save, with the guard that keeps NaN and outliers inside their windows."""

cimport cython
from cpython.buffer cimport PyBUF_RECORDS, PyBUF_RECORDS_RO, PyBuffer_Release, PyObject_GetBuffer
from libc.float cimport DBL_MAX, FLT_MAX
from libc.math cimport frexp, ldexp
from libc.stdint cimport uint8_t
from libc.string cimport memset

from fastconv._core.parallel cimport Worker, borrow_shared, return_shared, run_tasks
from fastconv._core.shared cimport NO_GUARD, STRICT, Border, Guard
from fastconv._native.base.simd cimport LANES, divide_up, real
from fastconv._native.base.tensor cimport ZEROS, Size

include "../_native/base/convert.pxi"
include "../_native/fft/transform.pxi"
include "../_native/fft/products.pxi"
include "../_native/fft/tiles.pxi"
include "../_native/fft/guard.pxi"

cpdef enum Status:  # of a tile
    DONE, WAITING, NEEDS_WINDOW, NEEDS_SIGNS, UNEVEN

cdef enum:
    FEWEST_SHARED_ELEMENTS = 1 << 15
    SAFE_OCTAVES = 30  # from 1, within which no transform overflows or underflows

lanes = LANES

ctypedef struct FftJob:
    const FftTiling* tiling
    Array input, out, kernels
    Size before[3]
    Size tiles[3]
    Border border
    real fill
    const real* units
    real* spectra
    const real* support  # the spectrum of the taps through which an outlier reaches; NULL in the first run
    const real* window  # and a NaN
    const real* signs  # the spectra of the weights' signs
    bint has_holes
    Guard guard
    TileResult result
    uint8_t* status
    Survey* surveys  # of the kernels

ctypedef int (*TileWork)(const FftJob* job, Size index, char* scratch, int threads) except -1 nogil

ctypedef struct FftLoop:
    const FftJob* job
    TileWork work


cdef inline real largest_finite() noexcept nogil:
    return DBL_MAX if sizeof(real) == 8 else FLT_MAX


cdef inline Size survey_bytes(const FftTiling* tiling) noexcept nogil:
    return divide_up(chunk_count(tiling) * sizeof(Survey), 64) * 64


cdef int load_tile(FftTile* tile, real ceiling, Survey* survey, int threads) except -1 nogil:
    tile.ceiling = ceiling
    run_each(load_task, tile, chunk_count(tile.tiling), threads)
    survey[0] = whole_survey(tile)
    return 0


cdef int count_elements(FftTile* tile, Survey* survey, int threads) except -1 nogil:
    tile.large = survey.largest / OUTLIER_RATIO
    run_each(count_task, tile, chunk_count(tile.tiling), threads)
    survey[0] = whole_survey(tile)
    return 0


cdef int correlate_values(FftTile* tile, SpectrumProduct product, TileResult* result, double largest, bint has_tails,
                          int threads) except -1 nogil:
    cdef int octave, half, index
    frexp(largest, &octave)
    octave = octave if abs(octave) > SAFE_OCTAVES else 0
    # In two steps, since a single factor could overflow.
    for index in range(2):
        half = (octave + index) >> 1
        tile.factors[index], result.factors[index] = ldexp(1, -half), ldexp(1, half)
    if octave or has_tails:
        tile.smallest = ldexp(largest, -64)
        run_each(rescale_task, tile, chunk_count(tile.tiling), threads)
    if largest:
        correlate_channels(product, threads)
    else:
        memset(product.outputs, 0, product.out_channels * product.step * sizeof(real))
    return run_each(store_task, result, chunk_count(tile.tiling), threads)


cdef void place_tile(const FftJob* job, Size index, FftTile* tile, TileResult* result) noexcept nogil:
    """Tiles are numbered by group, sample and position."""
    cdef const FftTiling* tiling = job.tiling
    cdef Size corner
    cdef int axis
    memset(tile, 0, sizeof(FftTile))
    result[0] = job.result
    result.tiling, result.target, result.elements = tiling, &job.out, job.out.data
    for axis in range(2, -1, -1):
        corner = index % job.tiles[axis] * tiling.outputs[axis]
        index //= job.tiles[axis]
        result.count[axis] = min(tiling.outputs[axis], job.out.shape[3 + axis] - corner)
        result.elements += corner * job.out.strides[3 + axis]
        tile.start[axis], tile.needed[axis] = corner - job.before[axis], result.count[axis] + tiling.taps[axis] - 1
    cdef Size sample = index % job.out.shape[0], group = index // job.out.shape[0]
    result.elements += sample * job.out.strides[0] + group * job.out.strides[1]
    tile.elements = job.input.data + sample * job.input.strides[0] + group * job.input.strides[1]
    tile.tiling, tile.source, tile.channels = tiling, &job.input, job.input.shape[2]
    tile.border, tile.fill, tile.units = job.border, job.fill, job.units + group * tile.channels if job.units else NULL


cdef inline Size tiles_in_scratch(const FftJob* job) noexcept nogil:
    """The first run of a single channel works in place. The second also needs marks, and room to scatter."""
    cdef Size count = job.input.shape[2] + job.out.shape[2]
    return count + 2 if job.window else 1 if count == 2 else count


cdef inline bint is_sparse(const FftJob* job, double nonzero) noexcept nogil:
    """Whether a scatter is quicker than the two transforms that such a tile needs at least."""
    cdef const Size* taps = job.tiling.taps
    cdef double cycles = nonzero * job.out.shape[2] * taps[0] * taps[1] * (16 + 2.0 * taps[2] / LANES)
    return nonzero + LANES < job.tiling.transform.n and (
        cycles < (job.input.shape[2] + job.out.shape[2] + 2) * job.tiling.step * 24.0 / LANES
    )


cdef int correlate_tile(const FftJob* job, Size index, char* scratch, int threads) except -1 nogil:
    if job.status[index] == DONE:
        return 0
    cdef const FftTiling* tiling = job.tiling
    cdef Size step = tiling.step, channels = job.input.shape[2], out_channels = job.out.shape[2], level
    cdef Size group = index // (job.out.shape[0] * job.tiles[0] * job.tiles[1] * job.tiles[2])
    cdef Size spectra = group * out_channels * channels * step
    cdef FftTile tile
    cdef TileResult result
    cdef Survey survey, rest
    place_tile(job, index, &tile, &result)
    tile.surveys, tile.inputs = <Survey*>scratch, <real*>(scratch + survey_bytes(tiling))
    cdef real* outputs = tile.inputs + channels * step * (tiles_in_scratch(job) > 1)
    cdef real* marks = outputs + out_channels * step
    cdef SpectrumProduct product = SpectrumProduct(
        &tiling.transform, tile.inputs, outputs, channels, out_channels, step, job.spectra + spectra, 0, False
    )
    cdef SpectrumProduct marking = SpectrumProduct(&tiling.transform, marks, marks, 1, 1, step, job.support, 0, False)
    result.outputs, result.marks = outputs, marks
    load_tile(&tile, largest_finite(), &survey, threads)
    if survey.has_dropped and not job.window:
        job.status[index] = NEEDS_SIGNS if survey.has_infinite else NEEDS_WINDOW
        return 0

    cdef real enough = survey.largest / OUTLIER_RATIO
    cdef Floor floor = find_floor(&tile, enough) if job.guard != NO_GUARD and enough else Floor(enough, False)
    cdef bint is_even = floor.size >= enough and not floor.has_empty, scatters = False
    cdef double inside = channels * tile.needed[0] * tile.needed[1] * tile.needed[2]
    cdef Ceilings ceilings
    ceilings.count, ceilings.is_enough = 0, True
    if job.guard != NO_GUARD and enough and (job.has_holes or not is_even):
        count_elements(&tile, &survey, threads)
        scatters = is_sparse(job, survey.nonzero)
        # A window with holes may miss the very element that makes its block look large enough.
        if job.has_holes and survey.large < 0.75 * min(inside, channels * 2.0 * tiling.transform.n):
            is_even, floor.has_empty = False, floor.has_empty or survey.nonzero < 0.75 * inside
            floor.size = floor.size if survey.large > 0.5 * survey.nonzero else min(floor.size, enough / 4)
        if not is_even and not scatters:
            ceilings = choose_ceilings(&tile, survey.largest, floor, job.guard == STRICT)
    if not ceilings.is_enough or not job.window and (scatters or ceilings.count):
        job.status[index] = NEEDS_WINDOW if ceilings.is_enough else UNEVEN
        return 0

    if scatters:
        scatter_tile(&tile, &job.kernels, group, outputs, <Size*>marks, marks + step)
        result.factors[0] = result.factors[1] = 1
        run_each(store_task, &result, chunk_count(tiling), threads)
    else:
        correlate_values(&tile, product, &result, survey.largest, not is_even, threads)
    tile.marks, result.storing = marks, UNMARKED
    for level in range(ceilings.count):
        load_tile(&tile, ceilings.values[level], &rest, threads)
        correlate_channels(marking, threads)
        correlate_values(&tile, product, &result, rest.largest, True, threads)
    if survey.has_dropped:
        tile.loading, result.storing = INFINITE_SIGNS, NOT_FINITE
        marking.spectra, product.spectra = job.window, job.signs + spectra
        load_tile(&tile, largest_finite(), &rest, threads)
        correlate_channels(marking, threads)
        correlate_values(&tile, product, &result, rest.largest, False, threads)
    job.status[index] = DONE
    return 0


cdef void finish_kernel_task(const void* shared, Size index, Worker* worker) noexcept nogil:
    count_task(shared, index, worker)
    rescale_task(shared, index, worker)


cdef int transform_kernel(const FftJob* job, Size index, char* scratch, int threads) except -1 nogil:
    cdef const FftTiling* tiling = job.tiling
    cdef const Array* kernels = &job.kernels
    cdef FftTile tile
    memset(&tile, 0, sizeof(FftTile))
    tile.tiling, tile.source, tile.channels, tile.border = tiling, kernels, 1, ZEROS
    tile.elements = kernels.data + index % kernels.shape[2] * kernels.strides[2]
    tile.elements += index // kernels.shape[2] % kernels.shape[1] * kernels.strides[1]
    tile.elements += index // (kernels.shape[2] * kernels.shape[1]) * kernels.strides[0]
    tile.needed[0], tile.needed[1], tile.needed[2] = tiling.taps[0], tiling.taps[1], tiling.taps[2]
    tile.surveys, tile.inputs = <Survey*>scratch, job.spectra + index * tiling.step
    load_tile(&tile, largest_finite(), job.surveys + index, threads)
    tile.factors[0], tile.factors[1] = 1.0 / tiling.transform.n, 1
    tile.smallest, tile.large = ldexp(job.surveys[index].largest, -64), job.surveys[index].largest / OUTLIER_RATIO
    run_each(finish_kernel_task, &tile, chunk_count(tiling), threads)
    job.surveys[index] = whole_survey(&tile)
    return correlate_channels(SpectrumProduct(&tiling.transform, tile.inputs, NULL, 1, 0, 0, NULL, 0, False), threads)


cdef void tile_task(const void* shared, Size index, Worker* worker) noexcept nogil:
    cdef const FftLoop* loop = <const FftLoop*>shared
    loop.work(loop.job, index, worker.scratch, 0)


cdef int run_tiles(const FftJob* job, TileWork work, Size count, Size tiles, int threads) except -1 nogil:
    """Each thread takes whole tiles, unless they are large and few. `tiles` is how many of them the scratch holds."""
    cdef Size size = survey_bytes(job.tiling) + tiles * job.tiling.step * sizeof(real), index
    cdef FftLoop loop = FftLoop(job, work)
    if job.tiling.step < FEWEST_SHARED_ELEMENTS or size < 8 << 20 and (count >= 4 * threads or not count % threads):
        return run_tasks(tile_task, &loop, count, size, threads)
    cdef char* scratch = borrow_shared(size)
    try:
        for index in range(count):
            work(job, index, scratch, threads)
    finally:
        return_shared(scratch)
    return 0


cdef Array describe(array, int flags) except *:
    """An axis of size 1 broadcasts."""
    cdef Py_buffer view
    cdef Array found
    PyObject_GetBuffer(array, &view, flags)
    try:
        found.data, found.format = <char*>view.buf, format_of(&view)
        if view.ndim != 6 or not view.len or found.format.kind == UNKNOWN:
            raise ValueError("expected six axes of common numbers")
        found.shape[:] = [view.shape[axis] for axis in range(6)]
        found.strides[:] = [view.strides[axis] * (view.shape[axis] > 1) for axis in range(6)]
    finally:
        PyBuffer_Release(&view)
    return found


@cython.final
cdef class Tiles:
    """Tiles of one extent, for kernels of one shape. `tables` is from _fft/tables.py, and must outlive this."""

    cdef FftTiling tiling
    cdef object tables

    def __init__(self, tables, extent, taps, outputs):
        cdef Transform* transform = &self.tiling.transform
        cdef const real[::1] roots
        self.tables, self.tiling.extent, self.tiling.taps, self.tiling.outputs = tables, extent, taps, outputs
        transform.n, radices, (*stage_roots, pair_roots, lane_roots) = tables
        length = transform.n
        for radix, roots in zip(radices[:MOST_STAGES], stage_roots, strict=True):
            transform.stages[transform.count] = Butterflies(radix, length, &roots[0])
            transform.count, length = transform.count + 1, length // radix
        roots = pair_roots
        transform.pair_roots = &roots[0]
        roots = lane_roots
        transform.lane_roots = &roots[0]
        # A few cache lines keep the channels in different sets, and allow reading past the end.
        self.tiling.step = 2 * transform.n + 320 // sizeof(real)

    @property
    def step(self):
        return self.tiling.step

    def transform(self, kernels, real[:, ::1] spectra, int threads):
        """Fill a row of `spectra` for each kernel of (groups, outputs, channels, *taps).

        Returns the largest finite weight, whether all are finite, and how many are near their kernel's largest.
        """
        cdef FftJob job
        cdef Survey total = Survey(0, 0, 0, False, False)
        cdef Size count = spectra.shape[0], index
        cdef bytearray surveys = bytearray(count * sizeof(Survey))
        job.tiling, job.kernels, job.spectra = &self.tiling, describe(kernels, PyBUF_RECORDS_RO), &spectra[0, 0]
        job.surveys = <Survey*><char*>surveys
        with nogil:
            run_tiles(&job, transform_kernel, count, 0, threads)
        for index in range(count):
            merge(&total, job.surveys + index)
        return total.largest, not total.has_dropped, total.large

    def correlate(
        self, input, kernels, out, padding, output, Guard guard, bint has_holes, const real[::1] units,
        const real[:, ::1] spectra, const real[:, ::1] support, const real[:, ::1] window, const real[:, ::1] signs,
        uint8_t[::1] status, int threads,
    ):
        """Do the tiles whose status is not DONE, and return whether the results fit. The tuples are of _fft/."""
        cdef FftJob job
        cdef bint fits = True
        cdef int axis
        memset(&job, 0, sizeof(job))
        job.tiling, job.kernels = &self.tiling, describe(kernels, PyBUF_RECORDS_RO)
        job.input, job.out = describe(input, PyBUF_RECORDS_RO), describe(out, PyBUF_RECORDS)
        job.before = padding[0]
        job.border, job.fill = padding[1:]
        job.result.is_whole, job.result.scale, job.result.adds, job.result.rounding = output
        job.guard, job.has_holes, job.status, job.result.fits = guard, has_holes, &status[0], &fits
        job.spectra, job.units = <real*>&spectra[0, 0], NULL if units is None else &units[0]
        job.signs = job.spectra if signs is None else &signs[0, 0]
        if support is not None:
            job.support, job.window = &support[0, 0], &window[0, 0]
        for axis in range(3):
            job.tiles[axis] = divide_up(job.out.shape[3 + axis], self.tiling.outputs[axis])
        with nogil:
            run_tiles(&job, correlate_tile, status.shape[0], tiles_in_scratch(&job), threads)
        return fits

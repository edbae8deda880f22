# softmax(scale * queries @ keys + mask) @ values, for a block of queries and a chunk of keys at a time.
#
# Queries lie along the vectors: each operand is taken as its transpose. So the softmax goes down the columns, and the
# scores are already packed for the second product. When a chunk raises a query's largest score, its sums so far are
# scaled down to match. No query's sums depend on the others in its block.
# Builds on conv/tile.pxi, operand.pxi, terms.pxi and products.pxi.

from fastconv._core.parallel cimport Worker, is_stopped
from fastconv._core.shared cimport MOST_DEPTH
from fastconv._native.base.functions cimport exp_nonpositive, interleaved_void
from fastconv._native.base.simd cimport LANES, divide_up, load, maximum, real, splat, store, vec, whole_vectors
from fastconv._native.base.tensor cimport Size, off_power_of_two, reserve

cdef enum:
    # A strip's scores take up to half of the first-level cache.
    MOST_KEYS = 240

ctypedef struct Attention:
    Operand queries  # (features, queries)
    Operand keys  # (keys, features)
    Operand values  # (outputs, keys)
    Operand mask  # (keys, queries); its data may be NULL
    Operand output  # (outputs, queries)
    real scale
    Size features
    Size outputs
    Size block  # of queries
    Size chunk  # of keys
    bint rounds  # the queries and keys, which then have at most MOST_DEPTH features
    bint rounds_values  # and the scores
    bint vnni
    # Byte offsets into the scratch memory.
    Size tables
    Size packed_keys
    Size packed_values
    Size scores
    Size strips

# What a strip of queries keeps from chunk to chunk, in rows of STRIP numbers.
ctypedef struct QueryStrip:
    real* largest
    real* total
    real* queries
    real* sums


cdef inline Size strip_numbers(const Attention* job) noexcept nogil:
    return (2 + job.features + job.outputs) * STRIP


cdef inline QueryStrip strip_at(const Attention* job, char* scratch, Size index) noexcept nogil:
    cdef real* start = <real*>(scratch + job.strips) + index * strip_numbers(job)
    return QueryStrip(start, start + STRIP, start + 2 * STRIP, start + (2 + job.features) * STRIP)


cdef Size lay_out_attention(Attention* job) noexcept nogil:
    cdef Size total = 0, keys = job.keys.rows.count[0]
    job.features, job.outputs = job.keys.columns.count[0], job.values.rows.count[0]
    job.chunk = min(8 * divide_up(keys, 8 * divide_up(keys, MOST_KEYS)), keys)
    job.tables = reserve(&total, MOST_DEPTH + job.chunk + job.outputs, sizeof(Size))
    job.packed_keys = reserve(&total, job.chunk * job.features, sizeof(real))
    job.packed_values = reserve(&total, job.outputs * off_power_of_two(job.chunk), sizeof(real))
    job.scores = reserve(&total, (job.chunk + 1) * STRIP, sizeof(real))
    job.strips = reserve(&total, divide_up(job.block, STRIP) * strip_numbers(job), sizeof(real))
    return total


cdef void scale_columns(real* columns, Size rows, vec factor) noexcept nogil:
    cdef Size row
    for row in range(rows):
        store(columns + row * STRIP, load(columns + row * STRIP) * factor)


cdef inline vec largest_score(const real* scores, Size keys) noexcept nogil:
    """A NaN may be passed over, as its exponential will spoil the total."""
    cdef vec largest[4]
    cdef Size key = 0
    cdef int index
    for index in range(4):
        largest[index] = load(scores + max(keys - 1 - index, 0) * STRIP)
    while key + 4 < keys:
        for index in range(4):
            largest[index] = maximum(load(scores + (key + index) * STRIP), largest[index])
        key += 4
    return maximum(maximum(largest[0], largest[1]), maximum(largest[2], largest[3]))


cdef interleaved_void weigh_scores(
    real* scores, Size keys, QueryStrip strip, Size column, Size outputs, bint is_first,
) noexcept nogil:
    """Turn a vector of queries' scores into exponentials, and bring what they have summed to the same scale."""
    cdef vec largest = finite_maximum(largest_score(scores, keys)), total = splat(0), factor
    cdef Matrix rows
    cdef Size key = 0
    cdef int row
    if not is_first:
        largest = maximum(largest, load(strip.largest + column))
    while key + 8 <= keys:
        # An exponential is a long chain, so many must be under way.
        for row in range(2):
            rows = Matrix(scores + (key + 4 * row) * STRIP, STRIP)
            total += terms(SOFTMAX, rows, 4, LANES, largest, rows).total
        key += 8
    while key < keys:
        rows = Matrix(scores + key * STRIP, STRIP)
        total += terms(SOFTMAX, rows, 1, LANES, largest, rows).total
        key += 1
    if not is_first:
        factor = exp_nonpositive(load(strip.largest + column) - largest)
        total += load(strip.total + column) * factor
        scale_columns(strip.sums + column, outputs, factor)
    store(strip.largest + column, largest)
    store(strip.total + column, total)


cdef void attend(const Attention* job, char* scratch, QueryStrip strip, Region region) noexcept nogil:
    """Add a chunk of keys, the region's rows, to a strip of queries, its columns."""
    cdef real* scores = <real*>(scratch + job.scores)
    cdef const Size* tables = <const Size*>(scratch + job.tables)
    cdef Product product = plain_product()
    cdef Size feature = 0, vector
    product.columns, product.vector_step, product.out_step = whole_vectors(region.columns), STRIP, STRIP
    product.depth_offsets, product.ahead, product.ahead_step = tables, <const char*>tables, 0
    product.rows, product.row_offsets, product.out = region.rows, tables + MOST_DEPTH, scores
    if job.mask.data:
        pack_strip(&job.mask, region, scores)
        product.addend = scores
    while feature < job.features:
        product.depth = min(job.features - feature, <Size>MOST_DEPTH)
        product.scalars, product.vectors = <real*>(scratch + job.packed_keys) + feature, strip.queries + feature * STRIP
        multiply_packed(product, job.rounds, job.vnni)
        product.addend, feature = scores, feature + MOST_DEPTH
    for vector in range(product.columns // LANES):
        weigh_scores(scores + vector * LANES, region.rows, strip, vector * LANES, job.outputs, region.row == 0)
    product.rows, product.row_offsets, product.depth = job.outputs, tables + MOST_DEPTH + job.chunk, region.rows
    product.scalars, product.vectors = <real*>(scratch + job.packed_values), scores
    product.out, product.addend = strip.sums, strip.sums if region.row else NULL
    if job.rounds_values:
        round_strip(scores, region.rows, product.columns)
    multiply_packed(product, job.rounds_values, job.vnni)


cdef void attention_task(const void* shared, Size task, Worker* worker) noexcept nogil:
    cdef const Attention* job = <const Attention*>shared
    cdef Region block = output_region(&job.output, job.outputs, job.block, task), region
    cdef Size keys = job.keys.rows.count[0], pitch = off_power_of_two(job.chunk), key = 0, count, index, vector
    cdef Size* tables = <Size*>(worker.scratch + job.tables)
    cdef Size first, queries
    cdef QueryStrip strip
    if worker.holds < 0:
        worker.holds = 0
        fill_offsets(tables, MOST_DEPTH, 1)
        fill_offsets(tables + MOST_DEPTH, job.chunk, job.features)
        fill_offsets(tables + MOST_DEPTH + job.chunk, job.outputs, pitch)
    while key < keys and not is_stopped(worker, job.chunk * job.block * (job.features + job.outputs)):
        count = min(job.chunk, keys - key)
        region = Region(block.matrix, key, count, 0, job.features)
        transfer(&job.keys, &region, <real*>(worker.scratch + job.packed_keys), job.features, 1, True)
        region = Region(block.matrix, 0, job.outputs, key, count)
        transfer(&job.values, &region, <real*>(worker.scratch + job.packed_values), pitch, 1, True)
        if job.rounds:
            round_packed_rows(<real*>(worker.scratch + job.packed_keys), tables + MOST_DEPTH, count, job.features)
        if job.rounds_values:
            round_packed_rows(
                <real*>(worker.scratch + job.packed_values), tables + MOST_DEPTH + job.chunk, job.outputs, count
            )
        for index in range(divide_up(block.columns, STRIP)):
            strip = strip_at(job, worker.scratch, index)
            first, queries = block.column + index * STRIP, min(block.columns - index * STRIP, <Size>STRIP)
            if key == 0:
                pack_strip(&job.queries, Region(block.matrix, 0, job.features, first, queries), strip.queries)
                for vector in range(divide_up(queries, LANES)):
                    scale_columns(strip.queries + vector * LANES, job.features, splat(job.scale))
                if job.rounds:
                    round_strip(strip.queries, job.features, queries)
            attend(job, worker.scratch, strip, Region(block.matrix, key, count, first, queries))
            if key + count == keys:
                for vector in range(divide_up(queries, LANES)):
                    scale_columns(
                        strip.sums + vector * LANES, job.outputs, splat(1) / load(strip.total + vector * LANES)
                    )
                region = Region(block.matrix, 0, job.outputs, first, queries)
                transfer(&job.output, &region, strip.sums, STRIP, 1, False)
        key += count

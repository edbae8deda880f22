cdef extern from "simd.h" nogil:
    # Cython is told that both are plain numbers, so it emits + - * / unchanged. Compare vectors with `if_greater`.
    ctypedef double real
    ctypedef double vec
    ctypedef long ivec  # a cast between this and `vec` keeps the bits
    ctypedef long lane_integer
    enum:
        LANES
        TILE_ROWS
        TILE_VECTORS

    void prefetch(const void* address)
    void prefetch_far(const void* address)
    void* opaque(const void* pointer)
    vec rounded(vec product)
    vec splat(real value)
    vec load(const real* source)
    vec load_part(const real* source, int count)
    void store(real* target, vec value)
    void store_part(real* target, vec value, int count)
    real lane(vec value, int index)
    vec absolute(vec value)
    vec maximum(vec left, vec right)
    vec minimum(vec left, vec right)
    vec larger_magnitude(vec largest, vec value)
    vec if_greater(vec left, vec right, vec yes, vec no)
    vec if_equal(vec left, vec right, vec yes, vec no)
    vec splat_bits(lane_integer bits)
    vec if_same_bits(vec left, vec right, vec yes, vec no)
    vec keep_first(vec value, int count)
    unsigned lanes_at_least(vec left, vec right)
    vec permute(vec value, const lane_integer* order)
    vec even_blocks(vec left, vec right, int size)
    vec odd_blocks(vec left, vec right, int size)


cdef inline Py_ssize_t divide_up(Py_ssize_t count, Py_ssize_t size) noexcept nogil:
    return (count + size - 1) // size


cdef inline Py_ssize_t whole_vectors(Py_ssize_t count) noexcept nogil:
    """Round a count of numbers up to fill its last vector."""
    return divide_up(count, LANES) * LANES


cdef inline real lane_sum(vec value) noexcept nogil:
    cdef int level
    for level in range(4):
        if (8 >> level) < LANES:
            value = even_blocks(value, value, 8 >> level) + odd_blocks(value, value, 8 >> level)
    return lane(value, 0)


cdef inline real largest_lane(vec magnitudes) noexcept nogil:
    """Reduce what `larger_magnitude` gathered."""
    cdef int level
    for level in range(4):
        if (8 >> level) < LANES:
            magnitudes = larger_magnitude(magnitudes, odd_blocks(magnitudes, magnitudes, 8 >> level))
    return lane(magnitudes, 0)


cdef inline void exchange_blocks(vec* rows, int size) noexcept nogil:
    """One step of transposing LANES vectors. Each of 1, 2, 4 and 8 must have its turn, in any order."""
    cdef vec upper
    cdef int row
    if size < LANES:
        for row in range(LANES):
            if not row & size:
                upper = rows[row]
                rows[row] = even_blocks(upper, rows[row + size], size)
                rows[row + size] = odd_blocks(upper, rows[row + size], size)

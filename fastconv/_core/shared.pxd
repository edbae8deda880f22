# What Python and the kernels must agree on. Python imports each constant from shared.pyx, as a plain int.

cpdef enum:
    CACHE_LINE = 64
    HUGE_PAGE_BYTES = 2 << 20
    MOST_THREADS = 512
    PANEL_BYTES = 256  # of output channels that are computed together
    MOST_DEPTH = 256  # longer sums are made in parts, which keeps their rounding error small
    MOST_UNCARRIED = 1 << 16  # terms of a sum whose parts are added plainly
    MOST_SPARSE_VECTORS = 64
    CLASHING_BYTES = 2048  # pixels that lie a multiple of this apart crowd the same sets of the first-level cache
    STRIP = 8  # neighbouring outputs that group vectors keep in registers
    LONG_STRIP = 16  # where there are 32 registers
    MOST_POINTS = 216  # of a Winograd tile
    MOST_REACH = 192  # of a tile, in taps
    MOST_SEGMENTS = 64
    MOST_INTERLEAVED = 8  # tiles whose outputs alternate along a row, and that are loaded and stored together

ctypedef int Method
cpdef enum:
    CHANNEL_VECTORS, PIXEL_VECTORS, GROUP_VECTORS, WINOGRAD, SCATTER

# How far the weights were prepared before the tasks start. The tasks do the rest, a cache-sized part at a time.
ctypedef int Stage
cpdef enum:
    RAW, PACKED, TRANSFORMED

ctypedef int PoolMethod
cpdef enum:
    CHANNELS, ROWS, LARGE_WINDOWS

ctypedef int Rounding  # what becomes of a filter's sum
cpdef enum:
    KEEP, TRUNCATE, SATURATE  # saturation also rounds to the nearest integer

ctypedef int Reading
cpdef enum:
    PLAIN, NAN_AS_ZERO, PRESENCE  # presence is 0 for a NaN and otherwise 1

ctypedef int Writing  # what a result does to the element that `out` holds
cpdef enum:
    REPLACE, ADD, DIVIDE

cpdef enum:
    DONE, OVERFLOWED, DECLINED

# How a filter may sum. Any may take a shortcut that provably changes nothing, as on whole numbers.
cpdef enum:
    SCIPY  # in float64, in the order of `scipy.ndimage`
    WIDE  # in float64, in any order that is the same for every window
    DIRECT  # the same, in float32 where the input and the output have no more digits
    FASTEST  # by any way, the FFT too

# What keeps large elements' rounding errors in their windows, in an FFT. A NaN or an infinity always stays there.
ctypedef int Guard
cpdef enum:
    NO_GUARD
    OUTLIERS  # at a bounded cost
    STRICT  # against any difference in size; it may leave tiles undone

ctypedef int Border
cpdef enum:
    CONSTANT, REFLECT, SYMMETRIC, EDGE, WRAP


cdef inline Py_ssize_t period_of(Py_ssize_t size, Border border) noexcept nogil:
    return size if border == WRAP else 2 * size if border == SYMMETRIC else 2 * size - 2 + (size == 1)


cdef inline Py_ssize_t source_index(Py_ssize_t position, Py_ssize_t size, Border border) noexcept nogil:
    """The element that a padded position repeats, or -1 for the constant."""
    if 0 <= position < size:
        return position
    if border == CONSTANT:
        return -1
    if border == EDGE or size == 1:
        return 0 if position < 0 else size - 1
    cdef Py_ssize_t period = period_of(size, border)
    position %= period
    position += period if position < 0 else 0
    return position if position < size else period - position - (border == SYMMETRIC)

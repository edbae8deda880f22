# Turns rows of any real dtype into keys, and back.

from fastconv._native.base.keys cimport (
    SIGN_BIT, has_bits, key, keys, load_keys, lower, splat_key, store_keys, where_above, where_negative,
)
from fastconv._native.base.simd cimport LANES, divide_up
from fastconv._native.base.tensor cimport Size
from fastconv.filters.operations cimport BOOLEAN, NAN_HIGHEST, SIGNED, UNSIGNED, Encoding


cdef bint encode_row(key* row, Size count, Encoding encoding, key infinity) noexcept nogil:
    """Change a row of scratch in place, and return whether it holds a NaN. Each becomes the same extreme key."""
    cdef keys sign = splat_key(SIGN_BIT), seen = splat_key(0), value, is_nan
    cdef keys nan = splat_key(<key>-1 if encoding == NAN_HIGHEST else 0)
    cdef Size index, vectors = divide_up(count, LANES)
    if encoding == BOOLEAN:
        # Pillow stores True as 255.
        for index in range(vectors):
            store_keys(row + index * LANES, lower(load_keys(row + index * LANES), splat_key(1)))
    elif encoding == SIGNED:
        for index in range(vectors):
            store_keys(row + index * LANES, load_keys(row + index * LANES) ^ sign)
    elif encoding != UNSIGNED and sizeof(key) > 1:
        store_keys(row + count, splat_key(0))
        for index in range(vectors):
            value = load_keys(row + index * LANES)
            is_nan = where_above(value & ~sign, splat_key(infinity))
            value ^= where_negative(value) | sign
            store_keys(row + index * LANES, (value & ~is_nan) | (nan & is_nan))
            seen |= is_nan
        return has_bits(seen)
    return False


cdef void decode_row(const key* row, key* target, Size count, Encoding encoding) noexcept nogil:
    """`count` is at least a vector, and whole vectors if `target` is `row`. The extreme keys of floats give NaN."""
    cdef keys always = splat_key(SIGN_BIT if encoding >= SIGNED else 0), value
    cdef keys if_negative = splat_key(<key>-1 if encoding > SIGNED else 0)
    cdef Size index, place
    for index in range(divide_up(count, LANES)):
        place = min(index * LANES, count - LANES)
        value = load_keys(row + place)
        store_keys(target + place, value ^ (always | (if_negative & ~where_negative(value))))

from libc.stdint cimport uint8_t, uint64_t


cdef extern from "keys.h" nogil:
    # Cython is told that these are plain numbers, so it emits arithmetic unchanged.
    ctypedef unsigned long long key
    ctypedef unsigned long long keys
    ctypedef unsigned short byte_pairs  # a cast from `keys` keeps the bits
    const key SIGN_BIT

    keys splat_key(key value)
    keys load_keys(const key* source)
    void store_keys(key* target, keys value)
    keys where_negative(keys value)
    keys where_above(keys left, keys right)
    unsigned sum_of_pairs(byte_pairs value)
    bint has_bits(keys value)
    keys lower(keys left, keys right)
    keys higher(keys left, keys right)
    uint64_t flag_bits(const uint8_t* flags)
    int count_bits(uint64_t bits)
    int place_of_bit(uint64_t bits, int below)

/* Keys: unsigned integers of `real`'s size, whose order is that of the numbers that they stand for. */
#ifndef FASTCONV_KEYS_H
#define FASTCONV_KEYS_H

#include "simd.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

#if REAL_BYTES == 1
#define FOR_KEYS(before, after) before##8##after
#elif REAL_BYTES == 2
#define FOR_KEYS(before, after) before##16##after
#elif REAL_BYTES == 4
#define FOR_KEYS(before, after) before##32##after
#else
#define FOR_KEYS(before, after) before##64##after
#endif

typedef FOR_KEYS(uint, _t) __attribute__((may_alias)) key;
typedef FOR_KEYS(uint, _t) keys __attribute__((vector_size(VECTOR_BYTES), aligned(REAL_BYTES), may_alias));
#define SIGN_BIT ((key)((key)1 << (8 * REAL_BYTES - 1)))

PRIMITIVE keys splat_key(key value) { return value + (keys){0}; }
PRIMITIVE keys load_keys(const key *source) { return *(const keys *)source; }
PRIMITIVE void store_keys(key *target, keys value) { *(keys *)target = value; }
/* These two give all ones or zero in each lane. They count the lanes as signed. */
PRIMITIVE keys where_negative(keys value) { return (keys)((ivec)value < 0); }
PRIMITIVE keys where_above(keys left, keys right) { return (keys)((ivec)left > (ivec)right); }

typedef uint16_t byte_pairs __attribute__((vector_size(VECTOR_BYTES)));
typedef uint64_t key_words __attribute__((vector_size(VECTOR_BYTES)));

/* The sum must fit a lane. */
PRIMITIVE unsigned sum_of_pairs(byte_pairs value) {
    uint64_t sums = 0;
#if defined(__AVX512F__)
    sums = _mm512_reduce_add_epi64((__m512i)value);
#else
    for (int i = 0; i < VECTOR_BYTES / 8; i++) sums += ((key_words)value)[i];
#endif
    return sums * 0x0001000100010001 >> 48;
}

PRIMITIVE int has_bits(keys value) {
    uint64_t bits = 0;
    for (int i = 0; i < VECTOR_BYTES / 8; i++) bits |= ((key_words)value)[i];
    return bits != 0;
}

#if defined(__AVX512F__)
#define PICK(name, left, right) FOR_KEYS(_mm512_##name##_epu, )((__m512i)left, (__m512i)right)
#elif defined(__AVX2__) && REAL_BYTES < 8
#define PICK(name, left, right) FOR_KEYS(_mm256_##name##_epu, )((__m256i)left, (__m256i)right)
#elif defined(__SSE2__) && REAL_BYTES == 1
#define PICK(name, left, right) _mm_##name##_epu8((__m128i)left, (__m128i)right)
#elif defined(__aarch64__) && REAL_BYTES < 8
typedef __typeof__(FOR_KEYS(vdupq_n_u, )(0)) neon_keys;
#define PICK(name, left, right) FOR_KEYS(v##name##q_u, )((neon_keys)left, (neon_keys)right)
#endif

#ifdef PICK
PRIMITIVE keys lower(keys left, keys right) { return (keys)PICK(min, left, right); }
PRIMITIVE keys higher(keys left, keys right) { return (keys)PICK(max, left, right); }
#else
PRIMITIVE keys excess(keys left, keys right) {
#if defined(__SSE2__) && REAL_BYTES == 2
    return (keys)_mm_subs_epu16((__m128i)left, (__m128i)right);
#else
    return (left - right) & (keys)(left > right);
#endif
}
PRIMITIVE keys lower(keys left, keys right) { return left - excess(left, right); }
PRIMITIVE keys higher(keys left, keys right) { return right + excess(left, right); }
#endif

/* Bit i is set where byte i of these 64 is 255. The others must be 0. */
PRIMITIVE uint64_t flag_bits(const uint8_t *flags) {
    uint64_t bits = 0;
#if defined(__AVX512F__)
    bits = _mm512_movepi8_mask(_mm512_loadu_si512(flags));
#elif defined(__SSE2__)
    for (int i = 0; i < 64; i += 16) bits |= (uint64_t)_mm_movemask_epi8(_mm_loadu_si128((const __m128i *)(flags + i))) << i;
#else
    for (int i = 0; i < 64; i += 8) {
        uint64_t word;
        __builtin_memcpy(&word, flags + i, 8);
        bits |= (word & 0x8040201008040201) * 0x0101010101010101 >> 56 << i;
    }
#endif
    return bits;
}

#define count_bits __builtin_popcountll

/* The place of the set bit that has so many set bits below it. */
PRIMITIVE int place_of_bit(uint64_t bits, int below) {
#if defined(__AVX512F__) /* some CPUs with only AVX2 take hundreds of cycles for this instruction */
    bits = _pdep_u64((uint64_t)1 << below, bits);
#else
    while (below--) bits &= bits - 1;
#endif
    return __builtin_ctzll(bits);
}

#endif

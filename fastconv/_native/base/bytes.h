/* Vectors of floats to and from the bytes of quantised tensors, and vectors of those bytes. Only for float32.
   A `count` is from 1 to a whole vector, and no memory past it is touched. `widen_bytes` gives 32-bit integers. */
#ifndef FASTCONV_BYTES_H
#define FASTCONV_BYTES_H

#include <string.h>

#include "floats.h"
#include "narrow.h"

typedef uint8_t bytes_vec __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));

/* Adding it leaves a number below 2^22 rounded to a whole one, in the low bits of the sum. */
#define ROUNDER 0x1.8p23f

#if VECTOR_BYTES == 64
#define FIRST_BYTES(count) (~0ull >> (64 - (count)))
PRIMITIVE bytes_vec load_byte_vector(const uint8_t *source, int count) {
    return (bytes_vec)_mm512_maskz_loadu_epi8(FIRST_BYTES(count), source);
}
PRIMITIVE void store_byte_vector(uint8_t *target, bytes_vec value, int count) {
    _mm512_mask_storeu_epi8(target, FIRST_BYTES(count), (__m512i)value);
}
PRIMITIVE vec widen_bytes(const uint8_t *source, int count) {
    int is_whole = __builtin_constant_p(count) && count == LANES;
    return (vec)_mm512_cvtepu8_epi32(is_whole ? LOAD_QUARTER(source) : _mm_maskz_loadu_epi8(FIRST_BYTES(count), source));
}
PRIMITIVE void store_low_bytes(uint8_t *target, unsigned_vec value, int count) {
    __m128i bytes = _mm512_cvtepi32_epi8((__m512i)value);
    if (__builtin_constant_p(count) && count == LANES) _mm_storeu_si128((__m128i *)target, bytes);
    else _mm_mask_storeu_epi8(target, FIRST_BYTES(count), bytes);
}
#else
PRIMITIVE bytes_vec load_byte_vector(const uint8_t *source, int count) {
    if (count == VECTOR_BYTES) return *(const bytes_vec *)source;
    bytes_vec value = {0};
    memcpy(&value, source, count);
    return value;
}
PRIMITIVE void store_byte_vector(uint8_t *target, bytes_vec value, int count) {
    if (count == VECTOR_BYTES) *(bytes_vec *)target = value;
    else memcpy(target, (bytes_vec[]){value}, count);
}
PRIMITIVE vec widen_bytes(const uint8_t *source, int count) {
    byte_vector bytes = {0};
    if (count == LANES) bytes = *(const byte_vector *)source;
    else for (int i = 0; i < count; i++) bytes[i] = source[i];
#if VECTOR_BYTES == 32
    return (vec)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((int64_t)bytes));
#elif defined(__SSE2__)
    return (vec)_mm_unpacklo_epi16(_mm_unpacklo_epi8(_mm_cvtsi32_si128((int32_t)bytes), (__m128i){0}), (__m128i){0});
#else
    return (vec)CONVERT(CONVERT(bytes, word_vector), ivec);
#endif
}
PRIMITIVE void store_low_bytes(uint8_t *target, unsigned_vec value, int count) {
#if VECTOR_BYTES == 32
    __m256i halves = _mm256_shuffle_epi8((__m256i)value, _mm256_set1_epi32(0x0C080400));
    __m128i both = _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
    byte_vector bytes = (byte_vector)_mm_cvtsi128_si64(both);
#elif defined(__SSE2__)
    __m128i words = _mm_packs_epi32((__m128i)(value & 255), (__m128i){0});
    byte_vector bytes = (byte_vector)_mm_cvtsi128_si32(_mm_packus_epi16(words, words));
#else
    byte_vector bytes = CONVERT(value, byte_vector);
#endif
    if (count == LANES) *(byte_vector *)target = bytes;
    else for (int i = 0; i < count; i++) target[i] = bytes[i];
}
#endif

PRIMITIVE vec load_byte_lanes(const uint8_t *source, int count) { return CONVERT((ivec)widen_bytes(source, count), vec); }

/* Rounds, ties to even, and then adds the zero point. The sums must fit in a byte. */
PRIMITIVE void store_steps(uint8_t *target, vec steps, unsigned zero_point, int count) {
    store_low_bytes(target, (unsigned_vec)(steps + ROUNDER) + zero_point, count);
}

/* The same for TILE_VECTORS whole vectors, which it clamps between two counts of steps. */
PRIMITIVE void store_clamped_steps(uint8_t *target, const vec *steps, real lowest, real highest, unsigned zero_point) {
#if VECTOR_BYTES > 16
    /* Packing saturates, and works on each 16 bytes apart. What is too large to convert would count as negative. */
    typedef long long bits __attribute__((vector_size(VECTOR_BYTES)));
#define WHOLE(vector) WIDE(cvtps_epi32)(minimum(splat(highest), steps[vector]))
#define PACKED(first) WIDE(adds_epi16)(WIDE(packs_epi32)(WHOLE(first), WHOLE(first + 1)), WIDE(set1_epi16)(zero_point))
    bits bytes = WIDE(packus_epi16)(PACKED(0), PACKED(TILE_VECTORS - 2));
    bytes = WIDE(max_epu8)(bytes, WIDE(set1_epi8)((int)lowest + zero_point));
#if VECTOR_BYTES == 64
    _mm512_storeu_si512(target, _mm512_permutexvar_epi32((bits)(LANE_NUMBERS % 4 * 4 + LANE_NUMBERS / 4), bytes));
#else
    _mm_storeu_si128((__m128i *)target, _mm_unpacklo_epi32(_mm256_castsi256_si128(bytes), _mm256_extracti128_si256(bytes, 1)));
#endif
#else
    for (int vector = 0; vector < TILE_VECTORS; vector++)
        store_steps(target + vector * LANES, minimum(maximum(steps[vector], splat(lowest)), splat(highest)), zero_point, LANES);
#endif
}

/* On lanes whose bits are 32-bit integers. */
PRIMITIVE vec less_multiple(vec sums, vec terms, unsigned factor) {
    return (vec)((unsigned_vec)sums - (unsigned_vec)terms * factor);
}
PRIMITIVE vec integer_sum(vec left, vec right) { return (vec)((unsigned_vec)left + (unsigned_vec)right); }

PRIMITIVE bytes_vec zero_bytes(void) { return (bytes_vec){0}; }
PRIMITIVE bytes_vec larger_bytes(bytes_vec left, bytes_vec right) {
#if defined(__SSE2__)
    typedef long long bits __attribute__((vector_size(VECTOR_BYTES)));
    return (bytes_vec)WIDE(max_epu8)((bits)left, (bits)right);
#else
    bytes_vec is_larger = (bytes_vec)(left > right);
    return (left & is_larger) | (right & ~is_larger);
#endif
}

/* `table` has 256 bytes. */
PRIMITIVE void look_up(const uint8_t *table, const uint8_t *source, uint8_t *target, int count) {
#if VECTOR_BYTES == 64
    /* A permutation finds a pair of entries among 64 pairs. The highest and the lowest bit of an index do the rest. */
    __m512i indices = (__m512i)load_byte_vector(source, count), found[2];
#define PAIRS_FROM(half) _mm512_permutex2var_epi16( \
    _mm512_loadu_si512(table + 128 * half), places, _mm512_loadu_si512(table + 128 * half + 64))
#define HAS_BIT(bit) _mm512_test_epi16_mask(indices, _mm512_set1_epi16((int16_t)(1 << (bit))))
    for (int odd = 0; odd < 2; odd++) {
        __m512i places = _mm512_srli_epi16(indices, 8 * odd + 1);
        found[odd] = _mm512_mask_blend_epi16(HAS_BIT(8 * odd + 7), PAIRS_FROM(0), PAIRS_FROM(1));
    }
    found[0] = _mm512_mask_srli_epi16(found[0], HAS_BIT(0), found[0], 8);
    found[1] = _mm512_mask_slli_epi16(found[1], ~HAS_BIT(8), found[1], 8);
    store_byte_vector(target, (bytes_vec)_mm512_mask_blend_epi8(0xAAAAAAAAAAAAAAAA, found[0], found[1]), count);
#else
    for (int i = 0; i < count; i++) target[i] = table[source[i]];
#endif
}

#endif

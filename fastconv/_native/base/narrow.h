/* Vectors to and from narrower numbers. Compilers make slow code of the portable forms on x86. */
#ifndef FASTCONV_NARROW_H
#define FASTCONV_NARROW_H

#include "simd.h"

#define NARROW_VECTOR(name, type) \
    typedef type name __attribute__((vector_size(LANES * sizeof(type)), aligned(1), may_alias))
NARROW_VECTOR(byte_vector, uint8_t);
NARROW_VECTOR(word_vector, uint16_t);
NARROW_VECTOR(float_vector, float);
typedef long long raw_vector __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));
#define CONVERT __builtin_convertvector

#if defined(__AVX512F__)
#define LOAD_QUARTER(source) _mm_loadu_si128((const __m128i *)(source))
#define LOAD_HALF(source) _mm256_loadu_si256((const __m256i *)(source))
#elif defined(__AVX2__)
#define LOAD_QUARTER(source) _mm_loadl_epi64((const __m128i *)(source))
#define LOAD_HALF(source) _mm_loadu_si128((const __m128i *)(source))
#endif

PRIMITIVE vec load_bytes(const uint8_t *source) {
#if defined(__AVX2__) && REAL_BYTES == 2
    return (vec)WIDE(cvtepu8_epi16)(LOAD_HALF(source));
#elif defined(__AVX2__) && REAL_BYTES == 4
    return CONVERT((ivec)WIDE(cvtepu8_epi32)(LOAD_QUARTER(source)), vec);
#else
    return CONVERT(CONVERT(CONVERT(*(const byte_vector *)source, word_vector), ivec), vec);
#endif
}

PRIMITIVE vec load_words(const uint16_t *source) {
#if defined(__AVX2__) && REAL_BYTES == 4
    return CONVERT((ivec)WIDE(cvtepu16_epi32)(LOAD_HALF(source)), vec);
#else
    return CONVERT(CONVERT(*(const word_vector *)source, ivec), vec);
#endif
}

PRIMITIVE vec widen_floats(float_vector value) {
#if defined(__AVX2__) && REAL_BYTES == 8
    return WIDE(cvtps_pd)(value);
#else
    return CONVERT(value, vec);
#endif
}
PRIMITIVE vec load_floats(const float *source) { return widen_floats(*(const float_vector *)source); }
PRIMITIVE void store_floats(float *target, vec value) { *(float_vector *)target = CONVERT(value, float_vector); }
PRIMITIVE vec nearest_floats(vec value) { return widen_floats(CONVERT(value, float_vector)); }

/* `left + right + weight * centre` in float64, and then rounded to `real`. */
PRIMITIVE vec wide_sum(vec left, vec right, vec weight, vec centre) {
#if REAL_BYTES == 4
    typedef double wide __attribute__((vector_size(2 * VECTOR_BYTES)));
    return CONVERT(CONVERT(left, wide) + CONVERT(right, wide) + CONVERT(weight, wide) * CONVERT(centre, wide), vec);
#else
    return left + right + rounded(weight * centre);
#endif
}

/* The nearest integers from 0 to `highest`, ties to even. Integer lanes count as signed. No lane may be NaN. */
PRIMITIVE ivec saturated(vec value, lane_integer highest) {
#if REAL_BYTES == 2
    ivec whole = (ivec)value & (ivec)((ivec)value > 0);
    return (whole | (ivec)(whole > highest)) & highest;
#else
    vec no_fractions = splat(REAL_BYTES == 4 ? 0x1p23 : 0x1p52);
    return (ivec)(minimum(maximum(value, splat(0)), splat(highest)) + no_fractions) & highest;
#endif
}

/* Packing interleaves the two vectors, 64 bits at a time. */
#if VECTOR_BYTES == 64
PRIMITIVE raw_vector in_order(raw_vector packed) {
    return _mm512_permutexvar_epi64((raw_vector){0, 2, 4, 6, 1, 3, 5, 7}, packed);
}
#elif VECTOR_BYTES == 32
PRIMITIVE raw_vector in_order(raw_vector packed) { return _mm256_permute4x64_epi64(packed, 0xD8); }
#endif

/* `store_bytes` and `store_words` store both vectors as `saturated` does. */
#if defined(__AVX2__) && REAL_BYTES == 4
PRIMITIVE raw_vector rounded_below(vec value, real highest) {
    return WIDE(cvtps_epi32)(minimum(value, splat(highest)));
}
PRIMITIVE raw_vector as_words(vec first, vec second, real highest) {
    return in_order(WIDE(packus_epi32)(rounded_below(first, highest), rounded_below(second, highest)));
}
PRIMITIVE void store_bytes(uint8_t *target, vec first, vec second) {
#if VECTOR_BYTES == 64
    _mm256_storeu_si256((__m256i *)target, _mm512_cvtepi16_epi8(as_words(first, second, 255)));
#else
    __m256i words = _mm256_packs_epi32(rounded_below(first, 255), rounded_below(second, 255));
    __m128i bytes = _mm_packus_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
    _mm_storeu_si128((__m128i *)target, _mm_shuffle_epi32(bytes, 0xD8));
#endif
}
PRIMITIVE void store_words(uint16_t *target, vec first, vec second) {
    *(raw_vector *)target = as_words(first, second, 65535);
}
#else
PRIMITIVE void store_bytes(uint8_t *target, vec first, vec second) {
#if defined(__AVX2__) && REAL_BYTES == 2
    *(raw_vector *)target = in_order(WIDE(packus_epi16)((raw_vector)first, (raw_vector)second));
#else
    ivec whole[2] = {saturated(first, 255), saturated(second, 255)};
    for (int i = 0; i < 2 * LANES; i++) target[i] = ((const lane_integer *)whole)[i];
#endif
}
PRIMITIVE void store_words(uint16_t *target, vec first, vec second) {
    *(word_vector *)target = CONVERT(saturated(first, (lane_integer)65535), word_vector);
    *(word_vector *)(target + LANES) = CONVERT(saturated(second, (lane_integer)65535), word_vector);
}
#endif

/* How integer lanes divide by a constant and round: see `_division` in filters/_factors.py. */
typedef struct {
    int16_t lowest;
    uint16_t parity, half, multiplier, shift;
} Division;

PRIMITIVE vec divided(vec sum, const Division *by) {
#if REAL_BYTES == 2 && defined(__SSE2__)
    sum = (vec)WIDE(max_epi16)((raw_vector)sum, (raw_vector)splat(by->lowest));
    sum += splat(by->half) + (vec)((sum & by->parity) == 0);
    return (vec)WIDE(mulhi_epu16)((raw_vector)sum, (raw_vector)splat(by->multiplier)) >> by->shift;
#elif REAL_BYTES == 2
    typedef uint32_t products __attribute__((vector_size(2 * VECTOR_BYTES)));
    sum = blend((ivec)((ivec)sum > by->lowest), sum, splat(by->lowest));
    sum += splat(by->half) + (vec)((sum & by->parity) == 0);
    return CONVERT(CONVERT(sum, products) * by->multiplier >> 16, vec) >> by->shift;
#else
    return sum;
#endif
}

#endif

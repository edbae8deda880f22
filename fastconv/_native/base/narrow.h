/* Vectors to and from narrower numbers. Compilers make slow code of the portable forms on x86. */
#ifndef FASTCONV_NARROW_H
#define FASTCONV_NARROW_H

#include "simd.h"

#define NARROW_VECTOR(name, type) \
    typedef type name __attribute__((vector_size(LANES * sizeof(type)), aligned(1), may_alias))
NARROW_VECTOR(byte_vector, uint8_t);
NARROW_VECTOR(word_vector, uint16_t);
NARROW_VECTOR(float_vector, float);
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

/* These two store both vectors as `saturated` does. */
#if X86_FLOAT_BYTES == 32 && REAL_BYTES == 4
PRIMITIVE __m256i rounded_below(vec value, real highest) { return _mm256_cvtps_epi32(minimum(value, splat(highest))); }
PRIMITIVE void store_bytes(uint8_t *target, vec first, vec second) {
    __m256i words = _mm256_packs_epi32(rounded_below(first, 255), rounded_below(second, 255));
    __m128i bytes = _mm_packus_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
    _mm_storeu_si128((__m128i *)target, _mm_shuffle_epi32(bytes, 0xD8));
}
PRIMITIVE void store_words(uint16_t *target, vec first, vec second) {
    __m256i words = _mm256_packus_epi32(rounded_below(first, 65535), rounded_below(second, 65535));
    _mm256_storeu_si256((__m256i *)target, _mm256_permute4x64_epi64(words, 0xD8));
}
#else
PRIMITIVE void store_bytes(uint8_t *target, vec first, vec second) {
#if VECTOR_BYTES == 32 && REAL_BYTES == 2
    __m256i bytes = _mm256_packus_epi16((__m256i)first, (__m256i)second);
    _mm256_storeu_si256((__m256i *)target, _mm256_permute4x64_epi64(bytes, 0xD8));
#elif VECTOR_BYTES == 64
    *(byte_vector *)target = CONVERT(saturated(first, 255), byte_vector);
    *(byte_vector *)(target + LANES) = CONVERT(saturated(second, 255), byte_vector);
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
    typedef long long bits __attribute__((vector_size(VECTOR_BYTES)));
    sum = (vec)WIDE(max_epi16)((bits)sum, (bits)splat(by->lowest));
    sum += splat(by->half) + (vec)((sum & by->parity) == 0);
    return (vec)WIDE(mulhi_epu16)((bits)sum, (bits)splat(by->multiplier)) >> by->shift;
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

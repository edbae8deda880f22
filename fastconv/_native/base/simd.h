/* The only code that knows the instruction set. The build defines REAL_BYTES as 4 or 8, or as 1 or 2 for
   unsigned integers that wrap around. */
#ifndef FASTCONV_SIMD_H
#define FASTCONV_SIMD_H

#include <stdint.h>

#define PRIMITIVE static inline __attribute__((always_inline))

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#define TILE_VECTORS 4
#define WIDE(name) _mm512_##name
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#define TILE_VECTORS 2
#define WIDE(name) _mm256_##name
#elif defined(__aarch64__)
#define VECTOR_BYTES 16
#define TILE_VECTORS 4
#else
#define VECTOR_BYTES 16
#define TILE_VECTORS 2
#define WIDE(name) _mm_##name
#endif
#define TILE_ROWS 6
#define LANES (VECTOR_BYTES / REAL_BYTES)

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#if REAL_BYTES == 1
typedef uint8_t real;
typedef int8_t lane_integer;
#elif REAL_BYTES == 2
typedef uint16_t real;
typedef int16_t lane_integer;
#elif REAL_BYTES == 4
typedef float real;
typedef int32_t lane_integer;
#define INTRINSIC(name) WIDE(name##_ps)
#else
typedef double real;
typedef int64_t lane_integer;
#define INTRINSIC(name) WIDE(name##_pd)
#endif

/* Integer lanes take the portable form of each primitive below. */
#if REAL_BYTES > 2 && defined(__SSE2__)
#define X86_FLOAT_BYTES VECTOR_BYTES
#endif

typedef real vec __attribute__((vector_size(VECTOR_BYTES), aligned(REAL_BYTES), may_alias));
typedef lane_integer ivec __attribute__((vector_size(VECTOR_BYTES), aligned(REAL_BYTES), may_alias));

#define EACH_2(f, x, i) f(x, i), f(x, i + 1)
#define EACH_4(f, x, i) EACH_2(f, x, i), EACH_2(f, x, i + 2)
#define EACH_8(f, x, i) EACH_4(f, x, i), EACH_4(f, x, i + 4)
#define EACH_32(f, x, i) EACH_8(f, x, i), EACH_8(f, x, i + 8), EACH_8(f, x, i + 16), EACH_8(f, x, i + 24)
#if LANES == 64
#define EACH_LANE(f, x) EACH_32(f, x, 0), EACH_32(f, x, 32)
#elif LANES == 32
#define EACH_LANE(f, x) EACH_32(f, x, 0)
#elif LANES == 16
#define EACH_LANE(f, x) EACH_8(f, x, 0), EACH_8(f, x, 8)
#elif LANES == 8
#define EACH_LANE(f, x) EACH_8(f, x, 0)
#elif LANES == 4
#define EACH_LANE(f, x) EACH_4(f, x, 0)
#else
#define EACH_LANE(f, x) EACH_2(f, x, 0)
#endif
#define LANE_NUMBER(unused, i) (i)
#define LANE_NUMBERS ((ivec){EACH_LANE(LANE_NUMBER, 0)})

#define prefetch(address) __builtin_prefetch(address, 0, 3)
#define prefetch_far(address) __builtin_prefetch(address, 0, 2)

/* Hides where a pointer came from, or the compiler would keep each one of an unrolled run in a variable of its own. */
PRIMITIVE void *opaque(const void *pointer) {
    __asm__("" : "+r"(pointer));
    return (void *)pointer;
}

/* Keeps a product from being fused with the addition that follows it. */
PRIMITIVE vec rounded(vec product) {
#if defined(__x86_64__)
    __asm__("" : "+v"(product));
#elif defined(__aarch64__)
    __asm__("" : "+w"(product));
#else
    __asm__("" : "+m"(product));
#endif
    return product;
}

PRIMITIVE vec splat(real value) { return value - (vec){0}; }
PRIMITIVE vec load(const real *source) { return *(const vec *)source; }
PRIMITIVE void store(real *target, vec value) { *(vec *)target = value; }
PRIMITIVE real lane(vec value, int index) { return value[index]; }
PRIMITIVE vec absolute(vec value) { return (vec)((ivec)value & ~(ivec)splat(-0.0)); }

PRIMITIVE vec splat_bits(lane_integer bits) { return (vec)(bits + (ivec){0}); }

#if X86_FLOAT_BYTES == 64
#if REAL_BYTES == 4
#define COMPARE _mm512_cmp_ps_mask
#define SAME_BITS _mm512_cmpeq_epi32_mask
#else
#define COMPARE _mm512_cmp_pd_mask
#define SAME_BITS _mm512_cmpeq_epi64_mask
#endif
#define BLEND INTRINSIC(mask_blend)
PRIMITIVE vec if_greater(vec left, vec right, vec yes, vec no) { return BLEND(COMPARE(left, right, _CMP_GT_OQ), no, yes); }
PRIMITIVE vec if_equal(vec left, vec right, vec yes, vec no) { return BLEND(COMPARE(left, right, _CMP_EQ_OQ), no, yes); }
PRIMITIVE vec if_same_bits(vec left, vec right, vec yes, vec no) {
    return BLEND(SAME_BITS((__m512i)left, (__m512i)right), no, yes);
}
#else
PRIMITIVE vec blend(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }
PRIMITIVE vec if_greater(vec left, vec right, vec yes, vec no) { return blend((ivec)(left > right), yes, no); }
PRIMITIVE vec if_equal(vec left, vec right, vec yes, vec no) { return blend((ivec)(left == right), yes, no); }
PRIMITIVE vec if_same_bits(vec left, vec right, vec yes, vec no) { return blend((ivec)left == (ivec)right, yes, no); }
#endif
PRIMITIVE vec keep_first(vec value, int count) { return (vec)((ivec)value & (ivec)(LANE_NUMBERS < (lane_integer)count)); }

/* Both give `right` where either is NaN. */
#if X86_FLOAT_BYTES
PRIMITIVE vec maximum(vec left, vec right) { return INTRINSIC(max)(left, right); }
PRIMITIVE vec minimum(vec left, vec right) { return INTRINSIC(min)(left, right); }
#else
PRIMITIVE vec maximum(vec left, vec right) { return if_greater(left, right, left, right); }
PRIMITIVE vec minimum(vec left, vec right) { return if_greater(right, left, left, right); }
#endif

/* `largest` must not be negative. A NaN in `value` is passed over. */
PRIMITIVE vec larger_magnitude(vec largest, vec value) {
#if X86_FLOAT_BYTES == 64
    return INTRINSIC(range)(largest, value, 0xB);
#else
    return maximum(absolute(value), largest);
#endif
}

/* Bit i is set where lane i of `left` is at least that of `right`. */
PRIMITIVE unsigned lanes_at_least(vec left, vec right) {
#if X86_FLOAT_BYTES == 64
    return COMPARE(left, right, _CMP_GE_OQ);
#elif X86_FLOAT_BYTES
    return INTRINSIC(movemask)((vec)(left >= right));
#else
    unsigned bits = 0;
    for (int i = 0; i < LANES; i++) bits |= (unsigned)(left[i] >= right[i]) << i;
    return bits;
#endif
}

#if X86_FLOAT_BYTES == 64
#define load_lanes(source, count) INTRINSIC(maskz_loadu)((1u << count) - 1, source)
#define store_lanes(target, value, count) INTRINSIC(mask_storeu)(target, (1u << count) - 1, value)
#elif X86_FLOAT_BYTES == 32
#define load_lanes(source, count) INTRINSIC(maskload)(source, (__m256i)(LANE_NUMBERS < count))
#define store_lanes(target, value, count) INTRINSIC(maskstore)(target, (__m256i)(LANE_NUMBERS < count), value)
#else
static __attribute__((noinline, cold)) vec load_lanes(const real *source, int count) {
    vec value = {0};
    for (int i = 0; i < count; i++) value[i] = source[i];
    return value;
}
static __attribute__((noinline, cold)) void store_lanes(real *target, vec value, int count) {
    for (int i = 0; i < count; i++) target[i] = value[i];
}
#endif

/* These touch only the first `count` lanes of memory, 0 to LANES. The other lanes load as zero.
   With AVX2, a masked load takes the turn of a multiplication, and a masked store is slower than a branch. */
#define IS_CONSTANT(count, value) (__builtin_constant_p(count) && count == value)
PRIMITIVE vec load_part(const real *source, int count) {
    if (IS_CONSTANT(count, 1)) return (vec){*source};
#if X86_FLOAT_BYTES >= 32
    if (IS_CONSTANT(count, LANES)) return load(source);
#else
    if (count == LANES) return load(source);
#endif
    return load_lanes(source, count);
}
PRIMITIVE void store_part(real *target, vec value, int count) {
    if (IS_CONSTANT(count, 1)) *target = value[0];
#if X86_FLOAT_BYTES != 64
    else if (count == LANES) store(target, value);
#endif
    else store_lanes(target, value, count);
}

#if defined(__clang__)
#define SHUFFLE(left, right, ...) __builtin_shufflevector(left, right, __VA_ARGS__)
PRIMITIVE vec permute(vec value, const lane_integer *order) {
    vec result;
    for (int i = 0; i < LANES; i++) result[i] = value[(*(const ivec *)order)[i]];
    return result;
}
#else
#define SHUFFLE(left, right, ...) __builtin_shuffle(left, right, (ivec){__VA_ARGS__})
PRIMITIVE vec permute(vec value, const lane_integer *order) { return __builtin_shuffle(value, *(const ivec *)order); }
#endif

/* Cut both vectors into blocks of `size` lanes, a constant power of two, and interleave the even or the odd blocks. */
#define EVEN_BLOCKS(size, i) ((i) & (size) ? LANES + (i) - (size) : (i))
#define ODD_BLOCKS(size, i) ((i) & (size) ? LANES + (i) : (i) + (size))
#define BY_SIZE(pick) \
    (size == 1 ? SHUFFLE(left, right, EACH_LANE(pick, 1)) : size == 2 ? SHUFFLE(left, right, EACH_LANE(pick, 2 % LANES)) \
     : size == 4 ? SHUFFLE(left, right, EACH_LANE(pick, 4 % LANES)) : SHUFFLE(left, right, EACH_LANE(pick, 8 % LANES)))
PRIMITIVE vec even_blocks(vec left, vec right, int size) { return BY_SIZE(EVEN_BLOCKS); }
PRIMITIVE vec odd_blocks(vec left, vec right, int size) { return BY_SIZE(ODD_BLOCKS); }

#endif

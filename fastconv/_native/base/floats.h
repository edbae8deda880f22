/* The primitives under functions.pxd: the fields of a floating-point number, square roots and polynomials. */
#ifndef FASTCONV_FLOATS_H
#define FASTCONV_FLOATS_H

#include "simd.h"

#if REAL_BYTES == 4
#define FRACTION_BITS 23
#define EXPONENT_BIAS 127
typedef uint32_t unsigned_vec __attribute__((vector_size(VECTOR_BYTES)));
#else
#define FRACTION_BITS 52
#define EXPONENT_BIAS 1023
typedef uint64_t unsigned_vec __attribute__((vector_size(VECTOR_BYTES)));
#endif

/* On x86, GCC leaves instructions in the order of the source unless it is told otherwise. */
#if defined(__clang__)
#define interleaved_void void
#else
#define interleaved_void __attribute__((noinline, optimize("schedule-insns", "sched-pressure"))) void
#endif

PRIMITIVE vec bits_up(vec value, int count) { return (vec)((unsigned_vec)value << count); }
PRIMITIVE vec bits_down(vec value, int count) { return (vec)((unsigned_vec)value >> count); }
PRIMITIVE vec bits_and(vec left, vec right) { return (vec)((ivec)left & (ivec)right); }
PRIMITIVE vec bits_or(vec left, vec right) { return (vec)((ivec)left | (ivec)right); }
PRIMITIVE vec bits_xor(vec left, vec right) { return (vec)((ivec)left ^ (ivec)right); }

PRIMITIVE vec square_root(vec value) {
#if X86_FLOAT_BYTES
    return INTRINSIC(sqrt)(value);
#else
    for (int i = 0; i < LANES; i++) value[i] = REAL_BYTES == 4 ? __builtin_sqrtf(value[i]) : __builtin_sqrt(value[i]);
    return value;
#endif
}

PRIMITIVE vec horner(vec value, const real *coefficients, int count) {
    vec sum = splat(coefficients[count - 1]);
#pragma GCC unroll 32
    for (int power = count - 2; power >= 0; power--) sum = sum * value + splat(coefficients[power]);
    return sum;
}
#define polynomial(value, ...) horner(value, (const real[]){__VA_ARGS__}, sizeof((real[]){__VA_ARGS__}) / sizeof(real))

#endif

/* Dot products of narrow integers. Each lane of a vector is a word: several of them, or their 32-bit sum. */
#ifndef FASTCONV_DOT_H
#define FASTCONV_DOT_H

#include <string.h>

#include "floats.h"

#if X86_FLOAT_BYTES > 16 && REAL_BYTES == 4
#define MAY_HAVE_VNNI 1
#else
#define MAY_HAVE_VNNI 0
#endif
/* The instructions are written out, so that one build runs with and without VNNI. */
#if X86_FLOAT_BYTES == 64
#define VNNI(name) __asm__(#name " %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right))
#elif X86_FLOAT_BYTES == 32
#define VNNI(name) __asm__("%{vex%} " #name " %2, %1, %0" : "+x"(sums) : "x"(left), "x"(right))
#else
#define VNNI(name) __builtin_trap()
#endif

PRIMITIVE vec splat_word(const real *word) {
    lane_integer bits;
    memcpy(&bits, word, sizeof bits);
    return splat_bits(bits);
}

/* Add the products of each word's two int16. Sums wrap around. */
PRIMITIVE vec dot_pairs(vec sums, vec left, vec right) {
#if X86_FLOAT_BYTES
    typedef long long words __attribute__((vector_size(VECTOR_BYTES)));
    sums = (vec)((unsigned_vec)sums + (unsigned_vec)WIDE(madd_epi16)((words)left, (words)right));
    /* Or the compiler would put off the additions, and run out of registers. */
    return rounded(sums);
#else
    ivec low = ((ivec)bits_up(left, 16) >> 16) * ((ivec)bits_up(right, 16) >> 16);
    return (vec)((unsigned_vec)sums + (unsigned_vec)low + (unsigned_vec)(((ivec)left >> 16) * ((ivec)right >> 16)));
#endif
}

PRIMITIVE vec dot_pairs_vnni(vec sums, vec left, vec right) {
    VNNI(vpdpwssd);
    return sums;
}

/* Add the products of each word's four bytes, which are unsigned on the left and signed on the right. */
PRIMITIVE vec dot_quads_vnni(vec sums, vec left, vec right) {
    VNNI(vpdpbusd);
    return sums;
}

PRIMITIVE vec from_integers(vec sums) { return __builtin_convertvector((ivec)sums, vec); }

/* Round to int16. After the addition, the last bits of a float are its whole part. */
PRIMITIVE vec round_pairs(vec low, vec high) {
    return bits_or(bits_and(low + splat(0x1.8p23), splat_bits(0xFFFF)), bits_up(high + splat(0x1.8p23), 16));
}

#endif

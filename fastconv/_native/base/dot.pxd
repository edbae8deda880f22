from fastconv._native.base.simd cimport real, vec


cdef extern from "dot.h" nogil:
    enum:
        MAY_HAVE_VNNI

    vec splat_word(const real* word)
    vec dot_pairs(vec sums, vec left, vec right)
    vec dot_pairs_vnni(vec sums, vec left, vec right)
    vec dot_quads_vnni(vec sums, vec left, vec right)
    vec from_integers(vec sums)
    vec round_pairs(vec low, vec high)

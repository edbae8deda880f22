# Subtracts one dense array from another, for top-hats and gradients, and notices a difference that does not fit.

from libc.string cimport memcpy

from fastconv._core.parallel cimport Worker
from fastconv._native.base.keys cimport (
    has_bits, higher, key, keys, load_keys, lower, splat_key, store_keys, where_negative,
)
from fastconv._native.base.simd cimport LANES, vec
from fastconv._native.base.tensor cimport Size
from fastconv.filters.operations cimport BOOLEAN, SIGNED, UNSIGNED, Encoding

cdef enum:
    SUBTRACTED_BYTES = 64 << 10  # in a task

ctypedef struct DifferenceJob:
    const key* left
    const key* right
    key* out
    Size count
    Encoding encoding
    bint* overflows


cdef inline keys difference(keys left, keys right, Encoding encoding, keys* misfits) noexcept nogil:
    if encoding == BOOLEAN:
        return lower(left, splat_key(1)) ^ lower(right, splat_key(1))
    if encoding == UNSIGNED:
        misfits[0] |= higher(left, right) ^ left
    elif encoding == SIGNED:
        misfits[0] |= where_negative((left ^ right) & (left ^ (left - right)))
    else:
        return <keys>(<vec>left - <vec>right)
    return left - right


cdef void difference_task(const void* shared, Size index, Worker* worker) noexcept nogil:
    cdef DifferenceJob job = (<const DifferenceJob*>shared)[0]
    cdef Size share = SUBTRACTED_BYTES // sizeof(key), place = index * share, stop = min(place + share, job.count)
    cdef keys misfits = splat_key(0), left = misfits, right = misfits, found
    while place + LANES <= stop:
        found = difference(load_keys(job.left + place), load_keys(job.right + place), job.encoding, &misfits)
        store_keys(job.out + place, found)
        place += LANES
    memcpy(&left, job.left + place, (stop - place) * sizeof(key))
    memcpy(&right, job.right + place, (stop - place) * sizeof(key))
    left = difference(left, right, job.encoding, &misfits)
    memcpy(job.out + place, &left, (stop - place) * sizeof(key))
    if has_bits(misfits):
        job.overflows[0] = True

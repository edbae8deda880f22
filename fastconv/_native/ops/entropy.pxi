# Cross entropy of rows of logits, and its gradient, in one pass.

from libc.math cimport INFINITY, exp, log

from fastconv._core.parallel cimport Worker
from fastconv._native.base.simd cimport real
from fastconv._native.base.tensor cimport Size

ctypedef struct Entropy:
    const real* logits
    const long long* labels  # a negative one is ignored; NULL with `shares`
    const real* shares
    const real* weights
    real* gradient
    double* losses  # of each task
    Size rows
    Size classes
    Size tasks
    double smoothing
    double scale


cdef double pairwise_sum(const double* terms, Size count) noexcept nogil:
    cdef double total = 0
    cdef Size index
    if count > 128:
        return pairwise_sum(terms, count // 2) + pairwise_sum(terms + count // 2, count - count // 2)
    for index in range(count):
        total += terms[index]
    return total


cdef double row_entropy(const Entropy* job, Size row, double* powers) noexcept nogil:
    cdef const real* logits = job.logits + row * job.classes
    cdef real* gradient = job.gradient + row * job.classes
    cdef double largest = -INFINITY, total, mass, share, log_total
    cdef double* shares = powers + job.classes
    cdef Size index
    if job.labels and job.labels[row] < 0:
        for index in range(job.classes):
            gradient[index] = 0
        return 0
    for index in range(job.classes):
        largest = max(largest, <double>logits[index])
    for index in range(job.classes):
        powers[index] = exp(logits[index] - largest)
    total = pairwise_sum(powers, job.classes)
    log_total = log(total)
    for index in range(job.classes):
        share = (index == job.labels[row]) if job.labels else job.shares[row * job.classes + index]
        shares[index] = (share * (1 - job.smoothing) + job.smoothing / job.classes) * job.weights[index]
    mass = pairwise_sum(shares, job.classes) / total
    for index in range(job.classes):
        gradient[index] = (powers[index] * mass - shares[index]) * job.scale
        # A class that is ruled out by a logit of -inf costs nothing unless the target asks for it.
        if shares[index] != 0:
            shares[index] *= log_total + (largest - logits[index])
    return pairwise_sum(shares, job.classes)


cdef void entropy_task(const void* shared, Size index, Worker* worker) noexcept nogil:
    cdef const Entropy* job = <const Entropy*>shared
    cdef double loss = 0
    cdef Size row
    for row in range(job.rows * index // job.tasks, job.rows * (index + 1) // job.tasks):
        loss += row_entropy(job, row, <double*>worker.scratch)
    job.losses[index] = loss

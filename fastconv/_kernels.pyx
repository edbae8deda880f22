from fastconv._native.simd cimport LANES, real, load, lane_sum
from fastconv._parallel cimport Worker, run_tasks
def f(const real[:] x):
    return lane_sum(load(&x[0])), LANES

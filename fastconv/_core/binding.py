"""Seeing past the pin that an OpenMP runtime puts on the thread that loads it, when asked to bind its threads."""

import contextlib
import ctypes
import os
import re
import sys
from collections.abc import Iterator

_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def _processors_of_places() -> set[int]:
    """Those to which any runtime in the process binds threads. PyTorch and scikit-learn each bring their own."""
    with open("/proc/self/maps", "rb") as maps:
        paths = set(re.findall(rb" (/.*/lib[gi]?omp5?(?:-[-\w]+)?\.so[.\d]*)$", maps.read(), re.MULTILINE))
    processors: set[int] = set()
    for runtime in (ctypes.CDLL(os.fsdecode(path)) for path in paths):
        if hasattr(runtime, "omp_get_num_places") and runtime.omp_get_proc_bind():
            for place in range(runtime.omp_get_num_places()):
                numbers = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
                runtime.omp_get_place_proc_ids(place, numbers)
                processors.update(numbers)
    return processors


@contextlib.contextmanager
def unpinned() -> Iterator[None]:
    """Let this thread use all the processors that bound threads may, and then give it back the affinity it had.

    Whatever counts cores from a pinned thread finds one: loky does, and so does a second OpenMP runtime.
    """
    if sys.platform != "linux" or not any(map(os.environ.get, _VARIABLES)):
        yield
        return
    affinity = os.sched_getaffinity(0)
    try:
        with contextlib.suppress(OSError):  # no /proc, or places that the process has lost since
            os.sched_setaffinity(0, _processors_of_places() or affinity)
        yield
    finally:
        os.sched_setaffinity(0, affinity)

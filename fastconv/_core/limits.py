"""The limit on threads that OMP_NUM_THREADS and threadpoolctl set. Without OpenMP, we keep it ourselves."""

import contextlib
import os
import re
import threading

from fastconv._core import parallel


class _OwnLimit(threading.local):
    """Like OpenMP's, it starts from the first number in the variable, and each thread changes only its own."""

    _asked = re.match(r"\s*0*([1-9]\d*)\s*(,|$)", os.environ.get("OMP_NUM_THREADS", ""))
    threads = int(_asked[1]) if _asked else parallel.allowed_processors()


_own_limit = _OwnLimit()


def _register_with_threadpoolctl() -> None:
    import threadpoolctl

    class Controller(threadpoolctl.LibController):
        user_api, internal_api = "openmp", "fastconv"
        filename_prefixes = (os.path.basename(parallel.__file__).lower(),)
        check_symbols = ("PyInit_parallel",)

        def get_num_threads(self) -> int:
            return _own_limit.threads

        def set_num_threads(self, num_threads: int) -> None:
            _own_limit.threads = max(num_threads, 1)

        def get_version(self) -> None:
            return None

    threadpoolctl.register(Controller)


thread_limit = parallel.openmp_limit if parallel.has_openmp() else lambda: _own_limit.threads
if not parallel.has_openmp():
    with contextlib.suppress(ImportError, AttributeError):  # it is optional, and before 3.2 it knows only its own list
        _register_with_threadpoolctl()

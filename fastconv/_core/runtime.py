"""Which compiled kernels run, and on how many threads."""

import contextlib
import errno
import functools
import importlib
import operator
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import numpy as np

from fastconv._core import limits, parallel, system
from fastconv._core.binding import unpinned
from fastconv._core.forking import before_fork
from fastconv._core.geometry import hashable
from fastconv._core.replay import Replays
from fastconv._core.shared import MOST_THREADS

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

FEWEST_SHARED_CYCLES = 50_000  # waking threads and waiting for them costs a good part of this
_LIMIT_AT_IMPORT = limits.thread_limit()
_forget_callbacks: list[Callable[[], None]] = []
_chosen_threads = 0


class _ThisThread(threading.local):
    threads = 0


_this_thread = _ThisThread()

system.at_fork(before=before_fork)


def instruction_sets() -> list[str]:
    """The instruction sets that this CPU supports and this build has, best first."""
    built = {folder.split("_")[0] for folder in os.listdir(os.path.join(os.path.dirname(__file__), "..", "_targets"))}
    return [name for name in parallel.instruction_sets() if name in built]


def _checked_instruction_set(name: str) -> str:
    available = instruction_sets()
    chosen = name.strip().lower() or available[0]
    if chosen not in available:
        raise ValueError(f"FASTCONV_ISA is {name!r}, but this CPU and build offer only {', '.join(available)}")
    return chosen


_instruction_set = _checked_instruction_set(os.environ.get("FASTCONV_ISA", ""))


def instruction_set() -> str:
    """The instruction set in use."""
    return _instruction_set


def use_instruction_set(name: str) -> None:
    """For tests: switch kernels. Objects that were prepared before keep theirs."""
    global _instruction_set
    _instruction_set = _checked_instruction_set(name)
    forget_plans()


def forget_plans() -> None:
    for forget in _forget_callbacks:
        forget()


def per_instruction_set(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Cache a function whose result holds compiled kernels. Results must be small: only their number is capped."""
    cached = functools.lru_cache(maxsize=1024, typed=True)(function)
    _forget_callbacks.append(cached.cache_clear)
    return cached  # type: ignore[return-value]


def planned(plan: Callable[..., _Result]) -> Callable[..., _Result]:
    """Like `per_instruction_set`, for users' arguments, which may be lists or arrays."""
    cached = per_instruction_set(lambda _types, *arguments: plan(*arguments))

    def lookup(*arguments: object) -> _Result:
        try:
            return cached(parallel.nested_types(arguments), *arguments)
        except TypeError:
            arguments = hashable(arguments)
        try:
            hash(arguments)
        except TypeError:
            return plan(*arguments)
        return cached(parallel.nested_types(arguments), *arguments)

    return lookup


def _imported(name: str) -> Any:
    """Import in the middle of a call, where a lack of memory must be a `MemoryError`."""
    try:
        return importlib.import_module(name)
    except (ImportError, OSError) as error:
        # The dynamic loader has no error number, only these words.
        if not any(words in str(error) for words in (os.strerror(errno.ENOMEM), "failed to map", "cannot map")):
            raise
        raise MemoryError(f"cannot load {name}: {error}") from error


def kernels(dtype: np.dtype, module: str) -> Any:
    """A compiled module, as built for a dtype and the instruction set in use. Each has a typed accessor."""
    return _imported(f"fastconv._targets.{_instruction_set}_{np.dtype(dtype).name}.{module}")


@functools.cache
def _default_threads(processors: int) -> int:
    """For a thread that may run on so many processors. Another may be allowed more, now or later."""
    if os.environ.get("OMP_NUM_THREADS"):
        return min(_LIMIT_AT_IMPORT, processors, MOST_THREADS)
    with unpinned():
        return min(_imported("loky").cpu_count(only_physical_cores=True), processors, MOST_THREADS)


def replayed(function: Callable[_Arguments, _Result], **roles: int) -> Callable[_Arguments, _Result]:
    """Let a function repeat its calls without Python, if it passes all its work to `note`.

    `roles` names the parameters whose arrays are not data. The plan may depend on the values of a `SETTING`, such as a
    footprint. A `TARGET` receives the result, and is returned.
    """
    positional = function.__code__.co_varnames[: function.__code__.co_argcount]
    table: dict[Any, int] = {index: roles[name] for index, name in enumerate(positional) if name in roles}
    table.update(roles)

    @functools.wraps(function)
    def wrapper(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        return _replays.call(function, arguments, keywords, table)

    return wrapper


def replayed_with(**roles: int) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    return lambda function: replayed(function, **roles)


def _checked_threads(count: int) -> int:
    if isinstance(count, bool) or not hasattr(count, "__index__") or np.ndim(count):
        raise TypeError(f"the number of threads must be an int, got {count!r}")
    if not 1 <= count <= MOST_THREADS:
        raise ValueError(f"the number of threads must be from 1 to {MOST_THREADS}, got {count}")
    return operator.index(count)


def get_num_threads() -> int:
    """Return how many threads a large call from this Python thread uses.

    The default is ``OMP_NUM_THREADS`` if it is set, and otherwise the number of physical cores within the cgroup
    quota; the CPU affinity caps both. `set_num_threads` and `threads` replace it. A threadpoolctl limit caps all three.
    """
    count = _this_thread.threads or _chosen_threads
    if not count:
        count = _default_threads(parallel.allowed_processors())
    limit = limits.thread_limit()
    if limit != _LIMIT_AT_IMPORT:
        return min(count, limit)
    return count


_replays = Replays(get_num_threads, FEWEST_SHARED_CYCLES)
_forget_callbacks.append(_replays.clear)


def set_num_threads(n: int) -> None:
    """Use `n` threads for large calls, in the whole process. Results do not depend on `n`."""
    global _chosen_threads
    _chosen_threads = _checked_threads(n)


@contextlib.contextmanager
def threads(n: int) -> Iterator[None]:
    """Use `n` threads inside a ``with`` block, for calls from this Python thread only.

    Examples
    --------
    >>> import fastconv as fc
    >>> with fc.threads(1):
    ...     fc.get_num_threads()
    1
    """
    previous = _this_thread.threads
    _this_thread.threads = _checked_threads(n)
    try:
        yield
    finally:
        _this_thread.threads = previous


def threads_for(cycles: float) -> int:
    """All the threads, if a job that takes one core about this many cycles is worth waking them for."""
    return get_num_threads() if cycles >= FEWEST_SHARED_CYCLES else 1


def config() -> dict[str, object]:
    """What `show_config` prints."""
    import importlib.metadata
    import platform

    return {
        "version": importlib.metadata.version("fastconv"),
        "instruction set": _instruction_set,
        "available instruction sets": ", ".join(instruction_sets()),
        "OpenMP": "yes" if parallel.has_openmp() else "no: this build has its own threads",
        "threads": get_num_threads(),
        "NumPy": np.__version__,
        "Python": sys.version.split()[0],
        "platform": f"{platform.system()} {platform.machine()}",
    }


def show_config() -> None:
    """Print the version, the instruction set in use, and the number of threads."""
    for name, value in config().items():
        print(f"{name}: {value}")

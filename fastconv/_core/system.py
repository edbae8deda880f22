"""What differs between Linux, macOS and Windows. Compiled code has `_native/base/platform.h` for it."""

import ctypes
import mmap
import os
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

_PR_SET_PDEATHSIG = 1
_seeking = threading.Lock()

#: Of this Python, which may be an emulated one.
IS_ARM = "(ARM64)" in sys.version if sys.platform == "win32" else os.uname().machine in ("aarch64", "arm64")


class Process(Protocol):
    def send_signal(self, number: int, /) -> None: ...


def c_library() -> ctypes.CDLL:
    """Where `memcmp` is. Outside Windows it has all the process's global symbols."""
    return ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)


def at_fork(**handlers: Callable[[], object]) -> None:
    """Like `os.register_at_fork`. Windows never forks."""
    if sys.platform != "win32":
        os.register_at_fork(**handlers)


def private_mapping(size: int) -> mmap.mmap:
    """Fresh pages that a forked child does not share."""
    if sys.platform == "win32":
        return mmap.mmap(-1, size)
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE)


def read_at(file: Any, buffer: memoryview, offset: int) -> int:
    """Fill a buffer from a place in a file, and return how many bytes there were. Several threads may call at once."""
    if sys.platform != "win32":
        return os.preadv(file.fileno(), [buffer], offset)
    with _seeking:
        file.seek(offset)
        return file.readinto(buffer)


def memory_bytes() -> int:
    """The computer's physical memory."""
    if sys.platform == "win32":
        # MEMORYSTATUSEX: its own size, then the total.
        status = (ctypes.c_uint64 * 8)(64)
        ctypes.WinDLL("kernel32").GlobalMemoryStatusEx(status)
        return status[1]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def resident_bytes() -> int:
    """Of this process, or zero where it is not known."""
    if sys.platform != "linux":
        return 0
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def end_with_parent() -> None:
    """Have this process killed when its parent ends, where the system can."""
    if sys.platform == "linux":
        c_library().prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def set_paused(process: Process, is_paused: bool) -> None:
    """Stop a child process or let it go on. Windows has no documented way to."""
    if sys.platform != "win32":
        process.send_signal(signal.SIGSTOP if is_paused else signal.SIGCONT)

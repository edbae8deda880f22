"""What must be settled before a fork, since the child has none of the other threads."""

import sys
import threading
import time
from types import FrameType

from fastconv import _parallel

_MOST_WAITED_SECONDS = 30  # an import may in turn be waiting for the thread that forks


def _imports_for_fastconv(frame: FrameType | None) -> bool:
    """Whether this stack is importing one of our modules, or any module that our code asked for."""
    is_importing = False
    while frame is not None:
        code = frame.f_code
        is_importing |= code.co_name == "<module>" or code.co_filename == "<frozen importlib._bootstrap>"
        if is_importing and str(frame.f_globals.get("__name__")).partition(".")[0] == "fastconv":
            return True
        frame = frame.f_back
    return False


def before_fork() -> None:
    # GNU OpenMP would wait in the child for workers that only the parent has.
    _parallel.release_threads()
    # The child would wait for the lock of a half-imported module. Looking at stacks finds every lazy import, even one
    # that NumPy makes when we touch `np.fft`. This comes last, as nothing after it lets other threads start another.
    deadline = time.monotonic() + _MOST_WAITED_SECONDS
    while time.monotonic() < deadline and any(
        _imports_for_fastconv(frame)
        for thread, frame in sys._current_frames().items()
        if thread != threading.get_ident()
    ):
        time.sleep(0.001)

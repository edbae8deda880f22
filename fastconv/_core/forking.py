"""What must be settled before a fork, since the child has none of the other threads."""

import sys
import threading
import time
from types import FrameType

from fastconv._core import parallel

_MOST_WAITED_SECONDS = 30  # an import may in turn be waiting for the thread that forks


def _must_be_waited_for(frame: FrameType | None) -> bool:
    """Whether this stack is importing one of our modules, or importing or drawing a progress bar for our code."""
    holds_lock = False
    while frame is not None:
        code, package = frame.f_code, str(frame.f_globals.get("__name__")).partition(".")[0]
        holds_lock |= code.co_name == "<module>" or code.co_filename == "<frozen importlib._bootstrap>"
        holds_lock |= package == "tqdm"
        if holds_lock and package == "fastconv":
            return True
        frame = frame.f_back
    return False


def before_fork() -> None:
    # GNU OpenMP would wait in the child for workers that only the parent has.
    parallel.release_threads()
    # The child would wait for the lock of a half-imported module, or for those of tqdm and of the stream it writes to.
    # Looking at stacks finds every lazy import, even one that NumPy makes when we touch `np.ma`. This comes last, as
    # nothing after it lets other threads run.
    deadline = time.monotonic() + _MOST_WAITED_SECONDS
    while time.monotonic() < deadline and any(
        _must_be_waited_for(frame) for thread, frame in sys._current_frames().items() if thread != threading.get_ident()
    ):
        time.sleep(0.001)

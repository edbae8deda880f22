"""The cache and the lock that the rest of the package relies on."""

import copy
import os
import signal
import threading
import weakref

import numpy as np
import pytest

from fastconv._core.caches import ForkSafeLock, capped_cache


@pytest.mark.parametrize("wrapped", [lambda array: array, lambda array: (1, [{"view": array[:1]}])])
def test_a_cache_keeps_no_more_than_its_bytes(wrapped):
    made = []

    @capped_cache(1 << 20)
    def table(length):
        array = np.zeros(length, np.uint8)
        made.append(weakref.ref(array))
        return wrapped(array)

    for length in [*range(100_000, 100_050), 2 << 20]:
        table(length)
        assert sum(array().nbytes for array in made if array() is not None) <= 1 << 20
    assert table(100_049) is table(100_049)
    assert len(made) == 51


def test_a_result_too_large_to_keep_is_returned():
    np.testing.assert_array_equal(capped_cache(1000)(np.arange)(5000), np.arange(5000))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_takes_a_lock_that_another_thread_held():
    lock, held, forked = ForkSafeLock(), threading.Event(), threading.Event()

    def hold():
        with lock:
            held.set()
            forked.wait()

    holder = threading.Thread(target=hold)
    holder.start()
    held.wait()
    with ForkSafeLock(), copy.deepcopy(lock):
        child = os.fork()
    if not child:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(120)
        with lock:
            os._exit(0)
    forked.set()
    holder.join()
    assert os.waitpid(child, 0)[1] == 0

"""fastconv and PyTorch share one pool of threads, whichever is imported first."""

import importlib.util
import os
import subprocess
import sys

import pytest

from fastconv._core import parallel

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not importlib.util.find_spec("torch") or not parallel.has_openmp(),
    reason="needs PyTorch, OpenMP and /proc",
)

PROGRAM = """
import os, signal
import {first}, {second}, fastconv.torch

def threads_after(function, count):
    torch.set_num_threads(count)
    results.append(function(input, weight))
    return len(os.listdir("/proc/self/task"))

torch.set_num_threads(1)
input, weight, results = torch.randn(8, 32, 40, 40), torch.randn(32, 32, 3, 3), []
alone = threads_after(torch.conv2d, 1)
assert threads_after(fastconv.torch.conv2d, 1) == alone, "the limit of one thread was ignored"
assert threads_after(fastconv.torch.conv2d, 3) >= alone + 2, "the three threads were not used"
shared = threads_after(fastconv.torch.conv2d, 3)
assert threads_after(torch.conv2d, 3) == shared, "each library has its own threads"
assert torch.equal(results[1], results[2])
torch.testing.assert_close(results[2], results[4], atol=1e-3, rtol=0)

if not (child := os.fork()):
    signal.alarm(300)
    os._exit(int((fastconv.torch.conv2d(input, weight).numpy() != results[1].numpy()).any()))
assert os.waitpid(child, 0)[1] == 0, "a forked child failed"
"""


@pytest.mark.parametrize(("first", "second"), [("torch", "fastconv"), ("fastconv", "torch")])
def test_one_pool_of_threads(first, second):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "MKL_"))}
    command = [sys.executable, "-P", "-c", PROGRAM.format(first=first, second=second)]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr

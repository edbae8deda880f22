"""Bound threads, forks at awkward moments, and limits that leave no room for threads."""

import importlib.util
import io
import json
import os
import queue
import re
import resource
import shutil
import signal
import subprocess
import sys
import threading
import traceback
from pathlib import Path

import numpy as np
import pytest
from isolation import MEGABYTE, linux_only, memory_cap, run_isolated, status

import fastconv as fc
from fastconv._core import parallel

pytestmark = linux_only
needs_openmp = pytest.mark.skipif(not parallel.has_openmp(), reason="only OpenMP binds threads")


def convolve_ones(algorithm="auto"):
    """Large enough to share among threads."""
    output = fc.conv2d(np.ones((1, 16, 50, 50), np.float32), np.ones((16, 16, 3, 3), np.float32), algorithm=algorithm)
    assert np.abs(output - 144).max() < 1e-3


BOUND_PROGRAM = """
import ctypes, json, os, sys, numpy
{before}
affinity = os.sched_getaffinity(0)
import fastconv as fc
count = fc.get_num_threads()
assert os.sched_getaffinity(0) == affinity, "the importing thread's affinity changed"
others = set(os.listdir("/proc/self/task"))
fc.conv2d(numpy.ones((1, 16, 50, 50)), numpy.ones((16, 16, 3, 3)))
workers = [sorted(os.sched_getaffinity(int(task))) for task in set(os.listdir("/proc/self/task")) - others]
print(json.dumps([count, workers]))
"""


def threads_in_a_fresh_process(before="", **variables):
    """The default number of threads, and the affinity of each worker."""
    environment = {name: value for name, value in os.environ.items() if not re.match("(G?OMP|KMP|MKL)_", name)}
    command = [sys.executable, "-P", "-c", BOUND_PROGRAM.format(before=before)]
    process = subprocess.run(command, env=environment | variables, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.fixture(scope="module")
def cores():
    count, _ = threads_in_a_fresh_process()
    if count < 2:
        pytest.skip("needs two cores")
    return count


@needs_openmp
@pytest.mark.parametrize("first", ["fastconv", "the same runtime", "another runtime", "torch"])
@pytest.mark.parametrize("variable", ["OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"])
def test_bound_threads_use_every_core(variable, first, cores, tmp_path):
    if first == "torch" and not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch")
    runtime = re.search(r"/\S*/libg?omp\b\S*", Path("/proc/self/maps").read_text())[0]
    if first == "another runtime":
        if "libgomp" not in runtime:
            pytest.skip("LLVM's OpenMP refuses a second copy of itself")
        # Like the copy in a wheel, it has a name of its own.
        copy = Path(shutil.copy(runtime, tmp_path / "libgomp-copy.so.1"))
        copy.write_bytes(copy.read_bytes().replace(b"libgomp.so.1\0", b"libcopy.so.1\0"))
        runtime = str(copy)
    before = {"fastconv": "", "torch": "import torch"}.get(first, f"ctypes.CDLL({runtime!r})")
    processors = sorted(os.sched_getaffinity(0))
    values = {"OMP_PROC_BIND": "true", "OMP_PLACES": "threads", "GOMP_CPU_AFFINITY": " ".join(map(str, processors))}
    count, workers = threads_in_a_fresh_process(before, **{variable: values[variable]})
    assert count == cores
    assert len(workers) == len({tuple(worker) for worker in workers}) == cores - 1
    assert all(len(worker) < len(processors) and worker != processors[:1] for worker in workers), "they are not bound"


@needs_openmp
def test_threads_bound_to_one_processor_are_one(cores):
    assert threads_in_a_fresh_process(OMP_PLACES=f"{{{min(os.sched_getaffinity(0))}}}") == [1, []]


def count_while_pinned_and_after(cores):
    processors = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(processors)])
    assert fc.get_num_threads() == 1
    os.sched_setaffinity(0, processors)
    assert fc.get_num_threads() == cores


def test_a_pinned_first_call_does_not_hold_later_ones_back(cores):
    run_isolated(count_while_pinned_and_after, cores)


def first_calls():
    convolve_ones()
    convolve_ones("fft")
    assert fc.max_pool2d(np.ones((1, 4, 4)), 2).sum() == 4


def plan_a_network():
    network = fc.nn.Sequential(fc.nn.Conv2d(3, 8, 3), fc.nn.ReLU(), fc.nn.MaxPool2d(2)).freeze()
    assert network(np.ones((1, 3, 10, 10), np.float32)).shape == (1, 8, 4, 4)


def first_onnx_load():
    # The bytes of a model that is one Relu. Making them here would import protobuf before `load` does.
    model = bytes.fromhex("080e3a200a0c0a0178120179220452656c7512005a090a017812040a02080162030a017942040a00100d")
    assert fc.onnx.load(model)(np.float32([-1, 2])).tolist() == [0, 2]


def fork_all_through(name):
    """A thread stops for a fork whenever it enters a new file of ours or a new package. Each child does its job."""
    job, requests, seen = globals()[name], queue.SimpleQueue(), set()

    def stop_somewhere_new(frame, event, _):
        module = frame.f_globals.get("__name__", "")
        place = (module if module.startswith("fastconv") else module.split(".")[0], frame.f_code.co_name == "<module>")
        if event == "call" and place not in seen and (name == "plan_a_network" or place[1]):
            seen.add(place)
            forked = threading.Event()
            requests.put((place, forked))
            forked.wait(0.2)  # a fork may rightly wait for this thread

    def work():
        sys.setprofile(stop_somewhere_new)
        try:
            job()
        finally:
            sys.setprofile(None)
            requests.put(None)

    if name == "plan_a_network":
        job()  # which leaves no imports to wait for
    threading.Thread(target=work).start()
    for place, forked in iter(requests.get, None):
        child = os.fork()
        if not child:
            try:
                signal.alarm(240)  # A child that hangs must not outlive the test.
                job()
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        forked.set()
        assert os.waitpid(child, 0)[1] == 0, f"the child that was forked in {place} failed"
    assert len(seen) > 3


@pytest.mark.parametrize("job", [first_calls, plan_a_network, first_onnx_load])
def test_a_child_works_wherever_another_thread_was(job):
    if job is first_onnx_load:
        pytest.importorskip("onnx")
    run_isolated(fork_all_through, job.__name__)


def fork_while_progress_is_drawn():
    drawing, forked, parent = threading.Event(), threading.Event(), os.getpid()

    class SlowStream(io.StringIO):
        def write(self, text):
            if os.getpid() == parent and not drawing.is_set():
                drawing.set()
                forked.wait(0.5)  # a fork may rightly wait for this thread
            return super().write(text)

    def train():
        fc.nn.fit(fc.nn.Linear(2, 2), np.ones((4, 2)), [0, 1, 0, 1])

    sys.stderr = SlowStream()
    threading.Thread(target=train).start()
    drawing.wait()
    child = os.fork()
    if not child:
        try:
            signal.alarm(240)  # A child that hangs must not outlive the test.
            train()
            os._exit(0)
        finally:
            os._exit(1)
    forked.set()
    assert os.waitpid(child, 0)[1] == 0


def test_a_child_trains_if_another_thread_was_drawing_its_progress():
    run_isolated(fork_while_progress_is_drawn)


def call_with_little_memory(spare, is_warm):
    fc.set_num_threads(4)
    if is_warm:
        with fc.threads(1):
            convolve_ones()
    try:
        with memory_cap(int(spare * MEGABYTE)):
            convolve_ones()
    except MemoryError:
        assert not is_warm or spare < 8, "one thread had room"
    convolve_ones()
    assert status("Threads") == 4, "the threads were not started once they had room"


@pytest.mark.parametrize(
    ("spare", "is_warm", "stack"),
    [(0.3, False, "8M"), (1, False, "8M"), (8, False, "8M"), (8, True, "8M"), (25, True, "8M"), (200, True, "128m")],
)
def test_no_memory_for_the_stacks_of_threads(spare, is_warm, stack):
    run_isolated(call_with_little_memory, spare, is_warm, OMP_STACKSIZE=stack)


def call_where_no_thread_may_start():
    with fc.threads(2):
        convolve_ones()
    if os.getuid() == 0:
        os.setuid(65534)  # The limit does not hold for root.
    resource.setrlimit(resource.RLIMIT_NPROC, (1, 1))
    with fc.threads(4):
        convolve_ones()
    assert status("Threads") == 2


def test_a_limit_on_the_number_of_threads():
    run_isolated(call_where_no_thread_may_start)

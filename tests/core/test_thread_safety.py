"""Thread control, concurrent callers, fork, signals and the floating-point mode."""

import builtins
import concurrent.futures
import io
import os
import signal
import threading
import time
from functools import partial
from unittest import mock

import numpy as np
import pytest
from harness import ALGORITHMS, Layer, arrange_all, assert_accurate, pool
from isolation import linux_only, run_isolated, status

import fastconv as fc
from fastconv._core import parallel, runtime
from fastconv._core.arrays import FLOAT32
from fastconv._ops import product_kernels, vision_kernels

LAYER = Layer(2, 24, 24, (40, 41), 3, padding=1)
POOL = pool("max", LAYER.input_shape, 3, stride=1, padding=1)


def float32_arrays(layer=LAYER, seed=0):
    return arrange_all(layer.draw(seed), "channels_first", np.float32)


def all_bits(arrays, algorithm="auto"):
    pooled = POOL.forward(arrays[0]), POOL.backward(arrays[3], arrays[0])
    return b"".join(result.tobytes() for result in (*LAYER.results(*arrays, algorithm=algorithm), *pooled))


def in_thread(function, *arguments):
    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        return executor.submit(function, *arguments).result()


def nest_thread_counts():
    default = fc.get_num_threads()
    with fc.threads(default + 1):
        with pytest.raises(KeyError), fc.threads(1):
            assert fc.get_num_threads() == 1
            raise KeyError
        assert fc.get_num_threads() == default + 1
        assert in_thread(fc.get_num_threads) == default
    assert fc.get_num_threads() == default


def test_threads_is_local_to_a_python_thread_and_restores_itself():
    in_thread(nest_thread_counts)


@pytest.mark.parametrize("count", [0, -1, 10**9, 1.5, "2", None])
def test_bad_thread_counts(count):
    before = fc.get_num_threads()
    with pytest.raises((ValueError, TypeError), match="threads"):
        fc.set_num_threads(count)
    with pytest.raises((ValueError, TypeError), match="threads"), fc.threads(count):
        pass
    assert fc.get_num_threads() == before


def test_show_config_names_the_instruction_set(instruction_set, capsys):
    fc.show_config()
    assert f"instruction set: {instruction_set}\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    "layer",
    [
        Layer(1, 1, 1, (256, 256, 256), 3, padding=1),
        Layer(1, 64, 64, (224, 224), 3, padding=1),
        Layer(1, 1, 1, (10_000_000,), 65),
        Layer(1, 96, 96, (224, 224), 7, padding=3, groups=96),
    ],
    ids=str,
)
def test_one_large_sample_gives_work_to_64_cores(layer):
    def count_tasks():
        with fc.threads(64):
            conv = fc.Convolution(np.ones(layer.weight_shape, np.float32), **layer.options)
            return conv.explain(layer.input_shape).tasks

    # A new thread is free of any OpenMP limit that PyTorch has set on this one.
    assert in_thread(count_tasks) >= 64


def print_instruction_set():
    print(runtime.instruction_set())


def test_the_environment_chooses_the_instruction_set():
    assert run_isolated(print_instruction_set, FASTCONV_ISA="baseline").strip() == "baseline"
    with pytest.raises(AssertionError, match=r"FASTCONV_ISA.*mmx.*baseline"):
        run_isolated(print_instruction_set, FASTCONV_ISA="mmx")


def assert_runs_on(count):
    """The workers outlive a call, so the process's own thread count shows how many ran."""
    before = status("Threads")
    assert fc.get_num_threads() == count
    for algorithm in ("direct", "im2col", "winograd"):
        all_bits(float32_arrays(), algorithm)
    assert status("Threads") - before == count - 1


def obey_setter():
    fc.set_num_threads(3)
    assert in_thread(fc.get_num_threads) == 3
    while status("Threads") > 1:
        time.sleep(0.01)
    tiny = Layer(1, 8, 8, (8, 8), 3, padding=1)
    fc.max_pool2d(tiny.results(*float32_arrays(tiny))[0], 2)
    assert status("Threads") == 1, "a small call woke threads"
    assert_runs_on(3)


def obey_threadpoolctl():
    import threadpoolctl

    default = fc.get_num_threads()
    with threadpoolctl.threadpool_limits(1):
        assert_runs_on(1)
    assert fc.get_num_threads() == default


def obey_affinity():
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    assert_runs_on(1)


def obey_quota():
    """A host of 64 cores, in a container that may use two."""
    real_open, real_exists = builtins.open, os.path.exists
    files = {
        "/sys/fs/cgroup/cpu.max": "200000 100000\n",
        "/proc/cpuinfo": "".join(f"processor: {core}\nphysical id: 0\ncore id: {core}\n\n" for core in range(64)),
    }

    def fake_open(path, *arguments, **options):
        return io.StringIO(files[path]) if path in files else real_open(path, *arguments, **options)

    with (
        mock.patch("builtins.open", fake_open),
        mock.patch("os.path.exists", lambda path: path in files or real_exists(path)),
        mock.patch("os.cpu_count", return_value=64),
        mock.patch("os.sched_getaffinity", return_value=set(range(64))),
        mock.patch("loky.backend.context._count_physical_cores", return_value=(64, None)),
        mock.patch.object(parallel, "allowed_processors", return_value=64),
    ):
        assert_runs_on(2)


@linux_only
@pytest.mark.parametrize("body", [obey_setter, obey_threadpoolctl, obey_affinity, obey_quota])
def test_limits_on_threads_are_obeyed(body):
    run_isolated(body)


@linux_only
def test_omp_num_threads_is_obeyed():
    run_isolated(assert_runs_on, 1, OMP_NUM_THREADS="1")


@pytest.mark.parametrize("algorithm", ["direct", "im2col", "winograd", "pool"])
def test_python_runs_during_a_call(algorithm):
    """Another Python thread can see a half-written `out` only while the GIL is released."""
    input, weight = np.ones((32, 32, 64, 64), np.float32), np.ones((32, 32, 3, 3), np.float32)

    def call(out):
        with fc.threads(1):
            if algorithm == "pool":
                return fc.avg_pool2d(input, 3, 1, out=out)
            return fc.conv2d(input, weight, algorithm=algorithm, out=out)

    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        for _ in range(50):
            out = np.zeros((32, 32, 62, 62), np.float32)
            running = executor.submit(call, out)
            while not running.done():
                if 0 < np.count_nonzero(out[:, 0, 0, 0]) < len(out):
                    return
                time.sleep(0.0002)
            running.result()
    pytest.fail("no call was ever seen half done")


def call_from_16_threads():
    problems = [float32_arrays(seed=seed) for seed in range(3)]
    _, weight, bias, _ = problems[0]
    start = threading.Barrier(16)
    shared = {algorithm: fc.Convolution(weight, bias, padding=1, algorithm=algorithm) for algorithm in ALGORITHMS}

    def call(index, objects):
        algorithm, arrays = ALGORITHMS[index % len(ALGORITHMS)], problems[index % len(problems)]
        outputs = [objects[algorithm](arrays[0][..., :width]).tobytes() for width in (41, 5, 12 + index % 2)]
        return outputs, all_bits(arrays, algorithm)

    def race(index):
        start.wait()
        with fc.threads(1 + index % 3):
            return [call(index, shared) for _ in range(2)]

    with concurrent.futures.ThreadPoolExecutor(16) as executor:
        raced = list(executor.map(race, range(16)))
    alone = {algorithm: fc.Convolution(weight, bias, padding=1, algorithm=algorithm) for algorithm in ALGORITHMS}
    for index, results in enumerate(raced):
        assert results == [call(index, alone)] * 2, f"caller {index}"


def test_16_callers_share_objects_and_arrays():
    run_isolated(call_from_16_threads)


def fork_and_compute(arrays, algorithm, expected):
    child = os.fork()
    if not child:
        try:
            signal.alarm(240)  # A child that hangs must not outlive the test.
            os._exit(all_bits(arrays, algorithm) != expected)
        finally:
            os._exit(2)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0, f"the child failed with {algorithm}"


def fork_after_use(where):
    fc.set_num_threads(2)
    arrays, stop = float32_arrays(), threading.Event()
    expected = {algorithm: all_bits(arrays, algorithm) for algorithm in ALGORITHMS}

    def use_and_fork():
        for algorithm in ALGORITHMS:
            assert all_bits(arrays, algorithm) == expected[algorithm]
            fork_and_compute(arrays, algorithm, expected[algorithm])

    def keep_busy():
        while not stop.is_set():
            assert all(all_bits(arrays, algorithm) == expected[algorithm] for algorithm in ALGORITHMS)

    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        busy = executor.submit(keep_busy if where == "beside a busy thread" else int)
        try:
            in_thread(use_and_fork) if where == "another thread" else use_and_fork()
        finally:
            stop.set()
        busy.result()


@pytest.mark.parametrize("where", ["the main thread", "another thread", "beside a busy thread"])
def test_a_forked_child_works(where):
    run_isolated(fork_after_use, where)


def ones(*shape):
    return np.broadcast_to(np.float32(1), shape)


def many_tasks():
    """Calls of many seconds each, on broadcast arrays that take no memory."""
    wide, narrow, weight = ones(2048, 1024, 64, 64), ones(2048, 32, 62, 62), np.ones((32, 1024, 3, 3), np.float32)
    for algorithm in ALGORITHMS[1:]:
        forward, backward = (partial(function, algorithm=algorithm) for function in (fc.conv2d, fc.conv2d_backward))
        yield f"{algorithm} forward", partial(forward, wide, weight)
        yield f"{algorithm} input", partial(backward, wide, narrow, weight.swapaxes(0, 1), 1, 2, needs=["input"])
        # Winograd may refuse to sum so many positions, so its length comes from more filters.
        arrays = (
            (wide[:64], wide[:64], ones(1024, 1024, 3, 3), 1, 1) if algorithm == "winograd" else (narrow, wide, weight)
        )
        yield f"{algorithm} weight", partial(backward, *arrays, needs=["weight"])
    yield "long kernel", lambda: fc.conv2d(ones(1, 1, 4000, 4000), ones(1, 1, 500, 500), algorithm="direct")
    yield "max", lambda: fc.max_pool2d(ones(100_000, 3, 1024, 1024), 256)
    yield "average", lambda: fc.adaptive_avg_pool2d(ones(100_000, 3, 1024, 1024), 1)


def long_tasks():
    """Calls whose single tasks take seconds."""
    noise = np.random.default_rng(0).random((1500, 1500), np.float32)
    images, line = ones(40_000_000, 64, 64, 64), ones(3_000_000)
    for name, weight, groups in [("dense", ones(64, 64, 3, 3), 1), ("depthwise", ones(64, 1, 3, 3), 64)]:
        options = {"padding": 1, "groups": groups, "algorithm": "direct", "needs": ["weight"]}
        yield f"{name} gradient", partial(fc.conv2d_backward, images, images, weight, **options)
    pixels = np.ones((1, 800, 800, 2))
    yield "pool gradient", partial(fc.max_pool2d_backward, pixels, pixels, 201, 1, 100, data_format="channels_last")
    yield "long line", partial(fc.ndimage.gaussian_filter1d, line, 30_000)
    yield "large kernel", partial(fc.filter2d, ones(4000, 4000), noise[:700, :700], nan_policy="omit")
    yield "median", partial(fc.ndimage.median_filter, noise, 1501)
    yield "ragged maximum", partial(fc.ndimage.maximum_filter, ones(30_000, 2000), footprint=noise[:400, :400] < 0.1)
    out, products = np.empty((384, 256), np.float32), product_kernels(FLOAT32)
    yield "product", products.MatrixProducts(out, ones(384, 10**8), ones(10**8, 256), 2)
    yield "attention", products.BoundAttention(out, ones(384, 64), ones(64, 10**8), ones(10**8, 256), None, 1, 2)
    # The caller soon ends its class, and has nothing to do while the other thread works.
    boxes = np.float32([0, 0, 1, 1, 1]) + np.arange(500_000, dtype=np.float32)[:, None] * np.float32([0, 1, 0, 1, 0])
    starts, kept = np.array([0, 20_000, len(boxes)]), np.zeros(len(boxes), np.uint8)
    yield "suppression", partial(vision_kernels(FLOAT32).suppress, boxes, starts, kept, len(boxes), 0.5, 2)


def interrupt(calls):
    """The signal comes after 0.1 s of CPU time, and the wait is counted in CPU time, so load does not matter."""
    fc.set_num_threads(2)
    arrays = float32_arrays()
    expected = all_bits(arrays)
    signal.signal(signal.SIGPROF, signal.default_int_handler)
    for name, call in globals()[calls]():
        start = time.process_time()
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_PROF, 0.1)
            call()
        taken = time.process_time() - start
        assert taken < 1.5, f"{name} went on for {taken:.1f} s of CPU time on two threads"
        assert all_bits(arrays) == expected, f"a wrong result after interrupting {name}"


@pytest.mark.parametrize("calls", ["many_tasks", "long_tasks"])
def test_ctrl_c_ends_a_long_call(calls):
    run_isolated(interrupt, calls)


@pytest.mark.parametrize("algorithm", ["direct", "im2col"])
def test_subnormal_numbers_are_not_flushed(algorithm, instruction_set):
    input = np.full(LAYER.input_shape, 1 << 10, np.uint32).view(np.float32)
    weight = np.eye(24, dtype=np.float32)[..., None, None]
    with fc.threads(2):
        outputs = fc.conv2d(input, weight, algorithm=algorithm), fc.max_pool2d(input, 2)
    # Bits are compared, because a processor that flushes would call them all equal to zero.
    assert all((output.view(np.uint32) == 1 << 10).all() for output in (*outputs, input * np.float32(1)))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_numpy_error_settings_neither_matter_nor_change(algorithm):
    input, weight, *_ = float32_arrays()
    expected = LAYER.expected_output(input, weight)
    input[0, 0, 0, :3] = np.inf, np.nan, 1e-44
    with np.errstate(all="raise"):
        assert_accurate(LAYER.forward(input, weight, algorithm=algorithm)[1], expected[1])
        assert set(np.geterr().values()) == {"raise"}

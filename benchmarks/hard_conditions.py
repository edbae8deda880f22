"""Time convolution on hard data and beside a busy process, and count its tasks for 64 cores.

Run it with nothing else running: python benchmarks/hard_conditions.py
"""

import statistics
import subprocess
import sys
import time
from functools import partial

import numpy as np

import fastconv as fc
from fastconv._conv.plan import plan_convolution
from fastconv._conv.spec import ConvSpec
from fastconv._core.geometry import divide_up
from fastconv.bench.suites import suite

random = np.random.default_rng(0)


def layer(batch, channels, size):
    return (
        random.standard_normal((batch, channels, size, size), np.float32),
        random.standard_normal((channels, channels, 3, 3), np.float32),
    )


def seconds(call, average=statistics.median, duration=0.3):
    call()
    times, stop = [], time.perf_counter() + duration
    while time.perf_counter() < stop or len(times) < 3:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return average(times)


def hard_data():
    print("Time over that of direct sums on ordinary data, 8x64x56x56 out=64 kernel=3")
    input, weight = layer(8, 64, 56)
    direct = seconds(partial(fc.conv2d, input, weight, padding=1, algorithm="direct"))
    pixels = random.random((8, 1, 56, 56))
    for name, arrays in {
        "ordinary data": (input, weight),
        "1% of the pixels set": (input * (pixels < 0.01), weight),
        "10% of the pixels set": (input * (pixels < 0.1), weight),
        "25% of the pixels set": (input * (pixels < 0.25), weight),
        "denormal weights": (input, weight * np.float32(1e-41)),
        "all NaN": (input * np.nan, weight),
    }.items():
        print(f"  {seconds(partial(fc.conv2d, *arrays, padding=1)) / direct:5.2f}  {name}")


def busy_core():
    print("Mean time beside a busy process, over that of one thread alone")
    for shape in [(1, 64, 14), (1, 64, 56), (8, 64, 56), (1, 64, 448)]:
        call = partial(fc.conv2d, *layer(*shape), padding=1)
        with fc.threads(1):
            alone = seconds(call, statistics.mean)
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            try:
                beside = seconds(call, statistics.mean, 1.5)
            finally:
                busy.kill()
        print(f"  {beside / alone:5.2f}  batch, channels and size {shape}: {alone * 1e3:.2f} ms alone")


def tasks(cores=64):
    print(f"A model, not a measurement: tasks, and the share of {cores} cores that equal tasks would keep busy")
    print("  forward       input         weight")
    for case in (case for name in ("dense", "other", "wide") for case in suite(name, layout="first")):
        dtype, options = np.dtype(case.dtype), case.options
        stride, dilation = options.get("stride", 1), options.get("dilation", 1)
        spec = ConvSpec(case.rank, stride, case.padding, dilation, case.groups, transposed=case.transposed)
        plan = plan_convolution(spec, case.shape, None, dtype, case.weight_shapes[0], dtype)
        with fc.threads(cores):
            kinds = (plan.kind, plan.adjoint_kind, "gradient")
            counts = [plan.route(kind).describe()[0] for kind in kinds]
        print(*(f"  {count:5} {count / divide_up(count, cores) / cores:5.0%}" for count in counts), "", case.name)


if __name__ == "__main__":
    hard_data()
    busy_core()
    tasks()

"""Compare time and peak memory at ten times the size with those at the usual size, for each kind of job.

Run it on Linux, with nothing else running: python benchmarks/growth.py
"""

import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
from hard_conditions import layer, random, seconds

import fastconv as fc
from fastconv.bench import networks


def picture(side, dtype):
    return random.integers(256, size=(side, side), dtype=np.uint8).astype(dtype)


def gradients(side):
    input, weight = layer(1, 64, side)
    return partial(fc.conv2d_backward, input, input, weight, padding=1)


def inference(side):
    return partial(networks.build("mobilenet_v2").freeze(), layer(1, 3, side)[0])


def training(side):
    model, (images, _) = networks.build("convnext"), layer(8, 3, side)
    return partial(fc.nn.train_step, model, fc.nn.SGD(model.parameters(), 1e-4), images, np.arange(8))


# The usual side of the input, and what makes the call for a side.
JOBS = {
    "convolution": (224, lambda side: partial(fc.conv2d, *layer(1, 64, side), padding=1)),
    "its gradients": (224, gradients),
    "fast precision": (448, lambda side: partial(fc.conv2d, *layer(1, 64, side), None, 2, precision="fast")),
    "max pool": (448, lambda side: partial(fc.max_pool2d, layer(1, 64, side)[0], 3, 2, 1)),
    "softmax": (448, lambda side: partial(fc.softmax, layer(1, 21, side)[0], 1)),
    "Gaussian filter": (2048, lambda side: partial(fc.ndimage.gaussian_filter, picture(side, "f4"), 2)),
    "FFT convolution": (
        1024,
        lambda side: partial(fc.signal.fftconvolve, picture(side, "f4"), picture(63, "f4")),
    ),
    "median of 15x15": (1024, lambda side: partial(fc.ndimage.median_filter, picture(side, "f4"), 15)),
    "top-hat": (2048, lambda side: partial(fc.ndimage.white_tophat, picture(side, "u2"), 15)),
    "resampling": (2048, lambda side: partial(fc.signal.resample_poly, picture(side, "f4").ravel(), 160, 147)),
    "inference": (448, inference),
    "a training step": (64, training),
}


def measure(name, growth):
    """The seconds of a call, and how far the calls raised the peak of resident memory."""
    side, prepare = JOBS[name]
    call = prepare(round(side * growth**0.5))
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # forget the peak so far
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds(call), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before


if __name__ == "__main__":
    print(" time memory")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in JOBS:
            usual, large = (np.array(pool.submit(measure, name, growth).result()) for growth in (1, 10))
            print("{:5.1f} {:6.1f} ".format(*large / usual), name, flush=True)

"""Time as many trainings at once as there are cores, with the default threads and with one thread each.

Run it with nothing else running: python benchmarks/shared_cores.py
"""

import multiprocessing
import time

import numpy as np

import fastconv as fc
from fastconv.bench import networks

SECONDS = 4
JOBS = {"digits": (64, 1, 28, 28), "photos": (16, 3, 32, 32)}


def steps_per_second(name, threads, barrier, results):
    fc.set_num_threads(threads)
    model, images = networks.build(name), np.random.default_rng(0).random(JOBS[name], np.float32)
    optimizer, labels = fc.nn.SGD(model.parameters(), lr=1e-3), networks.labels(len(images))
    fc.nn.train_step(model, optimizer, images, labels)
    barrier.wait()
    steps, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < SECONDS:
        fc.nn.train_step(model, optimizer, images, labels)
        steps += 1
    results.put(steps / elapsed)


def throughput(name, processes, threads):
    context = multiprocessing.get_context("spawn")
    barrier, results = context.Barrier(processes), context.SimpleQueue()
    for _ in range(processes):
        context.Process(target=steps_per_second, args=(name, threads, barrier, results)).start()
    return sum(results.get() for _ in range(processes))


if __name__ == "__main__":
    cores = fc.get_num_threads()
    print(f"Steps a second in all: one process; {cores} of one thread; {cores} of {cores} threads; the last ratio")
    for name in JOBS:
        alone, single, crowded = throughput(name, 1, cores), throughput(name, cores, 1), throughput(name, cores, cores)
        print(f"{alone:7.1f} {single:7.1f} {crowded:7.1f} {single / crowded:5.2f}  {name}")

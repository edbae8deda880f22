"""What a network keeps between calls, and what a forked child inherits."""

import gc
import multiprocessing
import threading
import tracemalloc

import numpy as np
import pytest
from onnx_models import Builder, assert_close, random, resnet

from fastconv._conv.packed import PackedWeights
from fastconv.onnx import load


def kept_bytes(network, calls):
    """The memory that goes with the network's plans."""
    tracemalloc.start()
    try:
        for inputs in calls:
            network(*inputs)
        del inputs
        gc.collect()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def test_tables_of_resize_count():
    b = Builder()
    network = load(b.model(b.Resize("x", "", [1.0, 1, 2], mode="linear")))
    network(np.ones((1, 1, 9), np.float32))
    network.cache_bytes = 24 << 20
    inputs = ([np.ones((1, 1, 160_000 + extra), np.float32)] for extra in range(20))
    assert kept_bytes(network, inputs) < network.cache_bytes + (9 << 20)  # and the latest plan's tables


def test_weights_that_are_inputs_count():
    b = Builder()
    network = load(b.model(b.Conv("x", "w"), inputs=("x", "w")))
    network(random(1, 256, 1), random(256, 256, 1))
    network.cache_bytes = 4 << 20
    inputs = ([random(1, 256, 1), random(256, 256, 1, seed=seed)] for seed in range(30))
    assert kept_bytes(network, inputs) < network.cache_bytes + (1 << 20)


def test_packed_weights_of_other_sizes_count():
    b, x = Builder(), "x"
    for _ in range(2):
        x = b.Relu(b.conv(x, 32, 32))
    model, sizes = b.model(x), [(64, 64), (2, 90), (90, 2), (6, 6), (12, 12), (1, 1)]
    inputs = [[random(1, 32, *size)] for size in sizes]
    kept_bytes(load(model), inputs)  # fills the planner's own caches
    many, one = load(model), load(model)
    many.cache_bytes = one.cache_bytes = 0
    assert kept_bytes(many, inputs) < kept_bytes(one, inputs[-1:]) + (32 << 10)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_fork_while_another_thread_plans(monkeypatch):
    network, input = load(resnet(Builder())), random(1, 3, 16, 16)
    expected = load(resnet(Builder()))(input)
    inside, forked, initialise = threading.Event(), threading.Event(), PackedWeights.__init__

    def slowly(*arguments, **options):
        if threading.current_thread() is planner:
            inside.set()
            forked.wait()
        initialise(*arguments, **options)

    monkeypatch.setattr(PackedWeights, "__init__", slowly)
    planner = threading.Thread(target=network, args=[input])
    child = multiprocessing.get_context("fork").Process(target=lambda: assert_close(network(input), [expected]))
    planner.start()
    try:
        assert inside.wait(120)
        child.start()
        child.join(120)
        assert child.exitcode == 0
    finally:
        forked.set()
        planner.join()
        if child.is_alive():
            child.kill()

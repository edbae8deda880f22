"""What a `Network` promises, beyond its values."""

import concurrent.futures
import gc
import math
import pickle
import tracemalloc

import numpy as np
import pytest
from onnx_models import NETWORKS, Builder, assert_close, mobilenet, onnx, random, reference, resnet, tower, unet

import fastconv as fc
from fastconv.graph import convolutions
from fastconv.onnx import load


def operations(build):
    network = load(build(Builder()))
    network(random(1, 3, 32, 32))
    return [link.operation for step in only_plan(network).steps for link in getattr(step, "links", [step])]


def only_plan(network):
    (plan,) = network._plans.values()
    return plan


def test_norms_residuals_and_activations_are_fused():
    assert operations(resnet) == ["convolution", "max pool", *["convolution"] * 6, "mean", "matrix product"]
    unfused = [name for name in operations(mobilenet) if name not in ("convolution", "mean", "matrix product")]
    assert not unfused


def test_concatenation_copies_nothing():
    network = load(unet(Builder()))
    network(random(1, 3, 16, 16))
    plan = only_plan(network)
    (workspace,) = plan.workspaces.values()
    steps = zip(plan.steps, workspace.calls_by_step, strict=True)
    assert [calls for step, calls in steps if step.operation == "concatenate"] == [[], []]


def test_memory_does_not_grow_with_depth():
    b, x = Builder(), "x"
    for _ in range(20):
        x = b.Sigmoid(b.conv(x, 16, 16))
    network, input = load(b.model(x)), random(1, 16, 32, 32)
    network(input)
    assert only_plan(network).layout.nbytes == 2 * input.nbytes


def test_profile():
    profile = load(resnet(Builder())).profile(random(2, 3, 32, 32))
    assert profile[0][:3] == ("Conv0 + BatchNormalization1 + Relu2", "convolution", (2, 24, 16, 16))
    assert all(timing.seconds > 0 for timing in profile)
    lines = str(profile).splitlines()
    assert len(lines) == len(profile) + 2 and "100.0%" in lines[-1]


def test_chosen_activations():
    network, input = load(resnet(Builder())), random(1, 3, 32, 32)
    every, chosen = network.activations(input), network.activations(input, names=["Relu2", "Conv0"])
    assert list(chosen) == ["Relu2", "Conv0"]
    assert_close(tuple(chosen.values()), [every["Relu2"], every["Conv0"]])
    with pytest.raises(ValueError, match=r"no activations named.*nothing"):
        network.activations(input, names="nothing")


@pytest.mark.parametrize("build", NETWORKS)
def test_same_bits_on_any_threads_and_from_many_callers(build):
    network = load(build(Builder()))
    inputs = [random(2, 3, 64, 64 + 8 * (seed % 2), seed=seed) for seed in range(6)]
    with fc.threads(1):
        expected = [network(input) for input in inputs]

    def call(index):
        with fc.threads(1 + index % 3):
            np.testing.assert_equal(network(inputs[index % 6]), expected[index % 6])

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(call, range(36)))


def test_results_are_the_callers_own_and_inputs_are_left_alone():
    b = Builder()
    network, input = load(b.model(b.Relu("x"), b.conv("x", 3, 4), b.Shape("x"))), random(1, 3, 5, 5)
    first = network(input)
    kept = [result.copy() for result in first]
    for result in network(-input):
        assert result.flags.c_contiguous
        result[...] = 7
    np.testing.assert_equal(first, kept)
    np.testing.assert_equal(network(input), kept)
    np.testing.assert_array_equal(input, random(1, 3, 5, 5))


def test_any_kind_of_input():
    network = load(resnet(Builder()))
    pixels = np.random.default_rng(0).integers(0, 256, (2, 3, 16, 16), np.uint8)
    expected = [network(pixels.astype(np.float32))]
    for input in (pixels, pixels.astype(">f8"), pixels.tolist(), np.asfortranarray(pixels), pixels[::-1].copy()[::-1]):
        assert_close(network(input), expected)
    assert_close(network(x=pixels), expected)
    assert network(pixels[:0]).shape == (0, 10)


def test_a_nan_stays_in_its_sample_and_its_call():
    network, input = load(mobilenet(Builder())), random(2, 3, 32, 32)
    expected, damaged = network(input), input.copy()
    damaged[0, 0, 5, 5] = np.nan
    result = network(damaged)
    assert np.isnan(result[0]).all()
    assert_close(result[1], [expected[1]])
    np.testing.assert_array_equal(network(input), expected)


def test_bad_inputs():
    model = resnet(Builder())
    model.graph.input[0].CopyFrom(onnx.helper.make_tensor_value_info("x", 1, ["batch", 3, 32, 32]))
    network = load(model)
    with pytest.raises(ValueError, match=r"4 axes, as in shape \(any, 3, 32, 32\)"):
        network(random(3, 32, 32))
    with pytest.raises(ValueError, match=r"Conv0.*32 channels"):
        load(model, free_axes=True)(random(1, 32, 32, 3))
    with pytest.raises(TypeError, match="imaginary"):
        network(np.ones((1, 3, 32, 32), complex))
    for arguments, named in [((), {}), ((1, 2), {}), ((), {"y": 1}), ((1,), {"x": 1})]:
        with pytest.raises(TypeError, match=r"takes the inputs \['x'\]"):
            network(*arguments, **named)
    with pytest.raises(MemoryError, match="GiB of activations"):
        network(np.broadcast_to(np.float32(0), (1 << 30, 3, 32, 32)))


def test_inputs_that_are_weights_or_sizes_are_never_stale():
    b = Builder()
    model = b.model(b.Conv("x", b.Relu("w")), inputs=("x", "w"))
    network, input, weight = load(model), random(1, 3, 6, 6), random(4, 3, 3, 3)
    for _ in range(3):
        assert_close(network(input, w=weight), reference(model, input, weight))
        weight += 1


def test_weights_are_shared_between_shapes_and_freed_with_the_network():
    gc.collect()
    before, network = len(convolutions._routers), load(resnet(Builder()))
    for size in (16, 24, 32):
        network(random(1, 3, size, size))
    assert len(convolutions._routers) == before + 8
    del network
    assert len(convolutions._routers) == before


def test_cache_is_capped():
    b = Builder()
    network = load(b.model(b.Relu("x")))
    network.cache_bytes = 3 << 20
    gc.disable()
    tracemalloc.start()
    try:
        for length in range(1 << 18, (1 << 18) + 20):
            assert network(np.ones(length, np.float32)).all()
            assert tracemalloc.get_traced_memory()[0] < 4 << 20
    finally:
        tracemalloc.stop()
        gc.enable()


def test_pickle():
    network, input = load(tower(Builder())), random(1, 3, 9, 9)
    expected = network(input)
    np.testing.assert_equal(pickle.loads(pickle.dumps(network))(input), expected)


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_curves_over_their_whole_range(dtype, instruction_set):
    b = Builder()
    outputs = b.Sigmoid("x"), b.Mul("x", b.Sigmoid("x")), b.HardSwish("x"), b.Erf("x"), b.Relu("x")
    network = load(b.model(*outputs, element=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))))
    input = np.concatenate([np.linspace(-100, 100, 20001), [-1e36, -720, 720, 1e36, np.inf, np.nan]]).astype(dtype)
    x = input.astype(float)
    with np.errstate(over="ignore"):
        sigmoid = 1 / (1 + np.exp(-x))
    expected = sigmoid, x * sigmoid, x * np.clip(x / 6 + 0.5, 0, 1), [*map(math.erf, x)], np.maximum(x, 0)
    eps = np.finfo(dtype).eps
    for actual, wanted, floor in zip(network(input), expected, (1e-36, 1e-36, 4 * eps, 0, 0), strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=4 * eps, atol=floor)


@pytest.mark.kernel
def test_batch_norm_of_a_large_mean():
    b, one = Builder(), np.float32([1])
    network = load(b.model(b.BatchNormalization("x", one, 0 * one, 10001.5 * one, 1.25 * one, epsilon=0.0)))
    expected = np.float32([[-3], [-1], [1], [3]]) / np.float32(math.sqrt(5))
    assert_close(network(np.arange(10000, 10004)[:, None]), [expected], 1e-6)


@pytest.mark.sanitized
@pytest.mark.kernel
@pytest.mark.parametrize("channels", [1, 3, 21, 300])
def test_passes_of_many_tasks(channels, instruction_set):
    b, input = Builder(), random(2, channels, 70000 // (channels * 37), 37)
    inner = b.conv("x", channels, channels, 1, group=channels)
    outputs = b.Add(inner, "x"), b.norm("x", channels), b.Concat("x", inner, axis=2), b.Flatten(inner)
    model = b.model(*outputs, b.Pad(inner, [0, 0, 2, 1] * 2, mode="reflect"), b.Pad("x", [0, 1, 2, 1] * 2, 2.0))
    assert_close(load(model)(input), reference(model, input))

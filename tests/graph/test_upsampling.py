"""A convolution reads the small map behind a nearest upsampling, and still gives ONNX Runtime's results."""

import numpy as np
import pytest
from onnx_models import Builder, assert_close, random, reference

import fastconv as fc
from fastconv.onnx import load

ACTIVATIONS = {
    "none": lambda b, x: x,
    "silu": lambda b, x: b.Mul(x, b.Sigmoid(x)),
    "prelu": lambda b, x: b.PRelu(x, b.normal(12, 1, 1)),
}
#: The inputs of a concatenation: "small" is enlarged and has 32 channels, and "large" has 8.
JOINS = {"alone": "s", "first": "sl", "last": "lls"}


def decoder(b, join, kernel, activation="silu", rank=2):
    enlarged = b.Resize("small", "", "", b.Concat(b.Shape("small", end=2), b.Shape("large", start=2), axis=0))
    parts = [enlarged if part == "s" else "large" for part in JOINS[join]]
    x = b.conv(b.Concat(*parts, axis=1) if parts[1:] else enlarged, 24 + 8 * len(parts), 12, kernel, rank=rank)
    return b.model(ACTIVATIONS[activation](b, b.norm(x, 12)), inputs=("small", "large"))


def maps(small, large, batch=2):
    return random(batch, 32, *small), random(batch, 8, *large, seed=1)


def widest_map(network, *inputs):
    """The most channels that any step writes."""
    return max(step.shape[1] for step in network.profile(*inputs, repeats=1))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("join", JOINS)
def test_a_pointwise_convolution_comes_before_the_upsampling(join, activation, instruction_set):
    model = decoder(Builder(), join, 1, activation)
    network, inputs = load(model), maps((5, 4), (10, 12))
    assert_close(network(*inputs), reference(model, *inputs))
    assert widest_map(network, *inputs) < 32 or (activation == "prelu" and join != "alone")


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("join", JOINS)
def test_a_window_of_three_reads_the_small_map(join, activation, instruction_set):
    model = decoder(Builder(), join, 3, activation)
    network = load(model)
    for height, width in [(1, 1), (2, 5), (21, 18)]:
        inputs = maps((height, width), (2 * height, 2 * width))
        assert_close(network(*inputs), reference(model, *inputs))
    assert widest_map(network, *inputs) < 32


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
@pytest.mark.parametrize("pads", [(1, 1, 1, 1), (0, 1, 2, 1), (2, 2, 2, 2)])
@pytest.mark.parametrize("window", [{}, {"stride": 2}, {"group": 2}, {"dilations": [1, 2]}], ids=str)
def test_other_windows_and_borders(window, pads, mode):
    b, x = Builder(19), random(2, 32, 9, 7)
    padded = b.Pad(b.Resize("x", "", [1.0, 1, 2, 2]), [0, 0, *pads[:2], 0, 0, *pads[2:]], mode=mode)
    model = b.model(b.conv(padded, 32, 12, auto_pad="VALID", **window))
    network = load(model)
    assert_close(network(x), reference(model, x))
    if not window and set(pads) == {1}:
        assert "repeat" not in [step.operation for step in network.profile(x, repeats=1)]


@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize("join", JOINS)
@pytest.mark.parametrize("rank", [1, 3])
def test_signals_and_volumes(rank, join, kernel):
    model, inputs = decoder(Builder(), join, kernel, rank=rank), maps((3, 1, 4)[:rank], (6, 2, 8)[:rank])
    assert_close(load(model)(*inputs), reference(model, *inputs))


@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize("join", JOINS)
def test_results_depend_neither_on_earlier_factors_nor_on_threads(join, kernel):
    model = decoder(Builder(), join, kernel)
    network = load(model)
    for small, large in [(7, 13), (9, 17), (8, 8), (6, 18), (20, 40), (9, 18), (11, 21), (5, 5), (24, 48)]:
        inputs = maps((small, small), (large, large))
        with fc.threads(3):
            result = network(*inputs)
        with fc.threads(1):
            np.testing.assert_array_equal(result, load(model)(*inputs))
    assert_close(result, reference(model, *inputs))


@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize("join", JOINS)
def test_a_nan_stays_in_its_windows(join, kernel):
    model, inputs = decoder(Builder(), join, kernel), maps((20, 24), (40, 48))
    inputs[0][0, 3, 7, 9] = inputs[0][1, 0, 0, 23] = inputs[1][1, 2, 30, 5] = np.nan
    np.testing.assert_array_equal(np.isnan(load(model)(*inputs)), np.isnan(reference(model, *inputs)[0]))

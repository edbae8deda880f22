"""The accuracy promise where sums are longest, on Gaussian and on ReLU-ed data."""

import numpy as np
import pytest
from harness import VARIANTS, Layer, arrange, arrange_all, assert_accurate, every_kernel

MANY_CHANNELS = [
    Layer(1, 512, 17, (12, 12), 3, padding=1),
    Layer(1, 2048, 9, (8, 8), 3, padding=1),
    Layer(1, 8, 2048, (8, 8), 3, padding=1),
    Layer(1, 512, 9, (8, 8), 5, padding=2),
    Layer(1, 256, 9, (4, 8, 8), 3, padding=1),
    Layer(1, 8192, 5, (5, 5), 1),
    Layer(1, 256, 8, (14, 14), 11, padding=1),
    Layer(1, 1, 1, (8400,), 8192),
    Layer(1, 1, 1, (80, 80), 63),
]
MANY_POSITIONS = [
    Layer(1, 1, 1, (1100, 1000), 3, padding=1),
    Layer(4, 2, 3, (520, 510), 3, padding=1),
    Layer(1, 2, 2, (1030, 1030), 3, groups=2),
    Layer(270, 2, 2, (64, 64), 1),
    Layer(1, 1, 2, (1_100_000,), 5),
    Layer(1, 1, 1, (1_100_000,), 4, 2, output_padding=0),
]


def drawn(layer, rectified):
    input, weight, bias, grad_output = layer.draw()
    return (input.clip(0), weight, bias, grad_output.clip(0)) if rectified else (input, weight, bias, grad_output)


def problems(layers):
    cases = [(layer, rectified) for layer in layers for rectified in (False, True)]
    return {"params": cases, "ids": [f"{layer}-{'relu' if rectified else 'gaussian'}" for layer, rectified in cases]}


@pytest.fixture(scope="module", **problems(MANY_CHANNELS))
def wide_problem(request):
    arrays = drawn(*request.param)
    return request.param[0], arrays, request.param[0].expected_results(*arrays)


@pytest.fixture(scope="module", **problems(MANY_POSITIONS))
def long_problem(request):
    layer = request.param[0]
    arrays = drawn(*request.param)
    variants = [arrange_all(arrays, order, dtype) for dtype, order in VARIANTS]
    return layer, variants, layer.expected_results(*arrays)[2:]


@every_kernel
def test_sums_over_many_channels_and_taps(wide_problem, algorithm, instruction_set):
    layer, arrays, expected = wide_problem
    for dtype, order in VARIANTS[:3]:
        with layer.allowing_refusal(algorithm):
            results = layer.results(*arrange_all(arrays, order, dtype), algorithm=algorithm)
            layer.assert_results(results, expected, f"{dtype} {order}")


@every_kernel
def test_gradients_summed_over_a_million_positions(long_problem, algorithm, instruction_set):
    layer, variants, expected = long_problem
    for input, weight, _, grad_output in variants[:3]:
        with layer.allowing_refusal(algorithm):
            gradients = layer.backward(grad_output, input, weight, algorithm=algorithm, needs=("weight", "bias"))
            for name, gradient, values in zip(("weight", "bias"), gradients[1:], expected, strict=True):
                assert_accurate(gradient, values, f"{name} {input.dtype} {input.strides}", typical=1000)


@every_kernel
@pytest.mark.parametrize("scale", [1e-30, 1e30, 1e36])
def test_accuracy_does_not_depend_on_the_units(algorithm, scale, instruction_set):
    layer = Layer(1, 17, 19, (30, 31), 3, padding=1)
    input, weight, *_ = layer.draw()
    output = layer.forward(arrange(input * scale, "channels_last", np.float32), np.float32(weight), algorithm=algorithm)
    assert_accurate(output, layer.expected_output(input * scale, weight))

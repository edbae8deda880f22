"""Gradients checked against the forward pass itself, and `needs`."""

import itertools

import numpy as np
import pytest
from conv_layers import KINDS
from conv_strategies import any_layers
from harness import ALGORITHMS, ORDERS, PADDING_MODES, Layer, arrange_all, assert_accurate, solved
from hypothesis import given, settings
from hypothesis import strategies as st

NAMES = ("input", "weight", "bias")
SMALL = [Layer(2, 2, 3, (4, 5), 3, (1, 2), ((2, 1), (3, 5)), (2, 1), padding_mode=mode) for mode in PADDING_MODES]
SMALL += [
    Layer(2, 2, 2, (5, 6), 3, padding="same"),
    Layer(1, 4, 6, (11,), 4, 3, "causal", groups=2),
    Layer(1, 2, 2, (3, 4, 3), (2, 3, 1), padding="full", groups=2),
    Layer(2, 2, 3, (7,), 4, 3, 2, output_padding=2),
    Layer(1, 4, 2, (3, 4), 3, 2, 1, (1, 2), groups=2, output_padding=(1, 0)),
    Layer(1, 2, 2, (2, 3, 2), 2, (1, 2, 3), output_padding=0),
]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("layer", SMALL, ids=str)
def test_finite_differences(layer, algorithm):
    *arrays, grad_output = layer.draw()
    with layer.allowing_refusal(algorithm):
        gradients = layer.backward(grad_output, *arrays[:2], algorithm=algorithm)
        for array, gradient in zip(arrays, gradients, strict=True):
            for element in np.ndindex(array.shape):
                before = layer.forward(*arrays)
                array[element] += 0.5  # The output is linear in each argument, so a long step is exact.
                slope = np.vdot(layer.forward(*arrays) - before, grad_output) / 0.5
                array[element] -= 0.5
                assert abs(gradient[element] - slope) < 1e-11


@settings(max_examples=100)
@given(layer=any_layers, algorithm=st.sampled_from(ALGORITHMS), order=st.sampled_from(ORDERS))
def test_adjoint_identity(layer, algorithm, order, instruction_set):
    input, weight, _, grad_output = arrange_all(layer.draw(1), order, np.float64)
    with layer.allowing_refusal(algorithm):
        output = layer.forward(input, weight, algorithm=algorithm)
        gradients = layer.backward(grad_output, input, weight, algorithm=algorithm)
        product = (output * grad_output).sum()
        close = pytest.approx(product, abs=1e-12 * (np.abs(output * grad_output).sum() + 1), rel=0)
        assert (input * gradients.input).sum() == close
        assert (weight * gradients.weight).sum() == close


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("layer", KINDS, ids=str)
def test_only_the_needed_gradients_are_returned(layer, algorithm):
    (input, weight, _, grad_output), (_, *expected) = solved(layer)
    for needs in itertools.chain.from_iterable(itertools.combinations(NAMES, count) for count in range(4)):
        with layer.allowing_refusal(algorithm):
            gradients = layer.backward(grad_output, input, weight, algorithm=algorithm, needs=needs)
            assert gradients._fields == NAMES
            for name, gradient, values in zip(NAMES, gradients, expected, strict=True):
                if name in needs:
                    assert_accurate(gradient, values, f"{name} of {needs}")
                else:
                    assert gradient is None


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("layer", KINDS, ids=str)
def test_the_gradient_of_a_sum_may_be_one_broadcast_number(layer, algorithm, instruction_set):
    input, weight, bias, _ = layer.draw()
    arrays = input, weight, bias, np.broadcast_to(1.0, layer.output_shape)
    with layer.allowing_refusal(algorithm):
        layer.assert_results(layer.results(*arrays, algorithm=algorithm), layer.expected_results(*arrays))

"""`activation=` gives PyTorch's functions, in every method of convolution and every layout."""

import numpy as np
import pytest
from scipy import special

import fastconv as fc

FORMULAS = {
    "silu": lambda x: x * special.expit(x),
    "gelu": lambda x: x * special.ndtr(x),
    "gelu_tanh": lambda x: x * special.expit(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3)),
    "hard_swish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "hard_sigmoid": lambda x: np.clip(x + 3, 0, 6) / 6,
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "sigmoid": special.expit,
    "tanh": np.tanh,
}
# The function, the shapes of the input and the weights, and the other arguments.
METHODS = {
    "pointwise": (fc.conv2d, (2, 20, 9, 11), (37, 20, 1, 1), {}),
    "direct": (fc.conv2d, (2, 5, 9, 11), (32, 5, 3, 3), {"padding": 1, "algorithm": "direct"}),
    "few outputs": (fc.conv2d, (1, 4, 9, 70), (3, 4, 3, 3), {"algorithm": "direct"}),
    "groups": (fc.conv2d, (1, 40, 7, 8), (38, 20, 3, 3), {"groups": 2}),
    "depthwise": (fc.conv2d, (2, 43, 13, 21), (43, 1, 3, 3), {"groups": 43, "padding": 1}),
    "winograd": (fc.conv2d, (2, 17, 14, 19), (35, 17, 3, 3), {"algorithm": "winograd"}),
    "dilated winograd": (fc.conv2d, (1, 17, 14, 19), (18, 17, 3, 3), {"algorithm": "winograd", "dilation": 2}),
    "far winograd": (fc.conv1d, (1, 17, 150), (18, 17, 3), {"algorithm": "winograd", "dilation": 11}),
    "fft": (fc.conv1d, (2, 3, 500), (5, 3, 70), {"algorithm": "fft"}),
    "phases": (fc.conv_transpose2d, (1, 9, 30, 41), (9, 19, 4, 4), {"stride": 2, "padding": 1}),
    "scatter": (fc.conv_transpose2d, (3, 64, 3, 3), (64, 19, 5, 5), {"stride": 2}),
    "gaps": (fc.conv_transpose2d, (1, 4, 5, 6), (4, 9, 2, 2), {"stride": 3}),
    "volume": (fc.conv3d, (1, 3, 5, 6, 7), (17, 3, 3, 3, 3), {}),
}


def channels_inside(array):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, 1, -1)), -1, 1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", FORMULAS)
def test_values_are_within_a_few_roundings(name, dtype, instruction_set):
    limits, random = np.finfo(dtype), np.random.default_rng(0)
    sizes = np.r_[random.uniform(0, 9, 20000), np.geomspace(1e-30, 1e12, 4000), 0, 3]
    x = np.r_[sizes, -sizes].astype(dtype)
    found = fc.conv1d(x[None], np.ones((1, 1, 1), dtype), activation=name)[0]
    expected = FORMULAS[name](x.astype(np.float64))
    # GELU and the hard functions add one to a number near minus one, as PyTorch does.
    slack = 0 if name in ("silu", "mish", "sigmoid", "tanh") else np.abs(x) + (name == "hard_sigmoid")
    assert (np.abs(found - expected) <= 6 * limits.eps * (np.abs(expected) + slack) + 1000 * limits.tiny).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", FORMULAS)
def test_extremes(name, dtype, instruction_set):
    largest = np.finfo(dtype).max
    x = np.array([np.nan, np.inf, largest, -largest], dtype)
    bounded = [np.nan, 1, 1, -1 if name == "tanh" else 0]
    expected = bounded if name in ("sigmoid", "hard_sigmoid", "tanh") else [np.nan, np.inf, largest, 0]
    np.testing.assert_array_equal(fc.conv1d(x[None], np.ones((1, 1, 1), dtype), activation=name)[0], expected)


@pytest.mark.parametrize("layout", [np.asarray, channels_inside])
@pytest.mark.parametrize("method", METHODS)
def test_every_method_applies_it_once(method, layout, instruction_set):
    function, shape, weight_shape, options = METHODS[method]
    random = np.random.default_rng(0)
    input, weight = layout(random.standard_normal(shape, np.float32)), random.standard_normal(weight_shape, np.float32)
    input[(0, 0, *[2] * (input.ndim - 2))] = np.nan  # which Winograd's guard sends to direct sums
    bias, slopes = random.standard_normal((2, function(input, weight, **options).shape[1]), np.float32)
    plain = function(input, weight, bias, **options)
    found = function(input, weight, bias, activation="silu", **options)
    np.testing.assert_allclose(found, FORMULAS["silu"](plain), rtol=1e-6, atol=1e-30)
    found = function(input, weight, bias, activation=("prelu", slopes), **options)
    np.testing.assert_array_equal(
        found, np.where(plain < 0, plain * slopes.reshape(-1, *[1] * (input.ndim - 2)), plain)
    )


def test_a_convolution_object_adds_the_residual_first_and_keeps_its_slopes():
    random = np.random.default_rng(0)
    input, residual = random.standard_normal((2, 2, 9, 5, 6))
    weight, slopes = random.standard_normal((9, 9, 1, 1)), random.standard_normal(9)
    conv, plain = fc.Convolution(weight, activation=("prelu", slopes)), fc.conv2d(input, weight) + residual
    expected = np.where(plain < 0, plain * slopes[:, None, None], plain)
    slopes[:] = 0
    np.testing.assert_allclose(conv(input, residual=residual), expected, atol=1e-13)
    np.testing.assert_array_equal(fc.conv2d(input, weight, activation=("prelu", slopes)).min(), 0)


@pytest.mark.parametrize(
    ("activation", "message"),
    [(("prelu", [1, 2]), "each of the 3 output"), (("prelu", [1, np.nan, 2]), "finite"), ("swish", "'silu'")],
)
def test_bad_activations_are_named(activation, message):
    with pytest.raises(ValueError, match=message):
        fc.conv1d(np.ones((1, 4)), np.ones((3, 1, 1)), activation=activation)

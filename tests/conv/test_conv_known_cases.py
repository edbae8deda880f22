"""Inputs that other libraries got wrong, with values worked out by hand."""

import numpy as np
import pytest
from harness import ALGORITHMS, DTYPES, ORDERS, arrange, assert_accurate

import fastconv as fc

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("instruction_set")]
every_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)
every_order = pytest.mark.parametrize("order", ORDERS)
without_winograd = pytest.mark.parametrize("algorithm", ["auto", "direct", "im2col", "fft"])


@without_winograd
@pytest.mark.parametrize("dtype", DTYPES)
def test_same_padding_puts_the_odd_element_last(algorithm, dtype):
    input, weight = np.array([[[1, 2, 3, 4, 5]]], dtype), np.array([[[1, 10]]], dtype)
    output = fc.conv1d(input, weight, dilation=3, padding="same", algorithm=algorithm)
    assert_accurate(output, np.array([[[30, 41, 52, 3, 4]]]))


@pytest.mark.parametrize("algorithm", ["auto", "direct", "im2col"])
def test_same_padding_is_never_negative(algorithm):
    assert fc.conv1d([[[1, 2, 3]]], [[[1]]], stride=3, padding="same", algorithm=algorithm).tolist() == [[[1]]]


@without_winograd
@every_order
def test_groups_keep_to_their_own_channels(algorithm, order):
    input = np.zeros((1, 4, 3, 3), np.float32)
    input[:, -1] = 1
    output = fc.conv2d(arrange(input, order), np.ones((16, 2, 1, 1), np.float32), groups=2, algorithm=algorithm)
    assert not output[:, :8].any()
    assert_accurate(output[:, 8:], np.ones((1, 8, 3, 3)))


@every_algorithm
@every_order
@pytest.mark.parametrize("channels", [1, 24])
def test_causal_padding_never_looks_ahead(algorithm, order, channels):
    input = np.ones((16, channels, 12), np.float32)
    input[..., -4:] = np.nan
    weight = np.ones((channels, channels, 3), np.float32)
    output = fc.conv1d(arrange(input, order), weight, padding="causal", algorithm=algorithm)
    assert np.isnan(output[..., 8:]).all()
    assert_accurate(output[..., :8], np.broadcast_to([1, 2, 3, 3, 3, 3, 3, 3], (16, channels, 8)) * channels)


@every_algorithm
@pytest.mark.parametrize("dtype", DTYPES)
def test_one_window(algorithm, dtype):
    input = np.array([[[[1, 0.6, 0.3], [1, 0, 0], [1, 1, 0]]]], dtype)
    weight = np.array([[[[0, 1, 0], [1, 2, 1], [0, 1, 0]]]], dtype)
    assert_accurate(fc.conv2d(input, weight, algorithm=algorithm), np.full((1, 1, 1, 1), 2.6))


@without_winograd
def test_bytes_neither_wrap_nor_saturate(algorithm):
    pixels = np.array([[(20, 202, 56), (100, 198, 176), (132, 66, 100)]], np.uint8)
    weight = np.array([-0.5, 1, -0.5], np.float32).reshape(1, 3, 1, 1)
    output = fc.conv2d(pixels, weight, data_format="channels_last", algorithm=algorithm)
    assert output.dtype == np.float32
    assert_accurate(output, np.array([[[164], [60], [-50]]]))


def test_transposed_convolution_stamps_the_kernel():
    output = fc.conv_transpose1d([[[1, 100]]], [[[1, 2, 3]]], [0.5], stride=2, output_padding=1)
    assert output.tolist() == [[[1.5, 2.5, 103.5, 200.5, 300.5, 0.5]]]


@pytest.mark.parametrize(
    ("mode", "uses"),
    [
        ("zeros", [1, 1, 1, 1]),
        ("reflect", [1, 2, 3, 1]),
        ("symmetric", [2, 2, 1, 2]),
        ("replicate", [3, 1, 1, 2]),
        ("circular", [2, 1, 2, 2]),
    ],
)
def test_a_border_folds_its_gradient_back(mode, uses):
    arrays = np.ones((1, 1, 7)), np.ones((1, 1, 4)), np.ones((1, 1, 1))
    assert fc.conv1d_backward(*arrays, padding=[(2, 1)], padding_mode=mode).input.tolist() == [[uses]]

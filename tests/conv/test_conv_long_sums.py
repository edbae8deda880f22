"""Sums over tens of millions of positions. Equal terms are the hard case, because they all round the same way."""

import numpy as np
import pytest
from harness import DTYPES, TOLERANCE, arrange

import fastconv as fc

ORDERS = ("channels_first", "channels_last", "fortran")
VALUE, GRADIENT = 0.7311, 0.1379  # the sums of rounder numbers can be right by luck


def repeated(value, shape, order, dtype):
    """One stored sample stands for the whole batch."""
    return np.broadcast_to(arrange(np.full((1, *shape[1:]), value, dtype), order), shape)


def assert_all_near(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=TOLERANCE[actual.dtype])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("channels", "groups"), [(1, 1), (4, 1), (2, 2)])
def test_weight_and_bias_gradients(channels, groups, order, dtype, instruction_set):
    shape = (4000, channels, 100, 100)
    input, grad_output = repeated(VALUE, shape, order, dtype), repeated(GRADIENT, shape, order, dtype)
    weight = np.ones((channels, channels // groups, 1, 1), dtype)
    gradients = fc.conv2d_backward(grad_output, input, weight, groups=groups, needs=("weight", "bias"))
    assert_all_near(gradients.bias, 4e7 * float(dtype(GRADIENT)))
    assert_all_near(gradients.weight, 4e7 * float(dtype(GRADIENT)) * float(dtype(VALUE)))


def test_a_weight_gradient_whose_sum_is_not_shared_among_tasks(instruction_set):
    input = repeated(VALUE, (500, 256 * 4, 1000), "channels_first", np.float32)
    grad_output = repeated(GRADIENT, (500, 256 * 16, 1000), "channels_first", np.float32)
    weight = np.ones((256 * 16, 4, 1), np.float32)
    gradient = fc.conv1d_backward(grad_output, input, weight, groups=256, needs="weight").weight
    assert_all_near(gradient, 5e5 * float(np.float32(GRADIENT)) * float(np.float32(VALUE)))


def test_an_infinity_in_a_long_sum_stays_one(instruction_set):
    input = np.ones((1, 4, 6_000_000), np.float32)
    grad_output = np.broadcast_to(np.float32(1), input.shape)
    input[0, 0, 5] = np.inf
    gradient = fc.conv1d_backward(grad_output, input, np.ones((4, 4, 1), np.float32), needs="weight").weight
    assert (gradient[:, 0] == np.inf).all() and (gradient[:, 1:] == 6e6).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("order", ORDERS)
def test_averages(order, dtype, instruction_set):
    input = np.full((1, 2, 3001, 3333), VALUE, dtype)
    input[:, 1, -1] += 3001
    input = arrange(input, order)
    means = (3000 * input[0, :, 0, 0].astype(float) + input[0, :, -1, 0]) / 3001
    assert_all_near(fc.adaptive_avg_pool2d(input, 1).ravel(), means)
    assert_all_near(fc.avg_pool2d(input, (3001, 1111)), np.broadcast_to(means[:, None, None], (1, 2, 1, 3)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("data_format", ["channels_first", "channels_last"])
@pytest.mark.parametrize(
    ("channels", "taps", "outputs", "length"),
    [(1 << 20, 1, 2, 1), ((1 << 22) + 1, 1, 1, 1), (100_003, 9, 3, 20), (1, 1 << 21, 1, 70), (5, 1 << 17, 17, 3)],
)
def test_windows(channels, taps, outputs, length, data_format, dtype, instruction_set):
    input = np.broadcast_to(dtype(VALUE), (1, channels, length + taps - 1))
    input = input if data_format == "channels_first" else input.swapaxes(1, 2)
    weight = np.full((outputs, channels, taps), GRADIENT, dtype)
    result = fc.conv1d(input, weight, data_format=data_format, algorithm="direct")
    assert_all_near(result, channels * taps * float(dtype(VALUE)) * float(dtype(GRADIENT)))


@pytest.mark.parametrize("data_format", ["channels_first", "channels_last"])
@pytest.mark.parametrize(("channels", "outputs", "size"), [(7282, 20, 4), (9103, 1, 17), (16384, 3, 5)])
def test_long_windows_of_unlike_terms(channels, outputs, size, data_format, instruction_set):
    random = np.random.default_rng(0)
    input, weight, bias, residual = (
        random.standard_normal(shape, np.float32)
        for shape in [(channels, size, size), (outputs, channels, 3, 3), outputs, (outputs, size, size)]
    )
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(input, ((0, 0), (1, 1), (1, 1))), (3, 3), (1, 2))
    expected = np.einsum("cyxij,ocij->oyx", windows, weight, dtype=float) + bias[:, None, None] + residual
    if data_format == "channels_last":
        input, residual, expected = (np.moveaxis(array, 0, -1).copy() for array in (input, residual, expected))
    layer = fc.Convolution(weight, bias, padding=1, activation="relu", data_format=data_format, algorithm="direct")
    np.testing.assert_allclose(layer(input, residual=residual), np.maximum(expected, 0), rtol=0, atol=1e-3)

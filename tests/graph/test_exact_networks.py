"""Frozen models and ONNX files are exact on whole numbers, and on where a mask reaches."""

import numpy as np
import pytest
import reference
from onnx_models import Builder

from fastconv import nn
from fastconv.onnx import load

SHAPES = {"winograd": ((2, 32, 24, 24), (32, 32, 3, 3)), "fft": ((1, 2, 12000), (2, 2, 2400))}


def whole_numbers(*shapes):
    random = np.random.default_rng(0)
    return [random.integers(-9, 10, shape).astype(np.float32) for shape in shapes]


@pytest.mark.parametrize("algorithm", SHAPES)
@pytest.mark.parametrize("scale", [1, 0.5, 0.1])
def test_floor_of_whole_sums(algorithm, scale, instruction_set):
    input, weight = whole_numbers(*SHAPES[algorithm])
    b = Builder()
    sums = b.Conv("x", weight)
    network = load(b.model(b.Floor(sums if scale == 1 else b.Mul(sums, float(scale)))))
    expected = np.floor(reference.conv(input, weight).astype(np.float32) * np.float32(scale))
    network(input + 0.3)
    np.testing.assert_array_equal(network(input), expected)


@pytest.mark.parametrize("value", [1, 0.3])
def test_a_mask_dilated_by_a_dense_convolution(value, instruction_set):
    mask = (np.random.default_rng(0).random((1, 32, 24, 24)) < 0.1).astype(np.float32)
    weight = np.eye(32, dtype=np.float32)[:, :, None, None] * np.full((3, 3), value, np.float32)
    b = Builder()
    network = load(b.model(b.Greater(b.Conv("x", weight), 0.0)))
    np.testing.assert_array_equal(network(mask), reference.conv(mask, weight) > 0)


def test_frozen_layers_in_turn(instruction_set):
    input, *weights = whole_numbers((2, 32, 24, 24), (32, 32, 3, 3), (32, 32, 3, 3))
    layers = [nn.Conv2d(32, 32, 3, bias=False) for _ in weights]
    for layer, weight in zip(layers, weights, strict=True):
        layer.weight.data[...] = weight
    model = nn.Sequential(layers[0], nn.ReLU(), layers[1])
    expected = reference.conv(reference.conv(input, weights[0], activation="relu"), weights[1])
    np.testing.assert_array_equal(model.freeze()(input), expected)
    np.testing.assert_array_equal(model(input), expected)


def test_a_batch_norm_after_whole_weights_keeps_equal_sums_equal(instruction_set):
    input, weight = whole_numbers(*SHAPES["winograd"])
    conv, norm = nn.Conv2d(32, 32, 3, bias=False), nn.BatchNorm2d(32)
    conv.weight.data[...], norm.running_var[...] = weight, 7
    sums, output = reference.conv(input, weight), nn.Sequential(conv, norm).freeze()(input)
    np.testing.assert_array_equal(np.sign(output), np.sign(sums))
    assert len(np.unique(output)) == len(np.unique(sums))

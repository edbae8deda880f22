"""Sums stay accurate however long they are. Equal terms are the worst case, because their rounding errors add up."""

import gc
import tracemalloc

import numpy as np
import pytest
from nn_cases import assert_close

from fastconv import nn

LONG = 1 << 20
TOLERANCES = {np.float32: 3e-6, np.float64: 1e-14}


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_softmax(axis, order, dtype):
    line = np.where(np.arange(LONG + 7) % 2, -0.3, 0).astype(dtype)
    x = np.asarray(np.moveaxis(np.broadcast_to(line, (2, 2, len(line))), 2, axis), order=order)
    powers = np.exp(line.astype(np.float64))
    shares, layer = powers / powers.sum(), nn.Softmax(axis)
    assert_close(np.moveaxis(layer(x), axis, 2)[1, 1], shares, TOLERANCES[dtype])
    expected = shares * (line - np.sum(shares * line))
    assert_close(np.moveaxis(layer.backward(x), axis, 2)[1, 1], expected, TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("shape", [(LONG, 2), (2, LONG), (1, 3, 1024, 1024)])
def test_losses(shape, dtype, instruction_set):
    x, tolerance = np.full(shape, 0.1, dtype), TOLERANCES[dtype]
    value = float(x.flat[0])
    assert nn.mse_loss(x, 0 * x)[0] == pytest.approx(value**2, rel=tolerance, abs=0)
    assert nn.binary_cross_entropy(x, 0 * x)[0] == pytest.approx(-np.log1p(-value), rel=tolerance, abs=0)
    assert nn.binary_cross_entropy_with_logits(x, 0 * x)[0] == pytest.approx(
        np.logaddexp(0, value), rel=tolerance, abs=0
    )
    x[:, 0] = 1
    expected = np.log1p((shape[1] - 1) * np.exp(value - 1))
    loss = nn.cross_entropy(x, np.zeros_like(x[:, 0], np.uint8), weight=np.full(shape[1], 0.1))[0]
    assert loss == pytest.approx(expected, rel=10 * tolerance, abs=0)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_the_gradient_of_a_large_magnification(mode, instruction_set):
    layer = nn.Upsample(LONG, mode=mode)
    output = layer(np.ones((1, 3, 1), np.float32))
    assert_close(layer.backward(np.full(output.shape, 0.1, np.float32)), np.full((1, 3, 1), 0.1 * LONG), 3e-6)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Linear(2, 3), (4 * LONG, 2)),
        (lambda: nn.Linear(LONG // 8, 2), (2, LONG // 8)),
        (lambda: nn.Linear(2, LONG // 8), (2, 2)),
        (lambda: nn.Sequential(nn.Conv1d(1, 2, 3), nn.ReLU()), (1, 1, 4 * LONG)),
        (lambda: nn.Conv2d(2, 2, 3, groups=2), (1, 2, 2048, 1024)),
        (lambda: nn.Conv2d(16, 16, 3), (4, 16, 256, 256)),
        (lambda: nn.ConvTranspose2d(1, 2, 2, 2), (2, 1, 1024, 512)),
        (lambda: nn.BatchNorm2d(2).eval(), (2, 2, 1024, 1024)),
        (lambda: nn.AdaptiveAvgPool2d(1), (1, 2, 2048, 1024)),
        (lambda: nn.AdaptiveAvgPool1d(LONG), (1, 2, 1)),
        (lambda: nn.AvgPool1d(LONG), (1, 2, LONG)),
        (lambda: nn.AvgPool1d(4001, 1, 2000), (1, 2, 4001)),
        (lambda: nn.MaxPool1d(4001, 1, 2000), (1, 2, 4001)),
    ],
)
def test_layers_and_their_gradients(make, shape):
    def results(dtype):
        model = make().astype(dtype)
        for parameter in model.parameters():
            parameter.data = np.full(parameter.shape, 0.3, np.float32)
        output = model(np.full(shape, 0.7, np.float32).astype(dtype))
        gradient = model.backward(np.full(output.shape, 0.1, np.float32))
        return output, gradient, *(parameter.grad for parameter in model.parameters())

    for pair in zip(results(np.float32), results(np.float64), strict=True):
        assert_close(*pair, 1e-5)


def test_batch_statistics(instruction_set):
    x = np.resize(np.float32([0.1, 0.1, 0.7, 0.7]), (4 * LONG, 2))
    layer = nn.BatchNorm1d(2, eps=0, momentum=None)
    assert_close(layer(x), np.sign(x - 0.4), 3e-6)
    assert_close(layer.running_mean, [0.4, 0.4], 3e-6)


def test_the_accuracy_of_many_small_labels():
    labels = np.ones((2, 300, 300), np.int8)
    assert nn.evaluate(nn.Identity(), np.stack([0 * labels, labels], 1), labels).accuracy == 1


def test_upsampling_many_lengths_keeps_little():
    layer = nn.Upsample(scale_factor=2, mode="linear")
    tracemalloc.start()
    try:
        for length in range(160_000, 160_012):
            layer.backward(layer(np.zeros((1, 1, length), np.float32)))
        gc.collect()
        kept = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert kept < 48 << 20

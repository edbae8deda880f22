"""Finite differences, which need no other library."""

import numpy as np
import pytest
from nn_cases import CASES, build, check_gradients, random_like

from fastconv import nn


@pytest.mark.sanitized
@pytest.mark.parametrize("name", CASES)
def test_training_mode(name, instruction_set):
    check_gradients(*build(name))


@pytest.mark.parametrize("name", [name for name in CASES if "norm" in name])
def test_evaluation_mode(name):
    model, x = build(name)
    check_gradients(model.eval(), x)


def test_dropout(instruction_set):
    check_gradients(nn.Dropout(0.4), build("relu")[1])


def test_a_layer_without_weights_may_stand_twice():
    relu, pool = nn.ReLU(), nn.MaxPool2d(2)
    model = nn.Sequential(nn.Conv2d(4, 4, 1), relu, pool, nn.Conv2d(4, 4, 1), relu, pool)
    check_gradients(model.astype(np.float64), build("relu")[1])


def test_a_users_layer_may_hold_and_extend_ours():
    class Doubled(nn.Conv2d):
        def forward(self, x):
            return 2 * super().forward(x)

        def backward(self, gradient):
            return super().backward(2 * gradient)

    class Gate(nn.Layer):
        def __init__(self):
            self.paths = [Doubled(4, 4, 1), nn.Sequential(Doubled(4, 4, 1), nn.ReLU(), nn.Sigmoid())]

        def forward(self, x):
            self.outputs = [path(x) for path in self.paths]
            return self.outputs[0] * self.outputs[1]

        def backward(self, gradient):
            pairs = zip(self.paths, reversed(self.outputs), strict=True)
            return sum(path.backward(gradient * other) for path, other in pairs)

    model = nn.Sequential(Gate(), nn.ReLU()).astype(np.float64)
    assert list(model.state_dict())[::2] == ["0.paths.0.weight", "0.paths.1.0.weight"]
    check_gradients(model, build("relu")[1])


def test_gradients_add_up_until_a_step():
    model, x = build("conv norm relu pool 2d")
    gradient = random_like(model(x))
    model.backward(gradient)
    once = [parameter.grad for parameter in model.parameters()]
    model(x)
    model.backward(gradient)
    for parameter, first in zip(model.parameters(), once, strict=True):
        np.testing.assert_array_equal(parameter.grad, 2 * first)
    nn.SGD(model.parameters()).step()
    assert all(parameter.grad is None for parameter in model.parameters())

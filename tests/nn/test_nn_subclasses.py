"""A `forward` without a `backward` gets the right gradient or an error."""

import pickle

import numpy as np
import pytest
from nn_cases import CASES, Gain, as_tuple, assert_close, build, check_gradients, random_like

from fastconv import nn


class Linear(nn.Linear):
    def forward(self, x):
        return 3 * super().forward(x)


def test_three_times_a_linear_layer(tmp_path):
    layer = Linear(1, 1)
    layer.weight = [[1]]
    for model in (layer, nn.Sequential(layer), pickle.loads(pickle.dumps(layer))):
        model.zero_grad()
        assert model.backward(np.ones_like(model.forward(np.float32([[2]])))) == 3
        assert [parameter.grad.item() for parameter in model.parameters()] == [6, 3]
    nn.save(layer, tmp_path / "model")
    with pytest.raises(ValueError, match="pass the class in custom_layers"):
        nn.load(tmp_path / "model")


@pytest.mark.parametrize("name", [name for name in CASES if "1d" not in name and "3d" not in name])
def test_a_subclass_of_any_layer(name, tmp_path):
    inner, x = build(name)

    class Changed(type(inner)):
        def forward(self, x):
            output = super().forward(x / 2)
            return tuple(3 * part for part in output) if isinstance(output, tuple) else 3 * output

    expected = [3 * part for part in as_tuple(inner.predict(x / 2))]
    inner.__class__ = Changed
    model = nn.Sequential(inner)
    nn.save(model, tmp_path / "model")
    runs = [model.predict, nn.load(tmp_path / "model", [Changed, Gain]).predict]
    for run in runs + ([model.freeze()] if model.parameters() and name != "heads" else []):
        for pair in zip(as_tuple(run(x)), expected, strict=True):
            assert_close(*pair, 1e-12)
    check_gradients(model, x)


class Custom(nn.Linear):
    def __init__(self, function):
        super().__init__(4, 4)
        self.function, self.other, self.gains = function, nn.Linear(4, 4), nn.Parameter(np.arange(1, 5))

    def forward(self, x):
        return self.function(self, x, super().forward)


def custom(function):
    nn.manual_seed(0)
    return nn.Sequential(Custom(function)).astype(np.float64), np.random.default_rng(0).normal(size=(50, 4))


def logging(layer, x, inner):
    output = inner(x) * layer.gains.data + layer.other(x)
    layer.note = f"{output.shape} {float(np.mean(output))}"
    return output


@pytest.mark.parametrize(
    "function",
    [
        lambda layer, x, inner: inner(inner(x)) * layer.gains.data + layer.other(x),
        lambda layer, x, inner: inner(x) / (1 + np.exp(-layer.other(x))) - x**2 * np.log(layer.gains.data),
        lambda layer, x, inner: np.maximum(inner(x), layer.other(x)) + np.minimum(abs(x), 0.7) ** layer.gains.data,
        lambda layer, x, inner: np.tanh(inner(x))[:, [0, 0, 3]] * np.sqrt(layer.gains.data[1:]) + layer.other(x)[:, :1],
        lambda layer, x, inner: (np.square(inner(x)) * (x > 0) + layer.other(+x) * layer.gains.data).reshape(-1, 2),
        logging,
    ],
)
def test_derived_gradients(function):
    check_gradients(*custom(function))


def in_place(layer, x, inner):
    output = inner(x)
    part = output[:, :2]
    part *= 3
    return output


def behind_its_back(layer, x, inner):
    output = inner(x)
    np.asarray(output)[:, 0] = 0
    return output


@pytest.mark.parametrize(
    "function",
    [
        lambda layer, x, inner: np.arctan(inner(x)),
        lambda layer, x, inner: inner(np.cumsum(x, 1)),
        lambda layer, x, inner: inner(x) * 2 + np.asarray(x),
        lambda layer, x, inner: inner(x) / float(x.max()),
        lambda layer, x, inner: inner(x) + layer.other.predict(x),
        lambda layer, x, inner: inner(x) * np.linalg.norm(layer.weight.data, 2),
        in_place,
        behind_its_back,
    ],
)
def test_what_cannot_be_derived_runs_but_has_no_gradient(function):
    model, x = custom(function)
    expected, output = model.predict(x), model(x)
    assert_close(output, expected, 1e-14)
    with pytest.raises(NotImplementedError, match=r"define Custom\.backward"):
        model.backward(output)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_first_layer_may_do_anything_to_the_data():
    model, x = custom(lambda layer, x, inner: inner(np.sin(x)))
    optimizer = nn.SGD(model.parameters(), 0.5)
    losses = [nn.train_step(model, optimizer, x, np.sin(x), nn.mse_loss) for _ in range(50)]
    assert losses[-1] < losses[0] / 100


def test_a_layer_that_keeps_its_input_cannot_run_again_before_backward():
    model, x = nn.Sequential(Gain()), np.ones((2, 3))
    output = model(x)
    model[0].predict(2 * x)
    with pytest.raises(RuntimeError, match="Gain keeps only its latest input"):
        model.backward(random_like(output))


def test_dropout_that_always_drops_does_so_when_frozen():
    class Always(nn.Dropout):
        training = True

    assert not Always(1).freeze()(np.ones((1, 8), np.float32)).any()


def test_call_cannot_be_overridden():
    with pytest.raises(TypeError, match="define forward"):
        type("Called", (nn.ReLU,), {"__call__": lambda self, x: x})

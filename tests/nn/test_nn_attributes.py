"""An attribute that is set on a layer is honoured everywhere, or refused by name."""

import numpy as np
import pytest
from nn_cases import assert_close, assert_same_state, random_like

from fastconv import nn

X = np.random.default_rng(0).normal(size=(3, 4, 8, 8)).astype(np.float32)
CONV = {"in_channels": 4, "out_channels": 4, "kernel_size": 3}


@pytest.mark.parametrize(
    ("kind", "arguments", "name", "value"),
    [
        (nn.Conv2d, CONV, "stride", 2),
        (nn.Conv2d, CONV, "dilation", [2, 1]),
        (nn.Conv2d, CONV, "padding", "same"),
        (nn.Conv2d, CONV, "padding", np.int64(1)),
        (nn.Conv2d, {**CONV, "padding": 1}, "padding_mode", "reflect"),
        (nn.ConvTranspose2d, {**CONV, "stride": 2}, "output_padding", 1),
        (nn.BatchNorm2d, {"num_features": 4}, "eps", 0.5),
        (nn.BatchNorm2d, {"num_features": 4}, "momentum", None),
        (nn.MaxPool2d, {"kernel_size": 2, "stride": 2}, "kernel_size", 3),
        (nn.MaxPool2d, {"kernel_size": 3}, "ceil_mode", True),
        (nn.AvgPool2d, {"kernel_size": 2}, "divisor_override", 3),
        (nn.AdaptiveAvgPool2d, {"output_size": 1}, "output_size", 3),
        (nn.Dropout, {}, "p", 0.1),
        (nn.LeakyReLU, {}, "negative_slope", 0.3),
        (nn.Softmax, {}, "dim", -1),
        (nn.Flatten, {}, "start_dim", 2),
        (nn.Standardize, {}, "std", 255),
        (nn.Standardize, {}, "mean", np.arange(4)),
        (nn.Upsample, {"scale_factor": 2}, "mode", "bilinear"),
        (nn.Upsample, {"scale_factor": 2}, "scale_factor", 3),
    ],
)
def test_a_setting_acts_as_the_argument_does(kind, arguments, name, value, tmp_path):
    def make(**changes):
        nn.manual_seed(0)
        return nn.Sequential(nn.BatchNorm2d(4), kind(**{**arguments, **changes}))

    def results(model):
        nn.manual_seed(1)
        output = model(X)
        nn.save(model, tmp_path / "model")
        return output, model.backward(random_like(output)), model.freeze()(X), nn.load(tmp_path / "model").predict(X)

    model, expected = make(), make(**{name: value})
    model.predict(X)
    setattr(model[1], name, value)
    for pair in zip(results(model), results(expected), strict=True):
        np.testing.assert_array_equal(*pair)
    assert model.summary(X.shape) == expected.summary(X.shape)
    assert_same_state(model, expected.state_dict())


def conv():
    return nn.Conv2d(**CONV)


def norm():
    return nn.BatchNorm2d(4)


@pytest.mark.parametrize(
    ("make", "name", "value"),
    [
        (conv, "stride", 0),
        (conv, "strides", 2),
        (conv, "kernel_size", 5),
        (conv, "groups", 2),
        (conv, "in_channels", 1),
        (conv, "output_padding", 1),
        (conv, "weight", nn.Parameter(np.zeros((4, 1, 3, 3)))),
        (conv, "weight", None),
        (conv, "bias", np.zeros(3)),
        (conv, "trainable", False),
        (conv, "require_grad", False),
        (conv, "forward", np.negative),
        (lambda: nn.ConvTranspose2d(**CONV), "padding_mode", "reflect"),
        (lambda: nn.Linear(4, 4), "out_features", 2),
        (norm, "track_running_stats", False),
        (norm, "affine", False),
        (norm, "bias", None),
        (norm, "running_mean", None),
        (norm, "running_var", np.ones(1)),
        (norm, "momentum", 2),
        (lambda: nn.BatchNorm2d(4, affine=False), "weight", nn.Parameter(np.ones(4))),
        (nn.Dropout, "p", 1.5),
        (nn.ReLU, "negative_slope", 0.1),
        (lambda: nn.AvgPool2d(2), "dilation", 2),
        (lambda: nn.Sequential(norm()), "momentum", 0.5),
    ],
)
def test_what_cannot_be_honoured_is_refused(make, name, value):
    layer = make()
    before, state = repr(layer), layer.state_dict()
    with pytest.raises((AttributeError, TypeError, ValueError), match=name):
        setattr(layer, name, value)
    assert repr(layer) == before
    assert_same_state(layer, state)


@pytest.mark.parametrize("bias", [None, [1, 2, 3, 4], nn.Parameter([1, 2, 3, 4])])
@pytest.mark.parametrize("had_bias", [False, True])
def test_a_bias_can_come_and_go(had_bias, bias, tmp_path):
    layer = nn.Conv2d(**CONV, bias=had_bias)
    layer.weight, layer.bias = np.zeros((4, 4, 3, 3)), bias
    nn.save(layer, tmp_path / "model")
    for run in (layer, layer.freeze(), nn.load(tmp_path / "model")):
        assert run(X)[0, :, 0, 0].tolist() == ([0] * 4 if bias is None else [1, 2, 3, 4])
    assert len(layer.parameters()) == 1 + (bias is not None)


def test_statistics_are_copied_in():
    layer, mean = norm(), np.arange(4)
    layer.running_mean, layer.running_var = mean, [4] * 4
    assert_close(layer.predict(X), (X - mean[:, None, None]) / 2, 1e-5)
    layer(X)
    assert mean.tolist() == [0, 1, 2, 3]


def test_a_size_takes_the_place_of_a_scale_factor():
    layer = nn.Upsample(scale_factor=2)
    layer.size = 5
    assert layer(X).shape == (3, 4, 5, 5) and layer.scale_factor is None


def test_notes_are_allowed_and_misspellings_are_not():
    model = nn.Sequential(conv())
    model.classes = ["cat", "dog"]
    assert model.classes == ["cat", "dog"]
    with pytest.raises(AttributeError, match="require_grad"):
        model[0].weight.require_grad = False


class Strided(nn.Conv2d):
    def __init__(self, gain=1.0):
        super().__init__(**CONV)
        self.gain, self.offset = 2 * gain, 0

    def forward(self, x):
        return super().forward(x) * self.gain + self.offset


def test_a_users_layer_is_saved_as_it_now_is(tmp_path):
    layer = Strided()
    layer.stride, layer.offset, layer.bias = 2, 5, None
    nn.save(layer, tmp_path / "model")
    np.testing.assert_array_equal(nn.load(tmp_path / "model", [Strided]).predict(X), layer.predict(X))

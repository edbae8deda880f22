"""Frozen models against `predict`, which shares none of the graph's fusion or memory plans."""

import pickle

import numpy as np
import pytest

from fastconv import nn


class Gain(nn.Layer):
    def __init__(self):
        self.gain = nn.Parameter(1.5)

    def forward(self, x):
        return x[..., ::2] * self.gain.data * (2 if self.training else 1)


class Negated(nn.Conv2d):
    def forward(self, x):
        return -super().forward(x)


def block(inputs, outputs, stride=1):
    shortcut = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)) if stride > 1 else None
    first = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
    second = nn.Conv2d(outputs, outputs, 3, padding="same"), nn.BatchNorm2d(outputs, affine=False)
    return nn.Sequential(nn.Residual(*first, *second, shortcut=shortcut), nn.ReLU())


def resnet():
    stem = nn.Standardize((0.1, 0.2, 0.3), -2), nn.Conv2d(3, 16, 5, 2, 2), nn.ReLU6(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d((2, 3)), nn.Flatten(), nn.Dropout(), nn.Linear(144, 20), nn.BatchNorm1d(20)
    return nn.Sequential(*stem, block(16, 16), block(16, 24, 2), *head, nn.LeakyReLU(0.2), nn.Softmax())


def unet():
    bottom = nn.Sequential(nn.AvgPool2d(2), nn.Conv2d(8, 8, 3, padding=2, dilation=2, padding_mode="circular"))
    learned = nn.Sequential(bottom, nn.ConvTranspose2d(8, 6, 3, 2, 1, 1, groups=2), nn.BatchNorm2d(6), nn.ReLU())
    smooth = nn.Sequential(nn.MaxPool2d(2), nn.Upsample(scale_factor=2, mode="bilinear"))
    joined = nn.Concat(nn.Identity(), learned, smooth)
    resized = nn.Upsample(scale_factor=1.3), nn.Upsample((9, 31), mode="bilinear", align_corners=True)
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), joined, nn.Conv2d(22, 2, 1), *resized, nn.Sigmoid())


def tower():
    value = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 1, bias=False), nn.Tanh())
    heads = nn.Heads(output=nn.Sequential(nn.Conv2d(16, 2, 1), nn.Flatten(2)), value=value)
    return nn.Sequential(input=nn.Conv2d(3, 16, 3), body=block(16, 16), heads=heads)


def custom():
    unfused = Gain(), Negated(4, 4, 1), nn.BatchNorm2d(4, track_running_stats=False)
    return nn.Sequential(nn.Conv2d(3, 4, 3), *unfused, nn.Conv2d(4, 4, 1))


def trained(build):
    nn.manual_seed(0)
    model, generator = build(), np.random.default_rng(0)
    state = model.state_dict()
    return model.load_state_dict(
        {key: value + generator.uniform(0, 0.5, value.shape) * (value.ndim == 1) for key, value in state.items()}
    )


def random(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def assert_close(actual, expected):
    assert type(actual) is type(expected)
    for found, wanted in zip(actual, expected, strict=True) if type(actual) is tuple else [(actual, expected)]:
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        tolerance = 2e-5 if wanted.dtype == np.float32 else 1e-12
        np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * np.abs(wanted).max())


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("build", [resnet, unet, tower, custom])
def test_same_as_predict(build, dtype, instruction_set):
    model = trained(build).astype(dtype)
    network = model.freeze()
    for shape in [(1, 3, 16, 16), (3, 3, 30, 22)]:
        input = random(*shape).astype(dtype)
        assert_close(network(input), model.predict(input))
    assert model.training


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.Sequential(nn.Conv1d(2, 5, 4, padding="causal"), nn.MaxPool1d(2), nn.Linear(6, 3)), (2, 2, 12)),
        (lambda: nn.Sequential(nn.Conv3d(2, 5, 2), nn.BatchNorm3d(5), nn.Flatten(), nn.Linear(60, 3)), (2, 2, 3, 3, 4)),
        (lambda: nn.ConvTranspose1d(2, 3, 4, 2, "same"), (1, 2, 5)),
        (lambda: nn.Residual(nn.Linear(4, 4)), (3, 4)),
        (nn.Sequential, (3, 4)),
    ],
)
def test_other_ranks_and_bare_layers(build, shape):
    model = trained(build)
    assert_close(model.freeze()(random(*shape)), model.predict(random(*shape)))


@pytest.mark.parametrize("build", [resnet, unet, tower])
def test_activations_have_the_layers_names(build):
    model, input = trained(build), random(2, 3, 16, 16)
    found, expected = model.freeze().activations(input), model.activations(input)
    assert found.keys() == expected.keys()
    for name in found:
        assert_close(found[name], expected[name])


def test_layers_are_fused():
    network = trained(lambda: block(8, 8)).freeze()
    network(np.moveaxis(random(1, 6, 6, 8), -1, 1))
    (plan,) = network._plans.values()
    names = [" + ".join(link.names) for step in plan.steps for link in getattr(step, "links", [step])]
    assert names == ["0.0 + 0.1 + 0.2", "0.3 + 0.4 + 0 + 1"]


@pytest.mark.parametrize("build", [resnet, custom])
def test_later_changes_do_not_reach_it_and_it_pickles(build):
    model, input = trained(build), random(2, 3, 16, 16)
    network, expected = model.freeze(), model.predict(input)
    model.load_state_dict({key: value + 1 for key, value in model.state_dict().items()})
    assert_close(network(input), expected)
    assert_close(pickle.loads(pickle.dumps(network))(input), expected)
    assert_close(model.freeze()(input), model.predict(input))


def test_errors_name_the_layer():
    with pytest.raises(ValueError, match=r"Conv2d 'input'.*channels are last"):
        tower().freeze()(random(1, 8, 8, 3))
    with pytest.raises(ValueError, match=r"Residual '0'.*cannot be added"):
        nn.Sequential(nn.Residual(nn.AdaptiveAvgPool2d(1))).freeze()(random(1, 3, 4, 4))
    with pytest.raises(ValueError, match="nothing can follow"):
        nn.Sequential(nn.Heads(nn.ReLU(), nn.Tanh()), nn.ReLU()).freeze()

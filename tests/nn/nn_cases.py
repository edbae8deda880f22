"""Small models that cover every layer, container and fused run, each with the shape of an input."""

import numpy as np
import pytest

from fastconv import nn


class Gain(nn.Layer):
    """A user's layer."""

    def __init__(self, start=1.5):
        self.start = start
        self.gain = nn.Parameter(start)

    def forward(self, x):
        self.x = x
        return x * self.gain.data

    def backward(self, gradient):
        self.gain.accumulate(np.sum(gradient * self.x))
        return gradient * self.gain.data


def ranked(name, rank):
    return getattr(nn, f"{name}{rank}d")


def of_rank(rank):
    conv, transposed, norm, pool = (ranked(name, rank) for name in ("Conv", "ConvTranspose", "BatchNorm", "MaxPool"))
    shape = (3, 4, *(6, 4, 8)[:rank])
    mode = ("linear", "bilinear", "trilinear")[rank - 1]
    makers = {
        "conv": lambda: conv(4, 6, 3, stride=2, padding=1, groups=2),
        "conv reflect": lambda: conv(4, 3, 3, padding=2, dilation=2, padding_mode="reflect", bias=False),
        "transposed": lambda: transposed(4, 6, 3, 2, 1, 1, groups=2),
        "max": lambda: pool(3, 2, 1, ceil_mode=True),
        "average": lambda: ranked("AvgPool", rank)(3, 2, 1, count_include_pad=False),
        "adaptive": lambda: ranked("AdaptiveAvgPool", rank)(3),
        "adaptive max": lambda: ranked("AdaptiveMaxPool", rank)(3),
        "instance norm": lambda: ranked("InstanceNorm", rank)(4),
        "tracking instance norm": lambda: ranked("InstanceNorm", rank)(4, affine=True, track_running_stats=True),
        "group norm": lambda: nn.Sequential(conv(4, 18, 1), nn.GroupNorm(3, 18), nn.SiLU()),
        "norm": lambda: norm(4),
        "plain norm": lambda: norm(4, affine=False, track_running_stats=False),
        "nearest": lambda: nn.Upsample(scale_factor=2),
        "nearest size": lambda: nn.Upsample(size=7),
        "linear": lambda: nn.Upsample(scale_factor=1.6, mode=mode),
        "corners": lambda: nn.Upsample(size=5, mode=mode, align_corners=True),
        "conv norm relu pool": lambda: nn.Sequential(conv(4, 19, 3, padding=1), norm(19), nn.ReLU(), pool(2)),
        "conv relu pool": lambda: nn.Sequential(conv(4, 17, 3, padding=1), nn.ReLU(), pool(2)),
    }
    return {f"{name} {rank}d": (make, shape) for name, make in makers.items()}


def chain(*makers):
    return lambda: nn.Sequential(*(make() for make in makers))


def conv(inputs=4, outputs=4):
    return nn.Conv2d(inputs, outputs, 3, padding=1)


def norm():
    return nn.BatchNorm2d(4)


def pool():
    return nn.MaxPool2d(2)


IMAGES = (3, 4, 6, 8)
CASES = {
    **of_rank(1),
    **of_rank(2),
    **of_rank(3),
    "linear": (lambda: nn.Linear(7, 5), (4, 7)),
    "linear on the last axis": (chain(lambda: nn.Linear(8, 5), nn.ReLU), IMAGES),
    "linear to one": (chain(lambda: nn.Linear(7, 1), nn.ReLU, lambda: nn.Linear(1, 3)), (9, 7)),
    "linear norm relu": (chain(lambda: nn.Linear(7, 5), lambda: nn.BatchNorm1d(5, momentum=None), nn.ReLU), (6, 7)),
    "flatten": (chain(conv, nn.Flatten, lambda: nn.Linear(192, 3)), IMAGES),
    "flatten some axes": (lambda: nn.Flatten(2, 3), IMAGES),
    "unflatten": (chain(conv, lambda: nn.Unflatten(1, (2, -1))), IMAGES),
    "pixel shuffle": (chain(lambda: conv(4, 8), lambda: nn.PixelShuffle(2)), IMAGES),
    "prelu": (nn.PReLU, IMAGES),
    "prelu of channels": (chain(conv, lambda: nn.PReLU(4, -0.3)), IMAGES),
    "layer norm": (lambda: nn.LayerNorm(37), (5, 3, 37)),
    "layer norm of images": (chain(conv, lambda: nn.LayerNorm((4, 6, 8), bias=False)), IMAGES),
    "plain layer norm": (lambda: nn.LayerNorm((6, 8), elementwise_affine=False), IMAGES),
    "group norm relu pool": (chain(conv, lambda: nn.GroupNorm(2, 4), nn.ReLU, pool), IMAGES),
    "norm sigmoid": (chain(conv, norm, nn.Sigmoid), IMAGES),
    "relu": (nn.ReLU, IMAGES),
    "relu6": (nn.ReLU6, IMAGES),
    "leaky": (lambda: nn.LeakyReLU(0.2), IMAGES),
    "falling leak": (chain(conv, lambda: nn.LeakyReLU(-0.5), pool), IMAGES),
    "tanh": (nn.Tanh, IMAGES),
    **{
        kind.__name__: (chain(conv, kind), IMAGES) for kind in (nn.SiLU, nn.GELU, nn.Mish, nn.Hardswish, nn.Hardsigmoid)
    },
    "gelu_tanh": (lambda: nn.GELU("tanh"), IMAGES),
    "sigmoid": (nn.Sigmoid, IMAGES),
    "softmax": (nn.Softmax, IMAGES),
    "softmax last": (lambda: nn.Softmax(-1), IMAGES),
    "standardize": (lambda: nn.Standardize([1, 2, 3, 4], 0.5), IMAGES),
    "one channel": (chain(lambda: conv(1, 1), lambda: nn.BatchNorm2d(1), nn.ReLU, pool, lambda: conv(1)), (3, 1, 6, 8)),
    "relu pool": (chain(nn.ReLU6, pool), IMAGES),
    "conv pool leaky": (chain(conv, pool, lambda: nn.LeakyReLU(0.1)), IMAGES),
    "transposed relu": (chain(lambda: nn.ConvTranspose2d(4, 3, 1, 2), nn.ReLU), IMAGES),
    "norm pool": (chain(norm, pool), IMAGES),
    "norm relu6 overlapping pool": (chain(conv, norm, nn.ReLU6, lambda: nn.MaxPool2d(3, 2, 1)), IMAGES),
    "norm relu pool with a remainder": (chain(conv, norm, nn.ReLU, pool), (3, 4, 7, 5)),
    "norm leaky uneven pool": (chain(conv, norm, nn.LeakyReLU, lambda: nn.MaxPool2d((3, 2))), IMAGES),
    "residual": (chain(lambda: nn.Residual(conv(), norm(), nn.ReLU(), conv(), norm()), nn.ReLU), IMAGES),
    "shortcut": (lambda: nn.Residual(conv(4, 5), shortcut=nn.Conv2d(4, 5, 1)), IMAGES),
    "u-net": (
        lambda: nn.Concat(nn.Identity(), nn.Sequential(pool(), conv(4, 3), nn.Upsample(scale_factor=2)), conv(4, 1)),
        IMAGES,
    ),
    "heads": (chain(conv, lambda: nn.Heads(policy=conv(4, 2), value=nn.Sequential(nn.Flatten(), nn.Tanh()))), IMAGES),
    "user's layer": (chain(Gain, conv, Gain, nn.ReLU), IMAGES),
}


def build(name, dtype=np.float64):
    """The model, with gains of both signs and running statistics that are not trivial, and an input."""
    make, shape = CASES[name]
    nn.manual_seed(0)
    model, random = make().astype(dtype), np.random.default_rng(1)
    for _, layer in model.named_layers():
        for parameter in layer.parameters() if "Norm" in type(layer).__name__ else ():
            parameter.data = random.normal(size=parameter.shape)
        if getattr(layer, "track_running_stats", False):
            layer.running_mean[:] = random.normal(size=layer.num_features)
            layer.running_var[:] = random.uniform(0.5, 2, layer.num_features)
    return model, (3 * random.normal(size=shape)).astype(dtype)


def as_tuple(output):
    return output if isinstance(output, tuple) else (output,)


def random_like(output, seed=2):
    random = np.random.default_rng(seed)
    parts = tuple(random.normal(size=part.shape).astype(part.dtype) for part in as_tuple(output))
    return parts if isinstance(output, tuple) else parts[0]


def assert_close(actual, expected, tolerance, floor=1e-30):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= tolerance * max(np.abs(expected).max(), floor)


def check_gradients(model, x, step=1e-6):
    """Compare with finite differences."""

    def objective():
        nn.manual_seed(3)
        output = model(x)
        pairs = zip(as_tuple(output), as_tuple(random_like(output)), strict=True)
        return output, sum(np.sum(part * weights) for part, weights in pairs)

    input_gradient = model.backward(random_like(objective()[0]))
    random = np.random.default_rng(4)
    for values, gradient in [(x, input_gradient), *((each.data, each.grad) for each in model.parameters())]:
        direction, start = random.normal(size=values.shape), values.copy()
        values[...] = start + step * direction
        above = objective()[1]
        values[...] = start - step * direction
        below = objective()[1]
        values[...] = start
        assert gradient.shape == values.shape
        assert np.sum(gradient * direction) == pytest.approx((above - below) / (2 * step), rel=1e-5, abs=1e-5)


def small_classifier(seed=0, dropout=0.2):
    nn.manual_seed(seed)
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Dropout(dropout), nn.Linear(128, 2)),
    )


def stripes(count=96, seed=0):
    """Noisy pictures with a bright row (label 0) or column (label 1)."""
    random = np.random.default_rng(seed)
    x, y = random.random((count, 1, 8, 8), np.float32), random.integers(2, size=count)
    for image, label in zip(x, y, strict=True):
        (image[0].T if label else image[0])[random.integers(8)] += 2
    return x, y


def assert_same_state(model, state):
    own = model.state_dict()
    assert list(own) == list(state)
    for key, values in own.items():
        np.testing.assert_array_equal(values, state[key], err_msg=key, strict=True)

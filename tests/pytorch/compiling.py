"""What the tests of the compiler's backend share."""

import torch
from torch import nn

import fastconv.torch


def compiled(function, **options):
    """Each test starts with no graphs, so none counts toward another's limit of recompilations."""
    torch.compiler.reset()
    return torch.compile(function, backend="fastconv", **options)


def explained(function, *inputs):
    """The result of one call, and its report."""
    results = []
    report = fastconv.torch.explain(lambda: results.append(function(*inputs)))
    return results[0], report


def assert_close(actual, expected, tolerance=None):
    """Against the largest magnitude in each tensor, because sums cancel."""
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        actual, expected = list(actual.values()), list(expected.values())
    if isinstance(expected, tuple | list):
        for ours, theirs in zip(actual, expected, strict=True):
            assert_close(ours, theirs, tolerance)
    elif isinstance(expected, torch.Tensor) and expected.is_floating_point() and expected.numel():
        tolerance = tolerance or (1e-10 if expected.dtype == torch.float64 else 2e-5)
        largest = expected.detach().nan_to_num(0, 0, 0).abs().max().item()
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * max(largest, 1e-3), equal_nan=True)
    else:
        torch.testing.assert_close(actual, expected)


@torch.no_grad()
def randomized(model):
    """With norms that do something, and no branch that starts at zero."""
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and tensor.numel() > 1 and tensor.min() == tensor.max():
            is_factor = name.endswith(("weight", "running_var", "gamma"))
            tensor.uniform_(0.5, 1) if is_factor else tensor.normal_(0, 0.1)
    return model


def unit(inputs, outputs, kernel=3, stride=1, groups=1, activation=nn.ReLU):
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation(inplace=True))


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(unit(3, 24), nn.MaxPool2d(3, 2, 1))
        self.body, self.relu = nn.Sequential(unit(24, 24), *unit(24, 24)[:2]), nn.ReLU(inplace=True)
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, 5))

    def forward(self, x):
        x = self.stem(x)
        y = self.body(x)
        y += x
        return self.head(self.relu(y))


class EfficientNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.expand = nn.Sequential(unit(3, 16, 1, activation=nn.SiLU), unit(16, 16, 5, 2, 16, nn.Hardswish))
        self.gate = nn.Sequential(nn.Conv2d(16, 4, 1), nn.SiLU(inplace=True), nn.Conv2d(4, 16, 1), nn.Sigmoid())
        self.project = nn.Conv2d(16, 8, 1)

    def forward(self, x):
        x = self.expand(x)
        return self.project(x * self.gate(x.mean((2, 3), keepdim=True)))


class ConvNeXt(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.depthwise = nn.Conv2d(3, 16, 2, 2), nn.Conv2d(16, 16, 7, padding=3, groups=16)
        self.mlp = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
        self.gamma = nn.Parameter(torch.ones(16))

    def forward(self, x):
        x = self.stem(x)
        return x + self.mlp(self.depthwise(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2).mul(self.gamma.reshape(-1, 1, 1))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 8, 3, 1, 1, padding_mode="reflect"), nn.GroupNorm(2, 8), nn.PReLU())
        self.inner = nn.Sequential(
            nn.AvgPool2d(2), nn.ConvTranspose2d(8, 8, 2, 2), nn.InstanceNorm2d(8), nn.LeakyReLU()
        )
        self.last = nn.Conv2d(16, 2, 1)

    def forward(self, x):
        x = self.first(x)
        y = nn.functional.interpolate(self.inner(x), x.shape[2:], mode="bilinear")
        return self.last(torch.cat([x, y], 1)).softmax(1)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.token = nn.Conv2d(3, 16, 4, 4), nn.Parameter(torch.randn(1, 1, 16))
        self.norm, self.mix, self.head = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 5)

    def forward(self, x):
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), self.patches(x).flatten(2).transpose(1, 2)], 1)
        batch, tokens, width = x.shape
        parts = self.mix(self.norm(x)).reshape(batch, tokens, 3, 2, 8).permute(2, 0, 3, 1, 4).unbind(0)
        y = nn.functional.scaled_dot_product_attention(*parts).transpose(1, 2).reshape(batch, tokens, width)
        return self.head((x + y)[:, 0])


MODELS = [ResNet, EfficientNet, ConvNeXt, UNet, Transformer]


def made(kind, seed=0):
    torch.manual_seed(seed)
    return randomized(kind())

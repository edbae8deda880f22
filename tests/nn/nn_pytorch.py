"""The PyTorch model of the same architecture as one of ours."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")


class TorchContainer(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.kind, self.ours = type(layer).__name__, [layer]
        for name, child in layer.children().items():
            self.add_module(name, _architecture(child))
        if self.kind == "Gain":
            self.gain = torch.nn.Parameter(torch.zeros(()))

    def forward(self, x):
        layer, children = self.ours[0], dict(self.named_children())
        if self.kind == "Gain":
            return x * self.gain
        if self.kind == "Hardsigmoid":  # PyTorch's own has a slope of 1/6 in single precision
            return torch.nn.functional.relu6(x + 3) / 6
        if self.kind == "Standardize":
            mean, std = (torch.tensor(values, dtype=x.dtype)[:, None, None] for values in (layer.mean, layer.std))
            return (x - mean) / std
        if self.kind in ("Heads", "Concat"):
            outputs = tuple(child(x) for child in children.values())
            return outputs if self.kind == "Heads" else torch.cat(outputs, 1)
        skip = children.pop("downsample", torch.nn.Identity())(x)
        for child in children.values():
            x = child(x)
        return x + skip if self.kind == "Residual" else x


def _architecture(layer):
    name = type(layer).__name__
    if layer.children() or name == "Hardsigmoid" or not hasattr(torch.nn, name):
        return TorchContainer(layer)
    arguments = layer.arguments()
    if name == "AvgPool1d":
        del arguments["divisor_override"]
    return getattr(torch.nn, name)(**arguments)


def to_pytorch(model, dtype=np.float64):
    module = _architecture(model).to(getattr(torch, np.dtype(dtype).name))
    module.load_state_dict({key: torch.from_numpy(values) for key, values in model.state_dict().items()})
    return module

"""`fastconv.models`, against PyTorch code that reads the weights by torchvision's keys."""

import json
import shutil

import numpy as np
import pytest
from nn_cases import assert_close, assert_same_state
from safetensors.numpy import save_file

from fastconv import models, nn


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("resnet")
    save_file(models.resnet18(7).state_dict(), path / "model.safetensors")
    (path / "config.json").write_text(json.dumps({"architecture": "resnet18", "id2label": {"1": "b", "0": "a"}}))
    return path


def reference_resnet(torch, state, x):
    F, state = torch.nn.functional, {key: torch.tensor(values) for key, values in state.items()}

    def normalized(x, conv, norm, stride=1):
        weight = state[f"{conv}.weight"]
        statistics = [state[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias")]
        return F.batch_norm(F.conv2d(x, weight, None, stride, weight.shape[-1] // 2), *statistics)

    x = F.max_pool2d(normalized(torch.tensor(x), "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in sorted(key.removesuffix(".conv1.weight") for key in state if key.endswith(".conv1.weight")):
        stride, count = 1 + (block.endswith(".0") and block != "layer1.0"), 2 + (f"{block}.conv3.weight" in state)
        y = x
        for number in range(1, count + 1):
            y = normalized(y, f"{block}.conv{number}", f"{block}.bn{number}", stride if number == count - 1 else 1)
            y = y.relu() if number < count else y
        if f"{block}.downsample.0.weight" in state:
            x = normalized(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = (x + y).relu()
    return F.linear(x.mean((2, 3)), state["fc.weight"], state["fc.bias"])


@pytest.mark.parametrize(
    ("build", "parameters"),
    [(models.resnet18, 11_689_512), (models.resnet34, 21_797_672), (models.resnet50, 25_557_032)],
)
def test_resnets(build, parameters, torch):
    nn.manual_seed(0)
    model, x = build(), np.random.default_rng(0).normal(size=(2, 3, 64, 64)).astype(np.float32)
    assert sum(parameter.data.size for parameter in model.parameters()) == parameters
    for _, layer in model.named_layers():
        if isinstance(layer, nn.BatchNorm2d):
            layer.running_var[:] = 0.2
    assert_close(model.predict(x), reference_resnet(torch, model.state_dict(), x), 1e-4)


def test_alexnet_from_a_pytorch_file(torch, tmp_path):
    t, module = torch.nn, torch.nn.Module()
    torch.manual_seed(0)
    module.features = t.Sequential(
        *(t.Conv2d(3, 64, 11, 4, 2), t.ReLU(), t.MaxPool2d(3, 2), t.Conv2d(64, 192, 5, 1, 2), t.ReLU()),
        *(t.MaxPool2d(3, 2), t.Conv2d(192, 384, 3, 1, 1), t.ReLU(), t.Conv2d(384, 256, 3, 1, 1), t.ReLU()),
        *(t.Conv2d(256, 256, 3, 1, 1), t.ReLU(), t.MaxPool2d(3, 2)),
    )
    module.classifier = t.Sequential(
        t.Dropout(), t.Linear(9216, 4096), t.ReLU(), t.Dropout(), t.Linear(4096, 4096), t.ReLU(), t.Linear(4096, 10)
    )
    path, x = tmp_path / "alexnet.pth", 100 * torch.randn(1, 3, 224, 224)
    torch.save(module.eval().state_dict(), path)
    assert_close(models.alexnet(weights=path)(x), module.classifier(module.features(x).flatten(1)).detach(), 1e-4)
    with path.open("r+b") as file:
        file.truncate(1000)
    with pytest.raises(ValueError, match="damaged"):
        models.alexnet(weights=path)


def test_pretrained_from_a_folder(folder):
    model, state = models.pretrained(folder), nn.read_weights(folder / "model.safetensors")
    assert not model.training
    assert_same_state(model, {key: state[key] for key in model.state_dict()})
    other = models.resnet18(3, folder / "model.safetensors")
    assert other["fc"].weight.shape == (3, 512) and other["fc"].weight.data.any()
    assert_same_state(other[:-1], model[:-1].state_dict())
    assert models.imagenet_classes(folder) == ["a", "b"]


def test_wrong_weights(folder, tmp_path):
    with pytest.raises(ValueError, match=r"missing layer1\.2\.conv1\.weight"):
        models.resnet34(weights=shutil.copy(folder / "model.safetensors", tmp_path))
    with pytest.raises(ValueError, match="another network"):
        models.alexnet(weights=folder)
    with pytest.raises(FileNotFoundError, match="not a file, a folder, or a hub name"):
        models.resnet18(weights=tmp_path / "missing")
    for text, message in (('{"architecture": "vit"}', "is a vit"), ("{", "not JSON")):
        (tmp_path / "config.json").write_text(text)
        with pytest.raises(ValueError, match=message):
            models.pretrained(tmp_path)


def test_lenet():
    summary = models.lenet().summary((1, 28, 28))
    assert (summary.parameters, summary[-1].shape) == (61_706, (1, 10))


def test_alphago_zero_learns_both_heads():
    nn.manual_seed(0)
    model, random = models.alphago_zero(blocks=2, channels=16, board_size=5), np.random.default_rng(0)
    x, targets = random.random((16, 17, 5, 5)) < 0.3, (random.integers(26, size=16), random.choice([-1, 1], 16))
    optimizer = nn.Adam(model.parameters(), 0.01)
    for _ in range(60):
        nn.train_step(model, optimizer, x, targets, (nn.cross_entropy, nn.mse_loss))
    policy, value = model.predict(x)
    assert (policy.argmax(1) == targets[0]).all() and (np.sign(value[:, 0]) == targets[1]).all()


def test_weights_in_the_wrong_place(tmp_path):
    with pytest.raises(TypeError, match="pass weights='timm/resnet18"):
        models.resnet18("timm/resnet18.a1_in1k")
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        models.pretrained(tmp_path)
    (tmp_path / "weights.pth").touch()
    with pytest.raises(OSError, match="is a file; give a folder"):
        models.pretrained(tmp_path / "weights.pth")

"""Beside PyTorch, from the same weights."""

import functools

import numpy as np
import pytest
from nn_cases import CASES, as_tuple, assert_close, build, random_like, small_classifier, stripes
from nn_pytorch import to_pytorch, torch

from fastconv import nn

F = torch.nn.functional


def compare(model, x, tolerance):
    module, source = to_pytorch(model).train(model.training), torch.tensor(x, dtype=torch.float64, requires_grad=True)
    output, expected = model(x), as_tuple(module(source))
    gradient = random_like(output)
    torch.autograd.backward(expected, [torch.tensor(part, dtype=torch.float64) for part in as_tuple(gradient)])
    for ours, theirs in zip(as_tuple(output), expected, strict=True):
        assert ours.dtype == x.dtype
        assert_close(ours, theirs.detach(), tolerance)
    assert_close(model.backward(gradient), source.grad, tolerance)
    assert list(model.named_parameters()) == [name for name, _ in module.named_parameters()]
    for ours, theirs in zip(model.parameters(), module.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad, tolerance, floor=1)
    for ours, theirs in zip(model.state_dict().values(), module.state_dict().values(), strict=True):
        assert_close(ours, theirs, tolerance)


@pytest.mark.parametrize("name", CASES)
def test_layers(name, instruction_set):
    compare(*build(name, np.float32), 2e-5)


@pytest.mark.parametrize("name", CASES)
def test_evaluation_in_double_precision(name):
    model, x = build(name)
    compare(model.eval(), x, 1e-12)


@pytest.mark.parametrize(("channels", "size"), [(1, 96), (3, 64), (24, 30), (64, 16), (300, 8)])
def test_maps_of_many_tasks_with_flat_regions(channels, size, instruction_set):
    nn.manual_seed(0)
    model = nn.Sequential(
        *(nn.BatchNorm2d(channels), nn.LeakyReLU(), nn.MaxPool2d(2), nn.Upsample(scale_factor=2, mode="bilinear")),
        *(nn.Conv2d(channels, channels, 1), nn.ReLU(), nn.Flatten()),
    ).astype(np.float64)
    model[0].weight = np.resize([1, -1, 0, 2], channels)
    model[0].bias = np.full(channels, 0.1)
    compare(model, np.random.default_rng(0).normal(size=(11, channels, size, size)).round(), 1e-11)


OPTIMIZERS = [
    ("SGD", {"lr": 0.05}),
    ("SGD", {"lr": 0.02, "momentum": 0.9, "weight_decay": 0.01}),
    ("SGD", {"lr": 0.02, "momentum": 0.9, "nesterov": True}),
    ("Adam", {"lr": 0.003, "weight_decay": 0.01}),
    ("AdamW", {"lr": 0.003, "betas": (0.8, 0.95), "weight_decay": 0.1}),
]


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (np.float64, 1e-7)])
@pytest.mark.parametrize(("kind", "options"), OPTIMIZERS)
def test_twenty_steps(kind, options, dtype, tolerance, instruction_set):
    model, (x, y) = small_classifier(dropout=0).astype(dtype), stripes(320)
    module = to_pytorch(model)
    ours = getattr(nn, kind)(model.parameters(), **{**options, "lr": nn.CosineDecay(options["lr"], 20)})
    theirs = getattr(torch.optim, kind)(module.parameters(), **options)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(theirs, 20)
    for step, (batch, labels) in enumerate(zip(np.split(x, 20), np.split(y, 20), strict=True)):
        # A parameter that joins late has its own count of updates.
        model[6].bias.requires_grad = module.get_parameter("6.bias").requires_grad = step >= 5
        theirs.zero_grad()
        loss = F.cross_entropy(module(torch.tensor(batch).double()), torch.tensor(labels))
        loss.backward()
        theirs.step()
        schedule.step()
        assert nn.train_step(model, ours, batch, labels) == pytest.approx(loss.item(), rel=tolerance)
    for key, values in module.state_dict().items():
        assert_close(model.state_dict()[key], values, tolerance)


def test_a_state_dict_loads():
    torch.manual_seed(0)
    module = torch.nn.Sequential(
        *(torch.nn.Conv2d(1, 8, 3, padding=1), torch.nn.BatchNorm2d(8), torch.nn.ReLU(), torch.nn.MaxPool2d(2)),
        *(torch.nn.Flatten(), torch.nn.Dropout(), torch.nn.Linear(128, 2)),
    )
    x = torch.from_numpy(stripes()[0])
    module(x)
    model = small_classifier().load_state_dict(module.state_dict())
    assert_close(model.predict(x), module.eval()(x).detach(), 1e-5)


@pytest.mark.parametrize(
    "layer", [lambda: nn.Conv2d(64, 96, 3, groups=2), lambda: nn.ConvTranspose1d(64, 96, 5), lambda: nn.Linear(80, 300)]
)
def test_initial_weights_have_the_same_range(layer):
    nn.manual_seed(0)
    torch.manual_seed(0)
    ours = layer()
    theirs = getattr(torch.nn, type(ours).__name__)(**ours.arguments())
    for measure in (np.min, np.max, np.std):
        assert measure(ours.weight.data) == pytest.approx(measure(theirs.weight.detach().numpy()), rel=0.02)
    assert np.abs(ours.bias.data).max() == pytest.approx(theirs.bias.abs().max().item(), rel=0.1)


def compare_loss(ours, theirs, output, target):
    source = torch.tensor(output, requires_grad=True)
    expected = theirs(source, torch.tensor(target))
    expected.backward()
    for dtype, tolerance in ((np.float32, 1e-5), (np.float64, 1e-12)):
        value, gradient = ours(output.astype(dtype), target)
        assert value == pytest.approx(expected.item(), rel=tolerance)
        assert gradient.dtype == dtype
        assert_close(gradient, source.grad, tolerance)


@pytest.mark.parametrize("shape", [(9, 5), (3, 5, 30, 20)])
@pytest.mark.parametrize("kind", ["labels", "ignored", "one-hot", "soft"])
@pytest.mark.parametrize("weight", [None, np.array([1, 0.5, 2, 0, 3])])
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_cross_entropy(shape, kind, weight, smoothing, instruction_set):
    random = np.random.default_rng(0)
    target = random.integers(5, size=(shape[0], *shape[2:]))
    if kind == "ignored":
        target[::2] = 255
    elif kind == "one-hot":
        target = np.moveaxis(np.eye(5)[target], -1, 1)
    elif kind == "soft":
        target = random.random(shape)
    options = {"label_smoothing": smoothing, **({"ignore_index": 255} if kind == "ignored" else {})}
    ours = functools.partial(nn.cross_entropy, weight=weight, **options)
    theirs = functools.partial(F.cross_entropy, weight=None if weight is None else torch.tensor(weight), **options)
    compare_loss(ours, theirs, 20 * random.normal(size=shape), target)


@pytest.mark.parametrize("name", ["mse_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits"])
def test_other_losses(name):
    output, target = np.random.default_rng(0).uniform(0.01, 0.99, (2, 4, 3, 5, 6))
    output = output if name == "binary_cross_entropy" else 400 * output - 200
    compare_loss(getattr(nn, name), getattr(F, name), output, target)


@pytest.mark.parametrize(("name", "options"), [("l1_loss", {}), ("huber_loss", {}), ("huber_loss", {"delta": 0.3})])
def test_robust_losses(name, options):
    output, target = np.random.default_rng(0).normal(size=(2, 4, 3, 5, 6))
    target[0] = output[0]
    compare_loss(*(functools.partial(getattr(library, name), **options) for library in (nn, F)), output, target)


@pytest.mark.parametrize(("classes", "kind"), [(1, "labels"), (3, "labels"), (3, "one-hot")])
def test_dice_loss(classes, kind):
    random = np.random.default_rng(0)
    logits, labels = 3 * random.normal(size=(4, classes, 9, 10)), random.integers(max(classes, 2), size=(4, 9, 10))
    masks = np.moveaxis(np.eye(classes)[labels], -1, 1) if classes > 1 else labels[:, None] * 1.0

    def theirs(logits, _):
        found, wanted = logits.softmax(1) if classes > 1 else logits.sigmoid(), torch.tensor(masks)
        return 1 - ((2 * (found * wanted).sum((0, 2, 3)) + 0.5) / ((found + wanted).sum((0, 2, 3)) + 0.5)).mean()

    compare_loss(functools.partial(nn.dice_loss, smooth=0.5), theirs, logits, labels if kind == "labels" else masks)


@pytest.mark.parametrize("factor", [0.7, 1.01, 1.2, 1.5, 2.2, 3.3])
@pytest.mark.parametrize("size", [(4,), (50,), (3, 4), (150, 4), (2, 3, 4)])
@pytest.mark.parametrize("is_nearest", [True, False])
def test_upsampling_by_a_fraction(is_nearest, size, factor):
    mode = "nearest" if is_nearest else ("linear", "bilinear", "trilinear")[len(size) - 1]
    layer, x = nn.Upsample(scale_factor=factor, mode=mode), np.random.default_rng(0).random((1, 2, *size), np.float32)
    expected = to_pytorch(layer)(torch.tensor(x)).numpy()
    assert_close(layer.freeze()(x), expected, 2e-5)
    output = layer(x)
    assert_close(output, expected, 2e-5)
    assert np.sum(layer.backward(output) * x) == pytest.approx(np.sum(output * output), rel=1e-5)

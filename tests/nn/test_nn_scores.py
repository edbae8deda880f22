"""The losses and accuracies that `fit` and `evaluate` report."""

import functools

import numpy as np
import pytest
from nn_cases import assert_same_state, small_classifier, stripes

from fastconv import nn

fit = functools.partial(nn.fit, progress=False, seed=0)
X, Y = stripes()


@pytest.mark.parametrize("batch_size", [1, 2, 3, 4])
def test_ignored_samples_do_not_count(batch_size):
    score = nn.evaluate(nn.Identity(), np.zeros((4, 2)), [0, 1, -100, -100], batch_size=batch_size)
    assert score == (pytest.approx(np.log(2)), 0.5)


@pytest.mark.parametrize("batch_size", [1, 2, 7])
@pytest.mark.parametrize("options", [{"weight": [1, 5, 0]}, {"weight": [1, 5, 0], "label_smoothing": 0.2}, {}])
def test_the_batch_size_does_not_change_the_loss(options, batch_size):
    torch = pytest.importorskip("torch")
    random = np.random.default_rng(0)
    logits, labels = random.normal(size=(20, 3, 2)), random.integers(4, size=(20, 2))
    weight = torch.tensor(options.get("weight", [1] * 3), dtype=torch.float64)
    arguments = {**options, "weight": weight, "ignore_index": 3}
    expected = torch.nn.functional.cross_entropy(torch.tensor(logits), torch.tensor(labels), **arguments).item()

    def loss(output, target):
        return nn.cross_entropy(output, target, ignore_index=3, **options)

    score = nn.evaluate(nn.Identity(), logits, labels, batch_size=batch_size, loss=loss)
    assert score == pytest.approx((expected, (logits.argmax(1) == labels)[labels != 3].mean()))
    model = nn.Conv1d(3, 3, 1)
    model.weight, model.bias = np.eye(3)[..., None], np.zeros(3)
    history = fit(model, logits, labels, batch_size=batch_size, loss=loss, optimizer=nn.SGD(model.parameters(), 0))
    assert history.loss == [pytest.approx(expected)]


@pytest.mark.parametrize(
    ("ending", "loss"),
    [
        (nn.Softmax, nn.cross_entropy),
        (lambda: nn.Sequential(nn.Softmax(-1), nn.Flatten()), functools.partial(nn.cross_entropy, weight=[1, 2])),
        (nn.Softmax, lambda output, target: nn.cross_entropy(output, target, label_smoothing=0.1)),
        (nn.Sigmoid, nn.binary_cross_entropy_with_logits),
    ],
)
def test_a_loss_of_logits_gets_logits(ending, loss):
    plain, ended, y = small_classifier(), nn.Sequential(small_classifier(), ending()), np.eye(2)[Y]
    expected, history = (fit(model, X, y, epochs=2, loss=loss, validation=(X, y)) for model in (plain, ended))
    assert history == expected
    assert_same_state(ended[0], plain.state_dict())
    assert ended.predict(X).min() >= 0


def test_only_the_head_with_such_a_loss_skips_its_softmax():
    x, target = np.float32([[200, 0], [0, 1]]), np.float32([[0, 1], [1, 0]])
    model = nn.Sequential(nn.Linear(2, 2), nn.Softmax(), nn.Heads(nn.Identity(), nn.Identity()))
    plain = nn.Sequential(nn.Linear(2, 2), nn.Heads(nn.Identity(), nn.Softmax()))
    losses = []
    for each in (model, plain):
        each[0].weight, each[0].bias = np.eye(2), np.zeros(2)
        optimizer = nn.SGD(each.parameters(), 0.1)
        losses.append(nn.train_step(each, optimizer, x, (target, target), (nn.cross_entropy, nn.mse_loss)))
    assert losses[0] == losses[1] > 100
    assert_same_state(model, plain.state_dict())


def test_a_gan_as_the_manual_has_it_matches_pytorch():
    torch = pytest.importorskip("torch")
    from nn_pytorch import to_pytorch

    nn.manual_seed(0)
    generator, critic = nn.Linear(2, 3), nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    modules = [to_pytorch(model, np.float32) for model in (generator, critic)]
    ours = [nn.SGD(model.parameters(), 0.5) for model in (generator, critic)]
    theirs = [torch.optim.SGD(module.parameters(), 0.5) for module in modules]
    random, ones = np.random.default_rng(0), np.ones((8, 1), np.float32)
    for _ in range(3):
        noise, real = random.random((8, 2), np.float32), random.random((8, 3), np.float32)
        ours[1].zero_grad()
        theirs[1].zero_grad()
        for batch, target in [(real, ones), (generator.predict(noise), 0 * ones)]:
            critic.backward(nn.binary_cross_entropy_with_logits(critic(batch), target)[1])
            torch.nn.BCEWithLogitsLoss()(modules[1](torch.tensor(batch)), torch.tensor(target)).backward()
        ours[1].step()
        theirs[1].step()
        nn.train_step(nn.Sequential(generator, critic), ours[0], noise, ones, nn.binary_cross_entropy_with_logits)
        theirs[0].zero_grad()
        torch.nn.BCEWithLogitsLoss()(modules[1](modules[0](torch.tensor(noise))), torch.tensor(ones)).backward()
        theirs[0].step()
    for model, module in zip((generator, critic), modules, strict=True):
        for key, values in model.state_dict().items():
            np.testing.assert_allclose(values, module.state_dict()[key], atol=1e-5)

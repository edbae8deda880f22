"""Validation shares, metrics, early stopping, callbacks, clipping and parameter groups."""

import functools
import itertools
import pickle
import re

import numpy as np
import pytest
from nn_cases import assert_same_state, small_classifier, stripes

from fastconv import nn
from fastconv._core.machine import pretending

fit = functools.partial(nn.fit, progress=False)
X, Y = stripes()


def test_a_validation_share_is_never_trained_on():
    def seen(seed):
        targets = {True: [], False: []}

        def loss(output, target):
            targets[output.shape[0] == 5] += target.tolist()
            return nn.mse_loss(output, target)

        ids = np.arange(20)
        fit(nn.Linear(1, 1), ids[:, None], ids, epochs=2, batch_size=15, loss=loss, validation=0.25, seed=seed)
        return set(targets[False]), set(targets[True])

    trained, held = seen(1)
    assert len(held) == 5 and trained == set(range(20)) - held and max(held) - min(held) > 4
    assert seen(None) == (trained, held)


def test_accuracy_and_metrics_count_each_sample_once():
    def largest(output, target):
        return output.max(1).mean()

    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 2))
    logits, still = model.predict(X), nn.SGD(model.parameters(), 0)
    history = fit(model, X, Y, batch_size=40, optimizer=still, validation=(X[:50], Y[:50]), metrics=[largest])
    assert history.accuracy == [np.mean(logits.argmax(1) == Y)]
    assert history.metrics == {"largest": [pytest.approx(largest(logits, Y), abs=1e-6)]}
    assert history.validation_metrics == {"largest": [pytest.approx(largest(logits[:50], Y), abs=1e-6)]}
    _, accuracy = score = nn.evaluate(model, X, Y, metrics={"ones": lambda output, target: target.mean()})
    assert accuracy == history.accuracy[0]
    assert pickle.loads(pickle.dumps(score)).metrics == {"ones": pytest.approx(Y.mean())}


@pytest.mark.parametrize(
    ("ending", "loss"),
    [
        (nn.Identity(), nn.binary_cross_entropy_with_logits),
        (nn.Sigmoid(), nn.binary_cross_entropy_with_logits),
        (nn.Sigmoid(), nn.binary_cross_entropy),
    ],
)
def test_binary_accuracy(ending, loss):
    logits, masks = X - 0.7, np.roll(X[:, 0], 1, 2) > 0.5
    expected = np.mean((logits[:, 0] > 0) == masks)
    assert nn.evaluate(nn.Sequential(ending), logits, masks, loss=loss).accuracy == expected
    assert nn.evaluate(ending, logits, ~masks, loss=lambda output, target: loss(output, ~target)).accuracy == expected
    assert nn.evaluate(ending, logits, masks, loss=nn.mse_loss).accuracy is None


@pytest.mark.parametrize("epochs", [4, 9])
def test_early_stopping_keeps_the_best_epoch(epochs, tmp_path):
    def run(**options):
        model = small_classifier()
        optimizer = nn.Adam(model.parameters(), 0.01)
        return model, optimizer, fit(model, X, Y, optimizer=optimizer, seed=0, **options)

    path, measures = tmp_path / "best.safetensors", [np.nan, 3, 1, 2, 1, 0]
    model, optimizer, history = run(
        epochs=epochs, patience=2, monitor=lambda history: measures[len(history.loss) - 1], checkpoint=path
    )
    assert history.best_epoch == 2 and len(history.loss) == min(epochs, 5)
    assert_same_state(nn.load(path), model.state_dict())
    fit(model, X, Y, optimizer=optimizer, seed=0)
    assert_same_state(model, run(epochs=4)[0].state_dict())


@pytest.mark.parametrize(("monitor", "best"), [(None, np.argmin), ("validation_accuracy", np.argmax)])
def test_a_model_that_gets_worse_is_stopped(monitor, best):
    model = small_classifier()
    history = fit(model, X, Y, epochs=50, validation=(X, 1 - Y), patience=3, monitor=monitor, seed=0)
    assert history.best_epoch == best(getattr(history, monitor or "validation_loss")) == len(history.loss) - 4
    assert nn.evaluate(model, X, 1 - Y).loss == history.validation_loss[history.best_epoch]


def test_ctrl_c_leaves_the_best_epoch_in_the_checkpoint(tmp_path):
    model, states = small_classifier(), []

    def callback(history):
        states.append(model.state_dict())
        if len(states) == 2:
            raise KeyboardInterrupt

    options = {"monitor": lambda history: len(history.loss), "callback": callback, "checkpoint": tmp_path / "model"}
    with pytest.raises(KeyboardInterrupt):
        fit(model, X, Y, epochs=5, patience=5, **options)
    assert_same_state(nn.load(tmp_path / "model"), states[0])


def test_a_callback_stops_training_only_with_true():
    answers = iter([None, "a figure", False, np.float64(1) > 0])
    assert len(fit(small_classifier(), X, Y, epochs=9, callback=lambda history: next(answers)).loss) == 4


def test_the_progress_bar_of_a_generator_has_a_total(capsys):
    def totals(*arguments, **options):
        history = nn.fit(small_classifier(), *arguments, epochs=2, **options)
        return history.steps, re.findall(r"epoch (\d)/2: +0%.* 0/(\d+)", capsys.readouterr().err)

    assert totals(lambda: ((X, Y) for _ in range(3))) == ([3, 6], [("2", "3")])
    endless = ((X, Y) for _ in itertools.count())
    assert totals(endless, steps_per_epoch=4) == ([4, 8], [("1", "4"), ("2", "4")])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"validation": 0.001}, "leaves none"),
        ({"patience": 0}, "patience must"),
        ({"patience": 1, "monitor": "val_loss"}, "monitor must.*validation_loss"),
        ({"patience": 1, "monitor": "validation_loss"}, "needs validation"),
        ({"monitor": "loss"}, "needs patience"),
        ({"metrics": ["accuracy"]}, "the accuracy needs none"),
        ({"metrics": [lambda *_: 0, lambda *_: 1]}, "same name"),
        ({"metrics": [nn.cross_entropy]}, "cross_entropy must return one number"),
        ({"callback": []}, "callback must"),
        ({"precision": "half"}, "precision must"),
        ({"clip_norm": 0}, "clip_norm must"),
    ],
)
def test_a_wrong_option(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(small_classifier(), X, Y, **options)


def test_several_inputs_from_every_kind_of_source():
    class Difference(nn.Layer):
        def __init__(self):
            self.shared = small_classifier(dropout=0)

        def forward(self, left, right):
            return self.shared(left) - self.shared(right)

    pair, options = (X, X[::-1]), {"epochs": 2, "batch_size": 48, "shuffle": False}
    batches = tuple(((pair[0][part], pair[1][part]), Y[part]) for part in (slice(48), slice(48, None)))
    history = fit(model := Difference(), pair, Y, validation=(pair, Y), **options)
    assert history.validation_loss[-1] == pytest.approx(nn.cross_entropy(model.predict(pair), Y)[0], rel=1e-5)
    assert fit(Difference(), batches, validation=batches, **options) == history
    assert len(fit(model, pair, Y, validation=0.5).validation_loss) == 1
    with pytest.raises(ValueError, match="x must have values for each of the 96 samples"):
        fit(model, (X, X[:5]), Y)


@pretending(round_row=0, round_column=0, balance=0, transpose=0, rescale=-40, pair_cost=1)  # rounding is cheap
def test_fast_precision_stays_close():
    x, y = np.random.default_rng(0).normal(size=(2, 8, 256, 8, 8)).astype(np.float32)

    def change(train, **options):
        nn.manual_seed(0)
        model = nn.Conv2d(256, 256, 1)
        before = model.weight.data.copy()
        train(model=model, optimizer=nn.SGD(model.parameters(), 1), x=x, loss=nn.mse_loss, **options)
        return model.weight.data - before

    full, fast = (change(nn.train_step, target=y, precision=precision) for precision in ("full", "fast"))
    np.testing.assert_array_equal(change(fit, y=y, shuffle=False, precision="fast"), fast)
    assert 0 < np.abs(fast - full).max() < 2e-3 * np.abs(full).max()


def grouped(kind, layers, **settings):
    first, norm, last = (list(layers[index].parameters()) for index in (0, 1, 6))
    own = {"momentum": 0} if kind.__name__ == "SGD" else {"betas": (0.5, 0.9), "eps": 1e-3}
    groups = [{"params": first[0], "lr": 0.05, **own}, {"params": norm, "weight_decay": 0}, {"params": last}]
    return kind(groups, lr=0.01, weight_decay=0.1, **settings)


@pytest.mark.parametrize(("kind", "settings"), [("SGD", {"momentum": 0.9}), ("Adam", {}), ("AdamW", {})])
@pytest.mark.parametrize("clip_norm", [0.3, 1e6])
def test_groups_and_clipping_follow_pytorch(kind, settings, clip_norm):
    from nn_pytorch import to_pytorch, torch

    model = small_classifier(dropout=0).astype(np.float64)
    module = to_pytorch(model)
    ours = grouped(getattr(nn, kind), model, **settings)
    theirs = grouped(getattr(torch.optim, kind), list(module.children()), **settings)
    for _ in range(3):
        fit(model, X, Y, batch_size=len(X), optimizer=ours, clip_norm=clip_norm)
        theirs.zero_grad()
        torch.nn.functional.cross_entropy(module(torch.tensor(X).double()), torch.tensor(Y)).backward()
        torch.nn.utils.clip_grad_norm_([each for group in theirs.param_groups for each in group["params"]], clip_norm)
        theirs.step()
        for group in (*ours.param_groups, *theirs.param_groups):
            group["lr"] *= 0.5
    for key, values in model.state_dict().items():
        np.testing.assert_allclose(values, module.state_dict()[key], atol=1e-10, err_msg=key)


@pytest.mark.parametrize("clip_norm", [None, 1])
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("index", [0, -1])
def test_one_bad_gradient_stops_every_group(index, value, clip_norm):
    model = small_classifier()
    optimizer, state = grouped(nn.Adam, model), model.state_dict()
    for parameter in optimizer.params:
        parameter.grad = np.ones(parameter.shape, np.float32)
    optimizer.params[index].grad.flat[0] = value
    with pytest.raises(FloatingPointError):
        optimizer.step(clip_norm)
    assert_same_state(model, state)


def test_groups_resume_from_a_file(tmp_path):
    model, path = small_classifier(), tmp_path / "model.safetensors"
    optimizer = grouped(nn.SGD, model, momentum=0.9)
    optimizer.param_groups[1]["lr"] = nn.CosineDecay(0.1, 9)
    fit(model, X, Y, optimizer=optimizer, checkpoint=path)
    resumed = nn.load(path)
    fit(resumed, X, Y, optimizer=nn.load_optimizer(path, resumed), seed=0)
    fit(model, X, Y, optimizer=optimizer, seed=0)
    assert_same_state(resumed, model.state_dict())
    optimizer.param_groups[0]["lr"] = lambda step: 0.1
    nn.save(model, path, optimizer)
    with pytest.raises(ValueError, match="pass lr= as a list"):
        nn.load_optimizer(path, model, lr=0.1)
    assert [group["lr"] for group in nn.load_optimizer(path, model, lr=[1, 2, 3]).param_groups] == [1, 2, 3]


def test_the_settings_of_groups():
    first, second = nn.Linear(2, 2).parameters()
    optimizer = nn.SGD([{"params": [first], "lr": 0.5}, {"params": [second]}])
    optimizer.lr = 0.25
    assert [group["lr"] for group in pickle.loads(pickle.dumps(optimizer)).param_groups] == [0.5, 0.25]
    for groups, message in [
        ([{"params": [first], "betas": (0, 0)}], "no setting 'betas'"),
        ([{"params": [first], "lr": -1}], "lr must"),
        ([{"params": [first]}, {"params": [first]}], "only one group"),
        ([{"lr": 1}], "params must"),
    ]:
        with pytest.raises(ValueError, match=message):
            nn.SGD(groups)


def test_a_file_keeps_class_names_and_the_input_format(tmp_path):
    model, path = small_classifier(), tmp_path / "model.safetensors"
    model.class_names = np.array(["row", "säule"])
    fit(model, (X > 1) * np.uint8(255), Y, checkpoint=path)
    loaded = nn.load(path)
    assert loaded.class_names == ["row", "säule"] and loaded.input_format == nn.InputFormat((1, 8, 8), 0, 255)
    fit(loaded, X, Y, batch_size=len(X))
    assert loaded.input_format == nn.InputFormat((1, 8, 8), X.min(), X.max())

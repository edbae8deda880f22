"""`fit` and `train_step`."""

import functools
import multiprocessing
import signal
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from nn_cases import Gain, assert_same_state, small_classifier, stripes

import fastconv as fc
from fastconv import nn

fit = functools.partial(nn.fit, progress=False)
X, Y = stripes()


def test_it_learns(capsys):
    model = small_classifier()
    optimizer = nn.Adam(model.parameters(), 0.01)
    history = nn.fit(model, *stripes(400), epochs=4, batch_size=16, optimizer=optimizer, validation=(X, Y), seed=0)
    assert history.loss[-1] < history.loss[0] / 3 and history.steps == [25, 50, 75, 100]
    assert history.validation_accuracy[-1] == (model.predict(X).argmax(1) == Y).mean() > 0.95
    assert history.validation_loss[-1] == pytest.approx(nn.cross_entropy(model.predict(X), Y)[0], rel=1e-4)
    assert "epoch 4/4" in capsys.readouterr().err


def test_a_seeded_run_repeats_on_any_thread_count(instruction_set):
    random = np.random.default_rng(0)
    x, y = random.integers(256, size=(48, 3, 24, 24), dtype=np.uint8), random.integers(5, size=(48, 24, 24))

    def trained(threads, seed=1):
        nn.manual_seed(0)
        model = nn.Sequential(
            *(nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout()),
            *(nn.Conv2d(32, 40, 3, padding=1), nn.ReLU(), nn.Upsample(scale_factor=2), nn.Conv2d(40, 5, 1)),
        )
        nn.manual_seed(threads)
        with fc.threads(threads):
            return model, fit(model, x, y, batch_size=24, seed=seed)

    model, history = trained(1)
    for threads in (2, 3):
        other, other_history = trained(threads)
        assert other_history == history
        assert_same_state(other, model.state_dict())
    assert trained(1, seed=2)[1] != history


def test_every_kind_of_source_gives_the_same_run(tmp_path):
    pixels = (80 * X).astype(np.uint8)
    np.save(tmp_path / "x.npy", pixels)
    batches = list(zip(np.split(pixels, 3), np.split(Y, 3), strict=True))
    sources = [
        (pixels.astype(np.float32), Y),
        (np.load(tmp_path / "x.npy", mmap_mode="r"), Y.astype(np.uint8)),
        (pixels, Y[:, None].astype(float)),
        (pixels, np.eye(2, dtype=int)[Y]),
        (batches,),
        (lambda: iter(batches),),
    ]
    options = {"epochs": 2, "batch_size": 32, "shuffle": False, "seed": 0}
    runs = [fit(small_classifier(), *data, validation=data if data[1:] else data[0], **options) for data in sources]
    assert all(run == runs[0] for run in runs) and len(runs[0].validation_accuracy) == 2


def test_each_sample_is_seen_once_and_none_alone():
    seen = []

    def loss(output, target):
        seen.append(target.tolist())
        return nn.mse_loss(output, target)

    fit(nn.Sequential(nn.BatchNorm1d(1)), np.arange(9)[:, None], np.arange(9), batch_size=4, loss=loss, seed=0)
    order = [label for batch in seen for label in batch]
    assert list(map(len, seen)) == [4, 5] and sorted(order) == list(range(9)) != order


def test_heads_have_a_loss_each():
    nn.manual_seed(0)
    model = nn.Sequential(small_classifier()[:-1], nn.Heads(nn.Linear(128, 2), nn.Linear(128, 1)))
    targets, losses = (Y, 2.0 * Y - 1), (nn.cross_entropy, nn.mse_loss)
    before = nn.evaluate(model, X, targets, loss=losses)
    fit(model, X, targets, epochs=30, loss=losses, optimizer=nn.Adam(model.parameters(), 0.01), seed=0)
    policy, value = model.predict(X)
    after = nn.evaluate(model, X, targets, loss=losses)
    assert after.loss == pytest.approx(nn.cross_entropy(policy, Y)[0] + nn.mse_loss(value, targets[1])[0], rel=1e-5)
    assert after.loss < before.loss / 4 and after.accuracy > 0.95


def test_frozen_parameters_and_layers_stay():
    model = small_classifier()
    model[1].eval()
    for parameter in model[:2].parameters():
        parameter.requires_grad = False
    state, last = model[:2].state_dict(), model[6].weight.data.copy()
    fit(model, X, Y, optimizer=nn.AdamW(model.parameters()))
    assert_same_state(model[:2], state)
    assert (model[6].weight.data != last).any()


def test_a_model_in_evaluation_mode_is_trained_in_training_mode():
    model = small_classifier().eval()
    fit(model, X, Y)
    assert model[1].num_batches_tracked == 2


@pytest.mark.parametrize(
    ("x", "y", "loss", "error", "message"),
    [
        (X * np.nan, Y, nn.cross_entropy, FloatingPointError, "loss is nan at step 1"),
        (X, Y, lambda output, _: (1, output * np.inf), FloatingPointError, "gradient is not finite at step 1"),
        (X, Y + 1, nn.cross_entropy, ValueError, "label 2 "),
        (X[..., :6], Y, nn.cross_entropy, ValueError, "layer 6, Linear"),
    ],
)
def test_a_failed_step_changes_nothing(x, y, loss, error, message, instruction_set):
    model, unharmed = small_classifier(dropout=0), small_classifier(dropout=0)
    optimizer, unharmed_optimizer = nn.Adam(model.parameters()), nn.Adam(unharmed.parameters())
    with pytest.raises(error, match=message):
        nn.train_step(model, optimizer, X, Y)
        fit(model, x, y, optimizer=optimizer, loss=loss)
    nn.train_step(model, optimizer, X, Y)
    fit(unharmed, [(X, Y)] * 2, optimizer=unharmed_optimizer)
    assert_same_state(model, unharmed.state_dict())


@pytest.mark.parametrize(("where", "steps"), [("forward", 4), ("backward", 4), ("update", 5)])
def test_ctrl_c_keeps_every_whole_step(where, steps, tmp_path):
    def press(place):
        if place == where and optimizer.steps == 4 and is_armed:
            signal.raise_signal(signal.SIGINT)

    class Pressing(Gain):
        def forward(self, x):
            press("forward")
            return super().forward(x)

        def backward(self, gradient):
            press("backward")
            return super().backward(gradient)

    def start():
        model = nn.Sequential(small_classifier(dropout=0), Pressing())
        return model, nn.Adam(model.parameters(), lambda step: press("update") or 0.01)

    path, batches = tmp_path / "model.safetensors", list(zip(np.split(X, 3), np.split(Y, 3), strict=True))
    (model, optimizer), is_armed = start(), True
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            fit(model, batches, epochs=3, optimizer=optimizer, checkpoint=path)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)
    assert optimizer.steps == nn.load_optimizer(path, model, lr=0.01).steps == steps
    assert len(model.history.loss) == 1
    (expected, optimizer), is_armed = start(), False
    fit(expected, (2 * batches)[:steps], optimizer=optimizer)
    assert_same_state(model, expected.state_dict())
    assert_same_state(nn.load(path, [Pressing]), expected.state_dict())


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ((X, Y[:5]), {}, "a target for each of the 96 samples"),
        ((X,), {}, "pass arrays x and y"),
        ((iter([(X, Y)]),), {"epochs": 2}, "one epoch only"),
        (([],), {}, "empty"),
        (([X],), {}, "must be a pair"),
        ((X, Y), {"validation": (X[..., :4], Y)}, "layer 6"),
        ((X, Y), {"checkpoint": "no/such/folder/model"}, "no folder"),
        ((X, Y), {"optimizer": nn.SGD(nn.Linear(1, 1).parameters())}, "another model"),
    ],
)
def test_mistakes_are_found_before_training(data, options, message):
    model = small_classifier()
    with pytest.raises((ValueError, TypeError, OSError, RuntimeError), match=message):
        fit(model, *data, **options)
    assert_same_state(model, small_classifier().state_dict())


def test_the_schedule_warms_up_and_stays():
    schedule = nn.CosineDecay(1, steps=6, warmup=2, final=0.2)
    assert [schedule(step) for step in (0, 1, 2, 4, 6, 99)] == pytest.approx([0.5, 1, 1, 0.6, 0.2, 0.2])


def test_another_process_can_use_a_model():
    model = small_classifier()
    fit(model, X, Y)
    model(X)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        np.testing.assert_array_equal(process.submit(model.predict, X).result(), model.predict(X))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_one_gradient_that_is_not_finite_stops_the_update(value, instruction_set):
    parameters = [nn.Parameter(np.ones(size)) for size in (5, 40_003)]
    for parameter in parameters:
        parameter.grad = np.full(parameter.shape, 3e38, np.float32)
    parameters[1].grad[-1] = value
    with pytest.raises(FloatingPointError):
        nn.SGD(parameters).step()
    assert all((parameter.data == 1).all() for parameter in parameters)


def test_validation_in_lists():
    model = small_classifier()
    two_batches = [[X[:4], Y[:4]], [X[4:8], Y[4:8]]]
    for validation, count in [(two_batches, 8), ([[X[0], X[1]], list(Y[:2])], 2)]:
        history = fit(model, X, Y, validation=validation)
        assert history.validation_loss == [pytest.approx(nn.evaluate(model, X[:count], Y[:count]).loss, rel=1e-5)]


@pytest.mark.parametrize(
    ("name", "value"),
    [("optimizer", "adam"), ("optimizer", nn.Adam), ("validation", 1.2), ("seed", -1), ("loss", "mse")],
)
def test_a_wrong_option_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"{name} must"):
        fit(small_classifier(), X, Y, **{name: value})


def test_habits_from_pytorch():
    model = nn.Sequential({"flat": nn.Flatten(), "head": nn.Linear(X[0].size, 2)})
    assert list(model.state_dict()) == ["head.weight", "head.bias"]
    model.backward(np.ones_like(model(X)))
    assert model["head"].weight.grad is not None
    model.zero_grad()
    assert model["head"].weight.grad is None
    with pytest.raises(ValueError, match=r"pass model\.parameters"):
        nn.SGD(model.named_parameters())
    with pytest.raises(TypeError, match="read_weights"):
        model.load_state_dict("weights.safetensors")
    with pytest.raises(TypeError, match=r"as in ReLU\(\)"):
        nn.Sequential(nn.ReLU)


def test_a_wrong_model_or_loss_is_named():
    for function in (fit, nn.evaluate):
        with pytest.raises(TypeError, match="model must be a layer"):
            function(small_classifier().freeze(), X, Y)
    with pytest.raises(TypeError, match="loss must return a pair"):
        fit(small_classifier(), X, Y, loss=lambda output, target: 1.0)

"""Known values, memory, errors and summaries."""

import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from nn_cases import CASES, Gain, as_tuple, assert_close, assert_same_state, build, small_classifier, stripes

from fastconv import nn


@pytest.mark.kernel
def test_batch_norm_of_large_values(instruction_set):
    assert not nn.BatchNorm1d(1)(np.full((100, 1), 1e7, np.float32)).any()
    output = nn.BatchNorm1d(1)(np.arange(10000, 10004, dtype=np.float32)[:, None])
    np.testing.assert_allclose(output[:, 0], [-1.3416, -0.4472, 0.4472, 1.3416], atol=1e-4)


@pytest.mark.kernel
@pytest.mark.parametrize("outlier", [0, 3e6])
def test_batch_norm_far_from_zero(outlier, instruction_set):
    x = np.random.default_rng(0).normal(1e5, 1, (200_000, 3)).astype(np.float32)
    x[0] += outlier
    exact = x.astype(np.float64)
    assert_close(nn.BatchNorm1d(3)(x), (exact - exact.mean(0)) / np.sqrt(exact.var(0) + 1e-5), 1e-6)


@pytest.mark.kernel
def test_cross_entropy_with_infinite_logits(instruction_set):
    logits = np.array([[-np.inf, -np.inf, -np.inf], [0, 0, -np.inf]], np.float32)
    loss, gradient = nn.cross_entropy(logits, [-100, 1])
    assert loss == pytest.approx(np.log(2))
    assert gradient.tolist() == [[0, 0, 0], [0.5, -0.5, 0]]
    loss, gradient = nn.cross_entropy(logits, [-100, -100])
    assert loss == 0 and not gradient.any()


def test_dropout_is_even_and_independent(instruction_set):
    nn.manual_seed(0)
    layer, x = nn.Dropout(0.3), np.ones((8, 16384), np.float32)
    first, second = layer(x), layer(x)
    np.testing.assert_allclose(np.unique(first), [0, 1 / 0.7], rtol=1e-6)
    np.testing.assert_allclose((first == 0).mean(1), 0.3, atol=0.015)
    rows = np.corrcoef([*first, *second, np.roll(first[0], 1)])
    assert np.abs(rows - np.eye(len(rows))).max() < 0.035
    assert not nn.Dropout(1)(x).any()
    assert (layer.predict(x) == 1).all() and (layer.eval()(x) == 1).all()


@pytest.mark.parametrize("name", CASES)
def test_fusion_and_pickling_change_nothing(name):
    model, x = build(name)
    watched = nn.Sequential(pickle.loads(pickle.dumps(model)), **({} if name == "heads" else {"end": nn.Identity()}))
    activations = watched.activations(x)
    unfused = [activations[key] for key in (["0.1.policy", "0.1.value"] if name == "heads" else ["end"])]
    for ours, expected in zip(as_tuple(model.predict(x)), unfused, strict=True):
        assert_close(ours, expected, 1e-13)
    assert model.summary(x.shape).parameters == sum(parameter.data.size for parameter in model.parameters())


@pytest.mark.parametrize("name", ["conv 2d", "norm 2d", "max 2d", "linear 2d", "relu", "u-net", "flatten", "residual"])
def test_any_input_layout(name):
    model, x = build(name, np.float32)
    x = np.abs(x).round()
    expected, frozen = model.predict(x), x.copy()
    frozen.flags.writeable = False
    unaligned = np.frombuffer(b"." + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    backwards = np.flip(np.flip(x).copy())
    for other in (np.asfortranarray(x), x.astype(np.uint8), x.astype(">f4"), frozen, unaligned, backwards, x.tolist()):
        assert_close(model.predict(other), expected, 1e-6)


def wide_model():
    nn.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Residual(nn.Conv2d(32, 32, 3, padding=1), nn.Dropout()), nn.ReLU(), nn.Conv2d(32, 32, 1), nn.ReLU()),
    )


def test_arrays_that_the_user_holds_are_never_overwritten():
    model, random, held = wide_model(), np.random.default_rng(0), []
    optimizer = nn.SGD(model.parameters(), 1e-6)
    for _ in range(4):
        x = random.normal(size=(16, 1, 32, 32)).astype(np.float32)
        output = model(x)
        gradient = output + 1
        held += [(array, array.copy()) for array in (x, output[3:, ::2], gradient)]
        results = [model.backward(gradient), *(each.grad for each in model.parameters()), *model.state_dict().values()]
        held += [(array, array.copy()) for array in results]
        del output, results
        optimizer.step()
    for array, copy in held:
        np.testing.assert_array_equal(array, copy)


def test_a_step_allocates_no_activation():
    model = nn.Sequential(wide_model(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(2048, 10))
    x, y, optimizer = np.ones((64, 1, 32, 32), np.uint8), np.arange(64) % 10, nn.AdamW(model.parameters())
    nn.train_step(model, optimizer, x, y)
    tracemalloc.start()
    try:
        nn.train_step(model, optimizer, x, y)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 64 * 2048 * 4 / 2


def test_predict_from_threads_leaves_the_model_alone():
    model, inputs = wide_model(), np.random.default_rng(0).normal(size=(12, 8, 1, 32, 32))
    state, expected = model.state_dict(), [model.predict(x) for x in inputs]
    with ThreadPoolExecutor(4) as threads:
        np.testing.assert_array_equal(list(threads.map(model.predict, inputs)), expected)
    assert model.training
    assert_same_state(model, state)
    assert_close(model.predict(inputs[0], batch_size=3), expected[0], 1e-5)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((2, 3, 8, 8), r"layer 0, Conv2d\(in_channels=1.*must have shape \(batch, 1, height, width\)"),
        ((2, 8, 8, 1), "moveaxis"),
        ((2, 8, 8), r"x\[:, None\]"),
        ((2, 1, 1, 8), "layer 3, MaxPool2d"),
        ((2, 1, 10, 10), r"layer 6, Linear.*\(batch, 128\), got shape \(2, 200\)"),
        ((0, 1, 8, 8), "at least one sample"),
    ],
)
def test_a_wrong_shape_names_the_layer(shape, message):
    with pytest.raises(ValueError, match=message):
        small_classifier()(np.zeros(shape))


def nested(depth):
    return nn.Sequential(nested(depth - 1)) if depth else nn.ReLU()


IMAGES = np.zeros((2, 4, 6, 6))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (
            lambda: nn.Sequential(a=nn.Sequential(nn.Residual(nn.Conv2d(4, 5, 1))))(IMAGES),
            r"layer a\.0, Residual.*shortcut",
        ),
        (lambda: nn.Concat(nn.Identity(), nn.MaxPool2d(2))(IMAGES), "differ only in their channels"),
        (lambda: nn.Sequential(nn.Heads(nn.ReLU()), nn.ReLU())(IMAGES), "nothing can follow"),
        (lambda: nn.Sequential(*[nn.Linear(2, 2)] * 2), "layers 0 and 1 are the same object"),
        (lambda: nn.Sequential([nn.ReLU()]), "unpack"),
        (lambda: nn.Sequential(nn.ReLU), "must be a layer"),
        (lambda: nested(65), "at most 64 deep"),
        (lambda: nn.Conv2d(3, 4, 3, groups=2), "groups=2 must divide"),
        (lambda: nn.Conv2d(3, 4, 0), "kernel_size"),
        (lambda: nn.Dropout(1.5), "p must be"),
        (lambda: nn.Upsample(), "size or scale_factor"),
        (lambda: nn.BatchNorm1d(3)(np.zeros((1, 3))), "more than one value"),
        (lambda: nn.ReLU()(IMAGES * 1j), "imaginary"),
        (lambda: nn.ReLU().backward(IMAGES), "forward before it"),
        (lambda: nn.SGD([]), "at least one Parameter"),
        (lambda: nn.mse_loss(np.zeros((4, 1)), np.zeros((4, 4))), "output's shape"),
        (lambda: nn.binary_cross_entropy([2.0], [1]), "with_logits"),
        (lambda: nn.cross_entropy(np.zeros((2, 3)), [0, 3]), "label 3 is not one of the model's 3 classes"),
        (lambda: nn.cross_entropy(np.zeros((2, 3)), [0, -1]), "label -1 "),
        (lambda: nn.cross_entropy(np.zeros((2, 3)), [0, 0.5]), "label 0.5 "),
        (lambda: nn.cross_entropy(np.zeros((2, 3)), ["cat", "dog"]), "must hold numbers"),
        (lambda: nn.cross_entropy(np.zeros((2, 1)), [0, 0]), "at least 2 classes"),
    ],
)
def test_errors(action, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        action()


def test_a_users_wrong_gradient_names_their_layer():
    class Wrong(Gain):
        def backward(self, gradient):
            return gradient[0]

    model = nn.Sequential(nn.ReLU(), Wrong())
    with pytest.raises(ValueError, match=r"layer 1, Wrong\(\): the gradient must have shape"):
        model.backward(model(IMAGES))


def test_weights_that_do_not_fit_change_nothing():
    model, other = small_classifier(), small_classifier(1).state_dict()
    state = model.state_dict()
    with pytest.raises(ValueError, match=r"6\.bias must have shape \(2,\)"):
        model.load_state_dict({**other, "6.bias": np.zeros(1)})
    with pytest.raises(ValueError, match=r"missing 0\.weight, .* and 3 more; unexpected fc"):
        model.load_state_dict({"fc": 0})
    assert_same_state(model, state)


def fields(model, shape):
    return [row.receptive_field for row in model.summary(shape)]


def test_receptive_fields():
    assert fields(nn.Sequential(nn.Conv2d(1, 1, 3), nn.Conv2d(1, 1, 3)), (1, 9, 9)) == [(3, 3), (5, 5)]
    assert fields(nn.Sequential(nn.Conv2d(1, 1, 3), nn.MaxPool2d(2), nn.Conv2d(1, 1, 3)), (1, 9, 9))[-1] == (8, 8)
    wide = nn.Sequential(nn.AvgPool1d(2), nn.Conv1d(1, 1, 3, padding=2, dilation=2), nn.Upsample(scale_factor=2))
    assert fields(nn.Sequential(nn.Concat(nn.Identity(), wide), nn.Conv1d(2, 1, 1)), (1, 20))[-1] == (10,)


def test_summary():
    summary = small_classifier().summary((5, 1, 8, 8))
    assert summary[0] == ("0", "Conv2d", (5, 8, 8, 8), 80, 5 * 2 * 9 * 512, (3, 3))
    assert summary[-1] == ("6", "Linear", (5, 2), 258, 5 * 2 * 256, None)
    assert str(summary).splitlines()[-1].split() == ["Total", "354", "48,640"]
    assert small_classifier().activations(stripes(2)[0])["3"].shape == (2, 8, 4, 4)


def test_nearest_upsampling_that_keeps_the_length():
    layer, x = nn.Upsample(scale_factor=1.2), np.float32([[[0, 1, 2, 3]]])
    assert layer(x).tolist() == layer.freeze()(x).tolist() == [[[0, 0, 1, 2]]]

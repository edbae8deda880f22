"""Exported models give the same outputs in ONNX Runtime, at any batch size."""

import functools
import itertools
import json

import numpy as np
import pytest
from nn_cases import CASES, as_tuple, build, ranked, small_classifier, stripes

import fastconv as fc
from fastconv import nn

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
RANDOM = np.random.default_rng(0)
IMAGES = (3, 4, 6, 8)


class Function(nn.Layer):
    def __init__(self, function):
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


@pytest.fixture
def check(tmp_path):
    def run(model, *shapes, batches=(1, 5), reference=None, **options):
        path = tmp_path / "model.onnx"
        fc.onnx.export(model, path, shapes[0] if len(shapes) == 1 else shapes, **options)
        onnx.checker.check_model(path, full_check=True)
        theirs, ours = session(path), fc.onnx.load(path)
        for batch in batches:
            inputs = [RANDOM.standard_normal((batch, *shape[1:]), np.float32) for shape in shapes]
            feed = {each.name: values for each, values in zip(theirs.get_inputs(), inputs, strict=True)}
            expected = as_tuple(reference(*inputs) if reference else model.predict(inputs[0]))
            for outputs in (theirs.run(None, feed), as_tuple(ours(*inputs))):
                for found, wanted in zip(outputs, expected, strict=True):
                    assert found.shape == wanted.shape
                    scale = np.abs(wanted).max(initial=0) + 0.1
                    np.testing.assert_allclose(found.astype(float), wanted.astype(float), rtol=0, atol=2e-5 * scale)
        return onnx.load(path)

    return run


@pytest.mark.parametrize("name", CASES)
def test_built_in_layers(name, check):
    model, x = build(name)
    check(model, x.shape, batches=(2, 5))


def test_every_layer_and_operator_is_covered():
    from fastconv.graph import operators
    from fastconv.onnx._forms import FORMS

    names = {each.name for each in vars(operators).values() if isinstance(each, operators.Operator)}
    assert names - FORMS.keys() == {"dropout"}
    kinds = {kind for kind in vars(nn).values() if isinstance(kind, type) and issubclass(kind, nn.Layer)}
    covered = {type(layer) for make, _ in CASES.values() for _, layer in make().named_layers()}
    assert kinds - covered - {type(layer) for layer, _ in OTHER_CASES} == {nn.Layer}


OTHER_LAYERS = [
    nn.Dropout(),
    nn.Identity(),
    *(nn.Conv2d(4, 2, (2, 4), 2, "same", padding_mode=mode) for mode in ("zeros", "symmetric", "replicate")),
    *(nn.Conv2d(4, 2, 3, 3, (7, 1), padding_mode=mode) for mode in ("zeros", "reflect", "circular")),
    *(nn.ConvTranspose2d(4, 2, size, 3, "same", extra) for size in (1, 4) for extra in (0, 2)),
    nn.ConvTranspose2d(4, 2, 2, 1, 0, 2, dilation=3),
    nn.MaxPool2d(2, 2, 2, dilation=3),
    nn.MaxPool2d(3, 4, "same"),
    *(
        nn.AvgPool2d(3, stride, padding, *flags)
        for stride, padding in [(2, 1), (4, (0, 2))]
        for flags in itertools.product([False, True], [False, True], [None, 5])
    ),
    *(nn.AdaptiveAvgPool2d(size) for size in (1, (3, None), (4, 11))),
    *(nn.Upsample(scale_factor=factor, mode=mode) for factor in (0.5, 1.3, 3) for mode in ("nearest", "bilinear")),
    nn.Upsample((1, 9), mode="bilinear", align_corners=True),
    *(nn.PReLU(), nn.PReLU(4), nn.PixelShuffle(2), nn.Unflatten(3, (2, -1))),
    *(nn.GroupNorm(2, 4), nn.GroupNorm(1, 4, affine=False)),
    *(nn.LayerNorm(8), nn.LayerNorm((6, 8), bias=False), nn.LayerNorm(8, elementwise_affine=False)),
]
OTHER_CASES = [(layer, IMAGES) for layer in OTHER_LAYERS] + [
    (ranked(name, rank)(*arguments), (3, 4, *(6, 4, 5)[:rank]))
    for name, *arguments in [
        ("Dropout",),
        ("AdaptiveMaxPool", 2),
        ("InstanceNorm", 4),
        ("InstanceNorm", 4, 0.1, 0, True),
    ]
    for rank in (1, 2, 3)
]


@pytest.mark.parametrize(("layer", "shape"), OTHER_CASES, ids=repr)
def test_other_layers_and_the_edges_of_windows(layer, shape, check):
    for parameter in layer.parameters():
        parameter.data = RANDOM.normal(size=parameter.shape)
    check(layer, shape)


WEIGHT = RANDOM.standard_normal((4, 4, 3, 3), np.float32)
FUNCTIONS = {
    "arithmetic": lambda x: (x * 2 - x**2) / (1 + abs(x)) + np.sqrt(np.exp(-x)) + np.log1p(x * x) - np.expm1(x),
    "curves": lambda x: np.sin(x) + np.cos(x) + np.tanh(x) + np.logaddexp(x, 0) + 2**x + np.sign(x) + np.rint(x),
    "choices": lambda x: np.where((x > 0) & ~(x > 1) | (x != x), x.clip(0.2, 0.5), np.maximum(x, -x[:, :1])),
    "masks": lambda x: ((x > 0) * (x < 1)).astype(np.float32) * x + (x > 0).max(1, keepdims=True),
    "double precision": lambda x: x * np.arange(8.0),
    "reductions": lambda x: (x.mean((2, 3)), x.sum(1), x.max(-1), x.min(2), x.std(1), np.linalg.norm(x, axis=1)),
    "over the batch": lambda x: x - x.mean(0) + x.sum() / len(x),
    "shuffle": lambda x: x.reshape(len(x), 2, 2, 6, 8).swapaxes(1, 2).reshape(x.shape),
    "batch in a product": lambda x: x.reshape(-1, 6, 8).reshape(len(x) * 2, -1).T.reshape(96, len(x), 2),
    "slices": lambda x: (x[:, 1, ::-2, 3:], x[::-1], x[-1], x[1:], x[..., None, -1], np.roll(x, 2, 3)),
    "joins": lambda x: np.concatenate([x, np.zeros_like(x[:, :2]), np.stack(np.split(x, 2, 1)).sum(0)], 1),
    "repeats": lambda x: (x.repeat(2, 3), np.tile(x, (2, 1, 1)), np.broadcast_to(x[:, :1], x.shape)),
    "indices": lambda x: (x[:, [3, -1, 0]], x[:, :, [[0], [5]], [1, -2, 3]], x[np.arange(len(x)), 1]),
    "padding": lambda x: tuple(
        np.pad(x, [(0, 0), (1, 0), (2, 7), (0, 1)], mode) for mode in ("wrap", "edge", "constant")
    ),
    "attention": lambda x: fc.softmax(x @ x.swapaxes(2, 3) / 8**0.5) @ x,
    "functions": lambda x: fc.max_pool2d(fc.conv2d(x, WEIGHT, padding="causal", activation=("prelu", [0, 1, 2, 3])), 2),
    "channels last": lambda x: fc.adaptive_max_pool2d(x, (3, 4), data_format="channels_last"),
    "input itself": lambda x: (x, x),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_forward_of_ones_own(name, check):
    check(Function(FUNCTIONS[name]), IMAGES, reference=FUNCTIONS[name])


def test_a_forward_that_changes_its_input_in_place(check):
    def scaled(x):
        x /= 255
        return np.tanh(x)

    check(Function(scaled), IMAGES, reference=lambda x: np.tanh(x / 255))


def test_an_input_of_indices(tmp_path):
    class Embedding(nn.Layer):
        def __init__(self):
            self.table = nn.Parameter(RANDOM.random((5, 3)))

        def forward(self, labels):
            return self.table.data[labels]

    model, labels = Embedding(), np.array([[4, 0], [1, 1]])
    fc.onnx.export(model, tmp_path / "model.onnx", labels.shape)
    (exported,) = session(tmp_path / "model.onnx").run(None, {"input": labels.astype(np.float32)})
    for found in (exported, model.freeze()(labels), model.predict(labels)):
        np.testing.assert_array_equal(found, model.table.data[labels])
    assert model.summary(labels.shape)[-1].shape == (2, 2, 3)


def test_several_inputs_and_shared_weights(check):
    class Twins(nn.Layer):
        def __init__(self):
            self.conv, self.gain = nn.Conv2d(4, 4, 1), nn.Parameter(RANDOM.random((4, 1, 1)))

        def forward(self, left, right):
            return self.conv(left) * self.gain - self.conv(right).mean((2, 3), keepdims=True)

    model = Twins()
    proto = check(model, IMAGES, (None, 4, 2, 2), reference=lambda *inputs: np.asarray(model(*inputs)))
    assert sorted(each.name for each in proto.graph.initializer) == ["conv.bias", "conv.weight", "gain"]
    assert [each.name for each in proto.graph.input] == ["input_0", "input_1"]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: sum(x), "other operations for another batch size"),
        (lambda x: x[:4] * 2, "does not simply follow"),
        (lambda x: x * (1 / len(x)), "an array does not simply follow"),
        (lambda x: x.reshape(3, 4, 48), "fails on another batch size"),
    ],
)
def test_what_depends_on_the_batch_needs_a_fixed_one(function, message, check):
    with pytest.raises(ValueError, match=f"{message}.*dynamic_batch=False"):
        check(Function(function), IMAGES)
    check(Function(function), IMAGES, batches=[3], reference=function, dynamic_batch=False)


def test_a_refused_model_leaves_the_old_file(tmp_path):
    (path := tmp_path / "model.onnx").write_text("old")
    export = functools.partial(fc.onnx.export, path=path, input_shape=IMAGES)
    with pytest.raises(ValueError, match=r"np\.sort"):
        export(nn.Sequential(nn.ReLU(), Function(np.sort)))
    with pytest.raises(ValueError, match="random numbers"):
        export(Function(lambda x: x + RANDOM.random(8)))
    with pytest.raises(ValueError, match=r"shape \(3, 4, 6, 8\)"):
        export(nn.Conv2d(1, 1, 1))
    with pytest.raises(TypeError, match="not yet frozen"):
        export(nn.ReLU().freeze())
    with pytest.raises(TypeError, match="input_shape is needed"):
        fc.onnx.export(nn.ReLU(), path)
    assert path.read_text() == "old" and len(list(tmp_path.iterdir())) == 1


def test_a_trained_classifier(tmp_path, capsys):
    from fastconv.cli import main

    image, (x, y), path = pytest.importorskip("PIL.Image"), stripes(), tmp_path / "model.onnx"
    model, x = nn.Sequential(nn.Standardize(std=80), small_classifier()), (80 * x).astype(np.uint8)
    model.class_names = ["row", "column"]
    nn.fit(model, x, y, progress=False)
    fc.onnx.export(model, path)
    assert model.training
    exported = session(path)
    assert [each.shape for each in (*exported.get_inputs(), *exported.get_outputs())] == [
        ["batch", 1, 8, 8],
        ["batch", 2],
    ]
    assert json.loads(exported.get_modelmeta().custom_metadata_map["class_names"]) == ["row", "column"]
    np.testing.assert_allclose(exported.run(None, {"input": x.astype("f4")})[0], model.predict(x), atol=1e-5)
    image.fromarray(x[0, 0]).save(tmp_path / "sample.png")
    assert main(["classify", str(tmp_path / "sample.png"), "--model", str(path)]) == 0
    printed = {line[8:]: float(line[:6]) for line in capsys.readouterr().out.splitlines()}
    assert [printed["row"], printed["column"]] == pytest.approx(fc.softmax(model.predict(x)[0]), abs=1e-4)

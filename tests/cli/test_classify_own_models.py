"""``fastconv classify`` on files from `nn.save`."""

import numpy as np
import pytest

import fastconv as fc
from fastconv import nn
from fastconv.cli import main

Image = pytest.importorskip("PIL.Image")
PIXELS = np.random.default_rng(0).integers(256, size=(8, 3, 6, 10), dtype=np.uint8)


@pytest.fixture
def classify(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(np.moveaxis(PIXELS[0], 0, -1)).save("photo.png")

    def run(model, *options, picture="photo.png"):
        nn.save(model, "model.ckpt")
        status, printed = main(["classify", picture, "--model", "model.ckpt", *options]), capsys.readouterr()
        return printed.err if status else {line[8:]: float(line[:6]) for line in printed.out.splitlines()}

    return run


def network(*start, classes=3, end=()):
    nn.manual_seed(0)
    return nn.Sequential(*start, nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(128, classes), *end)


def trained(model, x):
    nn.fit(model, x, np.arange(8) % 3, epochs=5, progress=False)
    model.class_names = ["cat", "dog", "grüner frosch"]
    return model


def expected(names, shares):
    return pytest.approx(dict(zip(names, shares, strict=True)), abs=1e-4)


@pytest.mark.parametrize(("x", "std"), [(PIXELS, 50), (PIXELS.astype(float), 50), (PIXELS / 255, 0.2)])
def test_a_picture_gets_the_range_of_the_training_data(x, std, classify):
    model = trained(network(nn.Standardize(std=std)), x)
    wanted = expected(model.class_names, fc.softmax(model.predict(x)[0]))
    assert classify(model) == wanted
    Image.fromarray(np.pad(np.moveaxis(PIXELS[0], 0, -1), ((0, 0), (3, 3), (0, 0)))).save("wide.png")
    assert classify(model, picture="wide.png") == wanted


def test_normalised_data_needs_its_numbers(classify):
    model = trained(network(), x := (PIXELS / 255 - 0.5) / 0.25)
    assert "from -2 to 2; pass the --mean and --std" in classify(model)
    found = classify(model, "--mean", "0.5", "--std", "0.25")
    assert found == expected(model.class_names, fc.softmax(model.predict(x)[0]))


@pytest.mark.parametrize(("start", "scale"), [((), 255), ((nn.Standardize(std=255),), 1)])
def test_a_file_that_says_nothing_of_its_input(start, scale, classify):
    model = network(*start)
    assert classify(model) == expected(["class 0", "class 1", "class 2"], fc.softmax(model.predict(PIXELS / scale)[0]))
    Image.open("photo.png").resize((30, 18)).save("large.png")
    assert "picture of 18x30, which --size can change" in classify(model, picture="large.png")
    assert len(classify(model, "--size", "6", "10", picture="large.png")) == 3


def test_a_single_output_and_independent_classes(classify):
    for end in ((), (nn.Sigmoid(),)):
        model = network(classes=1, end=end)
        model[3].weight, model[3].bias, model.class_names = np.zeros((1, 128)), [0.5], ["ill"]
        assert classify(model) == expected(["not ill", "ill"], [0.3775, 0.6225])
    model = network(end=[nn.Sigmoid()])
    model.class_names = ["a", "b", "c"]
    assert classify(model) == expected("abc", model.predict(PIXELS / 255)[0])
    model.class_names = ["a", "b"]
    assert "2 class names but 3 classes" in classify(model)


def test_a_plot_and_a_layer_of_ones_own(classify):
    class Doubled(nn.Layer):
        def forward(self, x):
            return 2 * x

    assert "export the model" in classify(network(Doubled()))
    pytest.importorskip("matplotlib")
    assert len(classify(network(), "--plot", "stages.png")) == 3
    assert Image.open("stages.png").height > 300

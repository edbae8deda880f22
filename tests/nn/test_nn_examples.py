"""The examples, on data that is generated or comes with a package."""

import gzip
import itertools
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from nn_cases import stripes
from safetensors.numpy import save_file

from fastconv import models, nn

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def percentages(monkeypatch, capsys, tmp_path):
    """Run an example, and return the percentages that it prints."""

    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return [float(number) for number in re.findall(r"([\d.]+)%", capsys.readouterr().out)]

    return run


def test_digits(percentages):
    pytest.importorskip("sklearn")
    pytest.importorskip("matplotlib")
    assert percentages("digits.py")[0] > 97


def test_line_filters(percentages):
    pytest.importorskip("matplotlib")
    assert [overlap > 95 for overlap in percentages("line_filters.py")] == [True] * 3


def test_idx_files(percentages, tmp_path):
    for part, count in (("train", 640), ("t10k", 100)):
        x, y = stripes(count, seed=count)
        for kind, array in (("images", 80 * x[:, 0]), ("labels", y)):
            data = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.astype("u1").tobytes()
            name = f"{part}-{kind}-idx{array.ndim}-ubyte"
            name, data = (f"{name}.gz", gzip.compress(data)) if part == "train" else (name.upper(), data)
            (tmp_path / name).write_bytes(data)
    assert percentages("fashion_mnist.py", ".")[0] > 95
    (tmp_path / name).write_bytes(data[:-1])
    with pytest.raises(SystemExit, match=f"cannot read {name}"):
        percentages("fashion_mnist.py", ".")


def test_photo_folder(percentages, tmp_path):
    image, random = pytest.importorskip("PIL.Image"), np.random.default_rng(0)
    nn.manual_seed(0)
    save_file(models.resnet18().state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"architecture": "resnet18", "mean": [0.2], "std": [0.5, 1, 0.25]}')
    for name, colour in (("red", (200, 0, 0)), ("sky blue", (50, 150, 200))):
        folder = tmp_path / "photos" / name
        folder.mkdir(parents=True)
        (folder / "notes.txt").write_text("not a photo")
        for index in range(3):
            image.fromarray((random.integers(50, size=(30, 40, 3)) + colour).astype("u1")).save(folder / f"{index}.JPG")
    assert percentages("photo_classifier.py", "photos", "--weights", ".", "--save", "colours.safetensors") == [100]
    red = np.broadcast_to(np.array([220, 20, 20], np.uint8)[:, None, None], (1, 3, 224, 224))
    model = nn.load(tmp_path / "colours.safetensors")
    assert model.predict(red).argmax() == 0
    np.testing.assert_allclose(model["0.0"](red)[0, :, 0, 0], (red[0, :, 0, 0] / 255 - 0.2) / [0.5, 1, 0.25], rtol=1e-5)


def test_cifar_folder(percentages, tmp_path):
    image, random = pytest.importorskip("PIL.Image"), np.random.default_rng(0)
    for part, name in itertools.product(("train", "test"), ("columns", "rows")):
        (folder := tmp_path / part / name).mkdir(parents=True)
        for index in range(4):
            pixels = (random.integers(200, size=(32, 1, 1)) + random.integers(50, size=(32, 32, 3))).astype("u1")
            image.fromarray(pixels if name == "rows" else pixels.swapaxes(0, 1)).save(folder / f"{index}.png")
    assert percentages("cifar10.py", ".", "--epochs", "15", "--save", "model.safetensors") == [100, 100]
    assert nn.load("model.safetensors").class_names == ["columns", "rows"]


def test_crops_and_flips():
    pytest.importorskip("PIL.Image")
    x = np.random.default_rng(0).integers(256, size=(40, 3, 32, 32), dtype=np.uint8)
    batches = runpy.run_path(str(EXAMPLES / "cifar10.py"))["augmented_batches"]
    seen = set()
    for batch, ids in itertools.islice(batches(x, np.arange(40), 20, np.random.default_rng(0)), 4):
        for (crop, index), step, row, column in itertools.product(
            zip(batch, ids, strict=True), (1, -1), *[range(5)] * 2
        ):
            if np.array_equal(crop[:, 2:-2, 2:-2][..., ::step], x[index, :, row : row + 28, column : column + 28]):
                seen.add((index, step, row, column))
    assert len({each[:2] for each in seen}) == 80 and len({each[2:] for each in seen}) > 20


def test_grad_cam(percentages, tmp_path):
    image = pytest.importorskip("PIL.Image")
    pytest.importorskip("matplotlib")
    # Each class's score is the mean of one channel, so its map is that channel.
    model = nn.Sequential(nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    x = np.random.default_rng(0).random((2, 3, 4, 5), np.float32)
    heats = runpy.run_path(str(EXAMPLES / "grad_cam.py"))["grad_cam"](model, x, "0", [2, 0])
    np.testing.assert_allclose(heats, [x[0, 2] / x[0, 2].max(), x[1, 0] / x[1, 0].max()], rtol=1e-5)
    save_file(models.resnet18(2).state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"architecture": "resnet18"}')
    image.new("L", (40, 30), 200).save(tmp_path / "photo.jpg")
    assert sum(percentages("grad_cam.py", "photo.jpg", "--weights", ".")) == pytest.approx(100, abs=0.11)
    assert image.open(tmp_path / "grad_cam.png").width == 660


def test_a_sixteen_bit_photo_is_read_like_an_eight_bit_one(tmp_path):
    image = pytest.importorskip("PIL.Image")
    pytest.importorskip("matplotlib")
    read_photo = runpy.run_path(str(EXAMPLES / "photo_classifier.py"))["read_photo"]
    grey = np.random.default_rng(0).integers(0, 256, (30, 40), np.uint8)
    image.fromarray(grey).save(tmp_path / "8.png")
    image.fromarray(grey * np.uint16(257)).save(tmp_path / "16.png")
    np.testing.assert_array_equal(read_photo(tmp_path / "16.png"), read_photo(tmp_path / "8.png"))

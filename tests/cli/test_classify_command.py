"""``fastconv classify``."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from onnx_models import Builder, onnx, reference, resnet, unet
from safetensors.numpy import save_file

import fastconv as fc
from fastconv.cli import main
from fastconv.cli.commands.classify import DEFAULT_MODEL

Image = pytest.importorskip("PIL.Image")
COLOUR = np.uint8([200, 120, 40])


@pytest.fixture
def classify(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(np.tile(COLOUR, (50, 70, 1))).save("photo.png")
    onnx.save(resnet(Builder()), "model.onnx")

    def run(*arguments, status=0):
        assert main(["classify", *arguments]) == status
        printed = capsys.readouterr()
        if status:
            assert printed.err.count("\n") == 1
            return printed.err
        return [(float(line[:6]), line[8:]) for line in printed.out.splitlines()]

    return run


def test_onnx_model(classify):
    pixel = (COLOUR / 255 - fc.models.IMAGENET_MEAN) / fc.models.IMAGENET_STD
    (scores,) = reference(resnet(Builder()), np.tile(np.float32(pixel)[:, None, None], (1, 1, 224, 224)))[0]
    shares, labels = zip(*classify("photo.png", "--model", "model.onnx"), strict=True)
    assert labels == tuple(f"class {label}" for label in np.argsort(-scores))
    np.testing.assert_allclose(shares, np.sort(np.exp(scores) / np.exp(scores).sum())[::-1], atol=1e-4)


def test_channels_last_model_that_gives_probabilities(classify, tmp_path):
    b = Builder()
    onnx.save(b.model(b.ReduceMean("x", axes=[1, 2]), shape=[1, 8, 6, 3]), "mean.ONNX")
    (tmp_path / "names.txt").write_bytes("\ufeffred\r\ngrün\r\n\r\nblue\r\n".encode())
    options = "--model", "mean.ONNX", "--classes", "names.txt", "--mean", "0", "--std", str(360 / 255), "--top", "2"
    assert classify("photo.png", *options) == [(0.5556, "red"), (0.3333, "grün")]


def test_grey_deep_and_transparent_pictures(classify):
    grey = np.random.default_rng(0).integers(0, 256, (40, 30), np.uint8)
    grey[:20] = 255
    hidden = np.stack(
        [grey * (np.arange(40) >= 20)[:, None], np.where(np.arange(40) >= 20, 255, 0)[:, None] + 0 * grey]
    )
    versions = [grey, np.stack([grey] * 3, -1), grey * np.uint16(257), np.moveaxis(hidden, 0, -1).astype(np.uint8)]
    results = []
    for pixels in versions:
        Image.fromarray(pixels).save("version.png")
        results.append(classify("version.png", "--model", "model.onnx"))
    assert results == results[:1] * 4


def test_folder_with_settings_of_its_own(classify, tmp_path):
    (tmp_path / "folder").mkdir()
    settings = {"input_size": [3, 40, 32], "crop_pct": 1, "mean": [0.5] * 3, "std": [0.01] * 3}
    (tmp_path / "folder/config.json").write_text(json.dumps({"architecture": "resnet18", "pretrained_cfg": settings}))
    fc.nn.manual_seed(0)
    model = fc.models.resnet18(4)
    save_file(model.state_dict(), "folder/model.safetensors")
    scores = model.predict(np.tile((COLOUR[:, None, None] / 255 - 0.5) / 0.01, (1, 1, 40, 32)))[0]
    shares = [share for share, _ in classify("photo.png", "--model", "folder")]
    np.testing.assert_allclose(shares, np.sort(np.exp(scores) / np.exp(scores).sum())[::-1], atol=1e-4)


@pytest.fixture(scope="module")
def small_resnet():
    """Its probabilities tell apart pictures that differ by a pixel's shift, or by their interpolation."""
    fc.nn.manual_seed(0)
    model = fc.models.resnet18(4).eval()
    noise = np.random.default_rng(0).normal(size=(16, 3, 32, 32))
    for _, layer in model.named_layers():
        if isinstance(layer, fc.nn.BatchNorm2d):
            layer.running_var[:] = 0.2
    scores = model.predict(noise)
    model["fc"].weight.data[...] /= scores.std(0)[:, None] * 2
    model["fc"].bias.data[...] = 0
    model["fc"].bias.data[...] -= model.predict(noise).mean(0)
    return model


@pytest.fixture
def configure(small_resnet, classify, tmp_path):
    (tmp_path / "folder").mkdir()

    def write(state=None, **entries):
        save_file(state or small_resnet.state_dict(), "folder/model.safetensors")
        (tmp_path / "folder/config.json").write_text(json.dumps({"architecture": "resnet18", **entries}))

    return write


# For a picture of 71x50: timm's resized size, and its crop, which reaches outside where it pads.
@pytest.mark.parametrize(
    ("settings", "resized", "box"),
    [
        ({}, (51, 36), (10, 2, 42, 34)),
        *(
            ({"interpolation": name}, (51, 36), (10, 2, 42, 34))
            for name in ("nearest", "bilinear", "box", "hamming", "lanczos")
        ),
        ({"crop_mode": "squash"}, (36, 36), (2, 2, 34, 34)),
        ({"crop_mode": "border", "crop_pct": 1}, (32, 23), (0, -4, 32, 28)),
        ({"crop_pct": 1.15}, (38, 27), (3, -2, 35, 30)),
        ({"crop_pct": 1.15, "crop_mode": "squash"}, (27, 27), (-2, -2, 30, 30)),
        ({"input_size": [3, 40, 32]}, (64, 45), (16, 2, 48, 42)),
        ({"input_size": [3, 32, 64], "crop_pct": 0.95}, (67, 47), (2, 8, 66, 40)),
        ({"input_size": [3, 32, 64], "crop_mode": "border"}, (51, 36), (-6, 2, 58, 34)),
    ],
    ids=str,
)
@pytest.mark.parametrize("is_flat", [False, True], ids=["nested", "flat"])
def test_pictures_are_prepared_as_by_timm(settings, resized, box, is_flat, small_resnet, configure, classify):
    settings = {"input_size": [3, 32, 32], "mean": [0.4, 0.5, 0.6], "std": [0.2, 0.15, 0.2], **settings}
    configure(**(settings if is_flat else {"pretrained_cfg": settings}))
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (50, 71, 3), np.uint8))
    picture.save("noise.png")
    page = Image.new("RGB", (99, 99), (102, 128, 153) if settings.get("crop_mode") == "border" else "black")
    page.paste(picture.resize(resized, Image.Resampling[settings.get("interpolation", "bicubic").upper()]), (9, 9))
    pixels = np.asarray(page.crop([edge + 9 for edge in box]))
    scores = np.exp(
        small_resnet.predict(np.moveaxis((pixels / 255 - settings["mean"]) / settings["std"], 2, 0)[None])[0]
    )
    found = sorted(classify("noise.png", "--model", "folder"), key=lambda line: line[1])
    assert max(found)[0] < 0.99, "saturated probabilities would hide a difference"
    np.testing.assert_allclose([share for share, _ in found], scores / scores.sum(), atol=1e-4)


def test_a_long_strip_is_not_resized_whole(configure, classify):
    configure(input_size=[3, 256, 256])
    strip = np.zeros((1, 900_000, 3), np.uint8)
    strip[:, 449_900:450_100] = COLOUR
    Image.fromarray(strip).save("strip.png")
    assert classify("strip.png", "--model", "folder") == classify("photo.png", "--model", "folder")


def test_a_grey_model_and_logits_that_look_like_probabilities(small_resnet, configure, classify):
    state = small_resnet.state_dict()
    state["conv1.weight"] = state["conv1.weight"][:, :1].copy()
    state["fc.weight"], state["fc.bias"] = 0 * state["fc.weight"], np.float32([1, 0, 0, 0])
    configure(state, pretrained_cfg={"input_size": [1, 32, 32], "mean": [0.5], "std": [0.5], "crop_mode": "border"})
    assert classify("photo.png", "--model", "folder")[0] == (round(np.e / (np.e + 3), 4), "class 0")


@pytest.mark.parametrize(
    ("entries", "names"),
    [
        ({"label_names": list("abcd"), "pretrained_cfg": {"label_names": list("wxyz")}}, "abcd"),
        ({"pretrained_cfg": {"label_names": list("wxyz")}}, "wxyz"),
        ({"labels": list("abcd")}, "abcd"),
        ({"id2label": dict(zip("3210", "dcba", strict=True))}, "abcd"),
        ({"label_names": {"2": "c", "0": "a"}}, ["a", "class 1", "c", "class 3"]),
        ({"label_names": list("abcd"), "label_descriptions": {"a": "grün", "b": "x\ny"}}, ["grün", "x y", "c", "d"]),
    ],
    ids=str,
)
def test_names_from_the_configuration(entries, names, configure, classify, tmp_path):
    configure(**entries)
    (tmp_path / "numbers.txt").write_text("0\n1\n2\n3\n")
    numbered = classify("photo.png", "--model", "folder", "--classes", "numbers.txt")
    assert classify("photo.png", "--model", "folder") == [(share, names[int(label)]) for share, label in numbered]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[("interpolation", "random"), ("crop_mode", "corner"), ("crop_pct", -1), ("crop_pct", "0.9")],
        *[("input_size", [224, 224]), ("mean", [0, 0]), ("std", [1, 0, 1]), ("label_names", ["cat", "dog"])],
    ],
    ids=str,
)
def test_bad_settings_are_named(key, value, configure, classify):
    configure(pretrained_cfg={key: value})
    assert f'"{key}"' in classify("photo.png", "--model", "folder", status=1)


def test_plot(classify):
    pytest.importorskip("matplotlib")
    classify("photo.png", "--model", "model.onnx", "--plot")
    with Image.open("photo-classified.png") as drawn:
        assert drawn.height > 600 and np.std(drawn) > 20


@pytest.mark.parametrize(
    ("picture", "name", "least"), [("chelsea", "Egyptian cat", 0.95), ("coffee", "espresso", 0.99)]
)
def test_pretrained_resnet(picture, name, least, classify):
    pytest.importorskip("huggingface_hub")
    Image.fromarray(getattr(pytest.importorskip("skimage.data"), picture)()).save("real.png")
    try:
        fc.models.pretrained(DEFAULT_MODEL), fc.models.imagenet_classes()
    except OSError as error:
        pytest.skip(str(error))
    found = classify("real.png")
    assert len(found) == 10 and found[0][1] == name and found[0][0] > least


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.png", "cannot read missing.png"),
        ("cut.png", "cannot read cut.png"),
        ("photo.png --model cut.onnx", "cut short or damaged"),
        ("photo.png --model missing.onnx", "missing.onnx"),
        ("photo.png --model unet.onnx", "a score for each"),
        ("photo.png --model nothing", "not a file, a folder, or a hub name"),
        ("photo.png --model model.onnx --classes names.txt", "2 names"),
        ("photo.png --model model.onnx --mean 1 2", "--mean"),
        ("photo.png --top 0", "--top"),
        ("photo.png --plot photo.png", "replace the picture"),
        ("photo.png --plot plot.xyz", "picture format"),
    ],
)
def test_one_line_errors(arguments, message, classify, tmp_path):
    (tmp_path / "cut.png").write_bytes((tmp_path / "photo.png").read_bytes()[:60])
    (tmp_path / "cut.onnx").write_bytes((tmp_path / "model.onnx").read_bytes()[:999])
    (tmp_path / "names.txt").write_text("cat\ndog\n")
    onnx.save(unet(Builder()), "unet.onnx")
    assert message in classify(*arguments.split(), status=1)


def test_no_network(classify, tmp_path):
    pytest.importorskip("huggingface_hub")
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    command = [sys.executable, "-m", "fastconv", "classify", "photo.png"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert "cannot be fetched from the hub" in done.stderr

    b = Builder()
    onnx.save(b.model(b.dense(b.Flatten(b.GlobalAveragePool("x")), 3, 1000)), "local.onnx")
    done = subprocess.run([*command, "--model", "local.onnx"], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("class "), done.stderr.count("\n")) == (0, 10, 1)


def test_bad_options_are_not_blamed_on_the_model(classify, tmp_path):
    (tmp_path / "names.txt").write_text("grün", "utf-16")
    command = "photo.png", "--model", "model.onnx"
    assert "names.txt is not UTF-8" in classify(*command, "--classes", "names.txt", status=1)
    assert "must be finite" in classify(*command, "--std", "nan", status=1)

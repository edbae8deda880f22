"""``fastconv bench`` on ONNX files. Nothing here depends on how fast anything is."""

import itertools
import json

import numpy as np
import pytest
from onnx_models import Builder, onnx, random

from fastconv import cli
from fastconv.bench import libraries, model_files

QUICK = ["--quick", "--rounds", "1", "--threads", "1"]


def save(path, shape, last=lambda b, x: b.Relu(x)):
    b = Builder()
    total = b.Add(b.conv("x", 3, 3), "skip")
    onnx.save(b.model(total, last(b, total), shape=shape, inputs=("x", "skip")), path)
    return path


@pytest.mark.parametrize("shapes", [[], ["--shape", "1x3x8:40:2x9"] * 2])
def test_a_folder(shapes, tmp_path, capsys):
    save(tmp_path / "Net.fp32.onnx", ["batch", 3, "height", "width"])
    np.savez(tmp_path / "Net.npz", random(1, 3, 5, 6), random(1, 3, 5, 6))
    assert cli.main(["bench", str(tmp_path), *shapes, *QUICK, "--json", str(tmp_path / "out.json")]) == 0
    (model,) = json.loads((tmp_path / "out.json").read_text())["models"]
    peers = set(filter(libraries.is_installed, ["onnxruntime", "openvino"]))
    assert set(model["seconds"]) == set(model["start_seconds"]) == {"fastconv", *peers}
    assert set(model["differences"]) == peers and all(share < 1e-5 for share in model["differences"].values())
    assert min(model["resident_bytes"].values()) > 10 << 20
    assert "Net.fp32.onnx" in capsys.readouterr().out


def test_fast_precision_has_a_wider_bound(tmp_path):
    pytest.importorskip("onnxruntime")
    b = Builder()
    onnx.save(b.model(b.conv("x", 64, 64), shape=[1, 64, 20, 20]), tmp_path / "net.onnx")
    arguments = ["bench", str(tmp_path), *QUICK, "--precision", "fast", "--json", str(tmp_path / "out.json")]
    assert cli.main(arguments) == 0
    (model,) = json.loads((tmp_path / "out.json").read_text())["models"]
    assert 1e-5 < model["differences"]["onnxruntime"] < 2e-3


def test_a_file_that_fails_does_not_stop_the_others(tmp_path, capsys):
    pytest.importorskip("onnxruntime")
    save(tmp_path / "noisy.onnx", [1, 3, 5, 6], lambda b, x: b.RandomNormalLike(x))
    save(tmp_path / "open.onnx", [1, 3, "height", 6])
    save(tmp_path / "refused.onnx", [1, 3, 5, 6], lambda b, x: b.Frobnicate(x))
    assert cli.main(["bench", str(tmp_path), *QUICK, "--peers", "onnxruntime"]) == 1
    printed = capsys.readouterr()
    assert all(part in printed.out for part in ("noisy.onnx: onnxruntime differs", "give --shape", "Frobnicate"))
    assert "3 of 3 models" in printed.err


def test_a_quantised_file_is_checked_layer_by_layer(tmp_path, capsys):
    pytest.importorskip("onnxruntime")
    for name, kind in (("right", "Sigmoid"), ("noisy", "RandomNormalLike")):
        b = Builder()
        steps = b.QuantizeLinear(getattr(b, kind)(b.conv("x", 3, 3)), 0.01)
        onnx.save(b.model(b.DequantizeLinear(steps, 0.01), shape=[1, 3, 5, 6]), tmp_path / f"{name}.onnx")
    assert cli.main(["bench", str(tmp_path), *QUICK, "--peers", "onnxruntime"]) == 1
    printed = capsys.readouterr()
    assert "noisy.onnx: from the same integers, onnxruntime's QuantizeLinear2 differs" in printed.out
    assert "right.onnx: it is quantised" in printed.out and "1 of 2 models" in printed.err


def test_inputs(tmp_path):
    path = save(tmp_path / "model.onnx", ["batch", 3, 2, 2])
    assert [array.shape for array in model_files.inputs_of(path, []).arrays] == [(1, 3, 2, 2)] * 2
    np.savez(tmp_path / "model.npz", skip=np.ones((1, 3, 2, 2)), x=np.zeros((1, 3, 2, 2)))
    inputs = model_files.inputs_of(path, [model_files.parse_shape("2:10:4x3x2x2")] * 2)
    assert [(array.max(), array.dtype) for array in inputs.arrays] == [(0, np.float32), (1, np.float32)]
    assert sorted(itertools.islice(inputs.shapes(), 3)) == [[(batch, 3, 2, 2)] * 2 for batch in (2, 6, 10)]
    assert model_files.fitted(np.array([[1, 2], [3, 4]]), (1, 3)).tolist() == [[1, 2, 1]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.onnx"], "no ONNX file named absent.onnx"),
        (["model.onnx", "dense"], "cannot be mixed"),
        (["model.onnx", "--backward"], "--backward"),
        (["model.onnx", "--peers", "numpy"], "onnxruntime"),
        (["model.onnx", "--shape", "1x3x"], "written like"),
        (["model.onnx", "--shape", "1x9:3"], "smallest"),
        (["dense", "--shape", "1x3"], "--shape"),
    ],
)
def test_bad_arguments(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(save(tmp_path / "model.onnx", [1, 3, 2, 2]).parent)
    assert cli.main(["bench", *arguments]) == 1
    assert message in capsys.readouterr().err

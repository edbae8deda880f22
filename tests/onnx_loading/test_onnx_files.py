"""Unsupported, damaged and oversized models."""

import contextlib
import os
import pathlib
import subprocess
import sys
import tracemalloc
import types

import numpy as np
import pytest
from onnx_models import Builder, assert_close, onnx, random, resnet

from fastconv._core import system
from fastconv.graph import plans, tensors
from fastconv.onnx import UnsupportedModelError, control, load, qlinear, translation
from fastconv.onnx.registry import OPERATORS


def test_everything_unsupported_is_named_at_once():
    b = Builder()
    x = b.Frobnicate(b.ImageDecoder("x"))
    x = b.Resize(x, "", [1.0], coordinate_transformation_mode="tf_crop_and_resize")
    x = b.Conv(b.Relu(x, colour=1), np.ones((1, 1, 1), np.complex64), group="two")
    x = b.Relu(b.Neg(b.Relu(x, outputs=2)[1]), domain="com.example")
    with pytest.raises(UnsupportedModelError) as caught:
        load(b.model(x))
    for part in ("Frob", "Decoder", "tf_crop", "colour of", "complex64", "group='two'", "output 2", "example.Relu"):
        assert part in str(caught.value)


@pytest.mark.parametrize("opset", [5, 1000])
def test_other_opsets(opset):
    b = Builder(opset)
    with pytest.raises(UnsupportedModelError, match=f"opset {opset}"):
        load(b.model(b.Relu("x")))


def test_training_is_refused_at_load():
    b = Builder()
    with pytest.raises(ValueError, match="training mode"):
        load(b.model(b.Dropout("x", 0.5, True)))


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs", b"\x08\x08", b"<html>" * 50, b"PK\x03\x04" * 9])
def test_foreign_file(content, tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(content)
    with pytest.raises(ValueError, match=r"model\.onnx: it is not an ONNX model"):
        load(path)


def test_missing_file_and_wrong_argument(tmp_path):
    with pytest.raises(FileNotFoundError):
        load(tmp_path / "model.onnx")
    with pytest.raises(TypeError, match="path must be"):
        load(3)


def test_truncated_file():
    content = resnet(Builder()).SerializeToString()
    for length in [*range(0, len(content), 997), len(content) - 1]:
        with pytest.raises(ValueError, match="cut short"):
            load(content[:length])


def test_flipped_bytes_give_an_answer_or_a_plain_error(monkeypatch):
    # One bit can ask for gigabytes, within the real limits.
    monkeypatch.setattr(plans, "MEMORY_BYTES", 1 << 20)
    monkeypatch.setattr(tensors, "MOST_CONSTANT_BYTES", 1 << 20)
    b = Builder()
    x = b.MaxPool(b.Relu(b.conv_norm(b.Pad("x", [0, 0, 1, 1] * 2), 2, 2, 1)), kernel_shape=[2, 2])
    x = b.Concat(b.Resize(x, "", [1.0, 1, 2, 2]), b.ConvTranspose(x, b.normal(2, 1, 2, 2), strides=[2, 2]), axis=1)
    model = b.model(b.Softmax(b.dense(b.Reshape(b.ReduceMean(x, axes=[2, 3]), [0, -1]), 3, 2)), shape=[1, 2, 3, 3])
    content, generator, answers = model.SerializeToString(), np.random.default_rng(0), 0
    for position in range(len(content)):
        damaged = bytearray(content)
        damaged[position] ^= 1 << generator.integers(8)
        with contextlib.suppress(ValueError, MemoryError):
            network = load(bytes(damaged))
            network(*[np.ones((1, 2, 3, 3), input.dtype) for input in network.inputs])
            answers += 1
    assert 0 < answers < len(content) / 2


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda graph: graph.initializer[0].dims.append(2), "needs .* bytes"),
        (lambda graph: graph.initializer.pop(0), "reads 'constant0', which nothing before it computes"),
        (lambda graph: graph.node.pop(), "nothing computes the output"),
        (lambda graph: graph.node.append(graph.node[0]), "already exists"),
        (lambda graph: graph.node[1].input.pop(), "needs 5 inputs"),
        (lambda graph: graph.node[3].ClearField("attribute"), "lacks the attribute kernel_shape"),
    ],
)
def test_inconsistent_model(damage, message):
    model = resnet(Builder())
    damage(model.graph)
    with pytest.raises(ValueError, match=message):
        load(model)


def test_limits(tmp_path, monkeypatch):
    for grow in (lambda b: b.ConstantOfShape([1 << 20, 1 << 20]), lambda b: b.Range(0, 1 << 40, 1)):
        b = Builder()
        with pytest.raises(ValueError, match="past the limit of 2 GiB"):
            load(b.model(b.Add("x", grow(b))))
    with open(tmp_path / "huge.onnx", "wb") as file:
        file.truncate(1 << 31)
    with pytest.raises(ValueError, match="limit of 2 GiB"):
        load(tmp_path / "huge.onnx")
    monkeypatch.setattr(translation, "MOST_NODES", 10)
    with pytest.raises(ValueError, match="nodes are past the limit"):
        load(resnet(Builder()))


def test_long_chain():
    b, x = Builder(), "x"
    for _ in range(1500):
        x = b.Transpose(b.Neg(x) if len(b.nodes) % 500 == 0 else x)
    input = random(2, 3)
    assert np.abs(load(b.model(x))(input)).tolist() == np.abs(input).tolist()


@pytest.fixture
def external(tmp_path):
    (tmp_path / "folder").mkdir()
    path = tmp_path / "folder" / "model.onnx"
    onnx.save(resnet(Builder()), path, save_as_external_data=True, location="weights.bin")
    return path


def test_external_data(external, tmp_path):
    input = random(1, 3, 16, 16)
    expected, network = load(resnet(Builder()))(input), load(external)
    (tmp_path / "snapshot").mkdir()
    for file in external.parent.iterdir():
        (tmp_path / "snapshot" / file.name).symlink_to(file)
    assert_close(load(tmp_path / "snapshot" / "model.onnx")(input), [expected])
    with pytest.raises(ValueError, match="by its path"):
        load(external.read_bytes())
    external.with_name("weights.bin").write_bytes(b"short")
    assert_close(network(input), [expected])
    with pytest.raises(ValueError, match=r"does not have its \d+ bytes"):
        load(external)
    external.with_name("weights.bin").unlink()
    with pytest.raises(ValueError, match="no such file"):
        load(external)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder(way, external, tmp_path):
    outside = external.with_name("weights.bin").rename(tmp_path / "weights.bin")
    external.with_name("link.bin").symlink_to(outside)
    model = onnx.load(external, load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = {"relative": "../weights.bin", "absolute": str(outside), "link": "link.bin"}[way]
    external.write_bytes(model.SerializeToString())
    with pytest.raises(ValueError, match="outside the model's folder"):
        load(external)


def test_loading_does_not_import_the_whole_onnx_package(external):
    script = f"""
import sys, fastconv
fastconv.onnx.load({str(external)!r})
assert "onnx" not in sys.modules
import onnx
fastconv.onnx.load(onnx.load({str(external)!r}))
"""
    subprocess.run([sys.executable, "-P", "-c", script], check=True)


def test_the_manual_lists_the_operators():
    manual = (pathlib.Path(__file__).parents[2] / "docs/inference.md").read_text()
    rows = manual.partition("| Kind | Operators |\n|---|---|\n")[2].partition("\n\n")[0].splitlines()
    names = {*OPERATORS, *control.OPERATORS, *qlinear.KINDS}
    foreign = {name for name in names if name.startswith("com.microsoft.")}
    assert {name.strip() for row in rows for name in row.split("|")[2].split(",")} == names - foreign
    assert all(name.rpartition(".")[2] in manual.partition("Of the domain `com.microsoft`")[2] for name in foreign)


def test_large_initializers_are_read_once(tmp_path):
    b = Builder()
    model = b.model(b.conv(b.conv(b.conv(b.conv("x", 3, 4), 4, 256), 256, 48), 48, 2))
    content, input = model.SerializeToString(), random(1, 3, 5, 5)
    (tmp_path / "model.onnx").write_bytes(content)
    expected = load(model)(input)
    for source in (tmp_path / "model.onnx", content):
        tracemalloc.start()
        network = load(source)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 1.5 * len(content)
        np.testing.assert_array_equal(network(input), expected)
    for length in range(2000, len(content) - 2000, len(content) // 7):
        with pytest.raises(ValueError, match="cut short"):
            load(content[:length])


def test_a_file_is_read_as_windows_must(tmp_path, monkeypatch):
    b = Builder()
    model, input = b.model(b.conv(b.conv("x", 3, 256), 256, 256)), random(1, 3, 5, 5)
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with monkeypatch.context() as patch:
        patch.setattr(system, "sys", types.SimpleNamespace(platform="win32"))
        patch.setattr(system, "private_mapping", lambda size: bytearray(size))
        patch.delattr(os, "preadv", raising=False)
        network = load(tmp_path / "model.onnx")
    np.testing.assert_array_equal(network(input), load(model)(input))

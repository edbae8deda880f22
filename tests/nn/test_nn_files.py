"""Model files."""

import json
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from nn_cases import CASES, Gain, as_tuple, assert_same_state, build, small_classifier, stripes
from safetensors.numpy import save_file

from fastconv import nn
from fastconv.nn import files

KEPT = Path(__file__).with_name("format_1.safetensors")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "mödel 1.safetensors"


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", CASES)
def test_round_trip(name, dtype, path):
    model, x = build(name, dtype)
    nn.save(model, path)
    loaded = nn.load(path, [Gain])
    assert repr(loaded) == repr(model)
    assert_same_state(loaded, model.state_dict())
    for ours, expected in zip(as_tuple(loaded(x)), as_tuple(model(x)), strict=True):
        np.testing.assert_array_equal(ours, expected)
    assert list(path.parent.iterdir()) == [path]


def test_the_kept_file_of_format_1():
    model, (x, y) = nn.load(KEPT), stripes(4)
    np.testing.assert_allclose(model.predict(x)[:, 0], [-0.235657, 0.007217, 0.009632, 0.035068], rtol=1e-4)
    optimizer = nn.load_optimizer(KEPT, model)
    assert (type(optimizer), optimizer.lr, optimizer.steps) == (nn.AdamW, nn.CosineDecay(0.01, 20), 6)
    nn.train_step(model, optimizer, x, y)
    np.testing.assert_allclose(model[-1].bias.data, [0.139208, 0.143955], rtol=1e-4)


@pytest.mark.parametrize("kind", [nn.AdamW, lambda parameters, lr: nn.SGD(parameters, lr, 0.9, nesterov=True)])
def test_a_resumed_run_equals_an_unbroken_one(kind, path):
    def start():
        model = small_classifier()
        model[0].bias.requires_grad = False
        return model, kind(model.parameters(), nn.CosineDecay(0.01, 12))

    def train(model, optimizer, epochs, **options):
        nn.fit(model, *stripes(), epochs=epochs, batch_size=32, optimizer=optimizer, seed=5, progress=False, **options)
        return model

    train(*start(), 2, checkpoint=path)
    model = nn.load(path)
    assert not model[0].bias.requires_grad
    assert_same_state(train(model, nn.load_optimizer(path, model), 2), train(*start(), 4).state_dict())


def test_modes_links_and_permissions_are_kept(path):
    path.touch(0o640)
    link, model = path.with_name("latest"), small_classifier()
    link.symlink_to(path)
    model[1].eval()
    nn.save(model, link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640
    assert [layer.training for layer in nn.load(path)][:3] == [True, False, True]


DYING = """
import os, resource, signal, sys
from fastconv import nn
path, how = sys.argv[1:]
if how == "before the swap":
    os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
else:
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if how == "while writing" else signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
nn.save(nn.Linear(300, 300), path)
"""


@pytest.mark.parametrize(
    ("how", "status"), [("while writing", -signal.SIGXFSZ), ("before the swap", -signal.SIGKILL), ("no room", 1)]
)
def test_a_save_that_dies_leaves_the_old_file(how, status, path):
    nn.save(small_classifier(), path)
    result = subprocess.run([sys.executable, "-B", "-c", DYING, path, how], capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    assert_same_state(nn.load(path), small_classifier().state_dict())
    if how == "no room":
        assert "OSError: cannot save to" in result.stderr and list(path.parent.iterdir()) == [path]


def test_any_cut_or_changed_byte_is_noticed(path):
    data, random = KEPT.read_bytes(), np.random.default_rng(0)
    for position in [0, 7, 8, 9, len(data) - 1, *random.integers(len(data), size=150)]:
        changed = bytearray(data)
        changed[position] ^= 1 << int(random.integers(8))
        for damaged in (data[:position], changed):
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match=path.name):
                nn.load(path)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_bytes(pickle.dumps(nn.ReLU())), "not a safetensors file"),
        (lambda path: path.write_bytes((1 << 40).to_bytes(8, "little") + b"{}"), "more than 16 MiB"),
        (lambda path: save_file({"a": np.zeros(1)}, path), "read_weights"),
        (lambda path: save_file({}, path, {"fastconv_format": "2"}), "format 2.*upgrade"),
        (lambda path: nn.save(Gain(), path), "type 'Gain'; pass the class in custom_layers"),
    ],
)
def test_other_files(write, message, path):
    write(path)
    with pytest.raises(ValueError, match=message):
        nn.load(path)


RELU = {"type": "ReLU", "arguments": {}}


@pytest.mark.parametrize(
    ("architecture", "message"),
    [
        ({"type": "Linear", "arguments": {"in_features": 10**9, "out_features": 10**9}}, "more weights than there are"),
        ({"type": "save", "arguments": {}}, "type 'save'"),
        ({"type": "ReLU", "arguments": {"colour": 1}}, "colour"),
        ({"type": "Sequential", "layers": [[str(name), RELU] for name in range(20_001)]}, "at most 20000 layers"),
        ('{"type": "Sequential", "layers": [["0", ' * 70 + json.dumps(RELU) + "]]}" * 70, "at most 64 deep"),
        ("[" * 100_000, "damaged"),
        ([], "cannot load"),
    ],
    ids=range(7),
)
def test_descriptions_past_the_limits(architecture, message, path):
    text = architecture if isinstance(architecture, str) else json.dumps(architecture)
    metadata = {"fastconv_format": "1", "frozen": "[]", "architecture": text}
    save_file({}, path, {**metadata, "checksum": files._checksum({}, metadata)})
    with pytest.raises(ValueError, match=message):
        nn.load(path)


def test_a_first_release_file_with_a_held_layer_and_an_unsaved_list(path):
    class Listed(nn.Layer):
        def __init__(self):
            self.gains = [nn.Parameter(2.0)]

        def forward(self, x):
            return x * self.gains[0].data

    norm = {"type": "BatchNorm1d", "arguments": {"num_features": 2}, "training": False}
    architecture = {"type": "Sequential", "layers": [["0", norm], ["1", {"type": "Listed", "arguments": {}}]]}
    tensors = nn.Sequential(nn.BatchNorm1d(2)).astype(np.float64).state_dict()
    metadata = {"fastconv_format": "1", "frozen": "[]", "architecture": json.dumps(architecture)}
    save_file(tensors, path, {**metadata, "checksum": files._checksum(tensors, metadata)})
    model = nn.load(path, [Listed])
    np.testing.assert_allclose(model.predict([[1, 3]]), [[2, 6]], rtol=1e-5)
    nn.fit(model, np.eye(2), [0, 1], progress=False)
    assert model[0].num_batches_tracked == 0


def test_what_cannot_be_saved_or_resumed(path):
    class Forgetful(Gain):
        def __init__(self, size):
            super().__init__()

    with pytest.raises(TypeError, match=r"Forgetful cannot be saved.*size"):
        nn.save(Forgetful(3), path)
    model = small_classifier()
    nn.save(model, path)
    with pytest.raises(ValueError, match="without an optimiser"):
        nn.load_optimizer(path, model)
    nn.save(model, path, nn.SGD(model.parameters(), lambda step: 0.1))
    with pytest.raises(ValueError, match="pass it again as lr="):
        nn.load_optimizer(path, model)

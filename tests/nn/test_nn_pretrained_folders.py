"""Folders in timm's layout: each option and each weight is honoured, or refused by name."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from fastconv import models, nn


@pytest.fixture(scope="module")
def state():
    nn.manual_seed(0)
    return models.resnet18(5).state_dict()


@pytest.fixture(scope="module")
def weights(state, tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "bare.safetensors"
    save_file(state, path)
    return path


@pytest.fixture
def folder(weights, tmp_path):
    def write(state=None, **entries):
        if state is None:
            os.link(weights, tmp_path / "model.safetensors")
        else:
            save_file(state, tmp_path / "model.safetensors")
        (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnet18", **entries}))
        return tmp_path

    return write


def reference(state, x, output_stride=32, act_layer="relu", **_):
    torch = pytest.importorskip("torch")
    functional, state = torch.nn.functional, {key: torch.tensor(values) for key, values in state.items()}
    activation = getattr(functional, act_layer)

    def normalized(x, conv, norm, stride=1, dilation=1):
        weight = state[f"{conv}.weight"]
        x = functional.conv2d(x, weight, None, stride, weight.shape[-1] // 2 * dilation, dilation)
        names = "running_mean", "running_var", "weight", "bias"
        return functional.batch_norm(x, *[state[f"{norm}.{name}"] for name in names])

    strides, dilations = {32: ("1222", "1111"), 16: ("1221", "1112"), 8: ("1211", "1124")}[output_stride]
    x, previous = functional.max_pool2d(activation(normalized(torch.tensor(x), "conv1", "bn1", 2)), 3, 2, 1), 1
    for block in sorted(key.removesuffix(".conv1.weight") for key in state if key.endswith(".conv1.weight")):
        stage = int(block[5]) - 1
        stride, dilation = int(strides[stage]) if block.endswith(".0") else 1, int(dilations[stage])
        steps = (
            [(1, 1), (stride, previous), (1, 1)]
            if f"{block}.bn3.bias" in state
            else [(stride, previous), (1, dilation)]
        )
        y, previous = x, dilation
        for number, step in enumerate(steps, 1):
            y = normalized(y if number == 1 else activation(y), f"{block}.conv{number}", f"{block}.bn{number}", *step)
        if f"{block}.downsample.0.weight" in state:
            x = normalized(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = activation(x + y)
    return functional.linear(x.mean((2, 3)), state["fc.weight"], state["fc.bias"]).numpy()


@pytest.mark.parametrize(
    ("architecture", "arguments"),
    [
        ("resnet18", {"output_stride": 8}),
        ("resnet18", {"output_stride": 16, "act_layer": "tanh"}),
        ("resnet18", {"act_layer": "leaky_relu", "drop_rate": 0.5}),
        ("resnet18", {"act_layer": "relu6", "in_chans": 1, "layers": [1, 2, 1, 1]}),
        ("resnet18", {"global_pool": "avg", "num_classes": 5, "aa_layer": None, "avg_down": False}),
        ("resnet50", {"output_stride": 8, "layers": [1, 1, 2, 2]}),
    ],
    ids=str,
)
def test_honoured_arguments(architecture, arguments, folder):
    nn.manual_seed(0)
    channels, depths = arguments.get("in_chans", 3), arguments.get("layers", [2] * 4)
    state = {
        key: values * np.float32(0.3) if key.endswith("running_var") else values
        for key, values in getattr(models, architecture)(5).state_dict().items()
        if not key.startswith("layer") or int(key[7]) < depths[int(key[5]) - 1]
    }
    state["conv1.weight"] = state["conv1.weight"][:, :channels].copy()
    source = folder(state, architecture=architecture, model_args=arguments, pretrained_cfg={})
    x = np.random.default_rng(0).normal(0, 10, (1, channels, 64, 72)).astype(np.float32)
    expected = reference(state, x, **arguments)
    for model in (models.pretrained(source), getattr(models, architecture)(weights=source).freeze()):
        np.testing.assert_allclose(model(x), expected, atol=1e-4 * abs(expected).max())


def test_dropout_acts_in_training(folder):
    model = models.pretrained(folder(model_args={"drop_rate": 0.25}))
    assert [layer.p for _, layer in model.named_layers() if isinstance(layer, nn.Dropout)] == [0.25]


def test_what_only_training_would_miss_is_named(folder):
    with pytest.warns(UserWarning, match="drop_path_rate"):
        models.pretrained(folder(model_args={"drop_path_rate": 0.1}))


@pytest.mark.parametrize(
    ("entries", "name"),
    [
        *(
            ({"model_args": {key: value}, "pretrained_cfg": {}}, key)
            for key, value in [
                *[("global_pool", pool) for pool in ("max", "avgmax", "")],
                *[("act_layer", "silu"), ("act_layer", ["relu"]), ("norm_layer", "groupnorm"), ("aa_layer", "blur")],
                *[("output_stride", 4), ("avg_down", True), ("block_args", {"attn_layer": "se"}), ("novelty", 0)],
                *[("num_classes", 6), ("in_chans", "3"), ("layers", [10**9] * 4), ("drop_rate", 2)],
            ]
        ),
        ({"global_pool": "max", "pretrained_cfg": {}}, "global_pool"),
        ({"global_pool": "max"}, "global_pool"),
        ({"output_stride": 8}, "output_stride"),
        ({"num_classes": 1000, "pretrained_cfg": {"num_classes": 5}}, "num_classes"),
        ({"num_classes": 0}, "num_classes"),
        ({"pretrained_cfg": {"label_offset": 1}}, "label_offset"),
        ({"pretrained_cfg": {"hf_hub_filename": "other.safetensors"}}, "hf_hub_filename"),
        ({"pretrained_cfg": {"novelty": 1}}, "novelty"),
        ({"pretrained_cfg": []}, "pretrained_cfg"),
        ({"model_args": "none"}, "model_args"),
        ({"architecture": "resnetblur18"}, "resnetblur18"),
        ({"architecture": "resnet18d"}, "resnet18d"),
    ],
    ids=str,
)
def test_refused_by_name_however_the_weights_are_given(entries, name, folder):
    source = folder(**entries)
    with pytest.raises(ValueError, match=name):
        models.pretrained(source)
    for weights in (source, source / "model.safetensors"):
        with pytest.raises(ValueError, match=name):
            models.resnet18(3, weights)


@pytest.mark.parametrize(
    "entries",
    [
        {"num_classes": 5, "num_features": 512, "global_pool": "avg", "pretrained_cfg": {"num_classes": 1000}},
        {"model_type": "timm_wrapper", "model_args": None, "pretrained_cfg": {"tag": "a1", "custom_load": False}},
        {"architecture": "gluon_resnet18_v1b", "url": "", "first_conv": "conv1", "pool_size": [7, 7]},
        {"architecture": "resnet18.a1_in1k"},
    ],
    ids=["fine-tuned", "from transformers", "flat", "tagged"],
)
def test_files_as_timm_has_written_them(entries, folder, state):
    np.testing.assert_equal(models.pretrained(folder(**entries)).state_dict(), state)


def test_weights_without_a_configuration_of_timm(folder, weights, state):
    source = folder()
    (source / "config.json").write_text('{"learning_rate": 0.1}')
    np.testing.assert_equal(models.resnet18(weights=source).state_dict(), state)
    with pytest.raises(ValueError, match='no "architecture"'):
        models.pretrained(source)
    (source / "config.json").unlink()
    np.testing.assert_equal(models.resnet18(weights=source).state_dict(), state)


def test_a_weight_that_has_no_layer(folder, state):
    with pytest.raises(ValueError, match=r"unexpected layer1\.0\.se\.fc1\.bias"):
        models.pretrained(folder(state | {"layer1.0.se.fc1.bias": np.zeros(4, np.float32)}))


def test_the_configuration_of_a_hub_name_is_never_skipped(weights, tmp_path):
    pytest.importorskip("huggingface_hub")
    for name in ("blurred", "bare", "unknown"):
        cache, commit = tmp_path / f"models--some--{name}", "0" * 40
        for part in ("refs", f"snapshots/{commit}", f".no_exist/{commit}"):
            (cache / part).mkdir(parents=True)
        (cache / "refs/main").write_text(commit)
        os.link(weights, cache / f"snapshots/{commit}/model.safetensors")
    (tmp_path / f"models--some--blurred/snapshots/{commit}/config.json").write_text('{"architecture": "resnetblur18"}')
    (tmp_path / f"models--some--bare/.no_exist/{commit}/config.json").touch()
    program = """
from fastconv import models
for name in ("blurred", "bare", "unknown"):
    try:
        print(models.resnet18(weights=f"some/{name}")["fc"].out_features)
    except (ValueError, OSError) as error:
        print(error)
"""
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    blurred, bare, unknown = subprocess.check_output(
        [sys.executable, "-c", program], env=environment, text=True
    ).splitlines()
    assert "is a resnetblur18" in blurred and bare == "5" and "config.json cannot be fetched" in unknown

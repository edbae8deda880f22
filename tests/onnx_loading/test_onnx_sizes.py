"""A length that a model declares is honoured or refused."""

import io
import warnings

import numpy as np
import pytest
from onnx_models import Builder, assert_close, random, reference, resnet

from fastconv.onnx import backend, load


@pytest.mark.parametrize("layer", ["adaptive pool", "same padding"])
def test_sizes_that_an_exporter_built_in(layer):
    torch = pytest.importorskip("torch")

    class SamePadding(torch.nn.Conv2d):
        def forward(self, x):
            total = max((-(-int(x.shape[-1]) // 3) - 1) * 3 + 3 - int(x.shape[-1]), 0)
            return super().forward(torch.nn.functional.pad(x, [total // 2, total - total // 2] * 2))

    model, file = torch.nn.AdaptiveAvgPool2d(2) if layer == "adaptive pool" else SamePadding(3, 4, 3, 3), io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (torch.zeros(1, 3, 8, 8),), file, dynamo=False)
    network = load(file.getvalue())
    for input in (random(1, 3, 8, 8), random(5, 3, 8, 8)):
        assert_close(network(input), [model(torch.from_numpy(input)).detach().numpy()])
    for call in (network, network.activations, network.profile):
        with pytest.raises(ValueError, match=r"declared with shape \(1, 3, 8, 8\).*free_axes=\[2, 3\]"):
            call(random(1, 3, 10, 10))


@pytest.mark.parametrize("free_axes", [True, (2, 3), [-1, -2], {"x": [2, 3]}, {"x": True}])
def test_freed_axes(free_axes):
    free, input = resnet(Builder()), random(2, 3, 20, 24)
    b = Builder()
    b.nodes, b.constants = list(free.graph.node), list(free.graph.initializer)
    fixed = b.model(free.graph.output[0].name, shape=[1, 3, 32, 32])
    assert_close(load(fixed, free_axes=free_axes)(input), reference(free, input))
    assert_close(backend.run_model(fixed, input, free_axes=free_axes)[0], reference(free, input))


def test_other_axes_stay_fixed():
    b = Builder()
    model = b.model(b.Relu("x"), shape=["batch", 4, 4])
    network = load(model, free_axes=2)
    assert network.inputs[0].shape == (None, 4, 4) and network(random(7, 4, 9)).shape == (7, 4, 9)
    with pytest.raises(ValueError, match=r"declared with shape \(any, 4, 4\)"):
        network(random(7, 9, 4))
    for wrong, error in [([3], ValueError), ({"y": True}, ValueError), ("height", TypeError), (None, TypeError)]:
        with pytest.raises(error, match="free_axes"):
            load(model, free_axes=wrong)


@pytest.mark.parametrize(
    "build",
    [
        lambda b: b.Slice("x", [0], [2], [0]),
        lambda b: b.Div(b.ReduceSum("x", [0]), 2.0),
        lambda b: b.Gather("x", [1, 0]),
        lambda b: b.Add("x", b.normal(2, 6)),
        lambda b: b.Reshape("x", [2, -1]),
    ],
)
def test_a_batch_that_is_built_in(build):
    b = Builder()
    with pytest.raises(ValueError, match=r"shape \(2, 6\)"):
        load(b.model(build(b), shape=[2, 6]))(random(4, 6))


def test_freed_axes_may_not_change_what_a_reshape_means():
    b, input = Builder(), random(2, 3, 6, 4)
    free = b.model(b.Reshape(b.GlobalAveragePool("x"), [-1, 3]), shape=[1, 3, 4, 4])
    assert_close(load(free, free_axes=True)(input), [input.mean(axis=(2, 3))])
    for layer, arguments in [("Reshape", ([1, -1],)), ("Reshape", ([-1, 48],)), ("Resize", ("", "", [1, 3, 8, 8]))]:
        b = Builder()
        network = load(b.model(getattr(b, layer)("x", *arguments), shape=[1, 3, 4, 4]), free_axes=True)
        assert len(network(random(1, 3, 4, 4))) == 1
        with pytest.raises(ValueError, match=r"sizes built in for inputs of shape \(1, 3, 4, 4\)"):
            network(input)


def test_inputs_that_are_weights_keep_their_declared_shape():
    b = Builder()
    network = load(b.model(b.Conv("x", "w"), inputs=("x", "w"), shape=[1, 1, 3]))
    with pytest.raises(ValueError, match=r"w is declared with shape \(1, 1, 3\)"):
        network(np.ones((1, 1, 3)), np.ones((2, 1, 3)))

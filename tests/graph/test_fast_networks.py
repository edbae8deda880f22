"""Networks with precision="fast"."""

import pickle

import numpy as np
import pytest

import fastconv as fc
from fastconv._core import runtime
from fastconv._core.machine import current_machine, pretending

onnx_parser = pytest.importorskip("onnx.parser")
BOUND = 2e-3


@pytest.fixture(params=[True, False], ids=["as the CPU is", "without VNNI"])
def rounding(request, instruction_set):
    with pretending(pair_cost=1, vnni=request.param and current_machine().vnni):
        yield


def load(inputs, nodes):
    declared = ", ".join(f"float[{', '.join(f'{name}{axis}' for axis in range(3))}] {name}" for name in inputs)
    text = f'<ir_version: 8, opset_import: ["": 17]> model ({declared}) => (float[a, b, c] y) {{ {nodes} }}'
    return fc.onnx.load(onnx_parser.parse_model(text), precision="fast")


def draw(*shapes):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32) for shape in shapes]


def assert_rounded(actual, expected):
    """Within the bound, and too far off for float32."""
    assert 1e-5 < np.abs(actual - expected).max() / np.abs(expected).max() < BOUND


def same_on_any_threads(network, *inputs):
    results = []
    for threads in (1, 2, 5):
        with runtime.threads(threads):
            results.append(network(*inputs))
    assert all(np.array_equal(result, results[0], equal_nan=True) for result in results)
    return results[0]


@pytest.mark.kernel
@pytest.mark.sanitized
@pytest.mark.parametrize(("rows", "depth", "columns"), [(64, 64, 64), (70, 257, 131), (200, 99, 65)])
def test_products_of_activations(rows, depth, columns, rounding):
    left, right = draw((2, rows, depth), (2, depth, columns))
    left[0, 3] *= 1e20
    result = same_on_any_threads(load("ab", "y = MatMul(a, b)"), left, right)
    expected = np.float64(left) @ right
    assert_rounded(result[0, 3], expected[0, 3])
    assert_rounded(np.delete(result, 3, 1), np.delete(expected, 3, 1))


@pytest.mark.kernel
@pytest.mark.sanitized
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(("queries", "keys", "features"), [(33, 241, 33), (70, 32, 64)])
def test_attention(queries, keys, features, masked, rounding):
    inputs = draw((2, queries, features), (2, features, keys), (2, keys, 40), (1, queries, keys))[: 3 + masked]
    inputs[0] /= np.sqrt(features)
    scores = np.float64(inputs[0]) @ inputs[1]
    if masked:
        inputs[3][..., 5], inputs[2][:, 5] = -np.inf, 1e12
        scores += inputs[3]
    nodes = f"s = MatMul(q, k) {'t = Add(s, m) p = Softmax(t)' if masked else 'p = Softmax(s)'} y = MatMul(p, v)"
    network = load("qkvm"[: len(inputs)], nodes)
    assert [step.operation for step in network.profile(*inputs, repeats=1)] == ["attention"]
    weights = np.exp(scores) / np.exp(scores).sum(-1, keepdims=True)
    assert_rounded(same_on_any_threads(network, *inputs), weights @ inputs[2])


def test_a_frozen_model_at_changing_sizes(rounding):
    model = fc.models.resnet18(num_classes=40).eval()
    network = pickle.loads(pickle.dumps(model.freeze(precision="fast")))
    for images in draw((1, 3, 64, 64), (2, 3, 40, 72), (1, 3, 56, 48)):
        assert_rounded(same_on_any_threads(network, images), model.predict(images))


def test_an_unknown_precision_is_refused():
    with pytest.raises(ValueError, match=r"precision.*half"):
        fc.nn.Sequential(fc.nn.ReLU()).freeze(precision="half")

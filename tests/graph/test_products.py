"""Products of two activations, and attention."""

import itertools

import numpy as np
import pytest
from onnx_models import Builder, assert_close, helper, random, reference

import fastconv as fc
from fastconv.onnx import load


def network_of(b, output, inputs, dtype=np.float32):
    return load(b.model(output, inputs=inputs, element=helper.np_dtype_to_tensor_dtype(np.dtype(dtype))))


def operations(network, *inputs):
    return [timing.operation for timing in network.profile(*inputs, repeats=1)]


def on_any_threads(network, *inputs):
    with fc.threads(1):
        result = network(*inputs)
    for count in (2, 7):
        with fc.threads(count):
            np.testing.assert_array_equal(network(*inputs), result)
    return result


@np.errstate(all="ignore")
def attention(queries, keys, values, mask=0):
    scores = queries.astype(np.longdouble) @ keys + mask
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ values


@pytest.mark.sanitized
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_products_of_any_shapes_and_orders(dtype, instruction_set):
    b = Builder()
    network = network_of(b, b.MatMul("x", "y"), ("x", "y"), dtype)
    for left, right in [
        ((1, 1), (1, 1)),
        ((2, 3, 7, 5), (3, 5, 19)),
        ((200, 300), (2, 300, 270)),
        ((3, 1, 3, 600), (2, 600, 64)),
        ((2, 100, 9), (2, 9, 2)),
        ((33,), (2, 33, 17)),
        ((2, 50, 33), (33,)),
        ((33,), (33,)),
        ((2, 3, 0), (0, 4)),
    ]:
        x, y = random(*left).astype(dtype), random(*right, seed=1).astype(dtype)
        expected = (x.astype(float) @ y).astype(dtype)
        for orders in itertools.product("CF", repeat=2):
            result = on_any_threads(network, np.asarray(x, order=orders[0]), np.asarray(y, order=orders[1]))
            assert_close(result, [np.asarray(expected)], 16 * np.finfo(dtype).eps)


def test_products_of_reversed_and_strided_views(instruction_set):
    b, input = Builder(), random(2, 40, 70)
    left, right = b.Slice("x", [-1], [-99], [2], [-2]), b.Slice("x", [-1, 3], [4, 60], [1, 2], [-1, 3])
    model = b.model(b.MatMul(left, right), b.MatMul(b.normal(5, 40), "x"))
    assert_close(load(model)(input), reference(model, input))


@pytest.mark.sanitized
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("queries", "keys", "features", "outputs"), [(1, 1, 1, 1), (40, 40, 15, 15), (270, 501, 8, 13), (3, 50, 300, 70)]
)
def test_attention(queries, keys, features, outputs, dtype, instruction_set):
    b = Builder()
    network = network_of(b, b.MatMul(b.Softmax(b.Add(b.MatMul("q", "k"), "m")), "v"), "qkvm", dtype)
    shapes = [(2, 2, queries, features), (2, 1, features, keys), (2, 2, keys, outputs)]
    q, k, v = (random(*shape, seed=seed).astype(dtype) for seed, shape in enumerate(shapes))
    q *= features**-0.5
    # A rising mask makes every chunk of keys rescale the sums.
    for mask, order in [(np.linspace(-9, 9, keys), "C"), (random(2, queries, keys), "F"), (random(queries, 1), "C")]:
        inputs = [np.asarray(array, dtype, order) for array in (q, k, v, mask)]
        assert_close(on_any_threads(network, *inputs), [attention(*inputs).astype(dtype)], 32 * np.finfo(dtype).eps)
        assert operations(network, *inputs) == ["attention"]


@pytest.mark.kernel
def test_attention_with_infinite_masks_and_damage(instruction_set):
    b = Builder()
    network = network_of(b, b.MatMul(b.Softmax(b.Add("m", b.MatMul("q", "k"))), "v"), "qkvm")
    q, k, v, mask = random(20, 4), random(4, 600), random(600, 5), np.zeros((20, 600), np.float32)
    mask[0], mask[1, :500], mask[2, 1:], mask[3, 300] = -np.inf, -np.inf, -np.inf, np.inf
    mask[4, :300], mask[5, 599], q[6, 0], v[7, 4] = np.finfo(np.float32).min, 1e4, np.nan, np.nan
    np.testing.assert_allclose(network(q, k, v, mask), attention(q, k, v, mask), 0, 2e-6)


def heads(b, scaling):
    parts = b.Transpose(b.Reshape(b.MatMul("x", b.normal(24, 72, scale=0.2)), [0, 0, 3, 4, 6]), perm=[2, 0, 3, 1, 4])
    q, k, v = (b.Squeeze(part, [0]) for part in b.Split(parts, [1, 1, 1], axis=0, outputs=3))
    k = b.Transpose(k, perm=[0, 1, 3, 2])
    root = b.Pow(b.Cast(b.Slice(b.Shape(q), [-1], [9]), to=1), -0.25)
    scores = {
        "operands": lambda: b.MatMul(b.Mul(q, root), b.Mul(root, k)),
        "factor": lambda: b.Mul(0.4, b.MatMul(q, k)),
        "divisor": lambda: b.Add(b.Div(b.MatMul(q, k), 2.5), b.normal(4, 30, 30)),
    }[scaling]()
    joined = b.Reshape(b.Transpose(b.MatMul(b.Softmax(scores, axis=3), v), perm=[0, 2, 1, 3]), [0, 0, 24])
    return b.MatMul(joined, b.normal(24, 24))


@pytest.mark.parametrize("scaling", ["operands", "factor", "divisor"])
def test_heads_are_split_scaled_and_joined_without_a_pass(scaling):
    b, input = Builder(), random(2, 30, 24)
    model = b.model(heads(b, scaling))
    network = load(model)
    assert_close(network(input), reference(model, input))
    assert operations(network, input) == ["matrix product", "attention", "matrix product"]


@pytest.mark.parametrize(
    ("opset", "change"),
    [
        (17, lambda b, scores: b.Softmax(scores, axis=1)),
        (11, lambda b, scores: b.Softmax(scores)),
        (17, lambda b, scores: b.Softmax(b.Mul(scores, b.normal(6)))),
        (17, lambda b, scores: b.Softmax(b.Div(scores, b.Exp("x")))),
        (17, lambda b, scores: b.Softmax(b.Div(1.0, scores))),
        (17, lambda b, scores: b.Softmax(b.Add(scores, b.normal(3, 1, 1, 6)))),
        (17, lambda b, scores: b.Softmax(b.Add(b.MatMul(b.Slice("x", [0], [1], [1]), "x"), scores))),
        (17, lambda b, scores: b.Softmax(b.MatMul(b.Mul("x", "x"), b.Mul(scores, 0.0)))),
    ],
)
def test_what_only_resembles_attention(opset, change):
    b, input = Builder(opset), random(2, 6, 6)
    model = b.model(b.MatMul(change(b, b.MatMul("x", "x")), "x"))
    assert_close(load(model)(input), reference(model, input))

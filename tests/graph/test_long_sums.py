"""No reduction, norm or softmax loses accuracy with its length, along any axis and in any memory order."""

import itertools
import math

import numpy as np
import pytest
from onnx_models import Builder, assert_close, helper, random, run_node

from fastconv import nn
from fastconv.onnx import load


def in_every_order(array):
    for order in itertools.permutations(range(array.ndim)):
        yield np.ascontiguousarray(array.transpose(order)).transpose(np.argsort(order))


def softmax(x, axis):
    exponentials = np.exp(x - x.max(axis, keepdims=True), dtype=np.longdouble)
    return exponentials / exponentials.sum(axis, keepdims=True)


def test_sum_of_36_million_ones():
    b = Builder()
    network = load(b.model(b.ReduceSum(b.Conv("x", np.ones((2, 1, 1, 1), np.float32)), [2, 3], keepdims=0)))
    assert network(np.broadcast_to(np.float32(1), (1, 1, 6000, 6000))).tolist() == [[36e6, 36e6]]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(100003, 3, 2), (3, 331, 307), (67, 65, 70)])
@pytest.mark.parametrize("axes", [[0], [1], [2], [0, 1], [0, 2], [1, 2], [0, 1, 2]])
def test_reductions(axes, shape, dtype):
    """Nearly equal terms round the same way again and again."""
    input = (0.1 + 1e-6 * random(*shape)).astype(dtype)
    exact, count = input.astype(np.longdouble), math.prod(shape[axis] for axis in axes)

    def total(terms):
        terms = np.moveaxis(terms, axes, range(-len(axes), 0))
        return np.ascontiguousarray(terms).reshape(*terms.shape[: -len(axes)], -1).sum(-1)

    expected = {"Sum": total(exact), "Mean": total(exact) / count, "L2": np.sqrt(total(exact**2))}
    for array, name in itertools.product(in_every_order(input), expected):
        result = run_node(f"Reduce{name}", array, axes, keepdims=0)
        np.testing.assert_allclose(result, expected[name], rtol=40 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 5e-14)])
def test_means_and_products_of_matrices(dtype, tolerance, instruction_set):
    input = np.full((1, 2, 1 << 20, 2), 0.1, dtype)
    for array in (input, np.asfortranarray(input)):
        np.testing.assert_allclose(run_node("ReduceMean", array, [2]), input[0, 0, 0, 0], rtol=tolerance)
        np.testing.assert_allclose(run_node("GlobalAveragePool", array), input[0, 0, 0, 0], rtol=tolerance)
    row, b = input.reshape(1, -1)[:, 1:], Builder()
    outputs = b.MatMul("x", np.full((row.size, 2), 0.5, dtype)), b.MatMul(b.Sqrt("x"), b.Transpose(b.Sqrt("x")))
    constant, computed = load(b.model(*outputs, element=helper.np_dtype_to_tensor_dtype(row.dtype)))(row)
    np.testing.assert_allclose([*constant[0] * 2, *computed[0]], float(row[0, 0]) * row.size, rtol=tolerance)


def test_sums_of_views():
    b, input = Builder(), np.full((1, 3), 0.1, np.float32)
    spread = b.Expand("x", [1 << 20, 3])
    strided = b.Slice(b.Relu(spread), [-1], [0], [0], [-2])
    results = load(b.model(b.ReduceSum(spread, [0]), b.ReduceSum(spread), b.ReduceSum(strided, [0])))(input)
    assert_close(results, [input * 2**20, input[:, :1] * 3 * 2**20, input * 2**19], 2e-6)


def test_long_product():
    input = np.full((1 << 18, 2), 1 + 2**-20, np.float32)
    assert_close(run_node("ReduceProd", input, [0], keepdims=0), [np.float32([(1 + 2**-20) ** 2**18] * 2)], 1e-6)


def test_softmax_over_a_million_positions():
    b, input = Builder(), random(1, 1, 1024, 1024) / 100
    logits = b.Reshape(b.Conv("x", np.float32([1, -2]).reshape(2, 1, 1, 1)), [1, 2, -1])
    expected = softmax(input.reshape(1, 1, -1) * np.float32([[1], [-2]]), -1)
    shares, logarithms = load(b.model(b.Softmax(logits), b.LogSoftmax(logits)))(input)
    np.testing.assert_allclose(shares, expected, rtol=2e-6)
    np.testing.assert_allclose(logarithms, np.log(expected), rtol=0, atol=4e-6)
    frozen = nn.Sequential(nn.Softmax(1)).freeze()
    columns = input.reshape(1, -1, 2)
    np.testing.assert_allclose(frozen(columns), softmax(columns, 1), rtol=2e-6)


@pytest.mark.parametrize("kind", ["Group", "Instance", "Layer"])
def test_norms_of_a_volume(kind):
    b, input, ones = Builder(21), random(1, 1, 128, 128, 128) + 3, np.ones(4, np.float32)
    x = b.Conv("x", np.float32([1, 2, 3, 4]).reshape(4, 1, 1, 1, 1))
    groups, output = {
        "Group": lambda: (2, b.GroupNormalization(x, ones, 0 * ones, num_groups=2)),
        "Instance": lambda: (4, b.InstanceNormalization(x, ones, 0 * ones)),
        "Layer": lambda: (1, b.LayerNormalization(x, ones[:1], axis=1)),
    }[kind]()
    rows = (input.ravel().astype(float) * np.arange(1, 5)[:, None]).reshape(groups, -1)
    expected = (rows - rows.mean(1, keepdims=True)) / np.sqrt(rows.var(1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(load(b.model(output))(input).reshape(groups, -1), expected, rtol=0, atol=1e-5)


def test_mean_of_100000_int32():
    assert run_node("ReduceMean", np.full(100_000, 30000, np.int32)).tolist() == [30000]


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint32, np.uint64])
def test_means_of_integers_are_exact(dtype):
    limits = np.iinfo(dtype)
    input = np.random.default_rng(0).integers(limits.min, limits.max, (1001, 12), dtype)
    input[:, 0], input[:, 1] = limits.max, limits.min
    sums = input.astype(object).sum(0)
    expected = [abs(total) // len(input) * (1 if total > 0 else -1) for total in sums]
    for array in in_every_order(input):
        assert run_node("ReduceMean", array, [0], keepdims=0).tolist() == expected


def test_norm_of_integers_whose_squares_do_not_fit():
    assert run_node("ReduceL2", np.int32([300_000, 400_000])).tolist() == [500_000]


@pytest.mark.parametrize("axis", [0, 1])
def test_log_softmax_near_zero(axis):
    rows = np.float32([[0, -18, -18], [-60, 5, -np.inf], [3, 3, -1], [np.nan, 0, 0], [np.inf, 0, 0]])
    first = [-3.05e-8, -65, -math.log(2 + math.exp(-4)), np.nan, np.nan]
    for chosen in ([0], [0, 1], [0, 2], [2, 3], [0, 1, 2, 3, 4]):
        result = np.moveaxis(run_node("LogSoftmax", np.moveaxis(rows[chosen], 1, axis), axis=axis), axis, 1)
        np.testing.assert_allclose(result[:, 0], np.take(first, chosen), rtol=2e-3)
    np.testing.assert_allclose(run_node("LogSoftmax", rows[1])[1], -math.exp(-65), rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint32, np.uint64])
def test_integer_sums_and_products_are_exact_or_refused(dtype):
    largest = np.iinfo(dtype).max
    assert run_node("ReduceSum", dtype([largest - 1, 1])).tolist() == [largest]
    assert run_node("ReduceProd", dtype([largest] * 40 + [0])).tolist() == [0]
    if np.iinfo(dtype).min:
        assert run_node("ReduceSum", dtype([largest, largest, -largest])).tolist() == [largest]
    for kind in ("ReduceSum", "ReduceProd"):
        with pytest.raises(ValueError, match=f"does not fit {dtype.__name__}"):
            run_node(kind, dtype([[1, 1], [largest, 2]]), [1])
    assert run_node("MatMul", dtype([[largest - 1, 1]]), dtype([1, 1])).tolist() == [largest]
    with pytest.raises(ValueError, match=f"does not fit {dtype.__name__}"):
        run_node("MatMul", dtype([[1, 1], [largest, 1]]), dtype([1, 1]))


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("count", [1, 3, 1000])
def test_extreme_shrinking_with_antialiasing(mode, count, instruction_set):
    b, input = Builder(19), np.full((2, 600_000), 0.7311, np.float32)
    input[1, 0] = np.inf
    result = load(b.model(b.Resize("x", "", "", [2, count], mode=mode, antialias=1)))(input)
    np.testing.assert_allclose(result[0], 0.7311, rtol=1e-5)
    assert np.isfinite(result[1, 2:]).all() and not np.isfinite(result[1, 0])

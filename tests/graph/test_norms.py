"""Reductions, norms and softmax along any axes, in any memory order, however an exporter spells them."""

import itertools
import math

import numpy as np
import pytest
from onnx_models import Builder, assert_close, helper, random, reference, run_node

import fastconv as fc
from fastconv.onnx import load

DTYPES = [np.float32, np.float64]
# Short and long rows, few and many columns, one part and several, and rows that do not fill the last fold.
SHAPES = [(3, 2, 5), (2, 37, 19), (2, 3, 1031), (2, 700, 21), (1, 531, 300), (2, 2, 35001), (5, 1, 8), (130, 9, 16)]


def in_every_order(array):
    for order in itertools.permutations(range(array.ndim)):
        yield np.ascontiguousarray(array.transpose(order)).transpose(np.argsort(order))


def channels_last(array):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, 1, -1)), -1, 1)


def network_of(b, *outputs, dtype=np.float32, **options):
    return load(b.model(*outputs, element=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), **options))


def operations(network, *inputs):
    return [timing.operation for timing in network.profile(*inputs, repeats=1)]


def normalized(x, axes, epsilon=1e-5):
    x = x.astype(np.longdouble)
    x = x - x.mean(axes, keepdims=True)
    return x / np.sqrt((x * x).mean(axes, keepdims=True) + np.float32(epsilon))


@np.errstate(all="ignore")
def softmax(x, axis):
    exponentials = np.exp(x.astype(np.longdouble) - x.max(axis, keepdims=True))
    return exponentials / exponentials.sum(axis, keepdims=True)


def spelt_norm(b, x, axes, dtype=np.float32):
    centred = b.Sub(x, b.ReduceMean(x, axes=axes))
    variance = b.ReduceMean(b.Pow(centred, np.array(2, dtype)), axes=axes)
    return b.Div(centred, b.Sqrt(b.Add(variance, np.array(np.float32(1e-5), dtype))))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("axes", [(0,), (1,), (2,), (0, 2), (1, 2), (0, 1, 2)])
def test_reductions_and_norms_of_every_layout(axes, dtype, instruction_set):
    b, tolerance = Builder(12), 16 * np.finfo(dtype).eps
    reductions = [getattr(b, f"Reduce{name}")("x", axes=axes) for name in ("Max", "Min", "Mean", "Sum")]
    network = network_of(b, *reductions, spelt_norm(b, "x", axes, dtype), dtype=dtype)
    for shape in SHAPES:
        input = random(*shape).astype(dtype)
        total, expected = input.astype(np.longdouble).sum(axes, keepdims=True), normalized(input, axes)
        count = input.size // total.size
        for array in in_every_order(input):
            largest, smallest, mean, summed, result = network(array)
            np.testing.assert_array_equal(largest, input.max(axes, keepdims=True))
            np.testing.assert_array_equal(smallest, input.min(axes, keepdims=True))
            np.testing.assert_allclose([summed, mean * count], [total, total], 0, tolerance * math.sqrt(count))
            np.testing.assert_allclose(result, expected, tolerance, tolerance)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_softmax_of_every_layout(axis, dtype, instruction_set):
    b, tolerance = Builder(), 32 * np.finfo(dtype).eps
    network = network_of(b, b.Softmax("x", axis=axis), b.LogSoftmax("x", axis=axis), dtype=dtype)
    for shape in SHAPES:
        input = 2 * random(*shape).astype(dtype) + 1000
        expected = softmax(input, axis)
        for array in in_every_order(input):
            shares, logarithms = network(array)
            np.testing.assert_allclose(shares, expected, tolerance)
            np.testing.assert_allclose(logarithms, np.log(expected), tolerance, tolerance)


@pytest.mark.kernel
@pytest.mark.sanitized
@pytest.mark.parametrize("length", [3, 20, 300, 70001])
def test_values_that_are_not_finite_stay_in_their_own_sums(length, instruction_set):
    b, input = Builder(12), random(9, length)
    input[0, -1], input[1, 0], input[2, 1], input[3], input[4, :-1] = np.nan, np.nan, np.inf, -np.inf, -np.inf
    reductions = [getattr(b, f"Reduce{name}")("x", axes=[1]) for name in ("Max", "Min", "Sum")]
    network = network_of(b, *reductions, b.Softmax("x"), b.LogSoftmax("x"), spelt_norm(b, "x", [1]))
    with np.errstate(all="ignore"):
        expected = [function(input.astype(float), 1, keepdims=True) for function in (np.max, np.min, np.sum)]
        expected += [softmax(input, 1), np.log(softmax(input, 1)), normalized(input, 1)]
    for array in in_every_order(input):
        for result, wanted in zip(network(array), expected, strict=True):
            np.testing.assert_allclose(result, wanted, 1e-5, 1e-4)


@pytest.mark.parametrize("shape", [(3, 5), (40, 3), (2, 50), (300, 70)])
def test_products(shape, instruction_set):
    input = 1 + random(*shape) / 20
    for axis, array in itertools.product((0, 1), in_every_order(input)):
        np.testing.assert_allclose(run_node("ReduceProd", array, [axis], keepdims=0), input.prod(axis, float), 2e-6)


@pytest.mark.sanitized
@pytest.mark.parametrize(("channels", "groups"), [(2, 2), (2, 1), (6, 3), (32, 8), (40, 40), (600, 6), (390, 3)])
@pytest.mark.parametrize("size", [(3, 5), (31, 37)])
def test_group_norms_of_data_with_a_large_offset(size, channels, groups, instruction_set):
    b, input = Builder(21), random(2, channels, *size) + 1e5
    weight, bias = b.normal(2, channels)
    network = network_of(b, b.GroupNormalization("x", weight, bias, num_groups=groups))
    expected = normalized(input.reshape(2, groups, -1), 2).reshape(input.shape)
    for array in (input, channels_last(input)):
        np.testing.assert_allclose(network(array), expected * weight[:, None, None] + bias[:, None, None], 0, 4e-6)


def test_a_constant_input_and_an_outlier(instruction_set):
    ones, input = np.ones(3, np.float32), np.full((1, 3, 200, 201), 12345.678, np.float32)
    input[0, 1, 0, 0], input[0, 2, 0] = 1e9, 0
    for array in (input, channels_last(input)):
        result = run_node("InstanceNormalization", array, ones, 0 * ones)
        np.testing.assert_allclose(result, normalized(input, (2, 3)), 2e-6, 1e-6)


@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize("shape", [(2, 5, 3), (3, 40, 50), (2, 300, 100)])
def test_layer_norms_with_computed_weights_and_further_outputs(shape, axis, instruction_set):
    b = Builder()
    outputs = b.LayerNormalization("x", b.Relu("x"), b.normal(shape[-1]), axis=axis, outputs=3)
    network, input = network_of(b, *outputs), random(*shape)
    axes = tuple(range(axis, 3))
    mean, factor = input.mean(axes, float, keepdims=True), (input.var(axes, float, keepdims=True) + 1e-5) ** -0.5
    result = (input - mean) * factor * np.maximum(input, 0) + Builder().normal(shape[-1])
    for array in in_every_order(input):
        assert_close(network(array), [value.astype(np.float32) for value in (result, mean, factor)], 3e-6)


def test_views_and_concatenations_keep_the_bits(instruction_set):
    b, input = Builder(), channels_last(random(2, 4, 150, 160))
    weight, bias = b.normal(2, 4)
    layers = [lambda x: b.InstanceNormalization(x, weight, bias), lambda x: b.Softmax(x, axis=1)]
    x = b.Relu("x")
    plain = network_of(b, *(layer(x) for layer in layers))(input)
    for axis in (1, 3):
        source = b.Relu("x")
        joined = b.Concat(source, *(layer(source) for layer in layers), axis=axis)
        network = network_of(b, joined)
        for threads in (1, 2, 7):
            with fc.threads(threads):
                np.testing.assert_array_equal(np.split(network(input), 3, axis)[1:], plain)


def root_mean_square(b):
    factor = b.Reciprocal(b.Sqrt(b.Add(1e-6, b.ReduceMean(b.Mul("x", "x"), axes=[-1]))))
    return b.Mul(b.normal(10), b.Mul("x", factor))


def along_channels(b):
    first, second = (b.Sub("x", b.ReduceMean("x", axes=[1])) for _ in range(2))
    factor = b.Pow(b.Add(b.ReduceMean(b.Mul(first, first), axes=[1]), 1e-3), -0.5)
    return b.Add(b.Mul(b.normal(12, 1, 1), b.Mul(factor, second)), b.normal(12, 1, 1))


def spelt_group_norm(b, groups=3, weights=(12, 1, 1)):
    grouped = b.InstanceNormalization(b.Reshape("x", [0, groups, -1]), *b.normal(2, groups))
    return b.Add(b.Mul(b.Reshape(grouped, b.Shape("x")), b.normal(*weights)), b.normal(*weights))


def spelt_layer_norm(b, weights=(10,)):
    return b.Add(b.Mul(spelt_norm(b, "x", [-1]), b.normal(*weights)), b.normal(*weights))


@pytest.mark.parametrize("build", [spelt_layer_norm, root_mean_square, along_channels, spelt_group_norm])
def test_a_norm_that_is_spelt_out_is_one_step(build):
    b, input = Builder(), random(2, 12, 9, 10) + 2
    model = b.model(build(b))
    network = load(model)
    for array in (input, channels_last(input)):
        assert_close(network(array), reference(model, input))
        assert operations(network, array) == ["normalize"]


def mixed_axes(b):
    centred = b.Sub("x", b.ReduceMean("x", axes=[1]))
    return b.Div(centred, b.Sqrt(b.Add(b.ReduceMean(b.Pow(centred, 2.0), axes=[2]), 1e-5)))


def other_numerator(b):
    centred = b.Sub("x", b.ReduceMean("x", axes=[1]))
    return b.Div("x", b.Sqrt(b.Add(b.ReduceMean(b.Pow(centred, 2.0), axes=[1]), 1e-5)))


@pytest.mark.parametrize(
    "build",
    [
        mixed_axes,
        other_numerator,
        lambda b: spelt_layer_norm(b, (3, 1, 1, 1, 10)),
        lambda b: spelt_group_norm(b, groups=5),
        lambda b: spelt_group_norm(b, weights=(9, 1)),
        lambda b: b.Mul(b.Add(spelt_norm(b, "x", [1, 3]), b.normal(10)), b.normal(10)),
    ],
)
def test_what_only_resembles_a_norm(build):
    b, input = Builder(), random(2, 12, 9, 10) + 2
    model = b.model(build(b))
    assert_close(load(model)(channels_last(input)), reference(model, input))


def test_the_values_inside_a_norm_can_be_asked_for():
    b, input = Builder(), random(4, 10)
    values = load(b.model(spelt_layer_norm(b))).activations(input)
    assert len(values) == 9
    np.testing.assert_allclose(values["Div6"], normalized(input, 1), 0, 1e-6)
    np.testing.assert_allclose(values["Sub1"], input - input.mean(1, keepdims=True), 0, 1e-6)


ENDINGS = {
    "relu": lambda b, y, channels: b.Relu(y),
    "leaky and added": lambda b, y, channels: b.Add("x", b.LeakyRelu(y, alpha=0.3)),
    "prelu": lambda b, y, channels: b.PRelu(y, b.normal(channels, 1, 1)),
    "silu": lambda b, y, channels: b.Mul(y, b.Sigmoid(y)),
    "added": lambda b, y, channels: b.Add(y, "x"),
}


@pytest.mark.sanitized
@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("kind", ["instance", "group", "layer"])
def test_an_activation_and_a_sum_join_the_norm(kind, ending, instruction_set):
    for shape in [(2, 2, 131, 133), (1, 6, 3, 5), (2, 32, 23, 24), (1, 38, 20, 16), (1, 2, 1, 3)]:
        b, input, channels = Builder(21), random(*shape), shape[1]
        if kind == "layer":
            norm = b.LayerNormalization("x", *b.normal(2, shape[-1]))
        elif kind == "group":
            norm = b.GroupNormalization("x", *b.normal(2, channels), num_groups=2)
        else:
            norm = b.InstanceNormalization("x", *b.normal(2, channels))
        model = b.model(ENDINGS[ending](b, norm, channels))
        network, expected = load(model), reference(model, input)
        for array in (input, channels_last(input)):
            assert_close(network(array), expected, 5e-5)
            assert operations(network, array) == ["normalize"]


def test_what_follows_a_sum_or_a_second_activation_keeps_its_order():
    b, input = Builder(), random(2, 8, 5, 7)
    norms = [b.InstanceNormalization(b.Neg("x"), *b.normal(2, 8)) for _ in range(4)]
    added = b.Add(b.Add(norms[2], b.ReduceMax("x", axes=[1])), "x")
    outputs = b.Relu(b.Add(norms[0], "x")), b.Sigmoid(b.Relu(norms[1])), added, b.Add(norms[3], b.Exp("x"))
    model = b.model(*outputs)
    assert_close(load(model)(input), reference(model, input))


@pytest.mark.sanitized
def test_random_axes_of_random_views(instruction_set):
    generator = np.random.default_rng(0)
    for _ in range(150):
        rank, b = generator.integers(1, 6), Builder(12)
        shape = generator.choice([1, 2, 3, 7, 16, 45, 200], rank)
        while shape.prod() > 200_000:
            shape[shape.argmax()] //= 3
        axes = tuple(generator.permutation(rank)[: generator.integers(1, rank + 1)].tolist())
        order, steps = generator.permutation(rank).tolist(), generator.choice([1, 1, 1, 2, -1], rank)
        input = random(*shape[np.argsort(order)])
        view = input.transpose(order)[tuple(slice(None, None, step) for step in steps)]
        x = b.Slice(b.Transpose("x", perm=order), -1 * (steps < 0), 999 * np.sign(steps), np.arange(rank), steps)
        weight = b.normal(*np.where(generator.integers(2, size=rank), view.shape, 1))
        norm = b.Add(b.Tanh(b.Mul(spelt_norm(b, x, axes), weight)), x)
        result, mean = network_of(b, norm, b.ReduceMean(x, axes=axes))(input)
        np.testing.assert_allclose(result, np.tanh(normalized(view, axes) * weight) + view, 0, 1e-5)
        np.testing.assert_allclose(mean, view.mean(axes, float, keepdims=True), 0, 1e-6)


@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 4, 0)])
def test_empty_inputs(shape):
    b, ones = Builder(21), np.ones(4, np.float32)
    outputs = [b.Softmax("x"), b.InstanceNormalization("x", ones, ones), b.LayerNormalization("x", ones[:1])]
    outputs += [b.GroupNormalization("x", ones, ones, num_groups=2), b.ReduceSum("x", [2])]
    *results, total = network_of(b, *outputs)(np.zeros(shape, np.float32))
    assert [result.shape for result in results] == [shape] * 4
    np.testing.assert_array_equal(total, np.zeros((*shape[:2], 1), np.float32), strict=True)

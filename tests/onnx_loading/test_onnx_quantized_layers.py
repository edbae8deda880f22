"""Single quantised layers against sums of 64-bit integers, on every instruction set."""

import contextlib
import itertools
import pickle

import numpy as np
import pytest
from onnx_models import Builder, helper, random, reference

import fastconv as fc
from fastconv._core import machine
from fastconv.onnx import load

U8, I8 = np.uint8, np.int8


@pytest.fixture(params=["as it is", "without VNNI"])
def cpu(request, instruction_set):
    if request.param == "without VNNI" and not machine.current_machine().vnni:
        pytest.skip("it has none anyway")
    with machine.pretending(vnni=False) if request.param == "without VNNI" else contextlib.nullcontext():
        yield


def integers(dtype, *shape, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def network(b, *outputs, dtype=U8, **options):
    return load(b.model(*outputs, element=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), **options))


def operations(model, *inputs):
    return [step.operation for step in model.profile(*inputs, repeats=1)]


def exact_convolution(x, weight, group=1, stride=1, dilation=1, pads=()):
    rank = x.ndim - 2
    pairs = list(zip(pads[:rank], pads[rank:], strict=True)) or [(0, 0)] * rank
    x, reach = np.pad(x, [(0, 0), (0, 0), *pairs]), [(length - 1) * dilation + 1 for length in weight.shape[2:]]
    windows = np.lib.stride_tricks.sliding_window_view(x, reach, range(2, x.ndim))
    windows = windows[:, :, *[slice(None, None, stride)] * rank, *[slice(None, None, dilation)] * rank]
    size, taps = windows.shape[2 : 2 + rank], weight[0, 0].size
    windows = windows.reshape(len(x), group, weight.shape[1], -1, taps)
    sums = np.einsum("ngcpt,goct->ngop", windows, weight.reshape(group, -1, weight.shape[1], taps))
    return sums.reshape(len(x), len(weight), *size)


def rounded(values, scale, zero_point):
    limits = np.iinfo(zero_point.dtype)
    return np.clip(np.rint(values / scale) + int(zero_point), limits.min, limits.max).astype(zero_point.dtype)


def assert_within_a_step(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    steps = np.abs(actual.astype(int) - expected)
    assert steps.max() <= 1 and steps.sum() <= 1 + steps.size / 1000


# The input's shape, the outputs, the kernel, and the other attributes.
LAYERS = {
    "stem": ((2, 3, 21, 18), 64, (7, 7), {"stride": 2, "pads": [3] * 4}),
    "pointwise": ((1, 64, 7, 7), 136, (1, 1), {}),
    "strided pointwise": ((3, 24, 9, 8), 80, (1, 1), {"stride": 2}),
    "odd channels": ((1, 13, 6, 11), 21, (3, 2), {"pads": [2, 0, 1, 3]}),
    "one channel": ((1, 1, 30, 31), 1, (3, 3), {}),
    "dilated": ((1, 16, 9, 9), 48, (3, 3), {"dilation": 6, "pads": [6] * 4}),
    "depthwise": ((2, 72, 9, 10), 72, (3, 3), {"group": 72, "pads": [1] * 4}),
    "narrow depthwise": ((1, 7, 20, 19), 7, (5, 5), {"group": 7, "stride": 2}),
    "depthwise twice over": ((1, 10, 6, 6), 20, (3, 3), {"group": 10}),
    "narrow groups": ((1, 35, 6, 7), 42, (3, 3), {"group": 7}),
    "wide groups": ((1, 18, 5, 5), 96, (3, 3), {"group": 3, "pads": [1] * 4}),
    "1-D": ((2, 10, 700), 17, (5,), {"pads": [4, 0]}),
    "3-D": ((1, 6, 5, 6, 7), 33, (3, 3, 3), {"stride": 2, "pads": [1] * 6}),
}


def attributes(rank, group=1, stride=1, dilation=1, pads=()):
    return {"group": group, "strides": [stride] * rank, "dilations": [dilation] * rank, "pads": pads or [0] * 2 * rank}


@pytest.mark.kernel
@pytest.mark.sanitized
@pytest.mark.parametrize("name", LAYERS)
def test_sums_are_exact(name, cpu):
    shape, outputs, kernel, options = LAYERS[name]
    x, size = integers(U8, *shape), (outputs, shape[1] // options.get("group", 1), *kernel)
    for weight, offsets in [(integers(I8, *size), np.zeros(outputs, I8)), (integers(U8, *size), integers(U8, outputs))]:
        b = Builder()
        model = network(b, b.ConvInteger("x", weight, U8(77), offsets, **attributes(len(kernel), **options)))
        centred = weight.astype(int) - offsets.reshape(-1, *[1] * (weight.ndim - 1))
        expected = exact_convolution(x.astype(int) - 77, centred, **options).astype(np.int32)
        for layout in (x, np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)):
            np.testing.assert_array_equal(model(layout), expected, strict=True)
    assert "8-bit convolution" in operations(model, x)


@pytest.mark.kernel
@pytest.mark.parametrize("weight", [-128, 127])
def test_the_largest_products_do_not_saturate(weight, cpu):
    b, x = Builder(), np.full((7, 60_001), 255, U8)
    model = network(b, b.MatMulInteger("x", np.full((60_001, 3), weight, I8)))
    assert operations(model, x)[-1] == "8-bit matrix product"
    assert (model(x) == 60_001 * 255 * weight).all()


def test_a_sum_past_32_bits_is_made_in_floats():
    b, x = Builder(), np.full((1, 70_000), 255, U8)
    weight = b.DequantizeLinear(np.full((70_000, 2), 127, I8), 1.0)
    model = network(b, b.MatMul(b.DequantizeLinear("x", 1.0), weight))
    np.testing.assert_allclose(model(x), 70_000 * 255 * 127, rtol=1e-5)


@pytest.mark.parametrize("shape", [(40,), (5, 40), (2, 70, 40), (2, 1, 3, 1, 2, 40), (0, 40)])
def test_products_of_any_rank(shape, cpu):
    b, x, weight = Builder(), integers(U8, *shape), integers(I8, 40, 40)
    result = network(b, b.MatMulInteger("x", weight, U8(3)))(x)
    np.testing.assert_array_equal(result, ((x.astype(int) - 3) @ weight).astype(np.int32), strict=True)


@pytest.mark.kernel
@pytest.mark.sanitized
@pytest.mark.parametrize("dtype", [U8, I8])
@pytest.mark.parametrize("rounds_first", [True, False])
@pytest.mark.parametrize("channels", [64, 21])
def test_a_residual_block_is_one_step(channels, rounds_first, dtype, instruction_set):
    b, weight, scales = Builder(), integers(I8, channels, channels, 1, 1), np.float32(abs(random(channels)) / 500)
    x, bias, zero = np.moveaxis(integers(dtype, 2, 9, 10, channels), -1, 1), random(channels), dtype(101)
    floats = b.DequantizeLinear("x", 0.03, dtype(17))
    first = b.Conv(floats, b.DequantizeLinear(weight, scales, axis=0), bias)
    first = b.DequantizeLinear(b.QuantizeLinear(first, 0.07, zero), 0.07, zero) if rounds_first else first
    model = network(b, b.QuantizeLinear(b.Clip(b.Add(floats, first), -1.0, 4.0), 0.0513, dtype(33)), dtype=dtype)
    steps = x.astype(int) - 17
    sums = exact_convolution(steps, weight.astype(int)) * 0.03 * scales[:, None, None] + bias[:, None, None]
    sums = (rounded(sums, 0.07, zero).astype(int) - 101) * 0.07 if rounds_first else sums
    assert_within_a_step(model(x), rounded(np.clip(sums + steps * 0.03, -1, 4), 0.0513, dtype(33)))
    assert [name for name in operations(model, x) if name not in ("table", "8-bit pad")] == ["8-bit convolution"]


@pytest.mark.parametrize("rounds_first", [True, False])
def test_a_residual_that_broadcasts(rounds_first):
    b, x, weight, term = Builder(), integers(U8, 3, 9, 20), integers(I8, 20, 12), integers(I8, 12)
    first = b.MatMul(b.DequantizeLinear("x", 0.01, U8(128)), b.DequantizeLinear(weight, 0.01))
    first = b.DequantizeLinear(b.QuantizeLinear(first, 0.07, I8(0)), 0.07, I8(0)) if rounds_first else first
    output = b.QuantizeLinear(b.Add(first, b.DequantizeLinear(term, 0.02)), 0.0613, U8(99))
    sums = (x.astype(int) - 128) @ weight * 1e-4
    sums = rounded(sums, 0.07, I8(0)) * 0.07 if rounds_first else sums
    assert_within_a_step(network(b, output)(x), rounded(sums + term * 0.02, 0.0613, U8(99)))


@pytest.mark.kernel
@pytest.mark.parametrize("zero_point", [U8(0), U8(101), I8(-3), I8(0)], ids=repr)
def test_ties_go_to_even_before_the_zero_point_is_added(zero_point, instruction_set):
    b, halves = Builder(), np.arange(-600, 601, dtype=np.float32) / 2
    x = np.concatenate([halves * np.float32(0.1), [np.inf, -np.inf, 3e38, -3e38, 1e10]], dtype=np.float32)
    steps = b.QuantizeLinear("x", 0.1, zero_point)
    actual, floats = load(b.model(steps, b.DequantizeLinear(steps, 0.1, zero_point)))(x)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(actual, rounded(x, np.float32(0.1), zero_point), strict=True)
    np.testing.assert_array_equal(floats, (actual.astype(np.float32) - zero_point) * np.float32(0.1), strict=True)
    b, x, one = Builder(), np.arange(256, dtype=U8)[:, None], np.ones((1, 1), I8)
    result = network(b, b.QLinearMatMul("x", 0.5, U8(128), one, 1.0, I8(0), 1.0, zero_point))(x)
    np.testing.assert_array_equal(result, rounded(x / 2 - 64, 1, zero_point), strict=True)


@pytest.mark.kernel
@pytest.mark.sanitized
@pytest.mark.parametrize("dtype", [U8, I8])
def test_a_run_of_elementwise_operators_is_one_table(dtype, instruction_set):
    b, x = Builder(), np.arange(1001).astype(dtype)
    floats = b.DequantizeLinear("x", 0.05, dtype(100))
    gate = b.DequantizeLinear(b.QuantizeLinear(b.Sigmoid(floats), 1 / 255), 1 / 255)
    output = b.QuantizeLinear(b.Add(b.Mul(floats, gate), [0.5]), 0.0123, dtype(9))
    model = network(b, output, dtype=dtype)
    assert_within_a_step(model(x), reference(b.model(output, element=2 if dtype is U8 else 3), x)[0])
    assert operations(model, x) == ["table"]
    assert model(x[0]).shape == (1,)


@pytest.mark.kernel
@pytest.mark.sanitized
@pytest.mark.parametrize(("kind", "function"), [("Add", np.add), ("Mul", np.multiply)])
def test_sums_and_products_broadcast(kind, function, instruction_set):
    b = Builder()
    left, right = b.DequantizeLinear("x", 0.031, U8(100)), b.DequantizeLinear("y", 0.017, U8(7))
    model = network(b, b.QuantizeLinear(getattr(b, kind)(left, right), 0.0577, U8(90)), inputs=("x", "y"))
    x = integers(U8, 2, 37, 5, 19)
    for y in (integers(U8, 2, 37, 1, 1), integers(U8, 19), integers(U8, *x.shape[::-1]).T, integers(U8)):
        assert_within_a_step(model(x, y), rounded(function((x - 100.0) * 0.031, (y - 7.0) * 0.017), 0.0577, U8(90)))
    assert operations(model, x, x) == [{"Add": "8-bit add", "Mul": "8-bit multiply"}[kind]]


@pytest.mark.kernel
@pytest.mark.sanitized
@pytest.mark.parametrize("channels", [3, 64, 70])
def test_max_pools_and_resizing(channels, instruction_set):
    x = np.moveaxis(integers(U8, 2, 11, 9, channels), -1, 1)
    nodes = [
        lambda b: b.MaxPool("x", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
        lambda b: b.MaxPool("x", kernel_shape=[2, 3], strides=[3, 2], dilations=[2, 1], pads=[1, 0, 0, 2], ceil_mode=1),
        lambda b: b.Resize("x", "", [1.0, 1, 2, 3]),
        lambda b: b.Resize("x", "", [1.0, 1, 2, 1.45], coordinate_transformation_mode="asymmetric"),
    ]
    for node in nodes:
        model = (b := Builder()).model(node(b), element=2)
        np.testing.assert_array_equal(load(model)(x), reference(model, x)[0], strict=True)


def test_a_layer_reads_a_part_of_a_concatenation():
    b, x, weights = Builder(), integers(U8, 1, 8, 6, 5), [integers(I8, n, 8, 1, 1, seed=n) for n in (3, 8, 5)]

    def layer(input, weight):
        # Larger weights would saturate in the reference, on a CPU without VNNI.
        return b.QLinearConv(input, 0.1, U8(128), weight // 2, 0.006, I8(0), 0.1, U8(128))

    first, second = layer("x", weights[0]), layer("x", weights[1])
    model = b.model(b.Concat(first, second, layer(second, weights[2]), axis=1), element=2)
    assert_within_a_step(load(model)(x), reference(model, x)[0])


def test_results_depend_on_neither_threads_nor_earlier_sizes():
    b, x = Builder(), "x"
    for inputs, outputs in itertools.pairwise([8, 64, 320, 130]):
        weight = integers(I8, outputs, inputs, 3, 3)
        x = b.QLinearConv(x, 0.1, U8(128), weight, 0.002 / inputs**0.5, I8(0), 0.1, U8(128), pads=[1] * 4)
    model = network(b, x)
    for threads, size in [(1, 7), (2, 20), (3, 26), (5, 9), (2, 1)]:
        x = integers(U8, 1, 8, size, size + 3)
        with fc.threads(threads):
            result = model(x)
        with fc.threads(1):
            np.testing.assert_array_equal(result, pickle.loads(pickle.dumps(model))(x))
        assert len(np.unique(result)) > 5


def test_weights_that_the_file_quantises_itself():
    """As exporters write a network that was trained with quantisation."""
    b, x = Builder(), random(2, 6, 8, 8)

    def simulated(value, scale, zero_point, **options):
        return b.DequantizeLinear(b.QuantizeLinear(value, scale, zero_point, **options), scale, zero_point, **options)

    weight = simulated(b.normal(10, 6, 3, 3), np.full(10, 0.03, np.float32), b.Cast([0] * 10, to=3), axis=0)
    pooled = b.MaxPool(b.Relu(b.Conv(simulated("x", 0.02, I8(0)), weight, b.normal(10))), kernel_shape=[2, 2])
    model = b.model(b.QuantizeLinear(pooled, 0.1, I8(0)))
    assert_within_a_step(load(model)(x), reference(model, x)[0])
    assert not {"convolution", "dequantize"} & set(operations(load(model), x))


@pytest.mark.parametrize("x", [np.zeros(5), np.arange(5), -np.arange(1, 6), np.float32([-1e-30, 1e-30])], ids=str)
def test_dynamic_ranges_hold_zero(x):
    b, x = Builder(), np.float32(x)
    model = b.model(*b.DynamicQuantizeLinear("x", outputs=3))
    for actual, expected in zip(load(model)(x), reference(model, x), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (lambda b: b.DequantizeLinear("x", [0.1, 0.2, 0.3]), r"shape \(3,\) does not fit axis 1"),
        (lambda b: b.DequantizeLinear("x", 0.1, I8(0)), "one dtype"),
        (lambda b: b.QuantizeLinear(b.Cast("x", to=1), 0.1, np.int32(0)), "8 or 16 bits"),
        (lambda b: b.ConvInteger("x", integers(I8, 2, 5, 1)), "4 channels"),
        (lambda b: b.MatMulInteger("x", integers(I8, 5, 2)), "cannot multiply"),
        (lambda b: b.QLinearConv("x", 0.1, U8(0), integers(I8, 2, 4, 1)), "lacks input 5"),
    ],
)
def test_what_does_not_fit(node, message):
    b = Builder()
    with pytest.raises(ValueError, match=message):
        network(b, node(b))(integers(U8, 1, 4, 6))

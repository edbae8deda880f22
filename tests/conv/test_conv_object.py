"""`Convolution`, what `explain` shows, and that nothing goes stale."""

import copy
import dataclasses
import inspect
import pickle

import numpy as np
import pytest
from conv_layers import KINDS, MID_SIZED
from harness import ALGORITHMS, VARIANTS, Layer, arrange, assert_accurate, every_kernel, poisoned, solved

import fastconv as fc

FORWARD_KINDS = [layer for layer in KINDS if not layer.transposed]
every_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)


def explained(layer, dtype=np.float32, **options):
    return fc.Convolution(np.zeros(layer.weight_shape, dtype), **layer.options, **options).explain(layer.input_shape)


@every_algorithm
@pytest.mark.parametrize("layer", FORWARD_KINDS, ids=str)
def test_one_object_serves_any_size_order_and_precision(layer, algorithm, instruction_set):
    _, weight, bias, _ = (array.astype(np.float32) for array in layer.draw())
    larger = dataclasses.replace(layer, batch=1, size=tuple(2 * size + 1 for size in layer.size))
    with layer.allowing_refusal(algorithm):
        conv = fc.Convolution(weight, bias, **layer.options, activation="leaky_relu", algorithm=algorithm)
        for sized in (layer, larger, layer):
            input = sized.draw()[0]
            expected = layer.expected_output(input, weight, bias, activation="leaky_relu")
            for dtype, order in VARIANTS:
                out = poisoned(expected.shape, order, dtype)
                assert conv(arrange(input, order, dtype), out=out) is out
                assert_accurate(out, expected, f"{sized} {dtype} {order}")
            assert_accurate(conv(input[0]), expected[0])


@pytest.mark.parametrize("layer", [layer for layer in MID_SIZED if not layer.transposed], ids=str)
def test_packed_weights_on_mid_sized_layers(layer):
    (input, weight, bias, _), (expected, *_) = solved(layer)
    conv = fc.Convolution(np.float32(weight), np.float32(bias), **layer.options)
    for order in ("channels_first", "channels_last", "channels_first"):
        assert_accurate(conv(arrange(input, order, np.float32)), expected, order)


@every_algorithm
def test_the_object_stays_local(algorithm):
    layer = Layer(1, 17, 19, (20, 21), 3, padding=1)
    input, weight, bias, _ = layer.draw()
    input[0, 3, 9, 9] = np.nan
    output = fc.Convolution(weight, bias, padding=1, algorithm=algorithm)(input)
    np.testing.assert_allclose(output, layer.expected_output(input, weight, bias), rtol=0, atol=1e-12)


@every_algorithm
def test_the_object_owns_a_copy_of_its_weights(algorithm):
    arrays, (expected, *_) = solved(KINDS[0])
    input, weight, bias, _ = (array.copy() for array in arrays)
    conv = fc.Convolution(weight, bias, padding=1, algorithm=algorithm)
    weight[...] = bias[...] = np.nan
    assert_accurate(conv(input), expected)


@every_algorithm
@pytest.mark.parametrize("layer", KINDS, ids=str)
def test_functions_see_arrays_that_changed_in_place(layer, algorithm):
    arrays = layer.draw()
    with layer.allowing_refusal(algorithm):
        first = layer.results(*arrays, algorithm=algorithm)
        expected_first = layer.expected_results(*arrays)
        for array, fresh in zip(arrays, layer.draw(1), strict=True):
            array[...] = fresh
        layer.assert_results(layer.results(*arrays, algorithm=algorithm), layer.expected_results(*arrays))
        layer.assert_results(first, expected_first, "after a later call")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda conv: pickle.loads(pickle.dumps(conv))])
def test_a_copy_keeps_every_option(duplicate):
    layer = Layer(2, 6, 4, (11, 12), 3, (2, 1), "same", (1, 2), 2, "circular")
    input, weight, bias, _ = layer.draw()
    options = {"activation": ("leaky_relu", 0.2), "data_format": "channels_last", "algorithm": "im2col"}
    conv = fc.Convolution(weight, bias, (2, 1), "same", (1, 2), 2, padding_mode="circular", **options)
    expected = np.moveaxis(layer.expected_output(input, weight, bias, activation=("leaky_relu", 0.2)), 1, -1)
    input = np.moveaxis(input, 1, -1)
    assert_accurate(conv(input), expected)
    assert_accurate(duplicate(conv)(input), expected)
    assert duplicate(conv).explain(input.shape).algorithm == "im2col"


@every_algorithm
def test_explain_names_the_algorithm_and_counts_the_work(algorithm):
    layer = Layer(2, 24, 32, (40, 40), 3, padding=1)
    plan = explained(layer, algorithm=algorithm)
    assert plan.algorithm in (ALGORITHMS[1:] if algorithm == "auto" else [algorithm])
    assert plan.scratch_bytes >= 0 and plan.tasks >= 1 and isinstance(plan.detail, str)
    nominal = 2 * 2 * 24 * 32 * 40 * 40 * 9
    assert plan.flops == nominal if algorithm in ("direct", "im2col") else 0 < plan.flops <= 4 * nominal


@pytest.mark.parametrize(
    ("layer", "algorithm"),
    [
        (Layer(8, 64, 64, (56, 56), 3, padding=1), "winograd"),
        (Layer(8, 64, 192, (27, 27), 5, padding=2), "winograd"),
        (Layer(4, 128, 128, (33, 33), 3, padding=2, dilation=2), "winograd"),
        (Layer(1, 32, 32, (32, 64, 64), 3, padding=1), "winograd"),
        (Layer(1, 1, 1, (1_000_000,), 4096), "fft"),
        (Layer(1, 1, 1, (1024, 1024), 63), "fft"),
    ],
    ids=str,
)
def test_auto_saves_multiplications_where_that_wins(layer, algorithm, instruction_set):
    assert explained(layer).algorithm == algorithm


@every_kernel
@pytest.mark.parametrize(
    "layer",
    [
        Layer(1, 64, 64, (20_000, 20_000), 3, padding=1),
        Layer(1, 512, 512, (3, 1_000_000), 3, padding=1),
        Layer(100_000, 64, 64, (8, 8), 3, padding=1),
        Layer(1, 2048, 2048, (64, 64), 1),
        Layer(1, 96, 96, (5000, 5000), 7, padding=3, groups=96, padding_mode="reflect"),
        Layer(1, 3, 64, (20_000, 20_000), 7, 2, 3),
        Layer(1, 256, 256, (2000, 2000), 3, padding=36, dilation=36),
        Layer(1, 1, 1, (1024, 1024), 47, padding="same"),
        Layer(1, 1, 1, (1_000_000_000,), 4096),
        Layer(1, 64, 64, (10_000_000,), 3, dilation=65_536),
        Layer(1, 1, 1, (256, 256, 256), 3, padding=1),
        Layer(1, 32, 32, (512, 512, 512), 3, padding=1),
    ],
    ids=str,
)
def test_scratch_is_a_few_megabytes_whatever_the_size(layer, algorithm, instruction_set):
    for dtype in (np.float32, np.float64):
        with layer.allowing_refusal(algorithm):
            assert explained(layer, dtype, algorithm=algorithm).scratch_bytes <= 8 << 20


@pytest.mark.parametrize("suffix", ["", "_backward"])
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(
    "family", ["conv", "conv_transpose", "max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool"]
)
def test_public_functions_show_a_signature_and_a_docstring(family, rank, suffix):
    name = f"{family}{rank}d{suffix}"
    function = getattr(fc, name)
    assert name in fc.__all__ and function.__name__ == name and function.__doc__
    parameters = inspect.signature(function).parameters
    assert next(iter(parameters)) == ("grad_output" if suffix else "input") and "data_format" in parameters
    assert pickle.loads(pickle.dumps(function)) is function

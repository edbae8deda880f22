"""precision="fast": its bound, and the promises that it keeps."""

import numpy as np
import pytest
from harness import FORCING, LAYOUTS, Layer, arrange

import fastconv as fc
from fastconv._core import runtime
from fastconv._core.machine import current_machine, pretending

BOUND = 2e-3
FREE_ROUNDING = {"round_row": 0, "round_column": 0, "balance": 0, "transpose": 0, "rescale": -40, "pair_cost": 1}
LAYERS = [
    Layer(2, 33, 70, (9, 11), 1),
    Layer(1, 16, 17, (13, 12), 1, stride=2),
    Layer(1, 1025, 20, (5, 6), 1),
    Layer(2, 24, 40, (12, 13), 3, padding=1),
    Layer(1, 131, 19, (9, 10), 3, padding=1, padding_mode="reflect"),
    Layer(1, 40, 24, (15, 14), 3, stride=2, padding=1),
    Layer(1, 36, 40, (17, 16), 5, padding=4, dilation=2, groups=2),
    Layer(2, 20, 16, (70,), 7, stride=3, padding=2),
    Layer(1, 16, 18, (6, 7, 8), 3, padding=1),
    Layer(2, 34, 36, (7, 8), 4, stride=2, padding=1, groups=2, output_padding=0),
]
SMALL = LAYERS[3]
each_method = pytest.mark.parametrize("algorithm", ["direct", "winograd"])


@pytest.fixture(params=["with VNNI", "without"])
def rounding(request, instruction_set):
    """Make the planner round wherever it can."""
    vnni = request.param == "with VNNI"
    if vnni and not current_machine().vnni:
        pytest.skip("this CPU has no VNNI for this instruction set")
    with pretending(**FREE_ROUNDING, scatter_source=FORCING["winograd"]["scatter_source"], vnni=vnni):
        yield


def error(actual, expected, axes=None):
    return (np.abs(actual - expected).max(axes) / np.abs(expected).max(axes)).max()


def rounded_to_float32(arrays):
    return [array.astype(np.float32).astype(np.float64) for array in arrays]


def fast_output(layer, input, weight, **options):
    return layer.forward(np.float32(input), np.float32(weight), precision="fast", **options)


@pytest.mark.kernel
@pytest.mark.sanitized
@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_outputs_and_gradients_keep_the_bound(layer, rounding):
    arrays = rounded_to_float32(layer.draw())
    expected = layer.expected_results(*arrays)
    for index, algorithm in enumerate(["direct", "direct", *["winograd"] * 2 * (max(layer.taps) > 1)]):
        layout = LAYOUTS[index % 2 + index // 2 * 3]
        input, weight, bias, gradient = (arrange(array, layout, np.float32) for array in arrays)
        results = layer.results(input, weight, bias, gradient, algorithm=algorithm, precision="fast")
        errors = [error(*pair) for pair in zip(results[:3], expected, strict=False)]
        assert max(errors) < BOUND, (algorithm, layout)
        # Float32 would be more accurate. Winograd's weight gradient is never rounded.
        assert min(errors[: 3 if algorithm == "direct" else 1]) > 1e-5, (algorithm, layout)


@pytest.mark.sanitized
@each_method
@pytest.mark.parametrize("cached", [True, False])
def test_packed_weights_with_a_residual_and_an_activation(algorithm, cached, rounding):
    input, weight, bias, residual = (np.float32(array) for array in SMALL.draw())
    options = {"padding": 1, "activation": "silu", "algorithm": algorithm, "cached": cached}
    fast = fc.Convolution(weight, bias, precision="fast", **options)
    assert fast.explain(input.shape).detail.endswith("in int16")
    sums = SMALL.expected_output(input, weight, bias) + residual
    assert 1e-5 < error(fast(input, residual=residual), sums / (1 + np.exp(-sums))) < BOUND


@each_method
@pytest.mark.parametrize("layer", [LAYERS[3], LAYERS[4], LAYERS[9]], ids=str)
def test_channels_of_very_different_scale(layer, algorithm, rounding):
    """Each input channel's weights undo its scale, and each output channel keeps the bound on its own."""
    random = np.random.default_rng(1)
    input, weight, *_ = layer.draw()
    inputs, outputs = (
        10 ** random.uniform(-4, 4, (layer.groups, count // layer.groups)) for count in (layer.channels, layer.filters)
    )
    ratios = outputs[:, :, None] / inputs[:, None, :]
    ratios = ratios.transpose(0, 2, 1) if layer.transposed else ratios
    input, weight = rounded_to_float32(
        [input * inputs.reshape(-1, 1, 1), weight * ratios.reshape(*weight.shape[:2], 1, 1)]
    )
    result = fast_output(layer, input, weight, algorithm=algorithm)
    assert 1e-5 < error(result, layer.expected_output(input, weight), (0, 2, 3)) < BOUND


@pytest.mark.kernel
@each_method
@pytest.mark.parametrize(("input_scale", "weight_scale"), [(1e-30, 1), (1e30, 1), (1e-17, 1e30), (1e15, 1e-30)])
def test_magnitudes_whose_squares_do_not_fit(algorithm, input_scale, weight_scale, rounding):
    input, weight, *_ = SMALL.draw()
    input, weight = rounded_to_float32([input * input_scale, weight * weight_scale])
    assert error(fast_output(SMALL, input, weight, algorithm=algorithm), SMALL.expected_output(input, weight)) < BOUND


@pytest.mark.kernel
@pytest.mark.parametrize("channels", [8, 64, 511, 512, 3000])
def test_parallel_rows_and_columns_overflow_no_sum(channels, rounding):
    """Equal signs and magnitudes, or a single term, make the largest sums that the scales allow."""
    signs = np.random.default_rng(0).choice(np.float32([-1, 1]), (48, channels))
    signs[-8:] *= np.arange(channels) == 3
    result = fc.conv1d(signs.T, signs[..., None], precision="fast", algorithm="direct")
    assert error(result, np.float64(signs) @ signs.T) < BOUND


@each_method
def test_a_decaying_tail_is_accurate_all_along(algorithm, rounding):
    layer = Layer(1, 32, 32, (600,), 3, padding=1)
    input, weight, *_ = layer.draw()
    input, weight = rounded_to_float32([input * np.exp(-np.arange(600) / 9), weight])
    result = fast_output(layer, input, weight, algorithm=algorithm)
    assert error(result, layer.expected_output(input, weight), 1) < 2 * BOUND


@each_method
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e9, -3e38])
def test_an_outlier_stays_in_its_windows(algorithm, value, rounding):
    input, weight, *_ = rounded_to_float32(SMALL.draw())
    expected = SMALL.expected_output(input, weight)
    input[1, 5, 6, 7] = value
    result = fast_output(SMALL, input, weight, algorithm=algorithm)
    inside = np.zeros(result.shape, bool)
    inside[1, :, 5:8, 6:9] = True
    assert error(result[~inside], expected[~inside]) < BOUND
    if np.isfinite(value):
        assert error(result[inside], SMALL.expected_output(input, weight)[inside]) < BOUND
    else:
        assert not np.isfinite(result[inside]).any()


@each_method
def test_a_weight_of_nan_spoils_only_its_output_channel(algorithm, rounding):
    input, weight, *_ = rounded_to_float32(SMALL.draw())
    expected = SMALL.expected_output(input, weight)
    weight[3, 2, 1, 1] = np.nan
    result = fast_output(SMALL, input, weight, algorithm=algorithm)
    assert np.isnan(result[:, 3]).all()
    assert error(np.delete(result, 3, 1), np.delete(expected, 3, 1)) < BOUND


@each_method
def test_zeros_stay_zeros(algorithm, rounding):
    input, weight, _, gradient = (np.float32(array) for array in SMALL.draw())
    input[0], input[:, 4], weight[7], weight[:, 9] = 0, 0, 0, 0
    result, *gradients = SMALL.results(input, weight, None, gradient, algorithm=algorithm, precision="fast")
    assert not (result[0].any() or result[:, 7].any() or gradients[0][:, 9].any() or gradients[1][:, 4].any())
    assert error(result, SMALL.expected_output(input, weight)) < BOUND


@pytest.mark.parametrize(
    "layer",
    [Layer(2, 256, 200, (14, 15), 1), Layer(3, 96, 128, (21, 20), 3, padding=1), Layer(2, 128, 96, (25, 27), 3, 2)],
    ids=str,
)
def test_the_bits_do_not_depend_on_the_threads(layer, instruction_set):
    arrays = [arrange(array, "channels_last", np.float32) for array in layer.draw()]
    results = []
    with pretending(pair_cost=1, round_row=0, round_column=0, balance=0):
        for threads in (1, 2, 3, 7):
            with runtime.threads(threads):
                results.append(layer.results(*arrays, precision="fast"))
    assert not np.array_equal(results[0][0], layer.forward(*arrays[:3]))
    for other in results[1:]:
        assert all(map(np.array_equal, results[0], other))


def test_float64_and_depthwise_layers_stay_as_they_are():
    input, weight, bias, _ = SMALL.draw()
    assert np.array_equal(SMALL.forward(input, weight, bias, precision="fast"), SMALL.forward(input, weight, bias))
    input, weight = np.float32(input), np.float32(weight[:24, :1])
    assert np.array_equal(fc.conv2d(input, weight, groups=24, precision="fast"), fc.conv2d(input, weight, groups=24))


def test_an_unknown_precision_is_refused():
    with pytest.raises(ValueError, match=r"precision.*full.*fast.*half"):
        fc.conv1d(np.ones((1, 4)), np.ones((1, 1, 2)), precision="half")

"""A NaN, an infinity or an outlier changes only the results whose window holds it."""

import dataclasses

import numpy as np
import pytest
from conv_strategies import any_layers
from harness import ALGORITHMS, TOLERANCE, VARIANTS, Layer, algorithms_to_run, arrange_all, assert_accurate
from hypothesis import given, settings
from hypothesis import strategies as st

pytestmark = pytest.mark.filterwarnings("error")

INPUT, WEIGHT, GRAD_OUTPUT = 0, 1, 3
RESULTS = ("output", "input gradient", "weight gradient", "bias gradient")
OUTLIERS = [np.nan, np.inf, -1e36, 65535.0]
LAYERS = [
    Layer(2, 17, 19, (22, 27), 3, padding=1),
    Layer(1, 33, 32, (4, 4), 3, padding=1),
    Layer(3, 24, 17, (7, 7), 3, padding=1),
    Layer(1, 9, 17, (17, 21), 5, padding=2, padding_mode="reflect"),
    Layer(1, 9, 17, (19, 21), 3, dilation=2),
    Layer(1, 9, 17, (20, 24), (4, 2), padding="same"),
    Layer(2, 3, 17, (21, 38), 3, 2),
    Layer(1, 19, 19, (11, 21), 3, padding=1, groups=19),
    Layer(1, 20, 20, (11, 13), 3, padding=1, groups=5),
    Layer(2, 19, 17, (7, 9), 1),
    Layer(1, 1, 1, (90, 110), (15, 13)),
    Layer(2, 9, 17, (131,), 3, padding="causal"),
    Layer(2, 1, 2, (3000,), 257),
    Layer(1, 5, 9, (7, 9, 10), 3),
    Layer(1, 17, 9, (11, 13), 5, 2, 1, output_padding=1),
    Layer(1, 2, 2, (40,), 129, padding="full"),
    Layer(2, 3, 2, (13,), 4, padding="same", dilation=9),
]


def planted(arrays, which, elements, value):
    arrays = [array.copy() for array in arrays]
    arrays[which][elements] = value
    return arrays


def check_locality(layer, which, elements, values, arrays=None, variants=VARIANTS[:3]):
    """Results out of reach of `elements` stay as accurate as they were, and the others are those of a direct sum."""
    arrays = arrays or layer.draw()
    clean = layer.expected_results(*arrays)
    reach = [np.isnan(result) for result in layer.expected_results(*planted(arrays, which, elements, np.nan))]
    # Whether zero padding times NaN is NaN is left open, so results that only such products reach may be either.
    changed = layer.expected_results(*planted(arrays, which, elements, 1000))
    unsure = [near & (before == after) for near, before, after in zip(reach, clean, changed, strict=True)]
    for value in values:
        spoiled = planted(arrays, which, elements, value)
        expected = layer.expected_results(*spoiled)
        for dtype, order in variants:
            arranged = arrange_all(spoiled, order, dtype)
            for algorithm in algorithms_to_run():
                with layer.allowing_refusal(algorithm):
                    actual = layer.results(*arranged, algorithm=algorithm)
                    for name, *parts in zip(RESULTS, actual, expected, clean, reach, unsure, strict=True):
                        compare(*parts, f"{name} with {value}, {algorithm} {np.dtype(dtype)} {order}")


def compare(actual, expected, clean, reach, unsure, label):
    tolerance = TOLERANCE[actual.dtype]
    floor = 10 if np.count_nonzero(clean) < 32 else 0
    with np.errstate(all="ignore"):
        errors, changes = np.abs(actual - expected), np.abs(actual - clean)
    leaks = (~reach | unsure & ~np.isnan(actual)) & ~(changes <= tolerance * max(np.abs(clean).max(), floor))
    assert not leaks.any(), f"{label}: {leaks.sum()} results out of reach changed, by up to {changes[leaks].max():.3g}"
    finite = np.isfinite(expected)
    largest = np.abs(expected[finite]).max(initial=floor)
    right = (errors <= tolerance * largest) | (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    wrong = reach & ~unsure & ~right
    assert not wrong.any(), f"{label}: {actual[wrong][:3]} in reach, expected {expected[wrong][:3]}"


def shape_of(layer, which):
    return layer.input_shape if which == INPUT else layer.output_shape


either_array = pytest.mark.parametrize("which", [INPUT, GRAD_OUTPUT], ids=["input", "grad_output"])


@either_array
@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_one_element_inside(layer, which, instruction_set):
    check_locality(layer, which, tuple(size // 2 for size in shape_of(layer, which)), OUTLIERS)


@either_array
@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_the_first_and_last_elements(layer, which, instruction_set):
    """A corner reaches only some taps of the weight gradient, and lies beside other rows, channels and samples."""
    check_locality(layer, which, ([0, -1],) * len(layer.input_shape), [np.nan, 1e36])


@either_array
@pytest.mark.parametrize("share", [0.2, 0.8])
@pytest.mark.parametrize("layer", [LAYERS[0], LAYERS[7], LAYERS[10], LAYERS[12]], ids=str)
def test_a_masked_region_in_every_channel(layer, share, which, instruction_set):
    """Land in a map of sea temperatures: the fill value may well be what most tiles hold."""
    region = slice(int(share * shape_of(layer, which)[2]))
    check_locality(layer, which, np.s_[:, :, region], [np.nan, 1e30])


@either_array
@pytest.mark.parametrize("layer", [LAYERS[0], LAYERS[10]], ids=str)
def test_hot_pixels_in_most_tiles(layer, which, instruction_set):
    step = layer.taps[0] + 2
    check_locality(layer, which, np.s_[:, 0, ::step, ::step], [1e6])


@either_array
@pytest.mark.parametrize("layer", [dataclasses.replace(layer, batch=3) for layer in LAYERS[::4]], ids=str)
def test_a_whole_sample_leaves_the_others_alone(layer, which, instruction_set):
    check_locality(layer, which, 1, [np.nan, 1e30])


@either_array
@pytest.mark.parametrize(
    "layer", [Layer(2, 32, 32, (20, 20), 3, padding=1), Layer(2, 3, 8, (20, 20), 3), Layer(2, 2, 5, (65,), 2)], ids=str
)
def test_two_outliers_do_not_hide_each_other(layer, which, instruction_set):
    """One inside reaches every tap of its channel's weight gradient. One in a corner of the next channel does not."""
    check_locality(layer, which, (0, [0, 1], *[[9, 0]] * len(layer.size)), [1e30])


@settings(max_examples=100, report_multiple_bugs=False)
@given(layer=any_layers, which=st.sampled_from([INPUT, GRAD_OUTPUT]), seed=st.integers(0, 99))
def test_any_elements_of_any_layer(layer, which, seed):
    random = np.random.default_rng(seed)
    elements = tuple(
        random.choice([0, size - 1, random.integers(size)], 1 + seed % 3) for size in shape_of(layer, which)
    )
    check_locality(layer, which, elements, OUTLIERS, variants=[VARIANTS[seed % len(VARIANTS)]])


@pytest.mark.parametrize("share", [0.05, 0.8])
@pytest.mark.parametrize("layer", [Layer(2, 17, 19, (40, 40), 3), Layer(1, 1, 1, (120, 120), 15)], ids=str)
def test_fill_values_under_a_masked_loss(layer, share):
    input, weight, _, grad_output = arrays = layer.draw()
    rows = int(share * layer.size[0])
    input[:, :, :rows], grad_output[:, :, :rows] = -9999, 0
    expected = layer.expected_results(*arrays)[2]
    for algorithm in ALGORITHMS:
        with layer.allowing_refusal(algorithm):
            gradients = layer.backward(*map(np.float32, (grad_output, input, weight)), algorithm=algorithm)
            assert_accurate(gradients.weight, expected, algorithm)


def test_a_channel_in_other_units_hides_no_hot_pixel():
    """Pressure in pascals, with weights to match, beside channels near 1."""
    layer = Layer(1, 32, 32, (24, 24), 3)
    input, weight, *_ = arrays = layer.draw()
    input[:, 0] *= 1e5
    weight[:, 0] /= 1e5
    check_locality(layer, INPUT, (0, 1, 12, 12), [65535.0], arrays)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("value", [np.nan, np.inf, np.finfo(np.float32).min])
def test_an_activation_hides_nothing_from_the_guard(value, algorithm, instruction_set):
    layer = LAYERS[0]
    arrays = arrange_all(planted(layer.draw(), INPUT, (1, 3, 9, 9), value), "channels_first", np.float32)[:3]
    output = layer.forward(*arrays, activation="relu6", algorithm=algorithm)
    np.testing.assert_allclose(output, layer.expected_output(*arrays, activation="relu6"), rtol=0, atol=6e-5)


@pytest.mark.parametrize("layer", [layer for layer in LAYERS if layer.filters > 1], ids=str)
def test_a_bad_weight_keeps_to_its_own_channels(layer):
    arrays = layer.draw()
    element = tuple(size // 2 for size in layer.weight_shape)
    clean = layer.expected_results(*arrays)
    spoiled = planted(arrays, WEIGHT, element, np.nan)
    expected = layer.expected_results(*spoiled)
    # Where the weight meets only zero padding, its value changes nothing, and it may or may not be multiplied.
    shifted = layer.expected_results(*planted(arrays, WEIGHT, element, 1e6))
    for dtype, order in VARIANTS:
        for algorithm in ALGORITHMS:
            with layer.allowing_refusal(algorithm):
                actual = layer.results(*arrange_all(spoiled, order, dtype), algorithm=algorithm)
                for name, result, wanted, before, moved in zip(RESULTS, actual, expected, clean, shifted, strict=True):
                    other_axes = tuple(axis for axis in range(wanted.ndim) if axis != 1)
                    channels = np.broadcast_to(np.isnan(wanted).any(other_axes, keepdims=True), wanted.shape)
                    unsure = ~np.isnan(wanted) | (moved == before)
                    compare(result, wanted, before, channels, unsure, f"{name} {algorithm} {dtype} {order}")


@pytest.mark.parametrize("algorithm", ["auto", "direct", "im2col"])
@pytest.mark.parametrize(("taps", "stride"), [(4, 2), (1024, 256)])
def test_no_inserted_zero_is_multiplied(taps, stride, algorithm, instruction_set):
    """A NaN tap would spread to the other phases of the stride through any zero between two inputs."""
    transposed, strided = Layer(1, 3, 2, (20,), taps, stride, output_padding=0), Layer(1, 2, 3, (0,), taps, stride)
    input, weight, _, grad_output = transposed.draw()
    weight[..., 1] = np.nan
    output = transposed.forward(input, weight, algorithm=algorithm)
    gradient = strided.backward(input, grad_output, weight, algorithm=algorithm).input
    for result in (output, gradient):
        assert set(np.isnan(result).nonzero()[-1] % stride) == {1}

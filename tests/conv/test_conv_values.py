"""Outputs and gradients against the float64 sums, for every algorithm, instruction set, precision and memory order."""

import dataclasses
import itertools

import numpy as np
import pytest
from conv_layers import KINDS, MID_SIZED
from conv_strategies import any_layers
from harness import (
    ALGORITHMS,
    DTYPES,
    LAYOUTS,
    PADDING_MODES,
    VARIANTS,
    Layer,
    algorithms_to_run,
    arrange,
    arrange_all,
    assert_accurate,
    check_layer,
    every_kernel,
    poisoned,
    solved,
)
from hypothesis import given, settings
from hypothesis import strategies as st

ACTIVATIONS = ["relu", "relu6", "leaky_relu", ("leaky_relu", 0.3), ("leaky_relu", 2.5), ("leaky_relu", -1)]
AROUND_WIDTHS = [*range(1, 20), 23, 24, 25, 31, 32, 33, 47, 48, 49, 63, 64, 65, 95, 97, 127, 129]


@every_kernel
@pytest.mark.parametrize("layer", MID_SIZED, ids=str)
def test_mid_sized_layers(layer, algorithm, instruction_set):
    check_layer(layer, algorithm)


SWEEPS = {
    "width": lambda count: Layer(1, 5, 9, (3, count), 3, padding=1),
    "height": lambda count: Layer(1, 9, 5, (count, 3), 3, padding=1),
    "width of one channel": lambda count: Layer(1, 1, 2, (3, count), 3, padding=1),
    "width at stride 2": lambda count: Layer(1, 3, 5, (3, count), 3, 2, 1),
    "channels": lambda count: Layer(1, count, 5, (3, 7), 3, padding=1),
    "filters": lambda count: Layer(1, 5, count, (3, 7), 3, padding=1),
    "pointwise": lambda count: Layer(2, count, count + 1, (1, count), 1),
    "depthwise": lambda count: Layer(1, count, count, (2, count), 3, padding=1, groups=count),
    "group size": lambda count: Layer(1, 3 * (count % 20 + 1), 3 * count, (2, 5), 3, padding=1, groups=3),
    "taps": lambda count: Layer(1, 2, 3, (140,), count),
}


@pytest.mark.sanitized
@pytest.mark.kernel
@pytest.mark.parametrize("sweep", SWEEPS)
def test_sizes_around_the_vector_and_tile_widths(sweep, instruction_set):
    for count in AROUND_WIDTHS:
        for algorithm in algorithms_to_run()[1:]:
            check_layer(SWEEPS[sweep](count), algorithm, VARIANTS[:1] if algorithm == "fft" else VARIANTS)


@pytest.mark.sanitized
@settings(max_examples=200)
@given(layer=any_layers, dtype=st.sampled_from(DTYPES), layout=st.sampled_from(LAYOUTS))
def test_any_arguments(layer, dtype, layout, instruction_set):
    for algorithm in algorithms_to_run():
        check_layer(layer, algorithm, [(dtype, layout)])


@pytest.mark.kernel
@pytest.mark.parametrize(("channels", "filters", "groups"), [(2, 3, 1), (2, 2, 2), (17, 17, 17), (9, 15, 3)])
def test_every_stride_phase_of_a_transposed_layer(channels, filters, groups, instruction_set):
    for taps, stride, dilation in itertools.product((1, 2, 3, 4, 5, 7, 9, 13), (2, 3, 4, 8), (1, 2, 3)):
        layer = Layer(1, channels, filters, (9,), taps, stride, 1, dilation, groups, output_padding=taps % stride)
        for algorithm in ("direct", "im2col", "winograd"):
            check_layer(layer, algorithm, VARIANTS[1:3])


@pytest.mark.parametrize(
    "layer",
    [
        Layer(12, 2, 1, (50_000,), 5, padding="same", padding_mode="reflect"),
        Layer(1, 2, 1, (600_000,), 5, padding="causal", padding_mode="circular"),
        Layer(1, 4, 1, (520, 530), 3, 2, 2, padding_mode="symmetric"),
        Layer(1, 4, 1, (30, 95, 97), (1, 3, 3), padding="same", padding_mode="replicate"),
        Layer(3, 4, 1, (300, 310), 3, output_padding=0),
    ],
    ids=str,
)
def test_arrays_that_are_converted_and_folded_in_slabs(layer):
    """Several megabytes, in a dtype that the kernels cannot read, so that they cannot be handled in one piece."""
    arrays = layer.draw()
    expected = layer.expected_results(*arrays)
    swapped = [array.astype(array.dtype.newbyteorder()) for array in arrays]
    for algorithm in ALGORITHMS[1:]:
        with layer.allowing_refusal(algorithm):
            layer.assert_results(layer.results(*swapped, algorithm=algorithm), expected, algorithm)


@pytest.mark.parametrize("mode", PADDING_MODES)
def test_padding_wider_than_the_input(mode, instruction_set):
    for size, algorithm in itertools.product([(1, 1), (2, 3), (5, 4)], ALGORITHMS):
        check_layer(Layer(2, 3, 5, size, 3, padding=((7, 2), (0, 13)), padding_mode=mode), algorithm)


@pytest.mark.parametrize("padding", ["valid", "same", "full", "causal"])
def test_named_padding_at_every_stride(padding):
    for size, taps, stride, dilation in itertools.product((10, 11, 12), (1, 2, 3, 4), (1, 2, 3, 5), (1, 3)):
        check_layer(Layer(1, 2, 2, (size,), taps, stride, padding, dilation), "auto", VARIANTS[:1])


@pytest.mark.kernel
@pytest.mark.parametrize("layer", KINDS, ids=str)
def test_activations_follow_the_bias_and_let_nan_through(layer, instruction_set):
    input, weight, bias, _ = layer.draw()
    input *= 5
    bias[-1] = np.nan
    for activation in ACTIVATIONS:
        expected = layer.expected_output(input, weight, bias, activation=activation)
        unclipped = np.nanmax(np.abs(layer.expected_output(input, weight, bias)))
        for algorithm, (dtype, order) in itertools.product(ALGORITHMS, VARIANTS):
            with layer.allowing_refusal(algorithm):
                arrays = arrange(input, order, dtype), weight.astype(dtype), bias.astype(dtype)
                output = layer.forward(*arrays, activation=activation, algorithm=algorithm)
                label = f"{activation} {algorithm} {dtype} {order}"
                assert np.isnan(output[:, -1]).all(), label
                # The promise is about the sums, of which an activation may clip the largest.
                assert_accurate(
                    np.append(output[:, :-1], dtype(unclipped)), np.append(expected[:, :-1], unclipped), label
                )


@every_kernel
@pytest.mark.parametrize(
    "layer",
    [
        Layer(1, 1100, 9, (6, 7), 3, padding=1),
        Layer(1, 1100, 17, (3, 5), 1),
        Layer(1, 70, 9, (4, 5, 6), 3, padding=1),
        Layer(1, 1, 2, (1700,), 1500),
        Layer(1, 9, 5, (6, 7), 2, 3, output_padding=2),
    ],
    ids=str,
)
def test_activation_is_applied_once_to_finished_sums(layer, algorithm, instruction_set):
    input, weight, bias, _ = layer.draw()
    expected = layer.expected_output(input, weight, bias, activation=("leaky_relu", 0.5))
    for dtype, order in VARIANTS:
        with layer.allowing_refusal(algorithm):
            arrays = arrange(input, order, dtype), weight.astype(dtype), bias.astype(dtype)
            assert_accurate(layer.forward(*arrays, activation=("leaky_relu", 0.5), algorithm=algorithm), expected)


@pytest.mark.parametrize("layer", KINDS, ids=str)
def test_without_bias(layer, instruction_set):
    input, weight, *_ = solved(layer)[0]
    expected = layer.expected_output(input, weight)
    for algorithm, (dtype, order) in itertools.product(ALGORITHMS, VARIANTS):
        with layer.allowing_refusal(algorithm):
            out = poisoned(expected.shape, order, dtype)
            layer.forward(arrange(input, order, dtype), weight.astype(dtype), algorithm=algorithm, out=out)
            assert_accurate(out, expected, f"{algorithm} {dtype} {order}")


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("layer", KINDS, ids=str)
def test_empty_batch_gives_an_empty_output_and_zero_gradients(layer, algorithm):
    layer = dataclasses.replace(layer, batch=0)
    with layer.allowing_refusal(algorithm):
        results = layer.results(*arrange_all(layer.draw(), "channels_first", np.float32), algorithm=algorithm)
        shapes = [layer.output_shape, layer.input_shape, layer.weight_shape, (layer.filters,)]
        for result, shape in zip(results, shapes, strict=True):
            np.testing.assert_array_equal(result, np.zeros(shape, np.float32), strict=True)

"""The kernels that only some shapes reach: scatters, mostly padded windows, and each kind of depthwise strip."""

import numpy as np
import pytest
import reference
from harness import (
    DTYPES,
    LAYOUTS,
    VARIANTS,
    Layer,
    arrange,
    arrange_all,
    assert_accurate,
    check_layer,
    forcing,
    solved,
)

import fastconv as fc
from fastconv._conv.plan import plan_convolution
from fastconv._conv.spec import ConvSpec
from fastconv._core.machine import pretending

TRANSPOSED = [
    Layer(1, 130, 17, (4, 4), 4, 2, 1, output_padding=0),
    Layer(7, 64, 3, (3, 5), 5, 2, ((2, 0), (1, 3)), output_padding=1),
    Layer(2, 128, 34, (2, 3), 3, 5, dilation=2, groups=2, output_padding=4),
    Layer(2, 70, 9, (2, 3, 2), 3, 2, 1, output_padding=(1, 0, 1)),
]
IN_SEVERAL_PRODUCTS = Layer(1, 3, 300, (44, 45), 3, 2, 1, padding_mode="reflect")
BORDERED = [
    IN_SEVERAL_PRODUCTS,
    Layer(3, 19, 40, (5, 7), 3, 1, 1, padding_mode="reflect"),
    Layer(2, 6, 66, (4, 3), 3, 2, (5, 4), groups=2, padding_mode="circular"),
    Layer(2, 17, 33, (9,), 4, 1, "causal", 3, padding_mode="replicate"),
    Layer(1, 5, 33, (3, 3, 4), 3, 1, 2, padding_mode="symmetric"),
]
PADDED = [
    Layer(2, 40, 64, (4, 6), 3, 1, 1),
    Layer(1, 33, 48, (7, 6), 3, 1, (6, 1), (6, 1)),
    Layer(9, 20, 64, (3, 3), 5, 1, 2),
    Layer(12, 6, 40, (4, 5, 4), 5, 1, 2),
    Layer(2, 17, 64, (2, 5, 6), 3, (1, 2, 1), 1),
    Layer(1, 3, 64, (7, 7, 6), (7, 7, 1), 1, (3, 3, 0)),
]
JOINING = [
    Layer(2, 9, 2, (14, 5), (5, 3), 1, "same"),
    Layer(1, 8, 3, (3, 11, 9), (3, 7, 1), 1, "same", padding_mode="reflect"),
]
# Each with the spacing of its strips' outputs.
DEPTHWISE = {
    Layer(1, 35, 35, (9, 45), 3, 1, 2, 2, 35): 2,
    Layer(1, 32, 32, (9, 61), 5, 1, "same", 7, 32, "reflect"): 7,
    Layer(2, 32, 32, (333,), 9, 1, "causal", 32, 32): 32,
    Layer(1, 32, 32, (90,), 31, 1, 70, 3, 32): 3,
    Layer(1, 35, 35, (11, 39), 3, 2, 1, 1, 35): 1,
    Layer(1, 32, 32, (11, 41), 7, 2, 3, 1, 32): 1,
    Layer(3, 48, 48, (5, 4), 5, 1, 2, 1, 48): 1,
    Layer(1, 32, 32, (4, 7, 19), 3, 1, 1, 1, 32): 1,
    Layer(1, 32, 32, (3, 16), 3, 1, (4, 1), 1, 32): 1,
    Layer(1, 512, 512, (5, 18), 3, 1, 2, 2, 512): 2,  # pixels that clash in the cache are copied
}
LAYERS = [*TRANSPOSED, *BORDERED, *PADDED, *JOINING, *DEPTHWISE]


@pytest.fixture
def forced(layer, instruction_set):
    ways = {
        "group vectors": DEPTHWISE,
        "joined rows": JOINING,
        "channel vectors": PADDED,
        "scatter": TRANSPOSED + BORDERED,
    }
    with forcing(next(way for way, layers in ways.items() if layer in layers)):
        yield


def choice_of(layer, dtype, kind=""):
    spec = ConvSpec(len(layer.size), algorithm="direct", transposed=layer.transposed, **layer.options)
    plan = plan_convolution(spec, layer.input_shape, None, np.dtype(dtype), layer.weight_shape, np.dtype(dtype))
    (step,) = plan.route(kind).kernels
    return step.choice


@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_the_intended_kernel_is_reached(layer, forced):
    choice = choice_of(layer, np.float32, "transposed" if layer in BORDERED else "")
    if layer in DEPTHWISE:
        assert (choice.detail, choice.spacing) == ("group vectors", DEPTHWISE[layer])
    elif layer in JOINING:
        assert choice.joins_rows
    elif layer in PADDED:
        assert choice.detail == "channel vectors"
    else:
        assert choice.detail == "scatter"
        assert layer != IN_SEVERAL_PRODUCTS or choice.source_box[2] < layer.output_shape[2]


@pytest.mark.sanitized
@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_values_and_gradients(layer, forced):
    check_layer(layer, "direct", [*VARIANTS, *((np.float32, layout) for layout in LAYOUTS[2:])])


@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_packed_weights_with_a_residual_and_an_activation(layer, forced):
    arrays, expected = solved(layer)
    for dtype, order in VARIANTS:
        input, weight, bias, residual = arrange_all(arrays, order, dtype)
        options = {"transposed": layer.transposed, "activation": "leaky_relu", "algorithm": "direct"}
        output = fc.Convolution(weight, bias, **layer.options, **options)(input, residual=residual)
        assert_accurate(output, reference.activate(expected[0] + arrays[3], "leaky_relu"), f"{dtype} {order}")


@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_a_nan_reaches_only_its_windows(layer, forced):
    arrays = layer.draw()
    for array in (arrays[0], arrays[3]):
        array.flat[[0, array.size // 3, -1]] = np.nan
    expected = layer.expected_results(*arrays)
    for dtype, order in VARIANTS[:2]:
        results = layer.results(*arrange_all(arrays, order, dtype), algorithm="direct")
        for result, values in zip(results[:2], expected[:2], strict=True):
            assert np.array_equal(np.isnan(result), np.isnan(values)), order


@pytest.mark.parametrize(
    ("layer", "way"),
    [
        (Layer(20, 130, 17, (4, 4), 4, 2, 1, output_padding=0), "scatter"),
        (Layer(9, 19, 70, (5, 7), 3, 1, 1, padding_mode="reflect"), "scatter"),
        (Layer(5, 40, 64, (5, 6), 3, 1, 1), "channel vectors"),
        (Layer(1, 32, 32, (31, 150), 3, 1, 4, 4, 32), "group vectors"),
        (Layer(1, 32, 32, (900,), 31, 1, 200, 3, 32), "group vectors"),
        (Layer(1, 32, 32, (5, 21, 40), 3, 1, 1, 1, 32), "group vectors"),
    ],
    ids=str,
)
def test_the_same_bits_on_any_number_of_threads_and_with_any_cache(layer, way, instruction_set):
    """An infinite weight shows whether the same taps on the padding are left out."""
    arrays = layer.draw()
    arrays[1].flat[0] = np.inf
    for dtype, order in VARIANTS[:3]:
        arranged, found = arrange_all(arrays, order, dtype), set()
        for count, kilobytes in [(1, 1024), (2, 1024), (3, 256), (7, 1024), (64, 1024), (1, 16)]:
            with fc.threads(count), forcing(way), pretending(cache_bytes=kilobytes << 10):
                results = layer.results(*arranged, algorithm="direct")
            found.add(tuple(np.where(np.isnan(result), np.nan, result).tobytes() for result in results))
        assert len(found) == 1, f"{dtype} {order}"


@pytest.mark.parametrize("stride", [1, 2, 3, 4])
@pytest.mark.parametrize("channels", [2, 3, 4, 5, 9])
def test_few_channels_change_their_memory_order_exactly(channels, stride, instruction_set):
    random = np.random.default_rng(0)
    for width in (3, 7, 19, 70):
        values = random.standard_normal((2, channels, 9, width))
        for dtype in DTYPES:
            weight, expected = np.eye(channels, dtype=dtype)[..., None, None], values[..., ::stride, ::stride]
            for source in LAYOUTS:
                for target in LAYOUTS[:2]:
                    out = arrange(expected * np.nan, target, dtype)
                    fc.conv2d(arrange(values, source, dtype), weight, stride=stride, out=out)
                    assert np.array_equal(out, expected.astype(dtype)), f"{width} {dtype} {source} to {target}"

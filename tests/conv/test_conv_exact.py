"""Under "auto", whole numbers and sums of zeros come out as exactly as from direct sums."""

import contextlib
import dataclasses

import numpy as np
import pytest
from harness import DTYPES, LAYOUTS, VARIANTS, Layer, arrange_all, assert_accurate, forcing

import fastconv as fc

pytestmark = pytest.mark.filterwarnings("error")

IMAGE = Layer(2, 32, 32, (20, 23), 3, padding=1)
SIGNAL = Layer(1, 2, 2, (12000,), 2400, padding="same")
WINOGRAD = [
    IMAGE,
    Layer(2, 48, 40, (20, 23), 3, padding=2, dilation=2, padding_mode="reflect"),
    Layer(2, 64, 64, (17, 19), 3, padding=1, groups=2),
    Layer(3, 64, 64, (150,), 5),
    Layer(1, 32, 32, (8, 8, 12), 3, padding=1),
    Layer(2, 48, 48, (12, 12), 6, 2, 2, output_padding=0),
]
FFT = [
    SIGNAL,
    Layer(1, 2, 2, (9000,), 3000, groups=2, output_padding=0),
    Layer(1, 1, 2, (130, 150), 61, padding="same", padding_mode="circular"),
]
every_layer = pytest.mark.parametrize("layer", WINOGRAD + FFT, ids=str)


@pytest.fixture(autouse=True)
def transforming(request):
    """Have "auto" take the algorithm whose guard a test is about."""
    layer = getattr(request.node, "callspec", None) and request.node.callspec.params.get("layer")
    if "instruction_set" in request.fixturenames:
        request.getfixturevalue("instruction_set")
    with forcing("winograd" if layer in WINOGRAD else "fft") if layer in WINOGRAD + FFT else contextlib.nullcontext():
        yield


def whole_numbers(layer, largest=9):
    random = np.random.default_rng(0)
    return [random.integers(-largest, largest + 1, array.shape).astype(float) for array in layer.draw()]


def convolution(layer, weight, bias=None):
    return fc.Convolution(weight, bias, transposed=layer.transposed, **layer.options)


def assert_equal(actual, expected):
    for result, values in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(result, values.astype(result.dtype))


@every_layer
def test_whole_numbers_and_their_gradients(layer, instruction_set):
    arrays = whole_numbers(layer)
    algorithm = convolution(layer, arrays[1].astype(np.float32)).explain(layer.input_shape).algorithm
    assert algorithm == ("winograd" if layer in WINOGRAD else "fft")
    expected = layer.expected_results(*arrays)
    for dtype, order in VARIANTS:
        assert_equal(layer.results(*arrange_all(arrays, order, dtype)), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("layer", [IMAGE, SIGNAL], ids=str)
def test_one_fraction_at_the_very_end_is_not_rounded_away(layer, layout, instruction_set):
    arrays = whole_numbers(layer)
    arrays[0].flat[-1] = 0.3
    layer.assert_results(layer.results(*arrange_all(arrays, layout, np.float64)), layer.expected_results(*arrays))


@pytest.mark.parametrize("layer", [IMAGE, SIGNAL], ids=str)
def test_binary_fractions_and_any_bias(layer, instruction_set):
    input, weight, _, grad_output = whole_numbers(layer)
    arrays = arrange_all((input / 2, weight / 256, layer.draw()[2], grad_output / 4), "channels_first", np.float32)
    assert_equal(layer.results(*arrays), layer.expected_results(*(array.astype(float) for array in arrays)))


@pytest.mark.parametrize(("dtype", "largest"), [(np.float32, 2**11), (np.float64, 2**22), (np.float64, 2**40)])
@pytest.mark.parametrize("layer", [IMAGE, SIGNAL], ids=str)
def test_large_whole_numbers(layer, dtype, largest, instruction_set):
    input, weight = whole_numbers(layer, largest)[0], whole_numbers(layer, 2)[1]
    assert_equal([layer.forward(input.astype(dtype), weight.astype(dtype))], [layer.expected_output(input, weight)])


@pytest.mark.parametrize("layer", [IMAGE, SIGNAL], ids=str)
def test_whole_numbers_beside_a_nan(layer, instruction_set):
    input, weight, *_ = arrange_all(whole_numbers(layer), "channels_first", np.float32)
    input.flat[200] = np.nan
    assert_equal([layer.forward(input, weight)], [layer.expected_output(input, weight)])


@pytest.mark.parametrize("layer", [IMAGE, SIGNAL], ids=str)
def test_repeated_calls_look_at_the_values_anew(layer, instruction_set):
    whole, ordinary = (
        arrange_all(arrays, "channels_last", np.float32) for arrays in (whole_numbers(layer), layer.draw())
    )
    expected, conv = layer.expected_results(*whole), convolution(layer, *whole[1:3])
    first, mixed = layer.results(*ordinary), conv(ordinary[0])
    source, out = np.empty_like(whole[0]), np.empty_like(mixed)
    bound = conv.bind(source, out)
    for _ in range(2):
        source[...] = whole[0]
        assert_equal([*layer.results(*whole), conv(source), bound()], [*expected, expected[0], expected[0]])
        source[...] = ordinary[0]
        assert_equal([*layer.results(*ordinary), conv(source), bound()], [*first, mixed, mixed])


@pytest.mark.parametrize("layer", [IMAGE, SIGNAL], ids=str)
def test_integer_dtypes(layer, instruction_set, monkeypatch):
    monkeypatch.setattr("fastconv._core.slabs.SLAB_BYTES", 1 << 16)
    arrays = whole_numbers(layer)
    assert_equal(layer.results(*(array.astype(np.int8) for array in arrays)), layer.expected_results(*arrays))


@pytest.mark.parametrize("layer", [IMAGE, SIGNAL], ids=str)
def test_dask_arrays(layer, instruction_set):
    dask_array = pytest.importorskip("dask.array")
    input, weight, *_ = arrange_all(whole_numbers(layer), "channels_first", np.float32)
    chunked = dask_array.from_array(input, (*input.shape[:-1], input.shape[-1] // 2 + 1))
    assert_equal([layer.forward(chunked, weight).compute()], [layer.expected_output(input, weight)])


def test_pytorch_tensors(instruction_set):
    torch = pytest.importorskip("torch")
    from fastconv.torch import conv2d

    layer = dataclasses.replace(IMAGE, batch=4, size=(40, 40))
    arrays = whole_numbers(layer)
    *leaves, grad_output = (torch.tensor(array, dtype=torch.float32, requires_grad=True) for array in arrays)
    output = conv2d(*leaves, padding=1)
    results = (output, *torch.autograd.grad(output, leaves, grad_output))
    assert_equal([result.detach().numpy() for result in results], layer.expected_results(*arrays))


@pytest.mark.parametrize("weights", ["positive", "with holes", "within channels"])
@pytest.mark.parametrize("layer", [IMAGE, WINOGRAD[3], SIGNAL], ids=str)
def test_a_mask_reaches_exactly_as_far_as_its_weights(layer, weights, instruction_set):
    random = np.random.default_rng(0)
    weight = random.uniform(0.1, 1, layer.weight_shape)
    if weights == "with holes":
        weight *= random.random(weight.shape) < 0.05
    elif weights == "within channels":
        weight *= np.eye(layer.channels).reshape(*weight.shape[:2], *[1] * len(layer.size))
    mask = random.random(layer.input_shape) < (1 if weights == "positive" else 3) / weight[0].size
    reached = layer.expected_output(mask.astype(float), weight) > 0
    assert reached.any() and not reached.all()
    for dtype in DTYPES:
        np.testing.assert_array_equal(np.sign(layer.forward(mask, weight.astype(dtype))), reached)
        assert (layer.forward(mask, weight.astype(dtype), np.full(layer.filters, 0.1))[~reached] == dtype(0.1)).all()


def check_zeros_of_weight_gradient(layer, input, grad_output):
    arrays = (input, *layer.draw()[1:3], grad_output)
    expected = layer.expected_results(*arrays)[2]
    assert (expected == 0).any() and expected.any()
    for dtype, order in VARIANTS:
        input, weight, _, grad_output = arrange_all(arrays, order, dtype)
        gradients = []
        for threads in (1, 5):
            with fc.threads(threads):
                gradients.append(layer.backward(grad_output, input, weight, needs="weight").weight)
        np.testing.assert_array_equal(*gradients)
        assert_accurate(gradients[0], expected)
        assert not gradients[0][expected == 0].any()


def test_one_hot_text_with_a_maximum_over_time(instruction_set):
    layer, random = Layer(32, 64, 128, (100,), 5), np.random.default_rng(0)
    text = np.eye(64)[random.integers(0, 64, (32, 100))].swapaxes(1, 2)
    features = layer.expected_output(text, layer.draw()[1])
    grad_output = fc.adaptive_max_pool1d_backward(random.standard_normal((32, 128, 1)), features, 1)
    check_zeros_of_weight_gradient(layer, text, grad_output)


@every_layer
def test_weight_gradients_of_sparse_data(layer, instruction_set):
    input, _, _, grad_output = layer.draw()
    random, share = np.random.default_rng(1), (grad_output[:, 0].size) ** -0.5
    check_zeros_of_weight_gradient(
        layer, *(array * (random.random(array.shape) < share) for array in (input, grad_output))
    )


def test_weight_gradients_of_dense_data_that_never_meets(instruction_set):
    input, _, _, grad_output = IMAGE.draw()
    input[:, 0] = grad_output[:, 0] = 0
    input[:, 1:4, :-1] = 0
    input[:, 4:8, ::2] = grad_output[:, 4:8, ::2] = 0
    check_zeros_of_weight_gradient(IMAGE, input, grad_output)


@pytest.mark.parametrize("data", ["rectified", "pooled", "bordered", "dying", "whole input", "whole gradient"])
def test_ordinary_training_keeps_the_fast_algorithm(data, instruction_set):
    """A weight gradient that fell back would have the bits of direct sums."""
    layer, random = Layer(8, 32, 32, (28, 28), 3, padding=1), np.random.default_rng(1)
    input, weight, bias, grad_output = layer.draw()
    input = np.maximum(input - (np.linspace(0, 4, 32)[:, None, None] if data == "dying" else 0), 0)
    if data != "rectified":
        grad_output *= random.random(grad_output.shape) < 0.12
    if data == "bordered":
        input = np.pad(input[..., 5:-5, 5:-5], [(0, 0), (0, 0), (5, 5), (5, 5)])
    input = np.rint(50 * input) if data == "whole input" else input
    grad_output = np.ones_like(grad_output) if data == "whole gradient" else grad_output
    arrays = arrange_all((input, weight, bias, grad_output), "channels_last", np.float32)
    results = layer.results(*arrays)
    assert_equal(results, layer.results(*arrays, algorithm="winograd"))
    assert not np.array_equal(results[2], layer.results(*arrays, algorithm="direct")[2])


@pytest.mark.kernel
@pytest.mark.parametrize("channels_last", [False, True])
def test_very_sparse_data_goes_to_direct_sums_whole(channels_last, instruction_set):
    random = np.random.default_rng(0)
    shape, weight = (4, 32, 60, 60), random.standard_normal((32, 32, 3, 3), np.float32)
    stars, gradient = random.random((2, *shape), np.float32) * (random.random((2, *shape)) < 1e-3)
    # By itself, the guard would accept the tiles of this corner.
    stars[0, :, :12, :20] = random.standard_normal((32, 12, 20))
    if channels_last:
        stars = np.moveaxis(np.moveaxis(stars, 1, -1).copy(), -1, 1)
    direct, tiled = (fc.conv2d(stars, weight, padding=1, algorithm=name) for name in ("direct", "winograd"))
    assert not np.array_equal(tiled, direct)
    expected = fc.conv2d_backward(gradient, stars, weight, padding=1, algorithm="direct")
    for count in (1, 3):
        with forcing("winograd"), fc.threads(count):
            assert np.array_equal(fc.conv2d(stars, weight, padding=1), direct)
            for found, exact in zip(fc.conv2d_backward(gradient, stars, weight, padding=1), expected, strict=True):
                np.testing.assert_allclose(found, exact, 0, 1e-5 * np.abs(exact).max())

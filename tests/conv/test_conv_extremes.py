"""Arguments far outside the usual, which must cost no more than the job needs."""

import numpy as np
import pytest

import fastconv as fc


def ones(*shape):
    return np.ones(shape, np.float32)


def test_padding_under_infinite_depthwise_weights_is_the_same_on_any_threads():
    weight = ones(128, 1, 7)
    weight[..., 0] = np.inf
    results = set()
    for count in (1, 2, 3, 5):
        with fc.threads(count):
            output = fc.conv1d(ones(1, 500, 128), weight, padding=40, groups=128, data_format="channels_last")
        results.add(output.tobytes())
    assert len(results) == 1


def test_a_huge_dilation_in_a_transposed_convolution():
    output = fc.conv_transpose2d(ones(1, 8, 32, 32), ones(8, 8, 3, 3), stride=3, dilation=10**5, padding=10**5)
    expected = np.zeros((1, 8, 94, 94))
    expected[..., ::3, ::3] = 8  # only the middle tap lands inside
    np.testing.assert_array_equal(output, expected)


@pytest.mark.parametrize("mode", ["reflect", "symmetric", "circular"])
def test_a_huge_dilation_under_a_repeating_border(mode):
    random = np.random.default_rng(0)
    input, gradient = random.standard_normal((2, 1, 2, 9, 10))
    weight, window = random.standard_normal((2, 2, 3, 3)), (1, 10**6 + 1, 10**6 + 1)
    output = fc.conv2d(input, weight, None, *window, padding_mode=mode)
    back = fc.conv2d_backward(gradient, input, weight, *window, padding_mode=mode, needs=["input"]).input
    assert np.vdot(input, back) == pytest.approx(np.vdot(output, gradient))


def test_a_huge_dilation_on_another_dtype():
    signal = np.arange(2_000_000).astype(np.uint8)[None]
    output = fc.conv1d(signal, ones(1, 1, 3), None, 1, 10**8, 10**8, padding_mode="circular")
    np.testing.assert_array_equal(output, 3.0 * signal)


def test_a_residual_into_a_narrow_part_of_a_wide_array():
    out = np.zeros((1, 4, 64, 64), np.float32)
    fc.Convolution(ones(4, 1, 1, 1))(ones(1, 1, 64, 8), out[..., :8], residual=ones(1, 4, 64, 8))
    assert (out[..., :8] == 2).all() and not out[..., 8:].any()


def test_a_pool_gradient_of_many_terms():
    gradient = np.random.default_rng(0).random((1, 2, 512, 512), np.float32)
    result = fc.adaptive_avg_pool2d_backward(gradient, ones(1, 2, 1, 1), 512)
    assert result.dtype == np.float32
    np.testing.assert_allclose(result.ravel(), gradient.sum((0, 2, 3), np.float64), rtol=1e-6)


def test_an_average_over_more_elements_than_an_integer_counts():
    assert fc.avg_pool3d(ones(1, 1, 2, 2, 2), 2**22, 2**22, 2**21 - 1).item() == pytest.approx(
        8 / 2**66, rel=1e-6, abs=0
    )


def test_a_bound_call_takes_no_arguments_and_no_masks():
    convolution, input, out = fc.Convolution(ones(1, 1, 1)), ones(1, 1, 4), ones(1, 1, 4)
    with pytest.raises(TypeError):
        convolution.bind(input, out)(input)
    with pytest.raises(TypeError, match="mask"):
        convolution.bind(np.ma.masked_equal(input, 1), out)
    with pytest.raises(TypeError, match="mask"):
        convolution(list(np.ma.masked_equal(input, 1)))

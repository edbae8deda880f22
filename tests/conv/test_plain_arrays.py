"""Arrays without channels, as a textbook has them, and `softmax` and `one_hot`."""

import numpy as np
import pytest

import fastconv as fc

signal, special = pytest.importorskip("scipy.signal"), pytest.importorskip("scipy.special")
RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("data_format", ["channels_first", "channels_last"])
def test_a_convolution_and_its_gradients(rank, data_format):
    forward, backward = getattr(fc, f"conv{rank}d"), getattr(fc, f"conv{rank}d_backward")
    every_other, options = (slice(None, None, 2),) * rank, {"stride": 2, "padding": 1, "data_format": data_format}
    for _ in range(3):  # the later calls are replayed
        image, kernel = RANDOM.normal(size=(9, 7, 6)[:rank]).T, RANDOM.normal(size=(3, 2, 4)[:rank])
        padded, bias = np.pad(image, 1), RANDOM.normal(size=())
        dense = signal.correlate(padded, kernel, "valid")
        np.testing.assert_allclose(forward(image, kernel, bias, **options), dense[every_other] + bias, atol=1e-12)
        spread = np.zeros_like(dense)
        spread[every_other] = gradient = RANDOM.normal(size=dense[every_other].shape)
        found = backward(gradient, image, kernel, **options)
        expected = signal.convolve(spread, kernel)[(slice(1, -1),) * rank]
        np.testing.assert_allclose(found.input, expected, atol=1e-12, strict=True)
        np.testing.assert_allclose(found.weight, signal.correlate(padded, spread, "valid"), atol=1e-12, strict=True)
        np.testing.assert_allclose(found.bias, [gradient.sum()], atol=1e-12)


@pytest.mark.parametrize("algorithm", ["direct", "im2col", "winograd", "fft"])
def test_a_photo_with_each_algorithm(algorithm):
    photo, kernel = RANDOM.integers(256, size=(40, 50), dtype=np.uint8), RANDOM.normal(size=(3, 3)).astype("f4")
    out = np.empty((40, 50), np.float32)
    assert fc.conv2d(photo, kernel, 2, padding="same", padding_mode="symmetric", algorithm=algorithm, out=out) is out
    np.testing.assert_allclose(out, signal.correlate2d(photo, kernel, "same", "symm") + 2, atol=0.01)


def test_a_transposed_convolution():
    image, kernel = RANDOM.normal(size=(3, 4)), RANDOM.normal(size=(2, 2))
    np.testing.assert_allclose(fc.conv_transpose2d(image, kernel, stride=2), np.kron(image, kernel), strict=True)
    found = fc.conv_transpose2d_backward(np.ones((6, 8)), image, kernel, stride=2)
    np.testing.assert_allclose(found.input, np.full((3, 4), kernel.sum()), strict=True)
    np.testing.assert_allclose(found.weight, np.full((2, 2), image.sum()), strict=True)


def test_a_dask_array():
    lazy = pytest.importorskip("dask.array").from_array(image := RANDOM.normal(size=(20, 30)), 10)
    kernel = RANDOM.normal(size=(3, 3))
    expected = signal.correlate2d(image, kernel, "same") + 1
    np.testing.assert_allclose(fc.conv2d(lazy, kernel, 1, padding=1).compute(), expected, atol=1e-12, strict=True)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_pools_and_their_gradients(dtype):
    for _ in range(3):
        image, gradient = RANDOM.permutation(24).reshape(4, 6).astype(dtype), RANDOM.random((2, 3), np.float32)
        windows, spread = image.reshape(2, 2, 3, 2), gradient.repeat(2, 0).repeat(2, 1)
        largest, indices = fc.max_pool2d(image, 2, return_indices=True)
        for found in (largest, image.flat[indices], fc.adaptive_max_pool2d(image, (2, 3))):
            np.testing.assert_array_equal(found, windows.max((1, 3)), strict=True)
        np.testing.assert_array_equal(fc.avg_pool2d(image, 2), windows.mean((1, 3), np.float32), strict=True)
        np.testing.assert_array_equal(fc.avg_pool2d_backward(gradient, image, 2), spread / 4, strict=True)
        for given in (None, indices):
            found = fc.max_pool2d_backward(gradient, image, 2, indices=given)
            np.testing.assert_array_equal(found, spread * np.isin(image, largest), strict=True)
    assert fc.max_pool1d([1, 3, 2, 5, 4], 3, 2, 1).tolist() == [3, 5, 5]


def test_shapes_and_mixed_arguments():
    assert fc.conv_output_shape((7, 9), (3, 3), stride=2, padding=1) == (4, 5)
    assert fc.pool_output_shape((4, 6), 2) == (2, 3)
    with pytest.raises(ValueError, match=r"both have channels, or neither; input\[None\]"):
        fc.conv2d(np.ones((5, 5)), np.ones((2, 1, 3, 3)))
    with pytest.raises(ValueError, match=r"both have channels, or neither; weight\[None, None\]"):
        fc.conv2d(np.ones((1, 5, 5)), np.ones((3, 3)))


@pytest.mark.parametrize("dtype", [np.int16, np.float32, ">f8"])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_softmax(dtype, axis):
    scores = (RANDOM.normal(size=(5, 40, 70)) * 5 + 2000).astype(dtype)
    for view in (scores, scores.T, scores[::-1, ::2, :1], np.broadcast_to(scores[:1], scores.shape)):
        found = fc.softmax(view, axis)
        assert found.dtype == np.result_type(view, np.float32)
        np.testing.assert_allclose(found, special.softmax(view.astype(float), axis), rtol=1e-5)


def test_softmax_at_its_edges():
    assert fc.softmax([0, -np.inf]).tolist() == [1, 0]
    assert fc.softmax(np.ones((0, 3))).shape == (0, 3)
    with pytest.raises(ValueError, match="axis 2 is out of bounds"):
        fc.softmax([[1.0]], 2)


@pytest.mark.kernel
@pytest.mark.sanitized
@pytest.mark.parametrize("label_dtype", ["int32", "int64", ">i4"])
@pytest.mark.parametrize("dtype", ["bool", "float16", "float32", "float64"])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_one_hot_of_many_labels(axis, dtype, label_dtype):
    labels = np.random.default_rng(0).integers(21, size=(41, 301)).astype(label_dtype)
    for view in (labels, labels.T, labels[::-2]):
        expected = np.moveaxis(np.eye(21, dtype=dtype)[view], -1, axis)
        np.testing.assert_array_equal(fc.one_hot(view, 21, axis=axis, dtype=dtype), expected, strict=True)
    for label, message in [(21, "label 21 is not one of the 21"), (-1, "from 0, got -1")]:
        labels[-1, -1] = label
        with pytest.raises(ValueError, match=message):
            fc.one_hot(labels, 21, axis=axis, dtype=dtype)


def test_one_hot():
    masks = RANDOM.integers(256, size=(2, 30, 40), dtype=np.uint8)
    masks[0, 0, 0] = 255
    np.testing.assert_array_equal(fc.one_hot(masks), np.eye(256, dtype="f4")[masks], strict=True)
    np.testing.assert_array_equal(fc.one_hot(masks, 300, axis=1), np.moveaxis(np.eye(300)[masks], -1, 1))
    assert fc.one_hot(1.0, 3).tolist() == [0, 1, 0]
    assert fc.one_hot([True, False]).tolist() == [[0, 1], [1, 0]]
    assert fc.one_hot([], 3).shape == (0, 3)
    for labels, message in [([-1], "got -1"), ([0.5], "got 0.5"), ([np.inf], "got inf"), ([3], "label 3 is not")]:
        with pytest.raises(ValueError, match=message):
            fc.one_hot(labels, 3)

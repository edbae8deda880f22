"""Inputs that other libraries got wrong, with values worked out by hand."""

import numpy as np
import pytest
from harness import VARIANTS, arrange, assert_accurate

import fastconv as fc

pytestmark = pytest.mark.kernel


@pytest.fixture(params=VARIANTS, ids=lambda variant: f"{np.dtype(variant[0])}-{variant[1]}")
def repeated(request, instruction_set):
    """Make one sample of 19 equal channels: more than a vector, with a tail."""
    dtype, order = request.param
    return lambda values: arrange(np.broadcast_to(values, (1, 19, *np.shape(values))), order, dtype)


def test_average_in_a_corner(repeated):
    ones = repeated(np.ones((3, 3)))
    assert_accurate(fc.avg_pool2d(ones, 3, 1, 1), repeated([[4, 6, 4], [6, 9, 6], [4, 6, 4]]).astype(float) / 9)
    assert_accurate(fc.avg_pool2d(ones, 3, 1, 1, count_include_pad=False), ones)


def test_nan_wins_in_every_channel(repeated):
    assert np.isnan(fc.max_pool1d(repeated([1, np.nan, 3, 2]), 4)).all()
    assert np.isnan(fc.max_pool2d(repeated([[1, np.nan], [3, 2]]), 2)).all()
    assert np.isnan(fc.adaptive_max_pool1d(repeated([1, np.nan, 3, 2]), 1)).all()


def test_a_window_of_minus_infinity_has_an_index(repeated):
    input = repeated([-np.inf] * 4)
    output, indices = fc.max_pool1d(input, 2, return_indices=True)
    assert np.array_equal(output, repeated([-np.inf] * 2)) and np.array_equal(indices, repeated([0, 2]))
    assert np.array_equal(fc.max_pool1d_backward(repeated([1, 1]), input, 2), repeated([1, 0, 1, 0]))
    assert np.array_equal(fc.max_pool1d(input, 2, padding=1, return_indices=True)[1], repeated([0, 1, 3]))


def test_the_first_of_equal_values_gets_the_gradient(repeated):
    assert np.array_equal(fc.max_pool1d_backward(repeated([1]), repeated([1, 2, 2, 2]), 4), repeated([0, 1, 0, 0]))


def test_gradients_of_overlapping_windows_add_up(repeated):
    assert np.array_equal(fc.max_pool1d_backward(repeated([1, 1]), repeated([1, 9, 1]), 2, 1), repeated([0, 2, 0]))


def test_a_window_of_padding_alone_is_refused(repeated):
    with pytest.raises(ValueError, match="padding"):
        fc.max_pool1d(repeated([5]), 2, 1, 1, 2, return_indices=True)
    with pytest.raises(ValueError, match="padding"):
        fc.max_pool1d_backward(repeated([1]), repeated([5]), 2, 1, 1, 2)


def test_ceil_mode_starts_no_window_in_the_last_padding(repeated):
    assert np.array_equal(fc.max_pool1d(repeated([1, 2, 3]), 2, 2, 1, ceil_mode=True), repeated([1, 3]))
    assert_accurate(fc.avg_pool1d(repeated([2, 4, 7]), 2, ceil_mode=True), repeated([3, 7]))

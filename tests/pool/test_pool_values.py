"""Outputs, indices and gradients against the reference, for every instruction set, precision and memory order."""

import dataclasses

import numpy as np
import pytest
from harness import DTYPES, LAYOUTS, ORDERS, VARIANTS, arrange, assert_accurate, check_pool, has_order, poisoned, pool
from hypothesis import given, settings
from hypothesis import strategies as st
from pool_cases import KINDS, MID_SIZED
from pool_strategies import pools

import fastconv as fc

INTEGERS = ["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64", ">u2"]
every_kind = pytest.mark.parametrize("case", KINDS, ids=str)
every_max = pytest.mark.parametrize("case", [case for case in KINDS if case.is_max], ids=str)


@pytest.mark.parametrize("case", MID_SIZED, ids=str)
def test_mid_sized_calls(case, instruction_set):
    check_pool(case)


@pytest.mark.sanitized
@pytest.mark.kernel
@pytest.mark.parametrize("kind", ["max", "avg"])
@pytest.mark.parametrize(("kernel", "stride", "padding"), [(2, 2, 1), (3, 2, 1), (3, 1, 1), (3, 3, 1)])
def test_sizes_around_the_vector_widths(kind, kernel, stride, padding, instruction_set):
    for count in [*range(1, 36), 47, 48, 49, 63, 64, 65, 66, 127, 129]:
        check_pool(pool(kind, (1, count, 3, count), kernel, stride=stride, padding=padding))


@pytest.mark.sanitized
@settings(max_examples=200)
@given(case=pools(), dtype=st.sampled_from(DTYPES), layout=st.sampled_from(LAYOUTS))
def test_any_arguments(case, dtype, layout, instruction_set):
    check_pool(case, [(dtype, layout)])


@settings(max_examples=100)
@given(case=pools())
def test_adjoint_identity(case):
    input, grad_output = case.draw(1)
    expected = np.vdot(case.forward(input), grad_output)
    assert np.vdot(input, case.backward(grad_output, input)) == pytest.approx(expected, abs=1e-10)


@every_kind
def test_finite_differences(case):
    random = np.random.default_rng(0)
    _, grad_output = case.draw()
    input = random.permutation(np.prod(case.shape)).reshape(case.shape).astype(float)
    gradient = case.backward(grad_output, input)
    for _ in range(5):
        step = random.uniform(-0.4, 0.4, case.shape)  # Too short to change which element is the largest.
        change = np.vdot(case.forward(input + step) - case.forward(input), grad_output)
        assert np.vdot(gradient, step) == pytest.approx(change, abs=1e-8)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e36, 65535])
@every_kind
def test_an_outlier_changes_only_its_own_windows(case, value, instruction_set):
    clean_input, clean_upstream = case.draw()
    input, upstream = clean_input.copy(), clean_upstream.copy()
    for array in (input, upstream):
        array.flat[[0, array.size // 3, -1]] = value
    expected, _ = case.expected_output(input)
    expected_gradient = case.expected_gradient(upstream, case.expected_output(clean_input)[1])
    for dtype, order in VARIANTS:
        close = dict.fromkeys(("rtol", "atol"), 1e-5 if dtype is np.float32 else 1e-13)
        np.testing.assert_allclose(case.forward(arrange(input, order, dtype)), expected, **close)
        gradient = case.backward(arrange(upstream, order, dtype), arrange(clean_input, order, dtype))
        np.testing.assert_allclose(gradient, expected_gradient, **close)


@pytest.mark.kernel
@every_max
def test_indices_among_nan_and_infinities_follow_pytorch(case, instruction_set):
    """The last NaN of a window wins, and the first of any other equal values."""
    _, upstream = case.draw()
    input = np.random.default_rng(0).choice([np.nan, np.inf, 0.0, -np.inf], case.shape, p=[0.1, 0.05, 0.05, 0.8])
    expected, expected_indices = case.expected_output(input)
    for dtype, order in VARIANTS:
        arranged = arrange(input, order, dtype)
        output, indices = case.forward(arranged, return_indices=True)
        np.testing.assert_array_equal(case.forward(arranged), expected)
        np.testing.assert_array_equal(output, expected)
        np.testing.assert_array_equal(indices, expected_indices)
        gradient = case.backward(arrange(upstream, order, dtype), arranged)
        assert_accurate(gradient, case.expected_gradient(upstream, expected_indices))


@pytest.mark.parametrize("dtype", INTEGERS)
@every_kind
def test_integer_images(case, dtype, instruction_set):
    limits = np.iinfo(dtype)
    native = np.dtype(dtype).newbyteorder("=")
    random = np.random.default_rng(0)
    anywhere = random.integers(limits.min, limits.max, case.shape, native, endpoint=True)
    near = random.integers(0, 5, case.shape, native)
    # Neighbours near the limits are equal once rounded to floats, and zero padding would beat the lowest.
    for values in (anywhere, limits.max - near, limits.min + near):
        expected, expected_indices = case.expected_output(values)
        for order in ORDERS:
            input = arrange(values, order, dtype)
            output = case.forward(input)
            if case.is_max:
                assert output.dtype.newbyteorder("=") == native and np.array_equal(output, expected)
                assert np.array_equal(case.forward(input, return_indices=True)[1], expected_indices)
            else:
                assert output.dtype == np.result_type(native, np.float32)
                assert_accurate(output, expected)


@pytest.mark.parametrize("dtype", ["bool", "float16", "uint8", "int64"])
@every_max
def test_maxima_keep_any_dtype_and_have_float_gradients(case, dtype):
    values, upstream = case.draw()
    input = (values * 7).clip(0).astype(dtype)
    expected, indices = case.expected_output(input)
    np.testing.assert_array_equal(case.forward(input), expected, strict=True)
    assert_accurate(case.backward(upstream, input), case.expected_gradient(upstream, indices))


@pytest.mark.parametrize("shape", [(1, 2, 1100, 1000), (1, 2, 1_200_000), (1, 2, 100, 110, 100)], ids=str)
def test_the_average_of_a_million_elements_is_accurate(shape, instruction_set):
    values = np.random.default_rng(0).random(shape) + 1
    expected = values.mean(tuple(range(2, len(shape))), keepdims=True)
    for dtype, order in VARIANTS:
        for case in (pool("adaptive_avg", shape, 1), pool("avg", shape, shape[2:])):
            assert_accurate(case.forward(arrange(values, order, dtype)), expected, f"{case} {dtype} {order}")


@pytest.mark.parametrize("order", ORDERS)
def test_indices_are_exact_beyond_what_float32_counts(order):
    input = arrange(np.zeros((1, 2, 4100, 4100), np.float32), order)
    input[0, :, -1, -1] = 1
    for case in (pool("adaptive_max", input.shape, 1), pool("max", input.shape, 100)):
        assert case.forward(input, return_indices=True)[1][0, :, -1, -1].tolist() == [4100 * 4100 - 1] * 2


@every_kind
def test_every_array_may_have_strides_of_its_own(case, instruction_set):
    values, upstream = case.draw()
    expected, indices = case.expected_output(values)
    expected_gradient = case.expected_gradient(upstream, indices)
    for first in LAYOUTS:
        input = arrange(values, first, np.float32)
        for second in LAYOUTS:
            out = poisoned(expected.shape, second, np.float32)
            assert_accurate(case.forward(input, out=out), expected, f"{first} {second}")
            if second in ("sliced", "cropped"):
                assert np.count_nonzero(~np.isnan(out.base)) == out.size, "a gap in `out` was written"
            for options in [{}, {"indices": arrange(indices, first, np.int32)}] if case.is_max else [{}]:
                gradient = case.backward(arrange(upstream, second, np.float32), input, **options)
                assert_accurate(gradient, expected_gradient, f"{first} {second} {list(options)}")


@pytest.mark.parametrize("batched", [True, False])
@pytest.mark.parametrize("data_format", ORDERS)
@pytest.mark.parametrize("order", ORDERS)
@every_kind
def test_data_format_and_unbatched_input(case, order, data_format, batched):
    def as_given(array):
        array = np.moveaxis(array, 1, -1) if data_format == "channels_last" else array
        return array if batched else array[0]

    values, upstream = case.draw()
    expected, indices = case.expected_output(values)
    input, grad_output = as_given(arrange(values, order)), as_given(arrange(upstream, order))
    assert_accurate(case.forward(input, data_format=data_format), as_given(expected))
    options = {"data_format": data_format}
    if case.is_max:
        _, options["indices"] = case.forward(input, return_indices=True, data_format=data_format)
        np.testing.assert_array_equal(options["indices"], as_given(indices))
    assert_accurate(case.backward(grad_output, input, **options), as_given(case.expected_gradient(upstream, indices)))
    if "kernel_size" in case.options:
        window = {name: value for name, value in case.options.items() if name != "count_include_pad"}
        window["kernel_size"] = (window["kernel_size"],) * (len(case.shape) - 2)
        assert fc.pool_output_shape(input.shape, **window, data_format=data_format) == grad_output.shape


@pytest.mark.parametrize("order", ORDERS)
@every_kind
def test_results_keep_the_memory_order_and_arguments_are_only_read(case, order):
    input, grad_output = (arrange(array, order) for array in case.draw())
    input.flags.writeable = grad_output.flags.writeable = False
    assert has_order(case.forward(input), order) and has_order(case.backward(grad_output, input), order)
    assert all(map(np.array_equal, (input, grad_output), case.draw()))


@pytest.mark.parametrize("order", ORDERS)
@every_kind
def test_out_may_overlap_the_input(case, order):
    values, _ = case.draw()
    expected, _ = case.expected_output(values)
    input = arrange(values, order)
    out = input[tuple(slice(-size, None) for size in expected.shape)][::-1]
    assert case.forward(input, out=out) is out
    assert_accurate(out, expected)


@every_kind
def test_empty_batch(case):
    check_pool(dataclasses.replace(case, shape=(0, *case.shape[1:])))

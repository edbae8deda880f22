"""What may come in as an array, what comes out, and `out`."""

import dataclasses
import itertools

import numpy as np
import pytest
from conv_layers import KINDS
from harness import (
    ALGORITHMS,
    LAYOUTS,
    ORDERS,
    Layer,
    arrange,
    arrange_all,
    assert_accurate,
    has_order,
    poisoned,
    solved,
)

import fastconv as fc

every_kind = pytest.mark.parametrize("layer", KINDS, ids=str)
every_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def read_only(array, _):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def unaligned(array, _):
    return np.frombuffer(bytearray(b"x" + array.tobytes()), array.dtype, offset=1).reshape(array.shape)


def memory_mapped(array, path):
    np.save(path, array)
    return np.load(path, mmap_mode="r")


def record_field(array, _):
    """Strides that are no multiple of the item size."""
    records = np.zeros(array.shape, [("value", array.dtype), ("flag", np.uint8)])
    records["value"] = array
    return records["value"]


CONTAINERS = {
    "read-only": read_only,
    "unaligned": unaligned,
    "memory-mapped": memory_mapped,
    "record field": record_field,
    "big-endian": lambda array, _: array.astype(array.dtype.newbyteorder(">")),
    "list": lambda array, _: array.tolist(),
    "memoryview": lambda array, _: memoryview(array),
    "DLPack": lambda array, _: OnlyDLPack(array),
    "nothing masked": lambda array, _: np.ma.array(array),
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("layer", [KINDS[0], KINDS[-1]], ids=str)
def test_anything_that_numpy_reads(layer, container, tmp_path):
    arrays, expected = solved(layer)
    wrapped = [CONTAINERS[container](array, tmp_path / f"{index}.npy") for index, array in enumerate(arrays)]
    results = layer.results(*wrapped)
    layer.assert_results(results, expected)
    assert all(type(result) is np.ndarray and result.dtype == np.float64 for result in results)


@every_algorithm
@every_kind
def test_every_array_may_have_strides_of_its_own(layer, algorithm, instruction_set):
    arrays, expected = solved(layer)
    for first, second in itertools.product(LAYOUTS, repeat=2):
        input, weight, bias, grad_output = map(arrange, arrays, (first, second, first, second), [np.float32] * 4)
        bias = np.repeat(bias[::-1], 2)[::-2]
        with layer.allowing_refusal(algorithm):
            out = poisoned(layer.output_shape, second, np.float32)
            layer.forward(input, weight, bias, algorithm=algorithm, out=out)
            gradients = layer.backward(grad_output, input, weight, algorithm=algorithm)
            layer.assert_results((out, *gradients), expected, f"{first} {second}")
            if second in ("sliced", "cropped"):
                assert np.count_nonzero(~np.isnan(out.base)) == out.size, "a gap in `out` was written"


@every_algorithm
@every_kind
def test_broadcast_axes(layer, algorithm):
    for axis in range(len(layer.input_shape)):
        arrays = [np.broadcast_to(array.take([0], axis % array.ndim), array.shape) for array in layer.draw()]
        with layer.allowing_refusal(algorithm):
            layer.assert_results(layer.results(*arrays, algorithm=algorithm), layer.expected_results(*arrays), axis)


@every_algorithm
@pytest.mark.parametrize("order", ORDERS)
@every_kind
def test_results_keep_the_memory_order_and_arguments_are_untouched(layer, order, algorithm):
    originals = solved(layer)[0]
    arrays = arrange_all(originals, order, np.float64)
    with layer.allowing_refusal(algorithm):
        output, grad_input, *_ = layer.results(*arrays, algorithm=algorithm)
        if layer.channels > 1:
            assert has_order(output, order) and has_order(grad_input, order)
        assert all(map(np.array_equal, arrays, originals))


@pytest.mark.parametrize("batched", [True, False])
@pytest.mark.parametrize("data_format", ORDERS)
@pytest.mark.parametrize("order", ORDERS)
@every_kind
def test_data_format_and_unbatched_input(layer, order, data_format, batched):
    def as_given(array):
        array = np.moveaxis(array, 1, -1) if data_format == "channels_last" else array
        return array if batched else array[0]

    layer = layer if batched else dataclasses.replace(layer, batch=1)
    arrays, (output, grad_input, *others) = solved(layer)
    input, weight, bias, grad_output = arrange_all(arrays, order, np.float64)
    results = layer.results(as_given(input), weight, bias, as_given(grad_output), data_format=data_format)
    layer.assert_results(results, (as_given(output), as_given(grad_input), *others))
    out = as_given(poisoned(output.shape, order, np.float64))
    assert layer.forward(as_given(input), weight, bias, data_format=data_format, out=out) is out
    assert_accurate(out, as_given(output))
    helper = getattr(fc, f"{layer.name}_output_shape")
    options = {name: value for name, value in layer.options.items() if name != "padding_mode"}
    assert helper(as_given(input).shape, weight.shape, **options, data_format=data_format) == out.shape


@pytest.mark.parametrize("weight_dtype", ["int8", "int64", "float16", "float32", "float64"])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "uint16", "int32", "uint64", "float16", ">f4", "float64"])
def test_the_working_precision_holds_input_and_weight(dtype, weight_dtype):
    layer = Layer(2, 3, 4, (6, 7), 3)
    input, weight, bias, grad_output = layer.draw()
    arrays = np.abs(input * 50).astype(dtype), (weight * 50).astype(weight_dtype), bias, np.float32(grad_output)
    results = layer.results(*arrays)
    assert {result.dtype for result in results} == {np.result_type(dtype, weight_dtype, np.float32)}
    layer.assert_results(results, layer.expected_results(*arrays))


def test_numpy_integers_lists_and_arrays_serve_as_sizes():
    layer = Layer(1, 4, 4, (9, 9), 3, (2, 1), ((1, 0), (2, 2)), 2, 2)
    (input, weight, bias, _), expected = solved(layer)
    for convert in (list, np.array):
        output = fc.conv2d(input, weight, bias, convert([2, 1]), convert([[1, 0], [2, 2]]), np.int8(2), np.int64(2))
        assert_accurate(output, expected[0])
    assert_accurate(fc.conv2d(input, weight, bias, (2, 1), ((1, 0), 2), 2, 2), expected[0])


@every_algorithm
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    "layer",
    [
        Layer(2, 24, 24, (31, 31), 3, padding=1),
        Layer(2, 80, 80, (13, 13), 1),
        Layer(2, 19, 19, (31, 31), 3, padding=1, groups=19),
        Layer(2, 9, 9, (31, 31), 3, padding=1, output_padding=0),
    ],
    ids=str,
)
def test_out_may_overlap_the_input(layer, order, algorithm):
    (values, weight, bias, _), (expected, *_) = solved(layer)
    for view in (lambda both: both[:2], lambda both: both[1:], lambda both: both[1::-1].mT):
        both = arrange(np.concatenate([values, values[:1]]), order)
        with layer.allowing_refusal(algorithm):
            out = view(both)
            assert layer.forward(both[:2], weight, bias, algorithm=algorithm, out=out) is out
            assert_accurate(out, expected)


@every_algorithm
@every_kind
def test_out_may_overlap_the_weight_and_the_bias(layer, algorithm):
    (input, weight, bias, _), (expected, *_) = solved(layer)
    memory = np.concatenate([bias, weight.ravel(), np.zeros(expected.size)])
    inside = memory[bias.size :][: weight.size].reshape(weight.shape), memory[: bias.size]
    with layer.allowing_refusal(algorithm):
        out = memory[: expected.size].reshape(expected.shape)
        assert_accurate(layer.forward(input, *inside, algorithm=algorithm, out=out), expected)

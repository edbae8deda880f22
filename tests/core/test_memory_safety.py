"""Nothing is touched outside an array, and every offset and size is 64-bit."""

import ctypes
import itertools
import math
import mmap

import numpy as np
import pytest
from harness import ALGORITHMS, VARIANTS, Layer, arrange, assert_accurate, pool, solved
from isolation import MEGABYTE, linux_only, memory_cap, run_isolated

import fastconv as fc
from fastconv._core import runtime
from fastconv._core.borders import BORDERS

pytestmark = linux_only

LAYERS = [
    Layer(2, 17, 19, (11, 13), 3, padding=1),
    Layer(1, 33, 65, (5, 7), 3),
    Layer(1, 1, 1, (1, 1), 1),
    Layer(1, 1, 3, (9, 37), 3),
    Layer(1, 3, 1, (6, 15), 5, padding=2, padding_mode="reflect"),
    Layer(1, 3, 17, (13, 33), 7, 2),
    Layer(1, 3, 5, (7, 31), 3, 2, 1),
    Layer(1, 5, 7, (7, 50), 2, (1, 3)),
    Layer(1, 9, 7, (9, 17), 3, dilation=2),
    Layer(2, 19, 17, (5, 7), 1),
    Layer(1, 19, 17, (5, 33), 1, 2),
    Layer(1, 19, 19, (9, 21), 3, groups=19),
    Layer(1, 19, 19, (9, 35), 3, 2, 1, groups=19),
    Layer(1, 5, 15, (6, 9), 3, padding=1, groups=5),
    Layer(1, 12, 12, (7, 9), 3, padding=1, groups=3),
    Layer(1, 3, 5, (67,), 9),
    Layer(1, 1, 1, (1001,), 130),
    Layer(1, 3, 5, (4, 5, 7), 3, padding=1),
    Layer(1, 9, 5, (6, 7), 3, 2, 1, output_padding=1),
    Layer(1, 5, 1, (9,), 64, 16, output_padding=0),
]
POOLS = [
    pool(kind, (1, channels, 5, width), kernel, **options)
    for kind in ("max", "avg")
    for channels, width in [(1, 33), (3, 7), (19, 66)]
    for kernel, options in [(2, {}), (3, {"stride": 2}), (3, {"stride": 1, "padding": 1}), (3, {"ceil_mode": True})]
]
POOLS += [pool(kind, (1, 19, 5, 7), size) for kind in ("adaptive_max", "adaptive_avg") for size in (1, 3)]


def fenced(array, side):
    """A copy of a dense array, in the same order, whose first or last byte borders on a page that faults."""
    inner = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * mmap.PAGESIZE), np.uint8)
    for start in (0, mmap.PAGESIZE + inner):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), mmap.PAGESIZE, 0)
    offset = mmap.PAGESIZE + (inner - array.nbytes if side == "end" else 0)
    copy = np.ndarray(array.shape, array.dtype, memory, offset, array.strides)
    copy[...] = array
    return copy


def convolve_beside_protected_pages(instruction_set):
    runtime.use_instruction_set(instruction_set)
    for layer, side, (dtype, order) in itertools.product(LAYERS, ("start", "end"), VARIANTS):
        arrays, expected = solved(layer)
        *arrays, out = (fenced(arrange(array, order, dtype), side) for array in (*arrays, arrays[3]))
        input, weight, bias, grad_output = arrays
        for algorithm in ALGORITHMS:
            print(layer, side, dtype, order, algorithm, flush=True)
            with layer.allowing_refusal(algorithm):
                layer.forward(input, weight, bias, algorithm=algorithm, out=out)
                layer.assert_results((out, *layer.backward(grad_output, input, weight, algorithm=algorithm)), expected)


def pool_beside_protected_pages(instruction_set):
    runtime.use_instruction_set(instruction_set)
    for case, side, (dtype, order) in itertools.product(POOLS, ("start", "end"), VARIANTS):
        print(case, side, dtype, order, flush=True)
        values, upstream = case.draw()
        expected, indices = case.expected_output(values)
        input, grad_output, out = (fenced(arrange(array, order, dtype), side) for array in (values, upstream, upstream))
        assert_accurate(case.forward(input, out=out), expected)
        for options in [{}, {"indices": fenced(arrange(indices, order), side)}] if case.is_max else [{}]:
            assert_accurate(case.backward(grad_output, input, **options), case.expected_gradient(upstream, indices))
        if case.is_max:
            assert np.array_equal(case.forward(input, return_indices=True)[1], indices)
            image = fenced(arrange(values * 7 + 20, order, np.uint8 if dtype is np.float32 else np.uint16), side)
            expected, _ = case.expected_output(image)
            assert np.array_equal(case.forward(image, out=fenced(arrange(expected * 0, order), side)), expected)


def filter_beside_protected_pages(instruction_set):
    runtime.use_instruction_set(instruction_set)
    random = np.random.default_rng(0)
    kernels = ["blur", "sharpen", np.ones((11, 11)) / 121, random.random((1, 70)), random.random((35, 35))]
    shapes, dtypes = [(130, 131), (33, 301, 3), (7, 2501), (900, 11, 2)], ["u1", "u2", "f4", "f8"]
    for shape, dtype, side, order in itertools.product(shapes, dtypes, ("start", "end"), "CF"):
        print(shape, dtype, side, order, flush=True)
        image = random.integers(256, size=shape).astype(dtype, order)
        input, out = fenced(image, side), fenced(image, side)
        for kernel, border in zip(kernels, random.permutation(BORDERS).tolist(), strict=True):
            assert np.array_equal(*(fc.filter2d(each, kernel, border=border, dtype=dtype) for each in (input, image)))
        assert np.array_equal(fc.ndimage.gaussian_filter(input, 1, output=out), fc.ndimage.gaussian_filter(image, 1))


@pytest.mark.sanitized
@pytest.mark.parametrize(
    "body", [convolve_beside_protected_pages, pool_beside_protected_pages, filter_beside_protected_pages]
)
def test_arrays_that_border_on_protected_pages(body, instruction_set):
    run_isolated(body, instruction_set)


def sparse_zeros(shape, dtype):
    """Zeros that take memory only where they are written."""
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)
    memory = mmap.mmap(-1, math.prod(shape) * np.dtype(dtype).itemsize, mmap.MAP_PRIVATE | no_reserve)
    return np.ndarray(shape, dtype, memory)


def spread(array, axis):
    """A float32 copy in which the last step along `axis` lies more than 2**32 elements from the first."""
    moved = np.moveaxis(array.astype(np.float32), axis, 0)
    step = 2**32 // (len(moved) - 1) + 1
    view = sparse_zeros((len(moved), step), np.float32)[:, : moved[0].size].reshape(moved.shape)
    view[...] = moved
    return np.moveaxis(view, 0, axis)


def use_huge_strides():
    layers = [Layer(2, 5, 7, (6, 9), 3, padding=1), Layer(2, 17, 17, (4, 5), 1), Layer(2, 5, 5, (6, 9), 3, groups=5)]
    for layer, axis in itertools.product([*layers, Layer(2, 3, 2, (4, 5), 3, 2, output_padding=1)], range(4)):
        (input, weight, bias, grad_output), expected = solved(layer)
        input, grad_output, out = (spread(array, axis) for array in (input, grad_output, grad_output))
        weight = np.float32(weight)
        for algorithm in ALGORITHMS:
            with layer.allowing_refusal(algorithm):
                out[...] = np.nan
                layer.forward(input, weight, bias, algorithm=algorithm, out=out)
                gradients = layer.backward(grad_output, input, weight, algorithm=algorithm)
                layer.assert_results((out, *gradients), expected, f"{algorithm} along axis {axis}")
    for kind, axis in itertools.product(("max", "avg", "adaptive_max", "adaptive_avg"), range(4)):
        case = pool(kind, (2, 5, 6, 9), 2)
        values, upstream = case.draw()
        expected, indices = case.expected_output(values)
        assert_accurate(case.forward(spread(values, axis), out=spread(upstream, axis)), expected)
        gradient = case.backward(spread(upstream, axis), spread(values, axis))
        assert_accurate(gradient, case.expected_gradient(upstream, indices))


def test_offsets_beyond_32_bits_along_every_axis():
    run_isolated(use_huge_strides)


def sample_a_huge_array(rank):
    """A long stride visits few elements of an array of more than 2**32 elements, the last ones among them."""
    steps, stride = (43, 100_000_000) if rank == 1 else (22, 3000)
    size = steps * stride + 3
    input = sparse_zeros((1, 1) + (size,) * rank, np.float32)
    last_window = (..., *[slice(-3, None)] * rank)
    input[last_window] = np.arange(1, 3**rank + 1).reshape((3,) * rank)
    total, weight = input[last_window].sum(), np.ones((1, 1) + (3,) * rank, np.float32)
    conv, backward = getattr(fc, f"conv{rank}d"), getattr(fc, f"conv{rank}d_backward")
    with fc.threads(1), memory_cap(256 * MEGABYTE):
        for algorithm in ("auto", "direct", "im2col"):
            output = conv(input, weight, stride=stride, algorithm=algorithm)
            assert output.flat[-1] == output.sum() == total
            gradients = backward(np.ones_like(output), input, weight, stride, algorithm=algorithm, needs=["weight"])
            assert np.array_equal(gradients.weight, input[last_window])
        output, indices = pool("max", input.shape, 3, stride=stride).forward(input, return_indices=True)
        assert output.flat[-1] == 3**rank and indices.flat[-1] == input.size - 1
        assert pool("avg", input.shape, 3, stride=stride, divisor_override=1).forward(input).flat[-1] == total


@pytest.mark.parametrize("rank", [1, 2])
def test_an_array_of_billions_of_elements(rank):
    run_isolated(sample_a_huge_array, rank)


def pass_extreme_sizes():
    """Within the limit on arguments a call gives the right answer. Past it, it may refuse, but not wrap around."""
    input, weight = np.arange(1.0, 26).reshape(1, 1, 5, 5), np.ones((1, 1, 1, 1))
    corner = input[..., :1, :1]

    def check(expected, function, *arguments, **options):
        print(function.__name__, options, flush=True)
        try:
            result = function(*arguments, **options)
        except (ValueError, MemoryError):
            if expected is None or huge >= 2**31 or options.get("algorithm") in ("winograd", "fft"):
                return
            raise
        assert expected is not None, "the result cannot exist"
        assert_accurate(result[0] if isinstance(result, tuple) else result, expected)

    with fc.threads(1), memory_cap(512 * MEGABYTE):
        for huge in (2**31 - 1, 2**31, 2**32, 2**32 + 1, 2**62, 2**63 - 1, 2**63, 2**64 + 1, 10**30):
            for algorithm in ALGORITHMS:
                options = {"algorithm": algorithm}
                check(corner, fc.conv2d, input, weight, stride=huge, **options)
                check(input, fc.conv2d, input, weight, dilation=huge, **options)
                check(None, fc.conv2d, input, weight, padding=huge, **options)
                check(None, fc.conv2d, input, np.ones((1, 1, 5, 5)), dilation=huge, **options)
                check(input, fc.conv2d, input, np.ones((1, 1, 3, 3)), padding="same", dilation=huge, **options)
                check(
                    np.pad(corner, [(0, 0), (0, 0), (1, 1), (1, 1)]),
                    fc.conv2d,
                    input,
                    weight,
                    None,
                    huge,
                    huge,
                    **options,
                )
                check(input * (input == 1), fc.conv2d_backward, corner, input, weight, stride=huge, **options)
                check(None, fc.conv_transpose2d, input, weight, stride=huge, **options)
                check(corner, fc.conv_transpose2d, corner, weight, stride=huge, **options)
            check(None, fc.conv2d, input, weight, groups=huge)
            check(corner, fc.max_pool2d, input, 1, stride=huge)
            check(corner * 25, fc.max_pool2d, input, kernel_size=huge, padding=huge // 2 - 1)
            check(corner * 13, fc.avg_pool2d, input, kernel_size=huge, padding=huge // 2 - 1, count_include_pad=False)
            check(None, fc.adaptive_avg_pool2d, input, output_size=huge)
            check(None, fc.adaptive_max_pool2d, input, output_size=huge)
        everything = np.broadcast_to(1.0, (2**19, 1, 2**20, 2**20))
        check(None, fc.conv2d, everything, np.ones((32, 1, 1, 1)))
        check(None, fc.max_pool2d, everything, 2)


def test_sizes_that_overflow():
    run_isolated(pass_extreme_sizes)

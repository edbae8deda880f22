"""Every offset and size is 64-bit."""

import itertools
import math
import mmap

import numpy as np
import pytest
from harness import ALGORITHMS, Layer, assert_accurate, pool, solved
from isolation import MEGABYTE, linux_only, memory_cap, run_isolated

import fastconv as fc

pytestmark = linux_only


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

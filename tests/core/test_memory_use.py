"""Scratch and caches are bounded, and running out of memory is an ordinary error."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from harness import ALGORITHMS, Layer, arrange_all, pool
from isolation import MEGABYTE, linux_only, memory_cap, run_isolated, status

import fastconv as fc

pytestmark = linux_only

# Each input or output is 48 MB or more, so one whole copy of it would show.
LARGE = [
    Layer(1, 12, 12, (1024, 1024), 3, padding=1, padding_mode="reflect"),
    Layer(1, 12, 12, (1024, 1024), 3, 2, 1, groups=12),
    Layer(1, 4, 4, (3_200_000,), 5, padding="same"),
    Layer(1, 1, 1, (256, 256, 256), 3, padding=1),
    Layer(1, 12, 12, (512, 512), 2, 2, output_padding=0),
]
ALLOWANCE = 24 * MEGABYTE


def assert_little_scratch(label, function, *arguments, **options):
    """On two threads, the peak stays within the results and a few megabytes a thread."""
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    with fc.threads(2):
        results = function(*arguments, **options)
    kept = sum(result.nbytes for result in (results if isinstance(results, tuple) else [results]) if result is not None)
    scratch = status("VmHWM") - before - kept
    assert scratch < ALLOWANCE, f"{label} took {scratch / MEGABYTE:.0f} MB beyond its results"
    return results


def ones(shape, order="channels_first"):
    if order == "channels_last":
        return np.moveaxis(np.ones((shape[0], *shape[2:], shape[1]), np.float32), -1, 1)
    return np.ones(shape, np.float32)


def convolve_large(index):
    layer = LARGE[index]
    order = "channels_last" if index % 2 else "channels_first"
    input, weight, grad_output = ones(layer.input_shape, order), ones(layer.weight_shape), ones(layer.output_shape)
    for algorithm in ALGORITHMS[1:]:
        with layer.allowing_refusal(algorithm):
            assert_little_scratch(f"{algorithm} forward", layer.forward, input, weight, algorithm=algorithm)
            arrays = grad_output, input, weight
            assert_little_scratch(f"{algorithm} backward", layer.backward, *arrays, algorithm=algorithm)


@pytest.mark.parametrize("index", range(len(LARGE)), ids=list(map(str, LARGE)))
def test_convolution_takes_little_scratch(index):
    run_isolated(convolve_large, index)


def unfold_a_large_kernel():
    input, weight = ones((1, 1, 1024, 1024)), ones((1, 1, 47, 47))
    output = assert_little_scratch("im2col", fc.conv2d, input, weight, padding="same", algorithm="im2col")
    assert (output[..., 23:-23, 23:-23] == 2209).all() and output[0, 0, 0, 0] == 24 * 24


def test_im2col_never_builds_the_whole_matrix():
    run_isolated(unfold_a_large_kernel)


def pool_large():
    shapes = [(1, 3, 2048, 2048), (1, 1, 13_000_000)]
    for shape, kind in itertools.product(shapes, ("max", "avg", "adaptive_max", "adaptive_avg")):
        case = pool(kind, shape, 3) if "adaptive" in kind else pool(kind, shape, 3, stride=2, padding=1)
        input = ones(shape, "channels_last")
        output = assert_little_scratch(case, case.forward, input)
        assert_little_scratch(f"the gradient of {case}", case.backward, output, input)


def test_pooling_takes_little_scratch():
    run_isolated(pool_large)


def convert_large(name):
    image, weight, floats = np.ones((1, 3, 2048, 2048), np.uint8), ones((3, 3, 3, 3)), ones((1, 3, 2048, 2048))
    calls = {
        "conv2d": (image, weight),
        "conv2d_backward": (floats.astype(">f4"), image, weight, 1, 1),
        "conv_transpose2d": (image, weight),
        "conv_transpose2d_backward": (floats, image, weight, 1, 1),
        "max_pool2d": (image, 2),
        "max_pool2d_backward": (floats, image, 3, 1, 1),
        "adaptive_avg_pool2d": (image, 1),
    }
    assert_little_scratch(name, getattr(fc, name), *calls[name])


@pytest.mark.parametrize(
    "name",
    [name + suffix for name in ("conv2d", "conv_transpose2d", "max_pool2d") for suffix in ("", "_backward")]
    + ["adaptive_avg_pool2d"],
)
def test_other_dtypes_are_not_converted_whole(name):
    run_isolated(convert_large, name)


def run_out_of_memory(threads):
    fc.set_num_threads(threads)
    small = Layer(2, 24, 24, (40, 41), 3, padding=1)
    heavy = Layer(1, 768, 768, (6, 6), 3, padding=1)
    small_arrays, heavy_arrays = (arrange_all(layer.draw(), "channels_first", np.float32) for layer in (small, heavy))
    expected = small.results(*small_arrays)
    huge = np.broadcast_to(np.float32(1), (1, 24, 4096, 4096))
    with memory_cap(64 * MEGABYTE):
        for call in (
            lambda: small.forward(huge, small_arrays[1]),
            lambda: small.backward(huge, huge, small_arrays[1]),
            lambda: fc.max_pool2d(huge, 2),
            lambda: fc.avg_pool2d_backward(huge, huge, 1),
        ):
            with pytest.raises(MemoryError):
                call()
    # The output of the heavy layer is tiny, so here it is packed weights and scratch that cannot be had.
    right, refusals = heavy.expected_output(*heavy_arrays[:3]), 0
    for spare, algorithm in itertools.product((1, 4, 16), ALGORITHMS):
        try:
            with memory_cap(spare * MEGABYTE):
                output = heavy.forward(*heavy_arrays[:3], algorithm=algorithm)
        except MemoryError:
            refusals += 1
        else:
            np.testing.assert_allclose(output, right, atol=1e-4)
    assert refusals
    assert all(map(np.array_equal, small.results(*small_arrays), expected))


@pytest.mark.parametrize("threads", [1, 2])
def test_the_process_goes_on_after_a_memory_error(threads):
    run_isolated(run_out_of_memory, threads)


def use_10000_shapes():
    layer = Layer(1, 4, 4, (1, 1), 3, padding=1)
    image, weight = ones((1, 4, 102, 102)), ones(layer.weight_shape)
    conv = fc.Convolution(weight, padding=1)
    sizes = np.random.default_rng(0).permutation(list(itertools.product(range(2, 102), repeat=2))).tolist()
    for count, (height, width) in enumerate(sizes):
        if count == 4000:
            settled = status("VmRSS")
        input = image[..., :height, :width]
        output = conv(input)
        layer.forward(input, weight, algorithm=ALGORITHMS[count % 4])
        fc.max_pool2d(input, 2)
        if count % 4 == 0:
            layer.backward(output, input, weight)
    growth = status("VmRSS") - settled
    assert growth < 3 * MEGABYTE, f"the last 6,000 shapes took {growth / MEGABYTE:.1f} MB"


def test_memory_stays_flat_over_10000_shapes():
    run_isolated(use_10000_shapes)


def make_and_drop_objects():
    layer = Layer(1, 128, 128, (8, 8), 3)
    input, weight = ones(layer.input_shape), ones(layer.weight_shape)
    for count in range(120):
        if count == 20:
            settled = status("VmRSS")
        fc.Convolution(weight, algorithm=ALGORITHMS[count % 4])(input)
        layer.forward(input, weight.copy(), algorithm=ALGORITHMS[count % 4])
    assert status("VmRSS") - settled < 12 * MEGABYTE


def test_packed_weights_go_with_their_owner():
    run_isolated(make_and_drop_objects)

"""Nothing is touched outside an array: each one here borders on a page that faults."""

import ctypes
import itertools
import mmap
import weakref
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from harness import ALGORITHMS, VARIANTS, Layer, arrange, assert_accurate, pool, solved
from isolation import linux_only, run_isolated

import fastconv as fc
from fastconv._core import runtime
from fastconv._core.borders import BORDERS
from fastconv.graph import differentiation, plans
from fastconv.graph.memory import ActivationViews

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

#: Together, these reach every kind of step of a network.
NETWORK_TESTS = [
    "graph/test_norms.py",
    "graph/test_products.py",
    "nn/test_nn_gradients.py::test_training_mode",
    "onnx_loading/test_onnx_quantized_graphs.py",
    "onnx_loading/test_onnx_random_graphs.py",
    "onnx_loading/test_onnx_recurrent.py::test_layers",
    "onnx_loading/test_onnx_selection.py",
]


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


def slide_beside_protected_pages(instruction_set):
    runtime.use_instruction_set(instruction_set)
    random = np.random.default_rng(0)
    calls = [
        *(partial(fc.ndimage.median_filter, size=size) for size in (3, 5, 7, 21)),
        *(partial(fc.ndimage.maximum_filter, size=size) for size in (3, 41)),
        partial(fc.ndimage.rank_filter, rank=2, footprint=np.tri(4)),
        partial(fc.ndimage.white_tophat, size=3),
    ]
    shapes, dtypes = [(45, 67), (3, 1031)], ["u1", "i2", "f4", "f8"]
    for shape, dtype, side, order in itertools.product(shapes, dtypes, ("start", "end"), "CF"):
        print(shape, dtype, side, order, flush=True)
        image = random.integers(256, size=shape).astype(dtype, order)
        input, out = fenced(image, side), fenced(image, side)
        for call in calls:
            assert np.array_equal(call(input, output=out), call(image))
        for axis, factors in itertools.product((0, 1), [(1, 1), (3, 1), (1, 4), (2, 3)]):
            resample = partial(fc.signal.upfirdn, np.hanning(17), up=factors[0], down=factors[1], axis=axis)
            assert np.array_equal(resample(input), resample(image))


def round_and_activate_beside_protected_pages(instruction_set):
    runtime.use_instruction_set(instruction_set)
    layers = [Layer(1, 67, 35, (13, 15), 1), Layer(1, 67, 67, (13, 15), 3, 2, 1), *LAYERS[:2], LAYERS[11]]
    for layer, side, order in itertools.product(layers, ("start", "end"), ("channels_first", "channels_last")):
        print(layer, side, order, flush=True)
        plain = [arrange(array, order, np.float32) for array in solved(layer)[0]]
        input, weight, bias, grad_output, out = (fenced(array, side) for array in (*plain, plain[3]))
        forward = partial(layer.forward, precision="fast", activation="silu")
        assert np.array_equal(forward(input, weight, bias, out=out), forward(*plain[:3]))
        backward = partial(layer.backward, precision="fast")
        np.testing.assert_equal(backward(grad_output, input, weight), backward(plain[3], *plain[:2]))
        assert np.array_equal(fc.softmax(input, axis=1), fc.softmax(plain[0], axis=1))


@pytest.mark.sanitized
@pytest.mark.parametrize(
    "body",
    [
        convolve_beside_protected_pages,
        round_and_activate_beside_protected_pages,
        pool_beside_protected_pages,
        filter_beside_protected_pages,
        slide_beside_protected_pages,
    ],
)
def test_arguments(body, instruction_set):
    run_isolated(body, instruction_set)


def run_networks_beside_protected_pages(side):
    """Run other tests with each tensor in memory of its own. A sanitizer sees a network's block as one array."""
    counts, owned = [], weakref.WeakKeyDictionary()

    class FencedViews(ActivationViews):
        def __init__(self, layout, block):
            super().__init__(layout, block)
            arrays = {tensor: fenced(self.array(tensor), side) for tensor in layout.offsets if tensor.size}
            self.replace(arrays)
            owned.setdefault(block, []).append(arrays)  # steps count on the block to keep their memory
            counts.append(len(arrays))

    plans.ActivationViews = differentiation.ActivationViews = FencedViews
    tests = [str(Path(__file__).parents[1] / name) for name in NETWORK_TESTS]
    assert pytest.main(["-xq", "--capture=sys", "-p", "no:cacheprovider", *tests]) == 0
    assert sum(counts) > 1000


@pytest.mark.parametrize("side", ["start", "end"])
def test_tensors_of_networks(side):
    pytest.importorskip("onnxruntime")
    run_isolated(run_networks_beside_protected_pages, side)

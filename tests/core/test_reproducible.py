"""The same bits on any number of threads."""

import numpy as np
import pytest
from harness import KERNELS, VARIANTS, Layer, arrange, arrange_all, pool

import fastconv as fc

LAYERS = [
    Layer(3, 24, 33, (29, 31), 3, padding=1),
    Layer(1, 130, 150, (7, 7), 3, padding=1),
    Layer(2, 3, 24, (61, 67), 7, 2, 3, padding_mode="reflect"),
    Layer(3, 80, 33, (23, 25), 1),
    Layer(3, 40, 40, (31, 33), 3, padding=1, groups=40),
    Layer(2, 40, 40, (25, 27), 3, padding=1, groups=10, padding_mode="circular"),
    Layer(1, 1, 1, (60_000,), 129),
    Layer(1, 5, 9, (15, 17, 19), 3, padding=1),
    Layer(2, 24, 17, (17, 19), 4, 2, 1, output_padding=0),
]
POOLS = [
    pool("max", (2, 24, 81, 83), 3, stride=1, padding=1),
    pool("max", (1, 1, 700, 500), 5, stride=2),
    pool("avg", (2, 24, 81, 83), 3, stride=2, padding=1),
    pool("avg", (1, 1, 400_000), 9, stride=1),
    pool("adaptive_avg", (1, 2, 600, 500), 1),
    pool("adaptive_max", (1, 17, 30, 31, 32), 7),
]


def assert_same_bits(compute, label):
    with fc.threads(1):
        expected = [result.tobytes() for result in compute()]
    for count in (2, 7):
        with fc.threads(count):
            same = [result.tobytes() == bits for result, bits in zip(compute(), expected, strict=True)]
        assert all(same), f"{label}: results that are the same on {count} threads: {same}"


@pytest.mark.parametrize(
    ("layer", "algorithm", "instruction_set"),
    [(layer, *kernel) for layer in LAYERS for kernel in KERNELS if not layer.refusal(kernel[0])],
    ids=str,
    indirect=["instruction_set"],
)
def test_convolution_and_its_gradients(layer, algorithm, instruction_set):
    for dtype, order in VARIANTS[:3]:
        arrays = arrange_all(layer.draw(), order, dtype)
        assert_same_bits(lambda arrays=arrays: layer.results(*arrays, algorithm=algorithm), f"{dtype} {order}")


@pytest.mark.parametrize("algorithm", ["winograd", "fft"])
def test_the_outlier_guard_decides_alike(algorithm, instruction_set):
    """Magnitudes rise through any threshold, so a guard that remembers a thread's earlier tiles would show."""
    layer = Layer(2, 9, 17, (150, 70), 3, padding=1)
    arrays = layer.draw()
    for array in (arrays[0], arrays[3]):
        array[:, 0, ::7, ::11] *= np.geomspace(1, 1e6, 22)[:, None]
        array[1] *= np.geomspace(1e4, 1, 150)[:, None]
    arrays = arrange_all(arrays, "channels_last", np.float32)
    assert_same_bits(lambda: layer.results(*arrays, algorithm=algorithm), algorithm)


@pytest.mark.parametrize("case", POOLS, ids=str)
def test_pooling_and_its_gradients(case, instruction_set):
    arrays = case.draw()
    for dtype, order in VARIANTS[:3]:
        input, upstream = (arrange(array, order, dtype) for array in arrays)
        assert_same_bits(lambda x=input, g=upstream: (case.forward(x), case.backward(g, x)), f"{dtype} {order}")


@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_weights_that_are_packed_for_any_number_of_threads(layer, instruction_set):
    input, weight, bias, _ = arrange_all(layer.draw(), "channels_first", np.float32)
    outcomes, tasks = set(), []
    for count in (1, 2, 64):
        with fc.threads(count):
            conv = fc.Convolution(weight, bias, transposed=layer.transposed, **layer.options)
            explanation = conv.explain(layer.input_shape)
            outcomes.add((explanation.algorithm, conv(input).tobytes()))
            tasks.append(explanation.tasks)
    assert len(outcomes) == 1
    assert tasks[-1] > 1, "this layer is too small to share, so no test of it could fail"

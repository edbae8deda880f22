"""The planner's records of the machines, and what they may change."""

import itertools

import numpy as np
import pytest
from harness import ORDERS, VARIANTS, Layer, arrange_all

import fastconv as fc
from fastconv._conv import conv_kernels
from fastconv._conv.planner import choose
from fastconv._core.geometry import Axis, LayerShape, with_unit_axes
from fastconv._core.machine import Setting, current_machine, pretending

KILOBYTES = (1024, 256, 32)
LAYERS = [
    Layer(2, 64, 64, (40, 44), 3, padding=1),
    Layer(1, 200, 130, (30, 31), 3, 2, 1),
    Layer(2, 400, 70, (23, 25), 1),
    Layer(1, 24, 3, (90, 120), 5, padding=2, padding_mode="reflect"),
    Layer(1, 96, 96, (70, 90), 5, padding=2, groups=96),
    Layer(1, 48, 48, (50, 70), 3, padding=2, dilation=2, groups=24),
    Layer(1, 24, 16, (12, 20, 22), 3, padding=1),
    Layer(2, 96, 40, (30, 33), 4, 2, 1, output_padding=0),
]


@pytest.mark.kernel
def test_the_record_has_the_tile_of_the_compiled_kernels(instruction_set):
    machine, kernels = current_machine(), conv_kernels(np.dtype(np.float32))
    assert machine.vector_bytes == 4 * kernels.lanes
    assert kernels.multiply_add_peak(1, 1) == 2 * machine.tile_rows * machine.tile_vectors * kernels.lanes
    # The sums, a line of weights and a scalar.
    assert machine.registers / 2 < (machine.tile_rows + 1) * machine.tile_vectors + 1 <= machine.registers


@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_the_cache_changes_the_tasks_but_not_the_bits(layer, instruction_set):
    drawn, cuts = layer.draw(), {kilobytes: [] for kilobytes in KILOBYTES}
    for dtype, order in VARIANTS[:3]:
        arrays = arrange_all(drawn, order, dtype)
        for algorithm in ("auto", "direct"):
            found = set()
            for kilobytes in KILOBYTES:
                with pretending(cache_bytes=kilobytes << 10), fc.threads(1):
                    options = {"transposed": layer.transposed, "algorithm": algorithm, "cached": False}
                    conv = fc.Convolution(*arrays[1:3], **layer.options, **options)
                    results = [conv(arrays[0]), *layer.results(*arrays, algorithm=algorithm)]
                    plan = conv.explain(layer.input_shape, dtype)
                found.add((plan.algorithm, plan.cycles, *(result.tobytes() for result in results)))
                cuts[kilobytes].append(plan.tasks)
            assert len(found) == 1, f"{dtype} {order} {algorithm}"
    assert cuts[KILOBYTES[0]] != cuts[KILOBYTES[-1]], "no cache cuts this layer in another way, so the test cannot fail"


def choices(sizes, channels, kernel, **varying):
    setting = Setting(current_machine(), 4, 2, True, reused=True, uncached=True, **varying)
    for size in sizes:
        axes = [Axis(length, length, kernel, before=kernel // 2) for length in size]
        yield choose(LayerShape(with_unit_axes(1, axes), 1, channels, channels), setting, "auto", False)


def test_similar_sizes_share_a_format_where_sizes_vary(instruction_set):
    sizes = list(itertools.product(range(32, 100, 3), repeat=2))
    exact, shared = (list(choices(sizes, 64, 3, sizes_vary=vary)) for vary in (False, True))
    formats = [{(*choice[1:3], choice.panel, choice.tile_outputs) for choice in found} for found in (exact, shared)]
    assert len(formats[0]) > len(formats[1]) == 1
    assert sum(choice.cycles for choice in shared) < 1.1 * sum(choice.cycles for choice in exact)


def test_a_layer_whose_positions_cannot_be_counted_is_refused():
    with pytest.raises(MemoryError, match="too large"):
        fc.Convolution(np.ones((4, 4, 3, 3, 3), np.float32)).explain((1, 4, 1 << 30, 1 << 30, 1 << 30))


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("filters", "size", "kernel", "stride", "dilation"),
    [
        (40, (700,), 12, 2, 1),
        (40, (700,), 4, 4, 1),
        (80, (23, 37), 4, 2, 1),
        (40, (23, 37), 9, 3, 1),
        (40, (23, 37), 4, 2, 3),
        (40, (23, 37), 8, 2, 1),
        (40, (7, 9, 17), 4, 2, 1),
    ],
)
def test_depthwise_upsampling_is_alike_in_both_orders(filters, size, kernel, stride, dilation, instruction_set):
    """The memory order decides whether the stride phases run together or one by one."""
    layer = Layer(1, 40, filters, size, kernel, stride, 1, dilation, groups=40, output_padding=0)
    drawn = layer.draw()
    first, last = (layer.forward(*arrange_all(drawn, order, np.float32)[:3]) for order in ORDERS)
    assert first.tobytes() == last.tobytes()
    np.testing.assert_allclose(last, layer.expected_output(*drawn[:3]), atol=1e-5)

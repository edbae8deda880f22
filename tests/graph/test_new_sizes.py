"""A network that meets a new size at every call."""

import itertools
import sys

import numpy as np
import pytest
from onnx_models import NETWORKS, Builder, assert_close, random, reference

import fastconv as fc
from fastconv import nn
from fastconv.graph import structure
from fastconv.onnx import load

SIZES = [(1, 40, 48), (1, 64, 72), (1, 88, 24), (2, 120, 136), (1, 8, 232), (3, 8, 8), (1, 56, 56), (2, 72, 16)]


def latest_plan(network):
    return max(network._plans.values(), key=lambda plan: plan.last_use)


def assert_independent_of_history(make, inputs):
    """Each input gives the bits that it gives as a network's first."""
    network = make()
    for input in inputs:
        np.testing.assert_equal(network(input), make()(input))
    return network


@pytest.mark.kernel
@pytest.mark.parametrize("build", NETWORKS)
def test_results_do_not_depend_on_earlier_sizes(build, instruction_set):
    model, inputs = build(Builder()), [random(batch, 3, *size) for batch, *size in SIZES]
    network = assert_independent_of_history(lambda: load(model), inputs)
    assert latest_plan(network).is_quick
    assert_close(network(inputs[-1]), reference(model, inputs[-1]))


@pytest.mark.parametrize("seed", range(30))
def test_convolutions_of_any_size(seed):
    choose = np.random.default_rng(seed).choice
    rank, kernel, channels = int(choose([1, 2, 2, 2, 3])), int(choose([1, 2, 3, 3, 3, 5])), int(choose([2, 8, 32, 48]))
    options = {
        "stride": int(choose([1, 1, 2])),
        "dilation": int(choose([1, 1, 2, 3])),
        "groups": int(choose([1, 1, 2, channels])),
        "padding": ["same", kernel // 2, [(kernel - 1, 0)]][choose(3)],
        "padding_mode": str(choose(["zeros", "zeros", "reflect"])),
    }
    layer = getattr(nn, f"Conv{rank}d")(channels, channels, kernel, **options)
    model, longest = nn.Sequential(layer, nn.ReLU()), (900, 90, 24)[rank - 1]
    inputs = [random(choose([1, 1, 2]), channels, *choose(range(13, longest), rank)) for _ in range(6)]
    with fc.threads(1 + seed % 3):
        network = assert_independent_of_history(model.freeze, inputs)
        for input in inputs:
            assert_close(network(input), [model.predict(input)])


def test_a_size_that_keeps_coming_gets_a_full_plan():
    network, input = load(NETWORKS[1](Builder())), random(1, 3, 72, 104)
    network(random(1, 3, 32, 32))
    first = network(input)
    assert latest_plan(network).is_quick
    for _ in range(8):
        np.testing.assert_equal(network(input), first)
    assert not latest_plan(network).is_quick and len(network._plans) == 2


def test_arithmetic_on_shapes_is_shared_only_where_it_is_the_same():
    b, results = Builder(), []
    for axis, divisor, fmod in [(2, 3, 0), (2, 3, 0), (3, 3, 0), (2, 4, 0), (2, -3, 0), (2, -3, 1)]:
        rest = b.Mod(b.Gather(b.Shape(b.Relu("x")), np.array(axis)), np.array(divisor), fmod=fmod)
        results.append(b.Add("x", b.Cast(rest, to=1)))
    model = b.model(*results)
    network = load(model)
    for size in [(5, 7), (7, 5), (8, 8), (7, 8), (5, 7), (10, 5), (11, 13)]:
        input = random(1, 2, *size)
        np.testing.assert_equal(list(network(input)), list(reference(model, input)))


@pytest.mark.parametrize("axis", [1, 2])
def test_a_chunk_of_channels_is_worked_out_once(axis, monkeypatch):
    b = Builder()
    x = b.Relu(b.conv("x", 3, 10))
    length = b.Gather(b.Shape(x), [axis])
    half = b.Div(b.Add(length, [1]), [2])
    first, second = b.Slice(x, [0], half, [axis]), b.Slice(x, half, length, [axis])
    model = b.model(b.Concat(first, second, b.Tanh(second), axis=axis), b.Reshape(x, b.Concat([-1], length, axis=0)))
    network, traced, trace = load(model), [], structure.trace
    monkeypatch.setattr(structure, "trace", lambda nodes, values: trace((traced.append(n) or n for n in nodes), values))
    for size in [(6, 8), (9, 7), (12, 5), (7, 11)]:
        input = random(1, 3, *size)
        assert_close(network(input), reference(model, input))
    assert ("Gather" in {node.kind for node in traced}) == (axis != 1)


def test_the_block_of_activations_grows_in_place():
    b = Builder()
    model = b.model(b.Relu(b.conv("x", 4, 4)), shape=[1, 4, "height", "width"])
    network, blocks = load(model), set()
    for side in range(20, 36, 3):
        input = random(1, 4, side, side)
        assert_close(network(input), reference(model, input))
        blocks.update(latest_plan(network).workspaces)
    assert len(blocks) == 1


def test_a_size_is_kept_once_it_has_come_twice():
    b = Builder()
    network = load(b.model(b.Relu(b.conv("x", 4, 4, 1))))
    for width in range(90, 60, -1):
        network(random(1, 4, 8, width))
    few = len(network._plans)
    assert few <= 3
    for width in [70, 71, 72] * 2:
        network(random(1, 4, 8, width))
    assert len(network._plans) == few + 2  # in place of the last size, which came once


def test_small_maps_get_small_winograd_weights():
    b = Builder()
    network = load(b.model(b.conv("x", 256, 256), shape=[1, 256, "height", "width"]))
    network(random(1, 256, 8, 8))
    assert 0 < latest_plan(network).arena.asked_bytes < 2 * 256 * 256 * 9 * 4


def test_only_nodes_that_depend_on_lengths_are_traced_again(monkeypatch):
    b = Builder()
    same = b.Conv(b.Relu(b.norm(b.conv("x", 3, 8), 8)), b.normal(8, 8, 3, 3), auto_pad="SAME_UPPER", strides=[2, 2])
    gated = b.conv(b.Relu(same), 8, 8)
    model = b.model(b.Flatten(b.Concat(b.Mul(gated, b.Sigmoid(gated)), gated, axis=1)))
    network, traced, trace = load(model), [], structure.trace
    network(random(1, 3, 20, 20)), network(random(1, 3, 24, 24))
    monkeypatch.setattr(structure, "trace", lambda nodes, values: trace((traced.append(n) or n for n in nodes), values))
    input = random(1, 3, 33, 27)
    assert_close(network(input), reference(model, input))
    assert [node.kind for node in traced] == ["Conv", "Relu", "Flatten"]


def test_lengths_of_one_change_what_is_fused():
    b = Builder()
    model = b.model(b.Relu(b.Add(b.conv("x", 4, 4), b.conv("y", 4, 4))), inputs=("x", "y"))
    network = load(model)
    for sizes in [(5, 5), (6, 6), (7, 7), (7, 1), (1, 7), (1, 1), (9, 9), (8, 1)]:
        inputs = [random(1, 4, size, size) for size in sizes]
        assert_close(network(*inputs), reference(model, *inputs))
    with pytest.raises(ValueError, match="in Add"):
        network(random(1, 4, 5, 5), random(1, 4, 6, 6))
    with pytest.raises(ValueError, match=r"in Conv.*3 channels"):
        network(random(1, 3, 5, 5), random(1, 4, 5, 5))


@pytest.mark.sanitized
@pytest.mark.kernel
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv2d(32, 40, 3, padding=1), (1, 32, 40, 40)),
        (lambda: nn.Conv2d(3, 2, 3), (1, 3, 9, 70)),
        (lambda: nn.Conv2d(22, 44, 3, groups=22), (1, 22, 12, 20)),
        (lambda: nn.Conv2d(24, 36, 1, groups=2), (1, 24, 6, 7)),
        (lambda: nn.ConvTranspose2d(32, 20, 4, 2, groups=2), (1, 32, 24, 24)),
        (lambda: nn.ConvTranspose2d(64, 24, 3, 2), (2, 64, 3, 3)),
        (lambda: nn.Conv2d(2, 3, 31), (1, 2, 90, 90)),
    ],
)
def test_a_batch_norm_scales_weights_of_every_format(layer, shape, instruction_set):
    convolution = layer()
    norm = nn.BatchNorm2d(convolution.out_channels)
    norm.weight.data[...] = random(convolution.out_channels)
    model, input = nn.Sequential(convolution, norm), random(*shape)
    network = model.freeze()
    assert_close(network(input), [model.predict(input)])
    input[0, 0, 2, 2] = np.nan  # Winograd's fallback packs the weights for itself
    np.testing.assert_allclose(network(input), model.predict(input), rtol=1e-3, atol=1e-4)


def test_planning_grows_in_proportion_to_the_nodes():
    def lines_run(count):
        b, x, lines = Builder(), "x", itertools.count()
        for _ in range(count):
            x = b.Slice(x, [0], [99], [2])
        parts = [b.Relu(b.conv(x, 2, 2)) for _ in range(count)]
        network = load(b.model(b.Concat(*parts, axis=2)))

        def trace(*_):
            next(lines)
            return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            for size in (4, 5, 6):
                network(random(1, 2, size, size))
        finally:
            sys.settrace(previous)
        return next(lines)

    lines_run(2)
    assert lines_run(240) < 9 * lines_run(30)

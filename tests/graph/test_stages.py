"""Shapes that depend on values."""

import pickle

import numpy as np
import pytest
from onnx_models import Builder, assert_close, random, reference
from reference import conv

from fastconv._conv.spec import ConvSpec
from fastconv.graph import Network, convolutions, elementwise, movement
from fastconv.graph.structure import Graph, Input, Node
from fastconv.onnx import load

WEIGHT = random(16, 8, 3, 3)


def positive_places(array):
    return np.flatnonzero(array[0, 0] > 0)


def detector(shape=None):
    nodes = [
        Node(
            "conv", "Conv", convolutions.convolution, ["x", "w"], ["scores"], {"bias": None, "spec": ConvSpec(2)}, ["w"]
        ),
        Node("find", "NonZero", positive_places, ["scores"], ["places"], {}, eager=True),
        Node("flat", "Reshape", movement.reshape, ["scores"], ["flat"], {"shape": (-1,)}),
        Node("pick", "Gather", movement.take, ["flat", "places"], ["picked"], {"axis": 0}),
        Node("square", "Mul", elementwise.multiply, ["picked", "picked"], ["squares"], {}),
    ]
    return Network(Graph(nodes, {"w": WEIGHT}, [Input("x", np.dtype(np.float32), shape)], ["squares", "places", "x"]))


def test_the_layers_before_an_eager_node_keep_their_plan():
    network = detector()
    for seed in range(6):
        input = random(1, 8, 9, 9, seed=seed) * (seed > 0)
        scores = conv(input, WEIGHT)[0, 0]
        squares, places, same = network(input)
        np.testing.assert_array_equal(places, np.flatnonzero(scores > 0))
        np.testing.assert_allclose(squares, scores[scores > 0] ** 2, rtol=1e-4, atol=1e-4)
        assert np.array_equal(same, input) and not np.shares_memory(same, input)
    assert len(network._plans) == 1
    np.testing.assert_equal(pickle.loads(pickle.dumps(network))(input), network(input))


def test_activations_and_profile_cross_stages():
    network, input = detector(), random(1, 8, 9, 9)
    found = network.activations(input)
    assert list(found) == ["scores", "places", "flat", "picked", "squares"]
    np.testing.assert_array_equal(found["picked"], found["scores"].ravel()[found["places"]])
    profile = network.profile(input, repeats=2)
    assert [timing.name for timing in profile] == ["conv", "flat", "find", "pick", "square"]
    assert profile[2][1:3] == ("eager NonZero", found["places"].shape)


def test_an_eager_node_without_inputs_runs_at_every_call():
    numbers = iter(range(1, 9))
    nodes = [Node("draw", "Random", lambda: np.ones(next(numbers)), [], ["y"], {}, eager=True)]
    network = Network(Graph(nodes, {}, [], ["y"]))
    assert [len(network()) for _ in range(3)] == [1, 2, 3]


def test_a_declared_batch_is_not_assumed_to_pass_a_split():
    with pytest.raises(ValueError, match="NonZero 'find' may not keep axis 0"):
        detector((1, 8, 9, 9))(random(2, 8, 9, 9))


def test_a_computed_length_between_convolutions():
    b = Builder()
    first = b.conv("x", 16, 16)
    length = b.Cast(b.Add(b.Mod(b.Floor(b.ReduceMax(first, keepdims=0)), 3.0, fmod=1), 4.0), to=7)
    rows = b.Slice(first, [0], b.Reshape(length, [1]), [2])
    model = b.model(b.Reshape(b.conv(rows, 16, 16), b.Concat(b.Shape(first, end=2), [-1], axis=0)), first)
    network, shapes = load(model), set()
    for seed in range(12):
        input = random(1, 16, 8, 8, seed=seed) * (1 + seed)
        assert_close(network(input), expected := reference(model, input))
        shapes.add(expected[0].shape)
    assert len(network._plans) == 1 + len(shapes) > 2


def test_one_block_serves_all_shapes():
    b = Builder()
    network = load(b.model(b.conv(b.conv("x", 3, 8), 8, 8)))
    for size in (40, 8, 24, 33, 40):
        network(random(1, 3, size, size))
    assert len({block for plan in network._plans.values() for block in plan.workspaces}) == 1

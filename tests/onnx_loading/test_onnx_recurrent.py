"""LSTM, GRU and RNN against ONNX Runtime."""

import pickle

import numpy as np
import pytest
from onnx_models import Builder, assert_close, onnx, random, reference

import fastconv as fc
from fastconv.onnx import UnsupportedModelError, load

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
VARIANTS = [
    ("LSTM", {}),
    ("LSTM", {"input_forget": 1, "clip": 0.7}),
    ("LSTM", {"activations": ["HardSigmoid", "Tanh", "Relu"], "activation_alpha": [0.3], "activation_beta": [0.4]}),
    ("GRU", {}),
    ("GRU", {"linear_before_reset": 1}),
    ("RNN", {}),
    ("RNN", {"activations": ["Relu"]}),
]


def layer(kind, units, direction="forward", lengths=None, dtype=np.float32, **attributes):
    """A model on 5 features. With `lengths`, it has every optional input."""
    b, directions = Builder(14), 1 + (direction == "bidirectional")
    rows = GATES[kind] * units
    inputs = [b.normal(directions, rows, 5, scale=0.5), b.normal(directions, rows, units, scale=units**-0.5)]
    if lengths is not None:
        states = b.normal(2, directions, len(lengths), units)
        inputs += [b.normal(directions, 2 * rows, scale=0.3), np.int32(lengths), states[0]]
        inputs += [states[1], b.normal(directions, 3 * units, scale=0.3)] * (kind == "LSTM")
    inputs = [array.astype(dtype) if array.dtype.kind == "f" else array for array in inputs]
    attributes = {key: value * directions if isinstance(value, list) else value for key, value in attributes.items()}
    count = 2 + (kind == "LSTM")
    outputs = getattr(b, kind)("x", *inputs, outputs=count, direction=direction, hidden_size=units, **attributes)
    return b.model(*outputs, element=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


@pytest.mark.parametrize(("kind", "attributes"), VARIANTS)
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.sanitized
def test_layers(kind, attributes, direction, instruction_set):
    for units, lengths in [(1, [6]), (19, [6, 1, 3, 6, 2]), (70, [*range(1, 7)] * 3), (32, None)]:
        model, input = layer(kind, units, direction, lengths, **attributes), random(6, len(lengths or "ab"), 5)
        expected = reference(model, input)
        assert_close(load(model)(input), expected)
        doubles = load(layer(kind, units, direction, lengths, np.float64, **attributes))(input)
        assert_close(doubles, [array.astype(np.float64) for array in expected])


@pytest.mark.parametrize(("kind", "attributes"), [VARIANTS[0], *VARIANTS[3:6]])
@pytest.mark.parametrize("direction", ["forward", "bidirectional"])
def test_threads_that_share_a_time_step_give_the_same_bits(kind, attributes, direction):
    model, input = layer(kind, 300, direction, [9, 4], **attributes), random(9, 2, 5)
    network, results = pickle.loads(pickle.dumps(load(model))), []
    for count in (1, 2, 5):
        with fc.threads(count):
            results.append(network(input))
    assert_close(results[0], reference(model, input))
    np.testing.assert_equal(results[1:], results[:1] * 2)


def test_empty_sequences():
    states, last, memory = load(layer("LSTM", 4, "bidirectional", [0, 2]))(random(3, 2, 5))
    assert not (states[:, :, 0].any() or last[:, 0].any() or memory[:, 0].any() or states[2].any())
    assert states[:2, :, 1].all()
    assert [result.shape for result in load(layer("GRU", 4))(random(0, 2, 5))] == [(0, 1, 2, 4), (1, 2, 4)]


def test_errors():
    with pytest.raises(ValueError, match="lengths from 1 to 4 do not fit 3 time steps"):
        load(layer("GRU", 4, lengths=[1, 4]))(random(3, 2, 5))
    with pytest.raises(ValueError, match=r"W must have shape \(1, 12, 6\)"):
        load(layer("GRU", 4))(random(3, 2, 6))
    with pytest.raises(UnsupportedModelError, match="Softplus in RNN"):
        load(layer("RNN", 4, activations=["Softplus"]))

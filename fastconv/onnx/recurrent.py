"""ONNX's LSTM, GRU and RNN."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np

from fastconv.graph import elementwise
from fastconv.graph.movement import reshape
from fastconv.graph.recurrence import Cell, Gate, recur
from fastconv.graph.tensors import Value, cut, transpose
from fastconv.onnx.layers import matmul
from fastconv.onnx.registry import Flag, Floats, operator

Direction = Literal["forward", "reverse", "bidirectional"]
Names = tuple[str, ...]
_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_FIXED_GATES = {"sigmoid": Gate("sigmoid"), "tanh": Gate("tanh"), "relu": Gate("ramp", lower=0)}
_TUNED_GATES = {"affine": Gate("ramp"), "hardsigmoid": Gate("ramp", 0.2, 0.5, 0, 1)}


def refusals(activations: Names = (), clip: float = math.inf, **others: Any) -> Iterator[str]:
    yield from (f"the activation {name}" for name in activations if name.lower() not in _FIXED_GATES | _TUNED_GATES)
    if not clip > 0:
        yield f"clip={clip}"


def _cell(
    kind: str, usual: Names, direction: Direction, clip: float, names: Names, alphas: Floats, betas: Floats
) -> Cell:
    """Only the functions that have an alpha and a beta take the next ones from their lists."""
    count, directions, slopes, shifts = len(usual), len(_REVERSED[direction]), iter(alphas), iter(betas)
    if names and len(names) < count * directions:
        raise ValueError(f"it needs {count * directions} activations, got {names}")
    gates = []
    for name in map(str.lower, names or usual * directions):
        gate = _FIXED_GATES.get(name) or _TUNED_GATES[name]
        if name in _TUNED_GATES:
            gate = gate._replace(slope=next(slopes, gate.slope), shift=next(shifts, gate.shift))
        gates.append(gate)
    return Cell(kind, [gates[index * count :][:count] for index in range(directions)], _REVERSED[direction], clip)


def _layer(
    cell: Cell,
    gates: int,
    hidden_size: int | None,
    layout: int,
    input: Value,
    parameters: Sequence[np.ndarray | None],
    lengths: Value | None,
    firsts: Sequence[Value | None],
) -> tuple[Value, Value, Value]:
    """Every state, the last state and the last memory."""
    weights, recurrent, biases, peepholes = parameters
    assert weights is not None and recurrent is not None
    if input.ndim != 3 or recurrent.ndim != 3 or not recurrent.size:
        raise ValueError(f"X and R must have 3 axes, and R some units; got shapes {input.shape} and {recurrent.shape}")
    elementwise.check_float(elementwise.common_dtype(input, *(v for v in (*parameters, *firsts) if v is not None)))
    input = transpose(input, (1, 0, 2)) if layout else input
    (steps, batch, width), directions, units = input.shape, len(cell.reversed), hidden_size or recurrent.shape[2]
    state = (batch, directions, units) if layout else (directions, batch, units)
    rows = (directions, gates * units)
    shapes = (*rows, width), (*rows, units), (directions, 2 * gates * units), (directions, 3 * units), (batch,)
    names = "W", "R", "B", "P", "sequence_lens", "initial_h", "initial_c"
    for name, value, shape in zip(names, (*parameters, lengths, *firsts), (*shapes, state, state), strict=True):
        if value is not None and value.shape != shape:
            raise ValueError(f"{name} must have shape {shape}, got {value.shape}")
    products, extras = matmul(input, weights.reshape(math.prod(rows), width).T), peepholes
    if biases is not None and cell.kind.startswith("gru"):
        products, extras = elementwise.add(products, biases[:, : rows[1]].ravel()), biases[:, rows[1] :]
    elif biases is not None:
        products = elementwise.add(products, (biases[:, : rows[1]] + biases[:, rows[1] :]).ravel())
    extras = None if extras is None else np.ascontiguousarray(extras).reshape(directions, 3, units)
    order = (0, 1, 2) if layout else (1, 0, 2)
    first_state, first_memory = (None if first is None else transpose(first, order) for first in firsts)
    states = recur(cell, products, recurrent, extras, lengths, first_state, first_memory)
    last_state, last_memory = (
        transpose(reshape(cut(states, {0: slice(step, step + 1)}), states.shape[1:]), order)
        for step in (steps, steps + 1)
    )
    return transpose(cut(states, {0: slice(steps)}), (1, 0, 2, 3) if layout else (0, 2, 1, 3)), last_state, last_memory


# One parameter a line would bury the operators in their signatures.
# fmt: off


@operator("LSTM", outputs=3, refusals=refusals)
def lstm(
    input: Value, weights: np.ndarray, recurrent: np.ndarray, biases: np.ndarray | None = None,
    lengths: Value | None = None, first_state: Value | None = None, first_memory: Value | None = None,
    peepholes: np.ndarray | None = None, *, activation_alpha: Floats = (), activation_beta: Floats = (),
    activations: Names = (), clip: float = math.inf, direction: Direction = "forward", hidden_size: int | None = None,
    input_forget: Flag = 0, layout: Flag = 0,
) -> tuple[Value, ...]:
    kind = "coupled lstm" if input_forget else "lstm"
    cell = _cell(kind, ("sigmoid", "tanh", "tanh"), direction, clip, activations, activation_alpha, activation_beta)
    parameters = weights, recurrent, biases, peepholes
    return _layer(cell, 4, hidden_size, layout, input, parameters, lengths, (first_state, first_memory))


@operator("GRU", outputs=2, refusals=refusals)
def gru(
    input: Value, weights: np.ndarray, recurrent: np.ndarray, biases: np.ndarray | None = None,
    lengths: Value | None = None, first_state: Value | None = None, *, activation_alpha: Floats = (),
    activation_beta: Floats = (), activations: Names = (), clip: float = math.inf, direction: Direction = "forward",
    hidden_size: int | None = None, layout: Flag = 0, linear_before_reset: Flag = 0,
) -> tuple[Value, ...]:
    kind = "gru" if linear_before_reset else "gru, reset first"
    cell = _cell(kind, ("sigmoid", "tanh"), direction, clip, activations, activation_alpha, activation_beta)
    return _layer(cell, 3, hidden_size, layout, input, (weights, recurrent, biases, None), lengths, (first_state, None))


@operator("RNN", outputs=2, refusals=refusals)
def rnn(
    input: Value, weights: np.ndarray, recurrent: np.ndarray, biases: np.ndarray | None = None,
    lengths: Value | None = None, first_state: Value | None = None, *, activation_alpha: Floats = (),
    activation_beta: Floats = (), activations: Names = (), clip: float = math.inf, direction: Direction = "forward",
    hidden_size: int | None = None, layout: Flag = 0,
) -> tuple[Value, ...]:
    cell = _cell("plain", ("tanh",), direction, clip, activations, activation_alpha, activation_beta)
    return _layer(cell, 1, hidden_size, layout, input, (weights, recurrent, biases, None), lengths, (first_state, None))


# fmt: on

"""Recurrent layers: one product for all inputs, then a compiled loop over time."""

import functools
import math
import weakref
from typing import Any, NamedTuple

import numpy as np

from fastconv._core import runtime
from fastconv._core.arrays import empty
from fastconv._core.geometry import divide_up
from fastconv._ops import recurrent_kernels
from fastconv.graph.tensors import Function, Value, constant_key


class Gate(NamedTuple):
    """The function "sigmoid", "tanh", or "ramp", which is ``slope * x + shift`` between two bounds."""

    kind: str
    slope: float = 1
    shift: float = 0
    lower: float = -math.inf
    upper: float = math.inf


class Cell(NamedTuple):
    """What a layer does at each time step."""

    #: "plain", "lstm", "coupled lstm", "gru" or "gru, reset first".
    kind: str
    #: For each direction, its functions and whether it runs backward.
    gates: list[list[Gate]]
    reversed: list[bool]
    #: The gates' inputs are clipped to this magnitude.
    limit: float


class _Packed:
    """Weights in panels of units, and the constant whose address is in their key and must stay taken."""

    def __init__(self, source: np.ndarray, width: int) -> None:
        directions, rows, units = source.shape
        self.source, gates = source, source.reshape(directions, rows // units, units, units)
        self.panels = empty((directions, divide_up(units, width), rows // units, units, width), source.dtype)
        self.panels[:, -1] = 0
        for panel, first in enumerate(range(0, units, width)):
            self.panels[:, panel, :, :, : units - first] = gates[:, :, first : first + width].swapaxes(2, 3)


# Plans for different lengths share them.
_packed: weakref.WeakValueDictionary[tuple[Any, ...], _Packed] = weakref.WeakValueDictionary()


def recur(
    cell: Cell,
    inputs: Value,
    weights: np.ndarray,
    extras: np.ndarray | None,
    lengths: Value | None,
    first_state: Value | None,
    first_memory: Value | None,
) -> Value:
    """Every step's state, then the last state and the last memory, as (steps + 2, batch, directions, units).

    `inputs` is (steps, batch, directions * gates * units), and `weights` (directions, gates * units, units). `extras`
    is (directions, 3, units): an LSTM's peepholes, or a GRU's recurrent biases. Past its length, a sample has zeros.
    """
    width = recurrent_kernels(weights.dtype).PANEL_UNITS
    key = (*constant_key(weights), width)
    packed = _packed.get(key) or _packed.setdefault(key, _Packed(weights, width))
    operands: Any = inputs, packed.panels, extras, lengths, first_state, first_memory
    step = Function(functools.partial(_run, cell, packed), *operands, operation="recurrence")
    return step.emit((inputs.shape[0] + 2, inputs.shape[1], len(weights), weights.shape[2]), weights.dtype)


def _run(
    cell: Cell,
    owner: _Packed,
    inputs: np.ndarray,
    panels: np.ndarray,
    extras: np.ndarray | None,
    lengths: np.ndarray | None,
    first_state: np.ndarray | None,
    first_memory: np.ndarray | None,
    out: np.ndarray,
) -> None:
    steps, batch, _ = inputs.shape
    counts = np.full(batch, steps) if lengths is None else lengths.astype(np.intp)
    if not 0 <= counts.min() <= counts.max() <= steps:
        raise ValueError(f"sequence lengths from {counts.min()} to {counts.max()} do not fit {steps} time steps")
    out[counts.min() : steps] = 0
    out[-2], out[-1] = (0 if first is None else first for first in (first_state, first_memory))
    if steps:
        threads = runtime.threads_for(steps * batch * panels.size / 8)
        recurrent_kernels(out.dtype).recur(*cell, np.ascontiguousarray(inputs), panels, extras, counts, out, threads)
    for direction, is_reversed in enumerate(cell.reversed):
        out[-2, :, direction] = out[0 if is_reversed else counts - 1, np.arange(batch), direction]
    out[-2:, counts == 0] = 0

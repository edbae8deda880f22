"""Threaded passes over float arrays of any strides: lists of elementwise instructions, and copies."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastconv._core import runtime
from fastconv._core.activation import IDENTITY, Activation
from fastconv._core.arrays import FLOAT32, FLOAT64
from fastconv._ops import graph_kernels, quantized_kernels
from fastconv._ops.quantized import threads_for_bytes

_CYCLES_PER_INSTRUCTION = 0.4
_CYCLES_PER_FUNCTION = 1.0
_ARITHMETIC = frozenset(["activate", "add", "multiply", "multiply_add", "subtract", "gradient"])


class Instruction(NamedTuple):
    """One operation. Its `sources` count through the pass's inputs, and on through the instructions before it.

    The opcodes are listed in _native/ops/instructions.pxi. Most do what NumPy's function of their name does.

    - "activate" applies the `activation`, and "gradient" takes a gradient back through it, given its input or output.
    - "add", "multiply" and "multiply_add" end with their `activation`, which must be a clamp.
    - "leak" multiplies its first source by the second where the first is negative.
    - Comparisons give 0 or 1, which "where" takes.
    """

    opcode: str
    sources: tuple[int, ...]
    activation: Activation = IDENTITY


def bind_pass(out: np.ndarray, inputs: Sequence[np.ndarray], instructions: Sequence[Instruction]) -> Callable[[], Any]:
    """A call that writes the last instruction's result to `out`, which is not empty and may be one of the inputs.

    The inputs have its dtype, and broadcast to its shape.
    """
    cycles = 0.0
    for opcode, _, activation in instructions:
        is_cheap = opcode in _ARITHMETIC and activation.kind == "clamp"
        cycles += _CYCLES_PER_INSTRUCTION if is_cheap else _CYCLES_PER_FUNCTION
    threads = runtime.threads_for(out.size * cycles)
    return graph_kernels(out.dtype).elementwise_pass([out, *inputs], instructions, threads)


def bind_copy(out: np.ndarray, source: np.ndarray) -> Callable[[], Any]:
    """A call that copies, converts and broadcasts as an assignment does."""
    if out.dtype == source.dtype == np.uint8 and out.size:
        source = np.broadcast_to(source, out.shape)
        return quantized_kernels().lookup_pass(out, source, None, threads_for_bytes(2 * out.size))
    if out.dtype not in (FLOAT32, FLOAT64) or source.dtype != out.dtype or not (out.size and source.flags.aligned):
        return functools.partial(np.copyto, out, source, "unsafe")
    return graph_kernels(out.dtype).copy_pass(out, source, runtime.threads_for(out.size / 2))

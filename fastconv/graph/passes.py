"""Make one pass of each run of elementwise steps. Every operation in it still rounds as it would alone."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastconv._core.activation import Activation
from fastconv._core.arrays import FLOAT32
from fastconv._ops import graph_kernels
from fastconv._ops.elementwise import Instruction
from fastconv.graph.elementwise import Elementwise, choose, convert, is_float
from fastconv.graph.tensors import Function, Step, Tensor, Value

_NEGATE = Activation(scale=-1)
_SIGN = (
    *(Instruction("less", (1, 0)), Instruction("less", (0, 1)), Instruction("subtract", (2, 3))),
    *(Instruction("equal", (0, 0)), Instruction("where", (5, 4, 0))),  # NaN stays
)
_SAME_NAMES = (
    *(np.add, np.subtract, np.multiply, np.divide, np.maximum, np.minimum, np.less, np.less_equal, np.equal),
    *(np.absolute, np.sqrt, np.exp, np.expm1, np.log, np.log1p, np.sin, np.cos, np.floor, np.rint),
)
#: For NumPy's functions, the constants to put after their inputs, and their instructions. Truth values are 0 and 1.
_LOWERINGS: dict[Callable[..., Any], tuple[Sequence[float], Sequence[Instruction]]] = {
    **{function: ((), [Instruction(function.__name__, (0, 1)[: function.nin])]) for function in _SAME_NAMES},
    np.negative: ((), [Instruction("activate", (0,), _NEGATE)]),
    np.reciprocal: ((1,), [Instruction("divide", (1, 0))]),
    np.ceil: ((-1,), [Instruction("multiply", (0, 1)), Instruction("floor", (2,)), Instruction("multiply", (3, 1))]),
    np.sign: ((0,), _SIGN),
    np.greater: ((), [Instruction("less", (1, 0))]),
    np.greater_equal: ((), [Instruction("less_equal", (1, 0))]),
    np.isnan: ((0,), [Instruction("equal", (0, 0)), Instruction("equal", (2, 1))]),
    np.logical_not: ((0,), [Instruction("equal", (0, 1))]),
    np.logical_and: ((), [Instruction("multiply", (0, 1))]),
    np.logical_or: ((), [Instruction("maximum", (0, 1))]),
    choose: ((), [Instruction("where", (0, 1, 2))]),
    convert: ((), [Instruction("activate", (0,))]),
}
_ON_TRUTH_VALUES = frozenset([np.logical_not, np.logical_and, np.logical_or, convert])


@dataclasses.dataclass(eq=False)
class _Lowered:
    """A step as instructions on floats. Its size includes the comparisons that it reads, which it makes again."""

    step: Step
    inputs: list[Value]
    instructions: Sequence[Instruction]
    dtype: np.dtype
    operands: int
    length: int
    #: The last step of the pass that this one joins. That step counts the size of the whole pass.
    last: "_Lowered | None" = None
    #: The shape of the inputs that the pass repeats.
    repeated: tuple[int, ...] | None = None


def _lower(step: Step, known: dict[Step | None, _Lowered]) -> _Lowered | None:
    inputs = [value for value in step.inputs if value is not None]
    if isinstance(step, Elementwise):
        instructions = step.instructions
        repeated = None if instructions else inputs[0].shape
        return _Lowered(step, inputs, instructions, step.output.dtype, len(inputs), len(instructions), None, repeated)
    if not (isinstance(step, Function) and step.is_elementwise and step.function in _LOWERINGS):
        return None
    truths = [known.get(tensor.step) for tensor in step.tensors if tensor.dtype == bool]
    dtypes = {value.dtype for value in (*inputs, step.output) if value.dtype != bool}
    dtypes |= {truth.dtype for truth in truths if truth}
    takes_truths = sum(value.dtype == bool for value in inputs)
    if takes_truths != (len(inputs) if step.function in _ON_TRUTH_VALUES else step.function is choose):
        return None
    if None in truths or len(dtypes) != 1 or not is_float(dtype := dtypes.pop()):
        return None
    constants, instructions = _LOWERINGS[step.function]
    inputs = [value.astype(dtype, copy=False) if isinstance(value, np.ndarray) else value for value in inputs]
    inputs += [np.asarray(constant, dtype) for constant in constants]
    operands = len(inputs) + sum(truth.operands - 1 for truth in truths if truth)
    length = len(instructions) + sum(truth.length for truth in truths if truth)
    return _Lowered(step, inputs, instructions, dtype, operands, length) if _fits(operands, length) else None


def _fits(operands: int, length: int) -> bool:
    kernels = graph_kernels(FLOAT32)
    return operands <= kernels.most_inputs and length <= kernels.most_instructions


def _join(own: _Lowered, last: _Lowered, reads: int) -> None:
    """Let a step join the pass that alone reads it, unless that would compute any element twice."""
    if own.step.output.shape != last.step.output.shape or own.dtype != last.dtype:
        return
    if own.step.output.dtype == bool:
        own.last = last
        return
    operands, length = last.operands + own.operands - reads, last.length + own.length
    if _fits(operands, length) and (own.repeated is None or last.repeated in (None, own.repeated)):
        own.last, last.operands, last.length, last.repeated = last, operands, length, last.repeated or own.repeated


def _merged(last: _Lowered, known: dict[Step | None, _Lowered]) -> Elementwise:
    inputs: list[Value] = []
    instructions: list[Instruction] = []
    names: list[str] = []
    numbers: dict[int, int] = {}  # by the values' identities. Those of instructions count down from -1, for now.

    def number_of(value: Value) -> int:
        if id(value) not in numbers:
            own = known.get(value.step) if isinstance(value, Tensor) else None
            if own and (own.last is last or value.dtype == bool):
                numbers[id(value)] = append(own)
            else:
                numbers[id(value)] = len(inputs)
                inputs.append(value)
        return numbers[id(value)]

    def append(own: _Lowered) -> int:
        places = [number_of(value) for value in own.inputs]
        for opcode, sources, activation in own.instructions:
            instructions.append(Instruction(opcode, tuple(places[source] for source in sources), activation))
            places.append(-len(instructions))
        names.extend(own.step.names)
        return places[-1]

    append(last)
    for index, (opcode, sources, activation) in enumerate(instructions):
        sources = tuple(source if source >= 0 else len(inputs) - 1 - source for source in sources)
        instructions[index] = Instruction(opcode, sources, activation)
    step = Elementwise(inputs, instructions, last.repeated is not None)
    step.output, step.number, step.names = last.step.output, last.step.number, list(dict.fromkeys(names))
    return step


def merge_passes(steps: Sequence[Step], results: Sequence[Value]) -> None:
    """Give the last tensor of each run one `Elementwise` step that computes the whole run."""
    known: dict[Step | None, _Lowered] = {}
    for step in steps:
        if lowered := _lower(step, known):
            known[step] = lowered
    # For each tensor, the passes that read it. None stands for any other reader.
    readers: dict[Tensor, list[_Lowered | None]] = {
        value.root: [None] for value in results if isinstance(value, Tensor)
    }
    changed: dict[_Lowered, None] = {}
    for step in reversed(steps):
        own, passes = known.get(step), readers.get(step.output, [None])
        if own and passes[0] and len(set(passes)) == 1:
            _join(own, passes[0], len(passes))
        last = own and (own.last or (own if step.output.dtype != bool else None))
        if last and (last is not own or isinstance(step, Function)):
            changed[last] = None
        # What is repeated is read at another size.
        reader = last if own and own.instructions else None
        for tensor in step.tensors:
            readers.setdefault(tensor.root, []).append(reader if tensor.parent is None else None)
    for merged in [_merged(last, known) for last in changed]:
        merged.output.step = merged

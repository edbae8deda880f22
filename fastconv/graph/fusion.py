"""Merge steps, so that each activation is written once."""

import collections
from collections.abc import Sequence

import numpy as np

from fastconv._conv.routes import Activation
from fastconv._core.arrays import FLOAT64
from fastconv.graph.convolutions import Convolve
from fastconv.graph.elementwise import NO_ACTIVATION, Curve, Map
from fastconv.graph.tensors import Function, Step, Tensor, Value, same_layout

_ROUNDINGS = (np.floor, np.ceil, np.rint, np.mod, np.fmod)
# Adding a number above this rounds off digits that show, and so does adding one that is then subtracted again.
_LARGEST_FOLDED_TERM = 1024
_CANCELLED_SHARE = 1 / 256


def needed_steps(results: Sequence[Value]) -> list[Step]:
    """The steps that `results` depend on, in order."""
    found: set[Step] = set()
    waiting = [value for value in results if isinstance(value, Tensor)]
    while waiting:
        step = waiting.pop().root.step
        if step is not None and step not in found:
            found.add(step)
            waiting += step.tensors
    return sorted(found, key=lambda step: step.number)


def count_readers(steps: Sequence[Step], results: Sequence[Value]) -> collections.Counter[Tensor]:
    """How often each tensor that owns memory is read."""
    read = [*results, *(tensor for step in steps for tensor in step.tensors)]
    return collections.Counter(value.root for value in read if isinstance(value, Tensor))


def fuse(results: Sequence[Value]) -> list[Step]:
    """Fold each `Map` into the step before it, wherever nothing else reads what lies between them."""
    for step in needed_steps(results):
        if isinstance(step, Map):
            _recognise_gate(step)
    steps = needed_steps(results)
    readers = count_readers(steps, results)
    literal = _rounding_idioms(steps)
    for step in steps:
        if not isinstance(step, Map):
            continue
        for value, factor, term in _readings(step):
            if not (isinstance(value, Tensor) and readers[value] == 1 and same_layout(value, step.output)):
                continue
            earlier = value.step
            # An activation folds without a change, and so does a convolution's residual.
            if step in literal and (step.arrays or (term is not None and isinstance(earlier, Map))):
                continue
            if (isinstance(earlier, Convolve) and _fold_into_convolution(earlier, factor, term, step)) or (
                isinstance(earlier, Map) and _fold_into_map(earlier, factor, term, step)
            ):
                # The merged step runs when the later one would have, once all its inputs are there.
                earlier.output, earlier.number, step.output.step = step.output, step.number, earlier
                earlier.names += [name for name in step.names if name not in earlier.names]
                break
    return needed_steps(results)


def _rounding_idioms(steps: Sequence[Step]) -> set[Step]:
    """The arithmetic that must round as it is written, because it rounds on purpose or leads to a step that does.

    Folding would reorder it, or round a product and a sum only once.
    """
    found: set[Step] = set()
    for step in reversed(steps):
        if step in found or _is_discontinuous(step) or _adds_to_round(step):
            found.add(step)
            if not isinstance(step, Map) or len(step.tensors) == 1:
                sources = (tensor.root.step for tensor in step.tensors)
                found.update(source for source in sources if source and _is_elementwise(source))
    return found


def _is_elementwise(step: Step) -> bool:
    return isinstance(step, Map) or (isinstance(step, Function) and step.is_elementwise)


def _is_discontinuous(step: Step) -> bool:
    if not (isinstance(step, Function) and step.is_elementwise):
        return False
    return step.function in _ROUNDINGS or step.output.dtype.kind != "f" or step.output.dtype == np.float16


def _adds_to_round(step: Step) -> bool:
    """Whether a step adds a huge constant, follows a convolution that does, or takes back what was added before."""
    if not isinstance(step, Map) or not isinstance(step.inputs[0], Tensor):
        return False
    earlier, term = step.inputs[0].step, step.inputs[2]
    added = earlier.bias if isinstance(earlier, Convolve) else earlier.inputs[2] if isinstance(earlier, Map) else None
    sizes = [np.abs(array).max(initial=0) if isinstance(array, np.ndarray) else 0 for array in (added, term)]
    if max(sizes) > _LARGEST_FOLDED_TERM:
        return True
    if not (isinstance(added, np.ndarray) and isinstance(term, np.ndarray) and all(sizes)):
        return False
    if added.size != term.size and 1 not in (added.size, term.size):
        return False
    return bool(np.abs(added.ravel() + term.ravel()).max() < _CANCELLED_SHARE * sizes[0])


def _readings(step: Map) -> Sequence[tuple[Value | None, Value | None, Value | None]]:
    """The ways to read a step as value, factor and term. Of two summands, the one computed last comes first."""
    value, factor, term = step.inputs
    if factor is None and isinstance(value, Tensor) and isinstance(term, Tensor):
        is_later = value.step and term.step and term.step.number > value.step.number
        return [(value, None, term), (term, None, value)][:: -1 if is_later else 1]
    return [(value, factor, term)]


def _recognise_gate(product: Map) -> None:
    """Exporters write swish as ``x * sigmoid(x)``, and hard swish likewise."""
    first, second, term = product.inputs
    if term is not None or not product.is_linear:
        return
    for value, gate in ((first, second), (second, first)):
        step = gate.step if isinstance(gate, Tensor) else None
        if not isinstance(step, Map) or step.inputs[0] is not value:
            continue
        _, slope, offset = step.inputs
        if step.curve == Curve.SIGMOID and slope is None and offset is None:
            product.curve = Curve.SWISH
        elif step.activation == Activation(1, 0, 1) and _is_number(slope) and _is_number(offset) and offset == 0.5:
            product.curve, product.activation = Curve.HARD_SWISH, Activation(float(np.asarray(slope)))
        else:
            continue
        product.inputs, product.names = [value, None, None], step.names + product.names
        return


def _is_number(value: Value | None) -> bool:
    return isinstance(value, np.ndarray) and value.ndim == 0


def _channel_vector(value: Value | None, step: Convolve) -> np.ndarray | None:
    """The value as one number for each output channel, if it is such a constant."""
    if not isinstance(value, np.ndarray):
        return None
    lengths = (1,) * (step.output.ndim - value.ndim) + value.shape
    if lengths[step.channel_axis] != value.size:
        return None
    vector = np.broadcast_to(value.ravel(), step.output.shape[step.channel_axis]).astype(FLOAT64)
    return vector if np.isfinite(vector).all() else None


def _fold_into_convolution(step: Convolve, factor: Value | None, term: Value | None, later: Map) -> bool:
    if step.activation != NO_ACTIVATION or later.curve != Curve.CLAMP:
        return False
    scale, shift, has_residual = _channel_vector(factor, step), _channel_vector(term, step), step.inputs[1] is not None
    if factor is not None and (scale is None or has_residual):
        return False
    if scale is not None and step.has_whole_weights:
        return False  # scaled, they would no longer give exact sums
    if term is not None and shift is None:
        if has_residual or not isinstance(term, Tensor) or not same_layout(term, later.output):
            return False
        step.inputs[1] = term
        term.root.pinned = True
    if scale is not None:
        step.scale = scale if step.scale is None else step.scale * scale
        step.bias = None if step.bias is None else step.bias * scale
    if shift is not None:
        step.bias = shift if step.bias is None else step.bias + shift
    later.output.pinned |= step.inputs[1] is not None
    step.activation = later.activation
    return True


def _fold_into_map(step: Map, factor: Value | None, term: Value | None, later: Map) -> bool:
    if not step.is_linear or factor is not None or (term is not None and step.inputs[2] is not None):
        return False
    if term is not None:
        step.inputs[2] = term
    step.curve, step.activation = later.curve, later.activation
    return True

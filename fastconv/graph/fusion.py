"""Merge steps, so that each activation is written once."""

import collections
import math
from collections.abc import Sequence

import numpy as np

from fastconv._core.activation import IDENTITY, Activation, prelu
from fastconv._core.arrays import FLOAT64
from fastconv._ops.operations import Operation
from fastconv.graph.convolutions import Convolve
from fastconv.graph.elementwise import Elementwise, Map
from fastconv.graph.gates import as_affine, is_moderate, recognise_gate, sole_opcode
from fastconv.graph.passes import merge_passes
from fastconv.graph.statistics import Reduction
from fastconv.graph.tensors import (
    Function,
    Step,
    Tensor,
    Value,
    channels_last,
    same_layout,
    transpose,
    with_leading_ones,
)
from fastconv.graph.upsampling import without_enlargement

_ROUNDINGS = (np.floor, np.ceil, np.rint, np.mod, np.fmod)
# Adding a number above this rounds off digits that show, and so does adding one that is then subtracted again.
_LARGEST_FOLDED_TERM = 1024
_CANCELLED_SHARE = 1 / 256
_FEWEST_MAPPED_CHANNELS = 16  # of a convolution's input; fewer are mapped faster by a pass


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


def fuse(results: Sequence[Value], precision: str = "full") -> list[Step]:
    """Fold elementwise steps into the steps next to them, wherever nothing else reads what lies between them."""
    steps = needed_steps(results)
    literal = _rounding_idioms(steps)
    for step in steps:
        step.use_precision(precision)
        if isinstance(step, Map) and step not in literal:
            recognise_gate(step)
    steps = needed_steps(results)
    readers = count_readers(steps, results)
    for step in steps:
        if _is_elementwise(step) and not _fold(step, readers, step in literal):
            _fold_through_transpose(step, readers, step in literal)
    for step in steps:
        if isinstance(step, Convolve):
            _map_input(step, readers, literal)
            if isinstance(result := without_enlargement(step, readers), Tensor):
                _replace(step, result)
    for result in results:
        # Were it written in C order, it would no longer lie as its addend does.
        if isinstance(result, Tensor) and isinstance(result.step, Convolve) and result.step.inputs[2] is not None:
            result.pinned = True
    merge_passes(needed_steps(results), results)
    return needed_steps(results)


def _take_names(step: Step, *others: Step) -> None:
    step.names = list(dict.fromkeys(name for other in others for name in other.names))


def _replace(step: Step, result: Tensor) -> None:
    """Let the new steps that lead to `result` compute a step's output, at its place in the order."""
    new, waiting = [], [result]
    while waiting:
        if (found := waiting.pop().root.step) and found.number > step.number:
            new.append(found)
            waiting += found.tensors
    new.sort(key=lambda found: found.number)
    for place, found in enumerate(new, 1 - len(new)):
        found.number, found.names = step.number + place / len(new), list(step.names)
    step.output.pinned |= result.pinned
    new[-1].output, step.output.step = step.output, new[-1]


def _fold(step: Step, readers: collections.Counter[Tensor], is_literal: bool) -> bool:
    """Let the step before an elementwise step do its work too, if it can."""
    for value, factor, term in _readings(step):
        if not (isinstance(value, Tensor) and readers[value] == 1 and same_layout(value, step.output)):
            continue
        earlier = value.step
        if not isinstance(earlier, Convolve | Map | Reduction):
            is_sum = isinstance(step, Map) and factor is None and not isinstance(term, np.ndarray)
            if not (earlier and is_sum and earlier.absorb(term, step.activation)):  # type: ignore[attr-defined]
                continue
            step.output.pinned = folds = True
        elif isinstance(earlier, Reduction):
            folds = _fold_into_norm(earlier, factor, term, step)
        elif not isinstance(step, Map):
            folds = _fold_prelu(earlier, step) or (not is_literal and _fold_after_activation(earlier, step))
        elif is_literal and (step.arrays or (term is not None and isinstance(earlier, Map))):
            continue  # an activation folds without a change, and so does a convolution's residual
        elif isinstance(earlier, Convolve):
            folds = _fold_into_convolution(earlier, factor, term, step) or _fold_addend(earlier, factor, term, step)
        else:
            folds = _fold_into_map(earlier, factor, term, step)
        if not folds and isinstance(step, Map) and isinstance(earlier, Convolve | Map):
            folds = _fold_after_activation(earlier, step)
        if folds:
            # The merged step runs when the later one would have, once all its inputs are there.
            earlier.output, earlier.number, step.output.step = step.output, step.number, earlier
            _take_names(earlier, earlier, step)
            return True
    return False


def _fold_through_transpose(step: Step, readers: collections.Counter[Tensor], is_literal: bool) -> None:
    """Fold a `Map` into a convolution whose output it reads transposed, and transpose the result instead."""
    for view in step.tensors if isinstance(step, Map) else ():
        source, order = view.parent, view.transposition
        if not (source and order and isinstance(source.step, Convolve) and same_layout(view, step.output)):
            continue
        if any(tensor.ndim != view.ndim for tensor in step.tensors):
            return
        back, inputs = [order.index(axis) for axis in range(view.ndim)], []
        for value in step.inputs:
            if isinstance(value, np.ndarray):
                value = value.reshape(with_leading_ones(value.shape, view.ndim))
            inputs.append(source if value is view else None if value is None else transpose(value, back))
        moved, output = step.copy(inputs), step.output
        moved.number, moved.output = step.number, Tensor(source.shape, source.dtype, source.strides)
        if _fold(moved, readers, is_literal):
            # Steps that were traced after it rely on its strides.
            moved.output.pinned, readers[moved.output] = True, readers[output]
            output.step, output.parent, output.transposition = None, moved.output, order
            return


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
    return isinstance(step, Elementwise) or (isinstance(step, Function) and step.is_elementwise)


def _is_discontinuous(step: Step) -> bool:
    if not (isinstance(step, Function) and step.is_elementwise):
        return False
    return step.function in _ROUNDINGS or step.output.dtype.kind != "f" or step.output.dtype == np.float16


def _adds_to_round(step: Step) -> bool:
    """Whether a step adds a huge constant, follows a convolution that does, or takes back what was added before."""
    if not (isinstance(step, Map) and isinstance(step.inputs[0], Tensor) and step.arrays):
        return False
    earlier, term = step.inputs[0].step, step.inputs[2]
    added = earlier.bias if isinstance(earlier, Convolve) else earlier.inputs[2] if isinstance(earlier, Map) else None
    sizes = [_largest_magnitude(added), _largest_magnitude(term)]
    if max(sizes) > _LARGEST_FOLDED_TERM:
        return True
    if not (isinstance(added, np.ndarray) and isinstance(term, np.ndarray) and all(sizes)):
        return False
    if added.size != term.size and 1 not in (added.size, term.size):
        return False
    return bool(np.abs(added.ravel() + term.ravel()).max() < _CANCELLED_SHARE * sizes[0])


def _largest_magnitude(value: Value | None) -> float:
    if not isinstance(value, np.ndarray):
        return 0
    return abs(value.item()) if value.size == 1 else np.abs(value).max(initial=0)


def _readings(step: Step) -> Sequence[tuple[Value | None, Value | None, Value | None]]:
    """The ways to read a step as value, factor and term. Of two summands, the one computed last comes first."""
    if not isinstance(step, Map):
        return [(step.inputs[0], None, None)]
    value, factor, term = step.inputs
    if factor is None and isinstance(value, Tensor) and isinstance(term, Tensor):
        is_later = value.step and term.step and term.step.number > value.step.number
        return [(value, None, term), (term, None, value)][:: -1 if is_later else 1]
    return [(value, factor, term)]


def _channel_vector(value: Value | None, step: Convolve) -> np.ndarray | None:
    """The value as one number for each output channel, if it is such a constant."""
    if not isinstance(value, np.ndarray):
        return None
    lengths = with_leading_ones(value.shape, step.output.ndim)
    if lengths[step.channel_axis] != value.size:
        return None
    vector = np.full(step.output.shape[step.channel_axis], value.ravel(), FLOAT64)
    return vector if np.isfinite(vector).all() else None


def _fold_into_convolution(step: Convolve, factor: Value | None, term: Value | None, later: Map) -> bool:
    if step.activation != IDENTITY or step.inputs[2] is not None:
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
    step.activation = later.activation
    return True


def _fold_into_norm(step: Reduction, factor: Value | None, term: Value | None, later: Step) -> bool:
    """An activation, and then a sum."""
    if step.kind != Operation.NORMALIZE or factor is not None or step.inputs[4] is not None:
        return False
    if term is not None:
        if not (isinstance(term, Tensor) and isinstance(later, Map) and later.is_linear):
            return False
        step.inputs[4] = term
    elif step.activation != IDENTITY:
        return False
    elif isinstance(later, Map):
        step.activation = later.activation
    elif sole_opcode(later) == "leak" and isinstance(later.inputs[1], np.ndarray):
        step.activation, step.inputs[3] = Activation(kind="prelu"), later.inputs[1]
    else:
        return False
    return True


def _fold_addend(step: Convolve, factor: Value | None, term: Value | None, later: Map) -> bool:
    """A sum after the activation. Its other term may be a part of a larger tensor."""
    if not (isinstance(term, Tensor) and factor is None and later.is_linear and step.inputs[2] is None):
        return False
    if term.shape != later.output.shape or term.strides[step.channel_axis] != term.dtype.itemsize:
        return False
    step.inputs[2] = term
    later.output.pinned |= step.inputs[1] is not None
    return True


def _fold_prelu(step: Convolve | Map, later: Step) -> bool:
    if not (isinstance(step, Convolve) and sole_opcode(later) == "leak"):
        return False
    slopes = _channel_vector(later.inputs[1], step)
    if slopes is None or step.activation != IDENTITY or step.inputs[2] is not None:
        return False
    step.activation = prelu(slopes)
    later.output.pinned |= step.inputs[1] is not None
    return True


def _fold_after_activation(step: Convolve | Map, later: Step) -> bool:
    """A scale and a shift by numbers."""
    affine, activation = as_affine(later), step.activation
    if affine is None or activation == IDENTITY or (isinstance(step, Convolve) and step.inputs[2] is not None):
        return False
    _, scale, shift = affine
    # A clamp keeps whole numbers whole, and their quotients would be inexact as products.
    is_inexact = isinstance(later, Function) and abs(math.frexp(scale)[0]) != 0.5
    if not is_moderate(activation.scale * scale) or (is_inexact and activation.kind in ("clamp", "prelu")):
        return False
    step.activation = activation._replace(scale=activation.scale * scale, shift=activation.shift * scale + shift)
    later.output.pinned |= isinstance(step, Convolve) and step.inputs[1] is not None
    return True


def _map_input(step: Convolve, readers: collections.Counter[Tensor], literal: set[Step]) -> None:
    """Let a pointwise convolution scale, shift and clamp as it loads: squeeze-excite, or a batch norm before it."""
    view = step.inputs[0]
    mapped = view.parent if isinstance(view, Tensor) and view.transposition else None
    if not (mapped and isinstance(earlier := mapped.step, Map) and readers[mapped] == 1 and earlier not in literal):
        return
    order = channels_last(mapped.ndim)
    if not (step.is_matrix_product and view.transposition == order and earlier.activation.is_clamp):  # type: ignore[union-attr]
        return
    value, factor, term = earlier.inputs
    if isinstance(factor, Tensor) and factor.size > value.size:  # type: ignore[union-attr]
        value, factor = factor, value
    channels = mapped.shape[1]
    if not (isinstance(value, Tensor) and value.shape == mapped.shape and value.strides[1] == value.dtype.itemsize):
        return
    if channels < _FEWEST_MAPPED_CHANNELS or (value.step and _is_elementwise(value.step) and readers[value] == 1):
        return
    shape, vectors = (1, channels, *[1] * (mapped.ndim - 2)), []
    for vector, neutral in ((factor, 1), (term, -0.0)):
        if isinstance(vector, Tensor):
            if vector.shape[1:] != shape[1:]:
                return
            vectors.append(transpose(vector, order))
            continue
        constant = np.asarray(neutral if vector is None else vector, value.dtype)
        if constant.size > 1 and with_leading_ones(constant.shape, mapped.ndim) != shape:
            return
        vectors.append(np.full(shape, constant, value.dtype).transpose(order))
    step.inputs[0], step.inputs[3:], step.input_clamp = transpose(value, order), vectors, earlier.activation
    _take_names(step, earlier, step)

"""Convolve a map before it is enlarged by repeating its pixels, which takes fewer products.

Whether that is done depends on no lengths but those in an `Enlargement`, because a `Template` compares only these.
"""

import collections
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastconv._conv.spec import ConvSpec
from fastconv._core.arrays import FLOAT64
from fastconv._core.geometry import Shape, padding_pairs, windows
from fastconv.graph.convolutions import Convolve
from fastconv.graph.elementwise import Elementwise, Map
from fastconv.graph.movement import Concatenation, concatenate, pad, repeat
from fastconv.graph.tensors import Tensor, Value, channels_last, transpose

_FEWEST_JOINED_CHANNELS = 32  # that are enlarged; fewer save less than the sum of two convolutions costs
_MOST_CHANNEL_PAIRS = 128 * 64  # wider layers come with small maps, where a fourth tap costs more than it saves
#: Which of a window's three taps see a pixel, for each of the four outputs that it reaches when it is doubled.
_TAPS_BY_OUTPUT = np.array([[0, 0, 1], [0, 1, 1], [1, 1, 0], [1, 0, 0]], FLOAT64)

# Plans for different shapes share these, and so the weights that are packed from them.
_summed: weakref.WeakValueDictionary[tuple[object, ...], np.ndarray] = weakref.WeakValueDictionary()


class Enlargement(NamedTuple):
    """A tensor's first or last channels, which repeat the pixels of a smaller one."""

    channels: range
    factors: Shape


class _Parts(NamedTuple):
    enlargement: Enlargement
    enlarged: Tensor
    small: Tensor
    #: What is concatenated with it.
    others: Sequence[Any]

    def shares(self, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weights of the enlarged channels and of the others. As views, they are packed once for all sizes."""
        start, stop = self.enlargement.channels.start, self.enlargement.channels.stop
        return weight[:, start:stop], weight[:, :start] if start else weight[:, stop:]


def _cuts(tensor: Tensor) -> Iterator[_Parts]:
    """The ways to cut a tensor into an enlarged part and others."""
    step = tensor.step
    values = step.inputs if isinstance(step, Concatenation) and step.axis == 1 else [tensor]
    for index in {0, len(values) - 1}:
        part = values[index]
        if not (isinstance(part, Tensor) and isinstance(source := part.step, Elementwise) and source.repeats):
            continue
        small = source.tensors[0]
        if not source.instructions and small.ndim > 2 and small.size and small.shape[:2] == part.shape[:2]:
            factors = tuple([new // old for new, old in zip(part.shape[2:], small.shape[2:], strict=True)])
            start = tensor.shape[1] - part.shape[1] if index else 0
            enlargement = Enlargement(range(start, start + part.shape[1]), factors)
            yield _Parts(enlargement, part, small, values[:index] + values[index + 1 :])


def enlargements(tensor: Tensor) -> set[Enlargement]:
    return {parts.enlargement for parts in _cuts(tensor)}


def without_enlargement(step: Convolve, readers: collections.Counter[Tensor]) -> Value | None:
    """The same result from new steps, if the convolution alone reads an enlarged map and they do less work."""
    view = step.inputs[0]
    if not (isinstance(view, Tensor) and view.parent and view.transposition == channels_last(view.ndim)):
        return None
    if step.channel_axis != 1 or readers[view.parent] != 1 or any(value is not None for value in step.inputs[1:]):
        return None
    for parts in _cuts(view.parent):
        if readers[parts.enlarged] != 1 or not all(isinstance(value, Tensor) and value.size for value in parts.others):
            continue
        if result := _pointwise(step, parts) or _transposed(step, parts):
            return result
    return None


def _pointwise(step: Convolve, parts: _Parts) -> Value | None:
    """The products of each pixel are made once, and then repeated."""
    if not step.is_matrix_product:
        return None
    if parts.others and (parts.small.shape[1] < _FEWEST_JOINED_CHANNELS or step.activation.kind == "prelu"):
        return None
    share = _share(step, parts.small, parts.shares(step.weight)[0], step.spec, parts.small.shape[2:])
    share.bias = step.bias
    enlarged = repeat(share.output, dict(enumerate(step.output.shape[2:], 2)))
    if parts.others:
        # One pass then repeats, adds and activates.
        return Map(_other_share(step, parts).output, None, enlarged, step.activation).result()
    share.activation = step.activation
    return enlarged


def _transposed(step: Convolve, parts: _Parts) -> Value | None:
    """A window of three on doubled pixels sees only two, as in a transposed convolution of stride 2."""
    spec, weight = step.spec, parts.shares(step.weight)[0]
    small: Value = parts.small
    if spec.transposed or spec.groups != 1 or not 0 < len(weight) * small.shape[1] <= _MOST_CHANNEL_PAIRS:
        return None
    axes = windows(parts.enlarged.shape[2:], weight.shape[2:], spec.stride, spec.dilation)
    if {(axis.kernel, axis.stride, axis.dilation) for axis in axes} != {(3, 1, 1)}:
        return None
    if set(parts.enlargement.factors) != {2} or set(np.ravel(padding_pairs(spec.padding, axes))) != {1}:
        return None
    if parts.others and small.shape[1] < len(weight):
        return None  # the outputs would be summed twice to save few products
    margin = int(spec.padding_mode != "zeros")
    if margin:
        # A reflection meets the other copy of the outermost pixel.
        border = "circular" if spec.padding_mode == "circular" else "replicate"
        small = pad(small, [(0, 0)] * 2 + [(1, 1)] * spec.rank, border)
    spec = spec._replace(stride=2, padding=1 + 2 * margin, padding_mode="zeros", transposed=True)
    last = _share(step, small, _summed_taps(weight), spec, step.output.shape[2:])
    if parts.others:
        residual, last = last.output, _other_share(step, parts)
        last.inputs[1] = residual
        residual.pinned = last.output.pinned = True
    last.bias, last.activation = step.bias, step.activation
    return last.output


def _summed_taps(weight: np.ndarray) -> np.ndarray:
    key = (weight.ctypes.data, weight.shape, weight.strides, weight.dtype)
    summed = _summed.get(key)
    if summed is None:
        summed = weight.swapaxes(0, 1)
        with np.errstate(all="ignore"):
            for _ in weight.shape[2:]:
                summed = np.tensordot(summed, _TAPS_BY_OUTPUT, (2, 1))
            _summed[key] = summed = summed.astype(weight.dtype, order="C")
        # The address stands for the values only as long as the weights live.
        weakref.finalize(summed, lambda _: None, weight)
    return summed


def _other_share(step: Convolve, parts: _Parts) -> Convolve:
    input = concatenate(*parts.others, axis=1) if parts.others[1:] else parts.others[0]
    return _share(step, input, parts.shares(step.weight)[1], step.spec, step.output.shape[2:])


def _share(step: Convolve, input: Value, weight: np.ndarray, spec: ConvSpec, size: Shape) -> Convolve:
    """Some of a step's products, without its bias and its activation."""
    order = channels_last(input.ndim)
    share = Convolve(transpose(input, order), weight, 1, spec)
    share.scale = step.scale
    share.emit((*step.output.shape[:2], *size), step.output.dtype, order)
    return share

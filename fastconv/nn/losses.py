"""Losses. Each takes a model's output and a target, and returns the mean loss and its gradient for the output."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastconv._core import runtime
from fastconv._core.activation import ACTIVATIONS
from fastconv._core.arrays import as_array, check_real
from fastconv._core.geometry import Shape, divide_up
from fastconv._ops import layer_kernels
from fastconv._ops.elementwise import Instruction, bind_pass
from fastconv.nn._arguments import number
from fastconv.nn._context import context
from fastconv.nn._passes import channels_last, dense, new_dense
from fastconv.nn._running import checked_batch

Loss = Callable[[Any, Any], tuple[float, Any]]
_LOGITS_IN_A_TASK = 2048


class Scored(NamedTuple):
    """What training needs to know of a loss of classes, which may have been called inside a user's function."""

    function: str  #: that the loss applies to the logits, as in `Squashed`; empty if it takes probabilities
    logits: Any
    mean: float
    gradient: np.ndarray
    total: float  #: the mean's numerator
    weight: float  #: and its denominator
    labels: np.ndarray | None = None  #: flat, with -1 for the ignored ones
    shares: np.ndarray | None = None  #: in place of labels, a row for each; of a binary loss, its target


def _reported(scored: Scored) -> tuple[float, np.ndarray]:
    if context.scored is not None:
        context.scored.append(scored)
    return scored.mean, scored.gradient


def _without_unit_axes(shape: Shape) -> list[int]:
    return [length for length in shape if length != 1]


def _checked_target(target: ArrayLike) -> np.ndarray:
    target = as_array(target, "target")
    if target.dtype.kind in "OSU":
        raise TypeError(
            f"target must hold numbers, got dtype {target.dtype}; np.unique(names, return_inverse=True) numbers classes"
        )
    check_real(target.dtype, "target")
    return target


def _checked_labels(labels: np.ndarray, classes: int, ignore_index: int | None) -> np.ndarray:
    """Flat int64 labels, with -1 for the ignored ones."""
    labels = labels.reshape(-1)
    ignored = labels == ignore_index
    right = (labels >= 0) & (labels < classes)
    if labels.dtype.kind == "f":
        right &= labels == np.floor(labels)
    if not (right | ignored).all():
        raise ValueError(
            f"label {labels[~(right | ignored)][0]} is not one of the model's {classes} classes, 0 to {classes - 1}, "
            f"nor ignore_index={ignore_index}"
        )
    return np.where(ignored, np.int64(-1), labels.astype(np.int64))


def cross_entropy(
    logits: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> tuple[float, np.ndarray]:
    """The cross entropy between the softmax of the logits and a target.

    To train with options, pass ``loss=functools.partial(nn.cross_entropy, ignore_index=255)``.

    Parameters
    ----------
    logits : array_like
        Shape (batch, classes), or (batch, classes, *spatial) for a class at each pixel.
    target : array_like
        Labels, in the logits' shape without the classes; or one-hot or soft targets, in the logits' shape.
    weight : array_like, optional
        A weight for each class. With labels, the mean is over the sum of their weights, as in PyTorch.
    ignore_index : int
        A label that adds neither loss nor gradient. If all labels are ignored, the loss is 0.
    label_smoothing : float
        The share of each target that is spread evenly over all classes.

    Examples
    --------
    >>> from fastconv import nn
    >>> loss, gradient = nn.cross_entropy([[0.0, 0.0]], [1])
    >>> round(loss, 4), gradient
    (0.6931, array([[ 0.5, -0.5]]))
    """
    given, logits, target = logits, dense(checked_batch(logits, "logits")), _checked_target(target)
    if logits.ndim < 2 or logits.shape[1] < 2:
        raise ValueError(
            f"logits must have shape (batch, classes, ...) with at least 2 classes, got shape {logits.shape}; "
            "for a single output use binary_cross_entropy_with_logits or mse_loss"
        )
    classes, dtype, per_pixel = logits.shape[1], logits.dtype, (len(logits), *logits.shape[2:])
    weights = np.ones(classes, dtype) if weight is None else np.ascontiguousarray(weight, dtype)
    if weights.shape != (classes,) or not (weights >= 0).all():
        raise ValueError(f"weight must have a value of at least 0 for each of the {classes} classes, got {weights}")
    rows, labels, shares = channels_last(logits).reshape(-1, classes), None, None
    if target.shape == logits.shape:
        shares, total = channels_last(dense(target, dtype)).reshape(rows.shape), float(len(rows))
        if shares.min() < 0:
            raise ValueError(f"a target of the logits' shape must hold probabilities, got {shares.min()}")
    elif _without_unit_axes(target.shape) == _without_unit_axes(per_pixel):
        labels = _checked_labels(target, classes, ignore_index)
        total = float(np.sum(np.bincount(labels + 1, minlength=classes + 1)[1:] * weights))
    else:
        raise ValueError(
            f"target must have shape {per_pixel} for labels or {logits.shape} for probabilities, got {target.shape}"
        )
    gradient, losses = new_dense(logits.shape, dtype), np.empty(min(divide_up(rows.size, _LOGITS_IN_A_TASK), len(rows)))
    layer_kernels(dtype).cross_entropy(
        *(rows, labels, shares, weights, number(label_smoothing, "label_smoothing", 0, 1), 1 / total if total else 0),
        *(channels_last(gradient).reshape(rows.shape), losses, runtime.threads_for(30 * rows.size)),
    )
    loss = float(losses.sum())
    return _reported(Scored("softmax 1", given, loss / total if total else 0.0, gradient, loss, total, labels, shares))


def _paired(output: ArrayLike, target: ArrayLike, probabilities: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The output, the target in its shape and layout, and an array for the gradient. Nothing is ever broadcast."""
    output, target = dense(checked_batch(output, "output")), _checked_target(target)
    if _without_unit_axes(target.shape) != _without_unit_axes(output.shape):
        raise ValueError(f"target must have the output's shape {output.shape}, got shape {target.shape}")
    target = dense(target.reshape(output.shape), output.dtype)
    if probabilities:
        _check_probabilities(target, "target", "")
    return output, target, new_dense(output.shape, output.dtype)


def _check_probabilities(values: np.ndarray, name: str, hint: str) -> None:
    if values.min() < 0 or values.max() > 1:
        raise ValueError(f"{name} must be from 0 to 1, got values from {values.min()} to {values.max()}{hint}")


@np.errstate(all="ignore")
def mse_loss(output: ArrayLike, target: ArrayLike) -> tuple[float, np.ndarray]:
    """The mean squared error."""
    output, target, gradient = _paired(output, target, False)
    np.subtract(output, target, out=gradient)
    loss = np.square(gradient, out=new_dense(output.shape, output.dtype)).mean()
    gradient *= 2 / output.size
    return float(loss), gradient


@np.errstate(all="ignore")
def binary_cross_entropy(probabilities: ArrayLike, target: ArrayLike) -> tuple[float, np.ndarray]:
    """The cross entropy of probabilities, such as a `Sigmoid`'s. Logarithms stop at -100, as in PyTorch."""
    output, target, gradient = _paired(probabilities, target, True)
    _check_probabilities(output, "probabilities", "; for scores use binary_cross_entropy_with_logits")
    terms = target * np.maximum(np.log(output), -100) + (1 - target) * np.maximum(np.log1p(-output), -100)
    np.divide(output - target, np.maximum(output * (1 - output), 1e-12) * output.size, out=gradient)
    loss = -float(terms.mean())
    return _reported(Scored("", probabilities, loss, gradient, loss * output.size, output.size, shares=target))


@np.errstate(all="ignore")
def binary_cross_entropy_with_logits(logits: ArrayLike, target: ArrayLike) -> tuple[float, np.ndarray]:
    """`binary_cross_entropy` of the logits' sigmoid, but accurate however large they are."""
    output, target, gradient = _paired(logits, target, True)
    terms = np.abs(output, out=new_dense(output.shape, output.dtype))
    np.log1p(np.exp(np.negative(terms, out=terms), out=terms), out=terms)
    np.subtract(np.greater(output, 0, out=gradient), target, out=gradient)
    terms += np.multiply(gradient, output, out=gradient)
    bind_pass(gradient, [output], [Instruction("activate", (0,), ACTIVATIONS["sigmoid"])])()
    np.subtract(gradient, target, out=gradient)
    gradient /= output.size
    loss = float(terms.mean())
    return _reported(Scored("sigmoid", logits, loss, gradient, loss * output.size, output.size, shares=target))

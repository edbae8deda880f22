"""Losses. Each takes a model's output and a target, and returns the mean loss and its gradient for the output."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike

from fastconv._core import runtime
from fastconv._core.activation import ACTIVATIONS
from fastconv._core.arrays import as_array, check_real, empty, working_dtype
from fastconv._core.geometry import Shape, divide_up
from fastconv._ops import layer_kernels
from fastconv._ops.elementwise import Instruction, bind_copy, bind_pass
from fastconv.graph import operators
from fastconv.graph.differentiation import PassCache
from fastconv.graph.symbols import Symbol, current
from fastconv.graph.tensors import channels_last
from fastconv.nn._arguments import number
from fastconv.nn._context import context, setting
from fastconv.nn._running import checked_batch, recorded, tracing

#: It returns a number, or that and its gradient for the output.
Loss = Callable[[Any, Any], Any]
_Function = TypeVar("_Function", bound=Callable[..., Any])
_LOGITS_IN_A_TASK = 2048
_SIGMOID = ACTIVATIONS["sigmoid"]
_plans = PassCache()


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


def with_gradient(loss: Callable[..., Any]) -> Callable[..., tuple[float, np.ndarray]]:
    """Turn a loss that returns only a number into one that also returns its gradient for the output.

    `fit` and `train_step` do this themselves. The loss is traced as a layer's `forward` is.

    Examples
    --------
    >>> import numpy as np
    >>> from fastconv import nn
    >>> nn.with_gradient(lambda output, target: np.sum(output * target))([1.0, 2.0], np.array([3.0, 4.0]))
    (11.0, array([3., 4.]))
    """

    def traced(output: ArrayLike, *arguments: Any, **options: Any) -> tuple[float, np.ndarray]:
        def number_of(symbol: Symbol) -> Symbol:
            recording: Any = current.recording
            result = recording.scope("the loss", loss, symbol, *arguments, **options)
            if not recording.fault and not (isinstance(result, Symbol) and result._is_followed and result.size == 1):
                raise TypeError(
                    "loss must return a pair (loss, gradient for the output), or one number that is computed from "
                    f"the output; got {f'shape {result.shape}' if np.ndim(result) else type(result).__name__}"
                )
            return result

        output = checked_batch(output, "output")
        with setting(squashed=None, observer=None):
            value, backward = recorded(None, _plans, number_of, [output.astype(_float_dtype(output), copy=False)], True)
        gradient = backward(np.ones_like(value))  # type: ignore[misc]
        return float(value.item()), gradient

    return traced


def _traceable(loss: _Function) -> _Function:
    """Inside a loss that is traced, the first result of a built-in one has a gradient."""

    @functools.wraps(loss)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        if not (arguments and isinstance(output := arguments[0], Symbol) and output._recording is current.recording):
            return loss(*arguments, **options)
        rest = [np.asarray(each) if isinstance(each, Symbol) else each for each in arguments[1:]]
        options = {name: np.asarray(each) if isinstance(each, Symbol) else each for name, each in options.items()}
        output._recording.note_constant()
        with tracing(None):
            value, gradient = loss(output._computed(), *rest, **options)
        value = np.array(value, gradient.dtype)
        return output._recording.opaque([output], [value], lambda found: [gradient * found[0]])[0], gradient

    return cast(_Function, wrapper)


def _float_dtype(array: np.ndarray) -> np.dtype:
    return working_dtype(input=array.dtype)


def _new_dense(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """An array with its channels last in memory, as layers hand them on."""
    order = channels_last(len(shape)) if len(shape) > 1 else (0,)
    return empty([shape[axis] for axis in order], dtype).transpose(np.argsort(order))


def _dense(array: np.ndarray, dtype: np.dtype | None = None) -> np.ndarray:
    dtype, moved = (
        _float_dtype(array) if dtype is None else dtype,
        array.transpose(channels_last(array.ndim)) if array.ndim > 1 else array,
    )
    if array.dtype == dtype and array.flags.aligned and moved.flags.c_contiguous:
        return array
    result = _new_dense(array.shape, dtype)
    bind_copy(result, array)()
    return result


def _rows(dense: np.ndarray) -> np.ndarray:
    return dense.transpose(channels_last(dense.ndim)).reshape(-1, dense.shape[1])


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
            f"label {labels[~(right | ignored)][0]} is not one of the model's {classes} classes, 0 to {classes - 1}"
            + f", nor ignore_index={ignore_index}" * (ignore_index is not None)
        )
    return np.where(ignored, np.int64(-1), labels.astype(np.int64))


@_traceable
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
    given, logits, target = logits, _dense(checked_batch(logits, "logits")), _checked_target(target)
    if logits.ndim < 2 or logits.shape[1] < 2:
        raise ValueError(
            f"logits must have shape (batch, classes, ...) with at least 2 classes, got shape {logits.shape}; "
            "for a single output use binary_cross_entropy_with_logits or mse_loss"
        )
    classes, dtype, per_pixel = logits.shape[1], logits.dtype, (len(logits), *logits.shape[2:])
    weights = np.ones(classes, dtype) if weight is None else np.ascontiguousarray(weight, dtype)
    if weights.shape != (classes,) or not (weights >= 0).all():
        raise ValueError(f"weight must have a value of at least 0 for each of the {classes} classes, got {weights}")
    rows, labels, shares = _rows(logits), None, None
    if target.shape == logits.shape:
        shares, total = _rows(_dense(target, dtype)), float(len(rows))
        if shares.min() < 0:
            raise ValueError(f"a target of the logits' shape must hold probabilities, got {shares.min()}")
    elif _without_unit_axes(target.shape) == _without_unit_axes(per_pixel):
        labels = _checked_labels(target, classes, ignore_index)
        total = float(np.sum(np.bincount(labels + 1, minlength=classes + 1)[1:] * weights))
    else:
        raise ValueError(
            f"target must have shape {per_pixel} for labels or {logits.shape} for probabilities, got {target.shape}"
        )
    gradient, losses = (
        _new_dense(logits.shape, dtype),
        np.empty(min(divide_up(rows.size, _LOGITS_IN_A_TASK), len(rows))),
    )
    layer_kernels(dtype).cross_entropy(
        *(rows, labels, shares, weights, number(label_smoothing, "label_smoothing", 0, 1), 1 / total if total else 0),
        *(_rows(gradient), losses, runtime.threads_for(30 * rows.size)),
    )
    loss = float(losses.sum())
    return _reported(Scored("softmax 1", given, loss / total if total else 0.0, gradient, loss, total, labels, shares))


def _paired(output: ArrayLike, target: ArrayLike, probabilities: bool) -> tuple[np.ndarray, np.ndarray]:
    """The output, and the target in its shape and layout. Nothing is ever broadcast."""
    output, target = _dense(checked_batch(output, "output")), _checked_target(target)
    if _without_unit_axes(target.shape) != _without_unit_axes(output.shape):
        raise ValueError(f"target must have the output's shape {output.shape}, got shape {target.shape}")
    target = _dense(target.reshape(output.shape), output.dtype)
    if probabilities:
        _check_probabilities(target, "target", "")
    return output, target


def _check_probabilities(values: np.ndarray, name: str, hint: str) -> None:
    if values.min() < 0 or values.max() > 1:
        raise ValueError(f"{name} must be from 0 to 1, got values from {values.min()} to {values.max()}{hint}")


@_traceable
@np.errstate(all="ignore")
def mse_loss(output: ArrayLike, target: ArrayLike) -> tuple[float, np.ndarray]:
    """The mean squared error."""
    output, target = _paired(output, target, False)
    gradient = np.empty_like(output)
    np.subtract(output, target, out=gradient)
    loss = np.square(gradient, out=np.empty_like(output)).mean()
    gradient *= 2 / output.size
    return float(loss), gradient


@_traceable
@np.errstate(all="ignore")
def binary_cross_entropy(probabilities: ArrayLike, target: ArrayLike) -> tuple[float, np.ndarray]:
    """The cross entropy of probabilities, such as a `Sigmoid`'s. Logarithms stop at -100, as in PyTorch."""
    output, target = _paired(probabilities, target, True)
    gradient = np.empty_like(output)
    _check_probabilities(output, "probabilities", "; for scores use binary_cross_entropy_with_logits")
    terms = target * np.maximum(np.log(output), -100) + (1 - target) * np.maximum(np.log1p(-output), -100)
    np.divide(output - target, np.maximum(output * (1 - output), 1e-12) * output.size, out=gradient)
    loss = -float(terms.mean())
    return _reported(Scored("", probabilities, loss, gradient, loss * output.size, output.size, shares=target))


@_traceable
@np.errstate(all="ignore")
def binary_cross_entropy_with_logits(logits: ArrayLike, target: ArrayLike) -> tuple[float, np.ndarray]:
    """`binary_cross_entropy` of the logits' sigmoid, but accurate however large they are."""
    output, target = _paired(logits, target, True)
    gradient = np.empty_like(output)
    terms = np.abs(output, out=np.empty_like(output))
    np.log1p(np.exp(np.negative(terms, out=terms), out=terms), out=terms)
    np.subtract(np.greater(output, 0, out=gradient), target, out=gradient)
    terms += np.multiply(gradient, output, out=gradient)
    bind_pass(gradient, [output], [Instruction("activate", (0,), _SIGMOID)])()
    np.subtract(gradient, target, out=gradient)
    gradient /= output.size
    loss = float(terms.mean())
    return _reported(Scored("sigmoid", logits, loss, gradient, loss * output.size, output.size, shares=target))


@_traceable
def l1_loss(output: ArrayLike, target: ArrayLike) -> tuple[float, np.ndarray]:
    """The mean absolute error."""
    output, target = _paired(output, target, False)
    return with_gradient(lambda output: abs(output - target).mean())(output)


@_traceable
def huber_loss(output: ArrayLike, target: ArrayLike, delta: float = 1.0) -> tuple[float, np.ndarray]:
    """The mean of half the squared error up to `delta`, beyond which it grows in a straight line."""
    output, target = _paired(output, target, False)
    if not number(delta, "delta", 0):
        raise ValueError("delta must be above 0")

    def loss(output: Any) -> Any:
        error = output - target
        slope = operators.detach(np.clip(error, -delta, delta))
        return (slope * (error - slope / 2)).mean()

    return with_gradient(loss)(output)


@_traceable
def dice_loss(logits: ArrayLike, target: ArrayLike, smooth: float = 1.0) -> tuple[float, np.ndarray]:
    """One minus the mean over the classes of ``(2 * sum(p * t) + smooth) / (sum(p + t) + smooth)``.

    The sums are over the whole batch. `p` is the softmax of the logits, whose shape is (batch, classes, *spatial), or
    their sigmoid if there is one class. `t` is the target: a mask from 0 to 1 for one class, and otherwise labels or
    one-hot targets as for `cross_entropy`.
    """
    given, logits, target = logits, _dense(checked_batch(logits, "logits")), _checked_target(target)
    if logits.ndim < 2:
        raise ValueError(f"logits must have shape (batch, classes, ...), got shape {logits.shape}")
    classes, per_pixel, labels = logits.shape[1], (len(logits), 1, *logits.shape[2:]), None
    axes, smooth = (0, *range(2, logits.ndim)), number(smooth, "smooth", 0)
    if classes > 1 and _without_unit_axes(target.shape) == _without_unit_axes(per_pixel):
        labels = _checked_labels(target, classes, None)
        target = labels.astype(logits.dtype).reshape(per_pixel)
    else:
        target = _paired(logits, target, True)[1]

    def loss(logits: Any) -> Any:
        shares = logits._recording.operand(target)
        if labels is not None:
            numbers = np.arange(classes, dtype=logits.dtype).reshape(-1, *[1] * (logits.ndim - 2))
            shares = (shares == numbers).astype(logits.dtype)
        found = operators.softmax(logits, axis=1) if classes > 1 else operators.activate(logits, activation=_SIGMOID)
        return 1 - ((2 * (found * shares).sum(axes) + smooth) / (found.sum(axes) + shares.sum(axes) + smooth)).mean()

    (mean, gradient), count = with_gradient(loss)(logits), len(logits)
    name, shares = ("softmax 1", _rows(target) if labels is None else None) if classes > 1 else ("sigmoid", target)
    return _reported(Scored(name, given, mean, gradient, mean * count, count, labels, shares))

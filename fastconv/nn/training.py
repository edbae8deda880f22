"""One step of training, and the loss of one batch."""

import contextlib
import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastconv._conv.spec import PRECISIONS
from fastconv._core.geometry import one_of
from fastconv.nn._context import context, interrupts_deferred, setting
from fastconv.nn._modes import start_training
from fastconv.nn._running import checked_gradient, checked_inputs, parts_of, run
from fastconv.nn.layer import Layer
from fastconv.nn.losses import Loss, Scored, cross_entropy, with_gradient
from fastconv.nn.optimizers import Optimizer

Losses = Loss | Sequence[Loss]
_gives_gradient: weakref.WeakKeyDictionary[Loss, bool] = weakref.WeakKeyDictionary()  # of the losses called so far


def _per_output(output: Any, target: Any, loss: Losses) -> list[tuple[Loss, Any, Any]]:
    """Each output with its loss and its target."""
    outputs = parts_of(output)
    losses = list(loss) if isinstance(loss, Sequence) else [loss] * len(outputs)
    if len(losses) != len(outputs) or not all(map(callable, losses)):
        raise ValueError(
            f"loss must be a function such as nn.mse_loss, or one for each of the {len(outputs)} outputs; got {loss!r}"
        )
    if isinstance(output, tuple) and not (isinstance(target, tuple | list) and len(target) == len(outputs)):
        raise ValueError(f"the model has {len(outputs)} outputs, so the target must be a tuple of as many arrays")
    return list(zip(losses, outputs, target if isinstance(output, tuple) else (target,), strict=True))


class Term(NamedTuple):
    """One output's loss on one batch. The mean over many batches is the sum of `total` over that of `weight`."""

    mean: float
    total: float
    weight: float
    scored: Scored | None
    output: np.ndarray
    target: object


def _loss_and_gradient(function: Loss, output: np.ndarray, target: object) -> Sequence[Any]:
    """Only a call shows that a loss returns just a number. From then on it is traced."""
    known = None
    with contextlib.suppress(TypeError):  # Not every callable can be a key.
        known = _gives_gradient.get(function)
    if known is not False:
        before = output if known else output.copy("K")  # The trial may change the output in place.
        result = function(output, target)
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        with contextlib.suppress(TypeError):
            _gives_gradient[function] = is_pair
        if is_pair:
            return result
        if output.flags.writeable:  # A model may pass its input on.
            output[...] = before
    return with_gradient(function)(output, target)


def _call_loss(function: Loss, output: np.ndarray, target: object) -> tuple[Term, np.ndarray]:
    context.scored = reports = []  # type: ignore[var-annotated]
    try:
        result = _loss_and_gradient(function, output, target)
    finally:
        context.scored = None
    mean, gradient = float(result[0]), checked_gradient(result[1], output.shape)
    scored = next((each for each in reports if each.logits is output), None)
    if scored and scored.mean == mean:
        return Term(mean, scored.total, scored.weight, scored, output, target), gradient
    return Term(mean, mean * len(output), len(output), scored, output, target), gradient


def _loss_term(function: Loss, output: np.ndarray, target: object, squashed: list[Any]) -> tuple[Term, np.ndarray]:
    """A loss that would squash the output of a `Softmax` or a `Sigmoid` again gets that layer's input instead."""
    term, gradient = _call_loss(function, output, target)
    name = term.scored.function if term.scored and term.scored.gradient is gradient else None
    for each in squashed:
        if each.output is output and each.function == name and output.shape[:2] == each.logits.shape[:2]:
            term, gradient = _call_loss(function, each.logits.reshape(output.shape), target)
            gradient = gradient.reshape(each.logits.shape)
            each.gradient = gradient if each.gradient is None else each.gradient + gradient
            return term._replace(output=output), np.zeros_like(output)
    return term, gradient


def _run_with_loss(model: Layer, x: Any, target: object, loss: Losses) -> tuple[list[Term], Any, Any]:
    """Each output's loss, the gradient, and the backward step."""
    context.squashed = squashed = []  # type: ignore[var-annotated]
    try:
        output, backward = run(model, x, False)
    finally:
        context.squashed = None
    terms, gradients = zip(*[_loss_term(*each, squashed) for each in _per_output(output, target, loss)], strict=True)
    return list(terms), gradients if isinstance(output, tuple) else gradients[0], backward


def check_model(model: object) -> None:
    if not isinstance(model, Layer):
        raise TypeError(f"model must be a layer of fastconv.nn, got {type(model).__module__}.{type(model).__name__}")


def checked_optimizer(optimizer: object) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be one such as nn.Adam(model.parameters()), got {optimizer!r:.60}")
    return optimizer


def train_step(
    model: Layer,
    optimizer: Optimizer,
    x: ArrayLike,
    target: object,
    loss: Losses = cross_entropy,
    *,
    clip_norm: float | None = None,
    precision: str = "full",
) -> float:
    """Run one batch forward and backward in training mode, update the weights, and return the loss before the update.

    A step is taken whole or not at all: after an error or Ctrl-C, weights, running statistics and optimiser agree.

    Parameters
    ----------
    x : array_like, or a tuple of them for a model whose `forward` takes several
    target : array_like, or a tuple of them for a model that ends in `Heads`
    loss : callable, or one for each head
        Takes an output and its target, and returns the loss, alone or with its gradient. The heads' losses are added.
    clip_norm : float, optional
        As in `Optimizer.step`.
    precision : {"full", "fast"}
        That of `fastconv.conv2d`.

    Raises
    ------
    FloatingPointError
        If the loss or a gradient is not finite.
    """
    check_model(model)
    optimizer, precision = checked_optimizer(optimizer), one_of(precision, "precision", PRECISIONS)
    terms = take_step(model, optimizer, checked_inputs(model, x), target, loss, clip_norm, precision)
    return sum(term.mean for term in terms)


def _refuse_stale(optimizer: Optimizer, model: Layer) -> None:
    """Refuse an optimiser that has the parameters of a layer that was replaced, and not those of the new one."""
    if any(parameter._was_removed and parameter.grad is None for parameter in optimizer.params):
        known, named = set(optimizer.params), model.named_parameters()
        left_out = [name for name, parameter in named.items() if parameter.grad is not None and parameter not in known]
        if left_out and any(parameter._was_removed for parameter in known.difference(named.values())):
            raise ValueError(
                f"the optimiser was made before a layer was replaced, so it would not train {left_out[-1]}; "
                "make a new one"
            )


def take_step(
    model: Layer,
    optimizer: Optimizer,
    batch: Any,
    target: object,
    loss: Losses,
    clip_norm: float | None,
    precision: str,
) -> list[Term]:
    steps = optimizer.steps
    journal: list[tuple[Layer, str, np.ndarray]] = []
    start_training(model)
    optimizer.zero_grad()

    def differentiate() -> list[Term]:
        terms, gradient, backward = _run_with_loss(model, batch, target, loss)
        value = sum(term.mean for term in terms)
        if not math.isfinite(value):
            raise FloatingPointError(
                f"the loss is {value} at step {steps}; the model is as it was before that step. "
                "Look for NaN in the data, or lower the learning rate"
            )
        if backward is None:
            raise ValueError("the model has no parameter to train")
        backward(gradient)
        return terms

    try:
        with setting(journal=journal, precision=precision):
            terms = differentiate()
        if optimizer._checked_since is not model._trained_since:
            _refuse_stale(optimizer, model)
            optimizer._checked_since = model._trained_since
        optimizer.step(*[] if clip_norm is None else [clip_norm])  # A subclass's `step` may take nothing.
    except BaseException:
        with interrupts_deferred():
            optimizer.zero_grad()
            for layer, name, values in reversed(journal) if optimizer.steps == steps else ():
                getattr(layer, name)[...] = values
        raise
    return terms


def score_batch(model: Layer, batch: Any, target: object, loss: Losses) -> list[Term]:
    """Each output's loss in evaluation mode."""
    with setting(predicting=True):
        return _run_with_loss(model, batch, target, loss)[0]

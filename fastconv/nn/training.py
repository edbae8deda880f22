"""One step of training, and the loop around it."""

import dataclasses
import functools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastconv._core.arrays import as_array
from fastconv._core.geometry import whole_number
from fastconv.nn._context import context, generator, interrupts_deferred, setting
from fastconv.nn._modes import note_change, start_training
from fastconv.nn._running import checked_batch, checked_gradient, run
from fastconv.nn.files import check_savable, save
from fastconv.nn.layer import Layer
from fastconv.nn.losses import Loss, Scored, cross_entropy
from fastconv.nn.optimizers import Adam, Optimizer

Losses = Loss | Sequence[Loss]


@dataclasses.dataclass
class History:
    """What `fit` measured: a value for each finished epoch, and in `step_loss` one for each step."""

    loss: list[float] = dataclasses.field(default_factory=list)
    validation_loss: list[float] = dataclasses.field(default_factory=list)
    validation_accuracy: list[float] = dataclasses.field(default_factory=list)
    steps: list[int] = dataclasses.field(default_factory=list, repr=False)  #: taken by the end of each epoch
    step_loss: list[float] = dataclasses.field(default_factory=list, repr=False)


class Score(NamedTuple):
    """The mean loss, and the share of right labels of the first output that `cross_entropy` scores, if there is one."""

    loss: float
    accuracy: float | None


def _per_output(output: Any, target: Any, loss: Losses) -> list[tuple[Loss, Any, Any]]:
    """Each output with its loss and its target."""
    outputs = output if isinstance(output, tuple) else (output,)
    losses = list(loss) if isinstance(loss, Sequence) else [loss] * len(outputs)
    if len(losses) != len(outputs) or not all(map(callable, losses)):
        raise ValueError(
            f"loss must be a function such as nn.mse_loss, or one for each of the {len(outputs)} outputs; got {loss!r}"
        )
    if isinstance(output, tuple) and not (isinstance(target, tuple | list) and len(target) == len(outputs)):
        raise ValueError(f"the model has {len(outputs)} outputs, so the target must be a tuple of as many arrays")
    return list(zip(losses, outputs, target if isinstance(output, tuple) else (target,), strict=True))


class _Term(NamedTuple):
    """One output's loss on one batch. The mean over many batches is the sum of `total` over that of `weight`."""

    mean: float
    total: float
    weight: float
    scored: Scored | None


def _call_loss(function: Loss, output: np.ndarray, target: object) -> tuple[_Term, np.ndarray]:
    context.scored = reports = []  # type: ignore[var-annotated]
    try:
        result = function(output, target)
    finally:
        context.scored = None
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"loss must return a pair (loss, gradient for the output), got {type(result).__name__}")
    mean, gradient = float(result[0]), checked_gradient(result[1], output.shape)
    scored = next((each for each in reports if each.logits is output), None)
    if scored and scored.mean == mean:
        return _Term(mean, scored.total, scored.weight, scored), gradient
    return _Term(mean, mean * len(output), len(output), scored), gradient


def _loss_term(function: Loss, output: np.ndarray, target: object, squashed: list[Any]) -> tuple[_Term, np.ndarray]:
    """A loss that would squash the output of a `Softmax` or a `Sigmoid` again gets that layer's input instead."""
    term, gradient = _call_loss(function, output, target)
    for each in squashed if term.scored and term.scored.gradient is gradient else ():
        is_output = each.output is output or (
            (each.output.shape[:2], each.output.size) == (output.shape[:2], output.size)
            and np.array_equal(each.output.reshape(output.shape), output)
        )
        if is_output and each.function == term.scored.function:  # type: ignore[union-attr]
            term, gradient = _call_loss(function, each.logits.reshape(output.shape), target)
            gradient = gradient.reshape(each.logits.shape)
            each.gradient = gradient if each.gradient is None else each.gradient + gradient
            return term, np.zeros_like(output)
    return term, gradient


def _run_with_loss(model: Layer, x: np.ndarray, target: object, loss: Losses) -> tuple[list[_Term], Any, Any]:
    """Inside a pass: each output's loss, the gradient, and the backward step."""
    context.squashed = squashed = []  # type: ignore[var-annotated]
    try:
        output, backward = run(model, x, False)
    finally:
        context.squashed = None
    terms, gradients = zip(*[_loss_term(*each, squashed) for each in _per_output(output, target, loss)], strict=True)
    return list(terms), gradients if isinstance(output, tuple) else gradients[0], backward


class _MeanLoss:
    """The loss of many batches, as if they were one."""

    def __init__(self) -> None:
        self.sums: dict[int, tuple[float, float]] = {}

    def add(self, terms: list[_Term]) -> None:
        for index, term in enumerate(terms):
            total, weight = self.sums.get(index, (0.0, 0.0))
            self.sums[index] = total + term.total, weight + term.weight

    def value(self) -> float:
        if not self.sums:
            raise ValueError("the iterable of batches is empty")
        return sum(total / weight if weight else 0.0 for total, weight in self.sums.values())


def _check_model(model: object) -> None:
    if not isinstance(model, Layer):
        raise TypeError(f"model must be a layer of fastconv.nn, got {type(model).__module__}.{type(model).__name__}")


def _checked_optimizer(optimizer: object) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be one such as nn.Adam(model.parameters()), got {optimizer!r:.60}")
    return optimizer


def train_step(model: Layer, optimizer: Optimizer, x: ArrayLike, target: object, loss: Losses = cross_entropy) -> float:
    """Run one batch forward and backward in training mode, update the weights, and return the loss before the update.

    A step is taken whole or not at all: after an error or Ctrl-C, weights, running statistics and optimiser agree.

    Parameters
    ----------
    target : array_like, or a tuple of them for a model that ends in `Heads`
    loss : callable, or one for each head
        Takes an output and its target, and returns the loss and its gradient. The heads' losses are added.

    Raises
    ------
    FloatingPointError
        If the loss or a gradient is not finite.
    """
    _check_model(model)
    return sum(term.mean for term in _step(model, _checked_optimizer(optimizer), checked_batch(x), target, loss))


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


def _step(model: Layer, optimizer: Optimizer, batch: np.ndarray, target: object, loss: Losses) -> list[_Term]:
    steps = optimizer.steps
    journal: list[tuple[Layer, str, np.ndarray]] = []
    start_training(model)
    optimizer.zero_grad()

    def differentiate() -> list[_Term]:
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
        with setting(journal=journal):
            terms = model._in_pass(batch, differentiate)
        if optimizer._checked_since is not model._trained_since:
            _refuse_stale(optimizer, model)
            optimizer._checked_since = model._trained_since
        optimizer.step()
    except BaseException:
        with interrupts_deferred():
            optimizer.zero_grad()
            for layer, name, values in reversed(journal) if optimizer.steps == steps else ():
                getattr(layer, name)[...] = values
        raise
    return terms


class _Samples:
    """Arrays of samples and targets, which are read a batch at a time."""

    def __init__(self, x: Any, y: Any, batch_size: int) -> None:
        self.x, self.has_heads = checked_batch(x, "x"), isinstance(y, tuple)
        self.targets = [as_array(part, "y") for part in (y if self.has_heads else [y])]
        for part in self.targets:
            if part.shape[:1] != self.x.shape[:1]:
                raise ValueError(
                    f"y must have a target for each of the {len(self.x)} samples, got shape {part.shape}; "
                    "the targets of several heads go in a tuple"
                )
        # A last batch of one sample joins the one before it, since batch norm can do nothing with it.
        size = whole_number(batch_size, "batch_size", 1)
        self.starts = range(0, max(len(self.x) - (size > 1), 1), size)

    def batches(self, order: np.ndarray | None) -> Iterator[tuple[np.ndarray, Any]]:
        for start in self.starts:
            cut = slice(start, None if start == self.starts[-1] else start + self.starts.step)
            chosen = cut if order is None else order[cut]
            targets = tuple(part[chosen] for part in self.targets)
            yield self.x[chosen], targets if self.has_heads else targets[0]


def _source(x: object, y: object, batch_size: int, passes: int) -> Any:
    if y is not None:
        return _Samples(x, y, batch_size)
    if isinstance(x, np.ndarray) or not (callable(x) or isinstance(x, Iterable)):
        raise TypeError("pass arrays x and y, or as x alone an iterable of (x, target) batches")
    if isinstance(x, Iterator) and passes > 1:
        raise ValueError("a generator of batches lasts for one epoch only; pass a function that returns a new one")
    return x


def _batches(source: Any, shuffle: bool) -> tuple[Iterable[Any], int | None]:
    """One epoch's batches, and their number if it is known."""
    if isinstance(source, _Samples):
        return source.batches(generator().permutation(len(source.x)) if shuffle else None), len(source.starts)
    batches = source() if callable(source) else source
    return batches, len(batches) if hasattr(batches, "__len__") else None


def _pair(batch: object) -> tuple[np.ndarray, Any]:
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise TypeError(f"each batch must be a pair (x, target), got {type(batch).__name__}")
    return checked_batch(batch[0], "x"), batch[1]


def _right_labels(terms: list[_Term]) -> tuple[int, int]:
    """How many labels are right, and how many there are."""
    for scored in (term.scored for term in terms):
        if scored and scored.function != "sigmoid":
            labels = scored.shares.argmax(1) if scored.labels is None else scored.labels  # type: ignore[union-attr]
            return int(np.sum(np.argmax(scored.logits, 1).reshape(-1) == labels)), int(np.sum(labels >= 0))
    return 0, 0


def _score(model: Layer, source: object, loss: Losses) -> Score:
    mean, counts = _MeanLoss(), np.zeros(2, np.int64)
    for x, target in map(_pair, _batches(source, False)[0]):
        with setting(predicting=True):
            terms = model._in_pass(x, functools.partial(_run_with_loss, model, x, target, loss))[0]
        mean.add(terms)
        counts += _right_labels(terms)
        del terms  # Its arrays can then serve the next batch.
    return Score(mean.value(), float(counts[0] / counts[1]) if counts[1] else None)


def evaluate(model: Layer, x: object, y: object = None, *, batch_size: int = 64, loss: Losses = cross_entropy) -> Score:
    """Return the loss and the accuracy in evaluation mode. The arguments are as in `fit`."""
    _check_model(model)
    return _score(model, _source(x, y, batch_size, 1), loss)


def _is_batch(value: object) -> bool:
    """Tell (x, target) from samples. PyTorch's loaders give lists, but a list of two samples has one shape."""
    if isinstance(value, list) and len(value) == 2 and hasattr(value[0], "shape"):
        return value[0].shape != getattr(value[1], "shape", None)
    return isinstance(value, tuple)


def _validation_source(validation: object, batch_size: int, epochs: int) -> Any:
    if isinstance(validation, tuple | list) and len(validation) == 2 and not _is_batch(validation[0]):
        return _Samples(validation[0], validation[1], batch_size)
    if isinstance(validation, np.ndarray) or not (callable(validation) or isinstance(validation, Iterable)):
        raise TypeError(f"validation must be a pair (x, y) or an iterable of batches, got {type(validation).__name__}")
    return _source(validation, None, batch_size, epochs)


def fit(
    model: Layer,
    x: object,
    y: object = None,
    *,
    epochs: int = 1,
    batch_size: int = 64,
    optimizer: Optimizer | None = None,
    loss: Losses = cross_entropy,
    validation: object = None,
    seed: int | None = None,
    shuffle: bool = True,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> History:
    """Train a model.

    An error or Ctrl-C leaves the model as it was after the last whole step, with the history in ``model.history``.

    Parameters
    ----------
    x, y : array_like
        Samples and targets, of any real dtype, and perhaps memory-mapped: they are converted a batch at a time. `y` is
        a tuple for a model with several heads. Without `y`, `x` is an iterable of ``(x, target)`` batches, or a
        function that returns one for each epoch.
    optimizer : Optimizer, optional
        `Adam` with its defaults, unless given.
    loss : callable, or one for each head
    validation : (x, y), or batches as for `x`, optional
        Scored after each epoch.
    seed : int, optional
        Fixes the shuffling and the dropout. `manual_seed` fixes the initial weights.
    checkpoint : path, optional
        The model and the optimiser are saved here after each epoch, and on Ctrl-C.
    progress : bool
        Show a progress bar.

    Returns
    -------
    History
    """
    from tqdm import tqdm

    _check_model(model)
    epochs = whole_number(epochs, "epochs", 0)
    source = _source(x, y, batch_size, epochs)
    held_out = None if validation is None else _validation_source(validation, batch_size, epochs)
    optimizer = Adam(model.parameters()) if optimizer is None else _checked_optimizer(optimizer)
    seed = None if seed is None else whole_number(seed, "seed", 0)
    if checkpoint is not None:
        check_savable(model, checkpoint, optimizer)
    if isinstance(held_out, _Samples):
        _score(model, [next(held_out.batches(None))], loss)  # A wrong shape should not cost an epoch.
    history, first_step = History(), optimizer.steps
    vars(model)["history"] = history
    note_change()  # A list of layers may have changed unseen.
    try:
        for epoch in range(epochs):
            # Seeding each epoch by its first step makes a resumed run go on as an unbroken one would.
            with setting(generator=None if seed is None else np.random.default_rng([seed, optimizer.steps])):
                batches, count = _batches(source, shuffle)
                with tqdm(desc=f"epoch {epoch + 1}/{epochs}", total=count, unit="batch", disable=not progress) as bar:
                    _train_epoch(model, optimizer, batches, loss, history, bar)
                    if held_out is not None:
                        _record(_score(model, held_out, loss), history, bar)
            if checkpoint is not None:
                save(model, checkpoint, optimizer)
    except KeyboardInterrupt as interrupt:
        if checkpoint is not None and optimizer.steps > first_step:
            with interrupts_deferred():
                save(model, checkpoint, optimizer)
            interrupt.add_note(f"The model after {optimizer.steps} steps is saved in {os.fspath(checkpoint)}.")
        raise
    return history


def _train_epoch(
    model: Layer, optimizer: Optimizer, batches: Iterable[Any], loss: Losses, history: History, bar: Any
) -> None:
    mean = _MeanLoss()
    for x, target in map(_pair, batches):
        terms = _step(model, optimizer, x, target, loss)
        history.step_loss.append(sum(term.mean for term in terms))
        mean.add(terms)
        del terms  # Its arrays can then serve the next batch.
        bar.set_postfix_str(f"loss {mean.value():.4g}", refresh=False)
        bar.update()
    history.loss.append(mean.value())
    history.steps.append(len(history.step_loss))


def _record(score: Score, history: History, bar: Any) -> None:
    history.validation_loss.append(score.loss)
    note = f"loss {history.loss[-1]:.4g}, validation {score.loss:.4g}"
    if score.accuracy is not None:
        history.validation_accuracy.append(score.accuracy)
        note += f", {score.accuracy:.1%} right"
    bar.set_postfix_str(note, refresh=False)

"""The loop around the steps of training."""

import dataclasses
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from fastconv._core.geometry import whole_number
from fastconv.nn._batches import Samples, batch_source, checked_pair, epoch_batches, validation_source
from fastconv.nn._context import interrupts_deferred, setting
from fastconv.nn._modes import note_change
from fastconv.nn.files import check_savable, save
from fastconv.nn.layer import Layer
from fastconv.nn.losses import cross_entropy
from fastconv.nn.optimizers import Adam, Optimizer
from fastconv.nn.training import Losses, Term, check_model, checked_optimizer, score_batch, take_step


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


class _MeanLoss:
    """The loss of many batches, as if they were one."""

    def __init__(self) -> None:
        self.sums: dict[int, tuple[float, float]] = {}

    def add(self, terms: list[Term]) -> None:
        for index, term in enumerate(terms):
            total, weight = self.sums.get(index, (0.0, 0.0))
            self.sums[index] = total + term.total, weight + term.weight

    def value(self) -> float:
        if not self.sums:
            raise ValueError("the iterable of batches is empty")
        return sum(total / weight if weight else 0.0 for total, weight in self.sums.values())


def _right_labels(terms: list[Term]) -> tuple[int, int]:
    """How many labels are right, and how many there are."""
    for scored in (term.scored for term in terms):
        if scored and scored.function != "sigmoid":
            labels = scored.shares.argmax(1) if scored.labels is None else scored.labels  # type: ignore[union-attr]
            return int(np.sum(np.argmax(scored.logits, 1).reshape(-1) == labels)), int(np.sum(labels >= 0))
    return 0, 0


def _score(model: Layer, source: object, loss: Losses) -> Score:
    mean, counts = _MeanLoss(), np.zeros(2, np.int64)
    for x, target in map(checked_pair, epoch_batches(source, False)[0]):
        terms = score_batch(model, x, target, loss)
        mean.add(terms)
        counts += _right_labels(terms)
        del terms  # Its arrays can then serve the next batch.
    return Score(mean.value(), float(counts[0] / counts[1]) if counts[1] else None)


def evaluate(model: Layer, x: object, y: object = None, *, batch_size: int = 64, loss: Losses = cross_entropy) -> Score:
    """Return the loss and the accuracy in evaluation mode. The arguments are as in `fit`."""
    check_model(model)
    return _score(model, batch_source(x, y, batch_size, 1), loss)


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

    check_model(model)
    epochs = whole_number(epochs, "epochs", 0)
    source = batch_source(x, y, batch_size, epochs)
    held_out = None if validation is None else validation_source(validation, batch_size, epochs)
    optimizer = Adam(model.parameters()) if optimizer is None else checked_optimizer(optimizer)
    seed = None if seed is None else whole_number(seed, "seed", 0)
    if checkpoint is not None:
        check_savable(model, checkpoint, optimizer)
    if isinstance(held_out, Samples):
        _score(model, [next(held_out.batches(None))], loss)  # A wrong shape should not cost an epoch.
    history, first_step = History(), optimizer.steps
    vars(model)["history"] = history
    note_change()  # A list of layers may have changed unseen.
    try:
        for epoch in range(epochs):
            # Seeding each epoch by its first step makes a resumed run go on as an unbroken one would.
            with setting(generator=None if seed is None else np.random.default_rng([seed, optimizer.steps])):
                batches, count = epoch_batches(source, shuffle)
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
    for x, target in map(checked_pair, batches):
        terms = take_step(model, optimizer, x, target, loss)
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

"""The loop around the steps of training."""

import copy
import dataclasses
import math
import os
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fastconv._conv.spec import PRECISIONS
from fastconv._core.geometry import one_of, whole_number
from fastconv.nn._arguments import number
from fastconv.nn._batches import InputFormat, Samples, batch_source, epoch_batches, format_of, with_validation
from fastconv.nn._context import interrupts_deferred, setting
from fastconv.nn._modes import note_change
from fastconv.nn._running import parts_of
from fastconv.nn.files import check_savable, save
from fastconv.nn.layer import Layer
from fastconv.nn.losses import cross_entropy
from fastconv.nn.metrics import Metric, Metrics, Score, Tally, named_metrics
from fastconv.nn.optimizers import Adam, Optimizer
from fastconv.nn.training import Losses, check_model, checked_optimizer, score_batch, take_step

_MONITORED = ("validation_loss", "validation_accuracy", "loss", "accuracy")


@dataclasses.dataclass
class History:
    """What `fit` measured: a value for each finished epoch, and in `step_loss` one for each step."""

    loss: list[float] = dataclasses.field(default_factory=list)
    validation_loss: list[float] = dataclasses.field(default_factory=list)
    validation_accuracy: list[float] = dataclasses.field(default_factory=list)
    steps: list[int] = dataclasses.field(default_factory=list, repr=False)  #: taken by the end of each epoch
    step_loss: list[float] = dataclasses.field(default_factory=list, repr=False)
    accuracy: list[float] = dataclasses.field(default_factory=list)  #: on each batch, as it was trained on
    metrics: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    validation_metrics: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    best_epoch: int | None = None  #: with `patience`: its index in these lists

    def _record(self, score: Score, prefix: str = "") -> None:
        getattr(self, f"{prefix}loss").append(score.loss)
        if score.accuracy is not None:
            getattr(self, f"{prefix}accuracy").append(score.accuracy)
        for name, value in score.metrics.items():
            getattr(self, f"{prefix}metrics").setdefault(name, []).append(value)


def _described(score: Score) -> str:
    accuracy = [] if score.accuracy is None else [f"{score.accuracy:.1%} right"]
    return ", ".join([f"{score.loss:.4g}", *accuracy, *(f"{name} {each:.4g}" for name, each in score.metrics.items())])


def _score(model: Layer, source: object, loss: Losses, metrics: dict[str, Metric]) -> Score:
    tally = Tally(metrics)
    for x, target in epoch_batches(model, source)[0]:
        tally.add(score_batch(model, x, target, loss), len(parts_of(x)[0]))
    return tally.score()


def evaluate(
    model: Layer,
    x: object,
    y: object = None,
    *,
    batch_size: int = 64,
    loss: Losses = cross_entropy,
    metrics: Metrics = (),
) -> Score:
    """Return the loss, the accuracy and any metrics in evaluation mode. The arguments are as in `fit`."""
    check_model(model)
    return _score(model, batch_source(model, x, y, batch_size, 1), loss, named_metrics(metrics))


class _BestEpoch:
    """Follows a measure of each epoch, and keeps the model and the optimiser as they were at its best."""

    def __init__(self, model: Layer, optimizer: Optimizer, monitor: str | Callable[[History], float]) -> None:
        self.model, self.optimizer = model, optimizer
        self.monitor = monitor if callable(monitor) else one_of(monitor, "monitor", _MONITORED)
        self.lowest = math.inf
        self.kept: Any = None

    def _measure(self, history: History) -> float:
        if callable(self.monitor):
            return float(self.monitor(history))
        values = getattr(history, self.monitor)
        if not values:
            raise ValueError(f"monitor={self.monitor!r} needs a loss of classes, such as nn.cross_entropy")
        return values[-1] if self.monitor.endswith("loss") else -values[-1]

    def consider(self, history: History) -> int:
        """Keep the latest epoch if it is the best, and return how many have passed since the best."""
        latest, value, optimizer = len(history.loss) - 1, self._measure(history), self.optimizer
        if value < self.lowest or history.best_epoch is None:
            self.lowest, history.best_epoch = math.inf if math.isnan(value) else value, latest
            self.kept = (
                self.model.state_dict(),
                copy.deepcopy((optimizer.steps, optimizer._updates, optimizer._moments)),
            )
        return latest - history.best_epoch

    def restore(self) -> None:
        if self.kept is not None:
            with interrupts_deferred():
                self.model.load_state_dict(self.kept[0])
                self.optimizer.steps, self.optimizer._updates, self.optimizer._moments = self.kept[1]


def fit(
    model: Layer,
    x: object,
    y: object = None,
    *,
    epochs: int = 1,
    batch_size: int = 64,
    steps_per_epoch: int | None = None,
    optimizer: Optimizer | None = None,
    loss: Losses = cross_entropy,
    clip_norm: float | None = None,
    precision: str = "full",
    validation: object = None,
    metrics: Metrics = (),
    patience: int | None = None,
    monitor: str | Callable[[History], float] | None = None,
    callback: Callable[[History], object] | None = None,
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
        Samples and targets, of any real dtype, and perhaps memory-mapped: they are converted a batch at a time. `x` is
        a tuple for a model with several inputs, and `y` for one with several heads. Without `y`, `x` is an iterable
        of ``(x, target)`` batches, or a function that returns one for each epoch.
    steps_per_epoch : int, optional
        The most batches in an epoch. One generator, perhaps an endless one, can then serve all epochs.
    optimizer : Optimizer, optional
        `Adam` with its defaults, unless given.
    loss : callable, or one for each head
    clip_norm : float, optional
        The gradients are scaled down whenever their 2-norm, all together, is above this.
    precision : {"full", "fast"}
        That of `fastconv.conv2d`, for the training steps. Validation is always in full precision.
    validation : (x, y), or batches as for `x`, or float, optional
        Scored after each epoch. A number is the share of `x` and `y` to hold out, at random but always the same.
    metrics : dict or list of callables
        Each takes a batch's output and target, and returns their mean score. The accuracy is measured anyway.
    patience : int, optional
        Stop after so many epochs in a row without a new best. Whenever the run ends without an error, the model and
        the optimiser go back to the best epoch.
    monitor : {"validation_loss", "validation_accuracy", "loss", "accuracy"} or callable, optional
        What is best: by default the lowest validation loss, or without validation the lowest loss. A function takes
        the history and returns what should be low.
    callback : callable, optional
        Called with the history after each epoch. If it returns True, training stops.
    seed : int, optional
        Fixes the shuffling and the dropout. `manual_seed` fixes the initial weights.
    checkpoint : path, optional
        The model and the optimiser are saved here after each epoch, and on Ctrl-C. With `patience`, it holds the best
        epoch.
    progress : bool
        Show a progress bar.

    Returns
    -------
    History
    """
    from tqdm import tqdm

    check_model(model)
    epochs, named = whole_number(epochs, "epochs", 0), named_metrics(metrics)
    most = None if steps_per_epoch is None else whole_number(steps_per_epoch, "steps_per_epoch", 1)
    source, held_out = with_validation(
        model, batch_source(model, x, y, batch_size, 1 if most else epochs), validation, batch_size, epochs
    )
    optimizer = Adam(model.parameters()) if optimizer is None else checked_optimizer(optimizer)
    seed = None if seed is None else whole_number(seed, "seed", 0)
    clip_norm = None if clip_norm is None else number(clip_norm, "clip_norm", 1e-30)
    one_of(precision, "precision", PRECISIONS)
    if not (callback is None or callable(callback)):
        raise TypeError(f"callback must be a function of the history, got {callback!r:.60}")
    if monitor is not None and patience is None:
        raise ValueError("monitor needs patience; pass patience=epochs to keep the best epoch and never stop early")
    if held_out is None and monitor in _MONITORED[:2]:
        raise ValueError(f"monitor={monitor!r} needs validation")
    best, waiting = None, math.inf
    if patience is not None:
        waiting = whole_number(patience, "patience", 1)
        best = _BestEpoch(model, optimizer, monitor or ("loss" if held_out is None else "validation_loss"))
    if checkpoint is not None:
        check_savable(model, checkpoint, optimizer)
    if isinstance(held_out, Samples):
        _score(model, [next(held_out.batches(False))], loss, named)  # A wrong shape should not cost an epoch.
    history, first_step = History(), optimizer.steps
    vars(model)["history"] = history
    note_change()  # A list of layers may have changed unseen.

    def train_epoch(batches: Iterable[tuple[Any, Any]], bar: Any) -> None:
        tally = Tally(named)
        for batch, target in batches:
            terms = take_step(model, optimizer, batch, target, loss, clip_norm, precision)
            if not history.step_loss and isinstance(model.input_format, InputFormat | None):
                vars(model)["input_format"] = format_of(batch)
            history.step_loss.append(sum(term.mean for term in terms))
            tally.add(terms, len(parts_of(batch)[0]))
            del terms  # Its arrays can then serve the next batch.
            if progress:
                bar.set_postfix_str(f"loss {_described(tally.score())}", refresh=False)
                bar.update()
        history._record(tally.score())
        history.steps.append(len(history.step_loss))
        if held_out is not None:
            score = _score(model, held_out, loss, named)
            history._record(score, "validation_")
            bar.set_postfix_str(f"loss {_described(tally.score())}; validation {_described(score)}", refresh=False)

    try:
        for epoch in range(epochs):
            # Seeding each epoch by its first step makes a resumed run go on as an unbroken one would.
            with setting(generator=None if seed is None else np.random.default_rng([seed, optimizer.steps])):
                batches, count = epoch_batches(model, source, shuffle, most)
                # A generator is taken to be as long as the one before it.
                count = count or (int(np.diff([0, *history.steps])[-1]) if epoch else None)
                with tqdm(desc=f"epoch {epoch + 1}/{epochs}", total=count, unit="batch", disable=not progress) as bar:
                    train_epoch(batches, bar)
            since_best = best.consider(history) if best else 0
            if checkpoint is not None and not since_best:
                save(model, checkpoint, optimizer)
            answer = None if callback is None else callback(history)
            if since_best >= waiting or answer is True or answer is np.True_:
                break
    except KeyboardInterrupt as interrupt:
        if checkpoint is not None and optimizer.steps > first_step and history.best_epoch is None:
            with interrupts_deferred():
                save(model, checkpoint, optimizer)
            interrupt.add_note(f"The model after {optimizer.steps} steps is saved in {os.fspath(checkpoint)}.")
        raise
    if best:
        best.restore()
    return history

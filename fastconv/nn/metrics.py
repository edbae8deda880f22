"""The loss, the accuracy and users' metrics, over many batches."""

from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from fastconv.nn.losses import Scored
from fastconv.nn.training import Term

#: A function of an output and its target that returns their mean score.
Metric = Callable[[Any, Any], float]
Metrics = Mapping[str, Metric] | Iterable[Metric]


class _Pair(NamedTuple):
    loss: float
    accuracy: float | None


class Score(_Pair):
    """The pair of the mean `loss` and the `accuracy`. The attribute `metrics` has your own, by name.

    The accuracy is the share of right labels of the first output that `cross_entropy` scores, or else of right
    decisions at 0.5 of the first that a binary cross entropy scores, or else None.
    """

    metrics: Mapping[str, float] = MappingProxyType({})


def named_metrics(metrics: Any) -> dict[str, Metric]:
    if not isinstance(metrics, Mapping):
        listed = list(metrics) if isinstance(metrics, Iterable) and not isinstance(metrics, str) else [metrics]
        metrics = {getattr(each, "__name__", f"metric {index}"): each for index, each in enumerate(listed)}
        if len(metrics) < len(listed):
            raise ValueError("two metrics have the same name; pass them in a dict")
    for metric in metrics.values():
        if not callable(metric):
            raise TypeError(
                f"a metric is a function of an output and its target, got {metric!r:.60}; the accuracy needs none"
            )
    return dict(metrics)


def _right_answers(scored: Scored) -> tuple[np.integer, np.integer | int]:
    """How many answers are right, and how many there are."""
    output, shares = np.asarray(scored.logits), np.asarray(scored.shares)
    if not scored.function.startswith("softmax"):
        return np.count_nonzero((output > (0 if scored.function else 0.5)) == (shares > 0.5)), output.size
    labels = shares.argmax(1) if scored.labels is None else scored.labels
    found = np.moveaxis(output, 1, -1).argmax(-1).reshape(-1)
    return np.count_nonzero(found == labels), np.count_nonzero(labels >= 0)


class Tally:
    """The score of many batches, as if they were one."""

    def __init__(self, metrics: dict[str, Metric]) -> None:
        self.metrics, self.metric_sums = metrics, dict.fromkeys(metrics, 0.0)
        self.losses: dict[int, tuple[float, float]] = {}
        self.samples = self.right = self.answers = 0

    def add(self, terms: list[Term], samples: int) -> None:
        for index, term in enumerate(terms):
            total, weight = self.losses.get(index, (0.0, 0.0))
            self.losses[index] = total + term.total, weight + term.weight
        if scored := [term.scored for term in terms if term.scored]:
            right, answers = _right_answers(max(scored, key=lambda each: each.function.startswith("softmax")))
            self.right, self.answers = self.right + int(right), self.answers + int(answers)
        self.samples += samples
        for name, metric in self.metrics.items():
            outputs, targets = zip(*[(term.output, term.target) for term in terms], strict=True)
            value = metric(outputs, targets) if len(terms) > 1 else metric(outputs[0], targets[0])
            if not hasattr(value, "__float__") or np.ndim(value):
                raise TypeError(f"the metric {name} must return one number, the mean for a batch; got {value!r:.60}")
            self.metric_sums[name] += float(value) * samples

    def score(self) -> Score:
        if not self.losses:
            raise ValueError("the iterable of batches is empty")
        loss = sum(total / weight if weight else 0.0 for total, weight in self.losses.values())
        score = Score(loss, self.right / self.answers if self.answers else None)
        score.metrics = {name: total / self.samples for name, total in self.metric_sums.items()}
        return score

"""Where the batches of `fit` and `evaluate` come from."""

import copy
import dataclasses
import itertools
import numbers
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from fastconv._core.arrays import as_array
from fastconv._core.geometry import Shape, checked_shape, whole_number
from fastconv.nn._arguments import number
from fastconv.nn._context import generator
from fastconv.nn._running import checked_inputs, parts_of
from fastconv.nn.layer import Layer

#: An array, or a tuple of them for a model with several inputs.
Inputs = Any


@dataclasses.dataclass(frozen=True)
class InputFormat:
    """The shape of one of a model's samples, and the range of their values. `fastconv classify` follows it.

    Examples
    --------
    >>> from fastconv import models, nn
    >>> model = models.lenet()
    >>> model.input_format = nn.InputFormat((1, 28, 28), 0, 1)
    """

    shape: Shape
    low: float
    high: float

    def __post_init__(self) -> None:
        low = number(self.low, "low")
        vars(self).update(shape=checked_shape(self.shape, "shape"), low=low, high=number(self.high, "high", low))


def format_of(x: Inputs) -> InputFormat | None:
    """That of a batch, if it is one array of finite numbers."""
    if isinstance(x, tuple):
        return None
    low, high = float(x.min()), float(x.max())
    return InputFormat(x.shape[1:], low, high) if np.isfinite([low, high]).all() else None


def _each(function: Callable[[Any], Any], value: object) -> Any:
    return tuple(map(function, value)) if isinstance(value, tuple) else function(value)


class Samples:
    """Arrays of samples and targets, which are read a batch at a time."""

    def __init__(self, model: Layer, x: object, y: object, batch_size: int) -> None:
        self.x, self.y = checked_inputs(model, x, "x"), _each(lambda part: as_array(part, "y"), y)
        self.batch_size, self.count = whole_number(batch_size, "batch_size", 1), len(parts_of(self.x)[0])
        self.rows: np.ndarray | None = None  # the chosen ones, if not all
        for name, kind, value in (("x", "inputs", self.x), ("y", "heads", self.y)):
            for part in parts_of(value):
                if part.shape[:1] != (self.count,):
                    raise ValueError(
                        f"{name} must have {'a target' if name == 'y' else 'values'} for each of the {self.count} "
                        f"samples, got shape {part.shape}; the arrays of several {kind} go in a tuple"
                    )

    @property
    def starts(self) -> range:
        # A last batch of one sample joins the one before it, since batch norm can do nothing with it.
        return range(0, max(self.count - (self.batch_size > 1), 1), self.batch_size)

    def batches(self, shuffle: bool) -> Iterator[tuple[Inputs, Any]]:
        order, starts = self.rows, self.starts
        if shuffle:
            order = generator().permutation(self.count if order is None else order)
        for start in starts:
            cut = slice(start, None if start == starts[-1] else start + starts.step)
            take = operator.itemgetter(cut if order is None else order[cut])
            yield _each(take, self.x), _each(take, self.y)

    def split(self, share: float) -> tuple["Samples", "Samples"]:
        """The rest and a random share. It is the same in every call, so that a resumed run never trains on it."""
        held = round(share * self.count)
        if not 0 < held < self.count:
            raise ValueError(f"validation={share} of {self.count} samples leaves none for training or for validation")
        order, halves = np.random.default_rng(0).permutation(self.count), (copy.copy(self), copy.copy(self))
        for half, rows in zip(halves, (order[held:], order[:held]), strict=True):
            half.rows, half.count = np.sort(rows), len(rows)
        return halves


def batch_source(model: Layer, x: object, y: object, batch_size: int, passes: int) -> Any:
    if y is not None:
        return Samples(model, x, y, batch_size)
    if isinstance(x, np.ndarray) or not (callable(x) or isinstance(x, Iterable)):
        raise TypeError("pass arrays x and y, or as x alone an iterable of (x, target) batches")
    if isinstance(x, Iterator) and passes > 1:
        raise ValueError("a generator of batches lasts for one epoch only; pass a function that returns a new one")
    return x


def _checked_pair(model: Layer, batch: object) -> tuple[Inputs, Any]:
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise TypeError(f"each batch must be a pair (x, target), got {type(batch).__name__}")
    return checked_inputs(model, batch[0], "x"), batch[1]


def epoch_batches(
    model: Layer, source: Any, shuffle: bool = False, most: int | None = None
) -> tuple[Iterator[tuple[Inputs, Any]], int | None]:
    """One epoch's batches, and their number if it is known."""
    count: int | None
    if isinstance(source, Samples):
        batches, count = source.batches(shuffle), len(source.starts)
    else:
        batches = source() if callable(source) else source
        count = operator.length_hint(batches) or most
    pairs = (_checked_pair(model, batch) for batch in itertools.islice(batches, most))
    return pairs, count and min(count, most or count)


def _is_batch(value: object, may_be_inputs: bool) -> bool:
    """Tell (x, target) from x. PyTorch's loaders give lists, but a list of two samples has one shape."""
    if isinstance(value, list) and len(value) == 2 and hasattr(value[0], "shape"):
        return value[0].shape != getattr(value[1], "shape", None)
    return isinstance(value, tuple) and not (may_be_inputs and value and not isinstance(value[0], tuple))


def with_validation(model: Layer, source: Any, validation: object, batch_size: int, epochs: int) -> tuple[Any, Any]:
    """The sources of the training batches, and of the held-out ones if there are any."""
    if validation is None:
        return source, None
    if isinstance(validation, numbers.Real):
        if not isinstance(source, Samples):
            raise TypeError("validation can be a share only of arrays x and y; pass the held-out data instead")
        return source.split(number(validation, "validation", 0, 1))
    has_several = model._takes_several and isinstance(validation, tuple)
    if isinstance(validation, tuple | list) and len(validation) == 2 and not _is_batch(validation[0], has_several):
        return source, Samples(model, validation[0], validation[1], batch_size)
    if isinstance(validation, np.ndarray) or not (callable(validation) or isinstance(validation, Iterable)):
        raise TypeError(
            f"validation must be a pair (x, y), an iterable of batches or a share, got {type(validation).__name__}"
        )
    return source, batch_source(model, validation, None, batch_size, epochs)

"""Where the batches of `fit` and `evaluate` come from."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from fastconv._core.arrays import as_array
from fastconv._core.geometry import whole_number
from fastconv.nn._context import generator
from fastconv.nn._running import checked_batch


class Samples:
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


def batch_source(x: object, y: object, batch_size: int, passes: int) -> Any:
    if y is not None:
        return Samples(x, y, batch_size)
    if isinstance(x, np.ndarray) or not (callable(x) or isinstance(x, Iterable)):
        raise TypeError("pass arrays x and y, or as x alone an iterable of (x, target) batches")
    if isinstance(x, Iterator) and passes > 1:
        raise ValueError("a generator of batches lasts for one epoch only; pass a function that returns a new one")
    return x


def epoch_batches(source: Any, shuffle: bool) -> tuple[Iterable[Any], int | None]:
    """One epoch's batches, and their number if it is known."""
    if isinstance(source, Samples):
        return source.batches(generator().permutation(len(source.x)) if shuffle else None), len(source.starts)
    batches = source() if callable(source) else source
    return batches, len(batches) if hasattr(batches, "__len__") else None


def checked_pair(batch: object) -> tuple[np.ndarray, Any]:
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise TypeError(f"each batch must be a pair (x, target), got {type(batch).__name__}")
    return checked_batch(batch[0], "x"), batch[1]


def _is_batch(value: object) -> bool:
    """Tell (x, target) from samples. PyTorch's loaders give lists, but a list of two samples has one shape."""
    if isinstance(value, list) and len(value) == 2 and hasattr(value[0], "shape"):
        return value[0].shape != getattr(value[1], "shape", None)
    return isinstance(value, tuple)


def validation_source(validation: object, batch_size: int, epochs: int) -> Any:
    if isinstance(validation, tuple | list) and len(validation) == 2 and not _is_batch(validation[0]):
        return Samples(validation[0], validation[1], batch_size)
    if isinstance(validation, np.ndarray) or not (callable(validation) or isinstance(validation, Iterable)):
        raise TypeError(f"validation must be a pair (x, y) or an iterable of batches, got {type(validation).__name__}")
    return batch_source(validation, None, batch_size, epochs)

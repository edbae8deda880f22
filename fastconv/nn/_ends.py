"""What a classifier's first and last layers tell of its inputs and outputs."""

import numpy as np

from fastconv._core.geometry import Shape
from fastconv.nn._batches import InputFormat
from fastconv.nn.activations import Sigmoid, Softmax
from fastconv.nn.containers import Sequential
from fastconv.nn.normalization import Standardize
from fastconv.nn.weighted import Weighted


def _end(model: object, index: int) -> object:
    """The first or the last layer, if it is a built-in one."""
    while isinstance(model, Sequential) and model._is_built_in and len(model):
        model = model[index]
    return model if getattr(model, "_is_built_in", False) else None


def guessed_format(model: object, shape: Shape) -> InputFormat | None:
    """A model that starts by dividing by large numbers takes pixels of 0 to 255."""
    first = _end(model, 0)
    return InputFormat(shape, 0, 255) if isinstance(first, Standardize) and min(first.std) > 16 else None


def gives_logits(model: object) -> bool | None:
    """None if the model's last layer does not tell."""
    last = _end(model, -1)
    return isinstance(last, Weighted) if isinstance(last, Sigmoid | Softmax | Weighted) else None


def probabilities(scores: np.ndarray, are_logits: bool | None) -> np.ndarray:
    """From scores of shape (samples, classes). Unless `are_logits` is known, their values decide."""
    is_single = scores.shape[1] == 1
    if are_logits is None:
        adds_up = is_single or np.allclose(scores.sum(1, np.float64), 1, atol=1e-3)
        are_logits = bool(scores.min() < 0 or scores.max() > 1 or not adds_up)
    return (Sigmoid() if is_single else Softmax()).predict(scores) if are_logits else scores

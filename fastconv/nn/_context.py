"""What the layers of one pass through a model share: its mode and its random numbers."""

import contextlib
import math
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np


class _Context(threading.local):
    parameters: dict[Any, Any] | None = None  # while a model is traced: the symbol of each parameter that it has read
    is_nested = False  # inside a user's layer that runs on real arrays
    predicting = False  # evaluation mode, with nothing kept for a backward pass
    probing = False  # evaluation mode, with a backward pass that leaves the parameters' gradients alone
    precision = "full"
    observer: Callable[[Any, Any], Any] | None = None  # sees each layer and its output, and returns the output to use
    journal: list[tuple[Any, str, np.ndarray]] | None = None  # the layer, name and old values of changed buffers
    generator: np.random.Generator | None = None
    squashed: list[Any] | None = None  # each `Softmax` and `Sigmoid` at the model's end, for a loss that takes logits
    scored: list[Any] | None = None  # each loss of logits that was found
    budget: int | None = None  # while a model is built to be loaded: how many more numbers its arrays may hold


context = _Context()
_generators: list[np.random.Generator] = []


@contextlib.contextmanager
def setting(**values: object) -> Iterator[None]:
    """Change this thread's context inside a ``with`` block."""
    before = {name: getattr(context, name) for name in values}
    try:
        vars(context).update(values)
        yield
    finally:
        vars(context).update(before)


def manual_seed(seed: int) -> None:
    """Seed the initial weights of layers made from now on, and dropout and shuffling outside a seeded `fit`."""
    if context.budget is None:  # `save` and `load` run users' constructors, which must not disturb training.
        _generators[:] = [np.random.default_rng(seed)]


def generator() -> np.random.Generator:
    if not _generators:
        _generators.append(np.random.default_rng())
    return context.generator or _generators[0]


def initial(shape: Sequence[int], value: float = 0, bound: float = 0) -> np.ndarray:
    """A new layer's float32 array: `value` everywhere, or uniform within `bound`."""
    if context.budget is not None:
        context.budget -= math.prod(shape)
        if context.budget < 0:
            raise ValueError("the layers need more weights than there are")
        return np.zeros(shape, np.float32)
    if not bound:
        return np.full(shape, value, np.float32)
    values = generator().random(shape, np.float32)
    values *= 2 * bound
    values -= bound
    return values


@contextlib.contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Hold Ctrl-C back until the block has ended."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    held = []
    signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])

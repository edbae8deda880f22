"""What the layers of one pass through a model share: its mode, its memory and its random numbers."""

import contextlib
import math
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fastconv._core.arrays import empty

_POOLED_FROM_BYTES = 1 << 15


def _references(blocks: list[np.ndarray]) -> Iterator[tuple[np.ndarray, int]]:
    for block in blocks:
        yield block, sys.getrefcount(block.base)


_UNUSED = next(_references([np.empty(2)[1:]]))[1]


class BufferPool:
    """A model's memory for activations, kept between passes because fresh pages cost more than most layers.

    Every view of a block refers to the block's owner. So a block is handed out again only when nothing, be it a
    layer or the user, can still see it.
    """

    def __init__(self) -> None:
        self.key: object = None
        self.blocks: dict[int, list[np.ndarray]] = {}
        self.lock = threading.Lock()

    def begin(self, key: object) -> None:
        """Forget the blocks that were made for another kind of pass, and those that the user has kept."""
        if key != self.key:
            self.key, self.blocks = key, {}
        for blocks in list(self.blocks.values()):
            blocks[:] = [block for block, count in _references(blocks) if count == _UNUSED]

    def take(self, shape: Sequence[int], dtype: np.dtype, size: int) -> np.ndarray:
        # A thread that finds the pool busy goes without, which also holds in a child forked at a bad moment.
        if not self.lock.acquire(blocking=False):
            return empty(shape, dtype)
        try:
            blocks = self.blocks.setdefault(size, [])
            for block, count in _references(blocks):
                if count == _UNUSED:
                    return np.ndarray(shape, dtype, block)
            block = empty([size], np.dtype(np.uint8))
            blocks.append(block)
            return np.ndarray(shape, dtype, block)
        finally:
            self.lock.release()


class _Context(threading.local):
    pool: BufferPool | None = None  # set during a pass
    predicting = False  # evaluation mode, with nothing kept for a backward pass
    observer: Callable[[Any, Any, Any], None] | None = None  # sees each layer, its input and its output, unfused
    journal: list[tuple[Any, str, np.ndarray]] | None = None  # the layer, name and old values of changed buffers
    generator: np.random.Generator | None = None
    tape: Any = None  # records a `forward` that has no `backward`
    squashed: list[Any] | None = None  # each `Softmax` and `Sigmoid` that ran, for a loss that takes logits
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


def allocate(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """An array in C order that is not initialised, from the pool of the running pass if there is one."""
    size, pool = math.prod(shape) * dtype.itemsize, context.pool
    return empty(shape, dtype) if pool is None or size < _POOLED_FROM_BYTES else pool.take(shape, dtype, size)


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

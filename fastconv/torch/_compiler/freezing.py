"""A part's networks for inference, whose constants are copies of a module's weights."""

import collections
import dataclasses
import weakref
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from fastconv.graph import Network
from fastconv.torch._bridge import is_plain
from fastconv.torch._compiler.snapshots import Snapshot

# Freezing takes as long as several calls. Where networks keep going stale before they have served this many, as an
# averaged teacher's do, the part reads the weights where they lie, and tries again after a pause that grows.
_FEWEST_WORTHWHILE_CALLS = 8
_MOST_WASTED_NETWORKS = 3
_LONGEST_PAUSE = 256  # calls


@dataclasses.dataclass
class _History:
    calls: int = _FEWEST_WORTHWHILE_CALLS  #: that the latest network has served
    wasted: int = 0  #: networks in a row
    pause: int = 0


class Freezer:
    """`make` takes the weights' arrays. One graph serves all modules of a class, so there is a network for each."""

    def __init__(self, make: Callable[[Sequence[np.ndarray]], Network]) -> None:
        self._make = make
        # A weak reference to a parameter would keep PyTorch from swapping it, so a network goes with its storage.
        self._frozen: weakref.WeakKeyDictionary[object, tuple[Snapshot, Network]] = weakref.WeakKeyDictionary()
        self._histories: dict[int, _History] = collections.defaultdict(_History)

    def current(self, weights: Sequence[Tensor]) -> tuple[Snapshot, Network] | None:
        """A network that has these very values, or None if they change too often."""
        parameter = next((weight for weight in weights if type(weight) is torch.nn.Parameter), None)
        owner, history = self if parameter is None else parameter.untyped_storage(), self._histories[id(parameter)]
        if history.pause > 0:
            history.pause -= 1
            return None
        frozen = self._frozen.get(owner)
        if frozen and frozen[0].equals(weights):
            history.calls += 1
            return frozen
        self._frozen.pop(owner, None)
        if history.calls:
            history.wasted = history.wasted + 1 if history.calls < _FEWEST_WORTHWHILE_CALLS else 0
            history.calls = 0
            if history.wasted >= _MOST_WASTED_NETWORKS:
                history.pause = min(4**history.wasted, _LONGEST_PAUSE)
                return None
        if not all(map(is_plain, weights)):
            raise ValueError("a weight is not a plain tensor")
        snapshot, history.calls = Snapshot(weights), 1
        frozen = self._frozen[owner] = snapshot, self._make(snapshot.arrays)
        return frozen

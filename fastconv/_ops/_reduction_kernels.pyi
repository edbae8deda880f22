from collections.abc import Sequence
from typing import Protocol

import numpy as np

from fastconv._core.activation import Activation
from fastconv._core.program import Work
from fastconv._core.replay import BoundKernel

class BoundReduction(Work):
    def __init__(
        self,
        operation: int,
        out: np.ndarray,
        input: np.ndarray,
        extras: tuple[np.ndarray | None, ...],
        axes: tuple[Sequence[int], Sequence[int], Sequence[int]],
        run: int | None,
        epsilon: float,
        centers: bool,
        activation: Activation,
        threads: int,
    ) -> None: ...
    def for_replays(self) -> BoundKernel | None: ...

class ReplayedReduction(BoundKernel): ...

class Module(Protocol):
    lanes: int
    BoundReduction: type[BoundReduction]
    ReplayedReduction: type[ReplayedReduction]

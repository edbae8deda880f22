from collections.abc import Sequence
from typing import Protocol

import numpy as np

from fastconv._core.program import Work
from fastconv._core.replay import BoundKernel
from fastconv._pool.planner import PoolChoice
from fastconv._pool.pooling import PoolPlan

class BoundPool(BoundKernel):
    def as_work(self) -> Work: ...

class PoolKernel:
    def __init__(self, plan: PoolPlan, choice: PoolChoice, threads: int) -> None: ...
    def bind(
        self,
        input: np.ndarray,
        output: np.ndarray,
        indices: np.ndarray | None,
        corner: Sequence[int] | None = None,
        origin: Sequence[int] | None = None,
    ) -> BoundPool: ...
    def bind_gradient(self, output_gradient: np.ndarray, input: np.ndarray, gradient: np.ndarray) -> BoundKernel: ...

class BoundSums(BoundKernel):
    def __init__(
        self, array: np.ndarray, result: np.ndarray, box: Sequence[int], partitions: int, threads: int
    ) -> None: ...

class Module(Protocol):
    def bind_scatter(
        self,
        output_gradient: np.ndarray,
        indices: np.ndarray,
        gradient: np.ndarray,
        channels: int,
        clears: bool,
        threads: int,
    ) -> BoundKernel: ...
    PoolKernel: type[PoolKernel]
    BoundSums: type[BoundSums]

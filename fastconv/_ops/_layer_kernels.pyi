from typing import Any, Protocol

import numpy as np

from fastconv._core.activation import Activation
from fastconv._core.program import Work

class BoundSweep(Work):
    def __init__(
        self,
        operation: int,
        arrays: dict[str, np.ndarray],
        cut: tuple[int, ...],
        activation: Activation,
        statistics: tuple[int, int, float, bool],
        windows: tuple[np.ndarray, np.ndarray] | None,
        threads: int,
    ) -> None: ...

class Module(Protocol):
    BoundSweep: type[BoundSweep]
    def drop(
        self, values: np.ndarray, out: np.ndarray, seed: int, threshold: int, scale: float, threads: int
    ) -> None: ...
    def cross_entropy(
        self,
        logits: np.ndarray,
        labels: np.ndarray | None,
        shares: np.ndarray | None,
        weights: np.ndarray,
        smoothing: float,
        scale: float,
        gradient: np.ndarray,
        losses: np.ndarray,
        threads: int,
    ) -> None: ...
    def update(self, parameters: list[tuple[Any, ...]], rule: dict[str, Any], threads: int) -> bool: ...

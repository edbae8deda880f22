from typing import Any, Protocol

import numpy as np

from fastconv._core.activation import Activation

class Module(Protocol):
    def sweep(
        self,
        operation: int,
        values: np.ndarray,
        other: np.ndarray | None,
        out: np.ndarray | None,
        coefficients: np.ndarray | None,
        activation: Activation,
        totals: np.ndarray | None,
        windows: tuple[np.ndarray, np.ndarray, np.ndarray] | None,
        channels: int,
        width: int,
        tasks: int,
        threads: int,
    ) -> None: ...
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

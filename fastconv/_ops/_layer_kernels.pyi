from collections.abc import Sequence
from typing import Any

import numpy as np

def sweep(
    operation: int,
    values: np.ndarray,
    other: np.ndarray | None,
    out: np.ndarray | None,
    coefficients: np.ndarray | None,
    activation: tuple[float, float, float],
    totals: np.ndarray | None,
    windows: tuple[np.ndarray, np.ndarray, np.ndarray] | None,
    channels: int,
    width: int,
    tasks: int,
    threads: int,
) -> None: ...
def move(source: np.ndarray, target: np.ndarray, box: Sequence[int], threads: int) -> None: ...
def drop(values: np.ndarray, out: np.ndarray, seed: int, threshold: int, scale: float, threads: int) -> None: ...
def resample(
    values: np.ndarray, out: np.ndarray, starts: np.ndarray, sources: np.ndarray, weights: np.ndarray, threads: int
) -> None: ...
def cross_entropy(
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
def update(parameters: list[tuple[Any, ...]], rule: dict[str, Any], threads: int) -> bool: ...

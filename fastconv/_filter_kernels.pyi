from typing import Any

import numpy as np

lanes: int

def correlate(
    input: np.ndarray,
    weights: np.ndarray,
    out: np.ndarray,
    window: tuple[Any, ...],
    fill: float,
    rounding: int,
    threads: int,
) -> int: ...
def correlate_passes(
    input: np.ndarray,
    passes: tuple[Any, ...],
    out: np.ndarray,
    fill: float,
    rounding: int,
    rounds_each_pass: bool,
    threads: int,
) -> int: ...
def measure(array: np.ndarray) -> tuple[float, float, bool] | None: ...

from typing import Any

import numpy as np

from fastconv._replay import Step

lanes: int

def bind(
    input: np.ndarray,
    weights: np.ndarray,
    out: np.ndarray,
    window: tuple[Any, ...],
    fill: float,
    rounding: int,
    threads: int,
    declines_products: bool = False,
) -> Step | None: ...
def bind_passes(
    input: np.ndarray,
    passes: tuple[Any, ...],
    out: np.ndarray,
    fill: float,
    rounding: int,
    rounds_each_pass: bool,
    threads: int,
) -> Step | None: ...
def measure(array: np.ndarray) -> tuple[float, float, bool] | None: ...

from typing import Any, Protocol

import numpy as np

from fastconv._core.replay import BoundKernel

class FiniteCheck(BoundKernel):
    def __init__(self, array: np.ndarray) -> None: ...

class Module(Protocol):
    lanes: int
    FiniteCheck: type[FiniteCheck]
    def bind(
        self,
        input: np.ndarray,
        weights: np.ndarray,
        out: np.ndarray,
        window: tuple[Any, ...],
        rules: tuple[Any, ...],
        threads: int,
        division: tuple[int, ...] | None = None,
        declines_products: bool = False,
    ) -> BoundKernel | None: ...
    def bind_passes(
        self,
        input: np.ndarray,
        passes: tuple[Any, ...],
        out: np.ndarray,
        method: int,
        rules: tuple[Any, ...],
        rounds_each_pass: bool,
        threads: int,
        division: tuple[int, ...] | None = None,
    ) -> BoundKernel | None: ...
    def measure(self, array: np.ndarray) -> tuple[float, float, float, float] | None: ...

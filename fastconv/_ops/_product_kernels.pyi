from typing import Protocol

import numpy as np

from fastconv._core.program import Work

class MatrixProducts(Work):
    def __init__(
        self,
        out: np.ndarray,
        left: np.ndarray,
        right: np.ndarray,
        threads: int,
        may_round: bool = ...,
        vnni: bool = ...,
    ) -> None: ...

class BoundAttention(Work):
    def __init__(
        self,
        out: np.ndarray,
        queries: np.ndarray,
        keys: np.ndarray,
        values: np.ndarray,
        mask: np.ndarray | None,
        scale: float,
        threads: int,
        may_round: bool = ...,
        vnni: bool = ...,
    ) -> None: ...

class Module(Protocol):
    MatrixProducts: type[MatrixProducts]
    BoundAttention: type[BoundAttention]

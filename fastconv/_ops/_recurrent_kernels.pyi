from collections.abc import Sequence
from typing import Protocol

import numpy as np

class Module(Protocol):
    CELLS: dict[str, int]
    PANEL_UNITS: int
    def recur(
        self,
        cell: str,
        gates: Sequence[Sequence[tuple[str, float, float, float, float]]],
        reversed: Sequence[bool],
        limit: float,
        inputs: np.ndarray,
        weights: np.ndarray,
        extras: np.ndarray | None,
        lengths: np.ndarray,
        states: np.ndarray,
        threads: int,
    ) -> None: ...

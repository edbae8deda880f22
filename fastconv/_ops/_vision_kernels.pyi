from typing import Protocol

import numpy as np

class Module(Protocol):
    def sample(
        self,
        input: np.ndarray,
        grid: np.ndarray,
        output: np.ndarray,
        taps: int,
        padding: str,
        align_corners: bool,
        threads: int,
    ) -> None: ...
    def suppress(
        self, boxes: np.ndarray, starts: np.ndarray, kept: np.ndarray, most_kept: int, threshold: float, threads: int
    ) -> None: ...

from collections.abc import Sequence
from typing import Any

import numpy as np

lanes: int

class Kernel:
    def __init__(self, plan: dict[str, Any], method: int, threads: int) -> None: ...
    def forward(
        self,
        input: np.ndarray,
        output: np.ndarray,
        indices: np.ndarray | None,
        corner: Sequence[int] | None = None,
        origin: Sequence[int] | None = None,
    ) -> None: ...
    def backward(self, output_gradient: np.ndarray, input: np.ndarray, gradient: np.ndarray) -> None: ...

def scatter(
    output_gradient: np.ndarray, indices: np.ndarray, gradient: np.ndarray, channels: int, clears: bool, threads: int
) -> None: ...
def channel_sums(array: np.ndarray, box: Sequence[int], totals: np.ndarray, threads: int) -> None: ...

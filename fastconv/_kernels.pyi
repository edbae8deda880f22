from typing import Any

import numpy as np

lanes: int

class Kernel:
    def __init__(self, plan: dict[str, Any], stage: int, fallback: Kernel | None = None) -> None: ...
    def bind(
        self,
        input: np.ndarray,
        weight: np.ndarray,
        bias: np.ndarray | None,
        output: np.ndarray,
        threads: int,
        prepared: np.ndarray | None,
        residual: np.ndarray | None,
        earlier: Bound | None,
    ) -> Bound: ...
    def weight_gradient(
        self,
        input: np.ndarray,
        output_gradient: np.ndarray,
        gradient: np.ndarray,
        threads: int,
        bias_sums: np.ndarray | None = None,
    ) -> None: ...
    def prepared_size(self) -> int: ...
    def prepare(self, weight: np.ndarray, prepared: np.ndarray, threads: int) -> None: ...
    def measure(self, channels_last: bool, for_gradient: bool) -> tuple[int, int]: ...

class Bound:
    def __call__(self, threads: int) -> None: ...
    @property
    def capsule(self) -> object: ...

def multiply_add_peak(repeats: int, threads: int) -> int: ...
def stream_copy(source: np.ndarray, target: np.ndarray, threads: int) -> None: ...

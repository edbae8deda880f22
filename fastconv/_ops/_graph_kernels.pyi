from typing import Protocol

import numpy as np

from fastconv._core.program import Work

class Pass(Work): ...

class Module(Protocol):
    def map_pass(
        self, arrays: list[np.ndarray], curve: int, slope: float, lower: float, upper: float, threads: int
    ) -> Pass: ...
    def copy_pass(self, out: np.ndarray, source: np.ndarray, threads: int) -> Pass: ...
    def resample_pass(
        self, out: np.ndarray, source: np.ndarray, axis: int, cells: np.ndarray, weights: np.ndarray, threads: int
    ) -> Pass: ...

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from fastconv._core.program import Work
from fastconv._ops.elementwise import Instruction

class Pass(Work): ...

class Module(Protocol):
    most_inputs: int
    most_instructions: int
    def elementwise_pass(self, arrays: list[np.ndarray], instructions: Sequence[Instruction], threads: int) -> Pass: ...
    def copy_pass(self, out: np.ndarray, source: np.ndarray, threads: int) -> Pass: ...
    def resample_pass(
        self,
        out: np.ndarray,
        source: np.ndarray,
        axis: int,
        starts: np.ndarray,
        sources: np.ndarray,
        weights: np.ndarray,
        threads: int,
    ) -> Pass: ...

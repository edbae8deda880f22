import numpy as np

from fastconv._core.replay import BoundKernel

class Marking(BoundKernel):
    def __init__(
        self, out: np.ndarray, labels: np.ndarray, one: bytes, outer: int, classes: int, threads: int
    ) -> None: ...

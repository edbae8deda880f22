from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from fastconv._core.replay import BoundKernel

class RankKernel(BoundKernel):
    roles: tuple[int, int, int]
    tile: tuple[int, int]
    def __init__(
        self,
        input: np.ndarray,
        out: np.ndarray,
        windows: Sequence[tuple[int, int, int, int]],
        encoding: int,
        infinity: int,
        fill: bytes,
    ) -> None: ...
    def use_median(self, depths: np.ndarray, threads: int) -> None: ...
    def use_program(self, depths: np.ndarray, program: tuple[Any, ...], threads: int) -> None: ...
    def use_histograms(self, depths: np.ndarray, ranks: np.ndarray, threads: int) -> None: ...
    def use_ordinals(
        self,
        depths: np.ndarray,
        offsets: np.ndarray,
        down: np.ndarray,
        across: np.ndarray,
        ranks: np.ndarray,
        threads: int,
    ) -> None: ...

class Subtraction(BoundKernel):
    def __init__(self, left: np.ndarray, right: np.ndarray, out: np.ndarray, encoding: int, threads: int) -> None: ...

class Module(Protocol):
    lanes: int
    RankKernel: type[RankKernel]
    Subtraction: type[Subtraction]
    def spread(self, is_open: np.ndarray, offsets: np.ndarray, queue: np.ndarray, count: int, steps: int) -> None: ...

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from fastconv._core.geometry import Axis
from fastconv._core.program import Work
from fastconv._ops.quantized import IntegerWeights, Levels, Requantization

class BoundPadding(Work):
    def __init__(
        self, out: np.ndarray, input: np.ndarray, axes: Sequence[Axis], fill: np.ndarray, threads: int
    ) -> None: ...

class BoundByteMaxPool(Work):
    def __init__(self, out: np.ndarray, input: np.ndarray, axes: Sequence[Axis], threads: int) -> None: ...

class BoundIntegerConvolution(Work):
    def __init__(
        self,
        out: np.ndarray,
        input: np.ndarray,
        zero_point: np.ndarray,
        residual: np.ndarray | None,
        axes: Sequence[Axis],
        weights: IntegerWeights,
        offsets: np.ndarray,
        factors: np.ndarray,
        rounding: Requantization,
        cut: tuple[int, int, int],
        threads: int,
    ) -> None: ...

class Module(Protocol):
    BoundPadding: type[BoundPadding]
    BoundByteMaxPool: type[BoundByteMaxPool]
    BoundIntegerConvolution: type[BoundIntegerConvolution]
    most_task_rows: int
    def lookup_pass(self, out: np.ndarray, input: np.ndarray, table: np.ndarray | None, threads: int) -> Work: ...
    def conversion_pass(
        self, out: np.ndarray, input: np.ndarray, scale: np.ndarray, zero_point: np.ndarray, threads: int
    ) -> Work: ...
    def arithmetic_pass(
        self,
        out: np.ndarray,
        first: np.ndarray,
        second: np.ndarray,
        multiplies: bool,
        levels: Sequence[Levels],
        threads: int,
    ) -> Work: ...

from typing import Any

import numpy as np

from fastconv._conv.packed import PackedWeights
from fastconv._conv.routes import Route
from fastconv._core.geometry import Shape
from fastconv._kernels import BoundConv

class Precedent:
    format: np.ndarray

class Router:
    packed: PackedWeights
    is_matrix_product: bool
    def __init__(self, packed: PackedWeights) -> None: ...
    def output_shape(self, shape: Shape, channel_axis: int) -> Shape | None: ...
    def route(self, shape: Shape, strides: Shape | None, sizes_vary: bool) -> Route: ...
    def arranged(self, arrays: list[Any], channel_axis: int, may_join: bool) -> list[Any]: ...
    def remember(self, route: Route, bound: BoundConv, format: np.ndarray) -> Precedent | None: ...
    def resized(
        self, input: np.ndarray, out: np.ndarray, residual: np.ndarray | None, sizes_vary: bool
    ) -> tuple[BoundConv, int, Precedent] | None: ...

def can_be_bound(input: np.ndarray, out: np.ndarray, residual: np.ndarray | None) -> bool: ...

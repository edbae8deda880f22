from typing import Protocol

import numpy as np

from fastconv._conv.planner import Choice
from fastconv._core.activation import Activation
from fastconv._core.geometry import LayerShape
from fastconv._core.program import Work
from fastconv._core.replay import BoundKernel

class ConvKernel:
    def __init__(
        self,
        layer: LayerShape,
        border: int,
        choice: Choice,
        activation: Activation,
        slopes: np.ndarray | None,
        exact: bool,
        adapts: bool,
        fallback: ConvKernel | None,
    ) -> None: ...
    def bind(
        self,
        input: np.ndarray,
        weight: np.ndarray,
        bias: np.ndarray | None,
        output: np.ndarray,
        threads: int,
        prepared: np.ndarray | None,
        residual: np.ndarray | None,
        earlier: BoundConv | None,
    ) -> BoundConv: ...
    def bind_gradient(
        self,
        input: np.ndarray,
        output_gradient: np.ndarray,
        gradient: np.ndarray,
        bias_gradient: np.ndarray | None,
        threads: int,
    ) -> BoundKernel: ...
    def any_sums_only_zeros(self, input: np.ndarray, output_gradient: np.ndarray, weights: np.ndarray) -> bool: ...
    def prepared_size(self) -> int: ...
    def prepare(self, weight: np.ndarray, scale: np.ndarray | None, prepared: np.ndarray, threads: int) -> None: ...
    def measure(self, channels_last: bool, for_gradient: bool) -> tuple[int, int]: ...

class BoundConv(BoundKernel):
    earlier: BoundConv | None
    def add_last(self, addend: np.ndarray) -> None: ...
    def map_input(self, factors: np.ndarray, terms: np.ndarray, clamp: Activation) -> bool: ...
    def copy(self) -> BoundConv: ...
    def resized(
        self,
        layer: LayerShape,
        choice: Choice,
        rank: int,
        input: np.ndarray,
        output: np.ndarray,
        residual: np.ndarray | None,
    ) -> BoundConv: ...
    def scale_weights(self, scale: np.ndarray) -> None: ...
    @property
    def capsule(self) -> object: ...

class Chain(Work):
    def __init__(self, kinds: list[list[BoundConv]], bands: np.ndarray, threads: int) -> None: ...

class ConvolutionWork(Work):
    def __init__(self, bound: BoundConv, threads: int) -> None: ...

class Module(Protocol):
    lanes: int
    finest_divisor: int
    def activate(self, output: np.ndarray, activation: Activation, slopes: np.ndarray | None) -> None: ...
    def fold_border(
        self, padded: np.ndarray, first: list[int], border: int, gradient: np.ndarray, threads: int
    ) -> None: ...
    def hold_whole_numbers(self, left: np.ndarray, right: np.ndarray, divisor: float) -> bool: ...
    def multiply_add_peak(self, repeats: int, threads: int) -> int: ...
    def stream_copy(self, source: np.ndarray, target: np.ndarray, threads: int) -> None: ...
    ConvKernel: type[ConvKernel]
    Chain: type[Chain]
    ConvolutionWork: type[ConvolutionWork]

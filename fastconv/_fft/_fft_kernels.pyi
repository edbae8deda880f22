from typing import Any, Protocol

import numpy as np

class Status:
    DONE: int
    WAITING: int
    NEEDS_WINDOW: int
    NEEDS_SIGNS: int
    UNEVEN: int

class Tiles:
    def __init__(
        self, tables: tuple[Any, ...], extent: tuple[int, ...], taps: tuple[int, ...], outputs: tuple[int, ...]
    ) -> None: ...
    @property
    def step(self) -> int: ...
    def transform(self, kernels: np.ndarray, spectra: np.ndarray, threads: int) -> tuple[float, bool, float]: ...
    def correlate(
        self,
        input: np.ndarray,
        kernels: np.ndarray,
        out: np.ndarray,
        padding: tuple[Any, ...],
        output: tuple[bool, float, bool, int],
        guard: int,
        has_holes: bool,
        units: np.ndarray | None,
        spectra: np.ndarray,
        support: np.ndarray | None,
        window: np.ndarray | None,
        signs: np.ndarray | None,
        status: np.ndarray,
        threads: int,
    ) -> bool: ...

class Module(Protocol):
    lanes: int
    Status: type[Status]
    Tiles: type[Tiles]

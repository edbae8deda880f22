from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

class BoundKernel:
    def __call__(self) -> int: ...

class Replays:
    def __init__(self, count_threads: Callable[[], int]) -> None: ...
    def clear(self) -> None: ...
    def repeat(self, arrays: tuple[Any, ...], arguments: tuple[Any, ...]) -> Any: ...
    def record(
        self,
        arrays: tuple[Any, ...],
        arguments: tuple[Any, ...],
        result: Any,
        steps: list[BoundKernel | None],
        is_small: bool,
        fixed: tuple[np.ndarray | None, ...] = (),
    ) -> None: ...

def empty(shape: Sequence[int], dtype: np.dtype) -> np.ndarray: ...

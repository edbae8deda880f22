from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fastconv.graph.tensors import Call, Step, Tensor, Value

class Layout:
    offsets: dict[Tensor, int]
    nbytes: int
    def __init__(
        self, inputs: Sequence[Value], steps: Sequence[Step], results: Sequence[Value], outside: Sequence[Tensor] = ()
    ) -> None: ...

class Activations:
    memory: np.ndarray
    nbytes: int
    def __init__(self, nbytes: int, spare_bytes: int) -> None: ...

class ActivationViews:
    def __init__(self, layout: Layout, block: Activations) -> None: ...
    def replace(self, arrays: dict[Tensor, np.ndarray]) -> None: ...
    def array(self, value: Value | None) -> Any: ...
    def bind(self, step: Step) -> list[Call]: ...

def allocations(arrays: Iterable[np.ndarray]) -> dict[int, int]: ...

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from fastconv._core.geometry import Shape
from fastconv.graph.tensors import Step, Value

class Tensor:
    """A network's input, a step's output, or a view of `parent`."""

    shape: Shape
    dtype: np.dtype
    strides: Shape
    ndim: int
    size: int
    nbytes: int
    step: Step | None
    parent: Tensor | None
    #: What makes its array from its parent's, unless it has a `transposition`.
    view: Callable[[np.ndarray], np.ndarray] | None
    #: The order of its parent's axes, if that is all that a view changes.
    transposition: Sequence[int] | None
    #: The axis and the range of its parent's positions, if it is a slice along one axis.
    section: tuple[int, range] | None
    #: Something relies on these very strides, so the tensor cannot be moved into a larger one.
    pinned: bool
    #: What a later layer may read instead: the tensor before a reshape, or one before padding and that padding.
    unreshaped: Tensor | None
    unpadded: tuple[Tensor, list[tuple[int, int]], str] | None
    def __init__(self, shape: Sequence[int], dtype: np.dtype, strides: Shape) -> None: ...
    @staticmethod
    def dense(shape: Sequence[int], dtype: np.dtype, order: Sequence[int] | None = None) -> Tensor: ...
    @property
    def root(self) -> Tensor: ...

def view_of(value: Tensor, function: Callable[[np.ndarray], np.ndarray], shape: Shape, strides: Shape) -> Tensor: ...
def transposed_tensor(value: Tensor, order: Sequence[int]) -> Tensor: ...
def cut(value: Value, parts: dict[int, slice]) -> Value: ...
def tensors_among(values: Iterable[Value | None]) -> list[Tensor]: ...
def memory_order(value: Value) -> list[int]: ...
def common_order(values: Sequence[Value | None], ndim: int) -> list[int] | None: ...
def same_layout(first: Value, second: Value) -> bool: ...
def broadcast_shape(values: Iterable[Value | None]) -> Shape: ...
def reshaped_strides(tensor: Tensor, shape: Shape) -> Shape | None: ...

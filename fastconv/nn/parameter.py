"""The arrays that training changes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastconv._core.arrays import FLOAT32, FLOAT64, as_array, check_real
from fastconv.graph.symbols import current
from fastconv.graph.tracing import summed
from fastconv.nn._context import context, initial


class Parameter:
    """An array that an optimiser updates.

    Attributes
    ----------
    data : ndarray
        The values. Assigning to it copies into it.
    grad : ndarray or None
        The sum of the gradients since the optimiser's last step.
    requires_grad : bool
        Set it to False to keep the values as they are, and to skip the work for their gradient.
    """

    # With slots, a misspelt attribute is an error.
    __slots__ = ("__weakref__", "_data", "_was_removed", "grad", "requires_grad")

    def __init__(self, data: ArrayLike, requires_grad: bool = True, dtype: DTypeLike = np.float32) -> None:
        data = as_array(data, "data")
        check_real(data.dtype, "data")
        self._data = np.array(data, checked_dtype(dtype), order="C")
        self.grad: np.ndarray | None = None
        self.requires_grad, self._was_removed = requires_grad, False

    @property
    def data(self) -> np.ndarray:
        known = context.parameters
        if known is None:
            return self._data
        if self not in known:
            known[self] = current.recording.input(self._data, learns(self), is_parameter=True)  # type: ignore[union-attr]
        return known[self]

    @data.setter
    def data(self, values: ArrayLike) -> None:
        self.data[...] = fitting(values, self._data, "data")

    @property
    def shape(self) -> tuple[int, ...]:
        return self._data.shape

    def accumulate(self, gradient: ArrayLike) -> None:
        """Add to `grad`. The array that `grad` held before is left as it was."""
        if self.requires_grad and not context.probing:
            values = np.asarray(fitting(gradient, self._data, "the gradient"), self._data.dtype, order="C")
            self.grad = (
                values
                if self.grad is None
                else summed(values, np.reshape(self.grad, values.shape).astype(values.dtype, copy=False))
            )

    def __traced__(self) -> np.ndarray:
        return self.data

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: object, **options: Any) -> Any:
        if "out" in options and any(isinstance(each, Parameter) for each in options["out"]):
            return NotImplemented
        return getattr(ufunc, method)(
            *(each.data if isinstance(each, Parameter) else each for each in operands), **options
        )

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.data, dtype, copy=copy)

    def __repr__(self) -> str:
        return f"Parameter(shape={self.shape}, dtype={self._data.dtype})"


def checked_dtype(dtype: DTypeLike) -> np.dtype:
    if np.dtype(dtype) not in (FLOAT32, FLOAT64):
        raise TypeError(f"dtype must be float32 or float64, got {np.dtype(dtype)}")
    return np.dtype(dtype)


def fitting(values: object, array: np.ndarray, name: str) -> np.ndarray:
    values = as_array(values, name)
    check_real(values.dtype, name)
    if values.shape != array.shape:
        raise ValueError(f"{name} must have shape {array.shape}, got shape {values.shape}")
    return values


def initial_parameter(shape: Sequence[int], value: float = 0, bound: float = 0) -> Parameter:
    """A new layer's parameter. It is not copied, so that of a model that is yet to be loaded takes no memory."""
    parameter = Parameter(0)
    parameter._data = initial(shape, value, bound)
    return parameter


def data_of(parameter: Parameter | None) -> Any:
    return None if parameter is None else parameter.data


def learns(parameter: Parameter | None) -> bool:
    """Whether the running pass has to find this parameter's gradient."""
    return parameter is not None and parameter.requires_grad and not (context.predicting or context.probing)

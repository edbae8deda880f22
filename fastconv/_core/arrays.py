"""What comes in as an array, and how results are allocated."""

import sys
from typing import Any

import numpy as np

from fastconv._core.replay import empty as empty

FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)


def is_dask_array(value: object) -> bool:
    dask_array = sys.modules.get("dask.array")
    return dask_array is not None and isinstance(value, dask_array.Array)


def tracer_among(*values: object) -> Any:
    """The `__fastconv_function__` of the first value that stands for an array while a model is traced, or None."""
    for value in values:
        if type(value) is not np.ndarray and hasattr(value, "__fastconv_function__"):
            return value.__fastconv_function__
    return None


def as_array(value: object, name: str) -> np.ndarray:
    """Convert to an ndarray, without a copy where possible, and without losing anything."""
    if type(value) is np.ndarray:
        return value
    if is_dask_array(value) or (hasattr(value, "__dask_graph__") and value.__dask_graph__() is not None):
        raise TypeError(
            f"{name} is or holds a Dask array, which would be loaded whole here; call .compute() on it first"
        )
    samples = value if isinstance(value, list | tuple) and value and hasattr(value[0], "ndim") else [value]
    if any(hasattr(sample, "mask") and np.ma.is_masked(sample) for sample in samples):
        raise TypeError(f"{name} has masked elements, and the mask would be lost; fill them first with .filled(value)")
    try:
        if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
            return np.from_dlpack(value)
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError, BufferError) as error:
        raise TypeError(f"{name} cannot be read as an array: {error}") from error


def check_real(dtype: np.dtype, name: str) -> None:
    if dtype.kind == "c":
        raise TypeError(f"{name} is {dtype}, and its imaginary part would be lost; pass .real and .imag separately")
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise TypeError(f"{name} must hold booleans, integers or floats of up to 64 bits, got dtype {dtype}")


def working_dtype(**dtypes: np.dtype) -> np.dtype:
    """float32 or float64, whichever holds all the named arguments' dtypes."""
    for name, dtype in dtypes.items():
        check_real(dtype, name)
    return np.result_type(*dtypes.values(), FLOAT32)


def is_native(array: np.ndarray, dtype: np.dtype) -> bool:
    """Whether kernels can read the array: it is of `dtype`, in native byte order and aligned, with any strides."""
    return array.dtype == dtype and array.flags.aligned


def as_native(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return array if is_native(array, dtype) else array.astype(dtype)


def magnitude(array: np.ndarray) -> float:
    """The largest absolute value, leaving out NaN."""
    return max(float(np.fmax.reduce(array, None)), -float(np.fmin.reduce(array, None)))

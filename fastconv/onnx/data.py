"""ONNX's tensors as arrays, whether they lie in the model's file or beside it."""

import functools
import importlib.machinery
import importlib.util
import math
import os
from typing import Any, Literal

import numpy as np

from fastconv._core.arrays import FLOAT32

# By their numbers in TensorProto.DataType.
ElementType = Literal[1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13]
_CODES = {1: "f4", 2: "u1", 3: "i1", 4: "u2", 5: "i2", 6: "i4", 7: "i8", 9: "?", 10: "f2", 11: "f8", 12: "u4", 13: "u8"}
DTYPES = {number: np.dtype(code) for number, code in _CODES.items()}
_FIELDS = {1: "float_data", 7: "int64_data", 11: "double_data", 12: "uint64_data", 13: "uint64_data"}


@functools.cache
def messages() -> Any:
    """The onnx package's protobuf classes alone. Importing all of it takes longer than loading a ResNet."""
    package = importlib.util.find_spec("onnx")
    spec = package and importlib.machinery.PathFinder.find_spec("onnx_ml_pb2", package.submodule_search_locations or [])
    if not (spec and spec.loader):
        raise ImportError("ONNX models need the onnx package: pip install onnx")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def declared_shape(value: Any) -> tuple[int | None, ...] | None:
    """The shape in a ValueInfoProto. None stands for anything."""
    declared = value.type.tensor_type
    shape = tuple(axis.dim_value if axis.dim_value > 0 else None for axis in declared.shape.dim)
    return shape if declared.HasField("shape") else None


def widened(dtype: np.dtype) -> np.dtype:
    """Half-precision models are run in float32."""
    return FLOAT32 if dtype == np.float16 else dtype


def read_tensor(tensor: Any, path: str | None, raw_data: np.ndarray | None = None) -> np.ndarray:
    """The values of a TensorProto of the model that was read from `path`, whose `raw_data` may have been split off."""
    dtype, shape = DTYPES[tensor.data_type], tuple(tensor.dims)
    if min(shape, default=0) < 0:
        raise ValueError(f"tensor {tensor.name!r} has shape {shape}")
    size = math.prod(shape) * dtype.itemsize
    if tensor.data_location == tensor.EXTERNAL:
        content: Any = _read_external(tensor, size, path)
    elif raw_data is not None:
        content = raw_data
    elif tensor.HasField("raw_data"):
        content = tensor.raw_data
    else:
        listed = getattr(tensor, _FIELDS.get(tensor.data_type, "int32_data"))
        content = np.asarray(listed).astype(np.uint16 if dtype == np.float16 else dtype).tobytes()
    if len(content) != size:
        raise ValueError(f"tensor {tensor.name!r} of shape {shape} needs {size} bytes, but has {len(content)}")
    return np.frombuffer(content, dtype).reshape(shape).astype(widened(dtype), copy=False)


def _read_external(tensor: Any, size: int, path: str | None) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    about = f"tensor {tensor.name!r} is stored in {location!r}"
    if path is None:
        raise ValueError(f"{about}; load the model by its path, so that the file can be found")
    folder = os.path.dirname(os.path.abspath(path))
    file = os.path.realpath(os.path.join(folder, location))
    # In a download cache, the model and its data are both links into one other folder.
    homes = os.path.realpath(folder), os.path.dirname(os.path.realpath(path))
    if not any(os.path.commonpath([home, file]) == home for home in homes):
        raise ValueError(f"{about}, outside the model's folder")
    if not os.path.isfile(file):
        raise ValueError(f"{about}, and the model's folder has no such file")
    offset = int(entries.get("offset", 0))
    if int(entries.get("length", size)) != size or not 0 <= offset <= os.path.getsize(file) - size:
        raise ValueError(f"{about}, which does not have its {size} bytes at offset {offset}")
    with open(file, "rb") as stream:
        stream.seek(offset)
        return stream.read(size)

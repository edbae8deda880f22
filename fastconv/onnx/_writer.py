"""The nodes and constants of a model that is being exported."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import helper, numpy_helper

from fastconv._core.arrays import FLOAT32

OPSET, IR_VERSION = 17, 8


class OfBatch(NamedTuple):
    """The number ``factor * batch + offset``."""

    factor: int
    offset: int


class Named(NamedTuple):
    """A value of the ONNX graph. In its shape, None is a length that depends on the batch."""

    name: str
    shape: tuple[int | None, ...]
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def length(self, axis: int) -> int:
        if (length := self.shape[axis]) is None:
            raise ValueError(f"the length of axis {axis} depends on the batch")
        return length

    def lengths(self, start: int) -> tuple[int, ...]:
        return tuple(map(self.length, range(start, self.ndim)))


def exported_dtype(dtype: np.dtype) -> np.dtype:
    """Few engines have kernels for any floats but float32."""
    return FLOAT32 if dtype.kind == "f" else dtype


def element_type(dtype: np.dtype) -> int:
    return helper.np_dtype_to_tensor_dtype(exported_dtype(dtype))


class Writer:
    """Call it to add a node. An input is a name, a `Named`, None, or numbers for a constant."""

    def __init__(self, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self.nodes: list[Any] = []
        self.initializers: list[Any] = []
        self.scope = ""  #: the start of new names
        self._first_input, self._batch = inputs[0], ""
        self._counts = collections.Counter([*inputs, *outputs])

    def _unique(self, name: str) -> str:
        self._counts[name] += 1
        return name if self._counts[name] == 1 else self._unique(f"{name}_{self._counts[name] - 1}")

    def constant(self, values: Any, name: str = "") -> str:
        array = np.asarray(values)
        name = self._unique(name or f"{self.scope}/constant")
        self.initializers.append(numpy_helper.from_array(array.astype(exported_dtype(array.dtype)), name))
        return name

    def _name(self, value: Any) -> str:
        if value is None or isinstance(value, str):
            return value or ""
        return value.name if isinstance(value, Named) else self.constant(value)

    def __call__(self, kind: str, *inputs: Any, output: str = "", **attributes: Any) -> str:
        names, output = list(map(self._name, inputs)), output or self._unique(f"{self.scope}/{kind}")
        while names and not names[-1]:
            names.pop()
        self.nodes.append(helper.make_node(kind, names, [output], output, **attributes))
        return output

    def integers(self, numbers: Sequence[int | OfBatch]) -> str:
        """A vector, whose numbers may depend on the batch."""
        factors, offsets = (
            np.array([each if isinstance(each, OfBatch) else (0, each) for each in numbers], np.int64).reshape(-1, 2).T
        )
        if not factors.any():
            return self.constant(offsets)
        self._batch = self._batch or self("Shape", self._first_input, end=1)
        return self("Add", self("Mul", self._batch, factors), offsets)

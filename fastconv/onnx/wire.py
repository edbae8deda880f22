"""Read a model's large initializers straight into arrays. Protobuf would copy each of them twice more."""

import io
import os
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from fastconv._core.pages import Arena

DAMAGED = "it is not an ONNX model, or it is cut short or damaged"
# The numbers of the fields that lead to the data: ModelProto.graph, GraphProto.initializer and TensorProto.raw_data.
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
_FEWEST_BYTES = 1 << 14
_MOST_SPARE_BYTES = 32 << 20


def split_model(source: object, most_bytes: int) -> tuple[object, dict[int, np.ndarray]]:
    """A model's file or bytes without those data, and the data by the initializers' places. All else is left whole."""
    is_file = isinstance(source, str) and os.path.isfile(source) and os.path.getsize(source) <= most_bytes
    if not (is_file or isinstance(source, bytes)):
        return source, {}
    with open(source, "rb") if is_file else io.BytesIO(source) as stream:  # type: ignore[call-overload, arg-type]
        reader = _Reader(stream)
        return reader.message, reader.contents


class _Reader:
    def __init__(self, stream: BinaryIO) -> None:
        size = stream.seek(0, io.SEEK_END)
        self._stream, self._arena, self._count = stream, Arena(min(size, _MOST_SPARE_BYTES)), 0
        self.contents: dict[int, np.ndarray] = {}
        self.message = self._without_data(0, size, (_GRAPH, _INITIALIZER, _RAW_DATA))

    def _without_data(self, start: int, stop: int, path: tuple[int, ...]) -> bytes:
        parts, copied = [], start
        for head, first, last in self._fields(start, stop, path[0]):
            if path[0] == _RAW_DATA or last - first >= _FEWEST_BYTES:
                parts.append(self._read(copied, head))
                copied = last
                if path[1:]:
                    inner = self._without_data(first, last, path[1:])
                    parts += [_encoded(path[0] << 3 | _DELIMITED), _encoded(len(inner)), inner]
                else:
                    self.contents[self._count] = self._array(first, last)
            self._count += path[0] == _INITIALIZER
        return b"".join([*parts, self._read(copied, stop)])

    def _fields(self, start: int, stop: int, number: int) -> Iterator[tuple[int, int, int]]:
        """For each field of this number in a message: where it starts, and where its value starts and stops."""
        while start < stop:
            self._stream.seek(start)
            key = self._varint()
            kind = key & 7
            if key < 8 or kind not in (_VARINT, _DELIMITED, *_FIXED_BYTES):
                raise ValueError(DAMAGED)
            length = _FIXED_BYTES.get(kind) or self._varint() * (kind == _DELIMITED)
            first = self._stream.tell()
            if first + length > stop:
                raise ValueError(DAMAGED)
            if key == number << 3 | _DELIMITED:
                yield start, first, first + length
            start = first + length

    def _varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            if not (byte := self._stream.read(1)):
                break
            value |= (byte[0] & 127) << shift
            if byte[0] < 128:
                return value
        raise ValueError(DAMAGED)

    def _read(self, start: int, stop: int) -> bytes:
        self._stream.seek(start)
        return self._stream.read(stop - start)

    def _array(self, start: int, stop: int) -> np.ndarray:
        array = self._arena.empty(stop - start, np.dtype(np.uint8))
        self._stream.seek(start)
        if self._stream.readinto(array) != len(array):  # type: ignore[attr-defined]
            raise ValueError(DAMAGED)
        array.flags.writeable = False
        return array


def _encoded(value: int) -> bytes:
    groups = [value >> shift & 127 for shift in range(0, value.bit_length() or 1, 7)]
    return bytes([*(group | 128 for group in groups[:-1]), groups[-1]])

"""Read a model's large initializers straight into arrays. Protobuf would copy each of them twice more."""

import io
import os
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from fastconv._core.pages import small_pages
from fastconv._core.parallel import map_on_threads
from fastconv._core.runtime import get_num_threads
from fastconv._core.system import read_at

DAMAGED = "it is not an ONNX model, or it is cut short or damaged"
# The numbers of the fields that lead to the data: ModelProto.graph, GraphProto.initializer and TensorProto.raw_data.
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
_FEWEST_BYTES = 1 << 14
_PIECE_BYTES = 1 << 20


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
        self._stream, self._count = stream, 0
        self._places: dict[int, range] = {}
        self.message = b"".join(self._without_data(0, size, (_GRAPH, _INITIALIZER, _RAW_DATA)))
        self.contents = self._arrays()

    def _without_data(self, start: int, stop: int, path: tuple[int, ...]) -> list[bytes]:
        parts, copied = [], start
        for head, first, last in self._fields(start, stop, path[0]):
            if path[0] == _RAW_DATA or last - first >= _FEWEST_BYTES:
                parts.append(self._read(copied, head))
                copied = last
                if path[1:]:
                    inner = self._without_data(first, last, path[1:])
                    parts += [_encoded(path[0] << 3 | _DELIMITED), _encoded(sum(map(len, inner))), *inner]
                else:
                    self._places[self._count] = range(first, last)
            self._count += path[0] == _INITIALIZER
        return [*parts, self._read(copied, stop)]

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

    def _arrays(self) -> dict[int, np.ndarray]:
        """Most of the time goes to fresh pages, which threads can get side by side."""
        arrays, pieces = {}, []
        for index, place in self._places.items():
            arrays[index] = array = small_pages(len(place))
            starts = range(0, len(place), _PIECE_BYTES)
            pieces += [(array[start : start + _PIECE_BYTES], place.start + start) for start in starts]
        is_large = sum(map(len, self._places.values())) > 2 * _PIECE_BYTES
        map_on_threads(self._fill, pieces, get_num_threads() if is_large else 1)
        for array in arrays.values():
            array.flags.writeable = False
        return arrays

    def _fill(self, piece: tuple[np.ndarray, int]) -> None:
        array, start = piece
        if isinstance(self._stream, io.BytesIO):
            array[...] = np.frombuffer(self._stream.getvalue(), np.uint8, len(array), start)
        elif read_at(self._stream, array.data, start) != len(array):
            raise ValueError(DAMAGED)


def _encoded(value: int) -> bytes:
    groups = [value >> shift & 127 for shift in range(0, value.bit_length() or 1, 7)]
    return bytes([*(group | 128 for group in groups[:-1]), groups[-1]])

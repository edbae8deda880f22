"""Copies of weights that can tell, at every call, whether the weights still have those values.

A tensor's version counter misses writes through ``.data``, by fused optimisers and to batch-norm statistics. So the
bytes are compared. That would cost a large model a good share of a call, so a large parameter is *marked* instead:
its storage is made copy-on-write, with nothing to share it. PyTorch clears that flag, and copies nothing, whenever it
hands out a pointer that could write. A storage that something else may already point into is not marked.
"""

import ctypes
import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage
from torch._C import _data_address, _has_storage, _is_cow_tensor, _storage_Use_Count  # type: ignore[attr-defined]
from torch._C._dynamo.guards import TensorGuards

from fastconv._core import system
from fastconv._core.arrays import empty
from fastconv._core.caches import ForkSafeLock
from fastconv.torch._bridge import DTYPES, PLAIN_TYPES

_FEWEST_LARGE_BYTES = 16384
_OWN_USES = 2  # of a storage: by one tensor, and by the storage's Python object
_BYTE = np.dtype(np.uint8)

_compare_bytes = system.c_library().memcmp
_compare_bytes.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


class _Mark:
    """Stands for the values of a storage for as long as it stays copy-on-write."""

    def __init__(self, storage: UntypedStorage) -> None:
        self._storage = weakref.ref(storage)
        #: A copy of the bytes that a snapshot holds, for the model's other graphs to share.
        self.copy: weakref.ref[np.ndarray] | None = None

    def resize(self, size: int) -> UntypedStorage:
        """PyTorch 2.13 ruins a storage that it resizes while the flag is set, as sharded training would."""
        storage = self._storage()
        assert storage is not None
        storage.data_ptr()
        return UntypedStorage.resize_(storage, size)


_marks: weakref.WeakKeyDictionary[UntypedStorage, _Mark] = weakref.WeakKeyDictionary()
_marking = ForkSafeLock()


@functools.cache
def _clear_marks_before(name: str) -> None:
    """A tensor's methods ruin a marked storage too. Any alias may call them, so they are wrapped in the class."""
    method = getattr(Tensor, name)

    @torch._disable_dynamo
    @functools.wraps(method)
    def wrapper(tensor: Tensor, *arguments: Any, **options: Any) -> Tensor:
        if type(tensor) in PLAIN_TYPES and _has_storage(tensor) and _is_cow_tensor(tensor):
            tensor.data_ptr()
        return method(tensor, *arguments, **options)

    setattr(Tensor, name, wrapper)


def _marked(tensor: Tensor) -> _Mark | None:
    """The tensor's mark, which is a new one if the values may have changed. None if it cannot have one."""
    storage = tensor.untyped_storage()
    if _is_cow_tensor(tensor) and (mark := _marks.get(storage)):
        return mark
    with _marking:
        if _is_cow_tensor(tensor):
            return _marks.get(storage)
        _marks.pop(storage, None)
        # Memory that NumPy or a file shares cannot be resized. A DLPack capsule holds this tensor, or a view of it.
        is_private = storage.resizable() and not storage.is_shared()
        is_alone = _storage_Use_Count(storage._cdata) == _OWN_USES and tensor._use_count() == 1  # type: ignore[attr-defined]
        if not (is_private and is_alone and type(tensor) is torch.nn.Parameter):
            return None
        try:
            torch._lazy_clone(tensor.detach())
        except RuntimeError:
            return None  # It is from another allocator, as pinned memory is.
        mark = _marks[storage] = _Mark(storage)
        storage.resize_ = mark.resize  # type: ignore[method-assign]
        for name in ("resize_", "resize_as_"):
            _clear_marks_before(name)
        return mark


def _address(tensor: Tensor) -> int:
    """Unlike `data_ptr`, this leaves a mark in place."""
    return _data_address(tensor) + tensor.storage_offset() * tensor.itemsize


def _span(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to its last."""
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def _memory(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_ubyte * size).from_address(address))


def _array_like(tensor: Tensor, copy: np.ndarray) -> np.ndarray:
    strides = [stride * tensor.itemsize for stride in tensor.stride()]
    return np.ndarray(tensor.shape, DTYPES[tensor.dtype], copy, 0, strides)


def _copied(tensor: Tensor) -> np.ndarray:
    copy = empty([_span(tensor)], _BYTE)
    ctypes.memmove(copy.ctypes.data, _address(tensor), copy.size)
    return copy


class _LargeCopy:
    def __init__(self, tensor: Tensor) -> None:
        self.mark, self.offset = _marked(tensor), tensor.storage_offset()
        # Another graph's copy is of the same bytes if both are of the whole storage.
        is_whole = _span(tensor) == tensor.untyped_storage().nbytes()
        shared = self.mark.copy() if is_whole and self.mark and self.mark.copy else None
        self.bytes = _copied(tensor) if shared is None else shared
        if is_whole and self.mark:
            self.mark.copy = weakref.ref(self.bytes)

    def equals(self, tensor: Tensor) -> bool:
        mark, offset = _marked(tensor), tensor.storage_offset()
        if mark is self.mark is not None and offset == self.offset:
            return True
        if _compare_bytes(_address(tensor), self.bytes.ctypes.data, self.bytes.size):
            return False
        self.mark, self.offset = mark, offset
        return True


def _layouts(tensors: Sequence[Tensor]) -> list[object]:
    return [(tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in tensors]


def _guard(tensors: Sequence[Tensor]) -> TensorGuards:
    """A quick test for the same layouts. It also fails for reasons that do not matter here, such as another mode."""
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)


class Snapshot:
    """`arrays` are copies of tensors that are not empty."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._layouts, self._guard = _layouts(tensors), _guard(tensors)
        self._is_large = [_span(tensor) >= _FEWEST_LARGE_BYTES for tensor in tensors]
        self._is_small = [not is_large for is_large in self._is_large]
        self._large = [_LargeCopy(tensor) for tensor in itertools.compress(tensors, self._is_large)]
        small = [_copied(tensor) for tensor in itertools.compress(tensors, self._is_small)]
        copies = iter(small), (copy.bytes for copy in self._large)
        pairs = zip(tensors, self._is_large, strict=True)
        self.arrays = [_array_like(tensor, next(copies[is_large])) for tensor, is_large in pairs]
        self._small_bytes = b"".join(copy.data for copy in small)
        #: Where the small tensors lay at the latest call, and that memory.
        self._places: tuple[Sequence[object], list[memoryview]] = [], []
        self._count()

    def _count(self) -> None:
        #: How much `equals` reads.
        self.compared_bytes = len(self._small_bytes) + sum([copy.bytes.size for copy in self._large if not copy.mark])

    def equals(self, tensors: Sequence[Tensor]) -> bool:
        # Dynamo's own guards miss a parameter whose `data` has been given another shape, order or dtype.
        if not self._guard.check(*tensors):
            if _layouts(tensors) != self._layouts:
                return False
            self._guard = _guard(tensors)
        small, (known, memory) = list(itertools.compress(tensors, self._is_small)), self._places
        places = [*map(_data_address, small), *map(Tensor.storage_offset, small)]
        if places != known:
            memory = [_memory(_address(tensor), _span(tensor)) for tensor in small]
            self._places = places, memory
        large = itertools.compress(tensors, self._is_large)
        is_equal = b"".join(memory) == self._small_bytes and all(map(_LargeCopy.equals, self._large, large))
        self._count()
        return is_equal

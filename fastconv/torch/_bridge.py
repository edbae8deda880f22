"""Which of PyTorch's tensors our kernels take, how they see them, and on which threads."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C import _is_tracing, _to_dlpack
from torch.autograd import forward_ad

from fastconv._core import parallel, system
from fastconv._core.arrays import FLOAT32, FLOAT64, empty
from fastconv._core.runtime import get_num_threads, threads
from fastconv._core.shared import MOST_THREADS
from fastconv._ops.elementwise import bind_copy

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
DTYPES: dict[torch.dtype, np.dtype] = {torch.float32: FLOAT32, torch.float64: FLOAT64}


def has_strides(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def is_plain(tensor: Any) -> bool:
    """Whether it is a float tensor on the CPU that is not empty, and of no subclass."""
    is_float = type(tensor) in PLAIN_TYPES and tensor.is_cpu and tensor.dtype in DTYPES
    return is_float and has_strides(tensor) and tensor.numel() != 0


def needs_pytorch(compiles: bool = False) -> bool:
    """Whether something is at work that needs PyTorch's own operators."""
    # A tracer or a dispatch mode would not see what happens in NumPy.
    if torch.compiler.is_exporting() if compiles else _is_tracing() or torch._C._len_torch_dispatch_stack():
        return True
    if torch.is_autocast_enabled("cpu") or forward_ad._current_level >= 0:
        return True
    return torch._C._are_functorch_transforms_active()


class _Exporter(functools.partial):
    """Gives NumPy the capsule that it makes. `Tensor.__dlpack__` would spend longer on checks than on that."""

    def __dlpack__(self, **_: object) -> Any:
        return self()


def as_numpy(tensor: Tensor) -> np.ndarray:
    """A view through DLPack. After `Tensor.numpy`, the storage could never be resized, as sharded training does."""
    if tensor.is_neg() or tensor._is_zerotensor():  # Its values are not those in its memory.
        tensor = tensor.clone()
    return np.from_dlpack(_Exporter(_to_dlpack, tensor))  # type: ignore[arg-type]


def in_order(array: np.ndarray, order: Sequence[int]) -> np.ndarray:
    """The same values without gaps, with their axes in memory in `order`. Axes of length one get its strides too."""
    moved = array.transpose(order)
    if moved.flags.c_contiguous:
        dense = moved.reshape(-1).reshape(moved.shape)
    else:
        # PyTorch's own copy does not transpose in registers.
        dense = empty(moved.shape, moved.dtype)
        on_pytorch_threads(bind_copy, dense, moved)()
    return dense.transpose(sorted(range(len(order)), key=order.__getitem__))


def on_pytorch_threads(function: Callable[..., Any], *arguments: object, **keywords: object) -> Any:
    count = torch.get_num_threads()
    if count == get_num_threads():
        return function(*arguments, **keywords)
    with threads(min(count, MOST_THREADS)):
        return function(*arguments, **keywords)


def share_pytorch_threads() -> None:
    """Run on PyTorch's OpenMP runtime if ours is another, as in a wheel: its idle threads spin on our cores."""
    names = ("GOMP_parallel", "omp_get_thread_num", "omp_pause_resource_all")
    # PyTorch loads its runtime into the process's global scope.
    theirs, ours = (
        [ctypes.cast(getattr(library, name, 0), ctypes.c_void_p).value or 0 for name in names]
        for library in (system.c_library(), ctypes.CDLL(parallel.__file__))
    )
    if parallel.has_openmp() and all(theirs) and theirs != ours:
        parallel.use_host(*theirs)

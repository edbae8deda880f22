"""NumPy's .npy files. The last axis holds bands if it is short, and axes before the rows count pages."""

import math
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import numpy as np

from fastconv.cli._pictures.model import Lose, Stack, check_dtype, check_size, split_alpha

MOST_BANDS = 4


def read(path: Path, files: ExitStack) -> Stack:
    array = np.load(path, mmap_mode="r")
    check_dtype(array.dtype)
    if array.ndim < 2 or not array.size:
        raise ValueError(f"an array must have rows and columns, but has shape {array.shape}")
    leading = array.shape[: -3 if array.ndim > 2 and array.shape[-1] <= MOST_BANDS else -2]
    check_size(*array.shape[len(leading) :][:2])
    dtype = array.dtype.newbyteorder("=")
    pages = (split_alpha(np.array(array[index], dtype), False) for index in np.ndindex(leading))
    return Stack("NPY", pages, math.prod(leading), shape=array.shape)


def write(file: BinaryIO, stack: Stack, lose: Lose) -> None:
    for index, picture in enumerate(stack.pages):
        layers = picture.layers()
        if not index:
            shape = stack.shape or (stack.length,) * (stack.length > 1) + layers.shape
            header = {"descr": layers.dtype.str, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
        file.write(layers.tobytes())

"""ONNX's random numbers. A node with a seed gives the same ones at every call."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from fastconv.graph.tensors import check_constant_size
from fastconv.onnx.data import DTYPES, widened
from fastconv.onnx.registry import Ints, operator

FloatType = Literal[1, 10, 11]


def _draw(method: str, seed: float | None, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    check_constant_size(shape, dtype)
    generator = np.random.default_rng(None if seed is None else np.float64(seed).view(np.uint64))
    return getattr(generator, method)(shape, widened(dtype))


@operator("RandomNormal", eager=True)
def normal(
    *, shape: Ints, dtype: FloatType = 1, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> np.ndarray:
    return np.asarray(_draw("standard_normal", seed, shape, DTYPES[dtype]) * scale + mean)


@operator("RandomUniform", eager=True)
def uniform(
    *, shape: Ints, dtype: FloatType = 1, high: float = 1.0, low: float = 0.0, seed: float | None = None
) -> np.ndarray:
    return np.asarray(_draw("random", seed, shape, DTYPES[dtype]) * (high - low) + low)


@operator("RandomNormalLike", eager=True)
def normal_like(
    input: np.ndarray,
    *,
    dtype: FloatType | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> np.ndarray:
    return normal(shape=input.shape, dtype=dtype or _element_type(input), mean=mean, scale=scale, seed=seed)


@operator("RandomUniformLike", eager=True)
def uniform_like(
    input: np.ndarray, *, dtype: FloatType | None = None, high: float = 1.0, low: float = 0.0, seed: float | None = None
) -> np.ndarray:
    return uniform(shape=input.shape, dtype=dtype or _element_type(input), high=high, low=low, seed=seed)


def _element_type(input: np.ndarray) -> FloatType:
    return 11 if input.dtype == np.float64 else 1

"""Matrix products and attention. A product with constant weights is a convolution."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastconv._core import runtime
from fastconv._core.arrays import FLOAT32, FLOAT64
from fastconv._core.geometry import Shape
from fastconv._core.machine import current_machine
from fastconv._ops import product_kernels
from fastconv.graph import elementwise
from fastconv.graph.convolutions import Convolve
from fastconv.graph.elementwise import add, common_dtype, is_float
from fastconv.graph.movement import reshape
from fastconv.graph.reductions import refuse_wrapped
from fastconv.graph.statistics import softmax
from fastconv.graph.tensors import (
    Call,
    Function,
    Step,
    Tensor,
    Value,
    broadcasts_to,
    channels_last,
    cut,
    memory_order,
    transpose,
)

_MOST_TERMS = 1 << 17  # in one sum; a longer one is made in halves, to keep its accuracy
_PRODUCTS_IN_A_CYCLE = 8


def _bind_products(out: np.ndarray, left: np.ndarray, right: np.ndarray, *rounding: bool) -> Call:
    cycles = out.size * left.shape[-1] / _PRODUCTS_IN_A_CYCLE + (left.size + right.size) / 2
    return product_kernels(out.dtype).MatrixProducts(out, left, right, runtime.threads_for(cycles), *rounding)


class _Products(Step):
    precision = "full"

    def use_precision(self, precision: str) -> None:
        self.precision = precision

    def _rounding(self, dtype: np.dtype) -> tuple[bool, bool]:
        """Whether the kernel may round to int16, and whether it has VNNI."""
        machine = current_machine()
        return self.precision == "fast" and dtype == FLOAT32 and (machine.vnni or machine.pair_cost < 2), machine.vnni


class MatrixProduct(_Products):
    """``left @ right``, of stacks that broadcast."""

    operation = "matrix product"

    def shape_for(self, *inputs: Any) -> Shape | None:
        left, right = inputs
        fits = left.shape[-1] == right.shape[-2] <= _MOST_TERMS
        return (*_stack(left, right), left.shape[-2], right.shape[-1]) if fits else None

    def bind(self, out: np.ndarray, *inputs: Any) -> list[Call]:
        return [_bind_products(out, inputs[0], inputs[1], *self._rounding(out.dtype))]


class Attention(_Products):
    """``softmax(scale * queries @ keys + mask) @ values``. The inputs are the queries, keys, values and mask."""

    operation = "attention"

    def __init__(self, queries: Value, keys: Value, values: Value, mask: Value | None, scale: float) -> None:
        super().__init__(queries, keys, values, mask)
        self.scale = scale

    def shape_for(self, *inputs: Any) -> Shape | None:
        queries, keys, values, mask = inputs
        fits = (
            min(queries.ndim, keys.ndim, values.ndim) >= 2
            and queries.shape[-1] == keys.shape[-2] > 0
            and 0 < keys.shape[-1] == values.shape[-2] <= _MOST_TERMS
            and (mask is None or broadcasts_to(mask.shape[-2:], (queries.shape[-2], keys.shape[-1])))
        )
        stack = _stack(*(value for value in inputs if value is not None)) if fits else ()
        return (*stack, queries.shape[-2], values.shape[-1]) if fits else None

    def bind(self, out: np.ndarray, *inputs: Any) -> list[Call]:
        queries, keys, values, mask = inputs
        threads = runtime.threads_for(2 * out.size * keys.shape[-1] / _PRODUCTS_IN_A_CYCLE + keys.size)
        attend = product_kernels(out.dtype).BoundAttention
        return [attend(out, queries, keys, values, mask, self.scale, threads, *self._rounding(out.dtype))]


def _constant_product(input: Tensor, weight: np.ndarray) -> Value:
    """Multiply by the transpose of an (out, in) matrix."""
    shape, source = (*input.shape[:-1], len(weight)), input.unreshaped
    if not 2 <= input.ndim <= 5:
        return reshape(matrix_product(reshape(input, (math.prod(input.shape[:-1]), input.shape[-1])), weight.T), shape)
    if source and input.step and input.ndim == 2 < source.ndim <= 5 and source.shape[0] == input.shape[0]:
        # A kernel as large as the map saves putting the map in channels-first order.
        kernel = weight.reshape(len(weight), *source.shape[1:])
        step = Convolve(transpose(source, channels_last(source.ndim)), kernel, -1)
    else:
        step = Convolve(input, weight[:, :, *[None] * max(input.ndim - 2, 1)], -1)
    return step.emit(shape, input.dtype)


def _multiply_integers(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    np.matmul(left, right, out=out)
    estimate = np.empty(out.shape)
    _bind_products(estimate, left.astype(FLOAT64), right.astype(FLOAT64))()
    refuse_wrapped("matrix product", out, estimate)


def _stack(*values: Value) -> tuple[int, ...]:
    shapes = {value.shape[:-2] for value in values}
    return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)


def _order_like(right: Value, shape: Sequence[int]) -> list[int] | None:
    """Heads that were cut from the rows of the right operand lie side by side again, so joining them takes no copy."""
    if not isinstance(right, Tensor) or right.shape[:-2] != tuple(shape[:-2]):
        return None
    return memory_order(right) if right.strides[-1] == right.dtype.itemsize else None


def matrix_product(left: Value, right: Value) -> Value:
    """Like `np.matmul`."""
    dtype = common_dtype(left, right)
    if not left.ndim or not right.ndim or left.shape[-1] != right.shape[max(right.ndim - 2, 0)]:
        raise ValueError(f"cannot multiply matrices of shapes {left.shape} and {right.shape}")
    if isinstance(left, Tensor) and isinstance(right, np.ndarray) and right.ndim == 2 and is_float(dtype):
        return _constant_product(left, right.T)
    depth = left.shape[-1]
    if left.ndim == 1 or right.ndim == 1:
        rows, columns = left.shape[-2:-1], right.shape[-1:] if right.ndim > 1 else ()
        result = matrix_product(
            left if rows else reshape(left, (1, depth)), right if columns else reshape(right, (depth, 1))
        )
        return reshape(result, (*result.shape[:-2], *rows, *columns))
    if is_float(dtype) and depth > _MOST_TERMS:
        halves = slice(depth // 2), slice(depth // 2, None)
        products = [matrix_product(cut(left, {left.ndim - 1: h}), cut(right, {right.ndim - 2: h})) for h in halves]
        return functools.reduce(add, products)
    shape = (*_stack(left, right), left.shape[-2], right.shape[-1])
    if is_float(dtype) and depth:
        return MatrixProduct(left, right).emit(shape, dtype, _order_like(right, shape))
    function: Any = _multiply_integers if depth else np.matmul
    return Function(function, left, right, operation="matrix product").emit(shape, dtype)


def attention(queries: Value, keys: Value, values: Value, mask: Value | None = None, scale: float = 1) -> Value:
    """See `Attention`. The keys are already transposed, and the softmax is along the last axis."""
    dtype = common_dtype(queries, keys, values, *([] if mask is None else [mask]))
    step = Attention(queries, keys, values, mask, scale)
    if is_float(dtype) and (shape := step.shape_for(*step.inputs)):
        return step.emit(shape, dtype, _order_like(values, shape))
    scores = elementwise.scale(matrix_product(queries, keys), scale)
    return matrix_product(softmax(scores if mask is None else add(scores, mask), axis=-1), values)

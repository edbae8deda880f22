"""Steps on quantised tensors of bytes: conversions, tables, sums, products and convolutions."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastconv._conv.spec import ConvSpec
from fastconv._core.arrays import FLOAT32, empty
from fastconv._core.geometry import Axis, Shape, hashable, padding_pairs, windows, with_unit_axes
from fastconv._core.machine import current_machine
from fastconv._core.pages import Arena
from fastconv._ops import quantized_kernels
from fastconv._ops.quantized import (
    INT32,
    UINT8,
    IntegerWeights,
    Levels,
    Requantization,
    bind_convolution,
    bind_padding,
    can_be_read,
    operand_dtype,
    threads_for_bytes,
    whole_words,
)
from fastconv.graph.elementwise import add
from fastconv.graph.movement import reshape
from fastconv.graph.tensors import (
    Call,
    Step,
    Value,
    broadcast_shape,
    channels_last,
    common_order,
    constant_key,
    transpose,
)

# As with weights of floats, plans share what is packed.
_packed: weakref.WeakValueDictionary[tuple[object, ...], IntegerWeights] = weakref.WeakValueDictionary()


class BytePass(Step):
    """One of the compiled module's passes, on `operands` that broadcast. Its `parameters` do not."""

    in_place = True

    def __init__(
        self, operation: str, binder: Callable[..., Call], operands: Sequence[Value], *parameters: Value
    ) -> None:
        super().__init__(*operands, *parameters)
        self.operation, self.binder, self.operand_count = operation, binder, len(operands)

    def shape_for(self, *inputs: Any) -> Shape:
        return broadcast_shape(inputs[: self.operand_count])

    def bind(self, out: np.ndarray, *inputs: Any) -> list[Call]:
        operands = [np.broadcast_to(array, out.shape) for array in inputs[: self.operand_count]]
        threads = threads_for_bytes(out.nbytes + sum(array.nbytes for array in operands))
        return [self.binder(quantized_kernels(), out, *operands, *inputs[self.operand_count :], threads)]

    def result(self, dtype: np.dtype) -> Value:
        shape = self.shape_for(*self.inputs)
        return self.emit(shape, dtype, common_order(self.inputs[: self.operand_count], len(shape)))


def look_up(input: Value, *, table: np.ndarray) -> Value:
    """Replace each byte by that entry of a table of 256 bytes."""
    if input.dtype == table.dtype and table.tobytes() == bytes(range(256)):
        return input
    step = BytePass("table", lambda kernels, *arguments: kernels.lookup_pass(*arguments), [input], table)
    return step.result(table.dtype)


def convert(input: Value, scale: Value, zero_point: Value) -> Value:
    """Quantise float32 to uint8, or dequantise that, by one float32 scale and one uint8 zero point."""
    if input.dtype not in (FLOAT32, UINT8):
        raise TypeError(f"it needs float32 or bytes, got {input.dtype}")
    operation, dtype = ("quantize", UINT8) if input.dtype == FLOAT32 else ("dequantize", FLOAT32)
    step = BytePass(operation, lambda kernels, *rest: kernels.conversion_pass(*rest), [input], scale, zero_point)
    return step.result(dtype)


def convert_by(input: Value, *, levels: Levels) -> Value:
    """See `convert`."""
    result = convert(input, np.array(levels.scale, FLOAT32), np.array(levels.zero_point, UINT8))
    if input.dtype != FLOAT32 or (levels.lowest, levels.highest) == (0, 255):
        return result
    return look_up(result, table=np.arange(256).clip(levels.lowest, levels.highest).astype(UINT8))


def combine(first: Value, second: Value, *, multiplies: bool, levels: Sequence[Levels]) -> Value:
    """A sum or a product. `levels` are those of the result and the two operands."""

    def binder(kernels: Any, out: np.ndarray, first: np.ndarray, second: np.ndarray, threads: int) -> Any:
        return kernels.arithmetic_pass(out, first, second, multiplies, levels, threads)

    return BytePass(f"8-bit {'multiply' if multiplies else 'add'}", binder, [first, second]).result(UINT8)


def _image(array: np.ndarray) -> np.ndarray:
    """View an array that has its channels last as kernels take it."""
    return array[:, *[None] * (5 - array.ndim)]


class BytePadding(Step):
    """Makes an input that has its channels last ready for an `IntegerConvolve`. Its second input fills the border."""

    operation = "8-bit pad"

    def __init__(self, input: Value, fill: Value, pairs: Sequence[tuple[int, int]], dtype: np.dtype) -> None:
        super().__init__(input, fill)
        self.pairs, self.dtype, self.channels = pairs, dtype, input.shape[-1]

    def shape_for(self, *inputs: Any) -> Shape | None:
        batch, *size, channels = inputs[0].shape
        size = [length + sum(pair) for length, pair in zip(size, self.pairs, strict=True)]
        return (batch, *size, whole_words(channels, self.dtype)) if channels == self.channels else None

    def bind(self, out: np.ndarray, *inputs: Any) -> list[Call]:
        axes = with_unit_axes(len(out), [Axis(before=before) for before, _ in self.pairs])
        return [bind_padding(_image(out), _image(inputs[0]), axes, inputs[1])]


class IntegerConvolve(Step):
    """See `bind_convolution`. The inputs are the padded input with its channels last, its zero point and a residual.

    The output and the residual have their channels on `channel_axis`.
    """

    def __init__(
        self, inputs: Sequence[Value | None], weight: np.ndarray, spec: ConvSpec, channel_axis: int,
        scale: np.ndarray, bias: np.ndarray, rounding: Requantization,
    ) -> None:  # fmt: skip
        super().__init__(*inputs)
        self.weight, self.spec, self.channel_axis = weight, spec, channel_axis
        self.scale, self.bias, self.rounding = scale, bias, rounding
        self.operation = "8-bit convolution" if channel_axis == 1 else "8-bit matrix product"
        self.channels, self.in_place = inputs[0].shape[-1], inputs[2] is not None  # type: ignore[union-attr]
        self.arena: Arena | None = None
        self.sizes_vary = False  # one format of the weights serves all sizes
        self._weights: IntegerWeights | None = None

    @property
    def arrays(self) -> list[np.ndarray]:
        return [*super().arrays, self.weight, *([self._weights.panels] if self._weights else [])]

    def _axes(self, input: Value) -> Sequence[Axis]:
        shape = (input.shape[0], self.weight.shape[1] * self.spec.groups, *input.shape[1:-1])
        return self.spec.layer(shape, self.weight.shape).axes

    def shape_for(self, *inputs: Any) -> Shape | None:
        input, _, residual = inputs
        batch, size = input.shape[0], [axis.output for axis in self._axes(input)[4 - self.spec.rank :]]
        shape = (batch, len(self.weight), *size) if self.channel_axis == 1 else (batch, *size, len(self.weight))
        is_ready = input.shape[-1] == self.channels and input.dtype == operand_dtype(self.weight, self.spec.groups)
        return shape if is_ready and (residual is None or residual.shape == shape) else None

    def _packed(self) -> IntegerWeights:
        weight, groups = self.weight, self.spec.groups
        key = (*constant_key(weight), groups, current_machine())
        self._weights = _packed.get(key) or IntegerWeights(weight, groups, self.arena or Arena())
        return _packed.setdefault(key, self._weights)

    def bind(self, out: np.ndarray, *inputs: Any) -> list[Call]:
        input, zero_point, residual = inputs
        axes, image, calls = self._axes(input), _image(input), []
        dtype = operand_dtype(self.weight, self.spec.groups)
        if not can_be_read(image, dtype):  # as a part of a concatenation may not be
            aligned = empty((*image.shape[:-1], whole_words(image.shape[-1], dtype)), dtype)
            calls, image = [bind_padding(aligned, image, [Axis()] * 4, zero_point)], aligned
        order = channels_last(out.ndim) if self.channel_axis == 1 else range(out.ndim)
        out, residual = _image(out.transpose(order)), None if residual is None else _image(residual.transpose(order))
        arguments = self._packed(), self.scale, self.bias, self.rounding
        return [*calls, bind_convolution(out, image, zero_point, residual, axes, *arguments)]


def convolution(
    input: Value, zero_point: Value, weight: np.ndarray, residual: Value | None, spec: ConvSpec | None,
    scale: np.ndarray | None, bias: np.ndarray, rounding: Requantization,
) -> Value:  # fmt: skip
    """Of uint8 with int8 or int16 weights, whose zero point is 0. Without a `scale`, the result is the sums in int32.

    Without a `spec`, it is the product with the transpose of a matrix.
    """
    channel_axis, order = (1, channels_last(input.ndim)) if spec else (-1, tuple(range(input.ndim)))
    if spec is None:
        if input.shape[-1:] != weight.shape[1:]:
            raise ValueError(f"cannot multiply matrices of shapes {input.shape} and {weight.shape[::-1]}")
        if not 2 <= input.ndim <= 5:
            rows = reshape(input, (input.size // input.shape[-1], input.shape[-1]))
            result = convolution(rows, zero_point, weight, None, None, scale, bias, _before_sum(rounding))
            return _with_residual(reshape(result, (*input.shape[:-1], len(weight))), residual, rounding)
        spec, weight = ConvSpec(input.ndim - 2), weight[:, :, *[None] * (input.ndim - 2)]
    image, dtype = transpose(input, order), operand_dtype(weight, spec.groups)
    spec.layer((image.shape[0], image.shape[-1], *image.shape[1:-1]), weight.shape)
    pairs = padding_pairs(spec.padding, windows(image.shape[1:-1], weight.shape[2:], spec.stride, spec.dilation))
    has_words = image.shape[-1] == whole_words(image.shape[-1], dtype) and image.strides[-1] == 1
    if np.any(pairs) or dtype != UINT8 or not has_words:
        padding = BytePadding(image, zero_point, pairs, dtype)
        # As a view, it cannot be overwritten by the output.
        image = transpose(padding.emit(padding.shape_for(image) or (), dtype), tuple(range(image.ndim)))
    layer = weight, hashable(spec._replace(padding=0)), channel_axis, np.ones(1) if scale is None else scale, bias
    step = IntegerConvolve([image, zero_point, None], *layer, _before_sum(rounding))
    shape = step.shape_for(*step.inputs) or ()
    if residual is not None and residual.shape == shape and residual.strides[channel_axis] == 1:
        return IntegerConvolve([image, zero_point, residual], *layer, rounding).emit(shape, UINT8, order)
    result = step.emit(shape, UINT8 if step.rounding.result else INT32 if scale is None else FLOAT32, order)
    return _with_residual(result, residual, rounding)


def _before_sum(rounding: Requantization) -> Requantization:
    return Requantization(rounding.first) if rounding.residual else rounding


def _with_residual(value: Value, residual: Value | None, rounding: Requantization) -> Value:
    """The sum as a step of its own."""
    result, first, second = rounding
    if not (result and second and residual is not None):
        return value
    if first:
        return combine(value, residual, multiplies=False, levels=(result, first, second))
    return convert_by(add(value, convert_by(residual, levels=second)), levels=result)

"""Convolutions and linear layers whose weights change between calls, and the gradients of convolutions and pools."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastconv._conv.backward import write_input_gradient, write_weight_gradient
from fastconv._conv.plan import ConvPlan, plan_convolution
from fastconv._conv.routes import Route
from fastconv._conv.spec import ConvSpec
from fastconv._core.activation import IDENTITY, Activation
from fastconv._core.geometry import Shape, per_axis, pool_stride
from fastconv._pool.pooling import PoolSpec, plan_pooling, pool_backward
from fastconv.graph.elementwise import check_float, common_dtype
from fastconv.graph.sweeps import dense
from fastconv.graph.tensors import Call, Step, Value, channels_last, memory_order, same_layout


def _moved(array: np.ndarray) -> np.ndarray:
    """An activation in shape (batch, *spatial, channels)."""
    moved = array.transpose(channels_last(array.ndim))
    # The strides of short axes are arbitrary, but the kernels read the memory order from them.
    return moved.reshape(-1).reshape(moved.shape) if moved.flags.c_contiguous else moved


def _bind_route(route: Route, *arrays: Any) -> Call:
    return route.bind(*arrays) if route.kernels and route.writes_everything else functools.partial(route.run, *arrays)


class WeightedStep(Step):
    """A part of a convolution or, without a `spec`, of a linear layer, which is a convolution with one tap."""

    def __init__(self, spec: ConvSpec | None, *inputs: Value | None) -> None:
        super().__init__(*inputs)
        self.spec, self.activation, self.precision = spec, IDENTITY, spec.precision if spec else "full"

    def use_precision(self, precision: str) -> None:
        self.precision = precision if self.precision == "full" else self.precision

    def _plan(self, input: np.ndarray, weight: np.ndarray) -> ConvPlan:
        spec = (self.spec or ConvSpec(1))._replace(
            data_format="channels_last", activation=self.activation, precision=self.precision
        )
        shape = weight.shape if self.spec else (*weight.shape, 1)
        return plan_convolution(spec, self._pixels(input).shape, None, input.dtype, shape, input.dtype)

    def _pixels(self, array: np.ndarray) -> np.ndarray:
        return _moved(array) if self.spec else array.reshape(-1).reshape(1, -1, array.shape[-1])

    def _views(self, plan: ConvPlan, *arrays: np.ndarray | None) -> list[Any]:
        return [None if array is None else plan.frame.view(self._pixels(array)) for array in arrays]

    def _taps(self, weight: np.ndarray) -> np.ndarray:
        return weight if self.spec else weight[..., None]

    def _take_residual(self, term: Value | None) -> bool:
        """It becomes the last input."""
        if term is not None:
            if self.inputs[-1] is not None or not same_layout(term, self.output):
                return False
            self.inputs[-1] = dense(term, memory_order(self.output))
        return True

    def result(self, shape: Sequence[int], dtype: np.dtype) -> Value:
        result = self.emit(shape, dtype, channels_last(len(shape)) if self.spec else None)
        self.output.pinned = True
        return result


class Product(WeightedStep):
    """``activation(convolution(input, weight) + bias + residual)``, which are its inputs."""

    @property
    def operation(self) -> str:  # type: ignore[override]
        return "convolution" if self.spec else "matrix product"

    def absorb(self, term: Value | None, activation: Activation) -> bool:
        if self.activation != IDENTITY or not self._take_residual(term):
            return False
        self.activation = activation
        return True

    def bind(self, out: np.ndarray, *inputs: Any) -> list[Call]:
        input, weight, bias, residual = inputs
        plan = self._plan(input, weight)
        input, out, residual = self._views(plan, input, out, residual)
        taps = self._taps(weight)[plan.weight_index]
        return [_bind_route(plan.route(), input, taps, bias, out, None, residual)]


class InputGradient(WeightedStep):
    """Its inputs are the output's gradient, the weight, and another gradient to add."""

    operation = "input gradient"

    def absorb(self, term: Value | None, activation: Activation) -> bool:
        is_one_route = self.spec is None or self.spec.padding_mode == "zeros"
        return is_one_route and activation == IDENTITY and self._take_residual(term)

    def bind(self, out: np.ndarray, *inputs: Any) -> list[Call]:
        gradient, weight, residual = inputs
        plan, weight = self._plan(out, weight), self._taps(weight)
        gradient, out, residual = self._views(plan, gradient, out, residual)
        if plan.layer.border != "zeros":
            return [functools.partial(write_input_gradient, plan, gradient, weight, out)]
        return [
            _bind_route(plan.route(plan.adjoint_kind), gradient, weight[plan.weight_index], None, out, None, residual)
        ]


class WeightGradient(WeightedStep):
    """Its inputs are the input and the output's gradient."""

    operation = "weight gradient"

    def bind(self, out: np.ndarray, *inputs: Any) -> list[Call]:
        plan = self._plan(inputs[0], out)
        kernels, views, taps = plan.route("gradient").kernels, self._views(plan, *inputs), self._taps(out)
        if not kernels:
            return [functools.partial(write_weight_gradient, plan, views[0], views[1], taps)]
        input, gradient = views[:: -1 if plan.kind == "transposed" else 1]
        return [kernels[0].compiled.bind_gradient(input, gradient, taps[plan.weight_index], None, kernels[0].threads)]


def readable(value: Value, spec: ConvSpec | None) -> Value:
    """A convolution also reads some of the channels of a larger activation where they lie."""
    if spec and value.shape[1] > 1 and value.strides[1] == value.dtype.itemsize and min(value.strides) > 0:
        return value
    return dense(value, channels_last(value.ndim) if spec else None)


def product(input: Value, weight: Value, bias: Value | None, spec: ConvSpec | None) -> Value:
    """A convolution of (batch, channels, *spatial), or without a `spec` a linear layer along the last axis."""
    dtype = common_dtype(*(value for value in (input, weight, bias) if value is not None))
    check_float(dtype)
    if spec and input.ndim == spec.rank + 2:
        shape = plan_convolution(spec, input.shape, None, dtype, weight.shape, dtype).shape
    elif not spec and weight.ndim == 2 and input.shape[-1:] == weight.shape[1:] and input.size:
        shape = (*input.shape[:-1], weight.shape[0])
    else:
        raise ValueError(f"an input of shape {input.shape} does not fit weights of shape {weight.shape}")
    channels = shape[1 if spec else -1]
    if bias is not None and bias.shape != (channels,):
        raise ValueError(f"bias must have shape ({channels},), one value for each output channel; got {bias.shape}")
    step = Product(spec, readable(input, spec), weight, None if bias is None else dense(bias), None)
    return step.result(shape, dtype)


def product_gradients(
    gradient: Value, output: Value, input: Value, weight: Value, spec: ConvSpec | None
) -> list[Value]:
    """Those of the input and the weight, from one that is `readable`."""
    step = getattr(output, "step", None)
    source = step.inputs[0] if isinstance(step, Product) else readable(input, spec)
    for_weight = WeightGradient(spec, source, gradient).emit(weight.shape, weight.dtype)
    return [InputGradient(spec, gradient, weight, None).result(input.shape, input.dtype), for_weight]


def tiling_window(spec: PoolSpec, shape: Shape) -> Shape:
    """The size of a max pool's windows, if each element is in exactly one."""
    if spec.kind != "max" or spec.adaptive or spec.padding not in (0, (0,) * spec.rank):
        return ()
    kernel = tuple(per_axis(spec.kernel_size, "kernel_size", spec.rank))
    stride = tuple(per_axis(pool_stride(spec.stride, kernel), "stride", spec.rank))
    is_plain = stride == kernel and spec.dilation in (1, (1,) * spec.rank)
    return kernel if is_plain and not any(map(int.__mod__, shape[2:], kernel)) else ()


class PoolGradient(Step):
    """Its inputs are the output's gradient and, for a max pool, the input."""

    def __init__(self, gradient: Value, input: Value | None, spec: PoolSpec, pooled: Value) -> None:
        super().__init__(gradient, input)
        self.pooled = pooled  #: the pool's output, which it does not read
        self.spec, self.operation = spec, f"{spec.kind} pool gradient"
        # A window is read before it is written, and tasks take whole ones if they do not overlap.
        self.in_place = input is not None and bool(tiling_window(spec, input.shape))

    def bind(self, out: np.ndarray, *inputs: Any) -> list[Call]:
        gradient, input, out = (_moved(out if array is None else array) for array in (*inputs, out))
        spec = self.spec._replace(data_format="channels_last")
        plan = plan_pooling(spec, out.shape, out.strides, out.dtype)
        if spec.kind == "max":
            plan.check_indexable()
        if plan.widens_gradient:
            return [lambda: np.copyto(out, pool_backward(spec, gradient, input))]
        bound: Any = plan.kernel(True, True).bind_gradient(*map(plan.frame.view, (gradient, input, out)))
        return [bound.as_work()]


def pool_gradient(gradient: Value, input: Value, spec: PoolSpec, pooled: Value) -> Value:
    order = channels_last(input.ndim)
    step = PoolGradient(dense(gradient, order), dense(input, order) if spec.kind == "max" else None, spec, pooled)
    result = step.emit(input.shape, input.dtype, order)
    step.output.pinned = True
    return result

"""What each layer of a model gives, costs and sees."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastconv._core.geometry import Shape, checked_shape, divide_up, is_sequence, per_axis, pool_stride
from fastconv.graph import operators
from fastconv.graph.operators import Operator
from fastconv.graph.symbols import Symbol, current
from fastconv.graph.tracing import Recording
from fastconv.nn._context import setting
from fastconv.nn._running import (
    call,
    checked_batch,
    checked_gradient,
    checked_inputs,
    named,
    parts_of,
    run,
    shapes_of,
    tracing,
)

if TYPE_CHECKING:
    from fastconv.nn.layer import Layer

_ELEMENTWISE = frozenset(
    {operators.apply, operators.power, operators.erf, operators.where, operators.activate, operators.leak}
    | {operators.cast, operators.dropout, operators.batch_norm, operators.batch_norm_training, operators.pad}
)


class Row(NamedTuple):
    """One layer of a `Summary`."""

    name: str
    kind: str
    shape: Shape  #: of the output
    parameters: int
    flops: int  #: two for each multiplication by a weight in a forward pass, as a direct sum does them
    receptive_field: Shape | None  #: input elements that one output depends on; None for all of them, or if unknown


class Summary(list[Row]):
    """A list of rows, which prints as a table."""

    @property
    def parameters(self) -> int:
        return sum(row.parameters for row in self)

    @property
    def flops(self) -> int:
        return sum(row.flops for row in self)

    def __repr__(self) -> str:
        table = [("Layer", "Type", "Output", "Parameters", "FLOPs", "Receptive field")]
        for name, kind, shape, parameters, flops, field in self:
            seen = "-" if field is None else "x".join(map(str, field))
            table.append((name, kind, str(shape), f"{parameters:,}", f"{flops:,}", seen))
        table.append(("Total", "", "", f"{self.parameters:,}", f"{self.flops:,}", ""))
        formats = [
            f"{side}{max(map(len, column))}" for side, column in zip("<<<>>>", zip(*table, strict=True), strict=True)
        ]
        return "\n".join("  ".join(map(format, line, formats)).rstrip() for line in table)


def namer(model: Layer, prefix: str = "") -> Callable[[Layer], str]:
    """A function that names each call of a layer, in order. One that stands in several places has several names."""
    names: dict[int, collections.deque[str]] = collections.defaultdict(collections.deque)
    for name, layer in model.named_layers(prefix):
        names[id(layer)].append(name)

    def name_of(layer: Layer) -> str:
        own = names[id(layer)]
        return own.popleft() if len(own) > 1 else own[0] if own else ""

    return name_of


def activations(model: Layer, x: object) -> dict[str, np.ndarray]:
    name_of, seen = namer(model), dict[str, Any]()

    def observer(layer: Layer, output: Any) -> Any:
        if (name := name_of(layer)) and not isinstance(output, tuple):
            seen.setdefault(name, current.recording.operand(output).copy())  # type: ignore[union-attr]
        return output

    with tracing(None, predicting=True, observer=observer):
        run(model, checked_inputs(model, x), False)
    return {name: symbol._computed() for name, symbol in seen.items()}


def activation_gradient(model: Layer, x: object, name: str, gradient: Any) -> tuple[np.ndarray, np.ndarray]:
    name_of, found = namer(model), list[np.ndarray]()
    model[name]

    def keep(gradients: list[np.ndarray]) -> list[np.ndarray]:
        found[1][...] = gradients[0]
        return []

    def observer(layer: Layer, output: Any) -> Any:
        if name_of(layer) != name or found:
            return output
        if isinstance(output, tuple):
            raise ValueError("it has several outputs; name a layer inside it")
        recording: Any = current.recording
        values = recording.operand(output)._computed()
        found.extend([np.array(values), np.zeros_like(values)])
        return recording.opaque([], [values], keep)[0]

    with tracing(None, probing=True, observer=observer):
        output, backward = run(model, checked_inputs(model, x), False)
        if not found:
            raise ValueError(f"the model does not call layer {name}, or only inside a layer with its own backward")
        with setting(observer=None):
            gradient = checked_gradient(gradient(output) if callable(gradient) else gradient, shapes_of(output))
        if backward:
            backward(gradient)
    return found[0], found[1]


class _View(NamedTuple):
    """Along one axis, in elements of the model's input: how many an output sees, and how far apart the outputs are."""

    axis: int  #: of the activation, counted from its end
    span: Fraction
    step: Fraction


def _windows(operator: Operator, inputs: Sequence[Any], after: Shape, attributes: dict[str, Any]) -> list[Any]:
    """For each spatial axis, how many of its input's elements an output reaches over, and its stride."""
    before, spec = inputs[0].shape[2:], attributes.get("spec")
    scales = [Fraction(*pair) for pair in zip(before, after[2:], strict=True)]
    if spec is None:
        return [(1 + any(each.method != "nearest" for each in attributes["axes"]), scale) for scale in scales]
    if operator is operators.pool and spec.adaptive:
        return [
            (max(divide_up((index + 1) * length, count) - index * length // count for index in range(count)), scale)
            for length, count, scale in zip(before, after[2:], scales, strict=True)
        ]
    kernel = inputs[1].shape[2:] if inputs[1:] else per_axis(spec.kernel_size, "kernel_size", spec.rank)
    strides = per_axis(pool_stride(spec.stride, kernel), "stride", spec.rank)
    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, per_axis(spec.dilation, "", spec.rank), strict=True)]
    if getattr(spec, "transposed", False):
        return [(divide_up(span, stride), Fraction(1, stride)) for span, stride in zip(spans, strides, strict=True)]
    return list(zip(spans, strides, strict=True))


def _mixed_axes(operator: Operator, input: Symbol, attributes: dict[str, Any]) -> Sequence[int]:
    """The axes along which an operator without windows mixes or moves elements."""
    if operator in _ELEMENTWISE:
        return ()
    if operator in (operators.softmax, operators.concatenate):
        return [attributes["axis"]]
    if operator in (operators.linear, operators.layer_norm):
        return range(-attributes.get("rank", 1), 0)
    if operator is operators.cut:
        return [axis for axis, kept in enumerate(attributes["ranges"]) if kept.step != 1]
    return attributes["axes"] if operator is operators.reduce else range(input.ndim)


def _flops(operator: Operator, inputs: Sequence[Any], output: Symbol, attributes: dict[str, Any]) -> int:
    if operator is operators.convolution:
        pixels = inputs[0] if attributes["spec"].transposed else output
        return 2 * inputs[1].size * pixels.size // pixels.shape[1]
    return 2 * output.size * inputs[0].shape[-1] if operator in (operators.linear, operators.matmul) else 0


class _Survey:
    """Follows the operators and the layers as a model is traced."""

    def __init__(self, model: Layer, batch: int, traced_batch: int) -> None:
        self.name_of, self.batch, self.traced_batch = namer(model), batch, traced_batch
        self.rows, self.flops, self.counted = Summary(), 0, set[object]()
        #: By the numbers of the symbols whose views are known.
        self.views: dict[int, list[_View]] = {}

    def see_operator(
        self, operator: Operator, inputs: Sequence[Any], outputs: Sequence[Symbol], attributes: dict[str, Any]
    ) -> None:
        output = outputs[0]
        self.flops += _flops(operator, inputs, output, attributes)
        branches = [self.views.get(each._number, []) for each in inputs if each is not None and each._is_followed]
        axes = {tuple(view.axis for view in branch) for branch in branches}
        if len(axes) != 1 or not branches[0]:
            return
        views = [axis[0]._replace(span=max(view.span for view in axis)) for axis in zip(*branches, strict=True)]
        if operator is operators.transpose:
            order = [axis - output.ndim for axis in attributes["order"]]
            views = [view._replace(axis=order.index(view.axis) - output.ndim) for view in views]
        elif operator in (operators.convolution, operators.pool, operators.resample):
            if axes != {tuple(range(2 - output.ndim, 0))}:
                return
            pairs = zip(views, _windows(operator, inputs, output.shape, attributes), strict=True)
            views = [
                _View(axis, span + (reach - 1) * step, step * stride) for (axis, span, step), (reach, stride) in pairs
            ]
        else:
            ndim = inputs[0].ndim
            if any(axis % ndim - ndim in next(iter(axes)) for axis in _mixed_axes(operator, inputs[0], attributes)):
                return
        self.views[output._number] = views

    def see_layer(self, layer: Layer, output: Any) -> Any:
        name, first = self.name_of(layer), parts_of(output)[0]
        if layer._is_built_in and layer._wiring in ("chained", "separate"):
            return output
        views = self.views.get(first._number) if isinstance(first, Symbol) and not first._recording.fault else None
        field = tuple(math.ceil(view.span) for view in views) if views else None
        parameters = set(layer.parameters()) - self.counted
        self.counted |= parameters
        count, flops = sum(math.prod(each.shape) for each in parameters), self.flops * self.batch // self.traced_batch
        shape = np.shape(first)
        shape = (shape[0] * self.batch // self.traced_batch, *shape[1:]) if shape else shape
        self.rows.append(Row(name, type(layer).__name__, shape, count, flops, field))
        self.flops = 0
        return output


def batch_shape(model: Layer, input_shape: Sequence[int]) -> Shape:
    """The shape of a batch, from that or from the shape of one sample, if the model's first layer tells them apart."""
    shape = checked_shape(input_shape, "input_shape")
    first = next((layer for _, layer in model.named_layers() if layer._sets_axes), None)
    return (1, *shape) if len(shape) <= 1 or len(shape) - 1 == getattr(first, "rank", None) else shape


def summarize(model: Layer, input_shape: Sequence[Any]) -> Summary:
    if is_sequence(input_shape) and len(input_shape) and is_sequence(input_shape[0]):
        shapes = [checked_shape(shape, "input_shape") for shape in input_shape]
    else:
        shapes = [batch_shape(model, input_shape)]
    # Nothing runs, unless a user's code asks for values. Batch norm without running statistics needs two samples.
    recording = Recording(model._plans(), knows_dtypes=False)
    survey = _Survey(model, shapes[0][0], min(shapes[0][0], 2))
    batches = [checked_batch(np.zeros((min(shape[0], 2), *shape[1:]), np.float32)) for shape in shapes]
    inputs = [recording.input(batch, True) for batch in batches]
    for symbol in inputs:
        survey.views[symbol._number] = [_View(axis, Fraction(1), Fraction(1)) for axis in range(2 - symbol.ndim, 0)]
    recording.observer = survey.see_operator
    with tracing(recording, predicting=True, observer=survey.see_layer):
        named(model, functools.partial(call, model), *inputs)
    return survey.rows

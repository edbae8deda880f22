"""What each layer of a model gives, costs and sees."""

import collections
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastconv._core.geometry import Shape, checked_shape, divide_up
from fastconv.nn._context import setting
from fastconv.nn._running import checked_batch, run
from fastconv.nn.activations import Softmax
from fastconv.nn.containers import Concat, Container, Heads, Residual
from fastconv.nn.layer import Layer, joined
from fastconv.nn.pooling import AdaptiveAvgPool, SlidingPool
from fastconv.nn.shaping import Flatten, Upsample
from fastconv.nn.weighted import Conv, Linear


class Seen(NamedTuple):
    input_shape: Shape
    output: Any


class Row(NamedTuple):
    """One layer of a `Summary`."""

    name: str
    kind: str
    shape: Shape  #: of the output
    parameters: int
    flops: int  #: two for each multiplication by a weight in a forward pass, as a direct sum does them
    receptive_field: Shape | None  #: input cells that one output depends on; None for all of them, or if unknown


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


def observe(model: Layer, x: ArrayLike) -> dict[str, Seen]:
    """Run a batch in evaluation mode with nothing fused, and return what each layer saw, in the order of running."""
    names, seen, batch = collections.defaultdict(collections.deque), {}, checked_batch(x)  # type: ignore[var-annotated]
    for name, layer in model.named_layers():
        names[id(layer)].append(name)

    def observer(layer: Layer, input: np.ndarray, output: Any) -> None:
        if names[id(layer)]:
            seen[names[id(layer)].popleft()] = Seen(input.shape, output)

    with setting(predicting=True, tape=None, observer=observer):
        model._in_pass(batch, lambda: run(model, batch, False))
    return seen


class _View(NamedTuple):
    """Along one axis, in cells of the model's input: how many an output sees, and how far apart the outputs are."""

    span: Fraction
    step: Fraction


def _windows(layer: Layer, before: Shape, after: Shape) -> list[tuple[int, Fraction]] | None:
    """For each axis, how many of the layer's own input cells an output reaches over, and its stride."""
    if not layer._is_built_in:
        return None
    scales = [Fraction(*pair) for pair in zip(before[2:], after[2:], strict=False)]
    if isinstance(layer, Conv | SlidingPool):
        axes = zip(layer.kernel_size, getattr(layer, "dilation", [1] * layer.rank), layer.stride, strict=True)
        spans = [((size - 1) * spacing + 1, stride) for size, spacing, stride in axes]
        if isinstance(layer, Conv) and layer.transposed:
            return [(divide_up(span, stride), Fraction(1, stride)) for span, stride in spans]
        return [(span, Fraction(stride)) for span, stride in spans]
    if isinstance(layer, AdaptiveAvgPool):
        return [
            (max(divide_up((cell + 1) * length, count) - cell * length // count for cell in range(count)), scale)
            for length, count, scale in zip(before[2:], after[2:], scales, strict=True)
        ]
    if isinstance(layer, Upsample):
        return [(1 if layer.mode == "nearest" else 2, scale) for scale in scales]
    mixes = isinstance(layer, Flatten | Linear) or (isinstance(layer, Softmax) and layer.dim % len(before) > 1)
    return None if mixes else [(1, Fraction(1))] * len(scales)


def _flops(layer: Layer, before: Shape, after: Shape) -> int:
    if isinstance(layer, Conv):
        return 2 * layer.weight.data.size * math.prod((before if layer.transposed else after)[2:])
    return 2 * layer.weight.data.size * math.prod(after[1:-1]) if isinstance(layer, Linear) else 0


def _widest(branches: list[list[_View] | None]) -> list[_View] | None:
    if not all(branches):
        return None
    return [_View(max(view.span for view in axis), axis[0].step) for axis in zip(*branches, strict=True)]  # type: ignore


def _walk(
    layer: Layer, name: str, views: list[_View] | None, seen: dict[str, Seen], batch: int, rows: Summary
) -> list[_View] | None:
    """Add the rows of a layer and of those inside it, and return what its outputs see."""
    before, output = seen[name]
    parameters = 0
    if isinstance(layer, Container) and layer._is_built_in:
        side_by_side, ends = isinstance(layer, Concat | Heads), [views]
        for key, child in layer.layers.items():
            ends.append(_walk(child, joined(name, key), views if side_by_side else ends[-1], seen, batch, rows))
        if isinstance(layer, Residual):
            if layer.shortcut is not None:
                views = _walk(layer.shortcut, joined(name, "downsample"), views, seen, batch, rows)
            views = _widest([ends[-1], views])
        elif isinstance(layer, Concat):
            views = _widest(ends[1:])
        else:
            return ends[-1]
    output = output[0] if isinstance(output, tuple) else output
    if not isinstance(layer, Container) or not layer._is_built_in:
        windows = _windows(layer, before, output.shape)
        pairs = zip(views, windows, strict=True) if views and windows else []
        views = [_View(span + (reach - 1) * step, step * stride) for (span, step), (reach, stride) in pairs]
        parameters = sum(parameter.data.size for parameter in layer.parameters())
    field = tuple(math.ceil(view.span) for view in views) if views else None
    flops = batch * _flops(layer, before, output.shape)
    rows.append(Row(name, type(layer).__name__, (batch, *output.shape[1:]), parameters, flops, field))
    return views


def summarize(model: Layer, input_shape: Sequence[int]) -> Summary:
    shape = checked_shape(input_shape, "input_shape")
    first = next((layer for _, layer in model.named_layers() if isinstance(layer, Conv | Flatten | Linear)), None)
    if len(shape) <= 1 or (isinstance(first, Conv) and len(shape) == first.rank + 1):
        shape = (1, *shape)
    # Batch norm without running statistics needs two samples.
    rows, seen = Summary(), observe(model, np.zeros((min(shape[0], 2), *shape[1:]), np.float32))
    _walk(model, "", [_View(Fraction(1), Fraction(1))] * (len(shape) - 2), seen, shape[0], rows)
    return rows

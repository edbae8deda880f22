"""What each layer of a model gives, costs and sees."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastconv._core.geometry import Shape, checked_shape
from fastconv.nn._attributes import joined
from fastconv.nn._context import setting
from fastconv.nn._running import checked_batch, run

if TYPE_CHECKING:
    from fastconv.nn.layer import Layer

#: For each axis, how many of a layer's own input elements an output reaches over, and its stride. None if it mixes all.
Reach = list[tuple[int, Fraction]] | None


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


def observe(model: Layer, x: ArrayLike) -> dict[str, Seen]:
    """Run a batch in evaluation mode with nothing fused, and return what each layer saw, in the order of running."""
    names, seen, batch = collections.defaultdict(collections.deque), {}, checked_batch(x)  # type: ignore[var-annotated]
    for name, layer in model.named_layers():
        names[id(layer)].append(name)

    def observer(layer: Layer, input: np.ndarray, output: object) -> None:
        if names[id(layer)]:
            seen[names[id(layer)].popleft()] = Seen(input.shape, output)

    with setting(predicting=True, tape=None, observer=observer):
        model._in_pass(batch, lambda: run(model, batch, False))
    return seen


class _View(NamedTuple):
    """Along one axis, in elements of the model's input: how many an output sees, and how far apart the outputs are."""

    span: Fraction
    step: Fraction


def scales(before: Shape, after: Shape) -> list[Fraction]:
    return [Fraction(*pair) for pair in zip(before[2:], after[2:], strict=False)]


def _widest(branches: list[list[_View] | None]) -> list[_View] | None:
    if not all(branches):
        return None
    return [_View(max(view.span for view in axis), axis[0].step) for axis in zip(*branches, strict=True)]  # type: ignore


def _walk(
    layer: Any, name: str, views: list[_View] | None, seen: dict[str, Seen], batch: int, rows: Summary
) -> list[_View] | None:
    """Add the rows of a layer and of those inside it, and return what its outputs see."""
    before, output = seen[name]
    output, parameters = output[0] if isinstance(output, tuple) else output, 0
    if layer._wiring and layer._is_built_in:
        ends = []
        for path in layer._paths():
            ends.append(views)
            for key, child in path.items():
                ends[-1] = _walk(child, joined(name, key), ends[-1], seen, batch, rows)
        if layer._wiring != "joined":
            return ends[-1]
        views = _widest(ends)
    else:
        windows = layer._reach(before, output.shape) if layer._is_built_in else None
        pairs = zip(views, windows, strict=True) if views and windows else []
        views = [_View(span + (reach - 1) * step, step * stride) for (span, step), (reach, stride) in pairs]
        parameters = sum(parameter.data.size for parameter in layer.parameters())
    field = tuple(math.ceil(view.span) for view in views) if views else None
    flops = batch * layer._count_flops(before, output.shape)
    rows.append(Row(name, type(layer).__name__, (batch, *output.shape[1:]), parameters, flops, field))
    return views


def summarize(model: Layer, input_shape: Sequence[int]) -> Summary:
    shape = checked_shape(input_shape, "input_shape")
    first = next((layer for _, layer in model.named_layers() if layer._sets_axes), None)
    if len(shape) <= 1 or len(shape) - 1 == getattr(first, "rank", None):
        shape = (1, *shape)
    # Batch norm without running statistics needs two samples.
    rows, seen = Summary(), observe(model, np.zeros((min(shape[0], 2), *shape[1:]), np.float32))
    _walk(model, "", [_View(Fraction(1), Fraction(1))] * (len(shape) - 2), seen, shape[0], rows)
    return rows

"""Running a layer a part at a time, where the whole would need a temporary array of the input's size."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fastconv._core.arrays import as_native
from fastconv._core.borders import PADDING_MODES
from fastconv._core.geometry import Axis, LayerShape, boxes, divide_up, fit_box
from fastconv._core.shared import border_indices, border_period

Box = tuple[slice, ...]
Slab = tuple[LayerShape, np.ndarray, Box]
SLAB_BYTES = 4 << 20


def slabs(size: Sequence[int], bytes_per_position: float) -> Iterator[Box]:
    """Boxes over (batch, depth, height, width) that cover `size`."""
    if math.prod(size) * bytes_per_position <= SLAB_BYTES:
        return iter([tuple([slice(0, length) for length in size])])
    return boxes(size, fit_box(size, max(SLAB_BYTES / max(bytes_per_position, 1), 1)))


def all_channels(box: Box) -> Box:
    return (box[0], slice(None), *box[1:])


def cropped_axis(axis: Axis, outputs: slice) -> tuple[Axis, slice]:
    """The windows of some outputs on a border of zeros, and the pixels of the input that they see."""
    count, start = outputs.stop - outputs.start, outputs.start * axis.stride - axis.before
    first, last = (min(max(position, 0), axis.input) for position in (start, start + axis.span(count)))
    return axis._replace(input=last - first, output=count, before=first - start), slice(first, last)


def crop(axes: Sequence[Axis], border: str, input: np.ndarray, box: Box) -> tuple[tuple[Axis, ...], np.ndarray]:
    """The windows of a box of outputs, and the part of the input that they see."""
    cropped, cuts, gathers = [], [], []
    for number, (axis, part) in enumerate(zip(axes, box, strict=True)):
        outputs, start = part.stop - part.start, part.start * axis.stride - axis.before
        stop = start + axis.span(outputs)
        window, seen = cropped_axis(axis, part)
        if border == "zeros" or seen == slice(start, stop):
            cropped.append(window)
            cuts.append(seen)
            continue
        cuts.append(slice(None))
        if outputs == axis.output or stop - start >= axis.input:
            cropped.append(axis._replace(output=outputs, before=-start))
        else:
            cropped.append(axis._replace(input=stop - start, output=outputs, before=0))
            gathers.append((number + 1, border_indices(start, stop, axis.input, PADDING_MODES[border])))
    input = input[all_channels(tuple(cuts))]
    for position, pixels in gathers:
        index: tuple[Any, ...] = (*[slice(None)] * position, pixels)
        input = input[index]
    return tuple(cropped), input


def _bytes_per_position(layer: LayerShape, size: Sequence[int], dtype: np.dtype) -> float:
    return max(math.prod(layer.input_shape), math.prod(layer.output_shape)) / math.prod(size) * dtype.itemsize


def transposed_slabs(layer: LayerShape, gradient: np.ndarray, dtype: np.dtype) -> Iterator[Slab]:
    """Boxes of a layer's input, each as a layer of its own, with the part of `gradient` that reaches it as `dtype`."""
    size = [axis.input for axis in layer.axes]
    for box in slabs(size, _bytes_per_position(layer, size, dtype)) if 0 not in size else ():
        axes, cuts = [], []
        for axis, part in zip(layer.axes, box, strict=True):
            start = part.start + axis.before
            first = max(divide_up(start - axis.reach + 1, axis.stride), 0)
            stop = max(min((part.stop - 1 + axis.before) // axis.stride + 1, axis.output), first)
            axes.append(
                axis._replace(input=part.stop - part.start, output=stop - first, before=start - first * axis.stride)
            )
            cuts.append(slice(first, stop))
        yield layer._replace(axes=tuple(axes)), as_native(gradient[all_channels(tuple(cuts))], dtype), box


def converted_slabs(layer: LayerShape, kind: str, source: np.ndarray, dtype: np.dtype) -> Iterator[Slab]:
    """Parts of a route's layer, each with what it reads of `source` as `dtype`, and the index of its results."""
    if kind == "transposed":
        yield from ((slab, part, all_channels(box)) for slab, part, box in transposed_slabs(layer, source, dtype))
    elif 0 not in layer.size:
        for box in slabs(layer.size, _bytes_per_position(layer, layer.size, dtype)):
            axes, part = crop(layer.axes, layer.border, source, box)
            yield layer._replace(axes=axes), as_native(part, dtype), all_channels(box)


def within_period(axis: Axis, border: str) -> Axis:
    """The same windows on a border that repeats, with no step longer than its period."""
    period = border_period(axis.input, PADDING_MODES[border])
    if not period:
        return axis
    stride, dilation = ((step - 1) % period + 1 for step in (axis.stride, axis.dilation))
    return axis._replace(stride=stride, dilation=dilation, before=axis.before % period)

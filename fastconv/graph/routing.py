"""Shapes and routes of a network's convolutions, without checking their arguments again for each size."""

from fastconv._conv.packed import PackedWeights
from fastconv._conv.plan import route_for
from fastconv._conv.routes import Options, Route
from fastconv._core.frame import Frame
from fastconv._core.geometry import Axis, LayerShape, Shape, padding_pairs, windows

_UNIT = Axis()


class Router:
    """For one convolution whose `spec` has been checked. Its inputs and outputs have their channels last."""

    def __init__(self, packed: PackedWeights) -> None:
        self._packed, spec, shape = packed, packed.spec, packed.weight.shape
        self._channels = int(spec.groups), shape[1], shape[0] // int(spec.groups), spec.padding_mode
        axes = windows((1,) * spec.rank, shape[2:], spec.stride, spec.dilation)
        pairs = padding_pairs(spec.padding, axes)
        #: The fields of each `Axis` after its two lengths.
        self._windows = [axis._replace(before=pair[0])[2:] for axis, pair in zip(axes, pairs, strict=True)]
        #: What the padding and the window add to each length, and its stride.
        self._steps = [(sum(pair) - axis.reach, axis.stride) for axis, pair in zip(axes, pairs, strict=True)]
        is_strided = any(axis.stride > 1 for axis in axes)
        self._is_regular = not (spec.transposed or (spec.padding == "same" and is_strided))
        self._options: dict[tuple[bool, bool], Options] = {}
        self.is_matrix_product = spec.groups == 1 == max(shape[2:]) and not (
            spec.transposed or is_strided or any(map(any, pairs))
        )

    def output_shape(self, shape: Shape) -> Shape | None:
        """None, or a `ValueError`, if the input does not fit."""
        if not self._is_regular:
            return self._packed.plan(shape, None, self._packed.weight.dtype).shape
        groups, inputs, outputs, _ = self._channels
        first = len(shape) - 1 - len(self._steps)
        result = list(shape)
        for axis, (added, stride) in enumerate(self._steps, first):
            result[axis] = (shape[axis] + added) // stride + 1
        result[-1] = groups * outputs
        return tuple(result) if shape[-1] == groups * inputs and min(result[first:-1]) > 0 else None

    def route(self, shape: Shape, strides: Shape | None, sizes_vary: bool) -> Route:
        """Without `strides`, the input is in C order."""
        packed, rank = self._packed, len(self._steps)
        is_last = not strides or strides[-1] == packed.weight.itemsize
        is_last = is_last or Frame(rank, shape, strides, "channels_last").stored_channels_last
        options = self._options.get((is_last, sizes_vary))
        if options is None or not self._is_regular:
            plan = packed.plan(shape, None, packed.weight.dtype)
            options = plan.options._replace(channels_last=is_last, sizes_vary=sizes_vary)
            self._options[is_last, sizes_vary] = options
            return route_for(plan.layer, plan.kind, options)
        batch, size = shape[0] if len(shape) > rank + 1 else 1, shape[-rank - 1 : -1]
        axes = [Axis(batch, batch) if batch != 1 else _UNIT, *[_UNIT] * (3 - rank)]
        for length, (added, stride), window in zip(size, self._steps, self._windows, strict=True):
            axes.append(Axis._make((length, (length + added) // stride + 1, *window)))
        return route_for(LayerShape(tuple(axes), *self._channels), "forward", options)

"""The arguments of a convolution besides its arrays, and the shapes that follow from them."""

from typing import NamedTuple

from fastconv._core import geometry
from fastconv._core.activation import ActivationArgument
from fastconv._core.borders import PADDING_MODES
from fastconv._core.geometry import LayerShape, Padding, Shape, Sizes, one_of, per_axis, whole_number

PRECISIONS = ("full", "fast")


class ConvSpec(NamedTuple):
    """As the user gave them, so not yet checked. `conv2d` and `Convolution` describe them."""

    rank: int
    stride: Sizes = 1
    padding: Padding = 0
    dilation: Sizes = 1
    groups: int = 1
    data_format: str = "channels_first"
    algorithm: str = "auto"
    activation: ActivationArgument = None
    transposed: bool = False
    output_padding: Sizes = 0
    padding_mode: str = "zeros"
    precision: str = "full"
    reused: bool = False  # the weights are packed once for many calls
    uncached: bool = False  # other work pushes them out of the caches between calls
    finite: bool = False  # they are known to be, so that inputs of zero may be skipped
    sizes_vary: bool = False  # from call to call, so similar sizes should share a format of the weights

    def layer(self, input_shape: Shape, weight_shape: Shape) -> LayerShape:
        """Check the arguments against an input of shape (batch, channels, *spatial).

        For a transposed convolution, the result is the convolution whose input gradient it is.
        """
        if len(weight_shape) != self.rank + 2:
            raise ValueError(f"weight must have two axes of channels and {self.rank} of taps, got shape {weight_shape}")
        (batch, channels), size = input_shape[:2], input_shape[2:]
        groups = whole_number(self.groups, "groups", 1)
        if weight_shape[0] % groups:
            raise ValueError(f"groups={groups} must divide the first axis of weight, whose shape is {weight_shape}")
        if 0 in weight_shape[2:]:
            raise ValueError(f"weight must have at least one tap along each axis, got shape {weight_shape}")
        expected = weight_shape[0] if self.transposed else weight_shape[1] * groups
        if channels != expected:
            raise ValueError(
                f"input has {channels} channels, but weight of shape {weight_shape} with groups={groups} takes "
                f"{expected}; weight is ({'in, out' if self.transposed else 'out, in'} / groups, *kernel), and "
                "data_format says where the input's channels are"
            )
        border = one_of(self.padding_mode, "padding_mode", tuple(PADDING_MODES))
        if border != "zeros" and 0 in size:
            raise ValueError(f"padding_mode={border!r} has nothing to repeat in an input of size {size}")
        if self.transposed and 0 in size:
            raise ValueError(f"input must have at least one element along each spatial axis, got size {size}")
        axes = geometry.windows(size, weight_shape[2:], self.stride, self.dilation)
        if self.transposed:
            axes = self._adjoint(axes)
        else:
            pairs = geometry.padding_pairs(self.padding, axes)
            axes = [geometry.slide(axis, *pair) for axis, pair in zip(axes, pairs, strict=True)]
        return LayerShape(
            geometry.with_unit_axes(batch, axes), groups, weight_shape[1], weight_shape[0] // groups, border
        )

    def _adjoint(self, windows: list[geometry.Axis]) -> list[geometry.Axis]:
        extras = per_axis(self.output_padding, "output_padding", self.rank, 0)
        # "same" makes the output `stride` times as long as the input.
        axes = [axis._replace(input=axis.input * axis.stride, output=axis.input) for axis in windows]
        adjoint = []
        for axis, (before, after), extra in zip(axes, geometry.padding_pairs(self.padding, axes), extras, strict=True):
            if extra >= max(axis.stride, axis.dilation):
                raise ValueError(
                    f"output_padding={extra} must be smaller than stride={axis.stride} or dilation={axis.dilation}"
                )
            unpadded = axis.span(axis.output) + extra
            size = axis.input + extra if self.padding == "same" else unpadded - before - after
            if size < 1:
                raise ValueError(f"padding ({before}, {after}) removes all {unpadded} elements of the output")
            adjoint.append(axis._replace(input=size, before=before))
        return adjoint

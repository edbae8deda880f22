"""Window arithmetic: what the arguments of a convolution or a pool mean, along each axis."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

Sizes = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]
Shape = tuple[int, ...]

NAMED_PADDINGS = ("valid", "same", "full", "causal")
# Keeps every product of two arguments within the kernels' 64-bit indices.
LARGEST_ARGUMENT = 2**31 - 1


class Axis(NamedTuple):
    """Output ``o`` and tap ``t`` meet at input position ``o * stride + t * dilation - before``."""

    input: int = 1
    output: int = 1
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0

    @property
    def reach(self) -> int:
        """How many positions one window spans."""
        return (self.kernel - 1) * self.dilation + 1

    @property
    def overhang(self) -> int:
        """How far the last window reaches past the input. It is negative if it stops short."""
        return self.span(self.output) - self.before - self.input

    def span(self, outputs: int) -> int:
        """How many positions so many neighbouring windows span."""
        return (outputs - 1) * self.stride + self.reach


class Placement(NamedTuple):
    """Which taps a stride phase uses and where its outputs land, as `Placement` in _native/conv/plan.pxd."""

    phases: int = 1
    first_tap: int = 0
    tap_step: int = 1
    origin: int = 0
    phase_step: int = 1
    output_step: int = 1


class LayerShape(NamedTuple):
    """A convolution's shapes. The first of the four axes is the batch; unused spatial axes have length one."""

    axes: tuple[Axis, ...]
    groups: int
    inputs: int  # channels in a group
    outputs: int
    border: str = "zeros"
    transposed: bool = False  # the weights are (in, out / groups, ...)
    placements: tuple[Placement, ...] = (Placement(),) * 4

    @property
    def input_shape(self) -> Shape:
        return (self.axes[0].input, self.groups * self.inputs, *(axis.input for axis in self.axes[1:]))

    @property
    def output_shape(self) -> Shape:
        return (self.axes[0].output, self.groups * self.outputs, *(axis.output for axis in self.axes[1:]))

    @property
    def size(self) -> Shape:
        return tuple([axis.output for axis in self.axes])

    @property
    def taps(self) -> int:
        return math.prod([axis.kernel for axis in self.axes])

    @property
    def repeats(self) -> int:
        """A bound on how many elements of the padded input one element stands for."""
        if self.border == "zeros":
            return 1
        ends = [(axis.before, axis.overhang, axis.input) for axis in self.axes]
        if self.border == "replicate":
            return math.prod(1 + max(before, after, (before + after) * (size == 1), 0) for before, after, size in ends)
        return math.prod(
            1 + divide_up(max(before, 0) + max(after, 0), max(size - 1, 1)) for before, after, size in ends
        )

    @property
    def columns(self) -> int:
        """Output channels in a group, with those of each stride phase counted apart."""
        return self.outputs * math.prod([placement.phases for placement in self.placements])

    @property
    def multiplications(self) -> int:
        count = self.groups * self.inputs * self.outputs
        for axis, placement in zip(self.axes, self.placements, strict=True):
            count *= axis.output * axis.kernel * placement.phases
        return count


def divide_up(count: int, size: int) -> int:
    return -(-count // size)


def with_unit_axes(batch: int, axes: Sequence[Axis]) -> tuple[Axis, ...]:
    return (Axis(batch, batch), *[Axis()] * (3 - len(axes)), *axes)


def one_of(value: object, name: str, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")
    return value


def whole_number(value: Any, name: str, smallest: int) -> int:
    if type(value) is int and smallest <= value <= LARGEST_ARGUMENT:
        return value
    if isinstance(value, bool | np.bool_) or not hasattr(value, "__index__") or np.ndim(value):
        raise TypeError(f"{name} must be given in whole numbers, got {value!r}")
    if not smallest <= value <= LARGEST_ARGUMENT:
        raise ValueError(f"{name} must be from {smallest} to {LARGEST_ARGUMENT}, got {value}")
    return operator.index(value)


def is_sequence(value: object) -> bool:
    return isinstance(value, (tuple, list, range)) or (isinstance(value, np.ndarray) and value.ndim > 0)


def each_axis(value: Any, name: str, rank: int) -> list[Any]:
    values = list(value) if is_sequence(value) else [value]
    if len(values) not in (1, rank):
        hint = f"; one axis's (before, after) is written [{value!r}]" * (name == "padding" and len(values) == 2)
        raise ValueError(f"{name} must have one value, or one for each of {rank} spatial axes; got {value!r}{hint}")
    return values * (rank // len(values))


def per_axis(value: object, name: str, rank: int, smallest: int = 1) -> list[int]:
    return [whole_number(item, name, smallest) for item in each_axis(value, name, rank)]


def pool_stride(stride: Sizes | None, kernel_size: Sizes) -> Sizes:
    """The kernel's size, if the stride is None or empty, which is how PyTorch's signatures spell that default."""
    # PyTorch 2.7 cannot compile `tuple | list`.
    return kernel_size if stride is None or (isinstance(stride, (tuple, list)) and not stride) else stride


def checked_shape(shape: Any, name: str) -> Shape:
    if isinstance(shape, np.ndarray) and shape.ndim > 1:
        raise TypeError(f"{name} must be a shape, got an array of shape {shape.shape}; pass its .shape")
    if not is_sequence(shape) or not all(hasattr(length, "__index__") and length >= 0 for length in shape):
        raise ValueError(f"{name} must be a tuple of lengths, got {shape!r}")
    return tuple(map(operator.index, shape))


def hashable(value: Any) -> Any:
    """Lists and arrays of arguments as tuples, so that they can be keys of a cache."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(hashable, value))
    return tuple(map(hashable, value)) if type(value) in (tuple, list) else value


def padding_pairs(padding: Padding, axes: Sequence[Axis]) -> list[tuple[int, int]]:
    """Elements before and after each axis, for axes whose input, kernel, stride and dilation are known."""
    if isinstance(padding, str):
        one_of(padding, "padding, if it is not given in numbers,", NAMED_PADDINGS)
        return [_named_padding(padding, axis) for axis in axes]
    pairs = []
    for item in each_axis(padding, "padding", len(axes)):
        if is_sequence(item) and len(item) != 2:
            raise ValueError(f"padding must have an int or a (before, after) pair for each axis, got {padding!r}")
        before, after = item if is_sequence(item) else (item, item)
        pairs.append((whole_number(before, "padding", 0), whole_number(after, "padding", 0)))
    return pairs


def _named_padding(name: str, axis: Axis) -> tuple[int, int]:
    if name == "same":
        total = max(axis.span(divide_up(axis.input, axis.stride)) - axis.input, 0)
        return total // 2, total - total // 2
    return (0 if name == "valid" else axis.reach - 1), (axis.reach - 1 if name == "full" else 0)


def windows(size: Shape, kernel: Sequence[int], stride: Sizes, dilation: Sizes) -> list[Axis]:
    """Axes whose padding and output are still to be found."""
    strides, dilations = per_axis(stride, "stride", len(size)), per_axis(dilation, "dilation", len(size))
    return [Axis(length, 0, *rest) for length, *rest in zip(size, kernel, strides, dilations, strict=True)]


def slide(axis: Axis, before: int, after: int, ceil_mode: bool = False) -> Axis:
    """Fill in the padding and the number of outputs."""
    room = axis.input + before + after - axis.reach
    output = (divide_up(room, axis.stride) if ceil_mode else room // axis.stride) + 1
    if ceil_mode and (output - 1) * axis.stride >= axis.input + before:
        output -= 1
    if output < 1:
        raise ValueError(
            f"a kernel of size {axis.kernel} with dilation {axis.dilation} spans {axis.reach} elements, more than the "
            f"input's {axis.input} with padding ({before}, {after}); use a smaller kernel or more padding"
        )
    return axis._replace(output=output, before=before)


def _axis_phases(axis: Axis, merged: bool) -> tuple[list[tuple[Axis, Placement]], bool]:
    unit = math.gcd(axis.stride, axis.dilation)
    period, spacing = axis.stride // unit, axis.dilation // unit
    count, longer = min(period, axis.kernel), axis.kernel % period
    # Merged phases lie a dilation apart, and all of them are computed wherever one of them lands.
    merged = merged and (count > 8 or (count - 1) * (axis.dilation - 1) <= axis.input)
    bounds = sorted({0, min(longer, count), count}) if merged else range(count + 1)
    found = []
    for phase, stop in itertools.pairwise(bounds):
        taps = divide_up(axis.kernel - phase, period)
        shift = phase * axis.dilation - axis.before
        first = divide_up(-shift - (stop - phase - 1) * axis.dilation, axis.stride)
        outputs = (axis.input - 1 - shift) // axis.stride + 1 - first
        if outputs > 0:
            window = Axis(axis.output, outputs, taps, 1, spacing, (taps - 1) * spacing - first)
            origin = first * axis.stride + shift
            last_tap = phase + (taps - 1) * period
            found.append((window, Placement(stop - phase, last_tap, -period, origin, axis.dilation, axis.stride)))
    return found, count == axis.stride


def stride_phases(layer: LayerShape, merged: bool) -> tuple[list[LayerShape], bool]:
    """The transpose of a layer, as stride-1 convolutions on flipped taps that multiply no inserted zeros.

    With `merged`, phases with equally many taps share one convolution. Also says whether they write every output.
    """
    per_axis_phases, covered = zip(*(_axis_phases(axis, merged) for axis in layer.axes), strict=True)
    layers = []
    for combination in itertools.product(*per_axis_phases):
        axes, placements = zip(*combination, strict=True)
        layers.append(LayerShape(axes, layer.groups, layer.outputs, layer.inputs, "zeros", True, placements))
    return layers, all(covered)


def even_split(count: int, most: int, multiple: int = 1) -> int:
    """The length of equal parts, a multiple of `multiple`, that cover `count` in as few parts as `most` allows."""
    parts = divide_up(count, max(most // multiple, 1) * multiple)
    return divide_up(divide_up(count, parts), multiple) * multiple


def fit_box(size: Sequence[int], positions: float, multiple: int = 1) -> list[int]:
    """A box of at most about so many positions, filled from the last axis, that cuts `size` evenly."""
    box = [min(even_split(size[-1], int(positions), multiple), size[-1])]
    for length in reversed(size[:-1]):
        positions /= box[0]
        box.insert(0, even_split(length, int(positions)))
    return box


def boxes(size: Sequence[int], box: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    cuts = [
        [slice(start, min(start + step, length)) for start in range(0, length, step)]
        for length, step in zip(size, box, strict=True)
    ]
    return itertools.product(*cuts)

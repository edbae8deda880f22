"""Planned ways to run a layer, its transpose or its weight gradient, on five-axis views of the working dtype."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from fastconv._conv import conv_kernels
from fastconv._conv.planner import Choice, choose, scatter
from fastconv._core import runtime
from fastconv._core.activation import IDENTITY, Activation
from fastconv._core.borders import PADDING_MODES
from fastconv._core.geometry import LayerShape, stride_phases
from fastconv._core.machine import Setting, current_machine
from fastconv._core.replay import BoundKernel
from fastconv._core.runtime import FEWEST_SHARED_CYCLES
from fastconv._core.shared import GROUP_VECTORS, MOST_DEPTH

if TYPE_CHECKING:
    from fastconv._kernels import BoundConv, ConvKernel

_MOST_SEPARATE_PHASES = 64
_KERNEL_CYCLES = 6000
_CYCLES_PER_LONE_STORE = 4  # of one channel into pixels that hold many
_WIDEST_ORDERED_WINDOW = 3  # group vectors take wider ones a few columns at a time, down all rows


class Options(NamedTuple):
    """What a route depends on, besides the layer and the threads."""

    dtype: np.dtype
    algorithm: str
    channels_last: bool
    activation: Activation = IDENTITY
    reused: bool = False
    uncached: bool = False
    finite: bool = False
    sizes_vary: bool = False
    may_round: bool = False

    def setting(self, threads: int) -> Setting:
        weights = (self.reused, self.uncached, self.finite, self.sizes_vary, self.may_round)
        return Setting(current_machine(), self.dtype.itemsize, threads, self.channels_last, *weights)


class PlannedKernel:
    """One compiled kernel. A transposed convolution takes one for each kind of stride phase."""

    def __init__(self, layer: LayerShape, choice: Choice, options: Options, threads: int) -> None:
        self.layer, self.choice, self.compiled = layer, choice, _compile(layer, choice, options)
        self.threads = threads if choice.cycles >= FEWEST_SHARED_CYCLES else 1
        pairs = zip(layer.placements, layer.axes, strict=True)
        taps = (
            [(place.phases, place.first_tap, place.tap_step, axis.kernel) for place, axis in pairs]
            if layer.transposed
            else []
        )
        #: Kernels for which this is equal can share packed weights.
        self.weight_format = (type(self.compiled), choice.weight_format, *taps)


def _compile(layer: LayerShape, choice: Choice, options: Options) -> "ConvKernel":
    activation, slopes = options.activation, options.activation.channel_slopes(options.dtype)
    fallback = choice.fallback and _compile(layer, choice.fallback, options)
    border, adapts = PADDING_MODES[layer.border], options.algorithm == "auto"
    exact = adapts and not options.may_round
    return conv_kernels(options.dtype).ConvKernel(layer, border, choice, activation, slopes, exact, adapts, fallback)


Chosen = list[tuple[LayerShape, Choice]]


def _total_cycles(chosen: Chosen) -> float:
    return sum(choice.cycles + _KERNEL_CYCLES for _, choice in chosen)


def _sums_in_order(phase: LayerShape, choice: Choice) -> bool:
    """Whether a plan adds the taps one by one in C order. All such plans give the same bits."""
    row = phase.axes[-1]
    is_narrow = row.kernel == phase.taps or (row.kernel <= _WIDEST_ORDERED_WINDOW and row.dilation == 1)
    return choice.algorithm == "direct" and phase.inputs == 1 and phase.taps <= MOST_DEPTH and is_narrow


def _choose_transposed(layer: LayerShape, setting: Setting, algorithm: str) -> tuple[Chosen, bool]:
    """Also says whether the kernels write every output. With a border other than zeros there may be none."""

    def choose_all(phases: list[LayerShape]) -> Chosen:
        return [(phase, choose(phase, setting, algorithm, False)) for phase in phases]

    scattered = scatter.plan(layer, setting) if algorithm in ("auto", "direct") else None
    if layer.border != "zeros" and not scattered:
        return [], False
    phases, covered = stride_phases(layer, merged=True)
    chosen = choose_all(phases)
    count = sum(phase.columns // phase.outputs for phase in phases)
    separate: Chosen = []
    if layer.groups > 1 and len(phases) < count <= _MOST_SEPARATE_PHASES:
        separate = choose_all(stride_phases(layer, merged=False)[0])
        chosen = min(chosen, separate, key=_total_cycles)
    # What NumPy would add: folding the border, or filling the outputs that no tap reaches.
    pixels = math.prod(layer.input_shape)
    extra = 0 if covered else 50_000 + pixels / 2
    if layer.border != "zeros":
        padded = math.prod(axis.span(axis.output) / axis.input for axis in layer.axes)
        extra = 150_000 + (padded - 1) * _total_cycles(chosen) + pixels * padded * (0.5 + 10 / layer.axes[-1].input)
    if scattered and _total_cycles([scattered]) < _total_cycles(chosen) + extra:
        return [scattered], True
    # Merged phases store a group at a time. The memory order may choose only among plans that give the same bits.
    if separate and setting.channels_last and all(_sums_in_order(*plan) for plan in chosen + separate):
        is_cheaper = _total_cycles(separate) < _total_cycles(chosen) + _CYCLES_PER_LONE_STORE * pixels
        chosen = separate if is_cheaper and separate[0][1].method == GROUP_VECTORS else chosen
    return (chosen, covered) if layer.border == "zeros" else ([], False)


class Route:
    """The kernels for one job, with `kind` "forward", "transposed" or "gradient"."""

    def __init__(self, layer: LayerShape, kind: str, options: Options, threads: int) -> None:
        self.layer, self.kind, self.options = layer, kind, options
        self.writes_everything = layer.multiplications > 0 and min(layer.axes).input > 0
        setting = options.setting(threads)
        chosen: Chosen = []
        if self.writes_everything and kind != "transposed":
            chosen = [(layer, choose(layer, setting, options.algorithm, kind == "gradient"))]
        elif self.writes_everything:
            chosen, self.writes_everything = _choose_transposed(layer, setting, options.algorithm)
        self.threads, self.cycles, self.longest_cycles, self.algorithm = threads, 0.0, 0.0, "direct"
        self.kernels: list[PlannedKernel] = []
        self.weight_formats: list[tuple[object, ...]] = []
        for part, choice in chosen:
            self.kernels.append(PlannedKernel(part, choice, options, threads))
            self.weight_formats.append(self.kernels[-1].weight_format)
            self.cycles += choice.cycles + _KERNEL_CYCLES
            self.longest_cycles = max(self.longest_cycles, choice.cycles)
            # Some stride phases may be direct among those of another algorithm.
            self.algorithm = choice.algorithm if self.algorithm == "direct" else self.algorithm
        self.is_small = self.longest_cycles < FEWEST_SHARED_CYCLES  # for any thread to be woken
        if options.algorithm == "winograd" != self.algorithm and self.kernels:
            kernel = tuple(axis.kernel for axis in layer.axes[1:] if axis.kernel > 1)
            job = f"kernel {kernel} on {layer.inputs} channels and {math.prod(layer.size)} positions"
            reason = f"{job}: no tile keeps the accuracy and memory bounds" if kernel else "a kernel of one tap"
            raise ValueError(f'algorithm="winograd" cannot do {reason}; use "auto"')

    def describe(self) -> tuple[int, int, str]:
        """The number of tasks, each thread's bytes of scratch memory, and the form of the algorithm."""
        form = self.options.channels_last, self.kind == "gradient"
        sizes = [planned.compiled.measure(*form) for planned in self.kernels]
        detail = " + ".join(dict.fromkeys(planned.choice.detail for planned in self.kernels))
        return sum(tasks for tasks, _ in sizes), max((size for _, size in sizes), default=0), detail

    def run(
        self,
        input: np.ndarray,
        weight: np.ndarray,
        bias: np.ndarray | None,
        output: np.ndarray,
        prepared: list[np.ndarray] | None = None,
        residual: np.ndarray | None = None,
    ) -> BoundKernel | None:
        """Write the result into `output`. A `residual` has the output's strides and does not overlap it.

        Returns the bound kernel that did all the work, if one did.
        """
        if not self.writes_everything:
            output[...] = 0
            self.finish(output, bias, residual)
        if not self.kernels:
            return None
        bound = self.bind(input, weight, bias, output, prepared, residual)
        bound()
        return bound if self.writes_everything else None

    def bind(
        self,
        input: np.ndarray,
        weight: np.ndarray,
        bias: np.ndarray | None,
        output: np.ndarray,
        prepared: list[np.ndarray] | None,
        residual: np.ndarray | None,
    ) -> "BoundConv":
        """All kernels as one compiled function. The caller keeps the arrays alive, except for the prepared ones."""
        bound: BoundConv | None = None
        for index, planned in enumerate(self.kernels):
            packed = prepared[index] if prepared else None
            bound = planned.compiled.bind(input, weight, bias, output, planned.threads, packed, residual, bound)
        return cast("BoundConv", bound)

    def finish(self, output: np.ndarray, bias: np.ndarray | None, residual: np.ndarray | None) -> None:
        """What the kernels' store stage does, for outputs that no kernel wrote."""
        with np.errstate(all="ignore"):
            if bias is not None:
                output += bias[:, None, None, None]
            if residual is not None:
                output += residual
        activation = self.options.activation
        if activation != IDENTITY and output.size:
            conv_kernels(output.dtype).activate(output, activation, activation.channel_slopes(output.dtype))

    @property
    def sums_gradient(self) -> bool:
        """Whether `weight_gradient` can sum the channels of `grad_output` on its way."""
        return bool(self.kernels) and self.kernels[0].choice.method == GROUP_VECTORS

    def weight_gradient(
        self, input: np.ndarray, grad_output: np.ndarray, gradient: np.ndarray, sums: np.ndarray | None = None
    ) -> BoundKernel | None:
        """Write the weights' gradient, and return what `run` does."""
        if not self.kernels:
            gradient[...] = 0
            return None
        bound = self.kernels[0].compiled.bind_gradient(input, grad_output, gradient, sums, self.kernels[0].threads)
        bound()
        return bound


def compiled_route(layer: LayerShape, kind: str, options: Options, threads: int) -> Route:
    route = Route(layer, kind, options, threads)
    # Tasks cut for threads that are not worth waking would only add to the time.
    return Route(layer, kind, options, 1) if route.threads > 1 and route.is_small and not options.uncached else route


def cached_routes(
    plan: Callable[[LayerShape, str, Options, int], Route],
) -> Callable[[LayerShape, str, Options], Route]:
    """Give `plan` the caller's number of threads, and keep its routes."""
    cached = runtime.per_instruction_set(plan)

    def lookup(layer: LayerShape, kind: str, options: Options) -> Route:
        # Counting the cores takes an import, which a program of small calls is spared.
        is_small = layer.multiplications < 2 * FEWEST_SHARED_CYCLES
        return cached(layer, kind, options, 1 if is_small else runtime.get_num_threads())

    return lookup

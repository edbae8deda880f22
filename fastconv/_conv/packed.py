"""A convolution's constant weights, packed once into each format that a kernel asks for."""

import weakref
from typing import TYPE_CHECKING

import numpy as np

from fastconv._conv.plan import ConvPlan, is_laid_out_like, plan_convolution
from fastconv._conv.routes import Route
from fastconv._conv.spec import ConvSpec
from fastconv._core.arrays import is_native
from fastconv._core.caches import cached_property
from fastconv._core.geometry import Shape
from fastconv._core.pages import Arena
from fastconv._core.replay import Replays
from fastconv._core.runtime import FEWEST_SHARED_CYCLES, get_num_threads

if TYPE_CHECKING:
    from fastconv._kernels import BoundConv


class PackedWeights:
    """It borrows `weight` and `bias`, which must not change. Several threads may use it at once.

    All sizes of input share a format, for as long as a bound kernel holds it or it is the latest one used. Up to
    `spare_bytes` of older formats are kept besides. `scale` has a factor for each output channel's weights; it and
    the inputs must have their dtype.
    """

    def __init__(
        self,
        spec: ConvSpec,
        weight: np.ndarray,
        bias: np.ndarray | None,
        spare_bytes: int = 0,
        scale: np.ndarray | None = None,
    ) -> None:
        self.spec, self.weight, self.bias, self.spare_bytes = spec._replace(reused=True), weight, bias, spare_bytes
        self.scale = scale
        #: They hold the formats that they read, so they are dropped with any of them.
        self.replays = Replays(get_num_threads, FEWEST_SHARED_CYCLES)
        self._converted: dict[np.dtype, tuple[np.ndarray, np.ndarray | None]] = {}
        self._formats: weakref.WeakValueDictionary[tuple[object, ...], np.ndarray] = weakref.WeakValueDictionary()
        # Other threads may be reading these lists, so they are replaced and never changed.
        self._latest: list[np.ndarray] = []
        self._spare: list[np.ndarray] = []

    def __reduce__(self) -> tuple[object, ...]:
        return PackedWeights, (self.spec, self.weight, self.bias, self.spare_bytes, self.scale)

    def plan(self, shape: Shape, strides: Shape | None, dtype: np.dtype) -> ConvPlan:
        return plan_convolution(self.spec, shape, strides, dtype, self.weight.shape, self.weight.dtype)

    def direct_plan(self, input: np.ndarray, out: np.ndarray, residual: np.ndarray | None) -> ConvPlan | None:
        """The plan for these arrays, if compiled kernels can do all the work on them as they are."""
        # The output's memory order matters more to the plan than the input's.
        strides = None if isinstance(out, np.ndarray) and out.flags.c_contiguous else input.strides
        plan = self.plan(input.shape, strides, input.dtype)
        route = plan.route()
        fits = (
            plan.frame.destination(out, plan.shape, plan.dtype, input, residual) is out
            and is_native(input, plan.dtype)
            and (residual is None or is_laid_out_like(residual, out))
        )
        return plan if fits and route.kernels and route.writes_everything else None

    def parameters(self, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray | None]:
        """The weights and the bias as `dtype`."""
        if dtype not in self._converted:
            bias = None if self.bias is None else self.bias.astype(dtype)
            # Bound kernels point at these, so another thread's must not be replaced.
            self._converted.setdefault(dtype, (self.weight.astype(dtype, copy=False), bias))
        return self._converted[dtype]

    def pack(self, route: Route, arena: Arena | None = None) -> list[np.ndarray]:
        """The weights in the format of each of the route's kernels. Those that do not exist yet go into `arena`."""
        found, fresh = [], []
        for name, planned in zip(route.weight_formats, route.kernels, strict=True):
            packed = self._formats.get(name)
            if packed is None:
                weight = self.parameters(route.options.dtype)[0][:, :, *[None] * (3 - self.spec.rank)]
                packed = (arena or Arena()).empty(planned.compiled.prepared_size(), weight.dtype)
                planned.compiled.prepare(weight, self.scale, packed, planned.threads)
                self._formats[name] = packed
                fresh.append(packed)
            found.append(packed)
        if fresh and self.spare_bytes:
            older = self._spare.copy()
            while sum(packed.nbytes for packed in older) > self.spare_bytes:
                del older[0]
                self.replays.clear()
            self._spare = older + fresh
        self._latest = found
        return found

    def bind(
        self,
        route: Route,
        input: np.ndarray,
        out: np.ndarray,
        residual: np.ndarray | None,
        formats: list[np.ndarray] | None = None,
    ) -> "BoundConv":
        """A compiled call on five-axis views. The caller keeps them and this object alive."""
        weight, bias = self.parameters(route.options.dtype)
        taps = weight[:, :, *[None] * (3 - self.spec.rank)]
        bound = route.bind(input, taps, bias, out, formats or self.pack(route), residual)
        if self.scale is not None:
            bound.scale_weights(self.scale)
        return bound

    def run(self, input: np.ndarray, out: np.ndarray | None = None, residual: np.ndarray | None = None) -> np.ndarray:
        plan = self.plan(input.shape, input.strides, input.dtype)
        weight, bias = self.parameters(plan.dtype)
        if self.scale is not None:
            weight = self._scaled_weight
        return plan.run(input, weight, bias, out, self.pack, residual)

    @cached_property
    def _scaled_weight(self) -> np.ndarray:
        """For routes that do not pack, such as the FFT."""
        assert self.scale is not None
        lengths, groups = (1, -1) if self.spec.transposed else (-1, 1), self.spec.groups
        factors = self.scale.reshape(groups, *lengths, *[1] * self.spec.rank)
        return (self.weight.reshape(groups, -1, *self.weight.shape[1:]) * factors).reshape(self.weight.shape)

"""A convolution that owns its weights and packs them once."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastconv._conv.forward import convolve
from fastconv._conv.packed import PackedWeights
from fastconv._conv.plan import ConvPlan, checked_bias, plan_convolution
from fastconv._conv.routes import Route
from fastconv._conv.spec import ConvSpec
from fastconv._core.activation import ActivationArgument
from fastconv._core.arrays import FLOAT64, as_array, is_dask_array
from fastconv._core.geometry import LARGEST_ARGUMENT, Padding, Shape, Sizes, checked_shape, hashable, whole_number
from fastconv._core.runtime import get_num_threads

_MOST_SPARE_RATIO = 12  # of the older packed formats that are kept, to the weights


class Explanation(NamedTuple):
    """How a `Convolution` would run."""

    algorithm: str
    scratch_bytes: int  #: for each thread
    flops: int  #: of the direct sum, whatever the algorithm
    tasks: int  #: that the threads share
    detail: str
    cycles: int  #: that the cost model expects of one core


class Prepared(NamedTuple):
    """A `Convolution` planned for one input shape. Keep it for as long as compiled code uses its runner."""

    output_shape: Shape
    capsule: object
    kept: object


class Convolution:
    """A convolution of any rank whose weights are copied and packed once, for many calls.

    The arguments are those of `conv2d`, and the rank is that of `weight`. Later changes to `weight` or `bias` have no
    effect. Inputs may differ in size from call to call, and several threads may call at once.

    Parameters
    ----------
    transposed, output_padding
        Run `conv_transpose2d` or its like, with weights of shape (in, out / groups, *kernel).
    cached : bool
        Pass False if other work pushes the weights out of the CPU's caches between calls, as in a large network. The
        planner then prefers algorithms that read fewer bytes of weights.

    Examples
    --------
    >>> import numpy as np, fastconv as fc
    >>> conv = fc.Convolution(np.ones((8, 3, 3, 3), np.float32), padding="same", activation="relu")
    >>> conv(np.ones((3, 32, 32), np.float32)).shape
    (8, 32, 32)
    """

    def __init__(
        self,
        weight: ArrayLike,
        bias: ArrayLike | None = None,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        *,
        padding_mode: str = "zeros",
        activation: ActivationArgument = None,
        data_format: str = "channels_first",
        algorithm: str = "auto",
        precision: str = "full",
        transposed: bool = False,
        output_padding: Sizes = 0,
        cached: bool = True,
    ) -> None:
        weight = as_array(weight, "weight").copy()
        if not 3 <= weight.ndim <= 5:
            raise ValueError(f"weight must have two axes of channels and 1 to 3 of taps, got shape {weight.shape}")
        if transposed and padding_mode != "zeros":
            raise ValueError(f'padding_mode must be "zeros" in a transposed convolution, got {padding_mode!r}')
        if not transposed and np.any(output_padding):
            raise ValueError(f"output_padding={output_padding!r} needs transposed=True")
        self.rank = weight.ndim - 2
        spec = ConvSpec(
            self.rank, stride, padding, dilation, groups, data_format, algorithm, activation, bool(transposed),
            output_padding, padding_mode, precision, uncached=not cached,
        )  # fmt: skip
        # Planning for a huge input checks every argument now, and not at the first call.
        channels = len(weight) if transposed else weight.shape[1] * whole_number(groups, "groups", 1)
        size = [LARGEST_ARGUMENT] * self.rank
        shape = (*size, channels) if data_format == "channels_last" else (channels, *size)
        plan = plan_convolution(spec, shape, None, weight.dtype, weight.shape, weight.dtype)
        bias = None if bias is None else checked_bias(bias, plan.channels, FLOAT64).copy()
        spare_bytes = _MOST_SPARE_RATIO * weight.size * plan.dtype.itemsize + (1 << 16)
        self._weights = PackedWeights(hashable(spec), weight, bias, spare_bytes)

    def __repr__(self) -> str:
        weight = self._weights.weight
        return f"<Convolution with weights of shape {weight.shape} and dtype {weight.dtype}>"

    def _plan(self, input_shape: Shape, dtype: DTypeLike) -> ConvPlan:
        return self._weights.plan(checked_shape(input_shape, "input_shape"), None, np.dtype(dtype))

    def __call__(
        self, input: ArrayLike, out: np.ndarray | None = None, *, residual: ArrayLike | None = None
    ) -> np.ndarray:
        """Convolve `input`. A `residual` of the result's shape is added before the activation."""
        weights = self._weights
        if type(input) is not np.ndarray:
            if is_dask_array(input) and residual is None:
                spec = weights.spec._replace(reused=False, uncached=False)
                return convolve(spec, input, weights.weight, weights.bias, out)
            input = as_array(input, "input")
        if out is None and residual is None:
            return weights.replays.call(weights.run, (input,), {})
        return weights.run(input, out, None if residual is None else as_array(residual, "residual"))

    def bind(self, input: np.ndarray, out: np.ndarray, residual: np.ndarray | None = None) -> Callable[[], np.ndarray]:
        """Check and plan a call once, and return a function of no arguments that makes it on these very arrays."""
        for name, array in [("input", input), *[("residual", residual)] * (residual is not None)]:
            if not isinstance(array, np.ndarray) or hasattr(array, "mask"):
                raise TypeError(f"{name} must be a NumPy array without a mask, got {type(array).__name__}")
        plan = self._weights.direct_plan(input, out, residual)
        if plan is None:
            return lambda: self(input, out, residual=residual)
        route, view = plan.route(), plan.frame.view
        bound = self._weights.bind(route, view(input), view(out), None if residual is None else view(residual))
        kept = (out, input, residual, self)

        def run() -> np.ndarray:
            bound()
            return kept[0]  # which keeps all the arrays alive

        return run

    def prepare(self, input_shape: Shape, dtype: DTypeLike = np.float32) -> Prepared:
        """Plan for C-contiguous buffers of one shape and dtype, for compiled callers of ``fastconv.api``."""
        plan = self._plan(input_shape, dtype)
        if plan.dtype != dtype:
            raise TypeError(f"dtype must be the one that this convolution computes in, {plan.dtype}; got {dtype}")
        route = Route(plan.layer, plan.kind, plan.options, get_num_threads())
        if plan.options.algorithm == "fft" or not (route.kernels and route.writes_everything):
            raise ValueError(
                'compiled callers cannot use algorithm="fft", empty arrays, or outputs that no tap reaches'
            )
        # Only their strides are used, so their pages are never touched.
        input, out = (plan.frame.view(np.empty(shape, dtype)) for shape in (input_shape, plan.shape))
        bound = self._weights.bind(route, input, out, None)
        return Prepared(plan.shape, bound.capsule, (bound, self))

    def output_shape(self, input_shape: Shape) -> Shape:
        """The shape of the result for an input of this shape."""
        return self._plan(input_shape, self._weights.weight.dtype).shape

    def explain(self, input_shape: Shape, dtype: DTypeLike = np.float32) -> Explanation:
        """Say how an input of this shape and dtype would be convolved, without running anything."""
        plan = self._plan(input_shape, dtype)
        route = plan.route()
        tasks, scratch_bytes, detail = route.describe()
        return Explanation(
            route.algorithm, scratch_bytes, 2 * plan.layer.multiplications, tasks, detail, int(route.cycles)
        )

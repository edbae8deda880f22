"""A convolution that owns its weights and packs them once."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastconv._conv.call import ActivationArgument, Call, checked_bias, is_laid_out_like, plan_call
from fastconv._conv.forward import convolve
from fastconv._conv.routes import Route
from fastconv._core.arrays import FLOAT64, as_array, is_dask_array, is_native
from fastconv._core.geometry import LARGEST_ARGUMENT, Padding, Shape, Sizes, checked_shape, hashable, whole_number
from fastconv._core.pages import Arena
from fastconv._core.replay import Replays
from fastconv._core.runtime import get_num_threads

# Prepared weights beyond one route's are dropped, oldest first, above this many times the weights' size.
_MOST_PREPARED_RATIO = 12
_MADE_AGAIN = ("_converted", "_prepared", "_in_use", "_replays")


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

    _copies = True
    _finite = False  # the weights are known to be, so that inputs of zero may be skipped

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
        transposed: bool = False,
        output_padding: Sizes = 0,
        cached: bool = True,
    ) -> None:
        self._weight = as_array(weight, "weight").copy() if self._copies else as_array(weight, "weight")
        if not 3 <= self._weight.ndim <= 5:
            raise ValueError(
                f"weight must have two axes of channels and 1 to 3 of taps, got shape {self._weight.shape}"
            )
        if transposed and padding_mode != "zeros":
            raise ValueError(f'padding_mode must be "zeros" in a transposed convolution, got {padding_mode!r}')
        if not transposed and np.any(output_padding):
            raise ValueError(f"output_padding={output_padding!r} needs transposed=True")
        self.rank = self._weight.ndim - 2
        extra = (output_padding,) if transposed else None
        arguments = (stride, padding, extra, dilation, groups, padding_mode, activation, data_format, algorithm)
        self._arguments, self._cold = tuple(map(hashable, arguments)), not cached
        self._forget()
        # Planning for a huge input checks every argument now, and not at the first call.
        channels = len(self._weight) if transposed else self._weight.shape[1] * whole_number(groups, "groups", 1)
        size = [LARGEST_ARGUMENT] * self.rank
        shape = (*size, channels) if data_format == "channels_last" else (channels, *size)
        outputs = self._plan(shape, None, self._weight.dtype).channels
        self._bias = None if bias is None else checked_bias(bias, outputs, FLOAT64).copy()

    def __repr__(self) -> str:
        return f"<Convolution with weights of shape {self._weight.shape} and dtype {self._weight.dtype}>"

    def _forget(self) -> None:
        self._converted: dict[np.dtype, tuple[np.ndarray, np.ndarray | None]] = {}
        self._prepared: dict[tuple[Any, ...], np.ndarray] = {}
        # Those that were dropped too, for as long as bound calls keep them.
        self._in_use: weakref.WeakValueDictionary[tuple[Any, ...], np.ndarray] = weakref.WeakValueDictionary()
        self._replays = Replays(get_num_threads)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _MADE_AGAIN}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._forget()

    def _plan(self, shape: Shape, strides: Shape | None, dtype: np.dtype) -> Call:
        weight = self._weight
        return plan_call(
            self.rank,
            shape,
            strides,
            dtype,
            weight.shape,
            weight.dtype,
            *self._arguments,
            True,
            self._cold,
            self._finite,
        )

    def _parameters(self, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray | None]:
        if dtype not in self._converted:
            bias = None if self._bias is None else self._bias.astype(dtype)
            # Bound kernels point at these, so another thread's must not be replaced.
            self._converted.setdefault(dtype, (self._weight.astype(dtype, copy=False), bias))
        return self._converted[dtype]

    def _prepare(self, route: Route, arena: Arena | None = None) -> list[np.ndarray]:
        found = [self._in_use.get(name) for name in route.weight_formats]
        if not any(prepared is None for prepared in found):
            return found  # type: ignore[return-value]
        weight = self._parameters(route.options.dtype)[0][:, :, *[None] * (3 - self.rank)]
        fresh = [(arena or Arena()).empty(step.kernel.prepared_size(), weight.dtype) for step in route.steps]
        for step, prepared in zip(route.steps, fresh, strict=True):
            step.kernel.prepare(weight, prepared, step.threads)
        self._in_use.update(zip(route.weight_formats, fresh, strict=True))
        # Other threads may be here too, so this dictionary is replaced and never changed.
        older = list(self._prepared.items())
        while sum(prepared.nbytes for _, prepared in older) > _MOST_PREPARED_RATIO * weight.nbytes + (1 << 16):
            del older[0]
            self._replays.clear()
        self._prepared = dict([*older, *zip(route.weight_formats, fresh, strict=True)])
        return fresh

    def __call__(
        self, input: ArrayLike, out: np.ndarray | None = None, *, residual: ArrayLike | None = None
    ) -> np.ndarray:
        """Convolve `input`. A `residual` of the result's shape is added before the activation."""
        is_plain = out is None and residual is None
        if is_plain and (result := self._replays.repeat((input,), ())) is not None:
            return result
        if type(input) is not np.ndarray:
            if is_dask_array(input) and residual is None:
                return convolve(self.rank, input, self._weight, self._bias, out, *self._arguments)
            input = as_array(input, "input")
        call = self._plan(input.shape, input.strides, input.dtype)
        weight, bias = self._parameters(call.dtype)
        residual = None if residual is None else as_array(residual, "residual")
        result, step = call.run(input, weight, bias, out, self._prepare, residual)
        if is_plain:
            self._replays.record((input,), (), result, [step], call.route().is_brief, (weight, bias))
        return result

    def bind(self, input: np.ndarray, out: np.ndarray, residual: np.ndarray | None = None) -> Callable[[], np.ndarray]:
        """Check and plan a call once, and return a function of no arguments that makes it on these very arrays."""
        for name, array in [("input", input), *[("residual", residual)] * (residual is not None)]:
            if not isinstance(array, np.ndarray) or hasattr(array, "mask"):
                raise TypeError(f"{name} must be a NumPy array without a mask, got {type(array).__name__}")
        call = self._direct_call(input, out, residual)
        if call is None:
            return lambda: self(input, out, residual=residual)
        route, view = call.route(), call.frame.view
        bound = self._bind(route, view(input), view(out), None if residual is None else view(residual))
        kept = (out, input, residual, self)

        def run() -> np.ndarray:
            bound()
            return kept[0]  # which keeps all the arrays alive

        return run

    def _direct_call(self, input: np.ndarray, out: np.ndarray, residual: np.ndarray | None) -> Call | None:
        """The plan for these arrays, if compiled kernels can do all the work on them as they are."""
        # The output's memory order matters more to the plan than the input's.
        strides = None if isinstance(out, np.ndarray) and out.flags.c_contiguous else input.strides
        call = self._plan(input.shape, strides, input.dtype)
        route = call.route()
        fits = (
            call.frame.destination(out, call.shape, call.dtype, input, residual) is out
            and is_native(input, call.dtype)
            and (residual is None or is_laid_out_like(residual, out))
        )
        return call if fits and route.steps and route.writes_everything else None

    def _bind(
        self, route: Route, input: np.ndarray, out: np.ndarray, residual: np.ndarray | None, arena: Arena | None = None
    ) -> Any:
        """The arrays are five-axis views."""
        weight, bias = self._parameters(route.options.dtype)
        return route.bind(
            input, weight[:, :, *[None] * (3 - self.rank)], bias, out, self._prepare(route, arena), residual
        )

    def prepare(self, input_shape: Shape, dtype: DTypeLike = np.float32) -> Prepared:
        """Plan for C-contiguous buffers of one shape and dtype, for compiled callers of ``fastconv.api``."""
        call = self._plan(checked_shape(input_shape, "input_shape"), None, np.dtype(dtype))
        if call.dtype != dtype:
            raise TypeError(f"dtype must be the one that this convolution computes in, {call.dtype}; got {dtype}")
        route = Route(call.layer, call.kind, call.options, get_num_threads())
        if call.options.algorithm == "fft" or not (route.steps and route.writes_everything):
            raise ValueError(
                'compiled callers cannot use algorithm="fft", empty arrays, or outputs that no tap reaches'
            )
        # Only their strides are used, so their pages are never touched.
        input, out = (call.frame.view(np.empty(shape, dtype)) for shape in (input_shape, call.shape))
        bound = self._bind(route, input, out, None)
        return Prepared(call.shape, bound.capsule, (bound, self))

    def output_shape(self, input_shape: Shape) -> Shape:
        """The shape of the result for an input of this shape."""
        return self._plan(checked_shape(input_shape, "input_shape"), None, self._weight.dtype).shape

    def explain(self, input_shape: Shape, dtype: DTypeLike = np.float32) -> Explanation:
        """Say how an input of this shape and dtype would be convolved, without running anything."""
        call = self._plan(checked_shape(input_shape, "input_shape"), None, np.dtype(dtype))
        route = call.route()
        tasks, scratch_bytes, detail = route.describe()
        return Explanation(
            route.algorithm, scratch_bytes, 2 * call.layer.multiplications, tasks, detail, int(route.cycles)
        )

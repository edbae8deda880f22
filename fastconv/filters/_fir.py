"""The FIR filters of `fastconv.signal`."""

import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import ArrayLike

from fastconv._core.arrays import FLOAT32, FLOAT64, as_array, empty
from fastconv._core.borders import CONSTANT, EDGE, REFLECT, WRAP
from fastconv._core.geometry import divide_up
from fastconv._core.handover import hand_over
from fastconv._core.replay import SETTING, constant, note
from fastconv._core.runtime import replayed, replayed_with
from fastconv._core.shared import SCIPY
from fastconv.filters import _engine
from fastconv.filters._extension import MODES, Extension
from fastconv.filters._fir_design import low_pass, polynomial_fit
from fastconv.filters._polyphase import Fir, as_signals, filtered
from fastconv.filters._window import Rules, Window

_BACKGROUNDS: dict[str, Any] = {"mean": np.mean, "median": np.median, "minimum": np.min, "maximum": np.max}
_PAD_TYPES = {"odd": "antireflect", "even": "reflect", "constant": "edge", None: "edge"}
_SAVGOL_BORDERS = {"mirror": REFLECT, "constant": CONSTANT, "nearest": EDGE, "wrap": WRAP, "interp": CONSTANT}
_COMPILED_TYPES = "fdFD"


def _signal(x: ArrayLike, axis: int) -> tuple[np.ndarray, int]:
    x = as_array(x, "x")
    if not x.ndim:
        raise ValueError("x must be at least 1-D")
    return x, normalize_axis_index(axis, x.ndim)


def _coefficients(values: ArrayLike, name: str) -> np.ndarray:
    array = as_array(values, name)
    if array.ndim > 1 or not array.size:
        raise ValueError(f"Parameter {name} is not a non-empty 1d array, since {name}.shape={array.shape}!")
    return array if array.ndim else array[None]


def _left_to_scipy(a: np.ndarray, x: np.ndarray, axis: int, dtype: np.dtype) -> str:
    """What keeps a filter with this denominator from running here, if anything."""
    if len(a) > 1:
        return "an IIR filter"
    if dtype.char not in _COMPILED_TYPES:
        return f"dtype {dtype}"
    return "an empty signal" if not x.shape[axis] else "" if a[0] else "a denominator of zero"


def _as_taps(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """In the result's precision. Real taps stay real, which halves the work on complex data."""
    return values.astype(dtype if values.dtype.kind == "c" else dtype.char.lower(), copy=False)


def _extension(mode: str, cval: Any, dtype: np.dtype) -> Extension:
    if mode not in MODES:
        raise ValueError(f"Unknown mode: {mode!r}; choose from {', '.join(MODES)}")
    return Extension(mode, complex(cval) if dtype.kind == "c" else float(cval))


@replayed_with(h=SETTING)
def upfirdn(
    h: ArrayLike, x: ArrayLike, up: int = 1, down: int = 1, axis: int = -1, mode: str = "constant", cval: complex = 0
) -> np.ndarray:
    """Upsample by inserting zeros, apply an FIR filter, and keep every `down`-th output.

    Parameters
    ----------
    h : array_like
        The filter's taps.
    x : array_like
    up, down : int
    axis : int
    mode : {"constant", "edge", "wrap", "symmetric", "reflect", "antisymmetric", "antireflect", "smooth", "line"}
        What lies beyond the ends of `x`. The first five are those of `np.pad`, and the next two also flip the values,
        about zero and about the end's value. The last two follow the slope at the end, and that from end to end.
    cval : scalar
        The value there if `mode` is "constant".

    Examples
    --------
    >>> upfirdn([0.5, 1, 0.5], [2, 4, 8], up=2)
    array([1., 2., 3., 4., 6., 8., 4.])
    """
    (x, axis), h, up, down = _signal(x, axis), as_array(h, "h"), int(up), int(down)
    if h.ndim != 1 or not h.size:
        raise ValueError(f"h must be 1-D with non-zero length, got shape {h.shape}")
    if up < 1 or down < 1:
        raise ValueError(f"Both up and down must be >= 1, got {up} and {down}")
    dtype = np.result_type(h, x, FLOAT32)
    if dtype.char not in _COMPILED_TYPES or not x.shape[axis]:
        return hand_over("signal.upfirdn", f"{x.size} elements of {dtype}", h, x, up, down, axis, mode, cval)
    count, common = divide_up((x.shape[axis] - 1) * up + len(h), down), math.gcd(up, down)
    fir = Fir(_as_taps(h[::common], dtype), up // common, down // common)
    return filtered(fir, x, axis, count, dtype, _extension(mode.lower(), cval, dtype))


@replayed_with(window=SETTING)
def resample_poly(
    x: ArrayLike,
    up: int,
    down: int,
    axis: int = 0,
    window: Any = ("kaiser", 5.0),
    padtype: str = "constant",
    cval: complex | None = None,
) -> np.ndarray:
    """Change the sample rate by the factor ``up / down``, through a low-pass filter without delay.

    Parameters
    ----------
    x : array_like
    up, down : int
    axis : int
    window : str, tuple, list or ndarray
        The window to design the filter with, or the filter's taps. SciPy makes all but Kaiser's and Hamming's.
    padtype : str
        What lies beyond the ends of `x`: a `mode` of `upfirdn`, or the signal's "mean", "median", "minimum" or
        "maximum".
    cval : scalar, optional
        The value there if `padtype` is "constant"; by default 0.

    Examples
    --------
    >>> resample_poly(np.zeros((44_100, 2)), 48_000, 44_100).shape
    (48000, 2)
    """
    x, axis = _signal(x, axis)
    for name, factor in (("up", up), ("down", down)):
        if factor != int(factor) or factor < 1:
            raise ValueError(f"{name} must be an integer: up and down must be >= 1, got {factor}")
    if cval is not None and padtype != "constant":
        raise ValueError(f"cval has no effect when padtype is {padtype!r}")
    common = math.gcd(int(up), int(down))
    up, down = int(up) // common, int(down) // common
    if up == down == 1:
        return x.copy("K")
    if padtype not in MODES and padtype not in _BACKGROUNDS:
        raise ValueError(f"padtype must be one of {', '.join([*_BACKGROUNDS, *MODES])}, got {padtype!r}")
    if isinstance(window, list) or (hasattr(window, "__array__") and not isinstance(window, np.generic)):
        taps = as_array(window, "window")
        if taps.ndim != 1 or not taps.size:
            raise ValueError(f"window must be 1-D with non-zero length, got shape {taps.shape}")
    else:
        taps = low_pass(20 * max(up, down) + 1, max(up, down), window)
        taps = taps.astype(x.real.dtype, copy=False) if x.dtype.kind in "fc" else taps
    dtype = np.result_type(taps, x, FLOAT32)
    if dtype.char not in _COMPILED_TYPES or not x.shape[axis]:
        case = f"{x.size} elements of {dtype}"
        return hand_over("signal.resample_poly", case, x, up, down, axis, window, padtype, cval)
    count, background = divide_up(x.shape[axis] * up, down), None
    if padtype in _BACKGROUNDS:
        note(None)
        background = _BACKGROUNDS[padtype](x, axis=axis, keepdims=True)
        dtype = np.result_type(dtype, background)
        x, padtype = np.subtract(x, background, dtype=dtype), "constant"
    fir = Fir(_as_taps(taps, dtype) * up, up, down, (len(taps) - 1) // 2)
    out = filtered(fir, x, axis, count, dtype, _extension(padtype, 0 if cval is None else cval, dtype))
    if background is not None:
        out += background
    return out


@replayed
def decimate(
    x: ArrayLike, q: int, n: int | None = None, ftype: Any = "iir", axis: int = -1, zero_phase: bool = True
) -> np.ndarray:
    """Keep every `q`-th element, after a low-pass filter.

    Parameters
    ----------
    x : array_like
    q : int
    n : int, optional
        The filter's order; for "fir" by default ``20 * q``.
    ftype : {"iir", "fir"} or dlti
        "fir" and a system without poles run here. IIR filters, and so the default, go to SciPy.
    axis : int
    zero_phase : bool
        Whether the filter's delay is taken out.

    Examples
    --------
    >>> decimate(np.ones(400), 4, ftype="fir")[50].round(9)
    np.float64(1.0)
    """
    is_system = getattr(ftype, "dt", None) is not None
    if not is_system and ftype not in ("fir", "iir"):
        raise ValueError(f"invalid ftype {ftype!r}; choose 'fir', 'iir' or a dlti")
    if (len(ftype.poles) or q == 1) if is_system else ftype == "iir":
        return hand_over("signal.decimate", "an IIR filter, which is its default,", x, q, n, ftype, axis, zero_phase)
    (x, axis), q = _signal(x, axis), operator.index(q)
    order = 20 * q if n is None else operator.index(n)
    if q < 2 or order < 0:
        raise ValueError(f"q must be at least 2 and n at least 0, got {q} and {order}")
    if is_system:
        system = ftype.to_tf()
        taps = system.num / system.den
    else:
        taps = low_pass(order + 1, q, "hamming")
        taps = _as_taps(taps, x.dtype) if x.dtype.char in "fF" else taps
    dtype = np.result_type(taps, x, FLOAT32)
    if dtype.char not in _COMPILED_TYPES:
        return hand_over("signal.decimate", f"dtype {dtype}", x, q, n, ftype, axis, zero_phase)
    fir = Fir(_as_taps(taps, dtype), 1, q, (len(taps) - 1) // 2 if zero_phase else 0)
    return filtered(fir, x, axis, divide_up(x.shape[axis], q), dtype)


@replayed_with(b=SETTING, a=SETTING)
def lfilter(b: ArrayLike, a: ArrayLike, x: ArrayLike, axis: int = -1, zi: ArrayLike | None = None) -> Any:
    """Apply a causal filter along one axis.

    Parameters
    ----------
    b, a : array_like
        The numerator and the denominator. With more than one element in `a`, the filter is IIR and goes to SciPy.
    x : array_like
    axis : int
    zi : array_like, optional
        The state that an earlier call returned, or zeros. It has ``len(b) - 1`` elements along `axis`.

    Returns
    -------
    ndarray, or a tuple of two
        The output and, if `zi` was given, the state to go on from.

    Examples
    --------
    >>> lfilter([0.5, 0.5], 1, [2, 4, 8], zi=[0])
    (array([1., 3., 6.]), array([4.]))
    """
    b, a, (x, axis) = _coefficients(b, "b"), _coefficients(a, "a"), _signal(x, axis)
    states = [] if zi is None else [as_array(zi, "zi")]
    dtype = np.result_type(b, a, x, *states)
    if case := _left_to_scipy(a, x, axis, dtype):
        return hand_over("signal.lfilter", case, b, a, x, axis, zi)
    taps, length = _as_taps(b, dtype) / _as_taps(a, dtype), x.shape[axis]
    if zi is None:
        return filtered(Fir(taps[:length]), x, axis, length, dtype)
    (state,), delays = states, len(b) - 1
    shape = (*x.shape[:axis], delays, *x.shape[axis + 1 :])
    if state.ndim != x.ndim:
        raise ValueError(f"Dimensions of parameters x and zi must match, but x.ndim={x.ndim}, zi.ndim={state.ndim}!")
    if state.shape[axis] != delays or any(own not in (1, size) for own, size in zip(state.shape, shape, strict=True)):
        raise ValueError(f"Unexpected shape for parameter zi: expected {shape}, found {state.shape}.")
    # The state is added in NumPy, but this much can be replayed.
    full, leading = upfirdn(taps, x, 1, 1, axis).astype(dtype, copy=False), (slice(None),) * axis
    full[*leading, :delays] += state
    return full[*leading, :length], full[*leading, length:].copy()


@replayed_with(b=SETTING, a=SETTING)
def filtfilt(
    b: ArrayLike,
    a: ArrayLike,
    x: ArrayLike,
    axis: int = -1,
    padtype: str | None = "odd",
    padlen: int | None = None,
    method: str = "pad",
    irlen: int | None = None,
) -> np.ndarray:
    """Apply a filter forwards and then backwards, which leaves no delay.

    Parameters
    ----------
    b, a, x, axis
        See `lfilter`.
    padtype : {"odd", "even", "constant", None}
        What lies beyond the ends of `x`: its image turned about the end, its mirror image, or the end's value.
    padlen : int, optional
        How far that goes; by default ``3 * len(b)``. `x` must be longer.
    method : {"pad", "gust"}
        "gust" goes to SciPy, with `irlen`.
    irlen : int, optional

    Examples
    --------
    >>> filtfilt([0.5, 0.5], 1, [0, 0, 0, 4, 0, 0, 0])
    array([0., 0., 1., 2., 1., 0., 0.])
    """
    b, a, (x, axis) = _coefficients(b, "b"), _coefficients(a, "a"), _signal(x, axis)
    if method not in ("pad", "gust"):
        raise ValueError(f"method must be 'pad' or 'gust'. Got {method!r}")
    dtype = np.result_type(b, a)
    dtype = np.result_type(FLOAT64 if dtype.kind in "biu" else dtype, x)
    if case := "method='gust'" if method == "gust" else _left_to_scipy(a, x, axis, dtype):
        return hand_over("signal.filtfilt", case, b, a, x, axis, padtype, padlen, method, irlen)
    if padtype not in _PAD_TYPES:
        raise ValueError(f"Unknown value {padtype!r} given to padtype; choose 'even', 'odd', 'constant' or None")
    margin = 0 if padtype is None else 3 * len(b) if padlen is None else max(operator.index(padlen), 0)
    length, delays, extension = x.shape[axis], len(b) - 1, Extension(_PAD_TYPES[padtype])
    if length <= margin:
        raise ValueError(f"The length of the input vector x must be greater than padlen, which is {margin}.")
    wide = np.promote_types(dtype, FLOAT64)
    taps = _as_taps(b, wide) / _as_taps(a, wide)
    if margin >= delays:
        # No output sees past the padding, so the two passes are one filter.
        both = constant(filtered, Fir(taps), taps[::-1], 0, len(b) + delays, taps.dtype)
        return filtered(Fir(_as_taps(both, dtype), shift=delays), x, axis, length, dtype, extension)
    note(None)
    # Each pass starts as if the first element that it meets had always been there.
    taps, steady = _as_taps(taps, dtype), Extension("edge")
    padded = extension.read(as_signals(x, axis), -margin, length + margin, dtype)
    forward = filtered(Fir(taps, shift=margin), padded, 1, length + margin, dtype, steady)
    return filtered(Fir(taps[::-1], shift=delays), forward, 1, length, dtype, steady).reshape(x.shape)


@replayed
def savgol_filter(
    x: ArrayLike,
    window_length: int,
    polyorder: int,
    deriv: int = 0,
    delta: float = 1.0,
    axis: int = -1,
    mode: str = "interp",
    cval: float = 0.0,
) -> np.ndarray:
    """Smooth or differentiate by fitting a polynomial to each window: a Savitzky-Golay filter.

    Parameters
    ----------
    x : array_like
        Any dtype but float32 gives float64.
    window_length, polyorder : int
    deriv : int
        Which derivative of the polynomial to give.
    delta : float
        The spacing of the elements, for derivatives.
    axis : int
    mode : {"interp", "mirror", "constant", "nearest", "wrap"}
        "interp" takes the outputs near an end from the last whole window. The others are those of `fastconv.ndimage`.
    cval : scalar

    Examples
    --------
    >>> savgol_filter([1, 4, 9, 16, 25, 36], 5, 2, deriv=1).round(9)
    array([ 2.,  4.,  6.,  8., 10., 12.])
    """
    x, axis = _signal(x, axis)
    if mode not in _SAVGOL_BORDERS:
        raise ValueError(f"mode must be 'mirror', 'constant', 'nearest' 'wrap' or 'interp'. Got {mode!r}")
    taps, order, derivative = map(operator.index, (window_length, polyorder, deriv))
    if not 0 <= order < taps:
        raise ValueError(f"polyorder must be less than window_length. Got {order} and {taps}; neither may be negative")
    if derivative < 0:
        raise ValueError(f"deriv must not be negative, got {derivative}")
    length, half = x.shape[axis], taps // 2
    if mode == "interp" and taps > length:
        raise ValueError(
            f"If mode is 'interp', window_length must be less than or equal to the size of x. Got {taps} and {length}"
        )
    if x.dtype.kind not in "biuf" or x.itemsize > 8:
        x = x.astype(FLOAT64)
    fit = polynomial_fit(taps, order, derivative, float(delta))
    out = empty(x.shape, FLOAT32 if x.dtype == FLOAT32 else FLOAT64)
    if not out.size:
        return out
    window = Window((axis,), ((taps - 1) // 2,), _SAVGOL_BORDERS[mode], method=SCIPY)
    _engine.correlate(x, fit.centre, out, window, Rules(float(cval)))
    if mode == "interp":
        note(None)
        signals, target = x.swapaxes(axis, -1), out.swapaxes(axis, -1)
        ends = (slice(taps), slice(half)), (slice(length - taps, None), slice(taps - half, None))
        with np.errstate(all="ignore"):
            for inside, kept in ends:
                coefficients = signals[..., inside] @ fit.to_coefficients.T
                target[..., inside][..., kept] = coefficients @ fit.to_values[kept].T
    return out

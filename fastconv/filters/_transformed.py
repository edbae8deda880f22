"""Filters on the FFT: real and complex data, exact integers, and kernels that hold a NaN or a fill value."""

import itertools
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastconv import _fft
from fastconv._core.arrays import FLOAT32, FLOAT64
from fastconv._core.borders import BORDERS, Margins
from fastconv._core.geometry import Shape
from fastconv._core.replay import note
from fastconv._core.runtime import per_instruction_set
from fastconv._core.shared import FASTEST, KEEP, NO_GUARD, OUTLIERS, PLAIN, REPLACE, WIDE
from fastconv._fft import FftProblem, Output, Spectra
from fastconv.filters._numbers import (
    EXACT_IN_FLOAT32,
    EXACT_IN_FLOAT64,
    DoesNotFitError,
    Whole,
    is_common,
    is_whole_fill,
    is_writable,
    measure,
    store,
    working_dtype,
)
from fastconv.filters._window import Rules, Window

_OUTLIER_RATIO = 250
_SAMPLED_WEIGHTS = 256
_FEWEST_CYCLES_PER_OUTPUT = 2


class _Plan(NamedTuple):
    order: Shape  # the axes as ``(*looped, samples, groups, parts, *filtered)``, after three more were added at the end
    looped: Shape  # the sizes of those axes
    problem: FftProblem
    cycles: float


@per_instruction_set
def _plan(shapes: tuple[Shape, ...], parts: Shape, window: Window, has_zero_fill: bool, dtype: np.dtype) -> _Plan:
    """`shapes` are those of the input, the weights and the output. `parts` counts those of the first and the last."""
    input, weights, out = ((*shape, 1, 1) for shape in shapes)
    rank = len(shapes[0])
    others = sorted(set(range(rank)) - set(window.axes), key=out.__getitem__)
    # The longest axis that shares a kernel counts the samples, and the longest that does not the groups.
    samples = [rank, *(axis for axis in others if weights[axis] == 1)][-1]
    groups = [rank + 1, *(axis for axis in others if weights[axis] > 1)][-1]
    looped = [axis for axis in (*others, rank, rank + 1) if axis not in (samples, groups)]
    size, taps, out_size = (tuple(shape[axis] for axis in window.axes) for shape in shapes)
    padding = Margins(window.before, BORDERS[window.border], not has_zero_fill)
    input, weights = (out[samples], out[groups], parts[0], *size), (out[groups], parts[1], parts[0], *taps)
    problem, counts = _fft.problem_for(input, weights, out_size, padding, dtype), tuple(out[axis] for axis in looped)
    order = *looped, samples, groups, rank + 2, *window.axes
    return _Plan(order, counts, problem, _fft.best_tile(problem).cycles * math.prod(counts))


class Transformed:
    """A correlation with weights of the input's rank. Along the axes that are not filtered, either may have size 1."""

    def __init__(self, input: np.ndarray, weights: np.ndarray, out: np.ndarray, window: Window, fill: float) -> None:
        self.input, self.weights, self.out, self.window = input, weights, out, window
        self.padding = Margins(window.before, BORDERS[window.border], fill)
        self.parts = 1 + (input.dtype.kind == "c"), 1 + (out.dtype.kind == "c")

    def plan(self, dtype: np.dtype) -> _Plan:
        shapes = self.input.shape, self.weights.shape, self.out.shape
        return _plan(shapes, self.parts, self.window, not self.padding.fill, dtype)

    def cycles(self, dtype: np.dtype) -> float:
        return self.plan(dtype).cycles

    @property
    def taps(self) -> int:
        return math.prod(self.weights.shape[axis] for axis in self.window.axes)

    def _pieces(self, plan: _Plan) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Views for the FFT, to which the real and the imaginary part are two channels."""
        arrays = [
            array[..., None, None, None].view(array.real.dtype).transpose(plan.order)
            for array in (self.input, self.weights, self.out)
        ]
        for index in itertools.product(*map(range, plan.looped)):
            input, weight, out = (array[tuple(map(operator.mod, index, array.shape))] for array in arrays)
            weight = weight[0, :, :, None]
            if self.parts[0] == 2:
                real, imaginary = weight[:, :1], weight[:, 1:]
                weight = np.concatenate([weight, np.concatenate([-imaginary, real], axis=1)], axis=2)
            yield input, weight, out

    def run(self, dtype: np.dtype, guard: int, output: Output, unit: float = 1) -> bool:
        """Complex inputs need complex weights. Returns False for weights that are not finite and meet a border."""
        plan, may_swap = self.plan(dtype), self.window.skips_border and guard and output == Output()
        problem = plan.problem
        for input, weight, out in self._pieces(plan):
            spectra = Spectra(problem, weight, guard, unit=unit)
            ceiling = self._ceiling(spectra, weight) if may_swap else math.inf
            if ceiling < math.inf:
                self._run_in_two(problem, input, weight, out, ceiling)
                continue
            if not spectra.is_finite:
                return False
            window = weight[0, 0, 0] != 0 if self.window.skips_zeros else None
            if not spectra.correlate(input, out, self.padding, window, window, output).fits:
                raise DoesNotFitError
        return True

    @staticmethod
    def _ceiling(spectra: Spectra, weight: np.ndarray) -> float:
        """The size above which weights are outliers or not finite, or infinity if none are."""
        if spectra.near_largest < 0.9 * weight.size and weight.size >= _SAMPLED_WEIGHTS:
            sample = np.abs(weight.flat[:: weight.size // _SAMPLED_WEIGHTS] * 1.0)
            small = sample[(sample < spectra.largest / _OUTLIER_RATIO) & (sample > 0)]
            if len(small) >= 16 and small.max() < spectra.largest / (8 * _OUTLIER_RATIO):
                return 8 * float(small.max())
        return math.inf if spectra.is_finite else spectra.largest

    def _run_in_two(
        self, problem: FftProblem, input: np.ndarray, weight: np.ndarray, out: np.ndarray, ceiling: float
    ) -> None:
        """With a zero border the arrays may change places, so that the guard keeps extreme weights local too."""
        is_extreme, axes = ~(np.abs(weight) <= ceiling), tuple(range(3, input.ndim))
        # An infinite weight keeps its sign, since a zero would make NaN of an infinite input.
        stand_ins = np.where(np.isinf(weight), np.copysign(ceiling or 2.0**-100, weight), 0)
        tame = np.where(is_extreme, stand_ins, weight)
        Spectra(problem, tame, OUTLIERS).correlate(input, out, self.padding)
        extremes = np.flip(np.where(is_extreme, weight, 0), axes).swapaxes(0, 1)
        sizes = zip(input.shape[3:], weight.shape[3:], self.padding.before, strict=True)
        padding = Margins([size - taps + before for size, taps, before in sizes])
        input = np.broadcast_to(input, (*out.shape[:2], *input.shape[2:]))
        kernels = np.flip(np.nan_to_num(input, nan=0, posinf=1, neginf=-1), axes).swapaxes(0, 1)
        sums = np.empty(out.shape, problem.dtype)
        swapped = _fft.problem_for(extremes.shape, kernels.shape, out.shape[3:], padding, problem.dtype)
        Spectra(swapped, kernels, OUTLIERS).correlate(extremes, sums.transpose(2, 1, 0, *axes), padding)
        with np.errstate(all="ignore"):
            out += sums

    def _room(self, dtype: np.dtype, size: Whole) -> float:
        """The largest 2-norm of whole weights for which rounding gives the exact sums with an input of this size."""
        problem = self.plan(dtype).problem
        tile, fill = _fft.best_tile(problem).size, abs(self.padding.fill)
        norm = max(size.largest, fill) * math.sqrt(tile)
        if self.padding.mode == "constant" and not fill:
            norm = min(norm, math.sqrt(size.squares))
        return 0.49 / (_fft.rounding_error(problem) * max(norm, 1))

    def exact_dtype(self, size: Whole, weights: Whole) -> np.dtype | None:
        """The cheapest precision in which one transform gives exact sums, if there is one."""
        norm = self._kernel_norm(weights)
        return next((dtype for dtype in (FLOAT32, FLOAT64) if norm < self._room(dtype, size)), None)

    def _kernel_norm(self, weights: Whole) -> float:
        return min(math.sqrt(weights.squares), weights.largest * math.sqrt(self.taps))

    def limbs(self, size: Whole, weights: Whole) -> tuple[int, int]:
        """Into how few limbs the input and the weights must be cut, for transforms in float64 to be exact."""
        choices = []
        for count in range(1, int(size.largest).bit_length() + 2):
            largest = size.largest if count == 1 else 2.0 ** (_limb_bits(size, count) - 1)
            limb = size if count == 1 else Whole(largest, math.inf, largest**2 * self.input.size, 1)
            room = self._room(FLOAT64, limb)
            bits = math.floor(math.log2(room / math.sqrt(self.taps))) + 1
            if self._kernel_norm(weights) < room:
                choices.append((count, 1))
            elif bits > 1:
                choices.append((count, -(-(int(weights.largest).bit_length() + 2) // bits)))
            if choices and count >= min(map(math.prod, choices)):
                break
        return min(choices, key=math.prod)

    def run_in_limbs(self, size: Whole, weights: Whole, bound: float, rules: Rules) -> None:
        """Exactly, for sums of at most `bound`. The fill value must be 0."""
        counts = self.limbs(size, weights)
        # Each term is exact in float64, so a sum of two is rounded only once.
        is_direct = self.out.dtype == FLOAT64 and (8 * bound < EXACT_IN_FLOAT64 or math.prod(counts) <= 2)
        sums = self.out if is_direct else np.empty(self.out.shape)
        total = None if is_direct else np.zeros(self.out.shape, np.int64 if bound < 2**62 else object)
        pairs = itertools.product(_limbs(self.input, size, counts[0]), _limbs(self.weights, weights, counts[1]))
        for index, ((input, shift), (kernel, kernel_shift)) in enumerate(pairs):
            output = Output(True, 2.0 ** (shift + kernel_shift), index > 0, KEEP) if is_direct else Output(True)
            Transformed(input, kernel, sums, self.window, 0).run(FLOAT64, NO_GUARD, output)
            if total is not None:
                # In int64 a term may wrap around, and the total is still right.
                total += sums.astype(np.int64).astype(total.dtype, copy=False) << (shift + kernel_shift)
        if total is not None:
            store(total, self.out, rules)


def _limb_bits(size: Whole, count: int) -> int:
    return -(-(int(size.largest).bit_length() + 2) // count)


def _limbs(array: np.ndarray, size: Whole, count: int) -> Iterator[tuple[np.ndarray, int]]:
    """Signed digits, each of at most half the base in size, with their shifts."""
    bits = _limb_bits(size, count)
    if count > 1 and size.largest < 2**62:
        array = array.astype(np.int32 if size.largest < 2**30 else np.int64)
    elif count > 1:
        array = np.vectorize(int, [object])(array)
    for index in range(count - 1):
        higher = (array + (1 << (bits - 1))) >> bits
        digit = array - (higher << bits)
        yield digit.astype(np.int64) if digit.dtype.kind == "O" else digit, index * bits
        array = higher
    yield array.astype(np.int64) if array.dtype.kind == "O" else array, (count - 1) * bits


def correlate_if_faster(
    input: np.ndarray, weights: np.ndarray, out: np.ndarray, window: Window, rules: Rules, cycles: float
) -> bool:
    """Use the FFT if that takes fewer `cycles`, and the method allows it. The weights have the input's rank."""
    if not may_transform(out, window, rules, cycles) or not all(
        is_common(array.real.dtype) for array in (input, weights)
    ):
        return False
    job = Transformed(input, weights, out, window, rules.fill)
    working = working_dtype(input.real.dtype, out.real.dtype, rules.rounding, window.method)
    if not is_writable(out.real) or job.cycles(working if input.dtype.kind in "fc" else FLOAT32) >= cycles:
        return False
    note(None)
    whole = measure(weights) if is_whole_fill(rules.fill) else None
    size = measure(input, is_rough=True) if whole else None
    is_float = input.dtype.kind in "fc"
    # Other data that happens to be whole, as every huge float is, gets exact sums only where they cost nothing.
    has_integer_weights = whole is not None and (weights.dtype.kind != "f" or whole.largest <= EXACT_IN_FLOAT64)
    must_be_exact = window.method != FASTEST or (has_integer_weights and not is_float and rules.divisor == 1)
    if whole and size and _correlate_whole(job, size, whole, rules, cycles, working, must_be_exact):
        return True
    if must_be_exact or (not is_float and job.cycles(working) >= cycles):
        return False
    is_coarse = rules.rounding != KEEP and input.itemsize <= 2
    return job.run(
        working, NO_GUARD if is_coarse else OUTLIERS, Output(False, 1 / rules.divisor, False, rules.rounding)
    )


def may_transform(out: np.ndarray, window: Window, rules: Rules, cycles: float) -> bool:
    """Omitting NaN divides by the weights that remain, which would magnify a transform's rounding errors."""
    is_plain = rules.reading == PLAIN and rules.writing == REPLACE and window.method != WIDE
    return (
        is_plain and 0 < len(window.axes) <= 3 and cycles > _fft.CYCLES_PER_CALL + _FEWEST_CYCLES_PER_OUTPUT * out.size
    )


def _correlate_whole(
    job: Transformed, size: Whole, whole: Whole, rules: Rules, cycles: float, working: np.dtype, may_cost_more: bool
) -> bool:
    bound, out = max(size.largest, abs(rules.fill)) * min(whole.total, whole.largest * job.taps), job.out
    if out.dtype.kind == "f" and job.window.method != FASTEST and bound * np.finfo(working).eps > 2:
        return False  # direct sums would round
    # A mask of 0 and 255 needs no more digits than one of 0 and 1.
    level = size.largest if size.smallest == size.largest and not rules.fill and bound < EXACT_IN_FLOAT32 else 1
    dtype = job.exact_dtype(size._replace(largest=size.largest / level, squares=size.squares / level**2), whole)
    if dtype is not None and (may_cost_more or dtype <= working):
        output = Output(True, level / rules.divisor, False, rules.rounding)
        return job.cycles(dtype) < cycles and job.run(dtype, NO_GUARD, output, 1 / level)
    if not may_cost_more or rules.fill or bound > 2**200:
        return False
    # Past float64's digits, direct sums are NumPy's, and far slower.
    slowness = 30 if rules.rounding and bound >= EXACT_IN_FLOAT64 else 1
    if job.cycles(FLOAT64) * math.prod(job.limbs(size, whole)) >= cycles * slowness:
        return False
    job.run_in_limbs(size, whole, bound, rules)
    return True

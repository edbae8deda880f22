"""Pools at sizes that reach each kernel: large windows, rows cut into several boxes, and gradients that overwrite."""

import numpy as np
import pytest
from harness import DTYPES, LAYOUTS, VARIANTS, arrange, check_pool, pool

import fastconv as fc
from fastconv._core import runtime
from fastconv._pool import planner

LARGE_MAXIMA = [
    pool("max", (2, 3, 37, 150), (12, 67), stride=(11, 40), padding=(5, 30), ceil_mode=True),
    pool("max", (2, 1, 1000), 131, stride=97, padding=60),
    pool("max", (1, 2, 7, 9, 21), (3, 9, 21), stride=(2, 9, 21)),  # whole planes are one row
    pool("adaptive_max", (2, 5, 23, 29), 1),
    pool("adaptive_max", (1, 3, 31, 101), (3, 2)),
]
LARGE_AVERAGES = [
    pool("avg", (2, 3, 70, 45), (40, 19), stride=(15, 13), padding=(7, 9), count_include_pad=False),
    pool("adaptive_avg", (2, 19, 50, 53), (1, 2)),
    pool("adaptive_avg", (1, 2, 9001), 2),
]
ROWS = [
    pool("max", (2, 3, 9001), 3, stride=2),
    pool("max", (1, 2, 5, 333), (1, 5), stride=1, dilation=(1, 3)),
    pool("max", (1, 1, 3, 13_000), 3, stride=1, padding=1),
    pool("avg", (1, 2, 13_000), 7, stride=1, padding=3, count_include_pad=False),
    pool("avg", (1, 1, 4, 9000), (2, 4), stride=(1, 3), padding=(1, 2), ceil_mode=True),
    pool("avg", (2, 1, 70, 5), (3, 9), stride=1, padding=(1, 4), count_include_pad=False),
]
# Their gradients span several boxes, with windows that overlap, touch, or leave elements out.
CHANNELS = [
    pool("max", (1, 32, 41, 70), 3, stride=(2, 5), padding=1),
    pool("max", (1, 32, 40, 70), (2, 5)),
    pool("max", (2, 32, 30, 13), 3, stride=(1, 5), padding=(2, 1), dilation=(2, 1)),
    pool("avg", (1, 32, 41, 70), (3, 5), stride=(2, 5), padding=1, ceil_mode=True),
    pool("adaptive_avg", (1, 32, 7, 15), (9, 4)),
]
CASES = [
    *((case, planner.LARGE_WINDOWS) for case in LARGE_MAXIMA + LARGE_AVERAGES),
    *((case, planner.ROWS) for case in ROWS),
    *((case, planner.CHANNELS) for case in CHANNELS),
]


@pytest.fixture
def methods(case, monkeypatch):
    """Force a case's method on channels-first rows, which every method can do, and list the methods that ran."""
    chosen, choose = [], planner._forward_method

    def forced(axes, channels, averages, rows, setting):
        is_planar = rows != planner.NO_ROWS and (channels == 1 or not setting.channels_last)
        can_do = is_planar and (wanted != planner.ROWS or rows == planner.REGULAR_ROWS)
        chosen.append(wanted if can_do else choose(axes, channels, averages, rows, setting))
        return chosen[-1]

    wanted = next(method for other, method in CASES if other == case)
    runtime.forget_plans()
    monkeypatch.setattr(planner, "_forward_method", forced)
    yield chosen
    runtime.forget_plans()


@pytest.mark.sanitized
@pytest.mark.parametrize(("case", "method"), CASES, ids=str)
def test_values_and_gradients(case, method, instruction_set, methods):
    case.forward(np.zeros(case.shape, np.float32))
    assert methods == [method]
    check_pool(case, [*VARIANTS, *((np.float32, layout) for layout in LAYOUTS[2:])])


@pytest.mark.parametrize("rare", [(np.nan,), (0.0, -0.0), (np.inf, np.nan), (-np.inf,)], ids=str)
@pytest.mark.parametrize("case", LARGE_MAXIMA, ids=str)
def test_large_maxima_keep_the_first_tie_and_the_last_nan(case, rare, instruction_set, methods):
    random = np.random.default_rng(0)
    values = np.where(random.random(case.shape) < 0.01, random.choice(rare, case.shape), -np.inf)
    expected, expected_indices = case.expected_output(values)
    for dtype in DTYPES:
        output, indices = case.forward(values.astype(dtype), return_indices=True)
        assert np.array_equal(indices, expected_indices)
        for result in (output, case.forward(values.astype(dtype))):
            assert np.array_equal(result, expected, equal_nan=True)
            assert np.array_equal(np.signbit(result[expected == 0]), np.signbit(expected[expected == 0]))
    assert set(methods) == {planner.LARGE_WINDOWS}


@pytest.mark.parametrize("case", LARGE_AVERAGES + ROWS, ids=str)
def test_a_nan_reaches_only_its_windows(case, instruction_set):
    values, _ = case.draw()
    values.flat[[0, values.size // 3, -1]] = np.nan
    expected = np.isnan(case.expected_output(values)[0])
    for dtype, order in VARIANTS:
        assert np.array_equal(np.isnan(case.forward(arrange(values, order, dtype))), expected), f"{dtype} {order}"


@pytest.mark.parametrize(
    "case",
    [
        pool("adaptive_max", (2, 9, 150, 151), 4),
        pool("adaptive_avg", (1, 70, 90, 91), 1),
        pool("avg", (1, 3, 200_001), 7, stride=2, padding=3, count_include_pad=False),
    ],
    ids=str,
)
def test_the_same_bits_on_any_number_of_threads(case, instruction_set):
    random = np.random.default_rng(0)
    values = random.standard_normal(case.shape)
    upstream = random.standard_normal(case.forward(values).shape)
    for dtype, order in VARIANTS[:3]:
        input, grad_output, found = arrange(values, order, dtype), arrange(upstream, order, dtype), set()
        for count in (1, 2, 3, 7, 64):
            with fc.threads(count):
                found.add((case.forward(input).tobytes(), case.backward(grad_output, input).tobytes()))
        assert len(found) == 1, f"{dtype} {order}"


@pytest.mark.parametrize("stray", [64, -1, 2**32, -(2**63)])
def test_a_repeated_call_still_checks_its_indices(stray, instruction_set):
    input = np.random.default_rng(0).standard_normal((2, 3, 8, 8))
    output, indices = fc.max_pool2d(input, 2, return_indices=True)
    for _ in range(3):
        fc.max_pool2d_backward(output, input, 2, indices=indices)
    indices.flat[-1] = stray
    with pytest.raises(ValueError, match=f"indices must be from 0 to 63, got {stray}"):
        fc.max_pool2d_backward(output, input, 2, indices=indices)

"""Fit the planner's costs to this CPU: time random layers with each algorithm, and adjust the costs to predict them.

Run it with nothing else running: python benchmarks/fit_costs.py --layers 300
It prints values for `Costs` in fastconv/_core/machine.py. A cost that no layer exercises keeps its value.
"""

import argparse
import timeit
from functools import partial

import numpy as np
from scipy.optimize import least_squares

import fastconv as fc
from fastconv._conv import conv_kernels
from fastconv._conv.plan import plan_convolution
from fastconv._conv.spec import ConvSpec
from fastconv._core.machine import Costs, current_machine, pretending
from fastconv.bench.sweep import random_cases

PULL = 0.3  # towards today's values: moving a cost by some factor counts as this share of such an error in one time


def seconds(call):
    return min(timeit.repeat(call, number=1, repeat=5))


def cycles_per_second():
    """Cycles as the model counts them, from the rate of multiply-adds."""
    kernels = conv_kernels(np.dtype(np.float32))
    peak = partial(kernels.multiply_add_peak, 1_000_000, 1)
    return peak() / (2 * kernels.lanes * current_machine().multiply_adds) / seconds(peak)


def expected_cycles(spec, input, weight, kind=""):
    # Only the layouts are kept, so that the arrays are freed once they are timed.
    arguments = (spec, input.shape, input.strides, input.dtype, weight.shape, weight.dtype)
    return lambda: plan_convolution(*arguments).route(kind).cycles


def jobs(case, algorithm):
    """Pairs of a call and a function that plans it: on packed weights, on plain ones, and the weight gradient."""
    input, weight, _ = case.arrays()
    options = {**case.keywords, "algorithm": algorithm}
    spec = ConvSpec(case.rank, transposed=case.transposed, **options)
    conv = fc.Convolution(weight, transposed=case.transposed, **options)
    yield partial(conv, input), expected_cycles(spec._replace(reused=True), input, weight)
    yield partial(getattr(fc, case.function), input, weight, **options), expected_cycles(spec, input, weight)
    gradient = partial(getattr(fc, f"{case.function}_backward"), conv(input), input, weight, needs=["weight"])
    yield partial(gradient, **options), expected_cycles(spec, input, weight, "gradient")


def measure(seed, layers):
    cases = [case for case in random_cases(seed, 4 * layers) if case.family == "conv"][:layers]
    rate, found = cycles_per_second(), []
    for case in cases:
        for algorithm in ("direct", "winograd"):
            try:
                for call, plan in jobs(case, algorithm):
                    found.append((plan, rate * seconds(call)))
            except ValueError:
                if algorithm == "direct":  # only Winograd may refuse a layer
                    raise
    return found


def fit(measured):
    today = np.array(current_machine().costs)

    def errors(logarithms):
        with pretending(**Costs(*(today * np.exp(logarithms)).tolist())._asdict()):
            return np.log([plan() / cycles for plan, cycles in measured])

    start = np.zeros(len(today))
    # The loss passes over the few times that something else disturbed.
    best = least_squares(lambda x: np.append(errors(x), PULL * x), start, loss="soft_l1", f_scale=0.2, max_nfev=15).x
    for name, old, new in zip(Costs._fields, today, today * np.exp(best), strict=True):
        print(f"{name}: float = {new:.3g}  # was {old:g}")
    before, after = (np.expm1(np.median(np.abs(errors(x)))) for x in (start, best))
    print(f"The median error of {len(measured)} times goes from {before:.0%} to {after:.0%}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with fc.threads(1):
        fit(measure(arguments.seed, arguments.layers))

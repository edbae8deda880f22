"""Hypothesis strategies over every argument of a pooling call."""

import numpy as np
import reference
from harness import pool
from hypothesis import assume
from hypothesis import strategies as st


@st.composite
def pools(draw, within_pytorch=False):
    kind = draw(st.sampled_from(["max", "avg", "max", "avg", "adaptive_max", "adaptive_avg"]))
    rank = draw(st.sampled_from([2, 1, 3]))

    def per_axis(values):
        return draw(values.map(lambda value: (value,) * rank) | st.tuples(*[values] * rank))

    size = per_axis(st.integers(1, {1: 90, 2: 37, 3: 9}[rank]))
    shape = (draw(st.integers(1, 3)), draw(st.sampled_from([1, 2, 3, 5, 8, 16, 19, 35])), *size)
    if kind.startswith("adaptive"):
        counts = st.integers(1, 13 - 3 * rank)
        return pool(kind, shape, per_axis(counts if rank == 1 else counts | st.none()))
    kernel = per_axis(st.integers(1, 7 - rank))
    stride = draw(st.sampled_from([None, per_axis(st.integers(1, 4)), per_axis(st.integers(1, 2))]))
    before, after = (tuple(draw(st.integers(0, taps // 2)) for taps in kernel) for _ in range(2))
    forms = [before] if within_pytorch else [before, before, tuple(zip(before, after, strict=True)), "same"]
    options = {"stride": stride, "padding": draw(st.sampled_from(forms))}
    options["ceil_mode"] = options["padding"] != "same" and draw(st.booleans())
    if kind == "max":
        options["dilation"] = per_axis(st.sampled_from([1, 1, 2, 3]))
    window = (kernel, stride or kernel, options["padding"], options.get("dilation", 1), options["ceil_mode"])
    assume(min(reference.Windows(size, *window).counts) > 0)
    assume(reference.max_pool(np.zeros((1, 1, *size)), *window)[1].min() >= 0)
    if kind == "avg":
        options["count_include_pad"] = draw(st.booleans())
        if rank > 1 or not within_pytorch:
            options["divisor_override"] = draw(st.sampled_from([None, None, 1, 5]))
        assume(not within_pytorch or rank < 3 or min(np.subtract(size, kernel)) >= 0)
    return pool(kind, shape, kernel, **options)

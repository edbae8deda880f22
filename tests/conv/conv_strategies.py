"""Hypothesis strategies over every argument of a convolution."""

from harness import PADDING_MODES, Layer
from hypothesis import assume
from hypothesis import strategies as st

CHANNELS = st.sampled_from([1, 2, 3, 4, 5, 8, 9, 16, 17, 33])


@st.composite
def layers(draw, transposed=False):
    rank = draw(st.sampled_from([2, 1, 3]))

    def per_axis(values):
        return draw(values.map(lambda value: (value,) * rank) | st.tuples(*[values] * rank))

    size = per_axis(st.integers(1, {1: 90, 2: 21, 3: 8}[rank]))
    kernel = per_axis(st.sampled_from([3, 1, 2, 4, 5, 7][: 8 - rank - rank // 3]))
    stride, dilation = (per_axis(st.sampled_from([1, 1, 1, 2, 2, 3, 4][: 8 - rank])) for _ in range(2))
    groups = draw(st.sampled_from([1, 1, 1, 2, 3, 17]))
    channels, filters = (groups * draw(CHANNELS if groups < 17 else st.integers(1, 3)) for _ in range(2))
    widths = st.integers(0, 7 - rank)
    padding = per_axis(widths) if draw(st.booleans()) else per_axis(st.tuples(widths, widths))
    if transposed:
        extra = tuple(draw(st.integers(0, max(pair) - 1)) for pair in zip(stride, dilation, strict=True))
        last = {"output_padding": extra}
    else:
        padding = draw(st.sampled_from([padding, padding, "same", "valid", "full", "causal"]))
        last = {"padding_mode": draw(st.sampled_from(("zeros", *PADDING_MODES)))}
    layer = Layer(draw(st.integers(1, 3)), channels, filters, size, kernel, stride, padding, dilation, groups, **last)
    assume(min(layer.output_shape) > 0)
    return layer


any_layers = layers() | layers(transposed=True)

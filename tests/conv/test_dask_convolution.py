"""Convolutions of Dask arrays."""

import pickle
from unittest import mock

import numpy as np
import pytest
import reference
from harness import PADDING_MODES, assert_accurate
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import fastconv as fc

da = pytest.importorskip("dask.array")

from fastconv._conv import forward  # noqa: E402


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape)


def computed(lazy):
    """The values, after checking that each block has the shape and dtype that were announced."""

    def checked(block, block_id):
        assert block.shape == tuple(chunks[index] for chunks, index in zip(lazy.chunks, block_id, strict=True))
        assert block.dtype == lazy.dtype
        return block

    return lazy.map_blocks(checked, meta=lazy._meta).compute(scheduler="synchronous")


@settings(max_examples=150)
@given(
    chunks=st.lists(st.integers(0, 25), min_size=1, max_size=8).filter(sum),
    taps=st.integers(1, 5),
    stride=st.integers(1, 5),
    dilation=st.integers(1, 3),
    padding=st.sampled_from(["same", "full", "causal", "valid"]) | st.tuples(st.tuples(*[st.integers(0, 9)] * 2)),
    mode=st.sampled_from(PADDING_MODES) | st.integers(0, 4),
)
def test_any_window_on_any_chunks(chunks, taps, stride, dilation, padding, mode):
    input, weight, bias = normal(2, 2, sum(chunks)), normal(2, 2, taps), normal(2)
    options = {"stride": stride, "dilation": dilation, "padding": padding}
    if isinstance(mode, str):
        function, options["padding_mode"] = fc.conv1d, mode
    else:
        function, options["output_padding"] = fc.conv_transpose1d, mode % max(stride, dilation)
    try:
        expected = function(input, weight, bias, **options)
    except ValueError:
        assume(False)
    lazy = function(da.from_array(input, (2, 2, tuple(chunks))), weight, bias, **options)
    assert_accurate(computed(lazy), expected)


@pytest.mark.parametrize("mode", PADDING_MODES)
@pytest.mark.parametrize(("size", "chunks"), [((31, 26), (1, 1, 2, 11)), ((15, 16, 5), (2, 2, 7, 8, 1))])
def test_images_and_volumes_with_chunks_thinner_than_the_kernel(mode, size, chunks):
    input, weight, bias = normal(2, 4, *size), normal(6, 2, *[3] * len(size)), normal(6)
    options = {"padding": 2, "stride": (1, 2, 1)[: len(size)], "groups": 2, "padding_mode": mode}
    lazy = getattr(fc, f"conv{len(size)}d")(da.from_array(input, chunks), weight, bias, **options)
    assert min(lazy.numblocks[2:4]) > 1
    assert_accurate(computed(lazy), reference.conv(input, weight, bias, **options))


@pytest.mark.parametrize("batch", [(), (3,), (0,)])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_convolution_object_on_bytes_with_channels_last(batch, transposed):
    input = np.random.default_rng(0).integers(0, 256, (*batch, 20, 24, 3), np.uint8)
    options = {"activation": "relu", "data_format": "channels_last", "transposed": transposed}
    convolution = fc.Convolution(np.float32(normal(3, 3, 3, 3)), normal(3), 2, "same", **options)
    lazy = pickle.loads(pickle.dumps(convolution(da.from_array(input, 8))))
    assert lazy.dtype == np.float32
    assert_accurate(computed(lazy), convolution(input))


def test_only_the_blocks_that_are_asked_for_are_read_and_on_one_thread():
    read, thread_counts, convolve = [], [], forward.convolve

    def block(block_id):
        read.append(block_id[-1])
        return np.ones((1, 100))

    def counting(*arguments):
        thread_counts.append(fc.get_num_threads())
        return convolve(*arguments)

    weight = np.ones((1, 1, 3))
    with mock.patch.object(forward, "convolve", counting):
        lazy = fc.conv1d(da.map_blocks(block, chunks=((1,), (100,) * 50), meta=np.empty((0, 0))), weight, padding=1)
    assert not read
    weight[...] = 0
    with fc.threads(4):
        assert lazy[0, 1050].compute(scheduler="synchronous") == 3
    assert sorted(read) == [9, 10, 11]
    assert thread_counts == [1]


def test_different_calls_do_not_share_results():
    input = da.ones((1, 40), chunks=10)
    calls = [fc.conv1d(input, [[[1, scale]]], activation=name) for scale in (-2, 3) for name in (None, "relu")]
    assert [result[0, 0] for result in da.compute(*calls)] == [-1, 0, 4, 4]


def test_joining_the_channels_does_not_make_one_block_of_everything():
    input = da.zeros((64, 4000, 4000), chunks=(1, -1, -1), dtype=np.float32)
    lazy = fc.conv2d(input, np.ones((64, 64, 3, 3), np.float32))
    assert np.prod(lazy.chunksize) * 4 < 256 << 20


def test_mistakes_are_reported_before_anything_is_computed():
    input, weight = da.ones((2, 40), chunks=10), np.ones((1, 2, 3))
    with pytest.raises(ValueError, match="has 2 channels"):
        fc.conv1d(input, weight[:, :1])
    with pytest.raises(ValueError, match="bias"):
        fc.conv1d(input, weight, [1, 2])
    with pytest.raises(TypeError, match=r"dask\.array\.store"):
        fc.conv1d(input, weight, out=np.empty((1, 38)))
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        fc.conv1d(input[:, input[0] > 0], weight)


@pytest.mark.parametrize(
    "call",
    [
        lambda lazy: fc.max_pool2d(lazy, 2),
        lambda lazy: fc.signal.convolve2d(lazy[0, 0], np.ones((3, 3))),
        lambda lazy: fc.ndimage.correlate(np.ones((9, 9)), lazy[0, 0]),
        lambda lazy: fc.filter2d(np.ones((9, 9)), lazy[0, 0]),
        lambda lazy: fc.conv2d(np.ones((1, 9, 9)), lazy),
        lambda lazy: fc.conv2d(lazy, lazy),
        lambda lazy: fc.conv2d_backward(lazy, lazy, np.ones((1, 1, 1, 1))),
        lambda lazy: fc.Convolution(np.ones((1, 1, 1, 1)))(lazy, residual=lazy),
    ],
)
def test_no_other_call_loads_a_dask_array(call):
    with pytest.raises(TypeError, match="loaded whole"):
        call(da.ones((1, 1, 4, 4)))

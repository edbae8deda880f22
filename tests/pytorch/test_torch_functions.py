"""fastconv.torch's functions, against torch.nn.functional's."""

import inspect
import pickle
from functools import partial
from unittest import mock

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional  # noqa: E402

import fastconv  # noqa: E402
import fastconv.torch as ours  # noqa: E402
from fastconv.torch import _operators  # noqa: E402

RANKS = (1, 2, 3)
LARGE = {1: (20_001,), 2: (150, 141), 3: (26, 28, 31)}  # past the size limits in every layout
CALLS = [
    ("conv", {"padding": 1}),
    ("conv", {"stride": 2, "padding": 2, "dilation": 2, "groups": 2}),
    ("conv", {"padding": "same", "dilation": 2}),
    ("conv_transpose", {"stride": 2, "padding": 1, "output_padding": 1, "groups": 2}),
    ("max_pool", {"kernel_size": 2}),
    ("max_pool", {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True, "return_indices": True}),
    ("avg_pool", {"kernel_size": 3, "stride": 2, "padding": 1, "count_include_pad": False}),
    ("adaptive_avg_pool", {"output_size": 3}),
    ("adaptive_max_pool", {"output_size": 2}),
    ("adaptive_max_pool", {"output_size": 3, "return_indices": True}),
]
every_call = pytest.mark.parametrize(("kind", "options"), CALLS, ids=str)


def draw(kind, options, rank, dtype=torch.float64, channels_last=False, size=(7, 6, 5)):
    torch.manual_seed(0)
    input = torch.randn(2, 4, *size[:rank], dtype=dtype)
    if channels_last:
        input = input.movedim(1, -1).contiguous().movedim(-1, 1)
    tensors, groups = [input], options.get("groups", 1)
    if "conv" in kind:
        channels = (6, 4 // groups) if kind == "conv" else (4, 6 // groups)
        tensors += [torch.randn(*channels, *[3] * rank, dtype=dtype), torch.randn(6, dtype=dtype)]
    return [tensor.requires_grad_() for tensor in tensors]


def first(result):
    return result[0] if isinstance(result, tuple) else result


def with_gradients(function, tensors):
    result = function(*tensors)
    output = first(result)
    upstream = torch.arange(output.numel(), dtype=output.dtype).sin().reshape(output.shape)
    return result, torch.autograd.grad(output, tensors, upstream)


def ran_on_fastconv(result):
    return "fastconv" in type(first(result).grad_fn).__name__.lower()


@every_call
@pytest.mark.parametrize("rank", RANKS)
@pytest.mark.parametrize(("dtype", "is_large"), [(torch.float32, False), (torch.float64, False), (torch.float64, True)])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "unbatched"])
def test_values_and_gradients(kind, options, rank, dtype, is_large, layout, request):
    if not is_large:
        request.getfixturevalue("no_size_limits")
    size = LARGE[rank] if is_large else (7, 6, 5)
    tensors = draw(kind, options, rank, dtype, layout == "channels_last", size)
    if layout == "unbatched":
        tensors[0] = tensors[0][0]
    actual, expected = (
        with_gradients(partial(getattr(library, f"{kind}{rank}d"), **options), tensors)
        for library in (ours, functional)
    )
    assert ran_on_fastconv(actual[0])
    assert first(actual[0]).is_contiguous() or not first(expected[0]).is_contiguous(), "a `view` would fail"
    torch.testing.assert_close(actual, expected, **({"atol": 1e-4, "rtol": 1e-5} if dtype == torch.float32 else {}))


@every_call
@pytest.mark.parametrize("rank", RANKS)
def test_gradcheck(kind, options, rank, no_size_limits):
    function = partial(getattr(ours, f"{kind}{rank}d"), **options)
    tensors = draw(kind, options, rank, size=(5, 4, 3))
    checks = {"check_batched_grad": True, "check_forward_ad": True}
    assert torch.autograd.gradcheck(lambda *leaves: first(function(*leaves)), tensors, fast_mode=True, **checks)
    assert torch.autograd.gradgradcheck(lambda *leaves: first(function(*leaves)), tensors, fast_mode=True)


def test_second_derivatives_of_a_weight_that_depends_on_the_input(no_size_limits):
    def penalty(library, input):
        output = library.conv1d(input, input.tanh()[:, :, :3])
        return torch.autograd.grad(output.square().sum(), input, create_graph=True)[0]

    tensors = draw("pool", {}, 1)
    torch.testing.assert_close(*(with_gradients(partial(penalty, library), tensors) for library in (ours, functional)))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("conv1d", ([2], [1], [1], 1)),
        ("conv2d", ([1, 1], [1, 0], [1, 2], 1)),
        ("conv_transpose2d", ([2, 2], [1, 1], [1, 0], 1, [1, 1])),
        ("max_pool2d", ([2, 2], [2, 2], [0, 0], [1, 1], False)),
        ("max_pool1d_with_indices", ([3], [2], [1], [1], True)),
        ("avg_pool3d", ([2, 2, 2], [1, 1, 1], [1, 0, 0], False, True, 3)),
        ("adaptive_avg_pool2d", ([3, 2],)),
        ("adaptive_max_pool2d_with_indices", ([3, 2],)),
    ],
)
def test_opcheck(name, options):
    base = name.removesuffix("_with_indices")
    tensors = draw(base[:-2], {}, int(base[-2]), channels_last="2d" in name)
    assert set(torch.library.opcheck(getattr(torch.ops.fastconv, name), (*tensors, *options)).values()) == {"SUCCESS"}


@every_call
def test_the_compiler_takes_the_registered_operator(kind, options):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    function = getattr(ours, f"{kind}2d")
    compiled = torch.compile(lambda *leaves: function(*leaves, **options), backend=backend, fullgraph=True)
    tensors = draw(kind, options, 2)
    expected = with_gradients(partial(getattr(functional, f"{kind}2d"), **options), tensors)
    torch.testing.assert_close(with_gradients(compiled, tensors), expected)
    assert f"torch.ops.fastconv.{kind}2d" in graphs[0]


@pytest.mark.parametrize("rank", [1, 3])
def test_the_other_ranks_have_their_own_names_and_compile(rank):
    function, (input, weight, _) = getattr(ours, f"conv{rank}d"), draw("conv", {}, rank)
    assert (function.__name__, inspect.signature(function)) == (f"conv{rank}d", inspect.signature(ours.conv2d))
    assert pickle.loads(pickle.dumps(function)) is function
    torch.compiler.reset()
    compiled = torch.compile(lambda: function(input, weight), backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(), getattr(functional, f"conv{rank}d")(input, weight))


@pytest.mark.parametrize("rank", RANKS)
@pytest.mark.parametrize("channels", [1, 4])
@pytest.mark.parametrize("taps", [1, 3])
@pytest.mark.parametrize("reordered", [(), (0,), (1,), (0, 1)])
def test_results_have_the_memory_format_of_pytorch(rank, channels, taps, reordered, no_size_limits):
    tensors = [torch.randn(2, channels, *[6] * rank), torch.randn(5, channels, *[taps] * rank)]
    for index in reordered:
        tensors[index] = tensors[index].movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1)
    actual, expected = (getattr(library, f"conv{rank}d")(*tensors) for library in (ours, functional))
    if rank == 1:  # PyTorch promises no format there, and a contiguous result suits every caller.
        expected = expected.contiguous()
    torch.testing.assert_close(actual, expected, check_stride=True, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("rank", RANKS)
@pytest.mark.parametrize("channels_last", [False, True])
def test_nothing_is_copied_and_only_needed_gradients_are_computed(rank, channels_last):
    input, weight, _ = draw("conv", {}, rank, channels_last=channels_last, size=LARGE[rank])
    operator, results = ours._functions._CONV[rank], []
    forward, backward = operator.ours, operator.ours_backward

    def spy(*arrays, **keywords):
        assert [array.ctypes.data for array in arrays[:2]] == [input.data_ptr(), weight.data_ptr()]
        results.append(forward(*arrays, **keywords))
        return results[0]

    with mock.patch.multiple(operator, ours=spy, ours_backward=mock.Mock(wraps=backward)):
        output = getattr(ours, f"conv{rank}d")(input.detach(), weight)
        output.relu_().sum().backward()
        assert operator.ours_backward.call_args.kwargs == {"needs": ["weight"]}
    assert np.shares_memory(results[0], output.detach().numpy())


def test_a_changed_input_is_noticed_only_where_its_values_matter():
    (leaf,) = draw("pool", {}, 2, size=LARGE[2])
    input = leaf * 1
    mean, maximum = ours.adaptive_avg_pool2d(input, 1), ours.max_pool2d(input, 2)
    input += 1
    torch.testing.assert_close(torch.autograd.grad(mean.sum(), leaf)[0], torch.full_like(leaf, 1 / leaf[0, 0].numel()))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        maximum.sum().backward()


OTHER_SPELLINGS = {
    "even kernel": lambda library, x, w: library.conv2d(x, w[:, :, :2], padding="same"),
    "valid": lambda library, x, w: library.conv2d(x, w, padding="valid", stride=[2]),
    "empty stride": lambda library, x, w: library.max_pool2d(x, [2, 3], []) * w.sum(),
    "empty stride of a mean": lambda library, x, w: library.avg_pool2d(x, 2, stride=()) * w.sum(),
    "one value for all axes": lambda library, x, w: library.max_pool2d(x, (3,), (2,), (1,), (1,)) * w.sum(),
    "size as kernel": lambda library, x, w: library.avg_pool2d(x, x.shape[2:], divisor_override=2) * w.sum(),
    "None keeps a size": lambda library, x, w: library.adaptive_max_pool2d(x, (None, 2)) * w.sum(),
    "views": lambda library, x, w: library.conv2d(x[:1, :, ::2].transpose(2, 3).expand(3, -1, -1, -1), w),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", OTHER_SPELLINGS)
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("size", [(7, 6), LARGE[2]], ids=["small", "large"])
def test_other_spellings(name, compiled, size):
    tensors, function = draw("conv", {}, 2, size=size)[:2], partial(OTHER_SPELLINGS[name], ours)
    if compiled:
        torch.compiler.reset()
        function = torch.compile(function, backend="aot_eager", fullgraph=True)
    expected = with_gradients(partial(OTHER_SPELLINGS[name], functional), tensors)
    torch.testing.assert_close(with_gradients(function, tensors), expected)


@pytest.mark.parametrize("kind", ["max", "avg"])
@pytest.mark.parametrize("rank", RANKS)
@pytest.mark.parametrize("stride", [(), [], None])
def test_an_empty_stride_is_the_size_of_the_kernel_in_numpy_too(kind, rank, stride):
    (input,), name, kernel = draw("pool", {}, rank), f"{kind}_pool{rank}d", (3, 2, 2)[:rank]
    array, expected = input.detach().numpy(), getattr(functional, name)(input, kernel, stride)
    values = expected.detach().numpy()
    layer = getattr(fastconv.nn, f"{kind.title()}Pool{rank}d")(kernel, stride)
    np.testing.assert_allclose(getattr(fastconv, name)(array, kernel, stride), values)
    np.testing.assert_allclose(layer(array), values, atol=1e-6)
    assert fastconv.pool_output_shape(array.shape, kernel, stride) == values.shape
    gradient = getattr(fastconv, f"{name}_backward")(values, array, kernel, stride)
    np.testing.assert_allclose(gradient, torch.autograd.grad(expected, input, expected)[0])


@every_call
def test_storage_stays_resizable(kind, options):
    tensors = draw(kind, options, 2, size=LARGE[2])
    output = first(getattr(ours, f"{kind}2d")(*tensors, **options))
    upstream = torch.ones_like(output)
    output.backward(upstream)
    assert ran_on_fastconv(output)
    assert all(tensor.untyped_storage().resizable() for tensor in (*tensors, upstream))


def test_a_pool_of_one_channel_does_not_pass_for_channels_last():
    input = torch.randn(2, 1, *LARGE[2])
    torch.testing.assert_close(ours.max_pool2d(input, 2), functional.max_pool2d(input, 2), check_stride=True)


def test_a_view_that_is_negated_lazily():
    input, weight, _ = draw("conv", {}, 2, size=LARGE[2])
    negated = (input * 1j).conj().imag
    output = ours.conv2d(negated, weight)
    assert negated.is_neg() and ran_on_fastconv(output)
    torch.testing.assert_close(output, functional.conv2d(-input, weight))


LEFT_TO_PYTORCH = {
    "bfloat16": lambda conv, x, w: conv(x.bfloat16(), w.bfloat16()),
    "complex": lambda conv, x, w: conv(x * 1j, w + 1j),
    "meta": lambda conv, x, w: conv(x.to("meta"), w.to("meta")).shape,
    "empty batch": lambda conv, x, w: conv(x[:0], w),
    "autocast": lambda conv, x, w: torch.autocast("cpu")(conv)(x, w),
    "vmap": lambda conv, x, w: torch.vmap(conv, (0, None))(x, w),
    "func.grad": lambda conv, x, w: torch.func.grad(lambda w: conv(x, w).sum())(w),
    "make_fx": lambda conv, x, w: torch.fx.experimental.proxy_tensor.make_fx(lambda x: conv(x, w))(x)(x + 1),
}


@pytest.mark.parametrize("name", LEFT_TO_PYTORCH)
def test_the_rest_stays_with_pytorch(name):
    tensors = draw("conv", {}, 2, torch.float32, size=LARGE[2])[:2]
    with mock.patch.object(_operators.TorchOperator, "forward", side_effect=AssertionError):
        actual = LEFT_TO_PYTORCH[name](ours.conv2d, *tensors)
    torch.testing.assert_close(actual, LEFT_TO_PYTORCH[name](functional.conv2d, *tensors), rtol=0, atol=0)


def test_bad_arguments_raise_the_errors_of_pytorch():
    input, weight, bias = draw("conv", {}, 2, size=LARGE[2])
    with pytest.raises(RuntimeError, match="to have 4 channels"):
        ours.conv2d(input[:, :3], weight)
    with pytest.raises(RuntimeError, match="bias"):
        ours.conv2d(input, weight, bias.float())
    with pytest.raises(TypeError, match="invalid combination of arguments"):
        ours.conv2d(np.ones((1, 4, 5, 5)), weight)
    with pytest.raises(TypeError, match="invalid combination of arguments"):
        ours.conv2d(input, None)
    with pytest.raises(RuntimeError, match="stride"):
        ours.max_pool2d(input, 2, 0)


def test_plain_matrices_are_refused_as_by_pytorch():
    with pytest.raises(RuntimeError, match="3D"):
        ours.conv2d(torch.ones(600, 600), torch.ones(3, 3))
    with pytest.raises(RuntimeError, match="3D"):
        ours.max_pool2d(torch.ones(600, 600), 2)

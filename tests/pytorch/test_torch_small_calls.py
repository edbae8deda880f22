"""Small calls go to PyTorch and large ones to fastconv, and callers cannot tell."""

from functools import partial
from unittest import mock

import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional  # noqa: E402

import fastconv.torch as ours  # noqa: E402
from fastconv.torch import _operators  # noqa: E402
from fastconv.torch._operators import TorchOperator  # noqa: E402

CALLS = [
    ("conv", {"padding": 1}),
    ("conv_transpose", {"stride": 2, "groups": 2}),
    ("max_pool", {"kernel_size": 2}),
    ("max_pool", {"kernel_size": 3, "stride": 2, "padding": 1, "return_indices": True}),
    ("avg_pool", {"kernel_size": 2, "ceil_mode": True}),
    ("adaptive_avg_pool", {"output_size": 3}),
    ("adaptive_max_pool", {"output_size": 2}),
]
every_call = pytest.mark.parametrize(("kind", "options"), CALLS, ids=str)
SMALL = {1: (6,), 2: (5, 4), 3: (3, 4, 3)}
LARGE = {1: (20_000,), 2: (150, 140), 3: (26, 28, 30)}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def forward():
    """Counts the calls that fastconv computes."""
    with mock.patch.object(TorchOperator, "forward", autospec=True, side_effect=TorchOperator.forward) as spy:
        yield spy


def draw(kind, size, channels_last=False, requires_grad=False):
    tensors = [torch.randn(2, 4, *size, dtype=torch.float64)]
    if channels_last:
        tensors[0] = tensors[0].movedim(1, -1).contiguous().movedim(-1, 1)
    if "conv" in kind:
        shapes = [(6, 4, *[3] * len(size)) if kind == "conv" else (4, 3, *[3] * len(size)), (6,)]
        tensors += [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    return [tensor.requires_grad_(requires_grad) for tensor in tensors]


def first(result):
    return result[0] if isinstance(result, tuple) else result


@every_call
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("channels_last", [False, True])
def test_results_and_gradients_on_both_sides(kind, options, rank, is_large, channels_last, forward):
    tensors = draw(kind, (LARGE if is_large else SMALL)[rank], channels_last, requires_grad=True)
    actual, expected = (getattr(library, f"{kind}{rank}d")(*tensors, **options) for library in (ours, functional))
    assert forward.call_count == (is_large or ("conv" in kind and options.get("stride", 1) != 1))
    # In one dimension a contiguous result may stand for any other.
    torch.testing.assert_close(actual, expected, check_stride=rank > 1 or first(expected).is_contiguous())
    upstream = torch.randn_like(first(expected))
    torch.testing.assert_close(*(torch.autograd.grad(first(part), tensors, upstream) for part in (actual, expected)))


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("is_grad_enabled", [False, True])
def test_a_gradient_raises_the_threshold(requires_grad, is_grad_enabled, forward):
    has_gradient = requires_grad and is_grad_enabled
    fewest = _operators.FEWEST_ELEMENTS_WITH_GRADIENT if has_gradient else _operators.FEWEST_ELEMENTS
    for elements in (fewest - 1, fewest):
        input = torch.randn(1, 1, elements, requires_grad=requires_grad)
        with torch.set_grad_enabled(is_grad_enabled):
            actual, expected = ours.max_pool1d(input, 2), functional.max_pool1d(input, 2)
        assert forward.call_count == (elements == fewest)
        assert actual.requires_grad == has_gradient
        torch.testing.assert_close(actual, expected, check_stride=True)


@pytest.mark.parametrize(
    ("input", "weight", "groups", "is_ours"),
    [
        ((1, 4, 6, 6), (4, 4, 3, 3), 1, False),
        ((4, 6, 6), (4, 4, 3, 3), 1, False),
        ((2, 4, 6, 6), (4, 4, 3, 3), 1, True),
        ((1, 4, 6, 6), (4, 2, 3, 3), 2, True),
        ((1, 4, 6, 6), (4, 4, 5, 5), 1, True),
        ((1, 1, 150, 150), (1, 1, 1, 1), 1, True),
    ],
)
def test_small_convolutions_stay_ours_where_pytorch_starts_slowly(input, weight, groups, is_ours, forward):
    tensors = torch.randn(input), torch.randn(weight)
    torch.testing.assert_close(*(library.conv2d(*tensors, groups=groups) for library in (ours, functional)))
    assert forward.call_count == is_ours


@every_call
def test_repeated_calls_read_the_new_values(kind, options, forward):
    tensors = draw(kind, (60, 50))
    for _ in range(3):
        actual, expected = (getattr(library, f"{kind}2d")(*tensors, **options) for library in (ours, functional))
        torch.testing.assert_close(actual, expected, check_stride=True)
        for tensor in tensors:
            tensor.normal_()
    assert forward.call_count == 3


@pytest.mark.parametrize("name", ["avg_pool1d", "max_pool1d", "adaptive_avg_pool1d", "adaptive_max_pool1d"])
@pytest.mark.parametrize("length", [6, 2000])
def test_an_unbatched_pool_of_a_transposed_signal_is_contiguous(name, length):
    input = torch.randn(length, 4).T
    torch.testing.assert_close(getattr(ours, name)(input, 2), getattr(functional, name)(input, 2), check_stride=True)


@pytest.mark.parametrize(("kind", "options"), [CALLS[0], CALLS[2], CALLS[4]], ids=str)
@pytest.mark.parametrize("sizes", [SMALL, LARGE], ids=["small", "large"])
def test_a_gradient_of_zeros_without_memory(kind, options, sizes):
    tensors = draw(kind, sizes[2], requires_grad=True)
    gradients = torch.autograd.grad(getattr(ours, f"{kind}2d")(*tensors, **options).sgn().sum(), tensors)
    assert not any(gradient.any() for gradient in gradients)


MISTAKES = {
    "channels": lambda library, x, w: library.conv2d(x, w[:, :3]),
    "dtypes": lambda library, x, w: library.conv2d(x, w.float()),
    "bias": lambda library, x, w: library.conv2d(x, w, w[:5, 0, 0, 0]),
    "flat weight": lambda library, x, w: library.conv2d(x, w.flatten()),
    "no weight": lambda library, x, w: library.conv2d(x, None),
    "stride of zero": lambda library, x, w: library.conv2d(x, w, stride=0),
    "float stride": lambda library, x, w: library.conv2d(x, w, stride=1.0),
    "groups": lambda library, x, w: library.conv2d(x, w, groups=3),
    "array": lambda library, x, w: library.conv2d(x.numpy(), w),
    "rank": lambda library, x, w: library.max_pool2d(x.flatten(), 2),
    "large window": lambda library, x, w: library.max_pool2d(x, 1000),
    "divisor": lambda library, x, w: library.avg_pool2d(x, 2, divisor_override=0),
    "output size": lambda library, x, w: library.adaptive_avg_pool2d(x, (1, 2, 3)),
    "sparse": lambda library, x, w: library.max_pool2d(x.to_sparse(), 2),
}


@pytest.mark.parametrize("name", MISTAKES)
@pytest.mark.parametrize("size", [SMALL[2], (60, 50)], ids=["small", "large"])
def test_errors_are_those_of_pytorch(name, size):
    tensors, errors = draw("conv", size)[:2], []
    for library in (ours, functional):
        with pytest.raises((RuntimeError, TypeError, ValueError, IndexError)) as caught:
            MISTAKES[name](library, *tensors)
        errors.append((caught.type, str(caught.value)[:40]))
    assert errors[0] == errors[1]


@pytest.mark.parametrize(
    ("kind", "function"),
    [
        ("conv", partial(ours.conv2d, stride=2, padding="same")),
        ("conv", partial(ours.conv2d, padding="full")),
        ("conv", partial(ours.conv2d, padding=((1, 0), (0, 2)))),
        ("max_pool", partial(ours.max_pool2d, kernel_size=3, padding=2)),
        ("max_pool", partial(ours.max_pool2d, kernel_size=3, padding="same")),
    ],
)
def test_arguments_that_only_fastconv_takes_work_at_any_size(kind, function, monkeypatch):
    tensors = draw(kind, SMALL[2])
    small = function(*tensors)
    monkeypatch.setattr(_operators, "FEWEST_ELEMENTS_WITH_GRADIENT", 0)
    torch.testing.assert_close(small, function(*tensors), check_stride=True)

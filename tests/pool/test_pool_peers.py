"""fastconv, and the reference that judges it elsewhere, against scipy.ndimage and PyTorch."""

import numpy as np
import pytest
from harness import VARIANTS, arrange, assert_accurate, pool
from hypothesis import given, settings
from pool_strategies import pools
from scipy import ndimage

import fastconv as fc

CENTRED = [
    pool(kind, shape, kernel, stride=stride, padding=tuple(taps // 2 for taps in kernel))
    for kind in ("max", "avg")
    for shape, kernel in [((2, 5, 71), (5,)), ((2, 19, 23, 37), (3, 5)), ((1, 3, 7, 9, 21), (3, 1, 3))]
    for stride in (1, 2)
]


def scipy_output(case, input):
    function, border = (ndimage.maximum_filter, -np.inf) if case.is_max else (ndimage.uniform_filter, 0)
    filtered = function(input, (1, 1, *case.options["kernel_size"]), mode="constant", cval=border)
    return filtered[(..., *[slice(None, None, case.options["stride"])] * (input.ndim - 2))]


def pytorch_results(torch, case, input, grad_output):
    """The output, the indices or None, and the gradient."""
    leaf = torch.tensor(input, requires_grad=True)
    options = {name: value for name, value in case.options.items() if value is not None}
    function = getattr(torch.nn.functional, case.name)
    output, indices = function(leaf, **options, return_indices=True) if case.is_max else (function(leaf, **options), 0)
    output.backward(torch.tensor(grad_output))
    return output.detach().numpy(), indices.numpy() if case.is_max else None, leaf.grad.numpy()


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("case", CENTRED, ids=str)
def test_reference_agrees_with_scipy(case):
    input, _ = case.draw()
    assert_accurate(case.expected_output(input)[0], scipy_output(case, input))


@pytest.mark.parametrize("case", CENTRED, ids=str)
def test_fastconv_agrees_with_scipy(case, instruction_set):
    input, _ = case.draw()
    for dtype, order in VARIANTS:
        assert_accurate(case.forward(arrange(input, order, dtype)), scipy_output(case, input), f"{dtype} {order}")


@settings(max_examples=200)
@given(case=pools(within_pytorch=True))
def test_reference_agrees_with_pytorch(torch, case):
    input, grad_output = case.draw()
    if case.is_max:
        input[input > 1.3] = np.nan
    expected, expected_indices, expected_gradient = pytorch_results(torch, case, input, grad_output)
    output, indices = case.expected_output(input)
    np.testing.assert_allclose(output, expected, rtol=0, atol=1e-13)
    np.testing.assert_array_equal(indices, expected_indices)
    assert_accurate(case.expected_gradient(grad_output, indices), expected_gradient)


@settings(max_examples=100)
@given(case=pools(within_pytorch=True))
def test_fastconv_agrees_with_pytorch(torch, case):
    input, grad_output = case.draw()
    expected, expected_indices, expected_gradient = pytorch_results(torch, case, input, grad_output)
    assert_accurate(case.forward(input), expected)
    assert_accurate(case.backward(grad_output, input), expected_gradient)
    if case.is_max:
        np.testing.assert_array_equal(case.forward(input, return_indices=True)[1], expected_indices)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(("kind", "arguments"), [("max", (4, 3, 1, 2, True)), ("avg", (4, 3, 1, True, False))])
def test_positional_arguments_are_in_pytorch_order(torch, kind, arguments, rank):
    input = np.random.default_rng(0).standard_normal((2, 3) + (12,) * rank)
    leaf = torch.tensor(input, requires_grad=True)
    expected = getattr(torch.nn.functional, f"{kind}_pool{rank}d")(leaf, *arguments)
    expected.backward(expected.detach())
    output = getattr(fc, f"{kind}_pool{rank}d")(input, *arguments)
    assert_accurate(output, expected.detach().numpy())
    assert_accurate(getattr(fc, f"{kind}_pool{rank}d_backward")(output, input, *arguments), leaf.grad.numpy())

"""fastconv, and the float64 sums that judge it elsewhere, against SciPy and PyTorch."""

import numpy as np
import pytest
import reference
from conv_strategies import any_layers
from harness import ALGORITHMS, VARIANTS, Layer, arrange_all, assert_accurate
from hypothesis import given, settings
from scipy import ndimage, signal

import fastconv as fc

DENSE = [Layer(2, 5, 4, (70,), 3), Layer(2, 5, 4, (17, 22), 3), Layer(1, 3, 4, (13, 14), 5)]
DENSE += [Layer(2, 3, 2, (6, 7, 9), 3)]


def scipy_results(input, weight, bias, grad_output):
    output, grad_input, grad_weight = np.zeros_like(grad_output), np.zeros_like(input), np.zeros_like(weight)
    for sample, target, source in np.ndindex(len(input), *weight.shape[:2]):
        image, kernel, upstream = input[sample, source], weight[target, source], grad_output[sample, target]
        output[sample, target] += signal.correlate(image, kernel, "valid", "direct") + bias[target] / weight.shape[1]
        grad_input[sample, source] += signal.convolve(upstream, kernel, "full", "direct")
        grad_weight[target, source] += signal.correlate(image, upstream, "valid", "direct")
    return output, grad_input, grad_weight, np.array([plane.sum() for plane in grad_output.swapaxes(0, 1)])


def pytorch_results(torch, layer, input, weight, bias, grad_output):
    """PyTorch has fewer forms of padding, so borders are added and cropped around its unpadded call."""
    leaves = [torch.tensor(array, requires_grad=True) for array in (input, weight, bias)]
    function = getattr(torch.nn.functional, f"{layer.name}{len(layer.size)}d")
    options = {"stride": layer.stride, "dilation": layer.dilation, "groups": layer.groups}
    pairs = reference.padding_pairs(layer.padding, layer.size, layer.taps, layer.stride, layer.dilation)
    if layer.transposed:
        output = function(*leaves, output_padding=layer.output_padding, **options)
        output = output[(..., *(slice(before, -after or None) for before, after in pairs))]
    else:
        elements = reference.pad(np.arange(1, input.size + 1).reshape(input.shape), pairs, layer.padding_mode)
        padded = torch.nn.functional.pad(leaves[0].flatten(), (1, 0))[torch.tensor(elements)].contiguous()
        output = function(padded, *leaves[1:], **options)
    output.backward(torch.tensor(grad_output))
    return output.detach().numpy(), *(leaf.grad.numpy() for leaf in leaves)


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("layer", DENSE, ids=str)
def test_reference_agrees_with_scipy(layer):
    arrays = layer.draw()
    layer.assert_results(layer.expected_results(*arrays), scipy_results(*arrays))


@pytest.mark.parametrize(
    ("mode", "scipy_mode"),
    [
        ("zeros", "constant"),
        ("reflect", "mirror"),
        ("symmetric", "reflect"),
        ("replicate", "nearest"),
        ("circular", "wrap"),
    ],
)
@pytest.mark.parametrize("size", [(9, 8), (2, 3)])
def test_reference_borders_agree_with_scipy(mode, scipy_mode, size):
    layer = Layer(1, 1, 1, size, (7, 5), padding="same", padding_mode=mode)
    input, weight, *_ = layer.draw()
    assert_accurate(layer.expected_output(input, weight), ndimage.correlate(input, weight, mode=scipy_mode))


@settings(max_examples=120)
@given(layer=any_layers)
def test_reference_agrees_with_pytorch(torch, layer):
    arrays = layer.draw()
    layer.assert_results(layer.expected_results(*arrays), pytorch_results(torch, layer, *arrays))


@pytest.mark.parametrize("layer", DENSE, ids=str)
def test_fastconv_agrees_with_scipy(layer, instruction_set):
    arrays = layer.draw()
    expected = scipy_results(*arrays)
    for algorithm in ALGORITHMS:
        for dtype, order in VARIANTS:
            results = layer.results(*arrange_all(arrays, order, dtype), algorithm=algorithm)
            layer.assert_results(results, expected, f"{algorithm} {dtype} {order}")


@settings(max_examples=60)
@given(layer=any_layers)
def test_fastconv_agrees_with_pytorch(torch, layer):
    arrays = layer.draw()
    layer.assert_results(layer.results(*arrays), pytorch_results(torch, layer, *arrays))


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(("name", "arguments"), [("conv", (2, 1, 3, 4)), ("conv_transpose", (5, 2, 1, 4, 3))])
def test_positional_arguments_are_in_pytorch_order(torch, name, arguments, rank):
    random = np.random.default_rng(0)
    weight_shape = (8, 2) + (2,) * rank
    tensors = [torch.tensor(random.standard_normal(shape)) for shape in ((2, 8) + (6,) * rank, weight_shape, 8)]
    tensors[0].requires_grad_()
    expected = getattr(torch.nn.functional, f"{name}{rank}d")(*tensors, *arguments)
    expected.backward(expected.detach())
    input, weight, bias = (tensor.detach() for tensor in tensors)
    output = getattr(fc, f"{name}{rank}d")(input, weight, bias, *arguments)
    assert_accurate(output, expected.detach().numpy())
    gradients = getattr(fc, f"{name}{rank}d_backward")(output, input, weight, *arguments)
    assert_accurate(gradients.input, tensors[0].grad.numpy())


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
def test_reference_same_padding_agrees_with_pytorch(torch, mode):
    module = torch.nn.Conv2d(3, 4, (4, 2), padding="same", dilation=(1, 3), padding_mode=mode, dtype=torch.float64)
    layer = Layer(2, 3, 4, (9, 8), (4, 2), padding="same", dilation=(1, 3), padding_mode=mode)
    input, weight, bias, _ = layer.draw()
    module.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
    assert_accurate(layer.expected_output(input, weight, bias), module(torch.tensor(input)).detach().numpy())

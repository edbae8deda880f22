"""Whole networks with random weights, against ONNX Runtime and PyTorch."""

import io
import pathlib
import warnings

import numpy as np
import pytest
from onnx_models import NETWORKS, Builder, assert_close, onnx, random, reference

from fastconv.onnx import load


@pytest.mark.parametrize("build", NETWORKS)
def test_network(build, instruction_set):
    model = build(Builder())
    network = load(model)
    for seed, shape in enumerate([(1, 3, 32, 32), (3, 3, 44, 28), (1, 3, 32, 32)]):
        input = random(*shape, seed=seed)
        assert_close(network(input), reference(model, input))


@pytest.mark.parametrize("build", NETWORKS)
def test_every_activation(build):
    model, input = build(Builder()), random(2, 3, 24, 32)
    found = load(model).activations(input)
    del model.graph.output[:]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, found))
    assert list(found) == [node.output[0] for node in model.graph.node]
    assert_close(tuple(found.values()), reference(model, input))


def tangle(b, generator, rank):
    """Random layers on any earlier values: whatever fusion and the reuse of memory could trip over."""
    ones, spatial = [1] * rank, list(range(2, 2 + rank))
    values = [("x", 4)]

    def pick(channels=None):
        fitting = [value for value in values if channels in (None, value[1])]
        return fitting[-min(generator.geometric(0.5), len(fitting))]

    def layer(x, n):
        width, other, third = int(generator.choice([4, 8, 20])), pick(n)[0], pick()
        to_last, to_first = [0, *spatial, 1], [0, rank + 1, *range(1, rank + 1)]
        mode = str(generator.choice(["constant", "reflect", "edge"]))
        match generator.integers(24):
            case 0 | 1 | 2 | 3:
                return b.conv(x, n, width, int(generator.choice([1, 3])), rank=rank), width
            case 4:
                return b.ConvTranspose(x, b.normal(n, 4, *[3] * rank, scale=0.1), group=2, pads=ones * 2), 8
            case 5:
                return b.conv(b.Pad(x, [0, 0, *ones] * 2, mode=mode), n, n, rank=rank, auto_pad="VALID"), n
            case 6 | 7:
                return b.norm(x, n), n
            case 8 | 9:
                return getattr(b, generator.choice(["Relu", "LeakyRelu", "HardSigmoid", "Tanh", "HardSwish"]))(x), n
            case 10 | 11 | 12:
                return getattr(b, generator.choice(["Add", "Add", "Sub", "Max"]))(x, other), n
            case 13:
                return b.Mul(x, b.Sigmoid(other)), n
            case 14:
                operands = [x, b.normal(*[(), (n, *ones), (5,)][generator.integers(3)])]
                return getattr(b, generator.choice(["Add", "Sub", "Mul"]))(*operands[:: generator.choice([1, -1])]), n
            case 15 | 16 | 17:
                return b.Concat(x, third[0], axis=1), n + third[1]
            case 18:
                return b.Split(x, [2, n - 2], axis=1, outputs=2)[1] if n > 2 else x, max(n - 2, 2)
            case 19:
                groups = b.Reshape(x, [0, 2, n // 2, -1])
                return b.Reshape(b.Transpose(groups, perm=[0, 2, 1, 3]), b.Shape(x)), n
            case 20:
                product = b.MatMul(b.Transpose(x, perm=to_last), b.normal(n, width, scale=n**-0.5))
                return b.Transpose(b.Relu(b.Add(product, b.normal(width))), perm=to_first), width
            case 21:
                return b.Add(b.conv(b.GlobalAveragePool(x), n, n, 1, rank=rank), other), n
            case 22:
                return b.MaxPool(x, kernel_shape=[3] * rank, pads=ones * 2), n
        return b.PRelu(b.Slice(x, [-1], [-99], [-1], [-1]), b.normal(n, *ones)), n

    for _ in range(16):
        values.append(layer(*pick()))
    return b.model(*dict.fromkeys([values[-1][0], b.Identity(pick()[0])]))


@pytest.mark.parametrize("seed", range(200))
def test_tangled_graph(seed):
    rank = [2, 2, 1, 3][seed % 4]
    model = tangle(Builder(seed=seed), np.random.default_rng(seed), rank)
    input = random(1 + seed % 3, 4, *(2, 6, 5)[-rank:])
    expected, network = reference(model, input), load(model)
    assert_close(network(input), expected)
    assert_close(network(np.moveaxis(np.moveaxis(input, 1, -1).copy(), -1, 1)), expected)


@pytest.mark.parametrize("coordinates", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize(mode, coordinates, instruction_set):
    b, input = Builder(), random(2, 19, 10, 12)
    options = {"mode": mode, "coordinate_transformation_mode": coordinates, "nearest_mode": "floor"}
    sources = ["x", b.conv("x", 19, 19, 1)]
    sizes = [([1.0, 1, 2, 3],), ([1.0, 1, 1.1, 0.5],), ("", [2, 19, 7, 31])]
    model = b.model(*(b.Resize(source, "", *size, **options) for source in sources for size in sizes))
    assert_close(load(model)(input), reference(model, input))


@pytest.mark.parametrize("seed", range(40))
def test_windows(seed):
    b, generator, input = Builder(19, seed), np.random.default_rng(seed), random(2, 4, 11, 8)
    kernel, strides, dilations, ceil_mode, counts_padding = (
        generator.integers(*bounds).tolist() for bounds in [(3, 5, 2), (1, 4, 2), (1, 3, 2), (2,), (2,)]
    )
    padding = {"auto_pad": ["SAME_UPPER", "SAME_LOWER", "VALID"][seed % 3]}
    if seed % 2:
        padding = {"pads": generator.integers(0, 3, 4).tolist(), "dilations": dilations}
    window = {"kernel_shape": kernel, "strides": strides, **padding}
    pooling = {**window, "ceil_mode": ceil_mode * (seed % 2)}
    extras = [int(generator.integers(stride)) for stride in strides] if seed % 2 else [0, 0]
    model = b.model(
        b.Conv("x", b.normal(6, 2, *kernel), group=2, **window),
        b.norm(b.ConvTranspose("x", b.normal(4, 3, *kernel), b.normal(6), group=2, output_padding=extras, **window), 6),
        b.MaxPool("x", **pooling),
        b.AveragePool("x", count_include_pad=counts_padding, **pooling),
    )
    assert_close(load(model)(input), reference(model, input))


@pytest.mark.parametrize("opset", [9, 10])
def test_attributes_that_later_became_inputs(opset):
    b, input = Builder(opset), random(2, 4, 5, 6)
    resize = b.Upsample if opset == 9 else b.Resize
    outputs = [
        b.Clip("x", max=0.5),
        b.Pad("x", pads=[0, 1, 2, 0, 0, 0, -1, 3], value=1.5),
        b.Squeeze(b.Unsqueeze("x", axes=[0, 3]), axes=[3]),
        b.Slice("x", starts=[1], ends=[-1], axes=[2]) if opset == 9 else b.Slice("x", [1], [-1], [2]),
        *b.Split("x", split=[1, 3], axis=1, outputs=2),
        b.ReduceSum("x", axes=[1]),
        b.Softmax("x", axis=2),
        b.Dropout("x", ratio=0.3),
        resize("x", [1.0, 1, 2, 1.5]),
        resize("x", [1.0, 1, 2, 1.5], mode="linear"),
        resize("x", [1.0, 1, 1, 0.6 if opset == 10 else 3]),
    ]
    model = b.model(*outputs)
    assert_close(load(model)(input), reference(model, input))


@pytest.mark.parametrize("name", ["densenet121", "inception_v2", "shufflenet", "squeezenet"])
def test_light_model(name):
    """These come with ONNX, and have the structure of real exports."""
    folder = pathlib.Path(onnx.__file__).parent / "backend/test/data/light"
    expected = onnx.numpy_helper.to_array(onnx.load_tensor(folder / f"light_{name}_output_0.pb"))
    input = np.linspace(0, 1, 3 * 224 * 224, endpoint=False, dtype=np.float32).reshape(1, 3, 224, 224)
    assert_close(load(folder / f"light_{name}.onnx")(input), [expected], 2e-3)


@pytest.mark.parametrize("opset", [11, 14, 20])
def test_export_from_pytorch(opset):
    torch = pytest.importorskip("torch")
    nn, functional = torch.nn, torch.nn.functional

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(
                nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(8), nn.SiLU()
            )
            self.down = nn.Sequential(
                nn.MaxPool2d(2), nn.Conv2d(8, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.Hardswish()
            )
            self.up = nn.Sequential(nn.ConvTranspose2d(16, 16, 2, 2), nn.PReLU(16), nn.Conv2d(16, 8, 1), nn.GELU())
            self.mask = nn.Sequential(nn.Conv2d(32, 8, 3, padding=1), nn.ReLU6(), nn.PixelShuffle(2), nn.Softmax(1))
            self.head = nn.Sequential(nn.Dropout(), nn.Linear(16, 5))

        def forward(self, x):
            top = self.stem((x - 0.4) / 0.2)
            low = self.down(top)
            up = self.up(low)
            up = functional.pad(up, [0, top.size(3) - up.size(3), 0, top.size(2) - up.size(2)])
            wide = functional.interpolate(low, size=top.shape[2:], mode="bilinear", align_corners=True)
            mask = functional.interpolate(self.mask(torch.cat([top, up, wide], 1)), scale_factor=2)
            return mask, self.head(functional.adaptive_avg_pool2d(low, 1).view(x.size(0), -1))

    torch.manual_seed(0)
    model, file = Model().eval(), io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        names = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch", 2: "height", 3: "width"}}}
        torch.onnx.export(model, (torch.zeros(1, 3, 16, 16),), file, opset_version=opset, dynamo=False, **names)
    network = load(file.getvalue())
    for shape in [(1, 3, 16, 16), (2, 3, 21, 13)]:
        input = random(*shape)
        assert_close(network(input), [output.detach().numpy() for output in model(torch.from_numpy(input))])


def test_reshaped_values_stay_out_of_concatenations():
    b, input = Builder(), random(2, 3, 5, 6)
    viewed, copied = b.conv("x", 3, 4), b.Reshape(b.conv("x", 3, 4), [0, 4, 6, 5])
    flat = b.Flatten(b.Transpose(viewed, perm=[0, 2, 3, 1]))
    model = b.model(b.Neg(flat), b.Concat(viewed, b.conv("x", 3, 4), axis=1), b.Concat(copied, copied, axis=2))
    assert_close(load(model)(input), reference(model, input))


def test_normalisations_of_channels_last_activations():
    b = Builder(opset=21)
    grouped = b.GroupNormalization(b.conv("x", 3, 12), b.normal(12), b.normal(12), num_groups=3)
    pixels = b.LayerNormalization(b.Transpose(b.Relu(grouped), perm=[0, 2, 3, 1]), b.normal(12), b.normal(12))
    planes = b.LayerNormalization(b.conv(grouped, 12, 4), b.normal(9, 7), axis=2)
    model, input = b.model(b.Div(pixels, b.ReduceL2(pixels, [3])), planes), random(2, 3, 9, 7)
    assert_close(load(model)(input), reference(model, input))

"""`accelerate`, on whole models."""

import copy
import io
import pickle
import shutil

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

import fastconv.torch  # noqa: E402
from fastconv.torch import accelerate  # noqa: E402


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.features = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2),
            nn.Conv2d(8, 8, 3, padding="same", bias=False), nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(2),
        )  # fmt: skip
        self.head = nn.Linear(32, 4)

    def forward(self, input):
        return self.head(self.features(input).view(len(input), -1))


@pytest.fixture
def images():
    return torch.randn(4, 3, 12, 12, generator=torch.Generator().manual_seed(1))


def test_training_gives_the_same_model(images):
    def train(prepare):
        model = Network().double()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        assert prepare(model) is model
        for _ in range(3):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images.double()), torch.arange(4)).backward()
            optimizer.step()
        return model.state_dict()

    torch.testing.assert_close(train(accelerate), train(lambda model: model))


LAYERS = {
    "Conv": [(4, 6, 3, 2, 1), (4, 6, 2, 1, "same", 1, 2, False, "reflect"), (4, 6, 3, 1, 2, 1, 1, True, "circular")],
    "ConvTranspose": [(4, 6, 3, 2, 1, 1, 2, True, 2)],
    "MaxPool": [(2,), (3, 2, 1, 2, False, True)],
    "AvgPool": [(2,), (3, 2, 1, True, False)],
    "AdaptiveAvgPool": [(3,)],
    "AdaptiveMaxPool": [(3,)],
}


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(("name", "arguments"), [(name, each) for name in LAYERS for each in LAYERS[name]], ids=str)
def test_every_layer(name, arguments, rank):
    layer = getattr(nn, f"{name}{rank}d")(*arguments).double()
    input = torch.randn(2, 4, *[6] * rank, dtype=torch.float64, requires_grad=True)
    expected, description = layer(input), repr(layer)
    actual = accelerate(layer)(input)
    assert type(actual.grad_fn).__name__.startswith("Fastconv")
    assert repr(layer) == description
    torch.testing.assert_close(actual, expected)


def test_indices_and_output_sizes(images):
    pool, unpool, upsample = nn.MaxPool2d(2, return_indices=True), nn.MaxUnpool2d(2), nn.ConvTranspose2d(3, 2, 3, 2)
    expected = upsample(unpool(*pool(images)), output_size=(26, 25))
    torch.testing.assert_close(accelerate(upsample)(unpool(*accelerate(pool)(images)), output_size=(26, 25)), expected)


def test_subclasses_are_left_alone_and_hooks_stay(images):
    class Custom(nn.Conv2d):
        pass

    model, calls = nn.Sequential(Custom(3, 3, 1), nn.Conv2d(3, 3, 1)), []
    model[1].register_forward_hook(lambda layer, *_: calls.append(type(layer)))
    accelerate(accelerate(model))(images)
    assert type(model[0]) is Custom
    assert calls == [fastconv.torch.Conv2d]
    with pytest.raises(TypeError, match=r"torch\.nn\.Module, got OrderedDict"):
        accelerate(model.state_dict())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_accelerated_too(duplicate, images):
    model = accelerate(Network())
    twin = duplicate(model)
    assert type(twin.features[0]) is fastconv.torch.Conv2d
    with torch.inference_mode():
        assert torch.equal(twin(images), model(images))


def test_checkpoints_need_no_fastconv():
    file = io.BytesIO()
    torch.save(accelerate(Network()).state_dict(), file)
    assert b"fastconv" not in file.getvalue()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("tracer", ["export", "trace", "fx"])
def test_exported_models_hold_the_operators_of_pytorch(tracer, images):
    model = accelerate(Network()).features.eval()
    if tracer == "export":
        exported = torch.export.export(model, (images,)).module()
    else:
        exported = torch.jit.trace(model, images) if tracer == "trace" else torch.fx.symbolic_trace(model)
    code = str(exported.inlined_graph) if tracer == "trace" else exported.code
    assert not any(name in code for name in ("ops.fastconv", "fastconv::", "PythonOp"))
    torch.testing.assert_close(exported(images + 1), model(images + 1))


@pytest.mark.skipif(not shutil.which("g++"), reason="PyTorch's compiler needs g++")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_compiled_model_trains_on_any_size(images):
    def gradients(model, input):
        return torch.autograd.grad(model(input), list(model.parameters()), torch.ones(len(input), 8, 2, 2))

    # Without pointwise layers, the compiler has no C++ of its own to build, which would take long.
    plain = nn.Sequential(nn.Conv2d(3, 8, 3), nn.MaxPool2d(2), nn.Conv2d(8, 8, 1), nn.AdaptiveAvgPool2d(2))
    torch.compiler.reset()
    compiled = torch.compile(accelerate(copy.deepcopy(plain)), fullgraph=True, dynamic=True)
    torch.testing.assert_close(gradients(compiled, images), gradients(plain, images))
    smaller = images[:2, :, :10, :10].clone()
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(gradients(compiled, smaller), gradients(plain, smaller))

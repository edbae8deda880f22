"""`accelerate`, on whole models."""

import copy
import io
import pickle
import shutil
import subprocess
import sys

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


@pytest.fixture(params=[12, 32, 128])
def images(request):
    """The size limits leave all layers to PyTorch at the first size, some at the second, and none at the third."""
    return torch.randn(4, 3, request.param, request.param, generator=torch.Generator().manual_seed(1))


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
    input = torch.randn(2, 4, *[(20_000, 150, 28)[rank - 1]] * rank, dtype=torch.float64, requires_grad=True)
    expected, description = layer(input), repr(layer)
    actual = accelerate(layer)(input)
    assert type(actual.grad_fn).__name__.startswith("Fastconv")
    assert repr(layer) == description
    torch.testing.assert_close(actual, expected)


def test_indices_and_output_sizes(images):
    pool, unpool, upsample = nn.MaxPool2d(2, return_indices=True), nn.MaxUnpool2d(2), nn.ConvTranspose2d(3, 2, 3, 2)
    size = (2 * images.size(2) + 2, 2 * images.size(3) + 1)
    expected = upsample(unpool(*pool(images)), output_size=size)
    torch.testing.assert_close(accelerate(upsample)(unpool(*accelerate(pool)(images)), output_size=size), expected)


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


def test_it_says_what_it_switched_and_skipped(capsys):
    class Custom(nn.MaxPool1d):
        pass

    normalized = nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 3, 1))
    model = nn.Sequential(Network(), nn.LazyConv2d(3, 1), nn.Sequential(normalized, Custom(2)))
    accelerate(model)
    assert not capsys.readouterr().out
    accelerate(model, verbose=True)
    assert capsys.readouterr().out.splitlines() == [
        "layers switched to fastconv: 4, skipped: 3",
        "  1 (LazyConv2d): it is lazy, and has not been called yet",
        "  2.0 (ParametrizedConv1d): it is parametrized",
        "  2.1 (Custom): it is of a subclass",
    ]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_accelerated_too(duplicate, images):
    model = accelerate(Network())
    copied = duplicate(model)
    assert type(copied.features[0]) is fastconv.torch.Conv2d
    with torch.inference_mode():
        assert torch.equal(copied(images), model(images))


def test_checkpoints_need_no_fastconv():
    file = io.BytesIO()
    torch.save(accelerate(Network()).state_dict(), file)
    assert b"fastconv" not in file.getvalue()


quiet_tracers = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "error::torch.jit.TracerWarning"
)


@quiet_tracers
@pytest.mark.parametrize("shape", [(1, 3, 32, 32), (8, 3, 32, 32), (1, 3, 8, 8), (2, 3, 128, 128)])
def test_a_trace_of_the_model_in_the_manual_is_saved_and_takes_other_sizes(shape):
    torch.manual_seed(0)
    plain, file = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2)), io.BytesIO()
    torch.jit.save(torch.jit.trace(accelerate(copy.deepcopy(plain)), torch.randn(shape)), file)
    other = torch.randn(3, 3, 50, 40)
    assert torch.equal(torch.jit.load(io.BytesIO(file.getvalue()))(other), plain(other))


@quiet_tracers
def test_an_onnx_file_is_that_of_the_plain_model(images):
    onnx, found = pytest.importorskip("onnx"), []
    for model in (Network(), accelerate(Network())):
        file = io.BytesIO()
        torch.onnx.export(model.features[:-1], (images,), file, dynamo=False)
        found.append([(node.op_type, node.attribute) for node in onnx.load_from_string(file.getvalue()).graph.node])
    assert found[0] == found[1] and found[0][0][0] == "Conv"


@quiet_tracers
def test_an_export_with_a_dynamic_batch(images):
    model = accelerate(Network()).features.eval()
    exported = torch.export.export(model, (images,), dynamic_shapes=[{0: torch.export.Dim("batch")}]).module()
    torch.testing.assert_close(exported(images[:3]), model(images[:3]))


@quiet_tracers
@pytest.mark.parametrize("tracer", ["export", "strict export", "trace", "fx"])
def test_exported_models_hold_the_operators_of_pytorch(tracer, images):
    model = accelerate(Network()).features.eval()
    if "export" in tracer:
        exported = torch.export.export(model, (images,), strict="strict" in tracer).module()
    else:
        exported = torch.jit.trace(model, images) if tracer == "trace" else torch.fx.symbolic_trace(model)
    code = str(exported.inlined_graph) if tracer == "trace" else exported.code
    assert not any(name in code for name in ("ops.fastconv", "fastconv::", "PythonOp"))
    torch.testing.assert_close(exported(images + 1), model(images + 1))


@pytest.mark.skipif(not shutil.which("g++"), reason="PyTorch's compiler needs g++")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("images", [12], indirect=True)  # The compiler knows no size limits.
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


SHARDED = """
import copy, sys, torch, fastconv.torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

distributed.init_process_group("gloo", store=distributed.FileStore(sys.argv[1], 2), rank=int(sys.argv[2]), world_size=2)
torch.manual_seed(0)
plain = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 8, 3)).double()
model, mesh = fastconv.torch.accelerate(copy.deepcopy(plain)), init_device_mesh("cpu", (2,))
for part in (model[0], model):
    fully_shard(part, mesh=mesh)
images = torch.randn(8, 3, 32, 32, dtype=torch.float64)
for each in (plain, model):
    optimizer = torch.optim.SGD(each.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        each(images).square().mean().backward()
        optimizer.step()
assert isinstance(model[0], fastconv.torch.Conv2d)
torch.testing.assert_close([part.full_tensor() for part in model.parameters()], list(plain.parameters()))
distributed.destroy_process_group()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_a_sharded_model_trains(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    command = [sys.executable, "-c", SHARDED, tmp_path / "store"]
    ranks = [subprocess.Popen([*command, rank], stderr=subprocess.PIPE, text=True) for rank in "01"]
    try:
        errors = [rank.communicate(timeout=600)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0], errors


@pytest.mark.parametrize("version", ["1.13.1", "2.3.0", "2.6.0+cpu"])
def test_an_older_pytorch_is_refused(version, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.delitem(sys.modules, "fastconv.torch")
    with pytest.raises(ImportError, match=rf"needs PyTorch 2\.7 or later, and {version[:3]}"):
        __import__("fastconv.torch")

"""`torch.compile(backend="fastconv")` with gradients behaves as eager mode does."""

import platform
import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from compiling import MODELS, ConvNeXt, ResNet, assert_close, compiled, explained, made, unit  # noqa: E402
from torch import nn  # noqa: E402


def images(seed=1, shape=(4, 3, 16, 20)):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def assert_as_eager(kind, use, left=(), **options):
    """`use` takes the callable and the model. What it returns must agree, and the gradients and the state too."""
    ours, theirs = made(kind).double(), made(kind).double()
    actual, report = explained(use, compiled(ours, **options), ours)
    assert report.parts and {call.operator for call in report.left} <= {"add_", *left}  # batch norms count batches
    assert_close(actual, use(theirs, theirs))
    assert_close([gradients(ours), ours.state_dict()], [gradients(theirs), theirs.state_dict()])
    return report


@pytest.mark.parametrize("kind", MODELS)
def test_a_model_trains_as_one_part(kind):
    def train(call, model):
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.05, 0.9, fused=True), []
        for step in range(3):
            optimizer.zero_grad()
            output = call(images(step))
            losses.append((output - images(9, output.shape)).square().mean())
            losses[-1].backward()
            optimizer.step()
        return losses, output.stride()

    assert assert_as_eager(kind, train).parts == 3


def test_a_whole_step_is_compiled():
    def step(model, batch):
        loss = nn.functional.cross_entropy(model(batch), torch.arange(4))
        loss.backward()
        return loss

    ours, theirs = made(ResNet).double(), made(ResNet).double()
    loss, report = explained(compiled(step), ours, images())
    assert (report.parts, report.graphs) == (1, 1)
    assert_close([loss, gradients(ours)], [step(theirs, images()), gradients(theirs)])


def test_float32_in_channels_last():
    model, batch = made(ConvNeXt).to(memory_format=torch.channels_last), images().float().requires_grad_()
    output, report = explained(compiled(model), batch)
    assert (report.parts, report.left) == (1, ())
    leaves = [batch, *model.parameters()]
    assert_close(*(torch.autograd.grad(each.square().sum(), leaves) for each in (output, model(batch))))


@pytest.mark.parametrize("learns", [False, True])
def test_fast_precision(learns):
    model, batch = made(lambda: nn.Sequential(nn.Conv2d(256, 256, 1), nn.GELU())), images(1, (2, 256, 16, 16)).float()
    with torch.set_grad_enabled(learns):
        full, fast = (compiled(model, options={"precision": precision})(batch) for precision in ("full", "fast"))
    assert_close(full, model(batch))
    assert_close(fast, full, 2e-3)
    error = ((fast - full).abs().max() / full.abs().max()).item()
    assert error > 1e-5 or platform.machine() != "x86_64"  # Elsewhere float32 is as fast, and is kept.


def test_modes_alternate_and_gradients_accumulate():
    def use(call, model):
        results = []
        for step, (trains, learns) in enumerate([(1, 1), (0, 0), (1, 1), (0, 0), (0, 1), (1, 0), (1, 0), (0, 0)]):
            model.train(bool(trains))
            with torch.set_grad_enabled(bool(learns)):
                results.append(call(images(step)))
            if learns:
                results[-1].square().sum().backward()
        return results

    assert_as_eager(ResNet, use)


def test_sizes_change_between_forward_and_backward():
    def use(call, model):
        outputs = [call(images(0, shape)) for shape in [(2, 3, 16, 20), (5, 3, 11, 13), (2, 3, 16, 20)]]
        for output in (outputs[1], outputs[0], outputs[2]):
            output.square().sum().backward()
        return outputs

    assert_as_eager(ResNet, use, dynamic=True)


def test_layers_are_unfrozen_one_after_another():
    def use(call, model):
        model.requires_grad_(False)
        outputs = [call(images()), call(images())]
        for layer in (model.mlp, model.stem):
            layer.requires_grad_()
            call(images()).square().sum().backward()
        return outputs

    assert_as_eager(ConvNeXt, use)


class Noisy(nn.Module):
    """With dropout, stochastic depth, a layer that runs twice, and one that is frozen."""

    def __init__(self):
        super().__init__()
        self.first, self.shared, self.last = unit(3, 8).requires_grad_(False), unit(8, 8), nn.Conv2d(8, 2, 1)
        self.channels, self.elements = nn.Dropout2d(0.3), nn.Dropout(0.2, inplace=True)

    def forward(self, x):
        x = self.channels(self.first(x))
        x = x + self.shared(self.shared(x)) * x.new_empty(len(x), 1, 1, 1).bernoulli_(0.7).div_(0.7)
        return self.elements(self.last(x))


def test_dropout_repeats_under_a_seed():
    def use(call, model):
        torch.manual_seed(5)
        outputs = [call(images()), call(images())]
        assert not torch.equal(*outputs)
        sum(outputs).square().sum().backward()
        return outputs, torch.rand(1)

    assert_as_eager(Noisy, use, ["dropout", "dropout2d", "empty", "bernoulli_"])


def test_hooks_see_whole_gradients():
    def use(call, model):
        features, seen = [], []
        model.stem.register_forward_hook(lambda layer, inputs, output: features.append(output))
        model.body[0].register_full_backward_hook(lambda layer, inputs, outputs: seen.append(outputs[0]))
        model.head[2].weight.register_hook(lambda gradient: 2 * gradient)
        output = call(images())
        features[0].retain_grad()
        output.square().sum().backward()
        return features[0].grad, seen

    assert_as_eager(ResNet, use, ["iadd", "relu"])  # They change an input of the graph after the backward hook.


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.first, self.second = unit(3, 4), nn.Conv2d(4, 2, 1), nn.Conv2d(4, 2, 1)

    def forward(self, x):
        features = self.body(x)
        with torch.no_grad():
            constant = self.first(features)
        return self.first(features) * constant, self.second(features), self.second(features).detach() + 1


def test_an_unused_head_gets_no_gradient():
    def use(call, model):
        outputs = call(images())
        outputs[0].sum().backward()
        assert model.second.weight.grad is None
        return [output.requires_grad for output in outputs]

    assert_as_eager(Heads, use)


def test_backward_twice_and_second_derivatives():
    def use(call, model):
        batch = images().requires_grad_()
        first, second, _ = call(batch)
        first.sum().backward(retain_graph=True)
        (slopes,) = torch.autograd.grad(second.square().sum(), batch, create_graph=True)
        (slopes.square().sum() + second.sum()).backward()
        with pytest.raises(RuntimeError, match="a second time"):
            second.sum().backward()
        return slopes, batch.grad

    assert_as_eager(Heads, use)


def test_a_weight_that_changes_before_backward_is_an_error():
    model = made(ConvNeXt).double()
    loss = compiled(model)(images()).sum()
    with torch.no_grad():
        model.depthwise.weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_averaged_teacher_is_right_and_is_not_frozen_at_every_step():
    student = made(ResNet).double()
    teacher, frozen = made(ResNet, 1).double().eval(), []
    fast = compiled(teacher)
    for _ in range(8):
        with torch.no_grad():
            for average, weight in zip(teacher.parameters(), student.parameters(), strict=True):
                average.data = 0.9 * average.data + 0.1 * weight.data
            output, report = explained(fast, images())
            assert_close(output, teacher(images()))
        assert report.left == ()
        frozen.append(report.compared_bytes > 0)
    assert frozen == [True] * 3 + [False] * 5


def test_checkpointing_and_functions_with_their_own_gradient():
    class Reversal(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, gradient):
            return -gradient

    class Model(ConvNeXt):
        def forward(self, x):
            x = torch.utils.checkpoint.checkpoint(self.depthwise, Reversal.apply(self.stem(x)), use_reentrant=False)
            return self.mlp(x.permute(0, 2, 3, 1))

    left = ["autograd_function_apply", "tag_activation_checkpoint"]
    assert_as_eager(Model, lambda call, model: call(images()).square().sum().backward(), left)


PARALLEL = """
import sys, torch
from torch import distributed, nn
from compiling import assert_close, explained, made, unit

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(unit(3, 128), unit(128, 128), unit(128, 128), nn.Conv2d(128, 2, 1))

    def forward(self, x):
        return self.layers(x)

rank = int(sys.argv[2])
distributed.init_process_group("gloo", store=distributed.FileStore(sys.argv[1], 2), rank=rank, world_size=2)
found = []
for way in ("eager", "outside", "inside"):
    model = made(Model).double()
    inner = torch.compile(model, backend="fastconv") if way == "inside" else model
    # Small buckets make PyTorch split the graph.
    parallel = nn.parallel.DistributedDataParallel(inner, bucket_cap_mb=1)
    call = torch.compile(parallel, backend="fastconv") if way == "outside" else parallel
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(rank)
    for _ in range(3):
        optimizer.zero_grad()
        images = torch.randn(2, 3, 6, 6, dtype=torch.float64)
        output, report = (call(images), None) if way == "eager" else explained(call, images)
        output.square().mean().backward()
        optimizer.step()
    assert report is None or (report.operators == 10 and report.graphs > (way == "outside")), report
    found.append(model.state_dict())
assert_close(found[1:], [found[0]] * 2)
distributed.destroy_process_group()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_distributed_data_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    command, folder = [sys.executable, "-c", PARALLEL, tmp_path / "store"], Path(__file__).parent
    ranks = [subprocess.Popen([*command, rank], stderr=subprocess.PIPE, text=True, cwd=folder) for rank in "01"]
    try:
        errors = [rank.communicate(timeout=300)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0], errors

"""`torch.compile(backend="fastconv")` without gradients: whole models, sizes, cuts, and weights that change."""

import copy
import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from compiling import MODELS, ResNet, UNet, assert_close, compiled, explained, made  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402

import fastconv.torch  # noqa: E402


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def images():
    return torch.randn(2, 3, 16, 20, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=["first", "last"])
def test_a_model_is_one_part_and_keeps_its_strides(kind, memory_format, images):
    model, images = made(kind).eval().to(memory_format=memory_format), images.to(memory_format=memory_format)
    actual, report = explained(compiled(model), images)
    assert (report.parts, report.left) == (1, ())
    assert_close(actual, model(images))
    assert actual.stride() == model(images).stride()


@pytest.mark.parametrize(("kind", "dynamic"), [(ResNet, True), (UNet, None), (MODELS[-1], None)])
def test_sizes_change(kind, dynamic):
    model = made(kind).eval().double()
    fast = compiled(model, dynamic=dynamic)
    for index, shape in enumerate([(2, 3, 16, 20), (4, 3, 24, 29), (5, 3, 17, 31), (2, 3, 40, 16), (5, 3, 17, 31)]):
        images = torch.randn(shape, dtype=torch.float64)
        with torch.compiler.set_stance("fail_on_recompile" if index > 1 else "default"):
            actual, report = explained(fast, images)
        assert (report.parts, report.left) == (1, ())
        assert_close(actual, model(images))


def test_the_backend_is_found_without_an_import_or_a_compiler():
    code = """if True:
        import sys, torch
        model, x = torch.nn.Conv2d(3, 4, 3), torch.randn(1, 3, 9, 9)
        assert "fastconv" not in sys.modules
        with torch.inference_mode():
            torch.testing.assert_close(torch.compile(model, backend="fastconv")(x), model(x))
        assert "fastconv.torch" in sys.modules
    """
    subprocess.run(["env", "CXX=false", "PATH=", sys.executable, "-c", code], check=True)


class Cut(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 1)

    def forward(self, x):
        y = self.first(x).relu()
        ramp = torch.arange(4.0)
        return self.second(torch.cumsum(y * ramp.view(4, 1, 1), 2)) + y


def test_the_report_says_what_stayed(images):
    model = made(Cut)
    actual, report = explained(compiled(model), images)
    assert_close(actual, model(images))
    assert (report.operators, report.parts, report.graphs) == (5, 2, 1)
    assert [left.operator for left in report.left] == ["arange", "cumsum"]
    line = Cut.forward.__code__.co_firstlineno + 3
    assert f"1 cumsum: fastconv has no such operator (test_compile_inference.py:{line})" in str(report)
    with pytest.raises(ValueError, match="ran no graph"):
        fastconv.torch.explain(model, images)


@pytest.mark.parametrize("options", [{"options": {"speed": 11}}, {"mode": "max-autotune"}], ids=["speed", "mode"])
def test_unknown_options_are_refused(options, images):
    with pytest.raises(Exception, match=r"fastconv backend has no .*(speed|max-autotune)"):
        compiled(made(Cut), **options)(images)


def through_a_view(layer, x):
    y = layer(x)
    y[:, :1].relu_()
    return layer(y)


def with_an_earlier_view(layer, x):
    y = layer(x)
    flat = y.flatten(2)
    y += 1
    return flat, layer(y)


def without_using_the_result(layer, x):
    y = layer(x)
    before = y * 2
    y.relu_()
    y.mul_(y)
    return before, layer(y)


def into_the_input(layer, x):
    y = layer(x)
    x.add_(y)
    return layer(x)


def by_assignment(layer, x):
    y = layer(x)
    z = layer(y)
    y[0] = 3
    return layer(y) + z


def into_a_weight(layer, x):
    y = layer(x)
    layer.weight.mul_(0.5)
    return layer(y)


def after_idle_dropout(layer, x):
    y = layer(x)
    functional.dropout(y, 0.5, False).relu_()
    return layer(y)


def of_the_shape(layer, x):
    y = layer(x)
    z = layer(y)
    y.transpose_(2, 3)
    return layer(y), z


def into_out(layer, x):
    y = layer(x)
    z = layer(y)
    torch.add(z, 1, out=y)
    return layer(y) + z


@pytest.mark.parametrize(
    "function",
    [
        *(through_a_view, with_an_earlier_view, without_using_the_result, into_the_input, by_assignment),
        *(into_a_weight, after_idle_dropout, of_the_shape, into_out),
    ],
)
def test_changes_in_place(function, images):
    found = []
    for each in (compiled(function), function):
        layer, x = made(lambda: nn.Conv2d(3, 3, 3, padding=1)), images.clone()
        found.append([each(layer, x), each(layer, x), x, layer.weight])
    assert_close(*found)


def test_results_share_memory_as_in_eager_mode(images):
    layer = nn.Conv2d(3, 3, 1)
    whole, row, copied, given = compiled(lambda x: ((y := layer(x)), y[0], y.clone(), x.flatten(1)))(images)
    whole.fill_(7)
    assert (row == 7).all() and (copied != 7).all() and given.data_ptr() == images.data_ptr()


def fused_step(model):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.Adam(model.parameters(), 0.1, fused=True).step()


def through_a_freed_storage(model):
    """As sharded training does."""
    weight = model.body[1].weight
    values, storage = weight * 2, weight.untyped_storage()
    storage.resize_(0)
    storage.resize_(values.nbytes)
    weight.data.copy_(values)


def grown_and_shrunk(model):
    weight = model.body[1].weight
    values = weight * 2
    weight.data = weight.data.resize_(2, *values.shape)[1].copy_(values)


def in_shared_memory(model):
    model.share_memory().body[1].weight.data.neg_()


CHANGES = {
    "in place": lambda model: model.body[1].weight.mul_(2),
    "one element of data": lambda model: model.body[1].weight.data[5, 5, 1, 1:2].add_(9),
    "new data": lambda model: setattr(model.body[1].weight, "data", model.body[1].weight * 2),
    "new parameter": lambda model: setattr(model.body[1], "weight", nn.Parameter(model.body[1].weight * 2)),
    "transposed data": lambda model: setattr(model.body[1].weight, "data", model.body[1].weight.data.mT),
    "another order": lambda model: model.to(memory_format=torch.channels_last).head[2].bias.add_(1),
    "a new NumPy view": lambda model: model.body[1].weight.detach().numpy().fill(0.01),
    "a bias": lambda model: model.head[2].bias.data.add_(1),
    "a buffer": lambda model: model.body[2].running_var.data.mul_(4),
    "a training pass": lambda model: (model.train()(torch.randn(2, 3, 8, 8)), model.eval()),
    "load_state_dict": lambda model: model.load_state_dict(made(ResNet, 1).state_dict()),
    "assigned state": lambda model: model.load_state_dict(made(ResNet, 1).state_dict(), assign=True),
    "a fused optimiser": fused_step,
    "a freed storage": through_a_freed_storage,
    "a larger storage": grown_and_shrunk,
    "shared memory": in_shared_memory,
}


def test_changed_weights_are_seen_at_the_next_call(images):
    torch.compiler.reset()
    for name, change in CHANGES.items():
        model = made(ResNet).eval()
        fast = torch.compile(model, backend="fastconv")
        before = fast(images)
        assert torch.equal(fast(images), before)
        change(model)
        actual, report = explained(fast, images)
        assert report.parts == 1 and not torch.allclose(actual, before), name
        assert_close(actual, model(images))


@pytest.mark.parametrize("share", [lambda tensor: tensor.detach().numpy(), lambda x: np.from_dlpack(x.detach())])
def test_a_write_through_an_older_array_is_seen(share, images):
    model = made(ResNet).eval()
    array, fast = share(model.body[1].weight), compiled(model)
    for _ in range(3):
        assert_close(fast(images), model(images))
        array[3] += 1


def test_large_weights_are_not_read_at_every_call(images):
    model = made(ResNet).eval()
    fast, large = compiled(model), model.body[1].weight.nbytes
    address = model.body[1].weight.data_ptr()
    assert explained(fast, images)[1].compared_bytes < large
    state = model.state_dict()
    torch.save(state, io.BytesIO())
    assert explained(fast, images)[1].compared_bytes > 2 * large
    del state
    assert explained(fast, images)[1].compared_bytes < large
    assert model.body[1].weight.data_ptr() == address


def test_a_weight_of_another_dtype_is_an_error_as_in_eager_mode(images):
    model = made(ResNet).eval()
    fast = compiled(model)
    fast(images)
    model.body[1].half()
    with pytest.raises(RuntimeError, match=r"[Hh]alf|float16"):
        fast(images)


def test_weights_are_frozen_and_buffers_updated_when_the_default_compiler_is_set_to_freeze(images):
    class Counting(ResNet):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(5))

        def forward(self, x):
            return super().forward(x) + self.total.add_(1)

    model = made(Counting).eval()
    eager = copy.deepcopy(model)
    with torch._inductor.config.patch(freezing=True):
        fast = compiled(model)
        for _ in range(3):
            output, report = explained(fast, images)
            assert_close([output, model.total], [eager(images), eager.total])
            assert report.compared_bytes > 0
            for each in (model, eager):
                each.body[1].weight.data.mul_(2)


def test_two_graphs_both_see_a_change(images):
    model = made(ResNet).eval()
    whole, body = compiled(model), torch.compile(lambda x: model.body(model.stem(x)), backend="fastconv")
    for _ in range(2):
        assert_close([whole(images), body(images)], [model(images), model.body(model.stem(images))])
        model.body[1].weight.data.neg_()


def test_models_that_share_a_graph_can_swap_weights(images):
    models = [made(ResNet, seed).eval() for seed in (0, 1)]
    fast = compiled(lambda model, x: model(x))
    for _ in range(2):
        assert_close([fast(model, images) for model in models], [model(images) for model in models])
        first, second = (model.body[1].weight for model in models)
        first.data, second.data = second.data, first.data


def test_threads_call_at_once(images):
    model = made(ResNet).eval()
    fast = torch.no_grad()(compiled(model))
    fast(images)
    model.body[1].weight.data.neg_()
    batches = [images * scale for scale in range(8)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(fast, batches)), list(map(model, batches)))


def test_hooks_run(images):
    model, seen = made(ResNet).eval(), []
    model.stem.register_forward_hook(lambda layer, inputs, output: seen.append(output))
    model.body[0].register_forward_pre_hook(lambda layer, inputs: inputs[0] * 2)
    assert_close(compiled(model)(images), model(images))
    assert_close(*seen)


def test_an_accelerated_model_is_one_part_too(images):
    model = made(ResNet).eval()
    actual, report = explained(compiled(fastconv.torch.accelerate(copy.deepcopy(model))), images)
    assert (report.parts, report.left) == (1, ())
    assert_close(actual, model(images))


def test_other_dtypes_and_empty_batches_stay_with_pytorch(images):
    model = made(Cut)
    fast = compiled(model)
    with torch.autocast("cpu"):
        actual, report = explained(fast, images)
        assert torch.equal(actual, model(images)) and "bfloat16" in str(report)
    assert fast(images[:0]).shape == (0, 4, 14, 18)


@torch.no_grad()
def test_weights_that_are_standardised_by_a_batch_norm():
    class Standardised(torch.nn.Conv2d):
        def forward(self, images):
            rows = torch.nn.functional.batch_norm(self.weight.reshape(1, 8, -1), None, None, self.bias, training=True)
            return torch.nn.functional.conv2d(images, rows.reshape_as(self.weight))

    model = Standardised(3, 8, 3)
    fast = torch.compile(model, backend="fastconv", dynamic=True)
    for side in (9, 12, 7, 10):
        images = torch.randn(2, 3, side, side)
        torch.testing.assert_close(fast(images), model(images), atol=1e-4, rtol=1e-4)

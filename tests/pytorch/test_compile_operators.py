"""Each operator of the compiler's table against PyTorch's own, in the ways that people spell it."""

import pytest

torch = pytest.importorskip("torch")

from compiling import assert_close, compiled, explained  # noqa: E402
from torch.nn import functional as F  # noqa: E402

# Each is a Python expression of x (2, 4, 6, 7), of w (4, 4, 3, 3), and of the positive vectors u and v (4,).
OURS = {
    "activations": """
        F.relu(x); torch.relu(x); (x * 1).relu_(); F.relu6(4 * x); F.silu(x * 1, True); F.mish(x); x.sigmoid()
        torch.tanh(x); F.hardswish(4 * x); F.hardsigmoid(4 * x); F.gelu(x); F.gelu(x, approximate="tanh")
        F.leaky_relu(x); F.leaky_relu(x, -0.2); F.leaky_relu_(x * 1, 0.2)
        F.hardtanh_(x * 1, 0, 2); F.prelu(x, u); F.prelu(x, u[:1]); x.clamp(min=0.1)
        torch.clip(x, -1, 1); x.clamp_min(0.5); F.hardtanh(x); F.elu(x, 0.5); (u - u.detach()).clamp(0, 1)
        F.dropout(x, 0.5, False)
        F.dropout1d(x[0], 0.0); F.dropout2d(x, training=False); F.dropout3d(x, 0.0)
    """,
    "arithmetic": """
        x + 1; 2 - x; x - w[0, 0, 0, 0]; torch.add(x, x, alpha=2); x.sub(3, alpha=2); x * u[:, None, None]; x / 3
        1 / u; torch.div(u, v); torch.addcmul(u, u, v, value=2); x**2; u.pow(-1.5); x.exp(); u.log(); u.sqrt()
        x.sin(); x.cos(); abs(x); -x; u.reciprocal(); x.erf(); x.square(); u.rsqrt(); torch.maximum(u, v)
        u.minimum(v); x.sum(); x.sum(-1); x.mean((2, 3), keepdim=True); x.mean(dim=[]); x.amax(1); x.amin((0, 2), True)
        x.var(1); x.var((2, 3), False, True); torch.var(x, dim=0, correction=0); x.var(False); x.softmax(1)
        F.log_softmax(x, dim=-1); u**0.3; x.norm(dim=(2, 3), keepdim=True); torch.norm(x * 0, 2, 1); F.normalize(x)
    """,
    "views": """
        x.reshape(2, -1); x.view((8, 42)); torch.reshape(x, shape=[-1]); w.view_as(w); u.reshape_as(v); x.flatten(1)
        torch.flatten(x, 1, 2); x.unflatten(1, (2, -1)); x[:1].squeeze(); x[:1, :1].squeeze((1, 2)); x.unsqueeze(-1)
        x.permute(0, 2, 3, 1); torch.permute(x, [3, -2, 1, 0]); x.transpose(1, -1); x.swapaxes(0, 1); x.mT; x[0, 0].T
        x[0, 0].t(); u.expand(3, -1); u[:, None, None].expand_as(x); x[-1, ..., None, 1::2]; x[:, 1:-1, 2]; x[None]
        x.narrow(2, -3, 2); x.split(4, 3)[1]; torch.split(x, [1, 3], dim=1)[1]; x.chunk(3, 1)[-1]; x.unbind(2)[3]
        x.mT.contiguous(); x.clone(); x.to(x.dtype); x.type(x.dtype); x.type_as(w); x.cpu(); x * x.detach()
    """,
    "movement": """
        torch.cat([x, 2 * x], 1); torch.concat((x, x), dim=-1); torch.stack([u, v], -1); x.repeat(1, 2, 1, 3)
        u.repeat(2, 2); torch.roll(x, (1, -9), (2, 3)); x.roll(4, 1); F.pixel_shuffle(x, 2)
        F.pixel_unshuffle(x[..., 1:], 3); F.pad(x, (1, 2)); F.pad(x, (-1, 2, 1, 0, 1, 1), value=3.0)
        F.pad(x, (1, 2, 3, 0), "reflect"); F.pad(x, (1, 2, 3, 0), "replicate"); F.pad(x, (1, 2, 3, 0), "circular")
        F.interpolate(x, scale_factor=2); F.interpolate(x, (4, 23)); F.interpolate(x, scale_factor=(1.7, 0.6))
        F.interpolate(x, 9, mode="bilinear"); F.interpolate(x, (1, 15), mode="bilinear", align_corners=True)
        F.interpolate(x, scale_factor=1.7, mode="bilinear"); F.interpolate(x[0], 1, mode="linear")
        F.interpolate(x, scale_factor=1.7, mode="bilinear", recompute_scale_factor=True)
        F.interpolate(x[None], scale_factor=2, mode="trilinear")
    """,
    "layers": """
        F.conv2d(x, w, u, 2, 1); F.conv2d(x, w[:, :2, :2], padding="same", dilation=[2], groups=2)
        F.conv1d(x[:, :, 0], w[:, :, 0], stride=2); F.conv3d(x[:, :, None], w[:, :, None], padding="valid")
        F.conv_transpose2d(x, w, u, 2, 1, 1); F.conv_transpose1d(x[:, :, 0], w[:, :, 0], groups=2, dilation=2)
        F.conv_transpose3d(x[:, :, None], w[:, :, None]); F.max_pool2d(x, 3, 2, 1, ceil_mode=True)
        F.max_pool1d(x[0], 2, dilation=2); F.max_pool3d(x[None], [2]); F.avg_pool2d(x, 3, 2, 1, True, False)
        F.avg_pool1d(x[0], 2); F.avg_pool3d(x[None], 2, divisor_override=3); F.adaptive_avg_pool2d(x, (None, 3))
        F.adaptive_avg_pool1d(x[0], 1); F.adaptive_avg_pool3d(x[None], 3); F.adaptive_max_pool2d(x, 1)
        F.adaptive_max_pool1d(x[0], 3); F.adaptive_max_pool3d(x[None], 2)
    """,
    "norms and products": """
        F.batch_norm(x, u.detach(), v.detach(), v, u); F.batch_norm(x, None, None, u, None, True)
        F.instance_norm(x, weight=u, bias=v); F.group_norm(x, 2); F.group_norm(x, 1, u, v, 0.1)
        F.layer_norm(x, (6, 7)); F.layer_norm(x.transpose(1, 3), [4], u, v); F.rms_norm(x.transpose(1, 3), [4], u)
        F.linear(x.transpose(1, 3), w[:, :, 0, 0], u); F.linear(u, w[:3, :, 0, 0]); x @ x.mT; x[0].bmm(x[1].mT)
        torch.mm(x[0, 0], x[1, 1].T); F.scaled_dot_product_attention(x, x[:, :, :3], x[:, :, 3:], scale=0.3)
        F.scaled_dot_product_attention(x, x, x)
    """,
}
THEIRS = """
    x.double().float(); x.long(); x.clamp(x.mean()); x.clamp(1, -1); 2**x; x.norm(1)
    F.elu_(x * 1, 1.0, 2.0)
    torch.div(x, 2, rounding_mode="floor")
    x.sum(dtype=torch.complex64).real; x[[1, 0]]; x[True]; x.roll(3); F.interpolate(x, 3, mode="area")
    F.interpolate(x, 3, mode="bilinear", antialias=True); F.max_pool2d(x, 2, return_indices=True)[1]; x.max(1)[0]
    F.conv2d(x[0], w); F.avg_pool2d(x[0], 2); F.scaled_dot_product_attention(x, x, x, is_causal=True); x + (x > 0)
    F.scaled_dot_product_attention(x, x, x, torch.full((6, 6), -torch.inf, dtype=x.dtype)); F.softplus(x, 1, 1)
    torch.batch_norm(x, u, v, v.detach(), u.detach(), False, 0.1, 1e-5, False); u.view(torch.int32); x.real
"""


def expressions(text):
    return [expression.strip() for line in text.strip().splitlines() for expression in line.split(";")]


def as_function(text):
    """One graph for all the expressions, because each compilation takes long. A layer before them makes it a part."""
    body = ", ".join(f"({expression}) * 1" for expression in expressions(text))
    scope = {"torch": torch, "F": F}
    exec(f"def function(x, w, u, v):\n    x = F.conv2d(x, w, padding=1)\n    return [{body}]", scope)
    return scope["function"]


def arguments(dtype, requires_grad):
    torch.manual_seed(0)
    weights = torch.randn(4, 4, 3, 3) / 6, torch.rand(4) + 0.5, torch.rand(4) + 0.5
    x = torch.randn(2, 4, 6, 7, dtype=dtype, requires_grad=requires_grad)
    return x, *(torch.nn.Parameter(weight.to(dtype), requires_grad) for weight in weights)


def assert_all_close(text, actual, expected):
    for expression, ours, theirs in zip(expressions(text), actual, expected, strict=True):
        try:
            assert_close(ours, theirs)
        except AssertionError as error:
            raise AssertionError(expression) from error


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("group", OURS)
def test_results(group, dtype):
    function, inputs = as_function(OURS[group]), arguments(dtype, False)
    actual, report = explained(compiled(function, fullgraph=True), *inputs)
    assert report.left == ()
    assert_all_close(OURS[group], actual, function(*inputs))


@pytest.mark.parametrize("group", OURS)
def test_gradients(group):
    function, inputs, found = as_function(OURS[group]), arguments(torch.float64, True), []
    actual, report = explained(compiled(function, fullgraph=True), *inputs)
    assert report.left == ()
    for outputs in (actual, function(*inputs)):
        torch.manual_seed(1)
        loss = sum((output * torch.randn(output.shape, dtype=output.dtype)).sum() for output in outputs)
        found.append(torch.autograd.grad(loss, inputs, allow_unused=True))
    assert_all_close(OURS[group], actual, outputs)
    # PyTorch rounds the slope of a hard sigmoid to float32.
    assert_close(*found, 1e-7 if group == "activations" else None)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_operators_that_have_no_gradient_of_ours(requires_grad):
    text = 'F.softplus(x, 2); F.interpolate(x, 9, mode="bicubic"); F.interpolate(x, 4, None, "bicubic", True)'
    function, inputs = as_function(text), arguments(torch.float32, requires_grad)
    actual, report = explained(compiled(function), *inputs)
    assert [left.reason for left in report.left].count("it needs a gradient") == 3 * requires_grad
    assert_all_close(text, actual, function(*inputs))


def test_what_fastconv_lacks_is_still_right():
    function, inputs = as_function(THEIRS), arguments(torch.float32, False)
    assert_all_close(THEIRS, compiled(function, fullgraph=True)(*inputs), function(*inputs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_nearest_pixels_are_those_of_pytorch(dtype):
    def function(x, length):
        return F.interpolate(x, (length, 3))

    fast = compiled(function, dynamic=True)
    for before, after in [(14, 46), (26, 22), (26, 44), (28, 46), (39, 33), (6, 74), (30, 58), (10, 94)]:
        x = torch.randn(2, 2, before, 5, dtype=dtype)
        actual, report = explained(fast, x, after)
        assert torch.equal(actual, function(x, after))
        assert report.left == () or dtype == torch.float64

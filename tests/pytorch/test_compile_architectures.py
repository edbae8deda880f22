"""`torch.compile(backend="fastconv")` on other people's models. Run these with ``pytest -m architectures``."""

import copy
import importlib.util
import runpy
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from compiling import assert_close, compiled, explained  # noqa: E402

pytestmark = [pytest.mark.architectures, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
IMAGES, VOLUMES = (2, 3, 64, 64), (2, 1, 16, 16, 16)
VIT, SWIN = {"img_size": 64, "depth": 2}, {"img_size": 64, "window_size": 4, "depths": (2, 1, 1, 1)}

# The maker's name, its arguments, its options, and the input's shape.
ARCHITECTURES = {
    "resnet": ("timm", ["resnet26d"], {"drop_path_rate": 0.2}, IMAGES),
    "resnext": ("timm", ["seresnext26t_32x4d"], {}, IMAGES),
    "res2net": ("timm", ["res2net50_26w_4s"], {"layers": [1, 2, 1, 1]}, IMAGES),
    "resnest": ("timm", ["resnest14d"], {}, IMAGES),
    "densenet": ("timm", ["densenet121"], {"block_config": (2, 3, 2, 2)}, IMAGES),
    "efficientnet": ("timm", ["tf_efficientnet_b0"], {"drop_rate": 0.2}, IMAGES),
    "mobilenet": ("timm", ["mobilenetv3_small_100"], {}, IMAGES),
    "ghostnet": ("timm", ["ghostnet_050"], {}, IMAGES),
    "regnet": ("timm", ["regnety_002"], {}, IMAGES),
    "nfnet": ("timm", ["test_nfnet"], {}, IMAGES),
    "convnext": ("timm", ["convnext_atto"], {"drop_path_rate": 0.2}, IMAGES),
    "convnextv2": ("timm", ["convnextv2_atto"], {"depths": (1, 1, 1, 1)}, IMAGES),
    "mobilevit": ("timm", ["mobilevit_xxs"], {}, IMAGES),
    "vit": ("timm", ["vit_tiny_patch16_224"], VIT, IMAGES),
    "swin": ("timm", ["swin_tiny_patch4_window7_224"], SWIN, IMAGES),
    "poolformer": ("timm", ["poolformer_s12"], {}, IMAGES),
    "unet": ("segmenter", ["Unet", "resnet10t"], {"decoder_attention_type": "scse"}, IMAGES),
    "fpn": ("segmenter", ["FPN", "resnet10t"], {}, IMAGES),
    "deeplab": ("segmenter", ["DeepLabV3Plus", "resnet10t"], {}, IMAGES),
    "pspnet": ("segmenter", ["PSPNet", "resnet10t"], {}, IMAGES),
    "linknet": ("segmenter", ["Linknet", "resnet10t"], {}, IMAGES),
    "unet3d": ("monai", ["UNet", 3, 1, 2, (8, 16, 32), (2, 2)], {"num_res_units": 2}, VOLUMES),
    "segresnet": ("monai", ["SegResNet"], {"blocks_down": (1, 1, 2), "blocks_up": (1, 1)}, VOLUMES),
    "attention_unet": ("monai", ["AttentionUnet", 3, 1, 2, (8, 16, 32), (2, 2)], {}, VOLUMES),
    "dynunet": ("monai", ["DynUNet", 3, 1, 2, [3] * 3, [1, 2, 2], [2, 2], [8, 16, 32]], {"res_block": True}, VOLUMES),
}  # fmt: skip
PACKAGES = {"timm": ["timm"], "segmenter": ["timm", "segmentation_models_pytorch"], "monai": ["monai"]}


@pytest.fixture(params=ARCHITECTURES)
def model_and_batch(request):
    maker, arguments, options, shape = ARCHITECTURES[request.param]
    if not all(map(importlib.util.find_spec, PACKAGES[maker])):
        pytest.skip(f"needs {' and '.join(PACKAGES[maker])}")
    makers = runpy.run_path(Path(__file__).parents[2] / "benchmarks/torch_architectures.py")
    torch.manual_seed(0)
    batch = torch.randn(shape)
    return makers["calibrated"](makers[maker](*arguments, **options), torch.randn(8, *shape[1:])), batch


def assert_mostly_ours(report):
    print(report)
    assert report.operators > 4 * len([left for left in report.left if left.operator != "add_"])


@torch.no_grad()
def test_outputs(model_and_batch):
    model, batch = model_and_batch
    actual, report = explained(compiled(model), batch)
    assert_mostly_ours(report)
    assert_close(actual, model(batch), 1e-4)


def test_gradients_and_statistics(model_and_batch):
    """In float64, because in float32 a ReLU's input near zero may fall on either side."""
    model, batch = (each.double() for each in model_and_batch)
    found = []
    for prepare in (compiled, lambda model: model):
        trained, input = copy.deepcopy(model).train(), batch.clone().requires_grad_()
        torch.manual_seed(1)
        if prepare is compiled:
            output, report = explained(compiled(trained), input)
        else:
            output = trained(input)
        (output * torch.randn(output.shape, dtype=output.dtype)).mean().backward()
        found.append([output, input.grad, [parameter.grad for parameter in trained.parameters()], trained.state_dict()])
    assert_close(*found, 1e-6)
    assert_mostly_ours(report)

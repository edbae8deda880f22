"""Run the first layers of a pretrained ResNet-18 on a photo, check them against SciPy, and draw the feature maps.

    pip install ".[examples]"
    python examples/resnet_features.py features.png

The weights are timm/resnet18.a1_in1k from the Hugging Face hub (47 MB, downloaded once). The photo is scikit-image's
cat, Chelsea, by Stefan van der Walt.
"""

import argparse

import numpy as np
import scipy.ndimage
import scipy.signal
import skimage.data
from huggingface_hub import hf_hub_download
from matplotlib.figure import Figure
from safetensors.numpy import load_file

import fastconv as fc

MEAN, DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
SHOWN = 8


def folded(weights, conv, norm):
    """The weight and bias of one convolution that does the work of a convolution and its batch norm."""
    scale = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
    bias = weights[f"{norm}.bias"] - scale * weights[f"{norm}.running_mean"]
    return weights[f"{conv}.weight"] * scale[:, None, None, None], bias


def first_layers(image, weights, conv2d=fc.conv2d, max_pool2d=fc.max_pool2d):
    """The feature maps of the stem and the first residual block, for an image of shape (3, height, width)."""
    stem = conv2d(image, *folded(weights, "conv1", "bn1"), stride=2, padding=3, activation="relu")
    pooled = max_pool2d(stem, 3, stride=2, padding=1)
    inner = conv2d(pooled, *folded(weights, "layer1.0.conv1", "layer1.0.bn1"), padding=1, activation="relu")
    branch = conv2d(inner, *folded(weights, "layer1.0.conv2", "layer1.0.bn2"), padding=1)
    return {"7x7 stem": stem, "max pool": pooled, "3x3": inner, "residual block": np.maximum(pooled + branch, 0)}


def scipy_conv2d(image, weight, bias, stride=1, padding=0, activation=None):
    padded = np.pad(image.astype(np.float64), [(0, 0), (padding, padding), (padding, padding)])
    maps = [sum(map(scipy.signal.correlate2d, padded, kernels, ["valid"] * len(padded))) for kernels in weight]
    result = np.array(maps)[:, ::stride, ::stride] + bias[:, None, None]
    return np.maximum(result, 0) if activation == "relu" else result


def scipy_max_pool2d(image, size, stride, padding):
    start = size // 2 - padding
    return scipy.ndimage.maximum_filter(image, size, mode="nearest", axes=(1, 2))[:, start::stride, start::stride]


def draw(photo, features, path):
    """One row for each layer: the photo, then the channels that vary most."""
    figure = Figure(figsize=(1.7 * (SHOWN + 1), 1.45 * len(features)), layout="constrained")
    grid = figure.subplots(len(features), SHOWN + 1, subplot_kw={"xticks": [], "yticks": []})
    for (first, *others), (name, maps) in zip(grid, features.items(), strict=True):
        first.imshow(photo)
        first.set_title(f"{name}, {'x'.join(map(str, maps.shape))}", size=8)
        for axes, channel in zip(others, np.argsort(-maps.std(axis=(1, 2))), strict=False):
            axes.imshow(maps[channel], cmap="magma", vmax=np.percentile(maps[channel], 99.5))
            axes.set_title(f"channel {channel}", size=8)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("picture", nargs="?", default="resnet_features.png", help="where to save the feature maps")
    path = parser.parse_args().picture

    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    photo = skimage.data.chelsea()
    image = ((photo / 255 - MEAN) / DEVIATION).astype(np.float32).transpose(2, 0, 1)
    features = first_layers(image, weights)
    for name, expected in first_layers(image, weights, scipy_conv2d, scipy_max_pool2d).items():
        error = np.abs(features[name] - expected).max() / np.abs(expected).max()
        print(f"{name}: shape {expected.shape}, differs from SciPy by {error:.1e} of the largest value")
        if not error <= 1e-5:
            raise SystemExit("fastconv and SciPy disagree")
    draw(photo, features, path)
    print(f"saved {path}")


if __name__ == "__main__":
    main()

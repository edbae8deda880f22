"""Show which parts of a photo make a ResNet see each of its likeliest classes, with Grad-CAM.

    pip install pillow matplotlib huggingface_hub
    python examples/grad_cam.py photo.jpg grad_cam.png

Grad-CAM (Selvaraju and others, 2017) weights each feature map of a late layer by the mean gradient of a class's score.
"""

import argparse

import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageOps

import fastconv as fc

SIZE = 224


def grad_cam(model, x, layer, labels):
    """For each sample, a map of where `layer` speaks for its label. It has the layer's size, and values from 0 to 1."""
    maps, gradient = model.activation_gradient(x, layer, lambda logits: fc.one_hot(labels, logits.shape[1]))
    heat = np.maximum((maps * gradient.mean((2, 3), keepdims=True)).sum(1), 0)
    return heat / np.maximum(heat.max((1, 2), keepdims=True), 1e-30)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photo")
    parser.add_argument("picture", nargs="?", default="grad_cam.png", help="where to save the maps")
    parser.add_argument("--weights", default="timm/resnet18.a1_in1k", help="a ResNet's hub name or folder")
    parser.add_argument("--layer", default="layer4")
    arguments = parser.parse_args()
    with Image.open(arguments.photo) as opened:
        photo = np.asarray(ImageOps.fit(ImageOps.exif_transpose(opened).convert("RGB"), (SIZE, SIZE)))

    model, (mean, std) = fc.models.pretrained(arguments.weights), fc.models.input_statistics(arguments.weights)
    x = np.moveaxis((photo / 255 - mean) / std, -1, 0)[None].astype(np.float32)
    shares = fc.softmax(model.predict(x)[0])
    names = fc.models.imagenet_classes() if len(shares) == 1000 else [f"class {label}" for label in range(len(shares))]
    labels = np.argsort(-shares)[:3]
    heats = grad_cam(model, x.repeat(len(labels), 0), arguments.layer, labels)

    figure = Figure(figsize=(3 * len(labels), 3.3), layout="constrained")
    for axes, label, heat in zip(figure.subplots(1, len(labels), squeeze=False)[0], labels, heats, strict=True):
        title = f"{names[label].split(',')[0]}: {shares[label]:.1%}"
        extent = axes.imshow(photo).get_extent()
        axes.imshow(heat, cmap="inferno", alpha=0.55, extent=extent, interpolation="bicubic", vmin=0, vmax=1)
        axes.set(title=title, xticks=[], yticks=[])
        print(title)
    figure.savefig(arguments.picture, dpi=110)
    print(f"saved {arguments.picture}")


if __name__ == "__main__":
    main()

"""Train a two-layer convolutional network on Fashion-MNIST, or on any folder of IDX files, such as MNIST's.

    sudo apt install dataset-fashion-mnist
    python examples/fashion_mnist.py [FOLDER] [--save model.safetensors]

Fashion-MNIST is by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research.
"""

import argparse
import gzip
import math
import zlib
from pathlib import Path

import numpy as np

from fastconv import nn

FOLDER = Path("/usr/share/datasets/fashion-mnist")
EPOCHS, BATCH_SIZE, LEARNING_RATE = 6, 64, 2e-3


def read_idx(folder, part, kind, axes):
    """The array in the file that is named like train-images-idx3-ubyte, gzipped or not."""
    names = {"train": ("train",), "test": ("t10k", "test")}[part]
    paths = [path for path in sorted(folder.glob("*")) if path.is_file() and kind in path.name.lower()]
    paths = [path for path in paths if any(name in path.name.lower() for name in names)]
    if not paths:
        raise SystemExit(f"{folder} has no file like {names[0]}-{kind}-idx{axes}-ubyte")
    try:
        data = bytearray()
        with (gzip.open if paths[0].suffix.lower() == ".gz" else open)(paths[0], "rb") as file:
            # In pieces, because one read would hold the data twice.
            while piece := file.read(1 << 20):
                data += piece
        if not data.startswith(bytes([0, 0, 8, axes])):
            raise ValueError(f"it is not an IDX file of bytes with {axes} axes")
        return np.frombuffer(data, np.uint8, offset=4 + 4 * axes).reshape(np.frombuffer(data, ">u4", axes, 4))
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise SystemExit(f"cannot read {paths[0]}: {error}") from error


def read(folder, part):
    """uint8 images of shape (count, 1, height, width), and their labels."""
    return read_idx(folder, part, "images", 3)[:, None], read_idx(folder, part, "labels", 1)


def layers(nn, x, y):
    """The network for this data, from `fastconv.nn` or from `torch.nn`."""
    return [
        *(nn.Conv2d(1, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(64 * (x.shape[2] // 4) * (x.shape[3] // 4), 128), nn.ReLU()),
        *(nn.Dropout(0.3), nn.Linear(128, int(y.max()) + 1)),
    ]


def train(folder, epochs, checkpoint=None, precision="full"):
    """Return the accuracy on the test set."""
    (x, y), test = read(folder, "train"), read(folder, "test")
    nn.manual_seed(0)
    model = nn.Sequential(nn.Standardize(std=255), *layers(nn, x, y))
    schedule = nn.CosineDecay(LEARNING_RATE, steps=epochs * math.ceil(len(x) / BATCH_SIZE))
    optimizer = nn.AdamW(model.parameters(), schedule)
    options = {"optimizer": optimizer, "checkpoint": checkpoint, "precision": precision}
    nn.fit(model, x, y, epochs=epochs, batch_size=BATCH_SIZE, seed=0, **options)
    return nn.evaluate(model, *test).accuracy


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, default=FOLDER, help="holds the four IDX files")
    parser.add_argument("--epochs", type=int, default=EPOCHS)
    parser.add_argument("--precision", choices=["full", "fast"], default="full")
    parser.add_argument("--save", metavar="FILE", help="keep the model here, after each epoch and on Ctrl-C")
    arguments = parser.parse_args()
    print(f"test accuracy: {train(arguments.folder, arguments.epochs, arguments.save, arguments.precision):.2%}")


if __name__ == "__main__":
    main()

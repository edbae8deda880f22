"""Train a classifier on a folder of photos, with one sub-folder for each class.

    pip install ".[examples]"
    python examples/photo_classifier.py photos/ --save pets.safetensors --plot pets.png

A pretrained ResNet-18 turns each photo into 512 features, and only a new last layer is trained, so a few dozen photos
of each class are enough. Every fifth photo is held out to measure the accuracy.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fastconv import models, nn, plot

SIZE = 224


def read_photo(path):
    """A uint8 array of shape (3, SIZE, SIZE): the upright photo's central square."""
    with Image.open(path) as photo:
        photo.draft("RGB", (SIZE, SIZE))
        upright = ImageOps.exif_transpose(photo)
    if upright.mode.startswith("I"):  # 16-bit grey, which Pillow would clip to white
        upright = Image.fromarray(np.asarray(upright) / np.float32(257))
    return np.moveaxis(np.asarray(ImageOps.fit(upright.convert("RGB"), (SIZE, SIZE))), -1, 0)


def visible(paths):
    return sorted(path for path in paths if not path.name.startswith((".", "__")))


def describe(folder, backbone):
    """The readable photos of one class, and the features of each and of its mirror image."""
    found = {}
    for path in filter(Path.is_file, visible(folder.rglob("*"))):
        try:
            photo = read_photo(path)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            print(f"skipped {path}: {error}", file=sys.stderr)
        else:
            found[path] = backbone.predict(np.stack([photo, photo[..., ::-1]]))
    if len(found) < 2:
        raise SystemExit(f"each class needs at least two photos, and {folder} has {len(found)}")
    print(f"{folder.name}: {len(found)} photos")
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--weights", default="timm/resnet18.a1_in1k", help="a ResNet's hub name or folder")
    parser.add_argument("--save", metavar="FILE", help="keep the whole model, which takes uint8 photos of 224x224")
    parser.add_argument("--plot", metavar="FILE", help="draw the predictions for some held-out photos")
    arguments = parser.parse_args()
    folders = visible(filter(Path.is_dir, arguments.folder.glob("*")))
    if len(folders) < 2:
        raise SystemExit(f"{arguments.folder} must have a sub-folder for each of at least two classes")

    nn.manual_seed(0)
    scaling = nn.Standardize(*np.multiply(models.input_statistics(arguments.weights), 255))
    backbone = nn.Sequential(scaling, models.pretrained(arguments.weights)[:-1])
    train, test = [], []
    for label, folder in enumerate(folders):
        for index, (path, features) in enumerate(describe(folder, backbone).items()):
            if index % 5:
                train += [(view, label) for view in features]
            else:
                test.append((features[0], label, path))
    x, y = map(np.array, zip(*train, strict=True))
    test_x, test_y, test_paths = map(np.array, zip(*test, strict=True))

    head = nn.Linear(x.shape[1], len(folders))
    nn.fit(head, x, y, epochs=100, batch_size=32, optimizer=nn.AdamW(head.parameters(), 3e-3), seed=0, progress=False)
    print(f"accuracy on {len(test)} held-out photos: {nn.evaluate(head, test_x, test_y).accuracy:.2%}")

    model = nn.Sequential(backbone, head).eval()
    model.class_names = [folder.name for folder in folders]
    model.input_format = nn.InputFormat((3, SIZE, SIZE), 0, 255)
    if arguments.save:
        nn.save(model, arguments.save)
        print(f"saved it; try: fastconv classify PHOTO --model {arguments.save}")
    if arguments.plot:
        photos = np.stack([read_photo(path) for path in test_paths[:: max(len(test) // 4, 1)][:4]])
        plot.predictions(model, photos, path=arguments.plot)
        print(f"saved {arguments.plot}")


if __name__ == "__main__":
    main()

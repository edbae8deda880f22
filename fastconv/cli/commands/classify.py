"""Print the likeliest classes of a picture, by a trained network."""

import argparse
import io
import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

import fastconv

if TYPE_CHECKING:
    from fastconv.graph import Network
    from fastconv.models._timm import Config
    from fastconv.nn import InputFormat

DEFAULT_MODEL = "timm/resnet18.a1_in1k"
LARGEST_SIDE = 8192
_IMAGENET_CLASSES = 1000
_MOST_RESIZED_PIXELS = 1 << 24
Numbers = Sequence[float] | None


class _Format(NamedTuple):
    """How a network takes pictures. Without a mean and a deviation, RGB ones get ImageNet's."""

    channels: int = 3
    size: tuple[int, int] = (224, 224)  # width and height
    channels_last: bool = False
    crop: float = 0.875  # the share of the picture that is kept, along the side that fits
    mean: Sequence[float] = ()
    std: Sequence[float] = ()
    crop_mode: str = "center"
    interpolation: str = "bicubic"


class _Classifier(NamedTuple):
    network: "Network"
    format: _Format
    stages: list[str] | None = None  # to draw
    gives_logits: bool | None = None  # if it is known
    class_names: Sequence[str] | None = None
    config: "Config | None" = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("picture", type=Path, help="a file of any format that `fastconv filter` reads")
    parser.add_argument(
        "--model",
        default=DEFAULT_MODEL,
        help="a file from nn.save, an .onnx file, or a ResNet's hub name or folder (default: %(default)s)",
    )
    parser.add_argument("--top", type=int, default=10, metavar="N", help="print N classes (default: 10)")
    parser.add_argument("--classes", type=Path, metavar="FILE", help="a name on each line (default: the model's)")
    text = "the height and width to resize to, or one number for both (default: the model's)"
    parser.add_argument("--size", type=int, nargs="+", metavar="N", help=text)
    for name, use in (("mean", "subtract from values of 0 to 1"), ("std", "divide them by afterwards")):
        text = f"what to {use}: one number, or one for each channel (default: the model's)"
        parser.add_argument(f"--{name}", type=float, nargs="+", metavar="X", help=text)
    parser.add_argument(
        "--plot",
        nargs="?",
        const="",
        metavar="FILE",
        help="draw the predictions and each stage's feature maps (default: PICTURE-classified.png)",
    )


def run(arguments: argparse.Namespace) -> None:
    from fastconv.cli._pictures import picture_format, read_picture

    if arguments.top < 1:
        raise ValueError(f"--top must be at least 1, got {arguments.top}")
    if len(arguments.size or ()) > 2:
        raise ValueError(f"--size takes a height and a width, or one number for both; got {arguments.size}")
    plot = None if arguments.plot is None else Path(arguments.plot or f"{arguments.picture.stem}-classified.png")
    picture = read_picture(arguments.picture)
    if plot:
        picture_format(plot)
        if plot.exists() and plot.samefile(arguments.picture):
            raise ValueError(f"--plot {plot} would replace the picture itself")
    classifier = _classifier(arguments, picture.pixels.shape[1::-1])
    network, format = classifier.network, _with_normalization(classifier.format)
    if arguments.size:
        format = format._replace(size=(arguments.size[-1], arguments.size[0]))
    crop = _cropped(picture, format)
    batch = ((np.atleast_3d(crop) / 255 - format.mean) / format.std)[None]
    batch = batch if format.channels_last else np.moveaxis(batch, -1, 1)
    try:
        output = network(batch)
    except ValueError as error:
        size = "x".join(map(str, format.size[::-1]))
        raise ValueError(f"the model fails on a picture of {size}, which --size can change: {error}") from error
    shares = _probabilities(output, classifier)
    classes = _classes(arguments.classes, classifier, len(shares))
    for label in np.argsort(-shares, kind="stable")[: arguments.top]:
        print(f"{shares[label]:.4f}  {classes[label]}")
    if plot:
        maps = network.activations(batch, names=classifier.stages)
        maps = maps if classifier.stages else _last_of_each_size(maps)
        rows = {f"{name}: {network.kinds[name]}": each for name, each in maps.items() if each.ndim == 4}
        figures = [fastconv.plot.feature_maps(rows)] if any(each[0, 0].size > 1 for each in rows.values()) else []
        bars = fastconv.plot.predictions(shares, [np.asarray(crop)], classes, k=min(arguments.top, 20), logits=False)
        _write_figures(plot, bars, *figures)
        print(f"wrote {plot}", file=sys.stderr)


def _classifier(arguments: argparse.Namespace, picture_size: tuple[int, int]) -> _Classifier:
    source, mean, std = arguments.model, arguments.mean, arguments.std
    if source.lower().endswith(".onnx"):
        return _from_onnx(fastconv.onnx.load(source), mean, std)
    if Path(source).is_file() or source.lower().endswith(".safetensors"):
        return _from_model_file(source, picture_size, mean, std)
    model, config = fastconv.models.pretrained(source), fastconv.models._config(source)
    return _Classifier(
        model.freeze(), _configured_format(config, mean, std), list(model.children()), True, config=config
    )


def _from_onnx(network: Any, mean: Numbers, std: Numbers) -> _Classifier:
    from fastconv.nn.files import read_notes

    format = _declared_format(network)
    if "gives_logits" not in network.metadata:  # which marks the files that fastconv exports
        return _Classifier(network, format._replace(mean=mean or (), std=std or ()))
    notes, gives_logits = read_notes(network.metadata), json.loads(network.metadata["gives_logits"])
    format = _own_format(format, notes.get("input_format"), mean, std)
    return _Classifier(network, format, None, gives_logits, notes.get("class_names"))


def _from_model_file(path: str, picture_size: tuple[int, int], mean: Numbers, std: Numbers) -> _Classifier:
    from fastconv import nn
    from fastconv.nn._ends import gives_logits, guessed_format

    try:
        model = nn.load(path)
    except ValueError as error:
        advice = "export the model with fastconv.onnx.export, and pass that file"
        raise ValueError(str(error).replace("pass the class in custom_layers", advice)) from error
    if model.input_format:
        format = _shaped_format((None, *model.input_format.shape))
    else:
        channels = [layer.in_channels for _, layer in model.named_layers() if isinstance(layer, nn.Conv2d)]
        format = _shaped_format((None, next(iter(channels), None), *picture_size[::-1]))
    format, network = _own_format(format, model.input_format or guessed_format(model, ()), mean, std), model.freeze()
    stages = [name for name in model.children() if name in network.names]
    return _Classifier(network, format, stages or None, gives_logits(model), model.class_names)


def _own_format(format: _Format, trained_on: "InputFormat | None", mean: Numbers, std: Numbers) -> _Format:
    """A model of the user's own gets the whole picture, in the range of the values that it was trained on."""
    if not (mean or std):
        if trained_on is None:
            print("the model does not say what it takes, so it gets values of 0 to 1; see --std", file=sys.stderr)
        elif trained_on.low >= 0 and 64 < trained_on.high <= 255:
            std = [1 / 255]
        elif trained_on.low < 0 or trained_on.high > 1:
            raise ValueError(
                f"the model was trained on values from {trained_on.low:g} to {trained_on.high:g}; pass the --mean and "
                "--std that give these from values of 0 to 1"
            )
    return format._replace(crop=1, mean=mean or [0], std=std or [1])


def _configured_format(config: "Config", mean: Numbers, std: Numbers) -> _Format:
    channels, height, width = config.input_size()
    if channels not in (1, 3):
        raise ValueError(f'the model must take grey or RGB pictures, but its "in_chans" is {channels}')
    return _Format(
        channels,
        (width, height),
        crop=config.crop_pct(),
        mean=mean or config.per_channel("mean", fastconv.models.IMAGENET_MEAN),
        std=std or config.per_channel("std", fastconv.models.IMAGENET_STD),
        crop_mode=config.crop_mode(),
        interpolation=config.interpolation(),
    )


def _declared_format(network: Any) -> _Format:
    if len(network.inputs) != 1 or network.inputs[0].dtype.kind != "f":
        found = ", ".join(f"{input.name} of {input.dtype}" for input in network.inputs)
        raise ValueError(f"the model must take one batch of pictures as floats, but takes {found or 'nothing'}")
    return _shaped_format(network.inputs[0].shape or (None,) * 4)


def _shaped_format(shape: Sequence[int | None]) -> _Format:
    channels_last = len(shape) == 4 and shape[1] not in (1, 3) and shape[3] in (1, 3)
    if len(shape) != 4 or not (channels_last or shape[1] in (None, 1, 3)):
        raise ValueError(f"the model must take a batch of grey or RGB pictures, but takes shape {shape}")
    channels, height, width = (shape[3], *shape[1:3]) if channels_last else shape[1:]
    usual = _Format()
    return _Format(channels or usual.channels, (width or usual.size[0], height or usual.size[1]), channels_last)


def _resized_size(size: tuple[int, int], format: _Format) -> list[int]:
    """The picture's width and height before the crop, rounded as timm rounds them."""
    target = [math.floor(side / format.crop) or 1 for side in format.size]
    if format.crop_mode == "squash":
        return target
    if format.crop_mode == "center" and target[0] == target[1]:
        return [target[0] * side // min(size) for side in size]
    ratio = (max if format.crop_mode == "border" else min)(size[0] / target[0], size[1] / target[1])
    return [round(side / ratio) or 1 for side in size]


def _cropped(picture: Any, format: _Format) -> Any:
    """The middle of the picture, in 8 bits and on white."""
    from PIL import Image

    if not 1 <= min(format.size) <= max(format.size) <= LARGEST_SIDE:
        raise ValueError(f"the model asks for pictures of size {format.size}; a side must be from 1 to {LARGEST_SIDE}")
    pixels = picture.pixels
    if pixels.dtype != np.uint8:
        values = np.nan_to_num(pixels.astype(np.float64), posinf=0, neginf=0)
        low, span = (0, 65535) if pixels.dtype == np.uint16 else (values.min(), np.ptp(values) or 1)
        pixels = np.rint((values - low) * (255 / span)).astype(np.uint8)
    image = Image.fromarray(pixels)
    if picture.alpha is not None:
        image = Image.composite(image, Image.new(image.mode, image.size, "white"), Image.fromarray(picture.alpha))
    image = image if format.channels == 3 else image.convert("L")
    whole, resized = np.array(image.size), np.array(_resized_size(image.size, format))
    spare = resized - format.size
    corner = np.where(spare < 0, -(-spare // 2), np.rint(spare / 2)).astype(int)
    start, stop = np.zeros(2, int), resized
    if math.prod(resized.tolist()) > _MOST_RESIZED_PIXELS:
        # Of a long strip, only the part that stays is resized, which rounds a few pixels differently.
        start, stop = np.maximum(corner, 0), np.minimum(corner + format.size, resized)
    box: Any = (*(start * whole / resized), *(stop * whole / resized))
    image = image.resize(tuple((stop - start).tolist()), Image.Resampling[format.interpolation.upper()], box)
    fill = np.clip(format.mean if format.crop_mode == "border" else 0, 0, 1) * np.full(format.channels, 255)
    crop = Image.new("RGB" if format.channels == 3 else "L", format.size, tuple(map(round, fill.tolist())))
    crop.paste(image, tuple((start - corner).tolist()))
    return crop


def _with_normalization(format: _Format) -> _Format:
    channels = format.channels
    mean = format.mean or (fastconv.models.IMAGENET_MEAN if channels == 3 else [0])
    std = format.std or (fastconv.models.IMAGENET_STD if channels == 3 else [1])
    if {len(mean), len(std)} - {1, channels} or not all(std):
        raise ValueError(f"--mean and --std take one number or one for each of {channels} channels, and no --std of 0")
    if not np.isfinite([*mean, *std]).all():
        raise ValueError(f"--mean and --std must be finite, got {list(mean)} and {list(std)}")
    return format._replace(mean=mean, std=std)


def _probabilities(output: Any, classifier: _Classifier) -> np.ndarray:
    """From a model's first output. A single score is that of the second of two classes."""
    from fastconv.nn._ends import probabilities

    output = output[0] if isinstance(output, tuple) else output
    scores = output.squeeze().astype(np.float64)
    if scores.ndim > 1 or not scores.size:
        raise ValueError(f"the model must give a score for each of several classes, but gives shape {output.shape}")
    if not np.isfinite(scores.max()):
        raise ValueError("the model's scores are not finite; its weights may be damaged")
    shares = probabilities(scores.reshape(1, -1), classifier.gives_logits)[0]
    return np.append(1 - shares, shares) if len(shares) == 1 else shares


def _classes(file: Path | None, classifier: _Classifier, count: int) -> list[str]:
    if file:
        try:
            names = [line.strip() for line in file.read_text("utf-8-sig").splitlines() if line.strip()]
        except UnicodeDecodeError as error:
            raise ValueError(f"{file} is not UTF-8 text; save it as UTF-8") from error
        if len(names) != count:
            raise ValueError(f"{file} has {len(names)} names, one on each line, but the model has {count} classes")
        return names
    if own := classifier.class_names:
        own = [f"not {own[0]}", own[0]] if (len(own), count) == (1, 2) else own
        if len(own) != count:
            raise ValueError(f"the model has {len(own)} class names but {count} classes; pass --classes")
        return [" ".join(name.splitlines()) for name in own]
    if classifier.config and (named := classifier.config.class_names(count)):
        return [" ".join(named.get(label, f"class {label}").splitlines()) for label in range(count)]
    if count == _IMAGENET_CLASSES:
        try:
            return fastconv.models.imagenet_classes()
        except (OSError, ImportError) as error:
            print(f"classes are shown by number, as --classes was not given and {error}", file=sys.stderr)
    return [f"class {label}" for label in range(count)]


def _last_of_each_size(activations: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """An ONNX model does not name its stages, but each ends where the maps shrink."""
    names = {values.shape[2:]: name for name, values in activations.items() if values.ndim == 4}
    return {name: activations[name] for name in names.values()}


def _write_figures(path: Path, *figures: Any) -> None:
    """One picture of the figures, each above the next."""
    from PIL import Image

    from fastconv.cli._pictures import Picture, write_picture

    parts = []
    for figure in figures:
        file = io.BytesIO()
        figure.savefig(file, format="png", dpi=110)
        parts.append(np.asarray(Image.open(file).convert("RGB")))
    width = max(part.shape[1] for part in parts)
    margins = [(width - part.shape[1]) // 2 for part in parts]
    padded = [
        np.pad(part, ((0, 0), (margin, width - part.shape[1] - margin), (0, 0)), constant_values=255)
        for part, margin in zip(parts, margins, strict=True)
    ]
    write_picture(path, Picture(np.concatenate(padded)))

"""Print the likeliest classes of a picture, by a pretrained network."""

import argparse
import io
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

DEFAULT_MODEL = "timm/resnet18.a1_in1k"
LARGEST_SIDE = 8192
_IMAGENET_CLASSES = 1000
_MOST_RESIZED_PIXELS = 1 << 24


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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("picture", type=Path, help="a file of any format that `fastconv filter` reads")
    parser.add_argument(
        "--model", default=DEFAULT_MODEL, help="a ResNet's hub name or folder, or an .onnx file (default: %(default)s)"
    )
    parser.add_argument("--top", type=int, default=10, metavar="N", help="print N classes (default: 10)")
    parser.add_argument("--classes", type=Path, metavar="FILE", help="a name on each line (default: the model's)")
    for name, verb in (("mean", "subtract from"), ("std", "then divide")):
        text = f"what to {verb} values of 0 to 1: one number, or one for each channel (default: the model's)"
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
    plot = None if arguments.plot is None else Path(arguments.plot or f"{arguments.picture.stem}-classified.png")
    picture = read_picture(arguments.picture)
    if plot:
        picture_format(plot)
        if plot.exists() and plot.samefile(arguments.picture):
            raise ValueError(f"--plot {plot} would replace the picture itself")
    network: Network
    if arguments.model.lower().endswith(".onnx"):
        network, stages, config = fastconv.onnx.load(arguments.model), None, None
        format = _declared_format(network)._replace(mean=arguments.mean or (), std=arguments.std or ())
    else:
        model, config = fastconv.models.pretrained(arguments.model), fastconv.models._config(arguments.model)
        network, stages = model.freeze(), list(model.children())
        format = _configured_format(config, arguments.mean, arguments.std)
    format = _with_normalization(format)
    crop = _cropped(picture, format)
    batch = ((np.atleast_3d(crop) / 255 - format.mean) / format.std)[None]
    batch = batch if format.channels_last else np.moveaxis(batch, -1, 1)
    shares = _probabilities(network(batch), gives_logits=config is not None)
    classes = _classes(arguments.classes, config, len(shares))
    for label in np.argsort(-shares, kind="stable")[: arguments.top]:
        print(f"{shares[label]:.4f}  {classes[label]}")
    if plot:
        maps = network.activations(batch, names=stages)
        predictions = fastconv.plot.predictions(shares, [np.asarray(crop)], classes, k=min(arguments.top, 20))
        _write_figures(plot, predictions, fastconv.plot.feature_maps(maps if stages else _last_of_each_size(maps)))
        print(f"wrote {plot}", file=sys.stderr)


def _configured_format(config: "Config", mean: Sequence[float] | None, std: Sequence[float] | None) -> _Format:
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
    shape = network.inputs[0].shape or (None,) * 4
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


def _probabilities(output: Any, gives_logits: bool) -> np.ndarray:
    """From a model's first output. An ONNX model may end in a softmax of its own."""
    output = output[0] if isinstance(output, tuple) else output
    scores = output.squeeze().astype(np.float64)
    if scores.ndim != 1 or not scores.size:
        raise ValueError(f"the model must give a score for each of several classes, but gives shape {output.shape}")
    if not np.isfinite(scores.max()):
        raise ValueError("the model's scores are not finite; its weights may be damaged")
    if gives_logits or scores.min() < 0 or abs(scores.sum() - 1) > 1e-3:
        scores = np.exp(scores - scores.max())
    return scores / scores.sum()


def _classes(file: Path | None, config: "Config | None", count: int) -> list[str]:
    if file:
        try:
            names = [line.strip() for line in file.read_text("utf-8-sig").splitlines() if line.strip()]
        except UnicodeDecodeError as error:
            raise ValueError(f"{file} is not UTF-8 text; save it as UTF-8") from error
        if len(names) != count:
            raise ValueError(f"{file} has {len(names)} names, one on each line, but the model has {count} classes")
        return names
    if config and (named := config.class_names(count)):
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

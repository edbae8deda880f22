"""Pictures from and to files, through Pillow."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

try:
    from PIL import ExifTags, Image, ImageOps
except ImportError as error:
    raise ImportError("reading and writing pictures needs Pillow: pip install pillow") from error

_FORMATS_WITH_ALPHA = ("PNG", "TIFF", "WEBP", "GIF", "AVIF", "TGA", "JPEG2000", "ICO")


class Picture(NamedTuple):
    """Pixels as a viewer shows them.

    `pixels` is (height, width) grey of uint8, uint16, int32 or float32, or (height, width, 3) RGB of uint8.
    """

    pixels: np.ndarray
    alpha: np.ndarray | None = None
    colour_profile: bytes | None = None
    dots_per_inch: tuple[float, float] | None = None


def without_palette(image: Image.Image) -> Image.Image:
    """Replace the indices of a palette image by its colours."""
    if image.mode in ("P", "PA"):
        return image.convert("RGBA" if image.mode == "PA" or "transparency" in image.info else None)
    return image


def read_picture(path: str | os.PathLike[str]) -> Picture:
    """Read the first frame of a file, turned upright, and with any other colour model converted to RGB."""
    try:
        with Image.open(path) as file:
            resolution = _resolution(file)
            image = without_palette(ImageOps.exif_transpose(file))
    except (Image.DecompressionBombError, SyntaxError, ValueError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    except OSError as error:
        raise OSError(f"cannot read {path}: {error.strerror or error}") from error
    profile = image.info.get("icc_profile") if image.mode not in ("CMYK", "LAB") else None
    if image.mode.startswith(("I", "F")):
        pixels = np.asarray(image)
        # Pillow widens 16-bit PGM files, and in older versions PNG files.
        is_widened = image.mode == "I" and file.format in ("PPM", "PNG")
        return Picture(pixels.astype(np.uint16 if is_widened else pixels.dtype.name), None, profile, resolution)
    is_grey = image.mode in ("1", "L", "LA")
    if image.mode.endswith(("A", "a")) or "transparency" in image.info:
        layers = np.asarray(image.convert("LA" if is_grey else "RGBA"))
        return Picture(layers[..., 0] if is_grey else layers[..., :3], layers[..., -1], profile, resolution)
    return Picture(np.asarray(image.convert("L" if is_grey else "RGB")), None, profile, resolution)


def _resolution(file: Image.Image) -> tuple[float, float] | None:
    across, down = map(float, file.info.get("dpi", (0, 0)))
    # Pillow gives 1 for a TIFF file that states none, and a JPEG file holds 16 bits.
    if not (1 < across < 1 << 16 and 1 < down < 1 << 16):
        return None
    is_on_its_side = file.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return (down, across) if is_on_its_side else (across, down)


def picture_format(path: str | os.PathLike[str]) -> str:
    """Pillow's name for the format that a file's extension stands for."""
    name = Image.registered_extensions().get(Path(path).suffix.lower())
    if name is None or name not in Image.SAVE:
        raise ValueError(f"cannot tell a picture format from the name {path}; end it in .png, .jpg or .tif")
    return name


def write_picture(path: str | os.PathLike[str], picture: Picture) -> None:
    """Write a file whole or not at all. A format without transparency gets a white background."""
    format = picture_format(path)
    image = Image.fromarray(_in_depth_for(format, picture.pixels))
    if picture.alpha is not None and format in _FORMATS_WITH_ALPHA:
        image.putalpha(Image.fromarray(picture.alpha))
    elif picture.alpha is not None:
        image = Image.composite(image, Image.new(image.mode, image.size, "white"), Image.fromarray(picture.alpha))
    options: dict[str, Any] = {"quality": 95} if format in ("JPEG", "WEBP") else {}
    if picture.colour_profile:
        options["icc_profile"] = picture.colour_profile
    if picture.dots_per_inch:
        options["dpi"] = picture.dots_per_inch
    target = Path(os.path.realpath(path))
    try:
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".fastconv-") as folder:
            draft = Path(folder, target.name)
            image.save(draft, format, **options)
            if target.is_file():
                shutil.copymode(target, draft)
            os.replace(draft, target)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from error


def _in_depth_for(format: str, pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype == np.uint8 or format == "TIFF":
        return pixels
    if pixels.dtype != np.uint16:
        raise ValueError(f"{format} cannot hold {pixels.dtype} pixels; write a .tif file")
    return pixels if format in ("PNG", "PPM", "JPEG2000") else np.rint(pixels / 257).astype(np.uint8)

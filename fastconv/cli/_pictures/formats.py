"""The supported formats, what each can hold, and how a page is made to fit one."""

import math
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

import numpy as np

from fastconv.cli._pictures import npy, png, tiff, writers
from fastconv.cli._pictures.model import Lose, Metadata, Picture, Stack, full_scale

# No printer or scanner is finer, so a higher resolution is a measurement.
_MOST_PRINTED_DOTS = 20_000


class PictureFormat(NamedTuple):
    name: str
    extensions: str
    write: Callable[[BinaryIO, Stack, Lose], None]
    holds: str  # beyond one page of 8-bit grey or RGB
    most_dots_per_inch: float = 0
    longest_side: int = (1 << 31) - 1

    def can_hold(self, feature: str) -> bool:
        return feature in self.holds.split()


FORMATS = (
    PictureFormat("TIFF", ".tif .tiff", tiff.write, "numbers pages alpha 1-bit profile"),
    PictureFormat("PNG", ".png .apng", png.write, "16-bit pages times alpha 1-bit profile exif", 5e7),
    PictureFormat("JPEG", ".jpg .jpeg .jpe .jfif", writers.write_jpeg, "profile exif", 65535, 65500),
    PictureFormat("WebP", ".webp", writers.write_webp, "pages times alpha profile exif", 4e9, 16383),
    PictureFormat("GIF", ".gif", writers.write_gif, "pages times alpha", 0, 65535),
    PictureFormat("BMP", ".bmp", writers.write_bmp, "1-bit", 5e7),
    PictureFormat("PNM", ".pgm .ppm .pbm .pnm", writers.write_pnm, "16-bit-grey 1-bit"),
    PictureFormat("NPY", ".npy", npy.write, "numbers pages alpha 1-bit"),
)
SUPPORTED = f"the supported formats are {', '.join(format.name for format in FORMATS)}"


def fitted(stack: Stack, format: PictureFormat, lose: Lose, drops_metadata: bool) -> Iterator[Picture]:
    """The pages as the format holds them. A conversion that people expect is told to `lose`; others are refused."""
    if stack.length > 1 and not format.can_hold("pages"):
        raise ValueError(
            f"{format.name} cannot hold {stack.length} pages; write a .tif file, or choose one with --page"
        )
    layouts = set()
    for picture in stack.pages:
        picture = picture._replace(metadata=Metadata()) if drops_metadata else picture
        picture = _fit_metadata(picture, stack, format, lose, drops_metadata)
        picture = _fit_pixels(picture, format, lose)
        if picture.is_bilevel and picture.alpha is None and picture.bands == 1 and format.can_hold("1-bit"):
            picture = picture._replace(pixels=picture.pixels > 0)
        has_alpha = picture.alpha is not None and format.name not in ("GIF", "WebP")
        layouts.add((picture.pixels.shape, picture.pixels.dtype, has_alpha))
        if len(layouts) > 1 and format.name != "TIFF":
            raise ValueError(f"{format.name} cannot hold pages of different sizes or types; write a .tif file")
        yield picture


def _fit_metadata(picture: Picture, stack: Stack, format: PictureFormat, lose: Lose, drops_metadata: bool) -> Picture:
    metadata, dots = picture.metadata, picture.dots_per_inch
    essential: list[str] = []
    if format.name != stack.format:
        essential += metadata.essential
        metadata = metadata._replace(blocks=())
    if dots and format.name != "TIFF" and not 1 <= min(dots) <= max(dots) <= format.most_dots_per_inch:
        essential += ["the physical scale"] * (not 1 <= max(dots) <= _MOST_PRINTED_DOTS)
        dots = None
    if essential and not drops_metadata:
        raise ValueError(f"{format.name} cannot hold {essential[0]}; write a .tif file, or pass --drop-metadata")
    lost = {
        "the resolution": dots != picture.dots_per_inch,
        "the colour profile": picture.colour_profile and not format.can_hold("profile"),
        "the EXIF data": metadata.exif and not format.can_hold("exif"),
        f"the other {stack.format} metadata": len(metadata.blocks) != len(picture.metadata.blocks),
        "the frame times": picture.milliseconds and stack.length > 1 and not format.can_hold("times"),
    }
    for name in (name for name, is_lost in lost.items() if is_lost and not drops_metadata):
        lose(name)
    for name in metadata.unwritable:
        lose(name)
    return picture._replace(metadata=metadata, dots_per_inch=dots)


def _fit_pixels(picture: Picture, format: PictureFormat, lose: Lose) -> Picture:
    if picture.was_cmyk:
        lose("the CMYK inks, which become RGB")
    if format.name != "TIFF":
        picture = straight_alpha(picture)
    if format.can_hold("numbers"):
        return picture
    dtype = picture.pixels.dtype
    if dtype not in (np.uint8, np.uint16):
        raise ValueError(f"{format.name} cannot hold {dtype} pixels; write a .tif file")
    if picture.bands not in (1, 3):
        raise ValueError(
            f"{format.name} cannot hold {picture.bands} bands that are not transparency; write a .tif file"
        )
    if max(picture.pixels.shape[:2]) > format.longest_side:
        raise ValueError(f"{format.name} cannot hold a side of over {format.longest_side} pixels; write a .tif file")
    if picture.alpha is not None and not format.can_hold("alpha"):
        if picture.alpha.min() < full_scale(dtype):
            lose("the transparency, which becomes white")
        picture = _on_white(picture)
    if dtype == np.uint16 and not (
        format.can_hold("16-bit") or (format.can_hold("16-bit-grey") and picture.bands == 1)
    ):
        lose("the depth of 16 bits, which is scaled to 8")
        alpha = None if picture.alpha is None else in_eight_bits(picture.alpha)
        picture = picture._replace(pixels=in_eight_bits(picture.pixels), alpha=alpha)
    return picture


def in_eight_bits(values: np.ndarray) -> np.ndarray:
    if values.dtype == np.uint8:
        return values
    return np.rint(values * np.float32(255 / full_scale(values.dtype))).clip(0, 255).astype(np.uint8)


def _opacity(picture: Picture) -> np.ndarray:
    assert picture.alpha is not None
    opacity = picture.alpha / full_scale(picture.alpha.dtype)
    return opacity if picture.pixels.ndim == 2 else opacity[..., None]


def straight_alpha(picture: Picture) -> Picture:
    """Undo TIFF's multiplication of the colours by alpha."""
    if not picture.is_premultiplied:
        return picture
    opacity, dtype = _opacity(picture), picture.pixels.dtype
    values = picture.pixels / np.where(opacity > 0, opacity, math.inf)
    values = values if dtype.kind == "f" else np.rint(values).clip(0, full_scale(dtype))
    return picture._replace(pixels=values.astype(dtype), is_premultiplied=False)


def _on_white(picture: Picture) -> Picture:
    opacity, dtype = _opacity(picture), picture.pixels.dtype
    values = picture.pixels * opacity + full_scale(dtype) * (1 - opacity)
    return picture._replace(pixels=np.rint(values).astype(dtype), alpha=None)

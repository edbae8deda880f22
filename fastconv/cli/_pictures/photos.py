"""Reading PNG, JPEG, WebP, GIF, BMP and PNM files, which Pillow opens."""

import struct
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from fastconv.cli._pictures import png
from fastconv.cli._pictures.exif import updated_exif, updated_xmp
from fastconv.cli._pictures.model import Metadata, Picture, Stack, check_size, cmyk_as_rgb, split_alpha, upright

# Pillow's limit is below today's photos; `check_size` takes its place.
Image.MAX_IMAGE_PIXELS = None

_NAMES = {"MPO": "JPEG", "PPM": "PNM", "WEBP": "WebP"}
_END_OF_JPEG = b"\xff\xd9"
_REWRITTEN_SEGMENTS = (b"JFIF", b"JFXX", b"Exif\0", b"ICC_PROFILE", b"MPF\0", b"Adobe")


def read(path: Path, files: ExitStack) -> Stack:
    """Any format that Pillow knows is named. Nothing is decoded until a page is asked for."""
    file: Any = files.enter_context(Image.open(path))
    format = _NAMES.get(file.format, file.format)
    length = file.n_frames if format in ("PNG", "WebP", "GIF") else 1
    loop = file.info.get("loop")
    # GIF counts the repeats after the first showing.
    plays = (1 if loop is None else loop and loop + 1) if format == "GIF" else loop or 0
    return Stack(format, _pages(file, path, format, length), length, plays)


def _pages(file: Any, path: Path, format: str, length: int) -> Iterator[Picture]:
    check_size(file.height, file.width)
    if format == "PNM":
        _check_pnm_depth(file)
    frames = png.frames(file, path) if format == "PNG" else _frames(file, length)
    for picture in frames:
        metadata = _metadata(file, path, picture.metadata)
        picture = picture._replace(
            colour_profile=file.info.get("icc_profile"), dots_per_inch=_resolution(file), metadata=metadata
        )
        picture = cmyk_as_rgb(picture) if file.mode == "CMYK" else picture
        # The method of PNG files decodes the picture again.
        yield upright(picture, Image.Image.getexif(file).get(ExifTags.Base.Orientation, 1))


def _frames(file: Any, length: int) -> Iterator[Picture]:
    for index in range(length):
        file.seek(index)
        check_size(file.height, file.width)
        file.load()
        image = file.convert("RGBA" if file.has_transparency_data else "RGB") if _needs_colours(file) else file
        # Pillow widens 16-bit PGM files.
        picture = split_alpha(np.asarray(image, np.uint16 if file.mode == "I" else None), image.mode == "RGBA")
        yield picture._replace(milliseconds=file.info.get("duration", 0) if length > 1 else None)


def _needs_colours(file: Any) -> bool:
    return file.mode == "P" or (file.format == "GIF" and file.has_transparency_data)


def _check_pnm_depth(file: Any) -> None:
    """Pillow rescales other ranges, and cuts colour to 8 bits."""
    decoder, _, _, arguments = file.tile[0]
    if decoder != "raw" and file.mode != "1" and arguments[-1] != (65535 if file.mode == "I" else 255):
        raise ValueError(f"a PNM file must have a maximum of 255, or in grey 65535, but has {arguments[-1]}")


def _resolution(file: Any) -> tuple[float, float] | None:
    if file.format in ("JPEG", "MPO", "WEBP") and file.info.get("jfif_unit") not in (1, 2):
        # Pillow would make up 72, or take the horizontal resolution for both.
        exif, tags = file.getexif(), ExifTags.Base
        unit = {2: 1, 3: 2.54}.get(exif.get(tags.ResolutionUnit, 2), 0)
        dots = [exif.get(tag, 0) for tag in (tags.XResolution, tags.YResolution)]
    else:
        unit, dots = 1, file.info.get("dpi", (0, 0))
    across, down = (0 if isinstance(value, bytes | str | tuple) else float(value) * unit for value in dots)
    return (across, down) if across > 0 and down > 0 else None


def _metadata(file: Any, path: Path, metadata: Metadata) -> Metadata:
    if file.format in ("JPEG", "MPO"):
        segments = [(name, data) for name, data in file.applist if not data.startswith(_REWRITTEN_SEGMENTS)]
        has_more = "mp" in file.info or not path.read_bytes().rstrip(b"\0").endswith(_END_OF_JPEG)
        metadata = Metadata(
            blocks=tuple(_segment(name, updated_xmp(data)) for name, data in segments),
            unwritable=("what follows the picture (a preview, gain map or video)",) if has_more else (),
        )
    elif block := file.info.get({"WEBP": "xmp", "GIF": "comment"}.get(file.format)):
        metadata = Metadata(blocks=(updated_xmp(block),))
    try:
        return metadata._replace(exif=updated_exif(file.info["exif"])) if file.info.get("exif") else metadata
    except (struct.error, SyntaxError, TypeError):
        del file.info["exif"]
        return metadata._replace(unwritable=(*metadata.unwritable, "the damaged EXIF data"))


def _segment(name: str, data: bytes) -> bytes:
    marker = 0xFFFE if name == "COM" else 0xFFE0 + int(name.removeprefix("APP"))
    return struct.pack(">HH", marker, len(data) + 2) + data

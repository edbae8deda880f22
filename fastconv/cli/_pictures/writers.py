"""Writing JPEG, WebP, GIF, BMP and PNM files, whose pixels Pillow encodes.

Animations are put together here a frame at a time, since Pillow would hold all frames and merge equal ones.
"""

import io
import struct
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, GifImagePlugin, Image

from fastconv.cli._pictures.model import Lose, Picture, Stack

_GIF_COLOURS = 256


def write_jpeg(file: BinaryIO, stack: Stack, lose: Lose) -> None:
    (picture,) = stack.pages
    Image.fromarray(picture.pixels).save(
        file,
        "JPEG",
        quality=95,
        subsampling="4:4:4",
        dpi=picture.dots_per_inch or (0, 0),
        icc_profile=picture.colour_profile,
        exif=picture.metadata.exif and b"Exif\0\0" + picture.metadata.exif,
        extra=b"".join(picture.metadata.blocks),
    )


def write_bmp(file: BinaryIO, stack: Stack, lose: Lose) -> None:
    (picture,) = stack.pages
    Image.fromarray(picture.pixels).save(file, "BMP", dpi=picture.dots_per_inch or (0, 0))


def write_pnm(file: BinaryIO, stack: Stack, lose: Lose) -> None:
    (picture,) = stack.pages
    Image.fromarray(picture.pixels).save(file, "PPM")


def write_webp(file: BinaryIO, stack: Stack, lose: Lose) -> None:
    """Lossless, in the extended container."""
    has_alpha = False
    file.seek(30)  # the headers follow when the file's size is known
    for index, picture in enumerate(stack.pages):
        size = b"".join((side - 1).to_bytes(3, "little") for side in picture.pixels.shape[1::-1])
        has_alpha |= picture.alpha is not None
        if not index and picture.colour_profile:
            file.write(_riff_chunk(b"ICCP", picture.colour_profile))
        if not index and stack.length > 1:
            file.write(_riff_chunk(b"ANIM", struct.pack("<4xH", min(stack.plays, 65535))))
        still = io.BytesIO()
        Image.fromarray(picture.layers()).save(still, "WEBP", lossless=True, exact=True)
        chunk = still.getvalue()[12:]
        if stack.length > 1:
            time = round(picture.milliseconds or 0).to_bytes(3, "little")
            chunk = _riff_chunk(b"ANMF", bytes(6) + size + time + b"\2" + chunk)  # at the corner, and not blended
        file.write(chunk)
    exif, xmp = _exif_with_resolution(picture, lose), b"".join(picture.metadata.blocks)
    file.writelines(_riff_chunk(name, data) for name, data in ((b"EXIF", exif), (b"XMP ", xmp)) if data)
    features = {32: picture.colour_profile, 16: has_alpha, 8: exif, 4: xmp, 2: stack.length > 1}
    flags = sum(flag for flag, is_present in features.items() if is_present)
    length = file.tell() - 8
    file.seek(0)
    file.write(struct.pack("<4sI4s", b"RIFF", length, b"WEBP") + _riff_chunk(b"VP8X", struct.pack("<I", flags) + size))


def _riff_chunk(name: bytes, data: bytes) -> bytes:
    return name + struct.pack("<I", len(data)) + data + bytes(len(data) % 2)


def _exif_with_resolution(picture: Picture, lose: Lose) -> bytes:
    """WebP has no other place for it."""
    if not picture.dots_per_inch:
        return picture.metadata.exif
    exif, tags = Image.Exif(), ExifTags.Base
    if picture.metadata.exif:
        exif.load(picture.metadata.exif)
        if tags.XResolution not in exif:
            lose("the resolution")
        return picture.metadata.exif
    exif[tags.XResolution], exif[tags.YResolution] = picture.dots_per_inch
    exif[tags.ResolutionUnit] = 2
    return exif.tobytes().removeprefix(b"Exif\0\0")


def write_gif(file: BinaryIO, stack: Stack, lose: Lose) -> None:
    """Each frame gets its own palette, which is exact if the colours fit."""
    previous = None
    for index, picture in enumerate(stack.pages):
        colours = np.asarray(Image.fromarray(picture.pixels).convert("RGB"))
        if picture.alpha is not None:
            shown = picture.alpha >= 128
            if not np.array_equal(picture.alpha, shown * 255):
                lose("partial transparency")
        else:
            # Frames that are drawn over each other can show more colours than one palette holds.
            shown = np.ones(colours.shape[:2], bool) if previous is None else (colours != previous).any(axis=2)
        previous = colours if picture.alpha is None else None
        # A first frame must declare transparency for the later ones to clear the background.
        is_clear = not shown.all() or (picture.alpha is not None and stack.length > 1)
        image = _indexed(colours, shown, is_clear, lose)
        options: dict[str, Any] = {"transparency": _GIF_COLOURS - 1} if is_clear else {}
        if not index:
            image.info["version"] = b"89a"
            loop = None if stack.length == 1 or stack.plays == 1 else min(max(stack.plays - 1, 0), 65535)
            header = {"loop": loop, "comment": b"".join(picture.metadata.blocks)}
            file.writelines(GifImagePlugin.getheader(image.copy(), info=header)[0])
        if (time := picture.milliseconds or 0) % 10:
            lose("frame times finer than 10 ms")
        options |= {"duration": round(time / 10) * 10, "disposal": 1 if picture.alpha is None else 2}
        file.writelines(GifImagePlugin.getdata(image, include_color_table=True, **options))
    file.write(b";")


def _indexed(colours: np.ndarray, shown: np.ndarray, is_clear: bool, lose: Lose) -> Image.Image:
    """A palette image whose last index, if `is_clear`, stands for the pixels that are not shown."""
    visible, most = colours[shown], _GIF_COLOURS - is_clear
    _, firsts, numbers = np.unique(visible @ [65536, 256, 1], return_index=True, return_inverse=True)
    palette = visible[firsts].tobytes()
    if len(firsts) > most:
        lose(f"more than {_GIF_COLOURS} colours a frame")
        quantized = Image.fromarray(visible[None]).quantize(most)
        palette, numbers = bytes(quantized.getpalette() or ()), np.asarray(quantized)[0]
    indices = np.full(shown.shape, _GIF_COLOURS - 1, np.uint8)
    indices[shown] = numbers
    image = Image.fromarray(indices)
    image.putpalette(palette.ljust(3 * _GIF_COLOURS, b"\0"))
    return image

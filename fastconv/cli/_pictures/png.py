"""PNG and animated PNG. libpng codes the pixels, as Pillow cuts colour to 8 bits and merges equal frames."""

import io
import itertools
import logging
import struct
import zlib
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO

import imagecodecs
import numpy as np
from PIL import Image, PngImagePlugin

from fastconv.cli._pictures.exif import updated_xmp
from fastconv.cli._pictures.model import Lose, Metadata, Picture, Stack, full_scale, split_alpha

# libpng warns of every interlaced file. Damage is an error, or fails our check of the chunks.
logging.getLogger("imagecodecs").setLevel(logging.ERROR)

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_LONGEST_SIDE = 1_000_000  # libpng's limit
_METRES_PER_INCH = 0.0254
# Chunks that stay true although their names do not mark them as safe to copy.
_STILL_TRUE = (b"gAMA", b"cHRM", b"sRGB", b"cICP", b"mDCV", b"sCAL", b"pCAL", b"tIME")


def _chunks(file: BinaryIO) -> Iterator[tuple[bytes, bytes]]:
    file.seek(len(_SIGNATURE))
    stream = PngImagePlugin.ChunkStream(file)
    while (header := stream.read())[0] != b"IEND":
        name, data = header[0], file.read(header[2])
        stream.crc(name, data)
        yield name, data


def _check_sides(width: int, height: int) -> None:
    if max(width, height) > _LONGEST_SIDE:
        raise ValueError(f"{width}x{height} is past the limit of {_LONGEST_SIDE:,} pixels for a side of a PNG file")


def frames(file: Any, path: Path) -> Iterator[Picture]:
    """The pixels, times and chunks of a file that Pillow has opened."""
    _check_sides(*file.size)
    times: list[float | None] = []
    kept, blends = [], []
    with path.open("rb") as stream:
        for name, data in _chunks(stream):
            if name == b"IHDR":
                depth = data[8]
            elif name == b"fcTL":
                numerator, denominator, _, blend = struct.unpack_from(">HHBB", data, 20)
                blends.append(bool(blend and times))
                times.append(1000 * numerator / (denominator or 100))
            elif name == b"eXIf":
                file.info["exif"] = data  # Pillow has not seen one that follows the pixels
            elif name[3:].islower() or name in _STILL_TRUE:
                kept.append((name, updated_xmp(data) if name == b"iTXt" else data))
    metadata = Metadata(blocks=tuple(chunk for chunk in kept if chunk[0] != b"pHYs" or not chunk[1][8]))
    file.info.pop("Raw profile type exif", None)  # it is copied as it is, so its orientation must not be applied
    if file.default_image:
        raise ValueError("an animated PNG file with a separate still picture is not supported")
    decoded: Any
    if file.n_frames == 1:
        decoded = [imagecodecs.png_decode(path.read_bytes())]
    elif depth == 16 or (any(blends) and file.mode == "P"):  # Pillow would blend the indices
        decoded = imagecodecs.apng_decode(path.read_bytes())
    else:
        decoded = _frames_in_turn(file)
    previous = None
    for layers, milliseconds, is_blended in zip(decoded, times or [None], blends or [False], strict=True):
        picture = split_alpha(layers, layers.shape[2:] in ((2,), (4,)))
        if is_blended and picture.alpha is not None:
            changed = picture.alpha[(layers != previous).any(axis=2)]
            if ((changed > 0) & (changed < full_scale(changed.dtype))).any():  # decoders may get its alpha wrong
                raise ValueError("frames that are blended with partial transparency are not supported")
        previous = layers
        yield picture._replace(metadata=metadata, milliseconds=milliseconds, is_bilevel=file.mode == "1")


def _frames_in_turn(file: Any) -> Iterator[np.ndarray]:
    mode = ("L" if file.mode in ("1", "L", "LA") else "RGB") + "A" * file.has_transparency_data
    for index in range(file.n_frames):
        file.seek(index)
        yield np.asarray(file.convert(mode))


def write(file: BinaryIO, stack: Stack, lose: Lose) -> None:
    sequence = itertools.count()
    file.write(_SIGNATURE)
    for index, picture in enumerate(stack.pages):
        chunks = _chunks(_encoded(picture))
        _, header = next(chunks)
        if not index:
            for name, data in (b"IHDR", header), *_ancillary_chunks(picture, stack):
                PngImagePlugin.putchunk(file, name, data)
        if stack.length > 1:
            delay = Fraction((picture.milliseconds or 0) / 1000)
            delay = delay.limit_denominator(65535 // int(delay + 1))
            control = struct.pack(">I8s8xHH2x", next(sequence), header[:8], delay.numerator, delay.denominator)
            PngImagePlugin.putchunk(file, b"fcTL", control)
        for data in (data for name, data in chunks if name == b"IDAT"):
            prefix = struct.pack(">I", next(sequence)) if index else b""
            PngImagePlugin.putchunk(file, b"fdAT" if index else b"IDAT", prefix + data)
    PngImagePlugin.putchunk(file, b"IEND")


def _encoded(picture: Picture) -> BinaryIO:
    _check_sides(*picture.pixels.shape[1::-1])
    if picture.pixels.dtype != bool:
        return io.BytesIO(imagecodecs.png_encode(np.ascontiguousarray(picture.layers())))
    file = io.BytesIO()
    Image.fromarray(picture.pixels).save(file, "PNG")
    return file


def _ancillary_chunks(picture: Picture, stack: Stack) -> Iterator[tuple[bytes, bytes]]:
    if picture.colour_profile:
        yield b"iCCP", b"ICC profile\0\0" + zlib.compress(picture.colour_profile)
    if picture.dots_per_inch:
        yield b"pHYs", struct.pack(">IIB", *(round(dots / _METRES_PER_INCH) for dots in picture.dots_per_inch), 1)
    if picture.metadata.exif:
        yield b"eXIf", picture.metadata.exif
    yield from picture.metadata.blocks
    if stack.length > 1:
        yield b"acTL", struct.pack(">II", stack.length, stack.plays)

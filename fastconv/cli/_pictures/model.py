"""What every format's reader gives and its writer takes."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import imagecodecs
import numpy as np

MOST_PIXELS = 1 << 31

# Told what a file will not keep. It prints a note, or raises where the loss would be for good.
Lose = Callable[[str], None]


class Metadata(NamedTuple):
    """What describes a page beyond its colour profile and resolution."""

    exif: bytes = b""  # from its byte order mark on
    blocks: tuple[Any, ...] = ()  # tags, chunks or segments, which only a file of the same format can hold
    essential: tuple[str, ...] = ()  # names of the blocks without which the pixels lose their meaning
    unwritable: tuple[str, ...] = ()  # names of what no writer can keep


class Picture(NamedTuple):
    """One page, upright. `pixels` is (height, width) or (height, width, bands), and `alpha` has their dtype."""

    pixels: np.ndarray
    alpha: np.ndarray | None = None
    colour_profile: bytes | None = None
    dots_per_inch: tuple[float, float] | None = None
    metadata: Metadata = Metadata()
    milliseconds: float | None = None
    no_data: float | None = None
    is_premultiplied: bool = False
    is_bilevel: bool = False  # read from one bit, and still only 0 and 255
    was_cmyk: bool = False
    storage: Any = None  # how a TIFF file stored it

    @property
    def bands(self) -> int:
        """Not counting alpha."""
        return math.prod(self.pixels.shape[2:])

    def layers(self) -> np.ndarray:
        """The pixels with alpha as their last band."""
        return self.pixels if self.alpha is None else np.dstack([self.pixels, self.alpha])


class Stack(NamedTuple):
    """The pages of a file, each read when it is asked for."""

    format: str
    pages: Iterator[Picture]
    length: int = 1
    plays: int = 0  # of an animation; 0 is for ever
    shape: tuple[int, ...] | None = None  # of the array in a .npy file


def check_size(height: int, width: int) -> None:
    if not 0 < height * width <= MOST_PIXELS:
        raise ValueError(f"a page of {width}x{height} is outside the limits of 1 to {MOST_PIXELS:,} pixels")


def check_dtype(dtype: np.dtype) -> None:
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise ValueError(f"pixels must be real numbers of up to 64 bits, but are {dtype}")


def full_scale(dtype: np.dtype) -> float:
    """The value of white, and of an opaque alpha."""
    return 1.0 if dtype.kind == "f" else np.iinfo(dtype).max


def split_alpha(layers: np.ndarray, has_alpha: bool) -> Picture:
    if layers.dtype == bool:
        return split_alpha(np.where(layers, np.uint8(255), np.uint8(0)), has_alpha)._replace(is_bilevel=True)
    layers = np.atleast_3d(layers)
    pixels, alpha = (layers[..., :-1], layers[..., -1]) if has_alpha else (layers, None)
    return Picture(pixels[..., 0] if pixels.shape[2] == 1 else pixels, alpha)


def upright(picture: Picture, orientation: int) -> Picture:
    """Apply the orientation tag of TIFF and EXIF."""
    is_on_its_side = orientation in (5, 6, 7, 8)
    rows = slice(None, None, -1 if orientation in (3, 4, 6, 7) else 1)
    columns = slice(None, None, -1 if orientation in (2, 3, 7, 8) else 1)

    def turned(values: np.ndarray) -> np.ndarray:
        return values[rows, columns].swapaxes(0, 1) if is_on_its_side else values[rows, columns]

    dots = picture.dots_per_inch
    return picture._replace(
        pixels=turned(picture.pixels),
        alpha=None if picture.alpha is None else turned(picture.alpha),
        dots_per_inch=(dots[1], dots[0]) if dots and is_on_its_side else dots,
    )


def cmyk_as_rgb(picture: Picture) -> Picture:
    """Convert to sRGB through the picture's profile, or without one as if the inks were ideal."""
    inks = picture.pixels
    if picture.bands != 4 or inks.dtype not in (np.uint8, np.uint16):
        raise ValueError(f"CMYK must have 4 inks of 8 or 16 bits, unsigned, but has {picture.bands} of {inks.dtype}")
    if picture.colour_profile:
        profiles = picture.colour_profile, imagecodecs.cms_profile("srgb")
        try:
            pixels = imagecodecs.cms_transform(
                np.ascontiguousarray(inks), *profiles, colorspace="cmyk", outcolorspace="rgb"
            )
        except imagecodecs.CmsError as error:
            raise ValueError(f"its CMYK colour profile cannot be applied: {error}") from error
    else:
        white = np.uint32(full_scale(inks.dtype))
        pixels = (((white - inks[..., :3]) * (white - inks[..., 3:]) + white // 2) // white).astype(inks.dtype)
    return picture._replace(pixels=pixels, colour_profile=None, was_cmyk=True)

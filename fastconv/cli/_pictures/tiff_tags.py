"""The tags of a TIFF page: what they say of its scale, and which of them stay true after filtering."""

import functools
import html
import json
import math
import re
from typing import Any

import numpy as np
import tifffile

from fastconv.cli._pictures.exif import updated_xmp
from fastconv.cli._pictures.model import Metadata

DESCRIPTION, ORIENTATION, COLOUR_MAP, COLOUR_PROFILE, NO_DATA = 270, 274, 320, 34675, 42113
X_RESOLUTION, Y_RESOLUTION, RESOLUTION_UNIT = 282, 283, 296
STACK_AXES = ("the ImageJ axes and scale", "the OME axes and scale")
_IMAGEJ_METADATA = (50838, 50839)
_XMP, _GDAL_METADATA = 700, 42112
_GEOREFERENCING = (33550, 33922, 34264, 34735, 50844)
# The layout of the old pixels, their extremes, and the tables of the old compression.
_OUTDATED = {254, 255, 280, 281, 288, 289, 292, 293, 332, 340, 341, 347, *range(512, 533), 50674}
_REWRITTEN = {ORIENTATION, X_RESOLUTION, Y_RESOLUTION, RESOLUTION_UNIT, COLOUR_MAP, COLOUR_PROFILE}
_UNWRITABLE = {34665: "the EXIF data", 34853: "the GPS data", 37724: "Photoshop's layers"}
_METRES = {
    "m": 1,
    "meter": 1,
    "cm": 1e-2,
    "mm": 1e-3,
    "nm": 1e-9,
    "pm": 1e-12,
    "Å": 1e-10,
    "inch": 0.0254,
    "in": 0.0254,
}
_METRES |= dict.fromkeys(("µm", "μm", "um", "micron", "microns", "\\u00B5m"), 1e-6)
_OME_FILE = re.compile(rb"<(?:\w+:)?UUID\b[^>]*>([^<]*)</(?:\w+:)?UUID>")


def is_georeferenced(page: Any) -> bool:
    return any(code in page.tags for code in _GEOREFERENCING)


def describes_stack(tag: tuple[Any, ...]) -> bool:
    code, _, _, value, _ = tag
    is_layout = code == DESCRIPTION and re.search(rb'^ImageJ=|^{.*"shape":|OME>[\s\0]*$', value)
    return bool(is_layout) or code in _IMAGEJ_METADATA


def widened(tag: tuple[Any, ...]) -> tuple[Any, ...]:
    """OME states the type of the pixels, and a blur turns bits into bytes."""
    return (*tag[:3], tag[3].replace(b' Type="bit"', b' Type="uint8"'), True) if tag[0] == DESCRIPTION else tag


def no_data(page: Any) -> float | None:
    """GDAL's marker of missing pixels, if a pixel can have that value."""
    if NO_DATA not in page.tags:
        return None
    text = page.tags[NO_DATA].value.replace(",", ".")
    value = int(text) if text.lstrip("-").isdigit() else float(text)
    if page.dtype.kind == "f":
        with np.errstate(over="ignore"):
            return float(page.dtype.type(value))
    limits = np.iinfo(np.uint8 if page.dtype == bool else page.dtype)
    return int(value) if limits.min <= value <= limits.max and value == int(value) else None


def resolution(page: Any) -> tuple[float, float] | None:
    """Pixels in a unit of length, across and down."""
    fractions = [page.tags.valueof(code, (0, 0)) for code in (X_RESOLUTION, Y_RESOLUTION)]
    across, down = (pair[0] / (pair[1] or math.inf) if isinstance(pair, tuple) else pair for pair in fractions)
    return (across, down) if across > 0 and down > 0 else None


def dots_per_inch(page: Any, first: Any) -> tuple[float, float] | None:
    """From the description on the file's first page, or else from the page's own tags."""
    dots, metres = resolution(page), {2: 0.0254, 3: 0.01}.get(page.tags.valueof(RESOLUTION_UNIT, 2))
    if first.is_ome and (described := _ome_dots_per_inch(first.description)):
        return described
    if first.is_imagej:
        metres = _METRES.get(first.parent.imagej_metadata.get("unit"), metres)
    return (dots[0] * 0.0254 / metres, dots[1] * 0.0254 / metres) if dots and metres else None


@functools.lru_cache(maxsize=1)  # every page asks, and the description grows with the pages
def _ome_dots_per_inch(description: str) -> tuple[float, float] | None:
    """None unless all the pictures in the file agree."""
    found = set(re.findall(r"""\bPhysicalSize([XY]\w*)=["']([^"']+)""", html.unescape(description)))
    sizes = dict(found)
    across, down = (float(sizes.get(axis, 0)) * _METRES.get(sizes.get(f"{axis}Unit", "µm"), 0) for axis in "XY")
    return (0.0254 / across, 0.0254 / down) if across and down and len(sizes) == len(found) else None


def metadata(page: Any, is_reshaped: bool, shape: tuple[int, ...]) -> Metadata:
    """`shape` is the one that the page will be stored in."""
    essential = {
        "the georeferencing": is_georeferenced(page),
        "the no-data value": NO_DATA in page.tags,
        **dict(zip(STACK_AXES, (page.is_imagej, page.is_ome), strict=True)),
    }
    unwritable = [name for code, name in _UNWRITABLE.items() if code in page.tags]
    if page.is_micromanager:
        unwritable.append("Micro-Manager's summary")
    blocks = []
    for tag in page.tags.values():
        if tag.dtype in (tifffile.DATATYPE.IFD, tifffile.DATATYPE.IFD8) and tag.code not in _UNWRITABLE:
            unwritable.append(f"the directory in tag {tag.name}")
        elif not any(tag.code in codes for codes in (tifffile.TIFF.TAG_FILTERED, _OUTDATED, _REWRITTEN, _UNWRITABLE)):
            is_rational = tag.dtype in (tifffile.DATATYPE.RATIONAL, tifffile.DATATYPE.SRATIONAL)
            value = tag.value if is_rational else tag.astuple()[3]
            if tag.code == DESCRIPTION:
                value = _description(value, page, is_reshaped, shape)
            elif tag.code == _XMP:
                value = updated_xmp(value)
            elif tag.code == _GDAL_METADATA:
                value = re.sub(rb'\s*<Item name="STATISTICS_[^<]*</Item>', b"", value)
            blocks.append((tag.code, tag.dtype, tag.count, value, True))
    return Metadata(b"", tuple(blocks), tuple(name for name, is_so in essential.items() if is_so), tuple(unwritable))


def _description(text: bytes, page: Any, is_reshaped: bool, shape: tuple[int, ...]) -> bytes:
    if page.is_ome:
        if len(set(_OME_FILE.findall(text))) > 1:
            raise ValueError("it is one of several files of an OME-TIFF set, which is not supported")
        # Without the file's name, planes are sought in the file that holds the description.
        return _OME_FILE.sub(b"", text)
    if is_reshaped and text.startswith(b"{") and b'"shape":' in text:  # tifffile's note of an array's shape
        fields = json.loads(text.rstrip(b"\0"))
        leading = len(fields["shape"])
        while leading and math.prod(fields["shape"][leading:]) < page.size:
            leading -= 1
        if len(fields["shape"]) != leading + len(shape):
            fields.pop("axes", None)
        return json.dumps(fields | {"shape": [*fields["shape"][:leading], *shape]}).encode()
    return text

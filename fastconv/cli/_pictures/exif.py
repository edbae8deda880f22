"""EXIF and XMP for a picture that has been turned upright and filtered."""

import re
import struct

from PIL import ExifTags, Image

_TAGS = ExifTags.Base
_ENTRY_BYTES = 12


def updated_exif(block: bytes) -> bytes:
    """Reset the orientation, and blank the thumbnail, which shows the unfiltered picture.

    The bytes are edited where they lie. Writing the tags anew would break the offsets in a maker's note, and fails
    on values of a type that the standard forbids but cameras write.
    """
    block = block.removeprefix(b"Exif\0\0")
    exif = Image.Exif()
    exif.load(block)
    order, edited = "<" if block.startswith(b"II") else ">", bytearray(block)
    (start,) = struct.unpack_from(f"{order}I", block, 4)
    (count,) = struct.unpack_from(f"{order}H", block, start)
    end = start + 2 + count * _ENTRY_BYTES
    places = {struct.unpack_from(f"{order}H", block, place)[0]: place for place in range(start + 2, end, _ENTRY_BYTES)}
    if _TAGS.Orientation in places:
        struct.pack_into(f"{order}HIHH", edited, places[_TAGS.Orientation] + 2, 3, 1, 1, 0)  # one SHORT: 1
    if exif.get(_TAGS.Orientation) in (5, 6, 7, 8) and {_TAGS.XResolution, _TAGS.YResolution} <= places.keys():
        across, down = (slice(places[tag] + 2, places[tag] + 12) for tag in (_TAGS.XResolution, _TAGS.YResolution))
        edited[across], edited[down] = block[down], block[across]
    thumbnail = exif.get_ifd(ExifTags.IFD.IFD1)
    offset, length = thumbnail.get(_TAGS.JpegIFOffset, 0), thumbnail.get(_TAGS.JpegIFByteCount, 0)
    for blank in (slice(offset, offset + length), slice(end, end + 4)):
        edited[blank] = bytes(len(edited[blank]))
    return bytes(edited)


def updated_xmp(block: bytes) -> bytes:
    """XMP may repeat the orientation."""
    return re.sub(rb"""(tiff:Orientation(?:=["']|>))[2-8]""", rb"\g<1>1", block)

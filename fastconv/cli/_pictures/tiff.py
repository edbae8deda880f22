"""TIFF, through tifffile.

Each page is written with the tags that it had and in the place that it had, so the descriptions by which ImageJ, OME
and tifffile arrange pages into stacks stay true.
"""

import itertools
import json
import logging
import math
import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from fastconv.cli._pictures import tiff_tags as tags
from fastconv.cli._pictures.model import (
    Lose,
    Metadata,
    Picture,
    Stack,
    check_dtype,
    check_size,
    cmyk_as_rgb,
    split_alpha,
    upright,
)

# These keep planes or their scale at file offsets that only the maker's software can write.
_MAKERS = {"lsm": "Zeiss LSM", "stk": "MetaMorph STK", "ndpi": "NDPI", "sis": "Olympus SIS", "dng": "DNG"}
_MAKERS |= {"svs": "Aperio SVS", "scn": "Leica SCN", "qpi": "QPTIFF", "bif": "Ventana BIF", "philips": "Philips"}
_LOSSLESS = (COMPRESSION.NONE, COMPRESSION.LZW, COMPRESSION.PACKBITS, COMPRESSION.ZSTD, COMPRESSION.LZMA)
_MODELS = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE, PHOTOMETRIC.SEPARATED)
_ALPHAS = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_CLASSIC_BYTES = 1 << 32


class Storage(NamedTuple):
    """How a page lay in its file."""

    options: dict[str, Any]  # for `TiffWriter.write`
    tags: tuple[Any, ...] = ()
    byte_order: Literal["<", ">"] = "<"
    is_big: bool = False
    file_bytes: int = 0  # of all pages, uncompressed
    run: int = 1  # this many pages must follow each other without a gap
    is_truncated: bool = False  # only the first of the run has a directory
    is_derived: bool = False  # it is, or has, an overview or a mask
    is_stretched: bool = False  # its packed samples were scaled to the range of their dtype
    has_own_scale: bool = False  # its resolution does not rest on a description


def read(path: Path, files: ExitStack) -> Stack:
    # tifffile logs damage and carries on, without the pages or tags that it could not read.
    tifffile.logger().addFilter(_raise_damage)
    files.callback(tifffile.logger().removeFilter, _raise_damage)
    file = files.enter_context(tifffile.TiffFile(path, is_scanimage=False))
    if not file.pages:
        raise ValueError("it holds no pages")
    for flag, name in _MAKERS.items():
        if getattr(file, f"is_{flag}"):
            raise ValueError(f"{name} files are not supported; export it as OME-TIFF or plain TIFF")
    hidden = [_hidden_pages(page) for page in file.pages]
    file_bytes = sum(page.nbytes * (1 + count) for page, count in zip(file.pages, hidden, strict=True))
    return Stack("TIFF", _pages(file, hidden, file_bytes), len(hidden) + sum(hidden))


def _raise_damage(record: logging.LogRecord) -> bool:
    if record.levelno >= logging.ERROR:
        raise ValueError(f"it is damaged: {record.getMessage()}")
    return "GDAL_NODATA" not in record.getMessage()  # we read that tag ourselves


def _hidden_pages(page: Any) -> int:
    """ImageJ above 4 GB, and tifffile on request, write one directory for a whole stack."""
    if page.is_imagej and len(page.parent.pages) == 1:
        return max(page.parent.imagej_metadata.get("images", 1) // page.shaped[0] - 1, 0)
    return _array_pages(page) - 1 if page.is_shaped and '"truncated": true' in page.shaped_description else 0


def _array_pages(page: Any) -> int:
    """The pages of the array that tifffile began on this one."""
    shape = re.search(r"shape\W+([\d, ]+)", page.shaped_description or "")
    return max(math.prod(map(int, re.findall(r"\d+", shape[1]))) // page.size, 1) if shape else 1


def _run(page: Any, index: int) -> int:
    """ImageJ and tifffile read the pixels of a stack from one place."""
    pages = page.parent.pages
    if page.is_imagej and not page.is_ome:
        return len(pages) - index
    return min(_array_pages(page), len(pages) - index) if page.is_contiguous and not page.is_tiled else 1


def _pages(file: Any, hidden: list[int], file_bytes: int) -> Iterator[Picture]:
    first = file.pages.first
    for number, (page, count) in enumerate(zip(file.pages, hidden, strict=True)):
        _check(page)
        run = 1 + count if count else _run(page, number)
        is_derived = bool(page.is_reduced or page.is_mask or page.subifds)
        storage = Storage({}, (), file.byteorder, file.is_bigtiff, file_bytes, run, count > 0, is_derived)
        page.nodata = tags.no_data(page) or 0  # fills the tiles that a sparse file leaves out
        yield _picture(page.asarray(), page, first, storage)
        for index in range(1, 1 + count):
            if not page.is_final:
                raise ValueError(f"it declares {1 + count} pages, but holds one")
            file.filehandle.seek(page.dataoffsets[0] + index * page.nbytes)
            values = file.filehandle.read_array(file.byteorder + page.dtype.char, page.size)
            yield _picture(values, page, first, storage)


def _is_jpeg_colour(page: Any) -> bool:
    """The JPEG decoder turns these into RGB."""
    is_jpeg = page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG)
    return is_jpeg and page.photometric == PHOTOMETRIC.YCBCR and page.shaped[-1] == 3


def _check(page: Any) -> None:
    check_size(page.imagelength, page.imagewidth)
    if page.photometric not in _MODELS and not _is_jpeg_colour(page):
        raise ValueError(f"the colour model {getattr(page.photometric, 'name', page.photometric)} is not supported")
    if page.dtype is None or isinstance(page.bitspersample, tuple):
        raise ValueError(f"samples of {page.bitspersample} bits are not supported")
    check_dtype(page.dtype)
    if page.dtype.kind == "i" and page.bitspersample != 8 * page.dtype.itemsize:
        raise ValueError(f"signed samples of {page.bitspersample} bits are not supported")
    if page.predictor != 1 and page.bitspersample % 8:
        raise ValueError(f"a predictor on samples of {page.bitspersample} bits is not supported")
    if page.compression == COMPRESSION.LERC and (page.dtype.kind == "f" or EXTRASAMPLE.UNASSALPHA in page.extrasamples):
        # LERC keeps NaN and transparency in a mask, which tifffile does not read.
        raise ValueError("LERC compression of floats or alpha is not supported; save it with Deflate")
    if page.imagedepth > 1:
        raise ValueError("a volume in one page (the tag ImageDepth) is not supported")
    ends = (offset + count for offset, count in zip(page.dataoffsets, page.databytecounts, strict=True))
    if max(ends, default=0) > page.parent.filehandle.size:
        raise ValueError("it is cut short")


def _picture(values: np.ndarray, page: Any, first: Any, storage: Storage) -> Picture:
    planes, _, height, width, samples = page.shaped
    layers = np.moveaxis(values.reshape(planes, height, width, samples), 0, 2).reshape(height, width, -1)
    # These programs ignore the orientation, and take a palette as a way to show measured values.
    is_measured = first.is_imagej or first.is_ome or tags.is_georeferenced(page)
    has_lookup_table = first.is_imagej or first.is_ome
    kept = [tags.ORIENTATION] * is_measured + [tags.COLOUR_MAP] * has_lookup_table
    extras, bits, no_data = tuple(page.extrasamples), page.bitspersample, tags.no_data(page)
    model = PHOTOMETRIC.RGB if _is_jpeg_colour(page) else page.photometric
    has_alpha = bool(extras) and extras[-1] in _ALPHAS and layers.shape[2] > 1
    is_packed = layers.dtype.kind == "u" and bits != 8 * layers.itemsize
    picture = split_alpha(layers, has_alpha)
    if model == PHOTOMETRIC.PALETTE and not has_lookup_table:
        if layers.shape[2] > 1:
            raise ValueError("a palette with further bands is not supported")
        picture, model = _colours(layers[..., 0].astype(np.uint16), page.colormap, no_data), PHOTOMETRIC.RGB
        extras, no_data, is_packed = (EXTRASAMPLE.UNASSALPHA,) * (no_data is not None), None, False
    elif is_packed and (bits < 8 or model not in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB) or has_alpha):
        # Black, white and opaque must stay so in the wider samples. A camera's counts stay as they are.
        if no_data is not None or model == PHOTOMETRIC.PALETTE:
            raise ValueError(f"samples of {bits} bits are not supported with no-data or a lookup table")
        scaled = np.rint(layers * (np.iinfo(layers.dtype).max / (2**bits - 1))).astype(layers.dtype)
        picture, storage = split_alpha(scaled, has_alpha), storage._replace(is_stretched=True)
    elif bits == 1 and no_data is not None:
        raise ValueError("samples of 1 bit are not supported with no-data")
    if _is_inverted(model, picture):
        picture = picture._replace(pixels=~picture.pixels)
        no_data = None if no_data is None else int(~picture.pixels.dtype.type(no_data))
    picture = picture._replace(
        colour_profile=page.tags.valueof(tags.COLOUR_PROFILE),
        dots_per_inch=tags.dots_per_inch(page, first),
        no_data=no_data,
        is_premultiplied=has_alpha and extras[-1] == EXTRASAMPLE.ASSOCALPHA,
    )
    if model == PHOTOMETRIC.SEPARATED:
        picture, model = cmyk_as_rgb(picture), PHOTOMETRIC.RGB
    orientation = 1 if is_measured else page.tags.valueof(tags.ORIENTATION, 1)
    picture = upright(picture, orientation)

    options = _options(page, model, extras, orientation)
    if is_packed:  # tifffile packs only what it does not compress
        options |= {"bitspersample": bits, "compression": COMPRESSION.NONE, "predictor": False, "tile": None}
    shape = _arranged(picture.layers(), options).shape
    metadata = tags.metadata(page, shape != page.shape, shape)
    if page.photometric == PHOTOMETRIC.PALETTE and not has_lookup_table:  # no-data has become transparent
        metadata = metadata._replace(blocks=tuple(tag for tag in metadata.blocks if tag[0] != tags.NO_DATA))
    own = tuple(page.tags[code].astuple() for code in kept if code in page.tags)
    return picture._replace(
        metadata=metadata, storage=storage._replace(options=options, tags=own, has_own_scale=not has_lookup_table)
    )


def _is_inverted(model: int, picture: Picture) -> bool:
    """Wider and signed samples have no value for black, and are filtered as the numbers that they are."""
    return model == PHOTOMETRIC.MINISWHITE and picture.pixels.dtype in (bool, np.uint8, np.uint16)


def _colours(indices: np.ndarray, table: np.ndarray, no_data: float | None) -> Picture:
    """In 8 bits if the table was made from such colours, by any of the three usual ways."""
    table = table if table.max() > 255 else table * 257
    if not (table % 257).any() or not (table % 256).any():
        table = (table >> 8).astype(np.uint8)
    alpha = None if no_data is None else np.where(indices == no_data, 0, np.iinfo(table.dtype).max).astype(table.dtype)
    return Picture(table.T[indices], alpha)


def _options(page: Any, model: int, extras: tuple[int, ...], orientation: int) -> dict[str, Any]:
    compression = page.compression if page.compression in _LOSSLESS else COMPRESSION.ADOBE_DEFLATE
    options = {
        "photometric": model,
        "extrasamples": extras or None,
        "planarconfig": "separate" if page.shaped[0] > 1 else "contig",
        "compression": compression,
        "predictor": page.predictor != 1,
        "tile": page.tile if page.is_tiled and not (page.tile[0] % 16 or page.tile[1] % 16) else None,
        "subfiletype": page.subfiletype & tifffile.FILETYPE.PAGE or None,
    }
    if tags.resolution(page):
        dots = [page.tags[code].value for code in (tags.X_RESOLUTION, tags.Y_RESOLUTION)]
        unit = page.tags.valueof(tags.RESOLUTION_UNIT, 2)
        options |= {"resolution": dots[::-1] if orientation in (5, 6, 7, 8) else dots, "resolutionunit": unit}
    return options


def _arranged(layers: np.ndarray, options: dict[str, Any]) -> np.ndarray:
    return np.moveaxis(layers, 2, 0) if layers.ndim == 3 and options["planarconfig"] == "separate" else layers


def _stored(picture: Picture, storage: Storage) -> np.ndarray:
    """Undo what reading did to the samples."""
    if _is_inverted(storage.options["photometric"], picture):
        picture = picture._replace(pixels=~picture.pixels)
    layers = picture.layers()
    if bits := storage.options.get("bitspersample"):
        scale = (2**bits - 1) / np.iinfo(layers.dtype).max if storage.is_stretched else 1.0
        layers = np.rint(layers * scale).clip(0, 2**bits - 1).astype(layers.dtype)
    return _arranged(layers, storage.options)


def check_independent(picture: Picture) -> Picture:
    """Filtered by itself, an overview or a mask would no longer match its picture."""
    if picture.storage and picture.storage.is_derived:
        raise ValueError("overviews (a pyramid), thumbnails and masks are not supported; choose a page with --page")
    return picture


def alone(picture: Picture, length: int) -> Picture:
    """A page without the description of its stack. The scale stays, as a resolution."""
    if not picture.storage or (length == 1 and not picture.storage.is_derived):
        return picture
    blocks = tuple(tag for tag in picture.metadata.blocks if not tags.describes_stack(tag))
    essential = tuple(name for name in picture.metadata.essential if name not in tags.STACK_AXES)
    storage = picture.storage._replace(run=1, is_truncated=False, file_bytes=0)
    unwritable = picture.metadata.unwritable + ("the description of the stack",) * (not storage.has_own_scale)
    return picture._replace(metadata=Metadata(b"", blocks, essential, unwritable), storage=storage)


def write(file: BinaryIO, stack: Stack, lose: Lose) -> None:
    first = next(stack.pages)
    pages, storage = itertools.chain([first], stack.pages), _storage(first)
    size = max(storage.file_bytes, stack.length * first.layers().nbytes)
    # LZW can grow noise by half.
    growth = 1.02 if storage.options.get("compression", COMPRESSION.NONE) == COMPRESSION.NONE else 1.5
    is_big = storage.is_big or (size * growth > _CLASSIC_BYTES and not storage.is_truncated)
    is_described = any(map(tags.describes_stack, first.metadata.blocks))
    with tifffile.TiffWriter(file, bigtiff=is_big, byteorder=storage.byte_order, ome=False) as writer:
        for picture in pages:
            storage = _storage(picture)
            options, values = _write_options(picture, storage, is_described), _stored(picture, storage)
            run = stack.length if stack.shape else storage.run if picture.metadata.blocks else 1
            if stack.shape:
                options["description"] = json.dumps({"shape": stack.shape})
            if run == 1:
                writer.write(values, **options)
                continue
            options |= {"compression": None, "predictor": None, "tile": None, "truncate": storage.is_truncated}
            others = (_stored(page, storage) for page in itertools.islice(pages, run - 1))
            writer.write(_alike(values, others), shape=(run, *values.shape), dtype=values.dtype, **options)


def _alike(first: np.ndarray, others: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    for values in itertools.chain([first], others):
        if (values.shape, values.dtype) != (first.shape, first.dtype):
            raise ValueError("the pages of this stack differ in size or type")
        yield values


def _storage(picture: Picture) -> Storage:
    if picture.storage:
        return picture.storage
    colours = 3 if picture.bands >= 3 else 1
    extras = [EXTRASAMPLE.UNSPECIFIED] * (picture.bands - colours)
    extras += [EXTRASAMPLE.UNASSALPHA] * (picture.alpha is not None)
    model = PHOTOMETRIC.RGB if colours == 3 else PHOTOMETRIC.MINISBLACK
    return Storage({"photometric": model, "extrasamples": extras or None, "planarconfig": "contig"})


def _write_options(picture: Picture, storage: Storage, is_described: bool) -> dict[str, Any]:
    options: dict[str, Any] = storage.options | {"metadata": None, "software": False}
    blocks = picture.metadata.blocks
    options["extratags"] = [*storage.tags, *(blocks if picture.pixels.dtype == bool else map(tags.widened, blocks))]
    if picture.colour_profile:
        options["iccprofile"] = picture.colour_profile
    if picture.pixels.ndim == 2 and picture.alpha is None:
        options["planarconfig"] = None
    if options["photometric"] == PHOTOMETRIC.PALETTE:
        table = next(tag for tag in storage.tags if tag[0] == tags.COLOUR_MAP)
        options["extratags"].remove(table)
        options["colormap"] = np.frombuffer(table[3], f"{storage.byte_order}u2").reshape(3, -1)
    if picture.dots_per_inch and not (storage.has_own_scale or is_described):
        options |= {"resolution": picture.dots_per_inch, "resolutionunit": tifffile.RESUNIT.INCH}
    return options

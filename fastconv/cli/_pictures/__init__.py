"""Pictures from and to files. What a file holds is kept, refused by name, or named in a note."""

import contextlib
import functools
import itertools
import os
import sys
from collections.abc import Iterator
from pathlib import Path

try:
    import imagecodecs  # noqa: F401
    import tifffile  # noqa: F401
    from PIL import UnidentifiedImageError
    from tqdm import tqdm
except ImportError as error:
    raise ImportError(f"picture files need {error.name}: pip install pillow tifffile imagecodecs") from error

from fastconv._core.files import draft_of
from fastconv.cli._pictures import npy, photos, tiff
from fastconv.cli._pictures.formats import FORMATS, SUPPORTED, PictureFormat, fitted, in_eight_bits, straight_alpha
from fastconv.cli._pictures.model import Picture, Stack

__all__ = ["Picture", "Stack", "open_stack", "picture_format", "read_picture", "write_picture", "write_stack"]

_READERS = dict.fromkeys((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), tiff.read) | {b"\x93NUM": npy.read}


def picture_format(path: str | os.PathLike[str]) -> PictureFormat:
    """The format that a file's extension stands for."""
    for format in FORMATS:
        if Path(path).suffix.lower() in format.extensions.split():
            return format
    extensions = ", ".join(format.extensions.split()[0] for format in FORMATS)
    raise ValueError(f"cannot write {path}: the name of a supported picture format ends in one of {extensions}")


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except UnidentifiedImageError as error:
        raise ValueError(f"cannot read {path}: it is damaged or no picture; {SUPPORTED}") from error
    except Exception as error:  # decoders raise errors of every class
        raise ValueError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


@contextlib.contextmanager
def open_stack(path: Path, page: int | None = None) -> Iterator[Stack]:
    """All pages of a file, or the one numbered `page` from 1. The content tells the format, not the name."""
    with contextlib.ExitStack() as files:
        with _reading(path):
            with path.open("rb") as file:
                read = _READERS.get(file.read(4), photos.read)
            stack = read(path, files)
            if stack.format not in (format.name for format in FORMATS):
                raise ValueError(f"it is in the format {stack.format}; {SUPPORTED}")
        if page is not None and not 1 <= page <= stack.length:
            raise ValueError(f"--page must be from 1 to {stack.length} for {path}, got {page}")

        def pages() -> Iterator[Picture]:
            with _reading(path):
                if page is None:
                    yield from map(tiff.check_independent, stack.pages)
                else:
                    yield tiff.alone(next(itertools.islice(stack.pages, page - 1, None)), stack.length)

        yield stack._replace(pages=pages()) if page is None else Stack(stack.format, pages())


def read_picture(path: str | os.PathLike[str]) -> Picture:
    """The first page of a file as grey or RGB pixels of their own dtype, with any alpha in 8 bits."""
    with open_stack(Path(path), page=1) as stack:
        picture = straight_alpha(next(stack.pages))
    pixels = picture.pixels
    if picture.bands > 1:  # further bands follow the grey or the colours
        pixels = pixels[..., :3] if picture.bands >= 3 else pixels[..., 0]
    return picture._replace(pixels=pixels, alpha=None if picture.alpha is None else in_eight_bits(picture.alpha))


def write_picture(path: str | os.PathLike[str], picture: Picture) -> None:
    write_stack(Path(path), Stack(picture_format(path).name, iter([picture])))


def write_stack(path: Path, stack: Stack, *, replaces_input: bool = False, drops_metadata: bool = False) -> None:
    """Write a file whole or not at all. What it cannot keep is noted, or refused if the input would be gone."""
    format = picture_format(path)

    @functools.cache
    def lose(what: str) -> None:
        if replaces_input:
            advice = "give the output another name, or pass --drop-metadata to give up metadata"
            raise ValueError(f"writing over the input would lose {what}; {advice}")
        tqdm.write(f"note: {path} does not keep {what}", file=sys.stderr)

    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {path}: it is not a regular file")
    pages = fitted(stack, format, lose, drops_metadata)
    try:
        with (
            draft_of(target) as draft,
            draft.open("wb") as file,
            tqdm(pages, total=stack.length, unit="page", leave=False, disable=stack.length == 1 or None) as progress,
        ):
            format.write(file, stack._replace(pages=iter(progress)), lose)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from error

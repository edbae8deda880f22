"""Writing a file whole or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def draft_of(target: Path) -> Iterator[Path]:
    """A file to write, which then takes the place and the permissions of `target` in one step."""
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=target.parent) as folder:
        draft = Path(folder, target.name)
        draft.touch()
        mode = (target if target.exists() else draft).stat().st_mode
        yield draft
        with draft.open("r+b") as file:  # Windows syncs only what is open for writing
            os.fsync(file.fileno())
        draft.chmod(mode)
        draft.replace(target)

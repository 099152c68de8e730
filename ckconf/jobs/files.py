"""Writes files so that an earlier one is replaced only by a complete one."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Yields where to write. That file, or each file of that folder, then takes its place at `path`."""
    path = Path(os.path.realpath(path))
    if path.exists() and not (path.is_file() or path.is_dir()):  # a device or a pipe
        yield path
        return
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=path if path.is_dir() else path.parent) as folder:
        draft = Path(folder, path.name)
        yield draft
        if draft.is_dir():
            for file in draft.iterdir():
                file.replace(path / file.name)
        else:
            draft.replace(path)


def write_text(path: Path, text: str) -> None:
    try:
        with drafting(path) as draft:
            draft.write_text(text, encoding="utf-8")
    except OSError as error:  # which would name the draft, or no file
        raise OSError(error.errno, error.strerror, str(path)) from error

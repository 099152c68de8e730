"""Errors, warnings and notes, as lines that fit the terminal. This imports no torch."""

import os
import re
import shutil
import textwrap
import time
from collections.abc import Callable
from typing import IO

from ckconf.report.text import printable

_NARROWEST = 40
_QUIET_SECONDS = 2
_SPACE_IN_A_SIZE = re.compile(r"(?<=\d) (?=([KMGT]i)?B\b)")


def width_of(file: IO[str]) -> int | None:
    """None for a log, unless COLUMNS is set: a log is searched more than read, so its lines stay whole."""
    if file.isatty() and "COLUMNS" not in os.environ:
        return max(os.get_terminal_size(file.fileno()).columns or 80, _NARROWEST)
    return max(shutil.get_terminal_size().columns, _NARROWEST) if "COLUMNS" in os.environ else None


def wrapped(text: object, width: int | None, indent: str = "  ") -> str:
    """Breaks lines between words only, so that a path or a setting can still be copied."""
    lines = printable(text).split("\n")
    if width is None:
        return "\n".join(lines)
    wrapper = textwrap.TextWrapper(
        width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(wrapper.fill(_SPACE_IN_A_SIZE.sub("\0", line)) for line in lines).replace("\0", " ")


def say(text: object, file: IO[str]) -> None:
    # One write, so that the lines of several ranks do not run into each other.
    file.write(wrapped(text, width_of(file)) + "\n")
    file.flush()


def when_slow(show: Callable[[str], None]) -> Callable[[str], None]:
    """For `progress=`: shows each piece of work that begins once the user has waited a while."""
    start = time.monotonic()
    return lambda line: show(line) if time.monotonic() - start > _QUIET_SECONDS else None

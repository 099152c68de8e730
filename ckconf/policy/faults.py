"""Where a fault lies, and collecting every fault of a policy into one error."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass

from ckconf.errors import PolicyError

MAX_FAULTS = 100


@dataclass(frozen=True)
class Place:
    source: str
    line: int | None = None  # None in a policy given as a mapping

    def __str__(self) -> str:
        return self.source if self.line is None else f"{self.source}:{self.line}"


class Fault(PolicyError):
    """A fault after which the rest of its file cannot be read."""

    def __init__(self, place: Place, message: str) -> None:
        super().__init__(place, message)
        self.place = place
        self.message = message

    def __str__(self) -> str:
        return printable(f"{self.place}: {self.message}")


class Faults:
    """Faults found so far. Reading goes on after one, so that a user sees them all at once."""

    def __init__(self) -> None:
        self._found: dict[tuple[Place, str], None] = {}  # ordered, and a file merged twice counts once

    def add(self, place: Place, message: str) -> None:
        self._found[place, message] = None
        if len(self._found) == MAX_FAULTS:
            raise PolicyError(f"{self._report()}\nStopped after {MAX_FAULTS} faults.")

    def raise_if_any(self) -> None:
        if self._found:
            raise PolicyError(self._report())

    def _report(self) -> str:
        found = sorted(self._found, key=lambda fault: (fault[0].source, fault[0].line or 0))
        return "\n".join(str(Fault(place, message)) for place, message in found)


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey or hide."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def quote(text: str) -> str:
    """A user's text for a message. Unlike repr(), it leaves a regex's backslashes single."""
    return f"'{printable(text if len(text) <= 120 else text[:117] + '...')}'"


def nearest(word: str, choices: Iterable[str]) -> str | None:
    by_lowercase = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word[:100].lower(), by_lowercase, n=1)
    return by_lowercase[close[0]] if close else None


def suggest(word: str, choices: Iterable[str]) -> str:
    choices = list(choices)
    close = nearest(word, choices)
    return f"Did you mean {quote(close)}?" if close else f"Choose from: {', '.join(choices[:30])}."

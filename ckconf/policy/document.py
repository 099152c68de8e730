"""A bounded tree of text that remembers its lines: what every input becomes before it is interpreted.

Scalars stay text, and the schema says what each one is. YAML's own guesses (`no` is false, `4:8` is
248, `0.10` is 0.1) never happen.
"""

import numbers
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ckconf.policy.faults import Fault, Place


@dataclass(frozen=True)
class Node:
    value: "str | list[Node] | dict[str, Node] | None"
    place: Place  # for the value of a key, the key's line


class OverLimit(Fault):
    """Ends the whole load, not only the file in hand."""


@dataclass
class Allowance:
    """How much input one load may take in, over all its files and with aliases expanded."""

    max_bytes: int = 256 * 1024
    max_values: int = 20_000
    max_depth: int = 16
    file_bytes: int = 0
    characters: int = 0
    values: int = 0

    def read(self, path: Path, source: str) -> bytes:
        try:
            with path.open("rb") as file:
                data = file.read(self.max_bytes + 1)
        except OSError as error:
            raise Fault(Place(source), f"cannot be read: {error.strerror}.") from None
        self.file_bytes += len(data)
        self.spend(Place(source), depth=0, values=0)
        return data

    def spend(self, place: Place, *, depth: int, values: int = 1, characters: int = 0) -> None:
        self.values += values
        self.characters += characters
        if depth > self.max_depth:
            raise OverLimit(place, f"nested deeper than the limit of {self.max_depth} levels.")
        if self.values > self.max_values:
            raise OverLimit(place, f"more than the limit of {self.max_values} values, with aliases expanded.")
        if max(self.file_bytes, self.characters) > self.max_bytes:
            size = f"{self.max_bytes // 1024} KiB"
            raise OverLimit(place, f"larger than the size limit of {size}, with aliases expanded.")


def from_data(data: object, source: str, allowance: Allowance) -> Node:
    """The tree for Python data, OmegaConf's containers included."""
    place = Place(source)

    def convert(value: object, depth: int) -> Node:
        allowance.spend(place, depth=depth)
        value = _unresolved(value)
        if isinstance(value, Mapping):
            return Node({text(key): convert(item, depth + 1) for key, item in value.items()}, place)
        if isinstance(value, Sequence) and not isinstance(value, str | bytes):
            return Node([convert(item, depth + 1) for item in value], place)
        return Node(None if value is None else text(value), place)

    def text(value: object) -> str:
        if isinstance(value, int) and value.bit_length() > 128:
            raise Fault(place, "holds a number that is too large.")
        if not isinstance(value, str | numbers.Real | os.PathLike):
            raise Fault(place, f"holds a {type(value).__name__}. Use text, numbers, lists and mappings.")
        allowance.spend(place, depth=0, values=0, characters=len(str(value)))
        return str(value)

    return convert(data, 0)


def _unresolved(value: object) -> object:
    """An OmegaConf container as plain data, its interpolations left as text. Anything else as it is."""
    omegaconf = sys.modules.get("omegaconf")  # slow to import, and none of its objects exist until it is
    if omegaconf is None or not omegaconf.OmegaConf.is_config(value):
        return value
    return omegaconf.OmegaConf.to_container(value, resolve=False, enum_to_str=True)

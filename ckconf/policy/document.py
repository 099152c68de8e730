"""YAML text or a Python mapping -> a bounded tree of text that remembers its lines.

Scalars stay text, and the schema says what each one is. YAML's own guesses (`no` is false, `4:8` is
248, `0.10` is 0.1) never happen, and no tag is ever constructed.
"""

import numbers
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from ckconf.policy.faults import Faults, Place, quote

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16
MAX_VALUES = 20_000  # an alias counts for all that it stands for

_NULLS = {"", "~", "null", "Null", "NULL"}
_PLAIN_TAGS = {None, "!"} | {
    f"tag:yaml.org,2002:{tag}" for tag in ("str", "int", "float", "bool", "seq", "map")
}

# A part of PyYAML's complaint -> what usually causes it.
_SYNTAX_HINTS = {
    "character '\\t'": "YAML does not allow a tab here. Use spaces.",
    "escape": "Between double quotes a backslash starts a YAML escape. Put a regex in single quotes.",
    "scanning an alias": "A bare * starts a YAML alias. For a glob's *, write the regex '.*' in single quotes.",
    "mapping values are not allowed": "Check the indentation, and put text that holds ': ' in quotes.",
    "could not find expected ':'": "Each key needs a colon and a space after it.",
    "quoted scalar": "A quote is not closed.",
    "flow": "Close each { and [, and put a regex or text that holds , ? [ ] { } in single quotes.",
}


@dataclass(frozen=True)
class Node:
    value: "str | list[Node] | dict[str, Node] | None"
    place: Place  # for the value of a key, the key's line


class Unreadable(Exception):
    """A fault after which the rest of a document cannot be read."""

    def __init__(self, place: Place, message: str) -> None:
        self.place = place
        self.message = message


def read_bytes(path: Path, source: str, limit: int = MAX_BYTES) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise Unreadable(Place(source), f"cannot be read: {error.strerror}.") from None
    if len(data) > limit:
        raise Unreadable(Place(source), f"the file is larger than the limit of {limit // 1024} KiB.")
    return data


def from_file(path: Path, source: str, faults: Faults) -> Node:
    data = read_bytes(path, source)
    _refuse_package_header(data, source, faults)
    try:
        return _YamlReader(data, source, faults).document()
    except yaml.YAMLError as error:
        raise syntax_fault(error, source) from None


def from_mapping(mapping: object, source: str) -> Node:
    place = Place(source)
    limits = _Limits()

    def convert(value: object, depth: int) -> Node:
        limits.count(place, depth)
        value = unresolved(value)
        if isinstance(value, Mapping):
            return Node({text(key): convert(item, depth + 1) for key, item in value.items()}, place)
        if isinstance(value, Sequence) and not isinstance(value, str | bytes):
            return Node([convert(item, depth + 1) for item in value], place)
        return Node(None if value is None else text(value), place)

    def text(value: object) -> str:
        if isinstance(value, os.PathLike):
            return os.fsdecode(value)
        if isinstance(value, int) and value.bit_length() > 128:
            raise Unreadable(place, "holds a number that is too large.")
        if not isinstance(value, str | numbers.Real):
            kind = type(value).__name__
            raise Unreadable(
                place, f"holds a {kind}, but a policy is only text, numbers, lists and mappings."
            )
        return str(value)

    return convert(mapping, 0)


def unresolved(value: object) -> object:
    """An OmegaConf container as plain data, its interpolations left as text. Anything else as it is."""
    omegaconf = sys.modules.get("omegaconf")  # slow to import, and none of its objects exist until it is
    if omegaconf is None or not omegaconf.OmegaConf.is_config(value):
        return value
    return omegaconf.OmegaConf.to_container(value, resolve=False, enum_to_str=True)


def syntax_fault(error: yaml.YAMLError, source: str) -> Unreadable:
    if not isinstance(error, yaml.MarkedYAMLError):
        cause = str(error).splitlines()[0]
        return Unreadable(Place(source), f"is not YAML text in UTF-8 ({cause}). Save it as UTF-8.")
    complaint = ", ".join(filter(None, [error.context, error.problem]))
    hints = (hint for sign, hint in _SYNTAX_HINTS.items() if sign in complaint)
    hint = next(hints, "Check the indentation, and put a regex in single quotes.")
    # What was never closed is noticed lines after it began.
    unclosed = re.search("flow|simple key|scanning a quoted", error.context or "")
    mark = error.context_mark if unclosed and error.context_mark else error.problem_mark
    return Unreadable(Place(source, mark.line + 1 if mark else None), f"not valid YAML: {complaint}. {hint}")


def _refuse_package_header(data: bytes, source: str, faults: Faults) -> None:
    """To ckconf it is a comment, but the same file may be handed to plain Hydra."""
    for number, line in enumerate(data.decode("utf-8-sig", "replace").splitlines(), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            return
        if (header := re.match(r"\s*#\s*@package\s+(\S+)", line)) and header[1] not in ("ckpt", "_group_"):
            faults.add(
                Place(source, number),
                f"{quote('# @package ' + header[1])} is refused: a policy cannot change other settings. "
                "Remove the line.",
            )


class _Limits:
    def __init__(self) -> None:
        self.values = 0

    def count(self, place: Place, depth: int, values: int = 1) -> None:
        self.values += values
        if depth > MAX_DEPTH:
            raise Unreadable(place, f"is nested deeper than the limit of {MAX_DEPTH} levels.")
        if self.values > MAX_VALUES:
            raise Unreadable(place, f"holds more than the limit of {MAX_VALUES} values, aliases expanded.")


class _YamlReader:
    """Builds Nodes from PyYAML's events, so that a limit stops the parser where it is passed."""

    def __init__(self, data: bytes, source: str, faults: Faults) -> None:
        self._events = yaml.parse(data, yaml.SafeLoader)
        self._source = source
        self._faults = faults
        self._limits = _Limits()
        self._anchors: dict[str, tuple[Node, int]] = {}  # with how many values each stands for

    def document(self) -> Node:
        roots = [
            self._node(next(self._events), 0)
            for event in self._events
            if isinstance(event, yaml.DocumentStartEvent)
        ]
        roots = [root for root in roots if root.value is not None]
        if len(roots) > 1:
            raise Unreadable(roots[1].place, "a second YAML document follows '---'. Keep one policy a file.")
        return roots[0] if roots else Node(None, Place(self._source, 1))

    def _node(self, event: yaml.Event, depth: int) -> Node:
        assert isinstance(event, yaml.NodeEvent) and event.start_mark is not None
        place = Place(self._source, event.start_mark.line + 1)
        if isinstance(event, yaml.AliasEvent):
            return self._alias(str(event.anchor), place, depth)
        values_before = self._limits.values
        self._limits.count(place, depth)
        if (tag := getattr(event, "tag", None)) not in _PLAIN_TAGS:
            name = quote(str(tag).replace("tag:yaml.org,2002:", "!!"))
            raise Unreadable(place, f"the YAML tag {name} is refused: a policy is plain data. Remove it.")
        if isinstance(event, yaml.ScalarEvent):
            node = Node(None if event.implicit[0] and event.value in _NULLS else event.value, place)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Node(self._children(depth), place)
        else:
            node = Node(self._entries(self._children(depth)), place)
        if event.anchor:
            self._anchors[event.anchor] = node, self._limits.values - values_before
        return node

    def _alias(self, name: str, place: Place, depth: int) -> Node:
        if name not in self._anchors:
            raise Unreadable(
                place,
                f"the alias {quote('*' + name)} follows no finished anchor. "
                f"If it is a glob, write the regex {quote('.*' + name)}.",
            )
        node, values = self._anchors[name]
        self._limits.count(place, depth, values)
        return replace(node, place=place)

    def _children(self, depth: int) -> list[Node]:
        children = []
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            children.append(self._node(event, depth + 1))
        return children

    def _entries(self, children: list[Node]) -> dict[str, Node]:
        entries: dict[str, Node] = {}
        for key, value in zip(children[::2], children[1::2], strict=True):
            if not isinstance(key.value, str):
                self._faults.add(key.place, "a key must be a name, not null, a list or a mapping. Quote it.")
            elif key.value in entries:
                first = entries[key.value].place.line
                message = f"duplicate key {quote(key.value)}, first on line {first}. Remove or rename one."
                self._faults.add(key.place, message)
            else:
                entries[key.value] = replace(value, place=key.place)
        return self._merged_in(entries.pop("<<")) | entries if "<<" in entries else entries

    def _merged_in(self, merge: Node) -> dict[str, Node]:
        """The entries that YAML's `<<` key brings: of several mappings, the earliest wins."""
        entries: dict[str, Node] = {}
        for part in merge.value if isinstance(merge.value, list) else [merge]:
            if isinstance(part.value, dict):
                entries |= {key: node for key, node in part.value.items() if key not in entries}
            else:
                self._faults.add(part.place, "'<<' merges mappings. Write '<<: *anchor'.")
        return entries

"""YAML -> Nodes, from PyYAML's events: no tag is constructed, and a limit stops the parser at once."""

import re
from collections.abc import Callable
from dataclasses import replace

import yaml

from ckconf.policy.document import Allowance, Node
from ckconf.policy.faults import Fault, Place, quote

Report = Callable[[Place, str], None]

_NULLS = {"", "~", "null", "Null", "NULL"}
_CORE_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {None, "!", *(_CORE_TAG + tag for tag in ("str", "int", "float", "bool", "seq", "map"))}

# A part of PyYAML's complaint -> what usually causes it.
_SYNTAX_HINTS = {
    "character '\\t'": "YAML does not allow a tab here. Use spaces.",
    "character '`'": "Remove the Markdown fence that was copied along.",
    "escape": "Between double quotes a backslash starts a YAML escape. Put a regex in single quotes.",
    "scanning an alias": "A bare * starts an alias. For a glob's *, write the regex '.*' in single quotes.",
    "mapping values are not allowed": "Check the indentation, and put text that holds ': ' in quotes.",
    "could not find expected ':'": "Each key needs a colon and a space after it.",
    "quoted scalar": "A quote is not closed.",
    "flow": "Close each { and [, and put a regex or text that holds , ? [ ] { } in single quotes.",
}


def from_yaml(data: bytes, source: str, allowance: Allowance, report: Report) -> Node:
    """Faults that reading can go on from are passed to `report`; the others are raised."""
    _refuse_package_header(data, source, report)
    try:
        return _Reader(data, source, allowance, report).document()
    except yaml.MarkedYAMLError as error:
        raise _syntax_fault(error, data, source) from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # the last two: an escape beyond Unicode
        cause = str(error).splitlines()[0]
        raise Fault(Place(source), f"not YAML text in UTF-8 ({cause}). Save it as UTF-8.") from None


def _scalar(event: yaml.ScalarEvent, place: Place) -> Node:
    bare, _ = event.implicit
    if bare and event.value == "<<":
        return _MergeKey(event.value, place)
    return Node(None if bare and event.value in _NULLS else event.value, place)


def _syntax_fault(error: yaml.MarkedYAMLError, data: bytes, source: str) -> Fault:
    complaint = ", ".join(filter(None, [error.context, error.problem]))
    hints = (hint for sign, hint in _SYNTAX_HINTS.items() if sign in complaint)
    hint = next(hints, "Check the indentation, and put a regex in single quotes.")
    if re.search("(^ *|:)\xa0", data.decode(errors="replace"), re.MULTILINE):
        hint += " The file has a no-break space where YAML needs a plain one."
    # What was never closed is noticed lines after it began.
    unclosed = re.search("flow|simple key|scanning a quoted", error.context or "")
    mark = error.context_mark if unclosed and error.context_mark else error.problem_mark
    return Fault(Place(source, mark.line + 1 if mark else None), f"not valid YAML: {complaint}. {hint}")


def _refuse_package_header(data: bytes, source: str, report: Report) -> None:
    """To ckconf it is a comment, but the same file may be handed to plain Hydra."""
    for number, line in enumerate(data.decode("utf-8-sig", "replace").splitlines(), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            return
        header = re.match(r"\s*#\s*@package\s+(\S+)", line)
        if header and header[1] not in ("ckpt", "_group_"):
            name = quote(f"# @package {header[1]}")
            report(
                Place(source, number), f"{name} is refused: a policy cannot set other settings. Remove it."
            )


class _MergeKey(Node):
    """`<<` with no quotes."""


class _Reader:
    def __init__(self, data: bytes, source: str, allowance: Allowance, report: Report) -> None:
        self._events = yaml.parse(data, yaml.SafeLoader)
        self._source = source
        self._allowance = allowance
        self._report = report
        self._anchors: dict[str, Node] = {}

    def document(self) -> Node:
        roots = [
            self._node(next(self._events), 0)
            for event in self._events
            if isinstance(event, yaml.DocumentStartEvent)
        ]
        roots = [root for root in roots if root.value is not None]
        if len(roots) > 1:
            raise Fault(roots[1].place, "a second YAML document follows '---'. Keep one to a file.")
        return roots[0] if roots else Node(None, Place(self._source, 1))

    def _node(self, event: yaml.Event, depth: int) -> Node:
        assert isinstance(event, yaml.NodeEvent)
        place = Place(self._source, event.start_mark.line + 1 if event.start_mark else None)
        if isinstance(event, yaml.AliasEvent):
            return self._alias(str(event.anchor), place, depth)
        self._allowance.spend(place, depth=depth, characters=len(getattr(event, "value", "")))
        if (tag := getattr(event, "tag", None)) not in _PLAIN_TAGS:
            name = quote(str(tag).replace(_CORE_TAG, "!!"))
            self._report(place, f"the YAML tag {name} is refused: a policy is plain data. Remove it.")
        if isinstance(event, yaml.ScalarEvent):
            node = _scalar(event, place)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Node(self._children(depth), place)
        else:
            node = Node(self._entries(self._children(depth)), place)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _alias(self, name: str, place: Place, depth: int) -> Node:
        if name not in self._anchors:
            raise Fault(
                place,
                f"the alias {quote('*' + name)} follows no finished anchor. "
                f"If it is a glob, write the regex {quote('.*' + name)}.",
            )
        self._spend_again(self._anchors[name], place, depth)
        return replace(self._anchors[name], place=place)

    def _spend_again(self, node: Node, place: Place, depth: int) -> None:
        """An alias costs all that it stands for."""
        value = node.value or ""
        if isinstance(value, str):
            self._allowance.spend(place, depth=depth, characters=len(value))
            return
        self._allowance.spend(place, depth=depth, characters=sum(len(k) for k in value if isinstance(k, str)))
        for child in value.values() if isinstance(value, dict) else value:
            self._spend_again(child, place, depth + 1)

    def _children(self, depth: int) -> list[Node]:
        children = []
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            children.append(self._node(event, depth + 1))
        return children

    def _entries(self, children: list[Node]) -> dict[str, Node]:
        entries: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for key, value in zip(children[::2], children[1::2], strict=True):
            if isinstance(key, _MergeKey):
                merged |= self._merged_in(value)
                continue
            if not isinstance(key.value, str):
                self._report(key.place, "a key must be a name, not null, a list or a mapping. Quote it.")
                continue
            if earlier := entries.get(key.value):
                message = f"duplicate key {quote(key.value)}, also on line {earlier.place.line}. Remove one."
                self._report(key.place, message)
            entries[key.value] = replace(value, place=key.place)
        return merged | entries

    def _merged_in(self, merge: Node) -> dict[str, Node]:
        """The entries that YAML's `<<` key brings: of several mappings, the earliest wins."""
        entries: dict[str, Node] = {}
        for part in merge.value if isinstance(merge.value, list) else [merge]:
            if isinstance(part.value, dict):
                entries |= {key: node for key, node in part.value.items() if key not in entries}
            else:
                self._report(part.place, "'<<' merges mappings. Write '<<: *anchor'.")
        return entries

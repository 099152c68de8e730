"""Narrows the modules that a `name` regex must be tried on, so that a rule for each block stays quick."""

import re
from bisect import bisect_left

from ckconf.transform.tree import Node

_CHARACTER = r"\w|\\\.|\."  # a letter, an escaped dot, or a bare one, which stands for any character
_PLAIN_RUN = re.compile(rf"(?:(?:{_CHARACTER})(?![*+?{{]))*")
_GROUP_OR_SET = re.compile(r"\([^()\[]*\)|\[[^\[\]]+\]")


class NameIndex:
    def __init__(self, nodes: list[Node]) -> None:
        self._nodes = nodes
        named = sorted((name, place) for place, node in enumerate(nodes) for name in node.names)
        self._names = [name for name, _ in named]
        self._places = [place for _, place in named]

    def candidates(self, pattern: str) -> list[Node]:
        """Every node that the pattern matches, and perhaps others, in the order of the tree."""
        start = _fixed_start(pattern)
        if not start:
            return self._nodes
        prefixes = [""]
        for character in start:
            prefixes = [longer for prefix in prefixes for longer in self._extend(prefix, character)]
        places = {self._places[index] for prefix in prefixes for index in self._beginning_with(prefix)}
        return [self._nodes[place] for place in sorted(places)]

    def _extend(self, prefix: str, character: str | None) -> list[str]:
        """The ways in which names go on from `prefix`, by this character or by any."""
        if character is not None:
            return [prefix + character] if self._beginning_with(prefix + character) else []
        found, left = [], self._beginning_with(prefix)
        while left:
            name = self._names[left.start]
            if name == prefix:
                left = left[1:]
            else:
                found.append(name[: len(prefix) + 1])
                left = range(self._beginning_with(found[-1]).stop, left.stop)
        return found

    def _beginning_with(self, prefix: str) -> range:
        return range(bisect_left(self._names, prefix), bisect_left(self._names, prefix + "\U0010ffff"))


def _fixed_start(pattern: str) -> list[str | None]:
    """The characters with which every match begins. None stands for any one."""
    outline = re.sub(r"\\.", "x", pattern)
    replaced = 1
    while replaced:
        outline, replaced = _GROUP_OR_SET.subn("x", outline)
    # An alternative may begin otherwise, and after a comment a repeat applies to what came before it.
    if "|" in outline or "(?#" in pattern or "[]" in pattern or "[^]" in pattern:
        return []
    run = _PLAIN_RUN.match(pattern.removeprefix("^"))
    assert run is not None
    return [None if each == "." else each[-1] for each in re.findall(_CHARACTER, run[0])]

"""A peer's settings by name, and the account of which of them were carried over."""

import copy
import re
from typing import Any

from ckconf.errors import PolicyError
from ckconf.policy.document import Node
from ckconf.policy.faults import Fault, Place, quote
from ckconf.policy.importers.formats import CLASS_KEY, Entry
from ckconf.policy.scalars import NO, Choice, Flag, Integer, Scalar, describe

MAX_LAYERS = 4096

# Any peer's keys for checkpointing or offloading activations. Saving weights is "checkpointing" too.
_RELEVANT = re.compile(
    r"(?<!p)recompute|activations?_(checkpoint|offload|cpu_offload)|checkpoint_activation|gradient_checkpointing"
    r"|(^|\.)(ac_(config|mode|option)|offload_modules|cpu_offloading|min_offloaded|distribute_saved)"
    r"|pipeline\.use_reentrant|selective_checkpointing|tiled_mlp$"
)


class PeerConfig:
    """A key is found by the end of its dotted path, since each launcher nests a config in its own way.

    `/key` is found only at the top. The readers return `default` for a key that is missing or null.
    """

    def __init__(
        self, entries: list[Entry], source: str, section: str = "", layers: int | None = None
    ) -> None:
        self.source = source
        self.notes: list[str] = []
        self.is_python = source.lower().endswith(".py")
        self.is_followed = False  # the importer worked out what a function returns, and read that instead
        self.section_name = section
        self._layers = layers
        self._everything = entries
        self._entries = (
            [entry for entry in entries if f".{section}." in f".{entry.name}."] if section else entries
        )
        self._read: set[str] = set()
        self._switches: set[str] = set()
        if section and not self._entries:
            raise Fault(Place(source), f"there is no section {quote(section)}.")

    def has(self, *keys: str) -> bool:
        return bool(self._matching(keys))

    @property
    def is_explicit(self) -> bool:
        """Whether an importer has found a key that turns checkpointing on or off."""
        return bool(self._switches)

    def mark_explicit(self, key: str) -> None:
        self._switches.add(key)

    def conditional_setting(self) -> Entry | None:
        """A checkpointing setting that was read, and that stands in a branch of a script."""
        read = (entry for entry in self._entries if entry.name in self._read)
        return next((entry for entry in read if entry.is_conditional and _RELEVANT.search(entry.name)), None)

    def with_entries(self, entries: list[Entry]) -> "PeerConfig":
        """A view of other entries, which shares the notes and the account."""
        view = copy.copy(self)
        view._entries = entries
        return view

    def whole_file(self) -> "PeerConfig":
        return self.with_entries(self._everything)

    def without(self, *sections: str) -> "PeerConfig":
        return self.with_entries([each for each in self._entries if set(sections).isdisjoint(each.path)])

    def switch(self, *keys: str, words: tuple[str, ...] = (), default: bool = False) -> Any:
        """A flag, or one of `words`, that says whether to checkpoint."""
        if (node := self.node(*keys)) is None:
            return default
        self.mark_explicit(keys[0])
        word = self.text(node).strip().lower()
        return word if word in words else self.flag(*keys)

    def flag(self, *keys: str, default: bool = False) -> bool:
        return self._scalar(keys, Flag(), default)

    def integer(self, *keys: str, least: int = 0, words: tuple[str, ...] = (), default: Any = None) -> Any:
        return self._scalar(keys, Integer(least, words=words), default)

    def choice(self, *keys: str, words: tuple[str, ...], default: Any = None) -> Any:
        return self._scalar(keys, Choice(words), default)

    def names(self, *keys: str) -> list[str]:
        """A list, whether it is written as one or as words with commas or spaces between."""
        node = self.node(*keys)
        if node is None:
            return []
        if isinstance(node.value, list):
            return [self.text(item) for item in node.value]
        words = re.split(r"[\s,]+", self.text(node).removeprefix("[").removesuffix("]"))
        return [word for word in words if word]

    def text(self, node: Node) -> str:
        value = self._resolved(node).value
        if not isinstance(value, str):
            raise Fault(node.place, f"found {describe(node)} where a single value belongs.")
        return value

    def node(self, *keys: str) -> Node | None:
        """The value of whichever of `keys` is set. All the places that set it must agree."""
        entries = self._matching(keys)
        self._read.update(entry.name for entry in entries)
        nodes = [self._resolved(entry.node) for entry in entries]
        for entry, node in zip(entries, nodes, strict=True):
            if _plain(node) != _plain(nodes[0]):
                first = entries[0]
                way_out = "Choose one with --section." if entry.path != first.path else "Remove one."
                raise Fault(
                    entry.node.place,
                    f"{entry.name} differs from {first.name} at {first.node.place}. {way_out}",
                )
        return nodes[0] if nodes and nodes[0].value is not None else None

    def section(self, key: str) -> Node | None:
        """As `node`, but the keys inside it are still to be accounted for."""
        node = self.node(key)
        self._read -= {entry.name for entry in self._matching((key,)) if isinstance(entry.node.value, dict)}
        return node

    def layers(self, *keys: str) -> int | None:
        """The model's depth, if the user gave it or the file leaves no doubt."""
        try:
            layers = self._layers or self.integer(*keys, least=1)
        except Fault:
            return None
        if layers and layers > MAX_LAYERS:
            raise self.fault(keys[0], f"{layers} layers are more than the limit of {MAX_LAYERS}.")
        return layers

    def fault(self, key: str, message: str) -> Fault:
        entries = self._matching((key,))
        return Fault(
            entries[0].node.place if entries else Place(self.source), f"{key.lstrip('/')}: {message}"
        )

    def drop(self, key: str, reason: str) -> None:
        """Note a setting that is not carried over, if the file has it."""
        for entry in self._matching((key,)):
            self._read.add(entry.name)
            if entry.node.value is not None:
                self.notes.append(f"not carried over: {_shown(entry)}: {reason}.")

    def drop_the_rest(self) -> None:
        """Note each relevant setting that is switched on and that no importer looked at."""
        for entry in self._entries:
            value = entry.node.value
            is_on = value and not isinstance(value, dict) and str(value).lower() not in (*NO, "0", "none")
            is_read = any(".".join(entry.path[: end + 1]) in self._read for end in range(len(entry.path)))
            if is_on and not is_read and CLASS_KEY not in entry.path and _RELEVANT.search(entry.name):
                self.notes.append(f"not carried over: {_shown(entry)}: a policy has no equivalent.")

    def _matching(self, keys: tuple[str, ...]) -> list[Entry]:
        endings = tuple(f".{key}" for key in keys)
        tops = {f"{top}{key[1:]}" for key in keys if key[0] == "/" for top in ("", f"{self.section_name}.")}
        return [entry for entry in self._entries if f".{entry.name}".endswith(endings) or entry.name in tops]

    def _scalar(self, keys: tuple[str, ...], kind: Scalar, default: Any) -> Any:
        node = self.node(*keys)
        if node is None:
            return default
        text = self.text(node)
        try:
            return kind.parse(text)
        except PolicyError as error:
            raise Fault(node.place, f"{self._matching(keys)[0].name}: {error}") from None

    def _resolved(self, node: Node) -> Node:
        """Follow `${other.key}` to a key of this file. Resolvers and the environment are never consulted."""
        target = node
        for _ in range(8):
            if not isinstance(target.value, str) or "${" not in target.value:
                return Node(target.value, node.place)
            name = target.value.removeprefix("${").removesuffix("}")
            found = [entry.node for entry in self._everything if entry.name == name]
            if len(found) != 1:
                break
            target = found[0]
        raise Fault(
            node.place, f"{quote(str(node.value))} is known only at run time. Write the value in a copy."
        )


def _plain(node: Node) -> Any:
    if isinstance(node.value, list):
        return [_plain(item) for item in node.value]
    if isinstance(node.value, dict):
        return {key: _plain(item) for key, item in node.value.items()}
    return node.value


def _shown(entry: Entry) -> str:
    return f"{entry.name} = {str(_plain(entry.node))[:80]}"

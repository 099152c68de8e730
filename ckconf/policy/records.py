"""The kinds of value that hold others: lists, and mappings whose keys an annotated dataclass defines."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ckconf.errors import PolicyError
from ckconf.policy.document import Node
from ckconf.policy.faults import Faults, Place, nearest, quote, suggest
from ckconf.policy.scalars import INVALID, JsonSchema, Kind, describe, reject

_HYDRA_KEYS = {"_target_", "_partial_", "_args_", "_recursive_", "_convert_", "hydra"}


@dataclass(frozen=True)
class Key:
    """Annotates a dataclass field that is a key in YAML."""

    kind: Kind
    doc: str
    spelling: str | None = None  # where the key is not a Python name
    modes: tuple[str, ...] | None = None  # the only modes that a rule's key applies to


@dataclass(frozen=True)
class Setting:
    """What one file says about one key. None resets it."""

    value: Any
    place: Place


@dataclass
class Several(Kind):
    """A list, where one item may stand alone."""

    item: Kind
    may_be_empty: bool = False

    def read(self, node: Node, path: str, faults: Faults) -> Any:
        nodes = node.value if isinstance(node.value, list) else [node]
        if not nodes and not self.may_be_empty:
            return reject(node, path, faults, "the list is empty. Add an item.")
        items = tuple(self.item.read(each, path, faults) for each in nodes)
        return INVALID if INVALID in items else items

    def write(self, value: tuple[Any, ...]) -> list[Any]:
        return [self.item.write(item) for item in value]

    def json_schema(self) -> JsonSchema:
        item = self.item.json_schema()
        return {"anyOf": [item, {"type": "array", "items": item, "minItems": 0 if self.may_be_empty else 1}]}


class Record(Kind):
    """A mapping, read into `cls`, whose `__post_init__` may refuse a combination of keys."""

    def __init__(
        self, cls: Any, *, shorthand: str | None = None, constraint: JsonSchema | None = None
    ) -> None:
        self.cls = cls
        self.shorthand = shorthand  # the key that a lone name stands for
        self.constraint = constraint or {}  # what __post_init__ demands, for editors
        self.keys: dict[str, Key] = {}
        self.fields: dict[str, dataclasses.Field[Any]] = {}
        for field in dataclasses.fields(cls):
            for key in getattr(field.type, "__metadata__", ()):
                self.keys[key.spelling or field.name] = key
                self.fields[key.spelling or field.name] = field

    def read(self, node: Node, path: str, faults: Faults) -> Any:
        if self.shorthand and isinstance(node.value, str):
            value = self.keys[self.shorthand].kind.read(node, path, faults)
            settings = {self.shorthand: Setting(value, node.place)}
        else:
            settings = self.read_settings(node, path, faults)
        return INVALID if settings is INVALID else self.build(settings, node.place, path, faults)

    def read_settings(self, node: Node, path: str, faults: Faults) -> Any:
        """A Setting for each key that the mapping has, to merge before `build`; or INVALID."""
        if not isinstance(node.value, dict):
            keys = ", ".join(self.keys)
            return reject(
                node, path, faults, f"found {describe(node)}. Write 'key: value' pairs from: {keys}."
            )
        settings: dict[str, Setting] = {}
        for name, child in node.value.items():
            if name not in self.keys:
                reject(child, path, faults, self.unknown_key(name))
                settings.setdefault(nearest(name, self.keys) or name, Setting(INVALID, child.place))
            elif child.value is None:
                settings[name] = Setting(None, child.place)
            else:
                value = self.keys[name].kind.read(child, f"{path}.{name}".lstrip("."), faults)
                settings[name] = Setting(value, child.place)
        return settings

    def build(
        self, settings: Mapping[str, Setting], place: Place, path: str, faults: Faults, **extra: Any
    ) -> Any:
        values = {name: setting.value for name, setting in settings.items() if setting.value is not None}
        try:
            for name, field in self.fields.items():
                if field.default is dataclasses.MISSING and name not in values:
                    raise PolicyError(f"the key '{name}' is missing. Add it: {self.keys[name].doc}")
            if INVALID in values.values():
                return INVALID
            return self.cls(**{self.fields[name].name: value for name, value in values.items()}, **extra)
        except PolicyError as error:
            faults.add(place, f"{path}: {error}")
            return INVALID

    def unknown_key(self, name: str) -> str:
        if name in _HYDRA_KEYS:
            return f"{quote(name)} is refused: a policy cannot run code or change other settings. Remove it."
        if not name.isprintable():
            return f"the key {quote(name)} holds an invisible character, such as a no-break space. Retype it."
        if name.partition(":")[0] in self.keys:
            return f"unknown key {quote(name)}. Put a space after the colon."
        if owner := self._owner_of(name):
            return f"unknown key {quote(name)}. It belongs under '{owner}': check the indentation."
        return f"unknown key {quote(name)}. {suggest(name, self.keys)}"

    def _owner_of(self, name: str) -> str | None:
        owners = (own for own, key in self.keys.items() if name in getattr(key.kind, "keys", ()))
        return next(owners, None)

    def write(self, value: Any) -> Any:
        written = {
            name: self.keys[name].kind.write(getattr(value, field.name))
            for name, field in self.fields.items()
            if getattr(value, field.name) != field.default
        }
        if self.shorthand and len(written.get(self.shorthand, ())) == 1:
            (written[self.shorthand],) = written[self.shorthand]
            if len(written) == 1:
                return written[self.shorthand]
        return written

    def json_schema(self) -> JsonSchema:
        properties = {
            name: {"description": key.doc, "anyOf": [key.kind.json_schema(), {"type": "null"}]}
            for name, key in self.keys.items()
        }
        mapping = {
            "type": "object",
            "properties": properties,
            "additionalProperties": False,
            **self.constraint,
        }
        if not self.shorthand:
            return mapping
        return {"anyOf": [{"type": "string", **self.keys[self.shorthand].kind.json_schema()}, mapping]}

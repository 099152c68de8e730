"""The top level of one policy file, read but not yet merged with its `defaults`."""

import os
import re
from dataclasses import dataclass
from typing import Annotated, Any

from ckconf.errors import PolicyError
from ckconf.policy.document import Node
from ckconf.policy.faults import Fault, Faults, Place, quote
from ckconf.policy.records import Key, Record, Setting, Several
from ckconf.policy.scalars import INVALID, Integer, JsonSchema, Kind, Text, describe, reject
from ckconf.policy.schema import RULE, VALIDATE, VERSION
from ckconf.policy.search import has_suffix

_OTHER_GROUP = "is refused: a policy cannot reach another config group. List policies, as in [full]."


class _Version(Integer):
    def json_schema(self) -> JsonSchema:
        return super().json_schema() | {"maximum": VERSION}


class _Reference(Text):
    """An entry of `defaults`, read as a Setting so that a failed lookup can name its line."""

    expected = "a policy's name, pack:name or path"

    def read(self, node: Node, path: str, faults: Faults) -> Any:
        if isinstance(node.value, dict) and node.value:
            group, option = next(iter(node.value.items()))
            entry = quote(f"{group}: {option.value}" if isinstance(option.value, str) else group)
            return reject(node, path, faults, f"{entry} {_OTHER_GROUP} For a pack, pack:name has no space.")
        return Setting(super().read(node, path, faults), node.place)

    def parse(self, text: str) -> str:
        text = super().parse(text).strip()
        if not text:
            raise self.mismatch(text)
        if not has_suffix(text) and ("@" in text or os.path.isabs(text)):
            raise PolicyError(f"{quote(text)} {_OTHER_GROUP}")
        return text


class _Unmerged(Kind):
    """A record whose keys stay apart until every file has had its say."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self.keys = record.keys

    def read(self, node: Node, path: str, faults: Faults) -> Any:
        return self.record.read_settings(node, path, faults)

    def json_schema(self) -> JsonSchema:
        return self.record.json_schema()


class _Rules(_Unmerged):
    """Rules by name: a Setting for each, which holds the Settings of its keys."""

    def read(self, node: Node, path: str, faults: Faults) -> Any:
        example = "as in 'blocks: {match: {role: block}}'"
        if not isinstance(node.value, dict):
            return reject(node, path, faults, f"found {describe(node)}. Give each rule a name, {example}.")
        rules = {}
        for name, rule in node.value.items():
            keys = None
            if name.startswith("_") and name.endswith("_") and len(name) > 2:
                keys = reject(
                    rule, path, faults, f"{quote(name)} is refused: such names are Hydra's. Rename it."
                )
            elif not name.strip() or not name.isprintable() or "${" in name:
                message = f"{quote(name)} is no name for a rule. Use visible text, with no interpolation."
                keys = reject(rule, path, faults, message)
            elif _is_key_of_a_rule(name, rule):
                message = f"{quote(name)} is a key of a rule. Indent it under the rule's name, {example}."
                keys = reject(rule, path, faults, message)
            elif rule.value is not None:
                keys = super().read(rule, f"{path}.{name}", faults)
            rules[name] = Setting(keys, rule.place)
        return rules

    def json_schema(self) -> JsonSchema:
        return {
            "type": "object",
            "additionalProperties": {"anyOf": [super().json_schema(), {"type": "null"}]},
        }


def _is_key_of_a_rule(name: str, node: Node) -> bool:
    """A rule may well be called `offload`, so its contents decide."""
    if name not in RULE.keys or node.value is None:
        return False
    return not isinstance(node.value, dict) or bool(node.value and not node.value.keys() & RULE.keys)


@dataclass
class _File:
    version: Annotated[int, Key(_Version(1), "The version of the policy format.")]
    description: Annotated[str, Key(Text(), "What the policy is for; 'ckconf list' shows it.")]
    defaults: Annotated[
        list[str],
        Key(Several(_Reference(), may_be_empty=True), "Policies merged first: names, pack:name or paths."),
    ]
    rules: Annotated[Any, Key(_Rules(RULE), "Rules by name. The last one that selects a module decides.")]
    validate: Annotated[Any, Key(_Unmerged(VALIDATE), "What the memory estimate must meet.")]


FILE = Record(_File)


@dataclass(frozen=True)
class Layer:
    place: Place
    settings: dict[str, Setting]  # by top-level key


def read_layer(root: Node, faults: Faults) -> Layer:
    if not root.value:
        raise Fault(root.place, "the policy is empty. For one that changes nothing, write 'rules: {}'.")
    if not isinstance(root.value, dict):
        keys = ", ".join(FILE.keys)
        raise Fault(root.place, f"found {describe(root)}. A policy is 'key: value' pairs from: {keys}.")
    _refuse_newer(root.value.get("version"))
    return Layer(root.place, FILE.read_settings(root, "", faults))


def references(layer: Layer) -> tuple[Setting, ...]:
    """The entries of `defaults`. One that could not be read has the value INVALID."""
    defaults = layer.settings.get("defaults")
    if defaults is None or defaults.value is None:
        return ()
    return (defaults,) if defaults.value is INVALID else defaults.value


def _refuse_newer(version: Node | None) -> None:
    """Before anything else: the other faults of a newer file would only mislead."""
    if version is None or not isinstance(version.value, str):
        return
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", version.value) and float(version.value) > VERSION:
        raise Fault(
            version.place,
            f"this policy is of version {version.value[:20]}, and this ckconf reads version {VERSION}. "
            "Please upgrade ckconf.",
        )

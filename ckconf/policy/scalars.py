"""The kinds of single value in a policy. Each reads itself, writes itself and gives its JSON Schema."""

import re
import unicodedata
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from ckconf.cards import CARDS, find_card, nearest_cards
from ckconf.errors import PolicyError
from ckconf.policy import units
from ckconf.policy.document import Node
from ckconf.policy.faults import Faults, quote, suggest
from ckconf.policy.patterns import MAX_PATTERN_LENGTH, check_pattern

JsonSchema = dict[str, Any]

INVALID: Any = object()  # in place of a value whose fault is on record, so that no second fault follows

YES = ("true", "yes", "on")
NO = ("false", "no", "off")


class Kind(ABC):
    @abstractmethod
    def read(self, node: Node, path: str, faults: Faults) -> Any:
        """The value, or INVALID with the reason added to `faults`. `path` is like `rules.blocks.mode`."""

    @abstractmethod
    def json_schema(self) -> JsonSchema: ...

    def write(self, value: Any) -> Any:
        """Plain data that `read` turns back into `value`."""
        return value


def reject(node: Node, path: str, faults: Faults, message: str) -> Any:
    faults.add(node.place, f"{path}: {message}" if path else message)
    return INVALID


def describe(node: Node) -> str:
    if isinstance(node.value, str):
        return quote(node.value)
    return "nothing" if node.value is None else "a list" if isinstance(node.value, list) else "a mapping"


def refuse_interpolation(text: str) -> None:
    if "${" in text:
        raise PolicyError(
            f"the interpolation in {quote(text)} is refused: a policy cannot read the environment or "
            "other settings. Write the value itself."
        )


class Scalar(Kind):
    @property
    @abstractmethod
    def expected(self) -> str: ...

    @abstractmethod
    def parse(self, text: str) -> Any:
        """The value, or PolicyError."""

    def read(self, node: Node, path: str, faults: Faults) -> Any:
        if not isinstance(node.value, str):
            return reject(node, path, faults, f"found {describe(node)}. Write {self.expected}.")
        try:
            refuse_interpolation(node.value)
            return self.parse(node.value)
        except PolicyError as error:
            return reject(node, path, faults, str(error))

    def mismatch(self, text: str) -> PolicyError:
        return PolicyError(f"found {quote(text)}. Write {self.expected}.")


class Text(Scalar):
    expected = "text, in quotes if it holds ': ' or starts with a bracket"

    def parse(self, text: str) -> str:
        for char in text:
            if unicodedata.category(char) in ("Cc", "Cs") and char not in "\n\t":
                raise PolicyError(f"holds the control character {quote(char)}. Remove it.")
        return text

    def json_schema(self) -> JsonSchema:
        return {"type": "string"}


class Pattern(Scalar):
    expected = "one regex in single quotes; 'A|B' matches either"

    def parse(self, text: str) -> str:
        check_pattern(text)
        return text

    def json_schema(self) -> JsonSchema:
        return {"type": ["string", "number"], "maxLength": MAX_PATTERN_LENGTH}  # a Sequential's child is `0`


class Flag(Scalar):
    expected = "true or false"

    def parse(self, text: str) -> bool:
        if (word := text.strip().lower()) not in YES + NO:
            raise self.mismatch(text)
        return word in YES

    def json_schema(self) -> JsonSchema:
        return {"type": "boolean"}


@dataclass
class Choice(Scalar):
    words: tuple[str, ...]

    @property
    def expected(self) -> str:
        return "one of: " + ", ".join(self.words)

    def parse(self, text: str) -> str:
        word = text.strip().lower()
        if word in NO and "none" in self.words:
            return "none"
        if word not in self.words:
            raise PolicyError(f"unknown value {quote(text)}. {suggest(word, self.words)}")
        return word

    def json_schema(self) -> JsonSchema:
        return {"enum": list(self.words)}


@dataclass
class Integer(Scalar):
    least: int | None = None
    words: tuple[str, ...] = field(default=(), kw_only=True)  # allowed in place of a number

    @property
    def expected(self) -> str:
        number = "a whole number" if self.least is None else f"a whole number of {self.least} or more"
        return ", or ".join([number, *self.words])

    def parse(self, text: str) -> int | str:
        if (word := text.strip().lower()) in self.words:
            return word
        found = re.fullmatch(r"([-+]?[0-9]{1,18})(\.0*)?", word)
        if not found or (self.least is not None and int(found[1]) < self.least):
            raise self.mismatch(text)
        return int(found[1])

    def json_schema(self) -> JsonSchema:
        number: JsonSchema = {"type": "integer"} | ({} if self.least is None else {"minimum": self.least})
        return {"anyOf": [number, {"enum": list(self.words)}]} if self.words else number


class Share(Scalar):
    expected = "a number above 0 and up to 1, like 0.5"

    def parse(self, text: str) -> float:
        found = re.fullmatch(rf"({units.NUMBER})\s*(%?)", text.strip())
        share = float(Decimal(found[1]) / (100 if found[2] else 1)) if found else 0
        if not 0 < share <= 1:
            raise self.mismatch(text)
        return share

    def json_schema(self) -> JsonSchema:
        return {"type": "number", "exclusiveMinimum": 0, "maximum": 1}


@dataclass
class Percent(Scalar):
    at_most_all: bool = False
    expected = "a percentage, like 30%"

    def parse(self, text: str) -> float:
        fraction = units.parse_percent(text)
        if self.at_most_all and fraction > 1:
            raise PolicyError(f"{quote(text)} is more than all of it. Write 100% or less.")
        return fraction

    def write(self, value: float) -> str:
        return units.exact_percent(value)

    def json_schema(self) -> JsonSchema:
        return {"type": "string", "pattern": rf"^{units.NUMBER} *%$"}


class Size(Scalar):
    expected = "a size, like 20GiB or 512 MB"

    def parse(self, text: str) -> int:
        return units.parse_size(text)

    def write(self, value: int) -> str:
        return units.exact_size(value)

    def json_schema(self) -> JsonSchema:
        with_unit = {"type": "string", "pattern": rf"^{units.NUMBER} *([kKmMgGtT][iI]?)?[bB]$"}
        return {"anyOf": [with_unit, {"const": 0}, {"type": "integer", "minimum": units.LEAST_BARE_BYTES}]}


class Capacity(Scalar):
    """A card's name, or a size in bytes."""

    expected = "a card, like h100, or a size, like 24GiB"

    def parse(self, text: str) -> str | int:
        if card := find_card(text):
            return card.name
        # No capacity is as small as a card's number, as in 4090.
        if text.strip()[:1].isalpha() or re.fullmatch(r"\s*[0-9]{4}\s*", text):
            raise PolicyError(
                f"unknown card {quote(text)}. {nearest_cards(text[:100])} A size is like 24GiB."
            )
        if not (size := units.parse_size(text)):
            raise self.mismatch(text)
        return size

    def write(self, value: str | int) -> str:
        return value if isinstance(value, str) else units.exact_size(value)

    def json_schema(self) -> JsonSchema:
        sizes = [each for each in Size().json_schema()["anyOf"] if "const" not in each]
        return {"anyOf": [{"enum": [*CARDS, *map(str.upper, CARDS)]}, *sizes]}


@dataclass
class OpName(Scalar):
    families: tuple[str, ...]

    _QUALIFIED = r"[A-Za-z_][A-Za-z0-9_]*::[A-Za-z_][A-Za-z0-9_]*"

    @property
    def expected(self) -> str:
        return f"a family ({', '.join(self.families)}) or an op's name, like aten::topk"

    def parse(self, text: str) -> str:
        name = text.strip()
        if name.lower() in self.families:
            return name.lower()
        if re.fullmatch(self._QUALIFIED, name):
            return name
        if "," in name:
            raise PolicyError(f"{quote(name)} is read as one name. Write a list: [{name[:120]}].")
        if dotted := re.fullmatch(r"(?:torch\.ops\.)?(\w+)(?:\.|::?)(\w+)(?:\.\w+)?", name):
            namespace = "aten" if dotted[1] == "torch" else dotted[1]
            raise PolicyError(f"unknown op {quote(name)}. Did you mean '{namespace}::{dotted[2]}'?")
        raise PolicyError(
            f"unknown family {quote(name)}. {suggest(name, self.families)} One op is written like aten::topk."
        )

    def json_schema(self) -> JsonSchema:
        return {
            "anyOf": [{"enum": list(self.families)}, {"type": "string", "pattern": f"^{self._QUALIFIED}$"}]
        }

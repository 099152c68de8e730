"""The one definition of a policy. The loader, `to_yaml` and the JSON Schema all follow its annotations."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, get_args

import yaml

from ckconf.errors import PolicyError
from ckconf.policy.faults import Place
from ckconf.policy.records import Key, Record, Several
from ckconf.policy.scalars import Capacity, Choice, Flag, Integer, OpName, Pattern, Percent, Share, Size

VERSION = 1
FAMILIES = ("matmul", "conv", "attention", "collective")

Role = Literal[
    "block", "attention", "paired_attention", "mlp", "experts", "norm", "activation", "head", "embedding"
]
Mode = Literal["none", "full", "reentrant", "selective", "tiled", "chunked_loss"]
Offload = Literal["none", "cpu", "disk"]

_SELECTORS = ("first", "last", "every", "indices", "fraction")
_REPLAYABLE = ("full", "selective")
TILING_MODES = ("tiled", "chunked_loss")
WEIGHT_KEYS = ("offload_weights", "offload_optimizer")
# The keys that offload something, and where each can put it.
STORES = {
    "offload": ("cpu", "disk", "none"),
    "offload_weights": ("cpu", "disk", "none"),
    "offload_optimizer": ("cpu", "none"),
}


@dataclass(frozen=True, kw_only=True)
class Match:
    name: Annotated[str | None, Key(Pattern(), "A regex for the module's whole dotted path.")] = None
    type: Annotated[
        str | None, Key(Pattern(), "A regex for its class or a base class, bare or module-qualified.")
    ] = None
    role: Annotated[
        Role | None,
        Key(
            Choice(get_args(Role)),
            "The model's repeated block, a part of one, its head, or its table of tokens.",
        ),
    ] = None
    trainable: Annotated[bool | None, Key(Flag(), "Whether it holds a parameter that needs a gradient.")] = (
        None
    )

    def __post_init__(self) -> None:
        if all(value is None for value in vars(self).values()):
            raise PolicyError("says nothing. Give name, type, role or trainable, as in {role: block}.")


@dataclass(frozen=True, kw_only=True)
class Select:
    first: Annotated[int | None, Key(Integer(1), "The first N matches, or all if there are fewer.")] = None
    last: Annotated[int | None, Key(Integer(1), "The last N matches, or all if there are fewer.")] = None
    every: Annotated[int | None, Key(Integer(1), "Matches offset, offset + N, offset + 2N, ...")] = None
    offset: Annotated[int, Key(Integer(0), "Where 'every' starts.")] = 0
    indices: Annotated[
        tuple[int, ...] | None, Key(Several(Integer()), "Matches by position, from 0; -1 is the last.")
    ] = None
    fraction: Annotated[float | None, Key(Share(), "The earliest share of the matches, rounded up.")] = None
    per: Annotated[Literal["parent"] | None, Key(Choice(("parent",)), "Count afresh in each stack.")] = None

    def __post_init__(self) -> None:
        given = [name for name in _SELECTORS if getattr(self, name) is not None]
        if len(given) > 1:
            raise PolicyError(f"has {' and '.join(given)}, but takes one. Write a rule for each.")
        if self.offset and self.every is None:
            raise PolicyError("'offset' goes with 'every'. Add 'every', or remove 'offset'.")
        if not given:
            raise PolicyError(f"selects nothing. Give one of: {', '.join(_SELECTORS)}.")


@dataclass(frozen=True, kw_only=True)
class Keep:
    ops: Annotated[
        tuple[str, ...], Key(Several(OpName(FAMILIES)), "Families such as matmul, or ops such as aten::topk.")
    ]
    inside: Annotated[
        str | None, Key(Pattern(), "Only calls in submodules whose relative name matches.", spelling="in")
    ] = None
    every: Annotated[int | None, Key(Integer(1), "Only calls 0, N, 2N, ... of a region.")] = None


MATCH = Record(Match, constraint={"minProperties": 1})
SELECT = Record(
    Select,
    constraint={
        "oneOf": [
            {"required": [name], "properties": {name: {"not": {"type": "null"}}}} for name in _SELECTORS
        ]
    },
)
KEEP = Record(Keep, shorthand="ops", constraint={"required": ["ops"]})


@dataclass(frozen=True, kw_only=True)
class Rule:
    name: str
    match: Annotated[Match, Key(MATCH, "The modules that the rule is about, such as {role: block}.")]
    select: Annotated[Select | None, Key(SELECT, "Narrows the matches, in named_modules() order.")] = None
    mode: Annotated[Mode, Key(Choice(get_args(Mode)), "How the module's activations are recomputed.")] = (
        "full"
    )
    keep: Annotated[
        tuple[Keep, ...] | None,
        Key(
            Several(KEEP, may_be_empty=True),
            "The ops that do not run again. By default, the four families.",
            modes=("selective",),
        ),
    ] = None
    rows: Annotated[
        int | None,
        Key(Integer(1), "Tokens in a tile. By default, chosen from the widths.", modes=TILING_MODES),
    ] = None
    offload: Annotated[
        Offload, Key(Choice(get_args(Offload)), "Where the tensors held for backward wait.")
    ] = "none"
    offload_weights: Annotated[
        Offload, Key(Choice(get_args(Offload)), "Where the module's frozen parameters wait between uses.")
    ] = "none"
    offload_optimizer: Annotated[
        Literal["none", "cpu"],
        Key(
            Choice(("none", "cpu")), "Where the gradients and optimizer state of its trained parameters stay."
        ),
    ] = "none"
    nested: Annotated[bool, Key(Flag(), "Matched descendants get their own regions inside this one.")] = False
    group: Annotated[
        int | Literal["sqrt"] | None,
        Key(Integer(1, words=("sqrt",)), "Each run of N matches keeps one input.", modes=_REPLAYABLE),
    ] = None
    drop_output: Annotated[
        bool, Key(Flag(), "Recompute the output too, where a later op saves it.", modes=_REPLAYABLE)
    ] = False
    compile: Annotated[bool, Key(Flag(), "Compile the module, and hold for backward what the rule says.")] = (
        False
    )
    optional: Annotated[bool, Key(Flag(), "The rule may come to nothing.")] = False

    @property
    def places_activations(self) -> bool:
        return self.mode != "none" or self.offload != "none"

    @property
    def makes_regions(self) -> bool:
        return (
            self.places_activations
            or self.compile
            or any(getattr(self, key) != "none" for key in WEIGHT_KEYS)
        )


@dataclass(frozen=True, kw_only=True)
class Validate:
    """Sizes are in bytes, and percentages are fractions."""

    budget: Annotated[int | None, Key(Size(), "The peak plus 'reserve' may not exceed it.")] = None
    fits: Annotated[
        str | int | None, Key(Capacity(), "The step must fit this card or capacity, less 'reserve'.")
    ] = None
    reserve: Annotated[int, Key(Size(), "Room for what is not a tensor, such as the CUDA context.")] = 0
    host: Annotated[int | None, Key(Size(), "What ckconf takes of the host's memory may not exceed it.")] = (
        None
    )
    min_saving: Annotated[
        float | None, Key(Percent(at_most_all=True), "At least this comes off the peak without ckconf.")
    ] = None
    tolerance: Annotated[
        float | None, Key(Percent(), "In training, the measured peak is within this of the estimate.")
    ] = None


RULE = Record(Rule)
VALIDATE = Record(Validate)


@dataclass(frozen=True, kw_only=True)
class Policy:
    """A fully merged policy. Two are equal if they say the same, wherever they came from."""

    rules: tuple[Rule, ...] = ()
    description: str = ""
    validate: Validate = Validate()
    source: str = field(default="policy", compare=False)
    _origins: Mapping[tuple[str | None, str], Place] | None = field(default=None, compare=False, repr=False)

    def origin(self, rule: str | None, key: str, *, line: bool = False) -> str:
        """The file that set a key of `rule`, or "default". With None: `description`, or a `validate` key."""
        if self._origins is None:
            return self.source
        place = self._origins.get((rule, key.removeprefix("validate.")), Place("default"))
        return str(place) if line else place.source

    def to_dict(self) -> dict[str, Any]:
        """Plain data that needs no other file and loads as an equal policy."""
        data: dict[str, Any] = {"version": VERSION}
        if self.description:
            data["description"] = self.description
        # Each rule shows its mode, even the default one: it is what a reader looks for.
        data["rules"] = {rule.name: _in_order(RULE.write(rule) | {"mode": rule.mode}) for rule in self.rules}
        if validate := VALIDATE.write(self.validate):
            data["validate"] = validate
        return data

    def to_yaml(self) -> str:
        """`to_dict()` as the text of a policy file."""
        return yaml.dump(
            self.to_dict(), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=sys.maxsize
        )


def _in_order(rule: dict[str, Any]) -> dict[str, Any]:
    return {name: rule[name] for name in RULE.keys if name in rule}


class _Dumper(yaml.SafeDumper):
    """Writes as the docs do: a line for each key of a rule, and regexes in single quotes."""

    def serialize(self, node: yaml.Node) -> None:
        self._style(node, depth=0)
        super().serialize(node)

    def _style(self, node: yaml.Node, depth: int) -> None:
        if isinstance(node, yaml.ScalarNode):
            if not node.value.isprintable():
                node.style = '"'  # only escapes keep every kind of line break as it is
            elif "\\" in node.value:
                node.style = "'"
        elif isinstance(node, yaml.MappingNode):
            node.flow_style = depth >= 3
            for _, child in node.value:
                self._style(child, depth + 1)
        elif isinstance(node, yaml.SequenceNode):
            node.flow_style = sum(isinstance(child, yaml.MappingNode) for child in node.value) < 2
            for child in node.value:
                self._style(child, depth + 1)

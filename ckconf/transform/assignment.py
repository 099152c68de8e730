"""The plain list of who gets what, which wrapping, explaining and estimating all read."""

from dataclasses import dataclass, field

from torch import nn

from ckconf.notes import Note
from ckconf.policy import Policy, Rule
from ckconf.policy.schema import WEIGHT_KEYS
from ckconf.runtime.spec import RegionSpec
from ckconf.transform.folding import fold_names
from ckconf.transform.keep import keep_label
from ckconf.transform.own_checkpointing import OwnCheckpointing
from ckconf.transform.roles import Roles


@dataclass(frozen=True, kw_only=True)
class Ruling:
    """A module that a rule decides, and that no region hides."""

    name: str
    type: str
    rule: Rule
    module: nn.Module = field(repr=False)
    spec: RegionSpec | None  # None for `mode: none` that offloads nothing, which is no region


@dataclass(frozen=True, kw_only=True)
class RuleSummary:
    """What one rule took, with identical layers folded."""

    rule: str
    treatment: str  # such as "full, offload cpu"
    count: int
    modules: tuple[str, ...]
    types: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Assignment:
    policy: Policy
    placements: tuple[Ruling, ...]  # in the order of `named_modules()`
    warnings: tuple[Note, ...] = ()  # where the policy does less than it says
    remarks: tuple[Note, ...] = ()  # optional rules that came to nothing
    own_checkpointing: OwnCheckpointing = field(default_factory=OwnCheckpointing)  # gives way to the policy
    roles: Roles = field(repr=False, compare=False)  # of the model, as far as matching has found them

    @property
    def specs(self) -> dict[nn.Module, RegionSpec]:
        return {placement.module: placement.spec for placement in self.placements if placement.spec}

    @property
    def notes(self) -> tuple[Note, ...]:
        return self.warnings + self.remarks

    def summaries(self) -> list[RuleSummary]:
        """One for each rule, in the policy's order."""
        taken: dict[str, list[Ruling]] = {rule.name: [] for rule in self.policy.rules}
        for placement in self.placements:
            taken[placement.rule.name].append(placement)
        return [_summarize(rule, taken[rule.name]) for rule in self.policy.rules]

    def __str__(self) -> str:
        lines = [f"{self.policy.source}: {counted(len(self.specs), 'region')}"]
        for summary in self.summaries():
            types = f" ({', '.join(summary.types)})" if summary.types else ""
            lines.append(f"  {summary.rule}: {summary.treatment}; {counted(summary.count, 'module')}{types}")
            lines += [f"    {pattern}" for pattern in summary.modules]
        return "\n".join(lines + [f"  note: {note}" for note in self.notes])


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _summarize(rule: Rule, placements: list[Ruling]) -> RuleSummary:
    return RuleSummary(
        rule=rule.name,
        treatment=_treatment(rule, placements),
        count=len(placements),
        modules=tuple(fold_names(placement.name for placement in placements)),
        types=tuple(dict.fromkeys(placement.type for placement in placements)),
    )


def _treatment(rule: Rule, placements: list[Ruling]) -> str:
    words: list[str] = [rule.mode]
    if rule.mode == "selective" and rule.keep is not None:
        words.append(f"keep [{', '.join(map(keep_label, rule.keep))}]")
    if rule.rows is not None:
        words.append(counted(rule.rows, "row"))
    if rule.offload != "none":
        words.append(f"offload {rule.offload}")
    words += [f"{key} {getattr(rule, key)}" for key in WEIGHT_KEYS if getattr(rule, key) != "none"]
    if sizes := sorted({p.spec.group.size for p in placements if p.spec and p.spec.group}, reverse=True):
        words.append(f"groups of {' and '.join(map(str, sizes))}")
    words += [key for key in ("nested", "drop_output") if getattr(rule, key)]
    words += ["compiled"] * any(p.spec is not None and p.spec.compile for p in placements)
    return ", ".join(words)

"""Plans a running training's policy for a budget."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import nn

from ckconf.cards import CARDS
from ckconf.errors import BudgetError
from ckconf.memory import Progress, Step, estimate
from ckconf.memory.room import Room
from ckconf.planner import plan
from ckconf.planner.tiling import rules_that_match
from ckconf.policy import Policy, Rule, Validate
from ckconf.policy.schema import Match
from ckconf.policy.units import parse_size_or_share
from ckconf.runtime.ranks import has_other_ranks
from ckconf.supervision.batches import CallLoss
from ckconf.supervision.training import Training
from ckconf.transform import assign
from ckconf.transform.own_checkpointing import all_own_checkpointing

# Recomputing saves nothing with gradients off. These rules of `long_context` do, from the fewest to all.
_TILED = (("head",), ("mlp", "head"), ("adapters", "norms", "mlp", "head"))
_FOR_EVALUATION = " Tiles were then added for evaluation; they round otherwise."
_NO_ROOM_FOR_LOSS = (
    " No plan has room for a cross-entropy over all of the model's output. If the script's loss is one, pass "
    "the labels to the model, or raise the budget."
)


@dataclass
class Planning:
    """`budget` and `reserve` are as the user typed them. A share becomes a size at the first plan."""

    budget: int | str
    reserve: int | str = 0
    options: Mapping[str, Any] = field(default_factory=dict)  # the planner's
    waits: bool = False  # for the first step's end, since more models may join in it
    count: int = 0
    unseen_bytes: int = 0  # by how much real steps have been above their estimate
    tiles: tuple[Rule, ...] = ()  # that evaluation has needed, and so every later plan has
    _leader: int | None = None  # the rank whose first step needs most. All ranks take its first plan.

    @property
    def limits(self) -> Validate | None:
        """For evaluation that comes before the first plan. A share has no size until then."""
        return None if self._has_share else Room.of(self.budget, self.reserve).limits

    @property
    def _has_share(self) -> bool:
        return "%" in f"{self.budget}{self.reserve}"

    def policy_for(self, training: Training, step: Step, beside: int, progress: Progress) -> Policy:
        root, keywords = training.root, training.placement.keywords
        plain_peak = _plain_peak(training, step) if self._has_share else 0
        if has_other_ranks() and self._leader is None:
            peaks, besides = zip(
                *_of_each_rank((plain_peak or _plain_peak(training, step), beside)), strict=True
            )
            self._leader = max(range(len(peaks)), key=lambda rank: peaks[rank] + besides[rank])
            plain_peak = max(peaks)
        self.budget = self.budget if self.budget in CARDS else _size(self.budget, plain_peak)
        self.reserve = reserve = _size(self.reserve, plain_peak)
        room = reserve + beside + self.unseen_bytes
        planned = partial(
            plan, root, budget=self.budget, reserve=room, progress=progress, **self.options, **keywords
        )
        if isinstance(step.loss, CallLoss) and not self.unseen_bytes:
            try:
                found = planned(step=replace(step, loss=replace(step.loss, as_cross_entropy=True)))
            except BudgetError:  # that loss is only a guess, and the real steps are measured
                found = planned(step=step)
                found = replace(found, description=found.description + _NO_ROOM_FOR_LOSS)
        else:
            found = planned(step=step)
        found = replace(found, validate=replace(found.validate, reserve=reserve))
        if len(training.models) > 1:
            found = _by_name(root, found)
        found = self.with_tiles(training, found, self.tiles) if self.tiles else found
        if self._leader is not None and not self.count:
            found = _of_each_rank(found)[self._leader]
        self.count += 1
        return found

    def tiles_for_evaluation(self, training: Training) -> Iterator[tuple[Rule, ...]]:
        if self.options.get("tiling") is not False and self.options.get("solver") != "chen":
            yield from filter(None, (rules_that_match(training.root, *names) for names in _TILED))

    @staticmethod
    def with_tiles(training: Training, policy: Policy, tiles: tuple[Rule, ...]) -> Policy:
        names = {rule.name for rule in tiles}
        # A tile may take the place of all that an earlier rule has matched.
        rules = (*(replace(rule, optional=True) for rule in policy.rules if rule.name not in names), *tiles)
        description = policy.description.removesuffix(_FOR_EVALUATION) + _FOR_EVALUATION
        policy = replace(policy, rules=rules, description=description)
        return _by_name(training.root, policy) if len(training.models) > 1 else policy


def _size(typed: int | str, plain_peak: int) -> int:
    size = typed if isinstance(typed, int) else parse_size_or_share(typed)
    return size if isinstance(size, int) else int(size * plain_peak)


def _plain_peak(training: Training, step: Step) -> int:
    with all_own_checkpointing(training.root).off():
        return estimate(training.root, step, Policy(), **training.placement.keywords).peak_bytes


def _of_each_rank(own: Any) -> list[Any]:
    found: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(found, own)
    return found


def _by_name(root: nn.Module, policy: Policy) -> Policy:
    """A plan for several models, in rules that mean the same on each model by itself."""
    rulings, rules = assign(root, policy).placements, []
    for rule in policy.rules:
        if names := "|".join(re.escape(each.name) for each in rulings if each.rule is rule):
            rules.append(replace(rule, match=Match(name=names), select=None, optional=True))
    return replace(policy, rules=tuple(rules))

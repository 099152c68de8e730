"""Plans a running training's policy for a budget."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch.distributed as dist
from torch import nn

from ckconf.cards import CARDS
from ckconf.memory import Progress, Step, estimate
from ckconf.memory.room import Room
from ckconf.planner import plan
from ckconf.planner.tiling import rules_that_match
from ckconf.policy import Policy, Rule, Validate
from ckconf.policy.schema import Match
from ckconf.policy.units import parse_size_or_share
from ckconf.supervision.batches import CallLoss, elements_of
from ckconf.supervision.training import Training
from ckconf.transform import assign
from ckconf.transform.own_checkpointing import all_own_checkpointing

# Recomputing saves nothing with gradients off. These rules of `long_context` do, from the fewest to all.
_TILED = (("head",), ("mlp", "head"), ("adapters", "norms", "mlp", "head"))
_FOR_EVALUATION = " Tiles were then added for evaluation; they round otherwise."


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

    @property
    def limits(self) -> Validate | None:
        """For evaluation that comes before the first plan. A share has no size until then."""
        if "%" in f"{self.budget}{self.reserve}":
            return None
        return Room.of(self.budget, self.reserve).limits

    def policy_for(self, training: Training, step: Step, beside: int, progress: Progress) -> Policy:
        root, keywords = training.root, training.placement.keywords
        self.budget = self.budget if self.budget in CARDS else self._size(self.budget, training, step)
        self.reserve = reserve = self._size(self.reserve, training, step)
        if isinstance(step.loss, CallLoss) and not self.unseen_bytes:
            step = replace(step, loss=replace(step.loss, as_cross_entropy=True))
        room = reserve + beside + self.unseen_bytes
        found = plan(root, step, self.budget, reserve=room, progress=progress, **self.options, **keywords)
        found = replace(found, validate=replace(found.validate, reserve=reserve))
        if len(training.models) > 1:
            found = _by_name(root, found)
        found = self.with_tiles(training, found, self.tiles) if self.tiles else found
        if dist.is_initialized() and not self.count:  # all ranks take the plan for the largest first batch
            plans: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(plans, (elements_of(step.batch), found))
            found = max(plans, key=lambda each: each[0])[1]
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

    @staticmethod
    def _size(typed: int | str, training: Training, step: Step) -> int:
        size = typed if isinstance(typed, int) else parse_size_or_share(typed)
        if isinstance(size, int):
            return size
        with all_own_checkpointing(training.root).off():
            return int(
                size * estimate(training.root, step, Policy(), **training.placement.keywords).peak_bytes
            )


def _by_name(root: nn.Module, policy: Policy) -> Policy:
    """A plan for several models, in rules that mean the same on each model by itself."""
    rulings, rules = assign(root, policy).placements, []
    for rule in policy.rules:
        if names := "|".join(re.escape(each.name) for each in rulings if each.rule is rule):
            rules.append(replace(rule, match=Match(name=names), select=None, optional=True))
    return replace(policy, rules=tuple(rules))

"""Which modules' weights and optimizer state a plan offloads, and the rules that say so.

They take the same room all through the step, so they are chosen apart from the activations: `Ladder` lists
the moves from the cheapest on, and a plan takes as few of them as it needs.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Final, NamedTuple

from torch import nn

from ckconf.memory.tracing.fake_model import FakeModel
from ckconf.planner.chain import Chain
from ckconf.planner.costs import Costs
from ckconf.planner.writing import any_of, numbered
from ckconf.policy import Match, Policy, Rule, Select
from ckconf.runtime.residency.offloaded.finding import tensors_of
from ckconf.transform import Ruling, assign

_ROLES: Final = ("embedding", "block", "head")
_MOST_TRIES = 8
_BLOCKS_ON_THE_DEVICE = 2  # of those that are offloaded


class Holder(NamedTuple):
    """A block, or the embedding, or the head. Tied ones are one holder."""

    paths: tuple[str, ...]
    role: str
    frozen_bytes: int
    trained_bytes: int


@dataclass(frozen=True)
class Move:
    paths: tuple[str, ...]
    key: str
    store: str
    nbytes: int  # about what it takes off the peak
    seconds: float  # and adds to a batch


def holders_in(fake: FakeModel) -> list[Holder]:
    """The embedding comes first, since only its rows travel, and the head last, since it must come whole."""
    ends = {role: fake.roles.named(role) for role in ("embedding", "head")}
    tables, heads = ({w for module in each.values() for w in module.parameters()} for each in ends.values())
    first, last = ends["embedding"], ends["head"]
    first, last = ({}, first | last) if tables & heads else (first, last)
    blocks = [("block", {path: module}) for path, module in fake.roles.named("block").items()]
    copies = {original: copy for copy, original in fake.originals.items()}
    seen: set[nn.Parameter] = set()
    holders = []
    for role, modules in [("embedding", first), *blocks, ("head", last)]:
        weights = {each for module in modules.values() for each in copies[module].parameters()} - seen
        seen |= weights
        frozen, trained = (
            sum(
                each.nbytes
                for weight in weights
                if weight.requires_grad == wanted
                for each in tensors_of(weight)
            )
            for wanted in (False, True)
        )
        holders.append(Holder(tuple(modules), role, frozen, trained))
    return holders


class Ladder:
    """`stores` has the keys that the plan may use. Frozen weights go first, and trained ones last."""

    def __init__(
        self,
        model: nn.Module,
        holders: Sequence[Holder],
        stores: Mapping[str, str],
        chain: Chain,
        costs: Costs,
        *,
        state_share: float,
        batches: int,
    ) -> None:
        """`state_share` is the optimizer's state over the trained weights, and `batches` are in one step."""
        self._model = model
        seconds = {stage.path: stage.outline.seconds for stage in chain.stages}

        def fetching(holder: Holder, store: str, nbytes: int) -> float:
            hidden_by = sum(seconds.get(path, 0) for path in holder.paths)
            return 0.0 if holder.role == "embedding" else costs.offloading(store, nbytes, hidden_by)

        weights, optimizer = stores.get("offload_weights", ""), stores.get("offload_optimizer")
        frozen = [each for each in holders if each.frozen_bytes] if weights else []
        trained = [each for each in holders if each.trained_bytes] if optimizer else []
        trained.sort(key=lambda each: each.role != "block")
        self.moves = [
            Move(
                each.paths,
                "offload_weights",
                weights,
                each.frozen_bytes,
                fetching(each, weights, each.frozen_bytes),
            )
            for each in frozen
        ]
        for each in trained:
            nbytes = int((1 + state_share) * each.trained_bytes)
            update = costs.updating_on_the_host(each.trained_bytes, nbytes, batches)
            self.moves.append(Move(each.paths, "offload_optimizer", "cpu", nbytes, update))
        for each in trained if weights else ():
            if not each.frozen_bytes:  # else it has the key already
                nbytes = each.trained_bytes
                self.moves.append(
                    Move(each.paths, "offload_weights", weights, nbytes, fetching(each, "cpu", nbytes))
                )
        self._relief = list(accumulate((move.nbytes for move in self.moves), initial=0))
        blocks = [each for each in (*frozen, *trained) if each.role == "block"]
        self.block_bytes = max((each.frozen_bytes + each.trained_bytes for each in blocks), default=0)
        self.frozen_moves = len(frozen)

    @property
    def most_relief(self) -> int:
        """About what all the moves take off a peak. The largest, such as a head, must still come whole."""
        staying = max(move.nbytes for move in self.moves) + _BLOCKS_ON_THE_DEVICE * self.block_bytes
        return self._relief[-1] - staying

    def count_for(self, excess: int) -> int:
        """About how many moves take `excess` bytes off a peak. One more than there are if they cannot."""
        return (
            bisect_left(self._relief, excess + _BLOCKS_ON_THE_DEVICE * self.block_bytes) if excess > 0 else 0
        )

    def seconds(self, count: int) -> float:
        return sum(move.seconds for move in self.moves[:count])

    def fewest(self, excess_with: Callable[[int], int], guess: int) -> int | None:
        """The least count that leaves no excess, or None. Each try is an estimate, so it aims by bytes."""
        too_few, enough, most = 0, None, len(self.moves)
        count = min(max(guess, 1), most)
        for tries in range(1, _MOST_TRIES + 1):
            excess = excess_with(count)
            too_few, enough = (count, enough) if excess > 0 else (too_few, count)
            count = max(bisect_left(self._relief, self._relief[count] + excess), too_few + 1)
            if too_few == most or (
                enough is not None and (excess <= 0 or too_few + 1 == enough) and count >= enough
            ):
                break
            count = (
                most
                if enough is None and tries == _MOST_TRIES - 1
                else min(count, enough - 1 if enough else most)
            )
        return enough

    def rules(self, rules: tuple[Rule, ...], count: int) -> tuple[Rule, ...]:
        """`rules`, with the first `count` moves. One rule decides a module, so some are split in two."""
        keys: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for move in self.moves[:count]:
            for path in move.paths:
                keys[path][move.key] = move.store
        # These catch the modules that have no rule, and are kept only as far as they are given a key.
        spare = [
            Rule(name=f"spare_{role}", match=Match(role=role), mode="none", optional=True) for role in _ROLES
        ]
        assignment = assign(self._model, Policy(rules=(*spare, *rules)))
        for ruling in assignment.placements:  # a group stays whole
            if (group := ruling.spec and ruling.spec.group) and group.name in keys:
                keys[ruling.name] = keys[group.name]
        blocks = {node.name: place for place, node in enumerate(assignment.roles.blocks)}
        order = {rule.name: place for place, rule in enumerate(assignment.policy.rules)}
        written: list[Rule] = []
        for rule in assignment.policy.rules:
            own = [each for each in assignment.placements if each.rule is rule]
            later = {each.name for each in assignment.placements if order[each.rule.name] > order[rule.name]}
            written += _split(rule, own, keys, blocks, later, is_spare=rule in spare)
        return numbered(written)


def _split(
    rule: Rule,
    rulings: Sequence[Ruling],
    keys: Mapping[str, Mapping[str, str]],
    blocks: Mapping[str, int],
    decided_later: set[str],
    *,
    is_spare: bool,
) -> list[Rule]:
    """One rule for each set of keys among the rule's modules, each to override the one before it."""
    alike: dict[tuple[tuple[str, str], ...], list[str]] = {}
    for ruling in reversed(rulings):
        alike.setdefault(tuple(sorted(keys.get(ruling.name, {}).items())), []).insert(0, ruling.name)
    sets = sorted(alike.items(), key=lambda pair: bool(pair[0]))
    written = []
    for turn, (items, paths) in enumerate(sets or [((), [])]):
        changes: dict[str, Any] = dict(items)
        if is_spare and not items:
            continue
        if is_spare:
            changes |= {"name": f"{rule.match.role}{'s' * (rule.match.role == 'block')}", "optional": False}
        elif turn:
            changes["name"] = "_".join(
                [rule.name, *(key.removeprefix("offload_") for key, _ in items), "away"]
            )
        if rule.match.role == "block" and (turn or is_spare):
            overridden = decided_later.union(*(others for _, others in sets[turn + 1 :]))
            changes["select"] = _select(paths, blocks, overridden)
        elif turn:
            changes |= {"match": Match(name=any_of(paths)), "select": None}
        written.append(replace(rule, **changes))
    return written


def _select(paths: Sequence[str], blocks: Mapping[str, int], overridden: set[str]) -> Select | None:
    end = max(blocks[path] for path in paths) + 1
    if not overridden.union(paths).issuperset(list(blocks)[:end]):
        return Select(indices=tuple(blocks[path] for path in paths))
    return None if end == len(blocks) else Select(first=end)

"""Turns a plan into short, readable rules."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from ckconf.planner.chain import Stage
from ckconf.planner.keep_search import simplest
from ckconf.planner.outline import Outline
from ckconf.planner.problem import Option, Plan, Problem
from ckconf.planner.strategy import PLAIN, Strategy
from ckconf.policy import FAMILIES, Keep, Match, Rule, Select

_MOST_REPEATS = 2  # rules that only repeat another for other blocks. With more, the blocks are listed.
_LONGEST_LIST = 24
_TOLERANCE = 1.02  # on a plan's extra time, for the sake of simpler rules


def in_order(plan: Plan, problem: Problem, stages: Sequence[Stage], limit: float) -> Plan:
    """Sorts the options of like stages by bytes held, where the plan stays as fast and within `limit`."""

    def signature(option: Option) -> tuple[Strategy, ...]:
        return tuple(option.strategies.values())

    placed = {(signature(option), option.first): option for option in problem.options}
    most_seconds = _TOLERANCE * problem.seconds(plan)
    for likeness in ([stage.outline for stage in stages], [stage.kind for stage in stages]):
        alike = defaultdict(list)
        for option in plan:
            alike[frozenset(likeness[number] for number in option.strategies)].append(option)
        for options in alike.values():
            free = sorted(number for option in options for number in option.strategies)
            ranks = {signature(option): (option.held_by_stage, option.seconds) for option in options}
            moved = set(options)
            trial = [option for option in plan if option not in moved]
            for wanted in sorted(map(signature, options), key=ranks.__getitem__):
                trial += [placed[wanted, free[0]]] if (wanted, free[0]) in placed else []
                del free[: len(wanted)]
            is_whole = sorted(n for option in trial for n in option.strategies) == list(range(len(stages)))
            if is_whole and problem.peak(trial) <= limit and problem.seconds(trial) <= most_seconds:
                plan = trial
    return plan


def rules_for(plan: Plan, stages: Sequence[Stage], blocks: Sequence[str]) -> tuple[Rule, ...]:
    """`blocks` are the paths that `role: block` matches, in order."""
    of_blocks = dict.fromkeys(blocks, PLAIN)
    others: dict[Strategy, list[str]] = defaultdict(list)
    outlines: dict[tuple[Strategy, bool], dict[Outline, None]] = defaultdict(dict)
    nested = []
    for option in sorted(plan, key=lambda option: option.first):
        are_blocks = all(stages[number].is_block for number in option.strategies)
        for number, strategy in option.strategies.items():
            stage = stages[number]
            nested += [stage] if strategy.nested else []
            outlines[strategy, are_blocks][stage.outline] = None
            if are_blocks:
                of_blocks[stage.path] = strategy
            elif strategy != PLAIN:
                others[strategy].append(stage.path)
                of_blocks.pop(stage.path, None)

    def rule(strategy: Strategy, match: Match, select: Select | None = None) -> Rule:
        matched = list(outlines[strategy, match.role is not None])
        keep = _keep(strategy, matched) if strategy.mode == "selective" else None
        keys: dict[str, Any] = vars(strategy) | {"keep": keep}
        return Rule(name=_name(strategy, keep), match=match, select=select, **keys)

    are_alike = len({stage.kind for stage in stages if stage.is_block}) == 1
    by_place = {place: of_blocks[path] for place, path in enumerate(blocks) if path in of_blocks}
    selects = _selects(by_place, len(blocks), are_alike)
    rules = [rule(strategy, Match(role="block"), select) for strategy, select in selects]
    rules += [rule(strategy, Match(name=any_of(paths))) for strategy, paths in others.items()]
    return numbered(rules + _part_rules(nested))


def _selects(
    by_place: dict[int, Strategy], blocks: int, are_alike: bool
) -> list[tuple[Strategy, Select | None]]:
    """The rules for the blocks, in an order in which each overrides those before it.

    Each stretch of blocks is selected from the first block on, and by a fraction if all are alike, so that
    the rules serve another depth too. Only a plan of many short stretches lists its blocks.
    """
    ends = [(strategy, max(places) + 1) for strategy, places in groupby(by_place, by_place.__getitem__)]
    if ends and ends[-1][0] == PLAIN:
        ends.pop()
    lists: dict[Strategy, list[int]] = defaultdict(list)
    for place, strategy in by_place.items():
        if strategy != PLAIN:
            lists[strategy].append(place)
    if len(ends) - len(lists) > _MOST_REPEATS and max(map(len, lists.values())) <= _LONGEST_LIST:
        return [(strategy, Select(indices=tuple(places))) for strategy, places in lists.items()]

    def through(end: int) -> Select | None:
        if end == blocks:
            return None
        scale = 10 ** max(len(str(blocks)), 2)  # enough digits to tell one block from the next
        return Select(fraction=end * scale // blocks / scale) if are_alike and end > 1 else Select(first=end)

    last = []
    if [end for _, end in ends[-2:]] == [blocks - 1, blocks] and blocks > 2:
        last = [(ends.pop()[0], Select(last=1))]
        ends[-1] = ends[-1][0], blocks
    return [*((strategy, through(end)) for strategy, end in reversed(ends)), *last]


def _part_rules(stages: Sequence[Stage]) -> list[Rule]:
    holders = defaultdict(list)
    for stage in stages:
        holders[tuple(part.name for part in stage.outline.parts)].append(stage.path)
    patterns = [rf"{any_of(paths)}\.{any_of(parts)}".removeprefix(r"\.") for parts, paths in holders.items()]
    return [Rule(name="parts", match=Match(name="|".join(patterns)))] if patterns else []


def _name(strategy: Strategy, keep: tuple[Keep, ...] | None) -> str:
    if strategy == PLAIN:
        return "plain"
    name = {"none": "offload", "full": "recompute", "selective": "recompute_some"}[strategy.mode]
    if strategy.mode == "selective" and not keep:
        name = "recompute"
    marks = {
        "grouped": strategy.group,
        "with_output": strategy.drop_output,
        "nested": strategy.nested,
        "and_offload": strategy.mode != "none" and strategy.offload != "none",
    }
    return "_".join([name, *(mark for mark, applies in marks.items() if applies)])


def numbered(rules: list[Rule]) -> tuple[Rule, ...]:
    counts, seen = Counter(rule.name for rule in rules), Counter[str]()
    named = []
    for rule in rules:
        seen[rule.name] += 1
        named.append(replace(rule, name=f"{rule.name}_{seen[rule.name]}") if counts[rule.name] > 1 else rule)
    return tuple(named)


def any_of(names: Iterable[str]) -> str:
    """A regex for exactly these. Names with the same ending share it: `(q|k)\\.(a|b)`."""
    rests: dict[tuple[str, bool], list[str]] = defaultdict(list)
    for name in dict.fromkeys(names):
        first, dot, rest = name.partition(".")
        rests[first, bool(dot)].append(rest)
    firsts: dict[str, list[str]] = defaultdict(list)
    for (first, goes_on), following in rests.items():
        firsts[rf"\.{any_of(following)}" if goes_on else ""].append(re.escape(first))
    ends = firsts.pop("", [])
    return _either([*(_either(some) + rest for rest, some in firsts.items()), *ends])


def _either(patterns: list[str]) -> str:
    return patterns[0] if len(patterns) == 1 else f"({'|'.join(patterns)})"


def _keep(strategy: Strategy, outlines: Sequence[Outline]) -> tuple[Keep, ...]:
    chosen = simplest(strategy.keep, outlines, offers=bool(strategy.group or strategy.drop_output))
    order = list(dict.fromkeys(op.module for outline in outlines for op in outline.ops.values()))
    places: dict[str, list[str]] = defaultdict(list)
    for entry in sorted(chosen, key=lambda entry: (entry.ops not in FAMILIES, entry.ops)):
        places[entry.ops].append(entry.inside)
    return tuple(
        Keep(ops=(ops,), inside=None if "" in inside else any_of(sorted(inside, key=order.index)))
        for ops, inside in places.items()
    )

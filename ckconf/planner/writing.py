"""Turns a plan into short, readable rules."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ckconf.planner.chain import Stage
from ckconf.planner.outline import Outline
from ckconf.planner.problem import Plan
from ckconf.planner.strategy import PLAIN, Entry, Strategy, kept_ops
from ckconf.policy import FAMILIES, Keep, Match, Rule, Select
from ckconf.transform.matching import selected_places

_LONGEST_LIST = 8


def rules_for(plan: Plan, stages: Sequence[Stage], blocks: Sequence[str]) -> tuple[Rule, ...]:
    """`blocks` are the paths that `role: block` matches, in order."""
    taken: dict[tuple[Strategy, bool], list[Stage]] = defaultdict(list)
    for option in sorted(plan, key=lambda option: min(option.strategies)):
        are_blocks = all(stages[number].is_block for number in option.strategies)
        for number, strategy in option.strategies.items():
            if strategy != PLAIN:
                taken[strategy, are_blocks].append(stages[number])
    rules = []
    for (strategy, are_blocks), chosen in taken.items():
        paths = list(dict.fromkeys(stage.path for stage in chosen))
        outlines = list(dict.fromkeys(stage.outline for stage in chosen))
        keep = _keep(strategy.keep, outlines) if strategy.mode == "selective" else None
        rules.append(
            Rule(
                name=_name(strategy, keep),
                match=Match(role="block") if are_blocks else Match(name=_any_of(paths)),
                select=_select(paths, blocks) if are_blocks else None,
                mode=strategy.mode,
                keep=keep,
                offload=strategy.offload,
                nested=strategy.nested,
                group=strategy.group,
                drop_output=strategy.drop_output,
            )
        )
    nested = [stage for (strategy, _), chosen in taken.items() if strategy.nested for stage in chosen]
    return _numbered(_layered(rules, len(blocks)) + _part_rules(nested))


def _layered(rules: list[Rule], blocks: int) -> list[Rule]:
    """Widens rules to all blocks, or the first n, where later rules override the blocks that differ."""

    def places(rule: Rule) -> Sequence[int]:
        return selected_places(rule.select or Select(first=blocks), blocks) if rule.match.role else ()

    widest = max(rules, key=lambda rule: len(places(rule)), default=None)
    is_alone = widest and widest.select and not (widest.group or widest.drop_output)
    if widest and is_alone and sum(len(places(rule)) for rule in rules) == blocks:
        # With no `select`, the rule also serves a model of another depth.
        return [replace(widest, select=None), *_layered([r for r in rules if r is not widest], blocks)]
    layered: list[Rule] = []
    covered: set[int] = set()
    for rule in sorted(rules, key=lambda rule: max(places(rule), default=-1)):
        covered.update(places(rule))
        indices = (rule.select and rule.select.indices) or ()
        if len(indices) > _LONGEST_LIST and covered == set(range(indices[-1] + 1)):
            select = None if len(covered) == blocks else Select(first=len(covered))
            layered.insert(0, replace(rule, select=select))
        else:
            layered.append(rule)
    return layered


def _part_rules(stages: Sequence[Stage]) -> list[Rule]:
    holders = defaultdict(list)
    for stage in stages:
        holders[tuple(part.name for part in stage.outline.parts)].append(stage.path)
    patterns = [
        rf"{_any_of(paths)}\.{_any_of(parts)}".removeprefix(r"\.") for parts, paths in holders.items()
    ]
    return [Rule(name="parts", match=Match(name="|".join(patterns)))] if patterns else []


def _name(strategy: Strategy, keep: tuple[Keep, ...] | None) -> str:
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


def _numbered(rules: list[Rule]) -> tuple[Rule, ...]:
    counts, seen = Counter(rule.name for rule in rules), Counter[str]()
    named = []
    for rule in rules:
        seen[rule.name] += 1
        named.append(replace(rule, name=f"{rule.name}_{seen[rule.name]}") if counts[rule.name] > 1 else rule)
    return tuple(named)


def _select(paths: Sequence[str], blocks: Sequence[str]) -> Select | None:
    places = sorted(map(blocks.index, paths))
    everything = list(range(len(blocks)))
    if places == everything:
        return None
    if places == everything[: len(places)]:
        return Select(first=len(places))
    if places == everything[-len(places) :]:
        return Select(last=len(places))
    return Select(indices=tuple(places))


def _any_of(names: Iterable[str]) -> str:
    """A regex for exactly these. Names with the same ending share it: `(q|k)\\.(a|b)`."""
    rests: dict[tuple[str, bool], list[str]] = defaultdict(list)
    for name in dict.fromkeys(names):
        first, dot, rest = name.partition(".")
        rests[first, bool(dot)].append(rest)
    firsts: dict[str, list[str]] = defaultdict(list)
    for (first, goes_on), following in rests.items():
        firsts[rf"\.{_any_of(following)}" if goes_on else ""].append(re.escape(first))
    ends = firsts.pop("", [])
    return _either([*(_either(some) + rest for rest, some in firsts.items()), *ends])


def _either(patterns: list[str]) -> str:
    return patterns[0] if len(patterns) == 1 else f"({'|'.join(patterns)})"


def _keep(entries: Iterable[Entry], outlines: Sequence[Outline]) -> tuple[Keep, ...]:
    """The fewest and widest entries that keep the same ops."""

    def covered(some: Iterable[Entry]) -> list[frozenset[int]]:
        return [kept_ops(outline, some) for outline in outlines]

    chosen = set(entries)
    wanted = covered(chosen)
    for entry in sorted(chosen):
        for simpler in (chosen - {entry}, chosen - {entry} | {Entry(entry.ops)}):
            if covered(simpler) == wanted:
                chosen = simpler
                break
    order = list(dict.fromkeys(op.module for outline in outlines for op in outline.ops.values()))
    places: dict[str, list[str]] = defaultdict(list)
    for entry in sorted(chosen, key=lambda entry: (entry.ops not in FAMILIES, entry.ops)):
        places[entry.ops].append(entry.inside)
    return tuple(
        Keep(ops=(ops,), inside=None if "" in inside else _any_of(sorted(inside, key=order.index)))
        for ops, inside in places.items()
    )

"""Writes a plan as the rules that a person would."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import takewhile

from ckconf.planner.chain import Link
from ckconf.planner.outline import Outline
from ckconf.planner.problem import Plan
from ckconf.planner.treatment import PLAIN, Entry, Treatment, kept_ops
from ckconf.policy import FAMILIES, Keep, Match, Rule, Select
from ckconf.transform.matching import selected_places

_LONGEST_LIST = 8


def rules_for(plan: Plan, links: Sequence[Link], blocks: Sequence[str]) -> tuple[Rule, ...]:
    """`blocks` are the paths that `role: block` matches, in order."""
    taken: dict[tuple[Treatment, bool], list[Link]] = defaultdict(list)
    for move in sorted(plan, key=lambda move: min(move.treatments)):
        are_blocks = all(links[number].is_block for number in move.treatments)
        for number, treatment in move.treatments.items():
            if treatment != PLAIN:
                taken[treatment, are_blocks].append(links[number])
    rules = []
    for (treatment, are_blocks), chosen in taken.items():
        paths = list(dict.fromkeys(link.path for link in chosen))
        outlines = list(dict.fromkeys(link.outline for link in chosen))
        keep = _keep(treatment.keep, outlines) if treatment.mode == "selective" else None
        rules.append(
            Rule(
                name=_name(treatment, keep),
                match=Match(role="block") if are_blocks else Match(name=_any_of(paths)),
                select=_select(paths, blocks) if are_blocks else None,
                mode=treatment.mode,
                keep=keep,
                offload=treatment.offload,
                nested=treatment.nested,
                group=treatment.group,
                drop_output=treatment.drop_output,
            )
        )
    nested = [link for (treatment, _), chosen in taken.items() if treatment.nested for link in chosen]
    return _numbered(_layered(rules, len(blocks)) + _part_rules(nested))


def _layered(rules: list[Rule], blocks: int) -> list[Rule]:
    """In place of a long list of indices, the first so many, with the rules for earlier blocks on top."""

    def places(rule: Rule) -> Sequence[int]:
        return selected_places(rule.select or Select(first=blocks), blocks) if rule.match.role else ()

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


def _part_rules(links: Sequence[Link]) -> list[Rule]:
    holders = defaultdict(list)
    for link in links:
        holders[tuple(part.name for part in link.outline.parts)].append(link.path)
    patterns = [
        rf"{_any_of(paths)}\.{_any_of(parts)}".removeprefix(r"\.") for parts, paths in holders.items()
    ]
    return [Rule(name="parts", match=Match(name="|".join(patterns)))] if patterns else []


def _name(treatment: Treatment, keep: tuple[Keep, ...] | None) -> str:
    name = {"none": "offload", "full": "recompute", "selective": "recompute_some"}[treatment.mode]
    if treatment.mode == "selective" and not keep:
        name = "recompute"
    marks = {
        "grouped": treatment.group,
        "with_output": treatment.drop_output,
        "nested": treatment.nested,
        "and_offload": treatment.mode != "none" and treatment.offload != "none",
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
    """A regex for exactly these, with the segments that they all begin with written once."""
    names = list(dict.fromkeys(names))
    if len(names) == 1:
        return re.escape(names[0])
    columns = zip(*(name.split(".")[:-1] for name in names), strict=False)
    stem = "".join(f"{column[0]}." for column in takewhile(lambda column: len(set(column)) == 1, columns))
    return f"{re.escape(stem)}({'|'.join(re.escape(name.removeprefix(stem)) for name in names)})"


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

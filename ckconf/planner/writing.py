"""Writes a plan as the rules that a person would."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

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
    """In place of a list of indices, all blocks or the first so many, with the other rules on top."""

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
    """A regex for exactly these. Names that go on alike share what follows: `(q|k)\\.(a|b)`."""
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

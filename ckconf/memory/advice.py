"""`advise`: what to change so that a step fits, confirmed by estimate."""

import math
import shlex
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import nn

from ckconf.errors import CkconfError
from ckconf.memory.changes import DEFAULTS, Change, Rebuild, changed_step, changes_for
from ckconf.memory.estimation import Progress, estimate
from ckconf.memory.results import Estimate
from ckconf.memory.room import Room, target_of_budget
from ckconf.memory.step import Step
from ckconf.memory.tracing.parallel import world_size_of
from ckconf.notes import Note, NoteKind
from ckconf.policy import Policy, format_size, load_layers, load_policy


@dataclass(frozen=True, kw_only=True)
class Advice:
    """`str()` says what to change and the peak that it gives, or what cannot be made smaller."""

    note: Note
    estimate: Estimate  # with the change; if nothing fits, the least that was reached
    policy: Policy | None = None  # the policy to use, if it is not the one that was given
    overrides: tuple[str, ...] = ()  # the whole change, as arguments for the command line
    change: str = ""  # the same, as the text words it

    @property
    def fits(self) -> bool:
        return self.note.kind is NoteKind.CHANGE

    def __str__(self) -> str:
        return self.note.text


def advise(
    model: nn.Module,
    step: Step,
    policy: Any = None,
    *,
    budget: int | str,
    reserve: int | str = 0,
    known: Estimate | None = None,
    progress: Progress | None = None,
    rebuild: Rebuild | None = None,
    target: str | None = None,
    **placement: Any,
) -> Advice:
    """The mildest change with which a step that does not fit `budget`, a size or a card, is estimated to fit.

    `known`, the estimate of the step as it is, spares a trace. `rebuild` makes the model and the step
    for other settings of the command line, so that LoRA and fewer bits for the weights can be tried too.
    The other keywords are those of `estimate`.
    """
    room = Room.of(
        budget, reserve, placement.get("capacity"), world_size_of(model, placement.get("world_size", 1))
    )
    placement["target"] = target_of_budget(budget, target)
    build = rebuild or partial(changed_step, model, step)

    def estimate_with(changes: Iterable[Change]) -> Estimate:
        changes = list(changes)
        if progress:
            progress(f"trying {_listed([each.words for each in changes]) or 'the step as it is'}")
        settings = {k: v for each in changes if not each.is_of_the_policy for k, v in each.settings.items()}
        allocator = settings.pop("allocator", placement.get("allocator"))
        changed, its_step = build(settings) if settings else (model, step)
        its_step = replace(its_step, accumulate=min(its_step.accumulate, 2))  # the rest repeat the second
        with warnings.catch_warnings(action="ignore"):
            rules = _policy_in(changes, policy) or policy
            return estimate(changed, its_step, rules, **placement | {"allocator": allocator})

    def attempt(changes: Iterable[Change]) -> Estimate | None:
        with suppress(CkconfError):  # the model has no head, or its library no such kernel
            return estimate_with(changes)
        return None

    host = (policy is not None and load_policy(policy).validate.host) or math.inf
    chosen: dict[str, Change] = {}
    now, tried = known or estimate_with(()), []
    while not room.holds(now):
        change = next(
            (each for each in changes_for(model, step, now, room.nbytes) if each not in tried), None
        )
        if change is None:
            return Advice(note=_out_of_reach(room, now, list(chosen.values()), bool(rebuild)), estimate=now)
        tried.append(change)
        found = attempt((chosen | {change.key: change}).values())
        if found and change.key == DEFAULTS and found.host_bytes > host:
            continue
        if found and (room.holds(found) or found.peak_bytes < now.peak_bytes or change.key == "allocator"):
            chosen[change.key], now = change, found
            if change.key != "ckpt":  # a policy that did not help may help now
                tried = [each for each in tried if each.key != "ckpt" or each in chosen.values()]
    for key in list(chosen)[-2::-1]:  # a later change may have made an earlier one needless
        found = attempt(change for other, change in chosen.items() if other != key)
        if found and room.holds(found):
            now = found
            del chosen[key]
    return _fitting(list(chosen.values()), now, policy, bool(rebuild))


def _fitting(changes: list[Change], found: Estimate, policy: Any, has_settings: bool) -> Advice:
    places = {"in host memory": found.host_bytes, "on disk": found.disk_bytes}
    offloaded = "".join(f", with {format_size(size)} {place}" for place, size in places.items() if size)
    how = _said(changes, has_settings) or "no change"
    text = f"With {how} it fits, at an estimated peak of {format_size(found.peak_bytes)}{offloaded}."
    return Advice(
        note=Note(NoteKind.CHANGE, text),
        estimate=found,
        policy=_policy_in(changes, policy),
        overrides=_overrides(changes),
        change=how,
    )


def _out_of_reach(room: Room, least: Estimate, changes: list[Change], has_settings: bool) -> Note:
    weights, fixed = least.by_kind.get("parameters", 0), least.fixed_bytes
    if weights > room.nbytes:
        cause = f"the weights alone take {format_size(weights)}"
    elif fixed > room.nbytes:
        cause = f"weights, gradients and optimizer state alone take {format_size(fixed)}"
    else:
        cause = f"the peak is {format_size(least.peak_bytes)}, held by {least.holders()}"
    remedy = (
        "a larger device or more ranks with sharded weights" if fixed > room.nbytes / 2 else "a larger device"
    )
    remedy = f"shorter examples, or {remedy}" if fixed < room.nbytes else remedy
    remedy += "" if has_settings else ", unless fewer weights are trained or they take fewer bits"
    even = f"Even with {_said(changes, has_settings)}, " if changes else "Whatever the policy is, "
    return Note(NoteKind.OUT_OF_REACH, f"No change that was tried fits. {even}{cause}. It needs {remedy}.")


def _policy_in(changes: list[Change], given: Any) -> Policy | None:
    """As the command line would compose it. None if the changes leave the `given` one as it is."""
    settings = {
        key: value for each in changes if each.is_of_the_policy for key, value in each.settings.items()
    }
    if not settings:
        return None
    base = f"builtin:{settings.pop('ckpt')}" if "ckpt" in settings else given or "builtin:none"
    added = [f"builtin:{name}" for name in settings.pop(DEFAULTS, "").strip("[]").split(",") if name]
    rules = {
        rule: {key: value} for (_, _, rule, key), value in ((k.split("."), v) for k, v in settings.items())
    }
    return load_layers([("ckpt", base), ("advice", {"defaults": added, "rules": rules})])


def _overrides(changes: list[Change]) -> tuple[str, ...]:
    return tuple(f"{key}={value}" for each in changes for key, value in each.settings.items())


def _said(changes: list[Change], has_settings: bool) -> str:
    """The allocator's setting is for estimates alone, so a real run is told of the variable."""
    if not has_settings:
        return _listed([each.words for each in changes])
    typed = shlex.join(_overrides([each for each in changes if each.key != "allocator"]))
    return _listed(
        [*filter(None, [typed and f"`{typed}`"]), *(c.words for c in changes if c.key == "allocator")]
    )


def _listed(parts: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))

"""What a wrapped module remembers from one call to the next, and how it speaks to the user."""

import threading
import warnings
import weakref
from collections.abc import Hashable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import nn

from ckconf.errors import CkconfWarning, RecomputeError
from ckconf.runtime.compiling.store import Graphs
from ckconf.runtime.offload import Offloader
from ckconf.runtime.replay.habits import Habits
from ckconf.runtime.replay.schedule import CallCheck, Schedules
from ckconf.runtime.residency.offloaded import (
    Host,
    Pager,
    follow_optimizers,
    load_weights,
    saved_weights,
    watch,
)
from ckconf.runtime.spec import KeptOps, RegionSpec
from ckconf.runtime.undo import replaying as replaying
from ckconf.runtime.undo import set_replaying


@dataclass
class RuleRecord:
    """What the regions of one rule have met between them."""

    warned: set[str] = field(default_factory=set)
    useful_keep_entries: set[str | None] = field(default_factory=set)

    @cached_property
    def graphs(self) -> Graphs:
        return Graphs()


class Region:
    """One wrapped module under one rule."""

    def __init__(
        self,
        module: nn.Module,
        spec: RegionSpec,
        offloader: Offloader | None,
        rule: RuleRecord,
        pager: Pager | None = None,
        host: Host | None = None,
        trained_pager: Pager | None = None,
    ) -> None:
        self.spec = spec
        self._rule = rule
        self.offloader = offloader
        self.pager = pager  # of the frozen parameters
        self.host = host  # of the gradients and the optimizer's state
        self.trained_pager = trained_pager  # of the trained parameters, if it has both of those
        self.calls = 0
        self.notices: list[str] = []  # what it has met, without its label
        self.habits = Habits()
        self._module = weakref.ref(module)
        self._schedules = Schedules()
        self._lock = threading.RLock()

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model has the policy, and learns the rest afresh."""
        state = {"module": self.module, "spec": self.spec, "offloader": self.offloader, "rule": self._rule}
        if self.pager is not None:
            state |= {"pager": self.pager, "weights": saved_weights(self.module, self.pager)}
        if self.host is not None:
            state |= {"host": self.host, "parameters": list(self.module.parameters())}
        if self.trained_pager is not None:
            state["trained_pager"] = self.trained_pager
            if self.trained_pager is not self.pager:
                state["trained_weights"] = saved_weights(self.module, self.trained_pager)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        weights, trained = state.pop("weights", ()), state.pop("trained_weights", ())
        parameters = state.pop("parameters", ())
        Region.__init__(self, **state)
        for saved, pager in ((weights, self.pager), (trained, self.trained_pager)):
            if pager is not None:
                load_weights(saved, pager)
        if self.host is not None:
            watch(parameters, self.host)
            follow_optimizers()

    @property
    def pagers(self) -> list[Pager]:
        """Of its weights."""
        return [*dict.fromkeys(filter(None, (self.pager, self.trained_pager)))]

    @property
    def graphs(self) -> Graphs:
        return self._rule.graphs

    @property
    def module(self) -> nn.Module:
        module = self._module()
        if module is None:
            raise ReferenceError(f"{self.label}: the module has been deleted")
        return module

    @property
    def label(self) -> str:
        return f"{self.spec.path or 'the model'} (rule '{self.spec.rule}')"

    @property
    def learning(self) -> bool:
        """Whether the next call, if like the last, still differs in time and memory from later ones."""
        latest = self._schedules.latest
        return self.habits.will_adapt or (latest is not None and latest.is_learning)

    def begin_call(self, situation: Hashable) -> CallCheck:
        """Count a call. Each situation (train or eval, frozen or not) has a schedule of its own."""
        return CallCheck(self._schedules.of(situation))

    def forget_call(self) -> None:
        """For a call that nothing will check, so that the region does not seem to be waiting for it."""
        self._schedules.latest = None

    def check_next_step(self) -> None:
        if self._schedules.latest is not None:
            self._schedules.latest.check_next_step()

    def lock_for(self, module: nn.Module) -> AbstractContextManager[Any]:
        """Keeps other threads out while a replay has the module's state rolled back.

        DataParallel's replicas share the region but no state, and may have to wait for each other.
        """
        return self._lock if module is self._module() else nullcontext()

    def notify(self, message: str) -> None:
        if message not in self.notices:
            self.notices.append(message)
        if message not in self._rule.warned:
            self._rule.warned.add(message)
            warnings.warn(f"{self.label}: {message}", CkconfWarning, stacklevel=2)

    def note_uncompiled(self, cause: str) -> None:
        self.notify(f"runs uncompiled, with its whole rule, as {cause}")

    def note_kept(self, entries: Iterable[KeptOps]) -> None:
        self._rule.useful_keep_entries.update(entry.label for entry in entries)

    def report_idle_keep_entries(self) -> None:
        """Call once a forward is over, when all the rule's regions have had their turn."""
        for entry in self.spec.keep:
            if entry.label is not None and entry.label not in self._rule.useful_keep_entries:
                self.notify(
                    f"the `keep` entry {entry.label} keeps nothing: no such op ran in the rule's modules"
                )

    def refusal(self, cause: str, way_out: str | None = None) -> RecomputeError:
        leave_out = "give this module `mode: none` in a later rule"
        remedy = f"{way_out}, or {leave_out}" if way_out else leave_out
        return RecomputeError(
            f"{self.label} cannot be recomputed exactly: {cause}. {remedy[0].upper()}{remedy[1:]}.",
            region=self.spec.path,
        )


class ReplayOf:
    """The context in which `replaying` names a region."""

    __slots__ = ("_outer", "_path")

    def __init__(self, region: Region) -> None:
        self._path = region.spec.path

    def __enter__(self) -> None:
        self._outer = replaying()
        set_replaying(self._path)

    def __exit__(self, *_: object) -> None:
        set_replaying(self._outer)

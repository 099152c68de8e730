"""What every verb with a model starts from: the request, the job, and where output goes."""

import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ckconf.cards import CARDS
from ckconf.cli.policy_group import COMMAND_LINE
from ckconf.errors import CkconfWarning
from ckconf.jobs.files import write_text
from ckconf.jobs.job import Job
from ckconf.jobs.ranks import Ranks
from ckconf.jobs.settings import Settings, import_extra, require_writable, size_setting
from ckconf.memory import Estimate, Limits, Placement, check_estimate
from ckconf.memory.limits import Fit
from ckconf.memory.room import Room, target_of_budget
from ckconf.memory.validation import adviser
from ckconf.policy import Policy, load_layers
from ckconf.policy.schema import WEIGHT_KEYS
from ckconf.report.documents import subject_document
from ckconf.report.json_text import Document, to_json
from ckconf.report.messages import say, when_slow
from ckconf.report.results import Candidate, CurvePoint
from ckconf.report.terminal import Terminal
from ckconf.transform import assign
from ckconf.transform.loading import loading, loading_for_a_plan
from ckconf.transform.own_checkpointing import all_own_checkpointing


@dataclass(frozen=True, kw_only=True)
class Request:
    verb: str
    settings: Settings
    policy: Policy
    policy_is_default: bool  # nobody named a policy or changed one
    search_dirs: tuple[str, ...]
    launched_from: Path
    run_dir: Path
    in_sweep: bool
    ranks: Ranks


class Session:
    def __init__(self, request: Request) -> None:
        self.request, self.settings, self.ranks = request, request.settings, request.ranks
        self.warnings: list[str] = []
        self._objections: list[str] = []  # what `strict` fails for
        self._estimates: dict[object, Estimate] = {}
        self._stdout = sys.stdout
        self.progress = when_slow(
            lambda line: say(f"ckconf: {line}", sys.stderr) if self.ranks.is_first else None
        )
        is_json = self.settings.format == "json"
        # Standard output is then for one document alone.
        self._is_for_programs = is_json or request.verb == "plan"
        self.terminal = Terminal(
            sys.stderr if self._is_for_programs else sys.stdout,
            quiet=not self.ranks.is_first or (is_json and request.verb != "train"),
        )

    @contextmanager
    def running(self) -> Iterator[None]:
        with warnings.catch_warnings(), redirect_stdout(sys.stderr if self._is_for_programs else sys.stdout):
            warnings.simplefilter("always", CkconfWarning)
            warnings.showwarning = self._show_warning
            with self.ranks.together():
                self._check_settings()
            yield
            self.require_no_warnings()

    @cached_property
    def job(self) -> Job:
        is_real = self.request.verb == "train" or self.settings.measure
        with self.loading() if is_real else nullcontext():  # a factory may build its model at once
            job = Job(self.settings, self.ranks, self.request.launched_from)
        self.terminal.subject(job.subject)
        return job

    def loading(self, policy: Policy | None = None) -> AbstractContextManager[None]:
        """For building or moving the real model, which may be larger than its device."""
        settings = self.settings
        if policy is None and (settings.budget is not None or settings.measure):
            return loading_for_a_plan(settings.budget, settings.offload_weights, settings.train.offload_dir)
        return loading(policy or self.request.policy, offload_dir=settings.train.offload_dir)

    @property
    def placement(self) -> Placement:
        return Placement(**self.job.placement)

    @cached_property
    def baseline(self) -> Estimate:
        self.progress("estimating the step with no policy")
        with all_own_checkpointing(self.job.outline).off():
            return self.job.estimate(Policy())

    def trial(self, policy: Policy, name: str | None = None) -> Candidate:
        assignment = assign(self.job.outline, policy)
        self._note_if_strict(policy, assignment.warnings)
        return Candidate(name=name or short_name(policy), policy=policy, assignment=assignment)

    def estimated(self, trial: Candidate, limited_by: Policy | None = None) -> Candidate:
        """With its estimate, and how that fits the card: its own policy's, or that of `limited_by`."""
        assert trial.assignment is not None
        recomputes = trial.assignment.specs or all_own_checkpointing(self.job.outline).switches
        estimate = self.estimate(trial.policy) if recomputes else self.baseline
        self._note_if_strict(trial.policy, (note for note in estimate.advice if note.is_shortfall))
        room = Limits(self.held_to_budget(limited_by or trial.policy)).capacity(estimate)
        if room is None:
            return replace(trial, estimate=estimate)
        return replace(
            trial, estimate=estimate, fit=Fit.of(room, self.on_card(trial.policy, estimate, room.card))
        )

    def on_card(self, policy: Policy, estimate: Estimate, card: str | None = None) -> Estimate:
        """The policy's `estimate` again for `card`, by default the one that the policy must fit."""
        card = card or Limits(policy).card
        return estimate if card in (None, estimate.target) else self.estimate(policy, card)

    def estimate(self, policy: Policy, card: str | None = None) -> Estimate:
        if (key := (policy.source, policy.rules, card)) not in self._estimates:
            self.progress(
                f"estimating the step under {short_name(policy)}" + (f" for the {card}" if card else "")
            )
            with warnings.catch_warnings(action="ignore", category=CkconfWarning):  # its advice repeats them
                self._estimates[key] = self.job.estimate(policy, card=card)
        return self._estimates[key]

    def check(self, trial: Candidate) -> None:
        """Raises unless the estimated trial meets its policy's limits, and `strict`."""
        assert trial.estimate is not None
        policy, job = trial.policy, self.job
        advise = adviser(job.outline, job.sample_step(), policy, self.placement, self.progress, job.rebuilt)
        check_estimate(
            policy, trial.estimate, self.baseline, on_card=partial(self.estimate, policy), advise=advise
        )
        self.require_no_warnings()

    def require_no_warnings(self) -> None:
        if self.settings.strict and self._objections:
            raise CkconfWarning("\n".join(dict.fromkeys(self._objections)))

    def budget(self, policy: Policy) -> Room | None:
        """What `budget=` and `reserve=` say, and where they are silent, what the policy does."""
        return Limits(self.held_to_budget(policy)).budget

    def held_to_budget(self, policy: Policy) -> Policy:
        given = {key: f"{size}B" for key in ("budget", "reserve") if (size := self._size(key)) is not None}
        capacity = self.settings.capacity
        if self.settings.budget in CARDS:
            given["fits"] = self.settings.budget if capacity is None else f"{capacity}B"
        if not given:
            return policy
        return load_layers([("ckpt", policy), (COMMAND_LINE, {"validate": given})])

    def emit(self, document: Document) -> None:
        if self.settings.format == "json":
            self.write(to_json(subject_document(self.job.subject) | document, one_line=self.request.in_sweep))

    def write(self, text: str) -> None:
        if self.ranks.is_first:
            self._stdout.write(text)
            self._stdout.flush()

    def write_page(
        self,
        trials: Sequence[Candidate],
        limited_by: Policy,
        curve: Sequence[CurvePoint] = (),
        chosen: CurvePoint | None = None,
    ) -> None:
        if self.settings.report is None or not self.ranks.is_first:
            return
        from ckconf.report.page import render_page

        if all(trial.assignment.specs for trial in trials if trial.assignment):
            plain = self.estimated(self.trial(Policy(), "no policy"), limited_by)
            trials = [replace(plain, largest=trials[0].baseline_largest), *trials]
        page = render_page(
            subject=self.job.subject,
            model=self.job.outline,
            trials=trials,
            baseline=self.baseline,
            budget=self.budget(limited_by),
            curve=curve,
            chosen=chosen,
        )
        write_text(Path(self.settings.report), page)
        self.terminal.line("Report", self.settings.report)

    def _size(self, key: str) -> int | None:
        typed = getattr(self.settings, key)
        size = None if typed in CARDS else size_setting(key, typed)
        if isinstance(size, float):  # in whole KiB, since a planned policy spells it out
            return int(size * self.baseline.peak_bytes) // 1024 * 1024
        return size

    def _check_settings(self) -> None:
        """Refuses, before any work is done, what would only fail after it."""
        self._choose_target()
        if self.settings.report is not None:
            require_writable("report", Path(self.settings.report))
            import_extra("matplotlib", extra="report", needed_by="report=")
        for key, reason in self._idle_settings().items():
            if getattr(self.settings, key):
                warnings.warn(f"{key}= has no effect: {reason}.", CkconfWarning, stacklevel=1)

    def _choose_target(self) -> None:
        """Where no real step runs, the card that is to be fitted is also the one to estimate for."""
        settings, fits = self.settings, self.request.policy.validate.fits
        target = target_of_budget(settings.budget, settings.target)
        if self.request.verb not in ("train", "verify") and not settings.measure:
            settings.target = target or (fits if isinstance(fits, str) else None)

    def _note_if_strict(self, policy: Policy, notes: Iterable[str]) -> None:
        """For notes that a table shows, and that the library would give as warnings."""
        self._objections += [f"{policy.source}: {note}" for note in notes]

    def _idle_settings(self) -> dict[str, str]:
        """The settings that this request will not read, each with the reason."""
        verb, has_budget = self.request.verb, self.settings.budget is not None
        idle: dict[str, str] = {}
        if verb != "compare":
            idle |= dict.fromkeys(("policies", "measure"), "it is for `ckconf compare`")
        if verb == "estimate" or (verb != "plan" and not has_budget):
            idle["solver"] = "nothing is planned here"
            idle["tiling"] = "nothing is planned here. For a policy, choose ckpt=chunked_loss or long_context"
            idle["compile"] = "nothing is planned here. For a policy, set ckpt.rules.blocks.compile=true"
            idle["offload"] = "nothing is planned here. For a policy, set ckpt.rules.blocks.offload"
            for key in WEIGHT_KEYS:
                idle[key] = f"nothing is planned here. For a policy, choose ckpt={key}"
        limits, has_capacity = (
            self.request.policy.validate,
            self.settings.target in CARDS or self.settings.capacity,
        )
        if not (has_budget or has_capacity or limits.budget or limits.fits):
            idle["reserve"] = "there is no budget"
        return idle

    def _show_warning(self, message: Warning | str, *details: Any, **more: Any) -> None:
        if isinstance(message, CkconfWarning):
            self._objections.append(str(message))
        if str(message) not in self.warnings:
            self.warnings.append(str(message))
            # A progress bar stands in for sys.stderr while it is drawn.
            Terminal(sys.stderr, quiet=not self.ranks.is_first).message("warning", message, "yellow")


def short_name(policy: Policy) -> str:
    return Path(policy.source.removeprefix("builtin:")).stem

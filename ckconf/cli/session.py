"""What every verb with a model starts from: the request, the job, and where output goes."""

import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ckconf.cli.policy_group import COMMAND_LINE
from ckconf.errors import CkconfWarning
from ckconf.jobs.job import Job
from ckconf.jobs.ranks import Ranks
from ckconf.jobs.settings import Settings, import_extra, require_writable, size_setting
from ckconf.memory import Estimate
from ckconf.policy import Policy, load_layers
from ckconf.report.documents import subject_document
from ckconf.report.json_text import Document, to_json
from ckconf.report.results import Budget, CurvePoint, Trial
from ckconf.report.terminal import Terminal
from ckconf.transform import assign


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
        self._stdout = sys.stdout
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

    @cached_property
    def job(self) -> Job:
        job = Job(self.settings, self.ranks, self.request.launched_from)
        self.terminal.subject(job.subject)
        return job

    @cached_property
    def baseline(self) -> Estimate:
        return self.job.estimate(Policy())

    def trial(self, policy: Policy, name: str | None = None) -> Trial:
        assignment = assign(self.job.outline, policy)
        return Trial(name=name or short_name(policy), policy=policy, assignment=assignment)

    def estimated(self, trial: Trial) -> Trial:
        assert trial.assignment is not None
        with warnings.catch_warnings(action="ignore", category=CkconfWarning):  # its advice repeats them
            return replace(
                trial, estimate=self.job.estimate(trial.policy) if trial.assignment.specs else self.baseline
            )

    def budget(self, policy: Policy) -> Budget | None:
        """What `budget=` and `reserve=` say, and where they are silent, what the policy does."""
        limit, reserve = (self._size(key) for key in ("budget", "reserve"))
        limit = policy.validate.budget if limit is None else limit
        return (
            None
            if limit is None
            else Budget(bytes=limit, reserve=policy.validate.reserve if reserve is None else reserve)
        )

    def held_to_budget(self, policy: Policy) -> Policy:
        given = {key: f"{size}B" for key in ("budget", "reserve") if (size := self._size(key)) is not None}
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
        trials: Sequence[Trial],
        budget: Budget | None,
        curve: Sequence[CurvePoint] = (),
        chosen: CurvePoint | None = None,
    ) -> None:
        if self.settings.report is None or not self.ranks.is_first:
            return
        from ckconf.report.page import render_page

        if all(trial.assignment.specs for trial in trials if trial.assignment):
            trials = [self.estimated(self.trial(Policy(), "no policy")), *trials]
        page = render_page(
            subject=self.job.subject,
            model=self.job.outline,
            trials=trials,
            baseline=self.baseline,
            budget=budget,
            curve=curve,
            chosen=chosen,
        )
        Path(self.settings.report).write_text(page, encoding="utf-8")
        self.terminal.line("Report", self.settings.report)

    def _size(self, key: str) -> int | None:
        size = size_setting(key, getattr(self.settings, key))
        if isinstance(size, float):  # in whole KiB, since a planned policy spells it out
            return int(size * self.baseline.peak_bytes) // 1024 * 1024
        return size

    def _check_settings(self) -> None:
        """Refuses, before any work is done, what would only fail after it."""
        size_setting("budget", self.settings.budget), size_setting("reserve", self.settings.reserve)
        if self.settings.report is not None:
            require_writable("report", Path(self.settings.report))
            import_extra("matplotlib", extra="report", needed_by="report=")
        for key, reason in self._idle_settings().items():
            if getattr(self.settings, key):
                warnings.warn(f"{key}= has no effect: {reason}.", CkconfWarning, stacklevel=1)

    def _idle_settings(self) -> dict[str, str]:
        """The settings that this request will not read, each with the reason."""
        verb, has_budget = self.request.verb, self.settings.budget is not None
        idle: dict[str, str] = {}
        if verb != "compare":
            idle |= dict.fromkeys(("policies", "measure"), "it is for `ckconf compare`")
        if verb == "estimate" or (verb != "plan" and not has_budget):
            idle["solver"] = "nothing is planned here"
            idle["offload"] = "nothing is planned here. For a policy, set ckpt.rules.blocks.offload"
        if not has_budget and self.request.policy.validate.budget is None:
            idle["reserve"] = "there is no budget"
        return idle

    def _show_warning(self, message: Warning | str, *details: Any, **more: Any) -> None:
        if str(message) not in self.warnings:
            self.warnings.append(str(message))
            # A progress bar stands in for sys.stderr while it is drawn.
            Terminal(sys.stderr, quiet=not self.ranks.is_first).message("warning", message, "yellow")


def short_name(policy: Policy) -> str:
    return Path(policy.source.removeprefix("builtin:")).stem

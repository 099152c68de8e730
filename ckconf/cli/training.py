"""`ckconf train`: validate, train, measure, and keep a record."""

import itertools
import logging
import math
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from ckconf.cli.failures import DivergedError, describe
from ckconf.cli.planning import Choice, chosen_policy
from ckconf.cli.session import Session
from ckconf.cli.termination import Terminated, Termination
from ckconf.cli.verifying import require_same, verification
from ckconf.errors import BudgetError, CkconfError, CkconfWarning, RecomputeError
from ckconf.jobs.files import write_text
from ckconf.jobs.saving import save_weights, weights_path
from ckconf.jobs.settings import SettingsError
from ckconf.jobs.trainer import Trainer
from ckconf.jobs.workload import Batch
from ckconf.memory import Limits
from ckconf.policy import Policy
from ckconf.report.documents import assignment_document, subject_document
from ckconf.report.json_text import Document, to_json
from ckconf.report.results import Candidate
from ckconf.report.summary import summary_of
from ckconf.supervision.batches import Extents
from ckconf.supervision.record import Forecast, Record
from ckconf.supervision.supervisor import Supervisor
from ckconf.supervision.training import Training

log = logging.getLogger(__name__)


def train(session: Session) -> float:
    run = _Run(session)
    with run.termination.handled(), run.stack:
        try:
            run.execute()
        except BaseException as error:
            run.summary["status"] = "failed" if isinstance(error, Exception) else "interrupted"
            run.summary["error"] = describe(error) if isinstance(error, Exception) else str(error) or None
            with suppress(OSError):  # the first error is the one to tell
                run.write_summary()
            raise
        run.write_summary()
    session.terminal.line("Run", session.request.run_dir)
    return run.losses[-1]


class _Run:
    def __init__(self, session: Session) -> None:
        self.session, self.terminal, self.ranks = session, session.terminal, session.ranks
        self.losses: list[float] = []
        self.termination = Termination()
        self.stack = ExitStack()
        # Every key is there from the start, so that a run which stops early leaves the same form.
        self.record = Record(Policy())
        self.record.facts = {
            "model": None,
            "policy": None,
            "policy_source": None,
            "origins": {},
            "rules": [],
            "notes": [],
        }
        self.other_ranks: list[Document] = []
        self.summary: Document = {
            "status": "completed",
            "error": None,
            "losses": self.losses,
            "step_seconds": [],
            "verification": None,
            "weights": None,
            "warnings": session.warnings,
            "subject": None,
        }

    def execute(self) -> None:
        session = self.session
        with self.ranks.together():
            self._require_ranks()
            job = session.job
            self.summary |= subject_document(job.subject)
            job.require_runnable()
            destination = weights_path(job, session.request.run_dir)
            choice = chosen_policy(session)
        # Ranks whose batches differ would plan differently.
        choice = self.ranks.gather(choice)[0]
        with self.ranks.together():
            trial = self._validated(choice)
        with self.ranks.together():
            with session.loading(trial.policy):
                training = Training(job.model, placement=session.placement, outline=job.outline)
            batches = self._verified(trial, job.batches())
            supervisor = Supervisor(trial.policy, offload_dir=session.settings.train.offload_dir)
            self.stack.callback(supervisor.stop)
            supervisor.start(training, self.record)

        trainer = Trainer(job, batches, supervisor)
        self._loop(trainer, saves=destination is not None)
        if destination:
            self._save(destination)
        trainer.finish_measuring()
        with self.ranks.together():
            supervisor.finish()
        self.other_ranks = self.ranks.gather(self.record.report())[1:]

        figures = self._document()
        self.terminal.measured(figures["ranks"], figures["baseline_peak_bytes"])
        assert trial.assignment is not None
        told = {
            *trial.assignment.notes,
            *session.warnings,
            *(trial.estimate.advice if trial.estimate else ()),
        }
        self.terminal.notes(note for note in figures["notes"] if note not in told)
        if destination:
            self.terminal.line("Weights", destination)
        self._write_page(replace(trial, measured_peak_bytes=figures["measured_peak_bytes"]), choice)
        session.require_no_warnings()

    def write_summary(self) -> None:
        if self.ranks.is_first:
            write_text(self.session.request.run_dir / "summary.json", to_json(self._document()))
            if self.session.settings.format == "json":
                self.session.write(to_json(self._document(), one_line=self.session.request.in_sweep))

    def _document(self) -> Document:
        reports = [self.record.report(), *self.other_ranks]
        return (
            self.summary | summary_of(reports, has_failed=self.summary["status"] == "failed") | self.summary
        )

    def _require_ranks(self) -> None:
        settings, running = self.session.settings, self.ranks.world_size
        if (settings.parallel and not self.ranks.launched) or (settings.world_size or running) != running:
            raise SettingsError(
                f"to train on several ranks, run: torchrun --nproc-per-node {settings.world_size or 2} "
                f"-m ckconf.train parallel={settings.parallel or 'ddp'}. `ckconf estimate` needs no ranks."
            )

    def _validated(self, choice: Choice) -> Candidate:
        session, policy = self.session, choice.policy
        if self.ranks.is_first:
            write_text(session.request.run_dir / "policy.yaml", policy.to_yaml())
        trial = session.trial(policy)
        assert trial.assignment is not None
        self.record.policy = policy
        self.record.facts |= assignment_document(trial.assignment)
        self.terminal.assignment(trial.assignment)
        try:
            trial, baseline = session.estimated(trial), session.baseline
        except CkconfError as error:
            has_limits = Limits(policy).stated or policy.validate.tolerance is not None
            if isinstance(error, RecomputeError) or has_limits or session.settings.strict:
                raise
            warnings.warn(f"training without an estimate: {error}", CkconfWarning, stacklevel=1)
            return trial

        assert trial.estimate is not None
        extents, on_card = Extents.of(session.job.sample_step()), session.on_card(policy, trial.estimate)
        self.record.forecasts.append(
            Forecast(extents=extents, estimate=trial.estimate, on_card=on_card, baseline=baseline)
        )
        self.terminal.estimates(trial.estimate, baseline)
        try:
            session.check(trial)
        except BudgetError:
            self.terminal.holders(trial.estimate)
            self._write_page(trial, choice)
            raise
        self.terminal.notes(trial.estimate.assumptions, "Assumed")
        warned = " ".join(session.warnings)
        self.terminal.notes((line for line in trial.estimate.advice if line not in warned), "Advice")
        self.terminal.limits(trial, session.budget(policy))
        return trial

    def _verified(self, trial: Candidate, batches: Iterator[Batch]) -> Iterator[Batch]:
        """The same batches. Drawing one here finds unreadable data before the ranks wait on each other."""
        first, job = next(batches), self.session.job
        extents = Extents.of(job.step(job.placed(first, device=None)))
        for forecast in self.record.forecasts:
            if (
                forecast.extents.sizes == extents.sizes
            ):  # the sample stands for such batches, whatever it holds
                forecast.extents = extents
        if self.session.settings.train.verify:
            self.session.job.model.to(self.session.job.device)
            self.summary["verification"] = verification(self.session, trial.policy, first)
            require_same(self.summary["verification"])
        return itertools.chain([first], batches)

    def _loop(self, trainer: Trainer, *, saves: bool) -> None:
        """With weights to save, SIGTERM waits for the step to end: halfway, only some are updated."""
        steps = self.session.settings.train.steps
        waiting = self.termination.deferred(self._record_termination) if saves else nullcontext()
        with self.terminal.progress(steps) as advance, waiting:
            for step in range(1, steps + 1):
                started = time.perf_counter()
                self.losses.append(loss := trainer.step())
                self.summary["step_seconds"].append(round(time.perf_counter() - started, 4))
                log.info("step %d: loss %r", step, loss)
                advance(step, loss)
                is_terminated = saves and any(self.ranks.gather(self.termination.is_asked))
                if not math.isfinite(loss) or step == steps or is_terminated:
                    self._require_learning(trainer, is_last=step == steps)
                if is_terminated:
                    self._save(self._spare_path())
                    raise Terminated(f"SIGTERM. The weights are in {self._spare_path()}.")

    def _require_learning(self, trainer: Trainer, *, is_last: bool) -> None:
        """One bad batch, or a step that loss scaling skips, may give a loss of NaN and do no harm."""
        step, advice = (
            len(self.losses),
            "Lower train.lr, or keep the weights in float32 and set train.precision=bf16.",
        )
        is_sound = trainer.has_finite_weights()
        if is_sound and math.isfinite(self.losses[-1]):
            return
        if is_sound and not is_last:
            warnings.warn(f"the loss is not finite. {advice}", CkconfWarning, stacklevel=1)
            return
        cause = f"the {'loss is' if is_sound else 'weights are'} not finite after step {step}."
        if self.session.settings.train.save:
            cause += " Nothing was written to train.save."
            if is_sound:
                self._save(self._spare_path())
                cause += f" The weights are in {self._spare_path()}."
        with self.ranks.together():
            raise DivergedError(f"{cause} {advice}")

    def _save(self, destination: Path) -> None:
        written, error = save_weights(self.session.job, destination, self._spare_path())
        self.summary["weights"] = written and str(written.absolute())
        with self.ranks.together():
            if error:
                raise error

    def _spare_path(self) -> Path:
        """For weights that are not to replace those at `train.save`, or could not."""
        return self.session.request.run_dir / f"weights-step{len(self.losses)}.pt"

    def _record_termination(self) -> None:
        """At once, since SIGKILL may come before the step ends."""
        if self.ranks.is_first:
            summary = self._document() | {"status": "interrupted", "error": str(Terminated())}
            with suppress(OSError):
                write_text(self.session.request.run_dir / "summary.json", to_json(summary))

    def _write_page(self, trial: Candidate, choice: Choice) -> None:
        if trial.estimate:
            self.session.write_page([trial], trial.policy, choice.curve, choice.point)

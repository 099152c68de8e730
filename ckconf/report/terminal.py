"""Results for a terminal."""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import IO, Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from ckconf.memory.limits import Fit
from ckconf.memory.results import Estimate, format_seconds
from ckconf.memory.room import Room
from ckconf.policy import Policy, format_size
from ckconf.report.documents import policy_keys
from ckconf.report.messages import width_of, wrapped
from ckconf.report.results import (
    Candidate,
    Largest,
    Subject,
    format_change,
    saving,
    trial_notes,
)
from ckconf.report.tables import fitted
from ckconf.report.text import printable
from ckconf.transform import Assignment

_BAR_WIDTH = 20
_MODULES_SHOWN = 8
_LOGGED_STEPS = 10
_LABEL_WIDTH = 9
_TABLE_WIDTH_IN_A_LOG = 80


def _plain(text: object) -> Text:
    return Text(printable(text))


class Terminal:
    def __init__(self, file: IO[str], *, quiet: bool = False) -> None:
        self._width = width_of(file)
        width = self._width or _TABLE_WIDTH_IN_A_LOG
        self._console = Console(
            file=file, quiet=quiet, width=width, markup=False, emoji=False, highlight=False
        )
        self._is_blank = True

    def line(self, label: str, text: object, style: str = "") -> None:
        """A label, with its text in a column beside it."""
        indent = " " * _LABEL_WIDTH
        lines = wrapped(text, self._width and self._width - _LABEL_WIDTH, indent="").split("\n")
        self._write(Text(label.ljust(_LABEL_WIDTH), style=f"bold {style}"), f"\n{indent}".join(lines))

    def message(self, label: str, text: object, style: str) -> None:
        whole = wrapped(f"{label}: {text}", self._width)
        self._write(Text(f"{label}:", style=f"bold {style}"), whole.removeprefix(f"{label}:"))

    def _write(self, label: Text, text: str) -> None:
        self._console.print(Text.assemble(label, text), soft_wrap=True)
        self._is_blank = False

    def gap(self) -> None:
        if not self._is_blank:
            self._console.print()
        self._is_blank = True

    def subject(self, subject: Subject) -> None:
        self.line("Model", subject.model_line)
        self.line("Step", subject.step_line)

    def assignment(self, assignment: Assignment) -> None:
        policy = assignment.policy
        self.line("Policy", f"{policy.source}: {policy.description}" if policy.description else policy.source)
        rows = [
            (
                summary.rule,
                summary.treatment,
                "\n".join(summary.modules) or "nothing",
                summary.count,
                ", ".join(summary.types),
            )
            for summary in assignment.summaries()
        ]
        self._table(("Rule", "Mode", "Modules", ">Count", "Type"), rows)
        self.notes(assignment.notes)

    def origins(self, policy: Policy) -> None:
        rows = [
            (key, _as_typed(value), origin)
            for key, value, origin in policy_keys(policy)
            if key != "description"
        ]
        self._table(("Key", "Value", "Set by"), rows)

    def notes(self, notes: Iterable[str], label: str = "Note") -> None:
        for note in notes:
            self.line(label, note, "yellow")

    def estimates(self, estimate: Estimate, baseline: Estimate) -> None:
        def row(label: str, before: int, after: int) -> tuple[str, ...]:
            return (
                label,
                format_size(before),
                format_size(after),
                format_change(after / before - 1) if before else "",
            )

        devices, reserved = estimate.by_device if len(estimate.by_device) > 1 else {}, estimate.reserved_bytes
        rows: list[Sequence[object]] = [
            [Text(cell, style="bold") for cell in row("Peak", baseline.peak_bytes, estimate.peak_bytes)],
            ("  falls in", baseline.peak_phase, estimate.peak_phase, ""),
            *(row(f"  on {name}", baseline.by_device.get(name, 0), peak) for name, peak in devices.items()),
            *([row("Reserved", baseline.reserved_bytes or 0, reserved)] if reserved else []),
            row("Held for backward", baseline.activation_bytes, estimate.activation_bytes),
        ]
        for place, size in (("In host memory", estimate.host_bytes), ("On disk", estimate.disk_bytes)):
            if size:
                rows.append(row(place, 0, size))
        rows.append(("Recomputed FLOPs", "", "", format_change(estimate.recomputed_fraction)))
        if (after := estimate.step_seconds) and (before := baseline.step_seconds):
            label = "Predicted time" + ", without collectives" * bool(estimate.parallel)
            rows.append((label, _seconds(before), _seconds(after), format_change(after / before - 1)))
        if estimate.copy_wait_seconds:
            rows.append(("  waiting for copies", "", _seconds(estimate.copy_wait_seconds), ""))
        self._table(("Estimate", ">No policy", ">This policy", ">Change"), rows)

    def holders(self, estimate: Estimate) -> None:
        self._shares("At the peak, by kind", estimate.by_kind, estimate.peak_bytes)
        modules = dict(estimate.by_module)
        if len(modules) > _MODULES_SHOWN:
            shown = dict(list(modules.items())[: _MODULES_SHOWN - 1])
            modules = shown | {f"{len(modules) - len(shown)} more": estimate.peak_bytes - sum(shown.values())}
        self._shares("At the peak, by module", modules, estimate.peak_bytes)

    def limits(self, trial: Candidate, budget: Room | None) -> None:
        """Whether the trial is within the budget, and whether it fits its card."""
        if budget and trial.estimate:
            self._verdict(
                "Budget",
                format_size(budget.budget or 0),
                budget.reserve,
                budget.spare(trial.estimate.peak_bytes),
            )
        if trial.fit:
            self._fit(trial.fit)

    def largest(self, own: Largest, plain: Largest) -> None:
        self.line(
            "Batch",
            f"the largest that fits is {own.batch:,} with this policy, and {plain.batch:,} with no policy",
        )
        if own.length is None or plain.length is None:
            return
        at_longest = own.sequence.estimate if own.sequence else None
        offloaded = (
            {"of host memory": at_longest.host_bytes, "of disk": at_longest.disk_bytes} if at_longest else {}
        )
        needs = "".join(f", using {format_size(size)} {place}" for place, size in offloaded.items() if size)
        self.line(
            "Tokens",
            f"the longest sequence that fits is {own.length_text} with this policy{needs}, "
            f"and {plain.length_text} with no policy",
        )

    def _fit(self, fit: Fit) -> None:
        size = format_size(fit.room.capacity or 0)
        label, what = ("Card", f"{fit.room.card}, {size} usable") if fit.room.card else ("Capacity", size)
        self._verdict(label, what, fit.room.reserve, fit.spare, fit.reason and f". {fit.reason}")

    def _verdict(self, label: str, limit: str, reserve: int, spare: int, reason: str = "") -> None:
        kept = f", of which {format_size(reserve)} is reserved" if reserve else ""
        verdict = (
            f"fits, with {format_size(spare)} to spare" if spare >= 0 else f"over by {format_size(-spare)}"
        )
        self.line(label, f"{limit}{kept}: {verdict}{reason}", "green" if spare >= 0 else "red")

    def comparison(self, trials: Sequence[Candidate], baseline: Estimate, budget: Room | None) -> None:
        estimated = [(trial, trial.estimate) for trial in trials if trial.estimate]
        largest = max((estimate.peak_bytes for _, estimate in estimated), default=1)
        columns: dict[str, Callable[[Candidate, Estimate], object]] = {
            "Policy": lambda trial, estimate: trial.name,
            ">Peak": lambda trial, estimate: format_size(estimate.peak_bytes),
            "": lambda trial, estimate: self._bar(estimate.peak_bytes / largest, width=10),
            ">Change": lambda trial, estimate: format_change(-saving(estimate.peak_bytes, baseline)),
            ">FLOPs": lambda trial, estimate: format_change(estimate.recomputed_fraction),
        }
        if any(estimate.step_seconds for _, estimate in estimated):
            columns[">Time"] = lambda trial, estimate: _seconds(estimate.step_seconds)
        if any(estimate.copy_wait_seconds for _, estimate in estimated):
            columns[">Waiting"] = lambda trial, estimate: _seconds(estimate.copy_wait_seconds or None)
        if any(estimate.reserved_bytes for _, estimate in estimated):
            columns[">Reserved"] = lambda trial, estimate: _size(estimate.reserved_bytes)
        if any(estimate.host_bytes or estimate.disk_bytes for _, estimate in estimated):
            columns[">Off device"] = lambda trial, estimate: _size(estimate.host_bytes + estimate.disk_bytes)
        if any(trial.measured_peak_bytes for trial in trials):
            columns[">Measured"] = lambda trial, estimate: _size(trial.measured_peak_bytes)
            columns[">Step"] = lambda trial, estimate: _seconds(trial.step_seconds)
        if budget:
            columns["Fits"] = lambda trial, estimate: _yes_or_no(budget.spare(estimate.peak_bytes))
        if fit := next((trial.fit for trial in trials if trial.fit), None):
            columns[f"Fits {fit.place}"] = lambda trial, estimate: trial.fit and _yes_or_no(trial.fit.spare)
        self._table(list(columns), [[cell(*pair) for cell in columns.values()] for pair in estimated])
        self.notes((f"{trial.name}: {trial.problem}" for trial in trials if trial.problem), "Failed")
        self.notes(f"{about}: {note}" for about, note in trial_notes(trials, baseline))

    def measured(self, ranks: Sequence[Mapping[str, Any]], baseline_bytes: int | None) -> None:
        """From a summary's `ranks`."""
        rows, reserved = [], []
        for each in ranks:
            name = f"rank {each['rank']}" if len(ranks) > 1 else "this run"
            estimated, measured = each["estimated_peak_bytes"], each["measured_peak_bytes"]
            error = format_change(measured / estimated - 1, digits=1) if estimated and measured else ""
            rows.append((name, _size(baseline_bytes), _size(estimated), Text(_size(measured), "bold"), error))
            if each["measured_reserved_bytes"]:
                reserved.append(
                    (name, _size(each["estimated_reserved_bytes"]), _size(each["measured_reserved_bytes"]))
                )
        self._table(("Peak", ">No policy", ">Estimated", ">Measured", ">Off by"), rows)
        self._table(("Reserved", ">Estimated", ">Measured"), reserved)

    @contextmanager
    def progress(self, steps: int) -> Iterator[Callable[[int, float], None]]:
        """Yields a function to tell of each step and its loss. A file gets a few lines in place of a bar."""
        self.gap()
        started = time.perf_counter()
        bar = Progress(
            TextColumn("[bold]Training"),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.description}"),
            TimeRemainingColumn(elapsed_when_finished=True),
            console=self._console,
        )
        task = bar.add_task("", total=steps)

        def advance(step: int, loss: float) -> None:
            bar.update(task, completed=step, description=f"loss {loss:.4f}")
            if not bar.live.is_started and (step in (1, steps) or step % -(-steps // _LOGGED_STEPS) == 0):
                position = f"{step:>{len(str(steps))}}/{steps}"
                self.line("Training", f"{position}  loss {loss:.4f}  {time.perf_counter() - started:.1f} s")

        if self._console.is_interactive and not self._console.quiet:
            bar.start()
        try:
            yield advance
        finally:
            if bar.live.is_started:
                bar.stop()
            self._is_blank = False

    def _bar(self, share: float, width: int = _BAR_WIDTH) -> Text:
        return Text(("#" if self._console.options.ascii_only else "━") * round(share * width), style="cyan")

    def _shares(self, title: str, parts: Mapping[str, int], whole: int) -> None:
        rows = [
            (name, format_size(size), f"{size / whole:.0%}", self._bar(size / whole))
            for name, size in parts.items()
        ]
        self._table((title, ">Size", ">Share", ""), rows)

    def _table(self, headers: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        """A header that begins with > heads a column of figures."""
        if not rows:
            return
        cells = [[cell if isinstance(cell, Text) else _plain(cell) for cell in row] for row in rows]
        for table in fitted(headers, cells, self._console.width):
            self.gap()
            self._print(table)
        self.gap()

    def _print(self, table: Table) -> None:
        """Prints without the spaces that pad each line to the table's width."""
        for segments in self._console.render_lines(table, pad=False):
            line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
            line.rstrip()
            self._console.print(line, soft_wrap=True)
        self._is_blank = False


def _size(size: int | None) -> str:
    return format_size(size) if size else ""


def _yes_or_no(spare: int) -> Text:
    return Text("yes", "green") if spare >= 0 else Text("no", "red")


def _seconds(seconds: float | None) -> str:
    return "" if seconds is None else format_seconds(seconds)


def _as_typed(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {_as_typed(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_as_typed, value))}]"
    return value if isinstance(value, str) else json.dumps(value)

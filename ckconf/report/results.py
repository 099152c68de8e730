"""What the verbs find out, in the form that every kind of report reads."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ckconf.memory.limits import Fit
from ckconf.memory.results import Estimate
from ckconf.memory.sequence_length import LongestSequence
from ckconf.policy import Policy
from ckconf.transform import Assignment

_FIGURE = re.compile(r"[\d.]+(%| [KMGT]iB| B)")


@dataclass(frozen=True, kw_only=True)
class Subject:
    """The model and the step that the figures are for."""

    model: str
    parameters: int
    trainable_parameters: int
    dtype: str
    data: str
    batch_size: int
    accumulate: int
    autocast: str | None
    optimizer: str | None
    device: str
    world_size: int
    parallel: str | None

    @property
    def model_line(self) -> str:
        is_partial = self.trainable_parameters != self.parameters
        trainable = f", of which {format_count(self.trainable_parameters)} train" if is_partial else ""
        return f"{self.model}, {format_count(self.parameters)} parameters in {self.dtype}{trainable}"

    @property
    def step_line(self) -> str:
        parts = [
            self.data,
            self.accumulate > 1 and f"{self.accumulate} batches a step",
            self.autocast and f"{self.autocast} autocast",
            self.optimizer or "no optimizer",
            f"per rank of {self.world_size} ({self.parallel}) on {self.device}"
            if self.parallel
            else self.device,
        ]
        return "; ".join(part for part in parts if part)


@dataclass(frozen=True, kw_only=True)
class Largest:
    """The most that fits, each with the other as it is set. 0 if nothing does."""

    batch: int
    length: int | None = None  # None where the data is not tokens
    sequence: LongestSequence | None = None

    @property
    def length_text(self) -> str:
        is_capped = self.sequence is not None and self.sequence.is_capped
        return "" if self.length is None else f"{self.length:,}{' (the model takes no more)' * is_capped}"


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """One policy on the subject. With a `problem`, the parts that it prevented are None."""

    name: str
    policy: Policy
    assignment: Assignment | None = None
    estimate: Estimate | None = None
    fit: Fit | None = None
    largest: Largest | None = None
    baseline_largest: Largest | None = None
    measured_peak_bytes: int | None = None
    step_seconds: float | None = None
    problem: str | None = None


@dataclass(frozen=True, kw_only=True)
class CurvePoint:
    """The planner's best policy at one peak."""

    peak_bytes: int
    extra_time: float  # as a share of the step without a policy


def saving(peak_bytes: int, baseline: Estimate) -> float:
    return 1 - peak_bytes / baseline.peak_bytes


def trial_notes(trials: Sequence[Candidate], baseline: Estimate) -> list[tuple[str, str]]:
    """(Whom it is about, the note). Notes alike but for their figures are given once, for the lowest peak."""
    alike: dict[str, dict[str, str]] = {}
    for trial in sorted(trials, key=lambda trial: trial.estimate.peak_bytes if trial.estimate else 0):
        notes = list(trial.assignment.warnings if trial.assignment else ())
        if trial.estimate:
            notes += trial.estimate.advice
            notes += (note for note in trial.estimate.assumptions if note not in baseline.assumptions)
        for note in notes:
            alike.setdefault(_FIGURE.sub("", note), {})[trial.name] = note
    return [
        (f"{first} (likewise {', '.join(others)})" if others else first, by_name[first])
        for by_name in alike.values()
        for first, *others in [by_name]
    ]


def format_change(share: float, digits: int = 0) -> str:
    """`-42%` or `+3%`, and no sign on what rounds to nothing."""
    return f"{share:+.{digits}%}" if round(share * 100, digits) else f"{0:.{digits}%}"


def format_count(count: int) -> str:
    for suffix, unit in (("B", 10**9), ("M", 10**6), ("K", 10**3)):
        if count >= unit:
            return f"{count / unit:.{2 if count < 10 * unit else 1}f}{suffix}"
    return str(count)

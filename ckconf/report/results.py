"""What the verbs find out, in the form that every kind of report reads."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ckconf.cards import CARDS
from ckconf.memory.results import Estimate
from ckconf.memory.room import Room
from ckconf.memory.sequence_length import LongestSequence
from ckconf.policy import Policy, Validate, format_size
from ckconf.transform import Assignment

_NAMES_A_RULE = re.compile(r"\brule '.*?'\)?: ")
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
class Fit:
    """How a step stands to a card or a capacity."""

    room: Room
    spare: int  # negative if it does not fit
    reason: str  # why it does not

    @classmethod
    def of(cls, room: Room, estimate: Estimate) -> "Fit":
        spare = room.nbytes - room.taken_by(estimate)
        return cls(room=room, spare=spare, reason=room.refusal(estimate) if spare < 0 else "")

    @property
    def place(self) -> str:
        return self.room.card or format_size(self.room.capacity or 0)


def room_to_fit(limits: Validate, estimate: Estimate | None = None) -> Room | None:
    """What `validate.fits` names, or else the estimate's own target, if that has a capacity."""
    if isinstance(limits.fits, str):
        return Room.of(limits.fits, limits.reserve)
    if limits.fits is not None:
        return Room(capacity=limits.fits, reserve=limits.reserve)
    if estimate is None or estimate.capacity_bytes is None:
        return None
    card = CARDS.get(estimate.target or "")
    name = card.name if card and card.capacity == estimate.capacity_bytes else None
    return Room(capacity=estimate.capacity_bytes, card=name, reserve=limits.reserve)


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
class Trial:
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
class Budget:
    bytes: int
    reserve: int = 0

    @classmethod
    def of(cls, limits: Validate) -> "Budget | None":
        return None if limits.budget is None else cls(bytes=limits.budget, reserve=limits.reserve)

    def spare(self, peak_bytes: int) -> int:
        """Negative if the peak is over."""
        return self.bytes - self.reserve - peak_bytes


@dataclass(frozen=True, kw_only=True)
class CurvePoint:
    """The planner's best policy at one peak."""

    peak_bytes: int
    extra_time: float  # as a share of the step without a policy


@dataclass(frozen=True, kw_only=True)
class RankFigures:
    estimated_peak_bytes: int | None
    measured_peak_bytes: int
    host_bytes: int
    disk_bytes: int
    estimated_reserved_bytes: int | None = None
    measured_reserved_bytes: int | None = None
    measured_by_device: Mapping[str, int] = field(default_factory=dict)

    @property
    def error(self) -> float | None:
        """How far the measured peak is above the estimate, as a share of it."""
        return self.measured_peak_bytes / self.estimated_peak_bytes - 1 if self.estimated_peak_bytes else None


def saving(peak_bytes: int, baseline: Estimate) -> float:
    return 1 - peak_bytes / baseline.peak_bytes


def shortfalls(estimate: Estimate) -> list[str]:
    """The advice that is about a rule which does less than it says. Training gives these as warnings."""
    alike: dict[str, str] = {}
    for line in estimate.advice:
        if line.is_shortfall and (found := _NAMES_A_RULE.search(line)):
            alike.setdefault(line[found.start() :], line)  # one module stands for the rule's others
    return list(alike.values())


def trial_notes(trials: Sequence[Trial], baseline: Estimate) -> list[tuple[str, str]]:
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

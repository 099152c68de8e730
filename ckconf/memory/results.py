"""What `estimate` and `measure` return."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from ckconf.devices.cuda.reservation import Reservation
from ckconf.devices.local import has_expandable_segments
from ckconf.memory.tracing.ledger import INDEPENDENT_OF_BATCH
from ckconf.notes import Note
from ckconf.policy import format_size

Phase = Literal["forward", "backward", "optimizer"]

_SAMPLES_PER_PHASE = 400
_MODULES_SHOWN = 8


class Sample(NamedTuple):
    """A point of a timeline."""

    progress: float  # from 0 to 1, by the count of ops (estimated) or allocations (measured)
    bytes: int
    phase: Phase


@dataclass(frozen=True, kw_only=True)
class Usage:
    """The memory of one steady-state step, on one rank."""

    device: str  # "cpu" or "cuda"
    peak_bytes: int
    peak_phase: Phase
    resident_bytes: int  # held before the step begins: parameters, buffers, batch, optimizer state
    activation_bytes: int  # what a forward leaves held on the device for backward
    host_bytes: int  # the most on the host at one time: what is offloaded, and the first steps' copies
    disk_bytes: int  # the most that is offloaded to disk at one time
    timeline: tuple[Sample, ...] = field(repr=False)
    by_device: Mapping[str, int] = field(default_factory=dict)  # each one's peak; the rest is of the highest

    def _lines(self, verb: str, place: str, reserved: int | None) -> list[str]:
        offloaded = {"in host memory": self.host_bytes, "on disk": self.disk_bytes}
        return [
            f"{verb} peak on {place}: {format_size(self.peak_bytes)}, in {self.peak_phase}",
            *([f"by device: {_listed(self.by_device)}"] if len(self.by_device) > 1 else []),
            *([f"reserved: {format_size(reserved)}"] if reserved is not None else []),
            f"held before the step: {format_size(self.resident_bytes)}",
            f"held for backward: {format_size(self.activation_bytes)}",
            *(f"{place}: {format_size(size)}" for place, size in offloaded.items() if size),
        ]


@dataclass(frozen=True, kw_only=True)
class Measurement(Usage):
    """A real step, as the allocator saw it."""

    reserved_bytes: int | None = None  # the most that a GPU's allocator took, its cache included

    def __str__(self) -> str:
        return "\n".join(self._lines("measured", self.device, self.reserved_bytes))


@dataclass(frozen=True, kw_only=True)
class Estimate(Usage):
    """A step traced without data. `by_kind` and `by_module` each add up to `peak_bytes`, largest first."""

    by_kind: Mapping[str, int]
    by_module: Mapping[str, int]  # identical layers are folded: "layers.{0-11}"
    flops: int  # of matmuls, convolutions and attention in the whole step, recomputation included
    recomputed_flops: int
    world_size: int
    parallel: str | None
    assumptions: tuple[Note, ...]  # what the figure takes for granted or leaves out
    advice: tuple[Note, ...]  # what a policy cannot help with, and parts of this one that do nothing
    target: str | None = None  # "cpu", "cuda" or a card
    capacity_bytes: int | None = None  # what torch's allocator may take
    step_seconds: float | None = None  # predicted for a card, without the time of collectives
    copy_wait_seconds: float | None = None  # how much of that is waiting for copies to the host and back
    reservation: Reservation | None = field(default=None, repr=False, compare=False)
    # The forward of one of the model's parts has a collective, which a policy may run again.
    communicates: bool = field(default=False, repr=False, compare=False)

    @property
    def reserved_bytes(self) -> int | None:
        """The most that a GPU's allocator takes, its cache included."""
        return self.reservation.reserved_bytes if self.reservation else None

    @property
    def fits(self) -> bool | None:
        """Whether training stays within the capacity from the first step on. None if there is no capacity."""
        return None if self.capacity_bytes is None else self.fits_in(self.capacity_bytes)

    def fits_in(self, capacity: int) -> bool:
        """Whether it would with this many bytes on each device."""
        return self.peak_bytes <= capacity and (self.reservation is None or self.reservation.fits(capacity))

    def least_capacity(self, tried: int) -> int:
        """About the least that it fits in. That is at most `tried` exactly if it fits in `tried`."""
        return max(self.peak_bytes, self.reservation.least_capacity(tried) if self.reservation else 0)

    def shortfall(self, capacity: int) -> str:
        """Why it does not fit in `capacity`, and whether the allocator's settings can help, in sentences."""
        reservation, peak = self.reservation, format_size(self.peak_bytes)
        if reservation is None or self.peak_bytes > capacity:
            return f"Its estimated peak of {peak} is {format_size(self.peak_bytes - capacity)} too much."
        needed = format_size(self.least_capacity(capacity))
        if reservation.is_full(capacity):
            return f"With the libraries' workspaces and a margin, its peak of {peak} needs {needed}."
        if not has_expandable_segments():
            remedy = "Windows has no setting that would cure it"
        elif reservation.settings.expandable:
            remedy = "expandable_segments:True is already set"
        elif reservation.with_expandable_segments().fits(capacity):
            remedy = "With PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True it fits"
        else:
            remedy = "expandable_segments:True would not cure it"
        return (
            f"Its peak of {peak} is less, but through fragmentation the allocator needs {needed}. {remedy}."
        )

    @property
    def fixed_bytes(self) -> int:
        """What is held at the peak whatever the batch is."""
        return sum(self.by_kind.get(kind, 0) for kind in INDEPENDENT_OF_BATCH)

    @property
    def recomputed_fraction(self) -> float:
        """Recomputed FLOPs as a share of the step's FLOPs without recomputation."""
        return self.recomputed_flops / max(self.flops - self.recomputed_flops, 1)

    def holders(self, count: int = 3) -> str:
        """The largest kinds and modules at the peak, as a phrase for a message."""
        return f"{_listed(self.by_kind, count)}; by module, {_listed(self.by_module, count)}"

    def __str__(self) -> str:
        lines = self._lines("estimated", self.target or self.device, self.reserved_bytes)
        if self.capacity_bytes is not None:
            verdict = "yes" if self.fits else f"no. {self.shortfall(self.capacity_bytes)}"
            lines.append(f"fits in {format_size(self.capacity_bytes)}: {verdict}")
        if self.parallel:
            lines[0] += f", on each of {self.world_size} ranks ({self.parallel})"
        if self.recomputed_flops:
            lines.append(f"recomputed: {self.recomputed_fraction:.1%} more FLOPs")
        if self.step_seconds is not None:
            waiting = f", of which {format_seconds(self.copy_wait_seconds or 0)} is waiting for copies"
            remarks = waiting * bool(self.copy_wait_seconds) + ", without collectives" * bool(self.parallel)
            lines.append(f"predicted time: {format_seconds(self.step_seconds)}{remarks}")
        modules = dict(list(self.by_module.items())[:_MODULES_SHOWN])
        if rest := self.peak_bytes - sum(modules.values()):
            modules[f"{len(self.by_module) - len(modules)} more"] = rest
        for title, parts in (("kind", self.by_kind), ("module", modules)):
            lines.append(f"at the peak, by {title}:")
            lines += [f"  {format_size(size):>11}  {name}" for name, size in parts.items()]
        lines += [f"assumed: {text}" for text in self.assumptions]
        lines += [f"advice: {text}" for text in self.advice]
        return "\n".join(lines)


def format_seconds(seconds: float) -> str:
    """`1.25 s` or `48.1 ms`."""
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.{2 if seconds < 10 else 1}f} s"


def _listed(parts: Mapping[str, int], count: int | None = None) -> str:
    return ", ".join(f"{name} {format_size(size)}" for name, size in list(parts.items())[:count])


def thin_timeline(levels: np.ndarray, phases: Sequence[tuple[int, Phase]]) -> tuple[Sample, ...]:
    """Few enough samples to draw, with the peak among them. `phases` gives the index at which each begins."""
    samples = []
    stops = [start for start, _ in phases[1:]] + [len(levels)]
    for (start, phase), stop in zip(phases, stops, strict=True):
        width = -(-(stop - start) // _SAMPLES_PER_PHASE) or 1
        for left in range(start, stop, width):
            index = left + int(levels[left : min(left + width, stop)].argmax())
            samples.append(Sample(index / max(len(levels) - 1, 1), int(levels[index]), phase))
    return tuple(samples)

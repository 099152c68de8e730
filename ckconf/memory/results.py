"""What `estimate` and `measure` return."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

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
    host_bytes: int  # the most that `offload: cpu` has moved out at one time
    disk_bytes: int  # likewise for `offload: disk`
    timeline: tuple[Sample, ...] = field(repr=False)

    def _lines(self, verb: str) -> list[str]:
        offloaded = {"host": self.host_bytes, "disk": self.disk_bytes}
        return [
            f"{verb} peak on {self.device}: {format_size(self.peak_bytes)}, in {self.peak_phase}",
            f"held before the step: {format_size(self.resident_bytes)}",
            f"held for backward: {format_size(self.activation_bytes)}",
            *(f"offloaded to {place}: {format_size(size)}" for place, size in offloaded.items() if size),
        ]


@dataclass(frozen=True, kw_only=True)
class Measurement(Usage):
    """A real step, as the allocator saw it."""

    def __str__(self) -> str:
        return "\n".join(self._lines("measured"))


@dataclass(frozen=True, kw_only=True)
class Estimate(Usage):
    """A step traced without data. `by_kind` and `by_module` each add up to `peak_bytes`, largest first."""

    by_kind: Mapping[str, int]
    by_module: Mapping[str, int]  # identical layers are folded: "layers.{0-11}"
    flops: int  # of matmuls, convolutions and attention in the whole step, recomputation included
    recomputed_flops: int
    world_size: int
    parallel: str | None
    assumptions: tuple[str, ...]  # what the figure takes for granted or leaves out
    advice: tuple[str, ...]  # what a policy cannot help with, and parts of this one that do nothing

    @property
    def recomputed_fraction(self) -> float:
        """Recomputed FLOPs as a share of the step's FLOPs without recomputation."""
        return self.recomputed_flops / max(self.flops - self.recomputed_flops, 1)

    def holders(self, count: int = 3) -> str:
        """The largest kinds and modules at the peak, as a phrase for a message."""
        return f"{_listed(self.by_kind, count)}; by module, {_listed(self.by_module, count)}"

    def __str__(self) -> str:
        lines = self._lines("estimated")
        if self.parallel:
            lines[0] += f", on each of {self.world_size} ranks ({self.parallel})"
        if self.recomputed_flops:
            lines.append(f"recomputed: {self.recomputed_fraction:.1%} more FLOPs")
        modules = dict(list(self.by_module.items())[:_MODULES_SHOWN])
        if rest := self.peak_bytes - sum(modules.values()):
            modules[f"{len(self.by_module) - len(modules)} more"] = rest
        for title, parts in (("kind", self.by_kind), ("module", modules)):
            lines.append(f"at the peak, by {title}:")
            lines += [f"  {format_size(size):>11}  {name}" for name, size in parts.items()]
        lines += [f"assumed: {text}" for text in self.assumptions]
        lines += [f"advice: {text}" for text in self.advice]
        return "\n".join(lines)


def _listed(parts: Mapping[str, int], count: int) -> str:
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

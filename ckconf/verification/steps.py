"""`verify`: the same steps with and without a policy, compared."""

import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from unittest import mock

import torch
from torch import nn

from ckconf import runtime
from ckconf._torch.sharding import dtypes_of_wrappers
from ckconf.devices.gauges import peak_counters_kept
from ckconf.errors import CkconfError, RecomputeError
from ckconf.memory.preservation import preserved
from ckconf.memory.step import Step, build_optimizer, check_arguments, device_of, run_step
from ckconf.notes import Note, NoteKind
from ckconf.policy import PolicyLike, load_policy
from ckconf.transform import applied, is_compiled, run_notes
from ckconf.verification.divergence import RegionRuns, first_divergence
from ckconf.verification.outcome import (
    Difference,
    Outcome,
    Rounding,
    compare,
    largest_error,
    magnitude,
    outcome_of,
    worst_errors,
)
from ckconf.verification.peers import Peers

_STEPS = 3  # a region checks itself for two steps, and takes a leaner path from the third
_REPEATS = 2  # of the plain step, to learn its noise
_NOISE_MARGIN = 4
_LOUDEST_NOISE = 100  # times rounding; more is not a kernel's order of summing but state out of reach
_DIFFERENCES_SHOWN = 8


@dataclass(frozen=True, kw_only=True)
class Verification:
    """True, like its `ok`, if the policy changed nothing. `str()` names what differs."""

    steps: int  # compared; the last is the one that failed, if any did
    differences: tuple[Difference, ...] = ()
    region: str | None = None  # the path of the first region that diverges, if that can be told
    failure: str | None = None  # why the two could not be compared
    allowed: tuple[str, ...] = ()  # why values that are not bitwise equal were let pass
    notes: tuple[Note, ...] = ()  # what the regions met while running

    @property
    def ok(self) -> bool:
        return not self.differences and self.failure is None

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return "\n".join([*self._verdict(), *(f"note: {note}" for note in self.notes)])

    def _verdict(self) -> list[str]:
        if self.failure is not None:
            return [f"not verified, at step {self.steps}: {self.failure}"]
        if self.ok:
            how = f"equal within {' and '.join(self.allowed)}" if self.allowed else "bitwise equal"
            return [f"ok: loss, gradients, buffers and random state are {how} over {self.steps} steps"]
        counts = Counter(difference.kind for difference in self.differences)
        listed = ", ".join(f"{kind} ({count})" for kind, count in counts.items())
        lines = [f"the policy changes step {self.steps}: {listed}"]
        if self.region is not None:
            lines.append(f"first region that diverges: {self.region or 'the model'}")
        # The region's own come first, and then some of each kind.
        seen: Counter[str] = Counter()
        ranks = {}
        for difference in sorted(self.differences, key=lambda d: not d.name.startswith(f"{self.region}.")):
            seen[difference.kind] += 1
            ranks[difference] = seen[difference.kind]
        lines += [
            f"  {difference}" for difference in sorted(ranks, key=ranks.__getitem__)[:_DIFFERENCES_SHOWN]
        ]
        if len(ranks) > _DIFFERENCES_SHOWN:
            lines.append(f"  and {len(ranks) - _DIFFERENCES_SHOWN} more")
        return lines


def verify(model: nn.Module, step: Step, policy: PolicyLike | None = None) -> Verification:
    """Runs three steps with and without the policy, each from the same state, and compares the results.

    `policy` is whatever `load_policy` takes; `None` is the one on the model. Loss, gradients, buffers and
    random state must be bitwise equal, but for the plain model's own run-to-run noise, and rounding under
    `reentrant`, `tiled`, `chunked_loss` or `torch.compile`. The plain step must fit in memory. The model is
    left as it was. Ranks that communicate in the step all pass or all fail.
    """
    check_arguments(model, step)
    if (device := device_of(model, step.batch)).type == "meta":
        raise CkconfError(
            "verify runs real steps, and the model is on the meta device. Give it real weights."
        )
    loaded = None if policy is None else load_policy(policy)
    with peak_counters_kept(device), preserved(model, step), applied(model, loaded) as regions:
        return _Trials(model, step, regions).run()


class _UnrepeatableError(Exception):
    """The plain model does not give the same result twice."""


@contextmanager
def _repeatable_seeds() -> Iterator[None]:
    """Make `torch.seed()`, with which Reformer's layers reseed themselves, give the same series each time.

    A replay still gets another seed than its first run did, as it would in training.
    """
    seeds = itertools.count(1)
    with mock.patch.object(torch, "seed", lambda: torch.manual_seed(next(seeds)).initial_seed()):
        yield


class _Trials:
    def __init__(self, model: nn.Module, step: Step, regions: list[runtime.Region]) -> None:
        self.model = model
        self.step = step
        self.regions = regions
        self.compiled = is_compiled(model) or any(region.spec.compile for region in regions)
        self.rounded = {runtime.MODES[region.spec.mode].rounds for region in regions} - {"nothing"}
        if step.autocast and any(region.trained_pager for region in regions):
            self.rounded.add("gradients")  # a weight that is used twice is cast twice
        self.allowed: dict[str, None] = {}
        self.dtypes = dtypes_of_wrappers(list(nn.ModuleList([model, *step.others]).modules()))
        self.dtypes |= {step.autocast} if step.autocast else set()
        self.peers = Peers()

    def run(self) -> Verification:
        optimizer = build_optimizer(self.model, self.step)
        for number in range(1, _STEPS + 1):
            if number > 1:
                with runtime.installed(self.model, {}):
                    run_step(self.model, self.step, optimizer)
            if (failed := self._compare(number)) is not None:
                return failed
        notes = (
            run_notes(self.regions, compiled=self.compiled)
            if self.regions
            else [Note(NoteKind.POLICY, "the policy has no regions, so nothing differs.")]
        )
        return Verification(steps=_STEPS, allowed=tuple(self.allowed), notes=tuple(notes))

    def _compare(self, number: int) -> Verification | None:
        """None if this step is the same with the policy."""
        with self.peers.found():
            expected = self._outcome(plain=True)
        is_finite = expected["loss", ""].isfinite().all()
        failure = None if is_finite else "the loss is not finite, even without the policy."
        if (failed := self._shared(Verification(steps=number, failure=failure))) is not None:
            return failed
        try:
            differences = self._unexplained(compare(expected, self._outcome(plain=False)), expected)
        except RecomputeError as error:
            if self.peers:  # they may be waiting in the middle of the step
                raise
            return Verification(steps=number, failure=str(error), region=error.region)
        except _UnrepeatableError as error:
            differences, failure = [], str(error)
        region = None
        if self.peers.any(differences):
            region = self._locate(differences, Rounding(expected, self.dtypes))
        found = Verification(steps=number, differences=tuple(differences), failure=failure)
        return self._shared(replace(found, region=region) if differences else found)

    def _shared(self, own: Verification) -> Verification | None:
        """This rank's if it has failed, or else that of the first rank that has."""
        by_rank = self.peers.gather(own)
        if not own.ok:
            return own
        for rank, found in sorted(by_rank.items()):
            if not found.ok:
                return replace(found, notes=(Note(NoteKind.POLICY, f"that is what rank {rank} found."),))
        return None

    @contextmanager
    def _trial(self, *, plain: bool) -> Iterator[None]:
        with (
            preserved(self.model, self.step),
            _repeatable_seeds(),
            runtime.installed(self.model, {}) if plain else nullcontext(),
        ):
            yield

    def _outcome(self, *, plain: bool) -> Outcome:
        with self._trial(plain=plain):
            return outcome_of(self.model, self.step)

    def _unexplained(self, differences: list[Difference], expected: Outcome) -> list[Difference]:
        if not self.peers.any(differences):
            return []
        rounding = Rounding(expected, self.dtypes)
        remaining = [d for d in differences if not (self._may_round(d) and d.error <= rounding.allowance(d))]
        if len(remaining) < len(differences):
            self.allowed["rounding"] = None
        if not self.peers.any(remaining):
            return []
        noise = worst_errors(compare(expected, self._outcome(plain=True)) for _ in range(_REPEATS))
        if not remaining:
            return []
        for wobble in noise.values():
            if wobble.error > _LOUDEST_NOISE * rounding.allowance(wobble):
                raise _UnrepeatableError(
                    f"even without the policy, two runs from the same state differ: {wobble}. The model "
                    "or the loss reads something that cannot be put back, such as a global counter "
                    "or a fresh seed."
                )
        if not noise:
            return remaining
        self.allowed["the plain model's run-to-run noise"] = None

        def is_noise(difference: Difference) -> bool:
            # A value that happened to repeat may still round either way on a noisy device.
            seen = noise.get((difference.kind, difference.name))
            return difference.error <= rounding.allowance(difference) + _NOISE_MARGIN * (
                seen.error if seen else 0
            )

        return [difference for difference in remaining if not is_noise(difference)]

    def _may_round(self, difference: Difference) -> bool:
        return (
            self.compiled
            or "values" in self.rounded
            or (bool(self.rounded) and difference.kind == "gradient")
        )

    def _locate(self, differences: list[Difference], rounding: Rounding) -> str | None:
        """Runs the step once more each way, with hooks that the compared runs are better without."""
        exact = not (self.compiled or self.rounded or self.allowed)

        def differ(expected: torch.Tensor, found: torch.Tensor) -> bool:
            allowance = 0 if exact else rounding.relative(expected) * magnitude(expected)
            return largest_error(expected, found) > allowance

        try:
            return first_divergence(self._record(plain=True), self._record(plain=False), differences, differ)
        except RecomputeError as error:
            if self.peers:
                raise
            return error.region

    def _record(self, *, plain: bool) -> RegionRuns:
        recording = RegionRuns()
        with self._trial(plain=plain), recording.of({r.module: r.spec.path for r in self.regions}):
            run_step(self.model, self.step)
        return recording

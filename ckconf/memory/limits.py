"""A policy's `validate` keys as one value, which judges estimated and measured peaks alike."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from ckconf.cards import CARDS, CONTEXT_BYTES
from ckconf.devices.local import has_expandable_segments
from ckconf.errors import BudgetError, CkconfWarning
from ckconf.memory.results import Estimate
from ckconf.memory.room import Room
from ckconf.policy import Policy, format_size
from ckconf.runtime.ranks import world_size

_SMALLEST_CARD = 2**30
_WORTH_A_WORD = 2**26  # bytes

Adviser = Callable[[Room, Estimate], str]  # says what to change for a step that is not within the room


@dataclass(frozen=True, kw_only=True)
class Fit:
    """How a step stands to a card or a capacity."""

    room: Room
    spare: int  # negative if it does not fit
    reason: str  # why it does not

    @classmethod
    def of(cls, room: Room, estimate: Estimate) -> Self:
        spare = room.spare(room.taken_by(estimate))
        return cls(room=room, spare=spare, reason=room.refusal(estimate) if spare < 0 else "")

    @property
    def place(self) -> str:
        return self.room.card or format_size(self.room.capacity or 0)


@dataclass(frozen=True)
class Limits:
    policy: Policy
    beside: int = 0  # bytes on the device that the figures to be judged leave out
    stranded: int = 0  # free bytes that the allocator can neither use nor return; only a capacity loses them

    @property
    def stated(self) -> str:
        """The keys that an estimate must meet, as a phrase; empty if there are none."""
        keys = ("budget", "fits", "host", "min_saving")
        return " and ".join(
            f"validate.{key}" for key in keys if getattr(self.policy.validate, key) is not None
        )

    @property
    def bound_memory(self) -> bool:
        """Whether there is a size that every batch must stay within."""
        return bool(self.rooms) or self.policy.validate.host is not None

    @property
    def reserve(self) -> int:
        return self.policy.validate.reserve + self.beside

    @property
    def budget(self) -> Room | None:
        budget = self.policy.validate.budget
        return None if budget is None else Room(budget=budget, reserve=self.reserve)

    @property
    def card(self) -> str | None:
        fits = self.policy.validate.fits
        return fits if isinstance(fits, str) else None

    @property
    def rooms(self) -> dict[str, Room]:
        """What `budget` and `fits` allow, by key."""
        return {key: room for key, room in (("budget", self.budget), ("fits", self.capacity())) if room}

    def capacity(self, estimate: Estimate | None = None) -> Room | None:
        """What `fits` names, or else the estimate's own target, if that has a capacity."""
        fits = self.policy.validate.fits
        # A rank of a real job has NCCL's buffers, even where its estimate is of the model by itself.
        ranks = max(world_size(), 1 if estimate is None else estimate.world_size)
        if isinstance(fits, str):
            return Room.of(fits, self.reserve + self.stranded, ranks=ranks)
        if fits is not None:
            return Room(capacity=fits, reserve=self.reserve + self.stranded)
        if estimate is None or estimate.capacity_bytes is None:
            return None
        card = CARDS.get(estimate.target or "")
        name = (
            card.name
            if card and card.capacity_among(estimate.world_size) == estimate.capacity_bytes
            else None
        )
        return Room(capacity=estimate.capacity_bytes, card=name, reserve=self.reserve)

    def check_estimate(
        self, estimate: Estimate, on_card: Callable[[str], Estimate] | None, advise: Adviser | None = None
    ) -> None:
        """Raises `BudgetError` unless `budget`, `fits` and `host` are met.

        `on_card` estimates the step for the card that `fits` names, when that is not the estimate's target.
        """

        def refuse(key: str, fault: str, room: Room, found: Estimate) -> BudgetError:
            advice = f" {advise(room, found)}" if advise else ""
            return BudgetError(f"{self._key(key)}: {fault}{self._about_beside} {about_peak(found)}{advice}")

        if (room := self.budget) and not room.holds(estimate):
            raise refuse(
                "budget", self._over("the estimated peak", estimate.peak_bytes, room), room, estimate
            )
        if self.card and self.card != estimate.target:
            if on_card is None:
                unchecked = f"unchecked, since the estimate is for {estimate.target} and not {self.card}."
                warnings.warn(f"{self._key('fits')}: {unchecked}", CkconfWarning, stacklevel=3)
                return self.check_host(estimate.host_bytes, "estimated")
            estimate = on_card(self.card)
        if (room := self.capacity() and self.capacity(estimate)) and not room.holds(estimate):
            raise refuse("fits", f"the step does not fit {room}. {room.refusal(estimate)}", room, estimate)
        if room is None and self.policy.validate.budget is not None:
            self._warn_of_fragmentation(self.policy.validate.budget, estimate)
        self.check_host(estimate.host_bytes, "estimated")

    def check_measured(self, peak_bytes: int, more_on_card: int, context: str) -> None:
        """Raises `BudgetError` if a real peak is over `budget` or `fits`. `context` ends the message.

        `more_on_card` is by how much the peak would be higher on the card that `fits` names.
        """
        for key, room in self.rooms.items():
            there = more_on_card if key == "fits" else 0
            if room.spare(peak_bytes + there) < 0:
                what = "the measured peak" + (", as it would be on that card," if there else "")
                raise BudgetError(f"{self._key(key)}: {self._over(what, peak_bytes + there, room)} {context}")

    def check_host(self, host_bytes: int, how: str) -> None:
        if (limit := self.policy.validate.host) is not None and host_bytes > limit:
            raise BudgetError(
                f"{self._key('host')}: the {how} {format_size(host_bytes)} of host memory is "
                f"{format_size(host_bytes - limit)} over the limit of {format_size(limit)}. "
                "That counts what is offloaded, and the regions' inputs, which their first two steps copy "
                "there. `offload: disk` and `offload_weights: disk` spare the host those."
            )

    def _key(self, key: str) -> str:
        return f"{self.policy.origin(None, key)}: validate.{key}"

    @property
    def _about_beside(self) -> str:
        held = f" The reserve includes {format_size(self.beside)} for what else the device holds."
        remedy = ", which PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True would prevent"
        remedy *= has_expandable_segments()
        stranded = f" Training has fragmented {format_size(self.stranded)}{remedy}."
        return held * bool(self.beside) + stranded * (self.stranded > _WORTH_A_WORD)

    @staticmethod
    def _over(what: str, peak_bytes: int, room: Room) -> str:
        reserve = f" plus the reserve of {format_size(room.reserve)}" if room.reserve else ""
        excess = format_size(-room.spare(peak_bytes))
        return f"{what} of {format_size(peak_bytes)}{reserve} is {excess} over {replace(room, reserve=0)}."

    def _warn_of_fragmentation(self, budget: int, estimate: Estimate) -> None:
        """People write their card's size as the budget, and leave the reserve for the context."""
        capacity = budget - min(self.policy.validate.reserve, CONTEXT_BYTES)
        if budget >= _SMALLEST_CARD and not estimate.fits_in(capacity):
            warnings.warn(
                f"{self._key('budget')}: the step is within the budget, but would run out of memory on a "
                f"card of {format_size(budget)}. {estimate.shortfall(capacity)} "
                "To have that refused, write validate.fits.",
                CkconfWarning,
                stacklevel=4,
            )


def about_peak(estimate: Estimate) -> str:
    return " ".join(
        [f"The peak is in {estimate.peak_phase}, held by {estimate.holders()}.", *estimate.advice]
    )

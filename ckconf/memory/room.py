"""A budget as the searches and the planner see it: a size that is allocated, a card to fit, or both."""

from dataclasses import dataclass
from typing import Any, Self

from ckconf.cards import find_card, nearest_cards
from ckconf.errors import CkconfError, PolicyError
from ckconf.memory.results import Estimate
from ckconf.policy import Validate, format_size, parse_size
from ckconf.policy.faults import quote


@dataclass(frozen=True, kw_only=True)
class Room:
    budget: int | None = None  # of allocated bytes
    capacity: int | None = None  # that the allocator must get by with
    card: str | None = None  # whose capacity that is
    reserve: int = 0

    @classmethod
    def of(
        cls, budget: int | str, reserve: int | str = 0, capacity: int | str | None = None, ranks: int = 1
    ) -> Self:
        """`budget` is a size or a card. A `capacity` replaces the card's, or holds beside the size."""
        card, spare = find_card(str(budget)), _size("reserve", reserve)
        given = None if capacity is None else _size("capacity", capacity)
        if card is not None:
            named = card.name if given is None else None
            return cls(
                capacity=card.capacity_among(ranks) if given is None else given, card=named, reserve=spare
            )
        refuse_unknown_card(budget)
        return cls(budget=_size("budget", budget), capacity=given, reserve=spare)

    @property
    def nbytes(self) -> int:
        return min(each for each in (self.budget, self.capacity) if each is not None) - self.reserve

    def spare(self, peak_bytes: int) -> int:
        """Negative if the peak is over."""
        return self.nbytes - peak_bytes

    def taken_by(self, estimate: Estimate) -> int:
        """How much of the room a step takes. This is at most `nbytes` exactly if the step is within it."""
        excesses = [] if self.budget is None else [estimate.peak_bytes + self.reserve - self.budget]
        if self.capacity is not None:
            left = self.capacity - self.reserve
            excesses.append(estimate.least_capacity(left) - left)
        return self.nbytes + max(excesses)

    def holds(self, estimate: Estimate) -> bool:
        within = self.budget is None or estimate.peak_bytes + self.reserve <= self.budget
        return within and (self.capacity is None or estimate.fits_in(self.capacity - self.reserve))

    def refusal(self, estimate: Estimate) -> str:
        """Why a step is not within the room, as a sentence."""
        if self.budget is not None and (excess := estimate.peak_bytes + self.reserve - self.budget) > 0:
            return (
                f"Its estimated peak of {format_size(estimate.peak_bytes)} is {format_size(excess)} too much."
            )
        assert self.capacity is not None
        return estimate.shortfall(self.capacity - self.reserve)

    @property
    def keywords(self) -> dict[str, Any]:
        """The same room as the searches and `advise` take it. These go over a placement's keywords."""
        keywords = {"budget": self.capacity if self.budget is None else self.budget, "reserve": self.reserve}
        if self.card and self.budget is None:
            return keywords | {"budget": self.card, "capacity": None, "target": self.card}
        given = {"capacity": self.capacity, "target": self.card}
        return keywords | {key: value for key, value in given.items() if value is not None}

    @property
    def limits(self) -> Validate:
        return Validate(budget=self.budget, fits=self.card or self.capacity, reserve=self.reserve)

    def __str__(self) -> str:
        parts = [] if self.budget is None else [f"the budget of {format_size(self.budget)}"]
        if self.capacity is not None:
            whose = f"the {self.card}'s" if self.card else "the"
            parts.append(f"{whose} capacity of {format_size(self.capacity)}")
        return " and ".join(parts) + (
            f", less the reserve of {format_size(self.reserve)}" if self.reserve else ""
        )


def target_of_budget(budget: object, target: str | None) -> str | None:
    """A budget that names a card is also the target."""
    card = find_card(str(budget))
    if card is None:
        return target
    if target is not None and str(target).strip().lower() != "cuda" and find_card(str(target)) is not card:
        raise CkconfError(
            f"budget is the card {card.name}, but target is {quote(str(target))}. Leave target out."
        )
    return card.name


def refuse_unknown_card(budget: object) -> None:
    """A size begins with a digit, so a word can only be meant for a card."""
    text = str(budget).strip()
    if isinstance(budget, str) and text[:1].isalpha():
        raise PolicyError(
            f"budget: {quote(text)} is not a size, such as 20GiB, or a card. {nearest_cards(text)}"
        )


def _size(key: str, size: int | str) -> int:
    try:
        return parse_size(size)
    except PolicyError as error:
        raise PolicyError(f"{key}: {error}") from None

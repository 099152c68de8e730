"""The device that an estimate or a plan is for, which this machine need not have."""

from dataclasses import dataclass, field, replace
from typing import Literal

import torch

from ckconf.cards import CARDS, Card, find_card, nearest_cards
from ckconf.devices.cuda.allocator_settings import GRANULE, AllocatorSettings, allocator_settings
from ckconf.errors import CkconfError, PolicyError
from ckconf.policy import parse_size
from ckconf.policy.faults import quote

# For `cuda` on a machine with none: the kernels that Ampere and all later cards have, at an H100's speed.
_ANY_GPU = replace(CARDS["h100"], name="cuda", capability=(8, 0), multiprocessors=108, source="")


@dataclass(frozen=True, kw_only=True)
class Target:
    card: Card | None = None  # None for a CPU
    capacity: int | None = None
    allocator: AllocatorSettings = field(default_factory=AllocatorSettings)

    @property
    def kind(self) -> Literal["cpu", "cuda"]:
        return "cpu" if self.card is None else "cuda"

    @property
    def name(self) -> str:
        return "cpu" if self.card is None else self.card.name

    @property
    def is_any_gpu(self) -> bool:
        return self.card is _ANY_GPU

    @property
    def granule(self) -> int:
        """The allocator rounds each request up to a multiple of this."""
        return 1 if self.card is None else GRANULE


def target_for(
    name: str | None,
    device: torch.device,
    capacity: int | str | None = None,
    allocator: str | None = None,
    ranks: int = 1,
) -> Target:
    """The target that a user names, by default the device that the model is on."""
    text = str(name or ("cpu" if device.type == "meta" else device.type)).strip()
    kind, _, index = text.lower().partition(":")
    try:
        room = None if capacity is None else parse_size(capacity)
    except PolicyError as error:
        raise CkconfError(f"capacity: {error}") from None
    if kind == "cpu":
        if device.type == "cuda":
            raise CkconfError(
                "target: the model is on a GPU. For a CPU's figure, pass it on the CPU or on meta."
            )
        if allocator is not None:
            raise CkconfError("allocator: these are a GPU's settings. Set target to cuda or to a card.")
        return Target(capacity=room)
    card = _local_card(device, index) if kind == "cuda" else find_card(text)
    if card is None:
        raise CkconfError(f"target: {quote(text)} is not one of cpu, cuda or a card. {nearest_cards(text)}")
    settings = allocator_settings(allocator)
    if room is None and card is not _ANY_GPU:
        room = max(min(card.capacity_among(ranks), int(settings.memory_fraction * card.memory)), 0)
    return Target(card=card, capacity=room, allocator=settings)


def _local_card(device: torch.device, index: str) -> Card:
    """This machine's GPU, with the speeds of the known card that is most like it."""
    if not torch.cuda.is_available():
        return _ANY_GPU
    named = index.isdecimal() and int(index) < torch.cuda.device_count()
    found = torch.cuda.get_device_properties(
        int(index) if named else device if device.type == "cuda" else None
    )
    capability, count = (found.major, found.minor), found.multi_processor_count
    like = min(
        CARDS.values(),
        key=lambda card: (
            card.capability != capability,
            abs(card.multiprocessors - count),
            abs(card.memory - found.total_memory),
        ),
    )
    return replace(
        like,
        name="cuda",
        memory=found.total_memory,
        capability=capability,
        multiprocessors=count,
        source=found.name,
    )

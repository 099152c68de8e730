"""What ckconf has to say short of an error, as data. Code decides by a note's kind, never by its text."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Self


class NoteKind(Enum):
    ASSUMED = auto()  # what an estimate takes for granted or leaves out
    POLICY = auto()  # the policy does less on this model than it says, as is known before any step
    REPLACED = auto()  # the policy takes the place of the model's own checkpointing
    IDLE = auto()  # a rule's modules never ran with gradients on
    FALLBACK = auto()  # a rule's modules ran otherwise than it says
    OPTIONAL = auto()  # POLICY, IDLE or FALLBACK, of a rule that may come to nothing
    PEAK = auto()  # what holds the peak, and what lowers that
    CHANGE = auto()  # a change with which the step has been estimated to fit
    OUT_OF_REACH = auto()  # why no change fits


@dataclass(frozen=True, eq=False, repr=False)
class Note(str):
    """Words for the user. It is also the string `text`, so it prints, joins and compares as that."""

    kind: NoteKind
    text: str

    def __new__(cls, kind: NoteKind, text: str) -> Self:
        return super().__new__(cls, text)

    def __reduce__(self) -> tuple[type[Self], tuple[NoteKind, str]]:
        return type(self), (self.kind, self.text)

    @property
    def is_shortfall(self) -> bool:
        """Whether a rule that is not optional does less than it says."""
        return self.kind in (NoteKind.POLICY, NoteKind.IDLE, NoteKind.FALLBACK)

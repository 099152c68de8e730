"""Finds the longest sequence that fits a budget."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from torch import nn

from ckconf.errors import CkconfError
from ckconf.memory.estimation import Progress, estimate_fake
from ckconf.memory.results import Estimate
from ckconf.memory.room import Room, target_of_budget
from ckconf.memory.search import largest_fitting
from ckconf.memory.step import Step, check_arguments
from ckconf.memory.tracing.fake_model import fake_model
from ckconf.memory.tracing.parallel import world_size_of
from ckconf.memory.trial import Trial
from ckconf.policy import format_size

_LONGEST = 2**24
_TOLERANCE = 0.01
_POSITION_TABLE = re.compile(r"wpe|pos")
_MOST_OFFSET = 2  # rows before the first position's, in BART and its kin


@dataclass(frozen=True, kw_only=True)
class LongestSequence:
    length: int
    estimate: Estimate  # of the step with that length
    is_capped: bool  # the search ended at `most`, and not for want of memory

    def __str__(self) -> str:
        found = self.estimate
        offloaded = {"in host memory": found.host_bytes, "on disk": found.disk_bytes}
        return (
            f"{self.length:,} tokens fit{', the most that were asked of this model' * self.is_capped}, at an "
            f"estimated peak of {format_size(found.peak_bytes)}"
            + "".join(f", with {format_size(size)} {place}" for place, size in offloaded.items() if size)
        )


def longest_sequence(
    model: nn.Module,
    make_step: Callable[[int], Step],
    policy: Any = None,
    *,
    budget: int | str,
    reserve: int | str = 0,
    start: int = 1024,
    most: int | None = None,
    known: Estimate | None = None,
    progress: Progress | None = None,
    target: str | None = None,
    **placement: Any,
) -> LongestSequence:
    """The most tokens, to within 1%, for which the step plus `reserve` is within `budget`, a size or a card.

    `make_step(length)` gives the step. The search begins at `start`, whose estimate may be given as `known`.
    It ends at `most`: by default the size of the model's table of positions, or 2**24 if it has none. The
    other keywords are those of `estimate`. Raises `BudgetError` if not even one token fits.
    """
    if not callable(make_step):
        raise CkconfError(
            f"make_step must be a function from a length to a ckconf.Step, not a {type(make_step).__name__}."
        )
    for name, length in (("start", start), ("most", 1 if most is None else most)):
        if type(length) is not int or length < 1:
            raise CkconfError(f"{name} must be a whole number of tokens from 1 up, not {length!r}.")
    room = Room.of(
        budget, reserve, placement.get("capacity"), world_size_of(model, placement.get("world_size", 1))
    )
    target = target_of_budget(budget, target)
    trial = cache(partial(Trial.of, model, policy))
    most = most or _positions(model) or _LONGEST

    def estimate_at(length: int) -> Estimate:
        if progress:
            progress(f"tracing {length:,} tokens")
        try:
            check_arguments(model, step := make_step(length))
            return estimate_fake(partial(fake_model, model, step, trial(), target=target, **placement))
        except CkconfError as error:
            if type(error) is not CkconfError or length <= start:
                raise
            raise CkconfError(
                f"At {length:,} tokens: {error} If the model takes no sequence so long, pass `most`."
            ) from error

    length, found = largest_fitting(
        estimate_at, room, start, known, most=most, tolerance=_TOLERANCE, smallest="one token"
    )
    return LongestSequence(length=length, estimate=found, is_capped=length == most)


def _positions(model: nn.Module) -> int | None:
    """How many tokens the model's table of positions serves. A trace looks no row up, so would not notice."""
    modules = dict(model.named_modules()) if isinstance(model, nn.Module) else {}
    stated = {getattr(vars(each).get("config"), "max_position_embeddings", None) for each in modules.values()}
    lengths = (
        min(length, table.num_embeddings - (0 if table.padding_idx is None else table.padding_idx + 1))
        for name, table in modules.items()
        if isinstance(table, nn.Embedding) and _POSITION_TABLE.search(name.rpartition(".")[2])
        for length in stated
        if isinstance(length, int) and 0 <= table.num_embeddings - length <= _MOST_OFFSET
    )
    return min(lengths, default=None)

"""`plan`, and budgets as people give them."""

import sys
import time
from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import Literal

from torch import nn

from ckconf.cards import find_card
from ckconf.errors import PolicyError
from ckconf.memory import Step
from ckconf.memory.room import refuse_unknown_card, target_of_budget
from ckconf.memory.tracing.parallel import Parallel
from ckconf.planner.planning import Offload, Planner
from ckconf.policy import Policy, parse_size
from ckconf.policy.units import parse_size_or_share

_QUIET_SECONDS = 2


def plan(
    model: nn.Module,
    step: Step,
    budget: int | str,
    *,
    reserve: int | str = 0,
    target: str | None = None,
    world_size: int = 1,
    parallel: Parallel = None,
    offload: Offload = None,
    solver: str = "optimal",
    capacity: int | str | None = None,
    allocator: str | None = None,
    tiling: bool | None = None,
    offload_weights: Offload = None,
    offload_optimizer: Literal["cpu", "none", False] | None = None,
    compile: bool = False,
    progress: Callable[[str], None] | None = None,
) -> Policy:
    """The fastest policy whose estimated peak, with `reserve`, is within `budget`. Nothing is allocated.

    `budget` and `reserve` are bytes, a size such as "12GiB", or a percentage of the peak with no policy.
    `budget` may also be a card, which the plan must fit. `target`, `world_size`, `parallel`, `capacity` and
    `allocator` are as for `estimate`. With `tiling=True` the plan may use the modes `chunked_loss` and
    `tiled`, which round otherwise. `offload`, `offload_weights` and `offload_optimizer` each name a store
    that it may use. `False` forbids any of the four. Left out, each is used only if nothing fits without it,
    in that order. With `compile=True` it plans for compiled blocks, and writes `compile: true`.
    `solver="chen"` is the baseline of Chen et al. 2016. `progress` is called with a line for each phase; by
    default those that begin after two seconds are printed to standard error. Raises `BudgetError`, with the
    least peak that can be reached, if nothing fits.
    """
    card = find_card(str(budget))
    if card is None:
        refuse_unknown_card(budget)
    limit, spare = card.name if card else _parsed("budget", budget), _parsed("reserve", reserve)
    planner = Planner(
        model,
        step,
        target=target_of_budget(budget, target),
        world_size=world_size,
        parallel=parallel,
        offload=offload,
        solver=solver,
        capacity=capacity,
        allocator=allocator,
        tiling=tiling,
        offload_weights=offload_weights,
        offload_optimizer=offload_optimizer,
        compile=compile,
        progress=progress or partial(_report_if_slow, time.monotonic()),
    )
    limit = int(limit * planner.plain_peak_bytes) if isinstance(limit, float) else limit
    spare = int(spare * planner.plain_peak_bytes) if isinstance(spare, float) else spare
    return planner.plan(limit, spare).policy


def _report_if_slow(start: float, phase: str) -> None:
    if time.monotonic() - start > _QUIET_SECONDS:
        print(f"ckconf.plan: {phase}", file=sys.stderr, flush=True)


def _parsed(key: str, amount: object) -> int | float:
    """Bytes, or a share."""
    if isinstance(amount, float) and 0 < amount <= 1:
        raise PolicyError(f"{key}: {amount} is not a size. For a share of the peak, write '{amount:.0%}'.")
    try:
        if isinstance(amount, Integral) and not isinstance(amount, bool):
            return parse_size(int(amount))
        return parse_size_or_share(str(amount))
    except PolicyError as error:
        raise PolicyError(f"{key}: {error}") from None

"""Where weights are: on their device, or moved by an owner that has to be asked for them.

A replay calls `forward` directly, past the hooks by which an owner brings a module's weights. So each owner
is a `Residency` with a row in `RESIDENCIES`, and whatever reads weights in backward asks `residency_of`.

An owner that gathers weights from other ranks must be asked equally often by each of them, however many
tiles and checks a rank runs. So where it would gather a region's parts one by one, its row gathers them
together around the call, and the owner's hooks on those parts stand aside.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from ckconf.runtime.residency.fsdp1 import Fsdp1
from ckconf.runtime.residency.fsdp2 import Fsdp2
from ckconf.runtime.residency.hooks import AccelerateHooks, DiffusersHooks
from ckconf.runtime.residency.interface import Residency
from ckconf.runtime.residency.zero3 import Zero3
from ckconf.runtime.undo import Undo

RESIDENCIES: tuple[Residency, ...] = (Fsdp2(), Fsdp1(), Zero3(), AccelerateHooks(), DiffusersHooks())


def residency_of(module: nn.Module) -> Residency | None:
    """What moves the module's weights, or None if they stay where they are."""
    return next((residency for residency in RESIDENCIES if residency.moves(module)), None)


def sharded_parts(module: nn.Module) -> list[nn.Module]:
    """The submodules that are gathered and freed by themselves."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return []
    return [part for residency in RESIDENCIES for part in residency.parts_in(module)]


def parts_left_whole(module: nn.Module) -> list[tuple[Residency, nn.Module]]:
    """The sharded parts whose whole weights a call finds, and whose replay must so find them too."""
    return [
        (each, part) for part in sharded_parts(module) for each in RESIDENCIES if each.is_left_whole(part)
    ]


@contextmanager
def held_for_tiles(module: nn.Module) -> Iterator[None]:
    """The context in which a call is traced and its tiles run, in forward and in backward."""
    with Undo() as undo:
        if (residency := residency_of(module)) is not None:
            residency.hold_for_tiles(module, undo)
        yield

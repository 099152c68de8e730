"""Where weights are: on their device, or moved by an owner that has to be asked for them.

A replay calls `forward` directly, past the hooks by which an owner brings a module's weights. So each owner
is a `Residency` with a row in `RESIDENCIES`, and whatever reads weights in backward asks `residency_of`.
"""

from torch import nn

from ckconf.runtime.residency.fsdp2 import Fsdp2
from ckconf.runtime.residency.interface import Residency

RESIDENCIES: tuple[Residency, ...] = (Fsdp2(),)


def residency_of(module: nn.Module) -> Residency | None:
    """What moves the module's weights, or None if they stay where they are."""
    return next((residency for residency in RESIDENCIES if residency.moves(module)), None)

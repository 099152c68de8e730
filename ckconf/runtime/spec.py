"""What the runtime is told about one wrapped module."""

from dataclasses import dataclass
from typing import Literal

from ckconf.graph.keep import KeptOps as KeptOps


@dataclass(frozen=True, kw_only=True)
class GroupPlace:
    """A module's place in a run of regions that keep one input between them."""

    name: str  # the path of the run's first module
    position: int
    size: int


@dataclass(frozen=True, kw_only=True)
class RegionSpec:
    path: str
    rule: str
    mode: str = "full"  # a key of `MODES`
    keep: tuple[KeptOps, ...] = ()
    offload: Literal["none", "cpu", "disk"] = "none"
    offload_weights: Literal["none", "cpu", "disk"] = "none"
    offload_optimizer: Literal["none", "cpu"] = "none"
    group: GroupPlace | None = None
    drop_output: bool = False
    compile: bool = False
    rows: int | None = None  # in a tile; None leaves it to the mode
    optional: bool = False  # a module that cannot be tiled runs whole, and is not refused

    @property
    def places_weights(self) -> bool:
        """Or their gradients."""
        return self.offload_weights != "none" or self.offload_optimizer != "none"

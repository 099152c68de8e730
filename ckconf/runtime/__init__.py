"""What runs in every step. It knows no regex or YAML.

A `wrapper` stands as a module's `forward`, and hands each `call` to one of the `modes`. The mode decides what
is held for backward, `saved` and `offload` where that waits, and `replay` how the rest is made again exactly.

The rules:
- A call gives the plain module's result and gradients, or raises a `RecomputeError` that names its `region`.
- Nothing refers strongly from a graph back to itself, so memory is freed without the cycle collector.
- Whatever is changed for a while is changed through an `Undo`, which an interrupt cannot skip.
"""

from ckconf.runtime import pickling  # noqa: F401 (registers how wrappers are pickled)
from ckconf.runtime.install import install, installed, regions, reinstate, remove, shadows_forwards, uninstall
from ckconf.runtime.modes import MODES
from ckconf.runtime.modes.tiling.rows import repeats
from ckconf.runtime.region import Region, replaying
from ckconf.runtime.spec import GroupPlace, KeptOps, RegionSpec

__all__ = [
    "MODES",
    "GroupPlace",
    "KeptOps",
    "Region",
    "RegionSpec",
    "install",
    "installed",
    "regions",
    "reinstate",
    "remove",
    "repeats",
    "replaying",
    "shadows_forwards",
    "uninstall",
]

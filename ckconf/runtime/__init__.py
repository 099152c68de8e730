"""What runs in every step: recomputation, the replay of state, and offloading."""

from ckconf.runtime import pickling  # noqa: F401 (registers how wrappers are pickled)
from ckconf.runtime.install import install, installed, regions, reinstate, remove, uninstall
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
    "uninstall",
]

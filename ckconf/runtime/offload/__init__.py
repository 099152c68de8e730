"""Tensors wait for backward in host memory or on disk.

`scheduler` decides when they leave and return, `storage` and `layout` what moves, and `host` and `disk` how.
"""

from ckconf.runtime.offload.ledger import OffloadedBytes, offloaded_bytes
from ckconf.runtime.offload.scheduler import Offloader, Parked, Shipment
from ckconf.runtime.offload.stores import standing_in_for_cuda

__all__ = ["OffloadedBytes", "Offloader", "Parked", "Shipment", "offloaded_bytes", "standing_in_for_cuda"]

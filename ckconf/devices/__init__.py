"""All that differs between a CPU and a GPU."""

from ckconf.devices.backend import Backend, RandomState, backend_of

__all__ = ["Backend", "RandomState", "backend_of"]

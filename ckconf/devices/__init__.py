"""All that differs between a CPU and a GPU."""

from ckconf.devices.backend import Backend, RandomState, backend_of, devices_in_use, generator_state

__all__ = ["Backend", "RandomState", "backend_of", "devices_in_use", "generator_state"]

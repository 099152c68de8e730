"""What the running step asks of a device, for each kind of device."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from ckconf.devices.link import Link


class RandomState(NamedTuple):
    """A generator's state, read and written whole."""

    get: Callable[[], Any]
    set: Callable[[Any], Any]


def generator_state(generator: torch.Generator) -> RandomState:
    if generator.device.type != "cpu":
        return RandomState(generator.get_state, generator.set_state)
    # A CPU generator's state as a tensor is 5 KB that would count as the step's memory.
    return RandomState(generator.clone_state, lambda saved: generator.set_state(saved.get_state()))


class Backend:
    """One device. This class serves any accelerator that torch has a module for, such as MPS or XPU."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def random_state(self) -> RandomState:
        """The state of the device's default generator."""
        module = torch.get_device_module(self.device)
        return RandomState(
            partial(module.get_rng_state, self.device), lambda state: module.set_rng_state(state, self.device)
        )

    @property
    def link(self) -> Link | None:
        """The streams that copy to host memory and back; None where tensors cannot be offloaded that way."""
        return None


class Cpu(Backend):
    def random_state(self) -> RandomState:
        return generator_state(torch.default_generator)


class Cuda(Backend):
    _link: Link | None = None

    @property
    def link(self) -> Link:
        if self._link is None:
            self._link = Link(self.device)
        return self._link


@cache
def backend_of(device: torch.device) -> Backend:
    return {"cpu": Cpu, "meta": Cpu, "cuda": Cuda}.get(device.type, Backend)(device)


def devices_in_use() -> list[torch.device]:
    """The current accelerator, unless this process has yet to start it."""
    kind = torch.accelerator.current_accelerator()  # what torch was built for, which is quick to ask
    if kind is None or not getattr(torch.get_device_module(kind), "is_initialized", lambda: True)():
        return []
    return [torch.device(kind.type, torch.accelerator.current_device_index())]

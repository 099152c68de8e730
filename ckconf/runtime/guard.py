"""Gives a recomputation each tensor as the first run found it, copying only those that change.

In a region's first steps every tensor is probed, to learn which ones are written to. From then on
those are copied as a call begins, and version counters watch the rest.
"""

from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ckconf._torch import copy_on_write, hidden_from_modes, share_memory_still, version_of
from ckconf.errors import RecomputeError
from ckconf.runtime.fingerprint import fingerprint
from ckconf.runtime.holding import Overwritten, Resident
from ckconf.runtime.region import Region
from ckconf.runtime.tensors import alias, duplicate, is_imaginary, is_parameter_itself, is_strided, was_freed
from ckconf.runtime.values import Held, Value, View

# Module state up to this size is always copied: counters and statistics cost less to copy than to watch.
_SMALL_BYTES = 4096

# The way to a tensor from a call's module or arguments: a name, or (the parent's way, a key).
Way = Hashable


def describe(way: Way) -> str:
    if not isinstance(way, tuple):
        return str(way)
    parent, key = describe(way[0]), way[1]
    if not isinstance(key, str):
        return f"{parent}[{key}]"
    return f"{parent}.{key}" if parent else key


def overwritten(region: Region, way: Way) -> RecomputeError:
    """The refusal for a tensor of which no copy was taken. Later calls take one."""
    region.written.add(way)
    return region.refusal(
        f"{describe(way)} was changed in place before backward",
        "Change a copy of it instead, or wrap the module that makes the change",
    )


def freed(region: Region, way: Way) -> RecomputeError:
    return region.refusal(
        f"the memory of {describe(way)} has been freed, as FSDP does to a sharded weight",
        "Put `group` and `drop_output` on the modules that are sharded, not on their parts",
    )


class _Probe:
    """A copy that costs the device no memory: lazy on a CPU, and in host memory elsewhere."""

    def __init__(self, tensor: Tensor) -> None:
        self._device = tensor.device
        self._lazy = _lazy_copy(tensor)
        self._copy = self._lazy if self._lazy is not None else duplicate(tensor, torch.device("cpu"))
        self._contents = None if self._lazy is not None else fingerprint(tensor)

    def is_free(self, tensor: Tensor) -> bool:
        """Whether keeping the probe beside the tensor takes no more of the device's memory."""
        return not tensor.is_cpu or (self._lazy is not None and share_memory_still(tensor, self._lazy))

    def differs_from(self, tensor: Tensor) -> bool:
        if self._lazy is not None and share_memory_still(tensor, self._lazy):
            return False
        before, now = self._contents or fingerprint(self._copy), fingerprint(tensor)
        return before is not None and now is not None and not before.equals(now)

    def contents(self) -> Tensor:
        return self._copy if self._device.type == "cpu" else duplicate(self._copy, self._device)


def _lazy_copy(tensor: Tensor) -> Tensor | None:
    # A write moves the tensor to new memory, which would cut it off from a NumPy array on the old.
    if tensor.is_cpu and tensor.nbytes > _SMALL_BYTES and tensor.untyped_storage().resizable():
        with hidden_from_modes(), suppress(RuntimeError):  # mapped and shared memory cannot do it
            return copy_on_write(tensor.detach())
    return None


class _NoLeaf(torch.autograd.Function):
    """The same memory with a history, since autograd lets no one write to a leaf."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class Guard:
    """One tensor that a region call can read. `settle` it once the first run is over."""

    __slots__ = (
        "_copied",
        "_held",
        "_live",
        "_lost",
        "_probe",
        "_region",
        "_version",
        "itself",
        "needs_grad",
        "way",
    )

    def __init__(self, region: Region, tensor: Tensor, way: Way, is_state: bool) -> None:
        self.way = way
        self.needs_grad = tensor.requires_grad
        self._region = region
        self._version = version_of(tensor)
        self._live: Tensor | None = tensor
        # The object matters too: code looks parameters up by identity, and hangs attributes on tensors.
        self.itself = tensor if is_state and tensor.is_leaf else None
        self._held: Held | None = None
        self._probe: _Probe | None = None
        self._copied = self._lost = False

    def arm(self, *, probe: bool) -> None:
        """Take whatever copy is called for, before the first run."""
        tensor = self._live
        assert tensor is not None
        is_buffer = self.itself is not None and not self.needs_grad and not is_parameter_itself(tensor)
        if (self._region.written and self.way in self._region.written) or (
            is_buffer and is_strided(tensor) and tensor.nbytes <= _SMALL_BYTES
        ):
            self._live, self._copied = duplicate(tensor), True
        elif (probe or (is_buffer and tensor.is_cpu)) and _can_probe(tensor):
            self._probe = _Probe(tensor)

    @property
    def was_written(self) -> bool:
        return self.way in self._region.written

    @property
    def dropped(self) -> Value | None:
        """The value that some other region must make before this tensor can be had."""
        return self._held.value if isinstance(self._held, View) else None

    def settle(self, hold: Callable[[Tensor], Held] = Resident) -> None:
        self._notice_write()
        tensor, self._live = self._live, None
        assert tensor is not None
        if self._probe is None:
            if self.itself is None or self._copied:
                self._held = hold(tensor if self._copied else _apart(tensor))
            return
        # A probe stays, to catch a later write, wherever it adds nothing to what is held anyway.
        probe, self._probe = self._probe, None
        is_small = tensor.nbytes <= _SMALL_BYTES
        is_free = self._region.offloader is None and probe.is_free(tensor)
        if self.itself is None:
            self._held = hold(_apart(tensor))
        stays = self._held is None or isinstance(self._held, Resident)
        if not is_parameter_itself(tensor) and (is_small or (is_free and stays)):
            self._probe = probe

    def contents(self) -> Tensor:
        """The tensor's first values. They must not be written to."""
        self._notice_write()
        try:
            tensor = self._find()
        except Overwritten:
            self._region.touches_parameters |= self.itself is not None and is_parameter_itself(self.itself)
            if self._probe is None:
                raise overwritten(self._region, self.way) from None
            self._region.written.add(self.way)
            return self._probe.contents()
        if was_freed(tensor):
            raise freed(self._region, self.way)
        return tensor

    def thaw(self) -> Tensor:
        """A tensor for the recomputation to use as the first run used the original."""
        tensor = self.contents()
        if tensor is self.itself:
            return tensor
        if not self._copied:
            return alias(tensor).requires_grad_(self.needs_grad)
        tensor = duplicate(tensor)
        if self.itself is not None and is_parameter_itself(self.itself):
            tensor = nn.Parameter(tensor, self.needs_grad)
        elif self.needs_grad:
            with torch.enable_grad():
                tensor = _NoLeaf.apply(tensor.requires_grad_())
        if self.itself is not None:
            vars(tensor).update(vars(self.itself))
        return tensor

    def _find(self) -> Tensor:
        if self._lost:
            raise Overwritten
        if self._live is not None:
            return self._live
        tensor = self.itself if self._held is None else self._held.get()
        assert tensor is not None
        if self._held is None and version_of(tensor) != self._version:
            raise Overwritten
        if self._probe is not None and self._probe.differs_from(tensor):
            raise Overwritten
        return tensor

    def _notice_write(self) -> None:
        """Swap in the first values if the first run has written to the tensor."""
        tensor, probe = self._live, self._probe
        if tensor is None or self._copied:
            return
        if version_of(tensor) == self._version and not (probe is not None and probe.differs_from(tensor)):
            return
        self._region.written.add(self.way)
        self._region.touches_parameters |= is_parameter_itself(tensor)
        if probe is not None:
            self._live, self._copied, self._probe = probe.contents(), True, None
        elif is_imaginary(tensor):
            self._live, self._copied = duplicate(tensor), True
        else:
            self._lost = True


def _apart(tensor: Tensor) -> Tensor:
    """A leaf may be given other data, or a history that leads back here."""
    return alias(tensor) if tensor.is_leaf else tensor


def _can_probe(tensor: Tensor) -> bool:
    return is_strided(tensor) and not is_imaginary(tensor) and not was_freed(tensor)

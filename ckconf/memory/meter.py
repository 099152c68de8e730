"""Measures a step while it runs."""

from collections.abc import Container
from contextlib import ExitStack
from functools import partial
from typing import Any, Self, cast, get_args

import numpy as np
import torch
from torch import nn

from ckconf import runtime
from ckconf._torch.sharding import held_by_fsdp
from ckconf._torch.tensors import gradient_of
from ckconf.devices.gauges import gauge_for
from ckconf.memory.away import weights_away
from ckconf.memory.results import Measurement, Phase, thin_timeline
from ckconf.memory.state import Holdings, dense_parts, storage_bytes_in_use
from ckconf.memory.step import device_of
from ckconf.runtime.offload import offloaded_bytes
from ckconf.runtime.residency.offloaded import Offloaded


class PeakMeter:
    """Measures the step that runs inside the `with` block; afterwards `measurement` has the result.

    What is held on entry is counted from the model, the batch and the optimizer, so other tensors in the
    process stay out of the peak. Enter with `None` gradients, and call `mark` as each phase begins.
    """

    measurement: Measurement

    def __init__(
        self, model: nn.Module, batch: Any = None, optimizer: torch.optim.Optimizer | None = None
    ) -> None:
        self._model, self._batch, self._optimizer = model, batch, optimizer
        first = device_of(model, batch)
        others = (each.device for each in model.parameters() if each.device.type == first.type)
        self._gauges = {device: gauge_for(device) for device in sorted({first, *others}, key=str)}

    def __enter__(self) -> Self:
        self._resident = {
            device: sum(self.held_storages(device).values()) + bucket_bytes(self._model, device)
            for device in self._gauges
        }
        with ExitStack() as stack:
            self._offloaded = stack.enter_context(offloaded_bytes())
            for device, gauge in self._gauges.items():
                stack.enter_context(gauge.reading(partial(self.held_storages, device)))
            self._stack = stack.pop_all()
        return self

    def held_storages(self, device: torch.device | None = None) -> dict[int, int]:
        """The size of each storage that the model, the batch and the optimizer now hold, by address."""
        state = list(self._optimizer.state.values()) if self._optimizer else []
        return held_storages([self._model, state], self._batch, self._gauges if device is None else [device])

    def mark(self, phase: Phase) -> None:
        for gauge in self._gauges.values():
            gauge.mark(phase)

    def __exit__(self, *exception: Any) -> None:
        self._stack.close()
        peaks = {device: self._resident[device] + max(each.levels) for device, each in self._gauges.items()}
        device = max(peaks, key=peaks.__getitem__)
        gauge = self._gauges[device]
        levels = self._resident[device] + np.array(gauge.levels, np.int64)
        marks = [(0, "forward"), *gauge.marks]
        phases = [(index, cast(Phase, name)) for index, name in marks if name in get_args(Phase)]
        peak, starts = int(levels.argmax()), {phase: index for index, phase in phases}
        away = weights_away(runtime.regions(self._model))
        self.measurement = Measurement(
            device=device.type,
            peak_bytes=int(levels[peak]),
            peak_phase=next((phase for index, phase in reversed(phases) if index < peak), "forward"),
            resident_bytes=self._resident[device],
            activation_bytes=int(levels[starts["backward"]] - levels[starts["forward"]])
            if "backward" in starts
            else 0,
            host_bytes=self._offloaded.host_peak + away["cpu"],
            disk_bytes=self._offloaded.peak["disk"] + away["disk"],
            timeline=thin_timeline(levels, [(index and index + 1, phase) for index, phase in phases]),
            reserved_bytes=max(
                (each.reserved_bytes for each in self._gauges.values() if each.reserved_bytes is not None),
                default=None,
            ),
            by_device={str(device): peak for device, peak in peaks.items()},
        )


def held_storages(holders: Any, batch: Any, devices: Container[torch.device]) -> dict[int, int]:
    """The size of each storage, by address, that the holders and their gradients have, or the batch uses."""
    holdings = Holdings(holders)
    tensors = holdings.tensors + held_by_fsdp(holdings.modules)
    tensors += [each for each in map(gradient_of, tensors) if each is not None]
    sizes = storage_bytes_in_use(Holdings(batch).tensors)
    storages = (each.untyped_storage() for part in dense_parts(tensors) for each in _in_memory(part))
    sizes.update((storage, storage.nbytes()) for storage in storages)
    return {storage.data_ptr(): size for storage, size in sizes.items() if storage.device in devices}


def _in_memory(tensor: torch.Tensor) -> list[torch.Tensor]:
    """What takes memory for it. An offloaded one may have a copy on a GPU, and a CPU only maps a file."""
    if not isinstance(tensor, Offloaded):
        return [tensor]
    part = tensor.part
    if part.home.is_direct:
        return [] if part.pager.store.kind == "disk" else [tensor]
    return [] if (data := part.data) is None else [data]


def bucket_bytes(model: nn.Module, device: torch.device) -> int:
    """DDP's buckets are out of Python's sight, and as large as the gradients."""
    replicas = [each for each in model.modules() if isinstance(each, nn.parallel.DistributedDataParallel)]
    weights = (each for ddp in replicas for each in ddp.parameters())
    return sum(each.nbytes for each in weights if each.requires_grad and each.device == device)

"""Reads the real allocator while a step runs."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from ckconf._torch.profiler import AllocatorEvent, cpu_allocator_events, profiler_is_running
from ckconf.errors import CkconfError
from ckconf.memory.results import Measurement, Phase, thin_timeline
from ckconf.memory.state import Holdings, dense_parts, storage_bytes_in_use
from ckconf.memory.step import device_of
from ckconf.runtime.offload import offloaded_bytes

_LABELS: dict[str, Phase] = {
    "ckconf::forward": "forward",
    "ckconf::backward": "backward",
    "ckconf::optimizer": "optimizer",
}


def check_measurable(device: torch.device) -> None:
    if device.type not in ("cpu", "cuda"):
        way_out = "ckconf.estimate needs no data" if device.type == "meta" else "use cpu or cuda"
        raise CkconfError(f"Memory cannot be measured on the {device.type} device: {way_out}.")


class PeakMeter:
    """Measures the step that runs inside the `with` block; afterwards `measurement` has the result.

    What is held on entry is counted from the model, the batch and the optimizer, so other tensors in the
    process stay out of the figure. Enter with `None` gradients, and call `mark` as each phase begins.
    """

    measurement: Measurement

    def __init__(
        self, model: nn.Module, batch: Any = None, optimizer: torch.optim.Optimizer | None = None
    ) -> None:
        self._model, self._batch, self._optimizer = model, batch, optimizer
        self._device = device_of(model, batch)
        check_measurable(self._device)

    def __enter__(self) -> Self:
        self._held = self.held_storages()
        self._resident = sum(self._held.values()) + _bucket_bytes(self._model)
        self._levels = [0]  # relative to the start
        self._phases: list[tuple[int, Phase]] = [(0, "forward")]
        with ExitStack() as stack:
            self._offloaded = stack.enter_context(offloaded_bytes())
            if self._device.type == "cuda":
                self._cuda_start = torch.cuda.memory_allocated(self._device)
                torch.cuda.reset_peak_memory_stats(self._device)
            elif profiler_is_running():
                raise CkconfError(
                    "Memory on the CPU is measured with torch's profiler, which is already running."
                )
            else:
                self._events = stack.enter_context(cpu_allocator_events())
            self._stack = stack.pop_all()
        return self

    def held_storages(self) -> dict[int, int]:
        """The size of each storage that the model, the batch and the optimizer now hold, by address."""
        state = list(self._optimizer.state.values()) if self._optimizer else []
        tensors = Holdings(self._model, state).tensors
        tensors += [each.grad for each in tensors if each.is_leaf and each.grad is not None]
        sizes = storage_bytes_in_use(Holdings(self._batch).tensors)
        sizes.update((storage, storage.nbytes()) for storage in _storages(tensors))
        return {storage.data_ptr(): size for storage, size in sizes.items() if storage.device == self._device}

    def mark(self, phase: Phase) -> None:
        if self._device.type == "cuda":
            self._read_cuda()
            self._phases.append((len(self._levels) - 1, phase))
        else:
            with torch.profiler.record_function(f"ckconf::{phase}"):
                pass

    def __exit__(self, *exception: Any) -> None:
        self._stack.close()
        if self._device.type == "cuda":
            self._read_cuda()
        else:
            self._read_cpu(self._events)
        levels = self._resident + np.array(self._levels, np.int64)
        peak = int(levels.argmax())
        starts = {phase: index for index, phase in self._phases}
        self.measurement = Measurement(
            device=self._device.type,
            peak_bytes=int(levels[peak]),
            peak_phase=next((phase for index, phase in reversed(self._phases) if index < peak), "forward"),
            resident_bytes=self._resident,
            activation_bytes=int(levels[starts["backward"]] - levels[starts["forward"]])
            if "backward" in starts
            else 0,
            host_bytes=self._offloaded.peak["cpu"],
            disk_bytes=self._offloaded.peak["disk"],
            timeline=thin_timeline(levels, [(index and index + 1, phase) for index, phase in self._phases]),
        )

    def _read_cuda(self) -> None:
        """The allocator keeps only its high-water mark, so each phase has two samples."""
        for level in torch.cuda.max_memory_allocated(self._device), torch.cuda.memory_allocated(self._device):
            self._levels.append(level - self._cuda_start)
        torch.cuda.reset_peak_memory_stats(self._device)

    def _read_cpu(self, events: list[AllocatorEvent]) -> None:
        live = dict(self._held)
        fleeting = _freed_by_gloo(events, self.held_storages())
        for event in events:
            if event.label in _LABELS:
                self._phases.append((len(self._levels) - 1, _LABELS[event.label]))
            elif event in fleeting:
                self._levels += [self._levels[-1] + event.nbytes, self._levels[-1]]
            elif event.label is None:
                # An address that is handed out again was freed, if by a thread that the profiler cannot see.
                level = self._levels[-1] - live.pop(event.address, 0)
                if event.nbytes > 0:
                    live[event.address] = event.nbytes
                self._levels.append(level + max(event.nbytes, 0))


def _freed_by_gloo(events: list[AllocatorEvent], held_at_end: dict[int, int]) -> set[AllocatorEvent]:
    """The copies made for a collective that gloo's own thread then freed, out of the profiler's sight."""
    freed = set()
    suspects: dict[int, AllocatorEvent] = {}
    latest = None
    for event in events:
        if event.label is None:
            if (suspect := suspects.pop(event.address, None)) and event.nbytes > 0:
                freed.add(suspect)
            latest = event
        elif event.label.startswith("gloo:") and latest and latest.nbytes > 0:
            suspects[latest.address] = latest
    return freed | {event for address, event in suspects.items() if address not in held_at_end}


def _storages(tensors: list[torch.Tensor]) -> Iterator[torch.UntypedStorage]:
    return (part.untyped_storage() for part in dense_parts(tensors))


def _bucket_bytes(model: nn.Module) -> int:
    """DDP's buckets are out of Python's sight, and as large as the gradients."""
    replicas = [each for each in model.modules() if isinstance(each, nn.parallel.DistributedDataParallel)]
    return sum(each.nbytes for ddp in replicas for each in ddp.parameters() if each.requires_grad)

"""Three ways to a step's peak: the allocator's own count, ckconf's estimate, and torch's `MemTracker`."""

import gc
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker

import ckconf
from benchmarks.estimate_models import build
from benchmarks.measuring import peak_bytes
from benchmarks.models import Workload

PRECISIONS = {"fp32": None, "bf16": torch.bfloat16}


class Peaks(NamedTuple):
    plain: int
    adamw: int


def _backward(workload: Workload, precision: str) -> None:
    dtype = PRECISIONS[precision]
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        loss = workload.loss(workload.model, workload.batch)
    loss.backward()


def _held(tensors: Iterable[Tensor | None]) -> int:
    storages = {each.untyped_storage() for each in tensors if each is not None}
    return sum(storage.nbytes() for storage in storages)


def _state(optimizer: torch.optim.Optimizer) -> Iterator[Tensor]:
    return (tensor for state in optimizer.state.values() for tensor in state.values())


def measured(name: str, policy: str, precision: str) -> Peaks:
    """One real step gives both figures, since AdamW's state only lies there during forward and backward."""
    workload = build(name)
    model = workload.model
    ckconf.apply(model, policy)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0)
    # A region checks its first two steps, of any size.
    small = replace(workload, batch={key: tensor[:1] for key, tensor in workload.batch.items()})
    for _ in range(2):
        _backward(small, "fp32")
        optimizer.step()
        optimizer.zero_grad()
    gc.collect()  # or an earlier model's gradients may be freed in this step, and count against it
    resident = _held([*model.parameters(), *model.buffers(), *workload.batch.values()])
    plain = resident + peak_bytes(lambda: _backward(workload, precision))
    gradients = _held(parameter.grad for parameter in model.parameters())
    stepping = resident + gradients + peak_bytes(optimizer.step)
    return Peaks(plain, max(plain, stepping) + _held(_state(optimizer)))


def estimated(name: str, policy: str, precision: str) -> Peaks:
    workload = build(name)
    steps = (
        ckconf.Step(workload.batch, workload.loss, optimizer, PRECISIONS[precision])
        for optimizer in (None, torch.optim.AdamW)
    )
    return Peaks(*(ckconf.estimate(workload.model, step, policy).peak_bytes for step in steps))


def memtracker(name: str, policy: str, precision: str) -> Peaks | None:
    """On fake tensors, as torch's own example has it. None if the model does not run on those."""
    workload = build(name)
    model = workload.model
    ckconf.apply(model, policy)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        for module in model.modules():
            for table in (module._parameters, module._buffers):
                table.update({key: mode.from_tensor(each) for key, each in table.items() if each is not None})
        batch = {key: mode.from_tensor(tensor) for key, tensor in workload.batch.items()}
        optimizer = torch.optim.AdamW(model.parameters())
        tracker = MemTracker()
        tracker.track_external(model, *batch.values())

        def peak() -> int:
            snapshot = tracker.get_tracker_snapshot("peak")
            return next(sizes["Total"] for place, sizes in snapshot.items() if place.type == "cpu")

        try:
            with tracker:
                _backward(replace(workload, batch=batch), precision)
                plain = peak()
                optimizer.step()
                return Peaks(plain, max(plain + _held(_state(optimizer)), peak()))
        except RuntimeError:
            return None


COLUMNS = {column.__name__: column for column in (measured, estimated, memtracker)}

"""A step's memory, FLOPs and time, by torch's own instruments and with none of ckconf's."""

import itertools
import math
import os
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry, sdpa_backward_flop_count, sdpa_flop_count

from benchmarks.models import Workload

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop

aten = torch.ops.aten
_HEAVY_OPS = {
    f"aten::{name}"
    for name in ("linear", "matmul", "mm", "addmm", "bmm", "conv2d", "scaled_dot_product_attention")
}


def step(workload: Workload) -> None:
    """Forward and backward, from no gradients and leaving none."""
    workload.loss(workload.model, workload.batch).backward()
    workload.model.zero_grad()


def warm_up(workload: Workload) -> None:
    """ckconf checks a region's first two steps, which takes time and memory that later steps do not."""
    step(workload)
    step(workload)


def _events(run: Callable[[], object], *, memory: bool) -> list[Any]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=memory) as p:
        run()
    assert p.profiler is not None and p.profiler.kineto_results is not None
    return sorted(p.profiler.kineto_results.events(), key=lambda event: event.start_ns())


def peak_bytes(run: Callable[[], object]) -> int:
    """The most that the CPU allocator holds during the call, beyond what it held before."""
    changes = (event.nbytes() for event in _events(run, memory=True) if event.name() == "[memory]")
    return max(itertools.accumulate(changes, initial=0))


def step_memory(workload: Workload) -> int:
    """The peak less parameters, buffers and batch."""
    return peak_bytes(lambda: step(workload))


@dataclass(frozen=True)
class Work:
    flops: int  # of matmuls, convolutions and attention
    convolutions: int  # forward ones


class _WorkCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.flops = 0
        self.calls: Counter[Any] = Counter()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        name = op.overloadpacket
        self.calls[name] += 1
        if name is aten._scaled_dot_product_flash_attention_for_cpu:
            self.flops += sdpa_flop_count(*(tensor.shape for tensor in args[:3]))
        elif name is aten._scaled_dot_product_flash_attention_for_cpu_backward:
            self.flops += sdpa_backward_flop_count(*(tensor.shape for tensor in args[:4]))
        elif name in flop_registry:
            self.flops += flop_registry[name](*args, **kwargs or {}, out_val=result)
        return result


def step_work(workload: Workload) -> Work:
    """What a step computes. What a candidate recomputes is its work less the plain model's."""
    with _WorkCounter() as counter:
        step(workload)
    return Work(counter.flops, counter.calls[aten.convolution])


def step_seconds(workload: Workload) -> float:
    start = time.perf_counter()
    step(workload)
    return time.perf_counter() - start


def floor_share(workload: Workload) -> float:
    """The forward time of all ops but matmuls, convolutions and attention, as a share of the same step's."""
    events = _events(lambda: step(workload), memory=False)
    total = end = 0
    for event in itertools.takewhile(lambda event: not event.name().startswith("autograd::"), events):
        if event.name().startswith("aten::") and event.start_ns() >= end:  # not called by another op
            end = event.end_ns()
            total += 0 if event.name() in _HEAVY_OPS else event.duration_ns()
    return total / (max(event.end_ns() for event in events) - events[0].start_ns())


def best_seconds(timers: Mapping[str, Callable[[], float]], repeats: int) -> dict[str, float]:
    """Each timer's best. They take turns, so that a machine's slow spells fall on all alike."""
    best = dict.fromkeys(timers, math.inf)
    for _ in range(repeats):
        for name, timer in timers.items():
            best[name] = min(best[name], timer())
    return best

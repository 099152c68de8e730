"""What the runtime's tests share: policies in one line, a small model, and two instruments."""

import gc
import threading
from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

from tests.blocks import Block


def policy(name=r"blocks\.\d+", **keys):
    return {"rules": {"main": {"match": {"name": name}, **keys}}}


class Hidden(dict):
    """State that no snapshot reaches, since it holds a lock. `next` counts from zero."""

    def __init__(self):
        self.lock = threading.Lock()

    def __next__(self):
        self["count"] = self.get("count", -1) + 1
        return self["count"]


def as_on_an_accelerator():
    """The context in which CPU tensors get an accelerator's checks, on real values."""
    return patch.object(torch.Tensor, "is_cpu", False)


class Chain(nn.Module):
    def __init__(self, depth=4, width=16, block=Block):
        super().__init__()
        self.stem = nn.Linear(width, width)
        self.blocks = nn.ModuleList(block(width) for _ in range(depth))

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return x.mean()


def train(model, x, steps=1):
    for _ in range(steps):
        model.zero_grad()
        model(x).backward()


class OpCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.overloadpacket.__name__] += 1
        return func(*args, **(kwargs or {}))


def backward_ops(loss):
    with OpCounter() as counter:
        loss.backward()
    return counter.counts


def allocations(function):
    """The allocator's running total after each of its events, and what `function` returned."""
    # The collector could free what an earlier test left.
    with collector_off(), profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = function()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return np.cumsum([0] + [event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())]), result


def held_by_forward(model, x):
    totals, loss = allocations(lambda: model(x))
    loss.backward()
    return totals[-1]


def peak_of(function):
    return allocations(function)[0].max()


@contextmanager
def collector_off():
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()

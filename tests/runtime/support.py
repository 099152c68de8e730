"""What the runtime's tests share: policies in one line, a record of a run, and two instruments."""

import gc
import random
from collections import Counter
from collections.abc import Mapping
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode


def policy(name=r"blocks\.\d+", **keys):
    return {"rules": {"main": {"match": {"name": name}, **keys}}}


def as_on_an_accelerator():
    """The context in which CPU tensors get an accelerator's checks, on real values."""
    return patch.object(torch.Tensor, "is_cpu", False)


def seed(value=1234):
    torch.manual_seed(value)
    random.seed(value)
    np.random.seed(value)


def copied(value):
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, np.ndarray):
        return torch.tensor(value.astype(np.float64))
    if isinstance(value, Mapping):
        return {key: copied(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [copied(item) for item in value]
    return repr(value)


def observe(model, step, steps=4):
    """All that training leaves behind, after each of the checked steps and of two later ones."""
    seen = {}
    for number in range(steps):
        seen[number] = copied(
            {
                "results": step(model),
                "parameters": dict(model.named_parameters()),
                "gradients": {name: parameter.grad for name, parameter in model.named_parameters()},
                "buffers": dict(model.named_buffers()),
                "random": [torch.get_rng_state(), hash(random.getstate()[1]), np.random.get_state()],
            }
        )
    return seen


def differences(expected, actual, rounding=0.0, path=""):
    if isinstance(expected, dict) and isinstance(actual, dict) and expected.keys() == actual.keys():
        pairs = [(key, expected[key], actual[key]) for key in expected]
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        pairs = zip(range(len(expected)), expected, actual, strict=True)
    elif isinstance(expected, torch.Tensor) and isinstance(actual, torch.Tensor):
        same = expected.shape == actual.shape and torch.allclose(
            expected, actual, rtol=rounding, atol=rounding
        )
        return [] if same else [path]
    else:
        return [] if type(expected) is type(actual) is str and expected == actual else [path]
    return [
        name for key, left, right in pairs for name in differences(left, right, rounding, f"{path}/{key}")
    ]


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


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

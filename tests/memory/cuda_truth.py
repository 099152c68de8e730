"""What torch's CUDA allocator says of a plain training loop, on a GPU or under the stub."""

import gc
from typing import NamedTuple

import torch

from tests.memory.truth import plain_loop

STEPS = 4


class Peaks(NamedTuple):
    allocated: int  # in the last step, less the workspaces that cuBLAS keeps
    reserved: int  # from loading the model on


def empty_device():
    torch.cuda.init()
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    for device in range(torch.cuda.device_count()):
        torch.cuda.reset_peak_memory_stats(device)


def set_allocator(settings):
    """Whatever `settings` leaves out goes back to its default, but for `expandable_segments`."""
    empty_device()
    torch._C._accelerator_setAllocatorSettings(settings)


def train(build, policy, steps=STEPS):
    """`build()` gives a model and a step on the GPU."""
    empty_device()
    run, _ = plain_loop(*build(), policy)
    reserved = 0
    for _ in range(steps):
        reserved = max(reserved, torch.cuda.max_memory_reserved())
        torch.cuda.reset_peak_memory_stats()
        run()
    peak, held = torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()
    reserved = max(reserved, torch.cuda.max_memory_reserved())
    torch._C._cuda_clearCublasWorkspaces()
    return Peaks(peak - (held - torch.cuda.memory_allocated()), reserved)


def trains(build, policy, steps=STEPS):
    try:
        train(build, policy, steps)
    except torch.OutOfMemoryError:
        return False
    return True

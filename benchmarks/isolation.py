"""One model to a process, on one thread and under a memory cap."""

import multiprocessing
import os
import resource
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch


def _confine(gib: int) -> None:
    torch.set_num_threads(1)
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    cap = gib << 30 if hard == resource.RLIM_INFINITY else min(gib << 30, hard)
    resource.setrlimit(resource.RLIMIT_DATA, (cap, hard))


def in_own_process(gib: int, function: Callable[..., Any], *arguments: Any) -> Any:
    # Otherwise glibc hands memory back between steps, and whoever runs next is timed with its page faults.
    os.environ.update(MALLOC_ARENA_MAX="1", MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_=str(gib << 30))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _confine, (gib,)) as pool:
        return pool.submit(function, *arguments).result()

"""Runs a trial step outside the caller's autocast block."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any, NoReturn

import torch

from ckconf._torch.ops import LeanDispatchMode, aten, without_function_modes
from ckconf._torch.tensors import base_of
from ckconf._torch.tiling import without_dispatch_modes
from ckconf.memory.step import Step


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


@contextmanager
def outside_autocast(step: Step, device: torch.device) -> Iterator[Step]:
    """Gives the step with the caller's dtype, unless it has its own. That then applies to its forward only.

    Autocast frees its casts of the weights only as the outermost block ends, so the caller's blocks are left
    meanwhile. Not if they have cast a weight: cast a second time, its gradients would be summed otherwise.
    """
    with ExitStack() as stack:
        if dtype := autocast_dtype(device):
            step = replace(step, autocast=step.autocast or dtype)
            stack.enter_context(torch.autocast(device.type, enabled=False))
        depth = torch.autocast_increment_nesting() - 1
        torch.autocast_decrement_nesting()
        if depth and not _has_cached_casts():
            for _ in range(depth):
                torch.autocast_decrement_nesting()
                stack.callback(torch.autocast_increment_nesting)
        yield step


def _has_cached_casts() -> bool:
    """The cache cannot be read, so each weight in the process is offered to an op that would cast it."""
    tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
    with without_function_modes(), without_dispatch_modes():
        tensors = [each for each in tensors if base_of(each) is each]  # a stale view refuses `is_leaf`
        weights = [
            each for each in tensors if each.requires_grad and each.is_leaf and each.dtype == torch.float32
        ]
        return any(_is_cached(each) for each in weights if each.is_cpu or each.is_cuda)


def _is_cached(weight: torch.Tensor) -> bool:
    kind, probe = "cuda" if weight.is_cuda else "cpu", _StopAtFirstOp()
    with suppress(RuntimeError), torch.autocast(kind, cache_enabled=True), probe:
        torch.mm(weight, weight)
    return probe.op is aten.mm.default  # and not the cast


class _StopAtFirstOp(LeanDispatchMode):
    op: Any = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        self.op = func
        raise RuntimeError("no op is to run")

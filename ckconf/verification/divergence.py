"""Finds the region at which two runs of a step first part."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ckconf import runtime
from ckconf.memory.state import Holdings
from ckconf.verification.outcome import Difference, host_copy


@dataclass
class RegionRun:
    """One call of a region's module."""

    path: str
    outputs: list[torch.Tensor] = field(default_factory=list)
    input_gradients: dict[int, torch.Tensor] = field(default_factory=dict)


class RegionRuns:
    """What crossed the borders of the regions in one run."""

    def __init__(self) -> None:
        self.begun: list[RegionRun] = []
        self.ended: list[RegionRun] = []
        self._open: list[RegionRun] = []
        self._watched = WeakIdKeyDictionary()

    @contextmanager
    def of(self, modules: Mapping[nn.Module, str]) -> Iterator[None]:
        with ExitStack() as self._hooks:
            for module, path in modules.items():
                begin = partial(self._begin, path)
                self._hooks.enter_context(module.register_forward_pre_hook(begin, with_kwargs=True))
                self._hooks.enter_context(module.register_forward_hook(self._end))
            yield

    def _begin(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if runtime.replaying() is not None:
            return
        call = RegionRun(path)
        self.begun.append(call)
        self._open.append(call)
        for index, tensor in enumerate(Holdings(args, kwargs).tensors):
            # A shared input's gradient is complete only after the backward of the first region to take it.
            if tensor.requires_grad and tensor not in self._watched:
                self._watched[tensor] = True
                self._hooks.enter_context(tensor.register_hook(partial(_note_gradient, call, index)))

    def _end(self, module: nn.Module, args: Any, output: Any) -> None:
        if runtime.replaying() is None:
            call = self._open.pop()
            call.outputs = [host_copy(tensor) for tensor in Holdings(output).tensors]
            self.ended.append(call)


def _note_gradient(call: RegionRun, index: int, gradient: torch.Tensor | None) -> None:
    if gradient is not None:
        call.input_gradients[index] = host_copy(gradient)


def first_divergence(
    plain: RegionRuns,
    with_policy: RegionRuns,
    differences: Sequence[Difference],
    differ: Callable[[torch.Tensor, torch.Tensor], bool],
) -> str | None:
    """The path of the first region to go wrong in the order of the step: forward, then backward."""
    for expected, found in zip(plain.ended, with_policy.ended, strict=False):
        if expected.path != found.path or any(map(differ, expected.outputs, found.outputs)):
            return found.path
    paths = {call.path for call in plain.begun}
    owners = {_owner(d.name, paths) for d in differences if d.kind == "gradient"}
    for expected, found in reversed(list(zip(plain.begun, with_policy.begun, strict=False))):
        gradients = expected.input_gradients.keys() & found.input_gradients.keys()
        wrong = any(differ(expected.input_gradients[i], found.input_gradients[i]) for i in gradients)
        if wrong or expected.path in owners:
            return expected.path
    owners = {_owner(d.name, paths) for d in differences if d.kind in ("buffer", "parameter", "attribute")}
    return next((call.path for call in plain.begun if call.path in owners), None)


def _owner(name: str, paths: set[str]) -> str | None:
    """The innermost region that holds the tensor of this name."""
    while name:
        name = name.rpartition(".")[0]
        if name in paths:
            return name
    return None

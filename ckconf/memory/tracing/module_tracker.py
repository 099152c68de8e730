"""Which module an op belongs to, in forward and in backward."""

import sys
from bisect import bisect_right
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from ckconf._torch.autograd import next_node_number
from ckconf._torch.estimating import running_node_number
from ckconf.runtime import replaying

OUTSIDE = "(loss)"  # ops of the step that are in no module
ROOT = "(model)"  # ops of the outermost module's own forward

_RAISED_IN = "_ckconf_module"  # noted on the exception, since holding that would hold its frames' tensors


def raised_in(error: BaseException) -> str | None:
    """The innermost followed module that an exception has left."""
    return vars(error).get(_RAISED_IN)


class ModuleTracker:
    def __init__(self) -> None:
        self._stack: list[str] = []
        # Autograd nodes from each number on were made in the module at the same index.
        self._first_nodes = [0]
        self._makers = [OUTSIDE]

    def follow(self, paths: Mapping[nn.Module, str]) -> None:
        """Hooks the modules of a copy, for good."""
        for module, path in paths.items():
            if not isinstance(module, torch.jit.ScriptModule):  # takes no hooks
                module.register_forward_pre_hook(partial(self._enter, path or ROOT), prepend=True)
                module.register_forward_hook(self._leave, always_call=True)

    def current(self) -> str:
        if self._stack:
            return self._stack[-1]
        if (region := replaying()) is not None:
            return region or ROOT
        node = running_node_number()
        return OUTSIDE if node is None else self._makers[bisect_right(self._first_nodes, node) - 1]

    def _enter(self, path: str, module: nn.Module, args: Any) -> None:
        self._stack.append(path)
        self._moved()

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        path = self._stack.pop()
        if output is None and (error := sys.exception()) is not None:
            vars(error).setdefault(_RAISED_IN, path)
        self._moved()

    def _moved(self) -> None:
        if running_node_number() is None:
            self._first_nodes.append(next_node_number())
            self._makers.append(self._stack[-1] if self._stack else OUTSIDE)

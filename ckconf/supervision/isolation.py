"""An estimate runs a copy of the user's own loss code. This keeps it from being heard, or disturbed."""

import io
import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any
from unittest.mock import patch

import torch

from ckconf._torch.autograd import saved_tensor_hooks
from ckconf.memory.casting import autocast_dtype


class _Muted:
    """Is `stream` again once `stack` closes, for a log handler or a progress bar that has kept it."""

    _stream: Any = None

    def __init__(self, stream: Any, stack: ExitStack) -> None:
        self._stream = io.StringIO()
        stack.callback(setattr, self, "_stream", stream)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> Any:
        return self._stream.write(text)

    def flush(self) -> None:
        self._stream.flush()


@contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Nothing is printed or logged, and the caller's autocast and saved-tensor hooks do not apply."""
    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(_Muted(sys.stdout, stack)))
        stack.enter_context(redirect_stderr(_Muted(sys.stderr, stack)))
        stack.callback(logging.disable, logging.root.manager.disable)  # the step may call it
        # Not `logging.disable`, which a logger that is made directly would remember for good.
        stack.enter_context(patch.object(logging.Logger, "isEnabledFor", lambda self, level: False))
        for kind in logging.Logger, *logging.Logger.__subclasses__(), *logging.LoggerAdapter.__subclasses__():
            for name, method in list(vars(kind).items()):
                if hasattr(method, "cache_info"):  # as `warning_once`, which would take a muted line as said
                    stack.enter_context(patch.object(kind, name, method.__wrapped__))
        if autocast_dtype(device):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        if saved_tensor_hooks():
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda t: t))
        yield

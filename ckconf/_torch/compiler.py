"""Keeping code in and out of `torch.compile`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from unittest.mock import patch

import torch

# `torch.compiler.disable`, without the second that importing the compiler adds to `import ckconf`.
never_compiled: Callable[[Any], Any] = torch._disable_dynamo

_Function = TypeVar("_Function", bound=Callable[..., Any])


def never_traced(function: _Function) -> _Function:
    """Keeps the compiler out of a callback, and of all that it calls, at no cost to each call."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def compiler_is_tracing() -> bool:
    """For dispatch modes: the compiler switches them off as it traces, except under DDP."""
    return torch._guards.TracingContext.try_get() is not None


def runs_while_tracing(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, likewise without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@contextmanager
def compiled_code_run_eagerly(on_call: Callable[[], None]) -> Iterator[None]:
    """`on_call` is told each time that a compiled function or module is entered."""
    with torch.compiler.set_stance("force_eager"):
        frames: Any = torch._dynamo.eval_frame
        choose = frames._callback_from_stance

        def noting(callback: Any) -> Any:
            if callback:  # None is for code that is kept from the compiler
                on_call()
            return choose(callback)

        with patch.object(frames, "_callback_from_stance", noting):
            yield


_side_effects_were_allowed: list[bool] = []


@runs_while_tracing
def allow_side_effects_under_checkpoint(allow: bool) -> None:
    """Let the next `checkpoint` that is traced have side effects, which then happen once; or undo that."""
    config: Any = torch._dynamo.config
    if allow:
        _side_effects_were_allowed.append(config.skip_fwd_side_effects_in_bwd_under_checkpoint)
        config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    while not allow and _side_effects_were_allowed:
        config.skip_fwd_side_effects_in_bwd_under_checkpoint = _side_effects_were_allowed.pop()

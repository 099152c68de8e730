"""Keeping code in and out of `torch.compile`."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from types import ModuleType
from typing import Any, TypeVar
from unittest.mock import patch

import torch

from ckconf._torch.missing import COMPILED, explained, private_or
from ckconf.errors import CkconfError

# `torch.compiler.disable`, without the second that importing the compiler adds to `import ckconf`.
never_compiled: Callable[[Any], Any] = private_or("torch._disable_dynamo", torch.compiler.disable)

_Function = TypeVar("_Function", bound=Callable[..., Any])


def never_traced(function: _Function) -> _Function:
    """Keeps the compiler out of a callback, and of all that it calls, at no cost to each call."""
    names = ("set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction.SKIP")
    found = [private_or(f"torch._C._dynamo.eval_frame.{name}", None) for name in names]
    if any(each is None for each in found):
        return never_compiled(function)  # which does the same, more slowly
    set_strategy, strategy, skip = found
    set_strategy(function.__code__, strategy(skip, skip))
    return function


_tracing_context = private_or(
    "torch._guards.TracingContext.try_get", lambda: torch.compiler.is_compiling() or None
)


def compiler_is_tracing() -> bool:
    """For dispatch modes: the compiler switches them off as it traces, except under DDP."""
    return _tracing_context() is not None


# What the compiler has Python call for each frame. It is there inside a compiled function, even one that
# the compiler has given up on.
compiler_is_on = private_or("torch._C._dynamo.eval_frame.get_eval_frame_callback", lambda: None)


def runs_while_tracing(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, likewise without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@contextmanager
def compiled_code_run_eagerly(on_call: Callable[[], None]) -> Iterator[None]:
    """`on_call` is told each time that a compiled function or module is entered."""
    with torch.compiler.set_stance("force_eager"):
        choose = private_or("torch._dynamo.eval_frame._callback_from_stance", None)
        if choose is None:  # the code still runs eagerly, though nobody is told
            yield
            return

        def noting(callback: Any) -> Any:
            if callback:  # None is for code that is kept from the compiler
                on_call()
            return choose(callback)

        with patch("torch._dynamo.eval_frame._callback_from_stance", noting):
            yield


def explain_failures_on(special: type, message: str, dynamo: ModuleType) -> None:
    """From now on, `fullgraph=True` fails with `message` in a function that has met a `special` object.

    The error is still of torch's class too, for code that falls back to running eagerly.
    """
    names = (
        "convert_frame._compile",
        "variables.builder.VariableBuilder._wrap",
        "exc.Unsupported",
        "exc.UncapturedHigherOrderOpError",
    )
    found = [private_or(f"torch._dynamo.{name}", None) for name in names]
    if any(each is None for each in found):
        return  # torch's own error stands
    compile_frame, wrap, unsupported, uncaptured = found
    frame = threading.local()

    @wraps(wrap)
    def noting(builder: Any, value: Any) -> Any:
        if issubclass(type(value), special):
            frame.has_met = True
        return wrap(builder, value)

    @wraps(compile_frame)
    def explaining(*args: Any, **kwargs: Any) -> Any:
        frame.has_met = False
        try:
            return compile_frame(*args, **kwargs)
        except (unsupported, uncaptured) as error:
            given = inspect.signature(compile_frame).bind(*args, **kwargs).arguments
            if frame.has_met and given.get("one_graph"):
                raise _refusal(unsupported, message) from error
            raise

    dynamo.convert_frame._compile, dynamo.variables.builder.VariableBuilder._wrap = explaining, noting


@runs_while_tracing
def is_allowed_in_graph(kind: type) -> bool:
    return bool(private_or("torch._dynamo.trace_rules.is_callable_allowed", lambda _: True)(kind))


def _tracer() -> Any:
    return private_or("torch._dynamo.symbolic_convert.InstructionTranslator.current_tx", lambda: None)()


@runs_while_tracing
def backend_is_eager() -> bool:
    """That one runs a checkpoint's code again as it is, with its writes."""
    backend = getattr(getattr(_tracer(), "output", None), "compiler_fn", None)
    return getattr(backend, "__name__", "") == "eager"


@runs_while_tracing
def refuse_under_fullgraph(message: str) -> None:
    """For traced code that is about to break the graph."""
    if getattr(_tracer(), "one_graph", False):
        raise _refusal(private_or("torch._dynamo.exc.Unsupported", RuntimeError), message)


def _refusal(unsupported: type, message: str) -> Exception:
    return type("CkconfError", (unsupported, CkconfError), {})(message)


_side_effects_were_allowed: list[bool] = []


@runs_while_tracing
def allow_side_effects_under_checkpoint(allow: bool) -> None:
    """Let the next `checkpoint` that is traced have side effects, which then happen once; or undo that."""
    with explained(COMPILED):
        config: Any = torch._dynamo.config
        if allow:
            _side_effects_were_allowed.append(config.skip_fwd_side_effects_in_bwd_under_checkpoint)
            config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
        while not allow and _side_effects_were_allowed:
            config.skip_fwd_side_effects_in_bwd_under_checkpoint = _side_effects_were_allowed.pop()

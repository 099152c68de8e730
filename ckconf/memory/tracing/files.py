"""Keeps a traced step from changing files, the environment and loggers' handlers, and from emptying queues.

It has no real values to write, and may take a branch in error.
An audit hook would see more, but cannot be removed, and would slow every `id()` of the real steps.
"""

import builtins
import inspect
import io
import logging
import multiprocessing.queues
import os
import queue
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial, wraps
from importlib import import_module
from importlib.util import find_spec
from sys import stdlib_module_names
from typing import Any

from ckconf._torch.copying import archive_writer
from ckconf.memory.tracing.namespaces import is_users
from ckconf.memory.tracing.values import UnknownValueError

_unlink = os.unlink  # as it is outside a trace
_CHANGES = ("link", "mkdir", "remove", "rename", "replace", "rmdir", "symlink", "truncate", "unlink")
# What these write is a cache or is temporary, and they read it again.
_KEEP_CACHES = (
    *("huggingface_hub.", "kernels.", "multiprocessing.", "numba.", "tempfile.", "triton."),
    *("torch._inductor.", "torch.utils.cpp_extension."),
)


def diversions(
    stack: ExitStack, is_traced: Callable[[], bool]
) -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    """Each function that changes files, as an owner and a name, with what takes its place.

    The step can read the environment variables that it sets, until `stack` closes.
    """
    environment = type(os.environ)
    put, delete = environment.__setitem__, environment.__delitem__

    def put_back(variables: Any, name: Any, value: Any) -> None:
        put(variables, name, value or name[:0])
        if value is None:
            delete(variables, name)

    def for_now(function: Callable[..., Any], variables: Any, name: Any, *value: Any) -> None:
        before = variables.get(name)
        function(variables, name, *value)
        stack.callback(put_back, variables, name, before)

    writers: list[tuple[Any, str, Callable[..., Any]]] = [
        *((owner, "open", _open_nothing) for owner in (builtins, io)),
        *((os, name, _skip) for name in _CHANGES),
        (os, "open", _open_no_descriptor),
        (*archive_writer(), _open_no_archive),
        *_log_diversions(stack),
        *((environment, name, for_now) for name in ("__setitem__", "__delitem__")),
    ]
    if find_spec("safetensors") is not None:  # it opens its files in Rust
        writers.append((import_module("safetensors.torch"), "save_file", _skip))
    for owner, name, instead in writers:
        yield owner, name, _diverted(getattr(owner, name), instead, is_traced)
    yield from _queue_guards(is_traced)
    yield tempfile, "_mkstemp_inner", partial(_temporary, vars(tempfile)["_mkstemp_inner"], stack, is_traced)


def _temporary(make: Callable[..., Any], stack: ExitStack, is_traced: Callable[[], bool], *args: Any) -> Any:
    """The step can read its temporary file again. It would stay, since a rename or a removal is skipped."""

    def remove(path: Any) -> None:
        with suppress(OSError):
            _unlink(path)

    descriptor, path = make(*args)
    if is_traced() and is_users(_caller_outside("tempfile")):
        stack.callback(remove, path)
    return descriptor, path


def _caller_outside(*modules: str) -> str | None:
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") in (__name__, *modules):
        frame = frame.f_back
    return frame.f_globals.get("__name__") if frame else None


def _log_diversions(stack: ExitStack) -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    """The user's code will set up its logging again in the real step. A library remembers that it has."""

    def for_now(undo: Callable[..., None], change: Callable[..., None], logger: Any, hdlr: Any) -> None:
        before = list(logger.handlers)
        change(logger, hdlr)
        if logger.handlers != before and is_users(_caller_outside("logging", "logging.config")):
            stack.callback(undo, logger, hdlr)

    def open_later(function: Callable[..., Any], handler: Any) -> Any:
        def open_for_real() -> Any:
            os.makedirs(os.path.dirname(handler.baseFilename), exist_ok=True)  # the step's was skipped
            return type(handler)._open(handler)

        stack.callback(vars(handler).update, stream=None, _open=open_for_real)
        return stack.enter_context(function(handler))

    yield logging.Logger, "addHandler", partial(for_now, logging.Logger.removeHandler)
    yield logging.Logger, "removeHandler", partial(for_now, logging.Logger.addHandler)
    yield logging.FileHandler, "_open", open_later
    yield logging.FileHandler, "handle", _skip
    yield logging.FileHandler, "close", _skip


def _queue_guards(is_traced: Callable[[], bool]) -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    """The step may take only from the queues that it has made itself."""
    own: set[int] = set()  # none of these can be the id of a queue from before

    def noting(initialize: Callable[..., None]) -> Callable[..., None]:
        def make(new: Any, /, *args: Any, **kwargs: Any) -> None:
            if is_traced():
                own.add(id(new))
            initialize(new, *args, **kwargs)

        return make

    def get(function: Callable[..., Any], source: Any, /, *args: Any, **kwargs: Any) -> Any:
        if id(source) not in own:
            raise UnknownValueError("it takes from a queue, whose items the real steps would then miss")
        return function(source, *args, **kwargs)

    for kind in queue.Queue, multiprocessing.queues.Queue, multiprocessing.queues.SimpleQueue:
        yield kind, "__init__", noting(kind.__init__)
        for name in vars(kind).keys() & {"get", "get_nowait"}:
            yield kind, name, _diverted(getattr(kind, name), get, is_traced)


def _diverted(
    function: Callable[..., Any], instead: Callable[..., Any], is_traced: Callable[[], bool]
) -> Callable[..., Any]:
    @wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_traced() and _is_for_the_step():
            return instead(function, *args, **kwargs)
        return function(*args, **kwargs)

    # Like a built-in function, its stand-in does not bind if a class takes it meanwhile.
    return call if inspect.isfunction(function) else staticmethod(call)


def _is_for_the_step() -> bool:
    """False for an import, for a compiler, and for ckconf's own files."""
    callers, frame, is_ckconfs = [], inspect.currentframe(), False
    while frame := frame and frame.f_back:
        if (name := str(frame.f_globals.get("__name__"))) != __name__:
            if name.startswith("ckconf."):
                is_ckconfs = not name.startswith("ckconf.memory.")  # which only calls the step
                break
            callers.append(name)
    if any(name.startswith("importlib.") for name in callers):
        return False
    for name in callers:
        if is_users(name):
            return True
        if f"{name}.".startswith(_KEEP_CACHES):
            return False
    return not is_ckconfs or any(name.partition(".")[0] not in stdlib_module_names for name in callers)


def _skip(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    pass


def _open_nothing(
    function: Callable[..., Any], /, file: Any, mode: str = "r", *args: Any, **kwargs: Any
) -> Any:
    if not isinstance(file, int) and set(mode) & set("wax+"):
        file, mode = os.devnull, mode.replace("x", "w")
    return function(file, mode, *args, **kwargs)


def _open_no_descriptor(
    function: Callable[..., Any], /, path: Any, flags: int, *args: Any, **kwargs: Any
) -> Any:
    if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC):
        return function(os.devnull, os.O_RDWR)
    return function(path, flags, *args, **kwargs)


def _open_no_archive(function: Callable[..., Any], file: Any, *args: Any) -> Any:
    return function(io.BytesIO() if isinstance(file, str) else file, *args)

"""Keeps a trace's copies from the program's other threads, such as a loader's.

A variable is the same for all threads. So one that another thread's code can name is bound to its copy only
once the step runs code that names it too, and a warning says so if the two may then have met.
"""

import gc
import inspect
import io
import pickle
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from types import CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch

from ckconf.errors import CkconfWarning
from ckconf.memory.tracing import namespaces
from ckconf.memory.tracing.namespaces import Variable, is_users
from ckconf.runtime.replay.containers import ATOMS, values_in

_MOST_OBJECTS = 20_000
_MOST_ITEMS = 200  # of one container. The rest are taken for more of the same data.


def bind_for_step(stack: ExitStack, copies: list[tuple[Variable, Any]]) -> None:
    """Binds each variable to its copy until `stack` closes."""
    theirs = _named_by_other_threads() if copies else set()
    waiting = []
    for variable, copy in copies:
        if variable.key not in theirs:
            stack.callback(variable.bind, variable.value)
            variable.bind(copy)
        elif variable.name:
            waiting.append((variable, copy))
        else:
            _bind_shared(stack, variable, copy)
    if waiting:
        watch = FirstUse(stack.enter_context(ExitStack()), waiting)
        stack.callback(sys.settrace, sys.gettrace())
        sys.settrace(watch)
        # A GPU's backward would run in a thread that is not watched.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))


class FirstUse:
    """A function for `sys.settrace`, which binds the waiting variables that each new frame's code names."""

    def __init__(self, stack: ExitStack, waiting: list[tuple[Variable, Any]]) -> None:
        self._stack, self._waiting, self._debugger = stack, waiting, sys.gettrace()
        self._seen: dict[int, CodeType] = {}
        stack.callback(waiting.clear)

    @staticmethod
    def running() -> "FirstUse | None":
        """This thread's, for the threads that help it."""
        return watch if isinstance(watch := sys.gettrace(), FirstUse) else None

    def __call__(self, frame: FrameType, event: Any, argument: Any) -> Any:
        local = None
        if self._debugger is not None:
            local = self._debugger(frame, event, argument)
            sys.settrace(self)  # coverage's puts itself back
        if id(code := frame.f_code) not in self._seen:
            self._seen[id(code)] = code
            if is_users(frame.f_globals.get("__name__")):
                self._enter(frame)
        return local

    def _enter(self, frame: FrameType) -> None:
        code, scope = frame.f_code, frame.f_globals
        names, rest = namespaces.names_of(code), []
        others = {*names.attributes, *code.co_freevars, code.co_name}
        defaults: dict[int, Any] = {}
        for variable, copy in self._waiting:
            value = variable.value
            # The tracer lets no op write to a real tensor.
            is_safe = copy is value or (issubclass(type(value), torch.Tensor) and not value.requires_grad)
            is_named = variable.name in (names.globals if variable.key[0] == id(scope) else others)
            if is_named and (variable.name in names.assigned or not is_safe):
                _bind_shared(self._stack, variable, variable.read() if copy is value else copy)
                if variable.key[1] in ("__defaults__", "__kwdefaults__"):
                    defaults.update(zip(map(id, values_in(value)), values_in(copy), strict=True))
            else:
                rest.append((variable, copy))
        self._waiting[:] = rest
        if defaults:
            _swap_arguments(frame, defaults)


def _swap_arguments(frame: FrameType, copies: dict[int, Any]) -> None:
    """The call that has just begun was given the default arguments themselves."""
    # What a trace function writes here reaches the frame, unless `f_locals` is read again before it returns.
    variables = frame.f_locals
    variables.update({name: copies[id(each)] for name, each in variables.items() if id(each) in copies})


def _bind_shared(stack: ExitStack, variable: Variable, copy: Any) -> None:
    value = variable.read()
    before = _state_of(copy, value)

    def put_back() -> None:
        after = _state_of(variable.read(), value)
        variable.bind(value)
        if before is None or after != before:
            warnings.warn(
                f"The step and another thread both use `{variable.name or 'the attributes of a class'}`. "
                "An estimate binds it to a copy for all threads, so that thread may have seen the copy, and "
                "lost its own changes, such as its draws from a generator. Give each a variable of its own.",
                CkconfWarning,
                stacklevel=2,
            )

    stack.callback(put_back)
    variable.bind(copy)


class _StatePickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> int | None:
        if issubclass(type(value), torch.Tensor):
            raise pickle.PicklingError
        return id(value) if issubclass(type(value), type | FunctionType | ModuleType) else None


def _state_of(*values: Any) -> bytes | None:
    """Bytes that change when the values do. None if that cannot be told, or if they hold a tensor."""
    with suppress(Exception):
        _StatePickler(file := io.BytesIO()).dump(values)
        return file.getvalue()
    return None


def _named_by_other_threads() -> set[tuple[int, str]]:
    """The keys of the variables that those threads' frames can reach, through objects and the user's code."""
    keys: set[tuple[int, str]] = set()
    pending: list[Any] = []
    modules = namespaces.HeldModules()

    def note(variables: Iterator[Variable]) -> None:
        for variable in variables:
            keys.add(variable.key)
            pending.append(variable.value)

    def enter(function: FunctionType) -> None:
        note(namespaces.globals_of(function))
        note(modules.named_by(function))

    for frame in _other_frames():
        cells = tuple(map(CellType, frame.f_code.co_freevars))
        enter(FunctionType(frame.f_code, frame.f_globals, closure=cells))
        pending += _locals_of(frame)
    met: dict[int, Any] = {}
    for value in pending:
        kind = type(value)
        if kind in ATOMS or id(value) in met or len(met) == _MOST_OBJECTS:
            continue
        met[id(value)] = value
        if kind is FunctionType:
            enter(value)
            note(namespaces.state_of(value))
        elif issubclass(kind, ModuleType):
            note(modules.add(value))
        elif issubclass(kind, type):
            pending += [*value.__bases__, kind]
            if is_users(value.__module__):
                note(namespaces.attributes_of(value))
                pending += namespaces.methods_of(value)
        elif not (issubclass(kind, torch.Tensor | FrameType) or str(kind.__module__).startswith("ckconf.")):
            pending += [kind, *gc.get_referents(value)[:_MOST_ITEMS]]
    return keys


def _other_frames() -> Iterator[FrameType]:
    frames: dict[int, FrameType | None] = {**sys._current_frames()}
    del frames[threading.get_ident()]
    for frame in frames.values():
        while frame:
            yield frame
            frame = frame.f_back


def _locals_of(frame: FrameType) -> list[Any]:
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:  # a module's are its globals
        return []
    found = list((variables := frame.f_locals).values())
    if type(variables) is dict:  # before Python 3.13 a snapshot, which would keep a loader's batch alive
        variables.clear()
    return found

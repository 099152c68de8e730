"""An estimate runs the user's own loss code. This keeps those runs from showing in the real training."""

import inspect
import io
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from ckconf._torch.autograd import saved_tensor_hooks
from ckconf.memory.state import Holdings

_CONTAINERS = (list, dict, set, deque)


@contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Nothing is printed or logged, and the caller's autocast and saved-tensor hooks do not apply."""
    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(io.StringIO()))
        stack.enter_context(redirect_stderr(io.StringIO()))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        if autocast_dtype(device):
            stack.enter_context(torch.autocast(device.type, enabled=False))
            stack.callback(torch.clear_autocast_cache)
        if saved_tensor_hooks():
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda t: t))
        yield


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


@contextmanager
def variables_restored(method: Callable[..., Any]) -> Iterator[None]:
    """Puts back the globals and closure variables that a method names, and its object's attributes.

    That is where a loss function keeps its counters and its lists of metrics.
    """
    function, attributes = _parts(method)
    scope = function.__globals__
    named_globals = {name: scope[name] for name in function.__code__.co_names if name in scope}
    attributes_before, cells = dict(attributes), _cells(function)
    named = [*named_globals.items(), *attributes_before.items(), *(("", value) for _, value in cells)]
    holdings = Holdings(*_mutable(named, function.__module__))
    try:
        yield
    finally:
        holdings.put_back()
        for name in attributes.keys() - attributes_before.keys():
            del attributes[name]
        attributes.update(attributes_before)
        scope.update(named_globals)
        for cell, value in cells:
            cell.cell_contents = value


def reads_iterator(method: Callable[..., Any]) -> bool:
    """Whether the method names an iterator, such as a second loader's: nothing can put that back."""
    function, attributes = _parts(method)
    names = function.__code__.co_names
    values = [table.get(name) for table in (function.__globals__, attributes) for name in names]
    values += [value for _, value in _cells(function)]
    return any(isinstance(value, Iterator) and not isinstance(value, io.IOBase) for value in values)


def _parts(method: Callable[..., Any]) -> tuple[Any, dict[str, Any]]:
    """The function behind a callable, and the attributes of the object that it is bound to."""
    function = inspect.unwrap(getattr(method, "__func__", method))
    attributes = vars(method.__self__) if inspect.ismethod(method) else {}
    return function if inspect.isfunction(function) else lambda: None, attributes


def _cells(function: Any) -> list[tuple[Any, Any]]:
    cells = []
    for cell in function.__closure__ or ():
        try:
            cells.append((cell, cell.cell_contents))
        except ValueError:  # not assigned yet
            continue
    return cells


def _mutable(named: Iterable[tuple[str, Any]], home: str) -> Iterator[Any]:
    """Containers, metrics and objects of the user's own classes. Data sets are large, and only read."""
    for name, value in named:
        is_data = "dataset" in name.lower() or isinstance(value, Dataset | DataLoader)
        if not is_data and (isinstance(value, (*_CONTAINERS, nn.Module)) or type(value).__module__ == home):
            yield value
